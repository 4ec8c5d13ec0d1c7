"""ImageNet-X's annotations, which give each val image the factor that most sets it apart from its class."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.source import Source, val_number
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import counted, loosely
from benchbench._data.index import ImageIndex
from benchbench._data.locate import ROOT_VARIABLE, find_under
from benchbench._manifests import Manifest, read_manifest
from benchbench._results.schema import Grouping

_ORIGINAL_NAMES = "Use a copy of val with the original names, such as ILSVRC2012_val_00000293.JPEG."


class _Annotations(Benchmark):
    """The annotations, which are found and downloaded as a data set is, and never scored."""

    name = "imagenet-x"

    def _whole_manifest(self) -> Manifest:
        return read_manifest(self.name)


IMAGENET_X: Benchmark = _Annotations(source=Source())


def is_imagenet_x(name: str) -> bool:
    """Return whether the user means ImageNet-X."""
    return loosely(name) == loosely(IMAGENET_X.name)


def with_factors(val: ImageIndex, root: Path | None) -> ImageIndex:
    """Return val's index with each image's factor as its group. Images without an annotation have none."""
    annotations, numbers = _read(*_files(root)), [val_number(image) for image in val.ids]
    if None in numbers or len(set(numbers)) < len(numbers):
        raise BenchbenchError(f"ImageNet-X goes by file name, and {val.where} has others. {_ORIGINAL_NAMES}")
    labels, factors = zip(*(annotations.get(number, (-1, None)) for number in numbers), strict=True)
    if not (annotated := sum(map(bool, factors))):
        raise BenchbenchError(f"ImageNet-X annotates none of the images in {val.where}. Give more of val.")
    if 2 * (agreeing := int((val.labels == labels).sum())) < annotated:
        raise BenchbenchError(
            f"By file name, ImageNet-X confirms only {agreeing:,} of {counted(annotated, 'label')} in "
            f"{val.where}. Its files were numbered anew, or their labels are wrong. {_ORIGINAL_NAMES}"
        )
    return replace(val, groups=list(factors), grouping=Grouping(columns=[IMAGENET_X.name]))


def _files(root: Path | None) -> list[Path]:
    """Return the annotations and the list of prototypes, after checking that they are the official files."""
    from benchbench._data.download import difference_from_official, how_to_get

    found, archives = root and find_under(root, IMAGENET_X), IMAGENET_X.manifest.archives
    files = [found.path / archive.file for archive in archives] if found else []
    if not (files and all(map(Path.is_file, files))):
        raise BenchbenchError(
            f"ImageNet-X's annotations ({IMAGENET_X.manifest.terms}) are not in "
            f"{root or 'a data root'}. {how_to_get(IMAGENET_X)}. Give it and this command the same "
            f"{option('data_root')}, or set {ROOT_VARIABLE}."
        )
    for file, archive in zip(files, archives, strict=True):
        if difference := difference_from_official(file, archive):
            raise BenchbenchError(
                f"{file} is not the official file: {difference}. Move it away. {how_to_get(IMAGENET_X)}."
            )
    return files


def _read(annotations: Path, prototypes: Path) -> dict[int | None, tuple[int, str]]:
    """Return the label and factor of each val number, without the prototypes that others were held to."""
    import pyarrow as pa
    from pyarrow import json

    table = json.read_json(annotations)
    names = [
        field.name for field in table.schema if pa.types.is_integer(field.type) and field.name != "class"
    ]
    flags = np.stack([*(table[name].to_numpy() for name in names), np.full(len(table), 0.5)])
    factors = np.array([*names, "no factor"])[flags.argmax(0)].tolist()
    left_out = set(map(val_number, prototypes.read_text().split()))
    rows = zip(
        map(val_number, table["file_name"].to_pylist()), table["class"].to_pylist(), factors, strict=True
    )
    return {number: (label, factor) for number, label, factor in rows if number not in left_out}
