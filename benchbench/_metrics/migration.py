"""The one migration of what earlier releases stored. It works in memory, and changes no file.

Those releases kept what a run noticed as lists of texts without kinds, and had fewer metrics.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, TypeVar

from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, note, texts
from benchbench._metrics.base import Metric, Outcomes, Scoring
from benchbench._metrics.metrics import lacking_metrics, with_derived_metrics
from benchbench._results.folder import AnyResult, ResultRecord
from benchbench._results.schema import BenchmarkResult, BenchmarkSetup, left_out_notices

_Setup = TypeVar("_Setup", bound=BenchmarkSetup)


# What such a doubt is today, by its text. The first match counts, and any other keeps its kind.
_KINDS = {
    r"are byte-identical copies|have transparent pixels|have an EXIF orientation": "note",
    r"^No [\w -]+: ": "warning",
    r"^Left out [\d,]+ file": "left-out",
    r" missing \(|^The data lacks|^Conditions differ in size|lack severities": "missing-files",
    r"training (split|set|images)": "training-images",
    r"hold no value over 4,095": "pixel-range",
    r"seems to have been resized|enlarged and cropped again": "resized",
    r"other outputs for the same image in another batch": "batch-dependent",
}


def migrated(result: AnyResult, *, named: Collection[str] = ()) -> AnyResult:
    """Return a result as this release would have stored it. One of this release stays as it is.

    Most metrics that it lacks would need all its rows read, so they are added only if they are `named`.
    """
    of_model = with_kinds(
        dict(result.model), assumptions="assumption", warnings="earlier-release", notes="note"
    )
    model = result.model.model_copy(update={"notices": of_model["notices"]})
    benchmarks = {name: with_notices(stored) for name, stored in result.benchmarks.items()}
    for name in benchmarks:
        # A later release's benchmark or damaged rows must not keep the stored figures from being read.
        with suppress(BenchbenchError):
            for metric in lacking_metrics(name, benchmarks[name]):
                if metric.is_added_to_stored_runs or (metric.name in named and not metric.needs_clean_rows):
                    benchmarks[name] = _with_metric(metric, result, name, benchmarks[name])
            benchmarks[name] = with_derived_metrics(name, benchmarks)
    return result.model_copy(update={"model": model, "benchmarks": benchmarks})


def with_notices(setup: _Setup) -> _Setup:
    """Return a benchmark's result, or the setup in the header of its rows, with `notices`."""
    if setup.notices:
        return setup
    doubts = dict.fromkeys(("doubts", "data_warnings"), "earlier-release")
    notices = with_kinds(dict(setup), assumptions="assumption", **doubts, warnings="warning")["notices"]
    if notices and isinstance(setup, BenchmarkResult):
        # Every stray file was a doubt, while a few are only a note today.
        images = setup.sample.drawn_from if setup.sample else setup.images
        harmless = texts(left_out_notices(setup.left_out or (), images), "note")
        notices = [note(notice.text) if notice.text in harmless else notice for notice in notices]
    return setup.model_copy(update={"notices": notices})


def with_kinds(fields: Any, **kind_of_list: str) -> Any:
    """Return a stored record's fields with `notices`, made from its lists of texts if it has none.

    A text in several lists takes the kind of the first.
    """
    if not isinstance(fields, dict) or fields.get("notices"):
        return fields
    kinds: dict[str, str] = {}
    for name, kind in kind_of_list.items():
        if isinstance(listed := fields.get(name), list):
            kinds = {text: kind for text in listed if isinstance(text, str)} | kinds
    return fields | {"notices": [_as_today(kind, text, fields) for text, kind in kinds.items()] or None}


def _as_today(kind: str, text: str, fields: dict[str, Any]) -> Notice:
    is_short = fields.get("skipped") and fields.get("coverage") not in ("full", "sample")
    if is_short and text.startswith(("Skipped ", "Conditions differ")):
        return Notice("unreadable", text, accepted=True)  # --skip-unreadable asked for it.
    if kind == "earlier-release":
        kind = next((today for pattern, today in _KINDS.items() if re.search(pattern, text)), kind)
    return Notice(kind, text)


def _with_metric(metric: Metric, result: ResultRecord, name: str, scored: BenchmarkResult) -> BenchmarkResult:
    if not result._has_rows(name):
        reason = (
            f"No {metric.label}: an earlier release scored this result, and its rows (predictions/) are not "
            "beside it. Use the whole run folder, or run its eval command again."
        )
        return metric._added(scored, reason)
    scoring = Scoring(Outcomes.of_result(result, name), scored, lambda _: None)
    if not (found := metric.estimate(scoring) or scoring.withheld.get(metric.name)):
        return scored
    counts = {**(scored.counts or {}), **scoring.counts} or None
    return metric._added(scored, found).model_copy(update={"counts": counts})
