"""Settling, once for a whole set, which classes it has and what its labels mean."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchbench._benchmarks.table import Benchmark, find_benchmark, val_number
from benchbench._data.devkit import find_val_labels, read_labels
from benchbench._data.labeller import Clue, Clues, Labeller
from benchbench._data.numbering import Evidence, Origin, decide, numberings
from benchbench._data.survey import Group
from benchbench._errors import BenchbenchError
from benchbench._options import DataOptions, Numbering
from benchbench._text import composed, some_of
from benchbench._text_files import is_wnid, whole_number

_ORIGINS: tuple[Origin, ...] = ("folder names", "label column", "label file")
# Packs store assumptions as text, so this wording is how theirs is known.
_ORDER_TAKEN = "Took the model's outputs, unless it names them, to be in the order"


def find_clues(benchmark: Benchmark, data: Path, groups: list[Group], options: DataOptions) -> Clues:
    """The label file is read only if images need it, since one --labels meets every set of a run."""
    clues = Clues(benchmark.is_imagenet)
    flat = [group for group in groups if not group.place.class_name]
    bare = [name for group in flat for name, clue in _clues_of(group, clues) if clue is None]
    has_val_names = benchmark.shows_val_images and any(val_number(name) is not None for name in bare)
    file = options.labels or (find_val_labels(data) if has_val_names else None)
    if file and bare and (has_val_names or len(flat) == len(groups)):
        return Clues(benchmark.is_imagenet, read_labels(file), str(file))
    return clues


def _clues_of(group: Group, clues: Clues) -> Iterator[tuple[str, Clue | None]]:
    for name, label in zip(group.names, group.labels, strict=True):
        yield name, clues.about(group.place, name, label)


def is_labelled(group: Group, clues: Clues) -> bool:
    return any(clue for _, clue in _clues_of(group, clues))


def has_numbers(groups: list[Group]) -> bool:
    texts = {text for group in groups for text in (group.place.class_name, *set(group.labels)) if text}
    return any(whole_number(text) is not None for text in texts)


def stated_numbering(benchmark: Benchmark, options: DataOptions) -> Numbering | None:
    return {find_benchmark(name).name: kind for name, kind in options.numbering or ()}.get(benchmark.name)


def with_own_classes(
    benchmark: Benchmark, where: str, groups: list[Group], clues: Clues
) -> tuple[Benchmark, list[str]]:
    """A custom set's classes where --classes does not give them, and what that assumes."""
    way_out = "Give --classes FILE, with the classes in the order of the model's outputs."
    if any(group.part.is_stream for group in groups):
        raise BenchbenchError(
            f"{where} is compressed and too large to look through for its classes. {way_out}"
        )
    recorded = {tuple(map(composed, group.part.container.class_names)) for group in groups}
    if len(recorded) > 1 or len(set(classes := recorded.pop())) < len(classes):
        raise BenchbenchError(f"The files of {where} record different or repeated classes. {way_out}")
    found = {clue for group in groups for _, clue in _clues_of(group, clues) if clue}
    if not classes and all(clue.origin != "folder names" and clue.text.isdecimal() for clue in found):
        classes = tuple(sorted({str(int(clue.text)) for clue in found}, key=int))
        if classes != tuple(map(str, range(len(classes)))):
            raise BenchbenchError(
                f"The classes of {where} are ambiguous: its labels are {some_of(classes)}. {way_out}"
            )
    elif not classes:
        classes = tuple(sorted({composed(clue.text) for clue in found}))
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
    assumption = f"{_ORDER_TAKEN} {some_of(classes)}. Say so with --classes FILE."
    return replace(benchmark, own_classes=classes), [assumption]


def apart_from_class_order(assumptions: list[str]) -> list[str]:
    """For uses in which no model's outputs have to be guessed at."""
    return [text for text in assumptions if not text.startswith(_ORDER_TAKEN)]


def make_labeller(
    benchmark: Benchmark, where: str, groups: list[Group], clues: Clues, options: DataOptions
) -> tuple[Labeller, list[str]]:
    """With the assumptions that it rests on."""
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
        for evidence in _gather_evidence(where, groups, clues):
            kinds[evidence.origin], assumption = decide(benchmark, evidence)
            assumptions += [assumption] if assumption else []
    class_roots = {group.place.root for group in groups if group.place.class_name}
    return Labeller(benchmark, where, clues, kinds, class_roots), assumptions


def _gather_evidence(where: str, groups: list[Group], clues: Clues) -> list[Evidence]:
    found = {
        origin: Evidence(origin, clues.label_file if origin == "label file" else where) for origin in _ORIGINS
    }
    # The whole file, so that its first lines still tell when only some images are at hand.
    for key, text in clues.listed.items():
        if (number := whole_number(text)) is not None:
            found["label file"].add(number, val_number(key))
    for group in groups:
        if clues.is_imagenet and is_wnid(group.place.class_name or ""):
            continue
        for name, clue in _clues_of(group, clues):
            if clue and (number := whole_number(clue.text)) is not None:
                found[clue.origin].add(number, val_number(name))
    return [evidence for evidence in found.values() if evidence.numbers]
