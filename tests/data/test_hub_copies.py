"""Copies of sets on the Hub are read in their real layouts, and judged before they are downloaded."""

from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from huggingface_hub.hf_api import RepoFile

from benchbench import BenchbenchError
from benchbench._data import hub as hub_module
from tests.data.notices import doubts, notes
from tests.support.containers import (
    as_dataset,
    as_folder,
    as_parquet,
    as_zip,
    change_manifest,
    expected,
    index_of,
    listed,
    under,
    val_files,
)
from tests.support.samples import WNIDS

COMMIT = "c" * 40
VAL = val_files([3, 500, 700])
TRAINING = {f"{WNIDS[label]}/{WNIDS[label]}_10.JPEG": b"x" for label in (3, 500, 700)}
PETS = {"cat/1.png": b"1", "dog/2.png": b"2"}


@pytest.fixture
def hub(monkeypatch):
    """A Hub that serves `files` as any repository, and notes what it is asked for."""
    state = SimpleNamespace(files={}, requests=[], downloaded=[], is_online=True)

    def request(what):
        if not state.is_online:
            raise ConnectionError
        state.requests.append(what)

    def dataset_info(_, repo, revision, **__):
        request(revision)
        return SimpleNamespace(sha=COMMIT)

    def list_repo_tree(*_, **__):
        request("tree")
        return [RepoFile(path=path, size=len(content), oid="") for path, content in state.files.items()]

    def download(repo, allow_patterns, revision, **_):
        request("download")
        for file in huggingface_hub.utils.filter_repo_objects(state.files, allow_patterns=allow_patterns):
            state.downloaded.append(file)
            as_folder(
                f"cache/datasets--{repo.replace('/', '--')}/snapshots/{revision}", {file: state.files[file]}
            )

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", list_repo_tree)
    return state


@pytest.fixture
def sets_of_three(monkeypatch):
    for name in ("imagenet", "imagenet-sketch"):
        change_manifest(monkeypatch, name, images=3)


def table(files=VAL, *arguments, **options):
    return as_parquet("table", files, *arguments, **options).read_bytes()


def conditions(image_index):
    return sorted((str(item.condition), item.label) for item in image_index.all_items())


FOG_AND_SNOW = [(condition, label) for condition in ("fog/5", "snow/2") for label in (3, 500, 700)]
CORRUPTED = {
    "severity folders": lambda kind, level: {
        f"data/{kind}/severity_{level}/data-00000.parquet": table(keep_paths=False)
    },
    "loose": lambda kind, level: under(f"{kind}/severity_{level}", VAL),
    "tables named by severity": lambda kind, level: {f"{kind}/severity_{level}.parquet": table()},
    "columns": lambda kind, level: {
        f"data/{kind}.parquet": table(corruption_name=[kind] * 3, corruption_level=[level] * 3)
    },
    "a level column": lambda kind, level: {f"{kind}/test/0000.parquet": table(corruption_level=[level] * 3)},
}


@pytest.mark.parametrize("layout", CORRUPTED)
def test_layouts_of_imagenet_c(hub, layout):
    hub.files = CORRUPTED[layout]("fog", 5) | CORRUPTED[layout]("snow", 2)
    found = index_of("hf:me/c", "imagenet-c")
    assert (conditions(found), doubts(found)) == (FOG_AND_SNOW, [])


def test_only_the_chosen_conditions_are_downloaded(hub):
    for kind, level in (("fog", 4), ("fog", 5), ("snow", 5)):
        hub.files |= CORRUPTED["severity folders"](kind, level)
    found = index_of("hf:me/c", "imagenet-c", corruptions="fog", severities="5")
    assert (conditions(found), hub.downloaded) == (
        FOG_AND_SNOW[:3],
        ["data/fog/severity_5/data-00000.parquet"],
    )
    with pytest.raises(BenchbenchError, match="no corruption 'fgo'"):
        index_of("hf:me/c", "imagenet-c", corruptions="fgo")
    assert len(hub.downloaded) == 2


def test_one_condition_given_as_val_is_a_doubt(hub):
    hub.files = CORRUPTED["severity folders"]("fog", 5)
    assert "one condition" in doubts(index_of("hf:me/c/data/fog/severity_5", "imagenet"))[0]


def test_a_severity_that_is_a_class_label_is_read_by_its_name():
    dataset = as_dataset(VAL, corruption=["fog"] * 3, severity=[4] * 3)
    dataset.cast_column("severity", datasets.ClassLabel(names=list("12345"))).to_parquet("c.parquet")
    assert conditions(index_of("c.parquet", "imagenet-c")) == FOG_AND_SNOW[:3]


def test_val_under_the_name_train(hub, sets_of_three):
    hub.files = {"data/train-00000-of-00001.parquet": table(keep_paths=False)}
    found = index_of("hf:me/ImageNet1K-val", "imagenet")
    assert (found.labels.tolist(), doubts(found)) == ([3, 500, 700], [])
    assert "The split named train is scored as val" in notes(found)[0]
    assert doubts(index_of(f"cache/datasets--me--ImageNet1K-val/snapshots/{COMMIT}", "imagenet")) == []


