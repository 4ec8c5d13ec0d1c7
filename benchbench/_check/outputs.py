"""A verdict for the terminal, and as Markdown, JUnit XML and JSON."""

import json
import re
from dataclasses import asdict, replace
from xml.etree import ElementTree

from benchbench._check.verdict import Finding, Verdict
from benchbench._core.sharing import shareable
from benchbench._core.text import counted, printable
from benchbench._report.document import Table
from benchbench._report.formats import bullets, escaped, plain_console, table_blocks
from benchbench._report.wording import cells, figure_text

VERDICT_FORMAT = 1

_SUITE = "benchbench"
_STYLES = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}
_NOT_MADE = "### The robustness check could not be made"
_OUR_JUNIT = re.compile(rf'<\?xml [^>]*>\s*<testsuites>\s*<testsuite [^>]*name="{_SUITE}[:"]')
_OUR_SUMMARY = re.compile(
    rf"{_NOT_MADE}\n\n.*\n|### (Passed|Failed|Inconclusive): .*\n\n\| *Rule *\| *Outcome .*\n(([|-].*)?\n)*"
)
_NOT_IN_XML = re.compile("[\ufffe\uffff]")


def _extent(finding: Finding) -> str:
    return f"{finding.coverage}, {counted(finding.images, 'image')}" + (
        f"; {finding.attack}" if finding.attack else ""
    )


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


def is_junit(text: str) -> bool:
    """Return whether a file's text is JUnit XML that benchbench wrote."""
    return bool(_OUR_JUNIT.match(text)) and text.count("<testsuite ") == 1


def is_summary(text: str) -> bool:
    """Return whether a file's text is a summary that benchbench wrote, with no prose added."""
    return bool(_OUR_SUMMARY.fullmatch(text))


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


def error_markdown(message: str) -> str:
    """Return the CI summary of a check that could not be made."""
    return f"{_NOT_MADE}\n\n{escaped(' '.join(shareable(message).split()))}\n"


def to_junit(verdict: Verdict) -> str:
    """Return JUnit XML with a test for each rule. One that is tolerated without proof is skipped."""
    verdict, cases = _shared(verdict), []
    for finding in verdict.findings:
        case = ElementTree.Element(
            "testcase", classname=f"{_SUITE}.{finding.benchmark}", name=_xml_text(finding.rule)
        )
        text = _xml_text(f"{finding.status}: {finding.message} ({_extent(finding)})")
        if finding.status != "pass":
            ElementTree.SubElement(
                case, "failure" if verdict.fails(finding) else "skipped", message=text
            ).text = text
        ElementTree.SubElement(case, "system-out").text = text
        cases.append(case)
    return _suite(f"{_SUITE}: {verdict.name}", cases)


def error_junit(message: str) -> str:
    """Return JUnit XML with one error, for a check that could not be made."""
    case = ElementTree.Element("testcase", classname=_SUITE, name="the runs can be checked")
    text = _xml_text(shareable(message))
    ElementTree.SubElement(case, "error", message=text).text = text
    return _suite(_SUITE, [case])


def _xml_text(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", printable(text))


def _suite(name: str, cases: list[ElementTree.Element]) -> str:
    totals = {
        total: str(sum(case.find(tag) is not None for case in cases))
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped"))
    }
    root = ElementTree.Element("testsuites")
    ElementTree.SubElement(root, "testsuite", totals, name=_xml_text(name), tests=str(len(cases))).extend(
        cases
    )
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
