"""Finding and reading of ImageNet's official val labels: the devkit and Kaggle's CSV."""

import io
from collections.abc import Collection
from pathlib import Path

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.user_files.text import content_lines, decode_text, whole_number
from benchbench._data import limits
from benchbench._data.containers.archives import container_kind
from benchbench._data.containers.base import Container, UnreadableImage
from benchbench._data.containers.folder import Folder
from benchbench._data.containers.tar import TarStart
from benchbench._data.containers.zip import Zip
from benchbench._data.labels.label_files import LabelFile, read_label_file, val_key

_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_META = "meta.mat"
_DEVKIT = "ILSVRC2012_devkit_t12"
_USUAL_NAMES = (f"{_DEVKIT}.tar.gz", _DEVKIT, "LOC_val_solution.csv")
_KAGGLE_VAL = ("ILSVRC", "Data", "CLS-LOC", "val")


def find_val_labels(data: Path) -> Path | None:
    """Return the devkit or Kaggle's CSV, if it is in or beside `data`, or at the top of Kaggle's tree."""
    data = data.absolute()
    folders = [data, data.parent]
    if data.parts[-len(_KAGGLE_VAL) :] == _KAGGLE_VAL:
        folders.append(data.parents[len(_KAGGLE_VAL) - 1])
    return next(
        (folder / name for folder in folders for name in _USUAL_NAMES if (folder / name).exists()), None
    )


def read_labels(path: Path, known: Collection[str] = (), benchmark: Benchmark | None = None) -> LabelFile:
    """Read what --labels names: the devkit, as a folder or an archive, or a label file."""
    wanted = (_GROUND_TRUTH, _META)
    if path.name in wanted and all(path.with_name(name).exists() for name in wanted):
        path = path.parent
    if path.is_dir():
        places = [(folder, name) for folder in ("", "data", f"{_DEVKIT}/data") for name in wanted]
        return _from_devkit(Folder(path, [place for place in places if path.joinpath(*place).exists()]))
    kind = container_kind(path) if path.is_file() else None
    if kind == "zip":
        return _from_devkit(Zip(path))
    if kind in ("tar", "compressed tar"):
        return _from_devkit(TarStart(path, wanted.__contains__, limits.MAX_HELD_BYTES))
    return read_label_file(path, known, benchmark or DATA_SETS["imagenet"])


def _from_devkit(files: Container) -> LabelFile:
    """Read the devkit's labels. Its ids follow a class order of its own, which meta.mat gives."""
    from scipy.io import loadmat

    def content(name: str) -> bytes:
        if name not in files.names:
            raise BenchbenchError(
                f"{files.path} holds no {name}. Give --labels ImageNet's devkit or a label list."
            )
        try:
            with files.open(files.names.index(name)) as stream:
                return stream.read()
        except UnreadableImage as error:
            raise BenchbenchError(
                f"Cannot read {name} in {files.path}: {error}. Download it again."
            ) from None

    text = decode_text(content(_GROUND_TRUTH), f"{_GROUND_TRUTH} in {files.path}", "label file")
    meta = io.BytesIO(content(_META))
    try:
        synsets = loadmat(meta, squeeze_me=True)["synsets"]
        wnids: dict[int | None, str] = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets}
    except Exception as error:  # scipy raises many types for a damaged file.
        raise BenchbenchError(
            f"Cannot read {_META} in {files.path} ({describe(error)}). Download it again."
        ) from None
    labels: dict[str, str] = {}
    for number, line in content_lines(text).items():
        if not (wnid := wnids.get(whole_number(line))):
            raise BenchbenchError(
                f"Line {number} of {_GROUND_TRUTH} in {files.path} is not a devkit id: '{line[:60]}'. "
                "Download the devkit again."
            )
        labels[val_key(len(labels) + 1)] = wnid
    return LabelFile(labels, path=str(files.path))
