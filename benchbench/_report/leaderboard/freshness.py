"""The test of whether a stored leaderboard page is up to date, for `leaderboard --check`."""

from itertools import zip_longest
from pathlib import Path

from benchbench._core.errors import BenchbenchError
from benchbench._core.user_files import MAX_TEXT_BYTES, decode_text
from benchbench._results.files import resolved


def staleness(path: Path, page: str) -> str | None:
    """Return None if the file holds `page`, or else a phrase that says what is wrong with it."""
    resolved(path)  # A link loop is an error: refreshing the page would not mend it.
    if not path.exists():
        return "does not exist"
    with path.open("rb") as stream:
        content = stream.read(MAX_TEXT_BYTES)
    try:
        stored = _lines(content)
    except BenchbenchError:
        return "is not Markdown"
    pairs = enumerate(zip_longest(stored, _lines(page.encode())), 1)
    line = next((number for number, (found, wanted) in pairs if found != wanted), None)
    return None if line is None else f"is stale, from line {line}"


def _lines(content: bytes) -> list[str]:
    """Return the lines of a page, ignoring the line ends and encoding that Git or an editor may change."""
    return decode_text(content, "The page", "page").rstrip().splitlines()
