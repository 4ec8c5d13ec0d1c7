"""The rules of `benchbench check`, from flags, a rules file or pyproject.toml."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat

from benchbench._benchmarks.builtin.attacks import AttackBenchmark
from benchbench._benchmarks.registry import COMPUTED, benchmark_name, computed_name, recorded_benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import DoubtKind
from benchbench._core.text import eps_text, loosely, printable, read_eps, suggestion
from benchbench._core.user_files import named_table, project_table, table_beside_settings, validated
from benchbench._metrics.agreement import PAIR_METRICS, PairMetric
from benchbench._metrics.base import Metric
from benchbench._metrics.metrics import BUILTIN_METRICS, metric_of, metrics_of
from benchbench._metrics.result import Result
from benchbench._options import split_commas, user_path
from benchbench._results.files import check_format

RULES_FORMAT = 1
DEFAULT_TOLERANCE = 0.5
EVERY_CLASS = "*"

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_SPELLINGS = {"\u2264": "<=", "\u2265": ">=", "=<": "<=", "=>": ">="}
_REQUIREMENT = re.compile(r"([^<>=]*)(<=|>=|<|>)\s*([-+]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+))\s*(%?)")
# A class's name may hold any text, so it reaches from the first bracket to the last.
_OF_CLASS = re.compile(r"([^\[]*)\[(.*)\]\s*", re.DOTALL)
_EXAMPLE = "'imagenet-c.mce<=55'"


class FigureName(NamedTuple):
    """The name of one figure of a run, such as imagenet-c.mce, imagenet-c.fog.error or custom.top1[cat]."""

    benchmark: str
    key: str
    """The figure's key within the benchmark, as `figures_of` gives it."""
    classes: str | None = None
    """What stands in the brackets, if there are any: one class's name as it was typed, or EVERY_CLASS."""

    def __str__(self) -> str:
        brackets = "" if self.classes is None else f"[{printable(self.classes)}]"
        return f"{self.benchmark}.{self.key}{brackets}"

    def metric(self, result: Result) -> Metric:
        """Return what the figure means. A plug-in's metric is looked up in the result."""
        own = [result.benchmarks[self.benchmark]] if self.benchmark in result.benchmarks else []
        return metric_of(self.key, *own, *result.benchmarks.values())

    def is_of_pair(self, result: Result) -> bool:
        """Return whether it is a figure of the run and its baseline together, such as their agreement."""
        return isinstance(self.metric(result), PairMetric)

    def benchmarks_behind(self, result: Result) -> list[str]:
        """Return the figure's benchmark, and the clean set if the figure rests on that as well."""
        name = self.benchmark
        if name in result.benchmarks and self.metric(result).needs_clean_rows:
            return [name, recorded_benchmark(name, result.benchmarks[name]).clean]
        return [name]

    @classmethod
    def named(cls, text: str, run: Result) -> "FigureName":
        """Parse a figure's name as a user typed it. `run` supplies the names that plug-ins added."""
        if of_class := _OF_CLASS.fullmatch(text):
            whole = cls.named(of_class[1].strip(), run)
            if whole.key != "top1":
                raise BenchbenchError(
                    f"'{text}' names no figure: a class has only its top-1. Write "
                    f"{whole.benchmark}.top1[{of_class[2]}]."
                )
            return whole._replace(classes=EVERY_CLASS if of_class[2].strip() == EVERY_CLASS else of_class[2])
        text = text if "." in text else text.replace("/", ".")  # As `Result.to_dict` writes it.
        benchmark, *part, metric = [word.strip() for word in text.split(".")] if "." in text else [text, ""]
        computed = COMPUTED.get(computed_name(benchmark) or "")
        if part and computed and issubclass(computed, AttackBenchmark) and "top1" in computed.metrics:
            return cls._at_eps(text, benchmark, ".".join(part), metric)
        names = [*BUILTIN_METRICS, *PAIR_METRICS]
        names += [key for item in run.benchmarks.values() for key in metrics_of(item)]
        if part:
            names = ["ce", "error", *(["top1"] if part[0].isdecimal() else [])]
        known = {loosely(name): name for name in names}
        if len(part) > 1 or loosely(metric) not in known:
            hint = (
                suggestion(metric, known.values())
                or f" The last part must be one of {', '.join(known.values())}."
            )
            raise BenchbenchError(
                f"'{text}' names no figure. Write a name such as imagenet-c.mce, "
                f"imagenet-c.fog.error, imagenet-c.5.top1 or custom.top1[CLASS].{hint}"
            )
        name = benchmark_name(benchmark, run.benchmarks)
        spelt = {loosely(key): key for key in getattr(run.benchmarks.get(name), "corruptions", ())}
        corruption = [spelt.get(loosely(word)) or re.sub(r"[- ]", "_", word.lower()) for word in part]
        return cls(name, ".".join([*corruption, known[loosely(metric)]]))

    @classmethod
    def _at_eps(cls, text: str, benchmark: str, eps: str, metric: str) -> "FigureName":
        with suppress(ValueError):
            if loosely(metric) == "top1":
                return cls(benchmark_name(benchmark), f"{eps_text(read_eps(eps))}.top1")
        raise BenchbenchError(f"'{text}' names no figure. Write a name such as pgd.top1 or pgd.4/255.top1.")


