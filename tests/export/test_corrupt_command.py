"""benchbench data corrupt."""

import errno
import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from benchbench import BenchbenchError, evaluate
from benchbench._perturb.corruptions import corrupt
from benchbench._perturb.seeds import seed_for
from tests.support.containers import as_folder, as_parquet, as_tar, encoded, flat, listed
from tests.support.samples import C_EXTRA, C_NAMES, UNNORMALISED, noise, read_colours, reader_of, val_id

PHOTOS = {val_id(label, 11 + label): encoded(noise(label, (90, 70)), "JPEG") for label in (3, 5, 8)}
PETS = {"cat/a b.png": encoded(noise(1, (50, 60))), "dog/é.jpg": encoded(noise(2, (64, 48)), "JPEG")}
SETTINGS = Path("out/benchbench-corruptions.json")


@pytest.fixture
def make(cli):
    def run(source="val", *more, out="out", names="fog", levels="1,3"):
        return cli(
            "data", "corrupt", source, "--out", out, "--corruptions", names, "--severities", levels, *more
        )

    as_folder("val", PHOTOS)
    return run


def written(folder="out"):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).glob("*/*/*/*")}


def assert_refused(outcome, message):
    code, output, errors = outcome
    assert (code, output) == (2, "")
    assert message in errors


def assert_made_from(clean, image, file, name, severity, seed=0):
    seeds = [seed_for(seed, image, f"{name}/{severity}")]
    expected = corrupt(torch.from_numpy(np.array(clean))[None], name, severity, seeds)[0]
    assert np.array_equal(Image.open(f"out/{name}/{severity}/{file}"), expected)


def test_files_hold_the_generated_pixels_and_eval_reads_them(make, cli):
    code, output, _ = cli("data", "corrupt", "val", "--out", "out", "--severities", "2", "--seed", 7)
    assert code == 0
    assert "3 images x 19 conditions, 57 files written" in output
    crop = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    for image in PHOTOS:
        for name in C_NAMES + C_EXTRA:
            assert_made_from(crop(Image.open(f"val/{image}")), image, image, name, 2, seed=7)
    conditions = read_colours({"imagenet-c": "out"}).benchmarks["imagenet-c"].conditions
    assert [condition.images for condition in conditions] == [3] * 19


def test_bytes_do_not_depend_on_container_or_workers(make):
    make("val", "--workers", 0)
    Path("labels.txt").write_text("\n".join(" ".join(image.split("/")[::-1]) for image in PHOTOS))
    for number, source in enumerate(
        [
            ("val", "--workers", 3),
            (as_tar("photos.tgz", dict(reversed(PHOTOS.items())), "gz"),),
            (as_parquet("photos.parquet", PHOTOS),),
            (as_folder("flat", flat(PHOTOS)), "--labels", "labels.txt"),
        ]
    ):
        assert make(*source, out=f"out{number}")[0] == 0
        assert written(f"out{number}") == written()
    assert len(written()) == 6


def test_own_classes_keep_their_names(make):
    code, output, errors = make(as_folder("pets", PETS), levels="4")
    assert (code, "warning" in errors) == (0, False)
    assert "--data custom=pets --shift corrupted=out" in output
    assert set(written()) == {"fog/4/cat/a b.png.JPEG", "fog/4/dog/é.jpg"}


@pytest.mark.parametrize("size", [32, 48])
def test_each_name_matches_its_files_format(make, size):
    names = ["a.png", "a.jpg", "a.JPEG", "b.PNG", "c.webp", "d.1.bmp"]
    files = {f"{label}/{name}": encoded(noise(seed)) for label in "xy" for seed, name in enumerate(names)}
    assert make(as_folder("mixed", files), "--input-size", size, levels="1")[0] == 0
    assert len(written()) == len(files)
    for file in written():
        image = Image.open(Path("out", file))
        assert (image.format, image.size) == (
            Image.registered_extensions()[Path(file).suffix.lower()],
            (size, size),
        )


def test_images_that_are_not_to_be_resized_keep_their_size(make):
    images = {f"{name}/1.jpg": encoded(noise(0, (56, 40))) for name in "ab"}
    assert make(as_folder("whole", images), "--preprocess", "none")[0] == 0
    assert_made_from(Image.open("whole/b/1.jpg"), "b/1.jpg", "b/1.jpg", "fog", 3)
    assert_refused(make(as_folder("pets", PETS), "--preprocess", "none", out="mixed"), "--preprocess squash")


def test_a_copy_of_val_in_png_keeps_its_stems(make):
    make(as_folder("png", {"n01440764/fish.png": encoded(noise(0))}), levels="1")
    assert set(written()) == {"fog/1/n01440764/fish.JPEG"}


