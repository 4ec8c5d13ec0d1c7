"""The work of a run, checked as far as it can be before the first forward pass."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchbench._benchmarks.coverage import incomplete_warning, missing_conditions
from benchbench._benchmarks.geometry import Geometry
from benchbench._benchmarks.table import Benchmark, Condition
from benchbench._data.discover import locate_data
from benchbench._data.layout import list_sources
from benchbench._data.pixels import UnreadableImage, WrongFrameSize, to_pixels
from benchbench._data.source import FolderSource
from benchbench._errors import BenchbenchError, log
from benchbench._options import DataOptions
from benchbench._results.model_info import ModelInfo

Data = dict[Benchmark, dict[Condition, FolderSource]]

_MOST_TRIES = 20


@dataclass(frozen=True)
class Task:
    """The images of one condition that have no row yet."""

    condition: Condition
    source: FolderSource
    geometry: Geometry
    positions: NDArray[np.integer]


def list_data(options: DataOptions) -> Data:
    data = {benchmark: list_sources(benchmark, path) for benchmark, path in locate_data(options).items()}
    for benchmark, sources in data.items():
        if missing := missing_conditions(benchmark, set(sources)):
            log.warning("%s: %s", benchmark.name, incomplete_warning(benchmark, missing))
    return data


def check_data(data: Data, model: ModelInfo, options: DataOptions) -> None:
    for benchmark, sources in data.items():
        for condition, source in sources.items():
            geometry = benchmark.geometry(condition, model, options.preprocess)
            _check_first_image(source, geometry, skip_unreadable=options.skip_unreadable)


def labelled_sample(data: Data, benchmark: Benchmark, count: int) -> list[tuple[Condition, bytes, int]]:
    """Up to `count` of a set's mildest images, spread over its classes, as file bytes with their labels."""
    condition = min(data[benchmark], key=lambda condition: condition.severity or 0)
    source, sample = data[benchmark][condition], []
    for position in np.unique(np.linspace(0, len(source) - 1, count).round().astype(int)).tolist():
        with suppress(OSError):
            sample.append((condition, source.read(position)[0], int(source.images.labels[position])))
    return sample


def _check_first_image(source: FolderSource, geometry: Geometry, *, skip_unreadable: bool) -> None:
    """A wrong edition or an unfetched copy shows in any one file. Skipping would hide a wrong edition."""
    for position in range(min(len(source), _MOST_TRIES)):
        try:
            to_pixels(source.read(position)[0], geometry)
        except WrongFrameSize as error:
            raise BenchbenchError(
                f"Cannot score {source.path(position)}: {error}. Resizing would change the corruption, "
                f"so use the {error.side} px release."
            ) from None
        except (OSError, UnreadableImage) as error:
            if not skip_unreadable:
                raise unreadable(source.path(position), reason_of(error)) from None
        else:
            return


def reason_of(error: OSError | UnreadableImage) -> str:
    """Without the path, which differs between copies of the data."""
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


def unreadable(path: str, reason: str) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot read the image {path}: {reason}. Replace the file and run the same command to resume, "
        "or add --skip-unreadable."
    )
