"""Tiny ImageNet, Tiny-ImageNet-C, CIFAR-10.1, and a corruption set of own classes without a clean set."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

from benchbench import BenchbenchError, evaluate
from benchbench._manifests import imagenet_indices, read_manifest
from tests.support.containers import as_folder, as_parquet, as_tar, as_zip, encoded, index_of, under
from tests.support.samples import C_NAMES, values

SORTED = read_manifest("tiny-imagenet").classes
ORDERS = read_manifest("tiny-imagenet").other_orders
# Goldfish, goose, Egyptian cat and the rest, with their places among the sorted wnids.
SHOWN = [0, 11, 30, 31, 32, 60, 61, 62, 150, 199]
PLAIN = {"mean": (0, 0, 0), "std": (1, 1, 1), "interpolation": "bilinear", "workers": 0}


class CornerReader(nn.Module):
    """It predicts the output that `outputs` gives for the red value of the corner, which a crop would cut."""

    def __init__(self, outputs=range(200), width=200):
        super().__init__()
        self.outputs, self.width = list(outputs), width

    def forward(self, x):
        red = (x[:, 0, 0, 0] * 255).round().long().clamp(0, len(self.outputs) - 1)
        return 9.0 * nn.functional.one_hot(red.new_tensor(self.outputs)[red], self.width)


def pixels(red, side, seed=0):
    array = np.full((side, side, 3), (255, seed, 0), np.uint8)
    array[:2, :2, 0] = red
    return array


def tile(red, seed=0, side=64):
    return encoded(Image.fromarray(pixels(red, side, seed)))


def release(wrong=0):
    """Return the files of tiny-imagenet-200. The first `wrong` val images show another class."""
    files = {
        "wnids.txt": "\n".join(ORDERS["tiny-imagenet-wnids"]).encode(),
        "words.txt": b"n00001740\tentity",
    }
    lines = []
    for number, label in enumerate(SHOWN):
        wnid = SORTED[label]
        files[f"train/{wnid}/images/{wnid}_0.JPEG"] = tile(label, 1)
        files[f"train/{wnid}/{wnid}_boxes.txt"] = f"{wnid}_0.JPEG\t0\t0\t63\t63\n".encode()
        files[f"test/images/test_{number}.JPEG"] = tile(1, number)
        files[f"val/images/val_{number}.JPEG"] = tile(label + (number < wrong), 2)
        lines.append(f"val_{number}.JPEG\t{wnid}\t0\t{number}\t44\t62\n")
    return files | {"val/val_annotations.txt": "".join(lines).encode()}


def corrupted(classes, names=C_NAMES, side=64):
    """Return a corruption set in which severities 4 and 5 show another class."""
    return {
        f"{name}/{level}/{wnid}/test_{label}.JPEG": tile(label ^ (level > 3), 5 * index + level, side)
        for index, name in enumerate(names)
        for level in range(1, 6)
        for label, wnid in classes.items()
    }


def run(data, model=None, **options):
    return evaluate(model or CornerReader(), data, **{"input_size": 64} | PLAIN | options)


@pytest.fixture
def tiny():
    return {"tiny-imagenet": as_folder("tiny-imagenet-200", release())}


def test_the_class_orders_begin_and_end_as_their_sources_do():
    wnids, hub = ORDERS["tiny-imagenet-wnids"], ORDERS["tiny-imagenet-hub"]
    assert (wnids[:2], wnids[-1]) == (("n02124075", "n04067472"), "n02504458")
    assert (hub[10:12], hub[54], hub[-1]) == (("n01784675", "n01882714"), "n02666196", "n07747607")
    assert sorted(wnids) == sorted(hub) == list(SORTED)
    assert len(set(SORTED) & imagenet_indices().keys()) == 200


@pytest.mark.parametrize("form", ["folder", "val", "val/images", "zip", "sorted", "sorted in images", "root"])
def test_each_form_of_the_release_gives_the_val_images_uncropped(form):
    files = release(wrong=2)
    if form.startswith("sorted"):
        for number, label in enumerate(SHOWN):
            folder = f"images/{SORTED[label]}" if "images" in form else f"{SORTED[label]}/images"
            files[f"val/{folder}/val_{number}.JPEG"] = files.pop(f"val/images/val_{number}.JPEG")
    if form in ("zip", "root"):
        path = as_zip("data/tiny-imagenet-200.zip", under("tiny-imagenet-200", files))
    else:
        path = Path(as_folder("tiny-imagenet-200", files), form if form.startswith("val") else "")
    result = run(None, data_root="data") if form == "root" else run({"tiny-imagenet": path})
    found = result.benchmarks["tiny-imagenet"]
    assert (found.images, found.metrics["top1"].value, found.warnings) == (10, 80, [])


def test_the_hubs_other_wnids_mean_the_released_classes():
    names = ["n01443537", "n07646821", "n14991210"]
    shown = [SORTED.index(wnid) for wnid in ("n01443537", "n01855672", "n07747607")]
    files = {f"{index}.JPEG": tile(label) for index, label in enumerate(shown)}
    as_parquet("hub/data/valid-00000-of-00001-70d5.parquet", files, [0, 1, 2], names, keep_paths=False)
    as_parquet("hub/data/train-00000-of-00001-1359.parquet", files, [1, 2, 0], names, keep_paths=False)
    assert values(run({"tiny-imagenet": "hub"}), "tiny-imagenet")["top1"] == 100
    as_parquet("unnamed/valid.parquet", files, shown)
    assert "numbering={'tiny-imagenet': 'index'}" in index_of("unnamed", "tiny-imagenet").notices[0].text


def test_wrong_layouts_are_refused():
    files = release()
    del files["val/val_annotations.txt"]
    as_folder("bare", files)
    as_folder("large", {f"{SORTED[0]}/a.JPEG": tile(0, side=224)})
    for path, message in [
        ("bare", "has no label"),
        ("bare/test", "has no label"),
        ("bare/train", "only training images"),
        ("large", "64 x 64"),
    ]:
        with pytest.raises(BenchbenchError, match=message):
            run({"tiny-imagenet": path})


@pytest.mark.parametrize("order", ORDERS)
def test_a_model_in_another_order_is_told_which(tiny, order):
    model = CornerReader(map(ORDERS[order].index, SORTED))
    with pytest.raises(BenchbenchError, match=f"Run it with head_classes='{order}'"):
        run(tiny, model)
    with pytest.raises(BenchbenchError, match="sorted order"):
        run(tiny, model, strict=True)
    assert values(run(tiny, model, head_classes=order), "tiny-imagenet")["top1"] == 100


def test_a_model_that_gives_one_answer_is_not_told_of_another_order():
    data = {"tiny-imagenet-c": as_folder("c", corrupted({label: SORTED[label] for label in SHOWN}))}
    model = CornerReader([ORDERS["tiny-imagenet-wnids"].index(SORTED[0])])
    assert "--head-classes" not in " ".join(run(data, model).benchmarks["tiny-imagenet-c"].warnings)


def test_a_model_trains_on_the_release_and_then_needs_no_flags(cli, tiny):
    settings = ("data=tiny-imagenet", "model.size=64", "model.arguments.width=4", "batch_size=5", "epochs=2")
    flags = ["--data", "tiny-imagenet-200", "--out=out", "--workers=0", *(f"--set={one}" for one in settings)]
    assert cli("train", "cifar10-plain", *flags)[0] == 0
    result = evaluate("out/last.pt", tiny, workers=0)
    found = result.benchmarks["tiny-imagenet"]
    assert (result.model.assumptions, found.images, found.geometry) == ([], 10, ["as stored at 64 x 64"])


def test_an_imagenet_head_is_masked_but_only_when_asked(tiny):
    model = CornerReader([imagenet_indices()[wnid] for wnid in SORTED], 1000)
    result = run(tiny, model)
    assert values(result, "tiny-imagenet")["top1"] == 100
    assert "trained on its photographs" in " ".join(result.model.notes)
    assert "head_classes='imagenet'" in " ".join(result.model.assumptions)
    assert not run(tiny, model, head_classes="imagenet").model.assumptions
    with pytest.raises(BenchbenchError, match="needs 200 classes"):
        run(None, model, data_root=".")


@pytest.mark.parametrize(("classes", "size"), [(200, 64), (1000, 224)])
def test_the_assumed_input_size_follows_the_head(tiny, classes, size):
    assert run(tiny, CornerReader([0], classes), input_size=None).model.input_size == size


def test_tiny_imagenet_c_is_not_paired_with_val_and_has_no_mce():
    files = under("Tiny-ImageNet-C", corrupted({label: SORTED[label] for label in (30, 60)}))
    as_tar("data/Tiny-ImageNet-C.tar", files)
    as_folder("data/tiny-imagenet-200", release(wrong=2))
    result = run(None, data_root="data")
    found = values(result, "tiny-imagenet-c")
    assert (found["mean_error"], found["retention"]) == pytest.approx((40, 75))
    assert ("mce" in found, result.benchmarks["tiny-imagenet-c"].clean.paired) == (False, False)


def test_what_data_corrupt_writes_is_paired_with_val(cli, tiny):
    chosen = ["--corruptions", "contrast", "--severities", "1", "--workers", "0"]
    code, said, _ = cli("data", "corrupt", "tiny-imagenet-200", "--out", "made", *chosen)
    assert (code, "--data tiny-imagenet-c=made" in said) == (0, True)
    result = run(tiny | {"tiny-imagenet-c": "made"}, corruptions="contrast", severities=1)
    found = result.benchmarks["tiny-imagenet-c"]
    assert (found.generated, found.clean.paired, found.clean.images) == (True, True, 10)


def test_a_computed_benchmark_sees_the_whole_frame(tiny):
    result = run(tiny, perturbations={"same": lambda image, _: image}, preprocess="squash")
    assert (values(result, "same")["top1"], values(result, "same")["retention"]) == (100, 100)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def arrays(version, labels, shown):
    images = np.stack([pixels(red, 32, seed) for seed, red in enumerate(shown)])
    stem = f"cifar10.1_{version}"
    return {f"{stem}_data.npy": npy(images), f"{stem}_labels.npy": npy(np.array(labels, np.int32))}


V6 = arrays("v6", range(10), [*range(6), 0, 0, 0, 0])
V4 = arrays("v4", [*range(10), 9], [*range(10), 9])


def run_cifar(data, **options):
    return run(data, CornerReader(range(10), 10), input_size=32, **options)


def test_cifar10_1_shows_its_gap_to_cifar10():
    names = read_manifest("cifar10").classes
    clean = {f"test/{name}/a.png": tile(min(label, 7), 50 + label, 32) for label, name in enumerate(names)}
    result = run_cifar({"cifar10": as_folder("clean", clean), "cifar10-1": as_folder("new", V6)})
    found = values(result, "cifar10-1")
    assert (found["top1"], found["gap"], found["retention"]) == pytest.approx((60, 20, 75))
    assert not result.benchmarks["cifar10-1"].clean.paired


@pytest.mark.parametrize(
    ("path", "variant", "images"),
    [
        ("data/CIFAR-10.1", "v6", 10),
        ("data/CIFAR-10.1/datasets/cifar10.1_v4_data.npy", "v4", 11),
        ("data/CIFAR-10.1/datasets/cifar10.1_v4_labels.npy", "v4", 11),
        ("v6/both.zip", "v6", 10),
        ("v6/old", "v4", 11),
    ],
)
def test_cifar10_1s_variants_are_never_mixed(path, variant, images):
    as_folder("data/CIFAR-10.1/datasets", V4 | V6)
    as_zip("v6/both.zip", V4 | V6)
    as_folder("v6/old", V4)
    found = run_cifar({"cifar10-1": path}).benchmarks["cifar10-1"]
    assert (found.variant, found.images) == (variant, images)


def test_a_whole_v4_is_full_and_does_not_compare_with_v6(cli):
    labels = np.arange(2021) % 10
    images = np.random.default_rng(0).integers(0, 256, (2021, 32, 32, 3), np.uint8)
    as_folder("old", {"cifar10.1_v4_data.npy": npy(images), "cifar10.1_v4_labels.npy": npy(labels)})
    assert run_cifar(None, data_root="old", out="a").benchmarks["cifar10-1"].coverage == "full"
    run_cifar({"cifar10-1": as_folder("new", V6)}, out="b")
    code, _, message = cli("check", "b", "--baseline", "a")
    assert (code, "variant" in message) == (2, True)
    assert cli("data", "pack", "cifar10-1=old", "--sample", "50", "--out", "p.parquet")[0] == 0
    packed = run_cifar({"cifar10-1": "p.parquet"}).benchmarks["cifar10-1"]
    assert (packed.variant, packed.images, packed.coverage) == ("v4", 50, "sample")


def test_a_folder_such_as_dev4_names_no_variant():
    as_folder("dev4/new", {"cat/a.png": tile(3, side=32)})
    assert index_of("dev4/new", "cifar10-1").benchmark.source.variant is None


def test_cifar10_1s_arrays_must_belong_together(cli):
    data, labels = V6
    for files, message in [
        ({data: V6[data]}, f"no {labels} beside"),
        ({labels: V6[labels]}, f"files like {data}"),
        ({data: V6[data], labels: V4["cifar10.1_v4_labels.npy"]}, "10 images, and .* 11 labels"),
    ]:
        with pytest.raises(BenchbenchError, match=message):
            run_cifar({"cifar10-1": as_folder(f"copy{len(message)}", files)})
    code, said, _ = cli("data", "verify", f"cifar10-1={as_folder('new', V6)}")
    assert (code, f"{labels} is not the official" in said) == (1, True)


def test_a_corruption_set_of_own_classes_runs_without_a_clean_set(cli):
    data = {"custom": as_folder("noisy", corrupted({0: "ant", 1: "bee"}, ["fog", "rain"], side=96))}
    model = CornerReader(range(2), 2)
    found = values(run(data, model, input_size=96, out="out"), "custom-c")
    assert (found["mean_error"], "retention" in found) == (pytest.approx(40), False)
    assert cli("check", "out", "--baseline", "out")[0] == 0
    turned = run(data, model, input_size=96, classes=["bee", "ant"], severities=1)
    assert values(turned, "custom-c")["top1"] == 0
    with pytest.raises(BenchbenchError, match="needs clean images"):
        run(data, model, benchmarks="low-pass")
