"""Counts and names of the files that lie among a set's images and are not scored."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from itertools import accumulate

from benchbench._benchmarks.base import Benchmark
from benchbench._data.containers.base import is_annotation, is_image, is_packed, joined, sample_key
from benchbench._data.listing.layout import FolderLayout, select_split
from benchbench._results.schema import LeftOut, Reason

FEW_IMAGES = 16
"""Up to this many pictures beside an archive are illustrations, not a set."""


_ILLUSTRATION = re.compile(r"(preview|cover|folder|thumbnail|logo|banner|teaser)\.[a-z]+", re.IGNORECASE)
_OTHER_PICTURE = re.compile(
    r"\.(dcm|dicom|nii(\.gz)?|raw|dng|cr[23]|nef|arw|orf|raf|rw2|pef|exr|hdr|psd|dds|fits?|svs|jxr)$",
    re.IGNORECASE,
)
_WEIGHTS_OR_LABELS = re.compile(
    r"\.(pt|pt2|pth|ckpt|safetensors|onnx)$|(label|class).*\.(mat|np[yz]|pkl)$", re.IGNORECASE
)
_DOWNLOAD_SUFFIX = re.compile(r"\.(part|crdownload|incomplete)$")


def records(files_by_reason: Mapping[str, Collection[str]]) -> list[LeftOut]:
    """Return a record for each reason that has files, in an order that every container gives alike."""
    return [LeftOut.of(files, str(reason)) for reason, files in sorted(files_by_reason.items()) if files]


class LeftOutFiles:
    """A collector of the files that a listing does not score.

    Add files in any order, fill `image_folders`, and then call `records`. Folders are relative to the set.
    """

    def __init__(self, benchmark: Benchmark, layout: FolderLayout, roots: set[str]) -> None:
        """Take as `roots` the folders that hold the set's class folders or conditions."""
        self._benchmark, self._layout, self._roots = benchmark, layout, roots
        self._files: dict[str, list[str]] = defaultdict(list)
        self._others: list[tuple[str, str, Reason]] = []
        self.image_folders: set[str] = set()
        """The folders that hold scored images."""

    def add_stray(self, folder: str, name: str) -> None:
        """Add an image that has no label, unless it is named as an illustration of the set."""
        if not _ILLUSTRATION.fullmatch(name):
            self._files[Reason.STRAY].append(joined(folder, name))

    def add_without_condition(self, paths: Iterable[str]) -> None:
        """Add images whose folders are no condition of a corruption set."""
        self._files[Reason.NO_CONDITION] += (
            path for path in paths if not _ILLUSTRATION.fullmatch(path.rpartition("/")[2])
        )

    def add_special(self, folder: str, name: str) -> None:
        """Add a pipe, socket or device."""
        if not is_annotation(name):
            self._others.append((folder, name, Reason.SPECIAL))

    def add_other(self, folder: str, name: str, *, is_link: bool) -> None:
        """Add a file that is not named as an image."""
        if is_annotation(name):
            return
        reason = Reason.UNFINISHED if _DOWNLOAD_SUFFIX.search(name) else Reason.NO_IMAGE_FORMAT
        reason = Reason.NESTED if is_packed(name) else reason
        self._others.append((folder, name, Reason.BROKEN_LINK if is_link else reason))

    def records(self, scored_samples: Iterable[int]) -> list[LeftOut]:
        """Return the omissions. `scored_samples` are the hashes of the scored images' sample keys."""
        is_in_class = cache(self._is_in_class)
        others = [
            (folder, name, reason)
            for folder, name, reason in self._others
            if is_in_class(folder) or self._may_hold_images(folder, name, reason)
        ]
        # 1.npy or 1.cr2 beside 1.jpg is about that image, or another form of it.
        samples = [hash(sample_key(folder, name)) if "." in name else None for folder, name, _ in others]
        companions = set(samples).intersection(scored_samples) if others else set()
        files = defaultdict(list, {reason: list(paths) for reason, paths in self._files.items()})
        for (folder, name, reason), sample in zip(others, samples, strict=True):
            if reason is not Reason.NO_IMAGE_FORMAT or sample not in companions:
                files[reason].append(joined(folder, name))
        return records(files)

    def _is_in_class(self, folder: str) -> bool:
        """Return whether the folder is one of the set's class folders, or lies in one."""
        parsed = self._layout.parse(folder)
        if parsed.class_name and parsed.root in self._roots and self._layout.condition(parsed):
            return True
        return any(
            above in self.image_folders and self._layout.parse(above).class_name
            for above in accumulate(folder.split("/"), joined)
        )

    def _may_hold_images(self, folder: str, name: str, reason: Reason) -> bool:
        """Return whether a file outside the class folders may be, or hold, an image of the set."""
        if folder in self.image_folders:
            return not _WEIGHTS_OR_LABELS.search(name)
        name = _DOWNLOAD_SUFFIX.sub("", name)
        if reason is not Reason.BROKEN_LINK and not (
            is_packed(name) or is_image(name) or _OTHER_PICTURE.search(name)
        ):
            return False
        # An archive or a link stands for a folder, so its own name may say that it is another split.
        path = joined(folder, name) if reason is Reason.BROKEN_LINK or is_packed(name) else folder
        return path in select_split(self._benchmark, {path, *self._roots}, path)
