"""Heads for a part of ImageNet, such as ImageNet-100."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from torch import nn

from benchbench import BenchbenchError, check, compare, load_result
from tests.prepare.test_heads import reading, recording
from tests.support.samples import C_NAMES, WNIDS, class_folders, corruption_folders, read_colours, values

# ImageNet-R has the classes 1, 2 and 4, and lacks 0, 3 and 5.
HEAD = [4, 1, 3, 2]


def run(data, head=HEAD, model=None, **options):
    Path("head.txt").write_text("\n".join(WNIDS[label] for label in head))
    return read_colours(data, model or reading(head), head_classes="head.txt", **options)


def test_only_the_heads_classes_are_scored_and_the_result_says_so():
    labels = [0, 1, 2, 3, 4, 5]
    data = {
        "imagenet": class_folders("val", labels, [0, 1, 2, 3, 1, 5]),
        "imagenet-c": corruption_folders("c", [0, 1, 2, 3], right_up_to=3),
        "imagenet-r": class_folders("r", [1, 2, 4, 6], [1, 2, 2, 6]),
    }
    run(data)
    result = load_result("run")
    assert result.predictions("imagenet")["prediction"].tolist() == [1, 2, 3, 1]
    assert values(result, "imagenet")["top1"] == 75
    corrupted, renditions = values(result, "imagenet-c"), values(result, "imagenet-r")
    assert (corrupted["mean_error"], corrupted["retention"]) == (40, 60)
    assert not [key for key in corrupted if "mce" in key]
    assert result.benchmarks["imagenet-c"].corruptions["fog"].ce is None
    assert (renditions["top1"], renditions["imagenet_200_top1"]) == pytest.approx((200 / 3, 200 / 3))
    assert result.benchmarks["imagenet-r"].class_subset == [WNIDS[1], WNIDS[2], WNIDS[4]]
    assert all(
        title in Path("run/report.md").read_text() for title in ("4-class ImageNet-C", "3-class ImageNet-R")
    )


def test_it_is_never_held_against_a_head_of_all_classes(cli):
    # The images are the same, so only the head tells the two runs apart.
    data = {"imagenet": class_folders("val", [1, 2, 3, 4])}
    part, whole = run(data, out="runs/part"), read_colours(data, out="runs/whole")
    assert check(part, part)
    with pytest.raises(BenchbenchError, match="ImageNet classes of the head"):
        check(part, whole)
    assert "ImageNet classes of the head" in " ".join(compare(whole, part).warnings)
    page = cli("leaderboard", "runs")[1]
    assert "only 4 of ImageNet's classes" in page
    assert "Not comparable with table 1" in page


@pytest.mark.parametrize("packed", [False, True])
def test_a_sample_is_drawn_from_the_heads_classes(packed):
    corruption_folders("c", [0, 1, 2, 5, 6])
    with tarfile.open("c.tar.gz", "w:gz") as archive:
        archive.add("c")
    named = recording([WNIDS[2], WNIDS[1]], [2, 1])
    result = read_colours({"imagenet-c": "c.tar.gz" if packed else "c"}, sample=100, **named)
    rows, found = result.predictions("imagenet-c"), result.benchmarks["imagenet-c"]
    assert rows["label"].value_counts().to_dict() == {1: 50, 2: 50}
    assert (len(found.conditions), found.metrics["top1"].value) == (5 * len(C_NAMES), 100)
    assert not [doubt for doubt in found.doubts or () if "planned" in doubt]


def test_models_with_different_heads_share_a_command(cli):
    class_folders("val", [0, 1, 2, 3])
    source = "from tests.prepare.test_heads import reading\nimport torch\n"
    Path("net.py").write_text(
        f"{source}class Head(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.register_buffer('weight', torch.ones(2, 2))\n"
        "    def forward(self, pixels):\n"
        "        return reading(self.weight[0].long().tolist())(pixels)\n"
    )
    for name, head in (("a.pt", [0, 1]), ("b.pt", [3, 1])):
        state = {"weight": torch.tensor([head, head]).float()}
        torch.save({"model": state, "classes": [WNIDS[label] for label in head]}, name)
    flags = "--arch net.py:Head --data imagenet=val --mean 0 --std 1 --channels rgb --json"
    found = [
        item["benchmarks"]["imagenet"] for item in json.loads(cli("eval", "a.pt", "b.pt", *flags.split())[1])
    ]
    assert [(item["images"], item["metrics"]["top1"]["value"]) for item in found] == [(2, 100), (2, 100)]
    assert [item["class_subset"] for item in found] == [[WNIDS[0], WNIDS[1]], [WNIDS[1], WNIDS[3]]]


@pytest.mark.slow
def test_computed_benchmarks_take_the_same_classes():
    torch.manual_seed(0)
    model, data = (
        nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 4)),
        {"imagenet": class_folders("val", range(6))},
    )
    options = {"input_size": 8, "benchmarks": "corruptions,pgd,autoattack,lipschitz", "autoattack_eps": 0.5}
    first = run(data, model=model, pgd_eps=0.5, out="first", **options)
    assert {item.images for item in first.benchmarks.values()} == {4}
    assert values(first, "imagenet")["top1"] > 0
    assert (values(first, "pgd")["top1"], values(first, "autoattack")["top1"]) == (0, 0)
    assert "mce" not in values(first, "corruptions")
    again = run(data, model=model, input_size=8, benchmarks="corruptions", reference="first")
    assert values(again, "corruptions")["mce"] == pytest.approx(100)
    with pytest.raises(BenchbenchError, match="differs in classes of the head"):
        read_colours(data, input_size=8, benchmarks="corruptions", reference="first", out="whole")


def test_what_cannot_be_scored_is_explained():
    val = {"imagenet": class_folders("val", [0, 1])}
    with pytest.raises(BenchbenchError, match="list their wnids"):
        read_colours(val, reading(HEAD))
    with pytest.raises(BenchbenchError, match="no image of the model's classes"):
        run(val, [7, 8])
    with pytest.raises(BenchbenchError, match="1 of the classes of imagenet-r"):
        run({"imagenet-r": class_folders("r", [1])}, [0, 1])
    Path("typo.txt").write_text(f"{WNIDS[0]}\nn0000")
    with pytest.raises(BenchbenchError, match=r"lists others \(n0000\)"):
        read_colours(val, reading([0, 1]), head_classes="typo.txt")
