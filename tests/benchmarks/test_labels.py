"""Labels, class masks and what each row records."""

from importlib.resources import files

import pytest
import torch

from benchbench._benchmarks.registry import DATA_SETS
from tests.support.networks import ColourReader, Then
from tests.support.samples import WNIDS, class_folders, read_colours, values


def always(logits):
    return Then(ColourReader(), lambda found: logits.expand_as(found))


def test_the_class_list_is_timms():
    assert list(DATA_SETS["imagenet"].manifest.classes) == WNIDS


@pytest.mark.parametrize(("letter", "total"), [("r", 86_135), ("a", 102_178)])
def test_the_masks_are_the_official_ones(letter, total):
    listed = files("timm.data").joinpath(f"_info/imagenet_{letter}_indices.txt").read_text().split()
    mask = DATA_SETS[f"imagenet-{letter}"].class_map.mask
    assert mask == [int(index) for index in listed]
    assert (len(mask), sum(mask)) == (200, total)


def test_labels_come_from_wnids_not_from_the_folders_present():
    result = read_colours({"imagenet": class_folders("val", [3, 500, 999])})
    assert result.predictions("imagenet")["label"].tolist() == [3, 500, 999]
    assert values(result, "imagenet")["top1"] == 100


@pytest.mark.parametrize(
    ("benchmark", "prediction", "rank"),
    [("imagenet-sketch", 3, 4), ("imagenet-r", 2, 3), ("imagenet-a", 11, 2)],
)
def test_the_whole_official_mask_competes_whichever_folders_exist(benchmark, prediction, rank):
    # Class 3 is in neither mask, 2 is in R's, and 11 and 6 are in both.
    logits = torch.zeros(1000)
    logits[[3, 2, 11, 6]] = torch.tensor([9.0, 8.0, 7.0, 6.0])
    row = read_colours({benchmark: class_folders("set", [6])}, always(logits)).predictions(benchmark).iloc[0]
    assert (row["label"], row["prediction"], row["rank"]) == (6, prediction, rank)

    competing = logits[DATA_SETS[benchmark].class_map.mask or slice(None)].double()
    assert row["confidence"] == pytest.approx(competing.softmax(0).max().item(), rel=1e-5)
    assert row["loss"] == pytest.approx(competing.logsumexp(0).item() - 6, rel=1e-5)


def test_top5_holds_ranks_one_to_five():
    result = read_colours({"imagenet": class_folders("val", [0, 4, 5, 900])}, always(-torch.arange(1000.0)))
    assert result.predictions("imagenet")["rank"].tolist() == [1, 5, 6, 901]
    assert (values(result, "imagenet")["top1"], values(result, "imagenet")["top5"]) == (25, 50)


def test_equal_logits_do_not_count_as_right():
    result = read_colours({"imagenet": class_folders("val", [7, 8])}, always(torch.zeros(1000)))
    assert values(result, "imagenet")["top5"] == 0


def test_classes_ruled_out_with_minus_infinity_are_fine():
    logits = torch.full((1000,), -torch.inf).index_fill(0, torch.tensor([7]), 0)
    assert (
        values(read_colours({"imagenet": class_folders("val", [7, 8])}, always(logits)), "imagenet")["top1"]
        == 50
    )


def test_the_imagenet_200_gap_masks_the_val_images_of_rs_classes():
    # Of the val images in R's classes (1, 1, 2, 4): one is plainly right, and one becomes right once the
    # mask removes class 3 and the tie goes to class 1. Class 5 is not in R.
    clean = class_folders("val", [1, 1, 2, 4, 5], shown=[1, 3, 4, 2, 5])
    renditions = class_folders("r", [1, 2, 4, 6, 8], shown=[1, 4, 6, 8, 9])
    found = values(read_colours({"imagenet": clean, "imagenet-r": renditions}), "imagenet-r")
    assert (found["imagenet_200_top1"], found["top1"], found["imagenet_200_gap"]) == (50, 20, 30)
