"""Random numbers that depend only on each image's seed, and are the same on any device.

A GPU computes NumPy's PCG64 itself. That generator steps a 128-bit state by `state * A + increment`. After n
steps that is `state * A^n + increment * (1 + A + ... + A^(n-1))`, so every word of every stream comes from
one matrix product of seeds and a table. It multiplies 32-bit digits by 16-bit ones, which keeps each sum
under 2^52 and so exact in float64. It costs more on cards with slow float64, as does the DCT in jpeg.py.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from benchbench._core.device import to_device
from benchbench._perturb.corruptions.planes import is_gpu, look_up

LEVELS = 1 << 16

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 1 << 128
# SeedSequence's constants. Each hash has a first key, and a factor that gives the next.
_POOL_HASH, _OUTPUT_HASH = (0x43B0D7E5, 0x931E8875), (0x8B51F9DD, 0x58F38DED)
_MIX_OWN, _MIX_OTHER = np.uint32(0xCA01F9DD), np.uint32(0x4973F715)


class RandomStreams:
    """One random stream per image. Each draw continues the streams, and has the images on its first axis.

    Only PCG64's raw bits are used: NumPy keeps those fixed between releases, but not its distributions, and
    torch's generators differ between devices. A GPU computes the bits itself. On a CPU, NumPy is faster.
    """

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self._seeds, self._device = seeds, device
        self._position = 0
        self._digits: NDArray[np.float64] | None = None
        self._generators: list[np.random.PCG64] = []

    def fractions(self, *shape: int) -> NDArray[np.float64]:
        """Return uniform numbers in [0, 1) on the host, for the few that set an angle or a position."""
        bits = self._words(math.prod(shape), torch.device("cpu")).numpy().view(np.uint64)
        return (bits >> np.uint64(11)).reshape((-1, *shape)) * 2.0**-53

    def levels(self, *shape: int) -> Tensor:
        """Return uniform int32 numbers from 0 to LEVELS - 1."""
        count = math.prod(shape)
        quarters = self._words(-(-count // 4), self._device).view(torch.int16)[:, :count]
        return quarters.int().bitwise_and_(LEVELS - 1).view(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """Return uniform numbers in (-1, 1)."""
        return self.levels(*shape).float().sub_((LEVELS - 1) / 2).mul_(2 / LEVELS)

    def normal(self, *shape: int) -> Tensor:
        """Return standard normal numbers, from a table of LEVELS quantiles."""
        return look_up(_normal_quantiles(self._device), self.levels(*shape))

    def _words(self, count: int, device: torch.device) -> Tensor:
        if not is_gpu(self._device):
            self._generators = self._generators or [np.random.PCG64(int(seed)) for seed in self._seeds]
            return torch.from_numpy(
                np.stack([each.random_raw(count) for each in self._generators]).view("i8")
            )
        if self._digits is None:
            self._digits = seed_digits(self._seeds)
        start, self._position = self._position, self._position + count
        return words(self._digits, start, count, device)


@cache
def _normal_quantiles(device: torch.device) -> Tensor:
    """Return the table from which Gaussian noise is drawn. Its size cuts the tails off at 4.3 sigma."""
    return to_device(ndtri((np.arange(LEVELS) + 0.5) / LEVELS).astype(np.float32), device)


def seed_digits(seeds: Sequence[int]) -> NDArray[np.float64]:
    """Return the streams of N seeds below 2^64, as the 4 x N x 16 array that `words` takes.

    Entry [j, n, i] is the j-th 32-bit digit of the initial state times 2^(16 i). From i = 8 the same follows
    for the increment.
    """
    state_high, state_low, high, low = _seed_sequence(seeds).T
    one = np.uint64(1)
    numbers = np.stack([state_low, state_high, low << one | one, high << one | low >> np.uint64(63)], axis=1)
    halves = np.zeros((len(seeds), 2, 16))
    halves[..., 8:] = numbers.astype("<u8").view("<u2").reshape(-1, 2, 8)
    digits = halves[..., :-1] + halves[..., 1:] * 65536
    return np.stack([digits[..., 2 * j + 8 : 2 * j : -1].reshape(-1, 16) for j in range(4)])


def words(digits: NDArray[np.float64], start: int, count: int, device: torch.device) -> Tensor:
    """Return words `start` to `start + count` of each stream, as N x count int64 with their bits."""
    sums = (to_device(digits.reshape(-1, 16), device) @ _jumps(start, count, device)).long()
    first, second, third, fourth = sums.view(4, -1, count)
    low = first.add(second, alpha=1 << 32)
    carry = first.bitwise_right_shift_(32).add_(second).bitwise_right_shift_(32)
    high = carry.add_(third).add_(fourth, alpha=1 << 32)
    return _rotated_right(low.bitwise_xor_(high), high.bitwise_right_shift_(58).bitwise_and_(63))


def _rotated_right(values: Tensor, places: Tensor) -> Tensor:
    # A signed shift fills the top with ones, which the added 1 cancels. No shift may be by 64.
    wrapped = (values + (values < 0)).bitwise_left_shift_(places ^ 63)
    return values.bitwise_right_shift_(places).add_(wrapped, alpha=2)


@lru_cache(maxsize=32)
def _jumps(start: int, count: int, device: torch.device) -> Tensor:
    """Return each word's factors of the initial state and of the increment, as 16 x count 16-bit digits."""
    # Seeding adds the increment and steps once, and each word is taken after a step of its own.
    power = pow(_MULTIPLIER, start + 2, _MODULUS)
    series = (pow(_MULTIPLIER, start + 3, _MODULUS * (_MULTIPLIER - 1)) - 1) // (_MULTIPLIER - 1)
    table = bytearray()
    for _ in range(count):
        table += power.to_bytes(16, "little") + series.to_bytes(16, "little")
        power = power * _MULTIPLIER % _MODULUS
        series = (series + power) % _MODULUS
    return to_device(np.frombuffer(table, "<u2").reshape(count, 16).T.astype(np.float64, order="C"), device)


def _seed_sequence(seeds: Sequence[int]) -> NDArray[np.uint64]:
    """Return `SeedSequence(seed).generate_state(4, uint64)` of each seed."""
    pool = np.zeros((4, len(seeds)), np.uint32)
    pool[:2] = np.array(seeds, "<u8").view("<u4").reshape(-1, 2).T
    keys = _keys(*_POOL_HASH)
    pool = _hashed(pool, keys[:5])
    for source in range(4):
        others = np.arange(4) != source
        hashed = _hashed(pool[source], keys[4 + 3 * source : 8 + 3 * source])
        pool[others] = _folded(pool[others] * _MIX_OWN - hashed * _MIX_OTHER)
    state = _hashed(np.concatenate([pool, pool]), _keys(*_OUTPUT_HASH)[:9])
    return np.ascontiguousarray(state.T, "<u4").view("<u8")


@cache
def _keys(first: int, factor: int) -> NDArray[np.uint32]:
    return np.array([[first * factor**step % (1 << 32)] for step in range(17)], np.uint32)


def _hashed(values: NDArray[np.uint32], keys: NDArray[np.uint32]) -> NDArray[np.uint32]:
    return _folded((values ^ keys[:-1]) * keys[1:])


def _folded(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    return values ^ (values >> np.uint32(16))
