"""The checks that a probe's bank holds none of the images that are scored."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from benchbench._benchmarks.source import val_number
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, doubt, note
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.decode.pixels import UnfitImage, to_pixels
from benchbench._data.index import ImageIndex
from benchbench._data.plan import DataPlan, geometry_for
from benchbench._data.shifts import is_more_than_a_few
from benchbench._eval.probes.bank import Bank, give_training_images
from benchbench._options import DataOptions
from benchbench._results.schema import ModelInfo

_FILES_TO_COMPARE, _IMAGES_TO_COMPARE = 10_000, 500
# A copy nearly always wins its own vote, so more of them could move top-1 by a gate's usual tolerance.
_FEW_COPIES, _HARMLESS_SHARE = 2, 0.005
_THUMBNAIL_SIDE = 8
# A copy correlates this well with its original, and is this many times closer to it than to any other image.
# The second condition spares sets whose images all look alike.
_MIN_CORRELATION, _MIN_LEAD = 0.9, 5
_ROUNDING = 1e-3
_THUMBNAILS_AT_ONCE = 1 << 15


def refuse_copies(bank: Bank, data: DataPlan) -> list[Notice]:
    """Raise if the bank holds a real share of scored images, by their bytes or names. Doubt a smaller one."""
    where, notices = bank.index.where, []
    if bank.clean.source.shows_val_images and (
        val := sum(val_number(PurePosixPath(image).name) is not None for image in bank.index.ids)
    ):
        raise BenchbenchError(
            f"The probe's bank, {where}, holds {val:,} of ImageNet's val images, which the benchmarks "
            f"are made from. {give_training_images()}"
        )
    for scored, entries in _samples(data, _FILES_TO_COMPARE):
        checksums = [checksum(content) for _, content in scored.readable(entries)]
        if copies := int(np.isin(checksums, bank.checksums).sum()):
            text = f"{copies:,} of {len(checksums):,} {scored.benchmark.name} images that were compared"
            if _is_real_share(copies, len(checksums), scored, bank):
                raise BenchbenchError(
                    f"The probe's bank, {where}, holds test images: {text} are in it. "
                    + give_training_images()
                )
            text += " are also in the probe's bank."
            is_harmless = copies <= max(_FEW_COPIES, _HARMLESS_SHARE * len(checksums))
            notices.append(note(text) if is_harmless else doubt("probe", f"{text} Remove them from it."))
    return notices


def thumbnails_of(pixels: Tensor) -> Tensor:
    """Return a row of bytes for each image of a batch, which most corruptions hardly change."""
    if pixels.dtype == torch.uint8:
        small = adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2).float(), _THUMBNAIL_SIDE)
    else:
        small = adaptive_avg_pool2d(pixels, _THUMBNAIL_SIDE) * 255
    return small.flatten(1).round().clamp(0, 255).to(torch.uint8).cpu()


def lookalike_doubts(
    bank: Bank, thumbnails: Tensor, data: DataPlan, model: ModelInfo, options: DataOptions
) -> Iterator[Notice]:
    """Yield a doubt for each set of which a real share looks like corrupted or re-encoded bank images."""
    for scored, entries in _samples(data, _IMAGES_TO_COMPARE):
        found = []
        for item in scored.items(np.array(entries)):
            with suppress(OSError, UnreadableImage, UnfitImage):  # The run itself reports these.
                geometry = geometry_for(scored.benchmark, item.condition, model, options)
                found.append(thumbnails_of(torch.tensor(to_pixels(item.read()[0], geometry))[None]))
        copies = _count_lookalikes(torch.cat(found), thumbnails) if found else 0
        if copies and _is_real_share(copies, len(found), scored, bank):
            yield doubt(
                "probe",
                f"The probe's bank seems to hold test images: {copies:,} of {len(found):,} "
                f"{scored.benchmark.name} images that were compared look like copies of its images. "
                f"{give_training_images()}",
            )


def _samples(data: DataPlan, count: int) -> Iterator[tuple[ImageIndex, list[int]]]:
    for scored in {
        found.benchmark.name: found.images_for_trials or found for found in data.values()
    }.values():
        chosen = np.random.default_rng(0).choice(len(scored), min(count, len(scored)), replace=False)
        yield scored, sorted(chosen.tolist())


def _is_real_share(copies: int, compared: int, scored: ImageIndex, bank: Bank) -> bool:
    """Return whether the copies are more than a few of the scored images, or of the bank's."""
    seen = min(1, compared / len(scored.ids))
    return is_more_than_a_few(copies, compared) or is_more_than_a_few(copies, len(bank.index), seen)


def _count_lookalikes(scored: Tensor, bank: Tensor) -> int:
    def patterns(thumbnails: Tensor) -> Tensor:
        channels = thumbnails.float().view(len(thumbnails), 3, -1)
        return normalize((channels - channels.mean(2, keepdim=True)).flatten(1), dim=1)

    queries = patterns(scored)
    closest = [
        (queries @ patterns(part).T).topk(min(2, len(part))).values
        for part in bank.split(_THUMBNAILS_AT_ONCE)
    ]
    first, second = torch.cat(closest, 1).topk(2).values.T
    return int(((first > _MIN_CORRELATION) & (1 - second > _MIN_LEAD * (1 - first) + _ROUNDING)).sum())
