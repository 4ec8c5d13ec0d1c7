"""From a location to the catalogue of a benchmark's images, with every check that needs no model."""

from array import array
from collections import Counter
from dataclasses import replace

import numpy as np

from benchbench._benchmarks.table import BENCHMARKS, CUSTOM, Benchmark, Condition, val_number
from benchbench._class_lists import read_class_list
from benchbench._data import settle, survey
from benchbench._data.catalogue import Catalogue, check_count, find_twins
from benchbench._data.choice import choose, set_named, split_named
from benchbench._data.discover import Location
from benchbench._data.entries import is_packed, read_entries
from benchbench._data.gather import Part, gather, hold_whole
from benchbench._data.labeller import Labeller, nested_folder
from benchbench._data.layout import Layout
from benchbench._data.packs import read_pack
from benchbench._data.parquet import Parquet
from benchbench._data.streams import Stream, warn_of_strays
from benchbench._data.survey import Group
from benchbench._errors import BenchbenchError, log
from benchbench._options import DataOptions
from benchbench._results.made_set import MADE_SET_FILE
from benchbench._text import some_of

SPLITS_NEEDED = "--data must hold a split named train, and one named val or test unless --val-data gives it."


def list_images(benchmark: Benchmark, location: Location, options: DataOptions) -> Catalogue:
    where = str(location)
    _check_name(benchmark, location)
    if benchmark.name == CUSTOM and options.classes:
        benchmark = replace(benchmark, own_classes=tuple(read_class_list(options.classes)))
    parts = gather(benchmark, location)
    if pack := _only_pack(where, parts):
        return read_pack(benchmark, pack)
    if benchmark.manifest.corruptions and any(MADE_SET_FILE in part.container.names for part in parts):
        benchmark = replace(benchmark, generated=True)
    groups = survey.group_images(parts)
    if any(part.is_stream for part in parts) and _needs_whole_listing(benchmark, groups, options):
        parts = hold_whole(benchmark, parts)
        groups = survey.group_images(parts)

    # A custom set's folder could be a class by any name, but not the only folder of a labelled set.
    is_flat = benchmark.name == CUSTOM and options.labels and len({group.folder for group in groups}) == 1
    layout = Layout(benchmark, has_class_folders=not is_flat)
    groups = survey.place_groups(benchmark, where, layout, groups)
    if not groups:
        raise BenchbenchError(_no_images(benchmark, location, parts))
    clues = settle.find_clues(benchmark, location.path, groups, options)
    labelled = [group for group in groups if settle.is_labelled(group, clues)]
    survey.check_one_copy(benchmark, where, labelled)
    benchmark = replace(benchmark, variant=survey.find_variant(benchmark, where, labelled))

    assumptions: list[str] = []
    if not benchmark.classes:
        benchmark, assumptions = settle.with_own_classes(benchmark, where, labelled or groups, clues)
    labeller, assumed = settle.make_labeller(benchmark, where, labelled, clues, options)
    roots = {group.place.root for group in labelled}
    streams = [Stream(part, layout, labeller, roots) for part in parts if part.is_stream]
    columns = _Columns(layout, labeller)
    for group in groups:
        if not group.part.is_stream:
            columns.add(group)
    return columns.catalogue(where, streams, assumptions + assumed)


def _only_pack(where: str, parts: list[Part]) -> Parquet | None:
    containers = [part.container for part in parts]
    packs = [item for item in containers if isinstance(item, Parquet) and item.pack_header]
    if packs and sum(any(item.images()) for item in containers) > 1:
        raise BenchbenchError(
            f"{where} holds the packed sample {packs[0].path.name} beside other images. Name just one of "
            "them."
        )
    return packs[0] if packs else None


def _check_name(benchmark: Benchmark, location: Location) -> None:
    """R's and A's classes are all ImageNet's too, so their folders would pass every other check."""
    other = None if location.files else set_named(location.path.name)
    if (
        other
        and other != benchmark.name
        and benchmark.name != CUSTOM
        and not BENCHMARKS[other].shows_val_images
    ):
        log.warning("%s is being scored as %s, though its name says %s.", location, benchmark.name, other)
    *_, corruption, severity = ("", "", *location.path.absolute().parts)
    is_condition = severity.isdecimal() and corruption in BENCHMARKS["imagenet-c"].manifest.corruptions
    if is_condition and not (benchmark.manifest.corruptions or benchmark.is_cifar):
        log.warning(
            "%s looks like one condition of a corruption set. As %s it is resized and cropped again, which "
            "changes the corruption. Give its top folder as imagenet-c, or use --benchmarks corruptions.",
            location,
            benchmark.name,
        )
    if location.path.is_file() or location.path.name.lower() == "train":
        choose(benchmark, [location.path.name], location)


