"""Listing one folder of wnid folders."""

import re
import sys
import unicodedata
from pathlib import Path

import numpy as np

from benchbench._benchmarks.table import Benchmark
from benchbench._data.entries import read_entries
from benchbench._data.source import FolderSource, ImageList
from benchbench._errors import BenchbenchError, log
from benchbench._manifests import imagenet_indices
from benchbench._text import counted, printable, some_of

_WNID = re.compile(r"n\d{8}", re.IGNORECASE)


def is_wnid(name: str) -> bool:
    return bool(_WNID.fullmatch(name))


class ClassFolders:
    """Lists the conditions of one benchmark, keeping one copy of what they have in common."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._benchmark = benchmark
        self._lists: dict[tuple[str, ...], ImageList] = {}

    def source(self, folder: Path) -> FolderSource | None:
        """None when there is no image in it."""
        entries = read_entries(folder)
        if entries.images and not entries.folders:
            raise BenchbenchError(
                f"{folder} holds images but no class folders, so they have no labels. "
                "Sort them into folders named by wnid, such as n01440764."
            )
        if entries.images:
            log.warning(
                "Ignoring %s outside any class folder in %s.", counted(len(entries.images), "image"), folder
            )
        if broken := [name for name in entries.files if is_wnid(name)]:
            raise BenchbenchError(
                f"{folder / broken[0]} is a file or a broken link, not a class folder. Mend it."
            )
        self._check_classes(folder, entries.folders)

        files = tuple(file for wnid in entries.folders for file in _files_of_class(folder, wnid))
        if not files:
            return None
        if files not in self._lists:
            self._lists[files] = self._image_list(folder, files)
        return FolderSource(folder, self._lists[files])

    def _check_classes(self, folder: Path, names: list[str]) -> None:
        manifest = self._benchmark.manifest
        if odd := [name for name in names if not is_wnid(name)]:
            raise BenchbenchError(
                f"{folder} has folders that are not named by wnid: {some_of(odd)}. Labels come from those "
                "names, so point at the folder that holds only n01440764 and the like, or move these away."
            )
        official = set(manifest.classes)
        if foreign := [name for name in names if name.lower() not in official]:
            raise BenchbenchError(
                f"{folder} has classes that are not among the {len(official)} of {manifest.title}: "
                f"{some_of(foreign)}. Check that this is the right set, or move them away."
            )

    def _image_list(self, folder: Path, files: tuple[str, ...]) -> ImageList:
        manifest = self._benchmark.manifest
        if len(files) > manifest.images:
            raise BenchbenchError(
                f"{folder} holds {len(files):,} images, and {manifest.title} has only {manifest.images:,}. "
                "Check that this is the right set, not the training split, and that nothing was copied twice."
            )
        listed = sorted((_image_id(file), file) for file in files)
        file_of_source: dict[str, str] = {}
        for image, file in listed:
            if (twin := file_of_source.setdefault(self._benchmark.source_of(image), file)) != file:
                raise BenchbenchError(
                    f"{twin} and {file} in {folder} are copies of one image, which would count twice. "
                    "Remove one."
                )
        indices = imagenet_indices()
        return ImageList(
            ids=[image for image, _ in listed],
            files=[file for _, file in listed],
            labels=np.array([indices[image.partition("/")[0]] for image, _ in listed], dtype=np.int32),
        )


def _files_of_class(folder: Path, wnid: str) -> list[str]:
    entries = read_entries(folder / wnid)
    if entries.folders:
        raise BenchbenchError(
            f"The class folder {folder / wnid} holds another folder, {entries.folders[0]}. "
            "Put images directly in their class folder."
        )
    return [sys.intern(f"{wnid}/{name}") for name in entries.images]


def _image_id(file: str) -> str:
    """The same on every file system: macOS stores accents decomposed."""
    wnid, _, name = file.partition("/")
    return sys.intern(f"{wnid.lower()}/{printable(unicodedata.normalize('NFC', name))}")
