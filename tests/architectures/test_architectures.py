"""The overlapping patch embedding and the convolutional FFN, and the ablations that remove them."""

import copy
import io

import pytest
import timm
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchbench import BenchbenchError, create_model
from benchbench._models.identify.architecture import SkipInitialisation
from tests.support.networks import varied
from tests.support.saved_shapes import saved

DEIT, SWIN, SWIN_B = "deit_small_patch16_224", "swin_tiny_patch4_window7_224", "swin_base_patch4_window7_224"
SIZE = (32, 64)
VIT_SHAPE = {"img_size": SIZE, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
SWIN_SHAPE = {"img_size": SIZE, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
STAGES = {"embed_dims": [8, 16], "depths": [1, 2], "num_heads": [1, 2]}
PVT_SHAPE = {**STAGES, "sr_ratios": [2, 1], "mlp_ratios": [2, 2]}
SHRUNKEN = {
    DEIT: VIT_SHAPE,
    "deit_tiny_distilled_patch16_224": VIT_SHAPE,
    f"robust_{DEIT}": VIT_SHAPE,
    SWIN: SWIN_SHAPE,
    f"robust_{SWIN}": SWIN_SHAPE,
    "cvt_13": STAGES,
    "pvt_v1_tiny": {**PVT_SHAPE, "img_size": SIZE},
    "pvt_v2_b1": PVT_SHAPE,
}
BOTH = {"overlap": 2, "conv_ffn": True}
CONDITIONAL = {"conv_ffn_experts": 3}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def shrunken(name, **options):
    return create_model(name, **{"num_classes": 5, **SHRUNKEN.get(name, {}), **options})


def images(count=2, size=SIZE):
    return torch.randn(count, 3, *size)


def parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def on_meta(name, **options):
    with torch.device("meta"), SkipInitialisation():
        return create_model(name, **options)


# Worked out from the layer shapes. They round to the paper's Table IV.
@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, (22_050_664, 28_288_354, 87_768_224)),
        ({"overlap": 1}, (22_129_000, 28_294_114, 87_775_904)),
        ({"overlap": 2}, (22_216_552, 28_302_178, 87_786_656)),
        ({"overlap": 4}, (22_419_304, 28_325_218, 87_817_376)),
        ({"overlap": 6}, (22_658_920, 28_357_474, 87_860_384)),
        ({"conv_ffn": True}, (22_234_984, 28_464_994, 88_249_504)),
    ],
)
def test_parameter_counts(options, counts):
    assert tuple(parameters(on_meta(name, **options)) for name in (DEIT, SWIN, SWIN_B)) == counts


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        (f"robust_{DEIT}", {}, 22_400_872),
        (f"robust_{SWIN}", {}, 28_501_858),
        (f"robust_{SWIN_B}", {}, 88_298_656),
        (DEIT, {"conv_ffn_experts": 32}, 28_539_112),
        (SWIN, {"conv_ffn_experts": 4}, 29_065_618),
    ],
)
def test_parameter_counts_of_the_combined_and_conditional_models(name, options, count):
    assert parameters(on_meta(name, **options)) == count


# The paper's Tables II and III, which count 5 more for each element that a LayerNorm sees.
@pytest.mark.parametrize(
    ("name", "options", "published", "norms"),
    [
        (DEIT, {"overlap": 4}, 4.68, 0.009),
        (DEIT, {"conv_ffn": True}, 4.64, 0.009),
        (SWIN, {"overlap": 6}, 4.73, 0.019),
        (SWIN, {"conv_ffn": True}, 4.56, 0.019),
    ],
)
def test_gmacs(name, options, published, norms):
    network = on_meta(name, **options)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(torch.empty(1, 3, 224, 224, device="meta"))
    assert counter.get_total_flops() / 2e9 + norms == pytest.approx(published, abs=0.006)


@pytest.mark.parametrize("name", [DEIT, SWIN, "resnet10t"])
def test_no_option_is_the_stock_model(name):
    ours = shrunken(name, overlap=0, conv_ffn=False)
    torch.manual_seed(0)
    stock = timm.create_model(name, num_classes=5, **SHRUNKEN.get(name, {}))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", ["pretrained", "checkpoint_path"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (DEIT, BOTH),
        (DEIT, CONDITIONAL),
        ("deit_tiny_distilled_patch16_224", BOTH),
        (SWIN, BOTH),
        (SWIN, CONDITIONAL),
        ("cvt_13", {"conv_ffn": True}),
    ],
)
def test_stock_weights_keep_their_logits(name, options, source):
    stock, pixels = varied(shrunken(name)), images()
    file = saved(stock.state_dict())
    released = {"pretrained": True, "pretrained_cfg_overlay": {"file": file, "num_classes": 5}}
    network = shrunken(name, **options, **(released if source == "pretrained" else {source: file})).eval()
    assert parameters(network) > parameters(stock)
    torch.testing.assert_close(network(pixels), stock(pixels))


