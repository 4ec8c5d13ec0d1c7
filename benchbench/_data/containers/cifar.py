"""Readers for CIFAR's own files: pickled or binary batches, and NumPy arrays."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.builtin.data_sets import Cifar, Cifar10, Cifar100
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.pickles import load_array_pickle
from benchbench._core.text import in_bytes, loosely
from benchbench._data import limits
from benchbench._data.containers.base import Container, ImageColumns, Read, already_read, checksum, joined

_SIDE = 32
_IMAGE_BYTES = _SIDE * _SIDE * 3
# Raw pixels are wrapped as PPM files, so that they are decoded and hashed like any other image.
_PPM_HEADER = b"P6 32 32 255\n"
_BATCHES = [name for kind in (Cifar10, Cifar100) for name in (kind.test_batches, kind.training_batches)]
_CIFAR_FILE = re.compile("|".join([r".*\.npy", *_BATCHES]))
_LABELS = "labels.npy"


def is_cifar_file(name: str) -> bool:
    """Return whether a name is that of a CIFAR batch or a NumPy array."""
    return bool(_CIFAR_FILE.fullmatch(name.lower()))


def cifar_tables(files: Container, benchmark: Benchmark) -> list[Container]:
    """Return a container for each of the benchmark's batches or arrays among `files`."""
    if not benchmark.source.is_cifar:
        return []
    if benchmark.is_clean and isinstance(benchmark, Cifar):
        batch = benchmark.training_batches if benchmark.source.split == "train" else benchmark.test_batches
        keys = [key for key, name in enumerate(files.names) if re.fullmatch(batch, name.lower())]
        return [CifarBatch(files, key, benchmark) for key in keys]
    if labels := {item.file: item.labels for item in benchmark.manifest.archives if item.labels}:
        return [
            LabelledArray(files, key, benchmark, labels[name.lower()])
            for key, name in enumerate(files.names)
            if name.lower() in labels
        ]
    known = {f"{loosely(name)}.npy" for name in benchmark.manifest.corruptions}
    return [
        CifarCorruptionArray(files, key, benchmark)
        for key, name in enumerate(files.names)
        if loosely(name) in known
    ]


@contextmanager
def _explaining(where: str, what: str) -> Iterator[None]:
    try:
        yield
    except BenchbenchError:
        raise
    except Exception as error:  # Damaged pickles and array headers raise many types.
        raise BenchbenchError(f"{where} is not {what} ({describe(error)}). Download the set again.") from None


def _whole_numbers(values: Any) -> NDArray[np.integer]:
    if isinstance(values, list) and not all(type(value) is int for value in values):
        raise ValueError("its labels are not whole numbers")
    labels = np.asarray(values)
    if labels.dtype.kind not in "iu" or labels.ndim != 1:
        raise ValueError("its labels are not a list of whole numbers")
    return labels


class _Rows(Container):
    """Images that lie inside one member of another container."""

    def __init__(self, files: Container, key: int) -> None:
        super().__init__(files.path)
        self._where = files.locate(key)
        self._version = checksum(f"{files.file_version(key)}".encode())
        self._labels: list[int] = []

    def image_columns(self) -> ImageColumns:
        """Return every row, with a label and no name."""
        rows = len(self._labels)
        return ImageColumns(range(rows), self.folders, [""] * rows, list(map(str, self._labels)))

    def locate(self, key: int) -> str:
        return f"row {key} of {self._where}"


