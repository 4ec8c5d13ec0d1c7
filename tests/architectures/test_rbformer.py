"""The RBFormer family: its names, its parts, and what each switch changes."""

import copy
import itertools

import pytest
import timm
import torch
from timm.models.nest import Nest, blockify
from timm.models.swin_transformer import SwinTransformer
from torch import nn
from torch.nn import functional

from benchbench import BenchbenchError
from benchbench._architectures.rbformer.layers import Blockwise
from benchbench._architectures.rbformer.network import NAMES

PRESETS = [f"{family}_{letter}" for family in ("vit", "vmlp") for letter in "bhijklmn"]


def build(variant, size=32, **keywords):
    torch.manual_seed(0)
    return timm.create_model(f"rbformer_{variant}_{size}", **{"width": 1 / 16} | keywords).eval()


def skeleton(variant, size=32, **keywords):
    with torch.device("meta"):
        return build(variant, size, **{"width": 1} | keywords)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def size_of(module):
    return sum(parameter.numel() for parameter in module.parameters())


def shapes(model):
    return tuple((key, value.shape) for key, value in model.state_dict().items())


def of_type(module, kind):
    return [part for part in module.modules() if isinstance(part, kind)]


def reach(layer, side, width, row, column):
    """The tokens that one token's output depends on."""
    tokens = drawn(1, side, side, width).requires_grad_()
    (layer(tokens)[0, row, column] @ drawn(width)).backward()
    return {tuple(place) for place in tokens.grad[0].any(-1).nonzero().tolist()}


def square(rows, columns):
    return set(itertools.product(range(*rows), range(*columns)))


def test_the_names_are_registered_with_their_preprocessing():
    variants = [*"bhijklmn", *(f"row{number}" for number in range(1, 25))]
    for size, classes, red in ((32, 10, 0.4914), (224, 1000, 0.485)):
        expected = {
            f"rbformer_{family}_{variant}_{size}" for family in ("vit", "vmlp") for variant in variants
        }
        assert set(NAMES[size]) == set(timm.list_models(f"rbformer_*_{size}")) == expected
        for config in map(timm.models.get_pretrained_cfg, expected):
            assert (config.input_size, config.num_classes, config.mean[0]) == ((3, size, size), classes, red)
            assert config.fixed_input_size
            assert not config.has_weights


@pytest.mark.parametrize("name", NAMES[32])
def test_twelve_separate_blocks_give_logits_and_a_gradient_to_every_parameter(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=7, width=1 / 64, dropout=0)
    blocks = [block for stage in model.stages for block in stage.blocks]
    addresses = [tensor.data_ptr() for block in blocks for tensor in block.state_dict().values()]
    assert len(blocks) == 12
    assert len(set(addresses)) == len(addresses)
    logits = model(drawn(2, 3, 32, 32))
    assert logits.shape == (2, 7)
    functional.cross_entropy(logits, torch.tensor([0, 1])).backward()
    assert torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).isfinite().all()
    # Without skips, tokens soon become equal, and what tells them apart has a gradient of zero.
    if model.design.skip:
        assert [
            key for key, value in model.named_parameters() if value.ndim > 1 and not value.grad.any()
        ] == []


@pytest.mark.parametrize("variant", PRESETS)
def test_presets_run_at_224_px(variant):
    with torch.no_grad():
        logits = build(variant, 224, depths=2, width=1 / 64)(drawn(1, 3, 224, 224))
    assert logits.shape == (1, 1000)
    assert logits.isfinite().all()


@pytest.mark.parametrize("family", ["vit", "vmlp"])
def test_a_rows_number_can_be_read_off_its_network(family):
    layouts = set()
    for number in range(1, 25):
        model = build(f"{family}_row{number}", 224, depths=1, width=1 / 64)
        (block,) = model.stages[0].blocks
        cmlp = 1 if len(block) == 1 else 2 if of_type(block, nn.Conv2d) else 0
        has_stem, has_norm = bool(of_type(model, nn.BatchNorm2d)), bool(of_type(block, nn.LayerNorm))
        for parameter in block.parameters():
            nn.init.zeros_(parameter)
        has_skip = bool(block(drawn(1, 14, 14, model.num_features)).any())
        assert 1 + 12 * has_stem + 4 * cmlp + 2 * (not has_norm) + (not has_skip) == number
        layouts.add(shapes(model))
    assert len(layouts) == 24, "a state dict must tell the rows apart"


