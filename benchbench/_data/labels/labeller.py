"""Each image's class, and the classes of a custom set.

`label_of` finds an image's label as it is written, and a `Labeller` turns that into a class.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.source import val_number
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, assumption, doubt
from benchbench._core.text import composed, loosely, some_of
from benchbench._data.containers.base import joined
from benchbench._data.labels.class_names import is_wnid, leading_wnid, whole_number
from benchbench._data.labels.label_file import LabelFile
from benchbench._data.labels.numbering import (
    LabelNumbers,
    Origin,
    infer_numbering,
    numberings,
    stated_numbering,
)
from benchbench._data.layout import ImageGroup, ParsedFolder
from benchbench._data.splits import split_named
from benchbench._options import DataOptions, Numbering

# The Hub's copy of val appends each image's class to its name.
_WNID_SUFFIX = re.compile(r"_(n[0-9]{8})(?=\.[A-Za-z][A-Za-z0-9]*$)")
_WNID_PREFIX = re.compile(r"n[0-9]{8}(?![0-9A-Za-z])")
_DESCRIPTIONS = (
    " Descriptions are not unique, so they serve only where a table records all of them in the order of the "
    "sorted wnids. Add a column named wnid."
)


class RawLabel(NamedTuple):
    """The text that labels an image, and where it was found."""

    text: str
    origin: Origin
    folder: str = ""
    """The storage folder, where only that tells the image from others of its name."""


def label_of(
    benchmark: Benchmark, file: LabelFile, parsed: ParsedFolder, name: str, stated: str | None
) -> RawLabel | None:
    """Return an image's label as written, or None. `stated` is what its label column or sidecar says."""
    if is_wnid_folder(benchmark, parsed):
        return RawLabel(str(parsed.class_name), "folder names")
    if wnid := _wnid_suffix(benchmark, name):
        return RawLabel(wnid, "folder names")
    if stated is not None:
        return RawLabel(stated, "label column")
    if parsed.class_name:
        return RawLabel(parsed.class_name, "folder names")
    if file.labels and (key := file.entry_of(parsed.flat_folder, name)):
        return RawLabel(file.labels[key], "label file", parsed.storage if file.needs_folder(key) else "")
    # This comes last, because some sets keep the names that their images had in another class.
    if not file.labels and (prefix := _WNID_PREFIX.match(name)):
        return RawLabel(prefix[0], "file names")
    return None


def is_wnid_folder(benchmark: Benchmark, parsed: ParsedFolder) -> bool:
    """Return whether a folder is named for an ImageNet class, which outranks any other label."""
    return benchmark.class_map.is_imagenet and is_wnid(parsed.class_name or "")


def _wnid_suffix(benchmark: Benchmark, name: str) -> str | None:
    return found[1] if benchmark.class_map.is_imagenet and (found := _WNID_SUFFIX.search(name)) else None


def raw_labels(
    benchmark: Benchmark, file: LabelFile, groups: Iterable[ImageGroup]
) -> Iterator[tuple[str, RawLabel | None]]:
    """Yield the name and label of each image."""
    for group in groups:
        for name, stated in zip(group.names, group.labels, strict=True):
            yield name, label_of(benchmark, file, group.parsed, name, stated)


class NeedsLabels(BenchbenchError):
    """The error for images that have no labels, which a label file would give them."""


