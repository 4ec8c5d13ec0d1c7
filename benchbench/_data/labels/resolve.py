"""A set's classes and the meaning of its labels, decided once for the whole set.

`LabelSources` finds an image's label as it is written, and `Labeller` turns that into a class.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark, val_number
from benchbench._benchmarks.own_tests import OWN_CORRUPTION_SET, Shift
from benchbench._benchmarks.registry import find_data_set
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, doubt
from benchbench._core.text import composed, loosely, some_of
from benchbench._core.user_files.text import is_wnid, leading_wnid, whole_number
from benchbench._data.containers.base import joined
from benchbench._data.labels.devkit import find_val_labels, read_labels
from benchbench._data.labels.label_files import LabelFile
from benchbench._data.labels.numbering import LabelNumbers, Origin, infer_numbering, numberings
from benchbench._data.listing.layout import ImageGroup, ParsedFolder, split_named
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


@dataclass
class LabelSources:
    """The places where an image's class may be written. A wnid takes priority over a number."""

    is_imagenet: bool
    file: LabelFile = field(default_factory=LabelFile)
    """The label file, which is empty unless one is in use."""
    top: str = ""
    """The path of the set, whose last folders a label file may give."""

    def label_of(self, parsed: ParsedFolder, name: str, stated: str | None) -> RawLabel | None:
        """Return an image's raw label, or None. `stated` is what its label column or sidecar says."""
        if self.is_imagenet:
            if parsed.class_name and is_wnid(parsed.class_name):
                return RawLabel(parsed.class_name, "folder names")
            if suffix := _WNID_SUFFIX.search(name):
                return RawLabel(suffix[1], "folder names")
        if stated is not None:
            return RawLabel(stated, "label column")
        if parsed.class_name:
            return RawLabel(parsed.class_name, "folder names")
        if self.file.labels and (key := self.file.entry_of(joined(self.top, parsed.flat_folder), name)):
            folder = parsed.storage if self.file.needs_folder(key) else ""
            return RawLabel(self.file.labels[key], "label file", folder)
        # This comes last, because some sets keep the names that their images had in another class.
        if not self.file.labels and (prefix := _WNID_PREFIX.match(name)):
            return RawLabel(prefix[0], "file names")
        return None


class Labeller:
    """A converter from raw labels to image ids and class indices."""

    def __init__(
        self,
        benchmark: Benchmark,
        where: str,
        sources: LabelSources,
        kinds: dict[Origin, Numbering],
        class_roots: set[str],
    ) -> None:
        """Take each source's numbering as `kinds`, and the parents of class folders as `class_roots`."""
        self.benchmark = benchmark
        self.sources = sources
        self._where = where
        self._kinds = kinds
        self._class_roots = class_roots
        self._tables = numberings(benchmark) if kinds else {}
        shown = set(benchmark.shown_classes)
        self._positions = {name: index for index, name in enumerate(benchmark.classes) if name in shown}
        self._alike: dict[str, list[str]] = {}
        for name in self._positions:
            self._alike.setdefault(loosely(name), []).append(name)
        self._classes: dict[RawLabel, str] = {}
        self._unscored = set(map(loosely, benchmark.manifest.unscored_classes))

    def is_unscored(self, raw: RawLabel) -> bool:
        """Return whether a label is of a class that the release has and the benchmark does not."""
        return bool(self._unscored) and loosely(raw.text) in self._unscored

    def identify(self, raw: RawLabel, name: str) -> tuple[str, int]:
        """Return an image's id, which is CLASS/NAME, and the index of its class."""
        if (class_name := self._classes.get(raw)) is None:
            class_name = self._classes[raw] = self._class_behind(raw, name)
        if self.sources.is_imagenet and (suffix := _WNID_SUFFIX.search(name)):
            if suffix[1] != class_name:
                raise BenchbenchError(
                    f"{name} lies in the folder {class_name} of {self._where}, and its name gives another "
                    "class. Sort the images again."
                )
            name = name.replace(suffix[0], "")
        if raw.folder:
            name = joined(raw.folder, name).replace("/", "_")
        self.benchmark.check_name(image := f"{class_name}/{composed(name)}")
        return image, self._positions[class_name]

    def _class_behind(self, raw: RawLabel, name: str) -> str:
        benchmark, text = self.benchmark, composed(raw.text)
        where = self.sources.file.path if raw.origin == "label file" else self._where
        if (number := whole_number(text)) is not None:
            if raw.origin not in self._kinds:
                raise BenchbenchError(
                    f"The numbering of {where} is ambiguous: only some labels are numbers, such as {text} "
                    f"for {name}. Say what they mean with --numbering {benchmark.name}=KIND."
                )
            kind = self._kinds[raw.origin]
            if kind == "name" and text in self._positions:
                return text
            if number not in self._tables[kind]:
                raise BenchbenchError(
                    f"{name} has the label {text} in the {raw.origin} of {where}, which is not a class of "
                    f"{benchmark.name} in the {kind} numbering. Check the set and --numbering."
                )
            return self._tables[kind][number]
        for exact in (text, leading_wnid(text), benchmark.clean_manifest.class_aliases.get(text)):
            if exact in self._positions:
                return exact
        alike = self._alike.get(loosely(text), [])
        if len(alike) != 1:
            owner = benchmark.clean if benchmark.is_custom else benchmark.manifest.title
            is_description = benchmark.is_imagenet and raw.origin == "label column" and not is_wnid(text)
            raise BenchbenchError(
                f"{where} has a class that is not among the {len(self._positions)} of "
                f"{owner}: {text or '(blank)'}, for {name}. Its classes are "
                f"{some_of(self._positions, 3)}. Check that this is the right "
                f"set{' and --classes' if benchmark.own_classes else ''}, or correct the {raw.origin}."
                + (_DESCRIPTIONS if is_description else "")
            )
        return alike[0]

    def check_stray(self, parsed: ParsedFolder, name: str, path: str) -> None:
        """Raise for an image without a label, unless it is clearly not part of the set."""
        parent, _, folder = parsed.root.rpartition("/")
        is_val = self.benchmark.shows_val_images and val_number(name) is not None
        if parsed.extra_folder or (not parsed.corruption and folder and parent in self._class_roots):
            kind = "named by wnid" if self.benchmark.is_imagenet else f"a class of {self.benchmark.name}"
            raise BenchbenchError(
                f"{path} lies in a folder that is not {kind}: {parsed.extra_folder or folder}. Labels come "
                "from those names, so rename it or move it away."
            )
        if self.sources.file.labels and (is_val or not self.benchmark.shows_val_images):
            raise BenchbenchError(
                f"{self.sources.file.path} has no label for {path}. Add its line, or move the image away."
            )
        if not self.sources.file.labels and (is_val or not self._class_roots):
            example = self.benchmark.shown_classes[0] if self.benchmark.shown_classes else "cat"
            raise BenchbenchError(
                f"{path} has no label: no class folders hold it. Give --labels FILE"
                f"{' (the devkit, the Kaggle CSV or a list)' if is_val else ''}, or sort the images into "
                f"folders with names like {example}."
            )