@pytest.mark.parametrize(
    ("base", "keywords", "same"),
    [
        ("b", {}, "row1"),
        ("h", {}, "row21"),
        ("b", {"embedding": "CONV", "cmlp": "none", "norm": False, "skip": "NONE"}, "row20"),
        ("row4", {"norm": "LN", "skip": True}, "b"),
        ("i", {"cmlp": "conv"}, "j"),
        ("k", {"embedding": "pconv", "cmlp": "conv"}, "l"),
        ("m", {"embedding": "pconv", "mixer": "conv", "cmlp": "conv"}, "n"),
    ],
)
def test_keywords_lead_from_one_name_to_another(base, keywords, same):
    images = drawn(1, 3, 32, 32)
    one, other = build(f"vit_{base}", depths=1, **keywords), build(f"vit_{same}", depths=1)
    assert shapes(one) == shapes(other)
    assert torch.equal(one(images), other(images))


def test_parameter_counts_follow_from_the_definitions():
    linear, norm, depthwise = 512 * 512 + 512, 2 * 512, 10 * 512
    attention, token_mlp = 3 * 512 * 512 + linear, 2 * 64 * 256 + 256 + 64
    ends = 48 * 512 + 512 + 64 * 512 + norm + linear + 512 * 10 + 10
    stem = 27 * 32 + 2 * 32 + (32 - 3) * 16 * 512
    assert size_of(skeleton("vit_b")) == ends + 12 * (attention + 2 * linear + 2 * norm)
    assert size_of(skeleton("vmlp_row7")) == ends + 12 * token_mlp
    assert size_of(skeleton("vit_h")) == ends + stem + 12 * (attention + 3 * linear + depthwise + 2 * norm)

    cvt = 384 * 1000 + 1000
    for depth, channels, width, kernel in ((1, 3, 64, 7), (2, 64, 192, 3), (9, 192, 384, 3)):
        mixer = 3 * (9 + 2) * width + 4 * width**2 + width
        cmlp = (8 + 16) * width**2 + 9 * width + (9 + 2) * 4 * width
        cvt += kernel**2 * channels * width + 3 * width + depth * (mixer + cmlp + 4 * width)
    assert size_of(skeleton("vit_j", 224)) == cvt


def test_preset_m_is_the_size_of_timms_nest():
    nest = Nest(32, patch_size=2, num_classes=10, embed_dims=(12, 24, 48), depths=(2, 2, 8), qkv_bias=False)
    assert size_of(build("vit_m", width=1 / 8)) == size_of(nest)
    assert [(stage.width, stage.heads) for stage in skeleton("vit_m").design.stages] == [
        (96, 3),
        (192, 6),
        (384, 12),
    ]


@torch.no_grad()
def test_preset_k_computes_the_features_of_timms_swin():
    model = build("vit_k", width=1 / 3, depths=2)
    swin = SwinTransformer(
        32, 2, embed_dim=32, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8), window_size=4, qkv_bias=False
    ).eval()
    swin.patch_embed.norm = swin.norm = swin.head = nn.Identity()
    for theirs, ours in zip(swin.parameters(), model.stages.parameters(), strict=True):
        theirs.copy_(ours)
    images = drawn(2, 3, 32, 32)
    torch.testing.assert_close(model.forward_features(images), swin.forward_features(images))


