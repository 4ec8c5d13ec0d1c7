"""Construction of a data set's `ImageIndex`, with every check that needs no model."""

from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin.data_sets import ImageNetC
from benchbench._benchmarks.own_tests import Shift
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, assumption, doubt, note
from benchbench._core.text import loosely, some_of
from benchbench._core.user_files.class_lists import parse_class_list
from benchbench._core.user_files.text import read_text
from benchbench._data.containers.base import (
    SetPart,
    is_annotation,
    is_packed,
    is_saved_dataset,
    is_table_file,
    joined,
    read_entries,
    sample_key,
)
from benchbench._data.containers.open import open_containers
from benchbench._data.containers.parquet import Parquet
from benchbench._data.index import ImageIndex, check_count, find_twins
from benchbench._data.labels import checks as label_checks
from benchbench._data.labels import metadata
from benchbench._data.labels import resolve as resolve_labels
from benchbench._data.labels.label_files import LabelUse
from benchbench._data.labels.resolve import Labeller, LabelSources, nested_folder_error
from benchbench._data.listing import held_out
from benchbench._data.listing.chosen_rows import chosen_rows
from benchbench._data.listing.layout import (
    ALL_SPLITS,
    FolderLayout,
    ImageGroup,
    check_one_copy,
    conditions_in,
    find_variant,
    group_images,
    in_chosen_split,
    names_asked_split,
    set_named,
    severity_named,
    split_named,
)
from benchbench._data.listing.left_out import LeftOutFiles
from benchbench._data.listing.locate import Location
from benchbench._data.listing.stated_splits import asked_among
from benchbench._data.packs import read_pack
from benchbench._options import DataOptions
from benchbench._results.made_set import MADE_SET_FILE
from benchbench._results.schema import LeftOut

SPLITS_NEEDED = "--data must hold a split named train, and one named val or test unless --val-data gives it."


