"""Writing and reading of packs: single Parquet files that hold a sample's image files and its plan."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Final, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import model_validator

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, doubt, texts, warning_texts
from benchbench._core.text import loosely, some_of
from benchbench._data.containers.base import UnreadableImage, damaged_error, reason_of
from benchbench._data.containers.parquet import PACK_KEY, Parquet
from benchbench._data.decode.pixels import decode
from benchbench._data.index import ImageIndex, ImageRef, find_twins
from benchbench._metrics.base import condition_codes
from benchbench._metrics.migration import with_kinds
from benchbench._results.files import check_format, output_file
from benchbench._results.rows import GROUP_COLUMN
from benchbench._results.schema import Grouping, LeftOut, Record, Sample, Subset

PACK_FORMAT: Final = 1

# The Hub's layout, so that other tools open it too.
_SCHEMA = pa.schema(
    [
        ("image", pa.struct([("bytes", pa.binary()), ("path", pa.string())])),
        ("label", pa.int32()),
        ("turn", pa.int64()),  # The row's place in the plan that drew the sample.
    ]
)
_CONDITION_FIELDS = [pa.field("corruption", pa.string()), pa.field("severity", pa.int8())]
_ROW_GROUP = 256
_FOOTER_KEY = b"benchbench.pack.end"
"""Some stored packs have a second header under this key, which replaces the first."""


class _Header(Record):
    """The JSON in a pack's Parquet metadata."""

    format: Literal[1]
    benchmark: str
    classes: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    variant: str | None = None
    generated: bool = False
    subset: Subset | None = None
    sample: Sample | None = None
    assumptions: list[str] = []  # noqa: RUF012
    warnings: list[str] = []  # noqa: RUF012
    left_out: list[LeftOut] = []  # noqa: RUF012
    rows: int | None = None
    grouping: Grouping | None = None
    notices: list[Notice] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_kinds(cls, fields: Any) -> Any:
        return with_kinds(fields, assumptions="assumption", warnings="earlier-release")


def write_pack(image_index: ImageIndex, path: Path, advance: Callable[[int], None]) -> int:
    """Write the index's images to a pack, with their bytes unchanged, and return how many there are."""
    benchmark = image_index.benchmark
    _check_replaceable(image_index, path)
    order = [_class_order_marker(benchmark)] if image_index.assumes_class_order else []
    header = _Header(
        format=PACK_FORMAT,
        benchmark=benchmark.name,
        classes=list(benchmark.source.own_classes),
        variant=benchmark.source.variant,
        generated=benchmark.source.generated,
        subset=benchmark.source.subset,
        sample=image_index.sample,
        assumptions=[*order, *texts(image_index.notices, "assumption")],
        warnings=warning_texts(image_index.notices),
        notices=image_index.notices or None,
        left_out=image_index.left_out,
        rows=len(image_index),
        grouping=image_index.grouping,
    )
    fields = [*_SCHEMA, *(_CONDITION_FIELDS if benchmark.manifest.corruptions else [])]
    fields += [pa.field(GROUP_COLUMN, pa.string())] if image_index.groups else []
    schema = pa.schema(fields, {PACK_KEY: header.model_dump_json(exclude_none=True)})
    rows, count = _rows(image_index), 0
    with (
        output_file(path) as stream,
        pq.ParquetWriter(stream, schema, use_dictionary=["corruption"], write_page_checksum=True) as writer,
    ):
        while group := list(islice(rows, _ROW_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))
            count += len(group)
            advance(len(group))
        if not count:
            raise BenchbenchError(f"{image_index.where} has none of the images planned. Check the set.")
    return count


def _class_order_marker(benchmark: Benchmark) -> str:
    """Return how format 1 stores `assumes_class_order`. It is never shown, and must not be reworded."""
    start = "Took the model's outputs, unless it names them, to be in the order"
    return f"{start} {some_of(benchmark.source.own_classes)}. Say so with --classes FILE."


def _check_replaceable(image_index: ImageIndex, path: Path) -> None:
    if not path.exists():
        return
    try:
        is_pack = path.is_file() and PACK_KEY in (pq.read_metadata(path).metadata or {})
    except (OSError, pa.ArrowException):
        is_pack = False
    if not is_pack or any(path.samefile(container.path) for container in image_index.containers):
        raise BenchbenchError(
            f"{path} exists and is {'the data being read' if is_pack else 'not a packed sample'}. "
            f"Name another file with {option('out')}."
        )


def _rows(image_index: ImageIndex) -> Iterator[dict[str, object]]:
    plan, places, source = image_index.plan, image_index.place_in_plan, image_index.benchmark.source
    for entry, item in enumerate(image_index.all_items()):
        place: int | None = entry if places is None else int(places[entry])
        if plan:
            place = plan.place_of(source.photograph_of(item.image), item.condition)
        yield {
            "image": {"bytes": _checked_bytes(image_index.benchmark, item), "path": item.image},
            "label": item.label,
            "turn": place,
            GROUP_COLUMN: image_index.groups and image_index.groups[image_index.image[entry]],
            "corruption": item.condition.corruption,
            "severity": item.condition.severity,
        }


def _checked_bytes(benchmark: Benchmark, item: ImageRef) -> bytes:
    """Return a file's bytes if it decodes, so that no broken file gets into a pack."""
    try:
        content = item.read()[0]
        decode(content, benchmark.source.stored_size(item.condition.corruption))
    except (OSError, UnreadableImage) as error:
        raise BenchbenchError(f"Cannot pack {item.locate()}: {reason_of(error)}. Replace the file.") from None
    return content


