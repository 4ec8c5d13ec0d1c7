"""The remaking of a model's input from what its run recorded. It is an error if that cannot be done.

`pixel_source` decides once where a benchmark's pixels come from, and all other code asks that object.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import Geometry, Transformed
from benchbench._benchmarks.own_tests import FunctionPerturbation, Shift, perturbation_named
from benchbench._benchmarks.registry import COMPUTED, DATA_SETS, all_settings, find_data_set
from benchbench._core.device import choose_device, seeded_randomness, to_bytes, to_unit_floats
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import open_doubts
from benchbench._data.containers.base import UnreadableImage
from benchbench._data.decode.pixels import Pixels, UnfitImage, decode_for, each_framed, framed, row_checksum
from benchbench._data.index import ImageIndex
from benchbench._data.listing import list_images
from benchbench._data.locate import Location, data_root, find_under, locate_data
from benchbench._data.plan import geometry_for, list_set_or_corruptions
from benchbench._data.row_files import entries_of, only_named_files
from benchbench._data.shifts import list_shifts
from benchbench._metrics.base import Notices, Outcomes, pair_with_clean
from benchbench._metrics.result import Result
from benchbench._models.user_preprocessing import with_checked_transform
from benchbench._options import DataOptions, ModelOptions, Options, RunOptions, UserFunction
from benchbench._perturb.seeds import seed_for
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.intervals import Codes, Flags

_CPU = torch.device("cpu")
_FLOAT_ERROR = 1e-6

Sets = dict[str, ImageIndex]
"""The listed data sets, by name."""


def pixel_source(benchmark: Benchmark) -> "FromFiles":
    """Return how a benchmark's pixels are made again."""
    if isinstance(benchmark, ComputedBenchmark):
        return FromCleanSet(benchmark)
    return FromShift(benchmark) if isinstance(benchmark, Shift) else FromFiles(benchmark)


