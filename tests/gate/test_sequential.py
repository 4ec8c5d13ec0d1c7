import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from benchbench import BenchbenchError, check, compare, evaluate, gate, load_result
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.text import all_of
from benchbench._data.containers import folder as folders
from benchbench._stats import betting
from tests.support import gate_simulation as simulation
from tests.support.containers import as_folder, as_tar, encoded
from tests.support.networks import ColourReader
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, tinted
from tests.support.paths import REPOSITORY
from tests.support.samples import C_NAMES, UNNORMALISED, save
from tests.support.simulation import real_errors

ITEMS = [(tinted(number % 3, number), number % 3) for number in range(900)]
OTHERS = [(tinted(number % 3, number), number % 3) for number in range(900, 1500)]
OWN = {**STATED, "classes": CLASSES, "quiet": True, "workers": 0}
NOISE = {"benchmarks": "corruptions", "corruptions": "gaussian_noise,contrast", "severities": "1,2"}


def own_gate(model=None, baseline="base", data=ITEMS, **options):
    return gate(
        model or StrongestChannel(), baseline, data, **{**OWN, "out": "run", "tolerance": 5, **options}
    )


def own_baseline(data=ITEMS, **options):
    return evaluate(StrongestChannel(), data, **{**OWN, "out": "base", **options})


def statuses(verdict):
    return {finding.rule.split()[0]: finding.status for finding in verdict.findings}


def test_betting_holds_its_error_rate_where_conditions_differ():
    # The conditions' means are +0.6 and -0.6, and a long run of each would fool a bet that follows them.
    rng, sign = np.random.default_rng(0), np.repeat([1, -1], 20)
    draws = np.where(rng.random((1000, 50, 40)) < 0.8, sign, -sign).astype(float)
    assert 0 < np.mean([betting.is_above(blocks, 0, -1, 1, 0.1) for blocks in draws]) <= 0.1
    assert all(-0.2 < betting.lower_bound(blocks, -1, 1, 1e-4) < 0 for blocks in draws[:10])


@pytest.mark.parametrize(("images", "passes"), [(3000, 3000), (3000, 900), (200, 15_000), (12, 900)])
def test_every_prefix_is_balanced_and_bets_never_meet_an_image_twice(images, passes):
    order = simulation.ordered(images, passes, seed=3)
    rows = order.outcomes
    assert len(set(rows.source[: order.independent])) == order.independent == min(images, passes) // 75 * 75
    for size in (75, 110, 450, 899):
        counts = np.bincount(rows.condition[:size], minlength=75)
        assert counts.min() > 0
        assert counts.max() - counts.min() <= (0 if size % 75 == 0 and size <= images else 2)
        per_class = Counter(rows.source_names[source].partition("/")[0] for source in rows.source[:size])
        assert max(per_class.values()) - min(per_class.values()) <= 1


def test_the_simulated_gate_keeps_its_error_rates_and_stops_soon(real_data):
    errors = real_errors(real_data)[0]
    for make, status, most in (
        (simulation.resnet18, "fail", 500),
        (simulation.with_changes(0.02, 0.05), "fail", 4000),
        (simulation.with_changes(0, 0), "pass", 2500),
        (simulation.with_changes(0, 0.01), "pass", 15_000),
    ):
        found = simulation.simulate(errors, make, 75)
        assert np.mean([item[:2] == (status, True) for item in found]) >= 0.95
        assert np.median([item.passes for item in found]) <= most
    small = simulation.simulate(errors, simulation.swapped_by_image, 200, images=100, passes=7500)
    assert np.mean([item[:2] == ("fail", True) for item in small]) <= 0.025
    few = {"images": 100, "passes": 7500, "classes": 4, "tolerance": 0.01, "rules": ["top1"]}
    assert "pass" not in {
        item.status for item in simulation.simulate(errors, simulation.failing_images(0.01), 50, **few)
    }
    worse = simulation.simulate(errors, simulation.with_mce_loss(errors, 0.005, 0.01), 100)
    assert np.mean([item[:2] == ("pass", True) for item in worse]) <= 0.05


