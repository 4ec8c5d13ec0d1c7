"""Loaders for files that carry their own code: TorchScript, .pt2 and whole pickled modules.

Opening one can run arbitrary code, so each needs --trust.
"""

import hashlib
import json
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.sizes import size_of
from benchbench._models.checkpoint.entries import CheckpointEntry
from benchbench._models.checkpoint.files import FileFormat, check_records, detect_format, file_digest
from benchbench._models.checkpoint.metadata import CheckpointMetadata, class_names_in
from benchbench._models.graphs import in_batches_of, retargeted_script
from benchbench._models.loaded_model import LoadedModel, WeightsOrigin
from benchbench._models.sources import user_code
from benchbench._options import ModelOptions

_TRAINING_FLAGS = ("train", "training")
# This is how the magic number that starts a legacy torch.save file looks once pickled.
_TORCH_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46"
_ULTRALYTICS_METADATA = "config.txt"


def from_archive(file: Path, file_format: FileFormat, options: ModelOptions) -> LoadedModel:
    """Load a TorchScript or torch.export file."""
    if not options.trust:
        raise BenchbenchError(
            f"{file} is a {file_format} program, and opening it would run its code. {_trust_it()}"
        )
    check_records(file)
    stated: dict[str, Any] = {}
    extra_files = {_ULTRALYTICS_METADATA: ""}
    with _explaining_failure(file), file.open("rb") as stream:
        if file_format == FileFormat.TORCHSCRIPT:
            script = torch.jit.load(stream, map_location="cpu", _extra_files=extra_files)
            network = retargeted_script(script, torch.device("cpu"))
            arch = getattr(network, "original_name", "TorchScript")
        else:
            network, arch = _Exported(torch.export.load(stream), file), "torch.export"
            stated = network.stated
    loaded = user_code.from_module(network)
    hints = replace(loaded.hints, recorded={**loaded.hints.recorded, **stated})
    digest = file_digest([file])
    # A graph's constants may be weights, so the whole file is hashed as the model's code.
    return replace(
        loaded,
        arch=arch,
        name=file.stem,
        hints=hints,
        identified_by="file",
        code_sha256=digest,
        origin=WeightsOrigin(digest, str(file_format)),
        class_names=_exported_class_names(extra_files[_ULTRALYTICS_METADATA], file) or loaded.class_names,
    )


def _exported_class_names(metadata: str | bytes, file: Path) -> tuple[str, ...] | None:
    try:
        content = json.loads(metadata)
    except (ValueError, RecursionError):
        return None
    return class_names_in(content, file) if isinstance(content, dict) else None


def from_pickled_module(
    file: Path, entry: CheckpointEntry, recorded: CheckpointMetadata, options: ModelOptions
) -> LoadedModel:
    """Load a module saved with torch.save(model).

    Its class is imported from its folder or the current one.
    """
    if not options.trust:
        raise BenchbenchError(
            f"{file} holds a whole pickled module ({entry.module_class}), and opening it would run its code. "
            f"{_trust_it()} Or name its architecture with {option('arch')}, which reads the weights alone."
        )
    folders = user_code.importing_from(file.absolute().parent), user_code.importing_from(Path.cwd())
    with _explaining_failure(file), folders[0], folders[1]:
        content = _unpickle_trusted(file)
        for key in entry.path:
            content = _child(content, key)
    loaded = user_code.from_module(content.float())
    stated = {
        key: value
        for key, value in recorded.stated.items()
        if key not in ("mean", "std") or not loaded.hints.normalises_inside
    }
    code = hashlib.sha256(f"{entry.module_class} {loaded.code_sha256}".encode()).hexdigest()
    hints = replace(loaded.hints, recorded=stated, usual={**recorded.usual, **loaded.hints.usual})
    names = recorded.class_names or loaded.class_names
    return replace(
        loaded, name=file.stem, hints=hints, identified_by="file", code_sha256=code, class_names=names
    )


def _unpickle_trusted(file: Path) -> Any:
    with file.open("rb") as stream:
        is_torch_file = detect_format(file) != FileFormat.PICKLES or _TORCH_MAGIC in stream.read(32)
        stream.seek(0)
        return (
            torch.load(stream, map_location="cpu", weights_only=False)
            if is_torch_file
            else pickle.load(stream)
        )


def _child(content: Any, key: str) -> Any:
    if isinstance(content, Mapping):
        return next(value for name, value in content.items() if str(name) == key)
    return content[int(key)] if isinstance(content, list | tuple) else getattr(content, key)


@contextmanager
def _explaining_failure(file: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except BenchbenchError:
        raise
    except (ImportError, AttributeError) as error:
        raise BenchbenchError(
            f"{file} needs its author's code ({describe(error)}). Put that beside it or install it, "
            f"or name the architecture with {option('arch')}, which reads the weights alone."
        ) from error
    except (Exception, SystemExit) as error:
        raise BenchbenchError(
            f"torch {torch.__version__} cannot open {file} ({describe(error)}). "
            "Save it again with this version, or save its state dict."
        ) from error


class _Exported(nn.Module):
    """A wrapper for a torch.export graph, which has no eval() and often takes one batch size only."""

    def __init__(self, program: torch.export.ExportedProgram, file: Path) -> None:
        super().__init__()
        _refuse_training_mode(program, file)
        inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        shapes = [list(node.meta["val"].shape) for node in inputs]
        if len(shapes) != 1 or len(shapes[0]) != 4:
            raise BenchbenchError(
                f"{file} takes {shapes}, not one N x C x H x W batch. Export it with such an input."
            )
        self.batch, channels, height, width = map(_fixed, shapes[0])
        self.stated: dict[str, Any] = {"input_size": size_of(height, width)} if height and width else {}
        if channels == 1:
            self.stated["channels"] = "grey"
        self.images_per_pass = self.batch or 2
        self.graph = program.module()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def forward(self, pixels: Tensor) -> Any:
        pixels = pixels.contiguous()
        # torch.export does not allow a dynamic axis to be shorter than 2.
        batch = self.batch or max(len(pixels), 2)
        return in_batches_of(batch, self.graph, pixels)


def _fixed(side: object) -> int | None:
    return side if isinstance(side, int) else None


def _refuse_training_mode(program: torch.export.ExportedProgram, file: Path) -> None:
    for node in program.graph.nodes:
        if node.op != "call_function":
            continue
        arguments = node.normalized_arguments(program.graph_module, normalize_to_only_use_kwargs=True)
        given = arguments.kwargs if arguments else node.kwargs
        has_effect = given.get("p", 1) and given.get("running_mean", 1) is not None
        if has_effect and any(given.get(flag) is True for flag in _TRAINING_FLAGS):
            raise BenchbenchError(
                f"{file} was exported in training mode ({node.target}), which cannot be undone. "
                "Call model.eval() and export it again."
            )


def _trust_it() -> str:
    return f"If you trust where it came from, add {option('trust', True)}."
