"""Printing of output that is meant to be redirected to a file."""

import io
import sys


def print_file(text: str) -> None:
    """Print text in UTF-8 whatever the locale, so that a redirection gives the same file as --out."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    print(text, end="")
