"""Rows made up without a model, to test scoring alone."""

import numpy as np
import pyarrow as pa

from benchbench._benchmarks.registry import DATA_SETS
from benchbench._metrics.base import Outcomes, StoredBenchmark
from benchbench._metrics.score_run import score
from benchbench._results.schema import BenchmarkSetup
from tests.support.samples import val_id

CLEAN = (None, None)


def outcomes(benchmark, correct, labels=None, first_number=1):
    """`correct` maps (corruption, severity) to one flag per image; a shorter list covers the first images."""
    sizes = [len(flags) for flags in correct.values()]
    labels = np.arange(max(sizes)) % 1000 if labels is None else np.asarray(labels)
    ids = [val_id(label, number) for number, label in enumerate(labels.tolist(), first_number)]
    image = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
    right = np.concatenate(list(correct.values())).astype(bool)
    corruptions, severities = zip(*correct, strict=True)
    condition = np.repeat(np.arange(len(sizes)), sizes)
    table = pa.table(
        {
            "image": pa.DictionaryArray.from_arrays(image, ids),
            "corruption": pa.array(corruptions, pa.string()).dictionary_encode().take(condition),
            "severity": pa.array(severities, pa.int8()).take(condition),
            "label": labels[image].astype(np.int32),
            "rank": np.where(right, 1, 9).astype(np.int32),
            "confidence": np.full(len(image), 0.5, dtype=np.float32),
            "checksum": np.arange(len(image)),
            **{name: pa.nulls(len(image), pa.int32()) for name in ("width", "height", "traits", "partner")},
        }
    )
    return Outcomes.of(DATA_SETS[benchmark], table)


def scored(rows, clean=None):
    setup = BenchmarkSetup(protocol=1, preprocess="standard", geometry=[], standard=True)
    return score(rows, setup, lambda _: clean and StoredBenchmark(clean, setup))


def with_accuracy(accuracy, images):
    return np.arange(images) < round(accuracy * images)
