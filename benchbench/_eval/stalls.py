"""Time spent waiting for data, with advice on how to cut it."""

import time

from benchbench._core.notices import warn
from benchbench._core.runtime.cpu import usable_cores
from benchbench._data.decode.batches import Decoded

# Shorter waits are start-up, or too brief to act on.
_TELLING_SECONDS = 20.0
_SHARE = 0.25


class StallMonitor:
    """A measure of how long the model has waited for data, which warns once if that is long."""

    def __init__(self, benchmark: str, workers: int) -> None:
        self._benchmark, self._workers, self._has_warned = benchmark, workers, False
        self._started = time.perf_counter()
        self._waited = self._reading = self._loading = 0.0

    def add(self, seconds: float, decoded: Decoded) -> None:
        """Record the wait for one batch, and the time that its worker spent reading and decoding."""
        self._waited += seconds
        self._reading += decoded.read_seconds
        self._loading += decoded.seconds
        if not self._has_warned and (advice := self._advice(self._workers, usable_cores())):
            warn(advice, self._benchmark)
            self._has_warned = True

    def _advice(self, workers: int, cores: int) -> str | None:
        """Return a message that names the bottleneck and a remedy, or None if the waits are short."""
        share = self._waited / (time.perf_counter() - self._started)
        if self._waited <= _TELLING_SECONDS or share <= _SHARE:
            return None
        if self._reading > self._loading / 2:
            cure = f"Reading is slow. Copy the files to a local disk, or try --workers {max(2 * workers, 4)}."
        elif workers < cores:
            cure = f"Decoding is slow, and cores are free. Try --workers {cores}."
        else:
            cure = "Decoding takes every core. Use more cores, or give one command several models."
        return f"The model waits for data {share:.0%} of the time. {cure}"