@torch.no_grad()
def test_an_orivit_block_is_torchs_encoder_layer():
    block = build("vit_b", width=1 / 8, depths=1).stages[0].blocks[0]
    attention, mlp = block.mixer.branch.layer, block.cmlp.branch.layer
    layer = nn.TransformerEncoderLayer(64, 2, 64, 0, "gelu", batch_first=True, norm_first=True)
    layer.self_attn.in_proj_weight.copy_(
        torch.cat([part.linear.weight for part in (attention.query, attention.key, attention.value)])
    )
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = attention.proj, mlp.fc1, mlp.fc2
    tokens = drawn(2, 8, 8, 64)
    torch.testing.assert_close(block(tokens).flatten(1, 2), layer(tokens.flatten(1, 2)))


def test_the_convolutional_cmlp_has_its_layers_in_order():
    cmlp = build("vit_h", depths=1).stages[0].blocks[0].cmlp.branch.layer
    (convolution,), (first, second, third) = of_type(cmlp, nn.Conv2d), of_type(cmlp, nn.Linear)
    tokens = drawn(1, 8, 8, 32)
    hidden = convolution(functional.hardswish(first(tokens)).movedim(3, 1)).movedim(1, 3)
    torch.testing.assert_close(cmlp(tokens), third(functional.hardswish(second(hidden))))


@pytest.mark.parametrize(("embedding", "pixels"), [("ori", (8, 12)), ("conv", (7, 13)), ("pconv", (5, 12))])
def test_the_pixels_that_each_embedding_sees(embedding, pixels):
    entry = build("vit_b", depths=1, embedding=embedding).stages[0].entry
    assert reach(lambda image: entry(image)[..., :3], 32, 3, 2, 2) == square(pixels, pixels)


@pytest.mark.parametrize(
    ("variant", "block", "token", "rows", "columns"),
    [
        ("vit_i", 0, (0, 0), (0, 16), (0, 16)),
        ("vmlp_i", 0, (3, 8), (2, 5), (7, 10)),
        ("vmlp_b", 0, (0, 0), (0, 8), (0, 8)),
        *(
            (f"{family}_k", *case)
            for family in ("vit", "vmlp")
            for case in (
                (0, (3, 8), (0, 4), (8, 12)),
                (1, (3, 8), (2, 6), (6, 10)),
                (1, (0, 15), (0, 2), (14, 16)),
            )
        ),
        *((variant, 0, (3, 8), (0, 4), (8, 12)) for variant in ("vit_m", "vmlp_m", "vit_n")),
    ],
)
def test_the_tokens_that_each_mixer_sees(variant, block, token, rows, columns):
    model = build(variant, depths=2)
    stage = model.design.stages[0]
    mixer = model.stages[0].blocks[block].mixer
    assert reach(mixer, stage.side, stage.width, *token) == square(rows, columns)


@pytest.mark.parametrize("variant", ["vit_n", "vmlp_n"])
def test_imagepy_has_16_4_and_1_blocks_that_nothing_crosses(variant):
    model = build(variant)
    for stage, plan, side in zip(model.stages, model.design.stages, (16, 8, 4), strict=True):
        assert reach(stage.blocks, side, plan.width, 3, 3) == square((0, 4), (0, 4))
    assert model.forward_features(drawn(1, 3, 32, 32)).shape == (1, 4, 4, 24)


def test_merging_undoes_the_split_into_blocks():
    tokens, seen, inner = drawn(2, 12, 12, 5), [], nn.Identity()
    inner.register_forward_hook(lambda *call: seen.append(call[-1]))
    assert torch.equal(Blockwise(inner, 3)(tokens), tokens)
    assert torch.equal(seen[0].reshape(2, 16, 9, 5), blockify(tokens, 3))


@pytest.mark.parametrize(("variant", "strides"), [("vit_i", [1, 2, 2]), ("vit_n", [1, 1, 1])])
def test_only_the_cnn_stacking_strides_its_keys_and_values(variant, strides):
    mixer = build(variant, depths=1).stages[0].blocks[0].mixer
    assert [convolution.stride[0] for convolution in of_type(mixer, nn.Conv2d)] == strides


