"""The remaking of a model's input from what its run recorded. It is an error if that cannot be done."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.function_perturbation import FunctionPerturbation, perturbation_named
from benchbench._benchmarks.geometry import Geometry, Transformed
from benchbench._benchmarks.registry import COMPUTED
from benchbench._benchmarks.settings import all_settings
from benchbench._benchmarks.shift import Shift
from benchbench._core.errors import BenchbenchError
from benchbench._core.runtime.device import choose_device, seeded_randomness, to_bytes, to_unit_floats
from benchbench._data.decode.pixels import Pixels, each_framed
from benchbench._data.plan import geometry_for
from benchbench._metrics.outcomes import Outcomes
from benchbench._models.user_preprocessing import with_checked_transform
from benchbench._options import DataOptions, ModelOptions, Options, RunOptions, UserFunction
from benchbench._perturb.seeds import seed_for
from benchbench._report.gallery.files import Frames, Sets, index_for, read_frames
from benchbench._results.result import Result
from benchbench._results.schema import BenchmarkResult

_CPU = torch.device("cpu")
_FLOAT_ERROR = 1e-6


@dataclass(frozen=True)
class Replay:
    """A run, its data sets, and the user's own code that the run needed."""

    result: Result
    sets: Sets
    transform: UserFunction | None = None
    functions: Mapping[str, UserFunction] = field(default_factory=dict)
    """The functions of --perturbation, by name."""
    planned: Mapping[str, Benchmark] = field(default_factory=dict)
    """The benchmarks of an evaluation that has just ended, whose code is loaded already."""

    def frames(self, rows: Outcomes) -> Frames:
        """Return the pixels of these rows' files, resized and cropped as the run did."""
        benchmark, stored = rows.benchmark, self.result.benchmarks[rows.benchmark.name]
        if stored.decoder:
            raise BenchbenchError(
                f"The run decoded {benchmark.name} with {stored.decoder}, whose pixels differ from Pillow's. "
                "Run its eval command again."
            )
        image_index = index_for(benchmark, self.sets)
        if not isinstance(benchmark, ComputedBenchmark):
            _check_protocol(image_index.benchmark, stored)
            if stored.plugin and not isinstance(benchmark, Shift):
                # Only the plug-in itself knows its border.
                benchmark = replace(image_index.benchmark, bit_depth=stored.bit_depth)
        conditions = [Condition()] if isinstance(benchmark, ComputedBenchmark) else benchmark.conditions
        first = benchmark.perturbed_as if isinstance(benchmark, ComputedBenchmark) else None
        geometries = {condition: first or self._geometry(benchmark, condition) for condition in conditions}
        return read_frames(rows, image_index, geometries.__getitem__)

    def _geometry(self, benchmark: Benchmark, condition: Condition) -> Geometry:
        stored = self.result.benchmarks[benchmark.name]
        options = (
            self._transform_options
            if stored.preprocess == "transform"
            else DataOptions(preprocess=stored.preprocess)
        )
        geometry = geometry_for(benchmark, condition, self.result.model, options)
        if geometry.key not in stored.geometry:
            raise BenchbenchError(
                "The transform is not the one that the run used. Give that one, or run eval again with this."
                if isinstance(geometry, Transformed)
                else f"The run prepared its images in another way ({'; '.join(stored.geometry)}) than "
                f"{benchmark.name} now does ({geometry.key}). Run its eval command again."
            )
        return geometry

    @cached_property
    def _transform_options(self) -> DataOptions:
        if self.transform is None:
            raise BenchbenchError(
                "The run's images went through its own transform. Give it with --transform FILE.py:FUNCTION, "
                "or in Python call evaluate with gallery=True."
            )
        options = Options(ModelOptions(), DataOptions(transform=self.transform), RunOptions())
        return with_checked_transform(options, {found.benchmark: found for found in self.sets.values()}).data

    def perturber(self, recorded: ComputedBenchmark) -> "Perturber":
        """Return a computed benchmark's perturbation, with the seed and the settings that the run stored."""
        stored = self.result.benchmarks[recorded.name]
        if not stored.plugin:
            _check_protocol(recorded, stored)
            return Perturber(recorded, _CPU, recorded.perturbed_as and self._geometry(recorded, Condition()))
        own = self._with_its_code(recorded).for_model(self.result.model, recorded.perturbation.seed or 0)
        _check_protocol(own, stored)
        record = own.setup(self.result.model, "standard").plugin
        is_same = (
            record is not None
            and (record.code, record.file_digest) == (stored.plugin.code, stored.plugin.file_digest)
            and own.perturbation.for_reuse() == recorded.perturbation.for_reuse()
            and own.conditions == recorded.conditions
        )
        if not is_same:
            raise BenchbenchError(
                f"The code of {recorded.name}, or what it returns, has changed since the run. Give the file "
                "as it was, or run eval again with --gallery."
            )
        return Perturber(own, _CPU if isinstance(own, FunctionPerturbation) else self._device())

    def _with_its_code(self, recorded: ComputedBenchmark) -> ComputedBenchmark:
        name, stored = recorded.name, self.result.benchmarks[recorded.name]
        if isinstance(planned := self.planned.get(name), ComputedBenchmark):
            kind, settings = type(planned), planned.settings
        elif name in self.functions:
            kind = perturbation_named(name, self.functions[name])
            settings = kind.Settings()
        elif name in COMPUTED:
            kind, settings = COMPUTED[name], _stored_settings(COMPUTED[name], recorded)
        else:
            raise BenchbenchError(
                f"Its pixels come from your own code. Give that with --perturbation {name}=FILE.py:FUNCTION "
                "or --plugin FILE.py, as for the run, or in Python call evaluate with gallery=True."
            )
        return replace(kind.of(recorded.source, settings), selection=stored.selection)

    def _device(self) -> torch.device:
        """Return the run's kind of device, since a plug-in may draw other random numbers on another."""
        kinds = sorted({str(item.hardware.get("device", "cpu")) for item in self.result.environments})
        with suppress(BenchbenchError):
            if len(kinds) == 1:
                return choose_device(kinds[0])
        raise BenchbenchError(
            f"Its plug-in ran on {' and '.join(kinds)}, and may give other pixels here. Make the gallery on "
            "that device, of a run that used no other."
        )

    def as_bytes(self, pixels: Pixels) -> tuple[Pixels, bool]:
        """Return a model's input as uint8 H x W x 3, and whether any value had to be rounded for that."""
        batch = torch.tensor(pixels, device=_CPU)[None]
        floats = batch if batch.is_floating_point() else to_unit_floats(batch)
        if self.result.model.channels == "grey":
            # This is the luminance that a `Classifier` gives a network of one channel.
            red, green, blue = floats.split(1, dim=1)
            floats = (green + 0.299 * (red - green) + 0.114 * (blue - green)).expand(-1, 3, -1, -1)
        levels = to_bytes(floats)
        return levels[0].numpy(), bool((to_unit_floats(levels) - floats).abs().max() > _FLOAT_ERROR)


