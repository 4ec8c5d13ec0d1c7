"""Listing of one data set as an `ImageIndex`, with every check that needs no model."""

import zlib
from array import array
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin.data_sets import ImageNetC
from benchbench._benchmarks.own_tests import Shift
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._benchmarks.source import val_number
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, doubt, note, warning
from benchbench._core.sizes import size_of
from benchbench._core.text import counted, loosely, some_of
from benchbench._core.user_files import read_text
from benchbench._data.containers.base import (
    SetPart,
    UnreadableImage,
    is_packed,
    is_saved_dataset,
    is_table_file,
    joined,
    read_entries,
)
from benchbench._data.containers.open import open_containers
from benchbench._data.containers.parquet import Parquet
from benchbench._data.containers.torch_dataset import holds_tensors
from benchbench._data.decode.pixels import UnfitImage, decode, read_facts, unread_layers
from benchbench._data.groups import with_table_groups
from benchbench._data.index import ImageIndex, LabelUse, evenly, find_twins
from benchbench._data.labels.class_lists import parse_class_list
from benchbench._data.labels.formats import read_labels
from benchbench._data.labels.label_file import LabelFile
from benchbench._data.labels.labeller import (
    Labeller,
    class_folder_doubts,
    label_of,
    raw_labels,
    with_own_classes,
)
from benchbench._data.labels.matching import (
    choose_layout,
    given_label_file,
    label_file_use,
    only_listed,
    unused_file_doubts,
)
from benchbench._data.labels.metadata import read_metadata
from benchbench._data.layout import (
    IMAGE_FOLDER,
    FolderLayout,
    ImageGroup,
    check_one_copy,
    find_variant,
    group_images,
    in_chosen_split,
    only_where,
    own_conditions,
    severity_named,
)
from benchbench._data.left_out import absent_files, left_out_files
from benchbench._data.locate import Location, find_metadata, find_val_labels
from benchbench._data.packs import read_pack
from benchbench._data.splits import (
    ALL_SPLITS,
    check_held_out_images,
    choose_split,
    find_asked_split,
    is_own_clean_set,
    names_asked_split,
    refuse_training_paths,
    set_named,
    split_named,
)
from benchbench._manifests import pixel_checksums, read_manifest
from benchbench._metrics.checks import range_doubts
from benchbench._options import DataOptions
from benchbench._results.image_facts import ImageFacts, Trait
from benchbench._results.made_set import MADE_SET_FILE
from benchbench._results.schema import OTHER_PIXELS, Reason

SPLITS_NEEDED = "--data must hold a split named train, and one named val or test unless --val-data gives it."
DOUBTS_OF_DECODING = ("pixel-range", "pages")
"""The kinds of doubt of `with_image_facts`. They hold for one command, and not for the files as such."""

_FILES_TO_INSPECT = 16
# An altered image has one chance in seven of a listed checksum.
_FILES_TO_CHECKSUM = 64
_JPEG_START = b"\xff\xd8"


