"""Differences between groups of runs, and the check that a group's runs may be averaged."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from benchbench._core.errors import BenchbenchError
from benchbench._metrics.comparability import describe_images, protocol_differences
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.paired import NotComparable, check_finished, pair_runs
from benchbench._metrics.result import Result
from benchbench._report.compare.basis import basis_of
from benchbench._report.compare.differences import ROUNDING, Difference
from benchbench._stats.intervals import Linearised
from benchbench._stats.paired import group_change

_WAY_OUT = "Run its members with the same settings and data, narrow its pattern, or choose with --benchmarks."


def check_members(group: str, members: Sequence[Result], benchmarks: Sequence[str]) -> None:
    """Raise unless the members are different models, all measured in the same way on the same images."""
    seen: dict[str, Result] = {}
    for run in members:
        if (twin := seen.setdefault(run.model.sha256, run)) is not run:
            raise BenchbenchError(
                f"{twin.name} and {run.name} in the group {group} have the same weights, which would "
                "understate its spread. Keep only one of them."
            )
    for name in benchmarks:
        if not members[1:] or not any(name in run.benchmarks for run in members):
            continue
        try:
            for run in members:
                check_finished(run, name)
        except NotComparable as error:
            raise BenchbenchError(f"Cannot average the group {group}. {error}") from None
        for run in members[1:]:
            if causes := list(dict.fromkeys(_differences(members[0], run, name))):
                raise BenchbenchError(
                    f"Cannot average the group {group}: the {name} runs of {members[0].name} and {run.name} "
                    f"differ in {' and '.join(causes)}. {_WAY_OUT}"
                )


def _differences(first: Result, second: Result, name: str) -> Iterator[str]:
    if protocol := protocol_differences(first, second, name):
        yield from protocol
        return
    ours, theirs = first.benchmarks[name], second.benchmarks[name]
    for key in sorted(figures_of(ours).keys() & figures_of(theirs).keys()):
        one, other = basis_of(first, name, key), basis_of(second, name, key)
        if (one["images"], one["sample"]) != (other["images"], other["sample"]):
            yield f"their images ({describe_images(ours)} against {describe_images(theirs)})"
            return
        yield from (f"the {cause}" for cause in one | other if one.get(cause) != other.get(cause))


def _terms(
    partner: Result, members: Sequence[Result], name: str, keys: Sequence[str]
) -> dict[str, list[Linearised]]:
    """Return each member's figures as terms over the rows that it shares with `partner`."""
    terms: dict[str, list[Linearised]] = {key: [] for key in keys}
    for run in members:
        pair = pair_runs(partner, run, name, with_clean=True)
        for key in keys:
            metric = metric_of(key, run.benchmarks[name])
            if found := metric.paired(pair.second, pair.clean.second if pair.clean else None):
                terms[key].append(found)
    return {key: found for key, found in terms.items() if len(found) == len(members)}


def group_differences(
    first: Sequence[Result], second: Sequence[Result], name: str, of_leaders: Mapping[str, Difference]
) -> dict[str, Difference]:
    """Return the second group's means minus the first's. Raises NotComparable if a member does not pair.

    `of_leaders` holds the differences between the groups' first members, which show what can be compared.
    """
    figures = [[figures_of(run.benchmarks[name]) for run in members] for members in (first, second)]
    keys = [key for key in of_leaders if all(key in own for side in figures for own in side)]
    ours, theirs = _terms(second[0], first, name, keys), _terms(first[0], second, name, keys)
    differences = {}
    for key in (key for key in keys if key in ours and key in theirs):
        metric, change = of_leaders[key].metric, group_change(ours[key], theirs[key])
        change = change.in_percent() if metric.percent else change
        is_own = all(
            math.isclose(shared, fmean(own[key].value for own in side), abs_tol=ROUNDING)
            for shared, side in zip((change.first, change.second), figures, strict=True)
        )
        differences[key] = Difference(metric, change, of_leaders[key].is_narrowed or not is_own)
    return differences
