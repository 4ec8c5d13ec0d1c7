"""What a GPU runs: its arithmetic on the CPU against the libraries, its flow on meta tensors, and CUDA."""

import inspect
import io
import itertools
import traceback
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch.overrides import TorchFunctionMode

from benchbench._core.device import to_device
from benchbench._perturb.corruptions import (
    CORRUPTIONS,
    NAMES,
    SEVERITIES,
    codec,
    corrupt,
    distort,
    planes,
    randomness,
    weather,
)
from benchbench._perturb.corruptions.blur import glass_sources
from benchbench._perturb.corruptions.randomness import RandomStreams
from benchbench._perturb.frequency import add_fourier_noise, low_pass
from tests.support.corruption_fingerprints import scenes

QUALITIES = [*CORRUPTIONS["jpeg_compression"].imagenet, *CORRUPTIONS["jpeg_compression"].cifar, 85]
SCALES = [*CORRUPTIONS["pixelate"].imagenet, *CORRUPTIONS["pixelate"].cifar]
SIZES = [(8, 8), (32, 32), (9, 17), (22, 30), (47, 24), (56, 11), (100, 20), (12, 131), (810, 8)]
SEEDS = [
    0,
    1,
    2**32 - 1,
    2**32,
    2**63 - 1,
    2**64 - 1,
    *np.random.default_rng(0).integers(2**63, size=40).tolist(),
]
# The other corruptions sum or divide floats, whose rounding may flip a level here and there.
EXACT = [name for name in NAMES if "noise" in name] + ["motion_blur", "frost", "pixelate", "jpeg_compression"]
CPU = torch.device("cpu")


def hard_images(height, width):
    """Noise, saturated colours, black and white specks, ramps, and three flat images."""
    noise = np.random.default_rng([height, width]).integers(256, size=(1, height, width, 3), dtype=np.uint8)
    saturated = noise // 128 * 255
    flat = [np.full_like(noise, colour) for colour in (0, 255, (255, 0, 77))]
    return np.concatenate([noise, saturated, saturated[..., [0, 0, 0]], scenes(height, width, 1), *flat])


def saved(images, quality, **options):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(image).save(file, "JPEG", quality=quality, **options)
    return np.stack([Image.open(file) for file in files])


def pixelated(images, scale):
    _, height, width, _ = images.shape
    small = [
        Image.fromarray(each).resize((int(width * scale), int(height * scale)), Image.BOX) for each in images
    ]
    return np.stack([image.resize((width, height), Image.BOX) for image in small])


def assert_as_pillow(images, device="cpu", qualities=QUALITIES, scales=SCALES):
    pixels = torch.from_numpy(images).to(device)
    for quality in qualities:
        assert np.array_equal(codec.through_jpeg(pixels, quality).cpu(), saved(images, quality)), quality
    for scale in scales:
        assert np.array_equal(codec.pixelate(pixels, None, scale).cpu(), pixelated(images, scale)), scale


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(planes, "_GPU_TYPES", ("cpu",))
    check = codec._matches_pillow
    check.cache_clear()
    yield
    check.cache_clear()


@pytest.fixture
def tensors_only(cpu_as_gpu, monkeypatch):
    """Falling back would compare Pillow with itself."""
    assert codec._matches_pillow(CPU)
    monkeypatch.delattr(codec, "_each_image")


@pytest.mark.parametrize("size", SIZES)
def test_tensors_give_pillows_bytes(tensors_only, size):
    assert_as_pillow(hard_images(*size), qualities=[*QUALITIES, 1, 100])


def test_tensors_give_pillows_bytes_at_every_remainder_of_a_block(tensors_only):
    for side in range(8, 40):
        assert_as_pillow(hard_images(side, 47 - side)[:2], qualities=[85], scales=[0.6, 0.4, 0.25])


def test_tensors_give_pillows_bytes_in_a_batch_that_is_split(tensors_only, monkeypatch):
    monkeypatch.setattr(planes, "_GPU_PIXELS", 2 * 224 * 224)
    assert_as_pillow(hard_images(224, 224)[:3], qualities=[7, 85], scales=SCALES[:5])


def test_an_empty_batch_stays_empty(cpu_as_gpu):
    assert corrupt(torch.zeros(0, 9, 9, 3, dtype=torch.uint8), "pixelate", 1, []).shape == (0, 9, 9, 3)


def test_tensors_give_pillows_bytes_on_photographs(real_data, tensors_only):
    for file in sorted(real_data.glob("imagenet-val/*/*"))[::40]:
        assert_as_pillow(np.array(Image.open(file).convert("RGB"))[None], qualities=[10, 85], scales=[0.3])


