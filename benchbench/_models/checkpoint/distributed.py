"""A reader for the folders of torch.distributed.checkpoint, which FSDP training usually writes.

The folder's .metadata is a pickle that says where each chunk of each tensor lies in the .distcp files.
torch's own reader would run that pickle, so it is read here as data. Each chunk is a small torch.save file.
"""

import io
import math
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import some_of
from benchbench._models.checkpoint import torch_files
from benchbench._models.checkpoint.entries import TRAINING_STATE
from benchbench._models.checkpoint.plain import to_plain
from benchbench._models.checkpoint.unpickle import unpickle

METADATA = ".metadata"
SUFFIX = ".distcp"
# Lightning saves its hyperparameters and counters in this ordinary checkpoint beside the chunks.
LIGHTNING_SETTINGS = "meta.pt"
_SAVE_PLAINLY = "load it in your training code, and save the model's full state dict with torch.save"


@dataclass(frozen=True)
class _Chunk:
    """One rank's part of a tensor, or the whole of any other value."""

    file: Path
    start: int
    length: int
    corner: tuple[int, ...]
    """The position of the chunk's first element in the whole tensor."""
    is_transformed: bool


@dataclass(frozen=True)
class _Value:
    """One leaf of the nested dict that was saved."""

    path: tuple[Any, ...]
    shape: tuple[int, ...] | None
    """The tensor's shape, or None if the value is not a tensor."""
    chunks: list[_Chunk]


def _values(file: Path) -> list[_Value]:
    """Return what the metadata beside `file` lists."""
    if not (metadata := file.with_name(METADATA)).is_file():
        raise BenchbenchError(
            f"{file.parent} is a torch.distributed.checkpoint folder without its {METADATA} file. That file "
            "is hidden, so a copy may have missed it, and it is written last, so the save may not have "
            f"finished. If each rank wrote metadata of its own, {_SAVE_PLAINLY}."
        )
    with metadata.open("rb") as stream:
        saved = unpickle(stream, {"torch.Size": tuple}).state
    chunks = defaultdict(list)
    for index, place in saved["storage_data"].items():
        where = place.state
        if Path(name := where["relative_path"]).name != name:
            raise ValueError("it names a file outside its folder")
        corner, is_transformed = index.state.get("offset") or (), bool(where.get("transform_descriptors"))
        chunk = _Chunk(file.with_name(name), where["offset"], where["length"], corner, is_transformed)
        chunks[index.state["fqn"]].append(chunk)
    paths = saved.get("planner_data") or {}
    return [
        _Value(paths.get(key, (key,)), (kind.state or {}).get("size"), chunks[key])
        for key, kind in saved["state_dict_metadata"].items()
    ]


def part_in(files: list[Path], checkpoints: list[Path]) -> Path | None:
    """Return a data file among a folder's `files`, unless it has ordinary `checkpoints` to load instead."""
    if any(file.name != LIGHTNING_SETTINGS for file in checkpoints):
        return None
    return next((file for file in files if file.suffix == SUFFIX), None)


def files_of(file: Path) -> list[Path]:
    """Return the metadata and data files of the checkpoint that `file` is a part of."""
    parts = sorted({chunk.file for value in _values(file) for chunk in value.chunks})
    if absent := [part.name for part in parts if not part.is_file()]:
        raise BenchbenchError(
            f"{file.parent} is a torch.distributed.checkpoint folder that lacks {some_of(absent, 3)}. "
            "Copy the files of every rank into it."
        )
    return [file.with_name(METADATA), *parts]


def read_folder(file: Path) -> dict[Any, Any]:
    """Return the nested dict that was saved, with whole tensors and without the optimiser's state."""
    content: dict[Any, Any] = {}
    for value in _values(file):
        *parents, name = value.path
        if any(TRAINING_STATE.search(str(parent)) for parent in parents):
            continue
        holder = content
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[name] = _read(value.chunks[0]) if value.shape is None else _joined(value.shape, value.chunks)
    return content


def _read(chunk: _Chunk) -> Any:
    if chunk.start + chunk.length > chunk.file.stat().st_size:
        raise EOFError(f"{chunk.file.name} is too short")
    with chunk.file.open("rb") as stream:
        # A safetensors file starts with the length of its JSON header.
        if chunk.is_transformed or stream.read(10)[8:] == b'{"':
            raise BenchbenchError(
                f"{chunk.file.parent} is a torch.distributed.checkpoint folder that was saved with "
                f"compression or as safetensors, which benchbench does not read. "
                f"To convert it, {_SAVE_PLAINLY}."
            )
        stream.seek(chunk.start)
        with zipfile.ZipFile(io.BytesIO(stream.read(chunk.length))) as archive:
            return to_plain(torch_files.read_zip(archive))


def _joined(shape: tuple[int, ...], chunks: list[_Chunk]) -> Tensor:
    parts: list[Tensor] = [_read(chunk) for chunk in chunks]
    if sum(part.numel() for part in parts) != math.prod(shape):
        raise ValueError("the chunks of a tensor do not cover it")
    whole = parts[0].new_zeros(shape)
    for chunk, part in zip(chunks, parts, strict=True):
        place = whole
        for axis, (start, length) in enumerate(zip(chunk.corner, part.shape, strict=True)):
            place = place.narrow(axis, start, length)
        place.copy_(part)
    return whole
