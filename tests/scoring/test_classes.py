"""Balanced accuracy and the figures by class."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchbench import BenchbenchError, compare, load_result
from benchbench._core.notices import texts
from benchbench._report.run_report import print_result
from benchbench._stats.intervals import ClassAccuracies
from benchbench._stats.paired import change
from tests.support.imbalanced import imbalanced_run
from tests.support.made_runs import chances, made_run
from tests.support.own_sets import StrongestChannel, own_set, run_own
from tests.support.paths import REPOSITORY, STORED

GOLDEN = REPOSITORY / "tests/golden"
EXTRAS = ["speckle_noise", "gaussian_blur", "spatter", "saturate"]


def recalls(rows):
    rows = rows[~rows["corruption"].isin(EXTRAS)]
    return 100 * (rows["prediction"] == rows["label"]).groupby(rows["label"]).mean()


def test_an_imbalanced_set_gets_its_balanced_accuracy_and_a_note(capsys):
    result = imbalanced_run()
    assert result.to_dict()["custom/top1"] == 80
    assert result.to_dict()["custom/balanced_accuracy"] == pytest.approx((95 + 50 + 20) / 3)
    [note] = texts(result.benchmarks["custom"].notices, "note")
    assert all(text in note for text in ("80.0", "55.0", "'common' has 40 images", "'rare' has 5"))
    assert not result.benchmarks["custom"].warnings
    print_result(result)
    for text in (capsys.readouterr().out, (result.path / "report.md").read_text()):
        assert "balanced accuracy" in text
        assert "top-1 weights them by size" in text
        assert "top-5" not in text
    assert result.to_dict()["custom/top5"] == 100


def test_equal_classes_get_no_warning():
    benchmark = run_own(own_set(wrong=1)).benchmarks["custom"]
    assert benchmark.metrics["balanced_accuracy"].value == benchmark.metrics["top1"].value == 75
    assert benchmark.warnings == []


def test_an_official_set_keeps_top5_and_shows_top1_once(capsys):
    print_result(made_run("run", {"imagenet": np.arange(40) < 30}))
    text = capsys.readouterr().out
    assert "top-5" in text
    assert "balanced" not in text


def test_per_class_has_wilsons_intervals():
    expected = [
        (name, images, 100 * right / images, *100 * np.array(interval))
        for name, right, images in (("common", 38, 40), ("middle", 5, 10), ("rare", 1, 5))
        for interval in [stats.binomtest(right, images).proportion_ci(method="wilson")]
    ]
    pd.testing.assert_frame_equal(
        imbalanced_run().per_class("custom"),
        pd.DataFrame(expected, columns=["class", "images", "top1", "low", "high"]),
    )


def test_computed_benchmarks_have_it_too_even_when_sampled():
    result = imbalanced_run(
        benchmarks="custom,corruptions,low-pass,pgd", sample=150, pgd_steps=1, accept="masked-gradients"
    )
    for name in result.benchmarks:
        expected = recalls(result.predictions(name))
        assert result.to_dict()[f"{name}/balanced_accuracy"] == pytest.approx(expected.mean())
        assert result.per_class(name)["top1"].tolist() == pytest.approx(expected.tolist())
        assert result.per_class(name)["images"].tolist() == [40, 10, 5]


def test_a_sample_that_misses_a_class_says_so():
    result = imbalanced_run(sample=2)
    absent = {"common", "middle", "rare"} - set(result.per_class("custom")["class"])
    [note] = [text for text in texts(result.benchmarks["custom"].notices, "note") if "leaves out" in text]
    assert absent
    assert all(name in note for name in absent)


@pytest.mark.parametrize(
    ("run", "name", "images"),
    [("computed", "corruptions", 3), ("archive", "imagenet-r", 1), ("sampled", "imagenet-c", 1)],
)
def test_per_class_reads_released_run_folders(run, name, images):
    result = load_result(GOLDEN / run)
    frame, rows = result.per_class(name), result.predictions(name)
    assert frame["top1"].tolist() == pytest.approx(recalls(rows).tolist())
    assert frame["class"].tolist() == sorted({image.partition("/")[0] for image in rows["image"]})
    assert set(frame["images"]) == {images}


def test_per_class_says_what_it_lacks():
    shutil.copytree(GOLDEN / "computed", "bare", ignore=shutil.ignore_patterns("predictions"))
    for folder, name, message in (
        (GOLDEN / "computed", "cifar10", "has no cifar10"),
        (GOLDEN / "computed", "lipschitz", "has no top-1"),
        (STORED / "format-1", "imagenet-c", "lacks 74 conditions"),
        ("bare", "custom", "Keep the whole run folder"),
    ):
        with pytest.raises(BenchbenchError, match=message):
            load_result(folder).per_class(name)


def test_the_conditions_of_one_image_do_not_count_as_more_images():
    once = np.tile(chances(0, 0.6, 3000, 1), (75, 1))
    result = made_run("run", {"imagenet": once[0], "imagenet-c": once})
    clean, corrupted = (item.metrics["balanced_accuracy"] for item in result.benchmarks.values())
    assert corrupted.high - corrupted.low == pytest.approx(clean.high - clean.low, rel=0.1)


def test_compare_shows_it_where_top1_misleads():
    comparison = compare(imbalanced_run("old"), imbalanced_run("new", model=StrongestChannel(-1)))
    # The second model is right exactly where the first is wrong: 5, 50 and 80%.
    assert "balanced accuracy↑" in comparison.render("markdown")
    assert "-10.00" in comparison.render("markdown")


@pytest.mark.parametrize("conditions", [1, 15])
@pytest.mark.parametrize(
    ("sizes", "accuracies"),
    [
        ([200, 200], [0.9, 0.6]),
        ([300, 30, 10], [0.95, 0.6, 0.3]),
        ([300, 20], [0.99, 0.95]),
        ([300, 5], [0.95, 0.8]),
        ([300, 1], [0.9, 0.7]),
        ([1] * 60, [0.9, 0.7] * 30),
        ([2] * 30, [0.95, 0.9] * 15),
    ],
)
def test_the_intervals_cover_the_truth(sizes, accuracies, conditions):
    """Images differ in difficulty. The second model loses half of its right rows on a fifth of them."""
    generator, truth = np.random.default_rng(0), np.mean(accuracies)
    label = np.repeat(np.arange(len(sizes)), sizes)
    source, usual = np.tile(np.arange(len(label)), conditions), np.array(accuracies)[label]
    found = []
    for _ in range(500):
        first = generator.random(len(source)) < generator.beta(1.5 * usual, 1.5 * (1 - usual))[source]
        lost = (generator.random(len(label)) < 0.2)[source] & (generator.random(len(source)) < 0.5)
        old, new = (
            ClassAccuracies(right, label[source], source, len(label)) for right in (first, first & ~lost)
        )
        estimate = old.balanced
        found.append(
            (estimate.value, estimate.low, estimate.high, *change(old.linearised, new.linearised).interval())
        )
    value, low, high, least, most = np.array(found).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.92
    assert np.mean((least <= -truth / 10) & (-truth / 10 <= most)) >= 0.92
    assert np.mean(high - low) < 2 * 3.92 * value.std()
