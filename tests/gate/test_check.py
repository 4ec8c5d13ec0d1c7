"""benchbench check"""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from scipy import stats

from benchbench import BenchbenchError, check, evaluate
from benchbench._check.findings import Regression
from benchbench._metrics.paired import pair_runs
from benchbench._results.schema import Sample
from benchbench._stats.intervals import ConditionMeans, Linearised
from benchbench._stats.paired import change
from tests.support import simulation
from tests.support.made_runs import chances, made_run
from tests.support.networks import ColourReader, Then
from tests.support.paths import REPOSITORY
from tests.support.samples import UNNORMALISED, corruption_folders, read_colours

EXAMPLE = REPOSITORY / "docs/examples/test_robustness.py"


def clean_run(folder, lost=0, gained=0, images=2000, **facts):
    """Against the run without either, which is right on its first half."""
    correct = np.arange(images) < images // 2
    correct[:lost] = False
    correct[images - gained :] = True
    return made_run(folder, {"imagenet": correct}, **facts)


def sampled_run(folder, correct, seed=0, budget="quick", **facts):
    images = correct.shape[1]
    shown = np.zeros_like(correct)
    shown[simulation.planned([f"a/{number}" for number in range(images)], seed, budget)] = True
    sample = Sample(seed=seed, passes=int(shown.sum()), drawn_from=images, of_whole_set=False)
    return made_run(folder, {"imagenet-c": correct}, shown=shown, setup={"sample": sample}, **facts)


@pytest.mark.parametrize(
    ("lost", "gained", "tolerance", "status", "code"),
    [
        (60, 10, None, "fail", 1),
        (60, 10, 2.5, "inconclusive", 0),  # Certain, and measured at no more than the tolerance.
        (60, 10, 4, "pass", 0),
        (100, 85, None, "inconclusive", 1),  # Over the tolerance, though within the noise.
        (100, 100, None, "inconclusive", 0),
        (100, 100, 2, "pass", 0),
        (10, 60, 0, "pass", 0),
        (3, 3, None, "pass", 0),
    ],
)
def test_exit_0_needs_proof_or_a_measured_loss_within_the_tolerance(
    cli, lost, gained, tolerance, status, code
):
    [finding] = check(clean_run("new", lost, gained), clean_run("old"), tolerance=tolerance).findings
    assert finding.status == status
    assert finding.value - finding.baseline == pytest.approx((gained - lost) / 20)
    flags = [] if tolerance is None else ["--tolerance", tolerance]
    assert cli("check", "new", "--baseline", "old", *flags)[0] == code
    assert cli("check", "new", "--baseline", "old", "--strict", *flags)[0] == (status != "pass")


def test_a_figure_is_printed_as_its_result_prints_it():
    """153 of 800 is 19.125, but 1 - 647 / 800 is a little more."""
    old, new = (made_run(name, {"cifar10": np.arange(800) < 153}) for name in "ab")
    [finding] = check(new, old).findings
    assert finding.value == finding.baseline == new.benchmarks["cifar10"].metrics["top1"].value == 19.125
    assert "from 19.12 to 19.12" in finding.message


def test_a_large_loss_on_few_images_fails_and_no_loss_says_what_is_not_ruled_out():
    old, same, worse = (
        made_run(name, {"cifar10": np.arange(30) >= lost}) for name, lost in (("a", 0), ("b", 0), ("c", 4))
    )
    assert not check(worse, old)
    verdict = check(same, old)
    assert verdict.headline.startswith("Inconclusive")
    largest = float(re.search(r"a loss of up to ([\d.]+) is not ruled out", str(verdict))[1])
    assert largest >= 100 * stats.binomtest(0, 30).proportion_ci().high


