"""Distinct names for the compared runs, and the choice of benchmarks to compare."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from benchbench._benchmarks.registry import benchmark_name, in_order
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import composed, counted, some_of
from benchbench._metrics.result import Result

_HASH = re.compile(r"[-_. ](?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{8,}(?![^\W_])")
# The name of a default run folder ends with this many digits of the identity.
_DIGEST_DIGITS = 10


def _told_apart(names: list[str], hints: list[str]) -> list[str]:
    uses = Counter(names)
    return [f"{name} ({hint})" if uses[name] > 1 else name for name, hint in zip(names, hints, strict=True)]


def with_distinct_names(results: Sequence[Result]) -> list[Result]:
    """Return copies of the results in which no two have the same name.

    Runs that share a name get their folder's name added or, if that is shared too, their position in the
    list.
    """
    if not results:
        raise BenchbenchError("Name a run to compare: a run folder or its result.json.")
    own = [composed(result.name) for result in results]
    places = [f"run {place}" for place in range(1, len(own) + 1)]
    folders = [
        composed(result.path.resolve().name) if result._folder else place
        for result, place in zip(results, places, strict=True)
    ]
    choices = (
        _told_apart(own, folders),
        _told_apart(own, places),
        [f"{name} ({place})" for name, place in zip(own, places, strict=True)],
    )
    names = next(names for names in choices if len(set(names)) == len(names))
    return [result.model_copy(update={"name": name}) for result, name in zip(results, names, strict=True)]


def without_hashes(runs: Sequence[Result]) -> list[str]:
    """Return distinct names for plots, without the hashes that checkpoint files and run folders carry."""
    plain = [_HASH.sub("", run.name.replace(f"-{run.identity[:_DIGEST_DIGITS]}", "")) for run in runs]
    # A default folder's name, once its digest is gone, only repeats the run's.
    plain = [re.sub(r"^(.+) \(\1\)$", r"\1", name) or run.name for name, run in zip(plain, runs, strict=True)]
    places = [f"run {place}" for place in range(1, len(runs) + 1)]
    numbered = [f"{name} ({place})" for name, place in zip(plain, places, strict=True)]
    return names if len(set(names := _told_apart(plain, places))) == len(runs) else numbered


def listed_words(given: str | Iterable[str], flag: str) -> list[str]:
    """Return an option's items as a list, without splitting them at commas."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise BenchbenchError(f"{flag} takes text, or a list of texts, and got {given!r:.80}.")
    return items


def chosen_names(own: list[str], single: int, wanted: str | Iterable[str] | None) -> list[str]:
    """Return the rows' names, with `wanted` in place of all of them or of the first `single`.

    Items are split at commas only if there are too few of them, so a name in a list may contain one.
    """
    names = own
    if wanted is not None:
        items = listed_words(wanted, "--names")
        split = [word for item in items for word in item.split(",")]
        choices = [words for count in (len(own), single) for words in (items, split) if len(words) == count]
        if not choices:
            raise BenchbenchError(
                f"--names has {counted(len(split), 'name')} for {counted(len(own), 'row')}. Give one "
                f"for each of {some_of(own, 12)}, in that order."
            )
        names = [composed(word.strip()) for word in choices[0]] + own[len(choices[0]) :]
        if not all(names):
            raise BenchbenchError("--names has an empty name. Give every row one.")
    if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
        raise BenchbenchError(f"Two rows are named {repeated[0]}. Give each its own name with --names.")
    return names


def chosen_benchmarks(results: Sequence[Result], wanted: str | Iterable[str] | None) -> list[str]:
    """Return the benchmarks that `wanted` names, or all that any run has if it is None."""
    found = [name for result in results for name in result.benchmarks]
    present = in_order(found)
    if not present:
        raise BenchbenchError("These runs hold no benchmark. Run their eval commands again.")
    if wanted is None:
        return present
    words = [
        word.strip() for item in ([wanted] if isinstance(wanted, str) else wanted) for word in item.split(",")
    ]
    names = list(dict.fromkeys(benchmark_name(word, found) for word in words if word))
    way_out = f"Choose among {', '.join(present)}."
    if not names:
        raise BenchbenchError(f"--benchmarks is empty. {way_out}")
    if absent := [name for name in names if name not in present]:
        raise BenchbenchError(f"None of these runs has {' or '.join(absent)}. {way_out}")
    return names
