"""Data sets that are Python objects: a map-style Dataset or a DataLoader, as a table of images.

`dataset_items.py` turns each item into an image file, and `dataset_labels.py` finds what its label means.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import Notice, assumption
from benchbench._core.sizes import Size
from benchbench._core.text import some_of
from benchbench._data.containers.arrow import HuggingFaceDataset
from benchbench._data.containers.base import Read, already_read, check_member_count, checksum
from benchbench._data.containers.dataset_items import (
    MODEL_INPUT,
    NORMALISED,
    BadItem,
    Item,
    collated_alone,
    encoded,
)
from benchbench._data.containers.dataset_labels import (
    class_list,
    groups_of,
    hidden_order_doubts,
    is_instance,
    named_labels,
    origins_of,
    reads_items_as,
    splits_of,
)
from benchbench._data.containers.folder import read_file
from benchbench._data.containers.table import ImageTable, NoImageColumn
from benchbench._data.index import ImageIndex, evenly
from benchbench._data.splits import find_asked_split
from benchbench._options import Options

MAX_KEPT_BYTES = 1_000_000_000
"""Listing reads every item for its label. It keeps this much, and the other items are read again."""

_ITEMS_READ_TWICE = 16
_MIN_ITEMS_FOR_WORKERS = 64
_ROUNDED = (
    "Assumed that the values of {} may be rounded to 256 levels, which can change a close prediction. To "
    "avoid that, give PIL images, and pass the steps that follow as transform=."
)
_FOLDERS = "torchvision.datasets.folder"
_RESIZES = re.compile(r"Resize|Crop|MaxSize|ImageClassification")


def open_object(given: Any, name: str, benchmark: Benchmark) -> ImageTable:
    """Return the container of a Dataset, a DataLoader or a `datasets.Dataset`. `name` is for messages."""
    loader = given if is_instance(given, "torch.utils.data", "DataLoader") else None
    dataset = given.dataset if loader is not None else given
    if isinstance(dataset, Mapping) and (split := find_asked_split(benchmark, list(map(str, dataset)))):
        table = open_object(dataset[split], name, benchmark)
        table.splits = table.splits or [split] * len(table.names)
        return table
    if isinstance(dataset, Mapping):
        raise BenchbenchError(
            f"{name} holds several data sets ({some_of(dataset)}). Give one, as in "
            f"dataset[{next(reversed(list(dataset)), 'test')!r}]."
        )
    is_stream = is_instance(dataset, "torch.utils.data", "IterableDataset")
    if is_stream or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise BenchbenchError(
            f"{name} cannot be read by index. Give a map-style Dataset, or collect its items first, as in "
            "list(dataset)."
        )
    if loader is not None:
        dataset = _sampled_part(loader, name)
    if not len(dataset):
        raise BenchbenchError(f"{name} is empty. Give a data set that has images.")
    dataset = _as_selection(dataset)
    collate = None if loader is None else _collate(loader)
    is_table = (
        is_instance(dataset, "datasets", "Dataset") and "transform" not in dataset.format["format_kwargs"]
    )
    if is_table and not collate:
        with suppress(NoImageColumn):
            if MODEL_INPUT not in dataset.column_names or getattr(
                dataset.features[MODEL_INPUT], "decode", False
            ):
                return HuggingFaceDataset(dataset, name, benchmark)
        dataset = dataset.with_format("numpy")
    if benchmark.manifest.corruptions:
        raise BenchbenchError(
            f"{benchmark.name} needs each image's corruption and severity, which {name} does not give. Give "
            "the path of its files."
        )
    return TorchDataset(dataset, name, benchmark, loader, collate)


def _collate(loader: Any) -> Callable[[Any], Any] | None:
    """Return a function that passes one item through the loader's own collate_fn, if it has one."""
    from torch.utils import data

    if loader.collate_fn in (data.default_collate, data.default_convert):
        return None
    return loader.collate_fn if loader.batch_sampler is None else partial(collated_alone, loader.collate_fn)


def _sampled_part(loader: Any, name: str) -> Any:
    """Return the items that a DataLoader draws from. Its order, batches and `drop_last` do not matter."""
    from torch.utils import data

    sampler = loader.sampler
    if loader.batch_sampler is not None:
        sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    is_whole = isinstance(sampler, data.SequentialSampler | data.RandomSampler | data.DistributedSampler)
    if is_whole and (isinstance(sampler, data.DistributedSampler) or len(sampler) == len(loader.dataset)):
        return loader.dataset
    indices = sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else sampler
    if not (isinstance(indices, list | tuple | range) or hasattr(indices, "tolist")):
        raise BenchbenchError(
            f"Cannot tell which items {name} draws with its {type(sampler).__name__}. Give those items as "
            "torch.utils.data.Subset(dataset, indices)."
        )
    # A batch sampler may be a list of batches.
    return data.Subset(loader.dataset, np.unique(np.hstack([[], *indices])).astype(int).tolist())