def test_without_the_whole_count_or_vals_names_it_stays_in_doubt(hub):
    hub.files = {"data/train-00000-of-00001.parquet": table(keep_paths=False)}
    assert "only a split named train" in doubts(index_of("hf:me/ImageNet1K-val", "imagenet"))[0]


def test_vals_file_names_show_what_a_split_named_train_is():
    for path in (as_parquet("a/train-0.parquet", VAL).parent, as_folder("ImageNet-val/train", VAL).parent):
        assert (listed("imagenet", path), doubts(index_of(path, "imagenet"))) == (expected(VAL), [])


def test_a_real_training_split_is_never_val(sets_of_three):
    for path in (
        as_parquet("imagenet-val/train-0.parquet", TRAINING).parent,
        as_parquet("copy/train-0.parquet", VAL, keep_paths=False),
        as_parquet("train-and-val/train-0.parquet", VAL, keep_paths=False).parent,
        as_folder("val/train", TRAINING).parent,
    ):
        with pytest.raises(BenchbenchError, match="only training images"):
            listed("imagenet", path)
    assert "named as ImageNet's training" in doubts(index_of(as_folder("other", TRAINING), "imagenet"))[0]
    nameless = as_dataset({f"{WNIDS[label]}/a.png": b"x" for label in (1, 2)})
    datasets.Dataset(nameless.data, split=datasets.Split.TRAIN).save_to_disk("saved")
    assert "records its split as train" in doubts(index_of("saved", "imagenet"))[0]


@pytest.mark.parametrize("rows", [(3, 0), (2, 1)])
@pytest.mark.parametrize("form", ["data/{}-00000-of-00001.parquet", "default/{}/0000.parquet"])
def test_sketch_is_whole_however_it_was_split(hub, sets_of_three, rows, form):
    parts = {"train": dict(list(VAL.items())[: rows[0]]), "validation": dict(list(VAL.items())[rows[0] :])}
    hub.files = {form.format(split): table(files) for split, files in parts.items() if files}
    assert listed("imagenet-sketch", "hf:me/imagenet_sketch") == expected(VAL)


def test_splits_that_do_not_add_up_to_sketch_stay_apart(hub, sets_of_three):
    hub.files = {"data/train-0.parquet": table(TRAINING), "data/test-0.parquet": table()}
    assert listed("imagenet-sketch", "hf:me/set") == expected(VAL)


@pytest.mark.parametrize(
    ("given", "revision"),
    [
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("refs%2Fconvert%2Fparquet/default", "refs/convert/parquet"),
        ("refs/pr/12/default/validation", "refs/pr/12"),
        ("v1.0/default/val*", "v1.0"),
    ],
)
def test_revisions_work_online_and_then_offline(hub, given, revision):
    hub.files = {"default/train/0000.parquet": table(TRAINING), "default/validation/0000.parquet": table()}
    for hub.is_online in (True, False):
        assert listed("imagenet", f"hf:me/set@{given}") == expected(VAL)
    assert (hub.requests[0], hub.downloaded) == (revision, ["default/validation/0000.parquet"])


def test_a_conversion_that_was_cut_short_is_a_doubt(hub):
    hub.files = {"default/partial-validation/0000.parquet": table()}
    assert "only the start" in doubts(index_of("hf:me/set@refs/convert/parquet", "imagenet"))[0]


@pytest.mark.parametrize(
    ("name", "source", "files", "message"),
    [
        ("imagenet", "ImageNet1K-train", ["data/train-00000-of-00001.parquet"], "only training images"),
        ("imagenet", "set", [f"train/{path}" for path in TRAINING], "only training images"),
        ("imagenet", "c", ["fog/severity_5/0.parquet", "snow/severity_5/0.parquet"], "several places"),
        ("imagenet-c", "set", list(VAL), "No folder of hf:me/set is a corruption"),
        ("custom", "set", [f"data/{split}-0-of-1.parquet" for split in ("val", "test")], r"data/test-\*"),
        ("custom", "set", ["val/cat/1.png", "test/cat/1.png"], "a val and a test split"),
        ("custom", "set/tset", ["test/cat/1.png"], "matches no file.*test/cat"),
        ("custom", "set", ["set.py"], "hf:me/set@refs/convert/parquet"),
    ],
)
def test_wrong_paths_are_refused_before_any_download(hub, name, source, files, message):
    hub.files = dict.fromkeys(files, b"")
    with pytest.raises(BenchbenchError, match=message):
        listed(name, f"hf:me/{source}")
    assert hub.downloaded == []


