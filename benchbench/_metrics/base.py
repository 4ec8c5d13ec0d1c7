"""The base classes of metrics, and what they are given: a benchmark's rows as arrays, and the clean rows."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from benchbench._benchmarks.base import CONDITION_FIELDS, Benchmark
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import option
from benchbench._core.extras import LazyModule
from benchbench._core.notices import DoubtKind, Notice, doubt, note, warning
from benchbench._core.text import counted
from benchbench._results.folder import ResultRecord
from benchbench._results.rows import ALREADY_WRONG, PUBLIC_COLUMNS, metric_column
from benchbench._results.schema import (
    WOULD_BIAS,
    BenchmarkResult,
    BenchmarkSetup,
    CleanReference,
    Grouping,
    MetricValue,
    Sample,
)
from benchbench._stats.intervals import (
    UPPER_QUANTILE,
    ClassAccuracies,
    Codes,
    ConditionMeans,
    Estimate,
    Flags,
    Floats,
    Linearised,
    Mean,
    bounded,
)

if TYPE_CHECKING:
    import pandas
else:
    pandas = LazyModule("pandas")  # Only for a public annotation. --help should not wait for pandas.


_MAIN_COLUMNS = ("image", *CONDITION_FIELDS, "label", "prediction", "rank", "checksum")
_TELLING_CLASS_MIX = 0.02


def text_codes(column: pa.ChunkedArray) -> tuple[Codes, list[str]]:
    """Return a dictionary-coded column as numbers, with -1 for null, and the texts that they stand for."""
    coded = column.unify_dictionaries().combine_chunks()
    return coded.indices.fill_null(-1).to_numpy(), coded.dictionary.to_pylist()


def condition_codes(benchmark: Benchmark, rows: pa.Table) -> Codes:
    """Return each row's position in `benchmark.conditions`, or -1 for a condition that it no longer has."""
    conditions = benchmark.conditions
    known, found = np.zeros(len(conditions), np.int64), np.zeros(len(rows), np.int64)
    for name in (name for name in CONDITION_FIELDS if name in rows.column_names):
        values, column = [getattr(condition, name) for condition in conditions], rows[name]
        if column.null_count == len(rows) and set(values) == {None}:
            continue
        # Each field is one digit of a number. The digit 0 stands for a value that no condition has.
        digits = {value: digit for digit, value in enumerate(dict.fromkeys(values), 1)}
        if pa.types.is_dictionary(column.type):
            codes, texts = text_codes(column)
            digit_of_row = np.array([digits.get(text, 0) for text in (*texts, None)], np.int32)[codes]
        else:
            digit_of_row = pc.index_in(column, pa.array(digits, column.type)).fill_null(-1).to_numpy() + 1
        known *= len(digits) + 1
        known += [digits[value] for value in values]
        found *= len(digits) + 1
        found += digit_of_row
    return np.asarray(_positions(found, known), dtype=np.int32)


def _positions(items: Sequence[str] | Codes, among: Sequence[str] | Codes) -> Codes:
    """Return each item's position among others, or -1 if it is absent."""
    import pandas as pd

    return pd.Index(among).get_indexer(pd.Index(items, copy=False))


