"""Sets of any size for timing, as links to a few files. Those stay in the page cache, so no disk is timed."""

import io
import itertools
import os
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchbench._benchmarks.registry import DATA_SETS

_MADE_FILES = 200
CONDITIONS = [str(condition) for condition in DATA_SETS["imagenet-c"].required_conditions]


def _made_jpeg(seed: int, size: tuple[int, int], quality: int) -> bytes:
    """Detail at every scale, which makes files about as large as ImageNet's."""
    generator = np.random.default_rng(seed)
    pixels = np.full((*size[::-1], 3), 128.0)
    for side, strength in ((4, 70), (16, 40), (64, 30), (size[0], 14)):
        layer = Image.fromarray(generator.integers(256, size=(side, side, 3), dtype=np.uint8))
        pixels += (np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) / 128 - 1) * strength * 2
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=quality)
    return file.getvalue()


def source_files(scratch: Path, benchmark: str, test_data: Path | None) -> list[Path]:
    """Real ones from the tests' folder of images, or else made ones."""
    is_cropped = benchmark == "imagenet-c"
    if test_data:
        found = sorted((test_data / (benchmark if is_cropped else "imagenet-val")).rglob("*.JPEG"))
        contents = [found[place].read_bytes() for place in np.random.default_rng(0).permutation(len(found))]
    else:
        size, quality = ((224, 224), 85) if is_cropped else ((500, 375), 92)
        contents = [_made_jpeg(seed, size, quality) for seed in range(_MADE_FILES)]
    folder = scratch / f"{benchmark}-files"
    folder.mkdir()
    for number, content in enumerate(contents):
        (folder / f"{number:05d}").write_bytes(content)
    return sorted(folder.iterdir())


def class_folders(folder: Path, files: list[Path], images: int, classes: int = 1000) -> Path:
    names = DATA_SETS["imagenet"].class_map.labels[: min(classes, images)]
    for name in names:
        (folder / name).mkdir(parents=True)
    for number, name, file in zip(range(1, images + 1), itertools.cycle(names), itertools.cycle(files)):
        os.link(file, folder / name / f"ILSVRC2012_val_{number:08d}.JPEG")
    return folder


def corruption_folders(folder: Path, files: list[Path], images: int, classes: int = 1000) -> Path:
    """All 75 conditions, as links to the first."""
    first = class_folders(folder / CONDITIONS[0], files, images, classes)
    for condition in CONDITIONS[1:]:
        (folder / condition).parent.mkdir(exist_ok=True)
        (folder / condition).symlink_to(first)
    return folder


def as_tar(path: Path, folder: Path) -> Path:
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, dereference=True) as archive:
        archive.add(folder, ".")
    return path
