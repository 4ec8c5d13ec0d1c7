"""The corruptions benchmark, which is computed from any clean set."""

import json
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from benchbench import BenchbenchError, evaluate
from benchbench._benchmarks.registry import COMPUTED, DATA_SETS
from benchbench._perturb import corruptions
from benchbench._perturb.seeds import seed_for
from tests.support.containers import as_parquet, encoded
from tests.support.networks import ColourReader, Then, seeded
from tests.support.samples import (
    C_EXTRA,
    C_NAMES,
    NETWORKS,
    UNNORMALISED,
    noise,
    read_colours,
    save,
    showing,
    val_id,
    values,
)

SMALL = {"benchmarks": "corruptions", "input_size": 32, **UNNORMALISED}


def test_new_bytes_mean_a_new_protocol():
    assert COMPUTED["corruptions"].of(DATA_SETS["imagenet"]).protocol == corruptions.VERSION


@pytest.mark.slow
def test_imagenet_gets_the_originals_crop_and_is_never_called_imagenet_c():
    file = save(f"val/{val_id(1, 1)}", noise(0, (300, 260)))
    model = ColourReader()
    result = read_colours(
        {"imagenet": "val"}, model, benchmarks="corruptions", interpolation="bicubic", seed=5
    )
    assert list(result.benchmarks) == ["imagenet", "corruptions"]
    found = result.benchmarks["corruptions"]
    assert [(item.corruption, item.severity) for item in found.conditions] == [
        (name, severity) for name in C_NAMES + C_EXTRA for severity in range(1, 6)
    ]
    crop = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()])
    clean = crop(Image.open(file)).permute(1, 2, 0)[None]
    expected = corruptions.corrupt(
        clean, "gaussian_noise", 2, [seed_for(5, val_id(1, 1), "gaussian_noise/2")]
    )
    assert torch.equal(torch.cat(model.scored)[2:3], expected.permute(0, 3, 1, 2) / 255)
    assert "AlexNet" in found.normaliser
    assert "mce" in found.metrics
    report = Path("run/report.md").read_text()
    assert "parameters for 224 px, so do not compare" in report
    assert "ImageNet-C" not in report + result.to_json()


@pytest.mark.slow
def test_a_set_from_data_corrupt_scores_alike_and_says_what_it_is(cli):
    save(f"val/{val_id(1, 1)}", noise(0, (300, 260)))
    assert cli("data", "corrupt", "val", "--out=made", "--corruptions=snow,glass_blur", "--seed=3")[0] == 0
    data = {"imagenet": "val", "imagenet-c": "made"}
    result = evaluate(seeded(), data, benchmarks="corruptions,imagenet-c", seed=3, out="run")
    files, direct = (result.predictions(name) for name in ("imagenet-c", "corruptions"))
    direct = direct[direct["corruption"].isin(["snow", "glass_blur"])]
    assert files["loss"].tolist() == pytest.approx(direct["loss"].tolist(), abs=1e-5)
    assert result.benchmarks["imagenet-c"].generated
    assert "## Stand-in for ImageNet-C" in Path("run/report.md").read_text()


@pytest.mark.slow
def test_corrupted_cifar_rows_pair_with_their_clean_ones(cli):
    files = {f"{label}.png": encoded(showing(label, (32, 32))) for label in range(10)}
    as_parquet("test.parquet", files, list(range(10)), keep_paths=False)
    assert cli("data", "corrupt", "cifar10=test.parquet", "--out=made")[0] == 0
    ten = Then(ColourReader(), lambda logits: logits[:, :10])
    result = read_colours({"cifar10": "test.parquet", "cifar10-c": "made"}, ten, input_size=32)
    assert result.benchmarks["cifar10-c"].clean.paired


def test_one_condition_given_as_a_clean_set_is_refused():
    save(f"c/fog/3/{val_id(1, 1)}", showing(1))
    with pytest.raises(BenchbenchError, match="resized and cropped again"):
        read_colours({"imagenet": "c/fog/3"})


@pytest.fixture
def own():
    for number in range(6):
        shade = 255 * (number % 2)
        save(f"own/{'ab'[number % 2]}/{number}.png", Image.new("RGB", (40, 40), (shade,) * 3))
    return {"custom": "own"}


def by_brightness(threshold):
    return Then(
        nn.Identity(), lambda pixels: (pixels.mean((1, 2, 3))[:, None] - threshold) * torch.tensor([-9, 9])
    )


def mean_errors(result):
    rows = result.predictions("corruptions")
    return (rows["rank"] > 1).groupby(rows["corruption"], observed=True).mean()[C_NAMES]


