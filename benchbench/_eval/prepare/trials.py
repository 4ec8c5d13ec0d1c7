"""Tests, on labelled images, of the assumptions about a model's preprocessing and architecture.

Each alternative is compared with the current configuration on the same images. That is called a trial, and
the alternative is chosen only if it is clearly better.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import bdtr, stdtrit
from torch import Tensor

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.geometry import Geometry
from benchbench._core.errors import log, option
from benchbench._core.notices import Notice, assumption, doubt, note
from benchbench._core.sizes import size_text
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.decode.pixels import UnfitImage, decode, to_pixels
from benchbench._data.index import ImageIndex, ImageRef, evenly
from benchbench._data.plan import DataPlan, geometry_for
from benchbench._eval.device_model import ForwardFailed
from benchbench._eval.prepare.class_mapping import ClassMapping, Mappings
from benchbench._eval.prepare.dry_run import SMALL_SIZE, DryRun, cached_check, dry_run_of, plausible_sizes
from benchbench._models.loaded_model import Classifier, LoadedModel
from benchbench._models.preprocessing import (
    BYTES,
    HALVES,
    IMAGENET,
    UNCHANGED,
    Normalisation,
    describe_normalisation,
    for_grey,
)
from benchbench._options import Options
from benchbench._results.folder import differing_outputs
from benchbench._results.schema import AFTER_A_TRIAL

TRIAL_SIZES = (16, 32, 64, 128, 256)
"""The numbers of images after which a trial tests for a winner. It stops once it has one."""

_MIN_IMAGES = 8
# A wrong configuration may happen to suit one class.
_MIN_CLASSES = 4
_BATCH = 8
_UNFIT_IMAGES = 32
# These corruptions are avoided, because a wrong normalisation can undo them and so score better.
_CHANGES_TONE = ("brightness", "contrast", "fog", "fog_3d", "frost", "snow", "saturate", "flash", "low_light")

_CONFIDENCE_TO_WIN = 0.995
_P_TO_GIVE_UP = 0.05
_MIN_GAIN = 0.01
_MIN_ACCURACY_OVER_CHANCE = 0.1
_ROUNDING = 1e-3
_MASKED = -999
_P_OF_SIGN_TEST = 0.01
_LARGE_GAIN = 0.2

# These are CIFAR-10's statistics, its mean with the narrower std of a widely copied script, and CIFAR-100's.
_CIFAR: tuple[Normalisation, ...] = (
    {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.2435, 0.2616)},
    {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.201)},
    {"mean": (0.5071, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2762)},
)
# BGR models often use ImageNet's numbers without reordering them, or Caffe's means on a 0..255 scale.
_WITH_BGR: tuple[Normalisation, ...] = (
    {name: three[::-1] for name, three in IMAGENET.items()},
    {"mean": (0.485, 0.458, 0.408), "std": BYTES["std"]},
)
_MNIST: Normalisation = {"mean": (0.1307,) * 3, "std": (0.3081,) * 3}


class TrialOutcome(Enum):
    """The verdict on an alternative, compared with the current configuration."""

    BETTER = auto()
    WORSE = auto()
    """A loss, or a gain that is too small to matter."""
    SAME = auto()
    OPEN = auto()
    """The images seen so far do not decide it."""


_NOT_CHOSEN = {
    TrialOutcome.WORSE: "did no better on {} images",
    TrialOutcome.SAME: "gave the same outputs",
    TrialOutcome.OPEN: "were not clearly better or worse on {} images",
}
_UNTESTED = note("Too few clean labelled images were found to test the assumptions about this model.")


class LabelledImage(NamedTuple):
    """An encoded image file with its condition and label."""

    condition: Condition
    content: bytes
    label: int


@dataclass
class Contender:
    """One side of a trial: a configuration of the model, which keeps its logits so no image runs twice."""

    model: LoadedModel
    dry_run: DryRun
    benchmark: Benchmark
    mapping: ClassMapping
    sample: list[LabelledImage]
    options: Options

    def __post_init__(self) -> None:
        classifier = Classifier(self.model, self.model.description())
        # Trials run in fp32, so that --precision does not sway the choice.
        self._runner = replace(
            self.dry_run.scoring(classifier, self.benchmark, self.mapping), precision="fp32"
        )
        self._logits = [torch.empty(0, len(self.benchmark.class_map.labels))]
        self._labels: list[int] = []
        self._seen = 0

    def _geometry(self, condition: Condition) -> Geometry:
        options = self.options.data
        if options.preprocess == "native":  # Not every architecture that is tried has a crop of its own.
            options = replace(options, preprocess="standard")
        return geometry_for(self.benchmark, condition, self._runner.classifier.info, options)

    @property
    def fingerprint(self) -> object:
        """The configuration, and how images are cropped and outputs read, which an outcome depends on."""
        benchmark = self.benchmark
        geometries = map(self._geometry, dict.fromkeys(item.condition for item in self.sample))
        classes = benchmark.name, benchmark.class_map.labels, benchmark.class_map.mask, self.mapping.columns
        return _key(self.model), classes, [(geometry.key, geometry.exif) for geometry in geometries]

    def scores(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the logits and labels of the first `count` images, restricted to the benchmark's classes."""
        pixels = []
        for condition, content, label in self.sample[self._seen : count]:
            with suppress(UnreadableImage, UnfitImage):
                pixels.append(to_pixels(content, self._geometry(condition)))
                self._labels.append(label)
        self._seen = max(self._seen, count)
        if pixels:
            batch_size = min(self.options.run.batch_size or _BATCH, _BATCH)
            with self._runner.active():
                self._logits.append(self._runner.logits_in_batches(np.stack(pixels), batch_size))
        logits, labels = (
            torch.cat(self._logits)[:count],
            torch.tensor(self._labels[:count], dtype=torch.int64),
        )
        if mask := self.benchmark.class_map.mask:
            return logits[:, mask], torch.searchsorted(torch.tensor(mask), labels)
        return logits, labels