def nested_folder_error(parsed: ParsedFolder, path: str) -> BenchbenchError:
    """Return the error for an image that lies in a folder inside a class folder."""
    return BenchbenchError(
        f"The class folder {parsed.class_name} holds another folder, {parsed.extra_folder} ({path}). "
        "Put images directly in their class folder."
    )


_ORIGINS: tuple[Origin, ...] = ("folder names", "label column", "label file")


def find_label_sources(
    benchmark: Benchmark, data: Path, groups: list[ImageGroup], given: LabelSources, options: DataOptions
) -> LabelSources:
    """Return a set's label sources. They include a label file only if some images need it."""
    sources = LabelSources(benchmark.is_imagenet)
    flat = [group for group in groups if not group.parsed.class_name]
    bare = [
        name
        for group in flat
        for name, raw in _raw_labels(group, sources)
        if not raw or raw.origin == "file names"
    ]
    has_val_names = benchmark.shows_val_images and any(val_number(name) is not None for name in bare)
    file = options.labels or (find_val_labels(data) if has_val_names else None)
    if not (bare and (has_val_names or len(flat) == len(groups))):
        return sources
    if given.file.labels or given.file.split_table:
        return given
    return replace(given, file=read_labels(file, (), benchmark)) if file else sources


def _raw_labels(group: ImageGroup, sources: LabelSources) -> Iterator[tuple[str, RawLabel | None]]:
    for name, label in zip(group.names, group.labels, strict=True):
        yield name, sources.label_of(group.parsed, name, label)


def is_labelled(group: ImageGroup, sources: LabelSources) -> bool:
    """Return whether any image in the group has a label."""
    return bool(group.parsed.class_name) or any(raw for _, raw in _raw_labels(group, sources))


def stated_numbering(benchmark: Benchmark, options: DataOptions) -> Numbering | None:
    """Return the numbering that --numbering gives for this set, if any."""
    stated = {
        name if name in (*options.own_names, OWN_CORRUPTION_SET) else find_data_set(name).name: kind
        for name, kind in options.numbering or ()
    }
    is_given_as_clean = isinstance(benchmark, Shift) and not benchmark.has_clean_set
    return stated.get(benchmark.name) or (stated.get(benchmark.clean) if is_given_as_clean else None)


