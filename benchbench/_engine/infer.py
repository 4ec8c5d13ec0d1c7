"""The inference loop."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import asdict

import numpy as np

from benchbench._benchmarks.table import Benchmark
from benchbench._data.catalogue import Item
from benchbench._engine.device import usable_cores
from benchbench._engine.loader import Geometries, batches
from benchbench._engine.plan import unreadable
from benchbench._engine.readout import Readout
from benchbench._engine.recorder import Recorder
from benchbench._engine.runner import Runner, explaining_lack_of_memory, invalid_logits
from benchbench._engine.views import views_of
from benchbench._errors import BenchbenchError
from benchbench._options import Options
from benchbench._results.schema import SkippedImage


def infer(
    runner: Runner,
    benchmark: Benchmark,
    geometries: Geometries,
    recorder: Recorder,
    options: Options,
    advance: Callable[[int], None],
    items: Iterable[Item],
) -> list[SkippedImage]:
    """Record a row for each item, or for each of its perturbations. Returns those that could not be read."""
    batch_size = options.run.batch_size or (8 if runner.device.type == "cpu" else 64)
    workers = min(usable_cores(), 16) if options.run.workers is None else options.run.workers
    readout = Readout(benchmark, runner.device)
    skipped = []
    try:
        with (
            explaining_lack_of_memory(runner.device),
            runner.active(),
            closing(batches(items, geometries, batch_size, workers)) as stream,
        ):
            for batch in stream:
                for item, reason in batch.unreadable:
                    if not options.data.skip_unreadable:
                        raise unreadable(item.locate(), reason)
                    skipped.append(SkippedImage(image=item.image, reason=reason, **asdict(item.condition)))
                    advance(len(item.perturbations) or 1)
                for view in views_of(benchmark, batch, runner.device, runner.layout):
                    shown = [batch.items[position] for position in view.positions]
                    labels = np.array([item.label for item in shown], dtype=np.int32)
                    outcome = readout(runner.forward(view.pixels), labels)
                    if (invalid := np.isnan(outcome["confidence"])).any():
                        item = shown[invalid.argmax()]
                        under = f" under {view.conditions[0]}" if item.perturbations else ""
                        raise invalid_logits(runner.classifier.name, item.locate() + under, runner.precision)
                    recorder.record(batch, view, outcome)
                    advance(len(shown))
    except BaseException:
        # Keep finished work, without letting a second failure hide the first.
        with suppress(BenchbenchError):
            recorder.save()
        raise
    recorder.save()
    return skipped
