"""Label files and label numbers: the right class, or a refusal that says why."""

import io
import random
from importlib.resources import files as package_files
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat
from timm.data import ImageNetInfo

from benchbench import BenchbenchError
from benchbench._manifests import devkit_classes
from tests.data.notices import assumptions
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
    val_files,
)
from tests.support.samples import WNIDS, read_colours

# The true classes of val images 1 to 3, then the class of devkit id 1.
LABELS, DEVKIT_IDS = [65, 970, 230, 278], [490, 361, 171, 1]
FILES = val_files(LABELS, first_number=1)
NAMES = list(flat(FILES))


def lines(form, labels=LABELS):
    return "".join(
        form.format(name=name, stem=name[:-5], label=label, wnid=WNIDS[true], row=row) + "\n"
        for row, (name, label, true) in enumerate(zip(NAMES, labels, LABELS, strict=True))
    )


def with_labels(content, files=FILES, **options):
    Path("labels").write_bytes(content.encode() if isinstance(content, str) else content)
    return listed("imagenet", as_folder("flat", flat(files)), labels="labels", **options)


KAGGLE = "ImageId,PredictionString\n" + lines("{stem},{wnid} 85 1 499 272 {wnid} 1 2 3 4 ")
FORMS = {
    "indices": lines("{name} {label}"),
    "devkit ids": lines("{name} {label}", DEVKIT_IDS),
    "from 1": lines("{name}\t{label}", [label + 1 for label in LABELS]),
    "wnids with folders": lines("val/{name}   {wnid}"),
    "kaggle": KAGGLE,
    "kaggle with semicolons": KAGGLE.replace(",", ";"),
    "numpy": lines("{name} {label:.18e}"),
    "label first": lines("{label} {name}"),
    "excel": ("\ufeffMy labels;\n;\nfile;label\n" + lines('"{name}";{label},0\n;')).replace("\n", "\r\n"),
    "utf-16": lines("{name}\t{label}").encode("utf-16"),
    "pandas": ",image,label,width\n" + lines("{row},{name},{label},500"),
    "unheaded wnid column": lines("{name},{row},{wnid}"),
    "one column": "".join(f"{number}\n" for number in DEVKIT_IDS + [5] * 49_996),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_true_labels(form):
    assert with_labels(FORMS[form]) == expected(FILES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines("{name} {label}", [1, 2, 3, 4]), "ambiguous.*none gives the known val images"),
        (lines("{name},{label},{row}"), "ambiguous: line 1"),
        (lines("{name} {label}") + f"{NAMES[3]} 7", "ambiguous: line 5"),
        ("".join(f"{wnid}\n" for wnid in WNIDS), "ambiguous: it has one column"),
        (lines("{name} {label}").replace(NAMES[3], "x"), f"no label for .*{NAMES[3]}"),
        (lines("{name} {label}", [65, 970, 230, 1001]), "fits no numbering"),
        (lines("{name} tench"), "not among the 1000"),
        ("<!DOCTYPE html>", "web page"),
        ("", "holds no labels"),
    ],
)
def test_a_doubtful_file_is_refused(content, message):
    with pytest.raises(BenchbenchError, match=message):
        with_labels(content)


def test_without_the_first_images_the_numbering_must_be_stated():
    last = dict([FILES.copy().popitem()])
    with pytest.raises(BenchbenchError, match=r"ambiguous.*index.*devkit.*numbering=\{'imagenet': "):
        with_labels(f"{NAMES[3]} 1", last)
    assert with_labels(f"{NAMES[3]} 1", last, numbering="imagenet=devkit") == expected(last)
    assert with_labels(FORMS["devkit ids"], last) == expected(last)


def test_the_devkit_order_has_every_class():
    assert sorted(devkit_classes()) == WNIDS


@pytest.mark.slow
@pytest.mark.parametrize("form", ["indices", "kaggle", "excel", "utf-16", "pandas"])
def test_a_damaged_file_gives_labels_or_a_clear_error(form):
    sound = FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode()
    generator, errors = random.Random(2), 0
    for _ in range(80):
        start = generator.randrange(len(sound))
        insert = generator.choice([b"", b'"', b",", b"\n", b" ", b"-", generator.randbytes(2)])
        try:
            assert (
                len(with_labels(sound[:start] + insert + sound[start + generator.choice([0, 1, 30, 999]) :]))
                == 4
            )
        except BenchbenchError:
            errors += 1
    assert errors > 20


