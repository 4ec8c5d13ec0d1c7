"""The search for the runs that a folder or a --group pattern stands for."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import composed, natural_key
from benchbench._metrics.result import Result, read_result
from benchbench._options import user_path
from benchbench._results.files import RESULT_FILE, RUN_FILE

Run = str | os.PathLike[str] | Result
Groups = Mapping[str, Run | Iterable[Run]] | str | Iterable[str]


@dataclass
class Sources:
    """The runs that a comparison was given, on their own and in groups."""

    single: list[Result] = field(default_factory=list)
    groups: dict[str, list[Result]] = field(default_factory=dict)
    has_folder: bool = False
    """Whether some single runs were found under a folder, and so are in an order that was not typed."""
    is_one_folder: bool = False
    """Whether all the runs were found under one folder, and so may be the checkpoints of one training."""
    warnings: list[str] = field(default_factory=list)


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


def _holds_runs(path: Path) -> bool:
    return path.is_dir() and not (path / RESULT_FILE).exists() and not (path / RUN_FILE).exists()


def _run_folders(folder: Path) -> list[Path]:
    """Return the run folders at any depth, finished or not. Links are followed, and each run counts once."""

    def refuse(error: OSError) -> None:
        raise error

    found, visited = [], set()
    for name, folders, _ in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(name)
        is_new = here.resolve() not in visited
        visited.add(here.resolve())
        if is_new and _holds_runs(here):
            folders[:] = sorted((inner for inner in folders if not inner.startswith(".")), key=natural_key)
        else:
            folders.clear()
            found += [here] if is_new else []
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
            "or repeat --group with the same name for each run."
        )
    # A seed that did not finish is an error, since leaving it out would move the mean.
    return [
        read_result(run)
        for match in matches
        for run in (_run_folders(match) if _holds_runs(match) else [match])
    ]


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


def find_runs(runs: Iterable[Run | Iterable[Run]], group: Groups | None) -> Sources:
    """Read the named runs, those under the named folders, and the members of each group.

    A run that is found under a folder and is also in a group appears only in the group.
    """
    sources = Sources()
    for name, patterns in _patterns(group or {}):
        if not (isinstance(name, str) and name.strip()):
            raise BenchbenchError("A group has no name. Write one such as 'ant=runs/ant-*'.")
        members = sources.groups.setdefault(composed(name.strip()), [])
        members += [run for pattern in _listed(patterns) for run in _members(name, pattern)]
        if not members:
            raise BenchbenchError(f"The group {name} is empty. Give it runs, or a pattern that matches some.")
    grouped = {run.path.resolve() for members in sources.groups.values() for run in members if run._folder}

    given = [run for item in runs for run in _listed(item)]
    for run in given:
        if isinstance(run, Result):
            sources.single.append(run)
        elif _holds_runs(path := user_path(run)):
            folders = [folder for folder in _run_folders(path) if folder.resolve() not in grouped]
            finished = [folder for folder in folders if (folder / RESULT_FILE).exists()]
            sources.single += _in_training_order(list(map(read_result, finished)))
            sources.has_folder, sources.is_one_folder = True, len(given) == 1
            sources.warnings += [
                f"The run in {folder.relative_to(path)} has no {RESULT_FILE} yet, so it is left out."
                for folder in folders
                if folder not in finished
            ]
        else:
            sources.single.append(read_result(path))
    return sources
