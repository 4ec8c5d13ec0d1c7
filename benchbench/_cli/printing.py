"""Standard output that is meant to be saved as a file."""

import io
import sys


def print_file(text: str) -> None:
    """In UTF-8 whatever the locale, so that a redirection gives the file that we would write."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    print(text, end="")