@pytest.mark.parametrize("images", [40, 100, 400, 1000, 5000])
def test_a_loss_at_the_tolerance_is_seldom_proved_to_be_within_it(images):
    """Whole images fail under all of 5 conditions, so the chance of a pass is a binomial sum."""
    condition, source = np.divmod(np.arange(5 * images), images)
    sides = [
        Linearised.of(ConditionMeans(source < lost, condition, source, (5, images)), np.full(5, 0.2))
        for lost in range(30)
    ]
    for lost, side in enumerate(sides):
        least_tolerance = Regression(change(sides[0], side), False, 0, 0.95).largest_loss
        assert stats.binom.cdf(lost, images, least_tolerance) <= 0.0125 or least_tolerance == 1


def test_more_conditions_of_the_same_images_do_not_narrow_an_agreement():
    runs = [made_run(name, {"imagenet": np.ones(40), "imagenet-c": np.ones((75, 40))}) for name in "ab"]
    clean, _, corrupted = check(*runs).findings
    assert (corrupted.status, corrupted.low) == ("inconclusive", pytest.approx(clean.low))


def test_a_sample_of_the_baselines_rows_needs_proof():
    correct = chances(0, 0.5, 300)
    full, quick = made_run("full", {"imagenet-c": correct}), sampled_run("quick", correct)
    assert "the baseline has rows that this run lacks" in str(verdict := check(quick, full))
    assert not verdict
    assert check(quick, full, tolerance=5)
    assert check(full, quick)


def test_the_interval_is_a_paired_t_test_with_allowance_for_the_rules():
    old, new = chances(0, 0.5, 400), chances(1, 0.48, 400)
    mce, top1 = check(made_run("new", {"imagenet-c": new}), made_run("old", {"imagenet-c": old})).findings
    for finding, figure in ((mce, lambda right: ~right / simulation.NORMALISER[:, None]), (top1, np.asarray)):
        expected = stats.ttest_rel(*(100 * figure(item).mean(0) for item in (new, old))).confidence_interval(
            0.975
        )
        assert (finding.low, finding.high) == pytest.approx(expected, abs=1e-3)


def test_the_change_in_retention_agrees_with_a_bootstrap():
    runs = [
        np.vstack([chances(0, clean, 500, 1), chances(0, noisy, 500)])
        for clean, noisy in ((0.8, 0.5), (0.7, 0.45))
    ]
    old, new = (
        made_run(f"run-{n}", {"imagenet": item[0], "imagenet-c": item[1:]}) for n, item in enumerate(runs)
    )
    means = np.array([[item[0], item[1:].mean(0)] for item in runs])
    drawn = means[..., np.random.default_rng(0).integers(500, size=(2000, 500))].mean(-1)
    change = pair_runs(old, new, "imagenet-c", with_clean=True).change("retention")
    assert change.first == pytest.approx(100 * means[0, 1].mean() / means[0, 0].mean())
    assert change.standard_error == pytest.approx(
        100 * np.diff(drawn[:, 1] / drawn[:, 0], axis=0).std(), rel=0.06
    )


def test_the_images_asked_for_would_decide():
    [finding] = check(clean_run("new", 100, 85), clean_run("old")).findings
    assert f"About {finding.images_needed:,} images would tell" in finding.message
    scale = finding.images_needed // 2000
    assert not check(
        clean_run("a", 100 * scale, 85 * scale, 2000 * scale), clean_run("b", images=2000 * scale)
    )


def test_one_model_passes_against_itself_but_agreement_on_few_images_proves_nothing():
    assert check(clean_run("a", images=10), "a", strict=True, tolerance=0)
    assert check(clean_run("b", images=10), "a").findings[0].status == "inconclusive"


def test_a_full_run_and_a_sample_meet_on_their_shared_rows():
    correct = chances(0, 0.5, 300)
    full, quick = (
        made_run("full", {"imagenet-c": correct}, name="net"),
        sampled_run("quick", correct, name="net"),
    )
    for verdict in (check(quick, full, strict=True), check(full, quick, strict=True)):
        mce = verdict.findings[0]
        assert verdict
        assert mce.value == mce.baseline == pytest.approx(quick.benchmarks["imagenet-c"].metrics["mce"].value)
    assert not check(sampled_run("worse", chances(0, 0.35, 300)), full)


