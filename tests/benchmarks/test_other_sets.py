"""ImageNetV2, C-bar, CIFAR and custom sets."""

import io
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from benchbench import BenchbenchError, evaluate
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._data import limits
from benchbench._data.labels.class_lists import read_class_list
from benchbench._metrics.score_run import RunScorer
from benchbench._results.folder import RunFolder, RunRecord
from tests.support.containers import as_folder, as_parquet, as_tar, as_zip, encoded, listed, under
from tests.support.samples import (
    C_NAMES,
    class_folders,
    noise,
    read_colours,
    reader_of,
    refused,
    showing,
    values,
)

C_BAR_NAMES = [
    *["blue_noise_sample", "brownish_noise", "caustic_refraction", "checkerboard_cutout", "sparkles"],
    *[
        "cocentric_sine_waves",
        "inverse_sparkles",
        "perlin_noise",
        "plasma_noise",
        "single_frequency_greyscale",
    ],
]


def v2(variant, shown):
    return {f"imagenetv2-{variant}-format-val/7/{variant}.jpeg": encoded(showing(shown))}


def test_v2s_variants_are_named_and_never_mixed():
    as_tar("data/imagenetv2-top-images.tar.gz", v2("top-images", 8))
    assert read_colours(None, data_root="data").benchmarks["imagenet-v2"].variant == "top-images"
    as_tar("data/imagenetv2-threshold0.7.tar.gz", v2("threshold0.7", 8))
    with pytest.raises(BenchbenchError, match="several variants"):
        read_colours(None, data_root="data")
    as_tar("data/imagenetv2-matched-frequency.tar.gz", v2("matched-frequency", 7))
    unpacked = as_folder("all", v2("top-images", 8) | v2("matched-frequency", 7))
    for path in ("data", unpacked):
        found = read_colours({"imagenet-v2": path}).benchmarks["imagenet-v2"]
        assert (found.variant, found.images, found.metrics["top1"].value) == ("matched-frequency", 1, 100)


def test_c_bar_ranks_strengths_as_numbers_and_has_no_mce():
    shown = {"0.50": 6, "2.35": 6, "9.10": 6, "10.00": 7, "12.50": 7}
    files = {
        f"{name}/{strength}/n01498041/ILSVRC2012_val_00000001.JPEG": encoded(showing(label))
        for name in C_BAR_NAMES
        for strength, label in shown.items()
    }
    result = read_colours(
        {"imagenet": class_folders("val", [6]), "imagenet-c-bar": as_tar("c.tgz", files, "gz")}
    )
    found = values(result, "imagenet-c-bar")
    assert (found["mean_error"], found["retention"], "mce" in found) == (40, 60, False)
    assert [item.correct for item in result.benchmarks["imagenet-c-bar"].conditions[:5]] == [1, 1, 1, 0, 0]
    files.popitem()
    with pytest.raises(BenchbenchError, match="ambiguous"):
        listed("imagenet-c-bar", as_folder("c", files))


CIFAR_LABELS = [3, 8, 8, 0, 6]
CIFAR_IDS = ["cat/00000", "ship/00001", "ship/00002", "airplane/00003", "frog/00004"]
PIXELS = np.stack([noise(seed, (32, 32)) for seed in range(5)])


def planes(pixels):
    return np.stack(
        [np.concatenate([image[..., channel].ravel() for channel in range(3)]) for image in pixels]
    )


def batch(pixels=PIXELS, protocol=2, key=b"labels", labels=CIFAR_LABELS):
    return pickle.dumps({b"data": planes(pixels), key: labels, b"batch_label": b"testing"}, protocol)


def python_2_batch():
    """As the release is written: str where Python 3 has bytes."""
    raw = planes(PIXELS).tobytes()
    return (
        b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85U\x01b"
        b"\x87Rq\x05(K\x01K\x05M\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + len(raw).to_bytes(4, "little")
        + raw
        + b"tbU\x06labels"
        b"](K\x03K\x08K\x08K\x00K\x06eu."
    )


def binary(*leading):
    return b"".join(
        bytes([*leading, label]) + row.tobytes()
        for label, row in zip(CIFAR_LABELS, planes(PIXELS), strict=True)
    )


def array_file(values):
    stream = io.BytesIO()
    np.save(stream, values)
    return stream.getvalue()


CIFAR_COPIES = {
    "release": lambda: as_tar(
        "cifar-10-python.tar.gz",
        under("cifar-10-batches-py", {"data_batch_1": batch(PIXELS[::-1]), "test_batch": python_2_batch()}),
        "gz",
    ),
    "folder": lambda: as_folder("set/cifar-10-batches-py", {"test_batch": batch()}).parent,
    "renamed": lambda: (
        as_folder("set", {"b.pkl": batch(protocol=5, labels=list(np.array(CIFAR_LABELS)))}) / "b.pkl"
    ),
    "binary": lambda: as_zip("set.zip", {"test_batch.bin": binary()}),
    "parquet": lambda: as_parquet(
        "test.parquet",
        {f"{row}.png": encoded(Image.fromarray(image)) for row, image in enumerate(PIXELS)},
        CIFAR_LABELS,
    ),
}


