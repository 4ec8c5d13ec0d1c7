import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from timm.loss import JsdCrossEntropy, LabelSmoothingCrossEntropy, SoftTargetCrossEntropy

from benchbench._train import augment_batches
from benchbench._train.augment_batches import erase, loss, mix, perturb, soft_targets
from benchbench._train.recipe import Augment
from tests.train.test_augment_images import seed

JSD = Augment(augmix="augmix", jsd=12, label_smoothing=0.1)
PERTURBING = [{"prime": "imagenet"}, {"prime": "cifar"}, {"noise": "gaussian"}, {"noise": "speckle"}]
MIXING = [{"mixup": 0.8}, {"cutmix": 1.0}, {"mixup": 0.8, "cutmix": 1.0}]


@pytest.fixture(autouse=True)
def _seeded():
    seed(0)


def batch(count, side=12):
    return torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(1))


def test_what_is_off_returns_its_input():
    images, targets = batch(2), torch.eye(2)
    assert perturb(images, Augment()) is images
    assert erase(images, Augment()) is images
    mixed, mixed_targets = mix(images, targets, Augment())
    assert mixed is images
    assert mixed_targets is targets


@pytest.mark.parametrize("table", PERTURBING, ids=str)
@pytest.mark.parametrize("count", [1, 7])
def test_perturbing_keeps_shape_and_range_and_follows_the_seed(table, count):
    for images in (batch(count), torch.zeros(count, 3, 8, 12), torch.ones(count, 3, 12, 8)):
        before = images.clone()
        seed(2)
        result = perturb(images, Augment(**table))
        assert (result.shape, result.dtype) == (images.shape, torch.float32)
        assert ((result >= 0) & (result <= 1)).all()
        assert torch.equal(images, before)
        seed(2)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(perturb(images, Augment(**table)), result)


@pytest.mark.parametrize(
    ("table", "changed"),
    [
        ({"prime": "cifar"}, [0, 0, 1, 1, 1, 1]),
        ({"augmix": "augmix", "noise": "speckle"}, [0, 0, 0, 1, 0, 1]),
    ],
)
def test_the_clean_view_is_not_perturbed(table, changed):
    images = batch(2).repeat(3, 1, 1, 1)
    result = perturb(images, Augment(jsd=12, **table))
    assert (result != images).flatten(1).any(1).tolist() == changed
    assert not torch.equal(result[2:4], result[4:])


@pytest.mark.parametrize(
    ("table", "deviations"),
    [
        ({"noise": "gaussian"}, [0.08, 0.12, 0.18, 0.26, 0.38]),
        ({"noise": "speckle"}, [0.075, 0.1, 0.175, 0.225, 0.3]),
        ({"noise": "gaussian", "noise_levels": [0.5]}, [0.5]),
    ],
)
def test_half_the_batch_gets_noise_at_one_level_an_image(table, deviations):
    noise = perturb(torch.full((60, 3, 48, 48), 0.5), Augment(**table)).flatten(1) - 0.5
    assert not noise[:30].any()
    # Clipping does not reach the median, which is 0.6745 deviations.
    errors = (noise[30:].abs().median(1).values[:, None] / 0.6745 / torch.tensor(deviations) - 1).abs()
    assert errors.min(1).values.max() < 0.05
    assert errors.min(0).values.max() < 0.05


def test_a_batch_of_one_gets_noise_half_the_time():
    noisy = [bool(perturb(torch.zeros(1, 3, 2, 2), Augment(noise="gaussian")).any()) for _ in range(200)]
    assert np.mean(noisy) == pytest.approx(0.5, abs=0.1)


def test_speckle_leaves_black_pixels_black():
    images = batch(8) * (batch(8) > 0.5)
    assert not perturb(images, Augment(noise="speckle"))[images == 0].any()


def test_primes_primitives_at_zero_strength_change_nothing():
    images = batch(3)[..., :9]
    torch.testing.assert_close(augment_batches.filtered(images, 0), images)
    torch.testing.assert_close(augment_batches.recoloured(images, 0, range(1, 21)), images)
    torch.testing.assert_close(augment_batches.warped(images, 0, 5), images)


