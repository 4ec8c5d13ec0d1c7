"""Training reads the same containers as evaluation, and never validates on what it trains on."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchbench import BenchbenchError
from benchbench._data.containers.base import checksum
from benchbench._options import TrainOptions
from benchbench._train.images import ImageChecksums, copy_if_needed, open_random_access
from benchbench._train.splits import check_held_out, list_splits
from tests.support.containers import as_folder, as_parquet, as_tar, as_zip, encoded, under
from tests.support.samples import WNIDS, showing, val_id
from tests.support.trainings import colour_set, command

# A class may be called train. Each image shows its own number: its label, plus 10 for each split before it.
NAMES = ["bus", "test", "train"]


def files(split, names=NAMES):
    return {
        f"{name}/{split}-{label}.png": encoded(showing(10 * split + label, (4, 4)))
        for label, name in enumerate(names)
    }


def shown(name="custom", data="data", **options):
    found = []
    for image_index in list_splits(name, Path(data), TrainOptions(**options)):
        copy = Path("copies", image_index.benchmark.source.split)
        dataset = pickle.loads(
            pickle.dumps(open_random_access(image_index, copy, copy_if_needed(image_index, copy)))
        )
        found.append(
            {
                dataset.image(at).getpixel((0, 0))[1]: dataset.labels[at]
                for at in reversed(range(len(dataset)))
            }
        )
    return found


EXPECTED = [{0: 0, 1: 1, 2: 2}, {10: 0, 11: 1, 12: 2}]
WHOLE = under("train", files(0)) | under("val", files(1)) | under("test", files(2))
LAYOUTS = {
    "folders": lambda: as_folder("data", WHOLE),
    "one tar": lambda: as_tar("data/all.tar", WHOLE),
    "one compressed tar": lambda: as_tar("data/all.tar.gz", WHOLE, "gz"),
    "one zip": lambda: as_zip("data/all.zip", WHOLE),
    "a tar beside a folder": lambda: (as_tar("data/train.tar", files(0)), as_folder("data/test", files(1))),
    "a folder beside a zip": lambda: (as_folder("data/train", files(0)), as_zip("data/valid.zip", files(1))),
    "parquet": lambda: [
        as_parquet(f"data/{split}-00000-of-00001.parquet", files(number), [0, 1, 2], NAMES)
        for number, split in enumerate(("train", "validation", "test"))
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_container_gives_the_training_split_and_val_before_test(layout):
    LAYOUTS[layout]()
    # Folders named train and test at the top of an archive could be splits.
    assert shown(classes=tuple(NAMES) if layout == "a tar beside a folder" else None) == EXPECTED


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_container_gives_the_checksums_of_its_images_bytes(layout):
    LAYOUTS[layout]()
    for number, image_index in enumerate(
        list_splits("custom", Path("data"), TrainOptions(classes=tuple(NAMES)))
    ):
        found = ImageChecksums.of(image_index, None)
        assert sorted(found.contents) == sorted(map(checksum, files(number).values()))
        assert ImageChecksums.of(image_index, found) is found


def test_imagenet_as_class_tars_with_flat_val_images_and_their_labels():
    for label in (3, 7):
        as_tar(f"data/train/{WNIDS[label]}.tar", {f"{WNIDS[label]}_1.JPEG": encoded(showing(label))})
    name = val_id(7, 1).partition("/")[2]
    as_folder("data/val", {name: encoded(showing(17))})
    Path("labels.txt").write_text(f"{name} {WNIDS[7]}\n")
    assert shown("imagenet", labels="labels.txt") == [{3: 3, 7: 7}, {17: 7}]


@pytest.mark.parametrize("compression", [None, "gz"])
def test_cifars_own_batches(compression):
    names = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    batches = {
        f"cifar-10-batches-bin/{name}": bytes([label] + [20 + label] * 3072)
        for label, name in enumerate(names)
    }
    as_tar("data/cifar-10-binary.tar.gz", batches, compression) if compression else as_folder("data", batches)
    assert shown("cifar10") == [{20 + label: label for label in range(5)}, {25: 5}]


def test_held_out_images_keep_their_labels_when_they_lack_a_class():
    as_folder("pictures", files(0))
    as_folder("others", dict(list(files(1).items())[1:]))
    assert shown(data="pictures", val_data="others", classes=tuple(NAMES)) == [EXPECTED[0], {11: 1, 12: 2}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (files(0), "both trained and validated on"),
        (under("train", files(0)), "No held-out images"),
        (under("val", files(0)), "No training images"),
        (under("train", files(0)) | under("val", files(1, ["bus", "tram"])), "not a class of custom: tram"),
    ],
)
def test_a_set_without_two_fitting_splits_is_refused(content, message):
    as_folder("data", content)
    with pytest.raises(BenchbenchError, match=message):
        shown()


def test_held_out_copies_of_training_images_stop_the_training(cli):
    colour_set(train=4, val=1)
    shutil.rmtree("data/val")
    for file in Path("data/train").glob("*/*.png"):
        as_folder("data/val", {f"{file.parent.name}/copy-{file.name}": file.read_bytes()})
    code, _, errors = cli(*command("cifar10-plain", "data=custom", "max_steps=1"))
    assert (code, "--accept training-images" in errors, Path("out/last.pt").exists()) == (2, True, False)


def test_a_few_held_out_copies_are_ordinary():
    check_held_out(range(100), range(95, 195), TrainOptions())
    with pytest.raises(BenchbenchError, match="6 of the 100 held-out images"):
        check_held_out(range(100), range(94, 194), TrainOptions())
    check_held_out(range(100), range(100), TrainOptions(accept=("training-images",)))


def test_a_link_to_the_training_images_is_no_held_out_split():
    as_folder("data/train", files(0))
    Path("data/val").symlink_to("train")
    with pytest.raises(BenchbenchError, match="both trained and validated on"):
        shown()


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_image_is_named(cli, workers):
    file = colour_set() / "train/red/3.png"
    file.write_bytes(file.read_bytes()[:100])
    code, _, errors = cli(*command("cifar10-plain", workers=workers))
    assert code == 2
    assert f"error: Cannot read {file}" in errors
    assert "Traceback" not in errors


def test_the_real_cifar10(real_data):
    train, val = list_splits("cifar10", real_data / "cifar10", TrainOptions())
    assert [np.bincount(split.labels[split.image]).tolist() for split in (train, val)] == [
        [5000] * 10,
        [1000] * 10,
    ]
