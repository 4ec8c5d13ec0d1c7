"""The rows that `compare --published` cites from files of published figures."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import some_of
from benchbench._options import user_path
from benchbench._report.compare.paper_options import CitedTable
from benchbench._report.leaderboard.published import ABSENT, PublishedTable, read_source

_Path = str | os.PathLike[str]


def _split(given: object) -> tuple[Path, list[str]]:
    """Return the file of FILE#TABLE#MODEL, and the words after it. The file's own path may contain #."""
    if not isinstance(given, str | os.PathLike) or given == "":
        raise BenchbenchError(f"{given!r:.80} is not a file of published figures. Give the path of one.")
    parts = str(given).split("#")
    end = next((end for end in range(len(parts), 0, -1) if user_path("#".join(parts[:end])).is_file()), 1)
    return user_path("#".join(parts[:end])), [word.strip() for word in parts[end:]]


def _is_titled(table: PublishedTable, word: str) -> bool:
    """Return whether a title starts with these whole words, so that Table XV does not name Table XVI."""
    return bool(word and re.match(rf"{re.escape(word)}(?!\w|\.\w)", table.title, re.IGNORECASE))


def _cited(given: object) -> Iterator[CitedTable]:
    path, words = _split(given)
    source = read_source(path)
    titles = [word for word in words if any(_is_titled(table, word) for table in source.tables)]
    tables = [
        table for table in source.tables if not titles or any(_is_titled(table, word) for word in titles)
    ]
    known = list(dict.fromkeys(row.model for table in tables for row in table.rows))
    if unknown := [word for word in words if word not in titles and word not in known]:
        raise BenchbenchError(
            f"{path} has no table or model '{unknown[0]}' to choose. After # give the start of a title "
            f"({some_of((table.title for table in source.tables), 8)}), or a model ({some_of(known, 20)})."
        )
    models = [word for word in words if word not in titles]
    citation = " ".join([source.citation, *filter(None, [source.url]), *source.notes])
    for table in tables:
        rows = [
            (
                row.model,
                {key: text for key, text in zip(table.columns, row.figures, strict=True) if text != ABSENT},
            )
            for row in table.rows
            if not models or row.model in models
        ]
        if rows:
            yield CitedTable(table.title, citation, [f"Coverage: {table.coverage}.", *table.notes], rows)


def cited_tables(published: _Path | Iterable[_Path]) -> list[CitedTable]:
    """Read the tables and rows that each FILE, or FILE#TABLE#MODEL, names."""
    files = published if isinstance(published, Iterable) and not isinstance(published, str) else [published]
    return [table for file in files for table in _cited(file)]