def test_an_equal_model_passes_early_and_a_later_eval_reuses_its_rows(cli, without_recheck):
    own_baseline(**NOISE)
    verdict = own_gate(model := StrongestChannel())
    assert statuses(verdict) == {"custom.top1": "pass", "corruptions.top1": "pass"}
    assert verdict.passes < 400
    overhead = model.images - verdict.passes
    assert overhead < 10
    again = own_gate(model := StrongestChannel())
    assert (again.passes, model.images) == (verdict.passes, overhead)

    stopped = load_result("run")
    assert {item.coverage for item in stopped.benchmarks.values()} == {"stopped early"}
    for options in ({"baseline": "base"}, {"require": "custom.top1>=5"}):
        with pytest.raises(BenchbenchError, match=r"stopped the .* early"):
            check("run", **options)
    assert "n/a" in str(compare("base", "run"))
    board = cli("leaderboard", "run")[1]
    assert "Ranked by" not in board
    assert "stopped early, so not ranked" in board

    finished = evaluate(model := StrongestChannel(), ITEMS, out="run", **OWN, **NOISE)
    assert model.images - overhead == 900 * 5 - verdict.passes
    assert finished.benchmarks == load_result("base").benchmarks


def test_a_compressed_tar_gives_the_verdict_and_rows_of_its_folder():
    files = {f"{CLASSES[label]}/{number}.png": encoded(image) for number, (image, label) in enumerate(ITEMS)}
    own_baseline(data={"custom": as_folder("own", files)})
    for out, path in (("loose", "own"), ("packed", as_tar("own.tar.gz", files, "gz"))):
        assert set(statuses(own_gate(data={"custom": path}, out=out)).values()) == {"pass"}
    assert load_result("packed").to_json() == load_result("loose").to_json()


def test_it_stops_at_the_first_failure_without_writing_anything():
    baseline = own_baseline(out=False, shifts={"two": OTHERS[:600]})
    verdict = own_gate(StrongestChannel(1), baseline, shifts={"two": OTHERS[:600]}, out=False)
    assert (bool(verdict), verdict.passes <= 3 * 32) == (False, True)
    [failure] = [finding for finding in verdict.findings if finding.status == "fail"]
    assert (failure.value, failure.baseline, failure.low <= -100 < failure.high < 0) == (0, 100, True)
    assert not list(Path().iterdir())


def test_passes_go_where_a_rule_is_open():
    own_baseline(shifts={"two": OTHERS[:600]})
    Path("rules.toml").write_text('[tolerances]\n"two.top1" = 1')
    assert own_gate(shifts={"two": OTHERS[:600]}, rules="rules.toml", tolerance=10)
    images = {name: item.images for name, item in load_result("run").benchmarks.items()}
    assert images["two"] > 4 * images["custom"]


def test_at_the_budget_it_judges_as_check_does():
    own_baseline()
    model = StrongestChannel(shift=3)
    model.register_buffer("other_weights", torch.ones(1))
    verdict = own_gate(model, tolerance=0.5, max_passes=100)
    assert (verdict.passes, load_result("run").benchmarks["custom"].coverage) == (100, "sample")
    [ours], [theirs] = verdict.findings, check("run", "base").findings
    assert (ours.status, ours.low, ours.high) == ("inconclusive", theirs.low, theirs.high)
    assert f"about {theirs.images_needed - 100:,} more passes" in ours.message
    assert ours.message.endswith("The baseline has 800 more rows, so raise max_passes=.")
    assert not verdict
    whole = own_gate(model, tolerance=0.5)
    assert (bool(whole), whole.passes, whole.findings[0].status) == (True, 900, "inconclusive")
    assert not own_gate(model, tolerance=0.5, strict=True)


@pytest.mark.parametrize(("limit", "status"), [("custom.top1>=60", "pass"), ("custom.top1>=95", "fail")])
def test_a_limit_is_decided_early_too(limit, status):
    items = [(image, (label + (number % 5 == 0)) % 3) for number, (image, label) in enumerate(ITEMS)]
    own_baseline(items)
    verdict = own_gate(data=items, require=limit)
    finding = verdict.findings[0]
    assert (finding.status, finding.low < 80 < finding.high, verdict.passes < 400) == (status, True, True)