@pytest.mark.parametrize("copy", CIFAR_COPIES)
def test_cifar_gives_the_same_pixels_in_every_form(copy):
    found = listed("cifar10", CIFAR_COPIES[copy]())
    assert (list(found), [label for label, _ in found.values()]) == (CIFAR_IDS, CIFAR_LABELS)
    assert np.array_equal([Image.open(io.BytesIO(content)) for _, content in found.values()], PIXELS)


def test_cifar100_takes_the_fine_labels_and_has_a_class_called_train():
    for files in ({"test": batch(key=b"fine_labels"), "train": b""}, {"test.bin": binary(19)}):
        assert [label for label, _ in listed("cifar100", as_tar("set", files)).values()] == CIFAR_LABELS
    folders = as_folder(
        "images", {"test/train/a.png": b"", "test/apple/b.png": b"", "train/apple/c.png": b""}
    )
    assert listed("cifar100", folders) == {"apple/b.png": (0, b""), "train/a.png": (90, b"")}


def test_real_cifar_rows_keep_their_order_and_bytes(real_data):
    table = pd.read_parquet(real_data / "cifar10/test-00000-of-00001.parquet")
    found = listed("cifar10", real_data / "cifar10")
    assert list(found.values()) == [(row.label, row.img["bytes"]) for row in table.itertuples()]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({b"data": MakesAFolder()}), "asks to run"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"K\x01s.", "not the test batch"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "not the test batch"),
        (batch(key=b"fine_labels"), "not the test batch of CIFAR-10"),
        (batch(labels=[1, 2]), "for 2 labels"),
    ],
    ids=["code", "depth", "memo", "cifar100", "too few labels"],
)
def test_a_bad_pickle_is_refused_and_runs_nothing(content, message):
    refused({"cifar10": as_folder("set", {"test_batch": content})}, message)
    assert not Path("ran").exists()


def test_the_limit_on_a_pickles_size(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PICKLE_BYTES", 1000)
    refused({"cifar10": as_folder("set", {"test_batch": batch()})}, "limit of 1,000 bytes")


def test_a_damaged_pickle_never_gives_a_traceback():
    sound, generator, errors = python_2_batch(), random.Random(3), 0
    for _ in range(150):
        start = generator.randrange(-30, 170) % len(sound)
        try:
            listed(
                "cifar10",
                as_folder("set", {"test_batch": sound[:start] + generator.randbytes(1) + sound[start + 1 :]}),
            )
        except BenchbenchError:
            errors += 1
    assert errors > 100


def shown(labels):
    return np.stack([showing(label, (32, 32)) for label in labels])


def cifar_c():
    """Right at severities 1 and 2, but only for the first four images."""
    rows = shown([3, 8, 8, 0, 1] * 2 + [1] * 15)
    return {f"{name}.npy": array_file(rows) for name in C_NAMES} | {
        "labels.npy": array_file(CIFAR_LABELS * 5)
    }


@pytest.mark.parametrize("pack", [as_folder, as_tar, as_zip, lambda path, files: as_tar(path, files, "gz")])
def test_cifar_c_is_cut_into_severities_and_paired_with_cifar(pack):
    clean = as_folder("clean", {"test_batch": batch(shown([3, 8, 8, 0, 1]))})
    data = {"cifar10": clean, "cifar10-c": pack("c", under("CIFAR-10-C", cifar_c()))}
    result = read_colours(data, reader_of(10), input_size=32, batch_size=125)
    found = result.benchmarks["cifar10-c"]
    assert [item.correct for item in found.conditions] == [4, 4, 0, 0, 0] * 15
    assert (found.metrics["mean_error"].value, found.metrics["retention"].value) == (68, 40)
    assert (found.clean.paired, found.standard, found.corruptions["fog"].ce) == (True, True, None)
    assert "mce" not in found.metrics


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fog.npy": array_file(shown([1] * 25))[:-9]}, "fog.npy is not an array.*cut off"),
        ({"fog.npy": array_file(shown([1] * 25) / 255)}, "float64"),
        ({"fog.npy": array_file(shown([1] * 5))}, "severity is unknown"),
        ({"labels.npy": array_file(np.array([MakesAFolder()]))}, "labels.npy is not an array"),
    ],
)
def test_altered_cifar_c_files_are_refused(change, message):
    refused({"cifar10-c": as_folder("c", cifar_c() | change)}, message)


def test_cifar10_labels_are_not_taken_for_cifar100():
    files = {"fog.npy": array_file(shown([1] * 50)), "labels.npy": array_file(list(range(10)) * 5)}
    refused({"cifar100-c": as_folder("c", files)}, "from 0 to 9")


PETS = {"cat/1.png": encoded(showing(1)), "dög/2.png": encoded(showing(2)), "test/3.png": encoded(showing(0))}


