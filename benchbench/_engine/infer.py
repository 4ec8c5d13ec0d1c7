"""The inference loop. Each image is decoded once for all the models."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import torch

from benchbench._benchmarks.derived import Derived
from benchbench._data.catalogue import Item
from benchbench._engine.device import at_most_threads
from benchbench._engine.host import keeping_freed_memory, usable_cores
from benchbench._engine.job import Job
from benchbench._engine.loader import Batch, Loader
from benchbench._engine.plan import unreadable
from benchbench._engine.progress import Advance
from benchbench._engine.ranks import Ranks
from benchbench._engine.runner import explaining_lack_of_memory
from benchbench._engine.transfer import Uploader
from benchbench._engine.tuning import threads_for
from benchbench._engine.views import views_of
from benchbench._errors import BenchbenchError, log
from benchbench._options import Options

# Handing a few images from thread to thread costs about as much as decoding them.
_FEWEST_LOADED = 32


@dataclass(frozen=True)
class Machinery:
    """What every benchmark of a command runs on."""

    options: Options
    device: torch.device
    loader: Loader
    ranks: Ranks
    batch_size: int


def infer(
    machinery: Machinery, jobs: Sequence[Job], advance: Advance, items: Iterable[Item], *, is_compressed: bool
) -> None:
    """Records the rows that each job lacks of these items, and notes those that cannot be read."""
    loader, benchmark = machinery.loader, jobs[0].benchmark
    by_framing: dict[tuple[str, ...], list[int]] = {}
    for number, job in enumerate(jobs):
        by_framing.setdefault(tuple(map(str, job.framing.values())), []).append(number)
    groups = list(by_framing.values())
    framings = [jobs[group[0]].framing for group in groups]
    size = machinery.batch_size * (
        1 if isinstance(benchmark, Derived) else -(-_FEWEST_LOADED // machinery.batch_size)
    )
    upload, has_advised = Uploader(machinery.device), False
    with ExitStack() as stack:
        if machinery.device.type == "cpu":
            stack.enter_context(keeping_freed_memory())
            stack.enter_context(at_most_threads(threads_for([job.model for job in jobs])))
        stack.enter_context(explaining_lack_of_memory(machinery.device))
        for job in jobs:
            stack.enter_context(job.scorer.runner.active())
        try:
            for batch in stack.enter_context(closing(loader.batches(items, framings, size))):
                machinery.ranks.check()
                _show(batch, jobs, groups, upload, advance)
                _skip_or_stop(batch, jobs, machinery.options, advance)
                if not has_advised and (
                    advice := loader.waiting.advice(
                        loader.workers, usable_cores(), is_compressed=is_compressed
                    )
                ):
                    log.warning("%s: %s", benchmark.name, advice)
                    has_advised = True
            for job in jobs:
                job.scorer.finish()
        except BaseException as error:
            _keep_finished_work(jobs, is_urgent=not isinstance(error, BenchbenchError))
            raise
    for job in jobs:
        job.recorder.save()


def _show(
    batch: Batch, jobs: Sequence[Job], groups: list[list[int]], upload: Uploader, advance: Advance
) -> None:
    for framing, group in enumerate(groups if batch.items else ()):
        for number, view in views_of(jobs[group[0]].benchmark, batch, upload(batch, framing), group):
            jobs[number].scorer.show(view)
            advance(len(view.rows))


def _skip_or_stop(batch: Batch, jobs: Sequence[Job], options: Options, advance: Advance) -> None:
    for item, reason in batch.unreadable:
        if not options.data.skip_unreadable:
            raise unreadable(item.locate(), reason)
        for job, conditions in zip(jobs, item.wanted or [[item.condition]] * len(jobs), strict=True):
            if conditions:
                job.skip(item, reason)
                advance(len(conditions))


def _keep_finished_work(jobs: Sequence[Job], *, is_urgent: bool) -> None:
    """A second failure must not hide the first."""
    for job in jobs:
        if not is_urgent:
            with suppress(Exception):
                job.scorer.finish()
        with suppress(Exception):
            job.scorer.settle()
        with suppress(Exception):
            job.recorder.save()
