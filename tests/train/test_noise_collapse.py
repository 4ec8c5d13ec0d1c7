"""The measures of a noise generator's collapse, and our constraints against it."""

import numpy as np
import pytest
import torch

from benchbench._train.noise_generator import NoiseShares, constrained, noise_shares
from tests.support.trainings import method_around, toy_network

CHECKS = torch.tensor([[1.0, -1], [-1, 1]])
STRIPES = torch.tensor([[1.0, 1], [-1, -1]])
COLUMNS = STRIPES.T
FLAT = torch.ones(2, 2)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ([CHECKS, STRIPES, COLUMNS], (0, 100 / 3)),
        ([CHECKS, -2 * CHECKS, CHECKS], (0, 100)),
        ([FLAT, 2 * FLAT, -FLAT], (100, 100)),
        ([FLAT, 2 * CHECKS, 0 * FLAT], (20, 80)),
        ([0 * FLAT] * 3, (0, 0)),
    ],
)
def test_the_shares_of_noise_made_from_orthogonal_patterns(channels, expected):
    noise = torch.stack(channels)
    # The second image's cast is opposite and its axis another, and neither may cancel the first's.
    assert noise_shares(torch.stack([noise, -noise.roll(1, 0)])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shares", "has_collapsed"), [((20, 60), False), ((30, 60), True), ((0, 70), True), ((0, 33), False)]
)
def test_either_share_alone_is_a_collapse(shares, has_collapsed):
    assert NoiseShares(*shares).has_collapsed_from(NoiseShares(0, 34)) == has_collapsed


@pytest.mark.parametrize(
    ("noise", "colour", "column", "least"),
    [("gaussian", (0, 0, 0), "noise_cast", 30), ("speckle", (0.6, 0.05, 0.05), "noise_axis", 90)],
)
def test_dark_or_red_images_are_no_collapse(caplog, noise, colour, column, least):
    """Clipping on black leaves a half-normal, of whose energy 1 / pi is in its mean."""
    images = torch.tensor(colour).float().view(1, 3, 1, 1).expand(8, 3, 32, 32)
    method = method_around(toy_network(), "cifar10-ant", f"ant.noise={noise}")
    assert method.diagnostics(lambda: images)[column] > least
    assert "collapsed" not in caplog.text
    with torch.no_grad():
        method.generator.layers[-1].bias.fill_(100)
    method.diagnostics(lambda: images)
    assert "collapsed" in caplog.text


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_constraints_remove_the_cast_and_the_main_axis(scale):
    direction = scale * (torch.randn(4, 1, 16, 16) * 3 + torch.randn(4, 3, 16, 16) + torch.randn(4, 3, 1, 1))
    assert constrained(direction, "none") is direction
    centred = noise_shares(constrained(direction, "zero_mean"))
    assert centred == pytest.approx((0, 100 * 28 / 30), abs=1.5)  # The eigenvalues are 28, 1 and 1.
    for image in constrained(direction, "whitened"):
        covariance = np.cov(image.flatten(1))
        np.testing.assert_allclose(covariance / covariance[0, 0], np.eye(3), atol=1e-3)
        assert image.mean((1, 2)).abs().max() < 1e-4 * image.std()


def test_whitening_has_an_exact_gradient_even_where_the_noise_is_white_or_grey():
    white = torch.stack([CHECKS, STRIPES, COLUMNS])[None].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda direction: constrained(direction, "whitened"), white, atol=1e-4)
    grey = torch.randn(2, 1, 32, 32).repeat(1, 3, 1, 1).requires_grad_()
    [gradient] = torch.autograd.grad((constrained(grey, "whitened") * torch.randn_like(grey)).sum(), grey)
    assert gradient.isfinite().all()
