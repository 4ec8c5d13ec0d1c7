"""The perturbations that come with benchbench: generated corruptions, Fourier noise and a low-pass filter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin.data_sets import CORRUPTION_METRICS, ImageNetC
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import STANDARD_SIZE
from benchbench._benchmarks.outputs import Scorer
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.sizes import Size, equal_side, sides
from benchbench._core.text import some_of
from benchbench._manifests import Manifest, Normaliser, read_manifest
from benchbench._options import Count, UserPath
from benchbench._results.folder import ResultRecord
from benchbench._results.schema import Perturbation, Reference

if TYPE_CHECKING:
    from torch import Tensor


# The paper's L2 norms of the noise in each channel, by image size, for pixels in 0..1.
_EPS = {STANDARD_SIZE: 15.7, 32: 4.0}
_DEFAULT_GRID = 15
_EVERY_CELL_UP_TO = 32
_RADII_AT_STANDARD_SIZE = range(20, 61, 5)


@dataclass(frozen=True, kw_only=True)
class PixelScaleBenchmark(ComputedBenchmark):
    """A perturbation whose strength is defined on an image's own pixels, so that enlarging comes after it."""

    keeps_small_images = True

    @property
    def protocol(self) -> int:  # type: ignore[override]
        """Version 1 resized small images first."""
        return 2 if self.perturbation.resized_afterwards else 1


class GeneratedCorruptions(PixelScaleBenchmark):
    """Each clean image under all 19 of ImageNet-C's corruptions, at five severities."""

    name, title = "corruptions", "Generated corruptions"
    metrics = CORRUPTION_METRICS
    scorer = Scorer()

    @dataclass(frozen=True)
    class Settings:
        """The run that normalises the errors, which --reference names."""

        reference: UserPath | None = field(default=None, metadata={"keyword": "reference"})
        """Run whose errors divide CE and mCE in the corruptions benchmark. Default: AlexNet's."""

    @classmethod
    def of(cls, clean: Benchmark, settings: Any = None, perturbation: Perturbation | None = None) -> Self:
        return super().of(clean.with_source(crops_as_imagenet_c=True), settings, perturbation)

    def check_installed(self) -> None:
        from benchbench._perturb.corruptions import check_available

        check_available()

    def resolve(self, size: Size, seed: int) -> Mapping[str, object]:
        path = self.settings.reference
        if path and self.selection:
            raise BenchbenchError(
                f"{option('reference')} is for mCE, which a run of chosen corruptions or severities does "
                "not have. Leave it out, or run them all."
            )
        return {"seed": seed, "reference": path and self._read_reference(path, size)}

    def list_conditions(self) -> list[Condition]:
        return replace(ImageNetC.unlisted(), selection=self.selection).conditions

    def _of_class_subset(self, whole: Manifest) -> Manifest:
        # AlexNet's errors are over all classes, while the user's reference ran on these.
        return whole.of_classes(self.class_subset, keeps_normaliser=self.perturbation.reference is not None)

    def _whole_manifest(self) -> Manifest:
        released = read_manifest(ImageNetC.name)
        corruptions, normaliser = released.corruptions, None
        if reference := self.perturbation.reference:
            normaliser = Normaliser(name=f"the run of {reference.name}", clean_error=reference.clean_error)
            corruptions = {
                name: facts.model_copy(update={"normaliser_error": reference.errors[name]})
                for name, facts in corruptions.items()
            }
        elif (
            self.clean == ImageNetC.clean and self.perturbation.size == STANDARD_SIZE and released.normaliser
        ):
            name = "AlexNet's published errors on the released files (Hendrycks and Dietterich)"
            normaliser = released.normaliser.model_copy(update={"name": name})
        facts = {"corruptions": corruptions, "severities": released.severities, "normaliser": normaliser}
        return super()._whole_manifest().model_copy(update=facts)

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        from benchbench._core.device import to_bytes
        from benchbench._perturb.corruptions import corrupt

        return corrupt(to_bytes(pixels), str(condition.corruption), condition.severity or 0, seeds)

    def _read_reference(self, path: Path, size: Size) -> Reference:
        """Read the run whose errors take the place of AlexNet's."""
        result = ResultRecord.load(path)
        theirs = result.benchmarks.get(self.name)
        again = (
            f"Run that model with {option('benchmarks', self.name)} on the same data, at the same input size."
        )
        if not (theirs and theirs.metrics and theirs.perturbation):
            raise BenchbenchError(f"The reference {path} has no finished {self.name} benchmark. {again}")
        compared = {
            "clean set": (theirs.perturbation.source, self.clean),
            "classes": (tuple(theirs.classes or ()), self.source.own_classes),
            "classes of the head": (tuple(theirs.class_subset or ()), self.class_subset),
            "protocol version": (theirs.protocol, self.protocol),
            "choice of corruptions": (theirs.selection, None),
            "input size": (theirs.perturbation.size, size),
        }
        if differing := [name for name, (one, other) in compared.items() if one != other]:
            raise BenchbenchError(f"The reference {path} differs in {' and '.join(differing)}. {again}")

        rates: dict[str, list[float]] = {}
        for condition in theirs.conditions:
            rates.setdefault(str(condition.corruption), []).append(1 - condition.correct / condition.images)
        errors = {name: sum(found) / len(found) for name, found in rates.items()}
        if flawless := [name for name, error in errors.items() if error == 0]:
            raise BenchbenchError(
                f"The reference {path} makes no error under {some_of(flawless)}, and CE divides by that. "
                "Choose a weaker model, or more images."
            )
        clean = result.benchmarks.get(self.clean) if theirs.clean else None
        return Reference(
            name=result.name,
            identity=result.identity,
            data_checksum=theirs.data_checksum,
            errors=errors,
            clean_error=1 - clean.conditions[0].correct / clean.images if clean else None,
        )


