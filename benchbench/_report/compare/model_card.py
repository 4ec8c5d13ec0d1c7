"""One run's figures as the `model-index` metadata of a Hugging Face model card."""

from collections.abc import Iterator

import yaml

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import printable
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.result import Result
from benchbench._report.compare.basis import clean_set_of
from benchbench._report.compare.lineup import Lineup
from benchbench._report.compare.paper_columns import ERROR, Column
from benchbench._report.compare.paper_formats import as_markdown
from benchbench._report.compare.paper_table import PaperTable, how_it_ran
from benchbench._report.headlines import coverage_of
from benchbench._report.tables import manifest_of

_TASK = {"type": "image-classification", "name": "Image Classification"}


def _is_quotable(run: Result, column: Column) -> bool:
    """Return whether a column is a finished benchmark's figure, and rests on no run that was cut short."""
    if column.benchmark not in run.benchmarks:
        return False
    behind = filter(None, [column.benchmark, clean_set_of(run, column.benchmark, column.key)])
    return all(run.benchmarks[name].coverage not in ("stopped early", "incomplete") for name in behind)


def _dataset(run: Result, name: str, key: str) -> dict[str, str]:
    """Describe what a figure was measured on. Only a whole, standard run gets the benchmark's own type.

    The Hub ranks models by that type, whatever the name beside it says.
    """
    benchmark, clean = run.benchmarks[name], clean_set_of(run, name, key)
    title = (how_it_ran(run, name) or manifest_of(name, benchmark).title).removesuffix(".")
    odd = [item for item in (name, clean) if item and coverage_of(run.benchmarks[item]) != "full"]
    suffix = ""
    if odd:
        coverage = run.benchmarks[odd[0]].coverage
        suffix = "-custom" if coverage == "full" else f"-{coverage}"
    if clean and odd == [clean]:
        title += f", against {how_it_ran(run, clean)}".removesuffix(".")
    config = {"config": benchmark.variant} if benchmark.variant else {}
    return {"type": name + suffix, "name": printable(title), **config}


def _results(run: Result, table: PaperTable) -> Iterator[dict[str, object]]:
    by_type: dict[str, tuple[dict[str, str], list[dict[str, object]]]] = {}
    for column, value in zip(table.columns, table.blocks[0].rows[0].values, strict=True):
        if not (value.number and _is_quotable(run, column)):
            continue
        benchmark, is_error = run.benchmarks[column.benchmark], column.key == ERROR
        figure = figures_of(benchmark)["top1" if is_error else column.key]
        low, high = (100 - figure.high, 100 - figure.low) if is_error else (figure.low, figure.high)
        digits = len(value.number.partition(".")[2])
        metric = {
            "type": "accuracy" if column.key == "top1" else column.key,
            "name": "top-1 error" if is_error else printable(metric_of(column.key, benchmark).label),
            "value": float(value.number),
            "args": {"low": round(low, digits), "high": round(high, digits), "images": benchmark.images},
        }
        dataset = _dataset(run, column.benchmark, column.key)
        by_type.setdefault(dataset["type"], (dataset, []))[1].append(metric)
    for dataset, metrics in by_type.values():
        yield {"task": dict(_TASK), "dataset": dataset, "metrics": metrics}


def as_model_card(lineup: Lineup, table: PaperTable) -> str:
    """Return a model card: the metadata as YAML front matter, and then the table with its notes.

    A benchmark that is incomplete, or that the gate stopped early, is left out of the metadata.
    """
    if lineup.members.others:
        raise BenchbenchError(
            f"A model card describes one model, and these are {len(lineup.members.runs)} runs. Name only one."
        )
    run = lineup.members.first
    if not (results := list(_results(run, table))):
        raise BenchbenchError(
            f"{run.name} has no finished benchmark among these columns, so its card would have no figure. "
            "Finish the run with `benchbench eval`, which reuses its rows."
        )
    index = {"model-index": [{"name": run.name, "results": results}]}
    metadata = yaml.safe_dump(index, sort_keys=False, width=float("inf"))
    return f"---\n{metadata}---\n\n## Robustness\n\n{as_markdown(table)}"
