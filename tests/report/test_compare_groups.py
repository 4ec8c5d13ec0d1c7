"""Groups of runs: their mean and spread, the interval of a difference, and the members that are refused."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from scipy.stats import ttest_ind, ttest_rel

from benchbench import BenchbenchError, compare
from benchbench._results.schema import Sample
from benchbench._stats.intervals import Linearised
from benchbench._stats.paired import group_change
from tests.report.test_compare import ALEXNET, ONE_EACH, figures, mce_by_image
from tests.report.test_plots import texts
from tests.support.made_runs import chances, made_run

IMAGES = 150


def flags(seed, accuracy):
    return {"imagenet": chances(seed, 0.8, IMAGES, 1), "imagenet-c": chances(seed, accuracy, IMAGES)}


BASE = [flags(seed, accuracy) for seed, accuracy in enumerate((0.40, 0.45, 0.50))]
ANT = [flags(seed, accuracy) for seed, accuracy in enumerate((0.70, 0.72, 0.80), 3)]


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, members in (("base", BASE), ("ant", ANT)):
        for seed, correct in enumerate(members):
            made_run(folder / f"{name}-{seed}", correct)
    (folder / "base-0.log").touch()
    return {name: str(folder / f"{name}-*") for name in ("base", "ant")}


def terms(rows):
    images = len(rows[0])
    scale = np.sqrt(images * (images - 1))
    return [Linearised(row.mean(), (row - row.mean()) / scale, images, 0.0, np.inf) for row in rows]


def test_a_group_is_one_row_with_mean_and_spread_in_every_format(cli, groups):
    before, after = ([mce_by_image(run["imagenet-c"]).mean() for run in runs] for runs in (BASE, ANT))
    comparison = compare(group=groups)
    mce = figures(comparison, "ant")["imagenet-c", "mce"]
    assert (mce["value"], mce["sd"], mce["runs"]) == pytest.approx((np.mean(after), np.std(after, ddof=1), 3))
    assert mce["difference"] == pytest.approx(np.mean(after) - np.mean(before))
    assert (mce["low"], mce["shared_rows_only"]) == (None, False)
    welch = ttest_ind(after, before, equal_var=False).confidence_interval()
    assert (mce["difference_low"], mce["difference_high"]) == pytest.approx(welch, abs=0.5)
    kept = [[100 * run["imagenet-c"].mean() / run["imagenet"].mean() for run in runs] for runs in (BASE, ANT)]
    retention = figures(comparison, "ant")["imagenet-c", "retention"]
    assert retention["difference"] == pytest.approx(np.mean(kept[1]) - np.mean(kept[0]))
    assert json.loads(comparison.render("json"))["groups"]["ant"] == ["ant-0", "ant-1", "ant-2"]
    assert set(pd.read_csv(io.StringIO(comparison.render("csv")))["run"]) == {"base", "ant"}

    words = [word for name, pattern in groups.items() for word in ("--group", f"{name}={pattern}")]
    cell = f"{np.mean(after):.2f} ± {np.std(after, ddof=1):.2f}"
    for flags in ([], ["--details"], ["--format", "markdown"], ["--digits", "2"], ["--out", "out"]):
        assert cell in cli("compare", *words, *flags)[1]
    assert cell in Path("out/report.html").read_text(encoding="utf-8")
    assert "ant (3 runs, subset, 150 images)" in texts("out/plots/clean-against-imagenet-c.svg")


def test_names_never_move_from_a_group_to_a_run(cli, groups):
    made_run("single", {"imagenet": np.arange(8) < 6})
    words = ["compare", "--group", f"base={groups['base']}", "single", "--columns", "imagenet.top1"]
    code, _, message = cli(*words, "--names", "Base,Single")
    assert (code, "A group has the name that --group gives it." in message) == (2, True)
    assert re.search(r"Mine +75\.00", cli(*words, "--names", "Mine")[1])


def test_a_lead_within_the_spread_of_seeds_gets_no_verdict(cli):
    for name, counts in (("a", (200, 300, 400)), ("b", (260, 340, 450))):
        for count in counts:
            made_run(f"runs/{name}{count}", {"imagenet": np.arange(800) < count})
    assert "+7.50 better" in cli("compare", "runs/a200", "runs/b260")[1]
    words = ["compare", "runs", "--group", "a=runs/a*", "--group", "b=runs/b*"]
    assert "+6.25" in (out := cli(*words)[1])
    assert "better" not in out
    assert "b against a: no clear difference" in cli(*words, "--details")[1]


def test_seeds_that_agree_leave_the_interval_over_images():
    first, second = np.random.default_rng(0).random((2, 200)) < 0.6
    found = group_change(terms([first] * 3), terms([second] * 3)).interval()
    assert found == pytest.approx(ttest_rel(1.0 * second, 1.0 * first).confidence_interval())


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(2, 2), (3, 3), (5, 5), (2, 6), (1, 3)])
@pytest.mark.parametrize(("seeds", "recipe"), [((0, 0), 0), ((0, 0), 1), ((0.3, 0.3), 0), ((0.4, 0.05), 0.7)])
def test_the_interval_covers_the_true_difference(sizes, seeds, recipe):
    """A model is right where a sum of normal terms is positive, so its recipe's true accuracy is known."""
    generator, images, trials, covered = np.random.default_rng(0), 400, 2000, 0
    # A single run is a fixed model.
    spreads, skills = [spread * (size > 1) for spread, size in zip(seeds, sizes, strict=True)], (0.3, 0.5)
    true = [
        ndtr(skill / np.sqrt(1.25 + recipe**2 + sd**2)) for skill, sd in zip(skills, spreads, strict=True)
    ]
    for _ in range(trials):
        ease = generator.normal(size=images)
        sides = [
            terms(
                skill + ease + generator.normal(0, recipe, images) + generator.normal(0, sd, (size, 1))
                > generator.normal(0, 0.5, (size, images))
            )
            for skill, sd, size in zip(skills, spreads, sizes, strict=True)
        ]
        low, high = group_change(*sides).interval()
        covered += low <= true[1] - true[0] <= high
    print(f"coverage {covered / trials:.3f}")
    assert covered / trials >= 0.93
    assert min(sizes) < 3 or covered / trials <= 0.995


