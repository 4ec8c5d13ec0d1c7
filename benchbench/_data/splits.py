"""Which part of a data set to read: its split, as a name, a column or a Hub card states it, and its variant.

Training images are never taken for held-out ones. The Hub calls a set's only split train, whatever it holds,
so a lone split is always chosen, and `check_held_out_images` then judges it.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._benchmarks.source import val_number
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import Notice, doubt, note
from benchbench._core.text import loosely, some_of
from benchbench._data.containers.base import SetPart, is_image, is_packed, joined, unpacked_name
from benchbench._data.labels.class_names import whole_number

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
ALL_SPLITS = "all"
"""The value of --split under which no column or card leaves images out."""
CARD = "README.md"
TARGET = "y"
"""The heading of the labels in Waterbirds' table, and in those that follow it."""

_SURE_HEADING = re.compile(r"(data(set)?|official|eval|traintest)?split(s|name|id)?|partition")
# These may as well name a hospital or a camera, so their values decide.
_LIKELY_HEADINGS = ("set", "subset", "dataset", "usage", "phase", "fold")
# Elsewhere these numbers may be folds, so they count only in tables like Waterbirds' and CelebA's.
_NUMBERED = {"0": "0=train", "1": "1=val", "2": "2=test"}
_FLAG_HEADING = re.compile(r"is(train|val|test)(ing|id|idation)?(image|img|set)?")
_CARD_HEADER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_TRAINING_NAME = re.compile(r"(n[0-9]{8})_[0-9]+(_\1)?\.JPEG")
# What the Hub and its cache put between a set's name and its files.
_HUB_FOLDER = re.compile(
    r"data|default|snapshots|[0-9a-f]{40}|(partial-)?train(ing)?|train-.*|[0-9]+\.parquet"
)

_RECORDED_TRAIN = doubt(
    "training-images",
    "The saved Dataset records its split as train, and figures on training images are too good. Name a "
    "held-out split, or rename the folder to val (test for CIFAR) if it is one.",
)
_NAMED_AS_TRAINING = doubt(
    "training-images",
    "Some files are named as ImageNet's training images are (WNID_NUMBER.JPEG), and figures on those are too "
    "good. Name the val split, or rename the files if they are val images.",
)


def is_own_clean_set(benchmark: Benchmark) -> bool:
    """Return whether --split and --label-column must fit it. They serve other sets where they can."""
    return benchmark.source.is_custom and benchmark.is_clean


# What the names of folders and files say


def split_named(path: str) -> str | None:
    """Return "train", "val" or "test" if a word of the path names a split. The last one counts."""
    found = (SPLIT_WORDS.get(word) for word in reversed(re.findall(r"[a-z]+", path.lower())))
    return next(filter(None, found), None)


def set_named(path: str) -> str | None:
    """Return the benchmark whose usual folder name is in the path. The innermost match counts."""
    found = (_sets_by_usual_name().get(loosely(unpacked_name(part))) for part in reversed(path.split("/")))
    return next(filter(None, found), None)


@cache
def _sets_by_usual_name() -> dict[str, str]:
    names = {loosely(folder): name for name, known in DATA_SETS.items() for folder in known.manifest.folders}
    return {usual: name for usual, name in names.items() if usual not in SPLIT_WORDS}


def variant_named(benchmark: Benchmark, path: str) -> str | None:
    """Return the benchmark's variant that the path names, if any. The last one counts."""
    # A version such as v4 must be a word of its own, so that dev4 and v42 are none.
    path = re.sub(r"(?i)(?<=[a-z])v(?=[0-9])|v(?=[0-9]{2}|[-_ ][0-9])", "", path)
    position = {variant: loosely(path).rfind(loosely(variant)) for variant in benchmark.manifest.variants}
    return max(
        (variant for variant in position if position[variant] >= 0), key=position.__getitem__, default=None
    )


def held_out_name(benchmark: Benchmark) -> str:
    """Return the split to take where a set has both val and test, and is official or trained on."""
    # ImageNet's test split has no public labels, and CIFAR has no official val split.
    return "test" if benchmark.source.is_cifar else "val"


def names_asked_split(benchmark: Benchmark, path: str) -> bool:
    """Return whether a path of the user's own set names the split of --split. A number may be a shard's."""
    asked = benchmark.source.asked_split
    if not (asked and benchmark.source.is_custom) or asked.isdecimal():
        return False
    if kind := SPLIT_WORDS.get(asked.lower()):
        return split_named(path) == kind
    return bool(re.search(rf"(?i)(?<![a-z0-9]){re.escape(asked)}(?![a-z0-9])", path))


