"""A comparison for programs: as CSV or JSON, or as the metadata of a Hugging Face model card."""

import json
from collections.abc import Iterator

import yaml

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import printable
from benchbench._metrics.comparability import clean_set_of
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.result import Result
from benchbench._report.compare.answers import answer_fields
from benchbench._report.compare.pairing import ComparedRuns
from benchbench._report.compare.paper import PaperTable, how_it_ran
from benchbench._report.compare.tables import LOSS_KINDS, losses
from benchbench._report.formats import markdown_table_alone
from benchbench._report.published import ERROR
from benchbench._report.seed_groups import SeedGroup
from benchbench._report.wording import coverage_of, figure_text, overview_keys, title_of
from benchbench._results.schema import STORED_DECIMALS
from benchbench._stats.paired import Change

FORMAT = 1

_Record = dict[str, str | float | None]
_CHANGE_FIELDS = (
    "difference",
    "difference_low",
    "difference_high",
    "paired_images",
    "paired_first",
    "paired_value",
)
_TASK = {"type": "image-classification", "name": "Image Classification"}


def figure_records(compared: ComparedRuns) -> list[_Record]:
    """Return one record for each figure of each run or group."""
    return [
        _figure_record(compared, row, name, key)
        for row in compared.rows
        for name in compared.benchmarks
        if (setup := row.setup(name))
        # An incomplete benchmark still gets a record, without a value.
        for key in dict.fromkeys((*overview_keys(name, [setup]), *figures_of(setup)))
    ]


def _figure_record(compared: ComparedRuns, row: SeedGroup, name: str, key: str) -> _Record:
    benchmark = row.runs[0].benchmarks[name]
    figure, difference = row.figure(name, key), compared.difference(row, name, key)
    own, sd = (figure.own, figure.sd) if figure else (None, None)
    # The answers are those of the whole benchmark, so they stand on one of its lines.
    has_answers = key == ("top1" if "top1" in benchmark.metrics else overview_keys(name, [benchmark])[0])
    spread = {"runs": len(row.runs), "sd": sd and round(sd, STORED_DECIMALS)}
    return {
        "run": row.name,
        "parameters": row.cost("parameters"),
        "gmacs": row.cost("gmacs"),
        "benchmark": name,
        "title": title_of(name, benchmark),
        "coverage": benchmark.coverage,
        "images": benchmark.images,
        "metric": key,
        "better": metric_of(key, benchmark).better,
        "value": own.value if own else round(figure.value, STORED_DECIMALS) if figure else None,
        "low": own.low if own else None,
        "high": own.high if own else None,
        **_change_fields(difference.change if difference else None),
        "shared_rows_only": difference.is_narrowed if difference else None,
        "why_no_difference": compared.why_no_difference(row, name, key),
        **(spread if compared.has_groups else {}),
        **answer_fields(compared.agreement(row, name) if has_answers else None),
    }


def _change_fields(change: Change | None) -> _Record:
    if not change:
        return dict.fromkeys(_CHANGE_FIELDS)
    values = (change.value, *change.interval(), change.sources, change.first, change.second)
    return {name: round(value, STORED_DECIMALS) for name, value in zip(_CHANGE_FIELDS, values, strict=True)}


def _answer_records(compared: ComparedRuns) -> list[_Record]:
    return [
        {
            "run": row.name,
            "against": compared.first.name,
            "benchmark": name,
            **answer_fields(pairing.agreement),
            "shared_rows_only": pairing.is_narrowed,
        }
        for row in compared.others
        for name in compared.benchmarks
        if (pairing := compared.pairing(row, name)) and pairing.agreement
    ]


def _loss_records(compared: ComparedRuns) -> list[_Record]:
    return [
        {
            "run": row.name,
            "benchmark": found.benchmark,
            "kind": kind,
            "among": found.among,
            "name": label,
            **_change_fields(change),
            "shared_rows_only": found.is_narrowed,
        }
        for row in compared.others
        for kind in LOSS_KINDS
        for found in losses(compared, row, kind)
        for label, change in found.worst.items()
    ]