def test_checkpoint_path_also_takes_the_variants_own_weights():
    trained, pixels = varied(shrunken(DEIT, **BOTH)), images()
    file = saved(trained.state_dict())
    for network in (
        shrunken(DEIT, **BOTH, checkpoint_path=file),
        shrunken(f"robust_{DEIT}", checkpoint_path=file),
    ):
        assert torch.equal(network.eval()(pixels), trained(pixels))
    with pytest.raises(BenchbenchError, match="size mismatch"):
        shrunken(DEIT, overlap=1, conv_ffn=True, checkpoint_path=file)


def test_a_token_sees_its_patch_and_the_overlap_around_it():
    pixels = images(1).requires_grad_()
    tokens = shrunken(DEIT, overlap=3).patch_embed(pixels)
    assert tokens.shape[1] == 4 * 8
    tokens[0, 1 * 8 + 2].sum().backward()
    expected = torch.zeros(SIZE, dtype=torch.bool)
    expected[8 - 3 : 16 + 3, 16 - 3 : 24 + 3] = True
    assert torch.equal(pixels.grad[0, 0] != 0, expected)


@pytest.mark.parametrize(
    ("name", "path", "prefix", "grid"),
    [
        (DEIT, "blocks.0.mlp", 1, (4, 8)),
        ("deit_tiny_distilled_patch16_224", "blocks.0.mlp", 2, (4, 8)),
        # The changed token is in the corner of a window, so its neighbours are in others.
        (SWIN, "layers.0.blocks.1.mlp", 0, (8, 16)),
        ("cvt_13", "stage1.blocks.0.mlp", 1, (4, 8)),
    ],
)
def test_a_token_moves_only_its_neighbours_and_no_class_token(name, path, prefix, grid):
    network = shrunken(name, conv_ffn=True).eval()
    network(images(1))
    mlp = network.get_submodule(path)
    tokens = torch.randn(1, prefix + grid[0] * grid[1], mlp.fc1.in_features)
    changed = tokens.clone()
    changed[0, prefix + 3 * grid[1] + 4] += 1
    moved = (mlp(changed) != mlp(tokens)).any(dim=2)[0]
    expected = torch.zeros(grid, dtype=torch.bool)
    expected[2:5, 3:6] = True
    assert torch.equal(moved[prefix:].view(grid), expected)
    assert not moved[:prefix].any()


def test_the_ffn_is_pvt_v2s():
    mlp = varied(shrunken(SWIN, conv_ffn=True)).layers[0].blocks[0].mlp
    reference = timm.models.pvt_v2.MlpWithDepthwiseConv(8, 32)
    reference.load_state_dict(mlp.state_dict())
    tokens = torch.randn(2, 8 * 16, 8)
    torch.testing.assert_close(mlp(tokens), reference(tokens, [8, 16]))


@pytest.mark.parametrize(
    ("name", "flexible"), [(DEIT, {"dynamic_img_size": True}), (SWIN, {"strict_img_size": False})]
)
def test_the_grid_follows_the_input_in_a_copy_too(name, flexible):
    """Turned on its side, the input has as many tokens, so a stale grid would raise nothing."""
    network, pixels = shrunken(name, **BOTH, **flexible).eval(), images(size=SIZE[::-1])
    buffer = io.BytesIO()
    torch.save(network, buffer)
    buffer.seek(0)
    seen = []
    for twin in (copy.deepcopy(network), torch.load(buffer, weights_only=False), network):
        conv = next(module for path, module in twin.named_modules() if path.endswith("dwconv"))
        conv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
        twin(pixels)
    assert [height / width for _, _, height, width in seen] == [2, 2, 2]


def test_one_hot_routing_is_that_experts_convolution():
    conditional = varied(shrunken(DEIT, **CONDITIONAL)).blocks[0].mlp
    plain = shrunken(DEIT, conv_ffn=True).blocks[0].mlp
    state = {key: value for key, value in conditional.state_dict().items() if "router" not in key}
    expert = {
        "dwconv.weight": state["dwconv.weight"][1].view(-1, 1, 3, 3),
        "dwconv.bias": state["dwconv.bias"][1],
    }
    plain.load_state_dict(state | expert)
    conditional.router.bias.data = torch.tensor([-100.0, 100, -100])
    tokens = torch.randn(2, 33, 16)
    torch.testing.assert_close(conditional(tokens), plain(tokens))


