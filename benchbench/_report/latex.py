"""Tables as LaTeX, in a whole document or as a float for a paper. Text is escaped to ASCII."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

from benchbench._core.notices import warn
from benchbench._core.text import composed
from benchbench._report.document import Cell, Document, Table

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,margin=18mm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
"""
_REPORT_STYLE = r"\setlength{\parindent}{0pt}\setlength{\parskip}{3pt}\setlength{\tabcolsep}{4pt}\raggedright"

# These widths are in characters of \small type. A two-column article has a column and a page of this width.
_COLUMN_WIDTH, _PAGE_WIDTH, _GAP = 50, 104, 2
# A table that is only a little too wide reads better shrunk than cut. It may shrink to about two thirds.
_FLOAT_ROOM, _REPORT_ROOM = 150, 175
_WIDEST_NAME, _WIDEST_HEADING = 40, 10
_CROWDED_NAME, _CROWDED_GAP, _SMALL_PRINT = 22, 1, 0.85
_LATEX_MARKUP = re.compile(r"\\[A-Za-z]+|[{}$^_\\]")
_LINES_PER_PAGE = 40

# pylatexenc's commands for these need another font encoding or package, or print a different letter.
_NOT_IN_DEFAULT_FONT = "«»ÐðÞþĐđĄąĘęĮįŲųŊŋŉŰűĸĿŀ\xad\xb8"
_LAST_LATIN_LETTER = 0x17F
_LONG_WORD = re.compile(r"\S{20}(?=\S)")
_BREAK = "\0"
# These patterns go before pylatexenc's table, which is for prose and would typeset a name differently.
_LITERAL = {
    _BREAK: r"\\allowbreak{}",
    r"(?<![^\s(])-(?=\d+\.\d|\d+\Z)": "$-$",
    r"\A-\Z": "--",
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


def as_plain_text(latex: str) -> str:
    """Return about what the user's LaTeX prints, for a plot's legend."""
    from pylatexenc.latex2text import LatexNodes2Text

    text: str = LatexNodes2Text().latex_to_text(latex)
    return " ".join(text.replace("<cit.>", "").replace("^", "").split())


def _prose(text: str) -> str:
    """Return a paragraph as LaTeX that prints it as it is, with places where a very long word may break."""
    return _encoder()(_LONG_WORD.sub(lambda match: match[0] + _BREAK, composed(text)))


def _wrapped(text: str, width: int = _WIDEST_NAME) -> list[str]:
    lines = textwrap.wrap(composed(text), width, break_long_words=False, break_on_hyphens=False)
    return [part for line in lines for part in textwrap.wrap(line, max(width, _WIDEST_NAME))]


def _raised(footnotes: str) -> str:
    return rf"\textsuperscript{{{footnotes}}}" if footnotes else ""


def _lines_of(cell: Cell, width: int) -> list[str]:
    """Return a cell's text as lines of LaTeX. The user's own LaTeX stays in one piece."""
    return (
        [f"{{{cell.text}}}"] if cell.is_latex else list(map(_encoder(), _wrapped(cell.text, width))) or [""]
    )


def _lengths(cell: Cell, width: int) -> list[int]:
    """Return about how many characters each line of `_lines_of` prints."""
    return (
        [len(_LATEX_MARKUP.sub("", cell.text))]
        if cell.is_latex
        else list(map(len, _wrapped(cell.text, width)))
    )


def _cell(cell: Cell, align: str, side: str, width: int = _WIDEST_NAME) -> str:
    """Return a cell, with its lines stacked. `align` is b in the header and t in the body."""
    lines = _lines_of(cell, width)
    if cell.mark == "best":
        lines = [rf"\textbf{{{line}}}" for line in lines]
    if cell.spread:
        lines[-1] += rf"{{\scriptsize$\,\pm\,${cell.spread}}}"
    # The footnotes must not push a number out of line with those above and below it.
    if align == "b" or not cell.footnotes:
        lines[-1] += _raised(cell.footnotes)
    elif cell.footnotes[1:]:
        lines[-1] = rf"\hphantom{{{_raised(cell.footnotes)}}}{lines[-1]}{_raised(cell.footnotes)}"
    else:
        lines[-1] += rf"\rlap{{{_raised(cell.footnotes)}}}"
    lines += [rf"{{\scriptsize {_encoder()(line)}}}" for line in _wrapped(cell.detail, width)]
    joined = (r"\\[-2pt]" if cell.detail else r"\\").join(lines)
    return rf"\begin{{tabular}}[{align}]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}" if lines[1:] else joined


def _crowded(table: Table) -> Table:
    """Return a table with short headings, and with each standard deviation under its mean."""

    def stacked(cell: Cell) -> Cell:
        text = re.sub(r"(?<=\d) (?=runs\)$)", "\N{NO-BREAK SPACE}", cell.text)
        return cell._replace(spread="", detail=f"±{cell.spread}") if cell.spread else cell._replace(text=text)

    header = [cell._replace(text=cell.short or cell.text) for cell in table.header]
    return replace(table, header=header, rows=[list(map(stacked, row)) for row in table.rows])


class _Layout:
    """A table's columns with their widths, cut into parts that go one above the other.

    A part is a list of column numbers, to which the first column is added when it is written. A crowded table
    has narrow gaps, small headings and names in two lines.
    """

    def __init__(self, table: Table, room: float, *, is_crowded: bool = False) -> None:
        self.table = table = _crowded(table) if is_crowded else table
        self._is_crowded, self._name_width = is_crowded, _CROWDED_NAME if is_crowded else _WIDEST_NAME
        names, *columns = zip(*(row for row in table.rows if row[1:]), strict=True)
        self._cell_widths = [
            max((length for cell in names for length in _lengths(cell, self._name_width)), default=0),
            *(min(max(map(self._width_of, column)), _WIDEST_NAME) for column in columns),
        ]
        self._wrap_at = [max(int(width), _WIDEST_HEADING) for width in self._cell_widths]
        everything = range(1, len(table.header))
        # Parts end between spans where that is possible.
        pieces = [
            piece
            for span in self._spans(everything)
            for piece in ([span] if self.width(span) <= room else [[index] for index in span])
        ]
        # The narrowest limit that needs no more parts makes them about equally wide.
        fewest = len(self._packed(pieces, room))
        choices = (self._packed(pieces, limit) for limit in range(_COLUMN_WIDTH, math.ceil(room) + 1, 5))
        self.parts = next(parts for parts in choices if len(parts) <= fewest)

    @staticmethod
    def _width_of(cell: Cell) -> float:
        return max(
            len(cell.text) + 1.2 * len(cell.spread) + 0.7 * len(cell.footnotes), 0.8 * len(cell.detail)
        )

    def _packed(self, pieces: list[list[int]], limit: float) -> list[list[int]]:
        parts = [list(pieces[0])]
        for piece in pieces[1:]:
            if self.width(parts[-1] + piece) > limit:
                parts.append([])
            parts[-1] += piece
        return parts

    def _spans(self, part: Sequence[int], level: str = "span") -> list[list[int]]:
        """Return the runs of neighbouring columns that share a heading above them, or a group."""
        header = self.table.header
        runs = groupby(part, lambda index: (header[index].span, getattr(header[index], level) or index))
        return [list(run) for _, run in runs]

    def width(self, part: Sequence[int]) -> float:
        """Return about how many characters wide a part is."""
        gap, scale = (_CROWDED_GAP, _SMALL_PRINT) if self._is_crowded else (_GAP, 1)

        def of_column(index: int) -> float:
            heading = _lengths(self.table.header[index], self._wrap_at[index])
            return gap + max([self._cell_widths[index], *(scale * length for length in heading)])

        total = self._cell_widths[0]
        for span in self._spans(part):
            longest_word = max(map(len, self.table.header[span[0]].span.split()), default=0)
            total += max(sum(map(of_column, span)), gap + scale * longest_word)
        return total

    def _heading(self, cell: Cell, side: str, width: int) -> str:
        text = _cell(cell, "b", side, width)
        return rf"{{\scriptsize {text}}}" if self._is_crowded and text else text

    def _header(self, part: Sequence[int], side: str) -> Iterator[str]:
        header, marks = list(self.table.header), {}
        for span in self._spans(part):
            # Footnotes that all of its columns have go on the heading above them.
            if span[1:] and len({header[index].footnotes for index in span}) == 1:
                marks[span[0]] = header[span[0]].footnotes
                header[span[0] : span[-1] + 1] = (header[index]._replace(footnotes="") for index in span)
        for level in ("span", "group"):
            runs = [(run, getattr(header[run[0]], level)) for run in self._spans(part, level)]
            if not any(title and (level == "span" or run[1:]) for run, title in runs):
                continue
            cells, rules = [""], []
            for run, title in runs:
                cell = (
                    Cell(title, footnotes=marks.get(run[0], ""))
                    if level == "span"
                    else Cell(title.capitalize())
                )
                start, text = part.index(run[0]) + 2, self._heading(cell, "c", _WIDEST_HEADING * len(run))
                cells.append(rf"\multicolumn{{{len(run)}}}{{c}}{{{text}}}")
                rules += [rf"\cmidrule(lr){{{start}-{start + len(run) - 1}}}"] if title else []
            yield " & ".join(cells) + r" \\"
            yield " ".join(rules)
        headings = (self._heading(header[index], side, self._wrap_at[index]) for index in part)
        yield " & ".join([_cell(header[0], "b", "l"), *headings]) + r" \\"

    def tabular(self, part: Sequence[int], rows: Sequence[list[Cell]], side: str) -> str:
        """Return some rows of one part, shrunk to the width of the text if they are wider."""
        lines = [
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{side * len(part)}}}",
            r"\toprule",
            *self._header(part, side),
            r"\midrule",
        ]
        # Small print must lie nearer to its own row than to the next.
        space = r" \addlinespace[3pt]" if any(cell.detail for row in rows for cell in row) else ""
        for row in rows:
            if len(row) == 1:
                title = _cell(row[0], "t", "l", max(int(self.width(part)), _WIDEST_NAME))
                lines += [r"\midrule", rf"\multicolumn{{{len(part) + 1}}}{{l}}{{\itshape {title}}} \\"]
                continue
            name = _cell(row[0], "t", "l", self._name_width)
            # After a rule, booktabs would read a name's opening parenthesis as an option.
            name = f"{{{name}}}" if name.startswith("(") else name
            lines.append(
                " & ".join([name, *(_cell(row[index], "t", side) for index in part)]) + rf" \\{space}"
            )
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}\par\smallskip"])


