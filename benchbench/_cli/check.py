"""`benchbench check`, which tests a run against limits and a baseline, and writes reports for CI."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from benchbench._api import check
from benchbench._check.verdict import Verdict
from benchbench._core.errors import BenchbenchError, command_line_message, describe
from benchbench._core.notices import warn

_CHECK_FAILED = 1
_UNFINISHED = "The command is still running, or was killed before it had a verdict."


def check_command(
    run: Annotated[str, Parameter(name="RUN")],
    /,
    *,
    baseline: Annotated[str | None, Parameter(metavar="RUN")] = None,
    tolerance: Annotated[float | None, Parameter(metavar="POINTS")] = None,
    require: Annotated[list[str] | None, Parameter(metavar="RULE")] = None,
    rules: Annotated[str | None, Parameter(metavar="FILE")] = None,
    benchmarks: Annotated[list[str] | None, Parameter(metavar="A,B")] = None,
    strict: bool = False,
    accept: Annotated[list[str] | None, Parameter(metavar="KIND")] = None,
    junit: Annotated[str | None, Parameter(metavar="FILE")] = None,
    summary: Annotated[str | None, Parameter(metavar="FILE")] = None,
    json: bool = False,
) -> int:
    """Check a run against limits and a baseline. Exit code 0: passed, 1: failed, 2: could not be checked.

    Args:
        run: The run folder to check.
        baseline: Fail if the run is worse than the one in this folder.
        tolerance: Let each headline metric lose this many points against the baseline. Default: 0.5.
        require: Require a limit, such as 'imagenet-c.mce<=55' or 'custom.top1[cat]>=80'. Repeat for more.
        rules: Read these settings from a TOML file. Default: tool.benchbench.check in pyproject.toml.
        benchmarks: Compare only these benchmarks with the baseline. Default: all.
        strict: Fail a rule that holds only as measured, or on a doubt that only eval accepted.
        accept: Let a rule pass despite this kind of doubt, which its message names.
        junit: Write JUnit XML to this file.
        summary: Write a Markdown summary to this file. It is also added to $GITHUB_STEP_SUMMARY.
        json: Print the verdict as JSON and nothing else.
    """
    checks = {"tolerance": tolerance, "require": require or (), "benchmarks": benchmarks, "strict": strict}
    decide = partial(check, run, baseline, rules=rules, accept=accept or (), **checks)  # type: ignore[arg-type]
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
            cause = command_line_message(error) if isinstance(error, BenchbenchError) else describe(error)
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
