"""Bringing one benchmark's stored rows in line with its data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa

from benchbench._benchmarks.derived import Derived
from benchbench._benchmarks.outcomes import condition_codes, text_codes
from benchbench._benchmarks.table import Benchmark, Condition
from benchbench._data.catalogue import Catalogue, Item, check_count, find_twins
from benchbench._data.streams import Stream
from benchbench._engine.derive import Sources
from benchbench._engine.infer import infer
from benchbench._engine.plan import Data
from benchbench._engine.progress import Advance, progress
from benchbench._engine.recorder import Recorder
from benchbench._engine.reuse import StoredRows, in_listing_order
from benchbench._engine.runner import Runner
from benchbench._errors import BenchbenchError, log
from benchbench._options import Options
from benchbench._results.folder import RunFolder
from benchbench._results.rows import ROWS_FORMAT, FinishedArchive, RowsHeader, data_checksum, join_rows
from benchbench._results.schema import SkippedImage
from benchbench._results.store import RowStore

_Infer = Callable[[Advance, Iterable[Item]], list[SkippedImage]]


def complete_rows(
    runner: Runner, benchmark: Benchmark, data: Data, folder: RunFolder, options: Options
) -> None:
    catalogue, record = data[benchmark], folder.record
    sources, sample = None, catalogue.sample
    if isinstance(benchmark, Derived):
        sources = Sources(benchmark, catalogue)
        sample = sources.plan.record if sources.plan else None
        benchmark = benchmark.with_settings(drawn_from=sources.drawn_from)
    setup = benchmark.setup(record.model, options.data.preprocess).model_copy(update={"sample": sample})
    header = RowsHeader(format=ROWS_FORMAT, model=record.digest, setup=setup)
    store = RowStore(folder.path, benchmark.name, header)
    stored = StoredRows(benchmark, store.load())
    conditions = catalogue.benchmark.conditions
    geometries = {item: benchmark.geometry(item, record.model, setup.preprocess) for item in conditions}
    recorder = Recorder(benchmark.name, store)
    run = partial(infer, runner, benchmark, geometries, recorder, options)
    archives: list[FinishedArchive] = []
    if sources:
        skipped = _complete_perturbed(benchmark, sources, stored, run, options)
    else:
        skipped, archives = _complete_files(catalogue, stored, store, recorder, run, options)
    codes = {condition: code for code, condition in enumerate(conditions)}
    skipped.sort(key=lambda item: (codes[Condition(item.corruption, item.severity)], item.image))

    rows, set_aside = join_rows([stored.reused_rows(), store.take_added()]), stored.other_rows()
    if not len(rows):
        example = f" ({skipped[0].image}: {skipped[0].reason})" if skipped else ""
        raise BenchbenchError(
            f"No {benchmark.name} image can be read in {catalogue.where}{example}. Get the set again."
        )
    rows = in_listing_order(benchmark, rows)
    if catalogue.streams:
        _check_together(benchmark, catalogue, rows)
    found = {
        "skipped": skipped,
        "data_checksum": data_checksum(rows),
        "assumptions": catalogue.assumptions or None,
    }
    header = header.model_copy(update={"setup": setup.model_copy(update=found), "archives": archives or None})
    store.commit(header, rows, set_aside)
    if sample and store.rows_before > len(rows):
        log.warning(
            "%s: this sample's figures replace those of a larger run in %s. Its rows are kept, and its own "
            "command brings them back at once; --out keeps the two apart.",
            benchmark.name,
            folder.path,
        )


def _complete_perturbed(
    benchmark: Benchmark, sources: Sources, stored: StoredRows, run: _Infer, options: Options
) -> list[SkippedImage]:
    """Each image is decoded once, for all the conditions that lack its row."""
    with progress(benchmark.name, sources.passes, 0, quiet=options.run.quiet) as advance:

        def remaining() -> Iterator[Item]:
            for item in sources.items():
                conditions = stored.remaining_perturbations(item)
                advance(0, found_stored=len(item.perturbations) - len(conditions))
                if conditions:
                    yield item._replace(perturbations=conditions)

        return run(advance, remaining())


def _complete_files(
    catalogue: Catalogue,
    stored: StoredRows,
    store: RowStore,
    recorder: Recorder,
    run: _Infer,
    options: Options,
) -> tuple[list[SkippedImage], list[FinishedArchive]]:
    entries = stored.remaining_entries(catalogue)
    archives, streams = [], []
    for stream in catalogue.streams:
        known = store.archives.get(stream.stamp)
        if known and (options.data.skip_unreadable or not known.skipped) and stored.use_whole(known):
            archives.append(known)
        else:
            streams.append(stream)
    total, reused = None if streams else len(entries), stored.reused
    with progress(catalogue.benchmark.name, total, reused, quiet=options.run.quiet) as advance:
        skipped = run(advance, catalogue.items(entries)) if len(entries) else []
        archives += [
            _complete_archive(stream, stored, store, recorder, partial(run, advance)) for stream in streams
        ]
        advance(0, found_stored=stored.reused - reused)
    return skipped + [item for archive in archives for item in archive.skipped], archives


def _complete_archive(
    stream: Stream,
    stored: StoredRows,
    store: RowStore,
    recorder: Recorder,
    run: Callable[[Iterable[Item]], list[SkippedImage]],
) -> FinishedArchive:
    before = stored.reused + recorder.rows
    with closing(stream.items()) as items:
        skipped = run(stored.remaining_items(items, stream.stamp))
    archive = FinishedArchive(
        stamp=stream.stamp, rows=stored.reused + recorder.rows - before, skipped=skipped
    )
    store.add(join_rows([]), archive)
    return archive


def _check_together(benchmark: Benchmark, catalogue: Catalogue, rows: pa.Table) -> None:
    """The checks that listed images pass before the run."""
    conditions = condition_codes(benchmark, rows)
    image, ids = text_codes(rows["image"])
    if twins := find_twins(benchmark, conditions, image, ids):
        raise BenchbenchError(
            f"{catalogue.where} holds two copies of {ids[image[twins[0]]]} "
            f"({benchmark.conditions[conditions[twins[0]]]}), which would count twice. Remove one and run "
            "the same command; finished work is kept."
        )
    for condition, images in zip(benchmark.conditions, np.bincount(conditions).tolist(), strict=False):
        check_count(benchmark, catalogue.where, condition, images)
