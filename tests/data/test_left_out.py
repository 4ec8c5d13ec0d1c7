"""Every file that may belong to a set is scored, or counted and named."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.hf_api import RepoFile

from benchbench import BenchbenchError
from benchbench._data import limits
from benchbench._data.plan import list_data
from benchbench._options import DataOptions, TrainOptions, fill
from benchbench._train.splits import list_splits
from tests.data.notices import doubts
from tests.support.containers import (
    as_folder,
    as_parquet,
    as_tar,
    as_zip,
    encoded,
    flat,
    listed,
    under,
    val_files,
)
from tests.support.own_sets import own_set, run_own
from tests.support.samples import C_NAMES, WNIDS, read_colours, reader_of, showing, val_id

needs_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
PACKERS = {
    "folder": as_folder,
    "zip": as_zip,
    "tar": as_tar,
    "gzip": lambda path, files: as_tar(path, files, "gz"),
}


def pets(numbers=range(3), side=8):
    return {
        f"{name}/{name}{number}.png": encoded(showing(label, (side, side + number)))
        for label, name in enumerate(["cat", "dog"])
        for number in numbers
    }


def catalogue_of(path, name="custom", **options):
    (image_index,) = list_data(fill(DataOptions, {"data": {name: path}, **options})).values()
    return image_index


def left_out(path, name="custom", **options):
    return sorted(name for files in catalogue_of(path, name, **options).left_out for name in files.files)


def scored(path, **options):
    Path("classes.txt").write_text("cat\ndog\n")
    return read_colours({"custom": path}, reader_of(2), classes="classes.txt", **options).benchmarks["custom"]


@pytest.mark.parametrize("pack", PACKERS)
def test_every_photo_format_is_listed(pack):
    suffixes = ["avif", "HEIC", "heif", "jxl", "jp2", "tga", "qoi", "pbm", "pnm", "pfm", "mpo", "jpe", "apng"]
    suffixes += ["dib", "pcx"]
    files = pets() | {f"dog/x.{suffix}": b"" for suffix in suffixes}
    assert listed("custom", PACKERS[pack]("set", files)).keys() == files.keys()


ORDINARY = ["README", "LICENSE", "Thumbs.db", "desktop.ini", "SHA256SUMS"]
ORDINARY += ["x.txt", "x.xml", "x.json", "x.csv", "x.json.gz", "x.md5"]


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("name", ["custom", "imagenet"])
def test_other_files_are_named_and_annotations_are_not(pack, name):
    files = val_files([1, 2] * 10)
    folder = WNIDS[1]
    others = [f"{folder}/{file}" for file in ("IMG_1", "a.dcm", "b.npy", "c.CR2", "raw/d.nef", "e.mp4")]
    others += [f"{WNIDS[3]}/a.dcm", "scan.dcm", "stray.png"]
    silent = [f"{place}{file}" for file in ORDINARY for place in ("", f"{folder}/")]
    silent += ["model.pt", "features.npy", "preview.png", val_id(1, 11).replace("JPEG", "npy")]
    whole = under("val", files | dict.fromkeys(others + silent, b"x")) | {f"train/{folder}/z.dcm": b"x"}
    assert left_out(PACKERS[pack]("set", whole), name) == sorted(f"val/{path}" for path in others)


def test_the_result_names_them_and_is_equal_for_every_copy():
    files = pets() | {"cat/scan.dcm": b"x", "dog/IMG_7": b"x"}
    with pytest.raises(BenchbenchError, match="accept='left-out'"):
        scored(as_folder("set", files))
    first, *others = (scored(pack(name, files), accept="left-out") for name, pack in PACKERS.items())
    assert (first.images, first.coverage, first.left_out[0].count) == (6, "subset", 2)
    assert "cat/scan.dcm, dog/IMG_7" in first.doubts[0]
    assert others == [first] * 3


@pytest.mark.parametrize("options", [{}, {"sample": 8}])
def test_an_ordinary_folders_strays_and_class_order_are_only_notes(caplog, options):
    strays = ["README", "cat/Thumbs.db", "cat/clip.mov", "dog/IMG_7", "loose.png", "other.jpg"]
    as_folder("set", pets(range(10)) | dict.fromkeys(strays, b"x"))
    result = read_colours({"custom": "set"}, reader_of(2), **options).benchmarks["custom"]
    assert (result.coverage, result.warnings) == ("sample" if options else "full", [])
    assert sum(files.count for files in result.left_out) == 4
    assert "in the order cat, dog" in result.assumptions[0]
    assert [
        item.message for item in caplog.records if item.levelname == "WARNING" and "custom" in item.message
    ] == []
    with pytest.raises(BenchbenchError, match="in the order a, b, c"):
        run_own(own_set(), classes=None, strict=True)


@pytest.mark.parametrize(
    ("others", "kind"),
    [([f"cat/{number}.dcm" for number in range(6)], "left-out"), (["more.zip.part"], "missing-files")],
)
def test_files_that_may_be_a_real_share_of_the_set_stop_the_run(others, kind):
    with pytest.raises(BenchbenchError, match=f"accept='{kind}'"):
        scored(as_folder("set", pets(range(20)) | dict.fromkeys(others, b"x")))


@pytest.mark.parametrize("name", ["custom", "imagenet"])
def test_a_missing_last_shard_stops_before_any_pass(name):
    as_zip("set/val-0-of-2.zip", val_files([0, 1]))
    with pytest.raises(BenchbenchError, match=r"val-1-of-2\.zip.*accept='missing-files'\.$"):
        read_colours({name: "set"})


@pytest.mark.parametrize(
    ("index", "text", "missing"),
    [
        ("nshards.txt", "3\n", ["val-2.zip"]),
        ("nshards.txt", "2\n", []),
        ("sizes.json", '{"val-0.zip": 2, "val-1.zip": 2, "val-2.zip": 1, "train-7.zip": 2}', ["val-2.zip"]),
        ("SHA256SUMS", "ab  ./val-2.zip\ncd  old/val-3.zip\nef  trainval-4.zip", ["val-2.zip"]),
    ],
)
def test_an_index_beside_the_shards_shows_a_missing_last_one(index, text, missing):
    for number in range(2):
        as_zip(f"set/val-{number}.zip", pets([number]))
    Path("set", index).write_text(text)
    assert left_out("set") == missing


@pytest.mark.parametrize("pack", ["zip", "tar", "gzip"])
def test_an_archive_in_an_archive(pack):
    files = pets() | dict.fromkeys(["more.zip", "cat/more.tar", "train.zip"], b"x")
    assert left_out(PACKERS[pack]("set", files)) == ["cat/more.tar", "more.zip"]


@needs_pipes
@pytest.mark.parametrize("mode", [None, "w", "w:gz"])
def test_pipes_and_links_to_nothing(mode):
    folder = as_folder("set", val_files([1, 2] * 10))
    names = sorted([f"{WNIDS[1]}/x.jpg", f"{WNIDS[1]}/y", "more.tar"])
    for name in names:
        os.mkfifo(folder / name)
    (folder / "fox").symlink_to("gone")
    if mode:
        with tarfile.open("set.tar", mode) as archive:
            archive.add("set", ".")
    assert left_out("set.tar" if mode else "set", "imagenet") == ["fox", *names]


@pytest.mark.slow
@needs_pipes
def test_a_pipe_that_is_named_on_the_command_line_never_hangs():
    for name in ("pipe", "val-0.tar"):
        os.mkfifo(name)
    script = """if True:
        from benchbench._data.plan import BenchbenchError, DataOptions, list_data
        from benchbench._options import fill
        for data in ("custom=pipe", "cifar10=pipe", "imagenet=val-*.tar"):
            try:
                list_data(fill(DataOptions, {"data": data}))
            except BenchbenchError as error:
                print(error)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.stdout.count("is a pipe") == 3, done.stderr


