"""This module reads the rules of `benchbench check` from flags, a rules file or pyproject.toml."""

import math
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat

from benchbench._benchmarks.registry import COMPUTED, benchmark_name, computed_name
from benchbench._options import split_commas, user_path
from benchbench._results.files import check_format
from benchbench._results.result import Result
from benchbench._scoring.metrics import BUILTIN_METRICS, metric_of, metrics_of
from benchbench._user_files.project import named_table, project_table
from benchbench._user_files.toml import validated
from benchbench._util.errors import BenchbenchError
from benchbench._util.notices import warn
from benchbench._util.text import eps_text, loosely, printable, read_eps, suggestion

RULES_FORMAT = 1
DEFAULT_TOLERANCE = 0.5
EVERY_CLASS = "*"

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_SPELLINGS = {"\u2264": "<=", "\u2265": ">=", "=<": "<=", "=>": ">="}
_REQUIREMENT = re.compile(r"([^<>=]*)(<=|>=|<|>)\s*([-+]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+))\s*(%?)")
# A class's name may hold any text, so it reaches from the first bracket to the last.
_OF_CLASS = re.compile(r"([^\[]*)\[(.*)\]\s*", re.DOTALL)
_EXAMPLE = "'imagenet-c.mce<=55'"


class Figure(NamedTuple):
    """This names one figure of a run, such as imagenet-c.mce, imagenet-c.fog.error or custom.top1[cat]."""

    benchmark: str
    key: str
    """The figure's key within the benchmark, as `figures_of` gives it."""
    classes: str | None = None
    """What stands in the brackets, if there are any: one class's name as it was typed, or EVERY_CLASS."""

    def __str__(self) -> str:
        brackets = "" if self.classes is None else f"[{printable(self.classes)}]"
        return f"{self.benchmark}.{self.key}{brackets}"

    @classmethod
    def named(cls, text: str, run: Result) -> "Figure":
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
        if part and computed and computed.needs_gradients and "top1" in computed.metrics:
            return cls._at_eps(text, benchmark, ".".join(part), metric)
        names = [*BUILTIN_METRICS, *(key for item in run.benchmarks.values() for key in metrics_of(item))]
        known = {loosely(name): name for name in (("ce", "error") if part else names)}
        if len(part) > 1 or loosely(metric) not in known:
            hint = (
                suggestion(metric, known.values())
                or f" The last part must be one of {', '.join(known.values())}."
            )
            raise BenchbenchError(
                f"'{text}' names no figure. Write a name such as imagenet-c.mce, "
                f"imagenet-c.fog.error or custom.top1[CLASS].{hint}"
            )
        name = benchmark_name(benchmark, run.benchmarks)
        spelt = {loosely(key): key for key in getattr(run.benchmarks.get(name), "corruptions", ())}
        corruption = [spelt.get(loosely(word)) or re.sub(r"[- ]", "_", word.lower()) for word in part]
        return cls(name, ".".join([*corruption, known[loosely(metric)]]))

    @classmethod
    def _at_eps(cls, text: str, benchmark: str, eps: str, metric: str) -> "Figure":
        with suppress(ValueError):
            if loosely(metric) == "top1":
                return cls(benchmark_name(benchmark), f"{eps_text(read_eps(eps))}.top1")
        raise BenchbenchError(f"'{text}' names no figure. Write a name such as pgd.top1 or pgd.4/255.top1.")