def as_json(compared: ComparedRuns) -> str:
    """Return the comparison as JSON: the runs, figures, worst losses, answers, warnings and assumptions."""
    groups = {row.name: [run.name for run in row.runs] for row in compared.rows if row.is_averaged}
    content = {
        "format": FORMAT,
        "runs": [
            {
                "name": run.name,
                "identity": run.identity,
                "precision": run.precision,
                "model": run.model.model_dump(exclude_none=True),
            }
            for run in compared.runs
        ],
        **({"groups": groups} if groups else {}),
        "figures": figure_records(compared),
        "losses": [] if groups else _loss_records(compared),
        "answers": _answer_records(compared),
        "warnings": compared.warnings,
        "assumptions": compared.assumptions,
    }
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def as_model_card(compared: ComparedRuns, paper: PaperTable) -> str:
    """Return a model card: the `model-index` metadata as YAML front matter, and then the paper's table."""
    run, *others = compared.runs
    if others:
        raise BenchbenchError(
            f"A model card describes one model, and these are {len(compared.runs)} runs. Name only one."
        )
    if not (results := list(_card_results(run, paper))):
        raise BenchbenchError(
            f"{run.name} has no finished benchmark among these columns, so its card would have no figure. "
            "Finish the run with `benchbench eval`, which reuses its rows."
        )
    index = {"model-index": [{"name": run.name, "results": results}]}
    metadata = yaml.safe_dump(index, sort_keys=False, width=float("inf"))
    table = markdown_table_alone(paper.table, compared.warnings, compared.assumptions)
    return f"---\n{metadata}---\n\n## Robustness\n\n{table}"


def _card_results(run: Result, paper: PaperTable) -> Iterator[dict[str, object]]:
    """Yield the figures by data set, without those that rest on an incomplete or stopped benchmark."""
    by_type: dict[str, tuple[dict[str, str], list[dict[str, object]]]] = {}
    for (name, key, *_), (cell, _) in zip(paper.columns, paper.rows[0].figures, strict=True):
        if cell.value is None or name not in run.benchmarks:
            continue
        behind = filter(None, [name, clean_set_of(run, name, key)])
        if any(run.benchmarks[item].coverage in ("stopped early", "incomplete") for item in behind):
            continue
        benchmark, is_error = run.benchmarks[name], key == ERROR
        figure = figures_of(benchmark)["top1" if is_error else key]
        ends = (100 - figure.high, 100 - figure.low) if is_error else (figure.low, figure.high)
        low, high = (float(figure_text(end, len(cell.text.partition(".")[2]))) for end in ends)
        metric = {
            "type": "accuracy" if key == "top1" else key,
            "name": "top-1 error" if is_error else printable(metric_of(key, benchmark).label),
            "value": float(cell.value),
            "args": {"low": low, "high": high, "images": benchmark.images},
        }
        dataset = _dataset(run, name, key)
        by_type.setdefault(dataset["type"], (dataset, []))[1].append(metric)
    for dataset, metrics in by_type.values():
        yield {"task": dict(_TASK), "dataset": dataset, "metrics": metrics}


def _dataset(run: Result, name: str, key: str) -> dict[str, str]:
    """Describe what a figure was measured on. Only a whole, standard run gets the benchmark's own type.

    The Hub ranks models by that type, whatever the name beside it says.
    """
    benchmark, clean = run.benchmarks[name], clean_set_of(run, name, key)
    title = (how_it_ran(run, name) or recorded_benchmark(name, benchmark).manifest.title).removesuffix(".")
    odd = [item for item in (name, clean) if item and coverage_of(run.benchmarks[item]) != "full"]
    suffix = ""
    if odd:
        coverage = run.benchmarks[odd[0]].coverage
        suffix = "-custom" if coverage == "full" else f"-{coverage}"
    if clean and odd == [clean]:
        title += f", against {how_it_ran(run, clean)}".removesuffix(".")
    config = {"config": benchmark.variant} if benchmark.variant else {}
    return {"type": name + suffix, "name": printable(title), **config}
