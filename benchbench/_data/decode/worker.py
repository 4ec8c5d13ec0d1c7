"""A process that decodes into memory which it shares with its parent. It needs Linux."""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

from benchbench._core.errors import BenchbenchError
from benchbench._core.subprocess_channel import Child, channel_to_parent
from benchbench._data.containers.base import portable
from benchbench._data.decode.batches import Decoded, File, Region, decode_into


def mapped(file: int) -> mmap.mmap:
    """Return all of a file as shared memory. Mapping its pages at once saves a fault for each."""
    return mmap.mmap(file, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)


class DecoderProcess:
    """A child that decodes into a file of memory. Any call raises OSError or EOFError if it is gone."""

    def __init__(self, file: int) -> None:
        self._child = Child(__name__, files=[file], environment={"OMP_NUM_THREADS": "1"})
        try:
            self._child.send(file)
            self._child.receive()
        except BaseException:
            self.close()
            raise

    def decode_into(self, regions: Sequence[Region], files: Sequence[File]) -> Decoded:
        """Run `decode_into` in the process."""
        self._child.send((regions, [(portable(read), geometries) for read, geometries in files]))
        answer: Decoded | BenchbenchError = self._child.receive()
        if isinstance(answer, BenchbenchError):
            raise answer
        return answer

    def close(self) -> None:
        """Stop the process."""
        self._child.close(patience=0)


def _serve() -> None:
    parent = channel_to_parent()
    with suppress(EOFError, BrokenPipeError):
        memory = mapped(file := parent.receive())
        parent.send("ready")
        while True:
            regions, files = parent.receive()
            if len(memory) < os.fstat(file).st_size:
                memory = mapped(file)
            try:
                parent.send(decode_into([region.of(memory) for region in regions], files))
            except BenchbenchError as error:
                parent.send(error)
    parent.hang_up()


if __name__ == "__main__":
    _serve()