def is_other_split(benchmark: Benchmark, path: str) -> bool:
    """Return whether the path names a training split where a held-out one is wanted, or the reverse."""
    split = split_named(path)
    return split is not None and (split == "train") != (benchmark.source.split == "train")


def select_set(benchmark: Benchmark, paths: Iterable[str], where: object) -> list[str]:
    """Return the relative paths whose names fit the benchmark's set and variant.

    A path whose name says nothing is kept. `where` names the set in messages.
    """
    kept = list(paths)
    if not benchmark.manifest.corruptions:
        kept = [path for path in kept if set_named(path) == benchmark.name] or kept
    kept = [path for path in kept if set_named(path) in (None, benchmark.name)] or kept

    variants = {variant_named(benchmark, path) for path in kept} - {None}
    if len(variants) > 1:
        usual = benchmark.manifest.variants[0]
        if usual not in variants:
            raise mixed_variants_error(benchmark, where, variants)
        kept = [path for path in kept if variant_named(benchmark, path) == usual]
    return kept


def select_split(benchmark: Benchmark, paths: Iterable[str], where: object) -> list[str]:
    """Return those of `select_set`'s paths that are in the split to read."""
    kept = select_set(benchmark, paths, where)
    if asked := [path for path in kept if names_asked_split(benchmark, path)]:
        return asked
    splits = {split_named(path) for path in kept}
    if benchmark.source.split == "train":
        return [path for path in kept if split_named(path) == ("train" if "train" in splits else None)]
    if splits == {"train"}:
        return [] if benchmark.source.split == "val" else kept
    unwanted = {"train"}
    if {"val", "test"} <= splits and (benchmark.manifest.images or benchmark.source.split):
        unwanted |= {"val", "test"} - {held_out_name(benchmark)}
    return [path for path in kept if split_named(path) not in unwanted]


def mixed_variants_error(
    benchmark: Benchmark, where: object, variants: Iterable[str | None]
) -> BenchbenchError:
    """Return the error for a place that holds more than one variant of a set."""
    return BenchbenchError(
        f"{where} holds several variants of {benchmark.manifest.title} "
        f"({some_of(sorted(map(str, variants)))}), which differ in difficulty. Choose one with "
        f"{option('data', {benchmark.name: 'PATH'})}."
    )


# Splits that a table's column or a Hub card states


def choose_split(benchmark: Benchmark, splits: Collection[str], where: object) -> str | None:
    """Return the split to read, or None for all of them. Raise if nothing says which is held out."""
    if asked := find_asked_split(benchmark, splits):
        return asked
    if (wanted := benchmark.source.asked_split) == ALL_SPLITS:
        return None
    if len(splits) == 1:
        return next(iter(splits))
    named = {kind: [split for split in splits if split_named(split) == kind] for kind in SPLIT_WORDS.values()}
    if benchmark.source.split == "train":
        fitting = named["train"]
    elif benchmark.source.split or benchmark.manifest.images:
        fitting = named[held_out_name(benchmark)] or named["val"] + named["test"]
    else:
        fitting = named["test"] if _NUMBERED["2"] in splits and not wanted else named["val"] + named["test"]
    if len(fitting) == 1:
        return fitting[0]
    shown = some_of(sorted(split or "(blank)" for split in splits), 8)
    if benchmark.source.split:
        raise BenchbenchError(
            f"{where} has the splits {shown}. Training needs one named train, and one named val or test. "
            "Rename them there."
        )
    problem = f"none is {wanted}" if wanted else "nothing says which to score"
    example = (named["test"] or fitting or [max(set(splits).difference(named["train"]) or splits)])[0]
    raise BenchbenchError(
        f"{where} has the splits {shown}, and {problem}. Name the held-out one, as in "
        f"{option('split', example)}. To read the set as if it stated no splits, give "
        f"{option('split', ALL_SPLITS)}."
    )


def find_asked_split(benchmark: Benchmark, splits: Collection[str]) -> str | None:
    """Return the split that --split names. Failing its exact name, val also means validation."""
    asked = loosely(_normalised(benchmark.source.asked_split or ""))
    exact = [split for split in splits if loosely(split) == asked or split == _NUMBERED.get(asked)]
    words = {split: split.partition("=")[2] if split in _NUMBERED.values() else split for split in splits}
    alike = [
        split for split in splits if SPLIT_WORDS.get(loosely(words[split]), split) == SPLIT_WORDS.get(asked)
    ]
    return next(iter(sorted(exact) or sorted(alike)), None) if asked else None