def devkit():
    """With ids of its own, so that only meta.mat can explain them."""
    synsets = [(4 - row, WNIDS[label], 0) for row, label in enumerate(LABELS)]
    meta = io.BytesIO()
    savemat(
        meta, {"synsets": np.array(synsets, [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("num_children", "O")])}
    )
    return {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": b"4\n3\n2\n1\n",
    }


def test_the_devkit_is_read_packed_or_not():
    as_folder("flat", flat(FILES))
    folder = as_folder("kit", devkit())
    for labels in (
        folder,
        *folder.rglob("*"),
        as_tar("kit.tgz", devkit(), "gz"),
        as_zip("kit.zip", devkit()),
    ):
        assert listed("imagenet", "flat", labels=labels) == expected(FILES)


def test_the_two_official_downloads_need_no_flag():
    as_tar("data/ILSVRC2012_img_val.tar", flat(FILES))
    as_tar("data/ILSVRC2012_devkit_t12.tar.gz", devkit(), "gz")
    assert read_colours(None, data_root="data").predictions("imagenet")["rank"].tolist() == [1] * 4


@pytest.mark.parametrize("named", ["kaggle", "kaggle/ILSVRC/Data/CLS-LOC/val"])
def test_kaggles_tree_needs_no_flag(named):
    as_folder("kaggle/ILSVRC/Data/CLS-LOC/val", flat(FILES))
    as_folder("kaggle/ILSVRC/Data/CLS-LOC/train", val_files([1]))
    as_folder("kaggle/ILSVRC/Data/CLS-LOC/test", {"ILSVRC2012_test_00000001.JPEG": b""})
    Path("kaggle/LOC_val_solution.csv").write_text(KAGGLE)
    assert listed("imagenet", named) == expected(FILES)


def in_numbered_folders(files, number=label_of):
    return {f"{number(path)}/{path[10:]}": content for path, content in files.items()}


@pytest.mark.parametrize("letter", "ra")
@pytest.mark.parametrize("numbering", ["0..199", "0..999"])
@pytest.mark.parametrize("container", ["shards", "parquet", "folders"])
def test_r_and_a_in_either_numbering(letter, numbering, container):
    mask = package_files("timm.data").joinpath(f"_info/imagenet_{letter}_indices.txt").read_text().split()
    files = val_files([int(mask[rank]) for rank in (0, 3, 199)])

    def number(path):
        return mask.index(str(label_of(path))) if numbering == "0..199" else label_of(path)

    path = {
        "shards": lambda: as_shards("set", files, number),
        "parquet": lambda: as_parquet("set.parquet", files, list(map(number, files))),
        "folders": lambda: as_folder("set", in_numbered_folders(files, number)),
    }[container]()
    assert listed(f"imagenet-{letter}", path) == expected(files)


def test_numbers_that_fit_both_numberings_of_r_are_ambiguous():
    with pytest.raises(BenchbenchError, match=r"ambiguous.*index.*subset"):
        listed("imagenet-r", as_shards("set", val_files([1, 2, 4])))


def test_v2s_folders_are_indices_however_they_sort():
    files = val_files([1, 2, 10, 100, 999])
    assert listed("imagenet-v2", as_folder("set", in_numbered_folders(files))) == expected(files)


def test_a_tables_class_names_outrank_its_numbers():
    files = val_files([2, 10])
    assert listed("imagenet-v2", as_parquet("a.parquet", files, [1, 0], ["10", "2"])) == expected(files)
    assert listed("imagenet", as_parquet("b.parquet", files, [0, 1], [WNIDS[2], WNIDS[10]])) == expected(
        files
    )
    descriptions = ImageNetInfo().label_descriptions(detailed=True)
    assert listed("imagenet", as_parquet("c.parquet", files, names=descriptions)) == expected(files)
    for names in (sorted(descriptions), descriptions[:100]):
        with pytest.raises(BenchbenchError, match="not among the 1000"):
            listed("imagenet", as_parquet("d.parquet", files, names=names))


def test_the_unlabelled_test_split_is_refused():
    with pytest.raises(BenchbenchError, match="-1 marks"):
        listed("imagenet", as_parquet("test.parquet", FILES, [-1] * 4))


def test_a_numbering_taken_by_convention_is_printed_and_recorded(caplog):
    data = {"imagenet": as_folder("set", in_numbered_folders(val_files([0, 500])))}
    (assumption,) = read_colours(data).benchmarks["imagenet"].assumptions
    assert "numbering={'imagenet': 'index'}" in assumption
    assert assumption in caplog.text
    assert assumptions(index_of("set", "imagenet")) == [assumption]
    assert assumptions(index_of("set", "imagenet", numbering="imagenet=index")) == []
