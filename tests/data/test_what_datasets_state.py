"""What a Dataset or its loader says about classes and pixels is followed, or the run stops."""

import shutil

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchbench import BenchbenchError
from tests.support.containers import as_dataset, index_of
from tests.support.own_sets import CLASSES, StrongestChannel, own_set, run_own

ORDER = ["c", "a", "b"]
"""The outputs of StrongestChannel(1)."""


def top1(data, model=None, name="custom", **options):
    return run_own(data, model, out=False, **options).to_dict()[f"{name}/top1"]


def as_table(folder, **columns):
    return as_dataset({file.as_posix(): file.read_bytes() for file in sorted(folder.glob("*/*"))}, **columns)


class InModelOrder(ImageFolder):
    def find_classes(self, directory):
        found = super().find_classes(directory)[0]
        return found, {name: ORDER.index(name) for name in found}


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, key):
        return self.inner[key]


def lacking(name="b"):
    shutil.rmtree(own_set("two", first=50) / name)
    return "two"


@pytest.mark.parametrize("classes", [ORDER, None])
def test_class_to_idx_gives_the_order(classes):
    data, options = InModelOrder(own_set()), {"classes": classes, "strict": True}
    assert top1(data, StrongestChannel(1), **options) == 100
    for shift in ("own", InModelOrder(lacking("a"))):
        assert top1(data, StrongestChannel(1), "two", shifts={"two": shift}, **options) == 100


def test_the_numbers_that_the_samples_carry_outrank_a_stale_map():
    stale, remapped = ImageFolder(own_set()), ImageFolder("own")
    stale.class_to_idx = {name: ORDER.index(name) for name in CLASSES}
    remapped.samples = [(path, (label + 1) % 3) for path, label in remapped.samples]
    assert top1(stale, StrongestChannel(1), classes=ORDER) == 100
    assert top1(remapped, StrongestChannel(1), classes=None) == 100


@pytest.mark.parametrize(
    "wrap",
    [
        Wrapper,
        lambda inner: Wrapper(Wrapper(Subset(inner, range(8)))),
        lambda inner: Wrapper(ConcatDataset([inner])),
    ],
)
def test_a_wrapper_round_a_folder_that_lacks_a_class_stops_until_it_lists_its_classes(wrap):
    wrapper = wrap(ImageFolder(lacking()))
    with pytest.raises(BenchbenchError, match=r"inside it lists a, c\..*accept='class-order'"):
        top1(wrapper)
    with pytest.raises(BenchbenchError, match="inside it lists a, c"):
        top1(list(ImageFolder(own_set())), classes=None, shifts={"two": wrapper})
    wrapper.classes = ["a", "c"]
    assert top1(wrapper) == 100


def test_a_wrapper_stops_only_if_its_order_differs():
    wrapper = Wrapper(ImageFolder(own_set()))
    assert top1(wrapper) == top1(Wrapper(ImageFolder(lacking("c")))) == 100
    with pytest.raises(BenchbenchError, match="inside it lists a, b, c"):
        top1(wrapper, classes=ORDER)


def test_a_target_transform_counts_only_if_it_changes_the_numbers():
    assert top1(ImageFolder(lacking(), target_transform=torch.tensor)) == 100
    assert top1(ImageFolder("two", target_transform=[0, 2].__getitem__)) == 100


def test_the_labels_own_class_label_gives_the_order_beside_another():
    table = as_table(own_set(), site=["x", "y", "z"] * 4).class_encode_column("site")
    for data in (table, table.with_transform(dict)):
        assert top1(data, StrongestChannel(1), classes=ORDER) == 100
    plain = table.cast_column("label", datasets.Value("int64")).with_transform(dict)
    assert top1(plain) == 100


def test_labels_that_are_names_leave_the_order_assumed():
    folder = ImageFolder(own_set())
    assert index_of([(image, CLASSES[label]) for image, label in folder]).assumes_class_order
    assert not index_of(folder).assumes_class_order


def rolled(items):
    images, labels = default_collate([(transforms.ToTensor()(image), label) for image, label in items])
    return images.roll(1, 1), labels


def as_dict(rows):
    images, labels = rolled([(row["image"], row["label"]) for row in rows])
    return {"pixel_values": images, "labels": labels}


def test_a_collate_fn_gives_the_pixels_and_labels():
    folder = ImageFolder(own_set())
    assert top1(DataLoader(folder, 5, collate_fn=rolled), StrongestChannel(-1)) == 100
    assert top1(DataLoader(as_table(own_set()), 5, collate_fn=as_dict), StrongestChannel(-1)) == 100
    assert top1(DataLoader(folder, None, collate_fn=lambda item: (item[0], 0))) == pytest.approx(100 / 3)
    for keeps in (list, lambda items: tuple(zip(*items, strict=True))):
        assert top1(DataLoader(folder, 5, collate_fn=keeps)) == 100

    def in_model_order(items):
        return [image for image, _ in items], [ORDER.index(CLASSES[label]) for _, label in items]

    assert top1(DataLoader(folder, 5, collate_fn=in_model_order), StrongestChannel(1), classes=ORDER) == 100
    with pytest.raises(BenchbenchError, match=r"after its collate_fn, .* normalised already"):
        top1(DataLoader(folder, 5, collate_fn=lambda items: (rolled(items)[0] * 4 - 2, [0])))


@pytest.mark.parametrize("form", ["in memory", "saved", "parquet"])
def test_an_image_columns_mode_gives_the_pixels(form):
    def stored(table):
        if form == "in memory":
            return table
        (table.save_to_disk if form == "saved" else table.to_parquet)("set")
        return "set"

    table = as_table(own_set())
    assert run_own(stored(table)).to_dict()["custom/top1"] == 100
    grey = table.cast_column("image", datasets.Image(mode="L"))
    images = torch.stack([transforms.ToTensor()(row["image"].convert("RGB")) for row in grey])
    right = StrongestChannel()(images).argmax(1).numpy() == np.array(grey["label"])
    assert run_own(stored(grey)).to_dict()["custom/top1"] == pytest.approx(100 * right.mean())
    assert right.mean() < 1
