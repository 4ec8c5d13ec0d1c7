"""Recognition of model files from frameworks that benchbench cannot run, with the way out for each."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from benchbench._core.errors import BenchbenchError

_TF2ONNX = "Convert it to ONNX with python -m tf2onnx.convert {} --output model.onnx, and give that file"
_FROM_SOURCE = "Give the PyTorch checkpoint or ONNX file that it was made from"
# A protobuf that has a small version number and then a nested message. ONNX has its producer's name there.
_VERSIONED_MESSAGE = rb"\x08[\x01-\x1f]\x12[\x80-\xff]*[\x01-\x7f]\x0a"


@dataclass(frozen=True)
class _Format:
    """A kind of model file or folder, with the ways to recognise it."""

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
_FORMATS = (
    _Format("a Keras model", _KERAS_EXPORT, (".keras",), member="model.weights.h5"),
    _Format(
        "a Keras model in HDF5",
        f"{_KERAS_EXPORT}. If it holds weights alone, build the model and call load_weights instead",
        (".h5", ".hdf5"),
        rb"\x89HDF\r\n",
    ),
    _Format("a TensorFlow SavedModel", _TF2ONNX.format("--saved-model FOLDER"), member="saved_model.pb"),
    _Format(
        "a TensorFlow graph", _TF2ONNX.format("--graphdef FILE --inputs NAME:0 --outputs NAME:0"), (".pb",)
    ),
    _Format(
        "a TensorFlow checkpoint",
        "Build the model and load these weights, export it as a SavedModel, and convert that to ONNX with "
        "python -m tf2onnx.convert --saved-model FOLDER --output model.onnx",
        (".index", ".data-00000-of-00001"),
    ),
    _Format("a TFLite (LiteRT) model", _TF2ONNX.format("--tflite FILE"), (".tflite",), rb"(?s).{4}TFL3"),
    _Format("a Core ML model", _FROM_SOURCE, (".mlmodel",), _VERSIONED_MESSAGE),
    _Format("a Core ML package", _FROM_SOURCE, (".mlpackage",), member="com.apple.CoreML"),
    _Format("a compiled Core ML model", _FROM_SOURCE, (".mlmodelc",), member="coremldata.bin"),
    _Format("a TensorRT engine", _FROM_SOURCE, (".engine", ".plan", ".trt"), rb"[pf]trt"),
    _Format("an ExecuTorch program", _FROM_SOURCE, (".pte",)),
    _Format("a GGUF file", _FROM_SOURCE, (".gguf",), rb"GGUF"),
)


def refuse_file(path: Path, start: bytes, *, trust_name: bool) -> None:
    """Raise if a file that begins with `start` is another framework's model.

    Some formats have no signature, so with `trust_name` the file's name counts too.
    """
    named = [kind for kind in _FORMATS if path.name == kind.member or path.suffix.lower() in kind.suffixes]
    signed = [kind for kind in _FORMATS if kind.start and re.match(kind.start, start)]
    # The name decides between formats that start alike, as a SavedModel and a Core ML model do.
    if signed or (named and trust_name):
        raise (named or signed)[0].error(path)


def refuse_members(path: Path, members: Collection[str]) -> None:
    """Raise if a folder or zip whose contents have these names is another framework's model."""
    for kind in _FORMATS:
        if kind.member in members:
            raise kind.error(path)


def refuse_folder(folder: Path, *, has_checkpoint: bool) -> None:
    """Raise if a folder is another framework's model, or holds one and no checkpoint that could be run."""
    inside = sorted(folder.iterdir())
    refuse_members(folder, [path.name for path in (*inside, *folder.glob("Data/*"))])
    for path in () if has_checkpoint else inside:
        refuse_file(path, b"", trust_name=True)
