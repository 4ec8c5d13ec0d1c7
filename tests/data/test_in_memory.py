import io
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchbench import BenchbenchError, check, compare, evaluate
from tests.support.networks import varied
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, own_set, tinted
from tests.support.samples import save


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 5, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(3), nn.Flatten()
    return varied(nn.Sequential(*layers, nn.Linear(36, 3)))


def run(data, model=None, **options):
    return evaluate(model or StrongestChannel(), data, **{"out": False, "quiet": True, **STATED, **options})


def rows(result, name="custom"):
    found = result.predictions(name)
    return found["label"].tolist(), found["prediction"].tolist(), found["loss"].tolist()


def photographs():
    rng = np.random.default_rng(0)
    for name in CLASSES:
        for number in range(4):
            pixels = rng.integers(256, size=(*rng.integers(90, 130, 2), 3), dtype=np.uint8)
            save(f"own/{name}/{number}.jpg", Image.fromarray(pixels), format="JPEG")
    return ImageFolder("own")


def hub_dataset(folder, images):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)})
    return datasets.Dataset.from_dict({"image": images, "label": folder.targets}, features)


FORMS = {
    "ImageFolder": lambda folder: folder,
    "tensors": lambda _: ImageFolder("own", transforms.ToTensor()),
    "uint8 tensors": lambda _: ImageFolder("own", transforms.PILToTensor()),
    "arrays": lambda folder: [(np.asarray(image), np.int64(label)) for image, label in folder],
    "dicts with names": lambda folder: [{"img": image, "label": CLASSES[label]} for image, label in folder],
    "DataLoader": lambda folder: DataLoader(list(folder), 5, shuffle=True, drop_last=True),
    "datasets of paths": lambda folder: hub_dataset(folder, [path for path, _ in folder.samples]),
    "datasets of bytes": lambda folder: hub_dataset(
        folder, [{"bytes": Path(path).read_bytes(), "path": None} for path, _ in folder.samples]
    ).with_format("torch"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_folders_predictions(form):
    dataset = FORMS[form](photographs())
    assert rows(run(dataset, network(), input_size=80)) == rows(
        run({"custom": "own"}, network(), input_size=80)
    )


def test_a_dataset_that_crops_its_images_gives_its_plain_loops_predictions():
    photographs()
    steps = [transforms.Resize(100), transforms.CenterCrop(72), transforms.ToTensor()]
    dataset = ImageFolder("own", transforms.Compose(steps))
    images, labels = next(iter(DataLoader(dataset, 12)))
    losses = nn.functional.cross_entropy(network()((images - 0.4) / 0.2), labels, reduction="none")
    result = run(dataset, network(), input_size=None, mean=0.4, std=0.2)
    assert rows(result)[2] == pytest.approx(losses.tolist(), rel=1e-5)
    with pytest.raises(BenchbenchError, match="transform="):
        run(dataset, network(), input_size=None, shifts={"two": "own"})

    # These have the model's size.
    whole = run(TensorDataset(images, labels), network(), input_size=72, mean=0.4, std=0.2)
    assert (rows(whole)[2], whole.benchmarks["custom"].doubts) == (rows(result)[2], None)


def test_only_the_rows_that_a_view_has_are_scored():
    folder = ImageFolder(own_set(wrong=1))
    hub = hub_dataset(folder, [path for path, _ in folder.samples])
    chosen = [9, 0, 5, 1]
    for view in (
        Subset(folder, chosen),
        Subset(hub, chosen),
        DataLoader(folder, sampler=chosen),
        DataLoader(hub, batch_sampler=BatchSampler(chosen, 3, True)),
        hub.select(chosen).shuffle(0),
    ):
        assert rows(run(view))[:2] == ([0, 0, 1, 2], [1, 0, 1, 2])


def test_classes_give_the_models_order_by_name_or_name_the_numbers():
    folder = ImageFolder(own_set())
    assert run(folder, StrongestChannel(1), classes=["c", "a", "b"]).to_dict()["custom/top1"] == 100
    other = list(ImageFolder(own_set("two", first=50)))
    result = run(list(folder), classes=["ok", "scratch", "dent"], shifts={"two": other[:6]}, strict=True)
    assert result.per_class("two")[["class", "images"]].to_numpy().tolist() == [["ok", 4], ["scratch", 2]]


def test_joined_datasets_keep_the_meaning_of_their_own_labels():
    shutil.rmtree(own_set("two", first=50) / "a")
    joined = ConcatDataset([ImageFolder("two"), Subset(ImageFolder(own_set()), range(6))])
    assert run(joined).to_dict()["custom/top1"] == 100
    assert run(joined, StrongestChannel(1), classes=["c", "a", "b"]).to_dict()["custom/top1"] == 100


@pytest.mark.parametrize("way", ["with_transform", "map"])
def test_pixel_values_beside_the_original_are_what_is_scored(way):
    def add(batch):
        return {
            **batch,
            "pixel_values": [transforms.ToTensor()(item).roll(1, 0)[:, :20] for item in batch["image"]],
        }

    folder = ImageFolder(own_set())
    hub = hub_dataset(folder, [path for path, _ in folder.samples])
    result = run(
        hub.with_transform(add) if way == "with_transform" else hub.map(add, batched=True), input_size=None
    )
    assert (result.to_dict()["custom/top1"], result.model.input_size) == (0, (20, 32))
    with pytest.raises(BenchbenchError, match="Keep one"):
        run(hub.with_transform(add), transform=transforms.ToTensor())


def test_tensors_of_one_size_go_as_they_are_to_a_module_of_unstated_size():
    images = (PIXELS[:, :, :20] * 255).round() / 255
    losses = nn.functional.cross_entropy(network()(images), LABELS, reduction="none")
    found = rows(run(TensorDataset(images, LABELS), network(), input_size=None))[2]
    assert found == pytest.approx(losses[LABELS.argsort(stable=True)].tolist(), rel=1e-5)


def test_exif_is_left_to_the_option_whatever_holds_the_image():
    upright = np.zeros((32, 32, 3), np.uint8)
    upright[:16] = 255
    for name in CLASSES:
        exif = Image.Exif()
        exif[274] = 3
        upright[16, 16] += 1
        save(f"own/{name}/0.png", Image.fromarray(upright), exif=exif)
    folder = ImageFolder("own")
    for exif in ("apply", "ignore"):
        expected = rows(run({"custom": "own"}, network(), exif=exif))
        for form in ("DataLoader", "datasets of bytes"):
            assert rows(run(FORMS[form](folder), network(), exif=exif)) == expected
    assert expected != rows(run({"custom": "own"}, network(), exif="apply"))


def test_changed_items_do_not_reuse_stored_rows(monkeypatch):
    monkeypatch.setattr("benchbench._data.containers.torch_dataset.MAX_KEPT_BYTES", 10_000)
    items = [(tinted(number % 3, number), number % 3) for number in range(9)]
    assert run(items, out="run").to_dict()["custom/top1"] == 100
    items[8] = tinted(0, 8), 2
    assert run(items, out="run").to_dict()["custom/top1"] == pytest.approx(800 / 9)


@pytest.mark.slow
def test_a_loaders_workers_read_the_items_and_leave_the_callers_generator(monkeypatch):
    monkeypatch.setattr("benchbench._data.containers.torch_dataset.MAX_KEPT_BYTES", 10_000)
    items = [(tinted(number % 3, number), (number + (number < 10)) % 3) for number in range(100)]
    before = torch.get_rng_state()
    assert run(DataLoader(items, 8, num_workers=1)).to_dict()["custom/top1"] == 90
    assert torch.equal(torch.get_rng_state(), before)


def test_without_a_folder_nothing_is_written_and_the_rows_still_serve():
    items = [(tinted(number % 3, number), number % 3) for number in range(60)]
    options = {"perturbations": {"same": lambda image, _: image}, "severities": 1}
    good, bad = run(items, **options), run(items, StrongestChannel(1), **options)
    assert not list(Path().iterdir())
    assert check(good, good, require="same.retention>=100")
    assert not check(bad, good, benchmarks="custom")
    assert "-100.00" in str(compare(good, bad))
    assert len(good.predictions("same")) == 60
    with pytest.raises(BenchbenchError, match="out=False"):
        _ = good.path


class Stream(IterableDataset):
    def __iter__(self):
        return iter(())


class Failing(list):
    def __getitem__(self, key):
        return Image.open(io.BytesIO(b"")), 0


LABELS = torch.arange(6) % 3
PIXELS = torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorDataset((PIXELS - 0.5) / 0.2, LABELS), "normalised already. .* mean=.* transform="),
        (lambda: ImageFolder(own_set(), transforms.Normalize(0, 1)), "Take Normalize out"),
        (lambda: TensorDataset(PIXELS * 255, LABELS), "0..255 scale"),
        (lambda: TensorDataset(PIXELS * torch.nan, LABELS), "not all numbers"),
        (lambda: TensorDataset(PIXELS.long(), LABELS), "type int64"),
        (lambda: TensorDataset(PIXELS[:, :2], LABELS), r"shape \[2, 32, 32\]"),
        (lambda: TensorDataset(PIXELS, torch.eye(3)[LABELS]), "one class index"),
        (lambda: TensorDataset(PIXELS, LABELS - 1), "the label -1"),
        (lambda: TensorDataset(PIXELS, LABELS + 1), "only 3 classes"),
        (lambda: TensorDataset(PIXELS), "must be a pair"),
        (lambda: TensorDataset(PIXELS[:0], LABELS[:0]), "is empty"),
        (lambda: [{"photo": PIXELS[0], "kind": 0}], "keys photo, kind"),
        (lambda: ImageFolder(own_set(), transforms.RandomRotation(40)), "another image each time"),
        (lambda: DataLoader(Stream()), "cannot be read by index"),
        (
            lambda: DataLoader(TensorDataset(PIXELS, LABELS), sampler=WeightedRandomSampler([1] * 6, 6)),
            "Subset",
        ),
        (lambda: datasets.DatasetDict(train=None, test=None), r"dataset\['test'\]"),
        (lambda: DataLoader(Failing([1])), "Cannot read item 0 of DataLoader 'custom'"),
        (lambda: 3, "give a path"),
    ],
)
def test_a_data_set_that_cannot_be_scored_is_explained(make, message):
    with pytest.raises(BenchbenchError, match=message):
        run({"custom": make()}, classes=CLASSES)


def test_rounding_to_8_bits_is_said():
    assert "256 levels" in run(TensorDataset(PIXELS, LABELS)).benchmarks["custom"].assumptions[0]