@dataclass(frozen=True)
class Outcomes:
    """One benchmark's rows, with each row's condition and source image as a number."""

    benchmark: Benchmark
    rows: pa.Table
    condition: Codes
    source: Codes
    source_names: list[str]
    pool: int = 0
    """How many source images the run had to draw from. Without a sample it scored them all."""
    grouping: Grouping | None = None
    """The groups that a stored result records."""

    @classmethod
    def of(cls, benchmark: Benchmark, rows: pa.Table, sample: Sample | None = None) -> "Outcomes":
        """Number the conditions and source images of stored rows."""
        import pandas as pd

        image, names = text_codes(rows["image"])
        present = np.flatnonzero(np.bincount(image))
        photographs = pd.Index([benchmark.source.photograph_of(names[i]) for i in present])
        codes, sources = pd.factorize(photographs, sort=True)
        source_of_image = np.zeros(len(names), dtype=np.int32)
        source_of_image[present] = codes
        pool = sample.drawn_from if sample else len(sources)
        return cls(
            benchmark, rows, condition_codes(benchmark, rows), source_of_image[image], list(sources), pool
        )

    @classmethod
    def of_result(cls, result: ResultRecord, name: str, *, with_pairing_rows: bool = False) -> "Outcomes":
        """Read the rows of one of a result's benchmarks."""
        benchmark = recorded_benchmark(name, result.benchmarks[name])
        # Only a benchmark of many conditions has so many rows that their other columns would cost memory.
        columns = _MAIN_COLUMNS if benchmark.conditions[1:] else PUBLIC_COLUMNS
        rows = result._rows(name, columns, with_pairing_rows=with_pairing_rows)
        stored = result.benchmarks[name]
        return replace(cls.of(benchmark, rows, stored.sample), grouping=stored.grouping)

    def only(self, rows: Codes) -> "Outcomes":
        """Return the outcomes of these rows, in this order."""
        if len(rows) == len(self.source) and (np.diff(rows) == 1).all():
            return self
        is_kept = np.bincount(self.source[rows], minlength=len(self.source_names)) > 0
        source = (np.cumsum(is_kept, dtype=np.int32) - 1)[self.source[rows]]
        names = list(compress(self.source_names, is_kept))
        return replace(
            self, rows=self.rows.take(rows), condition=self.condition[rows], source=source, source_names=names
        )

    def without_pairing_rows(self) -> "Outcomes":
        """Return a clean set's own sample, without the rows that were scored only to pair with others."""
        has_column = "partner" in self.rows.column_names
        return self.only(np.flatnonzero(self.rows["partner"].is_null())) if has_column else self

    @property
    def weight(self) -> float:
        """How many of the pool's images each drawn one stands for."""
        return self.pool / len(self.without_pairing_rows().source_names)

    def floats(self, column: str) -> Floats:
        """Return a column of numbers."""
        return np.asarray(self.rows[column], dtype=np.float64)

    def where(self, column: str, text: str) -> Flags:
        """Return which rows hold this text in a column."""
        codes, texts = text_codes(self.rows[column])
        return np.isin(codes, [code for code, found in enumerate(texts) if found == text])

    @cached_property
    def rank(self) -> Codes:
        """The label's place among each row's logits, from 1."""
        return np.asarray(self.rows["rank"])

    @cached_property
    def correct(self) -> Flags:
        """Whether each row's prediction is its label."""
        return np.asarray(self.rank == 1)

    @property
    def correct_before_attack(self) -> Flags:
        """Whether each row's clean image was classified correctly."""
        is_attacked = self.rows["broken_by"].null_count < len(self.rows)
        return ~self.where("broken_by", ALREADY_WRONG) if is_attacked else self.correct

    @cached_property
    def label(self) -> Codes:
        """Each row's label."""
        return np.asarray(self.rows["label"])

    @property
    def is_official(self) -> bool:
        """Whether the images are an official set's, whose published figures count every copy as an image."""
        return self.benchmark.is_builtin and not self.benchmark.source.is_custom

    @cached_property
    def original(self) -> Codes:
        """For each source image, the first one whose files have the same bytes."""
        sources = len(self.source_names)
        if self.is_official or "checksum" not in self.rows.column_names:
            return np.arange(sources)
        # Different photographs may agree under one condition, as when it turns them black.
        checksums = self.rows["checksum"].to_numpy()
        low, high = np.full(sources, checksums.max()), np.full(sources, checksums.min())
        np.minimum.at(low, self.source, checksums)
        np.maximum.at(high, self.source, checksums)
        _, first, copy = np.unique(np.stack([low, high], 1), axis=0, return_index=True, return_inverse=True)
        return np.asarray(first[copy.ravel()])

    @cached_property
    def required(self) -> Flags:
        """Which of the benchmark's conditions the metrics average over."""
        needed = set(self.benchmark.required_conditions)
        return np.array([condition in needed for condition in self.benchmark.conditions])

    @property
    def is_scored(self) -> Flags:
        """Which rows are under a condition that the metrics average over."""
        return np.asarray(self.required[self.condition])

    def under(self, corruptions: Collection[str]) -> Flags:
        """Return which of the benchmark's conditions belong to these corruptions."""
        return np.array([condition.corruption in corruptions for condition in self.benchmark.conditions])

    @cached_property
    def errors(self) -> ConditionMeans:
        """The error rate under each condition."""
        return self.means(~self.correct)

    @cached_property
    def by_class(self) -> ClassAccuracies:
        """The accuracy of each class, over the conditions that the metrics average."""
        kept = self.is_scored
        return ClassAccuracies(
            self.correct[kept], self.label[kept], self.source[kept], len(self.source_names), self.original
        )

    def means(self, outcome: Flags, keep: Flags | slice = slice(None)) -> ConditionMeans:
        """Return the rate of a yes-or-no outcome under each condition."""
        shape = len(self.benchmark.conditions), len(self.source_names)
        return ConditionMeans(outcome[keep], self.condition[keep], self.source[keep], shape, self.original)

    def linearised(self, rates: ConditionMeans) -> Linearised:
        """Return the mean of these rates over the required conditions, as a paired difference takes it."""
        return Linearised.of(rates, self.required / self.required.sum())