def test_primes_filter_is_one_kernel_for_each_image():
    impulses = torch.zeros(500, 3, 3, 3)
    impulses[..., 1, 1] = 0.5
    responses = augment_batches.filtered(impulses, 0.1) / 0.5
    assert torch.equal(responses[:, 0], responses[:, 2])
    assert responses[:, 0, 1, 1].mean() == pytest.approx(1, abs=0.02)
    assert responses[:, 0, 1, 1].std() == pytest.approx(0.1, abs=0.01)


def test_primes_colour_map_fixes_black_and_white_and_has_its_variance():
    values = torch.tensor([0, 1, 0.5, 0.5]).expand(1000, 3, 1, 4)
    mapped = augment_batches.recoloured(values, 0.001, range(481, 501))
    torch.testing.assert_close(mapped[..., :2], values[..., :2], atol=1e-4, rtol=0)
    assert torch.equal(mapped[..., 2], mapped[..., 3])
    assert not torch.equal(mapped[:, 0], mapped[:, 1])
    # At 0.5 the ten odd frequencies are at a crest, and the even ones at 0.
    assert mapped[..., 2].var() == pytest.approx(10 * 0.001, rel=0.1)


def test_primes_warp_follows_its_formula_and_fixes_the_border():
    side, cutoff, temperature = 12, 4, 0.003
    images = batch(2, side)
    seed(3)
    warped = augment_batches.warped(images, temperature, cutoff)
    seed(3)
    draws = torch.randn(2, cutoff, cutoff).numpy()
    y, x = np.mgrid[:side, :side]
    shifts = np.zeros((2, side, side))
    for i, j in np.ndindex(cutoff, cutoff):
        if (radius := math.hypot(i + 1, j + 1)) < cutoff + 0.5:
            wave = np.sin(np.pi * (i + 1) * y / (side - 1)) * np.sin(np.pi * (j + 1) * x / (side - 1))
            shifts += side * math.sqrt(temperature) * draws[:, i, j, None, None] / radius * wave
    expected = ndimage.map_coordinates(images[1, 2], (y + shifts[1], x + shifts[0]), order=1, mode="nearest")
    assert abs(shifts).max() > 0.5
    assert warped[1, 2].numpy() == pytest.approx(expected, abs=1e-5)
    for edge in (np.s_[..., [0, -1]], np.s_[..., [0, -1], :]):
        torch.testing.assert_close(warped[edge], images[edge])


def test_prime_blends_each_image_with_its_own_chains_of_one_to_three_steps(monkeypatch):
    for name in ("filtered", "recoloured", "warped"):
        monkeypatch.setattr(augment_batches, name, lambda images, *_: images + 0.1)
    images = torch.linspace(0, 0.7, 3000).view(-1, 1, 1, 1).expand(-1, 3, 2, 2)
    steps = (perturb(images, Augment(prime="imagenet")) - images) / 0.1
    assert -1e-4 < steps.min() < 0.1
    assert 2.5 < steps.max() < 3.001
    # Two steps on average, and a blend that keeps half on average.
    assert steps.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("preset", "highest", "variance"), [("imagenet", 500, 0.05), ("cifar", 100, 0.01)])
def test_prime_draws_its_strengths_within_the_presets_limits(monkeypatch, preset, highest, variance):
    drawn = {"filtered": [], "recoloured": [], "warped": []}
    for name, calls in drawn.items():
        monkeypatch.setattr(
            augment_batches, name, lambda images, *rest, calls=calls: calls.append(rest) or images
        )
    for _ in range(80):
        perturb(torch.zeros(8, 3, 1, 32), Augment(prime=preset))
    variances, bands = zip(*drawn["recoloured"], strict=True)
    temperatures, cutoffs = np.transpose(drawn["warped"])
    assert np.max(drawn["filtered"]) == pytest.approx(4, rel=0.05)
    assert max(variances) == pytest.approx(variance, rel=0.05)
    assert 0.75 * highest < max(band[-1] for band in bands) <= highest
    assert 0.75 * highest < cutoffs.max() <= highest
    if preset == "imagenet":
        assert max(map(len, bands)) == 20
    else:
        assert {band[0] for band in bands} == {1}
    # The typical shift, in pixels, is at least a half.
    shifts = 32 * np.sqrt(np.pi * temperatures * np.log(cutoffs)) / 2
    assert shifts.min() == pytest.approx(0.5)
    assert (shifts <= np.maximum(0.5, 32 / np.pi / cutoffs) + 1e-9).all()


