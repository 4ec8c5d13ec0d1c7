"""What holds for every file that a command writes."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

from benchbench._core.text import printable, shareable
from benchbench._report.document import Table
from benchbench._report.formats import as_csv
from benchbench._report.wording import cells
from tests.support.made_runs import made_run

MINE = "# My project\nWords that took a week.\n"
OUTPUTS = [
    ("compare", "runs", "--out", "a.md"),
    ("compare", "runs", "--out", "a.md", "--digits", "1"),
    ("compare", "runs/old", "--format", "model-card", "--out", "a.md"),
    ("compare", "runs", "--out", "a.tex"),
    ("compare", "runs", "--out", "a.tex", "--fragment"),
    ("compare", "runs", "--out", "a.html"),
    ("compare", "runs", "--out", "a.csv"),
    ("compare", "runs", "--out", "a.csv", "--digits", "1"),
    ("compare", "runs", "--out", "a.json"),
    ("leaderboard", "runs", "--out", "a.md"),
]


@pytest.fixture
def _runs():
    made_run("runs/old", {"imagenet": [1, 1, 0, 1]})
    made_run("runs/new", {"imagenet": [1, 0, 0, 1]})


@pytest.mark.usefixtures("_runs")
@pytest.mark.parametrize("command", OUTPUTS, ids=" ".join)
def test_a_command_replaces_its_own_file_and_no_other(cli, command):
    file = Path(command[command.index("--out") + 1])
    file.write_text(MINE)
    code, _, message = cli(*command)
    assert (code, file.read_text()) == (2, MINE)
    assert "Delete it, or give --out another place" in message
    file.unlink()
    assert cli(*command)[0] == 0
    written = file.read_bytes()
    file.write_bytes(written.replace(b"\n", b"\r\n"))  # As Git checks it out on Windows.
    assert (cli(*command)[0], file.read_bytes()) == (0, written)


@pytest.mark.usefixtures("_runs")
@pytest.mark.parametrize("command", OUTPUTS[:6], ids=" ".join)
def test_a_comparison_that_was_edited_is_kept(cli, command):
    file = Path(command[command.index("--out") + 1])
    cli(*command)
    file.write_bytes(edited := file.read_bytes() + MINE.encode())
    assert (cli(*command)[0], file.read_bytes()) == (2, edited)


@pytest.mark.usefixtures("_runs")
@pytest.mark.parametrize("name", ["report.md", "comparison.json", "comparison.tex"])
def test_a_folder_with_the_users_file_is_left_as_it_is(cli, name):
    Path("paper").mkdir()
    Path("paper", name).write_text(MINE)
    assert cli("compare", "runs", "--out", "paper")[0] == 2
    assert {file.name: file.read_text() for file in Path("paper").iterdir()} == {name: MINE}


@pytest.mark.usefixtures("_runs")
def test_a_new_comparison_deletes_only_the_earlier_ones_files(cli):
    assert cli("compare", "runs", "--out", "paper", "--digits", "1")[0] == 0
    Path("paper/comparison-table.tex").write_text(MINE)
    assert cli("compare", "runs", "--out", "paper")[0] == 0
    assert [file.name for file in Path("paper").glob("comparison-table.*")] == ["comparison-table.tex"]


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("Cannot read /home/me/My Data/set/a.png: gone.", "Cannot read .../a.png: gone."),
        (r"(C:\Users\me\net.py:build)", "(.../net.py:build)"),
        ("401 for http://ci:p@ss@mirror:8/m.pt?signature=abc&x=1.", "401 for http://mirror:8/m.pt."),
        ("/data/val holds fog/1 at 8/255, as hf:a/b does", ".../val holds fog/1 at 8/255, as hf:a/b does"),
        (f"Bearer hf_{'a' * 34}", "Bearer hf_..."),
    ],
)
def test_shared_text_holds_no_password_or_full_path(text, shared):
    assert shareable(text) == shareable(shared) == shared


def test_a_path_under_the_working_folder_becomes_relative():
    assert shareable(f"No {Path('runs/a').absolute()}.") == f"No {Path('runs/a')}."


@pytest.mark.parametrize("name", ["::stop-commands::x", "a ::error::x", "a##[error]", "##vso[task.complete]"])
def test_a_name_is_no_command_in_a_ci_log(name):
    assert not any(word.startswith("::") or "##" in word for word in printable(name).split())
    assert printable("std::vector, C##") == "std::vector, C##"


def test_a_name_is_no_formula_in_a_spreadsheet():
    text = as_csv(Table("", cells("=2+2", "fog", -1.5), []))
    assert list(csv.reader([text])) == [["'=2+2", "fog", "-1.5"]]


def test_a_figure_halfway_between_two_roundings_prints_alike_in_compare_and_check(cli):
    """A figure that is computed again from the rows is off in its last bits, to either side."""
    for right in (153, 157, 161, 229):
        made_run("old", {"imagenet": np.arange(800) < right})
        made_run("new", {"imagenet": np.arange(800) < right + 2})
        old, new = re.findall(r"^(?:old|new) +([\d.]+)", cli("compare", "old", "new")[1], re.MULTILINE)
        assert f"from {old} to {new}" in cli("check", "new", "--baseline", "old", "--summary", "check.md")[1]
        assert f"| {old} | {new} |" in Path("check.md").read_text()


@pytest.mark.usefixtures("_runs")
@pytest.mark.parametrize("commands", [("compare", "leaderboard"), ("leaderboard", "compare")])
def test_one_command_never_replaces_the_others_page(cli, commands):
    first, second = commands
    assert cli(first, "runs", "--out", "a.md")[0] == 0
    page = Path("a.md").read_bytes()
    assert (cli(second, "runs", "--out", "a.md")[0], Path("a.md").read_bytes()) == (2, page)
