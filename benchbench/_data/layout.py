"""The meaning of a data set's folder names, and its images grouped by folder.

A path is read as [root/][corruption/severity/][class/]. The root holds wrapper folders, whose names may tell
the set, its variant and its split.
"""

import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, groupby
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import composed, loosely, some_of
from benchbench._data.containers.base import SetPart, joined
from benchbench._data.labels.class_names import is_wnid, whole_number
from benchbench._data.splits import (
    is_own_clean_set,
    mixed_variants_error,
    select_split,
    set_named,
    split_named,
    variant_named,
)

IMAGE_FOLDER, MASK_FOLDER = "images", "masks"
"""Some sets put these folders inside each class folder."""

_SEVERITY = re.compile(r"(?:partial-)?(?:severity|sev|level)[-_ =]?([0-9]+)", re.IGNORECASE)
_STRENGTH = re.compile(r"[0-9]+\.[0-9]+")
_CONDITION = r"(?i)(?P<corruption>[^/]+)/(?:severity[-_ ]?)?(?P<severity>[1-9][0-9]?)"
_OWN_CONDITION = re.compile(f"{_CONDITION}/[^/]+(?:/{IMAGE_FOLDER})?$")
_OWN_CONDITION_OF_ROWS = re.compile(f"{_CONDITION}$")


class HoldsCorruptions(BenchbenchError):
    """The error for a set that was given as clean but is laid out as a corruption set."""


def severity_named(name: str) -> str:
    """Return a severity folder's name without a word before the number, as in severity_5."""
    return found[1] if (found := _SEVERITY.fullmatch(name)) else name


class ParsedFolder(NamedTuple):
    """A folder's path, split into its root, condition and class."""

    root: str
    """The wrapper folders above the class or corruption, which all images of one set share."""
    corruption: str | None = None
    level: str | None = None
    class_name: str | None = None
    extra_folder: str | None = None
    """A folder where none belongs: inside a class folder, or in place of one."""
    storage: str = ""
    """The folders below the root that say nothing, because a label file gives the classes."""

    @property
    def flat_folder(self) -> str:
        """The path of a folder that is neither a class nor a condition, or else ""."""
        return "" if self.class_name or self.corruption else joined(self.root, self.storage)

    @property
    def has_strength(self) -> bool:
        """Whether the severity folder is named by strength, such as 2.35."""
        return bool(_STRENGTH.fullmatch(self.level or ""))


