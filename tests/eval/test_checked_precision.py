"""fp16-checked must give the outcomes of a plain fp32 loop, on images where plain fp16 does not."""

import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from benchbench import BenchbenchError, check, gate, load_result
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.temporary import swapped
from benchbench._eval import audit
from benchbench._eval.predictor import LogitReader
from benchbench._eval.speedups import Fold, HalfPrecision, rounding_offsets
from tests.support import near_ties
from tests.support.near_ties import (
    STATED,
    as_folders,
    cnn,
    images,
    logits_of,
    outcomes,
    rows_of,
    run,
    stored_outcomes,
    vit,
)
from tests.support.networks import Then
from tests.support.samples import WNIDS

PIXELS = images(1500)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("near-ties") / "own"
    return folder, as_folders(PIXELS, folder=folder)


@pytest.fixture
def labels(saved):
    shutil.copytree(saved[0], "own")
    return saved[1]


def assert_fp32s_outcomes(result, network, labels):
    expected = outcomes(logits_of(network, PIXELS), labels)
    assert stored_outcomes(result) == expected
    return expected


@pytest.mark.parametrize("build", [cnn, vit])
def test_top1_and_top5_are_fp32s(build, labels):
    network = build()
    result, unchecked = run(network), run(network, precision="fp16", out=False)
    expected = assert_fp32s_outcomes(result, network, labels)
    assert all(ours != theirs for ours, theirs in zip(stored_outcomes(unchecked), expected, strict=True))
    found = load_result("run").benchmarks["custom"].audit
    assert (result.precision, found.fp16_rows, found.failed) == ("fp16-checked", 1500, None)
    assert 0 < found.rerun < 300
    assert 8 < found.audited < 50
    assert f"{found.rerun} (" in Path("run/report.md").read_text()
    confidence = logits_of(network, PIXELS).softmax(1).amax(1).tolist()
    assert rows_of(result)["confidence"].tolist() == pytest.approx(confidence, abs=0.1)


def test_masked_predictions_are_fp32s():
    network, mask = cnn(1000), torch.tensor(DATA_SETS["imagenet-r"].class_map.mask)
    labels = as_folders(PIXELS, [WNIDS[label] for label in mask])
    result = run(network, {"imagenet": "own", "imagenet-r": "own"}, accept="resized")
    logits = logits_of(network, PIXELS)
    best, in_top5 = outcomes(logits[:, mask], labels)
    assert logits_of(network, PIXELS, torch.float16)[:, mask].argmax(1).tolist() != best
    masked, clean = rows_of(result, "imagenet-r"), rows_of(result, "imagenet")
    assert masked["prediction"].tolist() == clean["prediction_r"].tolist() == mask[best].tolist()
    assert (masked["rank"] <= 5).tolist() == in_top5
    assert clean["prediction"].tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("name", ["imagenet", "imagenet-a", "objectnet", "cue-conflict"])
def test_no_change_of_under_half_a_margin_moves_an_outcome_and_one_of_over_half_can(name):
    benchmark, generator = DATA_SETS[name], torch.Generator().manual_seed(0)
    readout, logits = LogitReader(benchmark, torch.device("cpu")), torch.randn(400, 1000, generator=generator)
    shown = torch.tensor(benchmark.class_map.mask or range(len(benchmark.class_map.labels)))
    labels = shown[torch.randint(len(shown), (400,), generator=generator)]
    logits[:200] = logits[:200].scatter(1, labels[:200, None], 2.5)  # Near the edge of the top five.
    margin = readout.margins(logits, labels)["margin"][:, None]

    def moved(size):
        found = []
        for signs in torch.randint(2, (30, 400, 1000), generator=generator) * 2 - 1:
            before, after = (
                readout.columns(each, labels) for each in (logits, logits + size * margin * signs)
            )
            for columns in (before, after):
                columns["rank"] = columns["rank"] <= 5
            found += [before[key] != after[key] for key in before if not before[key].is_floating_point()]
        return torch.stack(found).any(0).float().mean()

    assert moved(0.49) == 0
    # A mean over a group of classes moves less than its members do.
    assert moved(0.51) > (0.9 if name != "cue-conflict" else 0)


