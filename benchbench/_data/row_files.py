"""Look-up of the files behind stored rows, without listing the rest of their data set."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.text import loosely
from benchbench._data.containers.base import joined, read_entries
from benchbench._data.index import ImageIndex
from benchbench._data.locate import Location
from benchbench._metrics.base import Outcomes, text_codes
from benchbench._results.made_set import MADE_SET_FILE
from benchbench._stats.intervals import Codes

# The official archives unpack to GROUP/CORRUPTION at most, and people add a folder around that.
_MAX_DEPTH = 3
_MAX_FOLDERS = 100


def only_named_files(location: Location, benchmark: Benchmark, rows: Outcomes) -> Location:
    """Return a corruption set's location with just the files of these rows, if they are where they should be.

    Otherwise it is listed as `eval` lists it for the rows' corruptions.
    """
    shown = (rows.benchmark.conditions[code].corruption for code in np.unique(rows.condition))
    location = replace(location, corruptions=tuple(dict.fromkeys(filter(None, shown))))
    if location.files or not (benchmark.manifest.corruptions and location.path.is_dir()):
        return location
    found = list(_corruption_folders(location.path, "", set(map(loosely, benchmark.manifest.corruptions))))
    if len(folders := dict(found)) < len(found):
        return location
    conditions, (image, ids) = rows.benchmark.conditions, text_codes(rows.rows["image"])
    files = []
    for code, name in zip(rows.condition.tolist(), image.tolist(), strict=True):
        if (folder := folders.get(loosely(str(conditions[code].corruption)))) is None:
            return location
        class_name, _, file_name = ids[name].rpartition("/")
        files.append((joined(folder, str(conditions[code].severity), class_name), file_name))
    examples = np.unique(rows.condition, return_index=True)[1]
    if not all(location.path.joinpath(*files[row]).is_file() for row in examples):
        return location
    tops = {folder.rpartition("/")[0] for folder in folders.values()}
    files += [(top, MADE_SET_FILE) for top in tops if (location.path / top / MADE_SET_FILE).exists()]
    return replace(location, files=tuple(sorted(files)), shown_as=str(location))


def _corruption_folders(top: Path, folder: str, names: set[str]) -> Iterator[tuple[str, str]]:
    inside = read_entries(top / folder).folders
    for name in inside if len(inside) <= _MAX_FOLDERS else ():
        if loosely(name) in names:
            yield loosely(name), joined(folder, name)
        elif joined(folder, name).count("/") < _MAX_DEPTH - 1:
            yield from _corruption_folders(top, joined(folder, name), names)


def entries_of(rows: Outcomes, benchmark: Benchmark, image_index: ImageIndex) -> Codes:
    """Return the index's entry behind each row, or -1 where it has none."""
    own = image_index.benchmark
    photographs = pd.Index(list(map(own.source.photograph_of, image_index.ids)))
    source = pd.Index(rows.source_names).get_indexer(photographs)
    codes = {condition: code for code, condition in enumerate(own.conditions)}
    is_computed = isinstance(benchmark, ComputedBenchmark)
    condition = np.array(
        [codes.get(Condition() if is_computed else item, -1) for item in rows.benchmark.conditions]
    )
    known = np.flatnonzero(source[image_index.image] >= 0)
    sources = len(rows.source_names)
    keys = image_index.condition[known].astype(np.int64) * sources + source[image_index.image[known]]
    place = pd.Index(keys).get_indexer(pd.Index(condition[rows.condition] * sources + rows.source))
    return np.asarray(np.append(known, -1)[place])
