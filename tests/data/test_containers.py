"""The same images in any container are the same set; a damaged container is an error."""

import gzip
import io
import os
import random
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import benchbench
from benchbench import BenchbenchError
from benchbench._data import limits
from benchbench._data.containers.base import UnreadableImage, split_member
from benchbench._data.containers.tar_cache import indexed
from tests.support.containers import (
    as_folder,
    as_parquet,
    as_shards,
    as_tar,
    as_zip,
    expected,
    flat,
    index_of,
    label_of,
    listed,
    shuffled,
    under,
    val_files,
)
from tests.support.networks import seeded
from tests.support.samples import C_GROUPS, WNIDS, read_colours, refused, val_id, values

CLUTTER = {"README.txt": b"x", ".DS_Store": b"x", f"__MACOSX/{WNIDS[0]}/._a.JPEG": b"x", "._b.JPEG": b"x"}


def with_label_list(files, pack):
    Path("labels.txt").write_text("".join(f"{path[10:]} {path[:9]}\n" for path in files))
    return pack(flat(files))


def as_hub_parquet(files):
    paths = list(files)
    as_parquet("hub/data/train-00000-of-00001.parquet", val_files([5]))
    for shard in range(2):
        as_parquet(
            f"hub/data/validation-0000{shard}-of-00002.parquet", {p: files[p] for p in paths[shard::2]}
        )
    return "hub"


def with_wnid_suffix(files):
    return {path[10:].replace(".", f"_{path[:9]}."): content for path, content in files.items()}


PACKERS = {
    "tar": lambda files: as_tar("set.tar", under("./top", shuffled(files) | CLUTTER)),
    "gzip named .tar": lambda files: as_tar("set.tar", shuffled(files) | CLUTTER, "gz"),
    "tar named .tar.gz": lambda files: as_tar("set.tar.gz", files),
    "no extension": lambda files: as_tar("folder/download", files, "gz").parent,
    "xz": lambda files: as_tar("set.tar.xz", files, "xz"),
    "zip": lambda files: as_zip("sét 1.zip", under("tôp", files) | CLUTTER),
    "shards": lambda files: as_shards("wds/test", files).parent,
    "gzip shards": lambda files: as_shards("wds", files, compression="gz"),
    "parquet": lambda files: as_parquet("set.parquet", shuffled(files)),
    "hub parquet": as_hub_parquet,
    "wnid in the name": lambda files: as_tar("val_images.tar.gz", with_wnid_suffix(files), "gz"),
    "beside training images": lambda files: as_tar(
        "set.tar", under("val", files) | under("train", files), "gz"
    ),
    "beside its archive": lambda files: as_tar(as_folder("set", files) / "val.tar", files).parent,
    "flat folder": lambda files: with_label_list(files, lambda images: as_folder("flat", images)),
    "flat gzip": lambda files: with_label_list(files, lambda images: as_tar("flat.tgz", images, "gz")),
}


def label_option():
    return {"labels": "labels.txt"} if Path("labels.txt").exists() else {}


@pytest.fixture(scope="module")
def files():
    return val_files(range(0, 1000, 25))


@pytest.mark.parametrize("packer", PACKERS)
def test_ids_labels_and_bytes_survive(files, packer):
    assert listed("imagenet", PACKERS[packer](files), **label_option()) == expected(files)


def figures(data, **options):
    shutil.rmtree("run", ignore_errors=True)
    result = benchbench.evaluate(seeded(), data, out="run", input_size=32, batch_size=1, workers=0, **options)
    return result.benchmarks, pd.read_parquet("run/predictions").drop(columns="stamp").to_csv()


def read_tree(folder, pattern):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.glob(pattern))}


