"""The figures of a comparison, and what it refuses to compare."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

import benchbench
from benchbench import BenchbenchError, compare
from benchbench._results.schema import Sample, Subset
from tests.support.made_runs import chances, made_run

# Hendrycks and Dietterich's, in the order of ImageNet-C's corruptions.
ALEXNET = np.repeat(
    [
        *(0.886428, 0.894468, 0.922640, 0.819880, 0.826268, 0.785948, 0.798360, 0.866816),
        *(0.826572, 0.819324, 0.564592, 0.853204, 0.646056, 0.717840, 0.606500),
    ],
    5,
)[:, None]
IMAGES = 150
GOOD = {"imagenet": chances(1, 0.8, IMAGES, 1), "imagenet-c": chances(1, 0.6, IMAGES)}
POOR = {"imagenet": chances(2, 0.8, IMAGES, 1), "imagenet-c": chances(2, 0.3, IMAGES)}
ONE_EACH = np.arange(IMAGES) % 75 == np.arange(75)[:, None]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return made_run(tmp_path_factory.mktemp("runs") / "good", GOOD, parameters=25_557_032, gmacs=4.089)


@pytest.fixture(scope="module")
def poor(tmp_path_factory):
    return made_run(tmp_path_factory.mktemp("runs") / "poor", POOR, gmacs=None)


def figures(comparison, run):
    records = json.loads(comparison.render("json"))["figures"]
    return {(item["benchmark"], item["metric"]): item for item in records if item["run"] == run}


def rows_of(comparison, title):
    """The Markdown table under this title, by its first column."""
    table = comparison.render("markdown").partition(f"### {title}")[2].split("\n\n")[1]
    return {row[0]: row[1:] for row in (line[2:-2].split(" | ") for line in table.splitlines())}


def mce_by_image(flags):
    return 100 * (~flags / ALEXNET).mean(axis=0)


def test_differences_are_from_the_first_run_with_paired_t_intervals(good, poor):
    found = figures(compare(good, poor), "poor")
    before, after = (mce_by_image(run["imagenet-c"]) for run in (GOOD, POOR))
    mce = found["imagenet-c", "mce"]
    assert (mce["value"], mce["difference"]) == pytest.approx((after.mean(), (after - before).mean()))
    assert (mce["difference_low"], mce["difference_high"]) == pytest.approx(
        ttest_rel(after, before).confidence_interval(), abs=0.05
    )
    kept = [100 * run["imagenet-c"].mean() / run["imagenet"].mean() for run in (GOOD, POOR)]
    assert found["imagenet-c", "retention"]["difference"] == pytest.approx(kept[1] - kept[0])
    assert {key for (_, key), item in found.items() if item["difference"] is None} == {"ece"}
    assert not any(item["shared_rows_only"] for item in found.values())


def test_the_tables_name_metric_direction_and_coverage_and_mark_the_best(good, poor):
    comparison = compare([poor.path, good.path / "result.json"])
    own = rows_of(comparison, "Each run's own figures")
    assert own["Run"][2:] == [
        "ImageNet val top-1↑ (subset)",
        "ImageNet-C mCE↓ (subset)",
        "ImageNet-C retention↑ (subset)",
    ]
    assert (own["good"][:2], own["poor"][:2]) == (["25.6", "4.09"], ["1.0", "unknown"])
    before, after = (mce_by_image(run["imagenet-c"]).mean() for run in (POOR, GOOD))
    assert own["good"][3].startswith(f"**{after:.2f}** (")
    assert own["poor"][3].startswith(f"{before:.2f} (")
    assert own["good"][4].startswith("**")
    assert rows_of(comparison, "Each run minus poor")["good"][1].startswith(rf"{after - before:.2f}\* (")

    before, after = (100 * (~run["imagenet-c"][45:50]).mean() / 0.819324 for run in (POOR, GOOD))
    fog = rows_of(comparison, "ImageNet-C by corruption")["fog"]
    assert [cell.split()[0] for cell in fog] == [
        f"{before:.2f}",
        f"**{after:.2f}**",
        rf"{after - before:.2f}\*",
    ]
    assert str(comparison).startswith(
        "good against poor: better on ImageNet-C mCE, ImageNet-C retention; no clear difference on"
    )
    assert comparison.warnings == []


def test_a_set_without_a_normaliser_shows_errors():
    flags = {"cifar10-c": chances(1, 0.7, 20)}
    table = rows_of(compare(made_run("small", flags, input_size=32)), "CIFAR-10-C by corruption")
    assert table["Corruption"] == ["small error↓ (subset)"]
    assert table["mean error"] == [f"{100 * (~flags['cifar10-c']).mean():.2f}"]


def without_rows():
    made_run("other", POOR)
    shutil.rmtree("other/predictions")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: made_run("other", POOR, input_size=384), "input size (224 against 384)"),
        (lambda: made_run("other", {"imagenet-c": POOR["imagenet-c"][:, :90]}), "different images"),
        (lambda: made_run("other", {"imagenet-c": POOR["imagenet-c"][:70]}), "is incomplete"),
        (without_rows, "has no rows"),
    ],
)
def test_runs_that_do_not_pair_keep_their_figures_and_get_no_difference(cli, good, make, reason):
    make()
    for runs in ((good.path, "other"), ("other", good.path)):
        code, out, err = cli("compare", *runs, "--format", "json", "--benchmarks", "ImageNet_C")
        records = json.loads(out)["figures"]
        assert code == 0
        assert {item["difference"] for item in records} == {None}
        assert {item["run"] for item in records if item["value"]} == {"good", "other"}
        for text in (err, records[-1]["why_no_difference"]):
            assert reason.split(" (")[0] in text
    comparison = compare(good, "other", benchmarks=["imagenet-c"])
    text = comparison.render("markdown")
    assert reason in text
    # A run without its rows still says that it ran on the same images.
    is_comparable = make is without_rows
    assert ("**" in text.replace("**Warning:**", "")) == is_comparable
    assert rows_of(comparison, "ImageNet-C by corruption")["fog"][1].endswith("†") != is_comparable
    assert str(Path.cwd()) not in text


def test_a_run_that_is_not_comparable_does_not_compete_for_the_best(good, poor):
    comparison = compare(
        poor, good, made_run("large", {"imagenet-c": chances(1, 0.9, IMAGES)}, input_size=384)
    )
    mce = {run: row[3] for run, row in rows_of(comparison, "Each run's").items()}
    assert [run for run in mce if "**" in mce[run]] == ["good"]
    assert [run for run in mce if "†" in mce[run]] == ["large"]
    assert figures(comparison, "good")["imagenet-c", "mce"]["difference"] < 0


def test_later_runs_are_held_against_each_other_where_the_first_lacks_the_benchmark(good):
    first = made_run("first", {"imagenet": GOOD["imagenet"]})
    fewer = made_run("fewer", {"imagenet-c": POOR["imagenet-c"][:, :90]})
    warnings = " ".join(compare(first, good, fewer).warnings)
    assert "first lacks imagenet-c" in warnings
    assert "The imagenet-c runs of good and fewer differ in images (150 images" in warnings


def test_retention_over_other_clean_images_cannot_be_compared(good):
    comparison = compare(good, made_run("other", POOR | {"imagenet": POOR["imagenet"][:, :100]}))
    differences = rows_of(comparison, "Each run minus good")["other"]
    assert [cell == "n/a" for cell in differences] == [True, False, True]
    assert rows_of(comparison, "Each run's")["other"][4].split()[0].endswith("†")
    assert any("Retention and relative mCE" in warning for warning in comparison.warnings)


def test_an_extra_corruption_on_other_images_cannot_be_compared():
    flags = chances(1, 0.5, 8, 80)
    halves = [(np.arange(80)[:, None] < 75) | (np.arange(8) % 2 == half) for half in (0, 1)]
    comparison = compare(
        made_run(name, {"imagenet-c": flags}, shown=half) for name, half in zip("ab", halves, strict=True)
    )
    found = figures(comparison, "b")
    assert [found["imagenet-c", key]["difference"] for key in ("mce", "speckle_noise.ce")] == [0, None]
    assert (
        "a and b have extra corruptions of imagenet-c on different images, so those cannot be compared."
        in comparison.warnings
    )


def test_a_metric_of_a_later_release_is_left_out(good):
    content = json.loads(good.to_json())
    content["benchmarks"]["imagenet"]["metrics"]["novel"] = {"value": 1, "low": 0, "high": 2}
    Path("later.json").write_text(json.dumps(content))
    found = figures(compare("later.json", benchmarks="imagenet"), "good")
    assert {key for _, key in found} == {"top1", "balanced_accuracy", "top5", "ece"}


def test_a_sample_against_a_whole_run_says_that_differences_are_over_the_shared_rows(good):
    sample = Sample(seed=7, passes=IMAGES, drawn_from=IMAGES, of_whole_set=False)
    quick = made_run("quick", {"imagenet-c": POOR["imagenet-c"]}, shown=ONE_EACH, setup={"sample": sample})
    comparison = compare(good, quick, benchmarks="imagenet-c")
    before, after = (100 * (~run["imagenet-c"] / ALEXNET)[ONE_EACH].mean() for run in (GOOD, POOR))
    mce = figures(comparison, "quick")["imagenet-c", "mce"]
    assert (mce["paired_first"], mce["difference"]) == pytest.approx((before, after - before))
    assert mce["shared_rows_only"] is True
    assert "150 passes with seed 7" in mce["title"]
    assert "‡" in rows_of(comparison, "Each run minus good")["quick"][0]
    assert "over the rows that both have" in comparison.warnings[0]
    assert "**" not in rows_of(comparison, "Each run's")["good"][2]


@pytest.mark.parametrize(
    ("official", "words"),
    [(True, "RobustBench's list"), (False, "an unofficial stand-in for RobustBench's list")],
)
def test_a_subset_is_named(official, words):
    subset = Subset(name="robustbench", listed=IMAGES, official=official)
    text = compare(made_run("run", {"imagenet": GOOD["imagenet"]}, setup={"subset": subset})).render(
        "markdown"
    )
    assert f"top-1↑ (subset, {words})" in text
    assert f"images, {words})" in text


def test_the_classes_and_conditions_that_lost_most_come_first():
    right = np.ones((75, 4), bool)
    wrong = right.copy()
    wrong[47], wrong[:30, 1], wrong[0, 2], right[60:, 3] = False, False, False, False
    comparison = compare(made_run("a", {"imagenet-c": right}), made_run("b", {"imagenet-c": wrong}))
    losses = json.loads(comparison.render("json"))["losses"]
    lost = {
        kind: [(item["name"], item["difference"]) for item in losses if item["kind"] == kind]
        for kind in ("class", "condition")
    }
    assert lost["class"] == [
        ("goldfish (n01443537)", pytest.approx(-100 * 31 / 75)),
        ("great white shark (n01484850)", pytest.approx(-100 * 2 / 75)),
        ("tench (n01440764)", pytest.approx(-100 / 75)),
    ]
    assert lost["condition"][:2] == [("fog/3", -100), ("gaussian_noise/1", -50)]
    assert "lost most" not in str(comparison)


def test_the_tables_of_losses_leave_out_classes_of_few_images():
    right = np.ones(95, bool)
    wrong = right.copy()
    # The images go to the ten classes in turn, so the first five have ten each, and the rest nine.
    wrong[[0, 10, 1]], wrong[9::10], right[2] = False, False, False
    runs = made_run("a", {"cifar10": right}, input_size=32), made_run("b", {"cifar10": wrong}, input_size=32)
    rows = rows_of(comparison := compare(runs), "The classes in which b lost most")
    assert [(name.split()[0], row[2].split()[0]) for name, row in list(rows.items())[2:]] == [
        ("airplane", "-20.00"),
        ("automobile", "-10.00"),
    ]
    assert "of 5 classes of 10 images or more, 2 lost and 1 gained" in str(comparison)
    assert "overstated" in str(comparison)


def test_runs_of_one_name_are_told_apart(good):
    flags = {"imagenet": GOOD["imagenet"]}
    one, two, taken = (
        made_run(folder, flags, name=name) for folder, name in (("a", "net"), ("b", "net"), ("c", "net (a)"))
    )

    def names(*runs):
        return [run["name"] for run in json.loads(compare(runs).render("json"))["runs"]]

    assert names(one, two, good) == ["net (a)", "net (b)", "good"]
    assert names(one, one) == ["net (run 1)", "net (run 2)"]
    assert names(one, two, taken) == ["net (run 1)", "net (run 2)", "net (a)"]
    assert one.name == "net"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a run"),
        (["gone"], "does not exist"),
        (["run", ""], "is not a run"),
        (["run", "--benchmarks", "imagenet-r"], "None of these runs has imagenet-r"),
        (["run", "--benchmarks", "imagenet-x"], "Did you mean"),
        (["run", "--benchmarks", ","], "is empty"),
        (["run", "--format", "pdf"], "latex"),
        (["run", "--out", "table.pdf"], ".tex"),
        (["run", "--out", ""], "is empty"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, arguments, message):
    made_run("run", {"imagenet": GOOD["imagenet"]})
    code, out, err = cli("compare", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_the_function_refuses_what_is_no_run_or_format(good):
    with pytest.raises(BenchbenchError, match="3 is not a run"):
        benchbench.compare(good, 3)
    with pytest.raises(BenchbenchError, match="no format 'tex'"):
        benchbench.compare(good).render("tex")
