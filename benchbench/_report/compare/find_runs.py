"""The runs that a comparison's arguments stand for, the names of its rows, and its benchmarks."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchbench._benchmarks.registry import benchmark_name, in_order
from benchbench._core.errors import BenchbenchError, log, option
from benchbench._core.text import composed, counted, natural_key, some_of
from benchbench._metrics.migration import migrated
from benchbench._metrics.result import Result, read_result
from benchbench._options import user_path
from benchbench._report.seed_groups import SeedGroup
from benchbench._report.wording import DIGEST_DIGITS
from benchbench._results.files import RESULT_FILE, RUN_FILE

Run = str | os.PathLike[str] | Result
Groups = Mapping[str, Run | Iterable[Run]] | str | Iterable[str]

_HASH = re.compile(r"[-_. ](?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{8,}(?![^\W_])")


@dataclass
class FoundRuns:
    """The runs that a comparison was given, on their own and in groups."""

    single: list[Result] = field(default_factory=list)
    groups: dict[str, list[Result]] = field(default_factory=dict)
    has_folder: bool = False
    """Whether some single runs were found under a folder, and so are in an order that was not typed."""
    is_one_folder: bool = False
    """Whether all the runs were found under one folder, and so may be the checkpoints of one training."""
    warnings: list[str] = field(default_factory=list)


def find_runs(runs: Iterable[Run | Iterable[Run]], group: Groups | None) -> FoundRuns:
    """Read the named runs, those under the named folders, and the members of each group.

    A run that is found under a folder and is also in a group appears only in the group.
    """
    found = FoundRuns()
    for name, patterns in _patterns(group or {}):
        if not (isinstance(name, str) and name.strip()):
            raise BenchbenchError("A group has no name. Write one such as 'ant=runs/ant-*'.")
        members = found.groups.setdefault(composed(name.strip()), [])
        members += [run for pattern in _listed(patterns) for run in _members(name, pattern)]
        if not members:
            raise BenchbenchError(f"The group {name} is empty. Give it runs, or a pattern that matches some.")
    grouped = {run.path.resolve() for members in found.groups.values() for run in members if run._folder}

    given = [run for item in runs for run in _listed(item)]
    for run in given:
        if isinstance(run, Result):
            found.single.append(run)
        elif _holds_runs(path := user_path(run)):
            folders = [folder for folder in _run_folders(path) if folder.resolve() not in grouped]
            finished = [folder for folder in folders if (folder / RESULT_FILE).exists()]
            found.single += _in_training_order(list(map(read_result, finished)))
            found.has_folder, found.is_one_folder = True, len(given) == 1
            found.warnings += [
                f"The run in {folder.relative_to(path)} has no {RESULT_FILE} yet, so it is left out."
                for folder in folders
                if folder not in finished
            ]
        else:
            found.single.append(read_result(path))
    return found


def _listed(runs: Run | Iterable[Run]) -> Iterator[Run]:
    is_one = isinstance(runs, str | os.PathLike | Result) or not isinstance(runs, Iterable)
    items: Iterable[object] = [runs] if is_one else runs  # type: ignore[assignment]
    for run in items:
        # An unset variable in a CI script must not turn into the current folder.
        if not isinstance(run, str | os.PathLike | Result) or run == "":
            raise BenchbenchError(
                f"{run!r:.80} is not a run. Give a run folder, its result.json or a Result."
            )
        yield run


def _patterns(group: Groups) -> Iterator[tuple[str, Run | Iterable[Run]]]:
    if isinstance(group, Mapping):
        yield from group.items()
        return
    for text in [group] if isinstance(group, str) or not isinstance(group, Iterable) else group:
        name, _, pattern = str(text).partition("=")
        if not (isinstance(text, str) and pattern):
            raise BenchbenchError(
                f"The group {text!r:.80} needs a name and a pattern. Write one such as 'ant=runs/ant-*'."
            )
        yield name, pattern


def _members(name: str, pattern: Run) -> list[Result]:
    if isinstance(pattern, Result):
        return [pattern]
    # A folder's own name may contain brackets, so a path that exists is no pattern.
    if (path := user_path(pattern)).exists():
        matches = [path]
    else:
        found = map(Path, sorted(glob.glob(str(path), recursive=True), key=natural_key))  # noqa: PTH207
        matches = [match for match in found if match.is_dir() or match.suffix.lower() == ".json"]
    if not matches:
        raise BenchbenchError(
            f"The pattern {pattern} of the group {name} matches no run. Write one such as 'runs/seed-*', "
            f"or repeat {option('group')} with the same name for each run."
        )
    # A seed that did not finish is an error, since leaving it out would move the mean.
    return [
        read_result(run)
        for match in matches
        for run in (_run_folders(match) if _holds_runs(match) else [match])
    ]


def _holds_runs(path: Path) -> bool:
    return path.is_dir() and not (path / RESULT_FILE).exists() and not (path / RUN_FILE).exists()


def walk(folder: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk a folder as `os.walk` does, in order and without hidden folders. Links are followed, once."""

    def refuse(error: OSError) -> None:
        raise error

    visited: set[Path] = set()
    for name, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(name).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted((inner for inner in folders if not inner.startswith(".")), key=natural_key)
        yield Path(name), folders, files


def _run_folders(folder: Path) -> list[Path]:
    """Return the run folders at any depth, finished or not."""
    found = []
    for here, folders, _ in walk(folder):
        if not _holds_runs(here):
            folders.clear()
            found.append(here)
    if not any((run / RESULT_FILE).exists() for run in found):
        raise BenchbenchError(
            f"{folder} holds no finished run: {RESULT_FILE} does not exist in it or in any folder under it. "
            "Name a run folder, or a folder that holds some."
        )
    return found


