"""The backbone's features of the bank, which are computed once and kept in parts."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._benchmarks.geometry import Geometry, Transformed
from benchbench._core.errors import BenchbenchError, log, option
from benchbench._core.progress import Advance, progress
from benchbench._core.ranks import usable_cores
from benchbench._core.text import counted, in_bytes
from benchbench._data.containers.tar_cache import CACHE_VARIABLE, LARGE_BYTES
from benchbench._data.decode.pixels import Pixels
from benchbench._data.plan import unreadable
from benchbench._eval.device_check import check_model
from benchbench._eval.device_model import explaining_lack_of_memory
from benchbench._eval.loader import Loader, in_pieces
from benchbench._eval.prepare.dry_run import DryRun, count_macs, synthetic_images
from benchbench._eval.probes.bank import Bank
from benchbench._eval.probes.cache import Arrays, cached, digest_of, entry, fill_unless_busy
from benchbench._eval.probes.leaks import thumbnails_of
from benchbench._eval.speedups import Runner
from benchbench._eval.tuning import Tuner
from benchbench._options import Options
from benchbench._results.folder import PROBE_TOLERANCE, differing_outputs

# A part is what an interrupted run keeps, and what one rank computes.
_MIN_PART, _MAX_PARTS = 1024, 128
_MAX_WORKERS = 16
_AUDITED = 4


class Features(NamedTuple):
    """The readable images of a bank, sorted by checksum, so that any copy of it gives the same rows."""

    values: Tensor
    labels: Tensor
    thumbnails: Tensor
    digest: str
    """A hash of the images and their labels."""


def backbone_key(dry_run: DryRun, features: str, geometry: Geometry, cache: Path) -> str:
    """Return the cache's key for a backbone and its preprocessing.

    Code may change while the weights stay, so each behaviour on the synthetic images gets a key of its own.
    """
    named = {"arch", "sha256", "code_sha256", "mean", "std", "channels"}
    identity = (
        dry_run.model.description().model_dump(include=named),
        features,
        geometry.key,
        geometry.exif,
    )
    outputs = np.reshape(dry_run.outputs, (2, -1))

    def behaves_alike(key: str) -> bool:
        known = cached(entry(cache, "backbone", key), lambda: {"outputs": outputs})["outputs"]
        return known.shape == outputs.shape and not differing_outputs(known, outputs, PROBE_TOLERANCE).any()

    return next(filter(behaves_alike, (digest_of(identity, version) for version in count())))


def features_of(
    bank: Bank, dry_run: DryRun, geometry: Geometry, key: str, cache: Path, options: Options, *, is_kept: bool
) -> Features:
    """Return the bank's features, after computing the parts that the cache lacks."""
    size, quiet = len(bank.index), options.run.quiet
    step = max(_MIN_PART, -(-size // _MAX_PARTS))
    parts = np.split(np.arange(size), range(step, size, step))
    files = [entry(cache, "features", key, bank.checksums[part]) for part in parts]
    lacking = sum(len(part) for part, file in zip(parts, files, strict=True) if not file.exists())
    needed = 4 * dry_run.width * lacking
    if is_kept and (needed > LARGE_BYTES or not quiet):
        doing = f"Computing the features of {counted(lacking, 'bank image')} once ({in_bytes(needed)}), into"
        log.log(
            logging.WARNING if needed > LARGE_BYTES else logging.INFO,
            f"{doing if lacking else 'Reusing the features in'} {cache}. The folder is safe to delete, and "
            f"{CACHE_VARIABLE} moves it.",
        )
    order = np.lexsort((bank.labels, bank.checksums))
    row_of = torch.from_numpy(order.argsort())
    values, thumbnails, is_read = torch.empty(size, dry_run.width), [], np.ones(size, bool)
    with ExitStack() as stack:
        advance = stack.enter_context(progress("Features", lacking, 0, quiet=quiet or not lacking))
        compute = _Extractor(bank, dry_run, geometry, options, stack, advance).compute
        for part, file in zip(parts, files, strict=True):
            fill_unless_busy(file, partial(compute, part))
        for part, file in zip(parts, files, strict=True):
            found = cached(file, partial(compute, part))
            values[row_of[part]], is_read[part] = torch.from_numpy(found["values"]), found["is_read"]
            thumbnails.append(torch.from_numpy(found["thumbnails"][found["is_read"]]))
    if not is_read.all():
        if not options.data.skip_unreadable or len(np.unique(bank.labels[is_read])) < 2:
            raise unreadable(bank.index.locate(int(is_read.argmin())), "it cannot be decoded")
        values, order = values[is_read[order]], order[is_read[order]]
    labels = bank.labels[order]
    digest = digest_of(bank.checksums[order], labels)
    return Features(values, torch.from_numpy(labels), torch.cat(thumbnails), digest)


class _Extractor:
    """The backbone's passes over the bank, in fp32 whatever the run's precision. It starts on first use."""

    def __init__(
        self,
        bank: Bank,
        dry_run: DryRun,
        geometry: Geometry,
        options: Options,
        stack: ExitStack,
        advance: Advance,
    ) -> None:
        self._index, self._dry_run, self._geometry, self._options = bank.index, dry_run, geometry, options
        self._stack, self._advance = stack, advance
        self._model = replace(dry_run.device_model, precision="fp32", gives_probabilities=False)
        self._has_failed = False

    @cached_property
    def _loader(self) -> Loader:
        run = self._options.run
        usual = min(max(usable_cores() // (run.devices or 1), 1), _MAX_WORKERS)
        return self._stack.enter_context(closing(Loader(usual if run.workers is None else run.workers)))

    @cached_property
    def _runners(self) -> tuple[Runner, Runner | None]:
        model, dry_run, macs = self._model, self._dry_run, count_macs(self._model)
        info = model.classifier.info.model_copy(update={"gmacs": macs and macs / 1e9})
        images: Pixels = synthetic_images(info.input_size)
        if isinstance(self._geometry, Transformed):
            images = images.transpose(0, 3, 1, 2) / np.float32(255)
        is_auditable = dry_run.is_steady and not (dry_run.is_coarse or dry_run.model.graph)
        run = replace(self._options.run, precision="fp32", compile=False)
        tuner = Tuner(model, info, lambda: images, run, is_auditable=is_auditable)
        self._stack.enter_context(explaining_lack_of_memory(model.device))
        if model.device.type != "cpu":
            # A faulty device must not fill the cache. The run checks again, and tells what else it finds.
            check_model(model, images, tuner.batch_size, needs_gradients=False)
        choice = tuner.choose(model, len(self._index))
        return self._stack.enter_context(tuner.runners(model, choice, pads=tuner.is_long()))

    def compute(self, entries: NDArray[np.integer]) -> Arrays:
        """Return the arrays of one part. A few of its images hold any speed-ups to the untouched model."""
        plain, fast = self._runners
        runner = plain if self._has_failed else fast or plain
        size, geometries = runner.batch.size, [self._geometry]
        files = ((item.read, geometries) for item in self._index.items(entries))
        pieces = zip(count(0, size), in_pieces(files, size), strict=False)
        values, is_read = torch.empty(len(entries), self._dry_run.width), np.ones(len(entries), bool)
        thumbnails = []
        with closing(
            self._loader.batches(pieces, geometries, size, len(self._index), self._model.device)
        ) as batches:
            for start, [pixels], decoded, _ in batches:
                if decoded.unfit:
                    raise decoded.unfit[1].at(self._index.locate(entries[start + decoded.unfit[0]]))
                for position, reason in decoded.unreadable.items():
                    if not self._options.data.skip_unreadable:
                        raise unreadable(self._index.locate(entries[start + position]), reason)
                    is_read[start + position], pixels[position] = False, 0
                values[start : start + len(pixels)] = _outputs(runner, pixels)
                if not start and runner is not plain:
                    expected = _outputs(plain, pixels[:_AUDITED])
                    if differing_outputs(values[: len(expected)], expected, PROBE_TOLERANCE).any():
                        break
                thumbnails.append(thumbnails_of(pixels))
                self._advance(len(pixels))
        if not thumbnails:
            self._has_failed = True
            return self.compute(entries)
        if not (is_finite := values.isfinite().all(1).numpy()).all():
            raise BenchbenchError(
                f"{self._model.classifier.name} gives NaN or infinite features for "
                f"{self._index.locate(entries[is_finite.argmin()])}. Check the weights, and {option('mean')} "
                f"and {option('std')}."
            )
        return {"values": values.numpy(), "thumbnails": torch.cat(thumbnails).numpy(), "is_read": is_read}


def _outputs(runner: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """Return the outputs for all the pixels. A runner that lacks memory takes only the first."""
    parts = []
    while len(pixels):
        parts.append(runner(pixels).to("cpu", copy=True))
        pixels = pixels[len(parts[-1]) :]
    return torch.cat(parts)