def test_a_pillow_that_codes_differently_is_used_instead(cpu_as_gpu, monkeypatch, caplog):
    images = hard_images(20, 24)
    expected = saved(images, 85, subsampling="4:4:4")
    assert not np.array_equal(expected, saved(images, 85))
    save = Image.Image.save
    monkeypatch.setattr(Image.Image, "save", lambda *given, **named: save(*given, **named, subsampling=0))
    for _ in range(2):
        assert np.array_equal(codec.through_jpeg(torch.from_numpy(images), 85), expected)
    assert caplog.text.count("differ from this Pillow's") == 1


def assert_as_numpy(start, count, device):
    expected = [np.random.PCG64(seed).advance(start).random_raw(count) for seed in SEEDS]
    found = randomness.words(randomness.seed_digits(SEEDS), start, count, device)
    assert np.array_equal(found.cpu().numpy().view(np.uint64), expected)


@pytest.mark.parametrize(("start", "count"), [(0, 1), (0, 224 * 224 * 3 // 4), (7, 100), (10**9, 3)])
def test_words_are_numpys(start, count):
    assert_as_numpy(start, count, CPU)


@pytest.mark.parametrize("gpu_types", [(), ("cpu",)])
def test_draws_continue_one_stream_from_whole_words(monkeypatch, gpu_types):
    monkeypatch.setattr(planes, "_GPU_TYPES", gpu_types)
    words = np.random.PCG64(7).random_raw(7).tolist()
    quarters = [word >> shift & 0xFFFF for word in words for shift in (0, 16, 32, 48)]
    rng = RandomStreams([7], CPU)
    assert rng.levels(3, 5).ravel().tolist() == quarters[:15]
    assert rng.fractions(2).tolist() == [np.random.default_rng(7).random(6)[4:].tolist()]
    assert rng.levels(4).tolist() == [quarters[24:]]


@pytest.mark.parametrize("name", NAMES)
def test_a_gpus_steps_give_the_cpus_bytes(monkeypatch, name):
    shapes = [(32, 32, 3), (8, 9, 1), (45, 70, 5)]
    cases = [(torch.from_numpy(scenes(*shape)), severity) for shape in shapes for severity in SEVERITIES]
    expected = [corrupt(pixels, name, severity, SEEDS[: len(pixels)]) for pixels, severity in cases]
    monkeypatch.setattr(planes, "_GPU_TYPES", ("cpu",))
    monkeypatch.setattr(planes, "_GPU_PIXELS", 4 * 45 * 70)
    monkeypatch.setattr(codec, "_matches_pillow", lambda _: True)
    monkeypatch.delattr(np.random, "PCG64")
    monkeypatch.setattr("benchbench._perturb.corruptions.codec._goes_across_first", lambda *_: True)
    for (pixels, severity), bytes_ in zip(cases, expected, strict=True):
        assert torch.equal(corrupt(pixels, name, severity, SEEDS[: len(pixels)]), bytes_), severity


@pytest.mark.parametrize("gpu_types", [(), ("cpu",)])
def test_weak_edges_are_traced_to_their_ends_and_not_into_the_next_image(monkeypatch, gpu_types):
    monkeypatch.setattr(planes, "_GPU_TYPES", gpu_types)
    ridges = np.random.default_rng(0).random((4, 21, 30)) < 0.4
    # The second image is one winding line of over 300 pixels. The third has no strong pixel.
    ridges[1] = False
    ridges[1, ::2] = ridges[1, 1::4, -1] = ridges[1, 3::4, 0] = True
    strong = np.zeros_like(ridges)
    strong[[0, 3], ::10, ::29] = strong[1, 0, 0] = True
    strong &= ridges
    pairs = zip(strong, ridges, strict=True)
    expected = [ndimage.binary_propagation(start, np.ones((3, 3)), mask) for start, mask in pairs]
    assert np.array_equal(expected[1], ridges[1])
    assert np.array_equal(weather.joined_to(torch.from_numpy(strong), torch.from_numpy(ridges)), expected)


@pytest.mark.parametrize(("height", "width"), [(8, 300), (300, 8), (64, 64)])
def test_glass_follows_long_chains_in_its_fixed_rounds(height, width):
    reach, choices = 3, np.zeros((1, height, width), np.int32)
    right, down_and_left = 3 * 6 + 4, 4 * 6
    choices[:] = right
    choices[:, :, width - reach] = down_and_left
    held = np.arange(choices.size).reshape(height, width)
    for y, x in itertools.product(range(height - reach, reach, -1), range(width - reach, reach, -1)):
        down, across = divmod(choices[0, y, x], 2 * reach)
        held[y, x] = held[y + down - reach, x + across - reach]
    assert glass_sources(torch.from_numpy(choices), reach).tolist() == held.ravel().tolist()


class NoWaiting(TorchFunctionMode):
    """Meta tensors cannot be read back. This refuses the copies towards a device that would wait, too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        written = args[0] if function is torch.Tensor.__setitem__ else result
        is_sent = function is torch.Tensor.to and any(
            frame.f_code is to_device.__code__ for frame, _ in traceback.walk_stack(inspect.currentframe())
        )
        if isinstance(written, torch.Tensor) and written.is_meta and not is_sent:
            is_indexing = function.__name__ in ("__getitem__", "__setitem__")
            given = [*args, *(kwargs or {}).values()]
            given += [part for each in given if isinstance(each, tuple | list) for part in each]
            assert function not in (torch.tensor, torch.as_tensor), "made from host values"
            for value in given:
                assert not isinstance(value, np.ndarray), f"{function} was given an array"
                assert not (is_indexing and isinstance(value, list)), "indexed by a list"
                if isinstance(value, torch.Tensor):
                    assert value.is_meta, f"{function} was given a host tensor"
                    assert not (is_indexing and value.ndim == 0), "indexed by a device's scalar"
        return result


@pytest.fixture
def meta_as_gpu(monkeypatch):
    monkeypatch.setattr(codec, "_matches_pillow", lambda _: True)
    with NoWaiting():
        yield


@pytest.mark.parametrize("name", NAMES)
def test_corruptions_stay_on_the_device(meta_as_gpu, monkeypatch, name):
    waits = []
    monkeypatch.setattr(torch, "equal", lambda *_: waits.append(severity) or True)
    for shape, severity in [((2, 17, 20, 3), 4), ((1, 32, 32, 3), 5), ((2, 9, 9, 3), 1)]:
        pixels = torch.empty(shape, dtype=torch.uint8, device="meta")
        result = corrupt(pixels, name, severity, range(len(pixels)))
        assert (result.device, result.shape, result.dtype) == (pixels.device, shape, torch.uint8)
    assert waits == ([1] if name == "spatter" else [])


def test_frequencies_stay_on_the_device(meta_as_gpu):
    pixels = torch.empty(2, 3, 15, 15, device="meta")
    for result in (add_fourier_noise(pixels, 3, -2, 4.0, [1, 2]), low_pass(pixels, 3.5)):
        assert (result.device, result.shape, result.dtype) == (pixels.device, pixels.shape, torch.float32)


@pytest.mark.parametrize(
    "wait",
    [
        lambda pixels: pixels.cpu(),
        lambda pixels: pixels.sum().item(),
        lambda pixels: pixels[pixels > 0],
        lambda pixels: pixels[[1, 0]],
        lambda pixels: pixels[torch.arange(2)],
        lambda pixels: torch.ones(2).to(pixels.device),
        lambda pixels: torch.tensor([1, 2], device=pixels.device),
    ],
)
def test_the_stand_in_notices_a_wait(meta_as_gpu, wait):
    with pytest.raises((AssertionError, RuntimeError), match=r"meta|nonzero|host|list"):
        wait(torch.empty(2, 16, 16, 3, dtype=torch.uint8, device="meta"))


@contextmanager
def refusing_to_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_cuda_gives_numpys_words_and_pillows_bytes():
    cuda = torch.device("cuda", torch.cuda.current_device())
    assert_as_numpy(5, 10_000, cuda)
    assert codec._matches_pillow(cuda)
    for size in [(9, 17), (224, 224)]:
        assert_as_pillow(hard_images(*size), cuda, qualities=[7, 85], scales=[0.6, 0.25])


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_cuda_gives_the_cpus_pixels_without_waiting(name):
    for side, severity in [(224, 3), (32, 5)]:
        clean = torch.from_numpy(scenes(side, count=2))
        pixels = clean.cuda()
        alone = corrupt(pixels[1:], name, severity, [6])
        is_water = (name, severity) == ("spatter", 3)
        with nullcontext() if is_water else refusing_to_wait():
            found = distort(pixels, name, severity, [5, 6])
            together = corrupt(pixels, name, severity, [5, 6])
        assert torch.equal(together[1:], alone)
        gap = (found.cpu().float() - distort(clean, name, severity, [5, 6])).abs().mean()
        assert gap <= (0 if name in EXACT else 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "perturb",
    [lambda pixels: add_fourier_noise(pixels, 5, -9, 4.0, [1, 6]), lambda pixels: low_pass(pixels, 12)],
)
def test_cuda_changes_frequencies_as_the_cpu_does_without_waiting(perturb):
    pixels = torch.from_numpy(scenes(224, count=2)).permute(0, 3, 1, 2) / 255
    on_device = pixels.cuda()
    perturb(on_device)
    with refusing_to_wait():
        result = perturb(on_device)
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), perturb(pixels), rtol=0, atol=1e-5)
