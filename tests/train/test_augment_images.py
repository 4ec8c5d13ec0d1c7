import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from timm.data.transforms_factory import transforms_imagenet_train
from torchvision import transforms

from benchbench._core.errors import BenchbenchError
from benchbench._train import augment_images
from benchbench._train.augment_images import Fractals, ImageAugmenter, PictureFolder
from benchbench._train.recipe import Augment

MEAN = (0.485, 0.456, 0.406)
SIZE = 16
STILL = {"crop": "none", "flip": False}
METHODS = [
    {},
    {"crop": "padded"},
    {"colour_jitter": 0.4},
    {"randaugment": "rand-m9-mstd0.5-inc1"},
    {"three_augment": True},
    {"augmix": "augmix-m5-w3-d2"},
    {"augmix": "augmix-m5-w3-d2", "jsd": 12},
    {"pixmix": True, "pixmix_pictures": "generated", "pixmix_severity": 10},
]


def seed(number):
    random.seed(number)
    np.random.seed(number)  # noqa: NPY002
    torch.manual_seed(number)


@pytest.fixture(autouse=True)
def _seeded():
    seed(0)


def picture(width=SIZE, height=SIZE):
    return Image.fromarray(np.random.default_rng(1).integers(1, 256, (height, width, 3), dtype=np.uint8))


def augmenter(interpolation="bicubic", **table):
    return ImageAugmenter(Augment(**table), SIZE, interpolation, MEAN)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("table", METHODS, ids=str)
def test_any_image_gives_views_of_the_size(table):
    augment = augmenter("lanczos", **table)
    images = [Image.new("RGB", (20, 30), "black"), Image.new("RGB", (1, 1), "white"), picture(90, 3)]
    for image in images * 10:
        views = augment(image)
        assert (views.shape, views.dtype) == ((3 if "jsd" in table else 1, SIZE, SIZE, 3), np.uint8)
        assert views.flags.writeable


@pytest.mark.parametrize("table", METHODS, ids=str)
def test_the_seed_alone_decides_also_in_another_worker(table):
    augment, image = augmenter(**table), picture(30, 20)
    copy = pickle.loads(pickle.dumps(augment))
    draws = []
    for number, worker in ((1, augment), (2, augment), (1, augment), (1, copy)):
        seed(number)
        draws.append(np.stack([worker(image) for _ in range(4)]))
    assert [np.array_equal(draws[0], other) for other in draws[1:]] == [False, True, True]
    assert image == picture(30, 20)


@pytest.mark.parametrize(
    ("table", "arguments"),
    [
        ({}, {}),
        ({"colour_jitter": 0.4}, {"color_jitter": 0.4}),
        ({"randaugment": "rand-m9-mstd0.5-inc1"}, {"auto_augment": "rand-m9-mstd0.5-inc1"}),
        ({"augmix": "augmix-m5-w3-d2"}, {"auto_augment": "augmix-m5-w3-d2"}),
    ],
)
def test_pixels_equal_those_of_timms_pipeline(table, arguments):
    arguments = {"color_jitter": None, "hflip": 0, "interpolation": "bicubic", "mean": MEAN} | arguments
    theirs = transforms_imagenet_train(SIZE, use_prefetcher=True, **arguments)
    ours, image = augmenter(flip=False, **table), picture(40, 30)
    seed(1)
    expected = [np.asarray(theirs(image)).transpose(1, 2, 0) for _ in range(60)]
    seed(1)
    assert np.array_equal([ours(image)[0] for _ in expected], expected)


def test_the_padded_crop_reaches_every_window_and_its_mirror_image():
    padded = np.pad(picture(), ((4, 4), (4, 4), (0, 0)))
    windows = [padded[top : top + SIZE, left : left + SIZE] for top in range(9) for left in range(9)]
    expected = {window[:, ::step].tobytes() for window in windows for step in (1, -1)}
    augment, image = augmenter(crop="padded"), picture()
    assert {augment(image).tobytes() for _ in range(2000)} == expected


@pytest.mark.parametrize("shape", [(SIZE, SIZE), (50, 31), (7, 12)])
def test_without_a_random_crop_the_centre_is_taken(shape):
    resized = transforms.Resize(SIZE, transforms.InterpolationMode.BICUBIC)(picture(*shape))
    assert np.array_equal(augmenter(**STILL)(picture(*shape))[0], transforms.CenterCrop(SIZE)(resized))


def test_the_first_of_three_views_is_clean_and_the_others_differ():
    clean, second, third = augmenter(**STILL, augmix="augmix-m5", jsd=12, colour_jitter=0.4)(picture())
    assert np.array_equal(clean, picture())
    assert len({view.tobytes() for view in (clean, second, third)}) == 3


