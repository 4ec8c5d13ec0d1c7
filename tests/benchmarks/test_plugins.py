"""A plug-in's benchmarks and metrics work like the built-in ones, and its results open without it."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from scipy import stats

import benchbench
from benchbench import BenchbenchError, check, compare, load_result
from benchbench import _plugins as plugins
from benchbench._benchmarks.registry import COMPUTED
from tests.support.own_sets import StrongestChannel, own_set, run_own
from tests.support.paths import REPOSITORY
from tests.support.samples import WNIDS, class_folders, read_colours, values

EXAMPLE = REPOSITORY / "docs/examples/plugin.py"
BIRDS = [11, 12, 15, 17, 18]
HEADER = "from dataclasses import dataclass\nimport torch\nfrom benchbench import *\n"
MODELS = """
import torch
from tests.support.networks import ColourReader, Then
def good(): return Then(ColourReader(), lambda logits: 100 * logits)
def bad(): return Then(ColourReader(), lambda logits: 100 * logits.roll(1, 1))
"""


def plugin(body, name="plugin.py"):
    Path(name).write_text(HEADER + body)
    return name


def perturbation(transform="pixels", more=""):
    return plugin(
        f"@register_benchmark\nclass Mine(ComputedBenchmark):\n    name = 'mine'\n{more}\n"
        f"    def transform(self, pixels, condition, seeds):\n        return {transform}\n"
    )


def metric(formula, more=""):
    return plugin(
        f"@register_metric\nclass Mine(Metric):\n    name = 'mine'\n    {more}\n"
        f"    def per_image(self, rows):\n        return {formula}\n"
    )


def test_the_example_goes_through_every_command(cli):
    assert len(EXAMPLE.read_text().splitlines()) < 100
    Path("models.py").write_text(MODELS)
    # With 7 bits the lowest is lost, so the model reads every odd label as the one below it.
    class_folders("val", range(40))
    class_folders("birds", BIRDS, [11, 12, 15, 17, 21])
    flags = ["--plugin", EXAMPLE, "--data", "imagenet=val", "--data", "garden-birds=birds", "--quick"]
    flags += ["--benchmarks", "posterize,garden-birds", "--posterize-bits", "7,8", "--channels", "rgb"]
    flags += ["--mean", "0,0,0", "--std", "1,1,1"]
    for name in ("good", "bad"):
        assert cli("eval", f"models.py:{name}", *flags, "--out", f"runs/{name}")[0] == 0
    code, _, err = cli("eval", "models.py:good", *flags, "--out", "runs/good")
    assert (code, err.count("stored rows reused"), "images/s" in err) == (0, 3, False)
    assert "posterize" not in COMPUTED

    good = load_result("runs/good")
    rows = good.predictions("posterize")
    is_wrong = (rows["value"] == 7) & (rows["label"] % 2 == 1)
    assert rows["value"].value_counts().to_dict() == {7: 20, 8: 20}
    assert (rows["prediction"] != rows["label"]).tolist() == is_wrong.tolist()
    wrong = 100 * is_wrong.mean()
    assert wrong > 0
    found = values(good, "posterize")
    assert (found["top1"], found["retention"], found["confident_errors"]) == (100 - wrong, 100 - wrong, wrong)
    # Class 21 is outside the mask, so the classes inside it tie, and the first wins.
    assert good.predictions("garden-birds")["prediction"].tolist() == [11, 12, 15, 17, 11]
    stored = json.loads(Path("runs/good/result.json").read_text())["benchmarks"]["posterize"]["metrics"]
    assert [stored["confident_errors"][key] for key in ("label", "better")] == ["confident errors", "lower"]
    assert "| bits 7 |" in Path("runs/good/report.md").read_text()
    assert Path("runs/good/plots/posterize.csv").read_text().startswith('"value","images","top1"')

    def without_plugin(*arguments):
        script = "import sys; sys.modules['torch'] = None; from benchbench._cli import main; exit(main())"
        command = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY)
        return done.returncode, done.stdout

    good, bad = (str(Path("runs", name).absolute()) for name in ("good", "bad"))
    code, out = without_plugin("compare", good, bad, "--format", "json")
    figures = {(item["benchmark"], item["metric"]): item for item in json.loads(out)["figures"]}
    change = figures["posterize", "confident_errors"]
    assert (code, change["better"]) == (0, "lower")
    assert change["difference"] == change["value"] - wrong > 0
    code, out = without_plugin("check", bad, "--baseline", good, "--require", "imagenet.confident_errors<=5")
    assert code == 1
    assert "posterize.top1 loses" in out
    assert "confident errors is 100.00" in out
    code, out = without_plugin("leaderboard", str(Path("runs").absolute()))
    assert code == 0
    assert all(
        text in out for text in ("Posterized images of ImageNet", "Garden birds", "confident errors ↓")
    )


def test_the_example_posterizes_as_pillow_does():
    class Watcher(StrongestChannel):
        def forward(self, pixels):
            self.last = pixels.clone()
            return super().forward(pixels)

    run_own(own_set(each=1), model := Watcher(), plugin=EXAMPLE, benchmarks="posterize", posterize_bits=3)
    expected = [np.asarray(ImageOps.posterize(Image.open(f"own/{name}/0.png"), 3)) for name in "abc"]
    assert np.array_equal((255 * model.last).round().permute(0, 2, 3, 1), expected)


def test_the_manuals_perturbation_does_not_depend_on_batches():
    manual = (REPOSITORY / "docs/plugins.md").read_text()
    Path("grain.py").write_text(re.findall(r"```python\n(.*?)```", manual, re.S)[0])
    own_set()
    rows = [
        run_own(plugin="grain.py", benchmarks="grain", batch_size=size, out=f"run{size}").predictions("grain")
        for size in (1, 5)
    ]
    assert len(rows[0]) == 36
    assert rows[0]["confidence"].tolist() == pytest.approx(rows[1]["confidence"].tolist(), abs=1e-6)


def test_changed_code_or_settings_reuse_no_rows_and_do_not_compare():
    own_set()
    settings = "    @dataclass(frozen=True)\n    class Settings:\n        shift: int = 0"

    def run(transform, out, **options):
        return run_own(plugin=perturbation(transform, settings), benchmarks="mine", out=out, **options)

    rolled = "pixels.roll(self.settings.shift, 1)"
    assert values(run(rolled, "first"), "mine")["top1"] == values(run(rolled, "run"), "mine")["top1"] == 100
    assert check(run(f"{rolled}  # A comment.", "run"), "first", tolerance=100)
    assert values(run(rolled, "run", mine_shift=1), "mine")["top1"] == 0
    with pytest.raises(BenchbenchError, match=r"differ in settings"):
        check("run", "first")
    assert values(run("pixels.roll(2, 1)", "run"), "mine")["top1"] == 0
    with pytest.raises(BenchbenchError, match="code of the perturbation"):
        check("run", "first")


def test_results_of_a_plugin_outlast_a_run_without_it():
    own_set()
    before = run_own(plugin=EXAMPLE, benchmarks="posterize").benchmarks["posterize"]
    for name in ("posterize", "custom"):
        shutil.copy(f"run/predictions/{name}.parquet", f"run/predictions/{name}-copy.parquet")
    after = run_own(benchmarks="low-pass").benchmarks
    assert (list(after), after["posterize"]) == (["custom", "low-pass", "posterize"], before)


def test_a_stored_name_cannot_lead_out_of_the_folder():
    file = run_own(own_set(), plugin=EXAMPLE, benchmarks="posterize").path / "result.json"
    file.write_text(file.read_text().replace('"posterize":', '"../../posterize":'))
    with pytest.raises(BenchbenchError, match="was altered"):
        compare("run").write("out/deep")


def test_a_sample_keeps_its_retention():
    result = run_own(own_set(each=8), plugin=EXAMPLE, benchmarks="posterize", posterize_bits="6,7", sample=9)
    assert (result.benchmarks["posterize"].coverage, values(result, "posterize")["retention"]) == (
        "sample",
        100,
    )


def test_a_metric_has_students_interval_and_a_paired_difference():
    own_set(wrong=1)
    file = metric("rows['loss']", "percent, better, headline = False, 'lower', True")
    first, second = (run_own(model=StrongestChannel(n), plugin=file, out=f"run{n}") for n in (0, 1))
    before, after = (result.predictions("custom")["loss"].astype(float) for result in (first, second))
    found = first.benchmarks["custom"].metrics["mine"]
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_1samp(before, 0).confidence_interval(), abs=1e-5
    )
    [change] = [
        item
        for item in json.loads(compare(first, second).render("json"))["figures"]
        if item["metric"] == "mine" and item["difference"]
    ]
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert (change["difference_low"], change["difference_high"]) == pytest.approx(expected, abs=1e-5)
    assert "custom.mine loses at most 0.5%" in str(check(second, first))


def test_a_changed_metric_is_computed_afresh_and_not_compared(caplog):
    own_set(wrong=1)
    run_own(plugin=metric("rows['rank'] == 1"), out="first")
    assert values(run_own(plugin=metric("rows['rank'] == 1")), "custom")["mine"] == 75
    assert values(run_own(plugin=metric("rows['rank'] > 1")), "custom")["mine"] == 25
    assert any("mine cannot be compared" in warning for warning in compare("first", "run").warnings)
    assert "mine" not in values(run_own(), "custom")
    assert "this run has no plug-in for mine" in caplog.text


def test_a_changed_attribute_reuses_no_rows_and_does_not_compare():
    own_set()

    class Dim(benchbench.ComputedBenchmark):
        name, shift = "dim", 0
        transform = lambda self, pixels, *_: pixels.roll(self.shift, 1)  # noqa: E731

    try:
        benchbench.register_benchmark(Dim)
        for out in ("first", "run"):
            assert values(run_own(benchmarks="dim", out=out), "dim")["top1"] == 100
        Dim.shift = 1
        assert values(run_own(benchmarks="dim"), "dim")["top1"] == 0
    finally:
        COMPUTED.pop("dim", None)
    with pytest.raises(BenchbenchError, match="output of the perturbation"):
        check("run", "first")


def test_a_sorted_series_keeps_each_value_with_its_row():
    run_own(own_set(wrong=1), plugin=metric("rows['confidence'].sort_values()"))
    rows = pd.read_parquet("run/predictions/custom.parquet")
    assert not rows["confidence"].is_monotonic_increasing
    assert rows["metric.mine"].tolist() == rows["confidence"].tolist()


@pytest.mark.parametrize(
    ("transform", "match"),
    [
        ("1 / 0", "transform of mine, under all images, failed .ZeroDivisionError"),
        ("pixels[:, :1]", r"shape \[\d+, 1, 32, 32\]"),
        ("pixels.numpy()", "returned ndarray"),
        ("(255 * pixels).byte()", "torch.uint8"),
        ("255 * pixels", "Return pixels in 0..1"),
        ("pixels * torch.nan", "from nan"),
        ("pixels * torch.rand_like(pixels)", "would not repeat"),
        ("pixels.flip(0)", "would not repeat"),
    ],
)
def test_a_bad_transform_is_named(transform, match):
    with pytest.raises(BenchbenchError, match=match):
        run_own(own_set(), plugin=perturbation(transform), benchmarks="mine")


@pytest.mark.parametrize(
    ("formula", "match"),
    [
        ("rows['none']", "KeyError"),
        ("0.5", "one number for each"),
        ("rows['rank'] * 9", "percent = False"),
        ("rows['label'] > rows['label'].mean()", "its own row alone"),
        ("rows['loss'][rows['label'] > 0]", "NaN"),
    ],
)
@pytest.mark.usefixtures("without_recheck")
def test_a_bad_metric_is_named_and_loses_no_rows(formula, match):
    with pytest.raises(BenchbenchError, match=f"the metric mine .*{match}"):
        run_own(own_set(), plugin=metric(formula))
    run_own(model=(again := StrongestChannel()), out="elsewhere")
    run_own(model=(resumed := StrongestChannel()))
    assert again.images - resumed.images == 12


def declared(*lines, base="Benchmark"):
    return f"@register_benchmark\nclass Mine({base}):\n" + "".join(f"    {line}\n" for line in lines)


TRANSFORM = "def transform(self, pixels, condition, seeds): return pixels"
SETTINGS = "@dataclass\n    class Settings: "


@pytest.mark.parametrize(
    ("body", "match"),
    [
        ("def (", "SyntaxError"),
        ("import absent_module", "line 4, cannot be loaded: ModuleNotFoundError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("", "registers nothing"),
        (declared("name = 'a'", TRANSFORM, SETTINGS + "b = 1", base="ComputedBenchmark"), "has no type"),
        (declared("name = 'imagenetc'"), "clashes with benchbench's own imagenet-c"),
        (declared("name = 'a'") + declared("name = 'a'").replace("Mine", "Other"), "the class Mine"),
        (declared("name = '../up'"), "its name is"),
        (declared("name = 'a'", "class_names = ['cat', 'dog']"), "not classes of imagenet"),
        (declared("name = 'a'", "metrics = ['top1', 'mce']"), "lists the metric 'mce'"),
        (declared("name = 'a'", TRANSFORM), "only a subclass of ComputedBenchmark"),
        (declared("name = 'a'", base="ComputedBenchmark"), "no method transform"),
        (declared("name = 'a'", TRANSFORM, SETTINGS + "b: int", base="ComputedBenchmark"), "no default"),
        (
            declared("name = 'batch'", TRANSFORM, SETTINGS + "size: int = 1", base="ComputedBenchmark"),
            "taken",
        ),
        ("@register_metric\nclass M(Metric):\n name = 'top1'\n def per_image(s, r): 0", "own top1"),
    ],
)
def test_a_broken_plugin_is_a_clear_error(cli, body, match):
    code, _, err = cli("eval", "absent.pt", "--plugin", plugin(body))
    assert (code, match in err, "Traceback" in err) == (2, True, False)


@pytest.mark.parametrize(
    "conditions", ["[]", "[1, 2]", "[Condition(parameter='a')] * 2", "[Condition('fog', 1)]"]
)
def test_bad_conditions_are_refused(conditions):
    file = perturbation(more=f"    def list_conditions(self): return {conditions}")
    with pytest.raises(BenchbenchError, match=r"list_conditions of mine|mine lists a condition twice"):
        run_own(own_set(), plugin=file, benchmarks="mine")


def test_settings_are_flags_with_help_and_checks(cli):
    assert re.search(r"--posterize-bits.*Bits to", cli("eval", "--plugin", EXAMPLE, "--help")[1])
    assert "--posterize-bits" not in cli("eval", "--help")[1]
    own_set()
    for bits, match in (("x", "Bad value for .*posterize.bits"), (9, "from 1 to 8")):
        with pytest.raises(BenchbenchError, match=match):
            run_own(plugin=EXAMPLE, benchmarks="posterize", posterize_bits=bits)


def test_an_entry_point_needs_no_flag(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    perturbation()
    Path("plugin.py").rename("installed_plugin.py")
    entries = [EntryPoint("mine", "installed_plugin", "benchbench")]
    monkeypatch.setattr(plugins, "entry_points", lambda group: entries)
    monkeypatch.setattr(plugins, "_load_installed", plugins._load_installed.__wrapped__)
    try:
        assert values(run_own(own_set(), benchmarks="mine"), "mine")["retention"] == 100
    finally:
        COMPUTED.pop("mine", None)
    entries[:] = [EntryPoint("broken", "absent_module", "benchbench")]
    with pytest.raises(BenchbenchError, match=r"installed plug-in broken .*absent_module"):
        run_own()


def test_a_masked_set_knows_its_size_and_its_classes():
    file = plugin(declared("name = 'pair'", f"class_names = {[WNIDS[7], WNIDS[3]]}", "images = 3"))
    assert (
        read_colours({"pair": class_folders("two", [3, 7])}, plugin=file).benchmarks["pair"].coverage
        == "subset"
    )
    assert (
        read_colours({"pair": class_folders("all", [3, 7, 7], [3, 7, 8])}, plugin=file)
        .benchmarks["pair"]
        .coverage
        == "full"
    )
    with pytest.raises(BenchbenchError, match=WNIDS[9]):
        read_colours({"pair": class_folders("other", [3, 9])}, plugin=file)


@pytest.mark.slow
def test_two_ranks_give_the_rows_of_one(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    Path("model.py").write_text("from tests.support.own_sets import StrongestChannel as build")
    own_set()
    options = {"model": "model.py:build", "plugin": EXAMPLE, "benchmarks": "posterize", "batch_size": 2}
    one, two = (run_own(devices=count, device="cpu", out=f"run{count}", **options) for count in (1, 2))
    assert one.benchmarks == two.benchmarks
