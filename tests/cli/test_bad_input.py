"""Link loops, oversized files and absurd numbers get a plain error, and a bug never reads as a verdict."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchbench import BenchbenchError, _cli
from benchbench._cli import _report_bug
from benchbench._core.errors import explaining_os_errors
from benchbench._core.user_files import MAX_TOML_BYTES
from benchbench._results.files import MAX_JSON_BYTES
from tests.support.made_runs import made_run
from tests.support.paths import REPOSITORY
from tests.support.trainings import colour_set, command

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses links, pipes and sparse files")
PASSING = ("check", "runs/a", "--require", "imagenet.top1>=5")
REPORTS = ("--junit", "junit.xml", "--summary", "summary.md")


@pytest.fixture(autouse=True)
def _run():
    made_run("runs/a", {"imagenet": np.arange(200) < 150})


def refusal(cli, *arguments):
    code, _, errors = cli(*arguments)
    assert (code, errors.count("error:")) == (2, 1), errors
    return errors


def oversized(path, start=b""):
    with Path(path).open("wb") as stream:
        stream.write(start)
        stream.truncate(MAX_JSON_BYTES + 1)


def junit_errors():
    return int(ElementTree.parse("junit.xml").find("testsuite").get("errors"))


@posix_only
@pytest.mark.parametrize("path", ["ring", "ring/below", "ring.md"])
@pytest.mark.parametrize(
    "words",
    [
        [*PASSING, "--junit"],
        [*PASSING, "--summary"],
        ["compare", "runs/a", "--out"],
        ["leaderboard", "runs", "--out"],
        ["leaderboard", "runs", "--check", "--out"],
        ["data", "corrupt", "data/val", "--out"],
        ["train", "cifar10-plain", "--data=data", "--set=data=custom", "--set=batch_size=8", "--out"],
    ],
    ids=lambda words: words[0] + words[-1],
)
def test_an_output_behind_a_link_loop_is_refused(cli, words, path):
    colour_set()
    Path("ring").symlink_to("ring.md")
    Path("ring.md").symlink_to("ring")
    assert "links form a loop" in refusal(cli, *words, path)
    assert Path("ring").is_symlink()
    assert Path("ring.md").is_symlink()


@posix_only
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Path.resolve no longer raises")
def test_a_loop_is_explained_wherever_a_path_is_resolved():
    Path("ring").symlink_to("ring")
    with pytest.raises(BenchbenchError, match="ring: its symbolic links form a loop"), explaining_os_errors():
        Path("ring").resolve()


BAD_TOML = {
    "syntax": ("k = [", "is not valid TOML"),
    "size": ("#" * (MAX_TOML_BYTES + 1), "is over 1.0 MB"),
}


@pytest.mark.parametrize("fault", BAD_TOML)
@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("rules.toml", [*PASSING, "--rules", "rules.toml"]),
        ("pyproject.toml", PASSING),
        ("recipe.toml", ["train", "recipe.toml", "--show"]),
        ("runs/published/paper.toml", ["leaderboard", "runs"]),
    ],
)
def test_toml_past_a_limit_is_refused(cli, file, words, fault):
    text, message = BAD_TOML[fault]
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(text)
    errors = refusal(cli, *words)
    assert message in errors
    assert file in errors


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.arguments.width=inf", "model.arguments"),
        ("model.arguments.name=\udcff", "not UTF-8"),
        ("experts=1025", "1024"),
        ("pgd.steps=10001", "10000"),
        ("pixmix_rounds=101", "100"),
        ("ant.eps=1e200", "1000000"),
        ("lr=1e39", "optimiser.lr"),
        *(
            (f"{key}=1000001", "1000000")
            for key in ("epochs", "batch_size", "accumulate", "repeats", "restart_steps")
        ),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_a_setting_past_a_limit_is_refused(cli, setting, message):
    assert message in refusal(cli, "train", "cifar10-cond-ant", "--show", "--set", setting)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["augmix=augmix-w100000000"], "w (1 to 99)"),
        (["randaugment=rand-m" + "9" * 9000], "up to 999"),
    ],
)
def test_a_policy_too_large_to_run_is_refused(cli, settings, message):
    colour_set()
    assert message in refusal(cli, *command("cifar10-plain", *settings))
    assert not Path("out/last.pt").exists()


def test_a_limit_too_large_for_a_float_is_refused(cli):
    assert "too large a number" in refusal(cli, "check", "runs/a", "--require", "imagenet.top1<=" + "9" * 400)


@posix_only
@pytest.mark.parametrize("words", [PASSING, ["compare", "runs/a"], ["leaderboard", "runs"]])
def test_a_result_past_a_limit_is_refused(cli, words):
    file = Path("runs/a/result.json")
    file.write_text(file.read_text().replace("1000000", "1" + "0" * 400))
    file.write_text("[" * 100_000)
    assert "nested too deeply" in refusal(cli, *words)
    oversized(file)
    assert "over the limit of 100.0 MB" in refusal(cli, *words)


@posix_only
def test_the_leaderboard_leaves_out_oversized_json_unless_it_begins_like_a_result(cli):
    page = cli("leaderboard", "runs")[1]
    oversized("runs/boxes.json", b'{"boxes": [')
    code, out, errors = cli("leaderboard", "runs")
    assert (code, out) == (0, page)
    assert "boxes.json" in errors
    oversized("runs/b.json", b'{"format": 1, ')
    assert "b.json as JSON" in refusal(cli, "leaderboard", "runs")


@pytest.mark.parametrize("where", ["judge.judge", "outputs.to_markdown", "outputs.print_verdict"])
def test_a_bug_exits_2_and_replaces_a_green_report(cli, monkeypatch, where):
    assert (cli(*PASSING, *REPORTS)[0], junit_errors()) == (0, 0)
    monkeypatch.setattr(f"benchbench._check.{where}", lambda *_: 1 / 0)
    monkeypatch.setattr(_cli, "_report_bug", _report_bug)
    code, _, errors = cli(*PASSING, *REPORTS)
    assert (code, junit_errors()) == (2, 1)
    assert "Traceback (most recent call last):\n" in errors
    assert "This is a bug" in errors.splitlines()[-1]
    assert "ZeroDivisionError" in Path("summary.md").read_text()


def test_other_tests_see_a_bug_as_an_exception(cli, monkeypatch):
    monkeypatch.setattr("benchbench._check.judge.judge", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli(*PASSING)


def test_an_unwritable_report_hides_neither_the_others_nor_the_cause(cli, monkeypatch):
    Path("junit.xml").mkdir()
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step.md")
    code, out, errors = cli("check", "runs/a", "--require", "imagenet.top1>=99", *REPORTS)
    assert code == 2
    assert "Cannot write junit.xml" in errors
    assert "fail" in out
    assert all("FAIL" in Path(file).read_text() for file in ("summary.md", "step.md"))

    errors = refusal(cli, "check", "absent", "--require", "imagenet.top1>=5", *REPORTS)
    assert "Cannot write junit.xml" in errors
    assert "error: absent does not exist" in errors
    assert "absent does not exist" in Path("summary.md").read_text()


@pytest.mark.slow
@posix_only
def test_a_closed_pipe_is_no_failed_rule():
    reading, writing = os.pipe()
    os.close(reading)
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    with os.fdopen(writing, "wb") as pipe:
        words = [sys.executable, "-m", "benchbench", *PASSING, *REPORTS]
        done = subprocess.run(words, stdout=pipe, env=environment)
    assert (done.returncode, junit_errors()) == (141, 0)