def list_images(benchmark: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
    """Return the index of the set at a location, with the files that it leaves out and any notices."""
    benchmark = benchmark.with_source(
        asked_split=options.split, label_column=options.label_column, group_by=options.group_by or ()
    )
    notices = [] if location.in_memory else [*location.notices, *_check_name(benchmark, location)]
    # The held-out split of a training comes with the training split's classes.
    class_file = None if benchmark.class_map.labels else options.classes
    if isinstance(class_file, tuple):
        benchmark, class_file = benchmark.with_source(own_classes=class_file), None
    if class_file:
        class_text = read_text(class_file, "class list")
        with suppress(BenchbenchError):  # Parsed again below, where the data tells a class from a heading.
            benchmark = benchmark.with_source(own_classes=tuple(parse_class_list(class_file, class_text)))

    parts, unread, card_split = open_containers(benchmark, location)
    pack = _only_pack(location, parts)
    notices += [notice for part in parts for notice in part.container.notices]
    is_generated = any(MADE_SET_FILE in part.container.other_files.values() for part in parts)
    groups = group_images(parts)
    if isinstance(benchmark, Shift):
        benchmark = benchmark.with_source(found=own_conditions(groups))
    if benchmark.manifest.corruptions and is_generated:
        benchmark = benchmark.with_source(generated=True)
    file, of_file = _find_label_file(benchmark, location, parts, groups, options)
    if class_file:
        classes = parse_class_list(class_file, class_text, _possible_labels(groups, file))
        benchmark = benchmark.with_source(own_classes=tuple(classes))
    if is_own_clean_set(benchmark):
        _check_table_options(location, parts, file, options, is_pack=pack is not None)
    if pack:
        return read_pack(benchmark, pack)

    found = _build_index(benchmark, replace(location, split=card_split), parts, groups, file, options)
    if options.group_by:
        found = with_table_groups(found, groups, file)
    if location.in_memory:
        found = _with_dataset_facts(found)
    return replace(
        found,
        notices=[*notices, *of_file, *found.notices],
        left_out=[*location.left_out, *unread, *found.left_out],
    )


def _check_name(benchmark: Benchmark, location: Location) -> list[Notice]:
    """Return doubts if the path's name suggests another set. Swapped sets may pass every other check."""
    path, texts = location.path, []
    # Listing ImageNet's training images takes minutes, while a table shows its images' names at once.
    may_name_split = path.is_file() or path.name.lower() == "train"
    if may_name_split and not (is_table_file(path.name) or is_saved_dataset(path)):
        refuse_training_paths(benchmark, location.set_path, [path.name], location)
    other = None if location.files or benchmark.source.is_custom else set_named(path.name)
    if other and other != benchmark.name and not DATA_SETS[other].source.shows_val_images:
        texts.append(
            f"The data is scored as {benchmark.name}, though its name says {other}. Give it as "
            f"{option('data', {other: 'PATH'})}, or rename it."
        )
    *_, corruption, severity = ("", "", *(location.hub_name or location.set_path).split("/"))
    known = read_manifest(ImageNetC.name).corruptions
    is_condition = severity_named(severity).isdecimal() and corruption in known
    if is_condition and not (benchmark.manifest.corruptions or benchmark.source.stored_side):
        texts.append(
            f"{corruption}/{severity} looks like one condition of a corruption set. As {benchmark.name} it "
            "is resized and cropped again, which changes the corruption. Give its top folder as imagenet-c, "
            f"or use {option('benchmarks', 'corruptions')}."
        )
    return [doubt("other-set", text) for text in texts]


def _only_pack(location: Location, parts: list[SetPart]) -> Parquet | None:
    containers = [part.container for part in parts]
    packs = [item for item in containers if isinstance(item, Parquet) and item.pack_header]
    if packs and sum(any(item.images()) for item in containers) > 1:
        raise BenchbenchError(
            f"{location} holds the packed sample {packs[0].path.name} beside other images. Name just one of "
            "them."
        )
    return packs[0] if packs else None


def _find_label_file(
    benchmark: Benchmark,
    location: Location,
    parts: list[SetPart],
    groups: list[ImageGroup],
    options: DataOptions,
) -> tuple[LabelFile, list[Notice]]:
    """Return the labels of --labels, or else of the files that lie beside the images, and any notices."""
    files, given = find_metadata(benchmark, location, parts), LabelFile()
    if options.labels:
        path = options.labels.resolve()
        if named := [file for file in files if not file.above and Path(file.path).resolve() == path]:
            return read_metadata(benchmark, str(location), named, groups, is_named=True)
        given = given_label_file(benchmark, location, groups, options)
    if not files or given.split_table or (given.labels and any(any(given.entries_of(g)) for g in groups)):
        return given, []
    found, notices = read_metadata(benchmark, str(location), files, groups, is_named=False)
    found = replace(found, group_table=given.group_table or found.group_table)
    return found if found.labels or found.split_table or found.group_table else given, notices


def _possible_labels(groups: list[ImageGroup], file: LabelFile) -> set[str]:
    """Return every text that may be the label of one of these images."""
    labels = set(file.classes).union(*(part.container.class_names for part in {g.part for g in groups}))
    for group in groups:
        keys = filter(None, file.entries_of(group)) if file.labels else ()
        stated = {file.labels[key] for key in keys} | set(filter(None, group.labels))
        folders = group.folder, group.folder.removesuffix(f"/{IMAGE_FOLDER}")
        labels |= stated or {folder.rpartition("/")[2] for folder in folders}
    return labels


def _check_table_options(
    location: Location, parts: list[SetPart], file: LabelFile, options: DataOptions, *, is_pack: bool
) -> None:
    if is_pack and (options.split or options.label_column):
        raise BenchbenchError(
            f"{location} is a pack, whose rows and labels were chosen when it was made. Leave out "
            f"{option('split')} and {option('label_column')}."
        )
    used = {file.label_column, *(part.container.label_column for part in parts)}
    if (asked := options.label_column) and loosely(asked) not in {loosely(name or "") for name in used}:
        raise BenchbenchError(
            f"No table of {location} has a column named {asked}. Correct {option('label_column')}, or give "
            f"its table with {option('labels')}."
        )


def _build_index(
    benchmark: Benchmark,
    location: Location,
    parts: list[SetPart],
    everything: list[ImageGroup],
    offered: LabelFile,
    options: DataOptions,
) -> ImageIndex:
    """Choose the images to score and label them. The `offered` label file is used only if they need it."""
    where = str(location)
    layout, notices = FolderLayout(benchmark), list[Notice]()
    if offered.labels:
        layout, notices = choose_layout(benchmark, where, everything, offered)
    chosen, split, of_rows = _choose_images(benchmark, where, layout, everything, offered)
    if not (groups := [group for group in chosen if layout.condition(group.parsed)]):
        raise _no_images_error(benchmark, location, parts)
    file = _needed_label_file(benchmark, location, groups, offered, options)
    labelled = [
        group
        for group in groups
        if group.parsed.class_name or any(raw for _, raw in raw_labels(benchmark, file, [group]))
    ]
    check_one_copy(benchmark, where, labelled)
    benchmark = benchmark.with_source(variant=find_variant(benchmark, where, _places(labelled)))
    split = split or location.split
    if not split and offered.labels and benchmark.source.is_custom:
        split = split_named(Path(offered.path).stem)  # As train.csv does, a label file's name may tell it.
    notices += [*_check_split(benchmark, location, labelled or groups, split), *of_rows]
    names = (name for group in labelled or groups for name in group.names)
    places = _places(labelled or groups)
    notices += check_held_out_images(benchmark, location.set_path, places, names, where, split)
    matched = file if file.labels else offered
    use = label_file_use(benchmark, location, groups, everything, matched) if matched.labels else None

    if assumes_order := not benchmark.class_map.labels:
        benchmark = with_own_classes(benchmark, where, file, labelled or groups)
        notices += class_folder_doubts(labelled)
    labeller = Labeller(benchmark, where, file, labelled, options)
    builder = _IndexBuilder(labeller)
    for group in chosen:
        builder.add(group, layout.condition(group.parsed))
    image_index = builder.finish(where)
    notices += labeller.assumptions
    if (table := offered.split_table or offered.group_table) and not offered.labels:
        use = LabelUse(table.path, set(), set())
    elif options.labels and not file.labels:
        notices += unused_file_doubts(labeller, labelled, offered, options)

    left_out = []
    if builder.unscored or any(part.container.other_files or part.container.special for part in parts):
        own_inputs = {path.name for path in (options.labels, options.classes) if isinstance(path, Path)}
        left_out = left_out_files(benchmark, layout, parts, labelled, builder.unscored, own_inputs)
    if use and not benchmark.source.split:
        left_out += absent_files(use.absent, use.path)
    return replace(
        image_index, notices=notices, left_out=left_out, label_use=use, assumes_class_order=assumes_order
    )


def _with_dataset_facts(found: ImageIndex) -> ImageIndex:
    """Return a Python Dataset's index, with what its items show."""
    benchmark = found.benchmark.with_source(holds_tensors=holds_tensors(found))
    # It may number its classes itself. Names alone are sorted, as folders are.
    states_order = found.containers[0].class_names or all(map(str.isdecimal, benchmark.class_map.labels))
    return replace(
        found,
        benchmark=benchmark,
        assumes_class_order=found.assumes_class_order and not states_order,
    )


def _choose_images(
    benchmark: Benchmark, where: str, layout: FolderLayout, groups: list[ImageGroup], file: LabelFile
) -> tuple[list[ImageGroup], str | None, list[Notice]]:
    """Return the listed images of the split to read, that split if a column states it, and notes."""
    groups, notices = in_chosen_split(benchmark, where, layout, groups), list[Notice]()
    if file.labels:
        groups, notices = only_listed(benchmark, groups, file)
    table = file.split_table
    splits = table.labels_of(groups) if table else []
    if not splits and any(group.part.container.splits for group in groups):
        splits = [
            [column[key] if (column := group.part.container.splits) else None for key in group.keys]
            for group in groups
        ]
    counts = Counter(cell or "" for cells in splits for cell in cells)
    if not any(counts) or (split := choose_split(benchmark, counts, table.path if table else where)) is None:
        return groups, None, notices
    others = [f"{name or 'no split'} ({count:,})" for name, count in sorted(counts.items()) if name != split]
    if others:
        text = f"Read the split {split} ({counted(counts[split], 'image')}), and not {some_of(others)}."
        notices.append(note(text))
    return only_where(groups, [[cell == split for cell in cells] for cells in splits]), split, notices


def _needed_label_file(
    benchmark: Benchmark,
    location: Location,
    groups: list[ImageGroup],
    offered: LabelFile,
    options: DataOptions,
) -> LabelFile:
    """Return the file that labels the images outside class folders, or an empty one if none is needed."""
    flat = [group for group in groups if not group.parsed.class_name]
    bare = [
        name
        for name, raw in raw_labels(benchmark, LabelFile(), flat)
        if not raw or raw.origin == "file names"
    ]
    has_val_names = benchmark.source.shows_val_images and any(val_number(name) is not None for name in bare)
    if not (bare and (has_val_names or len(flat) == len(groups))):
        return LabelFile()
    if offered.labels or offered.split_table or (offered.group_table and not has_val_names):
        return offered
    path = options.labels or (find_val_labels(benchmark, location) if has_val_names else None)
    return read_labels(path, (), benchmark).for_set_at(location.path) if path else LabelFile()


def _places(groups: list[ImageGroup]) -> set[tuple[SetPart, str]]:
    return {(group.part, group.parsed.root) for group in groups}


def _check_split(
    benchmark: Benchmark, location: Location, groups: list[ImageGroup], stated: str | None
) -> list[Notice]:
    """Return a note if the set lacks the split of --split. For the custom set that is an error."""
    if (asked := benchmark.source.asked_split) in (None, ALL_SPLITS) or (
        stated and find_asked_split(benchmark, [stated])
    ):
        return []
    top = (location.hub_name or location.set_path).rpartition("/")[2]
    if all(names_asked_split(benchmark, joined(top, part.file, root)) for part, root in _places(groups)):
        return []
    if is_own_clean_set(benchmark):
        raise BenchbenchError(
            f"{location} has no split named {asked}{f', only {stated}' if stated else ''}. Correct "
            f"{option('split')}, or leave it out."
        )
    why = f"has no split named {asked}" if benchmark.source.is_custom else "is scored on its official split"
    return [note(f"It {why}, so {option('split')} does not apply to it.")]


class _IndexBuilder:
    """The columns of an `ImageIndex`, collected one folder at a time."""

    def __init__(self, labeller: Labeller) -> None:
        self._labeller = labeller
        self._codes = {condition: code for code, condition in enumerate(labeller.benchmark.conditions)}
        self._containers: dict[SetPart, int] = {}
        self._key, self._image = array("i"), array("i")
        self._groups = array("i")
        """Three numbers for each group: its container, its condition and how many entries it has."""
        self._images: dict[tuple[str, int], int] = {}
        self._known: dict[tuple[str | None, str], dict[str | tuple[str, str], int]] = defaultdict(dict)
        """The images met in each class or flat folder, by name, or by name and stated label."""
        self._rows_before = [0] * len(self._codes)
        self.unscored: dict[Reason, list[str]] = defaultdict(list)
        """The paths of the images that have no condition or no label."""

    def add(self, group: ImageGroup, condition: Condition | None) -> None:
        """Label a folder's images and append them."""
        if condition is None:
            self.unscored[Reason.NO_CONDITION] += group.paths()
            return
        parsed, code, before = group.parsed, self._codes[condition], len(self._key)
        if parsed.class_name and parsed.extra_folder:
            raise BenchbenchError(
                f"The class folder {parsed.class_name} holds another folder, {parsed.extra_folder} "
                f"({group.locate()}). Put images directly in their class folder."
            )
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
                if (raw := label_of(labeller.benchmark, labeller.file, parsed, name, label)) is None:
                    labeller.check_stray(parsed, name, group.locate(position))
                    self.unscored[Reason.STRAY].append(joined(group.folder, name))
                    continue
                if labeller.is_unscored(raw):
                    continue
                image = known[seen] = self._images.setdefault(labeller.identify(raw, name), len(self._images))
            self._key.append(key)
            self._image.append(image)

    def finish(self, where: str) -> ImageIndex:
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
                f"No image in {where} has a label in {self._labeller.file.path}. Check both."
            )
        manifest = benchmark.manifest
        for condition, images in zip(self._codes, np.bincount(image_index.condition).tolist(), strict=False):
            if manifest.images and images > manifest.images and benchmark.source.split != "train":
                raise BenchbenchError(
                    f"{where} holds {images:,} images or more"
                    f"{f' of {condition}' if condition.corruption else ''}, and {manifest.title} has only "
                    f"{manifest.images:,}. Check that this is the right set, not the training split, and "
                    "that nothing was copied twice."
                )
        if twins := find_twins(benchmark, image_index.condition, image_index.image, image_index.ids):
            raise BenchbenchError(
                f"{' and '.join(map(image_index.locate, twins))} are copies of one image, which would count "
                "twice. Remove one."
            )
        return image_index