class Labeller:
    """A converter from labels as written to image ids and class indices, for one whole set."""

    def __init__(
        self,
        benchmark: Benchmark,
        where: str,
        file: LabelFile,
        groups: list[ImageGroup],
        options: DataOptions,
    ) -> None:
        """Decide what the label numbers of these groups mean, if they have any."""
        self.benchmark, self.file, self._where = benchmark, file, where
        self.assumptions: list[Notice] = []
        self._kinds = self._numbering_by_origin(groups, options)
        self._tables = numberings(benchmark) if self._kinds else {}
        self._class_roots = {group.parsed.root for group in groups if group.parsed.class_name}
        self._map, shown = benchmark.class_map, set(benchmark.class_map.shown)
        self._positions = {name: index for index, name in enumerate(self._map.labels) if name in shown}
        self._alike: dict[str, list[str]] = {}
        for name in self._positions:
            self._alike.setdefault(loosely(name), []).append(name)
        self._classes: dict[RawLabel, str] = {}
        self._unscored = set(map(loosely, benchmark.manifest.unscored_classes))

    def _numbering_by_origin(self, groups: list[ImageGroup], options: DataOptions) -> dict[Origin, Numbering]:
        benchmark, containers = self.benchmark, {group.part.container for group in groups}
        if options.numbering and (stated := stated_numbering(benchmark, options)):
            return dict.fromkeys(get_args(Origin), stated)
        if any(container.class_names for container in containers) and "name" in numberings(benchmark):
            # The table has already turned its numbers into these names.
            return dict.fromkeys(get_args(Origin), "name")
        kinds: dict[Origin, Numbering] = {}
        for observed in self._label_numbers(groups):
            kinds[observed.origin], assumed = infer_numbering(benchmark, observed)
            self.assumptions += [assumption(assumed)] if assumed else []
        if "label column" in kinds and any(container.has_unknown_names for container in containers):
            self.assumptions.append(
                assumption(
                    f"The class names that the table records are not those of {benchmark.manifest.title}, so "
                    f"nothing confirms its label numbers. Pass "
                    f"{option('numbering', {benchmark.name: kinds['label column']})} to confirm them."
                )
            )
        return kinds

    def _label_numbers(self, groups: list[ImageGroup]) -> list[LabelNumbers]:
        found = {origin: LabelNumbers(origin, self._place_of(origin)) for origin in get_args(Origin)}
        # The whole file counts, because its first lines show the numbering even if their images are absent.
        for key, text in self.file.labels.items():
            if (number := whole_number(text)) is not None:
                found["label file"].add(number, val_number(key))
        groups = [group for group in groups if not is_wnid_folder(self.benchmark, group.parsed)]
        for name, raw in raw_labels(self.benchmark, self.file, groups):
            if raw and (number := whole_number(raw.text)) is not None:
                found[raw.origin].add(number, val_number(name))
        return [observed for observed in found.values() if observed.numbers]

    def _place_of(self, origin: Origin) -> str:
        return self.file.path if origin == "label file" else self._where

    def is_unscored(self, raw: RawLabel) -> bool:
        """Return whether a label is of a class that the release has and the benchmark does not."""
        return bool(self._unscored) and loosely(raw.text) in self._unscored

    def identify(self, raw: RawLabel, name: str) -> tuple[str, int]:
        """Return an image's id, which is CLASS/NAME, and the index of its class."""
        if (class_name := self._classes.get(raw)) is None:
            class_name = self._classes[raw] = self._class_behind(raw, name)
        if wnid := _wnid_suffix(self.benchmark, name):
            if wnid != class_name:
                raise BenchbenchError(
                    f"{name} lies in the folder {class_name} of {self._where}, and its name gives another "
                    "class. Sort the images again."
                )
            name = name.replace(f"_{wnid}", "")
        if raw.folder:
            name = joined(raw.folder, name).replace("/", "_")
        self.benchmark.scorer.check_name(image := f"{class_name}/{composed(name)}", self._map.labels)
        return image, self._positions[class_name]

    def _class_behind(self, raw: RawLabel, name: str) -> str:
        benchmark, text, where = self.benchmark, composed(raw.text), self._place_of(raw.origin)
        if (number := whole_number(raw.text)) is not None:
            kind = self._kinds[raw.origin]
            if kind == "name" and text in self._positions:
                return text
            if number not in self._tables[kind]:
                raise BenchbenchError(
                    f"{name} has the label {text} in the {raw.origin} of {where}, which is not a class of "
                    f"{benchmark.name} in the {kind} numbering. Check the set and {option('numbering')}."
                )
            return self._tables[kind][number]
        for exact in (text, leading_wnid(text), self._map.clean_manifest.class_aliases.get(text)):
            if exact in self._positions:
                return exact
        alike = self._alike.get(loosely(text), [])
        if len(alike) != 1:
            owner = benchmark.clean if benchmark.source.is_custom else benchmark.manifest.title
            also = f" and {option('classes')}" if benchmark.source.own_classes else ""
            is_description = self._map.is_imagenet and raw.origin == "label column" and not is_wnid(text)
            raise BenchbenchError(
                f"{where} has a class that is not among the {len(self._positions)} of {owner}: "
                f"{text or '(blank)'}, for {name}. Its classes are {some_of(self._positions, 3)}. Check "
                f"that this is the right set{also}, or correct the {raw.origin}."
                + (_DESCRIPTIONS if is_description else "")
            )
        return alike[0]

    def check_stray(self, parsed: ParsedFolder, name: str, path: str) -> None:
        """Raise for an image without a label, unless it is clearly not part of the set."""
        benchmark, (parent, _, folder) = self.benchmark, parsed.root.rpartition("/")
        needs_val_name = benchmark.source.shows_val_images
        is_val = needs_val_name and val_number(name) is not None
        if parsed.extra_folder or (not parsed.corruption and folder and parent in self._class_roots):
            kind = "named by wnid" if self._map.is_imagenet else f"a class of {benchmark.name}"
            raise BenchbenchError(
                f"{path} lies in a folder that is not {kind}: {parsed.extra_folder or folder}. Labels come "
                "from those names, so rename it or move it away."
            )
        if self.file.labels and (is_val or not needs_val_name):
            raise BenchbenchError(
                f"{self.file.path} has no label for {path}. Add its line, or move the image away."
            )
        if not self.file.labels and (is_val or not self._class_roots):
            example = self._map.shown[0] if self._map.shown else "cat"
            raise NeedsLabels(
                f"{path} has no label: no class folders hold it. Give {option('labels', 'FILE')}"
                f"{' (the devkit, the Kaggle CSV or a list)' if is_val else ''}, or sort the images into "
                f"folders with names like {example}."
            )


