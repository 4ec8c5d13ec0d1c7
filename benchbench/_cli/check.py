"""`benchbench check` tests a run against limits and a baseline, and writes reports for CI."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from benchbench._api import check
from benchbench._gate.verdict import Verdict
from benchbench._options import user_path
from benchbench._results.files import write_output
from benchbench._util.errors import BenchbenchError, command_line_message, describe, explaining_os_errors
from benchbench._util.notices import warn

_CHECK_FAILED = 1
_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"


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
        strict: Fail a rule that has too few images to be decided, or whose figure is in doubt.
        junit: Write JUnit XML to this file.
        summary: Write a Markdown summary to this file. It is also added to $GITHUB_STEP_SUMMARY.
        json: Print the verdict as JSON and nothing else.
    """
    checks = {"tolerance": tolerance, "require": require or (), "benchmarks": benchmarks, "strict": strict}
    return report_verdict(partial(check, run, baseline, rules=rules, **checks), junit, summary, as_json=json)  # type: ignore[arg-type]


def report_verdict(
    decide: Callable[[], Verdict], junit: str | None, summary: str | None, *, as_json: bool
) -> int:
    """Get a verdict, print it, write the reports for CI and return the exit code."""
    from benchbench._gate import outputs

    reports = None
    try:
        verdict = decide()
        reports = outputs.to_junit(verdict), outputs.to_markdown(verdict)
        if as_json:
            print(outputs.to_json(verdict), end="")
        else:
            outputs.print_verdict(verdict)
    except BaseException as error:
        # Replace the reports, or an earlier job's green ones would stay. If only printing failed, the
        # verdict still holds.
        if not (reports and isinstance(error, OSError | SystemExit)):
            cause = command_line_message(error) if isinstance(error, BenchbenchError) else describe(error)
            reports = outputs.error_junit(cause), outputs.error_markdown(cause)
        for failure in _publish(*reports, junit, summary):
            warn(str(failure))
        raise
    if failures := _publish(*reports, junit, summary):
        raise BenchbenchError(" ".join(failures))
    return 0 if verdict.passed else _CHECK_FAILED


def publish_failure(cause: str, junit: str | None, summary: str | None) -> None:
    """Replace the reports with ones that say that the check could not be made."""
    from benchbench._gate import outputs

    _publish(outputs.error_junit(cause), outputs.error_markdown(cause), junit, summary)


def _publish(xml: str, markdown: str, junit: str | None, summary: str | None) -> list[str]:
    """Write every report that can be written, and return a message for each of the others."""
    failures = []
    for path, write, text in (
        (junit, write_output, xml),
        (summary, write_output, markdown),
        (os.environ.get(_SUMMARY_VARIABLE), _append, markdown),
    ):
        try:
            with explaining_os_errors():
                if path:
                    write(user_path(path), text)
        except BenchbenchError as error:
            failures.append(str(error))
    return failures


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as stream:
        stream.write(f"\n{text}")