@dataclass(frozen=True)
class Requirement:
    """A requirement is a fixed limit on one figure, such as imagenet-c.mce <= 55."""

    figure: Figure
    comparison: str
    limit: float

    def __str__(self) -> str:
        return f"{self.figure} {self.comparison} {self.limit:g}"

    def holds(self, value: float) -> bool:
        """Return whether a value meets the limit."""
        return bool(_COMPARISONS[self.comparison](value, self.limit))

    @classmethod
    def parse(cls, text: str, run: Result) -> "Requirement":
        """Parse a rule such as "imagenet-c.mce<=55".

        Limits are in percent. `top1>=0.8` is refused, because it probably means 80; `0.8%` is accepted. A
        limit that points the wrong way for its metric gives a warning.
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
            Figure.named((start + bracket + found[1]).strip(), run),
            found[2],
            float(found[3].replace(",", ".")),
        )
        if not math.isfinite(rule.limit):
            raise BenchbenchError(f"The limit for {rule.figure} is too large a number. Write a smaller one.")
        meaning, is_floor = metric_of(rule.figure.key, *run.benchmarks.values()), ">" in rule.comparison
        if is_floor and 0 < rule.limit <= 1 and not found[4] and meaning.percent and not meaning.is_in_points:
            raise BenchbenchError(
                f"Figures are in percent, so '{text}' would hardly ever fail. Write {100 * rule.limit:g}, or "
                f"{rule.limit:g}% if that is meant."
            )
        if is_floor != (meaning.better == "higher"):
            warn(f"{meaning.label} is better when {meaning.better}, so '{rule}' fails the better models.")
        return rule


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


class _Written(BaseModel):
    """These are the settings as the user wrote them, before the names of figures are resolved."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    baseline: Annotated[str, Field(min_length=1)] | None = None
    benchmarks: Annotated[list[str], BeforeValidator(split_commas), Field(min_length=1)] | None = None
    require: Annotated[list[str], BeforeValidator(_as_list)] = []
    tolerance: _Points | None = None
    tolerances: Annotated[dict[str, _Points], BeforeValidator(_flattened)] = {}
    strict: bool = False


@dataclass(frozen=True)
class Rules:
    """The rules are all the settings of one check, merged from the options and the rules file."""

    baseline: Path | None
    """The baseline that the rules file names, resolved against the file's folder."""
    benchmarks: list[str] | None
    requirements: list[Requirement]
    tolerance: float | None
    tolerances: dict[Figure, float]
    strict: bool
    file: Path | None


def _read(file: Path | None) -> tuple[Path | None, _Written]:
    file, table = (file, named_table(file, "check", "rules file")) if file else project_table("check")
    if file:
        check_format(file, table.get("format"), RULES_FORMAT)
    return file, validated(_Written, table, str(file))


def _baseline_of(file: Path | None, filed: _Written) -> Path | None:
    return file.parent / user_path(filed.baseline) if file and filed.baseline else None


def baseline_in(file: Path | None) -> Path | None:
    """Return the baseline that a rules file names. Without a file, that of the nearest pyproject.toml."""
    return _baseline_of(*_read(file))


def gather_rules(file: Path | None, run: Result, **given: object) -> Rules:
    """Merge the given options with the rules in `file`, or in the nearest pyproject.toml if it is None.

    Requirements are added to the file's. Any other option that is given replaces the file's setting.
    """
    ours = validated(
        _Written, {key: value for key, value in given.items() if value is not None}, "the options"
    )
    file, filed = _read(file)
    try:
        requirements = [Requirement.parse(text, run) for text in filed.require]
        tolerances = {Figure.named(key, run): points for key, points in filed.tolerances.items()}
        benchmarks = filed.benchmarks and [benchmark_name(name, run.benchmarks) for name in filed.benchmarks]
    except BenchbenchError as error:
        raise BenchbenchError(f"In {file}: {error}") from None
    return Rules(
        baseline=_baseline_of(file, filed),
        benchmarks=[benchmark_name(name, run.benchmarks) for name in ours.benchmarks]
        if ours.benchmarks
        else benchmarks,
        requirements=list(
            dict.fromkeys([*requirements, *(Requirement.parse(text, run) for text in ours.require)])
        ),
        tolerance=filed.tolerance if ours.tolerance is None else ours.tolerance,
        tolerances=tolerances,
        strict=ours.strict or filed.strict,
        file=file,
    )
