"""benchbench check"""

import os
from typing import Annotated

from cyclopts import Parameter

from benchbench._api import check
from benchbench._errors import BenchbenchError
from benchbench._options import user_path
from benchbench._results.files import write_output

_CHECK_FAILED = 1
_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"


def check_command(
    run: Annotated[str, Parameter(name="RUN")],
    /,
    *,
    baseline: str | None = None,
    tolerance: Annotated[float | None, Parameter(metavar="POINTS")] = None,
    require: Annotated[list[str] | None, Parameter(metavar="RULE")] = None,
    rules: Annotated[str | None, Parameter(metavar="FILE")] = None,
    benchmarks: Annotated[list[str] | None, Parameter(metavar="A,B")] = None,
    strict: bool = False,
    junit: Annotated[str | None, Parameter(metavar="FILE")] = None,
    summary: Annotated[str | None, Parameter(metavar="FILE")] = None,
    json: bool = False,
) -> int:
    """Hold a run to limits and to a baseline. Exit 0: passed. 1: failed. 2: it could not be checked.

    Args:
        run: A run folder.
        baseline: The run folder that it must not fall behind.
        tolerance: Points that each headline metric may lose against the baseline. Default: 0.5.
        require: A limit, such as 'imagenet-c.mce<=55'. Repeat for more.
        rules: TOML file of these settings. Default: tool.benchbench.check in the nearest pyproject.toml.
        benchmarks: Compare only these with the baseline. Default: all.
        strict: Fail when the images are too few to tell.
        junit: Write JUnit XML here.
        summary: Write a Markdown summary here. It is also added to $GITHUB_STEP_SUMMARY.
        json: Print the verdict as JSON and nothing else.
    """
    from benchbench._gate import outputs

    def publish(xml: str, markdown: str) -> None:
        for path, text in ((junit, xml), (summary, markdown)):
            if path:
                write_output(user_path(path), text)
        if step_summary := os.environ.get(_SUMMARY_VARIABLE):
            with user_path(step_summary).open("a", encoding="utf-8") as stream:
                stream.write(f"\n{markdown}")

    try:
        verdict = check(
            run,
            baseline,
            tolerance=tolerance,
            require=require or (),
            rules=rules,
            benchmarks=benchmarks,
            strict=strict,
        )
    except BenchbenchError as error:
        # Else an earlier job's green report would stay in place.
        publish(outputs.error_junit(str(error)), outputs.error_markdown(str(error)))
        raise
    if json:
        print(outputs.to_json(verdict), end="")
    else:
        outputs.print_verdict(verdict)
    publish(outputs.to_junit(verdict), outputs.to_markdown(verdict))
    return 0 if verdict.passed else _CHECK_FAILED
