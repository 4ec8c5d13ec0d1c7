"""The steps from a backbone to an ordinary classifier, on which every benchmark then runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from benchbench._benchmarks.base import Condition
from benchbench._core.device import arithmetic
from benchbench._core.errors import BenchbenchError, log, option
from benchbench._core.notices import Notice, assumption, doubt, note, settle
from benchbench._core.text import counted
from benchbench._data.plan import DataPlan, geometry_for
from benchbench._eval.device_model import explaining_lack_of_memory
from benchbench._eval.prepare.dry_run import DryRun, dry_run_likeliest_input, dry_run_of, synthetic_images
from benchbench._eval.probes.bank import list_bank
from benchbench._eval.probes.cache import Arrays, cached, entry, opened_cache
from benchbench._eval.probes.features import Features, backbone_key, features_of
from benchbench._eval.probes.knn import TEMPERATURE, USUAL_K, Neighbours
from benchbench._eval.probes.leaks import lookalike_doubts, refuse_copies
from benchbench._eval.probes.trials import tried_on_bank
from benchbench._models.backbone import Backbone, as_backbone
from benchbench._models.loaded_model import LoadedModel
from benchbench._options import Options
from benchbench._results.schema import ProbeRecord


class Probed(nn.Module):
    """A backbone and its frozen head, which computes in fp32 under any precision."""

    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head, self.training = backbone, head.train(backbone.training), backbone.training

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the logits."""
        features = self.backbone(pixels)
        with torch.autocast(features.device.type, enabled=False):
            logits: Tensor = self.head(features.float().reshape(len(pixels), -1))
        return logits


def with_probe(loaded: LoadedModel, data: DataPlan, device: torch.device, options: Options) -> LoadedModel:
    """Return the model with a head for the run's classes, fitted on the bank, in place of its own."""
    kind = options.model.probe
    assert kind
    dry_run = _dry_run_of_backbone(loaded, data, device, options)
    notices = [notice for notice in dry_run.notices if notice.is_doubt]
    if not data:
        return dry_run.model.changed(*notices)

    def settle_notices() -> None:
        found = [*(dry_run.model.description().notices or ()), *notices]
        settle(loaded.name, found, options.accepted, strict=options.model.strict)

    with opened_cache(is_kept=options.writes_files) as (cache, is_kept):
        bank = list_bank(data, options, cache)
        notices += [*refuse_copies(bank, data), *bank.notices]
        k = _neighbours(len(bank.index), options) if kind == "knn" else None
        notices += _few_for(k, bank.labels) if k and not options.model.probe_k else []
        settle_notices()
        dry_run = tried_on_bank(dry_run, bank, options)
        settle_notices()

        # From here on no trial may change the preprocessing, which the head is fitted for.
        model = replace(dry_run.model, takes_any_size=False, has_fixed_preprocessing=True)
        backbone, info = model.network, model.description()
        assert isinstance(backbone, Backbone)
        geometry = geometry_for(bank.clean, Condition(), info, options.data)
        key = backbone_key(dry_run, backbone.features, geometry, cache)
        features = features_of(bank, dry_run, geometry, key, cache, options, is_kept=is_kept)
        notices += lookalike_doubts(bank, features.thumbnails, data, info, options.data)
        if skipped := len(bank.index) - len(features.labels):
            notices.append(
                doubt("unreadable", f"The probe's bank: {counted(skipped, 'image')} cannot be read.")
            )
        settle_notices()

        classes, c, head = bank.clean.class_map.outputs, None, nn.Module()
        if k:
            k = min(k, len(features.labels))
            head = Neighbours(features.values, features.labels, len(classes), k)
        else:
            head, c = _linear_head(features, len(classes), cache, key, device, quiet=options.run.quiet)
    record = ProbeRecord(
        kind=kind,
        features=backbone.features,
        images=len(features.labels),
        bank=features.digest,
        geometry=geometry.key + (", EXIF ignored" if geometry.exif == "ignore" else ""),
        k=k,
        temperature=TEMPERATURE if k else None,
        c=c,
    )
    name = model.name if options.model.name else f"{model.name}+{kind}"
    return model.changed(
        *notices, network=Probed(backbone, head), name=name, class_names=classes, probe=record
    )


def _dry_run_of_backbone(
    loaded: LoadedModel, data: DataPlan, device: torch.device, options: Options
) -> DryRun:
    """Return the dry run of a model without its head, with a notice of what its features are."""
    model, precision = loaded.mapped(as_backbone), options.run.arithmetic
    backbone = model.network
    assert isinstance(backbone, Backbone)
    # A backbone was trained on other images, so these say nothing against its architecture's usual size.
    dry_run = dry_run_likeliest_input(
        model, [] if "input_size" in model.hints.usual else list(data), device, precision
    )
    if is_plain := type(backbone) is Backbone:
        exact = replace(dry_run.device_model, precision="fp32", gives_probabilities=False)
        with exact.active():
            backbone.set_head_aside(lambda: exact.logits(synthetic_images(exact.classifier.info.input_size)))
        dry_run = dry_run_of(dry_run.model, device, precision)
    what = f"{backbone.features} ({counted(dry_run.width, 'value')})"
    assumed = (
        f"Assumed that the features are {what}. Return others from file.py:function, or take an output as it "
        f"is with {option('output', '0')}."
    )
    notice = assumption(assumed) if is_plain else note(f"The features are {what}.")
    return replace(dry_run, model=dry_run.model.changed(notice))


def _neighbours(images: int, options: Options) -> int:
    if (k := options.model.probe_k or min(USUAL_K, images)) > images:
        raise BenchbenchError(
            f"The probe's bank has only {images:,} images. Give a smaller {option('probe_k')}."
        )
    return k


def _few_for(k: int, labels: NDArray[np.int64]) -> list[Notice]:
    """Return an assumption if most classes have too few images to win the usual vote by themselves."""
    usual = int(np.median(np.unique(labels, return_counts=True)[1]))
    text = (
        f"Assumed that {k} neighbours vote, although a class has about {counted(usual, 'bank image')}. A "
        f"smaller {option('probe_k')} may do far better."
    )
    return [assumption(text)] if 2 * usual < k else []


def _linear_head(
    features: Features, classes: int, cache: Path, key: str, device: torch.device, *, quiet: bool
) -> tuple[nn.Module, float]:
    """Return the head and its C. It is cached, so that every rank and a resumed run get the same digits."""

    def fit() -> Arrays:
        from benchbench._eval.probes.linear import fit_linear

        if not quiet:
            log.info("Fitting the linear probe on %s.", counted(len(features.labels), "image"))
        with explaining_lack_of_memory(device), arithmetic(device, "fp32"):
            found = fit_linear(features.values.to(device), features.labels.to(device), classes)
        return {name: np.asarray(value) for name, value in found._asdict().items()}

    found = cached(entry(cache, "linear", key, features.digest, classes), fit)
    head = nn.Linear(features.values.shape[1], classes, device="meta")
    head.load_state_dict({name: torch.from_numpy(found[name]) for name in ("weight", "bias")}, assign=True)
    return head.requires_grad_(False), float(found["c"])