def test_extra_corruptions_need_not_match():
    correct = chances(0, 0.5, 20, 95)
    runs = [made_run(f"run-{n}", {"imagenet-c": correct[:n]}, name="net") for n in (75, 95)]
    assert check(*runs, strict=True)
    assert (
        runs[0].benchmarks["imagenet-c"].data_checksum == runs[1].benchmarks["imagenet-c"].headline_checksum
    )


C = chances(0, 0.5, 100)


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (lambda: made_run("new", {"imagenet": C[0]}), "has no imagenet"),
        (lambda: made_run("new", {"imagenet": C[0], "imagenet-c": C}), "has no imagenet;"),
        (lambda: made_run("new", {"imagenet-c": C[:74]}), "incomplete: it lacks 1 condition, such as jpeg"),
        (lambda: made_run("new", {"imagenet-c": C}, setup={"protocol": 2}), "protocol version ("),
        (lambda: made_run("new", {"imagenet-c": C}, input_size=384), "input size ("),
        (lambda: made_run("new", {"imagenet-c": C}, setup={"generated": True}), "origin of the files"),
        (lambda: made_run("new", {"imagenet-c": C[:, :99]}), "val_00000100.JPEG under"),
        (lambda: sampled_run("new", C[:, :80]), "drawn from 80 images"),
        (lambda: shutil.rmtree(made_run("new", {"imagenet-c": C}).path / "predictions"), "whole run folder"),
        (lambda: None, "does not exist"),
    ],
)
def test_runs_that_do_not_compare_never_pass(cli, make, difference):
    made_run("old", {"imagenet-c": C})
    make()
    for run, baseline in (("new", "old"), ("old", "new")):
        code, out, error = cli("check", run, "--baseline", baseline, "--tolerance=100", "--junit=j.xml")
        assert (code, out) == (2, "")
        assert difference in error
        assert difference in ElementTree.parse("j.xml").find(".//error").text


def test_samples_of_other_seeds_and_other_bytes_do_not_compare(monkeypatch):
    old = sampled_run("old", C)
    with pytest.raises(BenchbenchError, match=r"seed 0 against .* seed 1"):
        check(sampled_run("new", C, seed=1), old)
    monkeypatch.setattr("tests.support.made_runs.FIRST_CHECKSUM", 1)
    with pytest.raises(BenchbenchError, match="differ in the bytes of 100 files"):
        check(sampled_run("new", C), old)


def test_an_interrupted_run_never_passes():
    run = clean_run("run")
    shutil.copytree("run/predictions", "run/.benchbench-cache/imagenet-c")
    with pytest.raises(BenchbenchError, match="imagenet-c stopped part way"):
        check(run, require="imagenet.top1>=10")
    assert check(run, require="imagenet.top1>=10", benchmarks="imagenet")