def _normalised(cell: str) -> str:
    """Return a split's name in one spelling, since hand-written tables mix Test with test and 2.0 with 2."""
    number = whole_number(cell)
    return cell.strip().lower() if number is None else str(number)


def has_target_column(headings: Iterable[str]) -> bool:
    """Return whether a table has a column y that is no coordinate."""
    return {"x", TARGET}.intersection(map(loosely, headings)) == {TARGET}


def find_split_column(
    benchmark: Benchmark, headings: Sequence[str], read: Callable[[int], Sequence[str]]
) -> tuple[int, list[str]] | None:
    """Return the position of the column that gives each row's split, and the splits. `read` gives cells."""
    found = []
    for column, heading in enumerate(map(loosely, headings)):
        if heading == loosely(benchmark.source.label_column or "") != "":
            continue
        if _SURE_HEADING.fullmatch(heading):
            cells = list(map(_normalised, read(column)))
            is_numbered = set(cells) == set(_NUMBERED) and (
                heading == "partition" or has_target_column(headings)
            )
            found.append((0, column, [_NUMBERED[cell] for cell in cells] if is_numbered else cells))
        elif heading in _LIKELY_HEADINGS:
            cells = list(map(_normalised, read(column)))
            kinds = {split_named(cell) for cell in set(cells) if cell}
            if "train" in kinds or None not in kinds or find_asked_split(benchmark, set(cells)):
                found.append((1, column, cells))
        elif flag := _FLAG_HEADING.fullmatch(heading):
            yes, no = (flag[1], "test" if flag[1] == "train" else "train")
            meanings = {"1": yes, "true": yes, "0": no, "false": no}
            cells = [meanings.get(_normalised(cell).lower(), "") for cell in read(column)]
            found += [(2, column, cells)] if all(cells) else []
    return next(((column, cells) for _, column, cells in sorted(found) if any(cells)), None)


def follows_card(benchmark: Benchmark) -> bool:
    """Return whether a card's splits matter. The official shifted sets have no training images."""
    return benchmark.is_clean or benchmark.source.is_custom


def in_card_split(
    benchmark: Benchmark, folder: Path, files: Sequence[str], where: object
) -> tuple[list[str], str | None]:
    """Return the files without the images of other splits, and the split, if the folder's card gives one."""
    card = folder / CARD
    patterns = list(_card_patterns(card)) if follows_card(benchmark) and card.is_file() else []
    data = [file for file in files if is_image(file) or is_packed(file)] if patterns else []
    default: dict[str, set[str]] = {}
    other: dict[str, set[str]] = {}
    for is_default, split_name, pattern in patterns:
        # fnmatch's star crosses folders, which only a double star may.
        depth, glob = None if "**" in pattern else pattern.count("/"), pattern.replace("**/", "*")
        matches = {file for file in data if fnmatchcase(file, glob) and depth in (None, file.count("/"))}
        if matches:
            (default if is_default else other).setdefault(split_name, set()).update(matches)
    # Another configuration counts only where the path that was given leaves out the default one's files.
    splits = default or other
    if not splits or (split := choose_split(benchmark, splits, f"The card of {where}")) is None:
        return list(files), None
    others = set(data) - splits[split]
    if split_named(split) != "train":
        others = others.union(*(found for name, found in splits.items() if split_named(name) == "train"))
    return [file for file in files if file not in others], split


def _card_patterns(card: Path) -> Iterator[tuple[bool, str, str]]:
    """Yield whether its configuration is the default, the split and the pattern, for each entry of a card."""
    import yaml

    header = _CARD_HEADER.match(card.read_text("utf-8-sig", "replace"))
    if not (header and re.search(r"^configs:", header[1], re.MULTILINE)):
        return
    try:
        for config in yaml.safe_load(header[1])["configs"] or ():
            is_default = bool(config.get("default")) or config.get("config_name") == "default"
            yield from ((is_default, split, pattern) for split, pattern in _config_patterns(config))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise BenchbenchError(
            f"Cannot read the splits under 'configs' in {card} ({describe(error)}). Correct it, or name the "
            "held-out split's own files."
        ) from None


