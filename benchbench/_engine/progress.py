"""Progress on standard error: a bar in a terminal, a rare line in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from benchbench._text import counted

# Some CI services end a job that prints nothing for ten minutes.
_SECONDS_BETWEEN_LINES = 300


def _status(done: int, total: int, seconds: float) -> str:
    rate = done / max(seconds, 1e-9)
    left = timedelta(seconds=round((total - done) / rate))
    return f"{done:,}/{total:,}, {rate:,.0f} images/s, {left} left"


def _is_watched(console: Console) -> bool:
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    return not in_ci and (console.is_jupyter or (sys.stderr.isatty() and not console.is_dumb_terminal))


@contextmanager
def progress(label: str, total: int, reused: int, *, quiet: bool) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each number of images done. Reused rows are no part of the rate."""
    if quiet:
        yield lambda _: None
        return
    console = Console(stderr=True)
    watched = _is_watched(console)
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[status]}")
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task = bar.add_task(label, total=total, status="")
    started = said_at = time.monotonic()
    done = 0

    def advance(images: int) -> None:
        nonlocal done, said_at
        done += images
        now = time.monotonic()
        if watched:
            bar.update(task, completed=done, status=_status(done, total, now - started))
        elif now - said_at >= _SECONDS_BETWEEN_LINES:
            print(f"{label}: {_status(done, total, now - started)}", file=sys.stderr, flush=True)
            said_at = now

    if watched:
        with bar:
            yield advance
    else:
        yield advance
    seconds = time.monotonic() - started
    parts = [f"{counted(done, 'image')} in {seconds:,.1f} s ({done / seconds:,.0f} images/s)"] if done else []
    parts += [f"{counted(reused, 'stored row')} reused"] if reused else []
    print(f"{label}: {', '.join(parts)}", file=sys.stderr, flush=True)
