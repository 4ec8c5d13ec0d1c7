"""Readers for the three formats that torch.save has used: zip, a sequence of pickles, and tar."""

import copy
import io
import math
import struct
import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from benchbench._models.checkpoint import limits
from benchbench._models.checkpoint.unpickle import Builders, InertObject, refuse_pickle_size, unpickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CHUNK = 2**24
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
    # With a stride of 0, four bytes can claim any shape.
    if math.prod(size) > max(len(values), 2**24):
        raise ValueError("a tensor is larger than its data")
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


def _inline_storage(content: Any) -> Any:
    """Read a storage that pickle.dump embedded as a small torch.save file."""
    if isinstance(content, InertObject) and content.arguments:
        content = content.arguments[0].encode("latin1")
    return read_pickles(io.BytesIO(content), len(content))


def _fill(content: Tensor, stream: IO[bytes]) -> Tensor:
    view = content.numpy().data
    for start in range(0, len(view), _CHUNK):
        wanted = min(_CHUNK, len(view) - start)
        if len(chunk := stream.read(wanted)) < wanted:
            raise EOFError
        view[start : start + wanted] = chunk
    return content


class _ByteBudget:
    """An allocator of storages that keeps a damaged length from claiming more than the file holds."""

    def __init__(self, total: int) -> None:
        self._left = total

    def take(self, count: int) -> Tensor:
        self._left -= count
        if self._left < 0:
            raise EOFError
        return torch.empty(count, dtype=torch.uint8)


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
    if pickled.file_size > limits.PICKLE_BYTES:
        refuse_pickle_size()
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
                loaded[key] = _fill(torch.empty(record.file_size, dtype=torch.uint8), stream)
        return _Storage(loaded[key], _dtype_of(storage_type))

    with open_record(archive, pickled) as stream:
        return unpickle(stream.read(), _TENSORS, _checked(storage))


def _checked(read: Callable[[Any], _Storage]) -> Callable[[Any], Any]:
    def load(pid: Any) -> Any:
        # Whole modules of torch 1.5 and earlier carry their class this way.
        if pid[0] == "module":
            return pid[1]
        if not isinstance(pid[2], str):
            raise ValueError("a storage has no name")
        return read(pid)

    return load


def read_pickles(stream: IO[bytes], file_size: int) -> Any:
    """Read the format of torch.save before 1.6, or a file of plain pickle.dump."""
    first = unpickle(stream, {**_TENSORS, "torch.storage._load_from_bytes": _inline_storage})
    if not (isinstance(first, int) and first == _LEGACY_MAGIC):
        return first
    for _ in ("protocol", "system"):
        unpickle(stream, {})
    allowance = _ByteBudget(file_size)
    storages: dict[str, _Storage] = {}

    def storage(pid: tuple[Any, ...]) -> _Storage:
        _, storage_type, key, _, count, view = pid
        dtype = _dtype_of(storage_type)
        if key not in storages:
            storages[key] = _Storage(allowance.take(count * dtype.itemsize), dtype)
        return storages[key] if view is None else _part_of(storages[key], *view[1:])

    content = unpickle(stream, _TENSORS, _checked(storage))
    for key in unpickle(stream, {}):
        unfilled = storages.pop(key if isinstance(key, str) else "")
        if int.from_bytes(stream.read(8), "little") * unfilled.dtype.itemsize != len(unfilled.content):
            raise EOFError
        _fill(unfilled.content, stream)
    if storages:
        raise EOFError
    return content


def _part_of(whole: _Storage, offset: int, count: int) -> _Storage:
    width = whole.dtype.itemsize
    return _Storage(whole.content[offset * width : (offset + count) * width], whole.dtype)


TAR_MEMBERS = ("storages", "tensors", "pickle")


def read_tar(archive: tarfile.TarFile, file_size: int) -> Any:
    """Read the tar format of 2016, in which torchvision's first ResNets are still published."""
    storage_part, tensor_part, pickle_part = map(archive.extractfile, TAR_MEMBERS)
    if not (storage_part and tensor_part and pickle_part):
        raise ValueError("a part is not a file")
    allowance = _ByteBudget(file_size)
    objects: dict[int, Any] = {}
    for _ in range(unpickle(storage_part, {})):
        key, _, storage_type = unpickle(storage_part, {})
        dtype, count = _dtype_of(storage_type), int.from_bytes(storage_part.read(8), "little")
        objects[int(key)] = _Storage(_fill(allowance.take(count * dtype.itemsize), storage_part), dtype)
    for key, whole, offset, count in unpickle(storage_part, {}):
        objects[int(key)] = _part_of(objects[int(whole)], offset, count)
    for _ in range(unpickle(tensor_part, {})):
        key, storage, _ = unpickle(tensor_part, {})
        (axes,) = struct.unpack("<B7x", tensor_part.read(8))
        *sides, offset = struct.unpack(f"<{2 * axes + 1}q", tensor_part.read(16 * axes + 8))
        objects[int(key)] = _tensor(objects[int(storage)], offset, sides[:axes], sides[axes:])
    return unpickle(
        pickle_part, _TENSORS, lambda pid: pid[0] if isinstance(pid, tuple) else objects[int(pid)]
    )
