"""The demo's data: the 20 labelled photographs that the foolbox package ships."""

import importlib.util
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchbench._benchmarks.builtin.data_sets import ImageNet
from benchbench._benchmarks.builtin.perturbations import Fourier, GeneratedCorruptions, LowPass
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import note
from benchbench._data.listing import list_images
from benchbench._data.locate import Location
from benchbench._data.plan import DataPlan, draw_sources, with_computed
from benchbench._options import DataOptions

# These samples keep the demo under a minute on two cores.
_PASSES: dict[type[ComputedBenchmark], int] = {GeneratedCorruptions: 375, Fourier: 130, LowPass: 100}
_PHOTOGRAPH = re.compile(r"imagenet_[0-9]+_(?P<label>[0-9]+)\.jpg")


def demo_data(settings: Mapping[str, Any]) -> DataPlan:
    """Return the demo's benchmarks, on foolbox's photographs."""
    # Found without importing it, which takes seconds and needs git.
    spec = importlib.util.find_spec("foolbox")
    folder = Path(spec.origin).with_name("data") if spec and spec.origin else None
    found = [
        match
        for file in sorted(folder.glob("*.jpg") if folder else ())
        if (match := _PHOTOGRAPH.fullmatch(file.name))
    ]
    if not (folder and found):
        raise BenchbenchError(
            "The demo reads the photographs that foolbox ships, and finds none. Install benchbench-vision "
            'with its [demo] extra; in a clone: pip install ".[demo]"'
        )
    clean = ImageNet.unlisted()
    with tempfile.TemporaryDirectory() as scratch:
        labels = Path(scratch, "labels.csv")
        labels.write_text(
            "".join(f"{match[0]},{clean.class_map.labels[int(match['label'])]}\n" for match in found)
        )
        location = Location(folder, tuple(("", match[0]) for match in found))
        image_index = list_images(clean, location, DataOptions(labels=labels))
    origin = note(f"The images are the {len(found)} samples of the foolbox package, and not ImageNet val.")
    stand_in = replace(
        image_index, benchmark=image_index.benchmark.with_source(generated=True), notices=[origin]
    )
    data = with_computed([stand_in], list(_PASSES), {clean.name}, settings)
    return {
        benchmark: draw_sources(images, None, _PASSES[type(benchmark)], seed=0)
        if isinstance(benchmark, ComputedBenchmark)
        else images
        for benchmark, images in data.items()
    }