class Overflowing(nn.Module):
    """Its activations pass fp16's largest number in the images whose first pixel is over `level`."""

    def __init__(self, level):
        super().__init__()
        self.network, self.level = cnn(), level

    def forward(self, pixels):
        scale = 1 + 1e6 * (pixels[:, :1, :1, :1] > self.level)
        return self.network[1:](self.network[0](pixels * scale) / scale)


def test_rows_that_overflow_are_rerun(labels):
    network = Overflowing(0.9)
    overflows = int(logits_of(network, PIXELS, torch.float16).isnan().any(1).sum())
    result = run(network)
    assert_fp32s_outcomes(result, network, labels)
    found = result.benchmarks["custom"].audit
    assert found.rerun + found.audited > overflows > 100
    assert (found.fp16_rows, found.failed) == (1500, None)


def test_where_most_rows_overflow_the_run_goes_on_in_fp32(labels, monkeypatch):
    monkeypatch.setattr("benchbench._eval.predictor._READING_ROWS", 64)
    network = Overflowing(0.1)
    result = run(network)
    assert_fp32s_outcomes(result, network, labels)
    assert result.benchmarks["custom"].audit.fp16_rows < 1000


def test_logits_that_are_invalid_in_fp32_too_stop_the_run(labels):
    network = Then(cnn(), lambda logits: logits * (torch.nan if len(logits) > 8 else 1))
    with pytest.raises(BenchbenchError, match="NaN or infinite logits for own"):
        run(network)


def in_fp16(fault):
    return Then(cnn(), lambda logits: fault(logits) if torch.is_autocast_enabled("cpu") else logits)


def test_a_model_that_fp16_breaks_gets_fp32s_rows(labels):
    network = in_fp16(lambda logits: logits.roll(1, 1))
    result = run(network)
    assert_fp32s_outcomes(result, network, labels)
    assert (result.precision, result.benchmarks["custom"].audit.failed) == ("fp32", True)


def test_a_model_that_fails_in_fp16_gets_fp32s_rows(labels, caplog):
    network = in_fp16(lambda _: 1 / 0)
    result = run(network)
    assert_fp32s_outcomes(result, network, labels)
    assert result.precision == "fp32"
    assert "fails with fp16" in caplog.text


def test_when_the_threshold_widens_the_earlier_rows_under_it_are_rerun(labels, monkeypatch):
    """The first classes are scored with a small error, and the last with a large one."""
    monkeypatch.setattr("benchbench._eval.predictor._READING_ROWS", 64)
    monkeypatch.setattr(audit, "_FEWEST_AUDITED", 200)
    batches = []
    network = in_fp16(lambda logits: batches.append(1) or logits + 0.1 * logits.sin() * (len(batches) > 30))
    result = run(network)
    assert_fp32s_outcomes(result, network, labels)
    rows, threshold = pd.read_parquet("run/predictions"), result.benchmarks["custom"].audit.threshold
    assert threshold > 1.5 * run(cnn(), out=False).benchmarks["custom"].audit.threshold
    assert rows.query("check == 1")["margin"].min() >= 0.99 * threshold


def interrupted(network, after):
    passes = []

    def stop(logits):
        passes.extend([1] * Path("run/run.json").exists())
        if len(passes) == after:
            raise KeyboardInterrupt
        return logits

    return Then(network, stop), passes


@pytest.mark.parametrize("then", ["fp16-checked", "auto"])
def test_a_stopped_run_resumes_and_settles_the_rows_that_it_left_in_doubt(labels, capsys, then):
    network, _ = interrupted(cnn(), 40)
    with pytest.raises(KeyboardInterrupt):
        run(network)
    result = run(network, precision=then, quiet=False)
    assert "stored rows reused" in capsys.readouterr().err
    assert_fp32s_outcomes(result, network, labels)
    assert run(network, precision=then, quiet=False).to_json() == result.to_json()
    assert "images/s" not in capsys.readouterr().err