class FolderLayout:
    """The parser of one benchmark's folder paths."""

    def __init__(self, benchmark: Benchmark, file_labels: Collection[str] | None = None) -> None:
        """Take as `file_labels` the labels of a label file that overrides the folders' names."""
        self._benchmark = benchmark
        self.has_class_folders = file_labels is None
        self._corruptions = {loosely(name): name for name in benchmark.manifest.corruptions}
        self._levels = {str(level): level for level in benchmark.manifest.severities}
        classes = benchmark.class_map
        names = (*classes.labels, *classes.clean_manifest.class_aliases, *(file_labels or ()))
        self._class_names = set(map(loosely, (*names, *benchmark.manifest.unscored_classes)))
        self._conditions = {(item.corruption, item.severity): item for item in benchmark.conditions}
        self.has_image_folders = False
        """Whether "images" is known to be a folder inside each class, in a set whose classes are unknown."""
        self.strengths: dict[str | None, list[str]] = {}
        """Each corruption's folders in order of severity, where they are named by strength."""
        self._condition_folder = cache(self._as_condition_folder)
        self._leaf = cache(lambda name: self._below([name]))

    def parse(self, folder: str) -> ParsedFolder:
        """Return the meaning of a folder, given its path relative to the set."""
        if self._corruptions:
            # Nearly every folder is CONDITION/CLASS, and both halves come again and again.
            above, _, name = folder.rpartition("/")
            if place := self._condition_folder(above):
                return ParsedFolder(*place, *self._leaf(name))
            return self._parse_corrupted(folder)
        parts = folder.split("/") if folder else []
        if len(parts) > 1 and self._is_inside_class(parts[-1]) and self._is_class(parts[-2]):
            return ParsedFolder("/".join(parts[:-2]), None, None, *self._below(parts[-2:]))
        if parts and self._is_class(parts[-1]):
            return ParsedFolder("/".join(parts[:-1]), class_name=composed(parts[-1]))
        if len(parts) > 1 and is_wnid(parts[-2]):
            return ParsedFolder("/".join(parts[:-2]), None, None, *self._below(parts[-2:]))
        if self.has_class_folders:
            return ParsedFolder(folder)
        depth = max((depth for depth, part in enumerate(parts, 1) if self._names_a_set(part)), default=0)
        return ParsedFolder("/".join(parts[:depth]), storage="/".join(parts[depth:]))

    def _parse_corrupted(self, folder: str) -> ParsedFolder:
        parts = folder.split("/")
        for index in reversed(range(len(parts) - 1)):
            if corruption := self._corruptions.get(loosely(parts[index])):
                level = severity_named(parts[index + 1])
                return ParsedFolder(
                    "/".join(parts[:index]), corruption, level, *self._below(parts[index + 2 :])
                )
        return ParsedFolder("/".join(parts[:-1]))

    def _as_condition_folder(self, folder: str) -> tuple[str, str, str | None] | None:
        """Return the root, corruption and level of a folder that ends with CORRUPTION/SEVERITY."""
        parsed = self._parse_corrupted(folder)
        is_deeper = (parsed.class_name, parsed.extra_folder) != (None, None)
        if not parsed.corruption or is_deeper or loosely(folder.rpartition("/")[2]) in self._corruptions:
            return None
        return parsed.root, parsed.corruption, parsed.level

    def condition(self, parsed: ParsedFolder) -> Condition | None:
        """Return the condition that a folder stands for, or None if the benchmark has no such one."""
        severity = self._levels.get(parsed.level or "")
        if self.strengths and parsed.level in (strengths := self.strengths.get(parsed.corruption, [])):
            severity = self._benchmark.manifest.severities[strengths.index(parsed.level)]
        return self._conditions.get((parsed.corruption, severity))

    def _below(self, parts: list[str]) -> tuple[str | None, str | None]:
        if parts and self._is_class(parts[0]):
            inner = parts[2:] if parts[1:] and parts[1].lower() == IMAGE_FOLDER else parts[1:]
            return composed(parts[0]), inner[0] if inner else None
        return None, parts[0] if parts else None

    def _is_inside_class(self, name: str) -> bool:
        is_usual = name.lower() in (IMAGE_FOLDER, MASK_FOLDER)
        return is_usual and (self.has_image_folders or not self._is_class(name))

    def _names_a_set(self, name: str) -> bool:
        is_telling = split_named(name) or set_named(name) or variant_named(self._benchmark, name)
        return bool(is_telling) and loosely(composed(name)) not in self._class_names

    def _is_class(self, name: str) -> bool:
        if self._benchmark.class_map.is_imagenet:
            return is_wnid(name) or (self.has_class_folders and whole_number(name) is not None)
        is_known = not self._class_names or loosely(composed(name)) in self._class_names
        return self.has_class_folders and (is_known or whole_number(name) is not None)


@dataclass(slots=True)
class ImageGroup:
    """The images in one folder of one container."""

    part: SetPart
    folder: str
    keys: "array[int]"
    names: list[str]
    labels: list[str | None]
    parsed: ParsedFolder = ParsedFolder("")  # noqa: RUF009 - it is a tuple

    def paths(self) -> list[str]:
        """Return the images' names relative to the set."""
        return [
            joined(self.folder, name or f"row {key}") for key, name in zip(self.keys, self.names, strict=True)
        ]

    def locate(self, position: int = 0) -> str:
        """Return where one of the images is, for messages."""
        return self.part.container.locate(self.keys[position])


def group_images(parts: list[SetPart]) -> list[ImageGroup]:
    """Return the images of all the parts, grouped by container and folder."""
    groups: list[ImageGroup] = []
    for part in parts:
        by_folder: dict[str, ImageGroup] = {}
        keys, folders, names, labels = part.container.image_columns()
        end = 0
        for folder, run in groupby(folders):
            start, end = end, end + len(list(run))
            if (group := by_folder.get(folder)) is None:
                path = joined(part.prefix, folder) if part.prefix else folder
                group = by_folder[folder] = ImageGroup(part, path, array("i"), [], [])
            group.keys.extend(keys[start:end])
            group.names += names[start:end]
            group.labels += labels[start:end]
        groups += by_folder.values()
        for key, name in part.container.other_files.items():
            if is_wnid(name):
                raise BenchbenchError(
                    f"{part.container.locate(key)} is a file or a broken link, not a class folder. Remove it."
                )
    return groups


