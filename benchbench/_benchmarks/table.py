"""The benchmarks, as one table."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from benchbench._benchmarks.geometry import (
    STANDARD_SIZE,
    Geometry,
    PreCropped,
    photograph_geometry,
    video_geometry,
)
from benchbench._errors import BenchbenchError
from benchbench._manifests import Manifest, imagenet_indices, read_manifest
from benchbench._options import Preprocess
from benchbench._results.model_info import ModelInfo
from benchbench._results.schema import BenchmarkSetup
from benchbench._text import suggestion

CLEAN = "imagenet"
RENDITIONS = "imagenet-r"
ADVERSARIAL = "imagenet-a"

_VAL_NAME = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)


@dataclass(frozen=True)
class Condition:
    corruption: str | None = None
    severity: int | None = None

    def __str__(self) -> str:
        return f"{self.corruption}/{self.severity}" if self.corruption else "all images"


@dataclass(frozen=True)
class Benchmark:
    name: str
    protocol: int
    """Raise it with any change that moves this benchmark's figures."""
    shows_val_images: bool = False

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.name)

    @property
    def classes(self) -> tuple[str, ...]:
        """What a model's outputs must stand for, in order. Labels are positions in it."""
        return tuple(imagenet_indices())

    @property
    def standard_size(self) -> int:
        """The side that the set's protocol was made for."""
        return STANDARD_SIZE

    @property
    def conditions(self) -> list[Condition]:
        manifest = self.manifest
        corrupted = [Condition(name, level) for name in manifest.corruptions for level in manifest.severities]
        return corrupted or [Condition()]

    @property
    def required_conditions(self) -> list[Condition]:
        scored = (None, *self.manifest.scored_corruptions)
        return [condition for condition in self.conditions if condition.corruption in scored]

    @property
    def class_mask(self) -> list[int] | None:
        """The logits that compete, in ascending order; None when all do."""
        indices = imagenet_indices()
        classes = self.manifest.classes
        return [indices[wnid] for wnid in classes] if len(classes) < len(indices) else None

    def geometry(self, condition: Condition, model: ModelInfo, preprocess: Preprocess) -> Geometry:
        if condition.corruption is None:
            return photograph_geometry(model, preprocess)
        if self.manifest.corruptions[condition.corruption].video:
            return video_geometry(model)
        return PreCropped(model.input_size, model.interpolation)

    def setup(self, model: ModelInfo, preprocess: Preprocess) -> BenchmarkSetup:
        if self.manifest.corruptions:
            preprocess = "standard"
        rules = {str(self.geometry(condition, model, preprocess)) for condition in self.conditions}
        return BenchmarkSetup(
            protocol=self.protocol,
            preprocess=preprocess,
            geometry=sorted(rules),
            standard=preprocess == "standard" and model.input_size == STANDARD_SIZE,
        )

    def source_of(self, image: str) -> str:
        """The photograph behind an image id, whatever suffix or extension a copy gave its name."""
        if not self.shows_val_images:
            return image
        wnid, _, file_name = image.partition("/")
        number = _VAL_NAME.search(file_name)
        return f"{wnid}/{number[1] if number else PurePosixPath(file_name).stem}"


# They run in this order: the clean set first, so that a broken model shows within minutes.
BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark(CLEAN, protocol=1, shows_val_images=True),
        Benchmark("imagenet-c", protocol=1, shows_val_images=True),
        Benchmark("imagenet-3dcc", protocol=1, shows_val_images=True),
        Benchmark(RENDITIONS, protocol=1),
        Benchmark(ADVERSARIAL, protocol=1),
        Benchmark("imagenet-sketch", protocol=1),
    )
}


def find_benchmark(name: str) -> Benchmark:
    try:
        return BENCHMARKS[name.lower().replace("_", "-")]
    except KeyError:
        raise BenchbenchError(
            f"There is no benchmark or data set '{name}'.{suggestion(name, BENCHMARKS)} "
            f"The names are {', '.join(BENCHMARKS)}."
        ) from None
