"""Tests, on labelled images, of the assumptions about a model's preprocessing and architecture.

Each alternative is compared with the current configuration on the same images. That is called a trial, and
the alternative is chosen only if it is clearly better.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import bdtr, stdtrit
from torch import Tensor

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.geometry import STANDARD_SIZE
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.errors import log
from benchbench._core.notices import Notice, assumption, doubt, note
from benchbench._core.sizes import Size, size_text
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.decode.pixels import UnfitImage, to_pixels
from benchbench._data.index import ImageIndex, evenly
from benchbench._data.plan import DataPlan, geometry_for
from benchbench._eval.device_model import DeviceModel, ForwardFailed
from benchbench._eval.inference.check_cache import cached_check
from benchbench._eval.inference.trial_images import LabelledImage, labelled_sample
from benchbench._models.loaded_model import LoadedModel
from benchbench._models.preprocessing import (
    BYTES,
    HALVES,
    IMAGENET,
    UNCHANGED,
    Normalisation,
    describe_normalisation,
    for_grey,
    resolve_preprocessing,
    with_flags,
)
from benchbench._options import DataOptions, ModelOptions, Options
from benchbench._stats.agreement import differing_outputs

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
_SMALL_SIZE = 32


@dataclass(frozen=True)
class Alternative:
    """Another configuration of the model, which differs in one assumed value."""

    key: str
    """The configuration's identity, so that none is tried twice."""
    change: str
    """The difference, as it is described to the user."""
    build: Callable[[], LoadedModel]

    @classmethod
    def of(cls, loaded: LoadedModel, options: ModelOptions, change: str = "") -> "Alternative":
        """Wrap a model that is already built."""
        values = _values(loaded, options)
        key = repr([loaded.arch, *(values[name] for name in ("mean", "std", "input_size")), _is_bgr(values)])
        return cls(key, change, lambda: loaded)


def _values(loaded: LoadedModel, options: ModelOptions) -> dict[str, Any]:
    return resolve_preprocessing(with_flags(loaded.hints, options))[0]


def _is_bgr(values: Mapping[str, Any]) -> bool:
    return values.get("channels") == "bgr"


def with_usual(loaded: LoadedModel, values: Mapping[str, Any]) -> LoadedModel:
    """Return the model with other assumed preprocessing values. Recorded values still override them."""
    return replace(loaded, hints=replace(loaded.hints, usual={**loaded.hints.usual, **values}))


def plausible_sizes(
    loaded: LoadedModel, benchmarks: Sequence[Benchmark], options: ModelOptions
) -> list[Size]:
    """Return the input sizes worth trying, likeliest first.

    There are several only if the size is not recorded and some benchmark does not have ImageNet's classes.
    """
    size: Size = _values(loaded, options)["input_size"]
    is_open = loaded.takes_any_size and "input_size" not in with_flags(loaded.hints, options).recorded
    if not is_open or all(DATA_SETS[benchmark.clean].is_imagenet for benchmark in benchmarks):
        return [size]
    large = STANDARD_SIZE if size == _SMALL_SIZE else size
    stored = [side for benchmark in benchmarks if (side := benchmark.stored_side)]
    likeliest = stored[0] if len(stored) == len(benchmarks) and len(set(stored)) == 1 else size
    return list(dict.fromkeys([likeliest, size, large, *stored, _SMALL_SIZE]))


def alternatives(
    loaded: LoadedModel, benchmarks: Sequence[Benchmark], options: ModelOptions
) -> Iterator[Alternative]:
    """Yield the configurations to try. The largest changes come first, since they would hide finer ones."""
    stated, now = with_flags(loaded.hints, options).recorded, _values(loaded, options)
    is_grey = now.get("channels") == "grey"
    for size in plausible_sizes(loaded, benchmarks, options):
        if size != now["input_size"]:
            yield Alternative.of(
                with_usual(loaded, {"input_size": size}), options, f"{size_text(size)} px input"
            )
    if "mean" not in stated and "std" not in stated:
        cifar = _CIFAR if any(benchmark.is_cifar for benchmark in benchmarks) else ()
        bgr = _WITH_BGR if _is_bgr(now) else ()
        own = [values for benchmark in benchmarks for values in benchmark.clean_manifest.normalisations]
        likely = [IMAGENET, HALVES, UNCHANGED, *loaded.hints.other_normalisations, *cifar, *own, *bgr]
        for values in [*map(for_grey, likely), _MNIST] if is_grey else likely:
            if any(tuple(now[name]) != three for name, three in values.items()):
                yield Alternative.of(with_usual(loaded, values), options, describe_normalisation(values))
    if "channels" not in stated and not loaded.hints.knows_channels and not is_grey:
        order = "rgb" if _is_bgr(now) else "bgr"
        change = f"{order.upper()} channel order (--channels {order})"
        yield Alternative.of(with_usual(loaded, {"channels": order}), options, change)
    kept: dict[str, Any] = {name: now[name] for name in ("mean", "std", "channels") if name in now}
    if now["input_size"] in (_SMALL_SIZE, *(item.stored_side for item in benchmarks if not item.is_imagenet)):
        kept["input_size"] = now["input_size"]
    for arch, build in loaded.other_architectures.items():
        yield Alternative(arch, f"the architecture {arch}", _with_kept_values(build, kept))