def _count_or_all(value: Any) -> Any:
    if str(value).lower() != "all" and not (str(value).isdecimal() and int(value) > 0):
        raise ValueError("give the number of cells on a side, or all")
    return int(value) if str(value).isdecimal() else "all"


class Fourier(PixelScaleBenchmark):
    """The heatmap of Yin et al. (2019): noise of one frequency at a time, in cycles per image."""

    name, title = "fourier", "Fourier heatmap"
    metrics = Benchmark.metrics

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

    def cell_behind(self) -> dict[tuple[int, int], tuple[int, int]]:
        """Map each cell to the one that runs for it. A cell and its mirror are one real image."""
        frequencies = self.perturbation.frequencies or ()
        down, across = (
            {frequency: frequency if 2 * frequency == -side else -frequency for frequency in frequencies}
            for side in sides(self.perturbation.size or 0)
        )
        return {(u, v): min((u, v), (down[u], across[v])) for u in frequencies for v in frequencies}

    def list_conditions(self) -> list[Condition]:
        return [Condition(u=u, v=v) for u, v in sorted(set(self.cell_behind().values()))]

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        from benchbench._core.device import to_unit_floats
        from benchbench._perturb.frequency import add_fourier_noise

        u, v, eps = condition.u or 0, condition.v or 0, self.perturbation.eps or 0.0
        return add_fourier_noise(to_unit_floats(pixels, channels_last=True), u, v, eps, seeds)


def _frequencies(size: int, grid: int | str | None, window: int | None) -> list[int]:
    """Return evenly spaced frequencies among the lowest ones, with zero among them."""
    span = window or size
    if span > size:
        raise BenchbenchError(
            f"{option('fourier_window', window)} is wider than the {size} frequencies of a {size} px image. "
            "Lower it."
        )
    if not isinstance(grid, int):
        grid = span if grid or window or size <= _EVERY_CELL_UP_TO else _DEFAULT_GRID
    if grid > span:
        raise BenchbenchError(
            f"{option('fourier_grid', grid)} is finer than the {span} frequencies that it spans. "
            f"Lower it, or write {option('fourier_grid', 'all')}."
        )
    return [round(step * span / grid) for step in range(-(grid // 2), (grid + 1) // 2)]


class LowPass(PixelScaleBenchmark):
    """A filter that keeps the frequencies within a radius of zero, with one condition for each radius."""

    name, title = "low-pass", "Low-pass curve"
    metrics = Benchmark.metrics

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
