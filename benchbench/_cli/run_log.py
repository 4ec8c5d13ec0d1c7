"""The log of an evaluation, in which each warning and assumption is printed once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from benchbench._core.errors import log
from benchbench._core.notices import ABOUT_A_SUBJECT, warn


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