def _with_kept_values(build: Callable[[], LoadedModel], kept: Mapping[str, Any]) -> Callable[[], LoadedModel]:
    return lambda: with_usual(build(), kept)


TRIAL_SIZES = (16, 32, 64, 128, 256)
"""The numbers of images after which a trial tests for a winner. It stops once it has one."""

_CONFIDENCE_TO_WIN = 0.995
_P_TO_GIVE_UP = 0.05
_MIN_GAIN = 0.01
_MIN_ACCURACY_OVER_CHANCE = 0.1
_ROUNDING = 1e-3
_MASKED = -999
_P_OF_SIGN_TEST = 0.01
_LARGE_GAIN = 0.2


class TrialOutcome(Enum):
    """The verdict on an alternative, compared with the current configuration."""

    BETTER = auto()
    WORSE = auto()
    """A loss, or a gain that is too small to matter."""
    SAME = auto()
    OPEN = auto()
    """The images seen so far do not decide it."""


def top1(logits: Tensor, labels: Tensor) -> float:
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
    beats_chance = (top1(alternative, labels) - chance) / (1 - chance) >= _MIN_ACCURACY_OVER_CHANCE
    is_sure = gain > max(least, error * stdtrit(len(gains) - 1, _CONFIDENCE_TO_WIN))
    is_as_right = top1(alternative, labels) >= top1(current, labels)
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


_MIN_IMAGES = 8
# A wrong configuration may happen to suit one class.
_MIN_CLASSES = 4
_BATCH = 8
_UNFIT_IMAGES = 32
_UNTESTED = note("Too few clean labelled images were found to test the assumptions about this model.")