def test_three_augment_takes_exactly_one_of_its_three():
    # Solarising makes this colour (55, 100, 20), and blurring leaves it.
    image = Image.new("RGB", (SIZE, SIZE), (200, 100, 20))
    augment = augmenter(**STILL, three_augment=True, colour_jitter=1e-9)
    colours = np.array([augment(image)[0, 0, 0] for _ in range(300)], dtype=int)
    for colour in ((121, 121, 121), (55, 100, 20), (200, 100, 20)):
        assert (abs(colours - colour).max(axis=1) <= 3).mean() == pytest.approx(1 / 3, abs=0.08)


def test_three_augment_brings_its_jitter():
    augment, grey = augmenter(**STILL, three_augment=True), Image.new("RGB", (SIZE, SIZE), (100, 100, 100))
    values = [augment(grey)[0, 0, 0, 0] for _ in range(200)]
    assert (min(values), max(values)) == pytest.approx((70, 130), abs=3)


@pytest.mark.parametrize(
    "table",
    [
        {"randaugment": policy}
        for policy in ("m9", "rand-m9-inc", "rand-x3", "rand-m9.5", "rand-tw", "rand-p2")
    ]
    + [{"augmix": policy} for policy in ("rand-m9", "augmix-w0", "augmix-a0.0", "augmix-d-1", "augmix-m")],
    ids=str,
)
def test_a_bad_policy_is_refused_at_once(table):
    with pytest.raises(BenchbenchError, match="Write one like"):
        augmenter(**table)


def test_every_part_of_a_policy_is_taken():
    policies = {"randaugment": "rand-m7-n9-p1.0-mstd101-mmax9-inc1-t3aw", "augmix": "augmix-m3-w2-d0-a0.5-b1"}
    assert not np.array_equal(augmenter(**STILL, **policies)(picture())[0], picture())


@pytest.mark.parametrize(
    ("combine", "expected"), [(augment_images.added, 0.34), (augment_images.multiplied, 0.12)]
)
def test_pixmix_combines_by_its_formulas(combine, expected):
    image, partner = np.float32([0, 0.18, 1]), np.float32([0, 0.1, 1])
    assert combine(image, partner, 1, 0) == pytest.approx(image, abs=1e-7)
    assert np.isfinite(combine(image, partner[::-1], 2, -1)).all()
    # (-0.64 / 2 + 0 + 1) / 2, and sqrt(0.36) * 0.4 / 2.
    other = np.float32([0.5 if combine is augment_images.added else 0.2])
    assert combine(image[1:2], other, 0.5, 1) == pytest.approx(expected)


def test_pixmix_weights_have_the_means_of_their_beta_distributions():
    weights = np.array([augment_images.weights(4) for _ in range(4000)])
    away = weights[:, 1] < 0
    assert away.mean() == pytest.approx(0.5, abs=0.03)
    assert weights[~away].mean(axis=0) == pytest.approx((0.8, 0.2), abs=0.015)
    assert weights[away].mean(axis=0) == pytest.approx((1.2, -0.2), abs=0.015)


def test_a_pixmix_copy_has_one_operation_of_nine():
    image = picture().point(lambda value: 64 + value // 2)
    copies = [augment_images.altered(image, 1).tobytes() for _ in range(900)]
    for expected in (ImageOps.autocontrast(image), ImageOps.posterize(image, 4)):
        assert copies.count(expected.tobytes()) == pytest.approx(100, abs=30)


def test_pixmix_mixes_in_the_folders_pictures(tmp_path):
    (tmp_path / "set/deep").mkdir(parents=True)
    Image.new("RGB", (40, 25), (255, 0, 0)).save(tmp_path / "set/deep/red.PNG")
    (tmp_path / "set/._red.png").write_text("left by macOS")
    (tmp_path / "set/readme.txt").write_text("not a picture")
    augment = augmenter(**STILL, pixmix=True, pixmix_pictures="set")
    grey = Image.new("RGB", (SIZE, SIZE), (100, 100, 100))
    red, green, blue = np.array([augment(grey)[0, 8, 8] for _ in range(400)]).T
    assert np.array_equal(green, blue)
    # With 0 to 4 rounds, the picture is never the partner in (1 + 1/2 + ... + 1/16) / 5 of the draws.
    assert (red != green).mean() == pytest.approx(1 - 0.3875, abs=0.08)


def test_a_bad_picture_folder_is_refused(tmp_path):
    with pytest.raises(BenchbenchError, match="no folder at"):
        augmenter(pixmix=True, pixmix_pictures="absent")
    with pytest.raises(BenchbenchError, match="no images in"):
        augmenter(pixmix=True, pixmix_pictures=".")
    (tmp_path / "b.png").write_text("text")
    with pytest.raises(BenchbenchError, match=r"b\.png: it is not an image"):
        augmenter(pixmix=True, pixmix_pictures=".")
    picture().save(tmp_path / "a.png")
    draw = PictureFolder(".", SIZE)
    with pytest.raises(BenchbenchError, match=r"b\.png: it is not an image"):
        [draw() for _ in range(20)]


def test_generated_pictures_are_varied():
    pictures = np.array([Fractals(32)() for _ in range(50)])
    assert pictures.std(axis=(1, 2)).max(axis=1).min() > 20
    assert pictures.std(axis=0).min() > 40
