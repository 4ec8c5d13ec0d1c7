"""The benchmarks that --shift and --perturbation make for one call. They are in no registry."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import xxhash

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin.data_sets import ImageNetC
from benchbench._benchmarks.computed import ComputedBenchmark, code_digest
from benchbench._benchmarks.geometry import MAX_SMALL_SIDE, Geometry, PreCropped, ResizeAndCrop
from benchbench._benchmarks.outputs import Scorer
from benchbench._benchmarks.source import Source
from benchbench._core.python_files import load_function
from benchbench._core.sizes import Size, sides
from benchbench._manifests import Corruption, Manifest, read_manifest
from benchbench._options import Preprocess, UserFunction
from benchbench._results.schema import BenchmarkSetup, ConditionRecord, ModelInfo, PluginRecord, ShiftRecord

if TYPE_CHECKING:
    from torch import Tensor

    from benchbench._perturb.user_code import FunctionDigests


OWN_CORRUPTION_SET = "custom-c"
"""The name of a corruption set that is given as the custom set, and so has no clean set."""
_SEVERITIES = (1, 2, 3, 4, 5)


@dataclass(frozen=True, kw_only=True)
class ShiftSource(Source):
    """The files of a shift, which are resized as the clean set's are unless they come cropped."""

    is_custom = True
    clean: Source
    found: tuple[Condition, ...] = ()
    """The corruptions and severities that its folders name, if any."""
    is_paired: bool = False
    """Whether each of its images has an original of the same name in the clean set."""
    cropped_size: Size | None = None
    """The size of its files, if they were cropped before they were corrupted."""

    @property
    def shows_clean_images(self) -> bool:
        return self.is_paired

    def photograph_of(self, image: str) -> str:
        return self.clean.photograph_of(image) if self.is_paired else image

    def stored_size(self, corruption: str | None = None) -> int | None:
        return self.cropped_size if isinstance(self.cropped_size, int) else self.stored_side

    def preprocess_for(self, asked: Preprocess | None, model: ModelInfo) -> Preprocess:
        return self.clean.preprocess_for(asked, model)

    def geometry(self, model: ModelInfo, preprocess: Preprocess, corruption: str | None = None) -> Geometry:
        size, depth = model.input_size, self.bit_depth
        if isinstance(side := self.cropped_size, int):
            # Small images are corrupted whole, so a crop of the model's own is still to come.
            is_uncropped = ":" in preprocess and side <= MAX_SMALL_SIDE < max(sides(size))
            if not is_uncropped:
                return PreCropped(size, model.interpolation, side, bit_depth=depth)
        if self.cropped_size == size:
            return ResizeAndCrop(size, model.interpolation, size, squash=True, bit_depth=depth)
        return self.decoding(self.clean.geometry(model, preprocess))

    def as_recorded(self, setup: BenchmarkSetup) -> Self:
        assert setup.plugin
        assert setup.plugin.shift
        return replace(
            super().as_recorded(setup),
            found=tuple(map(Condition.of, setup.plugin.conditions or ())),
            is_paired=setup.plugin.shift.paired,
            cropped_size=setup.plugin.shift.cropped_size,
        )


@dataclass(frozen=True, kw_only=True)
class Shift(Benchmark):
    """A further test set of the user's own, with the classes and geometry of the clean set.

    Laid out as CORRUPTION/SEVERITY/CLASS, it is a corruption set.
    """

    scorer = Scorer(records_clean_rows=True)
    source: ShiftSource

    @property
    def has_clean_set(self) -> bool:
        """Whether there is a clean set to measure it against."""
        return self.name != OWN_CORRUPTION_SET

    @property
    def metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        own = (*Benchmark.metrics, *(["mean_error"] if self.source.found else []))
        return (*own, "retention", "gap") if self.has_clean_set else own

    def _whole_manifest(self) -> Manifest:
        names = dict.fromkeys(str(condition.corruption) for condition in self.source.found)
        usual = read_manifest(ImageNetC.name)
        # With all of ImageNet-C's corruptions it has the same groups, and the extra ones do not count.
        known = usual.corruptions if names.keys() >= set(usual.scored_corruptions) else {}
        facts = {
            "credit": "Your own images",
            "terms": "Your own",
            "corruptions": {
                name: Corruption(group=known[name].group if name in known else None) for name in names
            },
            "severities": tuple(sorted({condition.severity or 0 for condition in self.source.found})),
        }
        return super()._whole_manifest().model_copy(update=facts)

    @cached_property
    def conditions(self) -> list[Condition]:
        chosen = self.manifest
        kept = [
            condition
            for condition in self.source.found
            if condition.corruption in chosen.corruptions and condition.severity in chosen.severities
        ]
        return kept or [Condition()]

    def _plugin_record(self) -> PluginRecord:
        own = {
            "conditions": [ConditionRecord(**vars(condition)) for condition in self.source.found] or None,
            "shift": ShiftRecord(paired=self.source.is_paired, cropped_size=self.source.cropped_size),
        }
        return super()._plugin_record().model_copy(update=own)


def shift_named(name: str, clean: Benchmark) -> Shift:
    """Return a shift of this clean set, before anything is known about its layout."""
    kind: type[Shift] = type(name, (Shift,), {"name": name, "clean": clean.name})
    files = clean.source
    return kind(source=ShiftSource(clean=files, stored_side=files.stored_side, own_classes=files.own_classes))


@dataclass(frozen=True, kw_only=True)
class FunctionPerturbation(ComputedBenchmark):
    """A benchmark that shows each clean image as the user's `function(image, severity)` returns it."""

    metrics = (*ComputedBenchmark.metrics, "gap")
    function: ClassVar[Callable[..., Any]]

    def list_conditions(self) -> list[Condition]:
        severities = self.selection.severities if self.selection else _SEVERITIES
        return [Condition(severity=level, parameter="severity", value=level) for level in severities]

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        from benchbench._perturb.user_code import apply_to_each

        return apply_to_each(self.function, self.name, pixels, condition.severity or 0, seeds)

    def resolve(self, size: Size, seed: int) -> Mapping[str, object]:
        return {"seed": seed}

    @cached_property
    def _digests(self) -> "FunctionDigests":
        from benchbench._perturb.user_code import examine

        severities = [condition.severity or 0 for condition in self.conditions]
        return examine(self.function, self.name, self.perturbation.size or 0, severities)

    def _fingerprint(self, size: Size) -> str:
        return self._digests.coarse

    def _plugin_record(self) -> PluginRecord:
        function = _python_code_of(self.function)
        file = Path(function.__code__.co_filename if function else "")
        outputs = self._digests.exact if self.perturbation.size else ""
        text = (file.read_bytes() if file.is_file() else b"") + outputs.encode()
        return PluginRecord(
            title=self.name,
            clean=self.clean,
            metrics=list(self.metrics),
            conditions=[ConditionRecord(**vars(condition)) for condition in self.conditions],
            code=function and code_digest(function),
            file_digest=xxhash.xxh3_64_hexdigest(text),
        )


def _python_code_of(function: Any) -> Any:
    """Return the Python function that runs when this is called, or None if it is compiled code."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    if not inspect.isroutine(function):
        function = getattr(function, "forward", function.__call__)
    return function if hasattr(function, "__code__") else None


def perturbation_named(name: str, given: UserFunction) -> type[FunctionPerturbation]:
    """Return the benchmark for one function, which is loaded from its file if it is not given itself."""
    function = given if callable(given) else load_function(*given, "perturbation's file")
    return type(
        name, (FunctionPerturbation,), {"name": name, "title": name, "function": staticmethod(function)}
    )
