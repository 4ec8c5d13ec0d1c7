"""Roboflow, Kaggle and imagefolder exports are read as they come."""

import json
from pathlib import Path

import pandas as pd
import pytest

from benchbench import BenchbenchError
from benchbench._options import TrainOptions
from benchbench._train.splits import list_splits
from tests.data.notices import doubts
from tests.support.containers import as_folder, as_tar, as_zip, index_of, listed, under
from tests.support.samples import WNIDS

RIGHT = {"0.png": "dog", "1.png": "cat", "2.png": "fox", "3.png": "dog"}
SWAPPED = {"0.png": "cat", "1.png": "dog", "2.png": "dog", "3.png": "fox"}
PACKERS = {"folder": as_folder, "zip": as_zip, "gzip": lambda path, files: as_tar(path, files, "gz")}


def images(*paths):
    """Each file holds its own path, so that a test can tell which file got which label."""
    return {path: path.encode() for path in paths}


def classes_by_file(image_index):
    classes = image_index.benchmark.class_map.labels
    return {item.read()[0].decode(): classes[item.label] for item in image_index.all_items()}


def table(heading, form, labels=RIGHT):
    rows = [
        form.format(
            name=name,
            stem=name[:-4],
            label=label,
            row=3 - row,
            **{other: int(other == label) for other in ("cat", "dog", "fox")},
        )
        for row, (name, label) in enumerate(labels.items())
    ]
    return "\n".join([heading, *rows]).lstrip().encode()


def roboflow(labels=RIGHT):
    return table("filename, cat, dog, fox", "{name}, {cat}, {dog}, {fox}", labels)


def imagefolder(labels=RIGHT):
    return table("file_name,label", "{name},{label}", labels)


def json_lines(labels=RIGHT):
    return table("", '{{"file_name": "{name}", "label": "{label}"}}', labels)


TABLES = {
    "one-hot": roboflow(),
    "one-hot floats, no extensions": table("image,cat,dog,fox", "{stem},{cat}.0,{dog}.0,{fox}.0"),
    "one-hot with an index and a URL": table(
        ",file,source,cat,dog,fox", "{row},{name},https://a.org/{row}.png,{cat},{dog},{fox}"
    ),
    "one-hot below a title": b"My pets\n\n" + roboflow().replace(b", ", b";"),
    "below a title with a comma": b"Pets, 2024\n" + table("", "{name};{label}"),
    "a URL first": table("url,file_name,label", "https://a.org/{row}.png,{name},{label}"),
    "a URL and an id": table("id,url,breed", "{stem},https://a.org/photo{row}.jpg,{label}"),
    "a URL without headings": table("", "{name},{label},https://a.org/{row}.png"),
    "only a URL": table("url,label", "gs://bucket/{name},{label}"),
    "an index before the id": table(",id,label", "{row},{stem},{label}"),
    "sizes and a caption": table("file_name,width,breed,caption", '{name},32,{label},"one,\ntwo"'),
    "a caption before the label": table("file_name,text,label", '{name},"a ""b""\r\nc",{label}'),
    "flags beside the label": table("file,label,is_cat,is_dog", "{name},{label},{cat},{dog}"),
    "row names from R": table("file,width,label", "{row},{name},32,{label}"),
    "json lines": json_lines(),
    "json lines below a comment": b"# exported today\n" + json_lines(),
    "json lines with more": table(
        "", '{{"labels": ["{label}"], "box": {{"x": [1, 2]}}, "file_name": "{name}"}}'
    ),
    "a json list": json.dumps(
        [{"image": name, "class": label} for name, label in RIGHT.items()], indent=1
    ).encode(),
    "a json map": json.dumps(RIGHT).encode(),
}


@pytest.mark.parametrize("form", TABLES)
def test_every_table_gives_the_true_labels_found_or_given(form):
    Path("labels").write_bytes(TABLES[form])
    given = index_of(as_folder("a", images(*RIGHT)), labels="labels")
    found = index_of(as_folder("b", images(*RIGHT) | {"metadata.csv": TABLES[form]}))
    for image_index in (given, found):
        assert (classes_by_file(image_index), doubts(image_index)) == (RIGHT, [])


