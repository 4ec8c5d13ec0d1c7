"""Checks that a clean set's training images are never taken for its held-out ones.

The Hub calls a set's only split train, whatever it holds. Such a split is scored as an official set only if
it is a table of images with val's names, or if the name of the set itself says that it is held out.
"""

import re
from collections.abc import Iterable

from benchbench._benchmarks.base import Benchmark, val_number
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, doubt, note
from benchbench._core.text import some_of
from benchbench._data.containers.base import joined
from benchbench._data.listing.layout import SPLIT_WORDS, ImageGroup, held_out_name, split_named

_TRAINING_NAME = re.compile(r"(n[0-9]{8})_[0-9]+(_\1)?\.JPEG")
# What the Hub and its cache put between a set's name and its files.
_HUB_FOLDER = re.compile(
    r"data|default|snapshots|[0-9a-f]{40}|(partial-)?train(ing)?|train-.*|[0-9]+\.parquet"
)
_ONLY_TRAIN = doubt(
    "training-images",
    "The data has only a split named train, and figures on training images are too good. Name a held-out "
    "split, or if the model never saw this one, confirm it with --split 'train'.",
)
_ASKED_FOR_TRAIN = note("The split named train is scored, as --split asks.")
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


def _must_be_held_out(benchmark: Benchmark) -> bool:
    """Return whether it is an official set that also has a training split, and is listed to be scored."""
    return bool(benchmark.is_clean and benchmark.manifest.images and not benchmark.split)


def is_named_held_out(benchmark: Benchmark, set_path: str) -> bool:
    """Return whether a set's own name, such as me/ImageNet1K-val, says that it is only the held-out split."""
    name = next((part for part in reversed(set_path.split("/")) if not _HUB_FOLDER.fullmatch(part)), "")
    return split_named(name) == held_out_name(benchmark) and "train" not in name.lower()


def check_paths(benchmark: Benchmark, set_path: str, paths: Iterable[str], where: object) -> None:
    """Refuse an official set whose paths name only its training split, before it is listed or downloaded."""
    paths = list(paths)
    is_training = _must_be_held_out(benchmark) and set(map(split_named, paths)) == {"train"}
    if is_training and not is_named_held_out(benchmark, set_path):
        raise training_images_error(benchmark, where, paths)


def training_images_error(benchmark: Benchmark, where: object, paths: Iterable[str]) -> BenchbenchError:
    """Return the error for a set that seems to hold no held-out images."""
    split = held_out_name(benchmark)
    return BenchbenchError(
        f"{where} holds only training images ({some_of(sorted(paths), 2)}), and {benchmark.name} is scored "
        f"on held-out ones. Name the {split} split. If these are {split} images under the wrong name, put "
        f"them in a folder named {split} and name that."
    )


def check_images(
    benchmark: Benchmark, set_path: str, groups: list[ImageGroup], where: str, stated: str | None
) -> list[Notice]:
    """Refuse an official set's training images, and return a doubt where the images may be such.

    `stated` is the split that a column, a card or the label file's name puts them in.
    """
    if benchmark.split or not benchmark.is_clean:
        return []
    name = set_path.rpartition("/")[2]
    paths = {
        joined(name if name.lower() in ("train", "training") else "", group.part.file, group.parsed.root)
        for group in groups
    }
    splits = set(map(split_named, paths))
    if stated and split_named(stated) != "train":
        splits = {split_named(stated) or stated}
    elif stated and splits == {None} and SPLIT_WORDS.get(name.lower(), "train") == "train":
        # A folder named val may have been cut from the split that its rows still name.
        splits, paths = {"train"}, {f"its split {stated}"}
    if not _must_be_held_out(benchmark):
        if splits != {"train"}:
            return []
        return [_ASKED_FOR_TRAIN if split_named(benchmark.asked_split or "") == "train" else _ONLY_TRAIN]
    names = [name for group in groups for name in group.names]
    has_training_names = any(map(_TRAINING_NAME.fullmatch, names))
    is_named = is_named_held_out(benchmark, set_path)
    # Val images in a folder named train may be a part of val that someone trained on.
    may_be_misnamed = is_named or all(group.part.container.is_table for group in groups)
    if may_be_misnamed and benchmark.shows_val_images and all(val_number(name) is not None for name in names):
        return []
    if "train" not in splits:
        is_recorded = not is_named and any(group.part.container.split == "train" for group in groups)
        is_recorded &= splits == {None}
        return [_NAMED_AS_TRAINING] if has_training_names else [_RECORDED_TRAIN] if is_recorded else []
    if has_training_names or not is_named:
        raise training_images_error(benchmark, where, paths)
    if len(names) != benchmark.manifest.images:
        return [_ONLY_TRAIN]
    return [
        note(
            f"The split named train is scored as {held_out_name(benchmark)}, since the set's name says so "
            f"and it has {len(names):,} images."
        )
    ]
