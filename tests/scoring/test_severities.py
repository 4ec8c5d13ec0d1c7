import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchbench import BenchbenchError, check, compare, evaluate, gate, load_result
from tests.support.changed_answers import OWN
from tests.support.made_runs import chances, made_run
from tests.support.own_sets import StrongestChannel, tinted

GOLDEN = Path(__file__).parents[1] / "golden"
# All 19 corruptions, of which the last four are extra. The new model is worse only at severity 5.
OLD = chances(0, 0.6, 300, 95) & chances(1, 0.8, 300, 95)
NEW = np.where(np.arange(95)[:, None] % 5 == 4, OLD & chances(2, 0.7, 300, 95), OLD)


@pytest.fixture
def runs():
    return made_run("old", {"imagenet-c": OLD}), made_run("new", {"imagenet-c": NEW})


def by_image(flags, severity):
    return 100 * flags[severity - 1 : 75 : 5].mean(0)


def test_a_column_has_its_interval_and_its_paired_difference(runs):
    comparison = compare(*runs, columns="imagenet-c.5.top1,imagenet-c.1.error=Mild")
    table = pd.read_csv(io.StringIO(comparison.render("csv")))
    assert table["imagenet-c.5.top1"].tolist() == [round(by_image(side, 5).mean(), 2) for side in (OLD, NEW)]
    assert table["Mild"][1] == round(100 - by_image(NEW, 1).mean(), 2)
    lines = json.loads(comparison.render("json"))["figures"]
    [line] = [item for item in lines if (item["run"], item["metric"]) == ("new", "5.top1")]
    own = stats.ttest_1samp(by_image(NEW, 5), 0).confidence_interval()
    paired = stats.ttest_rel(by_image(NEW, 5), by_image(OLD, 5)).confidence_interval()
    assert (line["low"], line["high"]) == pytest.approx(own, abs=0.2)
    assert (line["difference_low"], line["difference_high"]) == pytest.approx(paired, abs=0.01)
    details = comparison.render("markdown", details=True)
    assert all(text in details for text in ("top-1 at severity 5", f"{line['difference_low']:+.2f}"))


def test_groups_get_a_mean_and_a_difference(runs):
    for name, flags in (("old2", chances(3, 0.5, 300, 95)), ("new2", chances(4, 0.4, 300, 95))):
        made_run(name, {"imagenet-c": flags})
    comparison = compare(group={"old": "old*", "new": "new*"}, columns="imagenet-c.5.top1")
    old, new = (
        item for item in json.loads(comparison.render("json"))["figures"] if item["metric"] == "5.top1"
    )
    assert old["value"] == pytest.approx(by_image(np.hstack([OLD, chances(3, 0.5, 300, 95)]), 5).mean())
    assert new["difference"] == pytest.approx(new["value"] - old["value"], abs=1e-5)


def test_limits_and_tolerances(runs):
    top1 = by_image(NEW, 5).mean()
    verdict = check("new", require=[f"imagenet-c.5.top1>={top1 - 0.1}", f"imagenet-c.5.error<{99.9 - top1}"])
    assert [item.status for item in verdict.findings] == ["pass", "fail"]
    Path("rules.toml").write_text(
        "tolerance = 9\n[tolerances]\nimagenet-c.5.top1 = 9\nimagenet-c.4.error = 9"
    )
    findings = check("new", "old", rules="rules.toml").findings
    assert [item.rule.split()[0] for item in findings if item.status != "pass"] == ["imagenet-c.5.top1"]


def test_what_has_no_figure_says_why(runs):
    for rule, message in (
        ("6.top1>=5", "only severities 1, 2, 3, 4 and 5"),
        ("5.top1<=5", "any worse model"),
    ):
        with pytest.raises(BenchbenchError, match=message):
            check("new", require=[f"imagenet-c.{rule}"])
    with pytest.raises(BenchbenchError, match="only severities"):
        compare(*runs, columns="imagenet-c.6.top1")
    with pytest.raises(BenchbenchError, match=r"has no imagenet\.5\.top1"):
        check(made_run("clean", {"imagenet": OLD[0]}), require=["imagenet.5.top1>=5"])
    shutil.rmtree("new/predictions")
    with pytest.raises(BenchbenchError, match="Keep the whole run folder"):
        check("new", require=["imagenet-c.5.top1>=5"])


def test_a_stored_sample_weighs_its_corruptions_equally():
    rows = load_result(GOLDEN / "sampled_computed").predictions("corruptions").query("severity == 3")
    expected = 100 * (rows["rank"] == 1).groupby(rows["corruption"], observed=True).mean().mean()
    [finding] = check(GOLDEN / "sampled_computed", require=["corruptions.3.top1>=5"]).findings
    assert finding.value == pytest.approx(expected)


def test_the_gate_holds_a_perturbation_to_one_severity():
    def swapped(image, severity):
        return image.roll(int(severity == 5), 0)

    items = [(tinted(number % 3, number), number % 3) for number in range(150)]
    options = {**OWN, "perturbations": {"swap": swapped}}
    evaluate(StrongestChannel(), items, out="base", **options)
    for severity, passes in ((4, True), (5, False)):
        rules = {"require": [f"swap.{severity}.top1>=50"], "tolerance": 20}
        verdict = gate(StrongestChannel(), "base", items, out=f"run{severity}", **rules, **options)
        assert (verdict.passed, verdict.passes < 900) == (passes, True)
        assert f"top-1 at severity {severity}" in str(verdict)
