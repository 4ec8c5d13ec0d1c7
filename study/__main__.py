"""Run the CIFAR-10 study of robust training, and write its report and leaderboard entries.

Run it from the repository's root. To resume, repeat the command.
Do not move the checkpoints' folder in between, because each fine-tuning records the path of the model that
it started from.
"""

import argparse
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchbench import BenchbenchError
from benchbench._core.ranks import usable_cores
from study.held_out import hold_out
from study.plan import STUDY, Plan
from study.publish import write_leaderboard, write_report
from study.runs import Workspace


def run(plan: Plan, workspace: Workspace, jobs: int) -> None:
    """Train and score every model of the plan, `jobs` at a time."""
    hold_out(workspace.cifar10, workspace.images)
    # The fine-tunings wait for the base.
    first = [
        partial(workspace.attack, plan.base),
        *(partial(workspace.analyse, item) for item in plan.architectures),
    ]
    then = [
        partial(workspace.attack, plan.hardened),
        *(partial(workspace.try_out, item) for item in plan.trials),
        *(partial(workspace.test, item) for item in plan.seeded),
    ]
    for stage in (first, then):
        _in_parallel(stage, jobs)


def _in_parallel(work: Sequence[Callable[[], None]], jobs: int) -> None:
    # If one fails, `map` cancels those that have not started.
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(operator.call, work))


def main(words: Sequence[str] | None = None) -> None:
    """Parse the command line, run the study and write its results."""
    parser = argparse.ArgumentParser(prog="python -m study", description=__doc__)
    parser.add_argument("cifar10", type=Path, help="CIFAR-10, with its train and test splits")
    for flag, default, meaning in (
        ("--work", "reports/study-work", "the folder for images, checkpoints and runs"),
        ("--report", "reports/cifar10-study", "the folder for the report"),
        ("--leaderboard", "leaderboard", "the leaderboard's folder"),
    ):
        parser.add_argument(flag, type=Path, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument(
        "--jobs",
        type=int,
        default=usable_cores(),
        help="how many trainings run at once (default: one per core)",
    )
    parser.add_argument(
        "--bf16",
        action="store_true",
        help="train the ResNets in bf16, which is faster on a CPU that has it and far slower on others",
    )
    arguments = parser.parse_args(words)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    workspace = Workspace(arguments.cifar10, arguments.work, "bf16" if arguments.bf16 else "auto")
    try:
        run(STUDY, workspace, arguments.jobs)
        write_report(STUDY, workspace, arguments.report)
        write_leaderboard(STUDY, workspace, arguments.leaderboard)
    except BenchbenchError as error:
        raise SystemExit(f"error: {error}") from error
    print(f"Wrote {arguments.report} and {arguments.leaderboard / 'README.md'}.")


if __name__ == "__main__":
    main()
