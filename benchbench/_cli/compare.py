"""`benchbench compare` shows several runs side by side."""

import os
import sys
from typing import Annotated

from cyclopts import Parameter

from benchbench._api import compare
from benchbench._cli.printing import print_file
from benchbench._core.errors import BenchbenchError, log
from benchbench._report.compare.comparison import SUMMARY_WIDTH, Comparison
from benchbench._report.formats import Format, plain_console, plain_text, print_document, print_lines


def _streams_are_joined() -> bool:
    """Return whether standard error goes where standard output does, so that its reader sees both."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return False


def _print_tables(comparison: Comparison, *, in_full: bool) -> None:
    console = plain_console()
    if in_full and console.is_terminal:
        print_document(console, comparison._document())
    elif in_full:
        print_file(comparison.render(details=True))
    else:
        # The warnings have just gone to standard error, and one reader should not get them twice.
        warnings = [] if _streams_are_joined() else comparison.warnings
        if console.is_terminal:
            print_lines(console, comparison._summary(console.width, warnings))
        else:
            print_file(plain_text(comparison._summary(SUMMARY_WIDTH, warnings)))


def compare_command(
    *runs: Annotated[str, Parameter(name="RUN")],
    details: bool = False,
    format: Format | None = None,
    out: Annotated[str | None, Parameter(metavar="PATH")] = None,
    benchmarks: Annotated[list[str] | None, Parameter(metavar="A,B")] = None,
    group: Annotated[list[str] | None, Parameter(metavar="NAME=GLOB")] = None,
    names: Annotated[list[str] | None, Parameter(metavar="A,B")] = None,
    columns: Annotated[list[str] | None, Parameter(metavar="A,B")] = None,
    digits: Annotated[int | None, Parameter(metavar="N")] = None,
    published: Annotated[list[str] | None, Parameter(metavar="FILE")] = None,
    fragment: bool = False,
    caption: Annotated[str | None, Parameter(metavar="TEXT")] = None,
    label: Annotated[str | None, Parameter(metavar="TEXT")] = None,
    raw_latex: bool = False,
    no_notes: bool = False,
) -> None:
    """Compare runs side by side, with each one's paired difference from the first.

    Args:
        runs: A run folder, its result.json, or a folder of runs.
        details: Print every table, and not a summary.
        format: Print the comparison in this format. Default: a summary.
        out: Write every format and the plots to this folder, or one file in the format of its ending.
        benchmarks: Compare only these benchmarks. Default: all that any run has.
        group: Add a row after the runs, with the mean and spread of those that match. Repeat for more.
        names: A name for each run, in order. A group has its own.
        columns: Give one table for a paper, with these columns, such as imagenet.top1,imagenet-c.mce.
        digits: The decimals in the paper's table. Default: 2.
        published: Cite this file's published figures in the paper's table. FILE#TABLE#MODEL takes only part.
        fragment: Give the paper's table as LaTeX to input, and not as a whole document.
        caption: The caption of the paper's table.
        label: The LaTeX label of the paper's table. Default: tab:robustness.
        raw_latex: Let LaTeX run the names, headings and caption that this command gives, and not print them.
        no_notes: Leave out the notes and footnotes under the paper's table.
    """
    if fragment and out is None:
        format = format or "latex"
    if fragment and format != "latex" and not (out or "").lower().endswith(".tex"):
        raise BenchbenchError(
            "--fragment is one LaTeX table. Use it with --format latex, or with --out FILE.tex."
        )
    comparison = compare(
        *runs,
        benchmarks=benchmarks,
        group=group,
        names=names,
        columns=columns,
        digits=digits,
        published=published,
        caption=caption,
        label=label,
        raw_latex=raw_latex,
        no_notes=no_notes,
    )
    # Rendering comes first, so that a format that these runs cannot give leaves no file behind.
    text = None
    if format and format != "table":
        text = comparison.render(format, details=details or None, fragment=fragment and format == "latex")
    written = (
        None
        if out is None
        else comparison.write(out, format=format, details=details or None, fragment=fragment)
    )
    if text is None:
        _print_tables(comparison, in_full=details or (format == "table" and not comparison._chosen_table))
    else:
        print_file(text)
    if written:
        sys.stdout.flush()
        log.info("Wrote %s", written)
