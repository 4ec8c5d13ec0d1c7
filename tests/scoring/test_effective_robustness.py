"""Effective robustness reproduces values from timm's results, and is withheld where its trend fails."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logit

from benchbench import BenchbenchError, check, compare, load_result
from benchbench._metrics.metrics import with_derived_metrics
from benchbench._results.schema import MetricValue, Sample, SkippedImage, Subset
from tests.support.made_rows import with_accuracy
from tests.support.made_runs import as_stored_earlier, made_run
from tests.support.samples import WNIDS

KEY = "effective_robustness"
SETS = ("imagenet-v2", "imagenet-sketch", "imagenet-r", "imagenet-a")
SAMPLE = Sample(seed=0, passes=2000, drawn_from=10_000, of_whole_set=True)


def sampled(folder, val, **shifted):
    flags = {"imagenet": val, **{f"imagenet-{name}": top1 for name, top1 in shifted.items()}}
    flags = {name: top1 if np.ndim(top1) else with_accuracy(top1, 2000) for name, top1 in flags.items()}
    return made_run(folder, flags, setup={"sample": SAMPLE})


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return sampled(tmp_path_factory.mktemp("run"), 0.8, r=0.4).benchmarks["imagenet"]


@pytest.fixture
def derived(template):
    def entry(top1, **changes):
        figure = MetricValue(value=top1, low=top1 - 0.1, high=top1 + 0.1)
        return template.model_copy(update={"metrics": {"top1": figure}, "withheld": None} | changes)

    def derive(name, val, top1, clean=None, **own):
        own = {"variant": "matched-frequency" if name == SETS[0] else None} | own
        return with_derived_metrics(name, {"imagenet": entry(val, **clean or {}), name: entry(top1, **own)})

    return derive


@pytest.mark.parametrize(
    ("val", "shifted", "expected"),
    [
        # These are resnet50.a1_in1k and resnet50.fb_swsl_ig1b_ft_in1k at 224 px, in timm's results.
        (80.382, (68.47, 29.641, 40.417, 9.973), (-0.62, -0.89, -2.62, -4.48)),
        (81.146, (71.67, 49.516, 68.38, 29.76), (1.62, 17.73, 24.05, 11.86)),
    ],
)
def test_two_resnets_get_their_known_values(derived, val, shifted, expected):
    found = [derived(name, val, top1).metrics[KEY].value for name, top1 in zip(SETS, shifted, strict=True)]
    assert found == pytest.approx(expected, abs=0.006)


def test_imagenet_a_has_a_flatter_line_up_to_resnet50(derived):
    line = 100 * expit(1.7869 * logit(0.7) - 5.1436)
    assert derived("imagenet-a", 70, 2).metrics[KEY].value == pytest.approx(2 - line)
    for val in (76.13, 76.14):
        assert derived("imagenet-a", val, 4.4).metrics[KEY].value == pytest.approx(0, abs=0.05)


PARTIAL = {"coverage": "subset", "sample": None}


@pytest.mark.parametrize(
    ("val", "changes", "reason"),
    [
        (57.9, {}, "fitted only on models from 57.92 to 87.41"),
        (87.5, {}, "fitted only on models from 57.92 to 87.41"),
        (80, {"variant": "top-images"}, "this copy is top-images"),
        (80, {"variant": None}, "folder's name"),
        (80, {"class_subset": list(WNIDS[:100])}, "all 1,000 classes"),
        (80, PARTIAL, "a subset of imagenet-v2"),
        (80, {"clean": PARTIAL}, "a subset of imagenet,"),
        (80, {"clean": {"subset": Subset(name="robustbench", listed=5000, official=True)}}, "a subset of"),
        (80, {"clean": {"preprocess": "native"}}, "preprocessed differently"),
    ],
)
def test_there_is_no_figure_where_the_trend_does_not_hold(derived, val, changes, reason):
    found = derived("imagenet-v2", val, 70, **changes)
    assert KEY not in found.metrics
    assert reason in found.withheld[KEY]
    assert not found.doubts


@pytest.mark.parametrize(("skipped", "has_figure"), [(3, True), (500, False)])
def test_only_a_few_unreadable_images_are_tolerated(derived, skipped, has_figure):
    files = [SkippedImage(image="a", reason="damaged")] * skipped
    clean = PARTIAL | {"images": 50_000 - skipped, "skipped": files}
    assert (KEY in derived("imagenet-r", 80, 40, clean).metrics) == has_figure


def test_the_interval_and_the_paired_interval_agree_with_a_bootstrap():
    generator = np.random.default_rng(0)
    hardness = generator.random((2, 1, 2000))
    val, shifted = (hardness + 0.1 * generator.random((2, 2, 2000))) % 1 < [[[0.8], [0.83]], [[0.15], [0.3]]]
    runs = [sampled(name, val[place], a=shifted[place]) for place, name in enumerate("ab")]
    draws = generator.integers(2000, size=(2, 2000, 2000))
    rho = 100 * (shifted[:, draws[0]].mean(2) - expit(5.1982 * logit(val[:, draws[1]].mean(2)) - 9.1097))
    records = json.loads(compare(*runs).render("json"))["figures"]
    first, second = (item for item in records if item["metric"] == KEY)
    assert [first["low"], first["high"]] == pytest.approx(np.percentile(rho[0], [2.5, 97.5]), abs=0.4)
    assert second["difference"] == pytest.approx(second["value"] - first["value"], abs=1e-4)
    width = np.ptp(np.percentile(rho[1] - rho[0], [2.5, 97.5]))
    assert second["difference_high"] - second["difference_low"] == pytest.approx(width, rel=0.08)


def test_a_result_file_on_its_own_gets_it_in_every_command(cli):
    fresh = sampled("a", 0.8, sketch=0.4)
    sampled("runs/beyond", 0.9, sketch=0.6)
    as_stored_earlier("a")
    Path("a/result.json").rename("runs/a.json")
    assert load_result("runs/a.json").benchmarks["imagenet-sketch"] == fresh.benchmarks["imagenet-sketch"]
    value = 40 - 100 * expit(1.1932 * logit(0.8) - 2.5051)
    assert check("runs/a.json", require=[f"imagenet-sketch.{KEY}>={limit}" for limit in ("0.5", "+2", "-1")])
    for text in (cli("leaderboard", "runs")[1], compare("runs/a.json", "runs/beyond").render("markdown")):
        assert f"{value:.2f}" in text
        assert "timm's results" in text
        assert "from -4.1 to +4.4" in text
        assert "top-1 on imagenet is 90.00" in text


def test_a_gate_holds_it_only_by_a_rule_and_says_why_it_cannot():
    a, b, beyond = sampled("a", 0.8, r=0.45), sampled("b", 0.85, r=0.45), sampled("beyond", 0.9, r=0.45)
    assert check(b, a)
    Path("rules.toml").write_text(f'[tolerances]\n"imagenet-r.{KEY}" = 1')
    assert [item.status for item in check(b, a, rules="rules.toml").findings] == ["pass", "pass", "fail"]
    with pytest.raises(BenchbenchError, match=r"run of beyond has no .* fitted only"):
        check(a, beyond, rules="rules.toml")
    alone = made_run("alone", {"imagenet-r": with_accuracy(0.4, 200)})
    with pytest.raises(BenchbenchError, match="together with the imagenet set"):
        check(alone, require=f"imagenet-r.{KEY}>=0")


def test_compare_draws_the_runs_to_which_the_trend_applies():
    partial = made_run("partial", {name: with_accuracy(0.7, 200) for name in ("imagenet", "imagenet-a")})
    compare(sampled("usual", 0.8, a=0.2), sampled("beyond", 0.9, a=0.8), partial).write("out")
    svg = Path("out/plots/clean-against-imagenet-a.svg").read_text()
    assert all(text in svg for text in ("usual (", "beyond (", "Trend of 866", "95% of", "Not shown: 1 run"))
    assert "partial" not in svg
