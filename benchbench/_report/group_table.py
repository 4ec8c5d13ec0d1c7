"""What reports show of the groups of --group-by."""

from benchbench._core.text import counted
from benchbench._data.labels.class_names import class_name
from benchbench._report.document import Table
from benchbench._report.wording import FEWEST_IMAGES, cells, figure_text, interval_text, title_of
from benchbench._results.schema import BenchmarkResult, GroupResult

_MAX_GROUPS = 40
_INTERVAL = "95% interval"


def group_table(name: str, benchmark: BenchmarkResult, groups: list[GroupResult]) -> Table:
    """Return the table of a benchmark's groups or factors. Of very many, it has the weakest."""
    shown, notes = groups, []
    if len(groups) > _MAX_GROUPS:
        shown = sorted(groups, key=lambda group: group.top1.value)[:_MAX_GROUPS]
        notes.append(
            f"These are the weakest {_MAX_GROUPS} of {len(groups):,} groups. In Python, "
            f'load_result(RUN).per_group("{name}") gives them all.'
        )
    if groups[0].label is None:
        part = " by ImageNet-X factor"
        notes.append(
            "An error ratio divides a factor's error by the error on all "
            f"{counted(sum(group.images for group in groups), 'annotated image')} (Idrissi et al. 2022)."
        )
    else:
        part = f" by class and {', '.join(benchmark.grouping.columns if benchmark.grouping else ())}"
        notes.append(
            "Each interval is for its group alone. The worst group's allows for its being the lowest."
        )
    rows = [_row(group) for group in shown]
    header = cells(*(heading for heading, _ in rows[0]))
    return Table(
        title_of(name, benchmark, part), header, [cells(*(text for _, text in row)) for row in rows], notes
    )


def _row(group: GroupResult) -> list[tuple[str, str]]:
    """Return a group's cells, each after its heading."""
    row = [("Group", f"{class_name(group.label)}, {group.name}") if group.label else ("Factor", group.name)]
    row += [("Images", f"{group.images:,}"), ("Top-1", figure_text(group.top1.value))]
    row.append((_INTERVAL, interval_text(group.top1)))
    if group.training_images is not None:
        row.append(("Training images", f"{group.training_images:,}"))
    if ratio := group.error_ratio:
        row += [("Error ratio", figure_text(ratio.value)), (_INTERVAL, interval_text(ratio))]
    return row


def highest_ratios(groups: list[GroupResult], limit: int) -> list[str]:
    """Return a phrase for each of the factors with the highest error ratios, among those of enough images."""
    ratios = [
        (item.error_ratio, item) for item in groups if item.error_ratio and item.images >= FEWEST_IMAGES
    ]
    return [
        f"{group.name} {figure_text(ratio.value)} ({interval_text(ratio)})"
        for ratio, group in sorted(ratios, key=lambda pair: -pair[0].value)[:limit]
    ]
