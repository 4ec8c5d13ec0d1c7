"""Trying what was only assumed about a model on a few labelled images.

The usual choice meets each alternative on the same images, and keeps its place unless clearly beaten.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from benchbench._benchmarks.table import Benchmark
from benchbench._data.pixels import UnreadableImage, to_pixels
from benchbench._engine.alternatives import Alternative, alternatives
from benchbench._engine.evidence import LOOKS, Verdict, judge, top1
from benchbench._engine.plan import Data, labelled_sample
from benchbench._engine.runner import ForwardFailed, Runner
from benchbench._models.built import Built
from benchbench._options import ModelOptions

# ImageNet-A is not among them: its images were chosen to defeat a rightly configured model.
_PREFERRED_SETS = (
    "imagenet",
    "cifar10",
    "cifar100",
    "custom",
    "imagenet-v2",
    "imagenet-r",
    "imagenet-sketch",
)
# A wrong normalisation can undo these, and would then really score better.
_CHANGES_TONE = ("brightness", "contrast", "fog", "fog_3d", "frost", "snow", "saturate", "flash", "low_light")
_BATCH = 8


class _Images:
    def __init__(self, data: Data, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        sample = [
            item
            for item in labelled_sample(data, benchmark, LOOKS[-1])
            if item[0].corruption not in _CHANGES_TONE and (item[0].severity or 0) <= 2
        ]
        # Shuffled, so that every prefix is spread over the classes.
        self.items = [sample[index] for index in np.random.default_rng(0).permutation(len(sample))]


class _Entrant:
    """One configuration, with its logits on as many images as have been asked for."""

    def __init__(self, built: Built, runner: Runner, images: _Images) -> None:
        self.built, self.runner, self.images = built, runner, images
        self._logits: list[Tensor] = []
        self._labels: list[int] = []
        self._seen = 0

    def scores(self, count: int) -> tuple[Tensor, Tensor]:
        """Logits and labels, among the classes that compete."""
        benchmark, items = self.images.benchmark, self.images.items[self._seen : count]
        pixels = []
        for condition, content, label in items:
            with suppress(UnreadableImage):
                pixels.append(
                    to_pixels(content, benchmark.geometry(condition, self.runner.classifier.info, "standard"))
                )
                self._labels.append(label)
        if pixels:
            with self.runner.active():
                for start in range(0, len(pixels), _BATCH):
                    self._logits.append(self.runner.logits(np.stack(pixels[start : start + _BATCH])).cpu())
        self._seen += len(items)
        logits = torch.cat(self._logits) if self._logits else torch.empty(0, len(benchmark.classes))
        labels = torch.tensor(self._labels, dtype=torch.int64)
        if mask := benchmark.class_mask:
            logits, labels = logits[:, mask], torch.searchsorted(torch.tensor(mask), labels)
        return logits, labels


def run_trials(
    built: Built, data: Data, runner_of: Callable[[Built, Benchmark], Runner], options: ModelOptions
) -> Built:
    """The configuration to run, with a record of what the trials showed."""
    if built.is_settled or not any(alternatives(built, list(data), options)):
        return built
    if not (
        images := next((found for found in _image_sets(data) if len(found.items) >= LOOKS[0] // 2), None)
    ):
        return built.changed(notes=["Too few clean labelled images to try any alternative on."])
    leader = _Entrant(built, runner_of(built, images.benchmark), images)
    tried = {Alternative.of(built, options).key, built.arch}
    changes: list[str] = []
    outcomes: dict[Verdict, list[str]] = {verdict: [] for verdict in Verdict}
    while other := next(
        (a for a in alternatives(leader.built, list(data), options) if a.key not in tried), None
    ):
        tried.add(other.key)
        try:
            rival = _Entrant(candidate := other.build(), runner_of(candidate, images.benchmark), images)
            verdict, figures = _race(leader, rival, len(images.items))
        except ForwardFailed:
            continue
        if verdict == Verdict.BETTER:
            changes.append(f"Chose {other.change} after a trial on {figures}.")
            leader = rival
        else:
            outcomes[verdict].append(other.change)
    return leader.built.changed(assumptions=changes, notes=_notes(outcomes, images.benchmark))


def _image_sets(data: Data) -> Iterator[_Images]:
    order = {name: place for place, name in enumerate(_PREFERRED_SETS)}
    for benchmark in sorted(data, key=lambda benchmark: order.get(benchmark.name, len(order))):
        if benchmark.name in order or benchmark.manifest.corruptions:
            yield _Images(data, benchmark)


def _race(leader: _Entrant, rival: _Entrant, available: int) -> tuple[Verdict, str]:
    for count in sorted({min(look, available) for look in LOOKS}):
        ours, labels = rival.scores(count)
        theirs = leader.scores(count)[0][: len(ours)]
        if (verdict := judge(ours, theirs, labels)) != Verdict.OPEN:
            break
    shown = f"top-1 {top1(ours, labels):.0%} against {top1(theirs, labels):.0%}"
    return verdict, f"{len(labels)} {rival.images.benchmark.name} images ({shown})"


def _notes(outcomes: dict[Verdict, list[str]], benchmark: Benchmark) -> list[str]:
    sentences = {
        Verdict.WORSE: f"Did no better in a trial on {benchmark.name} images",
        Verdict.SAME: "Gave the same outputs",
        Verdict.OPEN: f"Could not be ruled out on the {benchmark.name} images tried",
    }
    return [
        f"{text}: {'; '.join(outcomes[verdict])}." for verdict, text in sentences.items() if outcomes[verdict]
    ]