class StoredBenchmark(NamedTuple):
    """A benchmark's rows and their setup, as read from a run folder."""

    outcomes: Outcomes
    setup: BenchmarkSetup


@dataclass(kw_only=True)
class Notices:
    """What has been noticed about a benchmark's figures."""

    notices: list[Notice] = field(default_factory=list)

    def note(self, *texts: str) -> None:
        """Add notices that move no figure."""
        self.notices += map(note, texts)

    def warn(self, *texts: str) -> None:
        """Add warnings, such as why a figure is absent."""
        self.notices += map(warning, texts)

    def doubt(self, kind: DoubtKind, *texts: str) -> None:
        """Add notices that a figure may be wrong."""
        self.notices += (doubt(kind, text) for text in texts)


@dataclass
class Scoring(Notices):
    """Everything that a metric can use while one benchmark is scored."""

    outcomes: Outcomes
    setup: BenchmarkSetup
    rows_of: Callable[[str], StoredBenchmark | None]
    """A function that returns another benchmark of the same run folder."""
    counts: dict[str, int] = field(default_factory=dict)
    """The numbers of images behind a metric that does not use them all, for result.json."""
    withheld: dict[str, str] = field(default_factory=dict)
    """Why a metric gives no figure, by its name. Reports show that as a note, and not as a warning."""
    clean_reference: CleanReference | None = None
    """What result.json records about the clean rows, if a metric used them."""

    def clean_rows(self, figures: str) -> StoredBenchmark | None:
        """Return the clean rows if `figures` may rest on them. Otherwise warn that those are withheld.

        A folder keeps the latest rows of each benchmark, so the two may come from different commands.
        """
        name, own = self.outcomes.benchmark.clean, self.outcomes.benchmark.name
        if not (clean := self.rows_of(name)):
            return None
        samples = {own: self.setup.sample, name: clean.setup.sample}
        if stopped := [key for key, sample in samples.items() if sample and sample.stopped_early]:
            self.warn(f"No {figures}: the gate stopped {stopped[0]} early, {WOULD_BIAS}.")
        elif clean.setup.preprocess != self.setup.preprocess:
            self.warn(
                f"No {figures}: {name} was run with {option('preprocess', clean.setup.preprocess)} and "
                f"{own} has the {self.setup.preprocess} crop. Run both with "
                f"{option('preprocess', 'standard')}."
            )
        elif (before := self.setup.run_with) and (before.data_checksum, before.geometry) != (
            clean.setup.data_checksum,
            clean.setup.geometry,
        ):
            self.warn(
                f"No {figures}: the {name} rows in this folder are of other images, labels or preprocessing "
                f"than {own} was run with. Run both in one command, which reuses their rows."
            )
        elif self.setup.perturbation and not self._was_computed_from(clean):
            fewer = "a smaller sample, or " if clean.setup.sample else ""
            text = (
                f"No {figures}: the {name} rows in this folder are {fewer}of other images or labels than "
                f"{own} was computed from. Run {own} again, which also scores its own clean images."
            )
            # A smaller sample of the same set lacks images too, and leaves the other figures sound.
            self.notices.append(warning(text) if clean.setup.sample else doubt("unpaired", text))
        else:
            return clean
        return None

    def record_use_of(self, clean: StoredBenchmark, images: int, *, paired: bool) -> None:
        """Note in result.json which clean rows a metric rests on."""
        self.clean_reference = CleanReference(
            images=images,
            paired=paired,
            data_checksum=clean.setup.data_checksum,
            geometry=clean.setup.geometry,
        )

    def _was_computed_from(self, stored: StoredBenchmark) -> bool:
        clean, computed = stored.outcomes, self.outcomes
        position = _positions(computed.source_names, clean.source_names)
        if stored.setup.classes != self.setup.classes or (position < 0).any():
            return False
        rows = np.argsort(clean.source)[position][computed.source]
        return all(
            np.array_equal(clean.rows[column].to_numpy()[rows], computed.rows[column].to_numpy())
            for column in ("checksum", "label")
        )

    @cached_property
    def errors_and_clean_error(self) -> tuple[ConditionMeans, Mean] | None:
        """The errors and the clean error behind retention and relative mCE, paired if possible."""
        benchmark = self.outcomes.benchmark
        other = (
            "gap" if "gap" in benchmark.metrics else "relative mCE" if benchmark.manifest.corruptions else ""
        )
        if not (stored := self.clean_rows(f"retention or {other}" if other else "retention")):
            return None
        clean, errors = stored.outcomes, self.outcomes.errors
        if benchmark.source.shows_clean_images:
            errors, paired = pair_with_clean(self, self.outcomes, clean)
            if paired:
                self.record_use_of(stored, paired.sources(clean.required), paired=True)
                return errors, paired.weighted_sum(np.ones(1))
            if not self._accepts_unpaired(stored):
                return None
        else:
            clean = clean.without_pairing_rows()
            self.note(*_class_mix_note(self.outcomes, clean))
        self.record_use_of(stored, len(clean.source_names), paired=False)
        clean_error = clean.errors.weighted_sum(np.ones(1)).estimate
        return errors, Mean(clean_error, np.zeros(len(self.outcomes.source_names)))

    def _accepts_unpaired(self, stored: StoredBenchmark) -> bool:
        """Say why the two sets do not pair, and return whether the whole clean set may stand in."""
        outcomes, clean = self.outcomes, stored.outcomes
        is_whole = len(clean.source_names) == clean.benchmark.manifest.images
        if (self.setup.sample or stored.setup.sample) and not is_whole:
            self.warn(
                f"No retention or relative mCE: too few of the sampled photographs were also scored in "
                f"{clean.benchmark.name}. Run both sets in one command on copies that show the same "
                f"photographs, or take a larger {option('sample')}."
            )
            return False
        unpaired = (
            "Its image names do not match the clean set's, so retention and relative mCE use all clean images"
        )
        if is_whole and outcomes.errors.sources(outcomes.required) == len(clean.source_names):
            self.note(f"{unpaired}.")
        else:
            self.doubt("unpaired", f"{unpaired}, which may be other photographs.")
        return True