def only_where(groups: list[ImageGroup], masks: Sequence[Sequence[bool]]) -> list[ImageGroup]:
    """Return the groups with only the images that their masks keep."""
    return [
        replace(
            group,
            keys=array("i", compress(group.keys, mask)),
            names=list(compress(group.names, mask)),
            labels=list(compress(group.labels, mask)),
        )
        for group, mask in zip(groups, masks, strict=True)
        if any(mask)
    ]


def own_conditions(groups: list[ImageGroup]) -> tuple[Condition, ...]:
    """Return the conditions of an own set whose folders are CORRUPTION/SEVERITY/CLASS, or else none."""
    found: dict[tuple[str, int], None] = {}
    for group in groups:
        # A table's classes are in a column, so its paths end with the severity.
        layout = _OWN_CONDITION if group.labels[0] is None else _OWN_CONDITION_OF_ROWS
        if named := layout.search(group.folder):
            found[composed(named["corruption"]), int(named["severity"])] = None
    return tuple(Condition(*pair) for pair in sorted(found))


def in_chosen_split(
    benchmark: Benchmark, where: str, layout: FolderLayout, groups: list[ImageGroup]
) -> list[ImageGroup]:
    """Parse every group's folder, and return the groups in the split and variant to score."""
    layout.has_image_folders = not benchmark.class_map.labels and _has_image_folders(groups)
    for group in groups:
        group.parsed = layout.parse(group.folder)
        if group.part.container.is_table:
            # A name such as train/cat/1.jpg tells where the image once was, which may be any split.
            group.parsed = group.parsed._replace(root=group.part.prefix, extra_folder=None)
    _reclassify_wrappers(groups)
    _reclassify_splits(groups)
    chosen = set(select_split(benchmark, {group.parsed.root for group in groups}, where))
    groups = _without_masks([group for group in groups if group.parsed.root in chosen])
    if benchmark.manifest.strength_folders:
        layout.strengths = _rank_strengths(benchmark, where, groups)
    return groups


def _has_image_folders(groups: list[ImageGroup]) -> bool:
    """Return whether the set is laid out as CLASS/images/FILE. In a split, images may be a class."""
    paths = [group.folder.split("/") for group in groups]
    above = {path[-2] for path in paths if len(path) > 1 and path[-1].lower() == IMAGE_FOLDER}
    return len(above) > 1 and not all(map(split_named, above))


def _reclassify_wrappers(groups: list[ImageGroup]) -> None:
    """Treat pets as a wrapper, not a class, where pets/preview.png lies beside pets/cat/1.jpg."""
    roots = Counter(group.parsed.root for group in groups if group.parsed.class_name)
    for group in groups:
        if group.parsed.class_name and roots.get(group.folder, 0) > 1 and roots[group.parsed.root] == 1:
            group.parsed = ParsedFolder(group.folder)


def _reclassify_splits(groups: list[ImageGroup]) -> None:
    """Treat train and test as splits, not classes, where sidecars label the images in them."""
    labelled = [group for group in groups if group.parsed.class_name and group.labels[0] is not None]
    if all(split_named(group.parsed.class_name or "") for group in labelled):
        for group in labelled:
            group.parsed = group.parsed if group.part.container.is_table else ParsedFolder(group.folder)


def _without_masks(groups: list[ImageGroup]) -> list[ImageGroup]:
    """Leave out CLASS/masks beside CLASS/images, which annotates those images."""
    if not any(group.parsed.extra_folder for group in groups):
        return groups
    folders = {group.folder.lower() for group in groups}
    return [
        group
        for group in groups
        if (group.parsed.extra_folder or "").lower() != MASK_FOLDER
        or joined(group.folder.lower().rpartition("/")[0], IMAGE_FOLDER) not in folders
    ]


