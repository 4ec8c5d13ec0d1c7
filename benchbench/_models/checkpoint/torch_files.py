"""Readers for what torch saves: a zip, a sequence of pickles, a tar, and a folder of the ranks' chunks.

Each returns dicts, lists, numbers, strings and tensors.
"""

import copy
import io
import math
import struct
import tarfile
import zipfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from benchbench._core.errors import BenchbenchError
from benchbench._core.pickles import Builders, InertObject, numpy_array, unpickle
from benchbench._core.text import some_of
from benchbench._models.checkpoint.keys import TRAINING_STATE

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_READ_BYTES = 2**24
_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt32": torch.int32,
}
TAR_MEMBERS = ("storages", "tensors", "pickle")

# Configs hold settings within a few objects. Further in lie loggers and trainers, which link to everything.
_MAX_OBJECT_DEPTH = 4
_MAX_ARRAY_LENGTH = 64
_PARAMETER = "torch.nn.parameter.Parameter"
# OmegaConf, mmengine and ml_collections keep a node's value in these attributes.
_VALUE_ATTRIBUTES = ("_content", "_val", "_cfg_dict", "_fields")

# In a folder of torch.distributed.checkpoint, which FSDP training usually writes, this pickle says where each
# chunk of each tensor lies in the data files. torch's own reader would run it. A chunk is a small zip file.
DISTRIBUTED_METADATA = ".metadata"
DISTRIBUTED_SUFFIX = ".distcp"
# Lightning saves its hyperparameters and counters in this ordinary checkpoint beside the chunks.
LIGHTNING_SETTINGS = "meta.pt"
_SAVE_PLAINLY = "load it in your training code, and save the model's full state dict with torch.save"


@dataclass(frozen=True)
class _Storage:
    """The raw bytes behind one or more tensors, with the dtype to view them as."""

    content: Tensor
    dtype: torch.dtype


def _dtype_of(storage_type: InertObject) -> torch.dtype:
    return _STORAGE_TYPES.get(storage_type.name.rpartition(".")[2].removesuffix("Storage"), torch.uint8)


def _tensor(storage: _Storage, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    values = storage.content.view(storage.dtype)
    size, stride = (
        part.arguments[0] if isinstance(part, InertObject) and part.arguments else part
        for part in (size, stride)
    )
    return values.as_strided(size, stride, values.storage_offset() + offset)


def _typed_tensor(storage: _Storage, offset: int, size: Any, stride: Any, *rest: Any) -> Tensor:
    dtype = vars(torch)[rest[2].name.removeprefix("torch.")]
    if not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor has no type")
    return _tensor(_Storage(storage.content, dtype), offset, size, stride)


def _first(data: Any, *_: Any) -> Any:
    return data


_TENSORS: Builders = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
}


def _inline_storage(content: bytes) -> Any:
    """Read a storage that pickle.dump embedded as a small torch.save file."""
    return _unpickled(io.BytesIO(content))


def _allocated(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8)


def _fill(content: Tensor, stream: IO[bytes]) -> Tensor:
    view = content.numpy().data
    for start in range(0, len(view), _READ_BYTES):
        wanted = min(_READ_BYTES, len(view) - start)
        if len(chunk := stream.read(wanted)) < wanted:
            raise EOFError
        view[start : start + wanted] = chunk
    return content