def test_it_reuses_fp32s_rows_and_an_explicit_fp32_replaces_its_own(labels, capsys):
    network = cnn()
    checked = run(network)
    plain = run(network, precision="fp32")
    assert (plain.identity, plain.precision) == (checked.identity, "fp32")
    confidence = logits_of(network, PIXELS).softmax(1).amax(1).tolist()
    assert rows_of(plain)["confidence"].tolist() == pytest.approx(confidence, abs=2e-4)
    assert not Path("run/.benchbench-cache").exists()
    assert run(network, quiet=False).precision == "fp32"
    assert "custom: 1,500 stored rows reused" in capsys.readouterr().err


def test_auto_is_fp32_on_a_cpu(labels):
    assert run(in_fp16(lambda _: pytest.fail("fp16 ran")), precision="auto").precision == "fp32"


def test_check_and_gate_take_it_beside_an_fp32_baseline(labels):
    network = cnn()
    baseline = run(network, precision="fp32", out="base")
    assert check(run(network), baseline=baseline, accept="chance").passed
    options = {**STATED, "precision": "fp16-checked", "out": "gated", "tolerance": 0.01}
    assert gate(network, baseline, {"custom": "own"}, accept="chance", **options).passed
    result = load_result("gated")
    assert result.precision == "fp16-checked"
    assert_fp32s_outcomes(result, network, labels)


def test_attacks_stay_in_fp32(labels):
    options = {"benchmarks": "pgd", "pgd_images": 20, "pgd_steps": 2, "out": False}
    checked, plain = (run(cnn(), precision=each, **options) for each in ("fp16-checked", "fp32"))
    pd.testing.assert_frame_equal(checked.predictions("pgd"), plain.predictions("pgd"), atol=1e-4)


def test_a_model_that_mixes_images_is_not_run_in_fp16(labels, caplog):
    assert (
        run(Then(cnn(), lambda logits: logits - logits.mean(0)), accept="batch-dependent").precision == "fp32"
    )
    assert "cannot be audited" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="starts processes")
def test_ranks_share_one_threshold(labels, monkeypatch):
    monkeypatch.syspath_prepend(Path(near_ties.__file__).parents[2])
    result = run(f"{near_ties.__file__}:cnn", devices=2)
    assert_fp32s_outcomes(result, cnn(), labels)
    rows, found = pd.read_parquet("run/predictions"), result.benchmarks["custom"].audit
    assert rows.query("check == 1")["margin"].min() >= 0.99 * found.threshold
    assert found.audited == run(cnn(), out=False).benchmarks["custom"].audit.audited


def test_rounded_weights_leave_the_mean_of_each_channel_where_it_was():
    convolution, norm = nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6).eval()
    pixels = torch.rand(4, 1, 1).expand(1, 4, 5, 5)
    with torch.no_grad():
        expected = norm(convolution(pixels))
        offsets = rounding_offsets([Fold(convolution, norm, None)], lambda: convolution(pixels))
        convolution.weight.copy_(convolution.weight.half())
        assert (norm(convolution(pixels)) - expected).abs().max() > 1e-5
        with swapped(HalfPrecision(offsets=offsets).swaps()):
            assert (norm(convolution(pixels)) - expected).abs().max() < 1e-6


class ByKeyword(nn.Sequential):
    def forward(self, pixels):
        return nn.Sequential(*list(self)[1:])(self[0](input=pixels))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("precision", ["auto", "fp16-checked"])
@pytest.mark.parametrize(
    "rebuild",
    [
        lambda network: nn.Sequential(torch.jit.script(network[:-1]), network[-1]),
        lambda network: ByKeyword(*network),
        lambda network: Then(network, lambda logits: logits.softmax(1)),
    ],
    ids=["scripted backbone", "called by keyword", "probabilities"],
)
def test_other_kinds_of_module_pass_their_audit(labels, rebuild, precision):
    result = run(rebuild(cnn()), precision=precision)
    assert rows_of(result)["prediction"].tolist() == logits_of(cnn(), PIXELS).argmax(1).tolist()
    assert result.benchmarks["custom"].audit.failed is None
