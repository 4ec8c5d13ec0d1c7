"""Accuracy that is no better than guessing."""

from collections.abc import Iterator, Mapping

from benchbench._benchmarks.base import Benchmark
from benchbench._core.text import some_of
from benchbench._results.schema import MetricValue

# Shares of the way from chance to 100%. AlexNet has 56% on val and 11% or more on the shifted sets.
_NEAR_CHANCE_CLEAN = 0.05
_NEAR_CHANCE_SHIFTED = 0.02
# On few images, guessing gets this far by luck.
_LUCKY = 0.25


def near_chance(benchmark: Benchmark, figures: Mapping[str, MetricValue]) -> Iterator[str]:
    """Yield a text if the model seems to guess, on a benchmark where no sound model does."""
    if benchmark.may_score_near_chance:
        return
    chance = 1 / max(len(benchmark.shown_classes), 2)
    least = _NEAR_CHANCE_CLEAN if benchmark.is_clean else _NEAR_CHANCE_SHIFTED
    outputs = benchmark.output_classes
    order = "sorted wnids" if outputs == Benchmark().output_classes else some_of(outputs, 3)
    # Always answering the largest class gives a good top-1.
    for key, label in (("top1", "Top-1"), ("balanced_accuracy", "Balanced accuracy")):
        if not (figure := figures.get(key)):
            continue
        share = (figure.value / 100 - chance) / (1 - chance)
        if share < least or (benchmark.is_clean and share < _LUCKY and figure.low / 100 <= chance):
            yield (
                f"{label} is {figure.value:.1f}%, near chance ({chance:.1%}) or below it. Likely causes: "
                "untrained weights; the wrong --arch or --channels; the wrong --mean and --std, or a model "
                f"that also normalises inside; outputs in another class order than {order}; wrong labels, or "
                "labels in another numbering."
            )
            return