def test_metadata_in_parquet():
    as_folder("set", images(*RIGHT))
    pd.DataFrame(RIGHT.items(), columns=["file_name", "label"]).to_parquet("set/metadata.parquet")
    assert (classes_by_file(index_of("set")), doubts(index_of("set"))) == (RIGHT, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (roboflow().replace(b"2.png, 0", b"2.png, 1"), r"line 4 gives 2.png several \(cat, fox\)"),
        (roboflow().replace(b"1.png, 1", b"1.png, 0"), "line 3 gives 1.png none"),
        (table("file,breed,is_cat,is_dog", "{name},{label},{cat},{dog}"), "several cells"),
        (json_lines().replace(b'"fox"', b'["fox", "cat"]'), "Record 3 .* several labels"),
        (json_lines()[:-5], "not valid JSON.*line 4"),
        (json_lines().replace(b'"fox"', b"null"), r"2\.png .* empty label"),
        (table("file_name,text", "{name},a {label}"), "no column of labels"),
    ],
)
def test_a_doubtful_table_is_refused(content, message):
    with pytest.raises(BenchbenchError, match=message):
        listed("custom", as_folder("set", images(*RIGHT) | {"metadata.csv": content}))


def test_one_hot_columns_give_the_order_and_classes_without_images():
    content = table("filename, fox, label, dog, cat, seen", "{name}, {fox}, 0, {dog}, {cat}, yes")
    found = index_of(as_folder("set", images(*RIGHT) | {"_classes.csv": content}))
    assert (found.benchmark.class_map.labels, classes_by_file(found)) == (
        ("fox", "label", "dog", "cat"),
        RIGHT,
    )


def export(file, write, inner=""):
    def split(name, labels):
        labels = {inner + image: label for image, label in labels.items()}
        return images(*under(name, labels)) | {f"{name}/{file}": write(labels)}

    return split("train", SWAPPED) | split("valid", RIGHT) | {"README.roboflow.txt": b"x"}


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("inner", ["", "images/"])
@pytest.mark.parametrize(
    ("file", "write"),
    [("_classes.csv", roboflow), ("metadata.csv", imagefolder), ("metadata.jsonl", json_lines)],
)
def test_each_split_has_its_own_file(pack, inner, file, write):
    path = PACKERS[pack]("set", export(file, write, inner))
    found = index_of(path)
    assert (classes_by_file(found), doubts(found)) == (under(f"valid/{inner}".rstrip("/"), RIGHT), [])
    assert sorted(found.ids) == sorted(f"{label}/{name}" for name, label in RIGHT.items())
    train, val = map(classes_by_file, list_splits("custom", path, TrainOptions()))
    assert [list(train.values()), list(val.values())] == [list(SWAPPED.values()), list(RIGHT.values())]


def test_a_training_splits_labels_never_serve_held_out_namesakes():
    as_folder("set", export("metadata.csv", imagefolder))
    assert classes_by_file(index_of("set", labels="set/valid/metadata.csv")) == under("valid", RIGHT)
    Path("set/valid/metadata.csv").unlink()
    Path("train.csv").write_bytes(imagefolder(SWAPPED))
    Path("paths.csv").write_bytes(imagefolder(under("train", SWAPPED)))
    for path, labels, message in (
        ("set", None, "have no labels"),
        ("set", "set/train/metadata.csv", "another split"),
        ("set", "train.csv", "labels the training image"),
        ("set/valid", "paths.csv", "labels the training image"),
    ):
        with pytest.raises(BenchbenchError, match=message):
            listed("custom", path, labels=labels)


def test_one_file_above_all_splits():
    labels = under("train", SWAPPED) | under("test", RIGHT)
    as_folder("set", images(*labels) | {"metadata.csv": imagefolder(labels)})
    for path in ("set", "set/test"):
        assert (classes_by_file(index_of(path)), doubts(index_of(path))) == (under("test", RIGHT), [])
    for other, message in ((under("train", SWAPPED), "no label"), (RIGHT, "test and train both hold")):
        Path("set/metadata.csv").write_bytes(imagefolder(other))
        with pytest.raises(BenchbenchError, match=message):
            listed("custom", "set")