@dataclass(frozen=True)
class Requirement:
    """A fixed limit on one figure, such as imagenet-c.mce <= 55."""

    figure: FigureName
    comparison: str
    limit: float

    def __str__(self) -> str:
        return f"{self.figure} {self.comparison} {self.limit:g}"

    @property
    def is_floor(self) -> bool:
        """Whether the figure must be above the limit."""
        return ">" in self.comparison

    def holds(self, value: float) -> bool:
        """Return whether a value meets the limit."""
        return bool(_COMPARISONS[self.comparison](value, self.limit))

    @classmethod
    def parse(cls, text: str, run: Result) -> "Requirement":
        """Parse a rule such as "imagenet-c.mce<=55".

        Limits are in percent. `top1>=0.8` is refused, because it probably means 80; `0.8%` is accepted.
        """
        # Windows' cmd does not strip single quotes.
        start, bracket, plain = text.strip().strip("'\"").rpartition("]")
        for spelling, comparison in _SPELLINGS.items():
            plain = plain.replace(spelling, comparison)
        if not ((found := _REQUIREMENT.fullmatch(plain)) and (bracket or found[1])):
            raise BenchbenchError(
                f"Cannot read the rule '{text}'. Write it as {_EXAMPLE}, with <=, >=, < or >, and in quotes "
                "so that the shell leaves it alone."
            )
        rule = cls(
            FigureName.named((start + bracket + found[1]).strip(), run),
            found[2],
            float(found[3].replace(",", ".")),
        )
        if not math.isfinite(rule.limit):
            raise BenchbenchError(f"The limit for {rule.figure} is too large a number. Write a smaller one.")
        meaning = rule.figure.metric(run)
        is_fraction = 0 < rule.limit <= 1 and not found[4] and meaning.percent and not meaning.is_in_points
        if rule.is_floor and is_fraction:
            raise BenchbenchError(
                f"Figures are in percent, so '{text}' would hardly ever fail. Write {100 * rule.limit:g}, or "
                f"{rule.limit:g}% if that is meant."
            )
        return rule


def _check_directions(requirements: Sequence[Requirement], run: Result) -> None:
    """Raise for a limit that every worse model would meet, unless it is one end of a range."""
    metrics = {rule: rule.figure.metric(run) for rule in requirements}
    bounded = {rule.figure for rule in requirements if rule.is_floor == (metrics[rule].better == "higher")}
    for rule, metric in metrics.items():
        if rule.figure not in bounded:
            turned = replace(rule, comparison=rule.comparison.translate(str.maketrans("<>", "><")))
            raise BenchbenchError(
                f"{metric.label} is better when {metric.better}, so '{rule}' would pass any worse model. "
                f"Write '{turned}', or give a limit on each side for a range."
            )


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _flattened(value: Any) -> Any:
    """Join nested keys with dots, because TOML reads an unquoted imagenet-c.mce as a table in a table."""
    if not isinstance(value, Mapping):
        return value
    flat: dict[str, Any] = {}
    for key, item in value.items():
        inner = _flattened(item)
        flat |= (
            {f"{key}.{rest}": leaf for rest, leaf in inner.items()}
            if isinstance(inner, dict)
            else {key: item}
        )
    return flat


