"""Only a table's held-out rows count, with the labels of the right column."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from torch.utils.data import DataLoader

from benchbench import BenchbenchError, check, gate
from benchbench._options import TrainOptions
from benchbench._train.splits import list_splits
from tests.data.notices import doubts, notes
from tests.support.containers import (
    as_dataset,
    as_folder,
    as_parquet,
    as_zip,
    encoded,
    index_of,
    under,
    val_files,
)
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, run_own, tinted

# Images 0 to 5 are for training. The model is wrong on 9 to 11, so on half of the others.
LABELS = [CLASSES[number % 3] for number in range(12)]
NAMES = [f"{number}.png" for number in range(12)]
FILES = {name: encoded(tinted((number + (number > 8)) % 3, number)) for number, name in enumerate(NAMES)}
IN_FOLDERS = {f"{label}/{name}": FILES[name] for label, name in zip(LABELS, NAMES, strict=True)}
HELD_OUT = sorted(list(IN_FOLDERS)[6:])


def halves(train="train", test="test"):
    return [train] * 6 + [test] * 6


def csv(**columns):
    return pd.DataFrame({"file_name": NAMES, **columns}).to_csv(index=False).encode()


def given(files, **columns):
    Path("table.csv").write_bytes(csv(**columns))
    return as_folder("set", files), {"labels": "table.csv"}


def saved(**columns):
    as_dataset(IN_FOLDERS, **columns).save_to_disk("set")
    return "set", {}


def shards(**columns):
    for shard, rows in enumerate((slice(4), slice(4, 12))):
        own = {name: cells[rows] for name, cells in columns.items()}
        as_parquet(f"set/train-{shard}.parquet", dict(list(FILES.items())[rows]), LABELS[rows], **own)
    return "set", {}


CONTAINERS = {
    "given": lambda **columns: given(FILES, label=LABELS, **columns),
    "given beside class folders": lambda **columns: given(IN_FOLDERS, label=LABELS, **columns),
    "given without labels": lambda **columns: given(IN_FOLDERS, **columns),
    "found": lambda **columns: (as_zip("set", FILES | {"metadata.csv": csv(label=LABELS, **columns)}), {}),
    "found beside class folders": lambda **columns: (
        as_folder("set", IN_FOLDERS | {"metadata.csv": csv(age=range(12), site="x", **columns)}),
        {},
    ),
    "parquet": lambda **columns: (as_parquet("set.parquet", FILES, LABELS, **columns), {}),
    "shards named train": shards,
    "saved": saved,
    "in memory": lambda **columns: (as_dataset(IN_FOLDERS, **columns), {}),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_split_column_chooses_the_held_out_rows(container):
    path, options = CONTAINERS[container](split=halves())
    found = index_of(path, **options)
    assert (sorted(found.ids), doubts(found)) == (HELD_OUT, [])
    assert "Read the split test (6 images), and not train (6)." in notes(found)
    asked = index_of(path, split="train", **options)
    assert (sorted(asked.ids), doubts(asked)) == (sorted(list(IN_FOLDERS)[:6]), [])
    assert len(index_of(path, split="all", **options)) == 12


@pytest.mark.parametrize("container", CONTAINERS)
def test_numbered_splits_need_split(container):
    path, options = CONTAINERS[container](split=halves(0, 2))
    with pytest.raises(BenchbenchError, match=r"splits 0, 2.*split='2'"):
        index_of(path, **options)
    with pytest.raises(BenchbenchError, match="none is 1"):
        index_of(path, split=1, **options)
    assert sorted(index_of(path, split=2, **options).ids) == HELD_OUT


@pytest.mark.parametrize("container", ["given", "found", "parquet"])
def test_training_takes_its_splits_from_the_column(container):
    path, options = CONTAINERS[container](split=halves())
    train, val = list_splits("custom", Path(path), TrainOptions(**options))
    assert (sorted(train.ids), sorted(val.ids)) == (sorted(list(IN_FOLDERS)[:6]), HELD_OUT)


@pytest.mark.parametrize(
    ("columns", "images"),
    [
        ({"Set": halves("Training", "Validation")}, 6),
        ({"is_valid": halves(False, True)}, 6),
        ({"is_training_image": halves(1, 0)}, 6),
        ({"split": [*halves()[:-2], "Test", "TEST"]}, 6),
        ({"split": halves("", "test")}, 6),
        ({"dataset": halves("vienna", "test_clinic")}, 12),
    ],
)
def test_other_ways_to_write_splits(columns, images):
    path, options = CONTAINERS["given"](**columns)
    assert len(index_of(path, **options)) == images
    assert set(HELD_OUT) <= set(index_of(path, **options).ids)


def test_a_one_hot_class_called_split_is_no_split():
    path, options = given(FILES, crack=halves(1, 0), split=halves(0, 1))
    assert index_of(path, **options).benchmark.class_map.labels == ("crack", "split")


def test_only_training_rows_are_a_doubt():
    path, options = CONTAINERS["given"](split="train")
    assert "split='train'" in doubts(index_of(path, **options))[0]
    Path("train.csv").write_bytes(csv(label=LABELS))
    assert "split='train'" in doubts(index_of(path, labels="train.csv"))[0]


def test_an_image_in_two_splits_is_refused():
    path, options = CONTAINERS["given"](split=halves())
    Path("table.csv").write_bytes(csv(label=LABELS, split=halves()) + b"11.png,c,train\n")
    with pytest.raises(BenchbenchError, match=r"11\.png the split train"):
        index_of(path, **options)


def test_an_official_set_takes_its_official_split():
    path = as_parquet("all.parquet", val_files([1, 2, 3]), keep_paths=False, split=["train", "val", "test"])
    assert index_of(path, "imagenet").labels.tolist() == [2]
    with pytest.raises(BenchbenchError, match="only training images"):
        index_of(path, "imagenet", split="train")


def test_split_chooses_among_folders_archives_and_datasets():
    val, test = (dict(list(IN_FOLDERS.items())[rows]) for rows in (slice(6), slice(6, 12)))
    as_folder("set", under("val", val) | under("test", test))
    with pytest.raises(BenchbenchError, match="split="):
        index_of("set")
    as_zip(as_folder("mixed", under("val", val)) / "test.zip", test)
    both = datasets.DatasetDict(validation=as_dataset(val), test=as_dataset(test))
    for path in ("set", "set/test", "mixed", both):
        found = index_of(path, split="test")
        assert (sorted(found.ids), doubts(found)) == (HELD_OUT, [])
    for path in ("set", "mixed", both):
        found = index_of(path, split="val")
        assert (sorted(found.ids), doubts(found)) == (sorted(val), [])
    with pytest.raises(BenchbenchError, match="no split named test"):
        index_of("set/val", split="test")


def test_a_transform_or_a_loader_does_not_hide_the_column():
    table = as_dataset(IN_FOLDERS, split=halves())
    changed = table.with_transform(lambda batch: {"image": batch["image"], "label": batch["label"]})
    for data in (changed, DataLoader(table, collate_fn=list), list(table)):
        assert run_own(data, out=False).to_dict()["custom/top1"] == 50


def test_another_split_or_column_reuses_and_pairs_with_no_other_rows():
    moved = [*LABELS[1:], "a"]
    as_parquet("set.parquet", FILES, LABELS, keep_paths=False, split=halves("val"), next=moved)
    for options, top1 in (
        ({"split": "val"}, 100),
        ({"split": "test"}, 50),
        ({"split": "val", "label_column": "next"}, 0),
    ):
        assert run_own("set.parquet", **options).to_dict()["custom/top1"] == top1
    val, test = (run_own("set.parquet", split=split, out=split) for split in ("val", "test"))
    for other in (test, "run"):
        with pytest.raises(BenchbenchError):
            check(other, val)
    data, settings = {"custom": "set.parquet"}, {"classes": CLASSES, "out": False, "quiet": True, **STATED}
    assert gate(StrongestChannel(), test, data, split="test", tolerance=60, **settings)
    with pytest.raises(BenchbenchError):
        gate(StrongestChannel(), test, data, split="val", tolerance=60, **settings)


def test_the_data_commands_take_both_options(cli):
    path, _ = given(FILES, y=LABELS, place="x", split=halves(0, 2))
    flags = ["--labels", "table.csv", "--split", "2", "--label-column", "y"]
    assert cli("data", "verify", f"custom={path}", *flags)[0] == 0
    assert cli("data", "pack", f"custom={path}", "--quick", "--out", "p.parquet", *flags)[0] == 0
    assert sorted(index_of("p.parquet").ids) == HELD_OUT
    assert (
        cli("data", "corrupt", path, "--out", "c", "--corruptions", "contrast", "--severities", 1, *flags)[0]
        == 0
    )
    assert len(list(Path("c").glob("contrast/1/*/*"))) == 6


@pytest.mark.parametrize("container", [name for name in CONTAINERS if name != "shards named train"])
def test_label_column_takes_priority(container):
    path, options = CONTAINERS[container](Coarse_Label=halves("x", "y"))
    found = index_of(path, label_column="coarse_label", **options)
    assert (sorted(found.ids)[:2], found.benchmark.class_map.labels, doubts(found)) == (
        ["x/0.png", "x/1.png"],
        ("x", "y"),
        [],
    )
    with pytest.raises(BenchbenchError, match="label_column="):
        index_of(path, label_column="absent", **options)


def test_the_column_that_holds_the_classes_gives_the_labels():
    path, options = given(FILES, method="biopsy", dx=LABELS, sex=halves(0, 1))
    assert sorted(index_of(path, classes=CLASSES, **options).ids) == sorted(IN_FOLDERS)
    for classes in (None, ["0", "1"]):
        with pytest.raises(BenchbenchError, match=r"label_column= \(method, dx, sex\)"):
            index_of(path, classes=classes, **options)
    table = as_dataset(IN_FOLDERS, label="dx", site=halves("x", "y")).class_encode_column("site")
    assert sorted(index_of(table, classes=CLASSES).ids) == sorted(IN_FOLDERS)
    with pytest.raises(BenchbenchError, match=r"\(dx, site\).*label_column="):
        index_of(table)


@pytest.mark.parametrize("files", [FILES, IN_FOLDERS])
def test_a_label_table_may_list_only_some_images(files):
    Path("some.csv").write_text("".join(f"{path},{path[0]}\n" for path in HELD_OUT))
    result = run_own(as_folder("set", files), labels="some.csv").benchmarks["custom"]
    assert (result.metrics["top1"].value, result.images, result.coverage, result.warnings) == (
        50,
        6,
        "full",
        [],
    )
    assert any("does not list 6 images" in notice.text for notice in result.notices)


def test_a_line_does_not_list_a_namesake_in_another_class():
    as_folder("set", {f"{name}/{number}.png": b"x" for name in "ab" for number in (1, 2)})
    Path("some.csv").write_text("a/1.png,a\nb/2.png,b")
    found = index_of("set", labels="some.csv")
    assert (found.ids, doubts(found)) == (["a/1.png", "b/2.png"], [])


@pytest.mark.parametrize("form", [["c", "a", "b"].index, str, lambda name: {"label": name, "confidence": 1}])
def test_a_json_map_of_labels_beside_its_classes(form):
    labels = {name[:-4]: form(label) for name, label in zip(NAMES, LABELS, strict=True)}
    Path("labels.json").write_text(json.dumps({"classes": ["c", "a", "b"], "labels": labels | {"x": None}}))
    found = index_of(as_folder("set", under("data", FILES | {"x.png": b""})), labels="labels.json")
    assert (sorted(found.ids), found.benchmark.class_map.labels, doubts(found)) == (
        sorted(IN_FOLDERS),
        ("c", "a", "b"),
        [],
    )