def with_own_classes(
    benchmark: Benchmark, where: str, file: LabelFile, groups: list[ImageGroup]
) -> Benchmark:
    """Return a custom set with the classes that its data shows, for when --classes is not given."""
    recorded = {tuple(map(composed, group.part.container.class_names)) for group in groups}
    if len(recorded) > 1 or len(set(classes := recorded.pop())) < len(classes):
        raise BenchbenchError(f"The files of {where} record different or repeated classes. {_give_classes()}")
    found: set[RawLabel] = set()
    for name, raw in raw_labels(benchmark, file, groups):
        if raw and not raw.text:
            raise BenchbenchError(
                f"{name or 'A row'} of {where} has an empty label in the {raw.origin}. Fill it in."
            )
        found.update([raw] if raw else [])
    if file.labels and not found:
        raise BenchbenchError(
            f"{file.path} has no label for {groups[0].locate()}, or for any other image to score. "
            "Give the labels of these images, or name the folder that this file is for."
        )
    classes = classes or tuple(map(composed, file.classes)) or _sorted_classes(where, found)
    if len(classes) < 2:
        raise NeedsLabels(
            f"{where} has fewer than two classes. Name the folder that holds one folder per class, or give "
            f"{option('labels')}."
        )
    return benchmark.with_source(own_classes=classes)


def _sorted_classes(where: str, found: set[RawLabel]) -> tuple[str, ...]:
    """Return the labels in order, unless they are splits, two spellings of one class or unclear numbers."""
    names = tuple(sorted({composed(raw.text) for raw in found}))
    written = {composed(raw.text) for raw in found if raw.origin != "folder names"}
    if names and not written and all(map(split_named, names)):
        raise NeedsLabels(
            f"The folders in {where} ({some_of(names)}) are splits, not classes, and their images have no "
            f"labels. Give {option('labels', 'FILE')}, or sort each split into class folders. If they "
            f"really are the classes, list them in {option('classes', 'FILE')}."
        )
    if alike := _spelt_alike(written):
        raise BenchbenchError(
            f"The classes of {where} are ambiguous: its labels {' and '.join(alike)} differ only in letter "
            f"case or spacing. {_give_classes()} List one spelling to merge them, or each to keep them apart."
        )
    if not all(map(str.isdecimal, names)):
        return names
    if all(raw.origin != "folder names" for raw in found):
        numbers = sorted(set(map(int, names)))
        if numbers != list(range(len(numbers))):
            raise BenchbenchError(
                f"The classes of {where} are ambiguous: its labels are {some_of(numbers)}. {_give_classes()}"
            )
        return tuple(map(str, numbers))
    if list(names) != sorted(names, key=int):
        raise BenchbenchError(
            f"The class order of {where} is ambiguous: as text, its folders sort as {some_of(names)}. "
            f"{_give_classes()}"
        )
    return names


def _spelt_alike(names: Iterable[str]) -> list[str]:
    """Return the spellings of the first name that has several."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(names):
        # A minus sign is not a hyphen to ignore: -1 is not 1.
        spellings.setdefault(name if whole_number(name) is not None else loosely(name), []).append(name)
    return next((alike for alike in spellings.values() if len(alike) > 1), [])


def class_folder_doubts(groups: list[ImageGroup]) -> list[Notice]:
    """Return the signs that the folders which gave a custom set its classes are not all classes."""
    names = {name for group in groups if (name := group.parsed.class_name) and group.labels[0] is None}
    warnings = []
    if alike := _spelt_alike(names):
        warnings.append(f"The folders {' and '.join(alike)} count as different classes.")
    splits = sorted(name for name in names if split_named(name))
    if len(set(map(split_named, splits))) > 1 and not split_named(groups[0].parsed.root):
        warnings.append(f"The folders {some_of(splits)} count as classes, though they are named as splits.")
    return [
        doubt("labels", f"{text} If that is right, pass {option('classes')} to confirm.") for text in warnings
    ]


def _give_classes() -> str:
    return f"Give {option('classes', 'FILE')}, with the classes in the order of the model's outputs."
