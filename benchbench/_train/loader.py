"""Delivery of micro-batches to the device, from DataLoader workers that read and augment the images."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchbench._core.device import to_device
from benchbench._core.errors import BenchbenchError, describe
from benchbench._train.distributed import RankGroup
from benchbench._train.images import RandomAccessImages
from benchbench._train.schedule import Schedule, reseed, seed_at

Views = Callable[[Image.Image], NDArray[np.uint8]]
"""A transform from one image to its views, as uint8 views x height x width x 3."""


class BatchRequest(NamedTuple):
    """A request to a worker for the images at `positions`, augmented with `seed`."""

    positions: NDArray[np.int64]
    seed: int = 0


class MicroBatch(NamedTuple):
    """The part of a batch that one rank runs in one forward and backward pass."""

    images: Tensor
    """Pixels in 0..1. With several views, every image's first view comes before any second view."""
    labels: Tensor
    seed: int


@dataclass(frozen=True)
class _HostBatch:
    """A micro-batch as a worker returns it.

    It holds NumPy arrays, which travel through pipes. Tensors would need shared memory, and containers often
    have little.
    """

    pixels: Any
    labels: Any
    seed: int

    def pin_memory(self) -> "_HostBatch":
        """Return a copy with pinned pixels. The DataLoader calls this when it loads for a GPU."""
        return replace(self, pixels=torch.from_numpy(self.pixels).pin_memory())


class _BatchDataset(Dataset[_HostBatch | BenchbenchError]):
    """A Dataset that takes a `BatchRequest` as its index, and returns a whole micro-batch."""

    def __init__(self, dataset: RandomAccessImages, views: Views) -> None:
        self._dataset, self._views = dataset, views

    def __getitem__(self, request: BatchRequest) -> _HostBatch | BenchbenchError:
        reseed(seed_at(request.seed, "pictures"))
        try:
            views = [self._views(self._dataset.image(position)) for position in request.positions.tolist()]
        except BenchbenchError as error:
            return error  # If it were raised, the DataLoader would wrap its message in a traceback.
        pixels = np.stack(views, axis=1)
        return _HostBatch(
            pixels.reshape(-1, *pixels.shape[2:]), self._dataset.labels[request.positions], request.seed
        )


def _no_collate(loaded: Any) -> Any:
    return loaded


def _leave_process_group(_: int) -> None:
    """Shield a worker from Ctrl-C and torchrun's signals, because the step in progress still needs it."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


@dataclass(frozen=True)
class BatchLoader:
    """A loader that delivers one split's images to this rank's device."""

    dataset: RandomAccessImages
    views: Views
    group: RankGroup
    workers: int

    def micro_batches(self, requests: Iterable[BatchRequest]) -> Generator[MicroBatch, None, None]:
        """Yield one micro-batch for each request, in order."""
        device = self.group.device
        # torch warns of more workers than cores, which is the user's choice.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            loader = DataLoader(
                _BatchDataset(self.dataset, self.views),
                batch_size=None,
                sampler=requests,
                num_workers=self.workers,
                collate_fn=_no_collate,
                pin_memory=device.type == "cuda",
                worker_init_fn=_leave_process_group,
            )
            try:
                arriving = iter(loader)
            except OSError as error:
                raise workers_failed(self.workers, error) from None
        for loaded in arriving:
            if isinstance(loaded, BenchbenchError):
                raise loaded
            pixels, labels = (to_device(item, device) for item in (loaded.pixels, loaded.labels))
            yield MicroBatch(pixels.permute(0, 3, 1, 2).contiguous() / 255, labels, loaded.seed)

    def steps(
        self, schedule: Schedule, first: int, stream: str = ""
    ) -> Generator[list[MicroBatch], None, None]:
        """Yield this rank's micro-batches for each step from `first` on, without end.

        Each `stream` name gives its own shuffling and augmentation.
        """
        micro_batches = self.micro_batches(self._requests(schedule, first, stream))
        try:
            while True:
                yield list(islice(micro_batches, schedule.recipe.accumulate))
        finally:
            micro_batches.close()

    def _requests(self, schedule: Schedule, first: int, stream: str) -> Iterator[BatchRequest]:
        """Yield this rank's requests. Two ranks get the same ones as one rank with accumulate=2."""
        recipe, ranks = schedule.recipe, self.group.ranks
        passes = ranks.count * recipe.accumulate
        first_epoch, skipped = divmod(first, schedule.steps_per_epoch)
        for epoch in count(first_epoch):
            for row, batch in islice(enumerate(schedule.batches(stream, epoch)), skipped, None):
                for part in range(ranks.index, passes, ranks.count):
                    # Strided, so that the repeats of an image fall into different micro-batches.
                    yield BatchRequest(batch[part::passes], seed_at(recipe.seed, stream, epoch, row, part))
            skipped = 0


def workers_failed(workers: int, error: BaseException) -> BenchbenchError:
    """Return the error for workers that could not start, or that died."""
    return BenchbenchError(
        f"Cannot keep the worker processes of --workers {workers} running ({describe(error)}). The machine "
        "may be short of memory, processes or open files (ulimit -n). Run the same command with a lower "
        "--workers; 0 needs none."
    )
