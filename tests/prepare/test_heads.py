"""Outputs that are not simply the benchmark's classes in its order."""

import json
from pathlib import Path

import pytest
import timm
import torch
from timm.data import ImageNetInfo

from benchbench import BenchbenchError
from tests.support.networks import ColourReader, Then
from tests.support.samples import NETWORKS, WNIDS, class_folders, read_colours, save, showing, values
from tests.support.saved_shapes import saved

# ImageNet-R's classes begin so, and end with 988.
R_LABELS = [1, 2, 4, 988]
DESCRIPTIONS = ImageNetInfo().label_descriptions()


def reading(columns):
    return Then(ColourReader(), lambda logits: logits[:, columns])


def recording(names, columns):
    """A checkpoint that names its outputs."""
    Path("net.py").write_text(
        f"import runpy, torch\nparts = runpy.run_path({str(NETWORKS)!r})\n"
        "def build():\n"
        f"    network = parts['Then'](parts['ColourReader'](), lambda logits: logits[:, {list(columns)}])\n"
        "    network.register_buffer('weight', torch.ones(2, 2))\n"
        "    return network\n"
    )
    return {"model": saved({"model": {"weight": torch.ones(2, 2)}, "classes": names}), "arch": "net.py:build"}


@pytest.fixture
def val():
    return {"imagenet": class_folders("val", R_LABELS)}


def test_of_1001_outputs_the_first_is_assumed_to_be_background(val):
    result = read_colours(val, reading([5, *range(1000)]))
    assert values(result, "imagenet")["top1"] == 100
    assert "background" in result.model.assumptions[-1]
    with pytest.raises(BenchbenchError, match=r"strict=True.*background"):
        read_colours(val, reading([5, *range(1000)]), strict=True, input_size=224, interpolation="bilinear")


def test_200_outputs_say_nothing_until_they_are_named(val):
    columns = [
        int(line)
        for line in Path(timm.__file__)
        .parent.joinpath("data/_info/imagenet_r_indices.txt")
        .read_text()
        .split()
    ]
    data = {"imagenet-r": val["imagenet"]}
    with pytest.raises(BenchbenchError, match="add head_classes='imagenet-r'"):
        read_colours(data, reading(columns))
    result = read_colours(data, reading(columns), head_classes="imagenet-r")
    assert result.predictions("imagenet-r")["prediction"].tolist() == R_LABELS
    assert result.benchmarks["imagenet-r"].class_subset is None
    found = read_colours(val, reading(columns), head_classes="imagenet-r").benchmarks
    assert len(found["imagenet"].class_subset) == 200


def test_a_longer_head_is_cut_down_by_wnid(val):
    names = ImageNetInfo("imagenet-22k").label_names()
    position = {wnid: label for label, wnid in enumerate(WNIDS)}
    result = read_colours(
        val, reading([position.get(name, 1) for name in names]), head_classes="imagenet-22k"
    )
    assert result.predictions("imagenet")["prediction"].tolist() == R_LABELS
    assert "never predicts n04399382" in result.model.assumptions[-1]


def test_another_class_order_is_another_model(val):
    Path("reversed.txt").write_text("\n".join(WNIDS[::-1]))
    Path("sorted.json").write_text(json.dumps(WNIDS))
    model = reading(list(range(1000))[::-1])
    assert values(read_colours(val, model, head_classes="reversed.txt"), "imagenet")["top1"] == 100
    with pytest.raises(BenchbenchError, match="order of classes"):
        read_colours(val, model, head_classes="sorted.json")


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (WNIDS[::-1], range(999, -1, -1)),
        (DESCRIPTIONS, range(1000)),
        ([*DESCRIPTIONS, "other"], [*range(1000), 5]),
        ([f"LABEL_{index}" for index in range(1000)], range(1000)),
    ],
)
def test_recorded_class_names_are_followed(val, names, columns):
    assert values(read_colours(val, **recording(names, columns)), "imagenet")["top1"] == 100


def test_recorded_names_in_an_order_that_cannot_be_mapped_are_refused(val):
    with pytest.raises(BenchbenchError, match="another order"):
        read_colours(val, **recording(sorted(DESCRIPTIONS), range(1000)))


def test_a_custom_set_is_matched_by_name_and_never_masked():
    for label, name in enumerate(["ant", "bee"], 1):
        save(f"own/{name}/1.png", showing(label))
    assert (
        values(read_colours({"custom": "own"}, **recording(["Bee", "Ant"], [2, 1])), "custom")["top1"] == 100
    )
    with pytest.raises(BenchbenchError, match=r"3 outputs.*classes=FILE"):
        read_colours({"custom": "own"}, **recording(["ant", "bee", "wasp"], [1, 2, 3]))


def test_a_set_for_other_classes_is_left_out_unless_it_was_asked_for(caplog):
    class_folders("root/imagenet", [1])
    save("root/cifar10/cat/1.png", showing(3, (32, 32)))
    assert list(read_colours(None, data_root="root").benchmarks) == ["imagenet"]
    assert "Left out cifar10" in caplog.text
    result = read_colours(None, reading(list(range(10))), data_root="root", out="small")
    assert (list(result.benchmarks), result.model.input_size) == (["cifar10"], 32)
    with pytest.raises(BenchbenchError, match="1,000 outputs, and cifar10 needs 10"):
        read_colours(None, data_root="root", benchmarks="imagenet,cifar10")
