"""The figures of a pair of runs, which say how many answers changed even where top-1 did not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from benchbench._benchmarks.base import Benchmark
from benchbench._core.text import counted
from benchbench._metrics.base import Metric, Outcomes
from benchbench._metrics.benchmark_metrics import Aupr
from benchbench._results.schema import MetricValue
from benchbench._stats.agreement import AnswerCounts
from benchbench._stats.intervals import Estimate, Flags


@dataclass(kw_only=True)
class PairMetric(Metric):
    """A figure that no run has on its own, but only against another."""

    name: str
    label: str
    better: Literal["higher", "lower"]
    definition: str
    of_counts: Callable[[AnswerCounts], Estimate]
    needs_right_answers: bool = True

    def applies_to(self, benchmark: Benchmark) -> bool:
        # Images that are there to be detected belong to none of the model's classes.
        return not (self.needs_right_answers and Aupr.name in benchmark.metrics)


PAIR_METRICS = {
    metric.name: metric
    for metric in (
        PairMetric(
            name="agreement",
            label="agreement",
            better="higher",
            definition="Agreement is the share of answers that are the same class, right or wrong.",
            of_counts=AnswerCounts.agreement,
            needs_right_answers=False,
        ),
        PairMetric(
            name="negative_flips",
            label="negative flip rate",
            better="lower",
            definition="Negative flips are the share of all answers that went from right to wrong.",
            of_counts=AnswerCounts.negative_flips,
        ),
        PairMetric(
            name="error_consistency",
            label="error consistency",
            better="higher",
            definition="Error consistency (kappa) is 100 if both err on the same images, and 0 at chance.",
            of_counts=AnswerCounts.error_consistency,
        ),
    )
}


@dataclass(frozen=True)
class Agreement:
    """How a second run's answers differ from a first one's, on the rows that they share."""

    answers: int
    changed: int
    flips: tuple[int, int] | None
    """How many went from right to wrong, and from wrong to right. None where no answer is right."""
    figures: dict[str, MetricValue]

    @classmethod
    def of(cls, first: Outcomes, second: Outcomes, kept: Flags, *, is_one_model: bool = False) -> Self:
        """Count the `kept` rows of two runs that have the same rows in the same order."""
        is_changed, source = changed_rows(first, second)[kept], first.original[first.source[kept]]
        counts = AnswerCounts(first.correct[kept], second.correct[kept], is_changed, source)
        found = {
            name: metric.of_counts(counts)
            for name, metric in PAIR_METRICS.items()
            if metric.applies_to(first.benchmark)
        }
        if is_one_model and not counts.changed:  # It would agree with itself on unseen images too.
            found = {name: Estimate(item.value, item.value, item.value) for name, item in found.items()}
        flips = (counts.broken, counts.fixed) if "negative_flips" in found else None
        figures = {name: MetricValue.of(item, 100) for name, item in found.items()}
        return cls(counts.rows, counts.changed, flips, figures)

    @property
    def figures_text(self) -> str:
        """The figures and their intervals as a sentence."""
        phrases = (
            f"{PAIR_METRICS[name].label} {item.value:z.2f} ({item.low:z.2f} to {item.high:z.2f})"
            for name, item in self.figures.items()
        )
        return f"{', '.join(phrases).capitalize()}."

    def __str__(self) -> str:
        text = changed_text(self.changed, self.answers)
        if not (self.changed and self.flips):
            return text
        broken, fixed = self.flips
        return (
            f"{text}: {broken:,} went from right to wrong, and {fixed:,} from wrong to right, while "
            f"{self.changed - broken - fixed:,} got another wrong class"
        )


def changed_text(changed: int, answers: int) -> str:
    """Return a phrase such as "12 of 400 answers changed"."""
    return f"{changed:,} of {counted(answers, 'answer')} changed"


def changed_rows(first: Outcomes, second: Outcomes) -> Flags:
    """Return in which of their rows two runs predict different classes."""
    is_changed: Flags = first.rows["prediction"].to_numpy() != second.rows["prediction"].to_numpy()
    return is_changed
