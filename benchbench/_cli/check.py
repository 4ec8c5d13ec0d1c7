"""`benchbench check` tests a run against limits and a baseline, and writes reports for CI."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from benchbench._api import check
from benchbench._check.verdict import Verdict
from benchbench._core.errors import BenchbenchError, command_line_message, describe, explaining_os_errors
from benchbench._core.notices import warn
from benchbench._options import user_path
from benchbench._results.files import check_replaceable, write_output

_CHECK_FAILED = 1
_UNFINISHED = "The command is still running, or was killed before it had a verdict."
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
    from benchbench._check import outputs

    _publish(outputs.error_junit(cause), outputs.error_markdown(cause), junit, summary)


def withdraw_reports(junit: str | None, summary: str | None) -> None:
    """Turn earlier reports into errors, so that none stays green if this process is killed.

    Raise if either path holds a file that benchbench did not write.
    """
    from benchbench._check import outputs

    reports = _reports(outputs.error_junit(_UNFINISHED), outputs.error_markdown(_UNFINISHED), junit, summary)
    if failures := _written([(path, write) for path, write in reports if os.path.isfile(path)]):  # noqa: PTH113
        raise BenchbenchError(" ".join(failures))


_Writes = list[tuple[Path, Callable[[Path], None]]]


def _reports(xml: str, markdown: str, junit: str | None, summary: str | None) -> _Writes:
    """Return each report's path with a function that writes it, unless the file there is another's."""
    from benchbench._check import outputs

    def replacing(text: str, is_ours: Callable[[str], bool], flag: str, path: Path) -> None:
        check_replaceable(path, is_ours, flag)
        write_output(path, text)

    writes: _Writes = []
    if junit:
        writes.append((user_path(junit), partial(replacing, xml, outputs.is_junit, "--junit")))
    # The job's own summary holds what other steps wrote, and is only ever added to.
    if summary and summary != os.environ.get(_SUMMARY_VARIABLE):
        writes.append((user_path(summary), partial(replacing, markdown, outputs.is_summary, "--summary")))
    return writes


def _publish(xml: str, markdown: str, junit: str | None, summary: str | None) -> list[str]:
    writes = _reports(xml, markdown, junit, summary)
    if of_job := os.environ.get(_SUMMARY_VARIABLE):
        writes.append((user_path(of_job), partial(_append, text=markdown)))
    return _written(writes)


def _written(writes: _Writes) -> list[str]:
    """Write every report that can be written, and return a message for each of the others."""
    failures = []
    for path, write in writes:
        try:
            with explaining_os_errors():
                write(path)
        except BenchbenchError as error:
            failures.append(str(error))
    return failures


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as stream:
        stream.write(f"\n{text}")