@dataclass(frozen=True)
class Perturber:
    """The means of showing one image under one condition, as the evaluation loop does for a batch."""

    benchmark: ComputedBenchmark
    device: torch.device
    afterwards: Geometry | None = None
    """How small images are resized, once they are perturbed."""

    def resized(self, pixels: Pixels) -> Pixels:
        """Return the model's input for an image that has the size at which it is perturbed."""
        if not self.afterwards:
            return pixels
        return np.asarray(each_framed(to_bytes(torch.tensor(pixels)[None]).numpy(), self.afterwards)[0])

    def __call__(self, pixels: Pixels, image: str, condition: Condition) -> Pixels:
        """Return the perturbed pixels of the image with this id."""
        seed = seed_for(self.benchmark.perturbation.seed or 0, image, condition.key)
        # A plug-in must get its own condition, whose value may be an int where the stored one is a float.
        condition = self.benchmark.conditions[self.benchmark.conditions.index(condition)]
        with torch.no_grad(), seeded_randomness(self.device):
            batch = torch.tensor(pixels, device=self.device)[None]
            return self.resized(self.benchmark.perturb(batch, condition, [seed])[0].cpu().numpy())


def _check_protocol(benchmark: Benchmark, stored: BenchmarkResult) -> None:
    if benchmark.protocol != stored.protocol:
        raise BenchbenchError(
            f"The run has version {stored.protocol} of {benchmark.name}, which is now at version "
            f"{benchmark.protocol}. Run its eval command again."
        )


def _stored_settings(kind: type[ComputedBenchmark], recorded: ComputedBenchmark) -> object:
    values = recorded.perturbation.settings or {}
    own = [item for item in all_settings().values() if item.benchmark is kind and item.field in values]
    try:
        return kind.Settings(
            **{item.field: TypeAdapter(item.annotation).validate_python(values[item.field]) for item in own}
        )
    except (ValidationError, ValueError, TypeError):
        raise BenchbenchError(
            f"The plug-in of {kind.name} does not take the settings that the run stored. Run its eval "
            "command again with --gallery."
        ) from None
