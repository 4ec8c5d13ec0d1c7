"""Whole run folders made from arrays, without a model or images."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchbench._benchmarks.registry import DATA_SETS
from benchbench._manifests import read_manifest
from benchbench._metrics.score_run import RunScorer
from benchbench._results.files import predictions_path
from benchbench._results.folder import RunFolder, RunRecord, write_result
from benchbench._results.rows import ROW_SCHEMA, RowsHeader, data_checksum, write_rows
from benchbench._results.schema import Environment, ModelInfo

FIRST_CHECKSUM = 0


def made_run(folder, correct, *, name=None, shown=None, setup=None, **model):
    """`correct` maps benchmarks to flags: one per image, or a row of them for each of the first conditions.

    `shown` marks the flags that become rows, `setup` changes each benchmark's record, and `model` the
    model's. Runs of one `name` are the same model.
    """
    name = name or Path(folder).name
    facts = {"arch": "net", "parameters": 1_000_000, "gmacs": 0.5, "interpolation": "bilinear"}
    info = ModelInfo(
        sha256=hashlib.sha256(ascii(name).encode()).hexdigest(),
        **facts | {"mean": (0, 0, 0), "std": (1, 1, 1), "input_size": 224} | model,
    )
    environment = Environment(versions={"benchbench": "0"}, hardware={"device": "cpu"})
    record = RunRecord(
        format=1, name=name, model=info, precision="fp32", probe=[0.0], environments=[environment]
    )
    run = RunFolder(Path(folder), record)
    run.claim((), overwrite=True)
    for key, flags in correct.items():
        benchmark, flags = DATA_SETS[key], np.atleast_2d(flags)
        is_shown = shown if shown is not None and shown.shape == flags.shape else np.ones_like(flags, bool)
        rows = _rows(benchmark, flags, is_shown)
        changed = {"data_checksum": data_checksum(rows), **(setup or {})}
        stored = benchmark.setup(info, "standard").model_copy(update=changed)
        write_rows(
            predictions_path(run.path, key), RowsHeader(format=1, model=record.digest, setup=stored), rows
        )
    return write_result(RunScorer(run).result_with_new_rows(benchmark), run.path)


def chances(seed, accuracy, images, conditions=75):
    """Flags in which some images are harder than others. One seed gives nested errors at any accuracy."""
    generator = np.random.default_rng(seed)
    return (generator.random(images) + generator.random((conditions, images)) * 0.4) % 1 < accuracy


def _rows(benchmark, flags, is_shown):
    condition, image = (codes.astype(np.int32) for codes in np.nonzero(is_shown))
    classes = read_manifest(benchmark.name).classes
    names = [classes[number % len(classes)] for number in range(flags.shape[1])]
    ids = [f"{name}/ILSVRC2012_val_{number:08d}.JPEG" for number, name in enumerate(names, 1)]
    index = {name: position for position, name in enumerate(benchmark.class_map.labels)}
    label, right = np.array([index[name] for name in names])[image], flags[condition, image].astype(bool)
    conditions = benchmark.conditions
    columns = {
        "benchmark": pa.DictionaryArray.from_arrays(np.zeros_like(image), [benchmark.name]),
        "image": pa.DictionaryArray.from_arrays(image, ids),
        "corruption": pa.array([item.corruption for item in conditions], pa.string())
        .dictionary_encode()
        .take(condition),
        "severity": pa.array([item.severity for item in conditions], pa.int8()).take(condition),
        "label": label,
        "prediction": np.where(right, label, (label + 1) % len(index)),
        "rank": np.where(right, 1, 9),
        "confidence": np.full(len(image), 0.5),
        "loss": np.full(len(image), 1.0),
        "checksum": FIRST_CHECKSUM + image.astype(np.int64) * 1000 + condition,
        "stamp": np.zeros_like(image),
    }
    empty = {
        field.name: pa.nulls(len(image), field.type) for field in ROW_SCHEMA if field.name not in columns
    }
    return pa.table(columns | empty).select(ROW_SCHEMA.names).cast(ROW_SCHEMA)


def as_stored_earlier(folder):
    """Rewrite a run's result.json as a release without ReaL and effective robustness wrote it."""
    file = Path(folder, "result.json")
    content = json.loads(file.read_text())
    for benchmark in content["benchmarks"].values():
        benchmark["metrics"].pop("real_top1", None)
        if benchmark["metrics"].pop("effective_robustness", None):
            del benchmark["clean"]
        benchmark["counts"] = benchmark["withheld"] = None
    file.write_text(json.dumps(content))
    return folder
