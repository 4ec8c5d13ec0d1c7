"""Each seed group's rows in a ranking, and the check that they may be averaged."""

from dataclasses import dataclass
from statistics import fmean, stdev

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import some_of
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._report.leaderboard.models import ListedModel
from benchbench._report.leaderboard.ranking import Ranking, Row
from benchbench._report.leaderboard.seed_groups import SeedGroup


@dataclass(frozen=True)
class GroupRow:
    """The members of a seed group that appear in one ranking."""

    name: str
    rows: list[Row]
    members: int
    """The number of the group's models on the whole page. Some may be missing from this ranking."""

    def mean_and_sd(self, key: str) -> tuple[float, float] | None:
        """Return a figure's mean and sample standard deviation, or None unless every row has the figure."""
        values = [figure.value for row in self.rows if (figure := figures_of(row.benchmark).get(key))]
        return (fmean(values), stdev(values)) if len(values) == len(self.rows) else None


def _is_member(listed: ListedModel, group: SeedGroup) -> bool:
    return group.matches(listed.results[0].result.name)


def check_groups(groups: list[SeedGroup], models: list[ListedModel]) -> None:
    """Refuse a group that has fewer than two models, or whose name another group has."""
    named: dict[str, SeedGroup] = {}
    for group in groups:
        if (first := named.setdefault(group.name, group)) is not group:
            raise BenchbenchError(f"{first.file} and {group.file} both define {group.name}. Rename one.")
        members = [listed for listed in models if _is_member(listed, group)]
        if len({listed.model.sha256 for listed in members}) < 2:
            found = f"only the weights of {members[0].label}" if members else "no model"
            names = sorted({listed.results[0].result.name for listed in models})
            raise BenchbenchError(
                f"The pattern '{group.pattern}' in {group.file} matches {found}, and a group needs two. "
                "It is matched against the models' names, not their files' "
                f"({some_of(names) or 'there are none'}). "
                "Change it, or remove the line."
            )


def group_rows(ranking: Ranking, groups: list[SeedGroup], models: list[ListedModel]) -> list[GroupRow]:
    """Return the groups that have at least two rows in a ranking, with the best mean first."""
    found = []
    for group in sorted(groups, key=lambda group: group.name):
        rows = [row for row in ranking.rows if any(_is_member(listed, group) for listed in row.models)]
        seen: dict[str, Row] = {}
        for row in rows:
            if (twin := seen.setdefault(row.stored.result.model.sha256, row)) is not row:
                raise BenchbenchError(
                    f"{twin.stored.file} and {row.stored.file} in the group {group.name} have the same "
                    f"weights, which would understate its spread. Remove one, or narrow {group.file}."
                )
        if len(rows) > 1:
            weights = {listed.model.sha256 for listed in models if _is_member(listed, group)}
            found.append(GroupRow(group.name, rows, len(weights)))
    key = ranking.metrics[0]
    sign = 1 if metric_of(key, ranking.rows[0].benchmark).better == "lower" else -1
    return sorted(found, key=lambda item: sign * fmean(row.benchmark.metrics[key].value for row in item.rows))
