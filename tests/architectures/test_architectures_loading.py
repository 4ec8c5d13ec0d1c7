"""Saved weights of our own architectures, and of stock ones with added layers."""

import json
from pathlib import Path

import pytest
import timm

from benchbench import BenchbenchError, create_model, load_model
from benchbench._models.checkpoint.keys import candidate_states
from benchbench._models.checkpoint.metadata import CheckpointMetadata
from benchbench._models.identify import index
from benchbench._models.identify.match import match_any
from benchbench._models.preprocessing import IMAGENET
from tests.architectures.test_architectures import on_meta
from tests.models.test_identifying import assert_same_function
from tests.support.networks import varied
from tests.support.saved_shapes import prefixed, saved

TINY = "deit_tiny_patch16_224"
SHAPE = "depth=1, embed_dim=12, img_size=32"


def candidates(name, **arguments):
    state = on_meta(name, **arguments).state_dict()
    fits = match_any(candidate_states(state, Path("model.pt")), CheckpointMetadata(), None).fits
    return [(str(found.architecture), found.size) for found in fits]


def shrunken(**options):
    return varied(create_model(TINY, depth=1, embed_dim=12, img_size=32, **options))


@pytest.mark.parametrize(
    ("name", "arguments", "found"),
    [
        ("robust_deit_small_patch16_224", {}, ("robust_deit_small_patch16_224", None)),
        ("robust_swin_tiny_patch4_window7_224", {}, ("robust_swin_tiny_patch4_window7_224", None)),
        ("pvt_v1_tiny", {"img_size": 64, "num_classes": 10}, ("pvt_v1_tiny", 64)),
        ("cvt_13", {"conv_ffn": True}, ("cvt_13(conv_ffn=True)", None)),
        (TINY, {"conv_ffn_experts": 2}, (f"{TINY}(conv_ffn=True, conv_ffn_experts=2)", None)),
        # Its kernel and token count are those of vit_small_patch32_224 at 448 px.
        ("deit_small_patch16_224", {"overlap": 8}, ("deit_small_patch16_224(overlap=8)", None)),
    ],
)
def test_a_bare_state_dict_is_identified(name, arguments, found):
    fits = candidates(name, **arguments)
    assert fits[0] == found
    assert not [
        arch for arch, _ in fits if arch.startswith("vit") and "overlap=" not in arch and "conv" not in arch
    ]


def test_every_architecture_of_ours_is_in_the_index_or_left_out_of_the_search():
    assert [
        name for name in index.unindexed() if "benchbench" in timm.models.model_entrypoint(name).__module__
    ] == []


def test_a_variant_loads_with_its_function_and_deits_preprocessing():
    network = varied(create_model(TINY, overlap=1, conv_ffn=True, img_size=32, num_classes=7))
    model = load_model(saved({"model": prefixed("module.", network.state_dict())}))
    assert (model.info.arch, model.info.mean) == (f"{TINY}(conv_ffn=True, overlap=1)", IMAGENET["mean"])
    assert_same_function(model, network, 32)


@pytest.mark.parametrize("options", [{"overlap": 2}, {"conv_ffn": True}])
def test_a_variant_is_refused_under_the_stock_name(options):
    ((option, value),) = options.items()
    with pytest.raises(BenchbenchError, match=rf"does not fit.*arch='NAME\({option}={value}\)'"):
        load_model(saved(shrunken(**options).state_dict()), arch=f"{TINY}({SHAPE})")


def test_another_codes_overlapping_kernel_loads_by_name():
    network = shrunken(overlap=2)
    state = dict(network.named_parameters())
    assert_same_function(load_model(saved(state), arch=f"{TINY}({SHAPE}, overlap=2)"), network, 32)
    network.load_state_dict(state)


def test_a_live_variant_is_named_with_its_options():
    assert load_model(shrunken(overlap=2), input_size=32).info.arch == f"{TINY}(overlap=2)"


def test_inspect_takes_an_ablation_by_name(cli):
    saved(create_model("cvt_13", embed_dims=[2, 3, 6], depths=[1, 1, 1], without_overlap=True).state_dict())
    assert "An ablation needs its option" in cli("inspect", "model.pt", "--arch", "cvt_13")[2]
    arch = "cvt_13.in1k(depths=[1, 1, 1], embed_dims=[2, 3, 6], without_overlap=True)"
    found = json.loads(cli("inspect", "model.pt", "--arch", arch, "--input-size", 32, "--json")[1])
    assert (found["arch"], found["interpolation"]) == (arch.replace(".in1k", ""), "bicubic")
    assert found["assumptions"] == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("robust_deit_small_patch16_224", "no trained weights.*FILE arch="),
        ("pvt_v2_b1.in1k(without_overlap=True)", "take no arguments"),
    ],
)
def test_a_name_alone_never_runs_other_weights(model, message):
    with pytest.raises(BenchbenchError, match=message):
        load_model(model)
