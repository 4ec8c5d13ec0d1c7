"""Which frequencies the Fourier heatmap and the low-pass curve visit. They count cycles per image."""

from collections.abc import Sequence

from benchbench._benchmarks.geometry import STANDARD_SIZE

# Yin et al. 2019: the noise's L2 norm in each channel, for pixels in 0..1.
_EPS = {STANDARD_SIZE: 15.7, 32: 4.0}
_RADII = range(20, 61, 5)


def default_eps(size: int) -> float:
    """In proportion to the side, which keeps its strength per pixel."""
    return _EPS.get(size) or round(_EPS[STANDARD_SIZE] * size / STANDARD_SIZE, 4)


def default_radii(size: int) -> list[float]:
    return sorted({round(radius * size / STANDARD_SIZE, 2) for radius in _RADII})


def grid_frequencies(cells: int, span: int) -> list[int]:
    """`cells` evenly spaced ones of the `span` lowest, zero among them."""
    return [round(step * span / cells) for step in range(-(cells // 2), (cells + 1) // 2)]


def first_of_pair(u: int, v: int, size: int) -> tuple[int, int]:
    """A cell and its mirror are one real image. This is the one that comes first, row by row."""

    def mirrored(frequency: int) -> int:
        return frequency if 2 * frequency == -size else -frequency

    return min((u, v), (mirrored(u), mirrored(v)))


def distinct_cells(frequencies: Sequence[int], size: int) -> list[tuple[int, int]]:
    return sorted({first_of_pair(u, v, size) for u in frequencies for v in frequencies})
