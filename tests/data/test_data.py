"""Finding data sets, and refusing folders that would give a wrong figure."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageFile

from benchbench import BenchbenchError
from tests.support.networks import ColourReader
from tests.support.samples import (
    C_GROUPS,
    C_NAMES,
    THREE_D_NAMES,
    WNIDS,
    class_folders,
    corruption_folders,
    noise,
    read_colours,
    refused,
    save,
    showing,
    val_id,
    values,
)


def test_all_six_sets_are_found_under_their_usual_names():
    class_folders("data/ImageNet/val", [6, 11])
    class_folders("data/ImageNet/train", [1, 2, 3])
    corruption_folders("data/ImageNet-C", [6], right_up_to=2)
    corruption_folders("data/imagenet_3dcc", [6], THREE_D_NAMES, right_up_to=4)
    class_folders("data/imagenet-r/imagenet-r", [6, 11], shown=[6, 6])
    class_folders("data/imagenet-a", [6, 11, 13, 15], shown=[6] * 4)
    class_folders("data/sketch", [6], shown=[7])
    result = read_colours(None, data_root="data")
    assert {name: values(result, name)["top1"] for name in result.benchmarks} == {
        "imagenet": 100,
        "imagenet-c": 40,
        "imagenet-3dcc": 80,
        "imagenet-r": 50,
        "imagenet-a": 25,
        "imagenet-sketch": 0,
    }


def test_the_root_comes_from_the_environment_and_named_data_outranks_it(monkeypatch):
    class_folders("data/imagenet-val", [6])
    class_folders("data/imagenet-a", [6])
    class_folders("data/imagenet-r", [6])
    monkeypatch.setenv("BENCHBENCH_DATA", "data")
    result = read_colours({"imagenet-a": class_folders("mine", [6, 11])}, benchmarks="imagenet-a, imagenet")
    assert {name: found.images for name, found in result.benchmarks.items()} == {
        "imagenet": 1,
        "imagenet-a": 2,
    }


def test_group_folders_change_nothing():
    for group, names in C_GROUPS.items():
        corruption_folders(f"grouped/{group}", [6], names, right_up_to=3)
    assert values(read_colours({"imagenet-c": "grouped"}), "imagenet-c")["top1"] == 60


def test_clutter_links_and_odd_names_change_nothing():
    folder = class_folders("my dàta", [6])
    for clutter in (
        "README.txt",
        f"{WNIDS[6]}/._x.JPEG",
        f"{WNIDS[6]}/Thumbs.db",
        f"{WNIDS[6]}/.cache/a.jpg",
    ):
        (folder / clutter).parent.mkdir(exist_ok=True)
        (folder / clutter).write_text("x")
    save("elsewhere/0.0001_digital clock _ cafe\u0301_0.86.jpg", showing(11))
    (folder / WNIDS[11]).symlink_to(Path("elsewhere").absolute())
    rows = read_colours({"imagenet-a": folder}).predictions("imagenet-a")
    assert rows["image"].tolist() == [val_id(6, 1), f"{WNIDS[11]}/0.0001_digital clock _ caf\u00e9_0.86.jpg"]
    assert rows["prediction"].tolist() == [6, 11]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_utf8_is_scored():
    save(Path("set", WNIDS[6], os.fsdecode(b"caf\xe9.jpg")), showing(6))
    assert values(read_colours({"imagenet-r": "set"}), "imagenet-r")["top1"] == 100


def test_renamed_val_files_still_pair_with_the_corrupted_ones():
    save(f"val/{WNIDS[6]}/ILSVRC2012_val_00000001_{WNIDS[6]}.png", showing(6))
    result = read_colours({"imagenet": "val", "imagenet-c": corruption_folders("c", [6])})
    assert result.benchmarks["imagenet-c"].clean.paired


@pytest.mark.parametrize("remove", ["fog/5", f"fog/5/{WNIDS[6]}"])
def test_a_missing_or_empty_condition_gives_incomplete_and_warns_once(remove, caplog):
    shutil.rmtree(corruption_folders("c", [6]) / remove)
    result = read_colours({"imagenet-c": "c"}).benchmarks["imagenet-c"]
    assert (result.coverage, result.metrics, len(result.conditions)) == ("incomplete", {}, 74)
    assert caplog.text.count("fog/5") == 1


@pytest.mark.parametrize(
    ("benchmark", "files", "message"),
    [
        ("imagenet", [], "is empty"),
        ("imagenet-c", [], "is empty"),
        ("imagenet", ["a.JPEG"], "no class folders"),
        ("imagenet", ["0/a.jpg", "1/a.jpg"], "ambiguous.*count the classes present"),
        ("imagenet", [val_id(0, 1), "tench/a.jpg"], "not named by wnid: tench"),
        ("imagenet", [f"a/{val_id(0, 1)}", f"b/{val_id(1, 2)}"], r"several places \(a, b\)"),
        ("imagenet", [f"splits/train-1k/{val_id(0, 1)}"], "only training images"),
        ("imagenet", [f"{WNIDS[0]}/a_{WNIDS[1]}.JPEG"], "its name gives another class"),
        ("imagenet", ["n99999999/a.jpg"], "not among the 1000"),
        ("imagenet-r", [val_id(0, 1)], "not among the 200 of ImageNet-R: n01440764"),
        ("imagenet", [f"{WNIDS[0]}/more/a.jpg"], "another folder, more"),
        ("imagenet", [val_id(0, 1), val_id(0, 1).replace(".", " (1).")], "count twice"),
        ("imagenet-c", [val_id(0, 1)], "gaussian_noise/1/n01440764"),
        ("imagenet-c", ["noise.tar"], "noise.tar is not a tar"),
        ("imagenet-c", [f"fog/1/{val_id(0, 1)}", f"weather/fog/1/{val_id(0, 1)}"], "same condition"),
        ("imagenet-3dcc", [f"fog/1/{val_id(0, 1)}"], "No imagenet-3dcc images"),
    ],
)
def test_a_wrong_layout_is_refused(benchmark, files, message):
    Path("set").mkdir()
    for file in files:
        save(f"set/{file}", showing(0))
    refused({benchmark: "set"}, message)


def test_more_images_than_the_official_set_are_refused():
    folder = class_folders("set", [6]) / WNIDS[6]
    for number in range(7500):
        (folder / f"{number}.jpg").touch()
    refused({"imagenet-a": "set"}, "7,501 images")


def test_a_fault_in_the_last_set_stops_the_first_from_running():
    refused({"imagenet": class_folders("val", [6]), "imagenet-sketch": "nowhere"}, "nowhere does not exist")


@pytest.mark.parametrize("skip", [False, True])
def test_another_edition_of_imagenet_c_is_refused(skip):
    save(f"c/fog/1/{val_id(0, 1)}", showing(0, (299, 299)))
    refused({"imagenet-c": "c"}, "299 x 299.*224 px release", skip_unreadable=skip)


def test_asking_for_what_is_not_there():
    class_folders("data/imagenet-val", [6])
    refused(None, "No data given")
    refused(None, "No data for imagenet-r", data_root="data", benchmarks=["imagenet-r"])
    refused({"imagenet-sketches": "data"}, "Did you mean imagenet-sketch")
    refused(None, "No data set found", data_root="data/imagenet-val")
    class_folders("data/val", [6])
    refused(None, "Several folders could be imagenet", data_root="data")


def test_an_archive_that_failed_to_download_is_not_passed_over():
    class_folders("data/imagenet-val", [6])
    Path("data/imagenet-r.tar").write_text("<!DOCTYPE html>")
    refused(None, "imagenet-r.tar is a web page", data_root="data")


def test_any_wrappers_letter_case_and_link_loops_change_nothing():
    for name in C_NAMES:
        for severity in "12345":
            save(f"set/my copy/Ünpacked/{name.upper()}/{severity}/{WNIDS[6].upper()}/a.PNG", showing(6))
    save(f"set/my copy/Ünpacked/FOG/1/{WNIDS[6].upper()}/.ipynb_checkpoints/a-checkpoint.png", showing(7))
    Path("set/my copy/again").symlink_to(Path("set").absolute())
    rows = read_colours({"imagenet-c": "set"}).predictions("imagenet-c")
    assert rows["image"].tolist() == [f"{WNIDS[6]}/a.PNG"] * 75


def test_an_image_over_the_pixel_limit_is_refused_undecoded(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    Path("set", WNIDS[6]).mkdir(parents=True)
    Path("set", val_id(6, 1)).write_bytes(b"P6 20000 20000 255\n")
    refused({"imagenet": "set"}, "over the limit of 150,000,000 pixels")


def test_a_folder_named_for_another_set_stops_until_that_is_accepted(caplog):
    data = {"imagenet": class_folders("ImageNet-R", [6])}
    refused(data, "its name says imagenet-r")
    read_colours(data, accept="other-set")
    assert "its name says imagenet-r" in caplog.text


def cut_short(path):
    save(path, noise(0), format="JPEG").write_bytes(path.read_bytes()[:5000])


def link_to_nothing(path):
    path.unlink()
    path.symlink_to("gone")


DAMAGE = [
    cut_short,
    link_to_nothing,
    lambda path: path.write_bytes(b""),
    lambda path: path.write_text("<html>"),
]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_broken_image_stops_the_run_and_finished_work_stays(damage, monkeypatch, without_recheck):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = {"imagenet": class_folders("val", range(10))}
    damage(Path("val", val_id(7, 8)))
    with pytest.raises(BenchbenchError, match=f"{val_id(7, 8)}.*skip_unreadable=True"):
        read_colours(data, batch_size=3)
    assert ImageFile.LOAD_TRUNCATED_IMAGES

    Path("val", val_id(7, 8)).unlink()
    save(Path("val", val_id(7, 8)), showing(7))
    model = ColourReader()
    assert read_colours(data, model).benchmarks["imagenet"].conditions[0].correct == 10
    assert model.images_seen == 1


def test_skipping_records_each_image_and_shifts_no_label():
    data = {"imagenet": class_folders("val", range(7))}
    for label, damage in zip([0, 2, 3, 5], DAMAGE, strict=True):
        damage(Path("val", val_id(label, label + 1)))
    result = read_colours(data, skip_unreadable=True, batch_size=2)
    skipped = result.benchmarks["imagenet"].skipped
    assert [item.image for item in skipped] == [val_id(label, label + 1) for label in (0, 2, 3, 5)]
    assert "truncated" in skipped[0].reason
    assert result.predictions("imagenet")["prediction"].tolist() == [1, 4, 6]
    assert values(result, "imagenet")["top1"] == 100
    with pytest.raises(BenchbenchError, match="Cannot read the image"):
        read_colours(data)


def test_skipping_a_whole_condition_makes_the_set_incomplete():
    cut_short(corruption_folders("c", [6]) / "snow/2" / val_id(6, 1))
    result = read_colours({"imagenet-c": "c"}, skip_unreadable=True).benchmarks["imagenet-c"]
    assert result.coverage == "incomplete"
    assert (result.skipped[0].corruption, result.skipped[0].severity) == ("snow", 2)


def test_skipping_everything_is_an_error():
    cut_short(class_folders("val", [6]) / val_id(6, 1))
    with pytest.raises(BenchbenchError, match="No imagenet image can be read"):
        read_colours({"imagenet": "val"}, skip_unreadable=True)