def read_pack(benchmark: Benchmark, pack: Parquet) -> ImageIndex:
    """Return the index of a pack, with the ids and labels that were stored in it."""
    path = pack.path
    try:
        facts = json.loads(pq.read_metadata(path).metadata.get(_FOOTER_KEY) or pack.pack_header or "")
        check_format(path, facts["format"], PACK_FORMAT)
        header = _Header.model_validate(facts)
        benchmark = _as_packed(benchmark, header, path)
        conditions = [field.name for field in _CONDITION_FIELDS] if benchmark.manifest.corruptions else []
        with path.open("rb") as stream:
            file = pq.ParquetFile(stream, read_dictionary=conditions[:1], page_checksum_verification=True)
            table = file.read(["image.path", "label", "turn", *conditions]).flatten()
            grouping = header.grouping if _has_asked_groups(benchmark, header) else None
            of_rows = file.read([GROUP_COLUMN])[0].to_pylist() if grouping else []
        _check_cells(benchmark, path, table)
        image, ids = pd.factorize(table["image.path"].to_pandas())
        labels = np.zeros(len(ids), dtype=np.int32)
        labels[image] = table["label"].to_numpy()
        condition = condition_codes(benchmark, table)
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise damaged_error(path, error) from None
    image_index = ImageIndex(
        benchmark,
        str(path),
        [pack],
        container=np.zeros(len(table), dtype=np.int32),
        key=np.arange(len(table)),
        condition=condition,
        image=image,
        ids=list(ids),
        labels=labels,
        groups=list(dict(zip(image.tolist(), of_rows, strict=False)).values()) or None,
        grouping=grouping,
        assumes_class_order=_class_order_marker(benchmark) in header.assumptions,
        sample=header.sample,
        place_in_plan=table["turn"].to_numpy(),
        listed=header.sample.drawn_from if header.sample else None,
        notices=[item for item in header.notices or () if item.text != _class_order_marker(benchmark)]
        + _shortfall(header, table),
        left_out=header.left_out,
    )
    if twins := find_twins(benchmark, condition, image, image_index.ids):
        raise _altered(
            path, f"rows {twins[0]} and {twins[1]} are both {ids[image[twins[0]]]}, which would count twice"
        )
    if header.rows not in (None, len(table)):
        raise _altered(path, f"it has {len(table):,} rows, and was packed with {header.rows:,}")
    if len(table["turn"].unique()) < len(table):
        raise _altered(path, "two rows have the same position in its plan")
    return image_index


def _has_asked_groups(benchmark: Benchmark, header: _Header) -> bool:
    packed = header.grouping.columns if header.grouping else ()
    return set(map(loosely, packed)) == set(map(loosely, benchmark.source.group_by))


def _altered(path: Path, sign: str) -> BenchbenchError:
    return BenchbenchError(f"{path} has changed since it was packed: {sign}. Pack the set again.")


def _check_cells(benchmark: Benchmark, path: Path, table: pa.Table) -> None:
    """Refuse a row with a label, condition or position in the plan that `data pack` cannot have written."""
    if not len(table):
        raise _altered(path, "it has no rows")
    if empty := [name for name in table.column_names if table[name].null_count]:
        raise _altered(path, f"its column {empty[0]} has empty cells")
    rows, manifest, shown = table.to_pandas(), benchmark.manifest, set(benchmark.class_map.shown)
    positions = {name: index for index, name in enumerate(benchmark.class_map.labels) if name in shown}
    is_sound = {
        # An id starts with its class.
        "label": rows["label"] == rows["image.path"].str.rpartition("/")[0].map(positions),
        "turn": rows["turn"] >= 0,
    }
    if manifest.corruptions:
        is_sound["corruption"] = rows["corruption"].isin(list(manifest.corruptions))
        is_sound["severity"] = rows["severity"].isin(manifest.severities)
    for column, fits in is_sound.items():
        if not fits.all():
            row = int(fits.argmin())
            raise _altered(
                path, f"row {row} ({rows['image.path'][row]}) has the {column} {rows[column][row]}"
            )


def _shortfall(header: _Header, table: pa.Table) -> list[Notice]:
    """Return a doubt if a pack that does not record its length has gaps in its plan."""
    if header.rows is not None or (header.subset and not header.sample):
        return []
    planned = header.sample.passes if header.sample else int(table["turn"].to_numpy().max()) + 1
    if len(table) >= planned:
        return []
    shortfall = f"The pack has only {len(table):,} of the {planned:,} rows planned. Pack the whole set again."
    return [doubt("missing-files", shortfall)]


def _as_packed(benchmark: Benchmark, header: _Header, path: Path) -> Benchmark:
    if header.benchmark != benchmark.name:
        raise BenchbenchError(
            f"{path} is a pack of {header.benchmark}, not of {benchmark.name}. "
            f"Give it as {option('data', {header.benchmark: path})}."
        )
    if benchmark.source.own_classes and list(benchmark.source.own_classes) != header.classes:
        raise BenchbenchError(
            f"{path} was packed with the classes {some_of(header.classes)}, and {option('classes')} gives "
            f"others. Leave {option('classes')} out, or pack again with it."
        )
    return benchmark.with_source(
        own_classes=tuple(header.classes),
        variant=header.variant,
        generated=header.generated,
        subset=header.subset,
    )
