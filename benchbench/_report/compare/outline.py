"""The arrangement of a comparison's tables and plots into a document."""

from collections.abc import Sequence

from benchbench._core.text import counted
from benchbench._report.compare import lineup_tables, tables
from benchbench._report.compare.findings import Findings
from benchbench._report.compare.lineup import Lineup
from benchbench._report.compare.losses import PLURALS, losses_table
from benchbench._report.document import Document, Grid, Picture, Section
from benchbench._report.headlines import ARROWS
from benchbench._report.tables import LEGEND, describe_model

_SHORT_HASH = 12


def _of_runs(findings: Findings) -> list[Section]:
    others = findings.others
    corruptions = [tables.by_corruption(findings, name) for name in findings.benchmarks]
    losses = [losses_table(findings, run, kind) for run in others for kind in PLURALS]
    return [
        Section("Overview", [tables.overview(findings), *([tables.differences(findings)] if others else [])]),
        Section("By corruption", [grid for grid in corruptions if grid]),
        Section("What lost most", [grid for grid in losses if grid]),
    ]


def _of_groups(lineup: Lineup) -> list[Section]:
    differences = [lineup_tables.differences(lineup)] if lineup.entries[1:] else []
    corruptions = [lineup_tables.by_corruption(lineup, name) for name in lineup.findings.benchmarks]
    return [
        Section("Overview", [lineup_tables.means(lineup), *differences]),
        Section("By corruption", [grid for grid in corruptions if grid]),
        Section("Members", [lineup_tables.members(lineup)]),
    ]


def outline(lineup: Lineup, pictures: Sequence[Picture] = (), paper: Grid | None = None) -> Document:
    """Return the document for a comparison, leaving out the sections that would be empty."""
    first, *others = lineup.entries
    overview, *details = _of_groups(lineup) if lineup.has_groups else _of_runs(lineup.findings)
    models = [
        f"{run.name}: {describe_model(run)}, {run.model.weights} weights {run.model.sha256[:_SHORT_HASH]}"
        for run in lineup.members.runs
    ]
    sections = [
        overview,
        Section("The paper's table", [paper] if paper else []),
        Section("Plots", pictures=list(pictures)),
        *details,
        Section("Models", facts=models),
    ]
    compared = (
        others[0].name if len(others) == 1 else counted(len(others), "row" if lineup.has_groups else "run")
    )
    return Document(
        title=f"{compared} against {first.name}" if others else first.name,
        lead=[*tables.verdicts(lineup), f"{LEGEND} {ARROWS}"],
        sections=[section for section in sections if section.grids or section.pictures or section.facts],
        warnings=lineup.warnings,
        assumptions=lineup.members.assumptions,
    )
