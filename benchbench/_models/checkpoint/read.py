"""Detection of a model file's format from its content, and readers for the formats that need no code."""

import hashlib
import json
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors

from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.text import some_of
from benchbench._core.user_files import refuse_failed_download
from benchbench._models.checkpoint import distributed, limits, other_frameworks, torch_files
from benchbench._models.checkpoint.plain import to_plain


class FileFormat(StrEnum):
    """A kind of model file. Its value is shown to users and stored in results."""

    ZIP = "torch.save"
    PICKLES = "legacy pickle"
    TAR = "legacy tar"
    SAFETENSORS = "safetensors"
    TORCHSCRIPT = "TorchScript"
    EXPORT = "torch.export"
    ONNX = "ONNX"
    JSON = "JSON"
    DISTRIBUTED = "torch.distributed.checkpoint"


_UNPACK = "Unpack it, and name the checkpoint inside"
_CONVERT = "Convert the model to PyTorch or ONNX"
_NOT_WEIGHTS = {
    rb"\x1f\x8b\x08|\xfd7zXZ\0|BZh\d1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": f"is compressed. {_UNPACK}",
    rb"\xff\xd8\xff|\x89PNG\r\n": "is an image. Name the model first, and the images with --data",
}
# ONNX has no signature: this is protobuf for a small IR version, followed by another of its fields.
_ONNX = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    """Turn any failure to read `path` into an error that names the file and says what to do."""
    try:
        yield
    except BenchbenchError:
        raise
    except limits.PastLimit as error:
        raise BenchbenchError(
            f"{path} {error}, which is past the limit for a checkpoint. If it is not damaged, "
            "save the weights alone, with torch.save(model.state_dict(), path)."
        ) from None
    except (PermissionError, FileNotFoundError) as error:
        raise BenchbenchError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    except Exception as error:  # A damaged file can make its reader raise nearly anything.
        raise BenchbenchError(
            f"{path} is cut off, damaged or not a checkpoint ({describe(error, 100)}). "
            "Download or save it again."
        ) from error


def detect_format(path: Path) -> FileFormat:
    """Return the file's format, or raise if it is something else, such as a web page or a Git LFS pointer."""
    with explaining_damage(path):
        with path.open("rb") as file:
            start = file.read(512)
        if path.name == distributed.METADATA or path.suffix == distributed.SUFFIX:
            return FileFormat.DISTRIBUTED
        if start.startswith(b"PK\x03\x04"):
            return _zip_format(path)
        if start[8:10] in (b'{"', b"{}") and not any(start[5:8]):
            return FileFormat.SAFETENSORS
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
        refuse_failed_download(start, path, "weights")
        for marker, problem in _NOT_WEIGHTS.items():
            if re.match(marker, text):
                raise BenchbenchError(f"{path} {problem}.")
        if start[257:262] == b"ustar":
            return FileFormat.TAR
        other_frameworks.refuse_file(path, start, trust_name=not (_PICKLE.match(start) or _ONNX.match(start)))
        if text.startswith(b"{"):
            return FileFormat.JSON
        return FileFormat.ONNX if _ONNX.match(start) else FileFormat.PICKLES


def _zip_format(path: Path) -> FileFormat:
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    if len(records) > limits.TENSORS:
        raise limits.PastLimit(f"has over {limits.TENSORS:,} records")
    unpacked = sum(item.file_size for item in records)
    if unpacked > max(limits.FREE_BYTES, limits.INFLATION * path.stat().st_size):
        raise limits.PastLimit(f"unpacks to over {limits.INFLATION} times its size")
    names = {item.filename.rpartition("/")[2] for item in records}
    if "constants.pkl" in names:
        return FileFormat.TORCHSCRIPT
    if names & {"archive_format", "serialized_exported_program.json"}:
        return FileFormat.EXPORT
    if "data.pkl" in names:
        return FileFormat.ZIP
    other_frameworks.refuse_members(path, {part for item in records for part in item.filename.split("/")})
    if records and all(name.endswith(".npy") for name in names):
        raise BenchbenchError(f"{path} holds numpy arrays, as JAX writes. {_CONVERT}.")
    raise BenchbenchError(f"{path} is a zip archive, not a checkpoint. {_UNPACK}.")


def check_records(path: Path) -> None:
    """Verify the CRCs of a zip file that torch will open itself, since torch does not check them."""
    with explaining_damage(path), zipfile.ZipFile(path) as archive:
        for record in archive.infolist():
            with torch_files.open_record(archive, record) as stream:
                while stream.read(2**24):
                    pass