def test_samples_against_a_whole_run_are_compared_on_the_shared_rows():
    sample = Sample(seed=7, passes=IMAGES, drawn_from=IMAGES, of_whole_set=False)
    whole = made_run("whole", {"imagenet-c": BASE[0]["imagenet-c"]})
    quick = [
        made_run(f"q{n}", {"imagenet-c": run["imagenet-c"]}, shown=ONE_EACH, setup={"sample": sample})
        for n, run in enumerate(ANT)
    ]
    comparison = compare(whole, group={"quick": quick})
    before, *after = (100 * (~run["imagenet-c"] / ALEXNET)[ONE_EACH].mean() for run in (BASE[0], *ANT))
    mce = figures(comparison, "quick")["imagenet-c", "mce"]
    assert (mce["difference"], mce["shared_rows_only"]) == (pytest.approx(np.mean(after) - before), True)
    assert "A single run counts as a fixed model" in comparison.render(details=False)


STOPPED = Sample(seed=0, passes=IMAGES, drawn_from=IMAGES, of_whole_set=False, stopped_early=True)


@pytest.mark.parametrize(
    ("correct", "options", "message"),
    [
        (BASE[1], {"input_size": 384}, r"input size \(224 against 384\)"),
        (
            BASE[1] | {"imagenet-c": BASE[1]["imagenet-c"][:, :90]},
            {},
            r"images \(150 images.* against 90 images",
        ),
        (BASE[1] | {"imagenet": BASE[1]["imagenet"][:, :90]}, {}, "clean images"),
        ({"imagenet": BASE[1]["imagenet"]}, {}, "has no imagenet-c"),
        (BASE[1] | {"imagenet-c": BASE[1]["imagenet-c"][:70]}, {}, "incomplete"),
        (BASE[1], {"shown": ONE_EACH, "setup": {"sample": STOPPED}}, "stopped"),
        (BASE[0], {"name": "s0"}, "same weights"),
    ],
)
def test_members_that_are_not_comparable_are_refused(correct, options, message):
    made_run("s0", BASE[0])
    made_run("s1", correct, **options)
    with pytest.raises(BenchbenchError, match=message):
        compare(group="g=s*", benchmarks="imagenet-c")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--group", "s*"], "needs a name and a pattern"),
        (["--group", "=s*"], "has no name"),
        (["--group", "g=t*"], "matches no run"),
        (["--group", "g=*"], "unfinished/result.json does not exist"),
        (["s0", "--group", "g=s*"], "in both"),
        (["--group", "g=s*", "--group", "h=s[01]"], "in both"),
        (["s0", "--group", "s0=s[12]"], "Two rows are named s0"),
    ],
)
def test_a_bad_group_exits_2(cli, words, message):
    for name in ("s0", "s1", "s2", "unfinished"):
        made_run(name, {"imagenet": np.arange(8) < 4})
    Path("unfinished/result.json").unlink()
    code, out, err = cli("compare", *words)
    assert (code, out) == (2, "")
    assert message in err


def test_what_weakens_a_group_is_warned_of():
    for number in range(3):
        options = {"warnings": ["It may be broken."], "arch": "other"} if number == 2 else {}
        made_run(f"s{number}", {"imagenet": np.arange(8) < 2 * number}, **options)
    shutil.rmtree("s2/predictions")
    comparison = compare(group={"one": "s0", "two": ["s1", "s2"]})
    top1 = figures(comparison, "two")["imagenet", "top1"]
    assert (top1["value"], top1["difference"]) == (37.5, None)
    for words in ("s2 has no rows", "s2: It may be broken", "differ in architecture", "one has only one run"):
        assert words in " ".join(comparison.warnings)
