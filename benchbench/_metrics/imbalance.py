"""Classes of unequal size, which make top-1 misleading."""

from collections.abc import Iterator, Mapping

from benchbench._core.text import counted, printable, some_of
from benchbench._metrics.outcomes import Scoring
from benchbench._results.schema import MetricValue

_MISLEADING_POINTS = 3
# With fewer, a single image moves either figure by that much.
_MIN_IMAGES = 30


def is_top1_misleading(metrics: Mapping[str, MetricValue]) -> bool:
    """Return whether top-1 lies far from the balanced accuracy, which only unequal classes can cause."""
    top1, balanced = metrics.get("top1"), metrics.get("balanced_accuracy")
    return bool(top1 and balanced and abs(top1.value - balanced.value) >= _MISLEADING_POINTS)


def imbalance_notes(scoring: Scoring, metrics: Mapping[str, MetricValue]) -> Iterator[str]:
    """Yield notes about the class sizes of the user's own set."""
    benchmark, perturbation = scoring.outcomes.benchmark, scoring.setup.perturbation
    if not (benchmark.own_classes and "balanced_accuracy" in metrics):
        return
    found = scoring.outcomes.by_class
    sizes = {
        benchmark.classes[label]: int(size) for label, size in zip(found.labels, found.images, strict=True)
    }
    is_drawn = scoring.setup.sample or (perturbation and perturbation.drawn_from)
    if is_drawn and (absent := [name for name in benchmark.shown_classes if name not in sizes]):
        yield f"Balanced accuracy leaves out the classes of which no image was drawn: {some_of(absent)}."
    # A computed benchmark has the clean set's classes, and would repeat its note.
    if is_top1_misleading(metrics) and not perturbation and sum(sizes.values()) >= _MIN_IMAGES:
        largest, smallest = max(sizes, key=sizes.__getitem__), min(sizes, key=sizes.__getitem__)
        yield (
            f"Top-1 is {metrics['top1'].value:.1f}, but balanced accuracy, which counts every class equally, "
            f"is {metrics['balanced_accuracy'].value:.1f}. The classes are imbalanced: "
            f"'{printable(largest)}' has {counted(sizes[largest], 'image')} and '{printable(smallest)}' has "
            f"{sizes[smallest]:,}."
        )
