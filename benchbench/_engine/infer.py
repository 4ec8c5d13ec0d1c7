"""The inference loop."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict

import numpy as np

from benchbench._benchmarks.table import Benchmark
from benchbench._engine.device import usable_cores
from benchbench._engine.loader import batches
from benchbench._engine.plan import Task, unreadable
from benchbench._engine.readout import Readout
from benchbench._engine.recorder import Recorder
from benchbench._engine.runner import Runner, invalid_logits
from benchbench._errors import BenchbenchError
from benchbench._options import Options
from benchbench._results.schema import SkippedImage
from benchbench._results.store import RowStore


def infer(
    runner: Runner,
    benchmark: Benchmark,
    tasks: list[Task],
    store: RowStore,
    options: Options,
    advance: Callable[[int], None],
) -> list[SkippedImage]:
    """Add a row to the store for each image of the tasks. Returns those that could not be read."""
    batch_size = options.run.batch_size or (8 if runner.device.type == "cpu" else 64)
    workers = min(usable_cores(), 16) if options.run.workers is None else options.run.workers
    readout = Readout(benchmark, runner.device)
    recorder = Recorder(benchmark.name, store)
    skipped = []
    try:
        with runner.active(), closing(batches(tasks, batch_size, workers)) as stream:
            for batch in stream:
                source, condition = batch.task.source, batch.task.condition
                for position, reason in batch.unreadable.items():
                    if not options.data.skip_unreadable:
                        raise unreadable(source.path(position), reason)
                    skipped.append(
                        SkippedImage(image=source.images.ids[position], reason=reason, **asdict(condition))
                    )
                if batch.positions:
                    outcome = readout(runner.logits(batch.pixels), source.images.labels[batch.positions])
                    if (invalid := np.isnan(outcome["confidence"])).any():
                        path = source.path(batch.positions[invalid.argmax()])
                        raise invalid_logits(runner.classifier.name, path, runner.precision)
                    recorder.record(batch, outcome)
                advance(len(batch.task.positions))
    except BaseException:
        # Keep finished work, without letting a second failure hide the first.
        with suppress(BenchbenchError):
            recorder.save()
        raise
    recorder.save()
    return skipped