class _Alternative(NamedTuple):
    """Another configuration of the model, which differs in one assumed value."""

    key: str
    """The configuration's identity, so that none is tried twice."""
    change: str
    """The difference, as it is described to the user."""
    build: Callable[[], LoadedModel]


def run_trials(
    dry_run: DryRun, mappings: Mappings, data: DataPlan, options: Options, kind: type[Contender] = Contender
) -> DryRun:
    """Try each alternative, and return the dry run of the best, with notices of what the trials showed."""
    first = dry_run.model
    best = _best_configuration(dry_run, mappings, data, options, kind)
    if best.network is first.network and best.hints == first.hints:
        return replace(dry_run, model=best)
    return dry_run_of(best.with_flags(options.model), dry_run.device_model.device, options.run.arithmetic)


def chosen_by_trial(change: str, figures: str, advice: str = "") -> Notice:
    """Return the record that a trial settled something, which `check` compares with the baseline's."""
    return assumption(f"Chose {change} {AFTER_A_TRIAL} on {figures}.{advice and f' {advice}'}")


def _best_configuration(
    dry_run: DryRun, mappings: Mappings, data: DataPlan, options: Options, kind: type[Contender]
) -> LoadedModel:
    """Return the configuration that wins. One that does far better and yet cannot be chosen is a doubt."""

    def untried(model: LoadedModel) -> _Alternative | None:
        return next((other for other in _alternatives(model, list(data)) if other.key not in tried), None)

    first = dry_run.model
    tried = {_key(first), first.arch}
    if first.has_fixed_preprocessing or not untried(first):
        return first
    trusted = _best_sample(data)
    benchmark, sample = trusted or _any_sample(data)
    if len(sample) < _MIN_IMAGES or len({item.label for item in sample}) < 2:
        return first.changed(_UNTESTED)
    if not options.run.quiet:
        log.info(
            "%s: The model does not state all of its preprocessing or its exact architecture. "
            "Testing the likely values on up to %d %s images.",
            first.name,
            len(sample),
            benchmark.name,
        )
    images = [(item.condition, checksum(item.content), item.label) for item in sample]
    current = kind(first, dry_run, benchmark, mappings[benchmark], sample, options)
    choices: list[Notice] = []
    doubts: list[Notice] = []
    outcomes: dict[TrialOutcome, list[str]] = defaultdict(list)
    while other := untried(current.model):
        tried.add(other.key)
        rival = replace(current, model=other.build())
        inputs = dry_run.fingerprint, images, current.fingerprint
        try:
            outcome, figures, is_large = cached_check(
                first.network, other.key, inputs, partial(_trial, current, rival)
            )
        except ForwardFailed:
            continue
        outcomes[outcome].append(other.change)
        if trusted and outcome == TrialOutcome.BETTER:
            choices.append(chosen_by_trial(other.change, figures))
            current, doubts = rival, []
        elif is_large:
            doubts.append(_far_better(other.change, figures))
    notes = [
        note(f"These alternatives {text.format(benchmark.name)}: {'; '.join(outcomes[outcome])}.")
        for outcome, text in _NOT_CHOSEN.items()
        if outcomes[outcome]
    ]
    return current.model.changed(*choices, *doubts[:1], *(notes if trusted else [_UNTESTED]))


def _key(model: LoadedModel) -> str:
    values = model.preprocessing
    return repr(
        [model.arch, values["mean"], values["std"], values["input_size"], values.get("channels") == "bgr"]
    )