def _class_mix_note(outcomes: Outcomes, clean: Outcomes) -> list[str]:
    """Return a note if the two sets' top-1 would differ through their class sizes alone."""
    classes = len(clean.benchmark.class_map.labels)
    sizes = np.bincount(clean.label, minlength=classes)
    weights = np.bincount(outcomes.label, minlength=classes) * (sizes > 0)
    if not weights.any():
        return []
    accuracies = np.bincount(clean.label, clean.correct, classes) / np.maximum(sizes, 1)
    own, mixed = clean.correct.mean(), np.average(accuracies, weights=weights)
    text = (
        f"Its classes come in other proportions than in {clean.benchmark.name}, where top-1 would be "
        f"{mixed:.1%} instead of {own:.1%} at these proportions. Part of its gap and retention comes from "
        "that, so compare the balanced accuracies too."
    )
    return [text] if abs(mixed - own) >= _TELLING_CLASS_MIX else []


def _class_by_file_name(outcomes: Outcomes) -> dict[str, str]:
    split = [source.rpartition("/") for source in outcomes.source_names]
    uses = Counter(name for _, _, name in split)
    return {name: class_name for class_name, _, name in split if uses[name] == 1}


def pair_with_clean(
    said: Notices, outcomes: Outcomes, clean: Outcomes
) -> tuple[ConditionMeans, ConditionMeans | None]:
    """Return the perturbed and the clean errors over the source images that both sides have.

    If those are too few, the perturbed errors are over all rows, and the clean ones are None.
    """
    sources = len(outcomes.source_names)
    in_use = np.bincount(outcomes.source[outcomes.is_scored], minlength=sources) > 0
    position = _positions(clean.source_names, outcomes.source_names)[clean.source]
    matched = (position >= 0) & in_use[position]
    ours, theirs = _class_by_file_name(outcomes), _class_by_file_name(clean)
    if contradictions := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
        # Where names are only row numbers, a copy in another order still matches some by chance.
        matched[:] = False
        said.doubt(
            "labels",
            f"It and the clean set give different classes to {counted(len(contradictions), 'image name')}, "
            f"such as {contradictions[0]}. One has wrong labels, or numbers its images in another order.",
        )
    shared = np.zeros(sources, dtype=bool)
    shared[position[matched]] = True
    errors = outcomes.errors if shared.all() else outcomes.means(~outcomes.correct, shared[outcomes.source])
    if not errors.images[outcomes.required].all():
        return outcomes.errors, None
    if shared.sum() < in_use.sum():
        said.note(
            f"Only {shared.sum():,} of its {in_use.sum():,} source images are in the clean set. "
            "Retention and relative mCE use just those, on both sides."
        )
    clean_errors = ConditionMeans(
        ~clean.correct[matched], clean.condition[matched], position[matched], (1, sources), outcomes.original
    )
    return errors, clean_errors


