"""Splits that a table's column or a Hub card states, and the one rule that chooses among them."""

import re
from collections.abc import Callable, Collection, Sequence

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import loosely, some_of
from benchbench._core.user_files.text import whole_number
from benchbench._data.listing.layout import ALL_SPLITS, SPLIT_WORDS, held_out_name, split_named

_SURE_HEADING = re.compile(r"(data(set)?|official|eval|traintest)?split(s|name|id)?|partition")
# These may as well name a hospital or a camera, so their values decide.
_LIKELY_HEADINGS = ("set", "subset", "dataset", "usage", "phase", "fold")
_FLAG_HEADING = re.compile(r"is(train|val|test)(ing|id|idation)?(image|img|set)?")


def find_split_column(
    benchmark: Benchmark, headings: Sequence[str], read: Callable[[int], Sequence[str]]
) -> tuple[int, list[str]] | None:
    """Return the position of the column that gives each row's split, and the splits. `read` gives cells."""
    found = []
    for column, heading in enumerate(map(loosely, headings)):
        if heading == loosely(benchmark.label_column or "") != "":
            continue
        if _SURE_HEADING.fullmatch(heading):
            found.append((0, column, list(map(_plain, read(column)))))
        elif heading in _LIKELY_HEADINGS:
            cells = list(map(_plain, read(column)))
            kinds = {split_named(cell) for cell in set(cells) if cell}
            if "train" in kinds or None not in kinds or asked_among(benchmark, set(cells)):
                found.append((1, column, cells))
        elif flag := _FLAG_HEADING.fullmatch(heading):
            yes, no = (flag[1], "test" if flag[1] == "train" else "train")
            meanings = {"1": yes, "true": yes, "0": no, "false": no}
            cells = [meanings.get(_plain(cell).lower(), "") for cell in read(column)]
            found += [(2, column, cells)] if all(cells) else []
    return next(((column, cells) for _, column, cells in sorted(found) if any(cells)), None)


def _plain(cell: str) -> str:
    """Return a split's name in one spelling, since hand-written tables mix Test with test and 2.0 with 2."""
    number = whole_number(cell)
    return cell.strip().lower() if number is None else str(number)


def asked_among(benchmark: Benchmark, splits: Collection[str]) -> str | None:
    """Return the split that --split names. Failing its exact name, val also means validation."""
    asked = loosely(_plain(benchmark.asked_split or ""))
    exact = [split for split in splits if loosely(split) == asked]
    alike = [split for split in splits if SPLIT_WORDS.get(loosely(split), split) == SPLIT_WORDS.get(asked)]
    return next(iter(sorted(exact) or sorted(alike)), None) if asked else None


def choose_split(benchmark: Benchmark, splits: Collection[str], where: object) -> str | None:
    """Return the split to read, or None for all of them. Raise if nothing says which is held out.

    A lone split is returned whatever its name, as in `select_split`. `held_out` judges it.
    """
    if asked := asked_among(benchmark, splits):
        return asked
    if benchmark.asked_split == ALL_SPLITS:
        return None
    if len(splits) == 1:
        return next(iter(splits))
    named = {kind: [split for split in splits if split_named(split) == kind] for kind in SPLIT_WORDS.values()}
    if benchmark.split == "train":
        fitting = named["train"]
    elif benchmark.split or benchmark.manifest.images:
        fitting = named[held_out_name(benchmark)] or named["val"] + named["test"]
    else:
        fitting = named["val"] + named["test"]
    if len(fitting) == 1:
        return fitting[0]
    shown = some_of(sorted(split or "(blank)" for split in splits), 8)
    if benchmark.split:
        raise BenchbenchError(
            f"{where} has the splits {shown}. Training needs one named train, and one named val or test. "
            "Rename them there."
        )
    problem = f"none is {benchmark.asked_split}" if benchmark.asked_split else "nothing says which to score"
    example = (named["test"] or fitting or [max(set(splits).difference(named["train"]) or splits)])[0]
    raise BenchbenchError(
        f"{where} has the splits {shown}, and {problem}. Name the held-out one, as in --split {example!r}. "
        f"To read the set as if it stated no splits, give --split {ALL_SPLITS!r}."
    )
