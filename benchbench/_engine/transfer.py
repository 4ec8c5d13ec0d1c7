"""Batches to the device and results back, with a GPU never left to wait for either."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._engine.loader import Batch
from benchbench._errors import BenchbenchError, describe
from benchbench._perturb.transfer import to_device


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Batch, framing: int) -> Tensor:
        encoded = {row: file for (array, row), file in batch.decoded.encoded.items() if array == framing}
        if len(encoded) == len(batch.items):
            return self._decoded(batch, encoded)
        pixels = self._copied(batch.pixels[framing])
        if encoded:
            pixels.index_copy_(
                0, to_device(np.array(list(encoded)), self._device), self._decoded(batch, encoded)
            )
        return pixels

    def _copied(self, pinned: Tensor) -> Tensor:
        """On a stream of its own, so that it runs while the batches before it are still being computed."""
        if self._stream is None:
            return pinned.to(self._device)
        with torch.cuda.stream(self._stream):
            pixels = pinned.to(self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        # Else its memory could go to the next copy while the model still reads it.
        pixels.record_stream(computing)
        return pixels

    def _decoded(self, batch: Batch, encoded: Mapping[int, bytes]) -> Tensor:
        from torchvision.io import ImageReadMode, decode_jpeg

        files = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in encoded.values()]
        if self._stream is not None:
            # The decoder writes on a stream of its own, into memory that queued work may have just freed.
            torch.cuda.current_stream(self._device).synchronize()
        try:
            images = decode_jpeg(files, ImageReadMode.RGB, self._device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise BenchbenchError(
                f"nvJPEG cannot decode the batch that starts at {batch.items[0].locate()} "
                f"({describe(error)}). Leave --decoder out."
            ) from None
        return torch.stack([image.permute(1, 2, 0) for image in images])


class Download:
    """Columns on their way to the host."""

    def __init__(self, columns: Mapping[str, Tensor], device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self._columns = {name: column.to("cpu", non_blocking=is_cuda) for name, column in columns.items()}
        self._arrival = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def arrived(self) -> dict[str, NDArray[Any]]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return {name: column.numpy() for name, column in self._columns.items()}