def _as_selection(dataset: Any) -> Any:
    """Return a Subset of a `datasets.Dataset` in that library's own form, and anything else as it is."""
    if not reads_items_as(dataset, "torch.utils.data", "Subset"):
        return dataset
    origins = origins_of(dataset)
    inner = origins[0].dataset
    is_one_table = is_instance(inner, "datasets", "Dataset") and all(
        item.dataset is inner for item in origins
    )
    return inner.select([item.place for item in origins]) if is_one_table else dataset


class TorchDataset(ImageTable):
    """A map-style Dataset, or anything else that has a length and items by index."""

    resizes = False
    """Whether its own transform resizes or crops, so that its images are ready for the model."""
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
        super().__init__(Path(name), version=0)
        self._items, self._loader = _Encoded(dataset, name, benchmark.source.label_column, collate), loader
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
        self.notices: list[Notice] = []
        labels = [label for _, label in samples] if self._files else self._read_all()
        lists = {id(part): class_list(part, benchmark, self.label_column) for part in parts}
        if self._is_relabelled:
            lists = dict.fromkeys(lists, ())
        elif not any(isinstance(label, str) for label in labels):
            self.notices += [
                notice
                for part in parts
                if not lists[id(part)]
                for notice in hidden_order_doubts(part, benchmark.source.own_classes, labels, name)
            ]
        labels, classes = named_labels(labels, origins, lists, benchmark.source.own_classes, name)
        self._label_with(labels, classes, benchmark)
        self.splits = splits_of(origins, benchmark) or self.splits
        self.groups = groups_of(origins, benchmark)
        if getattr(dataset, "train", None) is True:
            self.splits = ["train"] * len(labels)
        names = [Path(path).name for path, _ in samples]
        are_distinct = len(set(zip(labels, names, strict=False))) == len(labels)
        for key in range(len(labels)):
            self._add("", names[key] if are_distinct and not benchmark.source.is_cifar else "")

    def _read_all(self) -> list[int | str]:
        labels, splits, room, is_rounded = [], [], MAX_KEPT_BYTES, False
        for key, item in enumerate(self._read(range(len(self._items)))):
            labels.append(item.label)
            splits.append(item.split.lower())
            self.label_column = item.label_key
            self._is_relabelled |= item.is_relabelled
            self._checksums.append(checksum(item.content))
            self.tensor_sizes.add(item.tensor_size)
            is_rounded |= item.is_rounded
            self.resizes |= item.is_model_input
            if (room := room - len(item.content)) >= 0:
                self._kept[key] = item.content
        self.splits = splits if any(splits) else ()
        if is_rounded:
            self.notices.append(assumption(_ROUNDED.format(self.path)))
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

    def file_version(self, key: int) -> int | None:
        """Return the checksum of an item. A file has no version here, so its bytes are compared."""
        return None if self._files else self._checksums[key]

    def locate(self, key: int) -> str:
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


def _with_workers(items: Any, keys: Sequence[int], loader: Any) -> Iterator[Item | BenchbenchError]:
    import torch

    batches = torch.utils.data.DataLoader(
        items,
        batch_size=16,
        sampler=keys,
        num_workers=loader.num_workers,
        collate_fn=list,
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


def _datasets(image_index: ImageIndex) -> list[TorchDataset]:
    return [container for container in image_index.containers if isinstance(container, TorchDataset)]


def _tensor_sizes(image_index: ImageIndex) -> set[Size | None]:
    """Return the sizes of an own set's float tensors. None stands for any other image."""
    found = _datasets(image_index) if image_index.benchmark.source.is_custom else []
    return {size for dataset in found for size in dataset.tensor_sizes} or {None}


def holds_tensors(image_index: ImageIndex) -> bool:
    """Return whether an own set is a Dataset of float tensors."""
    return None not in _tensor_sizes(image_index)


def without_second_resize(options: Options, sets: Iterable[ImageIndex], *, is_live_module: bool) -> Options:
    """Return the options with --preprocess none, if the Datasets' images are ready for the model.

    They are if a Dataset's transform resizes them. They also are if they are tensors of one size, and go to
    a module whose size nobody has stated.
    """
    sets = list(sets)
    sizes = {size for found in sets for size in _tensor_sizes(found)}
    is_open = is_live_module and not (options.model.input_size or options.data.transform is not None)
    is_unstated = options.data.preprocess in (None, "standard")
    if is_open and is_unstated and len(sizes) == 1 and None not in sizes:
        return replace(options, data=replace(options.data, preprocess="none"))
    resized = [found for found in sets if any(dataset.resizes for dataset in _datasets(found))]
    if not resized or not is_unstated:
        return options
    if options.data.transform is not None:
        raise BenchbenchError(
            f"{resized[0].where} resizes its images itself, and {option('transform')} would do so again. "
            "Keep one."
        )
    for other in (found for found in sets if found not in resized):
        if not other.benchmark.is_precropped:
            raise BenchbenchError(
                f"{resized[0].where} resizes its images itself, and {other.where} would be resized in "
                "another way. Give the data set no transform, and pass yours as transform=, which applies "
                "to all sets alike."
            )
    return replace(options, data=replace(options.data, preprocess="none"))
