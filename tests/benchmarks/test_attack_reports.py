"""What is said about an attack's figures: warnings, compare, check and the leaderboard."""

import json
import re
from pathlib import Path

import pytest
import torch
from scipy import stats

from benchbench import BenchbenchError, check, compare, load_result
from tests.support.attacked import Brightness, attack, grey_set

MANY = {0: [126] * 30, 1: [129] * 30}


def rounded(pixels):
    return (pixels * 255).round() / 255


def misleading(pixels):
    """The same pixels, with the opposite gradient."""
    return 2 * pixels.detach() - pixels


def warnings_of(before, name="pgd", **options):
    attack(Brightness(before=before), name, accept="masked-gradients,batch-dependent", **options)
    return "\n".join(load_result("run").benchmarks[name].warnings)


@pytest.mark.parametrize(
    ("before", "sign"),
    [
        (rounded, "the gradient is zero for"),
        (lambda pixels: pixels + (0 * pixels).sqrt(), "the gradient is NaN or infinite for"),
        (lambda pixels: pixels + torch.randn_like(pixels), "other outputs each time for 12 of 12 images"),
    ],
)
@pytest.mark.parametrize("name", ["pgd", "lipschitz"])
def test_flawed_gradients_are_recorded(before, sign, name, caplog):
    grey_set()
    assert sign in warnings_of(before, name)
    assert sign in caplog.text


def test_masked_gradients_stop_the_run_and_keep_its_rows():
    grey_set()
    with pytest.raises(BenchbenchError, match=r"gradient is zero .* add accept='masked-gradients'"):
        attack(Brightness(before=rounded))
    [notice] = [notice for notice in load_result("run").benchmarks["pgd"].notices if notice.is_doubt]
    assert (notice.kind, notice.accepted) == ("masked-gradients", False)
    assert "Accepted with --accept masked-gradients." in warnings_of(rounded)


def test_misleading_gradients_show_at_any_eps_and_in_a_level_curve():
    grey_set(MANY)
    warnings = warnings_of(misleading, pgd_eps="4/255,16/255")
    assert "PGD fails even with no bound on eps for 60 of 60 images" in warnings
    assert "does not fall from eps 4/255 (100.0%) to eps 16/255 (100.0%)" in warnings


def test_square_and_the_gap_to_autoattack_expose_them_too():
    grey_set({0: [120] * 3, 1: [135] * 3})
    assert "AutoAttack leaves" not in warnings_of(misleading, pgd_eps="16/255")
    options = {"autoattack_eps": "16/255", "autoattack_attacks": "apgd-ce,square"}
    assert "succeeds where the other attacks fail for 6 of 6" in warnings_of(
        misleading, "autoattack", **options
    )
    assert (
        "AutoAttack leaves 0.0% of 6 images and PGD 100.0%"
        in load_result("run").benchmarks["pgd"].warnings[-1]
    )
    assert "AutoAttack leaves" not in warnings_of(misleading, pgd_eps="16/255", pgd_norm="l2")


def test_steps_that_cannot_reach_eps_are_pointed_out():
    grey_set()
    assert "add up to less than eps 8/255" in warnings_of(None, pgd_steps=2, pgd_step_size="1/255")


@pytest.fixture
def runs():
    """The second is three grey levels off, and twice as steep."""
    grey_set({0: [120] * 20, 1: [133] * 20})
    options = {"benchmarks": "pgd,lipschitz", "pgd_eps": "1/255,4/255", "pgd_steps": 5}
    models = {"old": Brightness(), "new": Brightness(boundary=130.5, slope=200.0)}
    return [attack(model, name=name, out=f"runs/{name}", **options) for name, model in models.items()]


def test_compare_pairs_each_eps_and_the_constant(runs):
    comparison = compare(runs)
    figures = {item["metric"]: item for item in json.loads(comparison.render("json"))["figures"]}
    assert [figures[key]["difference"] for key in ("1/255.top1", "4/255.top1", "top1")] == [0, -50, -25]
    old, new = (run.predictions("lipschitz")["lipschitz"].astype(float) for run in runs)
    assert [figures["lipschitz"][f"difference_{end}"] for end in ("low", "high")] == pytest.approx(
        list(stats.ttest_rel(new, old).confidence_interval())
    )
    assert all(re.search(r"L-inf, eps .*, \d+ steps", item["title"]) for item in figures.values())
    text = comparison.render("markdown")
    assert "worse on PGD top-1 at eps 4/255, Lipschitz constant;" in text
    assert "| PGD top-1 at eps 4/255↑ (full, L-inf, 5 steps) |" in text
    assert "Lipschitz constant↓ (full, L-inf, eps 0.031, 10 steps of 0.003, not in percent)" in text


def test_check_knows_each_eps_and_which_way_the_constant_is_better(runs):
    old, new = runs
    assert {(item.rule, item.status) for item in check(new, old).findings} == {
        ("pgd.top1 loses at most 0.5", "fail"),
        ("lipschitz.lipschitz loses at most 0.5%", "fail"),
    }
    assert check(old, new)
    # From about 200 to 100 and back: a rise by 100%.
    assert [bool(check(new, old, benchmarks="lipschitz", tolerance=share)) for share in (99, 101)] == [
        False,
        True,
    ]
    verdict = check(new, require=["pgd.1.0/255.top1>=99", "pgd.4/255.top1>=99", "lipschitz.lipschitz<=250"])
    assert [item.status for item in verdict.findings] == ["pass", "fail", "pass"]
    assert "(L-inf, eps 1/255 and 4/255, 5 steps)" in str(verdict)
    with pytest.raises(BenchbenchError, match=r"has no pgd\.8/255\.top1"):
        check(new, require="pgd.8/255.top1>=5")


def test_only_equal_settings_stand_together(runs, cli):
    weak = attack(name="weak", out="runs/weak", pgd_eps="1/255,4/255", pgd_steps=1)
    with pytest.raises(BenchbenchError, match=r"differ in attack \(.*5 steps against .*1 step\)"):
        check(weak, runs[0], benchmarks="pgd")
    tables = [part for part in cli("leaderboard", "runs")[1].split("### ") if part.startswith("Table")]
    ranked = {
        table.partition("\n")[0].rpartition("; ")[2]: re.findall(r"^\| \d \| (\w+)", table, re.MULTILINE)
        for table in tables
    }
    assert ranked == {
        "L-inf, eps 1/255 and 4/255, 5 steps)": ["old", "new"],
        "L-inf, eps 1/255 and 4/255, 1 step)": ["weak"],
        "L-inf, eps 0.031, 10 steps of 0.003)": ["old", "new"],
    }
    assert "at eps 4/255↑" in Path("runs/weak/report.html").read_text()
