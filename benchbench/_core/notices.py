"""Everything that a run notices, and the one rule for what follows from it.

- A `note` records something that was done right, or that moves no figure.
- A `warning` says that a figure is absent, or that something asked for was not done. The figures hold.
- An `assumption` names a setting that nothing stated. Only --strict stops on it.
- Every other kind is a doubt: a figure may be wrong. It stops the command unless --accept names its kind.
"""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from benchbench._core.errors import BenchbenchError, log, option

DoubtKind = Literal[
    "training-images",
    "other-set",
    "missing-files",
    "left-out",
    "unreadable",
    "copies",
    "labels",
    "class-order",
    "preprocessing",
    "resized",
    "pixel-range",
    "pages",
    "unpaired",
    "batch-dependent",
    "probe",
    "device",
    "masked-gradients",
    "chance",
    "earlier-release",
]

# The log's format for a notice with a subject. The command folds those that differ only in it.
ABOUT_A_SUBJECT = "%s: %s"


@dataclass(frozen=True)
class Notice:
    """One thing that a run noticed, in whole sentences. A doubt's text says how to remove its cause."""

    kind: str
    """note, warning, assumption, or the kind of a doubt."""
    text: str
    accepted: bool = False
    """Whether --accept named the kind of this doubt."""

    @property
    def is_doubt(self) -> bool:
        """Whether a figure may be wrong. A kind from a later release counts as one."""
        return self.kind not in ("note", "warning", "assumption")

    def tell(self, subject: object = "") -> None:
        """Log the notice, after the name of the model or benchmark that it is about."""
        level = logging.INFO if self.kind == "note" else logging.WARNING
        if subject:
            log.log(level, ABOUT_A_SUBJECT, subject, self.text)
        else:
            log.log(level, "%s", self.text)


def note(text: str) -> Notice:
    """Return a notice that moves no figure."""
    return Notice("note", text)


def warning(text: str) -> Notice:
    """Return a notice that a figure is absent, or that something was not done."""
    return Notice("warning", text)


def assumption(text: str) -> Notice:
    """Return a notice of a setting that nothing stated."""
    return Notice("assumption", text)


def doubt(kind: DoubtKind, text: str) -> Notice:
    """Return a notice that a figure may be wrong."""
    return Notice(kind, text)


def warn(text: str, subject: object = "") -> None:
    """Log a warning that belongs in no result."""
    warning(text).tell(subject)


def texts(notices: Iterable[Notice], kind: str) -> list[str]:
    """Return the distinct texts of one kind."""
    return list(dict.fromkeys(notice.text for notice in notices if notice.kind == kind))


def warning_texts(notices: Iterable[Notice]) -> list[str]:
    """Return the distinct texts of the warnings and doubts, as results and reports show them."""
    return list(
        dict.fromkeys(
            f"{notice.text} Accepted with --accept {notice.kind}." if notice.accepted else notice.text
            for notice in notices
            if notice.is_doubt or notice.kind == "warning"
        )
    )


def accepting(notices: Iterable[Notice], kinds: Collection[str]) -> list[Notice]:
    """Return the distinct notices, with the doubts of these kinds marked as accepted."""
    marked = (replace(item, accepted=True) if item.kind in kinds else item for item in notices)
    return list(dict.fromkeys(marked))


def open_doubts(notices: Iterable[Notice]) -> list[Notice]:
    """Return the doubts that nobody has accepted."""
    return [notice for notice in notices if notice.is_doubt and not notice.accepted]


def explained(doubts: Collection[Notice]) -> str:
    """Return the doubts' texts, followed by the --accept that goes on despite them."""
    said = " ".join(dict.fromkeys(notice.text for notice in doubts))
    kinds = ",".join(dict.fromkeys(notice.kind for notice in doubts))
    return f"{said} To go on all the same, add {option('accept', kinds)}."


def settle(
    subject: str,
    notices: Iterable[Notice],
    accept: Collection[str] = (),
    *,
    strict: bool = False,
    rows_are_saved: bool = False,
) -> list[Notice]:
    """Raise for a doubt that is not accepted, or under --strict an assumption. Return the notices, marked."""
    marked = accepting(notices, accept)
    if doubts := open_doubts(marked):
        raise BenchbenchError(
            f"The figures for {subject} may be wrong. {explained(doubts)}"
            + (" The rows are saved, so that needs no new pass." if rows_are_saved else "")
        )
    if strict and (assumed := texts(marked, "assumption")):
        raise BenchbenchError(
            f"{option('strict', True)} stops the run, because {subject} needs assumptions. "
            f"{' '.join(assumed)} State the values with flags, or leave {option('strict', True)} out."
        )
    return marked


@contextmanager
def without_repeated_warnings() -> Iterator[None]:
    """Log each distinct message only once inside the block."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


class _Repeats(logging.Filter):
    """A filter that holds back a warning that was already given about another model or benchmark."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []
        self._texts: dict[str, dict[str, bool]] = {}
        """For each subject, its warnings and whether each was printed."""

    def filter(self, record: logging.LogRecord) -> bool:
        self.messages.append(record.getMessage())
        if (record.levelno, record.msg) != (logging.WARNING, ABOUT_A_SUBJECT):
            return True
        subject, text = map(str, record.args or ())
        is_new = not any(text in texts for texts in self._texts.values())
        self._texts.setdefault(subject, {}).setdefault(text, is_new)
        return is_new

    def release(self) -> None:
        """Log in one line the subjects that have exactly the warnings of another, and the rest in full."""
        alike: dict[frozenset[str], list[str]] = {}
        for subject, texts in self._texts.items():
            alike.setdefault(frozenset(texts), []).append(subject)
        for first, *others in alike.values():
            for text, was_printed in self._texts[first].items():
                if not was_printed:
                    warn(text, first)
            if others:
                warn(f"What is said above after '{first}:' also holds for {'; '.join(others)}.")


@contextmanager
def watched_log(*, enabled: bool) -> Iterator[list[str]]:
    """Yield a list of the messages that the block logs, and fold the warnings that its models share.

    What was held back is logged when the block ends, even if it ends in an error.
    """
    repeats = _Repeats()
    if enabled:
        log.addFilter(repeats)
    try:
        yield repeats.messages
    finally:
        log.removeFilter(repeats)
        repeats.release()
