"""A long run on a GPU is tuned by timing. Here a made clock and a CPU stand in for the GPU."""

import contextlib
from pathlib import Path

import pytest
import torch

from benchbench._eval import speedups, tuning
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.speedups import Speedups
from tests.support.near_ties import (
    as_folders,
    cnn,
    images,
    logits_of,
    outcomes,
    rows_of,
    run,
    stored_outcomes,
)
from tests.support.networks import Then

PIXELS = images(700)
SIZE = 16


@pytest.fixture
def long_run(other_device, monkeypatch):
    """Return a function that runs with `seconds(speedups, batch size)` an image, and gives the way taken."""
    labels, network, clock, used = as_folders(PIXELS), cnn(), [0.0], []
    expected, call = outcomes(logits_of(network, PIXELS), labels), speedups.Runner.__call__
    monkeypatch.setattr(tuning, "_MIN_GMACS_TO_TIME", 500)
    monkeypatch.setattr(tuning, "_CPU_BATCHES", (SIZE, SIZE))
    monkeypatch.setattr(tuning, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    monkeypatch.setattr("benchbench._eval.predictor._READING_ROWS", 64)
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)

    def start(seconds, **options):
        def timed(self, pixels):
            clock[0] += self.batch.size * seconds(self.speedups, self.batch.size)
            used.extend([(str(self.speedups), self.batch.size)] * self.batch.warns)
            return call(self, pixels)

        monkeypatch.setattr(speedups.Runner, "__call__", timed)
        result = run(network, device=other_device, **{"precision": "auto", "batch_size": None, **options})
        assert stored_outcomes(result) == expected
        assert result.precision == ("fp16-checked" if "fp16" in used[0][0] else "fp32")
        return used[0]

    return start


def like_an_h100(scale):
    """Channels-last is slower in fp32 and faster in fp16, and compiling halves fp16's time."""

    def seconds(way, _):
        if not way.half:
            return scale * (1.16 if way.channels_last else 1)
        return scale * (0.28 if way.channels_last else 0.4) * (0.5 if way.compiled else 1)

    return seconds


@pytest.mark.parametrize(
    ("scale", "options", "way"),
    [
        (0.01, {}, "fp16, channels-last"),
        (1, {}, "fp16, channels-last, torch.compile"),
        (0.01, {"compile": True}, "fp16, channels-last, torch.compile"),
        (1, {"precision": "fp32"}, ""),
        (1, {"no_speedups": True}, ""),
        (1, {"no_speedups": True, "precision": "fp16-checked"}, "fp16"),
    ],
)
def test_the_fastest_way_is_taken_and_compiling_only_where_it_repays(long_run, scale, options, way):
    assert long_run(like_an_h100(scale), **options) == (way, SIZE)


def test_a_short_run_is_not_tuned(long_run, monkeypatch):
    monkeypatch.setattr(tuning, "_MIN_GMACS_TO_TIME", 1000)
    assert long_run(like_an_h100(1)) == ("", SIZE)


def test_without_tensor_cores_auto_stays_in_fp32(long_run):
    assert long_run(lambda way, _: 0.01 * (0.8 if way.channels_last else 1) * (1.2 if way.half else 1))[
        0
    ] == ("channels-last")


@pytest.mark.parametrize(("best", "stated", "taken"), [(32, None, 32), (8, None, 8), (32, 16, 16)])
def test_the_batch_size_is_timed_unless_it_is_stated(long_run, best, stated, taken):
    def seconds(way, size):
        return like_an_h100(1)(way, size) * (0.9 if size == best else 1)

    assert long_run(seconds, batch_size=stated)[1] == taken


def test_a_failure_to_compile_falls_back(long_run, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda _: 1 / 0)
    assert long_run(like_an_h100(1))[0] == "fp16, channels-last"
    assert "fails with fp16, channels-last, torch.compile" in caplog.text


def test_every_pass_has_one_shape_also_the_last_and_the_reruns(long_run, monkeypatch):
    sizes, forward = [], DeviceModel.forward
    monkeypatch.setattr(DeviceModel, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x))
    long_run(like_an_h100(0.01))
    assert set(sizes[-len(PIXELS) // SIZE :]) == {SIZE}


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_replayed_graph_whose_output_is_overwritten_gives_the_same_rows(long_run, monkeypatch, is_captured):
    replays = []

    def captured(forward, example):
        given, output = example.clone(), forward(example)
        return (lambda x: replays.append(1) or output.copy_(forward(given.copy_(x)))) if is_captured else None

    monkeypatch.setattr(tuning, "can_capture", lambda _: True)
    monkeypatch.setattr(speedups, "captured", captured)
    assert long_run(like_an_h100(0.01))[0] == "fp16, channels-last, a CUDA graph"
    assert (len(replays) > 40) == is_captured


@pytest.mark.parametrize("passes", [3, 30])
def test_rows_of_a_stopped_run_are_not_trusted_without_their_audit(other_device, monkeypatch, passes):
    """Its audited rows wait for a batch, and what is left is too short for any speed-up."""
    as_folders(PIXELS)
    network, made = cnn(), []

    def faulty(logits):
        made.extend([1] * (not network[0].weight.is_contiguous() and Path("run/run.json").exists()))
        if len(made) == passes:
            made.append(1)
            raise KeyboardInterrupt
        return logits if network[0].weight.is_contiguous() else -logits

    model, options = Then(network, faulty), {"device": other_device, "precision": "fp32", "batch_size": 16}
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(tuning, "_MIN_GMACS_TO_TIME", 0)
        patch.setattr(tuning.Tuner, "_fastest", lambda *_: tuning.Choice(Speedups(channels_last=True), 16))
        patch.setattr("benchbench._eval.predictor._READING_ROWS", 32)
        run(model, **options)
    assert (
        rows_of(run(model, **options))["prediction"].tolist() == logits_of(network, PIXELS).argmax(1).tolist()
    )
