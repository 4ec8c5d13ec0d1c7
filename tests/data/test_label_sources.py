"""Labels and classes come from the right place, or the listing says why it cannot tell."""

from pathlib import Path

import pytest
from open_clip import IMAGENET_CLASSNAMES
from timm.data import ImageNetInfo

from benchbench import BenchbenchError
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._data.labels import labeller
from benchbench._data.labels.class_lists import read_class_list
from benchbench._data.plan import list_data
from benchbench._options import DataOptions, TrainOptions, fill
from benchbench._train.splits import list_splits
from tests.data.notices import assumptions, doubts
from tests.support.containers import (
    as_folder,
    as_parquet,
    as_shards,
    as_zip,
    change_manifest,
    expected,
    flat,
    index_of,
    listed,
    under,
    val_files,
)
from tests.support.samples import WNIDS, read_colours, values


def images(*paths):
    """Each file holds its own path, so that a test can tell which file got which label."""
    return {path: path.encode() for path in paths}


def written(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def classes_by_file(image_index):
    return {
        item.read()[0].decode(): image_index.benchmark.class_map.labels[item.label]
        for item in image_index.all_items()
    }


@pytest.mark.parametrize(
    "splits", [("train", "valid", "test"), ("Train", "Test"), ("train_images", "val2017")]
)
def test_flat_splits_are_no_classes(splits):
    files = images(*(f"{split}/{split}{number}.png" for split in splits for number in (0, 1)))
    with pytest.raises(BenchbenchError, match=r"are splits, not classes.*labels="):
        listed("custom", as_folder("set", files))
    assert len(listed("custom", "set", classes=written("classes", "\n".join(splits)))) == len(files)


def test_splits_among_other_folders_get_a_warning_and_a_class_called_train_does_not():
    (warning,) = doubts(index_of(as_folder("a", images("train/1.png", "val/2.png", "extra/3.png"))))
    assert "named as splits" in warning
    assert doubts(index_of(as_folder("b", images("train/1.png", "bus/2.png")))) == []


@pytest.mark.parametrize("with_folders", [False, True])
def test_flat_splits_with_a_label_file(with_folders, caplog):
    right = [
        {"train/1.png": "cat", "train/2.png": "dog"},
        {"val/2.png": "cat", "val/1.png": "dog"}
        if with_folders
        else {"val/3.png": "cat", "val/4.png": "dog"},
    ]
    both = right[0] | right[1]
    rows = "".join(f"{path if with_folders else Path(path).name},{label}\n" for path, label in both.items())
    data, labels = as_folder("data", images(*both)), written("labels", rows)
    for top, val in ((data, None), (data / "train", data / "val")):
        splits = list_splits("custom", top, TrainOptions(labels=labels, val_data=val))
        assert list(map(classes_by_file, splits)) == right
    assert "warning" not in caplog.text.lower()
    assert classes_by_file(index_of(data, labels=labels)) == right[1]


def test_one_line_for_an_image_of_each_split_stops():
    data = as_folder("data", images("train/1.png", "train/2.png", "val/1.png"))
    with pytest.raises(BenchbenchError, match="labels both"):
        list_splits("custom", data, TrainOptions(labels=written("labels", "1.png,cat\n2.png,dog")))
    options = TrainOptions(labels="labels", val_data=as_folder("b", images("a/8.png", "b/9.png")))
    with pytest.raises(BenchbenchError, match="labels none of them"):
        list_splits("custom", as_folder("a", images("a/6.png", "b/7.png")), options)


STORED = {
    "batches": {"batch1/1.png": "cat", "batch1/2.png": "dog", "batch2/3.png": "cat", "batch2/4.png": "dog"},
    "numbered": {"0/1.png": "dog", "0/2.png": "cat", "1/3.png": "cat"},
    "one class in each": {"x/1.png": "dog", "y/2.png": "cat"},
    "nested": {"2024/01/1.png": "dog", "2024/02/2.png": "cat", "2025/3.png": "cat", "4.png": "dog"},
    "corrected": {"cat/1.png": "cat", "cat/2.png": "dog", "dog/3.png": "dog"},
    "same names": {"x/1.png": "cat", "x/2.png": "dog", "y/1.png": "cat", "y/2.png": "cat"},
}


@pytest.mark.parametrize("layout", STORED)
@pytest.mark.parametrize("classes", [None, "cat\ndog"])
@pytest.mark.parametrize("pack", [as_folder, as_zip])
def test_a_label_file_outranks_storage_folders(layout, classes, pack):
    right = STORED[layout]
    labels = written("labels", "".join(f"/mnt/old/{path},{label}\n" for path, label in right.items()))
    found = index_of(pack("set", images(*right)), labels=labels, classes=classes and written("c", classes))
    assert (classes_by_file(found), doubts(found)) == (right, [])


def test_a_class_folder_called_train_is_no_split_when_the_file_renumbers_it():
    as_folder("set", images("bus/1.png", "train/2.png"))
    found = index_of("set", labels=written("labels", "1.png,1\n2.png,0"))
    assert classes_by_file(found) == {"bus/1.png": "1", "train/2.png": "0"}


def test_numbered_storage_folders_of_imagenet():
    files = val_files([5, 900, 7])
    stored = {f"{number % 2}/{path[10:]}": content for number, (path, content) in enumerate(files.items())}
    labels = written("labels", "".join(f"{path[10:]} {path[:9]}\n" for path in files))
    assert listed("imagenet", as_folder("set", stored), labels=labels) == expected(files)


def test_one_line_for_images_in_two_storage_folders_is_ambiguous():
    as_folder("set", images("x/1.png", "x/2.png", "y/1.png"))
    with pytest.raises(BenchbenchError, match=r"x and y both hold 1\.png"):
        listed("custom", "set", labels=written("labels", "1.png,cat\n2.png,dog"))


@pytest.mark.parametrize("labels", [("cat", "dog"), ("Cat", "DOG"), (0, 1), (1, 2)])
def test_a_label_file_that_agrees_with_the_folders_changes_no_id(labels):
    file = written("labels", "cat/1.png,{}\ndog/1.png,{}".format(*labels))
    found = index_of(as_folder("set", images("cat/1.png", "dog/1.png")), labels=file)
    assert (found.ids, found.labels.tolist(), doubts(found)) == (["cat/1.png", "dog/1.png"], [0, 1], [])


@pytest.mark.parametrize(
    ("text", "sign"),
    [
        ("7.png,cat\n8.png,dog", "labels none"),
        ("1.png,dog\n2.png,dog", "other labels"),
    ],
)
def test_a_label_file_that_is_not_used_is_a_doubt(text, sign):
    as_folder("set", images("cat/1.png", "dog/2.png", "dog/3.png"))
    assert sign in doubts(index_of("set", labels=written("labels", text)))[0]


def test_a_label_file_that_differs_from_a_column_or_a_wnid_is_a_doubt():
    files = val_files([5, 900])
    for path in (as_folder("set", files), as_parquet("set.parquet", files)):
        for numbers, count in (((5, 900), 0), ((900, 5), 1)):
            rows = "".join(f"{name},{number}\n" for name, number in zip(flat(files), numbers, strict=True))
            assert len(doubts(index_of(path, "imagenet", labels=written("labels", rows)))) == count


@pytest.mark.slow
def test_vals_list_casts_no_doubt_on_the_other_sets_of_a_run():
    files = val_files([7, 7])
    own = {f"{name}/{path}": b"" for name, path in zip(["cat", "dog"], flat(files), strict=True)}
    data = {
        "imagenet": as_folder("flat", flat(files)),
        "custom": as_folder("own", own),
        "imagenet-c": as_folder("c", under("fog/1", files)),
        "imagenet-r": as_folder("r", images(f"{WNIDS[1]}/art.png")),
    }
    found = list_data(fill(DataOptions, {"data": data, "labels": written("all", f"{WNIDS[7]}\n" * 50_000)}))
    assert [doubts(image_index) for image_index in found.values()] == [[]] * 4
    assert list(found.values())[1].ids == list(own)
    assert doubts(index_of("r", "imagenet-r", labels="all")) == []


@pytest.mark.parametrize(
    "classes",
    [
        ["cardboard box", "label", "tape"],
        ["id", "passport"],
        ["label", "name", "tape"],
        ["class name", "cat"],
        ["big box", "tape", "id"],
    ],
)
@pytest.mark.parametrize("form", ["{}", "class\n{}", "My classes\n\nlabel\n{}"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n\r\n"])
def test_a_class_named_like_a_heading(classes, form, line_end):
    as_folder("set", images(*(f"{name}/1.png" for name in classes)))
    file = written("classes", form.format(line_end.join(classes)))
    assert list(index_of("set", classes=file).benchmark.class_map.labels) == classes


def test_a_label_files_heading_is_no_class_and_its_class_is_no_heading():
    as_folder("set", images("1.png", "2.png"))
    labels, classes = written("labels", "id,label\n1,cat\n2,dog"), written("classes", "label\ndog\ncat")
    assert index_of("set", labels=labels, classes=classes).benchmark.class_map.labels == ("dog", "cat")
    labels = written("labels", f"1.png,{WNIDS[0]},label\n2.png,{WNIDS[1]},tape")
    assert index_of("set", labels=labels).benchmark.class_map.labels == tuple(WNIDS[:2])


def test_without_data_a_lone_word_below_a_possible_title_is_ambiguous():
    with pytest.raises(BenchbenchError, match=r"line 2 \('label'\) may be a class.*JSON"):
        read_class_list(Path(written("classes", "cardboard box\nlabel\ntape\npallet")))


def test_held_out_images_keep_a_class_that_they_lack():
    as_folder("a", images("id/1.png", "cat/2.png", "dog/3.png"))
    options = TrainOptions(
        classes=written("classes", "id\ncat\ndog"), val_data=as_folder("b", images("dog/4.png"))
    )
    assert list_splits("custom", Path("a"), options).val.labels.tolist() == [2]


def test_an_empty_label_is_no_class():
    as_folder("set", images("1.png", "2.png"))
    with pytest.raises(BenchbenchError, match="empty label in the label file"):
        listed("custom", "set", labels=written("labels", "file,label,width\n1.png,,5\n2.png,dog,5"))


def test_labels_that_differ_only_in_case():
    as_folder("set", images("1.png", "2.png", "3.png"))
    labels = written("labels", "1.png,A\n2.png,a\n3.png,b")
    with pytest.raises(BenchbenchError, match=r"A and a differ only in letter case.*classes="):
        listed("custom", "set", labels=labels)
    for classes, right in (("a\nb", [0, 0, 1]), ("A\na\nb", [0, 1, 2])):
        found = listed("custom", "set", labels=labels, classes=written("classes", classes))
        assert [label for label, _ in found.values()] == right
    (warning,) = doubts(index_of(as_zip("set.zip", images("A/1.png", "a/2.png", "b/3.png"))))
    assert "A and a count as different classes" in warning


def test_matching_classes_in_another_case_takes_linear_work(monkeypatch):
    calls, loosely = [], labeller.loosely
    monkeypatch.setattr(labeller, "loosely", lambda name: calls.append(name) or loosely(name))
    as_zip("set.zip", images(*(f"c{number}/1.png" for number in range(200))))
    found = listed("custom", "set.zip", classes=written("classes", "\n".join(f"C{n}" for n in range(200))))
    assert [label for label, _ in found.values()] == list(range(200))
    assert len(calls) < 1000


DESCRIPTIONS = ImageNetInfo().label_descriptions(detailed=False)


@pytest.mark.parametrize(
    "names",
    [
        DESCRIPTIONS,
        [name.split(",")[0].replace(" ", "_") for name in DESCRIPTIONS],
        list(IMAGENET_CLASSNAMES),
    ],
    ids=["WordNet", "first synonyms", "CLIP"],
)
def test_a_tables_descriptions_are_read(names):
    files = val_files([2, 10])
    assert listed("imagenet", as_parquet("a.parquet", files, names=names)) == expected(files)
    assert assumptions(index_of("a.parquet", "imagenet")) == []
    for other in (names[::-1], [*names[:2], names[3], names[2], *names[4:]]):
        with pytest.raises(BenchbenchError, match="order of the sorted wnids"):
            listed("imagenet", as_parquet("b.parquet", files, names=other))


def test_names_that_describe_nothing_leave_an_assumption():
    files = val_files([2, 10])
    path = as_parquet("a.parquet", files, names=[f"LABEL_{number}" for number in range(1000)])
    assert listed("imagenet", path) == expected(files)
    assert "numbering={'imagenet': 'index'}" in assumptions(index_of(path, "imagenet"))[0]
    assert assumptions(index_of(path, "imagenet", numbering="imagenet=index")) == []


def test_the_class_mask_needs_no_sorted_class_list(monkeypatch):
    change_manifest(monkeypatch, "imagenet-a", classes=(WNIDS[900], WNIDS[6], WNIDS[40]))
    assert DATA_SETS["imagenet-a"].class_map.mask == [6, 40, 900]
    files = val_files([6, 40, 900])
    shards = as_shards("set", files, list(files).index)
    assert listed("imagenet-a", shards) == expected(files)
    assert values(read_colours({"imagenet-a": shards}), "imagenet-a")["top1"] == 100
