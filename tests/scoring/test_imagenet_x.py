"""ImageNet-X's error ratios, from annotations that the tests make up."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from benchbench import BenchbenchError, evaluate
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._data.imagenet_x import IMAGENET_X, with_factors
from benchbench._data.index import ImageIndex
from benchbench._metrics.base import Outcomes
from benchbench._metrics.groups import group_results
from benchbench._results.rows import ROW_SCHEMA, read_rows, with_group_column
from tests.data.test_data_commands import server  # noqa: F401
from tests.support.containers import as_folder, index_of, val_files
from tests.support.made_runs import made_run
from tests.support.networks import reader
from tests.support.samples import UNNORMALISED, WNIDS

# The published annotations' counts, with ResNet-50's ratios. Its error on all 46,110 images is 25.331%.
FACTORS = {
    "pose": (15064, 0.695), "background": (14751, 1.142), "color": (6150, 1.189), "pattern": (5972, 0.771),
    "smaller": (1450, 1.497), "shape": (679, 1.744), "partial_view": (638, 1.132),
    "subcategory": (585, 2.105), "texture": (282, 2.394), "larger": (150, 1.316), "darker": (122, 1.715),
    "object_blocking": (78, 1.923), "person_blocking": (60, 2.171), "brighter": (44, 1.166),
    "style": (43, 1.928), "multiple_objects": (40, 1.974),
}  # fmt: skip


def name_of(number):
    return f"ILSVRC2012_val_{number:08d}.JPEG"


def annotations(monkeypatch, rows, prototypes):
    """Return files of these (number, label, factor) rows, and make them the official ones."""
    flags = {factor: {name: int(name == factor) for name in FACTORS} for factor in (*FACTORS, None)}
    lines = (
        json.dumps({"file_name": name_of(number), "class": label, **flags[factor], "one_word": "x"})
        for number, label, factor in rows
    )
    contents = "\n".join(lines).encode(), "\n".join(["file_name", *map(name_of, prototypes)]).encode()
    archives = [
        archive.model_copy(update={"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()})
        for archive, content in zip(IMAGENET_X.manifest.archives, contents, strict=True)
    ]
    monkeypatch.setitem(
        vars(IMAGENET_X), "manifest", IMAGENET_X.manifest.model_copy(update={"archives": archives})
    )
    return {archive.file: content for archive, content in zip(archives, contents, strict=True)}


def test_resnet50s_published_ratios(monkeypatch):
    factors, correct = [], []
    for factor, (images, ratio) in FACTORS.items():
        factors += [factor] * images
        correct += [place >= round(images * ratio * 0.25331) for place in range(images)]
    # Two images have no factor. The prototypes and the images without an annotation are all wrong.
    factors += [None] * 2 + ["pose"] * 2758
    correct += [True] * 2 + [False] * 3890
    rows = [(number, (number - 1) % 1000, factor) for number, factor in enumerate(factors, 1)]
    as_folder("root/imagenet-x", annotations(monkeypatch, rows, range(46111, 49111)))
    made_run("run", {"imagenet": np.array(correct)})
    stored, val = (
        read_rows(Path("run/predictions/imagenet.parquet"), ROW_SCHEMA.names).table,
        DATA_SETS["imagenet"],
    )
    every = np.arange(50_000)
    index = ImageIndex(val, "val", [], every, every, every, every, stored["image"].to_pylist(), every % 1000)
    index = with_factors(index, Path("root"))
    found = group_results(
        Outcomes.of(val, with_group_column(stored, index.ids, index.groups)), index.grouping
    )
    assert sum(item.images for item in found) == 46110
    assert [(item.name, item.images) for item in found[:16]] == [
        (name, n) for name, (n, _) in FACTORS.items()
    ]
    ratios = [item.error_ratio.value for item in found[:16]]
    assert ratios == pytest.approx([ratio for _, ratio in FACTORS.values()], abs=0.001)


@pytest.fixture
def small(monkeypatch):
    """Annotations of five val images. The last is a prototype."""
    files = val_files([1, 1, 2, 2, 4])
    as_folder("val", files)
    numbered = [(int(path[-13:-5]), WNIDS.index(path[:9])) for path in files]
    rows = [
        (*row, factor)
        for row, factor in zip(numbered, ["pose", "color", "pose", "pose", "style"], strict=True)
    ]
    return annotations(monkeypatch, rows, [numbered[-1][0]])


def test_download_and_score(small, server, cli):  # noqa: F811
    settings = {"data": {"imagenet": "val"}, "data_root": "root", "out": "run", "quiet": True, **UNNORMALISED}
    Path("root").mkdir()
    with pytest.raises(BenchbenchError, match=r"CC BY-NC 4.0.*benchbench data download imagenet-x"):
        evaluate(reader(), group_by="imagenet-x", **settings)
    server.files = {f"/{name}": content for name, content in small.items()}
    code, _, said = cli("data", "download", "imagenet-x", "--data-root", "root", "--mirror", server.address)
    assert code == 0
    assert "CC BY-NC" in said
    result = evaluate(reader(), group_by="imagenet-x", **settings)
    assert result.per_group("imagenet")[["group", "images"]].to_numpy().tolist() == [
        ["pose", 3],
        ["color", 1],
    ]
    assert "imagenet/worst_group" not in result.to_dict()
    assert "by ImageNet-X factor" in Path("run/report.md").read_text(encoding="utf-8")


def test_altered_annotations_are_refused(small):
    as_folder("root/imagenet-x", {name: content.replace(b"x", b"y") for name, content in small.items()})
    with pytest.raises(BenchbenchError, match="its sha256 is"):
        index_of("val", "imagenet", group_by="imagenet-x", data_root="root")


def test_a_copy_with_other_names_or_labels_is_refused(small):
    as_folder("root/imagenet-x", small)
    as_folder("moved", val_files([5, 5, 6, 6, 7]))
    as_folder(
        "renamed",
        {f"{path[:9]}/{at}.JPEG": item for at, (path, item) in enumerate(val_files([1, 2]).items())},
    )
    for path, message in (("moved", "confirms only 0"), ("renamed", "goes by file name")):
        with pytest.raises(BenchbenchError, match=message):
            index_of(path, "imagenet", group_by="imagenet-x", data_root="root")
