"""Saying why weights fit no architecture, and what to do next."""

import re
from pathlib import Path

from benchbench._errors import BenchbenchError
from benchbench._models.checkpoint.keys import State
from benchbench._models.identify.match import Match
from benchbench._text import some_of

_MOST_NEAREST = 3
_ADD_A_HEAD = "Train a head on it first, or give the whole classifier as file.py:function."
_OWN_CODE = "Name the architecture with --arch file.py:function, where the function returns the bare network."
# Looked for among the keys that the nearest architecture lacks, in this order.
_SIGNS = {
    r"(.*\.)?(mask_token|decoder_pred\.weight)": f"is from masked pretraining and has no head. {_ADD_A_HEAD}",
    r"(.*\.)?(zero_point|_packed_params.*)": (
        "holds quantised weights. Save the model as TorchScript or ONNX, or give it as file.py:function."
    ),
    r".*\.(lora_A|lora_down)\..*": "holds a LoRA adapter. Merge it into its base model and save that.",
    r".*(\.attention\.attention\.query|\.embedder\.convolution|embeddings\.patch_embeddings)\..*": (
        "has transformers' keys, which need their config.json. Give the folder that save_pretrained wrote."
    ),
    r"(.*\.)?(class_embedding|attnpool\.positional_embedding)": (
        f"holds a CLIP image tower without its text tower or a head. {_ADD_A_HEAD}"
    ),
    r"stage0\.blocks\.0\.attn\.conv_proj_q\..*": f"holds a CvT, which timm and torchvision lack. {_OWN_CODE}",
    r"pos_embed1": f"holds a PVT of the first version, which timm and torchvision lack. {_OWN_CODE}",
}


def misfit_error(file: Path, match: Match, state: State) -> BenchbenchError:
    nearest = match.misfits[0] if match.misfits else None
    strangers = nearest.differences.unexpected if nearest else state
    for pattern, problem in _SIGNS.items():
        if any(re.fullmatch(pattern, key) for key in strangers):
            return BenchbenchError(f"{file} {problem}")
    if nearest and nearest.lacks_head and not nearest.reading.loose_head:
        found = nearest.differences
        in_place = f", and has {some_of(found.unexpected, 3)} instead" if found.unexpected else ""
        return BenchbenchError(
            f"{file} holds a {nearest.architecture} backbone without its classifier head: it lacks "
            f"{some_of(found.missing, 3)}{in_place}. "
            + (f"If that is a head of your own: {_OWN_CODE}" if found.unexpected else _ADD_A_HEAD)
        )
    if nearest and match.by == "user":
        return BenchbenchError(
            f"{file} does not fit {nearest.architecture}: {nearest.differences}. "
            "Check --arch, or leave it out to have the architecture found."
        )
    last = [tensor for tensor in state.values() if tensor.dim() >= 2][-1:]
    if all(tensor.dim() != 2 for tensor in state.values()) and last and len(last[0]) == 3:
        return BenchbenchError(
            f"{file} seems to be no classifier: it ends in a convolution to 3 channels, as a noise generator "
            f"does. Give the classifier's checkpoint. If this is it: {_OWN_CODE}"
        )
    closest = {
        str(found.architecture): found.differences for found in reversed(match.misfits[:_MOST_NEAREST])
    }
    listed = "".join(f" {name}: {found}." for name, found in reversed(closest.items()))
    return BenchbenchError(
        f"{file} fits no architecture of timm or torchvision.{listed and f' The nearest are these.{listed}'} "
        f"{_OWN_CODE} A timm name also takes arguments, as in --arch 'vit_tiny_patch16_224(patch_size=4)'. "
        "If the keys hold several networks, --entry PREFIX chooses one."
    )
