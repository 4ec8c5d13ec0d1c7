"""Model files on disk: their format and content, their shards, and the checkpoints in a folder."""

import hashlib
import json
import re
import tarfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.text import natural_key, some_of
from benchbench._core.user_files import refuse_failed_download
from benchbench._models.checkpoint import torch_files

SUFFIXES = (".pt", ".pth", ".safetensors", ".bin", ".ckpt", ".tar", ".th", ".pt2", ".onnx", ".pkl")
# These are the names that save_pretrained and the Hub give to weights, in order of preference.
STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<part>\d{5})-of-(?P<parts>\d{5})(?P<suffix>\.\w+)")
_MAX_JSON_BYTES = 2**26
# A zip may unpack to this multiple of its size, or to this many bytes if that is more.
_MAX_INFLATION, _FREE_BYTES = 100, 2**30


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
        if path.name == torch_files.DISTRIBUTED_METADATA or path.suffix == torch_files.DISTRIBUTED_SUFFIX:
            return FileFormat.DISTRIBUTED
        if start.startswith(b"PK\x03\x04"):
            return _zip_format(path)
        if start[8:10] in (b'{"', b"{}") and not any(start[5:8]):
            return FileFormat.SAFETENSORS
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
        refuse_failed_download(start, path, "weights")
        for marker, problem in _not_weights().items():
            if re.match(marker, text):
                raise BenchbenchError(f"{path} {problem}.")
        if start[257:262] == b"ustar":
            return FileFormat.TAR
        _refuse_foreign_file(path, start, trust_name=not (_PICKLE.match(start) or _ONNX.match(start)))
        if text.startswith(b"{"):
            return FileFormat.JSON
        return FileFormat.ONNX if _ONNX.match(start) else FileFormat.PICKLES


def _zip_format(path: Path) -> FileFormat:
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    if sum(item.file_size for item in records) > max(_FREE_BYTES, _MAX_INFLATION * path.stat().st_size):
        raise ValueError(f"it unpacks to over {_MAX_INFLATION} times its size")
    names = {item.filename.rpartition("/")[2] for item in records}
    if "constants.pkl" in names:
        return FileFormat.TORCHSCRIPT
    if names & {"archive_format", "serialized_exported_program.json"}:
        return FileFormat.EXPORT
    if "data.pkl" in names:
        return FileFormat.ZIP
    _refuse_foreign_members(path, {part for item in records for part in item.filename.split("/")})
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
                return torch_files.read_zip(archive)
        if file_format == FileFormat.TAR:
            with tarfile.open(path, "r:") as tar:
                if not {member.name for member in islice(tar, 4)} <= {"sys_info", *torch_files.TAR_MEMBERS}:
                    raise BenchbenchError(f"{path} is a tar archive, not a checkpoint. {_UNPACK}.")
                return torch_files.read_tar(tar)
        if file_format == FileFormat.PICKLES:
            with path.open("rb") as file:
                return torch_files.read_pickles(file)
    raise BenchbenchError(f"{path} is a {file_format} file, and holds no weights to read. Check the file.")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a config or index file."""
    with explaining_damage(path):
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it has over {_MAX_JSON_BYTES:,} bytes of JSON")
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


def shards_of(file: Path, file_format: FileFormat) -> list[Path]:
    """Return a sharded checkpoint's files from its index or any shard, or [file] if it is not sharded."""
    if file_format == FileFormat.DISTRIBUTED:
        with explaining_damage(file):
            return torch_files.distributed_files(file)
    if file_format == FileFormat.JSON:
        names = sorted(set(_weight_map(file).values()))
    elif shard := _SHARD_NAME.fullmatch(file.name):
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


def read_shards(file: Path, file_format: FileFormat, shards: list[Path]) -> Any:
    """Return the content of all that `shards_of` found, checked against the index if `file` is one."""
    if file_format == FileFormat.DISTRIBUTED:
        beside = file.with_name(torch_files.LIGHTNING_SETTINGS)
        settings = read_content(beside, detect_format(beside)) if beside.is_file() else {}
        with explaining_damage(file.parent):
            return {**settings, **torch_files.read_distributed(file)}
    if shards == [file]:
        return read_content(file, file_format)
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


def checkpoint_files(folder: Path) -> list[Path]:
    """Return one file for each checkpoint in a folder, so that the shards of one count once."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    found = [file for file in files if file.name.endswith(".index.json")] or [
        file
        for file in files
        if file.suffix in SUFFIXES
        and not ((shard := _SHARD_NAME.fullmatch(file.name)) and int(shard["part"]) > 1)
    ]
    chunks = [file for file in files if file.suffix == torch_files.DISTRIBUTED_SUFFIX]
    return (
        chunks[:1] if chunks and all(file.name == torch_files.LIGHTNING_SETTINGS for file in found) else found
    )


def checkpoints_of_training(folder: Path) -> list[Path]:
    """Return a folder's checkpoint files, or else the subfolders that have some, in natural order."""
    found = checkpoint_files(folder) or [
        inner
        for inner in folder.iterdir()
        if inner.is_dir() and not inner.name.startswith(".") and checkpoint_files(inner)
    ]
    return sorted(found, key=lambda path: natural_key(path.name))


