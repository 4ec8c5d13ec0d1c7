import json
import shutil
from pathlib import Path

import pytest

from benchbench import BenchbenchError, evaluate, load_result
from benchbench._eval.config import read_config
from tests.support.own_sets import StrongestChannel, own_set
from tests.support.paths import REPOSITORY

SETTINGS = """
model = "net.py:build"
data = { custom = "own" }
shift = ["two=two"]
perturbations = { same = "net.py:same" }
classes = ["a", "b", "c"]
input-size = 32
mean = [0, 0, 0]
std = "1,1,1"
severities = [2]
seed = 7
out = "run"
"""
CODE = """
from tests.support.own_sets import StrongestChannel as build
def same(image, severity):
    return image
"""


@pytest.fixture(autouse=True)
def _project():
    own_set("project/own", wrong=1)
    own_set("project/two", wrong=2, first=50)
    Path("project/net.py").write_text(CODE)


def test_a_job_needs_no_flags_anywhere_in_the_project(cli, monkeypatch):
    rules = '[tool.benchbench.check]\nrequire = ["two.retention >= 66", "same.gap <= 0"]'
    Path("project/pyproject.toml").write_text(f"[tool.benchbench.eval]{SETTINGS}{rules}")
    monkeypatch.chdir("project/own")
    code, _, error = cli("eval")
    assert (code, "Settings from" in error) == (0, True)
    assert load_result("../run").to_dict()["two/top1"] == 50
    assert cli("check", "../run")[0] == 0


def test_a_project_with_only_eval_settings_has_no_rules(cli, monkeypatch):
    Path("project/pyproject.toml").write_text(f"[tool.benchbench.eval]{SETTINGS}")
    monkeypatch.chdir("project")
    cli("eval")
    assert cli("check", "run", "--require", "custom.top1>=75")[0] == 0


@pytest.mark.parametrize("heading", ["", "[eval]", "[tool.benchbench.eval]"])
def test_a_flag_replaces_the_files_setting_even_with_the_default_value(cli, heading):
    Path("project/r.toml").write_text(f"{heading}\nformat = 1\nquick = true{SETTINGS}")
    flags = ["--seed=0", "--sample", "6", "--shift", "one=project/two", "--json"]
    benchmarks = json.loads(cli("eval", "--config", "project/r.toml", *flags)[1])["benchmarks"]
    assert list(benchmarks) == ["custom", "one", "same"]
    assert (benchmarks["same"]["sample"]["seed"], benchmarks["same"]["sample"]["passes"]) == (0, 6)


def test_python_reads_a_file_only_when_it_is_named(monkeypatch):
    Path("project/pyproject.toml").write_text(f"[tool.benchbench.eval]{SETTINGS}")
    result = evaluate(StrongestChannel(), config="project/pyproject.toml", seed=0, out=False)
    assert result.benchmarks["same"].perturbation.seed == 0
    assert not Path("project/run").exists()
    monkeypatch.chdir("project")
    with pytest.raises(BenchbenchError, match="No data given"):
        evaluate(StrongestChannel())


def test_a_file_can_name_a_plugin_and_its_settings(cli):
    shutil.copy(REPOSITORY / "docs/examples/plugin.py", "project")
    extra = 'plugin = "plugin.py"\nbenchmarks = "posterize"\nposterize-bits = [3]'
    Path("project/r.toml").write_text(SETTINGS + extra)
    assert cli("eval", "--config", "project/r.toml")[0] == 0
    assert [item.value for item in load_result("project/run").benchmarks["posterize"].conditions] == [3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SETTINGS + "batch_sise = 3", "no option 'batch_sise'. Did you mean batch_size"),
        (SETTINGS + "batch_size = 0", "r.toml: Bad value for --batch-size"),
        (SETTINGS + "input_size = 64", "sets input_size twice"),
        (SETTINGS + "format = 2", "Upgrade"),
        ("model = 3", "Bad value for model"),
        ("out = false", "must be a folder"),
        ("data = {custom = 3}", "Bad value for --data"),
        ("[check]\nstrict = true", "has no [eval] table"),
        ("seed = 1\n[eval]\nquick = true", "move seed under [eval]"),
        ("[tool.benchbench.evals]\nquick = true", "Did you mean eval"),
        ("quick = ", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_file_is_an_error(cli, text, message):
    Path("project/r.toml").write_text(text)
    code, _, error = cli("eval", "--config", "project/r.toml", "--batch-size", "4")
    assert (code, message in error) == (2, True), error


def test_a_failed_eval_supersedes_the_run_that_the_file_names(cli):
    Path("project/r.toml").write_text(SETTINGS)
    cli("eval", "--config", "project/r.toml")
    Path("project/r.toml").write_text(SETTINGS + "unknown = 1")
    assert cli("eval", "--config", "project/r.toml")[0] == 2
    assert "earlier command's" in cli("check", "project/run", "--require", "custom.top1>=5")[2]


def test_the_projects_file_can_be_set_aside_in_part_or_whole(cli, monkeypatch):
    extra = 'benchmarks = "corruptions"\ncorruptions = ["fog"]'
    Path("project/pyproject.toml").write_text(f"[tool.benchbench.eval]{SETTINGS}{extra}")
    monkeypatch.chdir("project")
    assert cli("eval", "--benchmarks", "two")[0] == 0
    code, _, error = cli("eval", "--benchmarks", "same")
    assert (code, "figures of two are kept from an earlier command" in error) == (0, True)
    assert cli("check", "run", "--require", "same/gap<=0")[0] == 0
    assert "Name a model" in cli("eval", "--config", "none")[2]


def test_a_file_that_chose_a_loader_or_decoder_still_runs(caplog):
    Path("old.toml").write_text('format = 1\nloader = "threads"\ndecoder = "nvjpeg"\nseed = 3\n')
    assert read_config(Path("old.toml")).options({}).run.seed == 3
    assert "sets decoder, which has no effect" in caplog.text