@pytest.mark.parametrize("variant", ["vit_h", "vit_j", "vit_l", "vmlp_l", "vit_n", "vmlp_m"])
@torch.no_grad()
def test_logits_survive_copying_layout_batching_and_autocast(variant):
    model, images = build(variant, depths=2), drawn(2, 3, 32, 32)
    logits = model(images)
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    torch.testing.assert_close(twin(images.contiguous(memory_format=torch.channels_last)), logits)
    torch.testing.assert_close(model(images[1:]), logits[1:])
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(images).float(), logits, atol=0.05, rtol=0)


def test_timms_interface():
    model, images = build("vit_b", depths=1, img_size=[48, 48], patch_size=8, in_chans=1), drawn(2, 1, 48, 48)
    assert timm.data.resolve_model_data_config(model)["input_size"] == (1, 48, 48)
    features = model.forward_features(images)
    assert features.shape == (2, 6, 6, model.num_features)
    hidden = model.forward_head(features, pre_logits=True)
    assert torch.equal(model.get_classifier()(hidden), model(images))
    model.reset_classifier(0)
    assert torch.equal(model(images), hidden)
    model.reset_classifier(3, "")
    assert (model.num_classes, model(images).shape) == (3, (2, 6, 6, 3))
    assert model.no_weight_decay() == {"stages.0.positions.pos_embed"}
    assert len(skeleton("vit_k", 224).no_weight_decay()) == 12


@pytest.mark.parametrize(
    ("variant", "keywords", "is_random"),
    [
        ("vit_b", {}, True),
        ("vit_b", {"dropout": 0}, False),
        ("vmlp_n", {}, False),
        ("vmlp_n", {"dropout": 0.5}, True),
        ("vmlp_n", {"drop_rate": 0.5}, True),
        ("vmlp_n", {"drop_path_rate": 0.5}, True),
    ],
)
def test_dropout_and_drop_path(variant, keywords, is_random):
    model, images = build(variant, depths=1, **keywords).train(), drawn(4, 3, 32, 32)
    assert torch.equal(model(images), model(images)) != is_random


def test_drop_path_without_skips_warns_and_drops_nothing(caplog):
    model, images = build("vit_row2", depths=2, dropout=0, drop_path_rate=0.9), drawn(4, 3, 32, 32)
    assert "drop_path_rate has no effect" in caplog.text
    assert torch.equal(model.eval()(images), model.train()(images))


@pytest.mark.parametrize(
    ("variant", "keywords", "message"),
    [
        ("vit_b", {"mixer": "pool"}, "one of 'ori', 'conv', 'window'"),
        ("vit_b", {"skip": "false"}, "skip must be true or 'res'"),
        ("vit_b", {"depth": 6}, "no keyword depth.*depths"),
        ("vit_b", {"width": 0}, "factor above 0"),
        ("vit_b", {"width": 64}, "factor below 8"),
        ("vit_b", {"dropout": 1}, "below 1"),
        ("vit_b", {"drop_path_rate": -0.1}, "at least 0"),
        ("vit_b", {"global_pool": "token"}, "'avg' or ''"),
        ("vit_b", {"img_size": [32, 48]}, "side of a square"),
        ("vit_b", {"patch_size": 5}, "multiple of 5"),
        ("vit_n", {"depths": [2, 2]}, "for 3 stages"),
        ("vit_n", {"depths": [2, 0, 2]}, "above 0"),
        ("vit_n", {"img_size": 36}, "multiple of 8"),
        ("vit_n", {"mixer": "window"}, "takes no window mixer"),
        ("vit_i", {"patch_size": 4}, "at least 48"),
        ("vmlp_k", {"img_size": 48}, "Windows of 4 do not tile .* 6 x 6"),
        ("vmlp_k", {"window_size": 1}, "at least 2"),
    ],
)
def test_impossible_designs_are_refused(variant, keywords, message):
    with pytest.raises(BenchbenchError, match=message):
        build(variant, **keywords)


def test_images_of_another_size_are_refused():
    with pytest.raises(BenchbenchError, match="built for 32 x 32 px, not 64 x 32"):
        build("vmlp_n", depths=1)(drawn(1, 3, 64, 32))
