"""A verdict for the terminal and as JSON, and its reports for CI in Markdown and JUnit XML."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from benchbench._check.verdict import Finding, Verdict
from benchbench._core.errors import BenchbenchError, explaining_os_errors
from benchbench._core.text import counted, printable, shareable
from benchbench._metrics.agreement import changed_text
from benchbench._options import user_path
from benchbench._report.document import Table
from benchbench._report.formats import bullets, escaped, plain_console, table_blocks
from benchbench._report.wording import cells, figure_text
from benchbench._results.files import check_replaceable, write_output

VERDICT_FORMAT = 1

_SUITE = "benchbench"
_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"
_STYLES = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}
_NOT_MADE = "### The robustness check could not be made"
_OUR_JUNIT = re.compile(rf'<\?xml [^>]*>\s*<testsuites>\s*<testsuite [^>]*name="{_SUITE}[:"]')
_OUR_SUMMARY = re.compile(
    rf"{_NOT_MADE}\n\n.*\n|### (Passed|Failed|Inconclusive): .*\n\n\| *Rule *\| *Outcome .*\n(([|-].*)?\n)*"
)
_NOT_IN_XML = re.compile("[\ufffe\uffff]")


def _extent(finding: Finding) -> str:
    attack = f"; {finding.attack}" if finding.attack else ""
    changed = ""
    if finding.changed_answers and finding.answers:
        changed = f"; {changed_text(finding.changed_answers, finding.answers)}"
    return f"{finding.coverage}, {counted(finding.images, 'image')}{attack}{changed}"


def print_verdict(verdict: Verdict) -> None:
    """Print each rule's outcome, the notes and the headline on standard output."""
    console = plain_console()
    for finding in verdict.findings:
        console.print(f"{finding.status:<13}", style=_STYLES[finding.status], end="")
        rule, message = printable(f"{finding.rule} ({_extent(finding)})"), printable(finding.message)
        console.print(f"{rule}\n{'':<13}{message}", soft_wrap=True)
    console.print()
    for note in verdict.notes:
        console.print(printable(note), style="dim", soft_wrap=True)
    console.print(printable(verdict.headline), style="bold", soft_wrap=True)


def _shared(verdict: Verdict) -> Verdict:
    """Return the verdict without the passwords and full paths that its texts may quote."""
    return replace(
        verdict,
        name=shareable(verdict.name),
        baseline=verdict.baseline and shareable(verdict.baseline),
        findings=tuple(replace(item, message=shareable(item.message)) for item in verdict.findings),
        notes=tuple(map(shareable, verdict.notes)),
    )


def to_json(verdict: Verdict) -> str:
    """Return the verdict as the JSON that `check --json` prints."""
    verdict = _shared(verdict)
    fields = {key: value for key, value in asdict(verdict).items() if key != "passes" or value is not None}
    return json.dumps({"format": VERDICT_FORMAT, "passed": verdict.passed, **fields}, indent=1) + "\n"


def to_markdown(verdict: Verdict) -> str:
    """Return the verdict as a Markdown table, for a CI summary."""
    verdict = _shared(verdict)

    def row(finding: Finding) -> list[str]:
        figure, interval = figure_text(finding.value), f"{finding.low:.2f} to {finding.high:.2f}"
        against = ["", figure, ""]
        if finding.baseline is not None:
            interval = f"{finding.low:+.2f} to {finding.high:+.2f}"
            against = [
                figure_text(finding.baseline),
                figure,
                figure_text(finding.value - finding.baseline, signed=True),
            ]
        status = finding.status.upper() if verdict.fails(finding) else finding.status
        return [finding.rule, status, *against, interval, _extent(finding)]

    columns = ["Rule", "Outcome", "Baseline", "Run", "Change", "Interval", "Coverage"]
    blocks = table_blocks(
        Table(verdict.headline, cells(*columns), [cells(*row(item)) for item in verdict.findings]), 3
    )
    remarks = [
        f"{finding.rule}: {finding.message}" for finding in verdict.findings if finding.status != "pass"
    ]
    return "\n\n".join(filter(None, [*blocks, bullets([*remarks, *verdict.notes])])) + "\n"


def to_junit(verdict: Verdict) -> str:
    """Return JUnit XML with a test for each rule. One that is tolerated without proof is skipped."""
    verdict, cases = _shared(verdict), []
    for finding in verdict.findings:
        case = Element("testcase", classname=f"{_SUITE}.{finding.benchmark}", name=_xml_text(finding.rule))
        text = _xml_text(f"{finding.status}: {finding.message} ({_extent(finding)})")
        if finding.status != "pass":
            tag = "failure" if verdict.fails(finding) else "skipped"
            SubElement(case, tag, message=text).text = text
        SubElement(case, "system-out").text = text
        cases.append(case)
    return _suite(f"{_SUITE}: {verdict.name}", cases)


def _xml_text(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", printable(text))


def _suite(name: str, cases: list[Element]) -> str:
    totals = {
        total: str(sum(case.find(tag) is not None for case in cases))
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped"))
    }
    root = Element("testsuites")
    SubElement(root, "testsuite", totals, name=_xml_text(name), tests=str(len(cases))).extend(cases)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


class CiReports(NamedTuple):
    """The texts of --junit and --summary."""

    junit: str
    summary: str

    @classmethod
    def of_error(cls, message: str) -> "CiReports":
        """Return the reports of a check that could not be made."""
        message = shareable(message)
        case = Element("testcase", classname=_SUITE, name="the runs can be checked")
        SubElement(case, "error", message=_xml_text(message)).text = _xml_text(message)
        return cls(_suite(_SUITE, [case]), f"{_NOT_MADE}\n\n{escaped(' '.join(message.split()))}\n")

    def write(self, junit: str | None, summary: str | None, *, is_final: bool = True) -> list[str]:
        """Write every report that can be written, and return a message for each of the others.

        Only final reports make new files, and are added to the CI job's summary.
        """
        failures, of_job = [], os.environ.get(_SUMMARY_VARIABLE)

        def replace_file(path: Path, text: str, is_ours: Callable[[str], bool], keyword: str) -> None:
            if is_final or os.path.isfile(path):  # noqa: PTH113
                check_replaceable(path, is_ours, keyword)
                write_output(path, text)

        def append(path: Path) -> None:
            with path.open("a", encoding="utf-8") as stream:
                stream.write(f"\n{self.summary}")

        writes: list[tuple[str | None, Callable[[Path], None]]] = [
            (junit, lambda path: replace_file(path, self.junit, _is_junit, "junit")),
            # The job's own summary holds what other steps wrote, and is only ever added to.
            (
                None if summary == of_job else summary,
                lambda path: replace_file(path, self.summary, _is_summary, "summary"),
            ),
            (of_job if is_final else None, append),
        ]
        for name, write in writes:
            try:
                with explaining_os_errors():
                    if name:
                        write(user_path(name))
            except BenchbenchError as error:
                failures.append(str(error))
        return failures


def _is_junit(text: str) -> bool:
    """Return whether a file's text is JUnit XML that benchbench wrote."""
    return bool(_OUR_JUNIT.match(text)) and text.count("<testsuite ") == 1


def _is_summary(text: str) -> bool:
    """Return whether a file's text is a summary that benchbench wrote, with no prose added."""
    return bool(_OUR_SUMMARY.fullmatch(text))