@pytest.mark.parametrize("pack", [as_folder, as_zip, lambda path, files: as_tar(path, files, "gz")])
def test_custom_classes_are_sorted_unless_a_file_orders_them(pack):
    data = {"custom": pack("set", under("pets", PETS | {"preview.png": b""}))}
    found = read_colours(data, reader_of(3)).benchmarks["custom"]
    assert (found.classes, found.metrics["top1"].value) == (["cat", "dög", "test"], 0)
    assert "classes=" in found.assumptions[0]
    assert "near chance (33.3%)" in found.warnings[-1]

    Path("classes.txt").write_text("test\nCat\ndo\u0308g\n", encoding="utf-8")
    found = read_colours(data, reader_of(3), classes="classes.txt").benchmarks["custom"]
    assert (found.metrics["top1"].value, found.coverage, found.assumptions) == (100, "full", None)


def test_a_custom_class_without_a_folder_shifts_no_label_and_the_run_is_rescored_without_its_data():
    Path("classes.txt").write_text("ant\ncat\ndög\n", encoding="utf-8")
    data = {"custom": as_folder("set", dict(list(PETS.items())[:2]))}
    result = read_colours(data, reader_of(3), classes="classes.txt")
    assert (values(result, "custom")["top1"], result.benchmarks["custom"].coverage) == (100, "subset")
    shutil.rmtree("set")
    folder = RunFolder(Path("run"), RunRecord.model_validate_json(Path("run/run.json").read_text()))
    assert RunScorer(folder).result_with_new_rows(DATA_SETS["custom"]).to_json() == result.to_json()


def test_a_custom_set_of_training_images_is_in_doubt():
    with pytest.raises(BenchbenchError, match=r"only a split named train.*accept='training-images'"):
        evaluate("resnet18", {"custom": as_folder("set", under("train", PETS))})


def test_custom_folders_that_look_like_numbers_are_names():
    found = listed("custom", as_folder("set", dict.fromkeys(["1/a.png", "1.0/a.png", "x/a.png"], b"")))
    assert found == {"1/a.png": (0, b""), "1.0/a.png": (1, b""), "x/a.png": (2, b"")}


def test_two_forms_of_cifar_side_by_side_are_not_merged():
    as_folder(
        "set", {"cifar-10-batches-py/test_batch": batch(), "cifar-10-batches-bin/test_batch.bin": binary()}
    )
    refused({"cifar10": "set"}, "several places")


def test_a_custom_set_from_a_table_or_a_label_file():
    table = as_parquet("set.parquet", PETS, [1, 2, 0], ["test", "cat", "dög"])
    as_folder("flat/images", {path[-5:]: content for path, content in PETS.items()})
    Path("labels.csv").write_text("id,breed\n1,cat\n2,dög\n3,test\n", encoding="utf-8")
    Path("classes.json").write_text('{"cat": 1, "dög": 2, "test": 0}', encoding="utf-8")
    right = {path: (label, PETS[path]) for path, label in zip(PETS, [1, 2, 0], strict=True)}
    assert listed("custom", table) == right
    assert listed("custom", "flat", labels="labels.csv", classes="classes.json") == right
    assert [label for label, _ in listed("custom", "flat", labels="labels.csv").values()] == [0, 1, 2]


@pytest.mark.parametrize(
    ("paths", "classes", "message"),
    [
        (["1/a.png", "2/a.png", "10/a.png"], None, "ambiguous.*classes="),
        (["cat/a.png"], None, "fewer than two classes"),
        (["val/cat/a.png", "val/dog/a.png", "test/cat/a.png"], None, "several places"),
        (["cat/a.png", "dog/a.png", "fox/a.png"], "cat\ndog", "not a class of custom: fox"),
    ],
)
def test_a_doubtful_custom_set_is_refused(paths, classes, message):
    Path("classes.txt").write_text(classes or "")
    refused(
        {"custom": as_folder("set", dict.fromkeys(paths, b""))}, message, classes=classes and "classes.txt"
    )


@pytest.mark.parametrize(
    "text",
    [
        "cat\ngreat dane\nfox\n",
        "\ufeffclass\r\ncat\r\n\r\ngreat dane\r\nfox",
        "My pets\nindex;name\n1;great dane\n0;cat\n2;fox\n",
        "1 cat\n2 great dane\n3 fox\n",
        "cat, great dane, fox",
        "index,name,images\n0,cat,12\n1,great dane,7\n2,fox,9\n",
        '// exported\n["cat", "great dane", "fox"]',
        '["cat", "great dane", "fox"]',
        "{'fox': 2, 'cat': 0, 'great dane': 1}",
        '{"id2label": {"0": "cat", "1": "great dane", "2": "fox"}}',
    ],
)
def test_class_lists_as_people_write_them(text):
    Path("classes").write_bytes(text.encode())
    assert read_class_list(Path("classes")) == ["cat", "great dane", "fox"]


@pytest.mark.parametrize(
    "text",
    [
        "cat\ncat\n",
        "index,name",
        "0,cat,pet\n1,fox,wild\n",
        "0 cat\n2 fox\n",
        "cat,pet\nfox,wild\n",
        "cat",
        '["cat", ',
    ],
)
def test_a_doubtful_class_list_is_refused(text):
    Path("classes").write_text(text)
    with pytest.raises(BenchbenchError, match="classes"):
        read_class_list(Path("classes"))
