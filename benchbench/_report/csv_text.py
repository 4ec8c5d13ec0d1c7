"""CSV in which a spreadsheet reads every string as text."""

import csv
import io
import re
from collections.abc import Iterable

from benchbench._core.text import printable

# A spreadsheet would run these as formulas, or turn them into numbers, dates or truth values.
_NOT_TEXT = re.compile(
    r"\s*([=+\-@\uff1d\uff0b\uff0d\uff20].*|[\d.][\d.,:/%e+\- ]*|true|false)", re.IGNORECASE | re.DOTALL
)


def _as_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    return ("'" if _NOT_TEXT.fullmatch(value) else "") + printable(value)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return rows as CSV, in which a spreadsheet reads every string as text."""
    text = io.StringIO()
    # Quoted, since a spreadsheet may split at semicolons too.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_as_cell, row) for row in rows)
    return text.getvalue()
