"""The audit must catch a speed-up that goes wrong late or seldom, and its threshold must keep the promise."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from benchbench import gate, load_result
from benchbench._eval import audit
from tests.support.attacked import Brightness, attack, grey_set
from tests.support.near_ties import STATED, as_folders, cnn, images, logits_of, rows_of, run
from tests.support.networks import Then

PIXELS = images(600)


@pytest.mark.parametrize("measured", [24, 300, 20_000])
@pytest.mark.parametrize("tail", ["exponential", "log-normal", "rare and large"])
def test_the_threshold_leaves_under_one_changed_outcome_in_ten_thousand(tail, measured):
    """The sizes are those of ResNet-50, whose margins have a density of 0.5 near zero."""
    if tail == "rare and large" and measured < 20_000:
        pytest.skip("no sample that small holds the rare errors")
    generator = np.random.default_rng(0)

    def errors(count):
        if tail == "log-normal":
            return 0.011 * generator.lognormal(0, 0.85, count)
        return generator.exponential(0.016, count) * (
            1 + 20 * (generator.random(count) < 0.005 * (tail[0] == "r"))
        )

    margins = generator.exponential(2, 400_000).astype(np.float32)
    changes = margins[errors(len(margins)) > margins]
    thresholds = [audit.near_tie_threshold(margins[:20_000], errors(measured)) for _ in range(20)]
    # Half of the errors point the harmless way.
    changed = np.mean([(changes >= threshold).sum() / 2 for threshold in thresholds]) / len(margins)
    assert changed < 1e-4
    assert np.mean(margins < np.median(thresholds)) < (0.1 if tail[0] != "r" else 0.4)


def test_one_row_in_200_is_audited_under_each_condition_and_another_seed_takes_others():
    ids, conditions = [f"n01/{number}.JPEG" for number in range(50_000)], ["fog/1", "fog/2"]
    chosen = [
        audit.AuditSample(seed, ids, conditions, 100_000).holds(np.arange(50_000), np.full(50_000, code))
        for seed, code in ((0, 0), (0, 1), (1, 0))
    ]
    assert all(200 < each.sum() < 300 for each in chosen)
    assert (chosen[0] & chosen[1]).sum() < 8 > (chosen[0] & chosen[2]).sum()


class Faulty(nn.Module):
    """In the channels-last layout it answers wrongly for the images that `is_hit` picks."""

    def __init__(self, is_hit):
        super().__init__()
        self.network, self.is_hit = cnn(), is_hit

    def forward(self, pixels):
        logits = self.network(pixels)
        return (
            logits if pixels.is_contiguous() else torch.where(self.is_hit(pixels)[:, None], -logits, logits)
        )


def has_bright_corner(pixels):
    return pixels[:, 0, 0, 0] > 0.7


def assert_untouched(result, network, benchmark="custom", pixels=PIXELS):
    assert rows_of(result, benchmark)["prediction"].tolist() == logits_of(network, pixels).argmax(1).tolist()


def test_a_fault_in_some_images_replaces_every_unchecked_row(caplog):
    as_folders(PIXELS)
    network = Faulty(has_bright_corner)
    result = run(network, precision="fp32")
    assert_untouched(result, network)
    assert (result.benchmarks["custom"].audit.failed, result.benchmarks["custom"].doubts) == (True, None)
    assert "speed-ups change this model's outputs" in caplog.text
    assert "speed-ups change" in Path("run/report.md").read_text()


def test_a_sound_model_keeps_its_speed_ups():
    as_folders(PIXELS)
    result = run(cnn(), precision="fp32")
    found = result.benchmarks["custom"].audit
    assert (found.failed, found.rerun, found.fp16_rows) == (None, 0, 0)
    assert pd.read_parquet("run/predictions")["check"].value_counts()[1] == 600 - found.audited


def test_a_failure_that_was_found_before_a_kill_is_not_forgotten(monkeypatch):
    as_folders(PIXELS)
    network = Faulty(has_bright_corner)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(audit.AuditLog, "settle", lambda *_, **__: 1 / 0)
        run(network, precision="fp32")
    assert_untouched(run(network, precision="fp32"), network)


@pytest.fixture
def seldom_in_the_clean_set():
    """Save a clean set in which one image has a bright corner, and a shift in which all have."""
    clean, bright = PIXELS.copy(), PIXELS.copy()
    clean[:, 0, 0, 0], clean[7, 0, 0, 0], bright[:, 0, 0, 0] = 0, 255, 255
    as_folders(clean), as_folders(bright, folder="bright")
    alone = run(Faulty(has_bright_corner), precision="fp32", out=False)
    assert not alone.benchmarks["custom"].audit.failed
    return clean


def test_a_fault_that_a_later_benchmark_shows_replaces_the_earlier_ones_rows(seldom_in_the_clean_set):
    network = Faulty(has_bright_corner)
    result = run(network, precision="fp32", shifts={"bright": "bright"})
    assert_untouched(result, network, pixels=seldom_in_the_clean_set)


def test_the_gate_starts_again_once_its_audit_has_failed(seldom_in_the_clean_set):
    network, shifts = Faulty(has_bright_corner), {"bright": "bright"}
    baseline = run(network, precision="fp32", no_speedups=True, shifts=shifts, out="base")
    assert gate(
        network,
        baseline,
        {"custom": "own"},
        shifts=shifts,
        out="run",
        tolerance=0.01,
        accept="chance",
        **STATED,
    ).passed
    assert_untouched(load_result("run"), network, pixels=seldom_in_the_clean_set)


def test_a_layout_that_the_model_cannot_take_is_no_fault(caplog):
    as_folders(PIXELS[:50])
    network = cnn()
    network[-3], network[-2] = (
        nn.AdaptiveAvgPool2d(2),
        Then(nn.Identity(), lambda x: x.view(len(x), -1)[:, :32]),
    )
    result = run(network, precision="fp32")
    assert_untouched(result, network, pixels=PIXELS[:50])
    assert result.benchmarks["custom"].audit.audited
    assert "runs without" not in caplog.text


class ByLayout(nn.Conv2d):
    def forward(self, pixels):
        return pixels if pixels.is_contiguous() else 1 - pixels


def test_an_attack_does_not_keep_a_speed_up_that_changes_the_outputs():
    grey_set()
    faulty, sound = attack(Brightness(before=ByLayout(3, 3, 1))), attack(out="sound")
    pd.testing.assert_frame_equal(faulty.predictions("pgd"), sound.predictions("pgd"))