@needs_pipes
def test_an_image_that_becomes_a_pipe_is_unreadable_and_a_pipe_with_a_writer_is_read():
    reader, writer = os.pipe()
    os.write(writer, b"dog\ncat\n")
    os.close(writer)
    image_index = catalogue_of(as_folder("set", pets()), classes=f"/dev/fd/{reader}")
    os.close(reader)
    assert image_index.benchmark.class_map.labels == ("dog", "cat")
    Path("set/cat/cat0.png").unlink()
    os.mkfifo("set/cat/cat0.png")
    with pytest.raises(Exception, match="not a regular file"):
        next(image_index.all_items()).read()


@pytest.mark.parametrize("pack", PACKERS)
def test_folders_that_are_no_condition(pack):
    files = under("fog/1", val_files([1] * 20)) | dict.fromkeys(
        [f"fog/6/{val_id(1, 1)}", "haze/1/a.png"], b""
    )
    assert left_out(PACKERS[pack]("set", files), "imagenet-c") == [f"fog/6/{val_id(1, 1)}", "haze/1/a.png"]


def write_labels(files, form="{name},{label}", heading=""):
    rows = [
        form.format(name=Path(path).name, stem=Path(path).stem, label=Path(path).parent.name)
        for path in files
    ]
    Path("labels.csv").write_text("\n".join([heading, *rows]))
    return "labels.csv"


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize(("form", "suffix"), [("{name},{label}", ".png"), ("{stem};{label}", "")])
def test_labelled_files_that_are_absent(pack, form, suffix, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 1000)
    Path("classes.txt").write_text("cat\ndog\n")
    labels = write_labels(
        pets(range(12)), form, "My labels\n" + form.format(name="id", stem="id", label="breed")
    )
    path = PACKERS[pack]("set", flat(pets(range(1, 12))))
    assert left_out(path, labels=labels, classes="classes.txt") == [f"cat0{suffix}", f"dog0{suffix}"]


