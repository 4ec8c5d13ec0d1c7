"""Recognition of a CIFAR copy whose pixels are not the official ones."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchbench import compare, evaluate
from benchbench._manifests import pixel_checksums, read_manifest
from tests.benchmarks.test_small_image_sets import PLAIN, CornerReader

CLASSES = read_manifest("cifar10").classes
IMAGES = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), dtype=np.uint8)
SAID = "not the official pixels"


def scored(data, **options):
    model = CornerReader(range(10), 10)
    return evaluate(model, {"cifar10": data}, input_size=32, out="runs/a", **PLAIN | options)


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [("png", 0, None), ("bmp", 0, None), ("png", 1, "an altered copy"), ("jpg", 0, "a JPEG copy")],
)
def test_only_other_pixels_are_marked_and_beside_every_figure(cli, monkeypatch, suffix, change, cause):
    official = {zlib.crc32(image.tobytes()) % 2**16 for image in IMAGES}
    monkeypatch.setattr("benchbench._data.listing.pixel_checksums", lambda _: official)
    images = IMAGES.copy()
    images[7, 5, 5, 1] ^= change
    for number, image in enumerate(images):
        (folder := Path("set", CLASSES[number % 10])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.{suffix}")
    result = scored("set", benchmarks="cifar10,low-pass", low_pass_radii="4")
    for benchmark in result.benchmarks.values():
        assert [cause in text for text in benchmark.warnings if SAID in text] == ([True] if cause else [])
    titles = [line for line in cli("leaderboard", "runs")[1].splitlines() if line.startswith("### Table")]
    assert [SAID in title for title in titles] == [bool(cause)] * 2
    table = compare(result, columns="cifar10.top1").render("latex", fragment=True)
    assert (SAID in table.partition(r"\parbox")[2]) == bool(cause)
    assert (SAID in Path("runs/a/report.md").read_text(encoding="utf-8")) == bool(cause)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_the_lists_have_as_many_checksums_as_10000_images_give(name):
    expected = 2**16 * (1 - np.exp(-10_000 / 2**16))
    assert len(pixel_checksums(read_manifest(name).pixel_checksums)) == pytest.approx(expected, abs=80)


def test_the_real_jpeg_copy_is_recognised(real_data):
    assert "a JPEG copy" in str(scored(real_data / "cifar10", sample=20).benchmarks["cifar10"].warnings)