@dataclass
class _Configuration:
    """One side of a trial. Its logits are cached, so no image is run twice."""

    loaded: LoadedModel
    device_model: DeviceModel
    benchmark: Benchmark
    sample: list[LabelledImage]
    batch_size: int
    options: DataOptions
    _logits: list[Tensor] = field(default_factory=list)
    _labels: list[int] = field(default_factory=list)
    _seen: int = 0

    @property
    def scored_as(self) -> object:
        """How the images are framed and the outputs read, which a trial's outcome depends on."""
        benchmark, model = self.benchmark, self.device_model
        conditions = dict.fromkeys(item.condition for item in self.sample)
        framing = [geometry_for(benchmark, item, model.classifier.info, self.options) for item in conditions]
        geometries = [(geometry.key, geometry.exif) for geometry in framing]
        return benchmark.name, benchmark.classes, benchmark.class_mask, model.columns, geometries

    def scores(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the logits and labels of the first `count` images, restricted to the benchmark's classes."""
        benchmark, info, pixels = self.benchmark, self.device_model.classifier.info, []
        for condition, content, label in self.sample[self._seen : count]:
            with suppress(UnreadableImage, UnfitImage):
                pixels.append(to_pixels(content, geometry_for(benchmark, condition, info, self.options)))
                self._labels.append(label)
        self._seen = max(self._seen, count)
        if pixels:
            with self.device_model.active():
                self._logits.append(self.device_model.logits_in_batches(np.stack(pixels), self.batch_size))
        logits = torch.cat([torch.empty(0, len(benchmark.classes)), *self._logits])[:count]
        labels = torch.tensor(self._labels[:count], dtype=torch.int64)
        if mask := benchmark.class_mask:
            return logits[:, mask], torch.searchsorted(torch.tensor(mask), labels)
        return logits, labels


def _configured(
    loaded: LoadedModel,
    model: DeviceModel,
    benchmark: Benchmark,
    sample: list[LabelledImage],
    options: Options,
) -> _Configuration:
    # Not every architecture that is tried has a crop of its own.
    framing = (
        replace(options.data, preprocess="standard") if options.data.preprocess == "native" else options.data
    )
    batch_size = min(options.run.batch_size or _BATCH, _BATCH)
    return _Configuration(loaded, model, benchmark, sample, batch_size, framing)


def trial_scores(
    loaded: LoadedModel, model: DeviceModel, benchmark: Benchmark, images: ImageIndex, options: Options
) -> tuple[Tensor, Tensor]:
    """Return a model's logits for a trial's worth of these images, and their labels."""
    sample = labelled_sample(images, TRIAL_SIZES[-1]) if len(images) else []
    return _configured(loaded, model, benchmark, sample, options).scores(len(sample))


def run_trials(
    loaded: LoadedModel,
    data: DataPlan,
    device_model_of: Callable[[LoadedModel, Benchmark], DeviceModel],
    options: Options,
    fingerprint: object,
) -> LoadedModel:
    """Try each alternative and return the best configuration, with notes that say what the trials showed.

    An alternative that does far better and yet cannot be chosen is a doubt. A trial is not run again for the
    same module, `fingerprint` and images.
    """

    def untried(loaded: LoadedModel) -> Alternative | None:
        others = alternatives(loaded, list(data), options.model)
        return next((other for other in others if other.key not in tried), None)

    tried = {Alternative.of(loaded, options.model).key, loaded.arch}
    if loaded.has_fixed_preprocessing or not untried(loaded):
        return loaded
    found = _best_sample(data)
    benchmark, sample = found or _any_sample(data)
    if len(sample) < _MIN_IMAGES or len({item.label for item in sample}) < 2:
        return loaded.changed(_UNTESTED)
    if not options.run.quiet:
        log.info(
            "%s: The model does not state all of its preprocessing or its exact architecture. "
            "Testing the likely values on up to %d %s images.",
            loaded.name,
            len(sample),
            benchmark.name,
        )

    def configure(loaded: LoadedModel) -> _Configuration:
        return _configured(loaded, device_model_of(loaded, benchmark), benchmark, sample, options)

    images = [(item.condition, checksum(item.content), item.label) for item in sample]
    current = configure(loaded)
    changes: list[str] = []
    doubts: list[Notice] = []
    outcomes: dict[TrialOutcome, list[str]] = {outcome: [] for outcome in TrialOutcome}
    while other := untried(current.loaded):
        tried.add(other.key)
        alternative = configure(other.build())
        try:
            inputs = fingerprint, images, Alternative.of(current.loaded, options.model).key, current.scored_as
            outcome, figures, is_large = cached_check(
                loaded.network, other.key, inputs, partial(_run_trial, current, alternative)
            )
        except ForwardFailed:
            continue
        outcomes[outcome].append(other.change)
        if found and outcome == TrialOutcome.BETTER:
            changes.append(f"Chose {other.change} after a trial on {figures}.")
            current, doubts = alternative, []
        elif is_large:
            doubts.append(_far_better(other.change, figures))
    notes = map(note, _notes(outcomes, benchmark)) if found else [_UNTESTED]
    return current.loaded.changed(*map(assumption, changes), *doubts[:1], *notes)


def _far_better(change: str, figures: str) -> Notice:
    return doubt(
        "preprocessing",
        f"The model does far better with {change} on {figures}, but these images cannot show that it was "
        "trained so. State what training used, with --mean and --std, --channels, --input-size or --arch.",
    )


def _any_sample(data: DataPlan) -> tuple[Benchmark, list[LabelledImage]]:
    """Return a few of the first set's images. They may mislead, so no alternative is chosen by them."""
    benchmark, image_index = next(iter(data.items()))
    pool, sample = image_index.trial_pool or image_index, []
    for item in pool.items(np.array(evenly(len(pool), _UNFIT_IMAGES), np.int64)):
        with suppress(OSError, UnreadableImage):
            sample.append(LabelledImage(item.condition, item.read()[0], item.label))
    return benchmark, [sample[place] for place in np.random.default_rng(0).permutation(len(sample))]


def _best_sample(data: DataPlan) -> tuple[Benchmark, list[LabelledImage]] | None:
    def priority(benchmark: Benchmark) -> int | None:
        return data[benchmark].benchmark.trial_priority

    for benchmark in sorted(data, key=lambda benchmark: priority(benchmark) or 0):
        if priority(benchmark) is not None:
            sample = labelled_sample(data[benchmark].trial_pool or data[benchmark], TRIAL_SIZES[-1])
            classes = len({item.label for item in sample})
            if len(sample) >= _MIN_IMAGES and classes >= min(_MIN_CLASSES, len(benchmark.classes)):
                return benchmark, sample
    return None


def _run_trial(current: _Configuration, alternative: _Configuration) -> tuple[TrialOutcome, str, bool]:
    for count in sorted({min(look, len(alternative.sample)) for look in TRIAL_SIZES}):
        (ours, labels), (theirs, their_labels) = alternative.scores(count), current.scores(count)
        if not torch.equal(labels, their_labels):
            return TrialOutcome.OPEN, "", False  # An image can be too narrow for one input size only.
        if (outcome := compare_logits(ours, theirs, labels)) != TrialOutcome.OPEN:
            break
    shown = f"top-1 {top1(ours, labels):.0%} against {top1(theirs, labels):.0%}"
    figures = f"{len(labels)} {alternative.benchmark.name} images ({shown})"
    return outcome, figures, _moves_the_figure(ours, theirs, labels)


def _notes(outcomes: dict[TrialOutcome, list[str]], benchmark: Benchmark) -> list[str]:
    sentences = {
        TrialOutcome.WORSE: f"These alternatives did no better on {benchmark.name} images",
        TrialOutcome.SAME: "These alternatives gave the same outputs",
        TrialOutcome.OPEN: f"These alternatives were not clearly better or worse on {benchmark.name} images",
    }
    return [
        f"{text}: {'; '.join(outcomes[outcome])}." for outcome, text in sentences.items() if outcomes[outcome]
    ]