def test_missing_files_are_reported_with_the_label_file_that_names_them():
    labels = Path(write_labels(pets(range(4)))).absolute()
    (doubt,) = doubts(catalogue_of(as_folder("set", flat(pets(range(3)))), labels=labels))
    assert doubt.startswith("2 files named in labels.csv are missing (cat3.png, dog3.png). Add the images")


def test_vals_whole_list_beside_a_part_of_val_is_ordinary():
    path = as_folder("flat", flat(val_files([7, 7])))
    Path("all.txt").write_text(f"{WNIDS[7]}\n" * 50_000)
    assert left_out(path, "imagenet", labels="all.txt") == []
    assert left_out(path, "imagenet", labels=write_labels(val_files([7] * 3))) == [
        "ILSVRC2012_val_00000013.JPEG"
    ]


def test_one_label_file_serves_every_split(caplog):
    as_folder("data", under("train", flat(pets([0, 1]))) | under("val", flat(pets([2]))))
    labels = write_labels(pets())
    assert left_out("data", labels=labels) == left_out("data/val", labels=labels) == []
    Path("data/train").rename("pictures")
    options = TrainOptions(labels=labels, val_data="data/val")
    list_splits("custom", Path("pictures"), options)
    assert "Left out" not in caplog.text
    assert "missing" not in caplog.text
    Path("pictures/cat1.png").unlink()
    with pytest.raises(BenchbenchError, match=r"1 file named in labels.csv is missing \(cat1.png\)"):
        list_splits("custom", Path("pictures"), options)


@pytest.mark.parametrize(
    ("heading", "form"), [("", "{split}/{name},{label}"), ("file,label,split", "{name},{label},{split}")]
)
def test_rows_of_another_split_are_not_absent(heading, form):
    rows = [
        form.format(split=split, name=f"{name}{number}.png", label=name)
        for name in ("cat", "dog")
        for number, split in enumerate(["val", "val", "train"])
    ]
    Path("labels.csv").write_text("\n".join([heading, *rows]))
    assert left_out(as_folder("set", flat(pets([0]))), labels="labels.csv") == ["cat1.png", "dog1.png"]


@pytest.mark.parametrize(
    ("shards", "missing"),
    [
        (["test-00000-of-00002.zip"], ["test-00001-of-00002.zip"]),
        (["a-00001-of-00003-9f2c.zip", "a-00003-of-00003-77ab.zip"], ["a-00002-of-00003.zip"]),
        (["a-00001-of-00002.zip", "a-00002-of-00002.zip"], []),
        (["val-000.zip", "val-003.zip"], ["val-001.zip", "val-002.zip"]),
        (["val-002.zip", "val-003.zip"], ["val-001.zip"]),
        (["1.zip", "2.zip", "4.zip"], ["3.zip"]),
        (["part1.zip", "part2.zip"], []),
        (["photos-2019.zip", "photos-2023.zip"], []),
    ],
)
def test_missing_shards(shards, missing):
    for number, name in enumerate(shards):
        as_zip(f"set/{name}", pets([number]))
    assert left_out("set") == missing


