"""The low-pass curve: the accuracy that is left when only an image's low frequencies are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, FiniteFloat

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import PixelScaleBenchmark
from benchbench._benchmarks.display import Curve, DetailTable, Plot, Row, condition_row, top1_of
from benchbench._benchmarks.geometry import STANDARD_SIZE
from benchbench._core.sizes import Size, sides
from benchbench._options import Count
from benchbench._results.schema import BenchmarkResult

if TYPE_CHECKING:
    from torch import Tensor

_RADII_AT_STANDARD_SIZE = range(20, 61, 5)


class LowPass(PixelScaleBenchmark):
    """A filter that keeps the frequencies within a radius of zero, with one condition for each radius."""

    name, title = "low-pass", "Low-pass curve"
    metrics = Benchmark.metrics
    resembles = "blur"

    @dataclass(frozen=True)
    class Settings:
        """The curve's radii and images, which the --low-pass flags set."""

        radii: Annotated[tuple[Annotated[FiniteFloat, Field(ge=0)], ...], Field(min_length=1)] | None = None
        """Radii to keep, in cycles per image. Default: 20 to 60 in steps of 5 at 224 px."""
        images: Count = 5000
        """Most images for the low-pass curve. Default: 5,000."""

    def resolve(self, size: Size, seed: int) -> Mapping[str, object]:
        usual = [round(radius * min(sides(size)) / STANDARD_SIZE, 2) for radius in _RADII_AT_STANDARD_SIZE]
        return {"radii": sorted(set(self.settings.radii or usual))}

    def list_conditions(self) -> list[Condition]:
        return [Condition(radius=radius) for radius in self.perturbation.radii or ()]

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        from benchbench._core.device import to_unit_floats
        from benchbench._perturb.frequency import low_pass

        return low_pass(to_unit_floats(pixels), condition.radius or 0.0)

    def table(self, result: BenchmarkResult) -> DetailTable:
        rows = [([f"{item.radius:g}"], top1_of(item)) for item in result.conditions]
        return DetailTable(" by radius", ["Radius", "Top-1"], rows)

    def plot(self, result: BenchmarkResult) -> Plot:
        rows: list[Row] = [
            {"radius": item.radius or 0.0, **condition_row(item, "top1")} for item in result.conditions
        ]
        return Curve(rows, "radius", "Radius kept (cycles per image)", "Low-pass curves")
