"""`benchbench check`, which tests a run against limits and a baseline, and writes reports for CI."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from benchbench._api import check
from benchbench._check.verdict import Verdict
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import warn
from benchbench._options import RULES, CheckOptions, flags

_CHECK_FAILED = 1
_UNFINISHED = "The command is still running, or was killed before it had a verdict."


def check_command(
    run: Annotated[str, Parameter(name="RUN")],
    /,
    *,
    baseline: Annotated[str | None, Parameter(metavar="RUN", group=RULES)] = None,
    options: Annotated[CheckOptions | None, flags(group=RULES)] = None,
    junit: Annotated[str | None, Parameter(metavar="FILE", group=RULES)] = None,
    summary: Annotated[str | None, Parameter(metavar="FILE", group=RULES)] = None,
    json: Annotated[bool, Parameter(group=RULES)] = False,
) -> int:
    """Check a run against limits and a baseline. Exit code 0: passed, 1: failed, 2: could not be checked.

    Args:
        run: The run folder to check.
        baseline: Fail if the run is worse than the one in this folder.
        junit: Write JUnit XML to this file.
        summary: Write a Markdown summary to this file. It is also added to $GITHUB_STEP_SUMMARY.
        json: Print the verdict as JSON and nothing else.
    """
    decide = partial(check, run, baseline, **vars(options or CheckOptions()))
    return report_verdict(decide, junit, summary, as_json=json)


def report_verdict(
    decide: Callable[[], Verdict], junit: str | None, summary: str | None, *, as_json: bool
) -> int:
    """Get a verdict, print it, write the reports for CI and return the exit code."""
    from benchbench._check import outputs

    reports = None
    try:
        verdict = decide()
        reports = outputs.CiReports(outputs.to_junit(verdict), outputs.to_markdown(verdict))
        if as_json:
            print(outputs.to_json(verdict), end="")
        else:
            outputs.print_verdict(verdict)
    except BaseException as error:
        # Replace the reports, or an earlier job's green ones would stay. If only printing failed, the
        # verdict still holds.
        if not (reports and isinstance(error, OSError | SystemExit)):
            cause = str(error) if isinstance(error, BenchbenchError) else describe(error)
            reports = outputs.CiReports.of_error(cause)
        for failure in reports.write(junit, summary):
            warn(str(failure))
        raise
    if failures := reports.write(junit, summary):
        raise BenchbenchError(" ".join(failures))
    return 0 if verdict.passed else _CHECK_FAILED


def publish_failure(cause: str, junit: str | None, summary: str | None) -> None:
    """Replace the reports with ones that say that the check could not be made."""
    from benchbench._check.outputs import CiReports

    CiReports.of_error(cause).write(junit, summary)


def withdraw_reports(junit: str | None, summary: str | None) -> None:
    """Turn earlier reports into errors, so that none stays green if this process is killed.

    Raise if either path holds a file that benchbench did not write.
    """
    from benchbench._check.outputs import CiReports

    if failures := CiReports.of_error(_UNFINISHED).write(junit, summary, is_final=False):
        raise BenchbenchError(" ".join(failures))
