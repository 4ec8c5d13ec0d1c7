"""Doubts, broken baselines and broken candidates, none of which may give exit code 0."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from benchbench import BenchbenchError, check, evaluate, gate, load_result
from benchbench._core.notices import Notice
from tests.support.made_runs import made_run
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, own_set, run_own, tinted
from tests.support.paths import REPOSITORY
from tests.support.samples import save

QUIET = {"quiet": True, "workers": 0}
OWN = ["--data=custom=own", "--baseline=old", "--workers=0"]
NET = """
import os, sys
from tests.support.own_sets import StrongestChannel
class Net(StrongestChannel):
    def forward(self, pixels):
        {}
        return super().forward(pixels)
def build():
    return Net()
"""


def net(line="pass"):
    Path("net.py").write_text(NET.format(line))
    return "net.py:build"


def doubted(folder, *, accepted, kind="training-images"):
    notices = [Notice(kind, f"The doubt is about {kind}.", accepted)]
    return made_run(folder, {"cifar10": np.ones(50)}, name="net", setup={"notices": notices})


@pytest.mark.parametrize("rules", [["--require=cifar10.top1>=90"], ["--baseline=sound"]])
def test_a_rule_passes_only_on_doubts_that_were_accepted(cli, rules):
    made_run("sound", {"cifar10": np.ones(50)}, name="net")
    doubted("open", accepted=False), doubted("accepted", accepted=True)
    accept = "--accept=training-images"
    for flags, code in (
        (["open"], 1),
        (["open", "--accept=copies"], 1),
        (["open", accept], 0),
        (["accepted"], 0),
        (["accepted", "--strict"], 1),
        (["accepted", "--strict", accept], 0),
    ):
        found, out, _ = cli("check", *flags, *rules)
        assert (found, "The doubt is about training-images." in out) == (code, True), flags
        assert ("add --accept training-images" in out) == bool(code)


def test_a_doubt_of_the_baseline_counts_and_a_file_can_accept_it():
    old, new = (
        doubted("old", accepted=False, kind="labels"),
        made_run("new", {"cifar10": np.ones(50)}, name="net"),
    )
    assert not check(new, old)
    Path("rules.toml").write_text('accept = ["labels"]')
    assert "The baseline: The doubt is about labels" in str(verdict := check(new, old, rules="rules.toml"))
    assert verdict


def test_the_gate_takes_accept_for_the_run_and_for_the_rules(cli):
    run_own(own_set("train"), out="old", accept="training-images")
    flags = [net(), "--data=custom=train", *OWN[1:], "--strict", "--tolerance=100"]
    code, _, error = cli("gate", *flags)
    assert (code, "--accept training-images" in error) == (2, True)
    assert cli("gate", *flags, "--accept=training-images")[0] == 0
    assert gate(
        net(), "old", {"custom": "train"}, strict=True, tolerance=100, accept="training-images", **QUIET
    )


@pytest.mark.parametrize("sizes", [(9, 9, 9), (60, 3, 3)])
def test_a_baseline_that_always_gives_one_answer_is_refused(sizes):
    class Constant(StrongestChannel):
        def forward(self, pixels):
            return super().forward(pixels) + torch.tensor([99.0, 0, 0])

    items = [(tinted(label, number), label) for label, size in enumerate(sizes) for number in range(size)]
    options = {"classes": CLASSES, "out": False, **STATED, **QUIET}
    old, new = (evaluate(model, items, **options) for model in (Constant(), StrongestChannel()))
    for decide in (
        lambda **rest: check(new, old, **rest),
        lambda **rest: gate(Constant(), old, items, **options, **rest),
    ):
        with pytest.raises(BenchbenchError, match=r"cannot serve as a baseline.*near chance"):
            decide()
        assert decide(accept="chance")


def test_the_gate_does_not_stop_before_it_has_seen_a_rare_class():
    class NeverBlue(StrongestChannel):
        def forward(self, pixels):
            return super().forward(pixels) - torch.tensor([0, 0, 99.0])

    items = [(tinted(number % 2, number), number % 2) for number in range(600)]
    items += [(tinted(2, number), 2) for number in range(6)]
    options = {"classes": CLASSES, "out": False, **STATED, **QUIET}
    old = evaluate(StrongestChannel(), items, **options)
    verdict = gate(NeverBlue(), old, items, tolerance=20, **options)
    assert [finding.status for finding in verdict.findings] == ["pass", "fail"]
    short = gate(NeverBlue(), old, items, tolerance=20, max_passes=64, **options)
    assert [finding.status for finding in short.findings] == ["pass", "inconclusive"]
    assert not short


def test_a_candidate_gets_the_baselines_preprocessing_unless_it_is_stated():
    class TakesBgr(StrongestChannel):
        def forward(self, pixels):
            return super().forward(pixels.flip(1))

    data = {"custom": own_set(each=20)}
    old = run_own(out=False, preprocess="squash", interpolation="bicubic", mean=0.4)
    assert not gate(TakesBgr(), old, data, out="new", **QUIET)
    new = load_result("new")
    assert (new.model.mean, new.model.interpolation, new.model.input_size) == ((0.4,) * 3, "bicubic", 32)
    assert new.benchmarks["custom"].preprocess == "squash"
    assert gate(TakesBgr(), old, data, channels="bgr", out=False, **QUIET)

    repaired = run_own(model=TakesBgr(), out=False, preprocess="squash", channels=None)
    assert repaired.to_dict()["custom/top1"] == 100
    assert not check(repaired, old)
    assert check(repaired, old, accept="preprocessing")


def test_the_gate_applies_the_rules_of_its_config_and_of_the_project(cli):
    run_own(own_set(wrong=1), out="old")
    Path("pyproject.toml").write_text('[tool.benchbench.check]\nrequire = "custom.top1>=10"')
    Path("job.toml").write_text('[eval]\ndata = {custom = "own"}\n[check]\nrequire = "custom.top1>=90"')
    code, out, _ = cli("gate", net(), "--config=job.toml", *OWN[1:], "--json")
    assert (code, [item["rule"] for item in json.loads(out)["findings"]][:2]) == (
        1,
        ["custom.top1 >= 10", "custom.top1 >= 90"],
    )
    assert not gate(net(), "old", config="job.toml", out=False, **QUIET)


def test_data_options_reach_the_gate(cli, monkeypatch):
    run_own(own_set(), out="old")
    seen = []

    def run_gate(model, baseline, options, rules, max_passes):
        seen.append((options.data.split, options.data.label_column, options.data.bit_depth))
        raise BenchbenchError("Enough.")

    monkeypatch.setattr("benchbench._check.gate.run.run_gate", run_gate)
    cli("gate", net(), *OWN, "--split=dev", "--label-column=kind", "--bit-depth=12")
    assert seen == [("dev", "kind", 12)]


def test_images_that_were_added_since_a_sampled_baseline_are_noticed():
    run_own(own_set(each=10), out="old", sample=12)
    assert gate(StrongestChannel(), "old", {"custom": "own"}, out=False, **QUIET)
    save("own/a/new.png", tinted(1, 77))
    with pytest.raises(BenchbenchError, match="has 1 image that the baseline's custom lacks"):
        gate(StrongestChannel(), "old", {"custom": "own"}, out=False, **QUIET)


@pytest.mark.parametrize("line", ["sys.exit()", "len(pixels) > 8 and sys.exit(0)", "sys.exit(1)"])
def test_a_model_that_calls_sys_exit_is_an_error(cli, line):
    run_own(own_set(), out="old")
    flags = [net(line), "--batch-size=12"]
    for command in (["gate", *flags, *OWN], ["eval", *flags, OWN[0], "--input-size=32", "--workers=0"]):
        code, _, error = cli(*command)
        assert (code, "net.py, line 6, called sys.exit" in error) == (2, True)


def test_sys_exit_does_not_end_a_script_as_if_it_had_passed():
    with pytest.raises(BenchbenchError, match=r"called sys\.exit"):
        gate(net("sys.exit()"), run_own(own_set(), out=False), {"custom": "own"}, out=False, **QUIET)


@pytest.mark.slow
def test_a_killed_gate_leaves_no_green_report(cli, monkeypatch):
    run_own(own_set(), out="old")
    flags = [*OWN, "--junit=junit.xml", "--summary=summary.md"]
    assert cli("gate", net(), *flags)[0] == 0
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    subprocess.run([sys.executable, "-m", "benchbench", "gate", net("os._exit(0)"), *flags], check=True)
    assert "was killed" in ElementTree.parse("junit.xml").find(".//error").text
    assert "was killed" in Path("summary.md").read_text()


def test_reports_hold_no_password_or_full_path(cli, tmp_path):
    reports = ["--junit=junit.xml", "--summary=summary.md"]
    name = "https://ci:secret@example.invalid/model.pt?signature=secret"
    made_run("run", {"cifar10": np.ones(50)}, name=name)
    Path("pyproject.toml").write_text('[tool.benchbench.check]\nrequire = "cifar10.top1>=50"')
    for run, expected in (("run", 0), (tmp_path / "absent", 2), ("run", 0)):
        code, out, _ = cli("check", run, *reports, "--json")
        text = out + Path("junit.xml").read_text() + Path("summary.md").read_text()
        assert (code, "secret" in text, str(tmp_path) in text) == (expected, False, False)


def test_an_error_prints_no_password(cli):
    made_run("run", {"cifar10": np.ones(50)}, name="https://ci:secret@example.invalid/model.pt")
    assert "of https://example.invalid/model.pt" in cli("check", "run", "--require=imagenet.top1>=50")[2]


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--summary", "# My project\n"),
        ("--junit", '<?xml version="1.0"?><testsuites><testsuite name="pytest"/></testsuites>'),
    ],
)
def test_a_report_never_replaces_another_file(cli, flag, text):
    made_run("run", {"cifar10": np.ones(50)})
    Path("mine").write_text(text)
    for run in ("run", "absent"):
        code, _, error = cli("check", run, "--require=cifar10.top1>=50", flag, "mine")
        assert (code, f"give {flag} another place" in error, Path("mine").read_text()) == (2, True, text)


def test_a_name_starts_no_command_in_a_ci_log(cli):
    name = "##[error]x"
    for label, folder in enumerate((name, "b", "c")):
        save(f"own/{folder}/0.png", tinted(label, 0))
    run_own(classes=[name, "b", "c"], name="\n::stop-commands::x")
    out = cli("check", "run", "--require", f"custom.top1[{name}]>=50")[1]
    assert "error]x" in out
    assert "##[" not in out
    assert not any(line.lstrip().startswith("::") for line in out.splitlines())


def test_a_baseline_of_the_previous_release_gates_under_its_settings():
    stored = REPOSITORY / "tests/stored/baseline-1"
    made = runpy.run_path(stored / "make.py")
    data = {"custom": made["write_images"]()}
    old = shutil.copytree(stored / "baseline", "old")
    assert len(load_result(old).benchmarks["custom"].doubts) == 4
    verdict = gate(made["TopLeft"](), old, data, out="new", **QUIET)
    assert (bool(verdict), verdict.findings[0].value) == (True, verdict.findings[0].baseline)
    assert check("new", old)
