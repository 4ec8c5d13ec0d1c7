"""A finished study's report folder and leaderboard entries."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from benchbench import compare
from benchbench._report.formats import as_markdown
from benchbench._report.leaderboard.folder import SEED_GROUPS_FILE, SEED_GROUPS_FORMAT
from study.plan import Plan, Training
from study.runs import Workspace, benchbench
from study.trials import trials_document


def write_report(plan: Plan, workspace: Workspace, folder: Path) -> None:
    """Write the comparisons of the methods, the attacks and the architectures, and the table of trials."""

    def runs_of(trainings: Sequence[Training]) -> list[Path]:
        return [workspace.run_folder(training.name) for training in trainings]

    groups = {method.title: runs_of(list(map(method.with_seed, plan.seeds))) for method in plan.methods}
    compare(
        group=groups,
        columns="cifar10.top1=Clean top-1,corruptions.*.error,corruptions.mean_error=Mean error",
        digits=1,
        caption="Error under each corruption after fine-tuning one ResNet on CIFAR-10, in percent.",
    ).write(folder / "methods")
    # Differences are always from the first row, so each other yardstick gets a comparison of its own.
    for file, titles in plan.contrasts.items():
        compare(group={title: groups[title] for title in titles}).write(folder / f"{file}.md")
    compare(runs_of([plan.base, plan.hardened])).write(folder / "attacks")
    compare(runs_of(plan.architectures)).write(folder / "architectures")
    (folder / "trials.md").write_text(as_markdown(trials_document(plan, workspace)), encoding="utf-8")


def write_leaderboard(plan: Plan, workspace: Workspace, folder: Path) -> None:
    """Replace the study's entries and seed groups on the leaderboard in `folder`, and write its page."""
    entries = folder / "cifar10-study"
    shutil.rmtree(entries, ignore_errors=True)
    entries.mkdir(parents=True)
    for training in plan.tested:
        shutil.copyfile(
            workspace.run_folder(training.name) / "result.json", entries / f"{training.name}.json"
        )
    names = {method.title: method.loaded().name for method in plan.methods}
    groups = {f"{title}, as {name}": f"{name}-seed-*" for title, name in names.items()}
    content = tomli_w.dumps({"format": SEED_GROUPS_FORMAT, "groups": groups})
    (entries / SEED_GROUPS_FILE).write_text(content, encoding="utf-8")
    benchbench("leaderboard", folder, "--out", folder / "README.md")
