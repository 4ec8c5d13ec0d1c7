"""ImageNet-C's corruptions, applied to any clean set during a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.builtin.corruption_sets import CORRUPTION_METRICS, ImageNetC
from benchbench._benchmarks.computed import PixelScaleBenchmark
from benchbench._benchmarks.display import NOT_RELEASED, DetailTable, Plot, describe_settings, severity_panels
from benchbench._benchmarks.geometry import STANDARD_SIZE, Geometry
from benchbench._core.errors import BenchbenchError
from benchbench._core.sizes import Size
from benchbench._core.text import some_of
from benchbench._manifests import Manifest, Normaliser
from benchbench._options import Preprocess, UserPath
from benchbench._results.model_info import ModelInfo
from benchbench._results.result import read_result
from benchbench._results.schema import BenchmarkResult, Reference

if TYPE_CHECKING:
    from torch import Tensor


class GeneratedCorruptions(PixelScaleBenchmark):
    """Each clean image under all 19 corruptions at five severities."""

    name, title = "corruptions", "Generated corruptions"
    metrics = CORRUPTION_METRICS
    may_score_near_chance = False
    caveat = NOT_RELEASED

    @dataclass(frozen=True)
    class Settings:
        """The run that normalises the errors, which --reference names."""

        reference: UserPath | None = field(default=None, metadata={"keyword": "reference"})
        """Run whose errors divide CE and mCE in the corruptions benchmark. Default: AlexNet's."""

    def check_installed(self) -> None:
        from benchbench._perturb.corruptions import check_available

        check_available()

    def resolve(self, size: Size, seed: int) -> Mapping[str, object]:
        path = self.settings.reference
        if path and self.selection:
            raise BenchbenchError(
                "--reference is for mCE, which a run of chosen corruptions or severities does not have. "
                "Leave it out, or run them all."
            )
        return {"seed": seed, "reference": path and self._read_reference(path, size)}

    def list_conditions(self) -> list[Condition]:
        return ImageNetC(selection=self.selection).conditions

    @property
    def has_reference(self) -> bool:
        return self.perturbation.reference is not None

    def whole_manifest(self) -> Manifest:
        released = ImageNetC().manifest
        corruptions, normaliser = released.corruptions, None
        if reference := self.perturbation.reference:
            normaliser = Normaliser(name=f"the run of {reference.name}", clean_error=reference.clean_error)
            corruptions = {
                name: facts.model_copy(update={"normaliser_error": reference.errors[name]})
                for name, facts in corruptions.items()
            }
        elif self.is_imagenet and self.perturbation.size == STANDARD_SIZE and released.normaliser:
            name = "AlexNet's published errors on the released files (Hendrycks and Dietterich)"
            normaliser = released.normaliser.model_copy(update={"name": name})
        facts = {"corruptions": corruptions, "severities": released.severities, "normaliser": normaliser}
        return super().whole_manifest().model_copy(update=facts)

    def preprocess_for(self, asked: Preprocess | None, model: ModelInfo) -> Preprocess:
        return super().preprocess_for(asked, model) if self.is_custom and asked != "native" else "standard"

    def geometry(self, condition: Condition, model: ModelInfo, preprocess: Preprocess) -> Geometry:
        if preprocess == "standard" and not self.stored_side:
            # ImageNet-C's authors cropped in this way, whatever model came later.
            model = model.model_copy(update={"interpolation": "bilinear"})
        return super().geometry(condition, model, preprocess)

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        from benchbench._core.device import to_bytes
        from benchbench._perturb.corruptions import corrupt

        return corrupt(to_bytes(pixels), str(condition.corruption), condition.severity or 0, seeds)

    def notes(self, result: BenchmarkResult) -> list[str]:
        hint = (
            []
            if result.normaliser or self.selection
            else ["For an mCE, name another model's run with --reference."]
        )
        return [f"Made from the clean images ({describe_settings(result)}). {NOT_RELEASED}", *hint]

    def table(self, result: BenchmarkResult) -> DetailTable | None:
        return None

    def plot(self, result: BenchmarkResult) -> Plot | None:
        return severity_panels(result, self.manifest)

    def _read_reference(self, path: Path, size: Size) -> Reference:
        """Read the run whose errors take the place of AlexNet's."""
        result = read_result(path)
        theirs = result.benchmarks.get(self.name)
        again = f"Run that model with --benchmarks {self.name} on the same data, at the same input size."
        if not (theirs and theirs.metrics and theirs.perturbation):
            raise BenchbenchError(f"The reference {path} has no finished {self.name} benchmark. {again}")
        compared = {
            "clean set": (theirs.perturbation.source, self.clean),
            "classes": (tuple(theirs.classes or ()), self.own_classes),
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
