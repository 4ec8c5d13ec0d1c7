"""Noticing that a run waits on its data rather than on its model, and saying what would help."""

import time

from benchbench._data.decoding import Decoded

# Shorter waits are start-up, or too brief to act on.
_STARVED_SECONDS = 3.0
_TELLING_SECONDS = 20.0
_SHARE = 0.25


class Waiting:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._waited = self._reading = self._loading = 0.0

    def add(self, seconds: float, decoded: Decoded) -> None:
        self._waited += seconds
        self._reading += decoded.read_seconds
        self._loading += decoded.seconds

    @property
    def _share(self) -> float:
        return self._waited / (time.perf_counter() - self._started)

    @property
    def is_starved(self) -> bool:
        return self._waited > _STARVED_SECONDS and self._share > _SHARE

    def advice(self, workers: int, cores: int, *, is_compressed: bool) -> str | None:
        if self._waited <= _TELLING_SECONDS or self._share <= _SHARE:
            return None
        elapsed = time.perf_counter() - self._started
        are_workers_idle = self._loading < elapsed * max(workers, 1) / 2
        if is_compressed and are_workers_idle:
            cure = (
                "One core unpacks a compressed archive. Decompress or unpack it, or use `data pack --quick`."
            )
        elif self._reading > self._loading / 2:
            cure = f"Reading is slow. Copy the files to a local disk, or try --workers {max(2 * workers, 4)}."
        elif workers < cores:
            cure = f"Decoding is slow, and cores are free. Try --workers {cores}."
        else:
            cure = "Decoding takes every core. Use more cores, or give one command several models."
        return f"The model waits for data {self._share:.0%} of the time. {cure}"
