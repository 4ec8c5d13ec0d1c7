"""The listing of a data set's training images and its held-out images."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import find_data_set
from benchbench._core.errors import BenchbenchError, log
from benchbench._core.notices import Notice, doubt, note, settle, warn
from benchbench._core.text import counted, some_of
from benchbench._data.index import ImageIndex
from benchbench._data.left_out import absent_files
from benchbench._data.listing import SPLITS_NEEDED, list_images, with_image_facts
from benchbench._data.locate import named_location
from benchbench._data.shifts import count_copies, is_more_than_a_few
from benchbench._options import DataOptions, TrainOptions
from benchbench._results.schema import left_out_notices


class Splits(NamedTuple):
    """The indexes of the training and held-out images."""

    train: ImageIndex
    val: ImageIndex

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their labels."""
        return self.train.benchmark.class_map.labels


def list_splits(name: str, data: Path, options: TrainOptions) -> Splits:
    """List both splits of the set called `name`, and refuse an image that is in both."""
    reading = DataOptions(
        labels=options.labels,
        classes=options.classes,
        numbering=options.numbering,
        label_column=options.label_column,
        bit_depth=options.bit_depth,
    )
    train = _listed(find_data_set(name).with_source(split="train"), data, reading)
    val = _listed(train.benchmark.with_source(split="val"), options.val_data or data, reading)
    if shared := _shared_image(train, val):
        raise BenchbenchError(f"{shared} would be both trained and validated on. {SPLITS_NEEDED}")
    shown = set(train.labels.tolist())
    if absent := [name for label, name in enumerate(train.benchmark.class_map.labels) if label not in shown]:
        warn(f"{train.where} has no training image of {some_of(absent)}.")
    for split, image_index in (("the training images", train), ("the held-out images", val)):
        _settle(split, [*image_index.notices, *image_index.left_out_notices], options)
    _settle("the labelled images", _label_file_notices(train, val, options), options)
    log.info("%s to train on, and %s held out.", counted(len(train), "image"), f"{len(val):,}")
    return Splits(train, val)


def check_held_out(train: Collection[int], val: Collection[int], options: TrainOptions) -> None:
    """Stop if a real share of the held-out images are copies of training images, given their checksums."""
    if copies := count_copies(val, train):
        text = (
            f"{copies:,} of the {counted(len(val), 'held-out image')} are byte-identical to training images"
        )
        found = (
            doubt("training-images", f"{text}, so their accuracy is too good. Remove them from one split.")
            if is_more_than_a_few(copies, len(val))
            else note(f"{text}.")
        )
        _settle("the held-out images", [found], options)


def _settle(subject: str, notices: list[Notice], options: TrainOptions) -> None:
    for notice in settle(subject, notices, options.accept):
        notice.tell(subject.removeprefix("the ").capitalize())


def _label_file_notices(train: ImageIndex, val: ImageIndex, options: TrainOptions) -> list[Notice]:
    """Return the notices about lines of the label file that match neither split, or both."""
    if not (uses := [image_index.label_use for image_index in (train, val) if image_index.label_use]):
        unused = doubt(
            "labels", "The file of --labels labels none of them. Correct it, or leave --labels out."
        )
        return [unused] if options.labels else []
    absent = absent_files(set.intersection(*(use.absent for use in uses)), uses[0].path)
    notices = left_out_notices(absent, len(train) + len(val))
    if len(uses) > 1 and (both := uses[0].used & uses[1].used):
        notices.append(
            doubt(
                "labels",
                f"Both splits have images named {some_of(sorted(both), 3)}, and one line of the label file "
                "labels both. Write each with its folder, as in train/1.png.",
            )
        )
    return notices


def _listed(benchmark: Benchmark, path: Path, options: DataOptions) -> ImageIndex:
    image_index = list_images(benchmark, named_location(benchmark, path), options)
    if image_index.sample:
        raise BenchbenchError(f"{path} is a packed sample, which is for eval. Name the set itself.")
    return with_image_facts(image_index, options)


def _shared_image(train: ImageIndex, val: ImageIndex) -> str | None:
    def members(image_index: ImageIndex) -> dict[tuple[str, int], int]:
        # By stamp, which is the same under any path or link to a file.
        return {
            (image_index.ids[image_index.image[entry]], image_index.file_version(entry) or -entry): entry
            for entry in range(len(image_index))
            if image_index.ids[image_index.image[entry]] in both
        }

    both = set(train.ids) & set(val.ids)
    held_out = members(val)
    return next((train.locate(entry) for key, entry in members(train).items() if key in held_out), None)