def test_real_val_images_give_the_same_figures_in_every_container(real_data, tmp_path, monkeypatch):
    files = dict(sorted(read_tree(real_data / "imagenet-val", "*/*").items())[::5])
    reference = figures({"imagenet": as_folder("reference", files)})
    assert reference[0]["imagenet"].images == 20
    for name, pack in PACKERS.items():
        if name != "xz":
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            assert figures({"imagenet": pack(files)}, **label_option()) == reference, name
    official = real_data / "imagenet-val-labels.txt"
    assert figures({"imagenet": as_folder("all flat", flat(files))}, labels=official) == reference


def test_real_corrupted_images_give_the_same_figures_in_every_container(real_data):
    names = sorted(path.name for path in (real_data / "imagenet-c/fog/1").glob("*/*"))[:2]
    files = {k: v for name in names for k, v in read_tree(real_data / "imagenet-c", f"*/*/*/{name}").items()}
    reference = figures({"imagenet-c": as_folder("folders", files)})
    assert "mce" in reference[0]["imagenet-c"].metrics

    group_of = {name: group for group, members in C_GROUPS.items() for name in members}
    for group in (*C_GROUPS, "extra"):
        members = {k: v for k, v in files.items() if group_of.get(k.split("/")[0], "extra") == group}
        as_tar(f"root/{group}.tar", shuffled(members), "gz")
        if group == "blur":
            as_folder("mixed/blur", members)
    shutil.copytree("root", "mixed", dirs_exist_ok=True)
    rows = [path.split("/") for path in files]
    pd.DataFrame(rows, columns=["corruption", "severity", "wnid", "file_name"]).astype(
        {"severity": int}
    ).assign(image=files.values()).to_parquet("c.parquet")

    assert figures(None, data_root="root") == reference
    for copy in ("mixed", "c.parquet", as_zip("c.zip", under("ImageNet-C", files)), as_tar("c.tar", files)):
        assert figures({"imagenet-c": copy}) == reference, copy


def test_rows_without_names_are_told_apart_across_shards(files):
    for shard in range(2):
        as_parquet(f"set/test-{shard}.parquet", val_files([7, 7]), keep_paths=False)
    assert list(listed("imagenet", "set")) == [f"{WNIDS[7]}/0000{row}" for row in range(4)]


def test_a_resumed_table_reads_just_the_right_rows(files):
    as_parquet("set.parquet", dict(list(files.items())[::3]))
    read_colours({"imagenet": "set.parquet"})
    assert values(read_colours({"imagenet": as_parquet("set.parquet", files)}), "imagenet")["top1"] == 100


@pytest.mark.parametrize("pack", [as_tar, as_zip])
def test_two_sets_in_one_folder_are_not_merged(files, pack):
    pack("set/mine.archive", val_files([1]))
    pack("set/other.archive", val_files([2]))
    refused({"imagenet": "set"}, "several places")


def test_links_inside_a_tar_are_followed(files):
    folder = as_folder("set", files)
    first = next(iter(files))
    os.link(folder / first, folder / WNIDS[0] / "hard.png")
    (folder / WNIDS[25] / "soft.png").symlink_to(f"../{first}")
    with tarfile.open("set.tar", "w") as archive:
        archive.add("set")
    assert listed("imagenet", "set.tar") == listed("imagenet", "set")


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_of_any_length_survive_each_dialect_of_tar(dialect):
    files = {("é" * 30, "n" * length): b"x" * (length - 38) * 256 for length in range(38, 43)}
    files |= {("f" * 60, "n" * length): b"y" * length for length in range(38, 43)}
    with tarfile.open("set.tar", "w", format=dialect, encoding="utf-8") as archive:
        for parts, content in files.items():
            header = tarfile.TarInfo("/".join(parts))
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    tar = indexed(Path("set.tar"))
    assert list(zip(tar.folders, tar.names, strict=True)) == list(files)
    assert [read()[0] for read in tar.fetch(range(len(files)))] == list(files.values())


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        ("./a//b/../c.png", ("a/b", "c.png")),
        ("a\\c.png", ("a", "c.png")),
        ("/c.png", ("", "c.png")),
        ("a/b/./", ("a", "b")),
        ("a/.c.png", None),
        (".git/a/c.png", None),
        ("__MACOSX/a/", None),
        ("./", None),
    ],
)
def test_a_members_path_is_split_without_clutter(path, parts):
    assert split_member(path) == parts