def _needs_whole_listing(benchmark: Benchmark, start: list[Group], options: DataOptions) -> bool:
    """Whether the start of a compressed tar leaves open what its later members mean."""
    layout = Layout(benchmark)
    placed = [replace(group, place=layout.place(group.folder)) for group in start]
    is_numbering_known = benchmark.manifest.index_folders or settle.stated_numbering(benchmark, options)
    return (
        not benchmark.is_imagenet
        or any(group.place.has_strength or split_named(group.place.root) == "train" for group in placed)
        or (settle.has_numbers(placed) and not is_numbering_known)
        or not any(group.place.class_name or val_number(group.names[0]) for group in placed)
    )


class _Columns:
    def __init__(self, layout: Layout, labeller: Labeller) -> None:
        self._layout, self._labeller = layout, labeller
        self._codes = {condition: code for code, condition in enumerate(labeller.benchmark.conditions)}
        self._containers: dict[Part, int] = {}
        self._container, self._key, self._condition, self._image = (array("i") for _ in range(4))
        self._images: dict[tuple[str, int], int] = {}
        self._known: dict[tuple[str | None, str, str | None], int] = {}
        self._rows_before: Counter[Condition] = Counter()
        self._strays: list[str] = []

    def add(self, group: Group) -> None:
        place, labeller = group.place, self._labeller
        condition = self._layout.condition(place) or Condition()
        if place.class_name and place.surplus:
            raise nested_folder(place, group.locate())
        before = len(self._key)
        for position, (key, name, label) in enumerate(
            zip(group.keys, group.names, group.labels, strict=True)
        ):
            name = name or f"{self._rows_before[condition] + position:05d}"
            # Most images come again under each condition.
            if (image := self._known.get((place.class_name, name, label))) is None:
                if (clue := labeller.clues.about(place, name, label)) is None:
                    labeller.check_stray(place, name, group.locate(position))
                    self._strays.append(group.locate(position))
                    continue
                image = self._images.setdefault(labeller.identify(clue, name), len(self._images))
                self._known[place.class_name, name, label] = image
            self._key.append(key)
            self._image.append(image)
        self._rows_before[condition] += len(group.keys)
        added = len(self._key) - before
        self._container.extend([self._containers.setdefault(group.part, len(self._containers))] * added)
        self._condition.extend([self._codes[condition]] * added)

    def catalogue(self, where: str, streams: list[Stream], assumptions: list[str]) -> Catalogue:
        benchmark = self._labeller.benchmark
        order = np.lexsort((self._key, self._container))
        catalogue = Catalogue(
            benchmark,
            where,
            [part.container for part in self._containers],
            container=np.asarray(self._container)[order],
            key=np.asarray(self._key)[order],
            condition=np.asarray(self._condition)[order],
            image=np.asarray(self._image)[order],
            ids=[image for image, _ in self._images],
            labels=np.array([label for _, label in self._images], dtype=np.int32),
            streams=streams,
            assumptions=assumptions,
            uses_label_file=bool(self._labeller.clues.listed),
        )
        if not len(catalogue) and not streams:
            raise BenchbenchError(
                f"No image in {where} has a label in {self._labeller.clues.label_file}. Check both."
            )
        for condition, images in zip(
            benchmark.conditions, np.bincount(catalogue.condition).tolist(), strict=False
        ):
            check_count(benchmark, where, condition, images)
        if twins := find_twins(benchmark, catalogue.condition, catalogue.image, catalogue.ids):
            raise BenchbenchError(
                f"{' and '.join(map(catalogue.locate, twins))} are copies of one image, which would count "
                "twice. Remove one."
            )
        warn_of_strays(self._strays)
        return catalogue


def _no_images(benchmark: Benchmark, location: Location, parts: list[Part]) -> str:
    if benchmark.split:
        kind = "training" if benchmark.split == "train" else "held-out"
        return f"No {kind} images of {benchmark.name} in {location}. {SPLITS_NEEDED}"
    example = f"{benchmark.shown_classes[0] if benchmark.classes else 'CLASS'}/IMAGE"
    if benchmark.manifest.corruptions:
        example = f"{benchmark.conditions[0]}/{example}"
    container = parts[-1].container
    held = sorted(
        {
            f"{folder}/{name}".lstrip("/")
            for folder, name in zip(container.folders[:50], container.names, strict=False)
        }
    )
    if container.path.is_dir():
        entries = read_entries(container.path)
        held = entries.folders + entries.files
    if any(part.is_stream for part in parts):
        way_out = "Only the start of a compressed archive is searched, so unpack it or name"
    else:
        way_out = "Unpack an archive that holds archives, or name" if any(map(is_packed, held)) else "Name"
    return (
        f"No {benchmark.name} images in {location}, which "
        f"{f'holds {some_of(held)}' if held else 'is empty'}. {way_out} the folder or archive that holds "
        f"files like {example}."
    )