_Points = Annotated[FiniteFloat, Field(ge=0, strict=True)]


class _RuleSettings(BaseModel):
    """The settings as the user wrote them, before the names of figures are resolved."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    baseline: Annotated[str, Field(min_length=1)] | None = None
    benchmarks: Annotated[list[str], BeforeValidator(split_commas), Field(min_length=1)] | None = None
    require: Annotated[list[str], BeforeValidator(_as_list)] = []
    tolerance: _Points | None = None
    tolerances: Annotated[dict[str, _Points], BeforeValidator(_flattened)] = {}
    strict: bool = False
    accept: Annotated[list[DoubtKind], BeforeValidator(split_commas)] = []


@dataclass(frozen=True)
class Rules:
    """All the settings of one check, merged from the options and the files."""

    benchmarks: list[str] | None
    requirements: list[Requirement]
    tolerance: float | None
    tolerances: dict[FigureName, float]
    strict: bool
    accept: list[DoubtKind]
    files: list[Path]


@dataclass(frozen=True)
class RuleFiles:
    """The files that hold rules, each with its settings. A later one overrides an earlier one."""

    written: Mapping[Path, _RuleSettings]

    @classmethod
    def read(cls, rules: Path | None, config: Path | None = None) -> "RuleFiles":
        """Read the file of --rules, or else the project's, and the [check] table beside eval's settings."""
        beside = config, table_beside_settings(config, "check") if config else None
        named = rules and (rules, named_table(rules, "check", "rules file"))
        written: dict[Path, _RuleSettings] = {}
        for file, table in (beside, named) if named else (project_table("check"), beside):
            if file and table is not None and not any(map(file.samefile, written)):
                check_format(file, table.get("format"), RULES_FORMAT)
                written[file] = validated(_RuleSettings, table, str(file))
        return cls(written)

    @property
    def baseline(self) -> Path | None:
        """The baseline that the files name, resolved against that file's folder."""
        named = [
            file.parent / user_path(item.baseline) for file, item in self.written.items() if item.baseline
        ]
        return named[-1] if named else None

    def with_options(self, run: Result, **given: object) -> Rules:
        """Return the rules. Limits and accepted doubts add up, and other settings replace earlier ones."""
        stated = {key: value for key, value in given.items() if value is not None}
        rules = Rules(None, [], None, {}, False, [], list(self.written))
        for file, written in self.written.items():
            try:
                rules = _merged(rules, written, run)
            except BenchbenchError as error:
                raise BenchbenchError(f"In {file}: {error}") from None
        rules = _merged(rules, validated(_RuleSettings, stated, "the options"), run)
        _check_directions(rules.requirements, run)
        return rules


def _merged(rules: Rules, written: _RuleSettings, run: Result) -> Rules:
    limits = [Requirement.parse(text, run) for text in written.require]
    own = {FigureName.named(key, run): points for key, points in written.tolerances.items()}
    if figure := next((figure for figure in own if figure.is_of_pair(run)), None):
        limit = ">=99" if figure.metric(run).better == "higher" else "<=1"
        raise BenchbenchError(
            f"{figure} already compares the run with its baseline, so it takes no tolerance. Require a "
            f"limit, such as '{figure}{limit}'."
        )
    names = [benchmark_name(name, run.benchmarks) for name in written.benchmarks or ()]
    return replace(
        rules,
        benchmarks=names or rules.benchmarks,
        requirements=list(dict.fromkeys([*rules.requirements, *limits])),
        tolerance=rules.tolerance if written.tolerance is None else written.tolerance,
        tolerances=rules.tolerances | own,
        strict=rules.strict or written.strict,
        accept=[*rules.accept, *written.accept],
    )
