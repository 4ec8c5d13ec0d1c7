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
from benchbench._core.errors import BenchbenchError
from benchbench._core.garbage import collecting_new_objects_only
from benchbench._core.progress import Advance, progress
from benchbench._core.runtime.cpu import keeping_freed_memory
from benchbench._core.runtime.device import at_most_threads, cudnn_autotuning
from benchbench._core.runtime.distributed import Ranks
from benchbench._data.decode.batches import File
from benchbench._data.plan import unreadable
from benchbench._eval.attacker import Attacker
from benchbench._eval.inference.device_model import explaining_lack_of_memory
from benchbench._eval.inference.runner import Runner
from benchbench._eval.inference.speedups import Speedups
from benchbench._eval.inference.tuning import Choice, threads_for
from benchbench._eval.inputs import Feed, decoded_as, feed
from benchbench._eval.job import BenchmarkJob
from benchbench._eval.loader import Batch, Loader, in_pieces
from benchbench._eval.predictor import Predictor
from benchbench._eval.prepare.probe import state_sums
from benchbench._eval.schedule import Files, RowPlan, schedule_computed, schedule_files
from benchbench._eval.stalls import StallMonitor
from benchbench._options import Options

# Handing a few images to a worker costs about as much as decoding them, and many delay the first batch.
_PIECES = (32, 256)
_PIECES_PER_WORKER = 16


@dataclass(frozen=True)
class EvalContext:
    """What all the jobs of one pass over the files run on."""

    options: Options
    device: torch.device
    loader: Loader
    ranks: Ranks
    batch_size: int


class _Piece(NamedTuple):
    """Some files that are decoded together."""

    positions: NDArray[np.int32]
    framings: list[int]
    """Those that any of the files is needed in."""


def run_jobs(context: EvalContext, jobs: Sequence[BenchmarkJob]) -> None:
    """Compute this rank's share of the rows that the jobs lack, and write each job's file.

    The jobs are of one data set, or of benchmarks that are computed from one. Each file is decoded once.
    """
    ranks, is_quiet = context.ranks, context.options.run.quiet
    suffix = f" (the first of {ranks.count} ranks)" if ranks.count > 1 else ""
    with ThreadPoolExecutor(1, "benchbench-writer") as writing:
        files, plans = _schedule(context, jobs)
        for job, plan in zip(jobs, plans, strict=True):
            job.start(plan, writing)
        del plans, plan
        names = list(dict.fromkeys(job.benchmark.name for job in jobs))
        busy = [name for name in names if _lacking(_of(jobs, [name]))]
        for together in (*([name] for name in names if name not in busy), *[busy] * bool(busy)):
            own = _of(jobs, together)
            reused = sum(job.reused for job in own)
            with progress(", ".join(together) + suffix, _lacking(own), reused, quiet=is_quiet) as advance:
                _compute(context, files, own, advance)
        for job in jobs:
            job.settle()
        if rows := _lacking(jobs):
            # The threshold for near ties has widened, or the audit has failed.
            with progress(
                f"{', '.join(names)}, without speed-ups{suffix}", rows, 0, quiet=is_quiet
            ) as advance:
                _compute(context, files, jobs, advance)
    del files
    for job in jobs:
        job.commit()


def has_other_answers(context: EvalContext, job: BenchmarkJob, precision: str) -> bool:
    """Return whether the untouched model fails to give a sample of a job's stored rows."""
    with ThreadPoolExecutor(1) as writing:
        files, [plan] = _schedule(context, [job])
        recheck = job.start_recheck(plan, writing, precision)
        _compute(context, files, [job], lambda _: None)
    return recheck.has_failed()


def _schedule(context: EvalContext, jobs: Sequence[BenchmarkJob]) -> tuple[Files, list[RowPlan]]:
    ranks, size, shuffles = context.ranks, context.batch_size, jobs[0].shuffles
    if computed := [(job.benchmark, job.image_index, job.sources) for job in jobs if job.sources]:
        return schedule_computed(computed, ranks, size, shuffles=shuffles)
    files, plan = schedule_files(jobs[0].image_index, ranks, size, shuffles=shuffles)
    return files, [plan] * len(jobs)


def _of(jobs: Sequence[BenchmarkJob], names: Sequence[str]) -> list[BenchmarkJob]:
    return [job for job in jobs if job.benchmark.name in names]


def _lacking(jobs: Sequence[BenchmarkJob]) -> int:
    return sum(int(np.count_nonzero(job.lacking)) for job in jobs)