@dataclass(frozen=True)
class FromFiles:
    """The pixels of a data set, which has a file for each row. Other benchmarks override what differs."""

    benchmark: Benchmark
    is_computed: ClassVar[bool] = False
    """Whether one file serves every condition, so that any image can be shown under all of them."""

    @property
    def set_name(self) -> str:
        """The set that holds the files."""
        return self.benchmark.name

    @property
    def flags(self) -> str:
        """The flags that say where the files are."""
        return f"{option('data', {self.set_name: 'PATH'})}" + (
            "" if self.benchmark.is_builtin else f" and its {option('plugin')}"
        )

    @property
    def has_originals(self) -> bool:
        """Whether the images are changed copies of the clean set's."""
        return bool(self.benchmark.manifest.corruptions) and self.benchmark.source.shows_clean_images

    def are_copies(self, rows: Outcomes, clean: Outcomes, position: Codes) -> Flags | None:
        """Return which rows were made from the clean row at `position`, or None if the sets do not pair."""
        pair_with_clean(said := Notices(), rows, clean)
        return None if open_doubts(said.notices) else np.ones(len(position), bool)

    def list_into(self, sets: Sets, rows: Outcomes, options: DataOptions, *, with_clean: bool) -> None:
        """Add the sets that these rows need, among those that the options locate."""
        if with_clean:
            self._add(sets, self.benchmark.clean, rows, options)
        self._add(sets, self.set_name, rows, options)

    def _add(self, sets: Sets, name: str, rows: Outcomes, options: DataOptions) -> None:
        named, root = {find_data_set(given) for given, _ in options.data or ()}, data_root(options.data_root)
        known = DATA_SETS.get(name)
        if name in sets or not known or not (known in named or (root and find_under(root, known))):
            return
        classes = options.classes or self.benchmark.source.own_classes or None
        own = replace(options, benchmarks=(name,), classes=classes)
        location = locate_data(own)[known]
        if name == self.benchmark.name:
            location = only_named_files(location, known, rows)
        listed = self._listed(known, location, own)
        sets[listed.benchmark.name] = listed

    def _listed(self, known: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
        return list_images(known, location, options)

    def geometries(self, replay: "Replay", listed: Benchmark) -> dict[Condition, Geometry]:
        """Return how the run resized and cropped the files of each condition."""
        stored = replay.result.benchmarks[self.benchmark.name]
        _check_protocol(listed, stored)
        framer = self._framer(listed, stored)
        return {condition: replay.geometry(framer, condition) for condition in framer.conditions}

    def _framer(self, listed: Benchmark, stored: BenchmarkResult) -> Benchmark:
        # Only a plug-in itself knows its border.
        return listed.with_source(bit_depth=stored.bit_depth) if stored.plugin else self.benchmark

    def perturber(self, replay: "Replay") -> "Perturber | None":
        """Return what the run did to the files' pixels, if anything."""
        return None


@dataclass(frozen=True)
class FromShift(FromFiles):
    """The pixels of a user's shifted set, whose files are listed beside those of its clean set."""

    benchmark: Shift

    @property
    def flags(self) -> str:
        """The flags that say where both sets are."""
        shift = f" and {option('shifts', {self.set_name: 'PATH'})}" if self.benchmark.has_clean_set else ""
        return f"{option('data', {self.benchmark.clean: 'PATH'})}{shift}"

    def list_into(self, sets: Sets, rows: Outcomes, options: DataOptions, *, with_clean: bool) -> None:
        """Add the clean set, and then the shift."""
        self._add(sets, clean := self.benchmark.clean, rows, options)
        shift = tuple(item for item in options.shifts or () if item[0] == self.set_name)
        if shift and clean in sets:
            [sets[self.set_name]] = list_shifts(
                [sets[clean]], replace(options, shifts=shift, benchmarks=None)
            )

    def _listed(self, known: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
        listing = list_images if self.benchmark.has_clean_set else list_set_or_corruptions
        return listing(known, location, options)

    def _framer(self, listed: Benchmark, stored: BenchmarkResult) -> Benchmark:
        return self.benchmark


@dataclass(frozen=True)
class FromCleanSet(FromFiles):
    """The pixels of a computed benchmark, which are those of the clean set's files, perturbed again."""

    benchmark: ComputedBenchmark
    is_computed = True

    @property
    def set_name(self) -> str:
        """The clean set."""
        return self.benchmark.clean

    @property
    def flags(self) -> str:
        """The flag that says where the clean set is."""
        return f"{option('data', {self.set_name: 'PATH'})}"

    @property
    def has_originals(self) -> bool:
        """Whether the images are changed copies of the clean set's."""
        return self.benchmark.source.shows_clean_images

    def are_copies(self, rows: Outcomes, clean: Outcomes, position: Codes) -> Flags:
        """Return which rows were computed from the very file of the clean row at `position`."""
        return np.asarray(clean.rows["checksum"].to_numpy()[position] == rows.rows["checksum"].to_numpy())

    def geometries(self, replay: "Replay", listed: Benchmark) -> dict[Condition, Geometry]:
        """Return how the run resized and cropped the clean files before it perturbed them."""
        return {Condition(): self.benchmark.perturbed_as or replay.geometry(self.benchmark, Condition())}

    def perturber(self, replay: "Replay") -> "Perturber":
        """Return the perturbation, with the seed and the settings that the run stored."""
        recorded, model = self.benchmark, replay.result.model
        stored = replay.result.benchmarks[recorded.name]
        if not stored.plugin:
            _check_protocol(recorded, stored)
            return Perturber(recorded, _CPU, recorded.perturbed_as and replay.geometry(recorded, Condition()))
        own = replace(self._with_its_code(replay), selection=stored.selection)
        own = own.for_model(model, recorded.perturbation.seed or 0)
        _check_protocol(own, stored)
        record = own.setup(model, "standard").plugin
        is_same = (
            record is not None
            and (record.code, record.file_digest) == (stored.plugin.code, stored.plugin.file_digest)
            and own.perturbation.for_reuse() == recorded.perturbation.for_reuse()
            and own.conditions == recorded.conditions
        )
        if not is_same:
            raise BenchbenchError(
                f"The code of {recorded.name}, or what it returns, has changed since the run. Give the file "
                f"as it was, or run eval again with {option('gallery', True)}."
            )
        return Perturber(own, _CPU if isinstance(own, FunctionPerturbation) else replay.device())

    def _with_its_code(self, replay: "Replay") -> ComputedBenchmark:
        name = self.benchmark.name
        clean = replace(DATA_SETS[self.benchmark.clean], source=self.benchmark.source)
        if isinstance(planned := replay.planned.get(name), ComputedBenchmark):
            return planned.of(clean, planned.settings)
        if name in replay.functions:
            kind = perturbation_named(name, replay.functions[name])
            return kind.of(clean, kind.Settings())
        if name in COMPUTED:
            return COMPUTED[name].of(clean, _stored_settings(COMPUTED[name], self.benchmark))
        raise BenchbenchError(
            "Its pixels come from your own code. Give that with "
            f"{option('perturbations', {name: 'FILE.py:FUNCTION'})} or {option('plugin', 'FILE.py')}, as "
            "for the run, or in Python call evaluate with gallery=True."
        )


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

    def decoded(self, rows: Outcomes) -> list[Pixels | None]:
        """Return each row's file, resized and cropped as the run did, or None unless it is the one scored."""
        source = pixel_source(benchmark := rows.benchmark)
        if decoder := self.result.benchmarks[benchmark.name].decoder:
            raise BenchbenchError(
                f"The run decoded {benchmark.name} with {decoder}, whose pixels differ from Pillow's. "
                "Run its eval command again."
            )
        if (image_index := self.sets.get(source.set_name)) is None:
            raise BenchbenchError(f"The files of {source.set_name} were not given. Add {source.flags}.")
        geometries = source.geometries(self, image_index.benchmark)
        entries = entries_of(rows, benchmark, image_index)
        present = np.unique(entries[entries >= 0])
        found: dict[tuple[int, int], Pixels] = {}
        for entry, item in zip(present.tolist(), image_index.items(present), strict=True):
            with suppress(OSError, UnreadableImage, UnfitImage):
                content, geometry = item.read()[0], geometries[item.condition]
                image, facts = decode_for(content, geometry)
                found[entry, row_checksum(content, facts)] = framed(image, geometry)
        return list(map(found.get, zip(entries.tolist(), rows.rows["checksum"].to_pylist(), strict=True)))

    def geometry(self, benchmark: Benchmark, condition: Condition) -> Geometry:
        """Return how a condition's images are resized and cropped. Raise unless the run did the same."""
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
                "The run's images went through its own transform. Give it with "
                f"{option('transform', 'FILE.py:FUNCTION')}, or in Python call evaluate with gallery=True."
            )
        options = Options(ModelOptions(), DataOptions(transform=self.transform), RunOptions())
        return with_checked_transform(options, {found.benchmark: found for found in self.sets.values()}).data

    def device(self) -> torch.device:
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
            f"command again with {option('gallery', True)}."
        ) from None
