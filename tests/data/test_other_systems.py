"""Reading images on Windows, and on a Python for which simplejpeg has no wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchbench._data.containers import base
from benchbench._data.containers.folder import Folder
from tests.support.containers import as_folder, as_parquet, as_tar, val_files
from tests.support.samples import noise, read_colours, save


@pytest.fixture
def _windows(monkeypatch):
    """Make `stat` give a constant ctime, the time of creation, while `fstat` gives that of change."""
    real = os.stat

    def stat(*arguments, **keywords):
        fields, extras = real(*arguments, **keywords).__reduce__()[1]
        return os.stat_result(fields, extras | {"st_ctime_ns": 1})

    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(base, "_STAT_DIFFERS_FROM_FSTAT", True, raising=False)


@pytest.mark.usefixtures("_windows")
@pytest.mark.parametrize(("pack", "name"), [(as_tar, "val.tar"), (as_parquet, "val.parquet")])
def test_an_untouched_archive_has_not_changed_on_windows(pack, name):
    result = read_colours({"imagenet": pack(name, val_files(range(3)))})
    assert result.predictions("imagenet")["prediction"].tolist() == [0, 1, 2]


@pytest.mark.usefixtures("_windows")
def test_a_files_stamp_is_the_same_listed_and_read_on_windows():
    folder = Folder.of_tree(Path(as_folder("val", val_files([1]))))
    assert folder.file_version(0) == next(folder.fetch([0]))()[1]


WITHOUT_SIMPLEJPEG = """
import sys
sys.modules["simplejpeg"] = None
import numpy as np
from PIL import Image
from benchbench._benchmarks.geometry import PreCropped
from benchbench._data.decode.batches import decode_into
batch, read = np.zeros((1, 224, 224, 3), np.uint8), lambda: (open("a.jpg", "rb").read(), 0)
decode_into([batch], [(read, [PreCropped(224, "bilinear")])])
assert np.array_equal(batch[0], Image.open("a.jpg"))
"""


def test_pillow_decodes_where_simplejpeg_is_missing():
    save("a.jpg", noise(0), format="JPEG")
    subprocess.run([sys.executable, "-c", WITHOUT_SIMPLEJPEG], check=True)