def test_a_rule_that_needs_all_rows_keeps_its_benchmarks_running():
    own_baseline(ITEMS[:150], exif="apply", **NOISE)
    verdict = own_gate(data=ITEMS[:150], require="corruptions.retention>=99", tolerance=20)
    assert (bool(verdict), verdict.passes) == (True, 150 * 5)
    assert load_result("run").benchmarks == load_result("base").benchmarks


def test_a_budget_too_small_for_retention_is_refused_with_one_that_works():
    own_baseline(ITEMS[:150], **NOISE)
    options = {"data": ITEMS[:150], "require": "corruptions.retention>=90", "tolerance": 20}
    with pytest.raises(BenchbenchError, match=r"max.passes.300 or more"):
        own_gate(**options, max_passes=299)
    assert statuses(own_gate(**options, max_passes=300))["corruptions.retention"] == "pass"
    close = own_gate(**options | {"require": "corruptions.retention>=99"}, max_passes=300)
    assert (bool(close), statuses(close)["corruptions.retention"]) == (False, "inconclusive")


@pytest.mark.parametrize("to_the_end", ["custom", "two"])
def test_a_stop_withholds_retention_and_casts_no_doubt_on_the_data(to_the_end):
    shifts = {"two": OTHERS[:600]}
    own_baseline(shifts=shifts)
    verdict = own_gate(shifts=shifts, require=f"{to_the_end}.top1[*]>=50", strict=True)
    assert set(statuses(verdict).values()) == {"pass"}
    shift = load_result("run").benchmarks["two"]
    assert ("retention" in shift.metrics, shift.doubts) == (False, None)
    assert any("which would bias that" in warning for warning in shift.warnings)


def test_a_small_set_under_many_conditions_stays_uncertain():
    def dim(image, severity):
        return image / severity

    class BlindToOne(StrongestChannel):
        def forward(self, pixels):
            # It fails one image under every condition, which is one failure and not five.
            is_it = (pixels[:, 0, 0, 0] == 0)[:, None]
            return super().forward(pixels).roll(1, 1).where(is_it, 20 * pixels.mean((2, 3)))

    items = [(image.copy(), label) for image, label in ITEMS[:12]]
    items[0][0].putpixel((0, 0), (0, 0, 0))
    own_baseline(items, perturbations={"dim": dim})
    verdict = own_gate(BlindToOne(), data=items, perturbations={"dim": dim}, tolerance=1, benchmarks="dim")
    assert (statuses(verdict), verdict.findings[0].images, verdict.passes) == (
        {"dim.top1": "inconclusive"},
        12,
        60,
    )


def test_other_data_or_settings_than_the_baselines_are_refused():
    own_baseline(ITEMS[:90], shifts={"two": OTHERS[:30]})
    usual = {"data": ITEMS[:90], "benchmarks": "custom", "overwrite": True}
    for options, message in (
        ({"data": [(image.rotate(90), label) for image, label in ITEMS[:90]]}, "in the bytes of item"),
        ({"data": ITEMS[:60]}, "lacks 30 images"),
        ({"data": ITEMS[:99]}, "has 9 images that the baseline's custom lacks"),
        ({"benchmarks": None, "shifts": {"two": ITEMS[:30], "new": ITEMS[:30]}}, "baseline has no new"),
        ({"input_size": 16}, r"input size \(32 against 16\)"),
        ({"benchmarks": None}, "has two, which this command does not define"),
        ({"require": "imagenet.top1>=5"}, "has no imagenet"),
        ({"out": "base"}, "is the baseline"),
        ({"max_passes": 0}, "above 0"),
        ({"sample": 10}, "chooses its own sample"),
        ({"baseline": None}, "needs the run"),
    ):
        with pytest.raises(BenchbenchError, match=message):
            own_gate(**{**usual, **options})


def test_the_default_folder_is_never_the_baselines():
    baseline = own_baseline(out=None)
    assert own_gate(baseline=baseline.path, out=None)
    assert load_result(baseline.path).benchmarks["custom"].coverage == "full"


