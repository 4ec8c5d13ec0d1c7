"""The gallery: one HTML page of a run's failures, as the model saw them.

`failures` chooses rows, `replay` makes the model's pixels again, `page` renders cards of them, and `write`
keeps that page within its size. This file tells a gallery from a user's own page, and imports none of those.
"""

from pathlib import Path

from benchbench._results.files import explaining_write_errors

GALLERY_FILE = "gallery.html"
GENERATOR = "benchbench gallery"
"""The mark near a gallery's start, which tells it from a user's own file of the same name."""

_START = 512


def is_gallery(text: str) -> bool:
    """Return whether the text of a file is a page that benchbench wrote."""
    return f'<meta name="generator" content="{GENERATOR}">' in text[:_START]


def remove_gallery(folder: Path) -> bool:
    """Remove the gallery that benchbench wrote into a folder, and return whether there was one."""
    if not (file := folder / GALLERY_FILE).is_file():
        return False
    with explaining_write_errors(file):
        with file.open("rb") as stream:
            is_ours = is_gallery(stream.read(_START).decode(errors="replace"))
        if is_ours:
            file.unlink()
    return is_ours