def test_a_file_beside_the_folder_must_be_about_it():
    as_folder(
        "set", images(*under("images", RIGHT), *under("night", RIGHT)) | {"metadata.csv": imagefolder()}
    )
    assert classes_by_file(index_of("set/images")) == under("images", RIGHT)
    with pytest.raises(BenchbenchError, match="labels="):
        listed("custom", "set/night")


def test_an_image_that_the_file_names_and_the_set_lacks_is_reported():
    found = index_of(as_folder("set", images(*list(RIGHT)[1:]) | {"metadata.csv": imagefolder()}))
    assert "named in metadata.csv" in doubts(found)[0]


@pytest.mark.parametrize("labels", [None, "set/val_annotations.txt"])
@pytest.mark.parametrize("form", ["{name}\t{label}\t0\t5\t63\t60", "{name} {label} 0 5 63 60\r"])
def test_a_box_after_the_label_is_no_part_of_it(form, labels):
    as_folder("set", images(*RIGHT) | {"val_annotations.txt": table("", form)})
    assert classes_by_file(index_of("set", labels=labels)) == RIGHT


def test_a_given_file_outranks_a_found_one():
    Path("labels").write_bytes(imagefolder())
    as_folder("set", images(*RIGHT) | {"metadata.csv": imagefolder(SWAPPED)})
    assert classes_by_file(index_of("set", labels="labels")) == RIGHT


IN_FOLDERS = {f"{label}/{name}": label for name, label in RIGHT.items()}


@pytest.mark.parametrize(
    ("content", "warns"),
    [
        (imagefolder(IN_FOLDERS), False),
        (table("file_name,text", "{name},a photo {row}", IN_FOLDERS), False),
        (table("patient,age,sex", "{row},50,f"), False),
        (table("file_name,site", "{name},site{row}", IN_FOLDERS), True),
        (imagefolder(IN_FOLDERS | {"cat/1.png": "dog"}), True),
    ],
)
def test_class_folders_outrank_a_found_file(content, warns):
    found = index_of(as_folder("set", images(*IN_FOLDERS) | {"metadata.csv": content}))
    assert (classes_by_file(found), bool(doubts(found))) == (IN_FOLDERS, warns)


def test_a_found_label_column_outranks_storage_folders():
    labels = under("batch1", RIGHT) | under("batch2", SWAPPED)
    found = index_of(as_folder("set", images(*labels) | {"metadata.csv": imagefolder(labels)}))
    assert (classes_by_file(found), doubts(found)) == (labels, [])


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("classes", [None, "bus\ntrain"])
def test_images_in_a_folder_inside_their_class(pack, classes):
    right = {"top/bus/images/1.png": "bus", "top/train/images/1.png": "train"}
    Path("classes").write_text(classes or "")
    path = PACKERS[pack]("set", images(*right, "top/bus/masks/1.png", "top/bus/boxes.txt"))
    found = index_of(path, classes=classes and "classes")
    assert (classes_by_file(found), found.ids, doubts(found)) == (right, ["bus/1.png", "train/1.png"], [])


def test_a_class_may_be_called_images():
    files = images(*(f"{split}/{name}/1.png" for split in ("train", "val") for name in ("images", "masks")))
    assert list(listed("custom", as_folder("set", files))) == ["images/1.png", "masks/1.png"]


def test_a_wnid_labels_as_a_prefix_or_above_an_images_folder():
    first, second = f"{WNIDS[4]}_shark.JPEG", f"{WNIDS[9]}-2.jpg"
    assert classes_by_file(index_of(as_folder("a", images(first, second)), "imagenet")) == {
        first: WNIDS[4],
        second: WNIDS[9],
    }
    Path("labels").write_text(f"{first} {WNIDS[1]}\n{second} {WNIDS[2]}")
    assert index_of("a", "imagenet", labels="labels").labels.tolist() == [1, 2]
    assert index_of(as_folder("b", images(f"{WNIDS[7]}/images/{first}")), "imagenet").ids == [
        f"{WNIDS[7]}/{first}"
    ]


def test_flat_splits_with_sidecars_stay_apart():
    files = images("train/1.png", "train/2.png", "test/3.png", "test/4.png")
    files |= {path.replace("png", "cls"): b"%d" % (number % 2) for number, path in enumerate(files)}
    assert classes_by_file(index_of(as_folder("set", files))) == {"test/3.png": "0", "test/4.png": "1"}
