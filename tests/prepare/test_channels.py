"""Models that take BGR, and exported models that name their classes."""

import json
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from benchbench import BenchbenchError, evaluate, load_model
from tests.support.own_sets import StrongestChannel, own_set, run_own
from tests.support.samples import values


class TakesBgr(StrongestChannel):
    def forward(self, pixels):
        return super().forward(pixels.flip(1))


def test_a_trial_finds_bgr_and_strict_wants_it_stated():
    own_set(each=12)
    result = run_own(model=TakesBgr(), channels=None)
    assert (values(result, "custom")["top1"], result.model.channels) == (100, "bgr")
    assert "Chose BGR channel order" in result.model.assumptions[0]
    with pytest.raises(BenchbenchError, match=r"strict=True.*channels='bgr'"):
        run_own(model=TakesBgr(), channels=None, strict=True)
    assert run_own(model=TakesBgr(), channels="bgr", strict=True).identity == result.identity
    with pytest.raises(BenchbenchError, match="differs in order of channels"):
        run_own(model=TakesBgr(), channels="rgb")


def test_an_rgb_model_keeps_its_identity_and_needs_no_flag_under_strict():
    own_set(each=12)
    assert run_own(channels=None, strict=True).identity == run_own(channels="rgb").identity


def test_mean_and_std_are_in_rgb_order_whatever_the_model_takes():
    model = load_model(nn.Flatten(), channels="bgr", mean=(0.1, 0.2, 0.3), std=(1, 0.5, 0.25))
    assert model(torch.tensor([0.2, 0.4, 0.9]).view(1, 3, 1, 1)).tolist() == [pytest.approx([2.4, 0.4, 0.1])]


def test_a_real_resnet_that_takes_bgr_gets_its_own_top1(real_data):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    network.conv1.weight.data = network.conv1.weight.data.flip(1)
    stated = {key: network.pretrained_cfg[key] for key in ("mean", "std", "interpolation")}
    result = evaluate(network, {"imagenet": real_data / "imagenet-val"}, input_size=224, **stated)
    expected = json.loads((real_data / "expected/scores.json").read_text())["resnet18.a1_in1k"]["imagenet"]
    assert values(result, "imagenet")["top1"] == expected["top1"]


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": "{0: 'c', 1: 'a', 2: 'b'}"},
        {"names": "['c', 'a', 'b']", "task": "classify"},
        {"id2label": '{"1": "a", "0": "c", "2": "b"}'},
        {"Classes": "c, a, b"},
        {"labels": "c\na\nb\n"},
    ],
)
def test_an_onnx_files_class_names_order_its_outputs(metadata):
    onnx = pytest.importorskip("onnx")
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 13]>
        tints (float[N, 3, 32, 32] x) => (float[N, 3] y) <int64[3] order = {2, 0, 1}> {
            means = ReduceMean<axes = [2, 3], keepdims = 0>(x)
            y = Gather<axis = 1>(means, order)
        }"""
    )
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, "model.onnx")
    assert values(run_own(own_set(), "model.onnx"), "custom")["top1"] == 100


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_files_class_names_order_its_outputs():
    program = torch.jit.trace(StrongestChannel(shift=1), torch.zeros(1, 3, 32, 32))
    torch.jit.save(program, "model.pt", {"config.txt": json.dumps({"names": {0: "c", 1: "a", 2: "b"}})})
    assert values(run_own(own_set(), Path("model.pt"), trust=True), "custom")["top1"] == 100