class CifarBatch(_Rows):
    """One batch of CIFAR-10 or CIFAR-100, held in memory."""

    def __init__(self, files: Container, key: int, benchmark: Benchmark) -> None:
        super().__init__(files, key)
        has_coarse_labels = isinstance(benchmark, Cifar) and benchmark.has_coarse_labels
        kind = "a training" if benchmark.source.split == "train" else "the test"
        with _explaining(self._where, f"{kind} batch of {benchmark.manifest.title}"):
            with files.open(key) as stream:
                content = stream.read(limits.MAX_PICKLE_BYTES + 1)
            if len(content) > limits.MAX_PICKLE_BYTES:
                raise ValueError(f"it is over the limit of {in_bytes(limits.MAX_PICKLE_BYTES)}")
            # The binary form starts with a label, which is never that high.
            if content.startswith(b"\x80"):
                batch = load_array_pickle(content)
                planes, labels = batch["data"], batch["fine_labels" if has_coarse_labels else "labels"]
            else:
                records = np.frombuffer(content, np.uint8).reshape(-1, 1 + has_coarse_labels + _IMAGE_BYTES)
                planes, labels = records[:, -_IMAGE_BYTES:], records[:, -_IMAGE_BYTES - 1]
            self._labels = _whole_numbers(labels).tolist()
            if planes.dtype != np.uint8 or planes.shape != (len(self._labels), _IMAGE_BYTES):
                raise ValueError(f"it holds {planes.dtype} {planes.shape} for {len(self._labels):,} labels")
            self._pixels = planes.reshape(-1, 3, _SIDE, _SIDE).transpose(0, 2, 3, 1)
        self.folders = [files.folders[key]] * len(self._labels)

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        return (
            already_read(_PPM_HEADER + self._pixels[key].tobytes(), self._member_version(key)) for key in keys
        )


class _Array(_Rows):
    """A NumPy array of images, whose labels are in another array beside it."""

    def __init__(self, files: Container, key: int, benchmark: Benchmark) -> None:
        super().__init__(files, key)
        self._files, self._key = files, key
        self._what = f"an array of {benchmark.manifest.title}"
        with _explaining(self._where, self._what), files.open(key) as stream:
            is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            )
            shape, is_fortran, dtype = read_header(stream)
            self._start = stream.tell()
            if dtype != np.uint8 or shape[1:] != (_SIDE, _SIDE, 3) or is_fortran:
                raise ValueError(f"it holds {dtype} {shape}, not rows of 32 x 32 x 3 bytes")
            if stream.seek(0, io.SEEK_END) != self._start + shape[0] * _IMAGE_BYTES:
                raise ValueError("it is cut off")
        self._count: int = shape[0]

    def _read_labels(self, file: str) -> NDArray[np.integer]:
        files = self._files
        for key, (folder, name) in enumerate(zip(files.folders, files.names, strict=True)):
            if name.lower() == file and folder == files.folders[self._key]:
                with _explaining(files.locate(key), self._what), files.open(key) as stream:
                    return _whole_numbers(np.load(io.BytesIO(stream.read(limits.MAX_IMAGE_BYTES))))
        raise BenchbenchError(f"There is no {file} beside {self._where}. Name the folder that holds both.")

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        with _explaining(self._where, self._what), self._files.open(self._key) as stream:
            for key in keys:
                stream.seek(self._start + key * _IMAGE_BYTES)
                yield already_read(_PPM_HEADER + stream.read(_IMAGE_BYTES), self._member_version(key))


class LabelledArray(_Array):
    """A whole test set in one array, as CIFAR-10.1 is released."""

    def __init__(self, files: Container, key: int, benchmark: Benchmark, labels: str) -> None:
        super().__init__(files, key, benchmark)
        self._labels = self._read_labels(labels).tolist()
        if len(self._labels) != self._count:
            raise BenchbenchError(
                f"{self._where} has {self._count:,} images, and {labels} has {len(self._labels):,} labels. "
                "Use the files as released."
            )
        # The array's name tells the variant.
        self.folders = [joined(files.folders[key], files.names[key][:-4])] * self._count
        self.array_files = [Path(self._where), Path(self._where).with_name(labels)]


class CifarCorruptionArray(_Array):
    """One corruption of CIFAR-C: the test set once for each severity, mildest first."""

    def __init__(self, files: Container, key: int, benchmark: Benchmark) -> None:
        super().__init__(files, key, benchmark)
        severities, labels = benchmark.manifest.severities, self._read_labels(_LABELS)
        images = self._count // len(severities)
        once = labels[:images].tolist()
        if (
            self._count % len(severities)
            or len(once) < images
            or labels.tolist() not in (once, once * len(severities))
        ):
            raise BenchbenchError(
                f"The {self._count:,} rows of {self._where} and the {len(labels):,} of {_LABELS} are not the "
                "same images under five severities, so a row's severity is unknown. Use the files as "
                "released."
            )
        self._labels = once * len(severities)
        for severity in severities:
            self.folders += [joined(files.folders[key], files.names[key][:-4], str(severity))] * images