def _no_images_error(benchmark: Benchmark, location: Location, parts: list[SetPart]) -> BenchbenchError:
    if benchmark.source.split:
        kind = "training" if benchmark.source.split == "train" else "held-out"
        return BenchbenchError(f"No {kind} images of {benchmark.name} in {location}. {SPLITS_NEEDED}")
    example = f"{benchmark.class_map.shown[0] if benchmark.class_map.labels else 'CLASS'}/IMAGE"
    example = next((item.file for item in benchmark.manifest.archives if item.labels), example)
    if benchmark.manifest.corruptions:
        example = f"{benchmark.conditions[0]}/{example}"
    container = parts[-1].container
    held = sorted(set(map(joined, container.folders[:50], container.names)))
    if container.path.is_dir():
        entries = read_entries(container.path)
        held = entries.folders + entries.files
    way_out = "Unpack an archive that holds archives, or name" if any(map(is_packed, held)) else "Name"
    return BenchbenchError(
        f"No {benchmark.name} images in {location}, which "
        f"{f'holds {some_of(held)}' if held else 'is empty'}. {way_out} the folder or archive that holds "
        f"files like {example}."
    )


def with_image_facts(image_index: ImageIndex, options: DataOptions) -> ImageIndex:
    """Return the index with what a few of its files show, and for an own set with its rules of decoding."""
    benchmark = image_index.benchmark
    if benchmark.is_builtin and not benchmark.source.is_custom:
        return replace(image_index, notices=[*image_index.notices, *_other_pixels(image_index)])
    exif = (options.exif or "apply") if benchmark.source.is_custom else None
    found: dict[str, ImageFacts] = {}
    doubts: list[Notice] = []
    # The run reports a file that fails here, after saving the rows before it.
    with suppress(BenchbenchError):
        for image, content in image_index.readable(evenly(len(image_index), _FILES_TO_INSPECT)):
            with suppress(UnreadableImage, UnfitImage):
                found[image] = read_facts(content, exif, options.bit_depth)
                if not doubts and (layers := unread_layers(content)):
                    text = (
                        f"Its TIFF files hold more than a model is shown: {image} has {layers}. Nothing says "
                        "whether the others are channels, slices or frames. Save each image as one RGB or "
                        "grey page."
                    )
                    doubts = [doubt("pages", text)]
    sizes = Counter(size_of(facts.height, facts.width) for facts in found.values())
    usual_size = next((size for size, count in sizes.items() if 2 * count > len(found)), None)
    traits = np.array([facts.traits for facts in found.values()], np.int64)
    return replace(
        image_index,
        benchmark=benchmark.with_source(exif=exif, bit_depth=options.bit_depth, usual_size=usual_size),
        notices=[*image_index.notices, *range_doubts(traits, list(found).__getitem__), *doubts],
        has_turned_images=bool((traits & Trait.EXIF_APPLIED).any()),
    )


def _other_pixels(image_index: ImageIndex) -> list[Notice]:
    """Return a warning if the images are not the official ones, in whatever lossless format and order."""
    manifest = image_index.benchmark.manifest
    if not manifest.pixel_checksums or image_index.benchmark.source.split:
        return []
    official = pixel_checksums(manifest.pixel_checksums)
    # The run reports a file that fails here.
    with suppress(BenchbenchError):
        for _, content in image_index.readable(evenly(len(image_index), _FILES_TO_CHECKSUM)):
            with suppress(UnreadableImage, UnfitImage):
                if zlib.crc32(decode(content).tobytes()) & 0xFFFF not in official:
                    what = (
                        "a JPEG copy"
                        if content.startswith(_JPEG_START)
                        else "other images or an altered copy"
                    )
                    return [
                        warning(
                            f"These are {OTHER_PIXELS} of the {manifest.title} test set, but {what}. The "
                            "figures do not compare with published ones: JPEG alone can cost a model ten "
                            f"points of top-1. benchbench data download {image_index.benchmark.name} "
                            "downloads the official set."
                        )
                    ]
    return []
