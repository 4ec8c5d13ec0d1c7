"""The data of a run, checked as far as it can be before the first forward pass."""

from collections.abc import Iterable
from contextlib import closing
from itertools import islice

import numpy as np

from benchbench._benchmarks.coverage import incomplete_warning, missing_conditions
from benchbench._benchmarks.table import CUSTOM, Benchmark
from benchbench._data.catalogue import Catalogue, Item
from benchbench._data.discover import locate_data
from benchbench._data.listing import list_images
from benchbench._data.pixels import UnreadableImage, WrongFrameSize, reason_of, to_pixels
from benchbench._errors import BenchbenchError, log
from benchbench._options import DataOptions
from benchbench._results.model_info import ModelInfo

Data = dict[Benchmark, Catalogue]

_MOST_TRIES = 20
_STREAM_CHECKS = 8


def list_data(options: DataOptions) -> Data:
    locations = locate_data(options)
    if options.classes and not any(benchmark.name == CUSTOM for benchmark in locations):
        raise BenchbenchError(
            f"--classes orders the classes of the {CUSTOM} set, which is not in this run. Add --data "
            f"{CUSTOM}=PATH; for a model whose outputs are in another order, use --head-classes."
        )
    catalogues = [list_images(benchmark, location, options) for benchmark, location in locations.items()]
    if options.labels and not any(catalogue.uses_label_file for catalogue in catalogues):
        log.warning("%s is not used: the images have labels of their own.", options.labels)
    for catalogue in catalogues:
        benchmark = catalogue.benchmark
        for assumption in catalogue.assumptions:
            log.warning("%s: %s", benchmark.name, assumption)
        present = {benchmark.conditions[code] for code in np.unique(catalogue.condition)}
        if not catalogue.streams and (missing := missing_conditions(benchmark, present)):
            log.warning("%s: %s", benchmark.name, incomplete_warning(benchmark, missing))
    return {catalogue.benchmark: catalogue for catalogue in catalogues}


def data_assumptions(data: Data) -> list[str]:
    return [assumption for catalogue in data.values() for assumption in catalogue.assumptions]


def check_data(data: Data, model: ModelInfo, options: DataOptions) -> None:
    """Decodes one image of each listed condition, and one of each compressed archive."""
    for benchmark, catalogue in data.items():
        benchmark.setup(model, options.preprocess)
        for code in np.unique(catalogue.condition):
            entries = np.flatnonzero(catalogue.condition == code)[:_MOST_TRIES]
            _check_first_image(benchmark, catalogue.items(entries), model, options)
        for stream in catalogue.streams:
            with closing(stream.items()) as items:
                _check_first_image(benchmark, islice(items, _STREAM_CHECKS), model, options)


def _check_first_image(
    benchmark: Benchmark, items: Iterable[Item], model: ModelInfo, options: DataOptions
) -> None:
    """A wrong edition or an unfetched copy shows in any one file. Skipping would hide a wrong edition."""
    for item in items:
        try:
            to_pixels(item.read()[0], benchmark.geometry(item.condition, model, options.preprocess))
        except WrongFrameSize as error:
            raise BenchbenchError(
                f"Cannot score {item.locate()}: {error}. Resizing would change the benchmark, "
                f"so use the {error.side} px release."
            ) from None
        except (OSError, UnreadableImage) as error:
            if not options.skip_unreadable:
                raise unreadable(item.locate(), reason_of(error)) from None
        else:
            return


def unreadable(path: str, reason: str) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot read the image {path}: {reason}. Replace the file and run the same command to resume, "
        "or add --skip-unreadable."
    )
