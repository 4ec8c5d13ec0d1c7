"""The rules of benchbench check for balanced accuracy, for one class and for every class."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from scipy import stats

from benchbench import BenchbenchError, check
from benchbench._stats.paired import collapsed_classes
from tests.support.imbalanced import SIZES, imbalanced_run
from tests.support.made_runs import made_run
from tests.support.own_sets import StrongestChannel, run_own, tinted
from tests.support.paths import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden"


def cifar_run(folder, lost=0, gained=0):
    """Each class has 200 images and 80% right, except that the cats lose and gain these many."""
    correct = np.arange(2000) < 1600
    cats = np.arange(3, 2000, 10)
    correct[cats[:lost]], correct[cats[200 - gained :]] = False, True
    return made_run(folder, {"cifar10": correct})


def with_tolerances(text):
    Path("rules.toml").write_text(f"tolerance = 5\n[tolerances]\n{text}\n", encoding="utf-8")
    return "rules.toml"


def test_limits_on_balanced_accuracy_and_on_classes():
    run = imbalanced_run()
    for rule, status, value, images in (
        ("custom.top1>=70", "pass", 80, 55),
        ("custom.balanced_accuracy>=70", "fail", 55, 55),
        ("custom.top1[common]>=90", "pass", 95, 40),
        ("custom.top1[ rare ] ≥ 21", "fail", 20, 5),
        ("custom.top1[*]>=20", "pass", 20, 5),
        ("custom.top1[*]>=60", "fail", 20, 5),
    ):
        [finding] = check(run, require=rule).findings
        assert (finding.status, finding.value, finding.images) == (status, value, images), rule
    ceiling = check(run, require=["custom.top1[*]<=90", "custom.top1[*]>=10"]).findings[0]
    assert (ceiling.status, ceiling.value) == ("fail", 95)
    assert "Fails for 2 of 3 classes (rare, middle)" in str(check(run, require="custom.top1[*]>=60"))


@pytest.mark.parametrize("names", [("St. Bernard", "size>=5 [mm]", "a=<b≤c"), ("*", "café", "<b>&'x'")])
def test_a_class_may_have_any_name(cli, names):
    run = imbalanced_run(sizes=dict(zip(names, SIZES.values(), strict=True)))
    typed = [name.replace("*", '"*"').replace("é", "e\u0301") for name in names]
    rules = [f"custom.top1[{name}]>=30" for name in typed]
    assert [finding.value for finding in check(run, require=rules).findings] == [95, 50, 20]
    code, out, _ = cli("check", "run", "--require", rules[2], "--junit", "junit.xml")
    assert code == 1
    assert f"custom.top1[{names[2]}] >= 30" in out
    assert ElementTree.parse("junit.xml").find(".//testcase").get("name") == f"custom.top1[{names[2]}] >= 30"
    rules = with_tolerances(f"'custom.top1[{typed[0]}]' = 1")
    assert [finding.value for finding in check(run, run, rules=rules).findings] == [80, 95]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("cifar10.top1[cats]>=50", "no class 'cats'. Did you mean cat"),
        ("cifar10.top1[]>=50", "no class ''. Its classes are airplane"),
        ("cifar10.ece[cat]<=5", r"Write cifar10.top1\[cat\]"),
        ("cifar10.cat.top1>=50", r"top1\[CLASS\]"),
        ("cifar10.top1[cat>=50", "names no figure"),
        ("cifar10.top1[cat]", "Cannot read the rule"),
        ("cifar10.top1[cat]>=0.8", "in percent"),
    ],
)
def test_a_bad_rule_is_an_error(rule, message):
    with pytest.raises(BenchbenchError, match=message):
        check(cifar_run("run"), require=rule)


def test_a_class_without_images_never_passes():
    run = made_run("run", {"cifar10": np.ones(9, bool)})
    with pytest.raises(BenchbenchError, match="no image of that class"):
        check(run, require="cifar10.top1[truck]>=50")
    [finding] = check(run, require="cifar10.top1[*]>=50").findings
    assert finding.status == "inconclusive"
    assert "No image was scored of truck" in finding.message


def test_a_class_that_falls_behind_the_baseline_fails():
    old, new = cifar_run("old"), cifar_run("new", lost=50, gained=10)
    rules = with_tolerances(
        '"cifar10.balanced_accuracy" = 1\n"cifar10.top1[dog]" = 5\n'
        'cifar10."top1[cat]" = 4\n"cifar10.top1[*]" = 4'
    )
    top1, balanced, dog, cat, every = check(new, old, rules=rules).findings
    assert [item.status for item in (top1, balanced, dog, cat, every)] == [
        "pass",
        "fail",
        "pass",
        "fail",
        "fail",
    ]
    assert (balanced.baseline, balanced.value) == pytest.approx((80, 78))
    assert (every.baseline, every.value, every.images) == (80, 60, 200)
    assert "Fails for 1 of 10 classes (cat)" in every.message
    test = stats.ttest_1samp(np.repeat([-100, 100, 0], [50, 10, 140]), 0)
    for finding, intervals in ((cat, 5), (every, 50)):
        expected = test.confidence_interval(1 - 0.05 / intervals)
        assert (finding.low, finding.high) == pytest.approx(expected, abs=0.3)
    assert check(old, old, rules=rules, strict=True)


@pytest.mark.parametrize(("lost", "passes"), [(8, False), (5, False), (4, True)])
def test_a_rare_class_that_loses_over_half_fails_though_the_mean_holds(lost, passes):
    """Five lost images and no gained one have a chance of 1 in 32."""
    old = imbalanced_run("old", {"common": (60, 0), "middle": (60, 0), "rare": (8, 0)})
    rare = [tinted(2, 2000 + number).tobytes() for number in range(lost)]

    class Blind(StrongestChannel):
        def forward(self, pixels):
            images = (255 * pixels).round().byte().permute(0, 2, 3, 1).numpy()
            is_lost = torch.tensor([image.tobytes() in rare for image in images])[:, None]
            return super().forward(pixels) * (1 - 2 * is_lost.float())

    new = run_own(model=Blind(), out="new", classes=["common", "middle", "rare"])
    verdict = check(new, old, tolerance=10)
    assert (bool(verdict), "top-1 of 'rare' went from 100.00" in str(verdict)) == (passes, not passes)
    Path("rules.toml").write_text('tolerance = 10\ntolerances."custom.top1[*]" = 100')
    assert check(new, old, rules="rules.toml")


def test_equally_good_models_seldom_seem_to_have_a_collapsed_class():
    rng, label = np.random.default_rng(0), np.repeat(np.arange(100), 12)
    alarms = [
        len(collapsed_classes(*rng.random((2, 1200)) < 0.5, label, np.arange(1200), 0.05)) > 0
        for _ in range(1000)
    ]
    assert 0 < np.mean(alarms) <= 0.05


def test_released_runs_take_class_rules():
    rules = with_tolerances('"corruptions.top1[*]" = 1')
    verdict = check(GOLDEN / "computed", GOLDEN / "computed", rules=rules, require="custom.top1[a]>=0")
    assert verdict.headline.startswith("Passed")
    # That release had no balanced accuracy, and this run has every image right.
    assert check(GOLDEN / "computed", require="custom.balanced_accuracy>=50").findings[0].value == 100
    with pytest.raises(BenchbenchError, match="earlier release scored this"):
        check(shutil.copy(GOLDEN / "computed/result.json", "."), require="custom.balanced_accuracy>=50")
