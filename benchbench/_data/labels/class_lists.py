"""Class lists: files that give the classes in the order of a model's outputs.

A class list is one of these:

- a JSON list of names, or a JSON map between names and indices, perhaps under a key such as `id2label`;
- text with one name per line, or all names on one line;
- a table with a column of indices or of wnids, perhaps below a heading.
"""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import composed, loosely, some_of
from benchbench._core.user_files import Row, content_lines, read_text, split_cells, table_rows
from benchbench._data.labels.class_names import is_wnid, leading_wnid, whole_number

_HEADING = re.compile(
    r"(class|label|category|synset)?[ _-]?"
    r"(class|classes|labels?|names?|category|categories|ids?|idx|index|wnids?)",
    re.IGNORECASE,
)
_MAP_KEYS = ("id2label", "class_to_idx", "label2id")
_LIST_KEYS = ("classes", "class_names", "label_names", "names", "labels")
_MAX_TITLE_LINES = 5


class _BadClassList(Exception):
    """The error for a file that is in none of the formats. Its message follows the file's path."""


def read_class_list(path: Path) -> list[str]:
    """Return the classes in a file. Where one has both a wnid and a description, the wnid is its name."""
    return parse_class_list(path, read_text(path, "class list"))


def parse_class_list(path: Path, content: str, used: Collection[str] = ()) -> list[str]:
    """Return the classes in a file's content. A name that is `used` as a label is never a heading."""
    text = "\n".join(content_lines(content).values()).strip()
    try:
        if re.match(r"""\{|\[\s*["'\[\]0-9]""", text):
            names = _from_json(_parse_json(text))
        else:
            names = _from_table(table_rows(content, path), {loosely(composed(name)) for name in used})
        names = [composed(name.strip()) for name in names]
        if len(names) < 2 or not all(names):
            raise _BadClassList("has an empty class name" if names[1:] else "lists fewer than two classes")
        _refuse_repeats(names)
    except _BadClassList as error:
        raise BenchbenchError(
            f"{path} {error}. Write each class once, as one name per line or as a JSON list of names. For "
            "ImageNet's classes, use wnids such as n01440764."
        ) from None
    return names


def _refuse_repeats(names: Iterable[object]) -> None:
    if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
        raise _BadClassList(f"lists {some_of(repeated)} more than once")


def _parse_json(text: str) -> object:
    """Parse JSON, or what Python prints for a list or dict. A repeated key would lose a class unnoticed."""

    def as_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
        _refuse_repeats(key for key, _ in pairs)
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=as_dict)
    except ValueError as error:
        reason = error
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval").body
        _refuse_repeats(str(ast.literal_eval(key)) for key in getattr(tree, "keys", ()))
        return ast.literal_eval(tree)
    except (ValueError, SyntaxError, TypeError):
        raise _BadClassList(f"starts like JSON but is not valid JSON ({reason})") from None


def _from_json(content: object) -> list[str]:
    if isinstance(content, list):
        return list(map(_name, content))
    if isinstance(content, dict):
        for key in (*_MAP_KEYS, *_LIST_KEYS):
            if isinstance(content.get(key), list | dict):
                return _from_json(content[key])
        # A class_to_idx has integer values, and its keys are numbers too when the folders are.
        if _are_numbers(content) and not all(type(value) is int for value in content.values()):
            return _in_index_order((key, _name(value)) for key, value in content.items())
        if _are_numbers(content.values()):
            return _in_index_order((value, str(key)) for key, value in content.items())
        if all(is_wnid(str(key)) for key in content):
            return [key.lower() for key in content]
    raise _BadClassList("is neither a list of names nor a map between indices and names")


def _are_numbers(values: Iterable[object]) -> bool:
    return all(whole_number(str(value)) is not None for value in values)


def _name(item: object) -> str:
    if isinstance(item, list) and item and is_wnid(str(item[0])):
        item = item[0]
    if type(item) not in (str, int):
        raise _BadClassList(f"holds {str(item)[:60]} where a class name should be")
    return leading_wnid(str(item)) or str(item)