@pytest.fixture(scope="module")
def imagenet_c(tmp_path_factory):
    root = tmp_path_factory.mktemp("gate")
    for number in range(16):
        save(root / f"{number}.png", Image.new("RGB", (224, 224), (0, number % 2, number)))
        for condition in (f"{name}/{level}" for name in C_NAMES for level in range(1, 6)):
            file = root / f"c/all/{condition}/{('n01440764', 'n01443537')[number % 2]}/{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            os.link(root / f"{number}.png", file)
    evaluate(ColourReader(), {"imagenet-c": root / "c"}, out=root / "base", channels="rgb", **UNNORMALISED)
    return root


WRONG = """
from tests.support.networks import ColourReader, Then
def build():
    return Then(ColourReader(), lambda logits: logits.roll(5, 1))
"""
FLAGS = ["wrong.py:build", "--mean=0,0,0", "--std=1,1,1", "--channels=rgb", "--workers=0"]


def test_a_whole_corruption_set_is_not_listed_and_only_scored_files_are_read(imagenet_c, cli, monkeypatch):
    Path("wrong.py").write_text(WRONG)
    read, read_file = set(), folders.read_file
    monkeypatch.setattr(folders, "read_file", lambda path: read.add(path) or read_file(path))
    data = ["--baseline", imagenet_c / "base", "--data", f"imagenet-c={imagenet_c / 'c'}"]
    monkeypatch.setattr(folders.Folder, "of_tree", None)
    official = DATA_SETS["imagenet-c"]
    monkeypatch.setitem(vars(official), "manifest", official.manifest.model_copy(update={"images": 16}))
    code, output, error = cli("gate", *FLAGS, *data, "--json", "--junit", "junit.xml")
    verdict = json.loads(output)
    assert (code, verdict["passed"], verdict["passes"], len(read)) == (1, False, 75, 75)
    assert "after 75 passes: mCE +" in error
    assert ElementTree.parse("junit.xml").find("testsuite").get("failures") == "2"
    assert cli("gate", *FLAGS, *data, "--max-passes", 10, "--junit", "junit.xml")[0] == 2
    assert "minimum is --max-passes 75" in Path("junit.xml").read_text()


def test_a_small_baseline_and_a_pack_serve_the_gate_and_check(imagenet_c, cli):
    assert cli("baseline", imagenet_c / "base", "--out", "small", "--sample", 300)[0] == 0
    files = sorted(path.as_posix() for path in Path("small").rglob("*.*"))
    assert files == ["small/predictions/imagenet-c.parquet", "small/result.json"]
    assert len(load_result("small").predictions("imagenet-c")) == 300
    assert check(imagenet_c / "base", "small")
    assert "holds a run" in cli("baseline", "small", "--out", imagenet_c / "base")[2]

    cli("data", "pack", f"imagenet-c={imagenet_c / 'c'}", "--sample", 225, "--out", "pack.parquet")
    for baseline in ("small", imagenet_c / "base"):
        verdict = gate(
            ColourReader(), baseline, {"imagenet-c": "pack.parquet"}, channels="rgb", **UNNORMALISED
        )
        assert (bool(verdict), verdict.passes) == (True, 225)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_action_passes_its_inputs_on_and_keeps_the_exit_code(imagenet_c):
    Path("wrong.py").write_text(WRONG)
    action = yaml.safe_load((REPOSITORY / "action.yml").read_text())
    inputs = {name: item["default"] for name, item in action["inputs"].items()} | {
        "model": FLAGS[0],
        "baseline": str(imagenet_c / "base"),
        "data": f"imagenet-c={imagenet_c / 'c'}\n",
        "require": "imagenet-c.mce <= 70\nimagenet-c.top1>=5",
        "arguments": "\n".join(FLAGS[1:]),
    }
    step = action["runs"]["steps"][-1]
    variables = {key: inputs[value.split()[1].removeprefix("inputs.")] for key, value in step["env"].items()}
    Path("timm.py").write_text("raise ImportError")
    variables |= {"RUNNER_TEMP": ".", "GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary"}
    variables |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(REPOSITORY),
    }
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=os.environ | variables)
    assert (done.returncode, Path("output").read_text()) == (1, "passes=75\n")
    assert "Of 4 rules, 3 failed" in Path("summary").read_text()


@pytest.mark.parametrize(("names", "text"), [("a", "a"), ("ab", "a and b"), ("abc", "a, b and c")])
def test_benchmarks_are_listed_with_commas(names, text):
    assert all_of(list(names)) == text