def test_a_folder_that_comes_again_keeps_its_own_files_and_labels():
    first, second, third = (val_id(1, number) for number in (11, 12, 13))
    shown = {"fog/1": [first, second], "fog/2": [second, first], "fog/3": [second, third], "snow/1": [third]}
    files = {f"{condition}/{image}": b"" for condition, images in shown.items() for image in images}
    image_index = index_of(as_tar("c.tar", files), "imagenet-c")
    assert [f"{item.condition}/{item.image}" for item in image_index.all_items()] == list(files)

    as_tar("own/0.tar", {"1.png": b"a", "1.cls": b"0"})
    as_tar("own/1.tar", {"1.png": b"b", "1.cls": b"1"})
    assert listed("custom", "own") == {"0/1.png": (0, b"a"), "1/1.png": (1, b"b")}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "damage", ["cut between members", "cut in a header", "zeroed header", "changed name", "two joined"]
)
def test_damage_that_tarfile_takes_for_the_end_is_an_error(files, compress, damage):
    content = as_tar("set.tar", files).read_bytes()
    with tarfile.open("set.tar") as archive:
        start = archive.getmembers()[30].offset
    content = {
        "cut between members": content[:start],
        "cut in a header": content[: start + 100],
        "zeroed header": content[:start] + bytes(512) + content[start + 512 :],
        "changed name": content[:start] + b"?" + content[start + 1 :],
        "two joined": content + content,
    }[damage]
    Path("set.tar").write_bytes(compress(content))
    with pytest.raises(BenchbenchError, match=r"set\.tar is cut off or damaged"):
        listed("imagenet", "set.tar")


@pytest.mark.parametrize("packer", ["tar", "gzip named .tar", "xz", "zip", "parquet"])
def test_a_damaged_container_never_gives_a_traceback_or_fewer_images(files, packer):
    path = PACKERS[packer](dict(list(files.items())[:20]))
    sound, generator, errors = path.read_bytes(), random.Random(1), 0
    for _ in range(60):
        start = generator.randrange(len(sound))
        rest = generator.choice([b"", generator.randbytes(4) + sound[start + 4 :], sound[start + 9 :]])
        path.write_bytes(sound[:start] + rest)
        try:
            assert len(listed("imagenet", path)) == 20
        except (BenchbenchError, UnreadableImage):
            errors += 1
    assert errors > 20


@pytest.mark.parametrize("packer", ["tar", "gzip named .tar", "zip", "parquet", "flat folder"])
def test_the_limit_on_members(files, packer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEMBERS", 30)
    with pytest.raises(BenchbenchError, match="limit of 30 entries"):
        listed("imagenet", PACKERS[packer](files))


@pytest.mark.parametrize("packer", ["tar", "gzip named .tar", "zip", "beside its archive"])
def test_the_limit_on_one_file(files, packer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 100)
    refused({"imagenet": PACKERS[packer](files)}, "limit of 100 bytes")


def test_a_changed_label_is_never_served_from_stored_rows(files):
    read_colours({"imagenet": as_shards("wds", files, compression="gz")})
    as_shards("wds", files, lambda path: label_of(path) + 1, "gz")
    assert values(read_colours({"imagenet": "wds"}), "imagenet")["top1"] == 0


def test_shards_may_be_named_by_a_pattern():
    as_shards("shards", val_files([1, 2, 3, 500]))
    for pattern in ("{0..1}.tar", "*.tar"):
        rows = read_colours({"imagenet": f"shards/{pattern}"}).predictions("imagenet")
        assert rows["prediction"].tolist() == [1, 2, 3, 500]
    with pytest.raises(BenchbenchError, match=r"lacks 2\.tar"):
        read_colours({"imagenet": "shards/{0..2}.tar"})