def _footnotes(table: Table) -> list[str]:
    return [_raised(letter) + _prose(text) for letter, text in table.footnotes.items()]


def _table_blocks(table: Table) -> Iterator[str]:
    yield rf"\subsection*{{{_prose(table.title)}}}"
    if table.rows:
        layout, cells = _Layout(table, _REPORT_ROOM), [cell for row in table.rows for cell in row]
        tallest = max(len(_wrapped(cell.text) + _wrapped(cell.detail)) for cell in cells)
        per_page = max(_LINES_PER_PAGE // tallest, 1)
        for part in layout.parts:
            for start in range(0, len(table.rows), per_page):
                yield layout.tabular(part, table.rows[start : start + per_page], "r")
    notes = [*map(_prose, table.notes), *_footnotes(table), *map(_prose, table.sources)]
    yield from (rf"{{\footnotesize {note}\par}}" for note in notes)


def as_latex(document: Document) -> str:
    """Return a whole LaTeX file with the document's tables and notes, without its plots."""
    tables = [table for section in document.sections for table in section.tables]
    lists = {"Warnings": document.warnings, "Assumptions": document.assumptions}
    # These go just after the headline figures.
    tables[1:1] = [Table(title, [], [], notes) for title, notes in lists.items() if notes]
    blocks = [
        _PREAMBLE + _REPORT_STYLE,
        rf"\section*{{{_prose(document.title)}}}",
        *map(_prose, document.lead),
        *(block for table in tables for block in _table_blocks(table)),
        r"\end{document}",
    ]
    return "\n\n".join(blocks) + "\n"


def latex_float(table: Table, warnings: Sequence[str], assumptions: Sequence[str]) -> str:
    """Return a float to input, with its caption, label and notes. A wide one spans two columns."""
    columns, layout = range(1, len(table.header)), _Layout(table, _FLOAT_ROOM)
    if is_crowded := layout.width(columns) > _PAGE_WIDTH:
        layout = _Layout(table, _FLOAT_ROOM, is_crowded=True)
    subheadings = sum(len(row) == 1 for row in table.rows)
    if (height := len(layout.parts) * (len(table.rows) + subheadings + 2)) > _LINES_PER_PAGE:
        warn(
            f"The table has about {height} lines and may not fit on a page, where LaTeX would cut it off. "
            "Choose fewer rows or columns. FILE#TABLE cites just one published table."
        )
    kind = "table" if layout.width(columns) <= _COLUMN_WIDTH and not is_crowded else "table*"
    notes = [" ".join(map(_prose, table.notes)), " ".join(_footnotes(table)), *map(_prose, table.sources)]
    paragraphs = [rf"{text}\par" for text in notes if text]
    comments = [*(f"Warning: {text}" for text in warnings), *(f"Assumption: {text}" for text in assumptions)]
    lines = [
        r"% This table needs \usepackage{booktabs,graphicx}.",
        *(f"% {text.encode('unicode_escape').decode()}" for text in comments),
        rf"\begin{{{kind}}}[tbp]",
        r"\centering",
        rf"\caption{{{table.title if table.title_is_latex else _prose(table.title)}}}",
        rf"\label{{{table.label}}}",
        rf"\smallskip\small\setlength{{\tabcolsep}}{{{2 if is_crowded else 4}pt}}",
        r"\providecommand{\resizebox}[3]{#3}% Without graphicx, a wide table is not shrunk.",
        *(layout.tabular(part, layout.table.rows, "c") for part in layout.parts),
        *([r"\parbox{\linewidth}{\scriptsize\raggedright", *paragraphs, "}"] if paragraphs else []),
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def latex_table_alone(table: Table, warnings: Sequence[str], assumptions: Sequence[str]) -> str:
    """Return a whole LaTeX file that holds one table as a float, and prints the warnings too."""
    printed = "".join(f"\\noindent Warning: {_prose(text)}\\par\n" for text in warnings)
    return f"{_PREAMBLE}{latex_float(table, warnings, assumptions)}{printed}\\end{{document}}\n"
