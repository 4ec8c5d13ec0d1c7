"""Text files and zip member names are read in the encodings that they come in."""

import json
import struct
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from benchbench import BenchbenchError
from benchbench._data.containers.zip import Zip
from benchbench._data.labels.class_lists import parse_class_list, read_class_list
from benchbench._data.plan import list_data
from benchbench._options import DataOptions
from tests.support.containers import as_zip
from tests.support.own_sets import own_set


@pytest.mark.parametrize("names", [["é", "b"], ["Größe", "“x” €"], ["§±^&*", "{}~é"]])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_lists_keep_their_letters(names, encoding):
    Path("classes").write_text("\n".join(names), encoding)
    assert read_class_list(Path("classes")) == names


@pytest.mark.parametrize(("used", "first"), [(["cat", "dog"], "cat"), (["big pets", "cat"], "Big pets")])
def test_a_title_above_a_blank_line_is_no_class_unless_an_image_has_it(used, first):
    assert parse_class_list(Path("classes"), "Big pets\n\ncat\ndog\n", used)[0] == first


@pytest.mark.parametrize("content", [b"\x89PNG\r\n\x1a\n\0\0", b"a\n\x81\x8d", b"\x1b[32ma\x1b[0m\nb"])
def test_other_bytes_are_no_text(content):
    Path("classes").write_bytes(content)
    with pytest.raises(BenchbenchError, match="not a text file"):
        read_class_list(Path("classes"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_names_without_the_utf8_flag(encoding):
    name = "dög".encode(encoding)
    path = as_zip("set.zip", {f"{'Q' * len(name)}/1.png": b"x"})
    path.write_bytes(path.read_bytes().replace(b"Q" * len(name), name))
    assert Zip(path).folders == ["dög"]


@pytest.mark.parametrize("field", [28, 30, 32], ids=["name", "extra", "comment"])
def test_a_wrong_length_in_a_zips_directory_loses_no_image(field):
    path = as_zip("set.zip", {f"a/{number}.png": b"x" for number in range(3)})
    content = bytearray(path.read_bytes())
    struct.pack_into("<H", content, content.index(zipfile.stringCentralDir) + field, 2000)
    path.write_bytes(content)
    with pytest.raises(BenchbenchError, match="cut off or damaged"):
        Zip(path)


def test_a_pack_stores_the_class_order_assumption_as_format_1_does(cli):
    own_set(each=1)
    assert cli("data", "pack", "custom=own", "--sample=3", "--out=p.parquet")[0] == 0
    header = json.loads(pq.read_metadata("p.parquet").metadata[b"benchbench.pack"])
    assert header["assumptions"] == [
        "Took the model's outputs, unless it names them, to be in the order a, b, c. "
        "Say so with --classes FILE."
    ]
    (packed,) = list_data(DataOptions(data="custom=p.parquet")).values()
    assert (packed.assumes_class_order, packed.notices) == (True, [])