def _alternatives(model: LoadedModel, benchmarks: Sequence[Benchmark]) -> Iterator[_Alternative]:
    """Yield the configurations to try. The largest changes come first, since they would hide finer ones."""

    def assuming(values: Mapping[str, Any], change: str) -> _Alternative:
        other = model.assuming(values)
        return _Alternative(_key(other), change, lambda: other)

    now = model.preprocessing
    for size in plausible_sizes(model, benchmarks):
        if size != now["input_size"]:
            yield assuming({"input_size": size}, f"{size_text(size)} px input")
    if "normalisation" in model.unstated:
        for values in _likely_normalisations(model, benchmarks):
            if any(now[name] != three for name, three in values.items()):
                yield assuming(values, describe_normalisation(values))
    if "channel order" in model.unstated and now.get("channels") != "grey":
        order = "rgb" if now.get("channels") == "bgr" else "bgr"
        yield assuming({"channels": order}, f"{order.upper()} channel order ({option('channels', order)})")
    for arch in model.other_architectures:
        yield _Alternative(arch, f"the architecture {arch}", partial(_built_as, arch, model, benchmarks))


def _likely_normalisations(model: LoadedModel, benchmarks: Sequence[Benchmark]) -> list[Normalisation]:
    channels = model.preprocessing.get("channels")
    likely = [IMAGENET, HALVES, UNCHANGED, *model.hints.other_normalisations]
    likely += _CIFAR if any(benchmark.source.is_cifar for benchmark in benchmarks) else ()
    likely += (
        values for benchmark in benchmarks for values in benchmark.class_map.clean_manifest.normalisations
    )
    likely += _WITH_BGR if channels == "bgr" else ()
    return [*map(for_grey, likely), _MNIST] if channels == "grey" else likely


def _built_as(arch: str, model: LoadedModel, benchmarks: Sequence[Benchmark]) -> LoadedModel:
    """Build another architecture that the weights fit, with the input that suits the present one."""
    now, kept = model.preprocessing, ["mean", "std", "channels"]
    stored = [item.source.stored_side for item in benchmarks if not item.class_map.is_imagenet]
    if now["input_size"] in (SMALL_SIZE, *stored):
        kept.append("input_size")
    # Hashing takes time, so only an architecture that wins gets a digest of its own.
    other = replace(model.other_architectures[arch](), sha256=model.sha256)
    return other.assuming({name: now[name] for name in kept if name in now})


def _trial(current: Contender, rival: Contender) -> tuple[TrialOutcome, str, bool]:
    """Return the verdict on the rival, its figures as text, and whether it gets far more images right."""
    for count in sorted({min(look, len(rival.sample)) for look in TRIAL_SIZES}):
        (ours, labels), (theirs, their_labels) = rival.scores(count), current.scores(count)
        if not torch.equal(labels, their_labels):
            return TrialOutcome.OPEN, "", False  # An image can be too narrow for one input size only.
        if (outcome := compare_logits(ours, theirs, labels)) != TrialOutcome.OPEN:
            break
    shown = f"top-1 {_top1(ours, labels):.0%} against {_top1(theirs, labels):.0%}"
    figures = f"{len(labels)} {rival.benchmark.name} images ({shown})"
    return outcome, figures, _moves_the_figure(ours, theirs, labels)


def _top1(logits: Tensor, labels: Tensor) -> float:
    """Return the top-1 accuracy as a fraction."""
    return float((logits.argmax(1) == labels).double().mean())


def compare_logits(alternative: Tensor, current: Tensor, labels: Tensor) -> TrialOutcome:
    """Compare two configurations' logits on the same images, by a paired t-test on the label's margin.

    Accuracy alone would need thousands of images to show a difference of one point.
    """
    if len(labels) < 2:
        return TrialOutcome.OPEN
    if alternative.softmax(1).isnan().any():
        return TrialOutcome.WORSE
    if not differing_outputs(alternative, current, _ROUNDING).any():
        return TrialOutcome.SAME
    alternative, current = _finite(alternative), _finite(current)
    theirs = _label_margin(current, labels)
    gains = _label_margin(alternative, labels) - theirs
    gain, error = float(gains.mean()), float(gains.std()) / len(gains) ** 0.5
    least = _MIN_GAIN * abs(float(theirs.mean()))
    if gain + error * stdtrit(len(gains) - 1, 1 - _P_TO_GIVE_UP) <= least:
        return TrialOutcome.WORSE
    chance = 1 / alternative.shape[1]
    beats_chance = (_top1(alternative, labels) - chance) / (1 - chance) >= _MIN_ACCURACY_OVER_CHANCE
    is_sure = gain > max(least, error * stdtrit(len(gains) - 1, _CONFIDENCE_TO_WIN))
    is_as_right = _top1(alternative, labels) >= _top1(current, labels)
    return TrialOutcome.BETTER if is_sure and beats_chance and is_as_right else TrialOutcome.OPEN