_TF2ONNX = "Convert it to ONNX with python -m tf2onnx.convert {} --output model.onnx, and give that file"
_FROM_SOURCE = "Give the PyTorch checkpoint or ONNX file that it was made from"
# A protobuf that has a small version number and then a nested message. ONNX has its producer's name there.
_VERSIONED_MESSAGE = rb"\x08[\x01-\x1f]\x12[\x80-\xff]*[\x01-\x7f]\x0a"


@dataclass(frozen=True)
class _Foreign:
    """A model file or folder of a framework that benchbench cannot run, with the ways to recognise it."""

    name: str
    way_out: str
    suffixes: tuple[str, ...] = ()
    start: bytes | None = None
    """A pattern that matches the file's first bytes."""
    member: str | None = None
    """The name of a file inside the folder or zip."""

    def error(self, path: Path) -> BenchbenchError:
        return BenchbenchError(f"{path} is {self.name}, which benchbench cannot run. {self.way_out}.")


_KERAS_EXPORT = (
    "Convert it to ONNX with keras.models.load_model(FILE).export('saved_model') and then python -m "
    "tf2onnx.convert --saved-model saved_model --output model.onnx, and give that file"
)
_FOREIGN_FORMATS = (
    _Foreign("a Keras model", _KERAS_EXPORT, (".keras",), member="model.weights.h5"),
    _Foreign(
        "a Keras model in HDF5",
        f"{_KERAS_EXPORT}. If it holds weights alone, build the model and call load_weights instead",
        (".h5", ".hdf5"),
        rb"\x89HDF\r\n",
    ),
    _Foreign("a TensorFlow SavedModel", _TF2ONNX.format("--saved-model FOLDER"), member="saved_model.pb"),
    _Foreign(
        "a TensorFlow graph", _TF2ONNX.format("--graphdef FILE --inputs NAME:0 --outputs NAME:0"), (".pb",)
    ),
    _Foreign(
        "a TensorFlow checkpoint",
        "Build the model and load these weights, export it as a SavedModel, and convert that to ONNX with "
        "python -m tf2onnx.convert --saved-model FOLDER --output model.onnx",
        (".index", ".data-00000-of-00001"),
    ),
    _Foreign("a TFLite (LiteRT) model", _TF2ONNX.format("--tflite FILE"), (".tflite",), rb"(?s).{4}TFL3"),
    _Foreign("a Core ML model", _FROM_SOURCE, (".mlmodel",), _VERSIONED_MESSAGE),
    _Foreign("a Core ML package", _FROM_SOURCE, (".mlpackage",), member="com.apple.CoreML"),
    _Foreign("a compiled Core ML model", _FROM_SOURCE, (".mlmodelc",), member="coremldata.bin"),
    _Foreign("a TensorRT engine", _FROM_SOURCE, (".engine", ".plan", ".trt"), rb"[pf]trt"),
    _Foreign("an ExecuTorch program", _FROM_SOURCE, (".pte",)),
    _Foreign("a GGUF file", _FROM_SOURCE, (".gguf",), rb"GGUF"),
)


def _refuse_foreign_file(path: Path, start: bytes, *, trust_name: bool) -> None:
    """Raise if a file that begins with `start` is another framework's model.

    Some formats have no signature, so with `trust_name` the file's name counts too.
    """
    named = [
        kind for kind in _FOREIGN_FORMATS if path.name == kind.member or path.suffix.lower() in kind.suffixes
    ]
    signed = [kind for kind in _FOREIGN_FORMATS if kind.start and re.match(kind.start, start)]
    # The name decides between formats that start alike, as a SavedModel and a Core ML model do.
    if signed or (named and trust_name):
        raise (named or signed)[0].error(path)


def _refuse_foreign_members(path: Path, members: Collection[str]) -> None:
    """Raise if a folder or zip whose contents have these names is another framework's model."""
    for kind in _FOREIGN_FORMATS:
        if kind.member in members:
            raise kind.error(path)


def refuse_foreign_folder(folder: Path, *, has_checkpoint: bool) -> None:
    """Raise if a folder is another framework's model, or holds one and no checkpoint that could be run."""
    inside = sorted(folder.iterdir())
    _refuse_foreign_members(folder, [path.name for path in (*inside, *folder.glob("Data/*"))])
    for path in () if has_checkpoint else inside:
        _refuse_foreign_file(path, b"", trust_name=True)


def _not_weights() -> dict[bytes, str]:
    return {
        rb"\x1f\x8b\x08|\xfd7zXZ\0|BZh\d1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": f"is compressed. {_UNPACK}",
        rb"\xff\xd8\xff|\x89PNG\r\n": (
            f"is an image. Name the model first, and the images with {option('data')}"
        ),
    }
