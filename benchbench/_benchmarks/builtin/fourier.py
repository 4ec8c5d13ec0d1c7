"""The Fourier heatmap of Yin et al. (2019): the error under noise of one frequency at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import PixelScaleBenchmark
from benchbench._benchmarks.display import DetailTable, Heatmap, Plot, Row, condition_row, error_of
from benchbench._benchmarks.geometry import STANDARD_SIZE
from benchbench._core.errors import BenchbenchError
from benchbench._core.sizes import Size, equal_side, sides
from benchbench._options import Count
from benchbench._results.schema import BenchmarkResult

if TYPE_CHECKING:
    from torch import Tensor

# The paper's L2 norms of the noise in each channel, by image size, for pixels in 0..1.
_EPS = {STANDARD_SIZE: 15.7, 32: 4.0}
_DEFAULT_GRID = 15
_EVERY_CELL_UP_TO = 32
_WORST_CELLS = 5


def _count_or_all(value: Any) -> Any:
    if str(value).lower() != "all" and not (str(value).isdecimal() and int(value) > 0):
        raise ValueError("give the number of cells on a side, or all")
    return int(value) if str(value).isdecimal() else "all"


class Fourier(PixelScaleBenchmark):
    """Noise with one condition for each cell of a grid of frequencies, which count cycles per image."""

    name, title = "fourier", "Fourier heatmap"
    metrics = Benchmark.metrics
    resembles = "noise"

    @dataclass(frozen=True)
    class Settings:
        """The heatmap's grid and noise, which the --fourier flags set."""

        grid: Annotated[int | Literal["all"], BeforeValidator(_count_or_all)] | None = None
        """Cells on each side of the heatmap, or all. Default: 15; all within a window or up to 32 px."""
        window: Count | None = None
        """Map only the central N x N frequencies. Default: the whole spectrum."""
        eps: Annotated[FiniteFloat, Field(gt=0)] | None = None
        """L2 norm of the noise in each channel. Default: 15.7 at 224 px, 4.0 at 32 px."""
        images: Count = 1000
        """Most images for the heatmap. Default: 1,000."""

    def resolve(self, size: Size, seed: int) -> Mapping[str, object]:
        # In proportion to the side, the noise keeps its strength per pixel.
        side = equal_side(size)
        usual = _EPS.get(side) or round(_EPS[STANDARD_SIZE] * side / STANDARD_SIZE, 4)
        frequencies = _frequencies(min(sides(size)), self.settings.grid, self.settings.window)
        return {"seed": seed, "eps": self.settings.eps or usual, "frequencies": frequencies}

    def _cell_behind(self) -> dict[tuple[int, int], tuple[int, int]]:
        """A cell and its mirror are one real image, so only the first of the two runs."""
        frequencies = self.perturbation.frequencies or ()
        down, across = (
            {frequency: frequency if 2 * frequency == -side else -frequency for frequency in frequencies}
            for side in sides(self.perturbation.size or 0)
        )
        return {(u, v): min((u, v), (down[u], across[v])) for u in frequencies for v in frequencies}

    def list_conditions(self) -> list[Condition]:
        return [Condition(u=u, v=v) for u, v in sorted(set(self._cell_behind().values()))]

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        from benchbench._core.device import to_unit_floats
        from benchbench._perturb.frequency import add_fourier_noise

        u, v, eps = condition.u or 0, condition.v or 0, self.perturbation.eps or 0.0
        return add_fourier_noise(to_unit_floats(pixels, channels_last=True), u, v, eps, seeds)

    def table(self, result: BenchmarkResult) -> DetailTable:
        worst = sorted(result.conditions, key=lambda item: item.correct / item.images)[:_WORST_CELLS]
        note = "Each cell stands for its mirror too. Picking the worst of many overstates their errors."
        rows = [([f"{item.u}, {item.v}"], error_of(item)) for item in worst]
        return DetailTable(", worst cells", ["u, v", "Error"], rows, [note])

    def plot(self, result: BenchmarkResult) -> Plot:
        ran = {(item.u, item.v): condition_row(item, "error") for item in result.conditions}
        behind = self._cell_behind()
        rows: list[Row] = [{"u": u, "v": v, **ran[cell]} for (u, v), cell in behind.items()]
        return Heatmap(rows, "Fourier heatmaps", behind)


def _frequencies(size: int, grid: int | str | None, window: int | None) -> list[int]:
    """Return evenly spaced frequencies among the lowest ones, with zero among them."""
    span = window or size
    if span > size:
        raise BenchbenchError(
            f"--fourier-window {window} is wider than the {size} frequencies of a {size} px image. Lower it."
        )
    if not isinstance(grid, int):
        grid = span if grid or window or size <= _EVERY_CELL_UP_TO else _DEFAULT_GRID
    if grid > span:
        raise BenchbenchError(
            f"--fourier-grid {grid} is finer than the {span} frequencies that it spans. "
            "Lower it, or write --fourier-grid all."
        )
    return [round(step * span / grid) for step in range(-(grid // 2), (grid + 1) // 2)]
