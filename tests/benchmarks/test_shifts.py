import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchbench import BenchbenchError, check, compare, evaluate, load_result
from benchbench._data.plan import list_data
from benchbench._options import DataOptions
from tests.support.containers import as_folder, as_parquet, as_zip, encoded
from tests.support.networks import ColourReader
from tests.support.own_sets import CLASSES, StrongestChannel, own_set, run_own, tinted
from tests.support.samples import save


def figures(result, name):
    return {key: metric.value for key, metric in result.benchmarks[name].metrics.items()}


def corrupted_set(wrong_by_folder, suffix="png", each=4, size=32):
    for folder, wrong in wrong_by_folder.items():
        for label, name in enumerate(CLASSES):
            for number in range(each):
                image = tinted((label + (number < wrong)) % 3, hash((wrong, label, number)) % 10**6)
                save(f"c/{folder}/{name}/{number}.{suffix}", image.resize((size, size)))


def test_each_shift_gets_its_retention_and_gap_to_the_clean_set():
    own_set(each=10, wrong=2)
    shifts = {
        "site2": own_set("two", 5, wrong=2, first=20),
        "Night_1": own_set("night", 8, wrong=4, first=40),
    }
    result = run_own(shifts=shifts)
    for name, top1 in (("site2", 60), ("Night_1", 50)):
        found = figures(load_result("run"), name)
        assert (found["top1"], found["retention"], found["gap"]) == pytest.approx(
            (top1, top1 / 0.8, 80 - top1)
        )
        assert not result.benchmarks[name].clean.paired
        assert not result.benchmarks[name].warnings
    assert check("run", require=["site2.retention>=74", "night-1.gap<=31"])
    assert not check("run", require="site2.gap<=19")
    assert "site2" in Path("run/report.md").read_text()


def test_the_gap_has_newcombes_interval_for_independent_sets():
    # Newcombe (1998), Table II, example (a), method 10: 56/70 - 48/80.
    for folder, images, right in (("own", 70, 56), ("two", 80, 48)):
        for number in range(images):
            label = number % 3
            save(
                f"{folder}/{CLASSES[label]}/{number}.png",
                tinted((label + (number >= right)) % 3, 10 * images + number * 1000),
            )
    gap = run_own(shifts={"two": "two"}).benchmarks["two"].metrics["gap"]
    assert (gap.low, gap.high) == pytest.approx((5.24, 33.39), abs=0.01)


def test_a_shift_that_lacks_a_class_keeps_the_clean_sets_labels_and_says_so():
    own_set(each=4)
    for number in range(3):
        save(f"own/a/{number}.png", tinted(1, number))
    shutil.rmtree(own_set("two", first=50) / "a")
    shift = run_own(shifts={"two": "two"}, classes=None).benchmarks["two"]
    assert (shift.metrics["top1"].value, shift.coverage) == (100, "subset")
    assert any("100.0% instead of 75.0%" in notice.text for notice in shift.notices)


def test_a_copy_of_the_clean_set_is_no_shift():
    for file in own_set(each=10).glob("*/*.png"):
        as_folder("copy", {f"{file.parent.name}/other-{file.name}": file.read_bytes()})
    for path in ("own", "copy"):
        with pytest.raises(BenchbenchError, match=r"100% of its images are byte-identical.*accept='copies'"):
            run_own(shifts={"two": path})
    assert figures(run_own(shifts={"two": "copy"}, accept="copies"), "two")["retention"] == 100
    shutil.copy("own/a/0.png", own_set("two", 10, first=50) / "a")
    assert not run_own(shifts={"two": "two"}).benchmarks["two"].warnings


@pytest.mark.parametrize(("shared", "stops"), [(0, False), (50, False), (1500, True)])
def test_copies_are_found_among_samples_of_large_sets(shared, stops):
    for name, first in (("own", 0), ("two", 5000 - shared)):
        as_zip(f"{name}.zip", {f"{CLASSES[n % 3]}/{n}.png": b"%d" % n for n in range(first, first + 5000)})
    _, shift = list_data(DataOptions(data="custom=own.zip", shifts="two=two.zip")).values()
    assert [notice.kind for notice in shift.notices if notice.is_doubt] == ["copies"] * stops


def test_numbers_that_may_count_only_the_classes_present_stop_the_run():
    own_set()
    files = {f"{n}.png": encoded(tinted(2 * (n % 2), 70 + n)) for n in range(4)}
    as_parquet("two.parquet", files, [0, 1, 0, 1])
    with pytest.raises(BenchbenchError, match=r"count the classes present.*numbering"):
        run_own(shifts={"two": "two.parquet"})
    assert figures(run_own(shifts={"two": "two.parquet"}, numbering="two=index"), "two")["top1"] == 50
    as_parquet("two.parquet", files, [0, 1, 0, 1], ["a", "c"])
    assert figures(run_own(shifts={"two": "two.parquet"}), "two")["top1"] == 100


def test_a_class_that_the_clean_set_lacks_is_refused():
    own_set()
    (own_set("two") / "c").rename("two/d")
    with pytest.raises(BenchbenchError, match="not a class of two: d"):
        run_own(shifts={"two": "two"})


def test_the_clean_sets_label_file_never_labels_a_shift():
    for folder in ("own", "two"):
        for number in range(6):
            save(f"{folder}/{number}.png", tinted(number % 3, number))
    Path("labels.csv").write_text("".join(f"{number}.png,{CLASSES[number % 3]}\n" for number in range(6)))
    with pytest.raises(BenchbenchError, match="shift two have no labels"):
        run_own(shifts={"two": "two"}, labels="labels.csv")


