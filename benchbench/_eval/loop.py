"""The evaluation loop, which runs several models over the rows that they still lack."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from benchbench._benchmarks.geometry import Geometry
from benchbench._core.device import at_most_threads, keeping_freed_memory
from benchbench._core.errors import BenchbenchError
from benchbench._core.progress import Advance, progress
from benchbench._core.ranks import Ranks
from benchbench._core.temporary import collecting_new_objects_only
from benchbench._data.decode.batches import File
from benchbench._data.plan import unreadable
from benchbench._eval.device_model import explaining_lack_of_memory
from benchbench._eval.inputs import Files, Request
from benchbench._eval.job import BenchmarkJob, Evaluator, Job, ModelInput, lacking_rows
from benchbench._eval.loader import Batch, Loader, WaitMonitor, in_pieces
from benchbench._eval.prepare.dry_run import state_sums
from benchbench._eval.recheck import Recheck
from benchbench._eval.tuning import threads_for
from benchbench._options import Options


@dataclass(frozen=True)
class EvalContext:
    """What all the jobs of one pass over the files run on."""

    options: Options
    device: torch.device
    loader: Loader
    ranks: Ranks
    batch_size: int


class _Feed(NamedTuple):
    """A job, what answers its images, and its view: the geometries in which it needs the files decoded."""

    job: Job
    evaluator: Evaluator
    view: int


class _Piece(NamedTuple):
    """Some files that are decoded together."""

    positions: NDArray[np.int32]
    views: list[int]
    """Those that any of the files is needed in."""


def run_jobs(context: EvalContext, jobs: Sequence[BenchmarkJob]) -> None:
    """Compute this rank's share of the rows that the jobs lack, and write each job's file.

    The jobs are of one data set, or of benchmarks that are computed from one. Each file is decoded once.
    """
    ranks, is_quiet = context.ranks, context.options.run.quiet
    suffix = f" (the first of {ranks.count} ranks)" if ranks.count > 1 else ""
    with ThreadPoolExecutor(1, "benchbench-writer") as writing:
        files, plans = jobs[0].evaluator.schedule(jobs, ranks, context.batch_size)
        for job, plan in zip(jobs, plans, strict=True):
            job.start(plan, writing)
        del plans, plan
        names = list(dict.fromkeys(job.benchmark.name for job in jobs))
        busy = [name for name in names if lacking_rows(job for job in jobs if job.benchmark.name == name)]
        for together in (*([name] for name in names if name not in busy), *[busy] * bool(busy)):
            own = [job for job in jobs if job.benchmark.name in together]
            reused = sum(job.reused for job in own)
            with progress(", ".join(together) + suffix, lacking_rows(own), reused, quiet=is_quiet) as advance:
                _compute(context, files, own, advance)
        for job in jobs:
            job.settle()
        if rows := lacking_rows(jobs):
            # The threshold for near ties has widened, or the audit has failed.
            title = f"{', '.join(names)}, without speed-ups{suffix}"
            with progress(title, rows, 0, quiet=is_quiet) as advance:
                _compute(context, files, jobs, advance)
    del files
    for job in jobs:
        job.commit()


def has_other_answers(context: EvalContext, recheck: Recheck) -> bool:
    """Return whether the untouched model fails to give a sample of its stored rows."""
    files, [plan] = recheck.evaluator.schedule([recheck], context.ranks, context.batch_size)
    recheck.start(plan)
    _compute(context, files, [recheck], lambda _: None)
    return recheck.has_failed()


def _compute(context: EvalContext, files: Files, jobs: Sequence[Job], advance: Advance) -> None:
    """Decode each needed file once for all the jobs, record their rows, and note unreadable files."""
    if not (jobs := [job for job in jobs if job.lacking.any()]):
        return
    # Geometries with one key give the same pixels.
    keys = {job: tuple(geometry.key for geometry in job.inputs.decoded_as) for job in jobs}
    views = {key: job.inputs.decoded_as for job, key in keys.items()}
    with ExitStack() as stack:
        if context.device.type == "cpu":
            stack.enter_context(keeping_freed_memory())
            stack.enter_context(at_most_threads(threads_for([job.tuner.info for job in jobs])))
        stack.enter_context(collecting_new_objects_only())
        stack.enter_context(explaining_lack_of_memory(context.device))
        feeds = []
        for tuner in dict.fromkeys(job.tuner for job in jobs):
            own = [job for job in jobs if job.tuner is tuner]
            for job, evaluator in zip(own, own[0].evaluator.start(own, stack, len(jobs)), strict=True):
                feeds.append(_Feed(job, evaluator, [*views].index(keys[job])))
        batches = stack.enter_context(closing(_batches(context, files, feeds, [*views.values()])))
        before = {job.tuner: state_sums(job.model.classifier) for job in jobs}
        waits = WaitMonitor(jobs[0].benchmark.name, context.loader.workers)
        try:
            for batch in batches:
                context.ranks.check()
                _take(batch, files, feeds, advance)
                waits.add(batch.waited, batch.decoded)
            for feed in feeds:
                feed.evaluator.finish()
        except BaseException as error:
            _keep_finished_work(feeds, is_urgent=not isinstance(error, BenchbenchError))
            raise
        adapted = [job for job in jobs if state_sums(job.model.classifier) != before[job.tuner]]
    for job in jobs:
        job.save(has_adapted=job in adapted)
    for job in adapted:
        job.note_adapting()


def _batches(
    context: EvalContext, files: Files, feeds: Sequence[_Feed], views: Sequence[Sequence[Geometry]]
) -> Generator[Batch[_Piece], None, None]:
    """Return the files that any job lacks a row of, decoded. A view has a geometry for each condition."""
    is_needed = np.zeros((len(views), len(files.key)), bool)
    for job, _, view in feeds:
        is_needed[view, job.plan.file[job.lacking]] = True
    positions = np.flatnonzero(is_needed.any(0)).astype(np.int32)
    size = feeds[0].job.inputs.piece_size(len(positions), context.batch_size, context.loader.workers)

    def pieces() -> Iterator[tuple[_Piece, list[File]]]:
        for number, reads in enumerate(in_pieces(files.reads(positions), size)):
            own = positions[number * size :][: len(reads)]
            needed = np.flatnonzero(is_needed[:, own].any(1)).tolist()
            codes = files.condition[own].tolist()
            geometries = {code: [views[each][code] for each in needed] for code in set(codes)}
            yield _Piece(own, needed), list(zip(reads, map(geometries.__getitem__, codes), strict=True))

    examples = [view[0] for view in views]
    return context.loader.batches(
        pieces(), examples, min(size, len(positions)), len(positions), context.device
    )


def _take(batch: Batch[_Piece], files: Files, feeds: Sequence[_Feed], advance: Advance) -> None:
    """Give each job its rows of a batch. Stop at a file that cannot be scored, unless it may be skipped."""
    positions, decoded = batch.about.positions, batch.decoded
    if decoded.unfit:
        place, unfit = decoded.unfit
        raise unfit.at(files.locate(positions[place])) from unfit.__cause__
    _feed(batch, feeds, advance)
    for place, reason in sorted(decoded.unreadable.items()):
        if not feeds[0].job.may_skip:
            raise unreadable(files.locate(positions[place]), reason)
        for job, _, _ in feeds:
            if len(slots := job.lacking_between(positions[place], positions[place])):
                job.skip(slots[0], reason)
                advance(len(slots))


def _feed(batch: Batch[_Piece], feeds: Sequence[_Feed], advance: Advance) -> None:
    """Give each evaluator the images that its job lacks. Jobs that see the same pixels ask together."""
    (positions, views), decoded = batch.about, batch.decoded
    sharing: dict[tuple[str, int], list[Request]] = {}
    for number, (job, _, view) in enumerate(feeds):
        slots = job.lacking_between(positions[0], positions[-1])
        places = positions.searchsorted(job.plan.file[slots])
        if decoded.unreadable:
            is_readable = ~np.isin(places, list(decoded.unreadable))
            slots, places = slots[is_readable], places[is_readable]
        if len(slots):
            request = Request(number, job.inputs, job.plan, slots, places)
            sharing.setdefault((job.benchmark.name, view), []).append(request)
    for (_, view), requests in sharing.items():
        for request, pixels in requests[0].inputs.serve(requests, batch.pixels[views.index(view)]):
            job, evaluator, _ = feeds[request.job]
            evaluator.add(ModelInput(job.keys(request.slots, decoded.facts[request.places]), pixels))
            advance(len(request.slots))


def _keep_finished_work(feeds: Sequence[_Feed], *, is_urgent: bool) -> None:
    """Save what was computed, without letting a second failure hide the first."""
    for job, evaluator, _ in feeds:
        if not is_urgent:
            with suppress(Exception):
                evaluator.finish()
        with suppress(Exception):
            evaluator.flush()
        with suppress(Exception):
            job.save()