def _in_training_order(runs: list[Result]) -> list[Result]:
    """Sort runs by epoch if all record one, and otherwise by name. Ties keep the order of their folders."""
    by_name = sorted(runs, key=lambda run: natural_key(run.name))
    has_epochs = all(run.model.epoch is not None for run in runs)
    return sorted(by_name, key=lambda run: run.model.epoch or 0) if has_epochs else by_name


def renamed(run: Result, name: str) -> Result:
    """Return a copy of a run under another name."""
    return run.model_copy(update={"name": name})


def named_rows(found: FoundRuns, names: str | Iterable[str] | None) -> list[SeedGroup]:
    """Return a row for each single run and then for each group, under distinct names."""
    members = [run for runs in found.groups.values() for run in runs]
    runs = iter(_with_distinct_names([migrated(run) for run in (*found.single, *members)]))
    rows = [SeedGroup(run.name, [run]) for run in (next(runs) for _ in found.single)]
    rows += [SeedGroup(name, [next(runs) for _ in group]) for name, group in found.groups.items()]
    chosen = _chosen_names([row.name for row in rows], len(found.single), names)
    if names is not None and found.has_folder:
        # The user did not type this order, and a name on the wrong row would go unnoticed.
        pairs = (f"{row.name} is {name}" for row, name in zip(rows, chosen, strict=True))
        log.info("The rows are named in order: %s.", "; ".join(pairs))
    return [
        SeedGroup(name, row.runs if row.is_averaged else [renamed(row.runs[0], name)])
        for name, row in zip(chosen, rows, strict=True)
    ]


def _with_distinct_names(runs: Sequence[Result]) -> list[Result]:
    """Return copies of the runs in which those that share a name have their folder's name added."""
    if not runs:
        raise BenchbenchError("Name a run to compare: a run folder or its result.json.")
    folders = [
        composed(run.path.resolve().name) if run._folder else f"run {place}"
        for place, run in enumerate(runs, 1)
    ]
    return list(map(renamed, runs, _told_apart([composed(run.name) for run in runs], folders)))


def without_hashes(rows: Sequence[SeedGroup]) -> list[str]:
    """Return distinct names for plots, without the hashes that checkpoint files and run folders carry."""
    plain = (_HASH.sub("", row.name.replace(f"-{row.runs[0].identity[:DIGEST_DIGITS]}", "")) for row in rows)
    # A default folder's name, once its digest is gone, only repeats the run's.
    return _told_apart(
        [re.sub(r"^(.+) \(\1\)$", r"\1", name) or row.name for name, row in zip(plain, rows, strict=True)]
    )


def _told_apart(names: list[str], hints: Sequence[str] = ()) -> list[str]:
    """Return the names with a hint added to those that are shared or, if that will not do, the position."""
    uses, places = Counter(names), [f"run {place}" for place in range(1, len(names) + 1)]
    for added in (hints or places, places):
        told = [
            f"{name} ({hint})" if uses[name] > 1 else name for name, hint in zip(names, added, strict=True)
        ]
        if len(set(told)) == len(told):
            return told
    return [f"{name} ({place})" for name, place in zip(names, places, strict=True)]


def listed_words(given: str | Iterable[str], flag: str) -> list[str]:
    """Return an option's items as a list, without splitting them at commas."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise BenchbenchError(f"{flag} takes text, or a list of texts, and got {given!r:.80}.")
    return items


def _chosen_names(own: list[str], single: int, wanted: str | Iterable[str] | None) -> list[str]:
    """Return the rows' names. `wanted` names the single runs, or the groups if there are only those.

    Items are split at commas only if there are too few of them, so a name in a list may contain one.
    """
    names = own
    if wanted is not None:
        items = listed_words(wanted, option("names"))
        split = [word for item in items for word in item.split(",")]
        # Groups follow the single runs however they were typed, so one list for both would mislabel rows.
        named = own[:single] or own
        choices = [words for words in (items, split) if len(words) == len(named)]
        if not choices or len(named) < len(own) == len(split):
            raise BenchbenchError(
                f"{option('names')} has {counted(len(split), 'name')} for {counted(len(named), 'row')}. Give "
                f"one for each of {some_of(named, 12)}, in that order."
                + (f" A group has the name that {option('group')} gives it." if named != own else "")
            )
        names = [composed(word.strip()) for word in choices[0]] + own[len(choices[0]) :]
        if not all(names):
            raise BenchbenchError(f"{option('names')} has an empty name. Give every row one.")
    if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
        raise BenchbenchError(
            f"Two rows are named {repeated[0]}. Give each its own name with {option('names')}."
        )
    return names


def chosen_benchmarks(results: Sequence[Result], wanted: str | Iterable[str] | None) -> list[str]:
    """Return the benchmarks that `wanted` names, or all that any run has if it is None."""
    found = [name for result in results for name in result.benchmarks]
    present = in_order(found)
    if not present:
        raise BenchbenchError("These runs hold no benchmark. Run their eval commands again.")
    if wanted is None:
        return present
    words = [word.strip() for item in listed_words(wanted, option("benchmarks")) for word in item.split(",")]
    names = list(dict.fromkeys(benchmark_name(word, found) for word in words if word))
    way_out = f"Choose among {', '.join(present)}."
    if not names:
        raise BenchbenchError(f"{option('benchmarks')} is empty. {way_out}")
    if absent := [name for name in names if name not in present]:
        raise BenchbenchError(f"None of these runs has {' or '.join(absent)}. {way_out}")
    return names
