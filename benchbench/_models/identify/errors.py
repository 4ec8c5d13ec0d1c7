"""Errors that explain why a state dict fits no architecture, and what the user can do."""

import re
from pathlib import Path

from benchbench._architectures.design import without_additions
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import some_of
from benchbench._models.checkpoint.keys import State
from benchbench._models.checkpoint.strict_loading import shapes_of
from benchbench._models.identify.architecture import Architecture
from benchbench._models.identify.fastai import give_own_function
from benchbench._models.identify.fit import Fit
from benchbench._models.identify.index import pattern_of
from benchbench._models.identify.match import CIFAR_STEM, Match, has_small_stem
from benchbench._models.loaded_model import use_a_probe

_MAX_NEAREST = 3
# These patterns are looked for, in order, among the keys that the nearest architecture lacks.


def no_match_error(file: Path, match: Match, state: State) -> BenchbenchError:
    """Return the most specific error for weights that fit nothing."""
    nearest = match.near_misses[0] if match.near_misses else None
    unexpected = nearest.differences.unexpected if nearest else state
    for pattern, problem in _signs().items():
        if any(re.fullmatch(pattern, key) for key in unexpected):
            return BenchbenchError(f"{file} {problem}")
    if nearest and nearest.lacks_head and not nearest.candidate.loose_head:
        found = nearest.differences
        in_place = f", and has {some_of(found.unexpected, 3)} instead" if found.unexpected else ""
        return BenchbenchError(
            f"{file} holds a {nearest.architecture} backbone without its classifier head: it lacks "
            f"{some_of(found.missing, 3)}{in_place}. "
            + (f"If that is a head of your own: {_own_code()} " if found.unexpected else "")
            + use_a_probe()
        )
    variant = _variant_hint(nearest) if nearest else ""
    if nearest and match.by == "user":
        return BenchbenchError(
            f"{file} does not fit {nearest.architecture}: {nearest.differences}.{variant} "
            f"Check {option('arch')}, or leave it out to have the architecture found."
        )
    last = [tensor for tensor in state.values() if tensor.dim() >= 2][-1:]
    if all(tensor.dim() != 2 for tensor in state.values()) and last and len(last[0]) == 3:
        return BenchbenchError(
            f"{file} does not look like a classifier: it ends in a convolution to 3 channels, as a noise "
            f"generator does. Give the classifier's checkpoint. If this file is the classifier: {_own_code()}"
        )
    closest = {
        str(found.architecture): found.differences for found in reversed(match.near_misses[:_MAX_NEAREST])
    }
    listed = "".join(f" {name}: {found}." for name, found in reversed(closest.items()))
    return BenchbenchError(
        f"{file} fits no architecture of timm or torchvision.{variant} {_own_code()} A timm name also takes "
        f"arguments, as in {option('arch', 'vit_tiny_patch16_224(patch_size=4)')}. If the keys hold several "
        f"networks, {option('entry', 'PREFIX')} chooses one.{listed and f' The nearest are these.{listed}'}"
    )


def _variant_hint(nearest: Fit) -> str:
    misshapen = nearest.differences.misshapen
    if len(misshapen) == len(nearest.differences) and set(map(pattern_of, misshapen)) <= set(
        nearest.signature.sized
    ):
        return f" If it was trained on images that are not square, give {option('input_size', 'HxW')}."
    if nearest.architecture.name.startswith(("pvt_v2", "cvt_")) and not nearest.differences.unexpected:
        return f" An ablation needs its option, as in {option('arch', 'NAME(without_overlap=True)')}."
    if has_small_stem(shapes_of(nearest.candidate.state)) and "conv1.weight" in nearest.differences.misshapen:
        edited = nearest.architecture.with_arguments(CIFAR_STEM)
        return f" For a 3 x 3 stem with stride 1 and no max-pool, write {option('arch', str(edited))}."
    stock, options = without_additions(shapes_of(nearest.candidate.state))
    unexpected = nearest.differences.unexpected
    if not unexpected or any(key in stock for key in unexpected):
        return ""
    return (
        " Its added layers suggest "
        f"{option('arch', str(Architecture.named('NAME').with_arguments(options)))}."
    )


def _own_code() -> str:
    way = option("arch", "file.py:function")
    return f"Name the architecture with {way}, where the function returns the bare network."


def _signs() -> dict[str, str]:
    return {
        r"(.*\.)?(mask_token|decoder_pred\.weight)": (
            f"is from masked pretraining and has no head. {use_a_probe()}"
        ),
        r"(.*\.)?(zero_point|_packed_params.*)": (
            "holds quantised weights. Save the model as TorchScript or ONNX, or give it as file.py:function."
        ),
        r"(.*\.)?(parametrizations\..*|weight_orig)": (
            "holds weights under a parametrisation that only its own code can compute. Give the network "
            f"with {option('arch', 'file.py:function')}, or call "
            "torch.nn.utils.parametrize.remove_parametrizations on each such layer and save it again."
        ),
        r"0\.(4\.0\.conv1|model\..*)\.weight": (
            "has a numbered body, as fastai saves, but a head that is not fastai's usual one. "
            f"{give_own_function()}"
        ),
        r".*\.(lora_A|lora_down)\..*": "holds a LoRA adapter. Merge it into its base model and save that.",
        r".*(\.attention\.attention\.query|\.embedder\.convolution|embeddings\.patch_embeddings)\..*": (
            "has transformers' keys, which need their config.json. Give the folder that save_pretrained "
            "wrote."
        ),
        r"(.*\.)?(class_embedding|attnpool\.positional_embedding)": (
            f"holds a CLIP image tower without its text tower or a head. {_own_code()} {use_a_probe()}"
        ),
    }