def test_another_clean_set_in_the_folder_withholds_retention():
    own_set()
    run_own(shifts={"two": own_set("two", wrong=1, first=50)})
    shift = run_own(own_set("other", wrong=2, first=20)).benchmarks["two"]
    assert not {"retention", "gap"} & shift.metrics.keys()
    assert "other images" in shift.warnings[0]
    assert figures(run_own(shifts={"two": "two"}), "two")["retention"] == 75


def test_a_set_laid_out_by_corruption_is_paired_whatever_its_extensions():
    own_set(wrong=1)
    corrupted_set({"rain/1": 1, "rain/2": 2, "Dirty lens/1": 2, "Dirty lens/2": 3}, "bmp")
    result = run_own(shifts={"camera": "c"})
    camera, found = load_result("run").benchmarks["camera"], figures(result, "camera")
    assert (found["top1"], found["retention"], found["gap"]) == pytest.approx((50, 50 / 0.75, 25))
    assert (camera.coverage, camera.images, camera.clean.paired) == ("full", 12, True)
    assert camera.corruptions["rain"].error.value == 37.5
    assert check(result, require=["camera.rain.error<=38", "camera.dirty-lens.error<=63"])
    chosen = run_own(shifts={"camera": "c"}, corruptions="rain", severities=2, out="rain").benchmarks[
        "camera"
    ]
    assert [(item.corruption, item.severity, item.correct) for item in chosen.conditions] == [("rain", 2, 6)]


def test_uneven_severities_put_the_mean_in_doubt():
    own_set()
    corrupted_set({"rain/1": 1, "rain/2": 2, "snow/1": 3})
    with pytest.raises(BenchbenchError, match="lack severities"):
        run_own(shifts={"camera": "c"})
    camera = run_own(shifts={"camera": "c"}, accept="missing-files").benchmarks["camera"]
    assert camera.metrics["top1"].value == 50
    assert "(snow)" in camera.doubts[0]


@pytest.mark.parametrize(("size", "geometry"), [(96, "as stored at 96 x 96"), (32, "squash to 96 x 96")])
def test_corrupted_crops_are_not_cropped_again(size, geometry):
    own_set()
    corrupted_set({"rain/1": 1}, size=size)
    assert (
        run_own(shifts={"camera": "c"}, input_size=96).benchmarks["camera"].geometry[0].startswith(geometry)
    )


def test_a_shift_of_imagenet_takes_its_labels():
    for folder, classes in (("val", (0, 1)), ("mine", (0, 0))):
        for wnid, shown in zip(("n01440764", "n01443537"), classes, strict=True):
            save(f"{folder}/{wnid}/1.png", Image.new("RGB", (300, 260), (0, shown, len(folder))))
    stated = {"mean": "0,0,0", "std": "1,1,1", "channels": "rgb", "input_size": 224}
    result = evaluate(ColourReader(), {"imagenet": "val"}, shifts={"mine": "mine"}, out="run", **stated)
    assert figures(load_result("run"), "mine")["retention"] == 50
    assert result.benchmarks["mine"].geometry == result.benchmarks["imagenet"].geometry


def test_retention_and_gap_are_held_to_a_baseline():
    class BlindToC(StrongestChannel):
        def forward(self, pixels):
            logits = super().forward(pixels)
            logits[:, 2] -= 100 * (pixels.mean((1, 2, 3)) < 0.3)
            return logits

    own_set(each=30)
    for file in own_set("night", each=30, first=100).rglob("*.png"):
        save(file, Image.fromarray(np.asarray(Image.open(file)) // 2))
    before = run_own(shifts={"night": "night"}, out="before")
    after = run_own(model=BlindToC(), shifts={"night": "night"}, out="after")
    Path("rules.toml").write_text('[tolerances]\n"night.gap" = 5\n"night.retention" = 5\n')
    findings = {item.rule: item for item in check(after, before, rules="rules.toml").findings}
    gap = findings["night.gap loses at most 5"]
    assert (gap.status, gap.baseline, gap.value) == ("fail", 0, pytest.approx(100 / 3))
    # A third of 90 paired images changed, which gives a standard error of 5 points.
    assert gap.high - gap.value == pytest.approx(2.55 * 5.3, rel=0.15)
    assert findings["night.retention loses at most 5"].value == pytest.approx(200 / 3)
    assert "night" in str(compare(before, after))


def test_benchmarks_can_name_only_some_shifts():
    own_set()
    result = run_own(shifts={"one": own_set("one", first=50), "two": "absent"}, benchmarks="one")
    assert list(result.benchmarks) == ["custom", "one"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data custom=own --shift own", "give it a name"),
        ("--data custom=own --shift a.b=own", "--shift (a.b)"),
        ("--data custom=own --shift ImageNet_R=own", "already a benchmark named imagenet-r"),
        ("--data custom=own --shift a=own --perturbation A=f.py:f", "already a benchmark named a"),
        ("--data custom=own --shift two=absent", "two data absent does not exist"),
        ("--shift two=own", "two needs a clean set"),
    ],
)
def test_bad_shifts_are_explained(cli, arguments, message):
    own_set()
    Path("model.pt").touch()
    code, _, error = cli("eval", "model.pt", *arguments.split())
    assert (code, message in error) == (2, True), error