def test_an_unfinished_shard_and_a_shard_that_is_named_alone():
    as_zip("set/val-0.zip", pets())
    Path("set/val-1.zip.part").touch()
    assert left_out("set") == ["val-1.zip.part"]
    assert left_out(as_zip("a-0-of-2.zip", pets())) == ["a-1-of-2.zip"]


def test_archives_of_classes_or_severities_are_no_shards():
    for label in (1, 5):
        as_tar(f"val/{WNIDS[label]}.tar", flat(val_files([label], label)))
        as_tar(f"c/fog/{label}.tar", val_files([1]))
    assert left_out("val", "imagenet") == left_out("c", "imagenet-c") == []


@pytest.mark.parametrize("pack", ["zip", "tar", "gzip"])
@pytest.mark.parametrize(
    ("content", "names"),
    [
        (under("top", pets()), []),
        (flat(pets()), []),
        (under("val", pets()) | under("train", pets([7])), []),
        ({"cat0.xml": b""}, []),
        (pets(range(4)), ["more.archive/cat/cat3.png", "more.archive/dog/dog3.png"]),
        (pets(side=9), ["more.archive"]),
    ],
    ids=["unpacked", "sorted afterwards", "with training images", "annotations", "more", "same names"],
)
def test_an_archive_beside_loose_images(pack, content, names):
    PACKERS[pack](as_folder("set", pets()) / "more.archive", content)
    assert left_out("set") == names


def test_tables_damaged_archives_and_other_splits_beside_loose_images():
    as_folder("set", pets())
    pq.write_table(pa.table({"file": ["cat0.png"]}), "set/notes.parquet")
    as_parquet("set/copy.parquet", pets(), ["cat"] * 6)
    as_zip("set/train.zip", pets([7]))
    assert left_out("set") == []
    as_parquet("set/rows.parquet", pets([8]), ["cat", "dog"], keep_paths=False)
    Path("set/more.rar").write_bytes(b"Rar!")
    assert left_out("set") == ["more.rar", "rows.parquet"]


def test_official_archives_beside_their_images_are_read_only_at_the_start(monkeypatch):
    monkeypatch.setattr("benchbench._data.containers.open.START_BYTES", 5000)
    files = val_files(range(20))
    whole = as_tar(as_folder("set/val", files).with_name("ILSVRC2012_img_val.tar"), flat(files))
    whole.write_bytes(whole.read_bytes()[:20_000])
    Path("set/ILSVRC2012_img_train.tar").write_bytes(b"never opened")
    as_tar(as_folder("c", under("fog/1", files)) / "weather.tar", under("fog/1", files), "gz")
    assert left_out("set", "imagenet") == left_out("c", "imagenet-c") == []
    as_tar("c/weather.tar", under("snow/1", files), "gz")
    assert left_out("c", "imagenet-c") == ["weather.tar"]


@pytest.mark.parametrize(
    ("name", "path", "sign"),
    [
        ("custom", "set/train", "only a split named train"),
        ("imagenet", "ImageNet-R", "its name says imagenet-r"),
        ("imagenet", "c/fog/3", "one condition of a corruption set"),
    ],
)
def test_signs_of_the_wrong_data_are_stored_without_a_path(name, path, sign, tmp_path):
    (warning,) = doubts(catalogue_of(as_folder(tmp_path / path, val_files([1, 2])), name))
    assert sign in warning
    assert str(tmp_path) not in warning


def test_training_and_corrupting_say_what_is_left_out(cli, caplog):
    as_folder(
        "data", under("train", pets() | {"cat/a.dcm": b""}) | under("val", pets([5]) | {"dog/b.dcm": b""})
    )
    caplog.set_level("INFO", "benchbench")
    list_splits("custom", Path("data"), TrainOptions())
    assert "Training images: Left out 1 file (train/cat/a.dcm)" in caplog.text
    assert "Held-out images: Left out 1 file (val/dog/b.dcm)" in caplog.text
    errors = cli("data", "corrupt", "data/val", "--out", "c", "--corruptions", "contrast")[2]
    assert "Left out 1 file (dog/b.dcm)" in errors


