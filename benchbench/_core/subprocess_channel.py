"""Child processes, and the exchange of messages with them over their standard streams.

multiprocessing is avoided, because it would either fork a process that holds CUDA and threads, or import the
user's script again.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any


class Channel:
    """A pair of pipes for sending and receiving pickled messages."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def send(self, message: object) -> None:
        """Send a message. It raises OSError if the other side is gone."""
        self._outgoing.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        self._outgoing.flush()

    def receive(self) -> Any:
        """Wait for a message and return it. It raises EOFError if the other side is gone."""
        try:
            return pickle.load(self._incoming)
        except (pickle.UnpicklingError, OSError, ValueError) as error:
            raise EOFError from error

    def hang_up(self) -> None:
        """Close the outgoing pipe, so that the other side's `receive` raises EOFError."""
        with suppress(OSError):
            self._outgoing.close()


class Child(Channel):
    """A process that runs `python -m module`, and the channel to it. It inherits the descriptors `files`."""

    def __init__(
        self, module: str, *, files: Sequence[int] = (), environment: Mapping[str, str] = {}
    ) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=files,
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            # Ctrl-C is the parent's to handle.
            start_new_session=True,
        )
        assert self.process.stdin
        assert self.process.stdout
        super().__init__(self.process.stdout, self.process.stdin)

    def close(self, patience: float) -> None:
        """Hang up, wait `patience` seconds for the process to end, and then kill it."""
        self.hang_up()
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._incoming.close()


def channel_to_parent() -> Channel:
    """Return a child's channel to its parent. From then on, what the child prints goes to standard error."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return channel