def _rank_strengths(
    benchmark: Benchmark, where: str, groups: list[ImageGroup]
) -> dict[str | None, list[str]]:
    found: dict[str | None, set[str]] = {}
    for group in groups:
        if group.parsed.has_strength:
            found.setdefault(group.parsed.corruption, set()).add(str(group.parsed.level))
    for corruption, levels in found.items():
        if len(levels) != len(benchmark.manifest.severities):
            raise BenchbenchError(
                f"The severities of {corruption} in {where} are ambiguous: its folders are named by "
                f"strength ({some_of(sorted(levels, key=float))}), and only all five can be ranked. Add the "
                "others, or name them 1 to 5."
            )
    return {corruption: sorted(levels, key=float) for corruption, levels in found.items()}


def check_one_copy(benchmark: Benchmark, where: str, groups: list[ImageGroup]) -> None:
    """Raise if these groups of labelled images are two sets side by side."""
    roots: dict[tuple[str | None, str | None], str] = {}
    for group in groups:
        parsed = group.parsed
        if (first := roots.setdefault((parsed.corruption, parsed.level), parsed.root)) == parsed.root:
            continue
        if not parsed.corruption:
            if is_own_clean_set(benchmark):
                _check_not_corrupted(benchmark, where, groups)
            raise several_sets_error(benchmark, where, {group.parsed.root for group in groups})
        both = (joined(root, parsed.corruption, parsed.level or "") for root in (first, parsed.root))
        raise BenchbenchError(f"{' and '.join(both)} in {where} are the same condition. Move one away.")
    check_one_series(benchmark, where, {group.part.file for group in groups})


def _check_not_corrupted(benchmark: Benchmark, where: str, groups: list[ImageGroup]) -> None:
    """Raise if all of an own set's folders are CORRUPTION/SEVERITY/CLASS, in more than one condition."""
    found = [_OWN_CONDITION.search(group.folder) for group in groups]
    conditions = {(named["corruption"], named["severity"]) for named in found if named}
    if all(found) and len(conditions) > 1 and not any(split_named(name) for name, _ in conditions):
        raise HoldsCorruptions(
            f"{where} is laid out as CORRUPTION/SEVERITY/CLASS, and this needs clean images. Give those as "
            f"{benchmark.name}. To score the corrupted ones beside them, add "
            f"{option('shifts', {'NAME': where})}."
        )


def check_one_series(benchmark: Benchmark, where: str, files: Iterable[str]) -> None:
    """Raise unless the archives or tables are shards of one set. A corruption set may have several series."""
    # Shards differ only in their numbers, and the Hub adds a hash after those.
    series = {re.sub(r"-of-.*|[0-9]+", "", file): file for file in sorted(files, reverse=True)}
    if len(series) > 1 and not benchmark.manifest.corruptions:
        raise several_sets_error(benchmark, where, series.values())


def several_sets_error(benchmark: Benchmark, where: object, roots: Iterable[str]) -> BenchbenchError:
    """Return the error for images that lie under several roots, none of which is clearly the set."""
    roots = sorted(roots)
    if set(map(split_named, roots)) == {"val", "test"}:
        chosen = next(root for root in roots if split_named(root) == "test")
        return BenchbenchError(
            f"{where} holds images in several places ({some_of(roots)}), which are a val and a test split. "
            f"Choose one with {option('split')}, or by adding it to the path, as in "
            f".../{re.sub(r'-[0-9]+-of-.*', '-*', chosen)}."
        )
    return BenchbenchError(
        f"{where} holds images in several places ({some_of(sorted(root or '.' for root in roots))}), and "
        f"nothing says which is {benchmark.name}. Name just that one, with its images directly in their "
        "class folders; an archive that holds them all must be unpacked first."
    )


def find_variant(benchmark: Benchmark, where: str, places: Iterable[tuple[SetPart, str]]) -> str | None:
    """Return the variant that these containers and root folders name, if any. Raise if they name several."""
    paths = {joined(where, part.file, root) for part, root in places} or {where}
    variants = {variant_named(benchmark, path) for path in paths}
    if len(variants) > 1:
        raise mixed_variants_error(benchmark, where, variants)
    return variants.pop()