def _compute(context: EvalContext, files: Files, jobs: Sequence[BenchmarkJob], advance: Advance) -> None:
    """Decode each needed file once for all the jobs, record their rows, and note unreadable files."""
    if not (jobs := [job for job in jobs if job.lacking.any()]):
        return
    # Geometries with one key give the same pixels.
    keys = {job: tuple(geometry.key for geometry in decoded_as(job)) for job in jobs}
    framings = {key: decoded_as(job) for job, key in keys.items()}
    with ExitStack() as stack:
        if context.device.type == "cpu":
            stack.enter_context(keeping_freed_memory())
            stack.enter_context(at_most_threads(threads_for([job.model for job in jobs])))
        stack.enter_context(collecting_new_objects_only())
        stack.enter_context(explaining_lack_of_memory(context.device))
        feeds = [
            Feed(job, predictor, [*framings].index(keys[job])) for job, predictor in _predictors(jobs, stack)
        ]
        batches = stack.enter_context(closing(_batches(context, files, feeds, [*framings.values()])))
        before = {job.tuner: state_sums(job.device_model.classifier) for job in jobs}
        stalls = StallMonitor(jobs[0].benchmark.name, context.loader.workers)
        try:
            for batch in batches:
                context.ranks.check()
                _take(batch, files, feeds, context.options, advance)
                stalls.add(batch.waited, batch.decoded)
            for _, predictor, _ in feeds:
                predictor.finish()
        except BaseException as error:
            _keep_finished_work(feeds, is_urgent=not isinstance(error, BenchbenchError))
            raise
        adapted = [job for job in jobs if state_sums(job.device_model.classifier) != before[job.tuner]]
    for job in jobs:
        job.row_writer.save()
    for job in adapted:
        if not job.shuffles:
            job.discard()
    for job in adapted:
        job.note_adapting()


def _batches(
    context: EvalContext, files: Files, feeds: Sequence[Feed], framings: Sequence[Sequence[Geometry]]
) -> Generator[Batch[_Piece], None, None]:
    """Return the files that any job lacks a row of, decoded. A framing has a geometry for each condition."""
    is_needed = np.zeros((len(framings), len(files.key)), bool)
    for job, _, framing in feeds:
        is_needed[framing, job.plan.file[job.lacking]] = True
    positions = np.flatnonzero(is_needed.any(0)).astype(np.int32)
    size = context.batch_size if feeds[0].job.sources else _piece_size(context, len(positions))

    def pieces() -> Iterator[tuple[_Piece, list[File]]]:
        for number, reads in enumerate(in_pieces(files.reads(positions), size)):
            own = positions[number * size :][: len(reads)]
            needed = np.flatnonzero(is_needed[:, own].any(1)).tolist()
            codes = files.condition[own].tolist()
            geometries = {code: [framings[each][code] for each in needed] for code in set(codes)}
            yield _Piece(own, needed), list(zip(reads, map(geometries.__getitem__, codes), strict=True))

    examples = [framing[0] for framing in framings]
    return context.loader.batches(
        pieces(), examples, min(size, len(positions)), len(positions), context.device
    )


def _piece_size(context: EvalContext, files: int) -> int:
    """Return how many files a worker takes at once: whole batches, unless one batch is too many."""
    least, most = _PIECES
    size = min(max(files // (_PIECES_PER_WORKER * max(context.loader.workers, 1)), least), most)
    return min(-(-size // context.batch_size) * context.batch_size, most)


def _predictors(
    jobs: Sequence[BenchmarkJob], stack: ExitStack
) -> list[tuple[BenchmarkJob, Predictor | Attacker]]:
    """Choose each model's speed-ups, and put it on the device until the stack is closed."""
    found: list[tuple[BenchmarkJob, Predictor | Attacker]] = []
    for tuner in dict.fromkeys(job.tuner for job in jobs):
        own = [job for job in jobs if job.tuner is tuner]
        model, rows = own[0].device_model, _lacking(own)
        is_attack = own[0].benchmark.needs_gradients and not own[0].recheck
        choice = Choice(Speedups(), tuner.batch_size)
        if not (own[0].is_settling or own[0].recheck):
            choice = tuner.choose(model, rows, needs_gradients=is_attack)
        if is_long := tuner.is_long() and not is_attack:
            stack.enter_context(cudnn_autotuning(True))
        stack.enter_context(model.active())
        runner = Runner(model, choice.speedups, choice.batch_size, pads=is_long)
        stack.callback(tuner.keep_halved_size, runner, choice.batch_size)
        plain, fast = runner, None
        if choice.speedups:
            plain, fast = Runner(model, Speedups(), tuner.batch_size, pads=is_long), runner
            stack.callback(tuner.keep_halved_size, plain, tuner.batch_size)
        found += [
            (
                job,
                Attacker(job, plain, fast)
                if is_attack
                else Predictor(job, plain, fast, choice.max_rerun_share, len(jobs)),
            )
            for job in own
        ]
    return found


def _take(
    batch: Batch[_Piece], files: Files, feeds: Sequence[Feed], options: Options, advance: Advance
) -> None:
    """Give each job its rows of a batch. Stop at a file that cannot be scored, unless it may be skipped."""
    (positions, framings), decoded = batch.about, batch.decoded
    if decoded.unfit:
        place, unfit = decoded.unfit
        raise unfit.at(files.locate(positions[place])) from unfit.__cause__
    feed(feeds, positions, dict(zip(framings, batch.pixels, strict=True)), decoded, advance)
    for place, reason in sorted(decoded.unreadable.items()):
        # A file that has given a row before must give the one that replaces it.
        if not options.data.skip_unreadable or feeds[0].job.is_settling:
            raise unreadable(files.locate(positions[place]), reason)
        for job, _, _ in feeds:
            if len(slots := job.lacking_between(positions[place], positions[place])):
                job.skip(slots[0], reason)
                advance(len(slots))


def _keep_finished_work(feeds: Sequence[Feed], *, is_urgent: bool) -> None:
    """Save what was computed, without letting a second failure hide the first."""
    for job, predictor, _ in feeds:
        if not is_urgent:
            with suppress(Exception):
                predictor.finish()
        with suppress(Exception):
            predictor.flush()
        with suppress(Exception):
            job.row_writer.save()
