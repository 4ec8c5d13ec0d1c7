"""`benchbench leaderboard` ranks a folder of results as a page in Markdown or HTML."""

import re
import shlex
import sys
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from benchbench._cli.printing import print_file
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import printable
from benchbench._core.user_files import MAX_TEXT_BYTES, decode_text
from benchbench._options import user_path
from benchbench._results.files import check_replaceable, resolved, write_output

_USUAL_PAGE = "README.md"
_STALE = 1
_OPENING = re.compile(r"(\A\W*Leaderboard\s+|<h1>Leaderboard</h1>\s*<p>)Written by `?benchbench leaderboard")


def leaderboard_command(
    folder: Annotated[str, Parameter(name="DIR")],
    /,
    *,
    out: Annotated[str | None, Parameter(metavar="FILE")] = None,
    check: bool = False,
) -> int:
    """Rank the results in a folder. Only results that are comparable share a table.

    Args:
        folder: A folder of run folders or result files, at any depth. Published figures go in published/.
        out: Write the page to this file. FILE.html has sortable columns. Default: print Markdown.
        check: Write nothing, and exit with 1 if --out (default: DIR/README.md) is out of date or absent.
    """
    from benchbench._report.formats import as_html, as_markdown
    from benchbench._report.leaderboard.folder import read_folder
    from benchbench._report.leaderboard.page import leaderboard_page

    if "" in (folder, out):
        raise BenchbenchError(f"The path for {'--out' if folder else 'DIR'} is empty. Give a path.")
    root = user_path(folder)
    file = _page_path(out) if out else root / _USUAL_PAGE
    write = as_html if file.suffix.lower() in (".html", ".htm") else as_markdown
    page = write(leaderboard_page(read_folder(root)))
    if check:
        if fault := _staleness(file, page):
            command = shlex.join(["benchbench", "leaderboard", str(root), "--out", str(file)])
            print(printable(f"{file} {fault}. Refresh it with: {command}"), file=sys.stderr)
            return _STALE
        print(printable(f"{file} is up to date."))
    elif out:
        check_replaceable(file, _OPENING.search)
        write_output(file, page)
    else:
        print_file(page)
    return 0


def _page_path(out: str) -> Path:
    path = user_path(out)
    if path.is_dir() or out.endswith("/"):
        raise BenchbenchError(f"--out {out} is a folder. Name a file, such as {path / _USUAL_PAGE}.")
    if path.suffix.lower() in (".json", ".toml"):
        raise BenchbenchError(f"--out {out} is named like an entry, and not a page. End it in .md or .html.")
    return path


def _staleness(path: Path, page: str) -> str | None:
    """Return None if the file holds `page`, or else a phrase that says what is wrong with it."""
    resolved(path)  # A link loop is an error: refreshing the page would not mend it.
    if not path.exists():
        return "does not exist"
    with path.open("rb") as stream:
        content = stream.read(MAX_TEXT_BYTES)
    try:
        stored = _lines(content)
    except BenchbenchError:
        return "is not text"
    pairs = enumerate(zip_longest(stored, _lines(page.encode())), 1)
    line = next((number for number, (found, wanted) in pairs if found != wanted), None)
    return None if line is None else f"is stale, from line {line}"


def _lines(content: bytes) -> list[str]:
    """Return the lines of a page, ignoring the line ends and encoding that Git or an editor may change."""
    return decode_text(content, "The page", "page").rstrip().splitlines()
