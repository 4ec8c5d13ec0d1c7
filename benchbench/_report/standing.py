"""A run's standing against a few published models, where it followed their protocol."""

import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.text import counted
from benchbench._metrics.metrics import metric_of
from benchbench._metrics.result import Result
from benchbench._report.document import Cell, Grid, Section
from benchbench._report.headlines import extent_of, short_title, titled, with_arrow
from benchbench._report.tables import interval_of, list_of

_TITLE = "Against published models"
_NONE = "benchbench holds no published figures that compare with this run's benchmarks."
_CAUTION = (
    "These are a few well-known models, and no ranking. Their figures are copied, were not measured here and "
    "have no intervals. They differ in size and training, and some were trained on noise or augmentations "
    "that resemble the tests."
)

Column = tuple[str, str]
"""The name of a benchmark and the key of one of its metrics."""


class PublishedModel(NamedTuple):
    """One model's figures, with the digits that their source prints."""

    name: str
    source: str
    citation: str
    figures: dict[Column, str]


@cache
def published_models() -> list[PublishedModel]:
    """Return the models of published.toml."""
    content = tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))
    return [
        PublishedModel(
            name,
            source["short"],
            source["citation"],
            {tuple(key.split("/")): text for key, text in row.items()},
        )
        for source in content["sources"]
        for name, row in source["models"].items()
    ]


def why_not_comparable(result: Result, name: str) -> str | None:
    """Return how a benchmark's run departs from those behind published figures, or None if it does not."""
    benchmark = result.benchmarks[name]
    definition = recorded_benchmark(name, benchmark)
    reasons = (
        (benchmark.missing, "the data lacks some conditions"),
        (benchmark.generated, "the files were generated, and are not the released ones"),
        (benchmark.class_subset, "the model has only some of the classes"),
        (benchmark.selection, "only some corruptions or severities ran"),
        (
            benchmark.subset,
            f"the model ran on {benchmark.subset and list_of(benchmark.subset)}, not the whole set",
        ),
        (not benchmark.standard, "the input size, crop or decoder is not the standard one"),
        (benchmark.protocol != definition.protocol, "the run followed another version of the protocol"),
        (benchmark.coverage == "stopped early", "the gate stopped the run early, which biases the figures"),
        (
            benchmark.coverage not in ("full", "sample"),
            "a subset may be easier or harder than the whole set. Run the whole set, or a --sample of it",
        ),
        (benchmark.doubts or result.model.warnings, "a warning puts the figures in doubt"),
    )
    return next((reason for applies, reason in reasons if applies), None)


def standing_section(result: Result) -> Section:
    """Return the section that places a run among published models, or says why it cannot be placed."""
    columns: list[Column] = []
    refused: dict[str, list[str]] = {}
    for name, key in dict.fromkeys(column for model in published_models() for column in model.figures):
        if not (benchmark := result.benchmarks.get(name)):
            continue
        if reason := why_not_comparable(result, name):
            refused.setdefault(reason, []).append(short_title(name, benchmark))
        elif key in benchmark.metrics:
            columns.append((name, key))
    lead = [_verdict(result, column) for column in columns]
    lead += [f"No comparison on {' or '.join(titles)}: {reason}." for reason, titles in refused.items()]
    return Section(_TITLE, [_grid(result, columns)] if columns else [], lead=lead or [_NONE])


def _verdict(result: Result, column: Column) -> str:
    name, key = column
    benchmark, metric = result.benchmarks[name], metric_of(key)
    own = benchmark.metrics[key]
    others = [float(model.figures[column]) for model in published_models() if column in model.figures]
    below, above = sum(value < own.low for value in others), sum(value > own.high for value in others)
    beaten, ahead = (below, above) if metric.better == "higher" else (above, below)
    close = len(others) - beaten - ahead
    counts = (("better than", beaten), ("too close to call against", close), ("worse than", ahead))
    *first, last = (f"{words} {count}" for words, count in counts if count)
    places = f"{', '.join(first)} and {last}" if first else last
    return (
        f"{titled(name, benchmark, metric.label)} is {own.value:.2f}. Among "
        f"{counted(len(others), 'published model')}, that is {places}."
    )


def _grid(result: Result, columns: list[Column]) -> Grid:
    header, own = [Cell("Model")], [Cell(result.name, "this run")]
    for name, key in columns:
        benchmark = result.benchmarks[name]
        header.append(Cell(titled(name, benchmark, with_arrow(metric_of(key)))))
        figure = benchmark.metrics[key]
        extent = "" if benchmark.coverage == "full" else f"; {extent_of(benchmark)}"
        own.append(Cell(f"{figure.value:.2f}", interval_of(figure) + extent))
    models = [model for model in published_models() if model.figures.keys() & set(columns)]
    rows = [
        [Cell(model.name, model.source), *(Cell(model.figures.get(column, "-")) for column in columns)]
        for model in models
    ]
    sources = f"Sources: {'; '.join(dict.fromkeys(model.citation for model in models))}."
    close = "A model is too close to call if its figure lies within this run's 95% interval."
    return Grid("This run and published figures", header, [own, *rows], [f"{close} {_CAUTION}", sources])