def read_content(path: Path, file_format: FileFormat) -> Any:
    """Return a checkpoint's content as plain dicts, lists and values, with tensors on the CPU."""
    with explaining_damage(path):
        if file_format == FileFormat.SAFETENSORS:
            with safetensors.safe_open(path, "pt") as tensors:
                # The tensors are cloned, because training may overwrite a mapped file during the run.
                return {key: tensors.get_tensor(key).clone() for key in tensors.keys()}  # noqa: SIM118
        if file_format == FileFormat.ZIP:
            with zipfile.ZipFile(path) as archive:
                return to_plain(torch_files.read_zip(archive))
        if file_format == FileFormat.TAR:
            return to_plain(_read_tar(path))
        if file_format == FileFormat.PICKLES:
            with path.open("rb") as file:
                return to_plain(torch_files.read_pickles(file, path.stat().st_size))
    raise BenchbenchError(f"{path} is a {file_format} file, and holds no weights to read. Check the file.")


def _read_tar(path: Path) -> Any:
    with tarfile.open(path, "r:") as archive:
        if not {member.name for member in islice(archive, 4)} <= {"sys_info", *torch_files.TAR_MEMBERS}:
            raise BenchbenchError(f"{path} is a tar archive, not a checkpoint. {_UNPACK}.")
        return torch_files.read_tar(archive, path.stat().st_size)


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a config or index file."""
    with explaining_damage(path):
        if path.stat().st_size > limits.JSON_BYTES:
            raise limits.PastLimit(f"has over {limits.JSON_BYTES:,} bytes of JSON")
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
        return content


def file_digest(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' bytes, concatenated in order."""
    digest = hashlib.sha256()
    for path in paths:
        with explaining_damage(path), path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<part>\d{5})-of-(?P<parts>\d{5})(?P<suffix>\.\w+)")


def shards_of(file: Path, file_format: FileFormat) -> list[Path]:
    """Return a sharded checkpoint's files from its index or any shard, or [file] if it is not sharded."""
    if file_format == FileFormat.DISTRIBUTED:
        with explaining_damage(file):
            return distributed.files_of(file)
    if file_format == FileFormat.JSON:
        names = sorted(set(_weight_map(file).values()))
    elif shard := SHARD_NAME.fullmatch(file.name):
        parts = range(1, max(int(shard["parts"]), int(shard["part"])) + 1)
        names = [f"{shard['stem']}-{part:05d}-of-{shard['parts']}{shard['suffix']}" for part in parts]
    else:
        return [file]
    if absent := [name for name in names if not (file.parent / name).is_file()]:
        raise BenchbenchError(
            f"{file} is part of a sharded checkpoint, and {some_of(absent, 3)} is not beside it. "
            "Download every shard."
        )
    return [file.parent / name for name in names]


def _weight_map(index: Path) -> dict[str, str]:
    names = read_json(index)["weight_map"]
    is_map = isinstance(names, dict) and names
    if not (
        is_map and all(isinstance(name, str) and re.fullmatch(r"[^/\\\0]+", name) for name in names.values())
    ):
        raise BenchbenchError(f"The weight_map in {index} does not name files beside it. Download it again.")
    return dict(names)


def _read_distributed(file: Path) -> dict[str, Any]:
    beside = file.with_name(distributed.LIGHTNING_SETTINGS)
    settings = read_content(beside, detect_format(beside)) if beside.is_file() else {}
    with explaining_damage(file.parent):
        return {**settings, **distributed.read_folder(file)}


def read_shards(file: Path, file_format: FileFormat, shards: list[Path]) -> dict[str, Any]:
    """Merge the shards into one state dict, and check its keys against the index if `file` is one."""
    if file_format == FileFormat.DISTRIBUTED:
        return _read_distributed(file)
    state: dict[str, Any] = {}
    for shard in shards:
        content = read_content(shard, detect_format(shard))
        if not isinstance(content, dict) or state.keys() & content.keys():
            raise BenchbenchError(
                f"{shard} is not a shard of {file}, or repeats keys. Download all shards again."
            )
        state |= content
    if file_format == FileFormat.JSON and (
        unmatched := sorted(map(str, state.keys() ^ _weight_map(file).keys()))
    ):
        raise BenchbenchError(
            f"{file} and its shards disagree on {some_of(unmatched, 3)}. Download them again, from one "
            "revision."
        )
    return state
