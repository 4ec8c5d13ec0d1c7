"""A finished study's report folder and leaderboard entries."""

import shutil
from pathlib import Path

from benchbench import compare
from benchbench._report.formats import as_markdown
from study.plan import Plan
from study.runs import Workspace, benchbench
from study.trials import trials_document


def write_report(plan: Plan, workspace: Workspace, folder: Path) -> None:
    """Write the comparisons of the methods and of the architectures, and the table of trials."""
    groups = {
        method.title: [workspace.run_folder(method.with_seed(seed).name) for seed in plan.seeds]
        for method in plan.methods
    }
    compare(group=groups).write(folder / "methods")
    # Differences are always from the first row, so the noise methods get a comparison without the control.
    compare(group=dict(list(groups.items())[1:])).write(folder / "noise-methods.md")
    runs = [workspace.run_folder(training.name) for training in plan.architectures]
    compare(*runs).write(folder / "architectures")
    (folder / "trials.md").write_text(as_markdown(trials_document(plan, workspace)), encoding="utf-8")


def write_leaderboard(plan: Plan, workspace: Workspace, folder: Path) -> None:
    """Add the tested models to the leaderboard in `folder`, and write its page."""
    (folder / "measured").mkdir(parents=True, exist_ok=True)
    for training in (*plan.architectures, *plan.seeded):
        result = workspace.run_folder(training.name) / "result.json"
        shutil.copyfile(result, folder / "measured" / f"{training.name}.json")
    benchbench("leaderboard", folder, "--out", folder / "README.md")
