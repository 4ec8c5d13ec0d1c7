"""Packing images as others do. A set is a dict from paths to bytes."""

import io
import json
import random
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchbench._benchmarks import base, outputs
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._data.plan import list_data
from benchbench._options import DataOptions, fill
from tests.support.samples import WNIDS, showing, val_id


def encoded(image, kind="PNG"):
    stream = io.BytesIO()
    image.save(stream, kind)
    return stream.getvalue()


def val_files(labels, first_number=11):
    return {
        val_id(label, number): encoded(showing(label)) for number, label in enumerate(labels, first_number)
    }


def label_of(path):
    return WNIDS.index(path.split("/")[-2])


def under(folder, files):
    return {f"{folder}/{path}": content for path, content in files.items()}


def flat(files):
    return {path.rpartition("/")[2]: content for path, content in files.items()}


def shuffled(files):
    return dict(random.Random(0).sample(list(files.items()), len(files)))


def _new(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def as_folder(folder, files):
    for path, content in files.items():
        _new(Path(folder, path)).write_bytes(content)
    return Path(folder)


def as_tar(path, files, compression=""):
    with tarfile.open(_new(path), f"w:{compression}") as archive:
        for name, content in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return Path(path)


def as_zip(path, files):
    with zipfile.ZipFile(_new(path), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return Path(path)


def as_shards(folder, files, number=label_of, compression=""):
    """WebDataset, in two shards."""
    for shard in range(2):
        members = {}
        for path, content in list(files.items())[shard::2]:
            name = path.rpartition("/")[2]
            members |= {f"{name.rpartition('.')[0]}.cls": b"%d" % number(path), name: content}
        as_tar(Path(folder, f"{shard}.tar"), members, compression)
    return Path(folder)


def as_parquet(path, files, labels=None, names=None, *, keep_paths=True, **columns):
    """As the datasets library writes it."""
    images = [
        {"bytes": content, "path": name if keep_paths else None} for name, content in flat(files).items()
    ]
    table = pa.table({"image": images, "label": labels or list(map(label_of, files)), **columns})
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)} if names else None)
    pq.write_table(table, _new(path), row_group_size=7)
    return Path(path)


def listed(name, path, **options):
    """Each image's label and bytes by id, without a model."""
    (image_index,) = list_data(fill(DataOptions, {"data": {name: path}, **options})).values()
    return {item.image: (item.label, item.read()[0]) for item in image_index.all_items()}


def expected(files):
    return {path: (label_of(path), content) for path, content in files.items()}


def as_dataset(files, names=None, label="label", **columns):
    """A `datasets` object whose ClassLabel has these names, by default the sorted folder names."""
    import datasets

    classes = [path.split("/")[-2] for path in files]
    names = names or sorted(set(classes))
    images = [{"bytes": content, "path": path.rpartition("/")[2]} for path, content in files.items()]
    dataset = datasets.Dataset.from_dict({"image": images, label: list(map(names.index, classes)), **columns})
    return dataset.cast_column("image", datasets.Image()).cast_column(label, datasets.ClassLabel(names=names))


def index_of(path, name="custom", **options):
    (image_index,) = list_data(fill(DataOptions, {"data": {name: path}, **options})).values()
    return image_index


def change_manifest(monkeypatch, name, **facts):
    """Give an official set other facts, such as fewer images, until the test ends."""
    read = base.read_manifest
    changed = read(name).model_copy(update=facts)
    monkeypatch.setattr(base, "read_manifest", lambda other: changed if other == name else read(other))
    monkeypatch.setattr(outputs, "read_manifest", base.read_manifest)
    cached = vars(DATA_SETS[name])
    monkeypatch.setitem(cached, "manifest", changed)
    monkeypatch.setitem(cached, "class_map", DATA_SETS[name].with_source().class_map)
