"""The user's choices for a paper's table, including the published rows to cite."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from benchbench._core.errors import BenchbenchError

_MAX_DIGITS = 6


@dataclass(frozen=True)
class CitedTable:
    """Rows from one table of a publication, with their figures as they were printed."""

    title: str
    citation: str
    """The citation, followed by the source's notes."""
    notes: list[str]
    rows: list[tuple[str, dict[str, str]]]
    """Each model's name, and its figures under columns such as imagenet-c.mce."""


@dataclass(frozen=True)
class PaperOptions:
    """The options of a paper's table. None stands for an option that was not given."""

    columns: str | Iterable[str] | None = None
    digits: int | None = None
    published: list[CitedTable] | None = None
    caption: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if self.digits is not None and not (type(self.digits) is int and 0 <= self.digits <= _MAX_DIGITS):
            raise BenchbenchError(
                f"--digits is {self.digits!r:.80}. Give a whole number from 0 to {_MAX_DIGITS}."
            )
        if self.caption is not None and not (isinstance(self.caption, str) and self.caption.strip()):
            raise BenchbenchError("--caption has no text. Write a sentence, or leave it out.")
        # LaTeX cannot escape a label.
        if self.label is not None and not (
            isinstance(self.label, str) and re.fullmatch(r"[\w:.+/-]+", self.label, re.ASCII)
        ):
            raise BenchbenchError(
                f"LaTeX cannot use {self.label!r:.80} as a label. Write one such as tab:robustness, in "
                "letters, digits and the characters : . _ + / -"
            )

    @property
    def are_given(self) -> bool:
        """Whether the user gave any of them, and so asked for the one table."""
        return any(value is not None for value in vars(self).values())

    @property
    def decimals(self) -> int:
        """The number of decimals to show."""
        return 2 if self.digits is None else self.digits