class Metric:
    """One figure of a benchmark, with a 95% interval.

    To add one, subclass this class, set `name`, `label` and `better`, define `per_image`, and pass the
    subclass to `register_metric`. The figure is the mean of its values, with equal weight for each condition.
    """

    name = ""
    """Its key in result.json and in rules: lower-case letters, digits and underscores."""
    label = ""
    """What reports call it."""
    better: Literal["higher", "lower"] = "higher"
    """Which direction is an improvement."""
    percent = True
    """Whether its values are shares from 0 to 1, which reports show in percent."""
    headline = False
    """Whether overviews show it, and `check` holds it to a baseline without being asked."""

    # The attributes from here on serve the built-in metrics, and are not part of the public interface.
    needs_clean_rows = False
    is_paired_with_clean = False
    suits_any_benchmark = False
    is_on_leaderboard = False
    is_in_overview = False
    """Whether overviews show it beside the headline metrics. `check` still needs a rule for it."""
    is_in_points = False
    """Whether it is a difference, so that a limit below 1 is no mistaken fraction."""
    is_added_to_stored_runs = False
    """Whether a result that was stored without it gets it from its rows when it is read."""

    def applies_to(self, benchmark: Benchmark) -> bool:
        """Return whether a benchmark gets this metric. By default every one does."""
        return True

    def per_image(self, rows: "pandas.DataFrame") -> ArrayLike:
        """Return one number for each row, from that row alone. `rows` is as in `Result.predictions`."""
        raise NotImplementedError

    def estimate(self, scoring: Scoring) -> Estimate | None:
        """Return the figure with its interval, or None if these rows do not give one."""
        mean = self._mean(scoring.outcomes)
        if self.percent:
            variance, rows = float(mean.influence @ mean.influence), len(scoring.outcomes.source)
            is_yes_or_no = np.isin(scoring.outcomes.floats(self._column), (0, 1)).all()
            return bounded(mean.value, variance, mean.sources, 2 * rows if is_yes_or_no else math.inf)
        if mean.sources < 2:
            scoring.warn(f"One image gives no interval for {self.label}. Run more.")
        reach = float(stdtrit(max(mean.sources - 1, 1), UPPER_QUANTILE) * np.linalg.norm(mean.influence))
        return Estimate(mean.value, mean.value - reach, mean.value + reach)

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        """Return the figure in the form that a paired difference takes. None if it is no mean over images."""
        is_stored = self._column in outcomes.rows.column_names
        return self._mean(outcomes) if is_stored and len(outcomes.source_names) > 1 else None

    def note(self, benchmark: Benchmark, result: BenchmarkResult) -> str:
        """Return what must be said wherever its figure is shown, if anything."""
        return ""

    def says_something(self, benchmark: Benchmark, result: BenchmarkResult) -> bool:
        """Return whether reports show its figure, which they do unless it is trivial."""
        return True

    def error_weights(self, outcomes: Outcomes) -> Floats | None:
        """Return each condition's weight, if the figure is a weighted sum of their errors or 1 minus that."""
        return None

    def _stored(self, estimate: Estimate) -> MetricValue:
        """Return an estimate as result.json holds it."""
        figure = MetricValue.of(estimate, 100 if self.percent else 1)
        return figure.model_copy(update={"label": self.label, "better": self.better})

    def _added(self, result: BenchmarkResult, found: Estimate | str) -> BenchmarkResult:
        """Return a scored benchmark with this metric's figure, or with the reason that it has none."""
        if isinstance(found, str):
            return result.model_copy(update={"withheld": {**(result.withheld or {}), self.name: found}})
        return result.model_copy(update={"metrics": {**result.metrics, self.name: self._stored(found)}})

    @property
    def _column(self) -> str:
        return metric_column(self.name)

    def _mean(self, outcomes: Outcomes) -> Linearised:
        kept = outcomes.is_scored
        values, source = outcomes.floats(self._column)[kept], outcomes.source[kept]
        _, condition, sizes = np.unique(outcomes.condition[kept], return_inverse=True, return_counts=True)
        means = np.bincount(condition, values) / sizes
        # One image shows no spread about its own condition's mean, so it is held against all rows.
        pull = values - np.where(sizes == 1, values.mean(), means)[condition]
        pull /= len(sizes) * np.sqrt(np.maximum(sizes * (sizes - 1), 1))[condition]
        influence = np.bincount(outcomes.original[source], pull, len(outcomes.original)).astype(np.float64)
        value, copies = float(means.mean()), outcomes.errors.copies(outcomes.required)
        if self.percent:
            return Linearised.of_shares(value, influence, copies, len(values))
        return Linearised(value, influence, len(copies), 0.0, math.inf)


class RateMetric(Metric):
    """A built-in metric that is the share of rows for which something holds."""

    def holds(self, outcomes: Outcomes) -> Flags:
        """Return for which rows it holds."""
        raise NotImplementedError

    def estimate(self, scoring: Scoring) -> Estimate:
        outcomes = scoring.outcomes
        return outcomes.means(self.holds(outcomes)).mean(outcomes.required).estimate

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised:
        return outcomes.linearised(outcomes.means(self.holds(outcomes)))