@pytest.mark.parametrize(
    ("rule", "holds"),
    [
        ("imagenet.top1>=50", True),
        ("imagenet.top1>50", False),
        ("'ImageNet.Top-1 \u2265 49,5 %'", True),
        ("imagenet.top1>=0.5%", True),
        ("imagenet-c.fog.error<=25", True),
        ("imagenet_c.noise.ce < 25", False),
        ("imagenet-c.retention>=150", True),
    ],
)
def test_absolute_rules(rule, holds):
    correct = {"imagenet": np.arange(4) < 2, "imagenet-c": np.tile(np.arange(4) < 3, (75, 1))}
    assert check(made_run("run", correct), require=rule).passed == holds


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({}, "nothing to check"),
        ({"require": "imagenet.top1=50"}, "Cannot read the rule"),
        ({"require": "imagenet.top1>=0.75"}, "Write 75"),
        ({"require": "imagenet.top1<=90"}, "would pass any worse model. Write 'imagenet.top1 >= 90'"),
        ({"require": "imagenet.ece>5"}, "Write 'imagenet.ece < 5'"),
        ({"require": "imagenet.top1>=5", "accept": "anything"}, "Bad value for accept"),
        ({"require": "imagenet.topp1>=5"}, "Did you mean top1"),
        ({"require": "imagenet.mce<=5"}, "has no imagenet.mce"),
        ({"require": "imagenet-r.top1>=5"}, "has no imagenet-r"),
        ({"require": "imagenet.top1>=5", "tolerance": 1}, "no baseline"),
        ({"require": "imagenet.top1>=5", "baseline": ""}, "is not a run"),
        ({"baseline": "run", "tolerance": float("nan")}, "finite"),
        ({"baseline": "run", "tolerance": -1}, "tolerance"),
        ({"baseline": "run", "benchmarks": ""}, "benchmarks"),
    ],
)
def test_rules_that_cannot_be_checked_are_errors(options, match):
    with pytest.raises(BenchbenchError, match=match):
        check(clean_run("run"), **options)


RULES = 'baseline = "../old"\nrequire = ["imagenet.top1>=40"]\ntolerances.imagenet.top1 = 5\n'


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("rules.toml", "format = 1\n" + RULES, "utf-8-sig"),
        ("rules.toml", "[check]\r\n" + RULES.replace("\n", "\r\n"), "utf-16"),
        ("pyproject.toml", '[project]\nname = "x"\n[tool.benchbench.check]\n' + RULES, "utf-8"),
    ],
)
def test_rules_files(monkeypatch, name, text, encoding):
    run, _ = clean_run("new", 60), clean_run("old")
    Path("ci/deeper").mkdir(parents=True)
    Path("ci", name).write_bytes(text.encode(encoding))
    monkeypatch.chdir("ci/deeper")
    verdict = check(
        run, rules=None if name == "pyproject.toml" else f"../{name}", require="imagenet.top1>=48"
    )
    assert [(finding.rule, finding.status) for finding in verdict.findings] == [
        ("imagenet.top1 >= 40", "pass"),
        ("imagenet.top1 >= 48", "fail"),
        ("imagenet.top1 loses at most 5", "pass"),
    ]


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ("[tool.benchbench.check]\ntolerence = 1", "unknown key, 'tolerence'. Did you mean tolerance"),
        ("[tool.benchbench.chek]\ntolerance = 1", "unknown key, 'chek'"),
        ("[tool.bench-bench.check]\ntolerance = 1", "which nothing reads"),
        ("[tool.benchbnch.check]\ntolerance = 1", "which nothing reads"),
        ("[tools.benchbench.check]\ntolerance = 1", "which nothing reads"),
        ("[benchbench.check]\ntolerance = 1", "which nothing reads"),
        ("[check]\ntolerance = 1", "which nothing reads"),
        ("[tool.benchbench]\ntolerance = 1", "move tolerance under"),
        ("[tool.benchbench.check]\nformat = 2", "Upgrade benchbench"),
        ("[tool.benchbench.check]\ntolerance = true", "Bad value for tolerance"),
        ("[tool.benchbench.check.tolerances]\nimagenet.ece = 1", "no paired interval"),
        ("[tool.benchbench.check.tolerances]\nimagenet-c.mce = 1", "has no imagenet-c"),
        ("[tool.benchbench.check]\nrequire = \u201cx\u201d", "straight quotes"),
    ],
)
def test_mistakes_in_a_rules_file_are_errors(text, match):
    Path("pyproject.toml").write_text(text, "utf-8")
    with pytest.raises(BenchbenchError, match=match):
        check(clean_run("run"), "run")


