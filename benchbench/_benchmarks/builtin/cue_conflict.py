"""The cue-conflict images, which have the shape of one class and the texture of another."""

import re

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._metrics.metrics import Metric, builtin_metric
from benchbench._metrics.outcomes import Outcomes, Scoring
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.intervals import Estimate, Flags, wilson
from benchbench._stats.paired import Linearised

_STIMULUS = re.compile(r"(?P<shape>[a-z]+)/(?P=shape)[0-9]+-(?P<texture>[a-z]+)[0-9]+\.\w+")


class CueConflict(Benchmark):
    """A test of whether a model goes by shape or by texture. An image's label is its shape."""

    name = "cue-conflict"
    metrics = ("shape_bias",)
    is_imagenet = False
    stored_side = 224
    pooling = "mean"
    may_score_near_chance = True
    caveat = "Shape bias describes how a model decides, not how often it is right."

    def check_name(self, image: str) -> None:
        self.texture_of(image)

    def texture_of(self, image: str) -> int:
        """Return the class of an image's texture, which only its name tells."""
        if not (found := _STIMULUS.fullmatch(image.lower())) or found["texture"] not in self.classes:
            raise BenchbenchError(
                f"{image} is not named as a cue-conflict image is, such as cat/cat4-bird2.png, so its "
                "texture is unknown. Give the set under its own names, without the edges and silhouettes."
            )
        return self.classes.index(found["texture"])

    def notes(self, result: BenchmarkResult) -> list[str]:
        if not (counts := result.counts):
            return []
        return [
            f"Of {counts['conflicts']:,} images whose shape and texture differ, the model named the shape of "
            f"{counts['shape']:,} and the texture of {counts['texture']:,}. Shape bias is the first as a "
            "share of both. For people it is about 96."
        ]


def _decisions(outcomes: Outcomes) -> tuple[Flags, Flags, Flags]:
    """Return which images have a conflict, and which of those were decided by shape and by texture."""
    assert isinstance(outcomes.benchmark, CueConflict)
    texture = np.array(list(map(outcomes.benchmark.texture_of, outcomes.source_names)))[outcomes.source]
    conflicts = texture != outcomes.label
    return conflicts, conflicts & outcomes.correct, conflicts & (outcomes.floats("prediction") == texture)


@builtin_metric
class _ShapeBias(Metric):
    """Shape bias is the share of decisions by shape among those by shape or texture, pooled over images."""

    name, label, headline = "shape_bias", "shape bias", True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        conflicts, shape, texture = (int(flags.sum()) for flags in _decisions(scoring.outcomes))
        scoring.counts |= {"conflicts": conflicts, "shape": shape, "texture": texture}
        # A model that guesses names one of an image's two classes this often.
        if conflicts and shape + texture <= 2 * conflicts / len(scoring.outcomes.benchmark.classes):
            scoring.doubt(
                "chance",
                "The model names an image's shape or texture no more often than chance would, so it has no "
                "shape bias to speak of. Check its weights, --mean and --std on ImageNet's val.",
            )
        return wilson(shape / (shape + texture), shape + texture) if shape + texture else None

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        _, shape, texture = _decisions(outcomes)
        if not (decided := int((shape | texture).sum())):
            return None
        ratio = Linearised.of(outcomes.means(shape), np.ones(1)).over(
            Linearised.of(outcomes.means(shape | texture), np.ones(1))
        )
        return Linearised(ratio.value, ratio.influence, ratio.sources, 1 / decided, 1.0)
