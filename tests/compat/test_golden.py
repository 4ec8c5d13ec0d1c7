"""A program that follows the docs keeps getting an earlier release's figures, rows and verdicts.

The files in golden/ are those of commit 9813a0a, and its run folders must also resume. Never rewrite them.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from benchbench import compare, load_result
from tests.golden.scenarios import HERE, SCENARIOS

GOLDEN = HERE.parent
# Wording may improve, and the machine may differ.
PROSE = {"warnings", "assumptions", "notes", "message", "rule", "environments"}
# That commit padded a paired interval by rows and not by images, so theirs were too narrow.
MANY_CONDITIONS = ("corruptions", "fourier", "low-pass", "pgd")


def assert_holds(found, golden, where=""):
    """Every stored field keeps its value. New ones may stand beside them."""
    if isinstance(golden, dict):
        for key in golden.keys() - PROSE:
            assert_holds(found[key], golden[key], f"{where}/{key}")
    elif isinstance(golden, list):
        assert len(found) == len(golden), where
        for place, pair in enumerate(zip(found, golden, strict=True)):
            assert_holds(*pair, f"{where}/{place}")
    else:
        assert found == (pytest.approx(golden, abs=2e-3) if isinstance(golden, float) else golden), where


def assert_as_golden(result, name):
    assert_holds(json.loads(result.to_json()), json.loads((GOLDEN / name / "result.json").read_text()))
    for benchmark in load_result(GOLDEN / name).benchmarks:
        rows = pd.read_parquet(GOLDEN / name / f"predictions/{benchmark}.parquet").drop(columns="stamp")
        found = pd.read_parquet(result.path / f"predictions/{benchmark}.parquet")
        pd.testing.assert_frame_equal(found[rows.columns], rows, atol=2e-3, obj=benchmark)
    for plot in (GOLDEN / name).glob("plots/*.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(result.path / "plots" / plot.name), pd.read_csv(plot))


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_new_run_gives_the_golden_figures_and_rows(name):
    assert_as_golden(SCENARIOS[name]("run"), name)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_golden_run_resumes_without_computing_a_row(name, capsys):
    result = SCENARIOS[name](shutil.copytree(GOLDEN / name, "run"))
    progress = capsys.readouterr().err
    assert progress.count("stored rows reused") == len(result.benchmarks)
    assert "images/s" not in progress
    assert_as_golden(result, name)


def test_compare_gives_the_golden_differences():
    Path("found.csv").write_text(compare(GOLDEN / "computed", GOLDEN / "computed_second").render("csv"))
    golden = pd.read_csv(GOLDEN / "comparison.csv").drop(columns=["title", "why_no_difference"])
    found = pd.read_csv("found.csv")[golden.columns]
    is_padded = golden["benchmark"].isin(MANY_CONDITIONS)
    for bound, side in (("difference_low", -1), ("difference_high", 1)):
        assert not (side * (found[bound] - golden[bound]) < -1e-5).any()
        found.loc[is_padded, bound] = golden[bound]
    pd.testing.assert_frame_equal(found, golden)


def test_check_gives_the_golden_verdict(cli):
    code, out, _ = cli("check", GOLDEN / "computed_second", "--baseline", GOLDEN / "computed", "--json")
    assert code == 1
    found, golden = json.loads(out), json.loads((GOLDEN / "check.json").read_text())
    for ours, theirs in zip(found["findings"], golden["findings"], strict=True):
        if theirs["benchmark"] in MANY_CONDITIONS:
            assert ours["low"] <= theirs.pop("low") + 1e-5
            assert ours["high"] >= theirs.pop("high") - 1e-5
            del theirs["images_needed"]
    assert_holds(found, golden)