def test_a_range_has_a_limit_on_each_side():
    run = clean_run("run")
    assert check(run, require=["imagenet.top1>=40", "imagenet.top1<=60"])
    assert not check(run, require=["imagenet.top1>=40", "imagenet.top1<=45"])


@pytest.mark.parametrize(
    "nested", ['[project]\nname = "x"\n[tool.benchmark]', "[tool.benchbench.eval]\nseed = 1"]
)
def test_a_nested_project_file_does_not_hide_the_rules(monkeypatch, nested):
    run = clean_run("run")
    Path("pyproject.toml").write_text('[tool.benchbench.check]\nrequire = "imagenet.top1>=90"')
    Path("package").mkdir()
    monkeypatch.chdir("package")
    Path("pyproject.toml").write_text(nested)
    assert not check(run, run)


def test_reports_keep_names_as_text(cli, monkeypatch):
    name = '<b>&"|[x](y)\x1b\uffff'
    clean_run("new", 100, 100, name=name)
    clean_run("old")
    Path("step.md").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step.md")
    rules = ["--require=imagenet.top1>=60", "--require=imagenet.top1>=40"]
    code, out, _ = cli(
        "check", "new", "--baseline=old", *rules, "--junit=out/j.xml", "--summary=s.md", "--json"
    )
    assert (code, json.loads(out)["name"], json.loads(out)["passed"]) == (1, name, False)
    suite = ElementTree.parse("out/j.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped", "errors")] == ["3", "1", "1", "0"]
    assert name[:-2] in suite.get("name")
    summary = Path("s.md").read_text("utf-8")
    assert r'\<b\>\&"\|\[x\](y)' in summary
    assert Path("step.md").read_text("utf-8") == f"earlier\n\n{summary}"


def test_resnet18_fails_against_resnet50_on_real_predictions(real_data):
    errors, _ = simulation.real_errors(real_data)
    small, large = (made_run(name, {"imagenet-c": ~wrong}) for name, wrong in zip("ab", errors, strict=True))
    assert not check(small, large)
    assert check(large, small, strict=True)


def test_after_a_mistyped_flag_the_advice_to_delete_the_record_works(cli):
    clean_run("run")
    Path("run/run.json").touch()
    assert cli("eval", "model.pt", "--out", "run", "--quik")[0] == 2
    code, _, errors = cli("check", "run", "--require", "imagenet.top1>=5")
    assert code == 2
    assert (
        f"Fix that eval's error and run it again, or delete {Path('run/unfinished.json').absolute()}"
        in errors
    )
    Path("run/unfinished.json").unlink()
    assert cli("check", "run", "--require", "imagenet.top1>=5")[0] == 0


@pytest.mark.slow
def test_commands_on_results_do_not_import_torch():
    clean_run("runs/a")
    commands = [
        ["--help"],
        ["check", "runs/a", "--baseline=runs/a"],
        ["compare", "runs/a"],
        ["leaderboard", "runs"],
    ]
    script = "import sys; from benchbench._cli import main\n"
    script += f"print([*map(main, {commands})], 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[-1] == "[0, 0, 0, 0] False"


@pytest.mark.slow
def test_the_pytest_example_passes_and_fails(cli, tmp_path, monkeypatch):
    [example] = [value for name, value in runpy.run_path(EXAMPLE).items() if name.startswith("test_")]
    cli(
        "data", "pack", f"imagenet-c={corruption_folders('c', [1, 2])}", "--quick", "--out=imagenet-c.parquet"
    )
    read_colours({"imagenet-c": "c"}, out="baseline")
    # In the place of model.pt.
    models = iter([ColourReader(), Then(ColourReader(), torch.zeros_like)])
    monkeypatch.setattr(
        "benchbench.evaluate", lambda _, **rest: evaluate(next(models), **rest, **UNNORMALISED)
    )
    example(tmp_path)
    with pytest.raises(AssertionError, match=r"fail: imagenet-c\.mce <= 70"):
        example(tmp_path / "blind")