@pytest.mark.parametrize("table", MIXING, ids=str)
def test_mixing_equals_timms(table):
    settings, labels = Augment(label_smoothing=0.1, **table), torch.tensor([0, 3, 3, 1, 4, 2])
    theirs = Mixup(settings.mixup, settings.cutmix, label_smoothing=0.1, num_classes=5)
    for number in range(12):
        seed(number)
        expected = theirs(batch(6), labels)
        seed(number)
        np.random.rand()  # noqa: NPY002 - timm first draws whether to mix at all.
        torch.testing.assert_close(mix(batch(6), soft_targets(labels, 5, settings), settings), expected)


@pytest.mark.parametrize("table", MIXING, ids=str)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_targets_and_gradients_have_each_images_real_share(table, count):
    for _ in range(10):
        images, targets = batch(count).requires_grad_(), torch.eye(count)
        mixed, shares = mix(images, targets, Augment(**table))
        mixed[0].mean().backward()
        torch.testing.assert_close(images.grad.sum((1, 2, 3)), shares[0])
        torch.testing.assert_close(shares.sum(1), torch.ones(count))
        assert torch.equal(images, batch(count))
        assert torch.equal(targets, torch.eye(count))


def test_erasing_equals_timms_and_passes_gradients_outside_the_box():
    images = batch(40).requires_grad_()
    seed(1)
    expected = RandomErasing(0.25, mode="pixel", device="cpu")(batch(40))
    seed(1)
    erased = erase(images, Augment(erasing=0.25))
    erased.sum().backward()
    assert torch.equal(erased, expected)
    assert erased.min() < -1
    assert torch.equal(images.grad, (expected == batch(40)).float())
    assert torch.equal(images, batch(40))


def test_the_clean_view_is_not_erased():
    erased = erase(batch(6), Augment(augmix="augmix", jsd=12, erasing=1))
    assert (erased != batch(6)).flatten(1).any(1).tolist() == [0, 0, 1, 1, 1, 1]


def test_cross_entropy_equals_timms_and_is_float32():
    settings = Augment(label_smoothing=0.1, mixup=0.8)
    logits, labels = torch.randn(4, 7).bfloat16(), torch.tensor([6, 0, 2, 2], dtype=torch.int32)
    targets = soft_targets(labels, 7, settings)
    expected = LabelSmoothingCrossEntropy(0.1)(logits.float(), labels.long())
    torch.testing.assert_close(loss(logits, targets, settings), expected)
    _, mixed = mix(batch(4), targets, settings)
    torch.testing.assert_close(loss(logits, mixed, settings), SoftTargetCrossEntropy()(logits.float(), mixed))


@pytest.mark.parametrize("scale", [1, 10])
def test_jsd_and_its_gradient_equal_timms(scale):
    logits, labels = (scale * torch.randn(12, 7)).requires_grad_(), torch.tensor([6, 0, 2, 2])
    ours = loss(logits, soft_targets(labels, 7, JSD), JSD)
    theirs = JsdCrossEntropy(3, 12, 0.1)(logits, labels)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))


def test_jsd_runs_from_0_for_equal_views_to_ln_3_with_finite_gradients():
    settings, targets = Augment(augmix="augmix", jsd=1), torch.eye(3)[:1]
    assert loss(torch.zeros(3, 3), targets, settings) == pytest.approx(math.log(3))  # Cross-entropy alone.
    assert loss(1000 * targets.repeat(3, 1), targets, settings) == pytest.approx(0, abs=1e-6)
    opposed = (1000 * torch.eye(3)).requires_grad_()
    divergence = loss(opposed, targets, settings)
    divergence.backward()
    assert divergence.item() == pytest.approx(math.log(3))
    assert opposed.grad.isfinite().all()


def test_rows_that_are_not_three_views_are_refused():
    with pytest.raises(ValueError, match="4 rows are not 3 views"):
        loss(torch.zeros(4, 3), torch.eye(3), JSD)


@pytest.mark.gpu
def test_everything_stays_on_the_device():
    settings = Augment(prime="imagenet", noise="speckle", mixup=0.8, cutmix=1, erasing=1)
    targets = soft_targets(torch.arange(4, device="cuda"), 4, settings)
    images, targets = mix(perturb(batch(4).cuda(), settings), targets, settings)
    assert erase(images, settings).device.type == targets.device.type == "cuda"