def _config_patterns(config: Any) -> Iterator[tuple[str, str]]:
    entries = config.get("data_files") or ()
    if isinstance(entries, dict):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    for entry in entries:
        if isinstance(entry, dict):
            for path in [entry["path"]] if isinstance(entry["path"], str) else entry["path"]:
                yield str(entry["split"]), str(PurePosixPath(config.get("data_dir") or "", path))


# Checks that the chosen images are held out


def _must_be_held_out(benchmark: Benchmark) -> bool:
    """Return whether it is an official set that also has a training split, and is listed to be scored."""
    return bool(benchmark.is_clean and benchmark.manifest.images and not benchmark.source.split)


def is_named_held_out(benchmark: Benchmark, set_path: str) -> bool:
    """Return whether a set's own name, such as me/ImageNet1K-val, says that it is only the held-out split."""
    name = next((part for part in reversed(set_path.split("/")) if not _HUB_FOLDER.fullmatch(part)), "")
    return split_named(name) == held_out_name(benchmark) and "train" not in name.lower()


def refuse_training_paths(benchmark: Benchmark, set_path: str, paths: Iterable[str], where: object) -> None:
    """Refuse an official set whose paths name only its training split, before it is listed or downloaded."""
    paths = list(paths)
    is_training = _must_be_held_out(benchmark) and set(map(split_named, paths)) == {"train"}
    if is_training and not is_named_held_out(benchmark, set_path):
        raise _training_images_error(benchmark, where, paths)


def _training_images_error(benchmark: Benchmark, where: object, paths: Iterable[str]) -> BenchbenchError:
    """Return the error for a set that seems to hold no held-out images."""
    split = held_out_name(benchmark)
    return BenchbenchError(
        f"{where} holds only training images ({some_of(sorted(paths), 2)}), and {benchmark.name} is scored "
        f"on held-out ones. Name the {split} split. If these are {split} images under the wrong name, put "
        f"them in a folder named {split} and name that."
    )


def check_held_out_images(
    benchmark: Benchmark,
    set_path: str,
    places: Collection[tuple[SetPart, str]],
    names: Iterable[str],
    where: str,
    stated: str | None,
) -> list[Notice]:
    """Refuse an official set's training images, and return a doubt where the images may be such.

    `places` are the containers and root folders of the images with these `names`. `stated` is the split that
    a column, a card or the label file's name puts them in.
    """
    if benchmark.source.split or not benchmark.is_clean:
        return []
    top = set_path.rpartition("/")[2]
    top_split = SPLIT_WORDS.get(top.lower())
    paths = {joined(top if top_split == "train" else "", part.file, root) for part, root in places}
    splits = set(map(split_named, paths))
    if stated and split_named(stated) != "train":
        splits = {split_named(stated) or stated}
    elif stated and splits == {None} and not top_split:
        # A folder named val may have been cut from the split that its rows still name.
        splits, paths = {"train"}, {f"its split {stated}"}
    if not _must_be_held_out(benchmark):
        is_asked = split_named(benchmark.source.asked_split or "") == "train"
        return (
            [
                note(f"The split named train is scored, as {option('split')} asks.")
                if is_asked
                else _only_train()
            ]
            if splits == {"train"}
            else []
        )
    names, containers = list(names), [part.container for part, _ in places]
    has_training_names = any(map(_TRAINING_NAME.fullmatch, names))
    is_named = is_named_held_out(benchmark, set_path)
    # Val images in a folder named train may be a part of val that someone trained on.
    may_be_misnamed = is_named or all(container.is_table for container in containers)
    is_val = benchmark.source.shows_val_images
    if may_be_misnamed and is_val and all(val_number(name) is not None for name in names):
        return []
    if "train" not in splits:
        if has_training_names:
            return [_NAMED_AS_TRAINING]
        is_recorded = any(container.split == "train" for container in containers)
        return [_RECORDED_TRAIN] if is_recorded and splits == {None} and not is_named else []
    if has_training_names or not is_named:
        raise _training_images_error(benchmark, where, paths)
    if len(names) != benchmark.manifest.images:
        return [_only_train()]
    text = (
        f"The split named train is scored as {held_out_name(benchmark)}, since the set's name says so and it "
        f"has {len(names):,} images."
    )
    return [note(text)]


def _only_train() -> Notice:
    return doubt(
        "training-images",
        "The data has only a split named train, and figures on training images are too good. Name a held-out "
        f"split, or if the model never saw this one, confirm it with {option('split', 'train')}.",
    )