def test_a_set_of_the_first_release_opens_but_never_gets_an_image_under_a_second_name(make):
    make(as_folder("pets", PETS), levels="1")
    Path("out/fog/1/cat/a b.png.JPEG").rename("out/fog/1/cat/a b.png")
    geometry = "short side to 256 (bilinear), centre crop 224"
    SETTINGS.write_text(
        json.dumps({"format": 1, "source": "custom", "geometry": geometry, "seed": 0, "version": 1})
    )
    assert_refused(make("pets"), "none can be added")
    assert set(written()) == {f"fog/1/{image}" for image in PETS}
    result = evaluate(
        Projection(), {"custom": "pets"}, shifts={"old": "out"}, preprocess="standard", quiet=True
    )
    assert result.benchmarks["old"].images == len(PETS)


class Projection(torch.nn.Module):
    """Its two logits change with every pixel."""

    def forward(self, pixels):
        values = pixels.flatten(1)
        return values @ torch.arange(2.0 * values.shape[1]).square().sin().view(-1, 2) / 50


@pytest.mark.parametrize(
    ("size", "preprocess"),
    [("32", "standard"), ("48", "standard"), ("96", "standard"), ("24x40", "standard"), ("80", "squash")],
)
def test_a_written_set_shows_a_model_what_the_benchmark_does(make, size, preprocess):
    files = PETS | {"dog/é.png": encoded(noise(3, (70, 48)))}
    flags = ["--input-size", size, "--preprocess", preprocess, "--interpolation", "bicubic", "--seed", 4]
    assert make(as_folder("pets", files), *flags, names="snow,pixelate")[0] == 0
    options = {"input_size": size, "preprocess": preprocess, "interpolation": "bicubic", "seed": 4}
    result = evaluate(
        Projection(),
        {"custom": "pets"},
        shifts={"written": "out"},
        benchmarks="custom,corruptions,written",
        corruptions="snow,pixelate",
        severities="1,3",
        **UNNORMALISED | options,
    )
    keys = ["corruption", "severity", "image"]
    ours, theirs = (
        result.predictions(name).astype(dict.fromkeys(keys, str)).set_index(keys)["loss"].to_dict()
        for name in ("written", "corruptions")
    )
    assert len(set(theirs.values())) == 12
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert result.benchmarks["written"].clean.paired


def test_cifar_is_written_losslessly_with_its_own_parameters(make):
    images = np.stack([noise(seed, (32, 32)) for seed in range(10)])
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(10, -1), "labels": list(range(10))}
    as_folder("cifar-10-batches-py", {"test_batch": pickle.dumps(batch, protocol=2)})
    assert "--data cifar10-c=out" in make("cifar-10-batches-py", names="snow", levels="5")[1]
    assert "cat/00003" in listed("cifar10", "cifar-10-batches-py")
    assert_made_from(images[3], "cat/00003", "cat/00003.png", "snow", 5)
    result = read_colours({"cifar10-c": "out"}, reader_of(10), input_size=32)
    assert [condition.images for condition in result.benchmarks["cifar10-c"].conditions] == [10]


def test_a_shift_that_was_cropped_otherwise_than_the_clean_set_stops_the_run(make):
    as_folder("pets", PETS)
    options = {"input_size": 96, **UNNORMALISED}
    (model := Projection()).pretrained_cfg = {"crop_pct": 0.95}
    make("pets", "--input-size=96")
    with pytest.raises(BenchbenchError, match=r"written were cropped.*crop:0\.95"):
        evaluate(model, {"custom": "pets"}, shifts={"written": "out"}, **options)
    make("pets", "--input-size=96", "--preprocess=crop:0.95", out="again")
    for folder, preprocess in (("out", "standard"), ("again", None)):
        result = evaluate(
            model, {"custom": "pets"}, shifts={"written": folder}, preprocess=preprocess, **options
        )
        assert result.benchmarks["written"].clean.paired


def test_small_images_get_the_models_own_crop_after_they_are_written(make):
    make(as_folder("small", {f"{name}/1.png": encoded(noise(ord(name), (32, 32))) for name in "ab"}))
    chosen = {"benchmarks": "corruptions,written", "corruptions": "fog", "severities": "1,3"}
    options = {"input_size": 96, "preprocess": "crop:0.8", **UNNORMALISED, **chosen}
    result = evaluate(Projection(), {"custom": "small"}, shifts={"written": "out"}, **options)
    ours, theirs = (sorted(result.predictions(name)["loss"]) for name in ("written", "corruptions"))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_a_set_holds_no_path_and_spares_a_hidden_file_of_the_users(make):
    as_folder("mine", {".sources.jsonl": b"Mine."})
    assert_refused(make(out="mine"), ".sources.jsonl")
    assert Path("mine/.sources.jsonl").read_text() == "Mine."
    assert make(Path("val").resolve())[0] == 0
    assert str(Path.cwd()) not in SETTINGS.read_text() + Path("out/.sources.jsonl").read_text()


