import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from markdown_it import MarkdownIt

import benchbench
from benchbench._core import progress
from tests.support.paths import REPOSITORY
from tests.support.samples import NETWORKS, class_folders, corruption_folders

DOCS = REPOSITORY / "docs"
READER = [f"{NETWORKS}:reader", "--mean", "0,0,0", "--std", "1, 1, 1"]
VAL = ["--data", "imagenet=val"]


@pytest.fixture(autouse=True)
def _val():
    class_folders("val", [1, 2, 4, 6], shown=[1, 2, 4, 7])


@pytest.mark.slow
def test_json_prints_result_json_and_nothing_else(cli):
    corruption_folders("c", [1], right_up_to=2)
    code, out, err = cli("eval", *READER, *VAL, "--data", "imagenet-c=c", "--out", "run", "--json")
    assert (code, out) == (0, Path("run/result.json").read_text())
    assert "chatter" in err
    result = json.loads(out)
    jsonschema.validate(result, json.loads((DOCS / "result.schema.json").read_text()))
    assert list(result["benchmarks"]) == ["imagenet", "imagenet-c"]
    assert {"corruption": "fog", "severity": 3, "images": 1, "correct": 0} in result["benchmarks"][
        "imagenet-c"
    ]["conditions"]
    assert result["environments"][0]["versions"]["benchbench"] == benchbench.__version__


def test_the_terminal_and_the_report_show_figures_intervals_and_coverage(cli):
    code, out, _ = cli("eval", *READER, *VAL, "--out", "run", "--details")
    assert code == 0
    for text in (out, Path("run/report.md").read_text()):
        assert re.search(r"top-1[ |]+75.00[ |]+30.06 to 95.44", text)
        assert "subset, 4 of 50,000 images" in text


def test_an_incomplete_set_exits_0_with_a_warning_and_no_mce(cli):
    code, out, err = cli("eval", *READER, "--data", f"imagenet-c={corruption_folders('c', [1], ['fog'])}")
    assert code == 0
    assert "warning: imagenet-c: Incomplete: 70 of 75" in err
    assert "incomplete" in out
    assert not re.search(r"mCE +\d", out)


def test_several_models_get_a_folder_each_and_a_json_list(cli):
    code, out, _ = cli("eval", f"{NETWORKS}:small", f"{NETWORKS}:reader", *VAL, "--out", "runs", "--json")
    assert code == 0
    assert [result["name"] for result in json.loads(out)] == ["networks.py:small", "networks.py:reader"]
    assert len(list(Path("runs").glob("*/result.json"))) == 2


def test_a_fault_in_the_last_model_stops_the_first_from_running(cli):
    assert cli("eval", f"{NETWORKS}:small", "gone.pt", *VAL)[0] == 2
    assert not Path("reports").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval", "Name a model"),
        ("evaluate m.pt", "evaluate"),
        ("eval m.pt --colour", "--colour"),
        ("eval m.pt --data val", "imagenet-c=PATH"),
        ("eval m.pt --data imagenet=", "path is empty"),
        ("eval m.pt --data imagenet=a --data imagenet=b", "twice"),
        ("eval m.pt --mean 123.7,116.3,103.5", "divide 0..255 values by 255"),
        ("eval m.pt --mean 0.5,0.5", "three numbers"),
        ("eval m.pt --mean nan,0,0", "finite"),
        ("eval m.pt --std 0,0,0", "cannot be 0"),
        ("eval m.pt --batch-size 0", "--batch-size"),
        ("eval m.pt --precision int8", "bf16"),
        ("eval resnet18 --benchmarks ,", "is empty"),
        ("eval ~nobody-here.pt --data imagenet=val", "does not exist"),
        pytest.param(f"eval resnet18 --data imagenet={'x' * 300}", "x" * 300, id="name too long"),
        ("eval a.pt b.pt --name x --data imagenet=val", "one model"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, arguments, message):
    code, out, err = cli(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ")
    assert message in err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_behind_standard_output_is_named(cli, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        code, _, err = cli("eval", *READER, *VAL, "--json")
    assert code == 2
    assert "No space left" in err


def test_a_tilde_in_a_data_path_is_expanded(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli("eval", *READER, "--data", "imagenet=~/val")[0] == 0


def test_a_name_stays_text_everywhere(cli):
    name = "[/red]:smile: <b>*a*</b> _b_ `c` | &amp; ![x](y) ../é\\"
    _, out, err = cli("eval", *READER, *VAL, "--name", name + "\x1b[2J")
    assert name in out
    assert "\x1b" not in out + err
    (report,) = Path("reports").glob("*/report.md")
    heading = MarkdownIt().parse(report.read_text(encoding="utf-8"))[1].children
    assert [(token.type, token.content) for token in heading] == [("text", name + "\\x1b[2J")]


@pytest.mark.parametrize(
    ("terminal", "ci", "bar"), [(True, "", True), (True, "true", False), (False, "", False)]
)
def test_the_bar_shows_only_where_someone_watches(capsys, monkeypatch, terminal, ci, bar):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with progress.progress("imagenet", 100, 0, quiet=False) as advance:
        for _ in range(50):
            advance(1)
    err = capsys.readouterr().err
    assert bool(re.search(r"50/100, [\d,]+ images/s, \d:\d\d:\d\d left", err)) == bar
    assert bar or (err.count("\n") == 1 and "\x1b" not in err)


def test_quiet_leaves_only_warnings(cli):
    err = cli("eval", f"{NETWORKS}:small", *VAL, "--quiet")[2]
    assert {line.split(":")[0] for line in err.splitlines()} == {"warning"}


@pytest.mark.slow
def test_help_and_reading_results_import_no_torch(cli):
    cli("eval", *READER, *VAL, "--out", "run")
    script = (
        "import sys, benchbench, benchbench._cli as cli; cli.main(['eval', '--help']);"
        "benchbench.load_result('run').predictions('imagenet'); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_help_lists_the_data_and_model_flags_first(cli):
    text = cli("eval", "--help")[1]
    places = [text.index(flag) for flag in ("--data ", "--arch ", "--batch-size ", "--pgd-steps ")]
    assert places == sorted(places)


LABEL_FLAGS = "labels classes numbering label-column accept"


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("data list", "data-root plugin"),
        ("data download", "data-root plugin variant mirror"),
        ("data verify", f"data-root plugin bit-depth split {LABEL_FLAGS}"),
        ("data pack", f"out quick sample subset seed group-by data-root plugin split {LABEL_FLAGS}"),
        (
            "data corrupt",
            f"input-size interpolation preprocess out corruptions severities seed split {LABEL_FLAGS} exif "
            "bit-depth skip-unreadable device workers quiet",
        ),
        (
            "train",
            f"data val-data out set {LABEL_FLAGS} exif bit-depth overwrite device workers quiet list all "
            "show",
        ),
        ("demo", "out device details json"),
    ],
)
def test_a_command_that_shares_evals_options_takes_only_its_own(cli, command, flags):
    text = cli(*command.split(), "--help")[1]
    assert set(re.findall(r"^\W[ *]{1,4}--([a-z-]+)", text, re.M)) == set(flags.split())
    assert "Unknown option" in cli(*command.split(), "--batch-size=2")[2]