def open_record(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> IO[bytes]:
    """Open a zip member so that reading it to the end checks its CRC.

    torch.load skips that check, so a flipped bit would silently change a weight.
    """
    record = copy.copy(record)
    # torch can be told to write no CRC, and Python's reader is not known to agree with it past 4 GB.
    if record.CRC == 0 or record.file_size >= 2**32:
        del record.CRC
    return archive.open(record)


def read_zip(archive: zipfile.ZipFile) -> Any:
    """Read the zip format, which torch.save has written since torch 1.6."""
    [pickled] = (item for item in archive.infolist() if item.filename.rpartition("/")[2] == "data.pkl")
    folder = pickled.filename.removesuffix("data.pkl")
    if f"{folder}byteorder" in archive.namelist():
        with open_record(archive, archive.getinfo(f"{folder}byteorder")) as stream:
            if stream.read(16) != b"little":
                raise ValueError("its byte order is not little-endian")
    loaded: dict[str, Tensor] = {}

    def storage(pid: tuple[Any, ...]) -> _Storage:
        _, storage_type, key, *_ = pid
        if key not in loaded:
            record = archive.getinfo(f"{folder}data/{key}")
            with open_record(archive, record) as stream:
                loaded[key] = _fill(_allocated(record.file_size), stream)
        return _Storage(loaded[key], _dtype_of(storage_type))

    with open_record(archive, pickled) as stream:
        return _PlainValues().convert(unpickle(io.BytesIO(stream.read()), _TENSORS, storage))


def read_pickles(stream: IO[bytes]) -> Any:
    """Read the format of torch.save before 1.6, or a file of plain pickle.dump."""
    return _PlainValues().convert(_unpickled(stream))


def _unpickled(stream: IO[bytes]) -> Any:
    first = unpickle(stream, {**_TENSORS, "torch.storage._load_from_bytes": _inline_storage})
    if not (isinstance(first, int) and first == _LEGACY_MAGIC):
        return first
    for _ in ("protocol", "system"):
        unpickle(stream, {})
    storages: dict[str, _Storage] = {}

    def storage(pid: tuple[Any, ...]) -> Any:
        if pid[0] == "module":  # A whole module carries its class this way.
            return pid[1]
        _, storage_type, key, _, count, view = pid
        dtype = _dtype_of(storage_type)
        if key not in storages:
            storages[key] = _Storage(_allocated(count * dtype.itemsize), dtype)
        return storages[key] if view is None else _part_of(storages[key], *view[1:])

    content = unpickle(stream, _TENSORS, storage)
    for key in unpickle(stream, {}):
        unfilled = storages.pop(key)
        if int.from_bytes(stream.read(8), "little") * unfilled.dtype.itemsize != len(unfilled.content):
            raise EOFError
        _fill(unfilled.content, stream)
    if storages:
        raise EOFError
    return content


def _part_of(whole: _Storage, offset: int, count: int) -> _Storage:
    width = whole.dtype.itemsize
    return _Storage(whole.content[offset * width : (offset + count) * width], whole.dtype)


def read_tar(archive: tarfile.TarFile) -> Any:
    """Read the tar format of 2016, in which torchvision's first ResNets are still published."""
    storage_part, tensor_part, pickle_part = map(archive.extractfile, TAR_MEMBERS)
    if not (storage_part and tensor_part and pickle_part):
        raise ValueError("a part is not a file")
    objects: dict[int, Any] = {}
    for _ in range(unpickle(storage_part, {})):
        key, _, storage_type = unpickle(storage_part, {})
        dtype, count = _dtype_of(storage_type), int.from_bytes(storage_part.read(8), "little")
        objects[int(key)] = _Storage(_fill(_allocated(count * dtype.itemsize), storage_part), dtype)
    for key, whole, offset, count in unpickle(storage_part, {}):
        objects[int(key)] = _part_of(objects[int(whole)], offset, count)
    for _ in range(unpickle(tensor_part, {})):
        key, storage, _ = unpickle(tensor_part, {})
        (axes,) = struct.unpack("<B7x", tensor_part.read(8))
        *sides, offset = struct.unpack(f"<{2 * axes + 1}q", tensor_part.read(16 * axes + 8))
        objects[int(key)] = _tensor(objects[int(storage)], offset, sides[:axes], sides[axes:])
    content = unpickle(
        pickle_part, _TENSORS, lambda pid: pid[0] if isinstance(pid, tuple) else objects[int(pid)]
    )
    return _PlainValues().convert(content)


class ModuleWeights(dict[str, Any]):
    """The state dict of a whole pickled module, read without importing its class."""

    class_name = ""


class _PlainValues:
    """Replaces each `InertObject` with the plain values that it holds.

    Each object is converted once, so shared and cyclic references cost nothing extra.
    """

    def __init__(self) -> None:
        self._done: dict[int, Any] = {}

    def convert(self, value: Any, objects: int = 0) -> Any:
        if not isinstance(value, dict | list | tuple | InertObject):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = None  # A reference cycle resolves to None.
            self._done[id(value)] = self._new(value, objects)
        return self._done[id(value)]

    def _new(self, value: Any, objects: int) -> Any:
        if isinstance(value, dict):
            return {key: self.convert(item, objects) for key, item in value.items()}
        if isinstance(value, InertObject):
            return self._object(value, objects)
        return [self.convert(item, objects) for item in value]

    def _object(self, value: InertObject, objects: int) -> Any:
        state = value.state if isinstance(value.state, dict) else {}
        if value.name.startswith("numpy."):
            return _short_array(value)
        if value.name == "torch.Size" and value.arguments:
            return self.convert(value.arguments[0], objects)
        if value.name == _PARAMETER:
            return value.arguments[0] if value.arguments else None
        if "_modules" in state and "_parameters" in state:
            return self._module(value, objects)
        if value.items or value.elements:
            return self._new(value.items or value.elements, objects)
        if value.name == "collections.OrderedDict":
            # Python 2 passed the items as an argument.
            pairs = self.convert(value.arguments[0], objects) if value.arguments else []
            return {key: item for key, item in pairs if isinstance(key, str)}
        if attribute := next((name for name in _VALUE_ATTRIBUTES if name in state), None):
            return self.convert(state[attribute], objects)
        return self._new(state, objects + 1) if state and objects < _MAX_OBJECT_DEPTH else None

    def _module(self, module: InertObject, objects: int) -> ModuleWeights:
        def part(name: str) -> dict[Any, Any]:
            return self.convert(module.state.get(name), objects) or {}

        weights = ModuleWeights()
        weights.class_name = module.name
        weights.update(part("_parameters"))
        unsaved = getattr(module.state.get("_non_persistent_buffers_set"), "arguments", None) or [()]
        weights.update({name: buffer for name, buffer in part("_buffers").items() if name not in unsaved[0]})
        for name, child in part("_modules").items():
            weights.update({f"{name}.{key}": tensor for key, tensor in (child or {}).items()})
        for key in [key for key, tensor in weights.items() if not isinstance(tensor, Tensor)]:
            del weights[key]
        return weights


def _short_array(value: InertObject) -> Any:
    """Return a NumPy scalar as a number, and a short array as a flat list. Longer ones are not settings."""
    with suppress(Exception):  # It may be any of NumPy's objects.
        if (array := numpy_array(value)).size <= _MAX_ARRAY_LENGTH:
            return array.ravel().tolist() if array.ndim else array.item()
    return None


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
class _SavedValue:
    """One leaf of the nested dict that was saved."""

    path: tuple[Any, ...]
    shape: tuple[int, ...] | None
    """The tensor's shape, or None if the value is not a tensor."""
    chunks: list[_Chunk]


def _saved_values(file: Path) -> list[_SavedValue]:
    """Return what the metadata beside `file` lists."""
    metadata = file.with_name(DISTRIBUTED_METADATA)
    if not metadata.is_file():
        raise BenchbenchError(
            f"{file.parent} is a torch.distributed.checkpoint folder without its {metadata.name} file. That "
            "file is hidden, so a copy may have missed it, and it is written last, so the save may not have "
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
        _SavedValue(paths.get(key, (key,)), (kind.state or {}).get("size"), chunks[key])
        for key, kind in saved["state_dict_metadata"].items()
    ]


def distributed_files(file: Path) -> list[Path]:
    """Return the metadata and data files of the checkpoint that `file` is a part of."""
    parts = sorted({chunk.file for value in _saved_values(file) for chunk in value.chunks})
    if absent := [part.name for part in parts if not part.is_file()]:
        raise BenchbenchError(
            f"{file.parent} is a torch.distributed.checkpoint folder that lacks {some_of(absent, 3)}. "
            "Copy the files of every rank into it."
        )
    return [file.with_name(DISTRIBUTED_METADATA), *parts]


def read_distributed(file: Path) -> dict[Any, Any]:
    """Return the nested dict that was saved, with whole tensors and without the optimiser's state."""
    content: dict[Any, Any] = {}
    for value in _saved_values(file):
        *parents, name = value.path
        if any(TRAINING_STATE.search(str(parent)) for parent in parents):
            continue
        holder = content
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[name] = (
            _read_chunk(value.chunks[0]) if value.shape is None else _joined(value.shape, value.chunks)
        )
    return content


def _read_chunk(chunk: _Chunk) -> Any:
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
            return read_zip(archive)


def _joined(shape: tuple[int, ...], chunks: list[_Chunk]) -> Tensor:
    parts: list[Tensor] = [_read_chunk(chunk) for chunk in chunks]
    if sum(part.numel() for part in parts) != math.prod(shape):
        raise ValueError("the chunks of a tensor do not cover it")
    whole = parts[0].new_zeros(shape)
    for chunk, part in zip(chunks, parts, strict=True):
        place = whole
        for axis, (start, length) in enumerate(zip(chunk.corner, part.shape, strict=True)):
            place = place.narrow(axis, start, length)
        place.copy_(part)
    return whole
