"""A document's tables as LaTeX. The file is ASCII and needs only standard packages."""

import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cache

from benchbench._core.text import composed
from benchbench._report.document import Cell, Document, Grid, fitted

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=18mm]{geometry}
\usepackage{booktabs,graphicx}
\setlength{\parindent}{0pt}
\setlength{\parskip}{3pt}
\setlength{\tabcolsep}{4pt}
% Shrinks a table that is wider than the text.
\newcommand{\fittable}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
\begin{document}
\raggedright"""

# pylatexenc's commands for these need another font encoding or package, or print a different letter.
_NOT_IN_DEFAULT_FONT = "«»ÐðÞþĐđĄąĘęĮįŲųŊŋŉŰűĸĿŀ\xad\xb8"
_LAST_LATIN_LETTER = 0x17F
_LONG_WORD = re.compile(r"\S{20}(?=\S)")
_BREAK = "\0"
# These patterns go before pylatexenc's table, which is for prose and would typeset a name differently.
_LITERAL = {
    _BREAK: r"\\allowbreak{}",
    r"(?<![^\s(])-(?=\d+\.\d)": "$-$",
    r"([-'])(?=\1)": r"\1{}",  # Two in a row would make a ligature.
    r"[\[\]*]": r"{\g<0>}",  # After \\, these would be read as its options.
    r"\|": r"\\textbar{}",
    '"': r"\\texttt{\\char34}",
    "`": r"\\`{}",
    "↑": r"$\\uparrow$",
    "↓": r"$\\downarrow$",
    "†": r"$\\dagger$",
    "‡": r"$\\ddagger$",
    "±": r"$\\pm$",
}

# These widths are in characters. A table this wide shrinks to about two thirds.
_ROOM, _GAP = 175, 2
_LINES_PER_PAGE = 44


@cache
def _encoder() -> Callable[[str], str]:
    from pylatexenc import latexencode

    patterns = [(re.compile(pattern), text) for pattern, text in _LITERAL.items()]
    latin = {
        code: text
        for code, text in latexencode.get_builtin_uni2latex_dict().items()
        if code <= _LAST_LATIN_LETTER and chr(code) not in _NOT_IN_DEFAULT_FONT
    }
    encode: Callable[[str], str] = latexencode.UnicodeToLatexEncoder(
        conversion_rules=[
            latexencode.UnicodeToLatexConversionRule(latexencode.RULE_REGEX, patterns),
            latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, latin),
        ],
        # pdfLaTeX stops at a character that its fonts lack.
        unknown_char_policy=lambda character: rf"{{[}}U+{ord(character):04X}{{]}}\allowbreak{{}}",
        unknown_char_warning=False,
    ).unicode_to_latex
    return encode


def escaped(text: str) -> str:
    """Return text as ASCII LaTeX that prints it as it is."""
    return _encoder()(composed(text))


def prose(text: str) -> str:
    """Return a paragraph as `escaped` does, with places where a very long word may break."""
    return _encoder()(_LONG_WORD.sub(lambda match: match[0] + _BREAK, composed(text)))


def _lines(cell: Cell, width: int) -> list[str]:
    text, detail = (
        [_encoder()(line) for line in textwrap.wrap(composed(part), width, break_on_hyphens=False)]
        for part in (cell.text, cell.detail)
    )
    if cell.mark == "best":
        text = [rf"\textbf{{{line}}}" for line in text]
    return text + [rf"{{\scriptsize {line}}}" for line in detail]


def _row(cells: list[Cell], widths: list[int], align: str) -> str:
    def stacked(lines: list[str], side: str) -> str:
        joined = r"\\[-2pt]".join(lines)
        return (
            rf"\begin{{tabular}}[{align}]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}" if lines[1:] else joined
        )

    columns = enumerate(zip(cells, widths, strict=True))
    return " & ".join(stacked(_lines(*column), "r" if index else "l") for index, column in columns) + r" \\"


def _pages(grid: Grid, widths: list[int]) -> Iterator[list[list[Cell]]]:
    tallest = max(len(_lines(*column)) for row in grid.rows for column in zip(row, widths, strict=True))
    rows = max(_LINES_PER_PAGE // max(tallest, 1), 1)
    return (grid.rows[start : start + rows] for start in range(0, len(grid.rows), rows))


def _grid(grid: Grid) -> Iterator[str]:
    yield rf"\subsection*{{{prose(grid.title)}}}"
    # Small print must lie nearer to its own row than to the next.
    space = r" \addlinespace[3pt]" if any(cell.detail for row in grid.rows for cell in row) else ""
    for part, widths in fitted(grid, _ROOM, _GAP):
        for rows in _pages(part, widths):
            lines = [
                rf"\fittable{{\begin{{tabular}}{{l{'r' * (len(widths) - 1)}}}",
                r"\toprule",
                _row(part.header, widths, "b"),
                r"\midrule",
                *(_row(row, widths, "t") + space for row in rows),
                r"\bottomrule",
                r"\end{tabular}}",
            ]
            yield "\n".join(lines)
    yield from (rf"{{\footnotesize {prose(note)}\par}}" for note in grid.notes)


def as_latex(document: Document) -> str:
    """Return a whole LaTeX file with the document's tables and notes, without its plots."""
    grids = [grid for section in document.sections for grid in section.grids]
    for title, notes in (("Assumptions", document.assumptions), ("Warnings", document.warnings)):
        # These go just after the headline figures.
        grids[1:1] = [Grid(title, [], [], notes)] if notes else []
    blocks = [
        _PREAMBLE,
        rf"\section*{{{prose(document.title)}}}",
        *map(prose, document.lead),
        *(block for grid in grids for block in _grid(grid)),
        r"\end{document}",
    ]
    return "\n\n".join(blocks) + "\n"
