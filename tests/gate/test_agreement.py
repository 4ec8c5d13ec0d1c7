import json
from pathlib import Path

import numpy as np
import pytest

from benchbench import BenchbenchError, check, gate, load_result
from tests.support.changed_answers import AFTER, BEFORE, ITEMS, OWN, ByNumber, run_of
from tests.support.made_runs import chances, made_run


@pytest.fixture
def runs():
    return run_of(AFTER, "int8"), run_of(BEFORE, "fp32")


def gated(offsets, **options):
    return gate(ByNumber(offsets), "fp32", ITEMS, **{**OWN, "out": "gated", "tolerance": 50, **options})


def on(verdict, figure):
    return next(finding for finding in verdict.findings if finding.rule.startswith(f"{figure} "))


def test_every_report_says_how_many_answers_changed_with_no_option(cli, runs):
    code, out, _ = cli("check", "int8", "--baseline", "fp32", "--junit", "j.xml", "--summary", "s.md")
    assert code == 0
    for text in (out, Path("j.xml").read_text(), Path("s.md").read_text(), str(check(*runs))):
        assert "12 of 400 answers changed" in text
        assert "unchanged" not in text
    assert "4 went from right to wrong, and 4 from wrong to right, while 4 got another wrong class" in out
    [finding] = json.loads(cli("check", "int8", "--baseline", "fp32", "--json")[1])["findings"]
    assert (finding["changed_answers"], finding["answers"]) == (12, 400)
    assert "unchanged" in str(check("fp32", "fp32"))


def test_limits_hold_the_value_on_all_rows(runs):
    for rule, value, passes in (
        ("custom.agreement>=99", 97, False),
        ("custom.agreement>=97", 97, True),
        ("Custom.Negative-Flips<=1", 1, True),
        ("custom.negative_flips<1", 1, False),
        ("custom.error_consistency>=95", 93.75, False),  # (0.98 - 0.68) / (1 - 0.68)
    ):
        verdict = check(*runs, require=[rule])
        assert (verdict.passed, verdict.findings[0].value) == (passes, value)


def test_a_rules_file_takes_them(cli, runs):
    Path("rules.toml").write_text('baseline = "fp32"\nrequire = ["custom.agreement>=99"]')
    assert cli("check", "int8", "--rules", "rules.toml")[0] == 1
    Path("rules.toml").write_text('baseline = "fp32"\n[tolerances]\n"custom.agreement" = 1.0')
    assert "takes no tolerance" in cli("check", "int8", "--rules", "rules.toml")[2]


def test_rules_that_cannot_be_meant_are_refused(runs):
    with pytest.raises(BenchbenchError, match="figure of two runs, but there is no baseline"):
        check("int8", require=["custom.agreement>=99"])
    for rule, message in (
        ("custom.agreement<=99", "would pass any worse model"),
        ("custom.negative_flips>=2", "would pass any worse model"),
        ("custom.agreement>=0.99", "Write 99"),
        ("custom.error_consistency>=0.9", "Write 90"),
        ("custom.agreement[a]>=99", "a class has only its top-1"),
        ("imagenet.agreement>=99", "has no imagenet"),
    ):
        with pytest.raises(BenchbenchError, match=message):
            check(*runs, require=[rule])


def test_a_sample_of_the_baseline_passes_only_on_its_whole_interval(runs):
    sample = run_of(AFTER, "sample", sample=60)
    statuses = [
        check(sample, "fp32", require=[f"custom.agreement>={limit}"], tolerance=50) for limit in (70, 90)
    ]
    assert [(item.passed, item.findings[0].status) for item in statuses] == [
        (True, "pass"),
        (False, "inconclusive"),
    ]
    assert (statuses[1].findings[0].value >= 90, statuses[1].findings[0].answers) == (True, 60)


def test_a_limit_outside_the_compared_benchmarks_is_checked_and_heeds_the_baselines_doubts():
    flags = {"imagenet": chances(0, 0.8, 60, 1), "imagenet-c": chances(0, 0.5, 60)}
    old, new = made_run("old", flags), made_run("new", flags | {"imagenet-c": chances(0, 0.4, 60)})
    verdict = check(new, old, benchmarks="imagenet", require=["imagenet-c.negative_flips<=1"])
    expected = 100 * np.mean(chances(0, 0.5, 60) & ~chances(0, 0.4, 60))
    assert (verdict.passed, on(verdict, "imagenet-c.negative_flips").value) == (
        False,
        pytest.approx(expected),
    )
    doubted = made_run("doubted", flags, warnings=["It may be broken."])
    assert on(check(old, doubted, require=["imagenet.agreement>=90"]), "imagenet.agreement").status != "pass"
    guessing = made_run("guessing", flags | {"imagenet": np.zeros(60, bool)})
    with pytest.raises(BenchbenchError, match="cannot serve as a baseline"):
        check(old, guessing, benchmarks="imagenet-c", require=["imagenet.negative_flips<=1"])


def test_the_gate_gives_the_verdict_of_check_and_no_pass_on_too_few_rows(runs):
    verdict = gated(AFTER, require=["custom.agreement>=99"])
    assert (verdict.passed, verdict.passes, on(verdict, "custom.agreement").value) == (False, 400, 97)
    assert "12 of 400 answers changed" in str(verdict)
    assert gated(AFTER, require=["custom.negative_flips<=1"]).passed
    nearly = BEFORE.copy()
    nearly[20] = 2
    short = on(
        gated(nearly, require=["custom.agreement>=98"], max_passes=100, out="short"), "custom.agreement"
    )
    assert (short.value >= 98, short.status, short.tolerated) == (True, "inconclusive", False)
    assert "max_passes" in short.message


def test_a_gate_that_stops_early_counts_the_answers_that_it_saw(runs):
    verdict = gated(np.where(BEFORE == 1, 2, 0))
    rows = load_result("gated").predictions("custom")
    assert verdict.passed
    assert f"{(rows['rank'] > 1).sum()} of {verdict.passes} answers changed" in str(verdict)
    assert (verdict.passes < 400, "Agreement" in str(verdict)) == (True, False)
