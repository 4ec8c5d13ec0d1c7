"""Models as training and deployment leave them: wrapped, quantised, or with other inputs and outputs."""

from collections import namedtuple

import pytest
import timm
import torch
from torch import nn

from benchbench import BenchbenchError, load_model
from tests.support.networks import Then, varied
from tests.support.own_sets import StrongestChannel, own_set, run_own
from tests.support.samples import values

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)
Heads = namedtuple("Heads", ["coarse", "fine"])


def top1(model, **options):
    return values(run_own(own_set(), model, **{"out": False, **options}), "custom")["top1"]


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3)).eval()


@pytest.mark.parametrize("form", [lambda module: module, torch.jit.script])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_packed_and_frozen_weights_are_counted(form, is_quantised):
    network = form(
        torch.ao.quantization.quantize_dynamic(linear(), {nn.Linear}) if is_quantised else linear()
    )
    models = [network, torch.jit.freeze(network)] if form is torch.jit.script else [network]
    for model in models:
        assert run_own(own_set(), model, out=False).model.parameters == 3 * 3072 + 3


def test_the_autocast_of_training_is_set_aside_and_put_back():
    import accelerate

    seen = set()
    network = Then(linear(), lambda logits: seen.add(logits.dtype) or logits)
    try:
        model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(network)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert (run_own(own_set(), model).precision, seen) == ("fp32", {torch.float32})
    model(torch.zeros(1, 3, 32, 32))
    assert torch.bfloat16 in seen


def test_autocast_in_a_models_own_code_is_recorded():
    model = Then(linear(), lambda logits: logits)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert any("own code computes in bfloat16" in text for text in run_own(own_set(), model).model.notes)


@pytest.mark.parametrize(
    ("pack", "right", "wrong"),
    [
        (lambda *both: both, 1, 0),
        (Heads, "fine", "coarse"),
        (lambda *both: Heads(*both)._asdict(), "fine", 0),
    ],
)
def test_output_chooses_among_several_and_is_part_of_the_identity(pack, right, wrong):
    model = Then(StrongestChannel(), lambda logits: pack(-logits, logits))
    for output, message in ((None, "several outputs"), (2, "no output of floats called 2")):
        with pytest.raises(BenchbenchError, match=f"{message}.*output="):
            top1(model, output=output)
    assert (top1(model, output=right, out="run"), top1(model, output=wrong)) == (100, 0)
    assert top1(load_model(model, output=right)) == 100
    with pytest.raises(BenchbenchError, match="differs in output"):
        top1(model, output=wrong, out="run")


def test_the_only_floats_are_the_scores_and_one_output_cannot_be_chosen_from():
    assert top1(Then(StrongestChannel(), lambda logits: (logits.argmax(1), logits))) == 100
    with pytest.raises(BenchbenchError, match="only one output"):
        top1(StrongestChannel(), output="fine")


def test_output_reaches_into_an_export_of_one_batch_size():
    model = Then(nn.AdaptiveAvgPool2d(1), lambda means: (-means.flatten(1), means.flatten(1)))
    torch.export.save(torch.export.export(model.eval(), (torch.zeros(5, 3, 32, 32),)), "model.pt2")
    assert top1("model.pt2", trust=True, output=1) == 100


def exported(function, example, names):
    torch.onnx.export(
        Then(nn.Identity(), function), (example,), "model.onnx", output_names=names, dynamo=False
    )
    return "model.onnx"


def test_onnx_outputs():
    def three(pixels):
        means = pixels.mean((2, 3))
        return means.argmax(1), means, -means

    example = torch.zeros(1, 3, 32, 32)
    assert top1(exported(lambda pixels: three(pixels)[:2], example, ["label", "scores"])) == 100
    file = exported(three, example, ["label", "scores", "costs"])
    with pytest.raises(BenchbenchError, match="among scores, costs with output="):
        top1(file)
    assert [top1(file, output=output) for output in ("scores", 1, "costs")] == [100, 100, 0]


def test_an_onnx_model_of_bytes_gets_the_files_own():
    def above_150(pixels):
        return (pixels.float() > 150).float().mean((1, 2)) * 10

    file = exported(above_150, torch.zeros(1, 32, 32, 3, dtype=torch.uint8), ["scores"])
    assert (top1(file), top1(file, mean=None, std=None)) == (100, 100)
    with pytest.raises(BenchbenchError, match="takes pixels as bytes"):
        top1(file, mean=0.5)


def test_a_domainbed_checkpoint():
    network = varied(timm.create_model("resnet18", num_classes=7))
    body, head = timm.create_model("resnet18", num_classes=0), network.fc
    body.load_state_dict(network.state_dict(), strict=False)
    featurizer = nn.ModuleDict({"network": body})
    parts = {"featurizer": featurizer, "classifier": head, "network": nn.Sequential(featurizer, head)}
    state = nn.ModuleDict(parts).state_dict() | {"update_count": torch.tensor([5])}
    torch.save({"args": {"algorithm": "IRM"}, "model_dict": state}, "model.pkl")
    pixels = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(load_model("model.pkl").network(pixels), network(pixels))


def adapt(logits):
    with torch.enable_grad():
        logits.sum().backward()


def only_64(pixels):
    assert pixels.shape[-1] == 64
    return pixels.mean((2, 3))


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        (Then(linear(), adapt), "gradients off"),
        (Then(linear(), lambda logits: logits.no_such_thing), "Check the model's code"),
        (Then(StrongestChannel(), nn.Linear(5, 3)), "Check the model's code"),
        (nn.Conv2d(4, 3, 1), "Check the model's code"),
        (Then(nn.Identity(), only_64), "runs at 64 px. Set input_size"),
        (nn.Sequential(nn.Flatten(), nn.Linear(3 * 50 * 50, 3)), "Check input_size"),
    ],
)
def test_the_input_size_is_blamed_only_when_it_is_the_cause(model, advice):
    with pytest.raises(BenchbenchError, match=advice) as error:
        top1(model)
    assert ("input_size" in str(error.value)) == ("input_size" in advice)