def with_own_classes(
    benchmark: Benchmark, where: str, groups: list[ImageGroup], sources: LabelSources
) -> Benchmark:
    """Return a custom set with the classes that its data shows, for when --classes is not given."""
    way_out = "Give --classes FILE, with the classes in the order of the model's outputs."
    recorded = {tuple(map(composed, group.part.container.class_names)) for group in groups}
    if len(recorded) > 1 or len(set(classes := recorded.pop())) < len(classes):
        raise BenchbenchError(f"The files of {where} record different or repeated classes. {way_out}")
    classes = classes or tuple(map(composed, sources.file.classes))
    found = {raw for group in groups for _, raw in _raw_labels(group, sources) if raw}
    _check_labels_exist(where, groups, sources, found)
    if not classes:
        _check_class_names(where, found, way_out)
    if not classes and all(raw.origin != "folder names" and raw.text.isdecimal() for raw in found):
        classes = tuple(sorted({str(int(raw.text)) for raw in found}, key=int))
        if classes != tuple(map(str, range(len(classes)))):
            raise BenchbenchError(
                f"The classes of {where} are ambiguous: its labels are {some_of(classes)}. {way_out}"
            )
    elif not classes:
        classes = tuple(sorted({composed(raw.text) for raw in found}))
        if all(name.isdecimal() for name in classes) and list(classes) != sorted(classes, key=int):
            raise BenchbenchError(
                f"The class order of {where} is ambiguous: as text, its folders sort as {some_of(classes)}. "
                f"{way_out}"
            )
    if len(classes) < 2:
        raise BenchbenchError(
            f"{where} has fewer than two classes. Name the folder that holds one folder per class, or give "
            "--labels."
        )
    return replace(benchmark, own_classes=classes)


def _check_labels_exist(
    where: str, groups: list[ImageGroup], sources: LabelSources, found: set[RawLabel]
) -> None:
    if sources.file.labels and not found:
        raise BenchbenchError(
            f"{sources.file.path} has no label for {groups[0].locate()}, or for any other image to score. "
            "Give the labels of these images, or name the folder that this file is for."
        )
    if any(not raw.text for raw in found):
        name, blank = next(
            (name, raw)
            for group in groups
            for name, raw in _raw_labels(group, sources)
            if raw and not raw.text
        )
        raise BenchbenchError(
            f"{name or 'A row'} of {where} has an empty label in the {blank.origin}. Fill it in."
        )


def _check_class_names(where: str, found: set[RawLabel], way_out: str) -> None:
    """Refuse names that would become classes, though they are splits or two spellings of one."""
    if found and all(raw.origin == "folder names" and split_named(raw.text) for raw in found):
        raise BenchbenchError(
            f"The folders in {where} ({some_of(sorted(raw.text for raw in found))}) are splits, not "
            "classes, and their images have no labels. Give --labels FILE, or sort each split into class "
            "folders. If they really are the classes, list them in --classes FILE."
        )
    if alike := _spelt_alike({composed(raw.text) for raw in found if raw.origin != "folder names"}):
        raise BenchbenchError(
            f"The classes of {where} are ambiguous: its labels {' and '.join(alike)} differ only in letter "
            f"case or spacing. {way_out} List one spelling to merge them, or each to keep them apart."
        )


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
    return [doubt("labels", f"{text} If that is right, pass --classes to confirm.") for text in warnings]


def make_labeller(
    benchmark: Benchmark, where: str, groups: list[ImageGroup], sources: LabelSources, options: DataOptions
) -> tuple[Labeller, list[str]]:
    """Return the set's labeller, and the assumptions that it makes about label numbers."""
    kinds: dict[Origin, Numbering] = {}
    assumptions = []
    if stated := stated_numbering(benchmark, options):
        if stated not in numberings(benchmark):
            raise BenchbenchError(
                f"{benchmark.name} has no {stated} numbering. Give --numbering one of "
                f"{', '.join(numberings(benchmark))}."
            )
        kinds = dict.fromkeys(_ORIGINS, stated)
    elif any(group.part.container.class_names for group in groups) and "name" in numberings(benchmark):
        # The table has already turned its numbers into these names.
        kinds = dict.fromkeys(_ORIGINS, "name")
    else:
        for observed in _label_numbers(where, groups, sources):
            kinds[observed.origin], assumption = infer_numbering(benchmark, observed)
            assumptions += [assumption] if assumption else []
        if "label column" in kinds and any(group.part.container.has_unknown_names for group in groups):
            assumptions.append(
                f"The class names that the table records are not those of {benchmark.manifest.title}, so "
                f"nothing confirms its label numbers. Pass --numbering {benchmark.name}="
                f"{kinds['label column']} to confirm them."
            )
    class_roots = {group.parsed.root for group in groups if group.parsed.class_name}
    return Labeller(benchmark, where, sources, kinds, class_roots), assumptions


def _label_numbers(where: str, groups: list[ImageGroup], sources: LabelSources) -> list[LabelNumbers]:
    found = {
        origin: LabelNumbers(origin, sources.file.path if origin == "label file" else where)
        for origin in _ORIGINS
    }
    # The whole file counts, because its first lines show the numbering even if their images are absent.
    for key, text in sources.file.labels.items():
        if (number := whole_number(text)) is not None:
            found["label file"].add(number, val_number(key))
    for group in groups:
        if sources.is_imagenet and is_wnid(group.parsed.class_name or ""):
            continue
        for name, raw in _raw_labels(group, sources):
            if raw and (number := whole_number(raw.text)) is not None:
                found[raw.origin].add(number, val_number(name))
    return [observed for observed in found.values() if observed.numbers]