def test_the_size_is_said_and_must_fit(hub, monkeypatch, caplog):
    hub.files = {"cat/1.png": bytes(700), "dog/2.png": bytes(500)}
    with monkeypatch.context() as patch:
        patch.setattr(hub_module.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(BenchbenchError, match="needs 1,200 bytes"):
            listed("custom", "hf:me/set")
    caplog.set_level("INFO", "benchbench")
    listed("custom", "hf:me/set")
    assert "Downloading 2 files (1,200 bytes)" in caplog.text


CARD = b"""---
license: mit
configs:
- config_name: small
  data_files: {train: small/a.parquet, test: small/b.parquet}
- config_name: default
  data_files:
  - {split: train, path: [data/part-0.parquet, "more/**"]}
  - {split: %s, path: "data/*-1.parquet"}
---
# Pets
"""


def with_card(split=b"test"):
    names = ["data/part-0", "data/part-1", "more/deep/part-2", "small/a", "small/b"]
    files = {
        f"{name}.parquet": table({f"{name}.png": name.encode(), "x.png": b"x"}, [0, 1], ["cat", "dog"])
        for name in names
    }
    return files | {"README.md": CARD % split}


def first_image(path, **options):
    found = index_of(path, **options)
    return len(found), next(found.all_items()).read()[0], doubts(found)


def test_a_cards_splits_choose_the_files_online_offline_and_in_a_local_copy(hub):
    hub.files = with_card()
    for hub.is_online in (True, False):
        assert first_image("hf:me/set") == (2, b"data/part-1", [])
    assert hub.downloaded == ["README.md", "data/part-1.parquet"]
    assert first_image(as_folder("copy", hub.files)) == (2, b"data/part-1", [])
    hub.is_online = True
    assert first_image("hf:me/set/small") == (2, b"small/b", [])
    assert first_image("hf:me/set/small", split="train") == (2, b"small/a", [])
    assert "only a split named train" in first_image("hf:me/set/small/a.parquet")[2][0]


def test_shards_that_a_card_gives_to_another_split_are_not_missing(hub):
    shards = {f"data/{number}-of-2.parquet": with_card()[f"data/part-{number}.parquet"] for number in (0, 1)}
    card = b"---\nconfigs:\n- data_files: {train: data/0-*, test: data/1-*}\n---"
    hub.files = shards | {"README.md": card}
    for path in ("hf:me/set", as_folder("copy", hub.files)):
        assert first_image(path) == (2, b"data/part-1", [])


def test_a_card_whose_held_out_split_is_unclear_needs_split(hub):
    hub.files = with_card(b"ood")
    with pytest.raises(BenchbenchError, match=r"splits ood, train.*split='ood'"):
        index_of("hf:me/set")
    assert hub.downloaded == ["README.md"]
    assert first_image("hf:me/set", split="ood") == (2, b"data/part-1", [])


def test_cached_files_without_their_card_are_in_doubt(hub):
    hub.files = {
        name: content for name, content in with_card().items() if not name.startswith(("more", "small"))
    }
    index_of("hf:me/set")
    Path(f"cache/datasets--me--set/snapshots/{COMMIT}/README.md").unlink()
    hub.is_online = False
    assert "card" in doubts(index_of("hf:me/set"))[0]


def test_cached_files_are_not_requested_again(hub):
    hub.files = {f"data/val-{shard}.parquet": table(val_files([shard + 5], shard + 20)) for shard in (0, 1)}
    listed("imagenet", "hf:me/set")
    for name, requests in (("hf:me/set", ["main"]), (f"hf:me/set@{COMMIT}", [])):
        hub.requests.clear()
        assert (len(listed("imagenet", name)), hub.requests) == (2, requests)
    next(Path("cache").rglob("val-1.parquet")).unlink()
    listed("imagenet", "hf:me/set")
    assert hub.downloaded[2:] == ["data/val-1.parquet"]


def test_an_uploaded_dataset_dict_is_read(hub):
    datasets.DatasetDict(train=as_dataset(TRAINING), test=as_dataset(PETS, ["dog", "cat"])).save_to_disk("s")
    hub.files = {path.relative_to("s").as_posix(): path.read_bytes() for path in Path("s").rglob("*.*")}
    assert listed("custom", "hf:me/set") == {"cat/1.png": (1, b"1"), "dog/2.png": (0, b"2")}
    assert all(file.startswith("test/") for file in hub.downloaded)


def test_a_class_called_train_is_downloaded(hub):
    hub.files = {"bus/images/1.png": b"1", "train/images/2.png": b"2"}
    assert listed("custom", "hf:me/set") == {"bus/1.png": (0, b"1"), "train/2.png": (1, b"2")}


def test_only_the_held_out_split_of_an_imagefolder_is_downloaded(hub):
    images = {"1.png": b"1", "2.png": b"2"}
    hub.files = under("train", images | {"metadata.csv": b"file_name,label\n1.png,dog\n2.png,cat"})
    hub.files |= under("test", images | {"metadata.csv": b"file_name,label\n1.png,cat\n2.png,dog"})
    assert listed("custom", "hf:me/set") == {"cat/1.png": (0, b"1"), "dog/2.png": (1, b"2")}
    assert hub.downloaded == ["test/1.png", "test/2.png", "test/metadata.csv"]


def test_metadata_beside_an_archive_is_downloaded(hub):
    hub.files = {
        "images.zip": as_zip("zip", {"1.png": b"1", "2.png": b"2"}).read_bytes(),
        "metadata.csv": b"file_name,label\n1.png,cat\n2.png,dog",
    }
    assert listed("custom", "hf:me/set") == {"cat/1.png": (0, b"1"), "dog/2.png": (1, b"2")}
