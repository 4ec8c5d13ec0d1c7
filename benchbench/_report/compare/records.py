"""A comparison as CSV or JSON, with one record for each figure of each run."""

import json
from collections.abc import Iterator

from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._report.compare.findings import Findings
from benchbench._report.compare.lineup import Entry, Lineup
from benchbench._report.compare.losses import PLURALS, losses
from benchbench._report.csv_text import csv_text
from benchbench._report.headlines import overview_keys
from benchbench._report.tables import title_of
from benchbench._stats.paired import Change

FORMAT = 1

_Record = dict[str, object]
_DECIMALS = 6
_CHANGE_FIELDS = (
    "difference",
    "difference_low",
    "difference_high",
    "paired_images",
    "paired_first",
    "paired_value",
)


def _change_fields(change: Change | None) -> _Record:
    if not change:
        return dict.fromkeys(_CHANGE_FIELDS)
    values = (change.value, *change.interval(), change.sources, change.first, change.second)
    return {name: round(value, _DECIMALS) for name, value in zip(_CHANGE_FIELDS, values, strict=True)}


def _figures(lineup: Lineup, entry: Entry) -> Iterator[_Record]:
    for name in lineup.findings.benchmarks:
        if not (benchmark := entry.setup(name)):
            continue
        figures = figures_of(benchmark)
        # An incomplete benchmark still gets a record, without a value.
        for key in dict.fromkeys((*overview_keys(name, [benchmark]), *figures)):
            figure, difference = entry.figure(name, key), lineup.difference(entry, name, key)
            own, sd = (figure.own, figure.sd) if figure else (None, None)
            spread = {"runs": len(entry.runs), "sd": sd and round(sd, _DECIMALS)}
            yield {
                "run": entry.name,
                "parameters": entry.cost("parameters"),
                "gmacs": entry.cost("gmacs"),
                "benchmark": name,
                "title": title_of(name, benchmark),
                "coverage": benchmark.coverage,
                "images": benchmark.images,
                "metric": key,
                "better": metric_of(key, benchmark).better,
                "value": own.value if own else figure and round(figure.value, _DECIMALS),
                **{field: getattr(own, field, None) for field in ("low", "high")},
                **_change_fields(difference.change if difference else None),
                "shared_rows_only": difference.is_narrowed if difference else None,
                "why_no_difference": lineup.why_no_difference(entry, name, key),
                **(spread if lineup.has_groups else {}),
            }


def _losses(findings: Findings) -> Iterator[_Record]:
    for run in findings.others:
        for kind in PLURALS:
            for found in losses(findings, run, kind):
                shared = {"run": run.name, "benchmark": found.benchmark, "kind": kind, "among": found.among}
                for label, change in found.worst.items():
                    yield {
                        **shared,
                        "name": label,
                        **_change_fields(change),
                        "shared_rows_only": found.is_narrowed,
                    }


def _records(lineup: Lineup) -> list[_Record]:
    return [record for entry in lineup.entries for record in _figures(lineup, entry)]


def as_csv(lineup: Lineup) -> str:
    """Return the comparison as CSV, with one row for each figure of each run or group."""
    records = _records(lineup)
    return csv_text([records[0], *(record.values() for record in records)])


def as_json(lineup: Lineup) -> str:
    """Return the comparison as JSON: the runs, figures, worst losses, warnings and assumptions."""
    groups = {entry.name: [run.name for run in entry.runs] for entry in lineup.entries if entry.is_group}
    content = {
        "format": FORMAT,
        "runs": [
            {
                "name": run.name,
                "identity": run.identity,
                "precision": run.precision,
                "model": run.model.model_dump(exclude_none=True),
            }
            for run in lineup.members.runs
        ],
        **({"groups": groups} if groups else {}),
        "figures": _records(lineup),
        "losses": [] if groups else list(_losses(lineup.findings)),
        "warnings": lineup.warnings,
        "assumptions": lineup.members.assumptions,
    }
    return json.dumps(content, indent=1, allow_nan=False) + "\n"