@pytest.mark.parametrize("flags", [[], ["--input-size=224"]])
def test_own_images_of_32_px_stay_whole(make, flags):
    make(as_folder("small", {f"{name}/1.png": encoded(noise(0, (32, 32))) for name in "ab"}), *flags)
    assert_made_from(noise(0, (32, 32)), "b/1.png", "b/1.png", "fog", 3)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(make):
    dying = (
        "import os, pathlib, sys; from benchbench._cli import main\n"
        "def write(path, content, whole=pathlib.Path.write_bytes):\n"
        "    whole(path, content[:50] if path.parts[-3] == '3' else content)\n"
        "    path.parts[-3] == '3' and os.kill(os.getpid(), 9)\n"
        "pathlib.Path.write_bytes = write\n"
        "main('data corrupt val --out out --corruptions fog --severities 1,3 --workers 1'.split())"
    )
    assert subprocess.run([sys.executable, "-c", dying], check=False).returncode == -signal.SIGKILL
    assert "3 files written" in make()[1]
    make(out="unbroken")
    assert written() == written("unbroken")


def test_only_what_is_missing_is_made(make, monkeypatch):
    make()
    first = written()
    Path("out", next(iter(first))).write_bytes(b"")
    assert "4 files written" in make(levels="1,2,3")[1]
    assert first.items() <= written().items()
    monkeypatch.setattr("benchbench._eval.loader.decode_into", None)
    assert "0 files written" in make()[1]


def test_one_folder_never_mixes_seeds_versions_or_sources(make):
    make()
    before, image = written(), next(iter(PHOTOS))
    assert_refused(make("val", "--seed", 1), "made with the seed 0, not 1")
    assert_refused(make("val", "--input-size", 96), "made with the geometry")
    assert_refused(make(as_folder("pets", PETS)), "made with the source imagenet, not custom")
    Path("val", image).write_bytes(encoded(noise(99)))
    assert_refused(make(), "made from another image")
    assert_refused(make(names="snow"), "made from another image")
    Path("val", image).unlink()
    assert f"the clean set lacks: {image}" in make()[2]
    settings = json.loads(SETTINGS.read_text())
    for change, message in [
        ({"version": 0}, "the version 0"),
        ({"format": 2}, "Upgrade"),
        ({"seed": None}, "again"),
    ]:
        SETTINGS.write_text(json.dumps(settings | change))
        assert_refused(make(), message)
    assert written() == before


def test_other_files_are_never_written_over_or_among(make):
    Path("link").symlink_to("val")
    for out in ("val", "val/more", "link/more", "."):
        assert_refused(make(out=out), "one inside the other")
    assert_refused(make(out=as_folder("released", {"fog/1/a/b.JPEG": b"x"})), "holds fog")
    assert_refused(make(out="released/fog/1/a/b.JPEG"), "is a file")
    make()
    Path("out/snow").symlink_to(Path("val").resolve())
    assert_refused(make(names="snow"), "Remove the link")
    assert {file.relative_to("val").as_posix() for file in Path("val").rglob("*.*")} == set(PHOTOS)
    with filelock.FileLock("out/.lock"):
        assert_refused(make(), "Another process")


@pytest.mark.parametrize("name", ["../../../up", "..", "a/b", ".hidden"])
def test_a_class_name_cannot_lead_elsewhere(make, name):
    assert_refused(make(as_parquet("pets.parquet", PETS, [0, 1], [name, "dog"])), "a path or a hidden name")
    assert not Path("out").exists()


def test_two_images_cannot_share_a_file(make):
    files = dict(zip(["cat/1", "cat/1.JPEG", "dog/2"], PHOTOS.values(), strict=True))
    assert_refused(make(as_parquet("pets.parquet", files, [0, 0, 1], ["cat", "dog"])), "both be cat/1.JPEG")


def test_a_broken_image_is_named_and_can_be_skipped_or_mended(make):
    image = list(PHOTOS)[1]
    Path("val", image).write_bytes(PHOTOS[image][:900])
    assert_refused(make(), f"Cannot read the image {Path('val', image)}")
    _, output, errors = make("val", "--skip-unreadable")
    assert ("2 images" in output, image in errors) == (True, True)
    as_folder("val", PHOTOS)
    assert "2 files written" in make()[1]


def test_too_small_a_size_is_refused_before_anything_is_written(make):
    assert_refused(make("val", "--input-size", "4x64"), "at least 8 a side")
    assert not Path("out").exists()


def test_a_full_disk_leaves_no_partial_file(make, monkeypatch):
    def fill_up(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert_refused(make(), "The disk is full")
    assert not written()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": "fog,snoww"}, "Did you mean snow?"),
        ({"names": ","}, "--corruptions (empty)"),
        ({"levels": "6"}, "--severities (6)"),
        ({"levels": "1-3"}, "Choose from 1, 2, 3, 4, 5"),
        ({"source": "nowhere"}, "nowhere does not exist"),
        ({"source": "imagenet-c=val"}, "not a clean set"),
        ({"source": "cifar10=val"}, "names like airplane"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(make, change, message):
    assert_refused(make(**change), message)
    assert not Path("out").exists()
