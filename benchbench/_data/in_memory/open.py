"""Opening of the Python object that was given for a data set."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import some_of
from benchbench._data.containers.table import NoImageColumn, Table
from benchbench._data.in_memory.hugging_face import HuggingFaceDataset
from benchbench._data.in_memory.items import MODEL_INPUT, collated_alone
from benchbench._data.in_memory.torch_dataset import TorchDataset
from benchbench._data.in_memory.wrappers import is_instance, origins_of, reads_items_as
from benchbench._data.splits import find_asked_split


def open_object(given: Any, name: str, benchmark: Benchmark) -> Table:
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