def test_routing_is_per_image():
    network, pixels = shrunken(SWIN, **CONDITIONAL).eval(), images(3)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.5)
    torch.testing.assert_close(network(pixels)[1:2], network(pixels[1:2]))


def test_experts_that_start_from_stock_weights_can_specialise():
    network = shrunken(DEIT, **CONDITIONAL, checkpoint_path=saved(varied(shrunken(DEIT)).state_dict()))
    network(images()).square().sum().backward()
    first, second, _ = network.blocks[0].mlp.router.weight.grad
    assert (first - second).norm() > 0.01 * first.norm()


@pytest.mark.parametrize("options", [{"conv_ffn": True}, {"conv_ffn_experts": 16}])
def test_from_scratch_the_convolution_has_hes_gain(options):
    mlp = shrunken(DEIT, **options, embed_dim=64).blocks[0].mlp
    assert mlp.convolve(torch.randn(2, 256, 16, 16))[..., 1:-1, 1:-1].var().item() == pytest.approx(
        2, rel=0.15
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (f"robust_{DEIT}", {}),
        (f"robust_{SWIN}", {}),
        ("deit_tiny_distilled_patch16_224", CONDITIONAL),
        (SWIN, CONDITIONAL),
        ("pvt_v1_tiny", {}),
        ("pvt_v2_b1", {"without_overlap": True}),
        ("pvt_v2_b1", {"without_conv_ffn": True}),
        ("cvt_13", {"without_overlap": True, "conv_ffn": True}),
    ],
)
def test_what_training_needs(name, options):
    network = copy.deepcopy(shrunken(name, **options, drop_path_rate=0.1))
    with torch.autocast("cpu", torch.bfloat16):
        logits = network(images().contiguous(memory_format=torch.channels_last))
    assert logits.shape == (2, 5)
    logits.float().square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    undecayed = set(network.no_weight_decay())
    assert {key for key in network.state_dict() if key.endswith(("cls_token", "bias_table"))} <= undecayed
    with torch.device("meta"):
        rebuilt = shrunken(name, **options)
    assert all(parameter.is_meta for parameter in rebuilt.parameters())
    rebuilt.load_state_dict(network.state_dict(), assign=True)


@pytest.mark.parametrize(
    ("name", "option", "change"),
    [
        # Kernels of 7 and 3 become 4 and 2, and a convolutional FFN has 10 parameters per hidden channel.
        ("pvt_v2_b1", "without_overlap", -33 * 3 * 64 - 5 * (64 * 128 + 128 * 320 + 320 * 512)),
        ("pvt_v2_b1", "without_conv_ffn", -10 * 2 * (8 * 64 + 8 * 128 + 4 * 320 + 4 * 512)),
        ("cvt_13", "without_overlap", -33 * 3 * 64 - 5 * (64 * 192 + 192 * 384)),
        ("cvt_13", "conv_ffn", 10 * 4 * (64 + 2 * 192 + 10 * 384)),
    ],
)
def test_ablations(name, option, change):
    assert parameters(on_meta(name, **{option: True})) - parameters(on_meta(name)) == change
    stock, ablated = (shrunken(name, **{option: on}).forward_features(images()) for on in (False, True))
    assert ablated.shape == stock.shape


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet10t", {"overlap": 1}, "overlap is for DeiT, ViT, Swin, not for resnet10t"),
        ("pvt_v2_b1", {"conv_ffn": True}, "It takes without_overlap, without_conv_ffn"),
        (DEIT, {"without_overlap": True}, "is for PVTv2, CvT"),
        (f"robust_{DEIT}", {"overlap": 4}, "already has overlap and conv_ffn"),
        (f"robust_{DEIT}", {"pretrained": True}, "No weights .* are released"),
        ("pvt_v2_b1", {"without_overlap": True, "pretrained": True}, "Train it from scratch"),
        (DEIT, {"overlap": -1}, "whole number"),
        (DEIT, {"overlap": True}, "whole number"),
        (DEIT, {"conv_ffn": "no"}, "True or False"),
        (DEIT, {"conv_ffn": True, "patch_drop_rate": 0.5}, "needs every patch"),
        (DEIT, {"conv_ffn": True, "mlp_layer": timm.layers.GluMlp}, "no plain MLP"),
        (DEIT, {"overlapp": 1}, "Cannot build .*overlapp"),
        ("cvt13", {}, "Did you mean cvt_13"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(BenchbenchError, match=message):
        shrunken(name, **options)