def test_own_classes_get_mean_error_and_retention_and_an_mce_against_a_reference(own):
    plain = evaluate(by_brightness(0.3), own, out="model", **SMALL)
    errors = mean_errors(plain)
    assert 0 < errors.mean() < 0.5
    assert "mce" not in values(plain, "corruptions")
    assert values(plain, "corruptions")["mean_error"] == pytest.approx(100 * errors.mean())
    assert values(plain, "corruptions")["retention"] == pytest.approx(100 * (1 - errors.mean()))

    with pytest.raises(BenchbenchError, match="makes no error under gaussian_noise"):
        evaluate(by_brightness(2), own, reference="model", **SMALL)
    always_a = evaluate(by_brightness(2), own, out="always", name="always a", **SMALL)
    assert (mean_errors(always_a) == 0.5).all()
    compared = evaluate(by_brightness(0.3), own, out="model", reference="always", **SMALL)
    assert values(compared, "corruptions")["mce"] == pytest.approx(100 * errors.mean() / 0.5)
    assert compared.benchmarks["corruptions"].normaliser == "the run of always a"
    assert "relative_mce" not in values(compared, "corruptions")

    later = evaluate(by_brightness(0.3), own, out="model", **SMALL | {"benchmarks": "low-pass"})
    assert later.benchmarks["corruptions"] == compared.benchmarks["corruptions"]


def test_small_images_of_ones_own_reach_a_model_of_their_size_untouched():
    for name in "ab":
        save(f"own/{name}/1.png", noise(0, (32, 32)))
    reader = ColourReader()
    read_colours({"custom": "own"}, Then(reader, lambda logits: logits[:, :2]), input_size=32)
    assert torch.equal(reader.batches[-1][0], transforms.ToTensor()(noise(0, (32, 32))))


def test_a_reference_must_be_of_the_same_benchmark(own):
    evaluate(by_brightness(2), own, out="clean only", **UNNORMALISED)
    evaluate(by_brightness(2), own, out="reference", **SMALL)
    for reference, options, message in [
        ("clean only", {}, "no finished corruptions"),
        ("reference", {"input_size": 40}, "differs in input size"),
        ("gone", {}, "does not exist"),
    ]:
        with pytest.raises(BenchbenchError, match=message):
            evaluate(by_brightness(0.3), own, out="run", reference=reference, **SMALL | options)
    assert not Path("run").exists()
    Path("own/a/0.png").unlink()
    with pytest.raises(BenchbenchError, match="scored on other images"):
        evaluate(by_brightness(0.3), own, reference="reference", **SMALL)


def test_the_clean_set_is_the_one_that_the_model_is_for():
    save(f"root/imagenet/{val_id(1, 1)}", showing(1))
    save("root/cifar10/cat/1.png", showing(3, (32, 32)))
    ten = Then(ColourReader(), lambda logits: logits[:, :10])
    result = read_colours(None, ten, data_root="root", benchmarks="corruptions")
    found = result.benchmarks["corruptions"]
    assert (found.perturbation.source, found.perturbation.size, found.normaliser) == ("cifar10", 32, None)
    assert list(result.benchmarks) == ["cifar10", "corruptions"]

    for number in range(10):
        save(f"root/custom/c{number}/1.png", showing(3, (32, 32)))
    with pytest.raises(BenchbenchError, match="could be computed from cifar10 or custom"):
        read_colours(None, ten, data_root="root", benchmarks="fourier")
    with pytest.raises(BenchbenchError, match="needs a clean set, and none was found"):
        read_colours({"imagenet-r": "root/imagenet"}, benchmarks="fourier")


@pytest.mark.slow
def test_the_demo(cli, monkeypatch):
    monkeypatch.setattr("benchbench._cli.demo._MODEL", f"{NETWORKS}:small")
    monkeypatch.setattr("benchbench._perturb.corruptions.corrupt", lambda pixels, *_: pixels)
    code, output, logged = cli("demo")
    assert code == 0
    # This untrained network is near chance, but nothing is said against the demo's own images.
    assert "resized" not in logged
    assert "ReaL" not in Path("reports/demo/report.md").read_text()
    assert len(output.splitlines()) <= 22
    assert sum(file.stat().st_size for file in Path("reports").rglob("*")) < 5_000_000
    assert "20 images say little" in output
    assert "--data-root DATA" in output
    result = json.loads(Path("reports/demo/result.json").read_text())
    assert {name: found["images"] for name, found in result["benchmarks"].items()} == dict.fromkeys(
        ["imagenet", "corruptions", "fourier", "low-pass"], 20
    )
    assert Path("reports/demo/gallery.html").is_file()
    assert f"Open {Path('reports/demo/report.html')} " in output
    assert not list(Path().rglob("*.jpg"))
    monkeypatch.setitem(sys.modules, "foolbox", None)
    assert "[demo] extra" in cli("demo")[2]
