"""A map-style torch Dataset as a table of images."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.sizes import Size
from benchbench._data.containers.base import Read, already_read, check_member_count, checksum
from benchbench._data.containers.folder import read_file
from benchbench._data.containers.table import Table
from benchbench._data.in_memory.items import NORMALISED, BadItem, Item, encoded
from benchbench._data.in_memory.wrappers import (
    class_list,
    hidden_order_doubts,
    named_labels,
    origins_of,
    reads_items_as,
    splits_of,
)
from benchbench._data.index import evenly

MAX_KEPT_BYTES = 1_000_000_000
"""Listing reads every item for its label. It keeps this much, and the other items are read again."""

_ITEMS_READ_TWICE = 16
_MIN_ITEMS_FOR_WORKERS = 64
_FOLDERS = "torchvision.datasets.folder"
_RESIZES = re.compile(r"Resize|Crop|MaxSize|ImageClassification")


class TorchDataset(Table):
    """A container for a map-style Dataset, or anything else that has a length and items by index."""

    resizes = False
    """Whether its own transform resizes or crops, so that its images are ready for the model."""
    is_rounded = False
    _is_relabelled = False

    def __init__(
        self,
        dataset: Any,
        name: str,
        benchmark: Benchmark,
        loader: Any = None,
        collate: Callable[[Any], Any] | None = None,
    ) -> None:
        """Take as `loader` the user's DataLoader, whose workers then read the items and apply `collate`."""
        super().__init__(Path(name), stamp=0)
        self._items, self._loader = _Encoded(dataset, name, benchmark.label_column, collate), loader
        self.root = Path(dataset.root).resolve() if _is_image_folder(dataset) else None
        """The folder that it reads, if it is an ImageFolder."""
        check_member_count(self.path, len(dataset))
        origins = origins_of(dataset)
        parts = {id(origin.dataset): origin.dataset for origin in origins}.values()
        if any("Normalize(" in _transform_text(part) for part in parts):
            raise BenchbenchError(f"The transform of {name} normalises its images. {NORMALISED}")
        self.resizes = any(_RESIZES.search(_transform_text(part)) for part in parts)
        samples = (
            [part.samples[place] for part, place in origins] if all(map(_is_image_folder, parts)) else []
        )
        is_plain = not collate and all(map(_reads_plain_files, parts))
        self._files = [str(path) for path, _ in samples] if is_plain else []
        self.tensor_sizes: set[Size | None] = set()
        self._kept: dict[int, bytes] = {}
        self._checksums: list[int] = []
        labels = [label for _, label in samples] if self._files else self._read_all()
        lists = {id(part): class_list(part, benchmark, self.label_column) for part in parts}
        if self._is_relabelled:
            lists = dict.fromkeys(lists, ())
        elif not any(isinstance(label, str) for label in labels):
            self.notices = [
                notice
                for part in parts
                if not lists[id(part)]
                for notice in hidden_order_doubts(part, benchmark.own_classes, labels, name)
            ]
        labels, classes = named_labels(labels, origins, lists, benchmark.own_classes, name)
        self._label_with(labels, classes, benchmark)
        self.splits = splits_of(origins, benchmark) or self.splits
        if getattr(dataset, "train", None) is True:
            self.splits = ["train"] * len(labels)
        names = [Path(path).name for path, _ in samples]
        are_distinct = len(set(zip(labels, names, strict=False))) == len(labels)
        for key in range(len(labels)):
            self._add("", names[key] if are_distinct and not benchmark.is_cifar else "")

    def _read_all(self) -> list[int | str]:
        labels, splits, room = [], [], MAX_KEPT_BYTES
        for key, item in enumerate(self._read(range(len(self._items)))):
            labels.append(item.label)
            splits.append(item.split.lower())
            self.label_column = item.label_key
            self._is_relabelled |= item.is_relabelled
            self._checksums.append(checksum(item.content))
            self.tensor_sizes.add(item.tensor_size)
            self.is_rounded |= item.is_rounded
            self.resizes |= item.is_model_input
            if (room := room - len(item.content)) >= 0:
                self._kept[key] = item.content
        self.splits = splits if any(splits) else ()
        again = evenly(len(labels), _ITEMS_READ_TWICE)
        for key, item in zip(again, self._read(again), strict=True):
            self._check_unchanged(key, item)
        return labels

    def _read(self, keys: Sequence[int]) -> Iterator[Item]:
        items: Iterable[Item | BenchbenchError] = map(self._items.__getitem__, keys)
        if getattr(self._loader, "num_workers", 0) and len(keys) >= _MIN_ITEMS_FOR_WORKERS:
            items = _with_workers(self._items, keys, self._loader)
        for item in items:
            if isinstance(item, BenchbenchError):
                raise item
            yield item

    def _check_unchanged(self, key: int, item: Item) -> None:
        if checksum(item.content) != self._checksums[key]:
            raise BenchbenchError(
                f"Item {key} of {self.path} gives another image each time it is read, so the figures would "
                "not repeat. Use the validation transform, without random augmentation."
            )

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        """Yield a reader of each image. The Dataset is only ever used from the calling thread."""
        keys = list(keys)
        if self._files:
            yield from (partial(read_file, self._files[key]) for key in keys)
            return
        others = self._read([key for key in keys if key not in self._kept])
        for key in keys:
            if (content := self._kept.get(key)) is None:
                self._check_unchanged(key, item := next(others))
                content = item.content
            yield already_read(content, self._checksums[key])

    def stamp(self, key: int) -> int | None:
        """Return the checksum of an item. A file has no stamp here, so its bytes are compared."""
        return None if self._files else self._checksums[key]

    def locate(self, key: int) -> str:
        """Return the item's file or number."""
        return self._files[key] if self._files else f"item {key} of {self.path}"


class _Encoded:
    """A Dataset of another's items in encoded form. Errors are returned, so that workers pass them on."""

    def __init__(
        self, dataset: Any, name: str, label_key: str | None, collate: Callable[[Any], Any] | None
    ) -> None:
        self._dataset, self._label_key, self._collate = dataset, label_key, collate
        self._name = f"{name}, after its collate_fn," if collate else name

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: int) -> Item | BenchbenchError:
        try:
            return encoded(self._dataset[key], self._label_key, self._collate)
        except BadItem as error:
            return BenchbenchError(f"Item {key} of {self._name} {error}")
        except Exception as error:
            failure = BenchbenchError(
                f"Cannot read item {key} of {self._name} ({describe(error)}). Repair it, or leave it out "
                "with torch.utils.data.Subset."
            )
            failure.__cause__ = error
            return failure


def _as_it_is(items: list[Any]) -> list[Any]:
    return items


def _with_workers(items: Any, keys: Sequence[int], loader: Any) -> Iterator[Item | BenchbenchError]:
    import torch

    batches = torch.utils.data.DataLoader(
        items,
        batch_size=16,
        sampler=keys,
        num_workers=loader.num_workers,
        collate_fn=_as_it_is,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # The default would draw from the caller's generator.
    )
    return (item for batch in batches for item in batch)


def _transform_text(dataset: Any) -> str:
    return repr(getattr(dataset, "transform", None) or getattr(dataset, "transforms", None))


def _is_image_folder(dataset: Any) -> bool:
    return reads_items_as(dataset, _FOLDERS, "ImageFolder")


def _reads_plain_files(dataset: Any) -> bool:
    """Return whether its items are its files and nothing more. Reading those directly is much faster."""
    return (
        _is_image_folder(dataset)
        and dataset.loader is sys.modules[_FOLDERS].default_loader
        and dataset.transform is dataset.target_transform is None
    )
