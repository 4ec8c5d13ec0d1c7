"""The data of a run, checked as far as it can be before the first forward pass."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice

import numpy as np

from benchbench._benchmarks.coverage import incomplete_warning, missing_conditions
from benchbench._benchmarks.table import CUSTOM, Benchmark, Condition
from benchbench._data.catalogue import Catalogue, Item
from benchbench._data.discover import locate_data
from benchbench._data.listing import list_images
from benchbench._data.pixels import UnreadableImage, WrongFrameSize, decode, reason_of, to_pixels
from benchbench._data.streams import Stream
from benchbench._errors import BenchbenchError, log
from benchbench._options import DataOptions
from benchbench._results.model_info import ModelInfo

Data = dict[Benchmark, Catalogue]

_MOST_TRIES = 20
_STREAM_CHECKS = 8
_SAMPLED_STREAM_IMAGES = 2000
_SAMPLED_STREAM_BYTES = 64_000_000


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


def labelled_sample(data: Data, benchmark: Benchmark, count: int) -> list[tuple[Condition, bytes, int]]:
    """Up to `count` of a set's mildest readable images, spread over its classes, as bytes with labels."""
    catalogue = data[benchmark]
    if len(catalogue):
        severities = np.array([condition.severity or 0 for condition in benchmark.conditions])[
            catalogue.condition
        ]
        mildest = np.flatnonzero(severities == severities.min())
        # By id, so that every copy of the data gives the same sample.
        alphabetical = np.argsort(np.argsort(np.array(catalogue.ids, dtype=object)))
        ordered = mildest[np.lexsort((catalogue.condition[mildest], alphabetical[catalogue.image[mildest]]))]
        items = list(catalogue.items(np.sort(ordered[_evenly(len(ordered), count)])))
    else:
        items = [
            item
            for stream in catalogue.streams[:_STREAM_CHECKS]
            for item in _start_of(stream, len(catalogue.streams))
        ]
        mildest_severity = min((item.condition.severity or 0 for item in items), default=0)
        items = sorted(
            (item for item in items if (item.condition.severity or 0) == mildest_severity), key=_by_id
        )
        items = [items[position] for position in _evenly(len(items), count)]
    sample = []
    for item in sorted(items, key=_by_id):
        with suppress(OSError, UnreadableImage):
            content = item.read()[0]
            decode(content, benchmark.stored_size(item.condition))
            sample.append((item.condition, content, item.label))
    return sample


def _by_id(item: Item) -> tuple[str, str]:
    return item.image, str(item.condition)


def _evenly(available: int, count: int) -> list[int]:
    return [int(position) for position in np.linspace(0, available - 1, min(count, available)).round()]


def _start_of(stream: Stream, streams: int) -> Iterator[Item]:
    share = min(streams, _STREAM_CHECKS)
    room = _SAMPLED_STREAM_BYTES // share
    # Damage further on is the run's to report, after it has saved the rows before it.
    with suppress(BenchbenchError), closing(stream.items()) as items:
        for item in islice(items, _SAMPLED_STREAM_IMAGES // share):
            with suppress(UnreadableImage):
                room -= len(item.read()[0])
            if room < 0:
                return
            yield item


def unreadable(path: str, reason: str) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot read the image {path}: {reason}. Replace the file and run the same command to resume, "
        "or add --skip-unreadable."
    )