def is_clearly_more(right: NDArray[np.bool_], other: NDArray[np.bool_]) -> bool:
    """Return whether one side is right more often than the other beyond chance, by a sign test."""
    losses, differing = int((other & ~right).sum()), int((other ^ right).sum())
    return differing > 0 and bool(bdtr(losses, differing, 0.5) < _P_OF_SIGN_TEST)


def _moves_the_figure(alternative: Tensor, current: Tensor, labels: Tensor) -> bool:
    """Return whether an alternative gets far more images right, and more than an untrained model might."""
    if not len(labels):
        return False
    right, others = ((logits.argmax(1) == labels).numpy() for logits in (alternative, current))
    # Among a few classes, random weights often tell two apart.
    over_guessing = _LARGE_GAIN * (2 if alternative.shape[1] < 10 else 1)
    guessing = int(labels.bincount().max()) / len(labels)
    bar = max(others.mean() + _LARGE_GAIN, guessing + over_guessing)
    return bool(right.mean() >= bar) and is_clearly_more(right, others)


def _finite(logits: Tensor) -> Tensor:
    """Give a class whose logit is absent or masked the image's lowest real logit."""
    known = logits.isfinite() & (logits > _MASKED)
    lowest = logits.masked_fill(~known, torch.inf).amin(1, keepdim=True)
    return logits.where(known, lowest).nan_to_num(0, 0, 0).double()


def _label_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return how many standard deviations the label's logit stands above each image's mean logit.

    Scaling the logits does not change it, and unlike the loss it is not dominated by a few hard images.
    """
    own = logits.gather(1, labels[:, None])[:, 0]
    return (own - logits.mean(1)) / logits.std(1).clamp_min(1e-30)


def _best_sample(data: DataPlan) -> tuple[Benchmark, list[LabelledImage]] | None:
    """Return images of the set that is best suited to trials, if any has enough of them."""
    suited = {item: rank for item in data if (rank := data[item].benchmark.source.trial_priority) is not None}
    for benchmark in sorted(suited, key=suited.__getitem__):
        sample = labelled_sample(data[benchmark].images_for_trials or data[benchmark], TRIAL_SIZES[-1])
        classes = len({item.label for item in sample})
        if len(sample) >= _MIN_IMAGES and classes >= min(_MIN_CLASSES, len(benchmark.class_map.labels)):
            return benchmark, sample
    return None


def _any_sample(data: DataPlan) -> tuple[Benchmark, list[LabelledImage]]:
    """Return a few of the first set's images. They may mislead, so no alternative is chosen by them."""
    benchmark, image_index = next(iter(data.items()))
    pool, sample = image_index.images_for_trials or image_index, []
    for item in pool.items(np.array(evenly(len(pool), _UNFIT_IMAGES), np.int64)):
        with suppress(OSError, UnreadableImage):
            sample.append(LabelledImage(item.condition, item.read()[0], item.label))
    return benchmark, _shuffled(sample)


def labelled_sample(image_index: ImageIndex, count: int) -> list[LabelledImage]:
    """Return up to `count` readable images, clean or nearly so, of different photographs and shuffled."""
    sample = []
    for item in sorted(_spread(image_index, count), key=lambda item: item.image):
        with suppress(OSError, UnreadableImage):
            content = item.read()[0]
            decode(content, image_index.benchmark.source.stored_size(item.condition.corruption))
            sample.append(LabelledImage(item.condition, content, item.label))
    return _shuffled(sample)


def _spread(image_index: ImageIndex, count: int) -> list[ImageRef]:
    conditions = image_index.benchmark.conditions
    is_mild = np.array(
        [item.corruption not in _CHANGES_TONE and (item.severity or 1) == 1 for item in conditions]
    )
    mild = np.flatnonzero(is_mild[image_index.condition])
    # Images are ranked by id, so that every copy of the data gives the same sample.
    rank = np.argsort(np.argsort(np.array(image_index.ids, dtype=object)))[image_index.image[mild]]
    order = np.lexsort((image_index.condition[mild], rank))
    _, starts, copies = np.unique(rank[order], return_index=True, return_counts=True)
    chosen = [starts[image] + place % copies[image] for place, image in enumerate(evenly(len(starts), count))]
    return list(image_index.items(np.sort(mild[order[chosen]])))


def _shuffled(sample: list[LabelledImage]) -> list[LabelledImage]:
    return [sample[place] for place in np.random.default_rng(0).permutation(len(sample))]


def _far_better(change: str, figures: str) -> Notice:
    return doubt(
        "preprocessing",
        f"The model does far better with {change} on {figures}, but these images cannot show that it was "
        f"trained so. State what training used, with {option('mean')} and {option('std')}, "
        f"{option('channels')}, {option('input_size')} or {option('arch')}.",
    )
