"""Stored rows are reused only while the model still gives them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from benchbench import BenchbenchError, gate, load_result
from tests.support.containers import as_parquet
from tests.support.networks import Then, seeded, small
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, own_set, run_own, tinted
from tests.support.samples import save, values


def wrong_where(is_hit):
    """A model whose code differs only on some images, and not on the two that identify it."""
    return Then(StrongestChannel(), lambda logits: logits.where(~is_hit(logits)[:, None], logits.roll(1, 1)))


def nowhere(logits):
    return logits[:, 0] < 0


def in_the_dark(logits):
    return logits.sum(1) < 10


def on_class_c(logits):
    return logits[:, 2] - logits[:, 0] > 7


def night():
    for label, name in enumerate(CLASSES):
        for number in range(4):
            save(f"night/{name}/n{number}.png", Image.fromarray(np.asarray(tinted(label, number)) // 4))
    return {"night": "night"}


def test_code_that_changes_one_set_makes_it_another_models_run():
    before = run_own(own_set(), wrong_where(nowhere), shifts=night(), benchmarks="custom,low-pass").to_json()
    with pytest.raises(BenchbenchError, match=r"another model's run.*same night images.*overwrite=True"):
        run_own(model=wrong_where(in_the_dark), shifts=night())
    assert load_result("run").to_json() == before
    result = run_own(model=wrong_where(in_the_dark), shifts=night(), overwrite=True)
    assert {name: values(result, name)["top1"] for name in result.benchmarks} == {"custom": 100, "night": 0}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16-checked"},
        {"precision": "bf16"},
        {"benchmarks": "pgd", "pgd_eps": "1/255"},
        {"benchmarks": "lipschitz"},
        {"benchmarks": "low-pass", "low_pass_radii": "9,30"},
    ],
)
def test_a_change_to_one_class_is_found(options):
    run_own(own_set(), wrong_where(nowhere), **options)
    run_own(model=wrong_where(nowhere), batch_size=5, **options)
    with pytest.raises(BenchbenchError, match="its answers for the same"):
        run_own(model=wrong_where(on_class_c), **options)


def test_the_gate_rechecks_the_rows_of_an_earlier_gate():
    baseline = run_own(own_set(), out="old")
    options = {"data": {"custom": "own"}, "classes": CLASSES, "out": "run", "overwrite": True, **STATED}
    assert gate(wrong_where(nowhere), baseline, **options)
    gate(wrong_where(on_class_c), baseline, **options)
    assert values(load_result("run"), "custom")["top1"] == pytest.approx(200 / 3)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("precision", ["fp32", "fp16-checked", "bf16"])
def test_rounding_is_no_change(precision, scale):
    network = seeded()
    network[-1] = small(3)[-1]
    model = Then(network, lambda logits: logits.float() * scale)
    first = run_own(own_set(each=10), model, precision=precision)
    assert values(run_own(model=model, precision=precision, batch_size=3), "custom") == values(
        first, "custom"
    )


def test_rows_from_other_hardware_may_differ_more():
    def drifting(by):
        return Then(StrongestChannel(), lambda logits: logits * (1 + by * on_class_c(logits)[:, None]) / 8)

    run_own(own_set(), drifting(0))
    with pytest.raises(BenchbenchError, match="its answers for the same"):
        run_own(model=drifting(0.05))
    record = json.loads(Path("run/run.json").read_text())
    record["environments"][0]["hardware"]["device"] = "another"
    Path("run/run.json").write_text(json.dumps(record))
    assert len(run_own(model=drifting(0.05)).environments) == 2


def test_it_takes_few_passes_and_none_in_a_new_folder():
    own_set(each=100)
    first, again = StrongestChannel(), StrongestChannel()
    for model in (first, again):
        run_own(model=model, no_speedups=True)
    assert (first.images - 300, again.images - 64) == (4, 4)  # Two, one and one synthetic images.


def centred():
    return nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), StrongestChannel())


@pytest.mark.parametrize("benchmark", ["custom", "low-pass"])
@pytest.mark.parametrize("container", ["folder", "parquet"])
def test_a_model_that_mixes_images_gets_batches_of_several_classes(benchmark, container):
    data = own_set(each=24)
    if container == "parquet":
        files = {f"{file.parent.name}{file.name}": file.read_bytes() for file in sorted(data.glob("*/*"))}
        data = as_parquet("own.parquet", files, [CLASSES.index(name[0]) for name in files], CLASSES)
    options = {"benchmarks": benchmark, "batch_size": 24, "accept": "batch-dependent"}
    radii = {"low_pass_radii": "30"} if benchmark == "low-pass" else {}
    assert values(run_own(data, centred(), **options, **radii), benchmark)["top1"] == 100


def test_such_a_model_reuses_no_rows_of_another_batch_size():
    def top1(size, out):
        model = centred()
        result = run_own(model=model, batch_size=size, out=out, accept="batch-dependent")
        return values(result, "custom")["top1"], model[1].images

    own_set(each=8)
    assert top1(24, "run")[0] == 100
    assert top1(2, "run") == top1(2, "fresh")
    assert top1(2, "run")[0] < 100
    assert top1(24, "run") == (100, 4)


class Drifting(StrongestChannel):
    """Moves a buffer, by too little to show in its outputs, after each batch that `learns_from`."""

    def __init__(self, learns_from):
        super().__init__()
        self.learns_from = learns_from
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, pixels):
        logits = super().forward(pixels)
        self.centre.data += 1e-6 * self.learns_from(logits).any()
        return logits - self.centre


@pytest.mark.parametrize("learns_from", [torch.isfinite, on_class_c])
def test_a_model_that_changes_while_it_is_scored_is_in_doubt(learns_from):
    own_set()
    for _ in range(2):
        with pytest.raises(BenchbenchError, match=r"changes its weights or buffers.*batch-dependent"):
            run_own(model=Drifting(learns_from))
    result = run_own(model=Drifting(learns_from), accept="batch-dependent")
    assert "changes its weights" in result.benchmarks["custom"].warnings[0]
