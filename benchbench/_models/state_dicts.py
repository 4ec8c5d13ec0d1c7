"""Reading a state dict without running code from the file, and loading it strictly."""

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import safetensors.torch
import torch
from torch import Tensor, nn

from benchbench._errors import BenchbenchError, describe
from benchbench._text import counted, some_of

_SAVE_PLAINLY = "Save the weights alone, with torch.save(model.state_dict(), path)."
_NOT_WEIGHTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights. Fetch them with git lfs pull",
    b"<!doctype": "is a web page, not the weights. Download the file itself",
    b"<html": "is a web page, not the weights. Download the file itself",
}


def read_state_dict(path: Path) -> tuple[Mapping[str, Tensor], str]:
    """The tensors and the file's SHA-256."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            content = _read_by_content(path, file)
    except OSError as error:
        raise BenchbenchError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    if not isinstance(content, Mapping) or not content:
        what = "nothing" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise BenchbenchError(f"{path} holds {what}, not a state dict. {_SAVE_PLAINLY}")
    if others := [
        key for key, value in content.items() if not (isinstance(key, str) and torch.is_tensor(value))
    ]:
        raise BenchbenchError(f"{path} holds more than a state dict: {some_of(others)}. {_SAVE_PLAINLY}")
    return content, digest


def _read_by_content(path: Path, file: BinaryIO) -> object:
    file.seek(0)
    start = file.read(64)
    file.seek(0)
    for marker, problem in _NOT_WEIGHTS.items():
        if start.lstrip().lower().startswith(marker):
            raise BenchbenchError(f"{path} {problem}.")
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load(file.read())
        with warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        # A legacy file that ends inside a class name also reads as an unknown class.
        ran_out = not start.startswith(b"PK") and not file.read(1)
        if not ran_out and ("GLOBAL" in str(error) or "TorchScript" in str(error)):
            raise BenchbenchError(
                f"{path} holds Python objects, and opening it would run their code. {_SAVE_PLAINLY}"
            ) from None
        raise BenchbenchError(
            f"{path} is cut off, damaged or not a checkpoint ({type(error).__name__}). "
            "Download or save it again."
        ) from error


def load_strictly(network: nn.Module, state: Mapping[str, Tensor], path: Path, arch: str) -> None:
    expected = {key: value for key, value in network.state_dict().items() if torch.is_tensor(value)}
    misshapen = [
        key
        for key, value in expected.items()
        if key in state and not nn.parameter.is_lazy(value) and state[key].shape != value.shape
    ]
    if misshapen and list(expected)[-1] in misshapen and _differ_in_classes(misshapen, state, expected):
        raise BenchbenchError(
            f"The head in {path} has {len(state[misshapen[-1]]):,} classes ({misshapen[-1]}), and {arch} has "
            f"{len(expected[misshapen[-1]]):,}. These benchmarks need a model of ImageNet's 1,000 classes."
        )
    problems = {
        "of another shape": [
            f"{key} is {list(state[key].shape)}, not {list(expected[key].shape)}" for key in misshapen
        ],
        "missing": [key for key in expected if key not in state],
        "unexpected": [key for key in state if key not in expected],
    }
    if not misshapen:
        try:
            # The module has the last word: it may accept an older layout, as BatchNorm does.
            problems["missing"], problems["unexpected"] = network.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise BenchbenchError(
                f"{path} does not load into {arch} ({describe(error)}). Check --arch."
            ) from error
    if found := [
        f"{counted(len(keys), 'key')} {how} ({some_of(keys, 3)})" for how, keys in problems.items() if keys
    ]:
        raise BenchbenchError(
            f"{path} does not fit {arch}: {'; '.join(found)}. Check --arch, and that the keys have no prefix."
        )


def _differ_in_classes(keys: list[str], state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    return len({(state[key].shape[:1], expected[key].shape[:1]) for key in keys}) == 1 and all(
        state[key].dim() and expected[key].dim() and state[key].shape[1:] == expected[key].shape[1:]
        for key in keys
    )
