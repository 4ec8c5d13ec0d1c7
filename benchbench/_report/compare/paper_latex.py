"""A paper's table as a LaTeX float, alone or inside a small document."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from benchbench._core.notices import warn
from benchbench._report.compare.paper_formats import BEST_NOTE, has_best, label_of
from benchbench._report.compare.paper_table import PaperTable, Value
from benchbench._report.latex import escaped, prose

# These widths are in characters of \small type, in a two-column article.
_COLUMN_ROOM, _PAGE_ROOM, _GAP = 50, 104, 2
_WIDEST_NAME, _WIDEST_HEADING = 40, 10
_ROWS_PER_PAGE = 40

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=18mm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
"""


def _raised(marks: str) -> str:
    return rf"\textsuperscript{{{marks}}}" if marks else ""


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=width >= _WIDEST_NAME, break_on_hyphens=False) or [""]


def _stacked(lines: Sequence[str], align: str, side: str, marks: str = "") -> str:
    joined = r"\\".join(map(escaped, lines)) + _raised(marks)
    return rf"\begin{{tabular}}[{align}]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}" if lines[1:] else joined


def _value(value: Value, marks: str) -> str:
    if not value.number:
        return "--"
    number = value.number.replace("-", "$-$")
    spread = rf"{{\scriptsize$\,\pm\,${value.sd}}}" if value.sd else ""
    text = (rf"\textbf{{{number}}}" if value.is_best else number) + spread
    # The marks must not push a number out of line with those above and below it.
    if marks[1:]:
        return rf"\hphantom{{{_raised(marks)}}}{text}{_raised(marks)}"
    return text + (rf"\rlap{{{_raised(marks)}}}" if marks else "")


def _spans(table: PaperTable, part: Sequence[int]) -> list[list[int]]:
    """Return the positions of neighbouring columns that share a heading above them."""
    by_span = groupby(part, lambda index: table.columns[index].span or index)
    return [list(indices) for _, indices in by_span]


def _width(table: PaperTable, part: Sequence[int]) -> float:
    rows = [row for block in table.blocks for row in block.rows]

    def of_column(index: int) -> float:
        values = [row.values[index] for row in rows]
        figures = (
            len(item.number) + len(item.sd) * 1.2 + len(table.marks(item, index)) * 0.7 for item in values
        )
        return _GAP + max(*figures, *map(len, _wrapped(table.columns[index].heading, _WIDEST_HEADING)))

    names = min(max(len(label_of(row)) for row in rows), _WIDEST_NAME)
    return names + sum(
        max(sum(map(of_column, span)), _GAP + max(map(len, table.columns[span[0]].span.split()), default=0))
        for span in _spans(table, part)
    )


def _parts(table: PaperTable) -> list[list[int]]:
    """Cut the columns into parts that go one above the other, between spans where that is possible."""
    everything = range(len(table.columns))
    # A table that is only a little too wide reads better shrunk than cut.
    room = _PAGE_ROOM * 1.2
    pieces = [
        piece
        for span in _spans(table, everything)
        for piece in ([span] if _width(table, span) <= room else [[index] for index in span])
    ]

    def packed(limit: float) -> list[list[int]]:
        parts = [list(pieces[0])]
        for piece in pieces[1:]:
            if _width(table, parts[-1] + piece) > limit:
                parts.append([])
            parts[-1] += piece
        return parts

    # The narrowest limit that needs no more parts makes them about equally wide.
    fewest = len(packed(room))
    return next(
        parts
        for limit in range(_COLUMN_ROOM, math.ceil(room) + 1, 5)
        if len(parts := packed(limit)) <= fewest
    )


def _header(table: PaperTable, part: Sequence[int]) -> Iterator[str]:
    if any(table.columns[index].span for index in part):
        cells, rules = [""], []
        for span in _spans(table, part):
            title, start = table.columns[span[0]].span, part.index(span[0]) + 2
            lines = _wrapped(title, _WIDEST_HEADING * len(span))
            cells.append(rf"\multicolumn{{{len(span)}}}{{c}}{{{_stacked(lines, 'b', 'c')}}}")
            rules += [rf"\cmidrule(lr){{{start}-{start + len(span) - 1}}}"] if title else []
        yield " & ".join(cells) + r" \\"
        yield " ".join(rules)
    headings = [
        _stacked(_wrapped(table.columns[index].heading, _WIDEST_HEADING), "b", "c", table.column_marks(index))
        for index in part
    ]
    yield " & ".join(["Model", *headings]) + r" \\"


def _tabular(table: PaperTable, part: Sequence[int]) -> Iterator[str]:
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{l{'c' * len(part)}}}"
    yield r"\toprule"
    yield from _header(table, part)
    for block in table.blocks:
        yield r"\midrule"
        if block.title:
            lines = _wrapped(block.title, max(int(_width(table, part)), _WIDEST_NAME))
            yield rf"\multicolumn{{{len(part) + 1}}}{{l}}{{\itshape {_stacked(lines, 't', 'l')}}} \\"
        for row in block.rows:
            name = _stacked(_wrapped(label_of(row), _WIDEST_NAME), "t", "l")
            values = (_value(row.values[index], table.marks(row.values[index], index)) for index in part)
            # After a rule, booktabs would read a name's opening parenthesis as an option.
            yield " & ".join([f"{{{name}}}" if name.startswith("(") else name, *values]) + r" \\"
    yield r"\bottomrule"
    yield r"\end{tabular}}\par\smallskip"


def as_fragment(table: PaperTable) -> str:
    """Return a float to \\input, with its caption, label and notes. A wide one spans two columns."""
    parts = _parts(table)
    if (rows := len(parts) * sum(len(block.rows) + 2 for block in table.blocks)) > _ROWS_PER_PAGE:
        warn(
            f"The table has about {rows} lines and may not fit on a page, where LaTeX would cut it off. "
            "Choose fewer rows or columns. FILE#TABLE cites just one published table."
        )
    kind = "table" if not parts[1:] and _width(table, parts[0]) <= _COLUMN_ROOM else "table*"
    paragraphs = [
        " ".join(map(prose, [*([BEST_NOTE] if has_best(table) else []), *table.legend])),
        " ".join(_raised(letter) + prose(text) for text, letter in table.letters.items()),
        *map(prose, table.citations),
    ]
    comments = [f"Warning: {text}" for text in table.warnings]
    comments += [f"Assumption: {text}" for text in table.assumptions]
    lines = [
        r"% This table needs \usepackage{booktabs,graphicx}.",
        *(f"% {text.encode('unicode_escape').decode()}" for text in comments),
        rf"\begin{{{kind}}}[tbp]",
        r"\centering",
        rf"\caption{{{prose(table.caption)}}}",
        rf"\label{{{table.label}}}",
        r"\smallskip\small\setlength{\tabcolsep}{4pt}",
        r"\providecommand{\resizebox}[3]{#3}% Without graphicx, a wide table is not shrunk.",
        *(line for part in parts for line in _tabular(table, part)),
        r"\parbox{\linewidth}{\scriptsize\raggedright",
        *(rf"{text}\par" for text in paragraphs if text),
        "}",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def as_document(table: PaperTable) -> str:
    """Return a whole LaTeX file that holds the table, and prints the warnings too."""
    warnings = "".join(f"\\noindent Warning: {prose(text)}\\par\n" for text in table.warnings)
    return f"{_PREAMBLE}{as_fragment(table)}{warnings}\\end{{document}}\n"