def _in_index_order(pairs: Iterable[tuple[object, str]]) -> list[str]:
    """Return the names of (index, name) pairs, whose indices must count up from 0 or from 1."""
    ordered = sorted((whole_number(str(index)) or 0, name) for index, name in pairs)
    for expected, (index, name) in enumerate(ordered, 1 if ordered and ordered[0][0] == 1 else 0):
        if index != expected:
            raise _BadClassList(
                f"is ambiguous: it numbers its classes, but {name} has {index}, not {expected}"
            )
    return [name for _, name in ordered]


def _heading_length(rows: list[Row], known: set[str]) -> int:
    """Return how many rows are titles or a heading such as "index,name". `known` are the data's labels."""
    words = [loosely(row.text.strip('"\t;,')) for row in rows]
    for position, row in reversed(list(enumerate(rows[:_MAX_TITLE_LINES]))):
        # A class is listed once, so a line that comes again further down is a heading after all.
        if known & set(words[: position + 1]).difference(words[position + 1 :]):
            continue
        cells = row.cells if row.cells[1:] else row.cells[0].split()
        titles = [bool(_HEADING.fullmatch(cell)) for cell in cells if cell]
        is_heading = all(titles) or (len(row.cells) > 1 and sum(titles) > 1)
        # A lone word such as "label" lower down is a class, unless a blank line sets it off from a title.
        if is_heading and len(cells) == 1 and 0 < position == row.number - 1:
            if " " not in rows[0].text or _HEADING.fullmatch(rows[0].text):
                continue
            if known.isdisjoint(words) and not leading_wnid(rows[-1].text):
                raise _BadClassList(
                    f"is ambiguous: line {row.number} ('{row.text}') may be a class or a heading"
                )
        if is_heading or row.text.endswith(":"):
            return position + 1
    # A phrase that labels no image, above the list's only blank line, is a title too.
    is_set_off = len(rows) > 2 and rows[0].number + 1 < rows[1].number == rows[-1].number - len(rows) + 2
    return int(is_set_off and " " in rows[0].text and words[0] not in known and not known.isdisjoint(words))


def _from_table(rows: list[Row], known: set[str]) -> list[str]:
    if len(rows) == 1 and (known & set(map(loosely, rows[0].cells)) or not _heading_length(rows, known)):
        return rows[0].cells
    start = _heading_length(rows, known)
    heading, rows = rows[start - 1].cells if start else [], rows[start:]
    # Columns that are headed as something else, such as a count of images, are ignored.
    others = {
        at for at, title in enumerate(heading) if heading[1:] and title and not _HEADING.fullmatch(title)
    }
    table = [[cell for at, cell in enumerate(row.cells) if cell and at not in others] or [""] for row in rows]
    widths = set(map(len, table))
    if len(widths) == 1 and min(widths) > 2 and not any(map(leading_wnid, table[0])):
        raise _BadClassList("is ambiguous: several columns could hold the names")
    if numbered := _if_most_fit(rows, list(map(_index_and_name, table)), "an index and a name"):
        return _in_index_order(numbered)
    if wnids := _if_most_fit(rows, [leading_wnid(cells[0]) for cells in table], "a wnid"):
        return wnids
    if min(widths, default=0) > 1:
        raise _BadClassList("is ambiguous: it has several columns, and none holds indices or wnids")
    # A comma that only some lines hold is part of a name, as in "tench, Tinca tinca".
    return [split_cells(row.text.strip("\t;,"), None)[0] for row in rows]


def _index_and_name(cells: list[str]) -> tuple[str, str] | None:
    if len(cells) == 1 and (found := re.fullmatch(r"([0-9]+)(?:[.:)]?\s+|:)(.+)", cells[0])):
        cells = list(found.groups())
    for index, names in ((cells[0], cells[1:]), (cells[-1], cells[:-1])):
        if names and whole_number(index) is not None:
            return index, next(filter(None, map(leading_wnid, names)), ", ".join(names))
    return None


def _if_most_fit(rows: list[Row], values: list[Any], form: str) -> list[Any]:
    """Return the values that are not None, if most rows gave one. Rows above the first such are titles."""
    fitting = list(filter(None, values))
    if 2 * len(fitting) <= len(rows):
        return []
    if None in values[(first := values.index(fitting[0])) :]:
        row = rows[values.index(None, first)]
        raise _BadClassList(
            f"is ambiguous: most lines have {form}, but line {row.number} is '{row.text[:60]}'"
        )
    return fitting
