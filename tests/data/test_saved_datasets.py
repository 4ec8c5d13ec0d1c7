"""What the datasets library saves is the same set as the folder that it was made from."""

import io
from pathlib import Path

import datasets
import pytest
from PIL import Image
from pyarrow import feather

from benchbench import BenchbenchError
from benchbench._options import TrainOptions
from benchbench._train.splits import list_splits
from tests.data.notices import doubts
from tests.support.containers import as_dataset, as_folder, expected, index_of, listed, val_files
from tests.support.own_sets import own_set, run_own
from tests.support.samples import noise

PETS = {
    f"{name}/{name}{number}.png": f"{name}{number}".encode() for name in ("cat", "dog") for number in (1, 2)
}
RIGHT = {path: (int(path.startswith("dog")), content) for path, content in PETS.items()}
TRAINING = {"cat/t1.png": b"t1", "dog/t2.png": b"t2"}


def saved(dataset, path="set", **options):
    dataset.save_to_disk(path, **options)
    return path


def with_training_split(files, training=TRAINING, **others):
    splits = {"train": training, "validation": files, **others}
    return saved(datasets.DatasetDict({name: as_dataset(split) for name, split in splits.items()}))


def over_an_earlier_save(files):
    saved(as_dataset(TRAINING), num_shards=2)
    return saved(as_dataset(files))


def as_feather(files):
    feather.write_feather(as_dataset(files).data.table, "set.feather")
    return "set.feather"


def without_its_state(files):
    Path(saved(as_dataset(files), num_shards=2), "state.json").unlink()
    return "set"


SAVERS = {
    "dataset": lambda files: saved(as_dataset(files)),
    "shards": lambda files: saved(as_dataset(files).shuffle(0), num_shards=3),
    "dict": with_training_split,
    "one split of a dict": lambda files: f"{with_training_split(files)}/validation",
    "one file": lambda files: f"{saved(as_dataset(files))}/data-00000-of-00001.arrow",
    "another column name": lambda files: saved(as_dataset(files, label="species")),
    "over an earlier save": over_an_earlier_save,
    "arrow files": without_its_state,
    "feather": as_feather,
}


@pytest.mark.parametrize("saver", SAVERS)
def test_ids_labels_and_bytes_survive(saver):
    path = SAVERS[saver](PETS)
    assert (listed("custom", path), doubts(index_of(path))) == (RIGHT, [])


@pytest.mark.parametrize("has_state", [True, False])
def test_the_cache_that_map_leaves_in_the_folder_is_not_read(has_state):
    datasets.load_from_disk(saved(as_dataset(PETS))).map(lambda label: {"label": 0}, input_columns="label")
    assert list(Path("set").glob("cache-*.arrow"))
    if not has_state:
        Path("set/state.json").unlink()
    assert (listed("custom", "set"), doubts(index_of("set"))) == (RIGHT, [])


@pytest.mark.slow
def test_predictions_equal_the_folders_also_with_an_exif_orientation():
    folder, exif, turned = own_set(wrong=1), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    noise(0, (48, 32)).save(turned, "JPEG", exif=exif)
    as_folder(folder, {"a/turned.jpg": turned.getvalue()})
    dataset = datasets.load_dataset("imagefolder", data_dir=str(folder), cache_dir="cache", split="train")
    # The library's own cache holds only the images' paths.
    copies = (folder, saved(dataset), Path(dataset.cache_files[0]["filename"]).parent)
    rows = [
        run_own(copy, out=f"run{number}", split="train" if copy is copies[-1] else None)
        .predictions("custom")
        .drop(columns="stamp", errors="ignore")
        .to_csv()
        for number, copy in enumerate(copies)
    ]
    assert rows[1:] == [rows[0]] * 2
    assert listed("custom", "set")["a/turned.jpg"] == (0, turned.getvalue())


def test_class_label_names_give_the_order_and_follow_a_class_list():
    path = saved(as_dataset(PETS, ["dog", "fox", "cat"]))
    assert index_of(path).benchmark.class_map.labels == ("dog", "fox", "cat")
    assert [label for label, _ in listed("custom", path).values()] == [2, 2, 0, 0]
    Path("classes.txt").write_text("cat\ndog")
    assert listed("custom", path, classes="classes.txt") == RIGHT


def test_images_that_share_a_name_are_numbered():
    path = saved(as_dataset({"a/cat/1.png": b"1", "b/cat/1.png": b"2", "b/dog/2.png": b"3"}))
    assert listed("custom", path) == {"cat/00000": (0, b"1"), "cat/00001": (0, b"2"), "dog/00002": (1, b"3")}


def test_imagenet_and_training_read_the_right_split():
    files = val_files([3, 700])
    assert listed("imagenet", with_training_split(files, val_files([5, 6]))) == expected(files)
    splits = list_splits("imagenet", Path("set"), TrainOptions())
    assert [split.labels.tolist() for split in splits] == [[5, 6], [3, 700]]


def test_two_held_out_splits_need_a_choice():
    with pytest.raises(BenchbenchError, match=r"a val and a test split.*\.\.\./test"):
        listed("custom", with_training_split(PETS, test=TRAINING))


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_damaged_shard_is_an_error(damage):
    shard = Path(saved(as_dataset(PETS), num_shards=2), "data-00001-of-00002.arrow")
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-40])
    with pytest.raises(BenchbenchError, match="cut off or damaged"):
        listed("custom", "set")


def test_saving_again_changes_the_stamps():
    before = index_of(saved(as_dataset(PETS))).file_version(0)
    assert index_of("set").file_version(0) == before
    assert index_of(saved(as_dataset(dict.fromkeys(PETS, b"new")))).file_version(0) != before


def test_a_shift_may_be_a_saved_dataset_or_an_export():
    folder = own_set("other", wrong=1, first=10)
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.png")}
    labels = "".join(f"{path.replace('/', '_')},{path[0]}\n" for path in files)
    flat = {path.replace("/", "_"): content for path, content in files.items()}
    shifts = {
        "saved": saved(as_dataset(files, ["c", "a", "b"])),
        "graded": saved(as_dataset(files, corruption=["haze"] * 12, severity=[2] * 12), "graded"),
        "export": as_folder("export", flat | {"metadata.csv": f"file_name,label\n{labels}".encode()}),
    }
    figures = run_own(own_set(), shifts=shifts).to_dict()
    assert [figures[f"{name}/top1"] for name in shifts] == [75] * 3
    assert figures["graded/mean_error"] == 25