def list_images(benchmark: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
    """Return the index of the set at a location, with the files that it leaves out and any notices."""
    where = str(location)
    benchmark = replace(benchmark, asked_split=options.split, label_column=options.label_column)
    notices = [] if location.in_memory else [*location.notices, *_name_doubts(benchmark, location)]
    # The held-out split of a training comes with the training split's classes.
    class_file = None if benchmark.classes else options.classes
    if isinstance(class_file, tuple):
        benchmark, class_file = replace(benchmark, own_classes=class_file), None
    class_text = read_text(class_file, "class list") if class_file else ""
    if class_file:
        with suppress(BenchbenchError):  # Read again below, where the data tells a class from a heading.
            benchmark = replace(benchmark, own_classes=tuple(parse_class_list(class_file, class_text)))
    parts, unread, card_split = open_containers(benchmark, location)
    pack = _only_pack(where, parts)
    notices += [notice for part in parts for notice in part.container.notices]
    is_generated = any(MADE_SET_FILE in part.container.other_files.values() for part in parts)
    groups = group_images(parts)
    if isinstance(benchmark, Shift):
        benchmark = replace(benchmark, found=conditions_in(benchmark, where, groups))
    if benchmark.manifest.corruptions and is_generated:
        benchmark = replace(benchmark, generated=True)
    given, of_labels = _label_file(benchmark, location, parts, groups, options)
    if class_file:
        used = label_checks.labels_in(groups, given)
        benchmark = replace(benchmark, own_classes=tuple(parse_class_list(class_file, class_text, used)))
    if pack:
        if _is_own_clean_set(benchmark) and (options.split or options.label_column):
            raise BenchbenchError(
                f"{where} is a pack, whose rows and labels were chosen when it was made. Leave out --split "
                "and --label-column."
            )
        return read_pack(benchmark, pack)
    _check_label_column(benchmark, where, parts, given)
    image_index = _image_index(benchmark, replace(location, split=card_split), parts, groups, given, options)
    return replace(
        image_index,
        notices=[*notices, *of_labels, *image_index.notices],
        left_out=[*location.left_out, *unread, *image_index.left_out],
    )


def _is_own_clean_set(benchmark: Benchmark) -> bool:
    """Return whether --split and --label-column must fit it. They serve other sets where they can."""
    return benchmark.is_custom and benchmark.is_clean


def _check_label_column(benchmark: Benchmark, where: str, parts: list[SetPart], given: LabelSources) -> None:
    used = {given.file.label_column, *(part.container.label_column for part in parts)}
    asked = benchmark.label_column
    if (
        asked
        and _is_own_clean_set(benchmark)
        and loosely(asked) not in {loosely(name or "") for name in used}
    ):
        raise BenchbenchError(
            f"No table of {where} has a column named {asked}. Correct --label-column, or give its table with "
            "--labels."
        )


def _asked_split_notices(
    benchmark: Benchmark, location: Location, groups: list[ImageGroup], stated: str | None
) -> list[Notice]:
    """Return a note if the set lacks the split of --split. For the custom set that is an error."""
    if benchmark.asked_split in (None, ALL_SPLITS):
        return []
    top = (location.hub_name or location.set_path).rpartition("/")[2]
    paths = {joined(top, group.part.file, group.parsed.root) for group in groups}
    is_stated = stated and asked_among(benchmark, [stated])
    if is_stated or all(names_asked_split(benchmark, path) for path in paths):
        return []
    if _is_own_clean_set(benchmark):
        raise BenchbenchError(
            f"{location} has no split named {benchmark.asked_split}{f', only {stated}' if stated else ''}. "
            "Correct --split, or leave it out."
        )
    if benchmark.is_custom:
        return [note(f"It has no split named {benchmark.asked_split}, so --split does not apply to it.")]
    return [note("It is scored on its official split, so --split does not apply to it.")]


def _label_file(
    benchmark: Benchmark,
    location: Location,
    parts: list[SetPart],
    groups: list[ImageGroup],
    options: DataOptions,
) -> tuple[LabelSources, list[Notice]]:
    """Return the labels of --labels, or else of the files that lie beside the images, and any notices."""
    files = metadata.find_metadata(benchmark, location, parts)
    if options.labels and (named := metadata.named_among(files, options.labels)):
        return metadata.metadata_labels(benchmark, str(location), named, groups, is_named=True)
    given = LabelSources(benchmark.is_imagenet)
    if options.labels:
        given = label_checks.given_labels(benchmark, location, groups, options)
    if not files or given.file.split_table or label_checks.names_any(groups, given):
        return given, []
    found, notices = metadata.metadata_labels(benchmark, str(location), files, groups, is_named=False)
    return found if found.file.labels or found.file.split_table else given, notices


def _image_index(
    benchmark: Benchmark,
    location: Location,
    parts: list[SetPart],
    everything: list[ImageGroup],
    given: LabelSources,
    options: DataOptions,
) -> ImageIndex:
    where = str(location)
    layout, notices = FolderLayout(benchmark), list[Notice]()
    if given.file.labels:
        layout, notices = label_checks.choose_layout(benchmark, where, everything, given)
    chosen = in_chosen_split(benchmark, where, layout, everything)
    chosen, split, of_rows = chosen_rows(benchmark, where, chosen, given)
    if not (groups := [group for group in chosen if layout.condition(group.parsed)]):
        raise BenchbenchError(_no_images(benchmark, location, parts))
    sources = resolve_labels.find_label_sources(benchmark, location.path, groups, given, options)
    labelled = [group for group in groups if resolve_labels.is_labelled(group, sources)]
    check_one_copy(benchmark, where, labelled)
    benchmark = replace(benchmark, variant=find_variant(benchmark, where, labelled))
    split = split or location.split or _split_of_file(benchmark, given)
    notices += _asked_split_notices(benchmark, location, labelled or groups, split)
    notices += [
        *of_rows,
        *held_out.check_images(benchmark, location.set_path, labelled or groups, where, split),
    ]
    in_use = sources if sources.file.labels else given
    use = None
    if in_use.file.labels:
        use = label_checks.label_file_use(benchmark, location, groups, everything, in_use)

    if assumes_order := not benchmark.classes:
        benchmark = resolve_labels.with_own_classes(benchmark, where, labelled or groups, sources)
        notices += resolve_labels.class_folder_doubts(labelled)
    labeller, assumed = resolve_labels.make_labeller(benchmark, where, labelled, sources, options)
    roots = {group.parsed.root for group in labelled}
    omissions = LeftOutFiles(benchmark, layout, roots)
    columns = _Columns(labeller, omissions)
    for group in chosen:
        if condition := layout.condition(group.parsed):
            columns.add(group, condition)
        else:
            omissions.add_without_condition(group.paths())
    image_index = columns.image_index(where)
    notices += map(assumption, assumed)
    left_out = _left_out(parts, labelled, omissions, options)
    if (splits := given.file.split_table) and not given.file.labels:
        use = LabelUse(splits.path, set(), set())
    elif options.labels and not sources.file.labels:
        notices += label_checks.unused_file_doubts(labeller, labelled, given, options)
    if use and not benchmark.split:
        left_out += label_checks.absent_files(use.absent, use.path)
    return replace(
        image_index,
        notices=notices,
        left_out=left_out,
        label_use=use,
        assumes_class_order=assumes_order and not (location.in_memory and _states_order(parts, benchmark)),
    )


def _split_of_file(benchmark: Benchmark, given: LabelSources) -> str | None:
    """Return the split that the name of an own set's label file gives, as train.csv does."""
    return split_named(Path(given.file.path).stem) if benchmark.is_custom and given.file.labels else None


def _left_out(
    parts: list[SetPart], scored: list[ImageGroup], omissions: LeftOutFiles, options: DataOptions
) -> list[LeftOut]:
    """Return all the files that are left out, after adding those that are not images."""
    given = {path.name for path in (options.labels, options.classes) if isinstance(path, Path)}
    for part in parts:
        container = part.container
        if container.is_table:
            continue
        for folder, name in container.special:
            omissions.add_special(joined(part.prefix, folder), name)
        for key, name in container.other_files.items():
            if name not in given and joined(container.folders[key], name) not in part.archives:
                folder = joined(part.prefix, container.folders[key])
                omissions.add_other(
                    folder, name, is_link=not is_annotation(name) and container.is_broken_link(key)
                )
    omissions.image_folders |= {group.folder for group in scored}
    return omissions.records(hash(sample_key(group.folder, name)) for group in scored for name in group.names)


def _states_order(parts: list[SetPart], benchmark: Benchmark) -> bool:
    """Return whether a Dataset numbers its classes itself. Names alone are sorted, as folders are."""
    return any(part.container.class_names for part in parts) or all(map(str.isdecimal, benchmark.classes))


def _only_pack(where: str, parts: list[SetPart]) -> Parquet | None:
    containers = [part.container for part in parts]
    packs = [item for item in containers if isinstance(item, Parquet) and item.pack_header]
    if packs and sum(any(item.images()) for item in containers) > 1:
        raise BenchbenchError(
            f"{where} holds the packed sample {packs[0].path.name} beside other images. Name just one of "
            "them."
        )
    return packs[0] if packs else None


def _name_doubts(benchmark: Benchmark, location: Location) -> list[Notice]:
    """Return notices if the path's name suggests another set. Swapped sets may pass every other check."""
    notices = []
    other = None if location.files else set_named(location.path.name)
    if (
        other
        and other != benchmark.name
        and not benchmark.is_custom
        and not DATA_SETS[other].shows_val_images
    ):
        notices.append(
            doubt(
                "other-set",
                f"The data is scored as {benchmark.name}, though its name says {other}. Give it as --data "
                f"{other}=PATH, or rename it.",
            )
        )
    *_, corruption, severity = ("", "", *(location.hub_name or location.set_path).split("/"))
    is_condition = severity_named(severity).isdecimal() and corruption in ImageNetC().manifest.corruptions
    if is_condition and not (benchmark.manifest.corruptions or benchmark.stored_side):
        notices.append(
            doubt(
                "other-set",
                f"{corruption}/{severity} looks like one condition of a corruption set. As {benchmark.name} "
                "it is resized and cropped again, which changes the corruption. Give its top folder as "
                "imagenet-c, or use --benchmarks corruptions.",
            )
        )
    # Listing ImageNet's training images takes minutes, while a table shows its images' names at once.
    name = location.path.name
    if is_table_file(name) or is_saved_dataset(location.path):
        return notices
    if location.path.is_file() or name.lower() == "train":
        held_out.check_paths(benchmark, location.set_path, [name], location)
    return notices


class _Columns:
    """The columns of an `ImageIndex`, collected one folder at a time."""

    def __init__(self, labeller: Labeller, omissions: LeftOutFiles) -> None:
        self._labeller, self._omissions = labeller, omissions
        self._codes = {condition: code for code, condition in enumerate(labeller.benchmark.conditions)}
        self._containers: dict[SetPart, int] = {}
        self._key, self._image = array("i"), array("i")
        self._groups = array("i")
        """Three numbers for each group: its container, its condition and how many entries it has."""
        self._images: dict[tuple[str, int], int] = {}
        self._known: dict[tuple[str | None, str], dict[str | tuple[str, str], int]] = defaultdict(dict)
        """The images met in each class or flat folder, by name, or by name and stated label."""
        self._rows_before = [0] * len(self._codes)

    def add(self, group: ImageGroup, condition: Condition) -> None:
        """Label a folder's images and append them."""
        parsed, code, before = group.parsed, self._codes[condition], len(self._key)
        if parsed.class_name and parsed.extra_folder:
            raise nested_folder_error(parsed, group.locate())
        known = self._known[parsed.class_name, parsed.flat_folder]
        # Most folders come again under each condition, and are then looked up whole.
        images: list[Any] = list(map(known.get, group.names))
        if None in images or group.labels.count(None) < len(images):
            self._add_each(group, known, self._rows_before[code])
        else:
            self._key += group.keys
            self._image.fromlist(images)
        self._rows_before[code] += len(images)
        container = self._containers.setdefault(group.part, len(self._containers))
        self._groups.fromlist([container, code, len(self._key) - before])

    def _add_each(self, group: ImageGroup, known: dict[str | tuple[str, str], int], rows_before: int) -> None:
        parsed, labeller = group.parsed, self._labeller
        for position, (key, name, label) in enumerate(
            zip(group.keys, group.names, group.labels, strict=True)
        ):
            name = name or f"{rows_before + position:05d}"
            if (image := known.get(seen := name if label is None else (name, label))) is None:
                if (raw := labeller.sources.label_of(parsed, name, label)) is None:
                    labeller.check_stray(parsed, name, group.locate(position))
                    self._omissions.add_stray(group.folder, name)
                    continue
                if labeller.is_unscored(raw):
                    continue
                image = known[seen] = self._images.setdefault(labeller.identify(raw, name), len(self._images))
            self._key.append(key)
            self._image.append(image)

    def image_index(self, where: str) -> ImageIndex:
        """Return the finished index, after checking its counts and looking for duplicates."""
        benchmark = self._labeller.benchmark
        containers, conditions, sizes = np.asarray(self._groups).reshape(-1, 3).T
        container, key = np.repeat(containers, sizes), np.asarray(self._key)
        order = np.lexsort((key, container))
        image_index = ImageIndex(
            benchmark,
            where,
            [part.container for part in self._containers],
            container=container[order],
            key=key[order],
            condition=np.repeat(conditions, sizes)[order],
            image=np.asarray(self._image)[order],
            ids=[image for image, _ in self._images],
            labels=np.array([label for _, label in self._images], dtype=np.int32),
        )
        if not len(image_index):
            raise BenchbenchError(
                f"No image in {where} has a label in {self._labeller.sources.file.path}. Check both."
            )
        for code, images in enumerate(np.bincount(image_index.condition).tolist()):
            check_count(benchmark, where, benchmark.conditions[code], images)
        if twins := find_twins(benchmark, image_index.condition, image_index.image, image_index.ids):
            raise BenchbenchError(
                f"{' and '.join(map(image_index.locate, twins))} are copies of one image, which would count "
                "twice. Remove one."
            )
        return image_index


def _no_images(benchmark: Benchmark, location: Location, parts: list[SetPart]) -> str:
    if benchmark.split:
        kind = "training" if benchmark.split == "train" else "held-out"
        return f"No {kind} images of {benchmark.name} in {location}. {SPLITS_NEEDED}"
    example = f"{benchmark.shown_classes[0] if benchmark.classes else 'CLASS'}/IMAGE"
    example = next((item.file for item in benchmark.manifest.archives if item.labels), example)
    if benchmark.manifest.corruptions:
        example = f"{benchmark.conditions[0]}/{example}"
    container = parts[-1].container
    held = sorted(set(map(joined, container.folders[:50], container.names)))
    if container.path.is_dir():
        entries = read_entries(container.path)
        held = entries.folders + entries.files
    way_out = "Unpack an archive that holds archives, or name" if any(map(is_packed, held)) else "Name"
    return (
        f"No {benchmark.name} images in {location}, which "
        f"{f'holds {some_of(held)}' if held else 'is empty'}. {way_out} the folder or archive that holds "
        f"files like {example}."
    )
