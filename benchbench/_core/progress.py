"""Progress on standard error: a bar in a terminal, or an occasional line in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from benchbench._core.text import counted, in_bytes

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
def display(label: str) -> Iterator[Callable[[int, int | None, str], None]]:
    """Show progress under `label`.

    It yields a function to call with the amount done, the total and a status.
    """
    console = Console(stderr=True)
    watched = _is_watched(console)
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[status]}")
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task = bar.add_task(label, total=None, status="")
    said_at = time.monotonic()

    def show(done: int, total: int | None, status: str) -> None:
        nonlocal said_at
        if watched:
            bar.update(task, completed=done, total=total, status=status)
        elif (now := time.monotonic()) - said_at >= _SECONDS_BETWEEN_LINES:
            print(f"{label}: {status}", file=sys.stderr, flush=True)
            said_at = now

    with bar if watched else nullcontext():
        yield show


@contextmanager
def download_progress(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Show a download's progress. It yields a function to call with the bytes done and the total."""
    with display(label) as show:
        yield lambda done, total: show(
            done, total, in_bytes(done) + (f" of {in_bytes(total)}" if total else "")
        )


Advance = Callable[[int], None]
"""The function to call with each number of images that are done."""


@contextmanager
def progress(label: str, total: int, reused: int, *, quiet: bool) -> Iterator[Advance]:
    """Show the images done, their rate and the time left, and print a summary at the end.

    `reused` counts the rows already stored.
    """
    if quiet:
        yield lambda _: None
        return
    started, done = time.monotonic(), 0
    with display(label) as show:

        def advance(images: int) -> None:
            nonlocal done
            done += images
            if images:
                show(done, total, _status(done, total, time.monotonic() - started))

        yield advance
    seconds = time.monotonic() - started
    parts = [f"{counted(done, 'image')} in {seconds:,.1f} s ({done / seconds:,.0f} images/s)"] if done else []
    parts += [f"{counted(reused, 'stored row')} reused"] if reused else []
    print(f"{label}: {', '.join(parts)}", file=sys.stderr, flush=True)