@pytest.mark.parametrize("pack", ["folder", "gzip"])
def test_packs_carry_doubts_and_verify_reports_them(cli, pack):
    source = PACKERS[pack]("sketch", val_files([1, 2] * 10) | {f"{WNIDS[1]}/a.dcm": b""})
    assert cli("data", "pack", f"imagenet={source}", "--quick", "--out", "p.parquet")[0] == 0
    for path in (source, "p.parquet"):
        code, report, _ = cli("data", "verify", f"imagenet={path}")
        assert (code, f"{WNIDS[1]}/a.dcm" in report, "its name says" in report) == (1, True, True)


def with_cell(column, value):
    def change(table):
        cells = pa.array([value, *table[column].to_pylist()[1:]], table[column].type)
        return table.set_column(table.column_names.index(column), column, cells)

    return change


@pytest.mark.parametrize(
    ("change", "sign"),
    [
        (lambda table: pa.concat_tables([table, table[:1]]), "count twice"),
        (lambda table: pa.concat_tables([table[:-1], table[:1]]), "count twice"),
        (lambda table: table[:-1], "has 74 rows, and was packed with 75"),
        (lambda table: table[:0], "no rows"),
        (with_cell("label", 9999), "the label 9999"),
        (with_cell("label", -1), "the label -1"),
        (with_cell("label", 2), "the label 2"),
        (with_cell("label", None), "empty cells"),
        (with_cell("severity", 6), "the severity 6"),
        (with_cell("corruption", "haze"), "the corruption haze"),
    ],
)
def test_an_altered_pack_is_refused(cli, change, sign):
    image = val_files([1])
    files = {f"{name}/{level}/{path}": image[path] for name in C_NAMES for level in "12345" for path in image}
    cli("data", "pack", f"imagenet-c={as_zip('c.zip', files)}", "--sample", 75, "--out", "p.parquet")
    pq.write_table(change(pq.read_table("p.parquet")), "p.parquet")
    with pytest.raises(BenchbenchError, match=f"{sign}.*Pack the set again"):
        catalogue_of("p.parquet", "imagenet-c")


def test_gaps_in_a_pack_that_does_not_record_its_length(cli):
    cli("data", "pack", f"custom={as_folder('set', pets())}", "--quick", "--out", "p.parquet")
    table = pq.read_table("p.parquet")
    header = json.loads(table.schema.metadata[b"benchbench.pack"])
    del header["rows"]
    table = table.replace_schema_metadata({b"benchbench.pack": json.dumps(header)})
    pq.write_table(table, "p.parquet")
    assert doubts(catalogue_of("p.parquet")) == []
    pq.write_table(table[1:], "p.parquet")
    assert "only 5 of the 6 rows" in doubts(catalogue_of("p.parquet"))[0]


@pytest.fixture
def hub(monkeypatch):
    """A Hub whose short listing has only one file."""
    state = SimpleNamespace(files=pets() | {"cat/scan.dcm": b"", "README.md": b""}, is_online=True)
    state.home = Path("cache/datasets--me--set").absolute()

    def dataset_info(*_, **__):
        if not state.is_online:
            raise ConnectionError
        return SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename="cat/cat0.png")])

    def download(_, allow_patterns, **__):
        for file in huggingface_hub.utils.filter_repo_objects(state.files, allow_patterns=allow_patterns):
            as_folder(state.home, {"refs/main": b"abc", f"snapshots/abc/{file}": state.files[file]})
        return state.home / "snapshots/abc"

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(state.home.parent))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(
        huggingface_hub.HfApi,
        "list_repo_tree",
        lambda *_, **__: [RepoFile(path=path, size=1, oid="") for path in state.files],
    )
    return state


def test_a_hub_set_is_listed_whole_and_a_partial_cache_is_noticed(hub):
    for hub.is_online in (True, False):
        assert listed("custom", "hf:me/set").keys() == pets().keys()
        assert (left_out("hf:me/set"), doubts(catalogue_of("hf:me/set"))) == (["cat/scan.dcm"], [])
    (hub.home / "snapshots/abc/dog/dog1.png").unlink()
    assert left_out("hf:me/set") == ["cat/scan.dcm", "dog/dog1.png"]
    (hub.home / "benchbench/abc.json").unlink()
    assert "may be missing" in doubts(catalogue_of("hf:me/set"))[0]
