"""The attacks themselves, against answers that can be worked out by hand."""

import copy

import pytest
import torch
from torch import nn

from benchbench._core.text import eps_text, read_eps
from benchbench._perturb.attacks import draw_from_ball, local_lipschitz, pgd
from benchbench._perturb.autoattack import AutoAttackSuite
from tests.support.networks import seeded, varied

SHAPE = (3, 4, 4)
ORDERS = {"linf": torch.inf, "l2": 2}


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def linear(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, classes))


def mid_tones(count):
    return 0.4 + 0.2 * torch.rand(count, *SHAPE)


def distances(attacked, images, norm):
    return (attacked - images).flatten(1).norm(ORDERS[norm], dim=1)


@pytest.mark.parametrize("scale", [1, 1e6, 1e-30], ids=["plain", "saturated", "faint"])
@pytest.mark.parametrize("norm", ORDERS)
def test_pgd_reaches_the_optimum_of_a_linear_model(norm, scale):
    model, images, labels = linear(2), mid_tones(6), torch.tensor([0, 1] * 3)
    weight = model[1].weight.detach()
    away = weight[1 - labels] - weight[labels]
    best = away.sign() if norm == "linf" else away / away.norm(dim=1, keepdim=True)
    attacked = pgd(lambda x: scale * model(x), images, labels, eps=0.1, steps=40, step_size=0.05, norm=norm)
    torch.testing.assert_close(attacked, images + 0.1 * best.view_as(images), atol=1e-5, rtol=0)


@pytest.mark.parametrize("norm", ORDERS)
def test_a_pgd_step_follows_the_cross_entropy(norm):
    model, images, labels = linear(7), mid_tones(5).requires_grad_(), torch.arange(5)
    nn.functional.cross_entropy(model(images), labels).backward()
    gradient = images.grad.flatten(1)
    step = gradient.sign() if norm == "linf" else nn.functional.normalize(gradient)
    attacked = pgd(model, images, labels, eps=0.3, steps=1, step_size=0.1, norm=norm, start=images)
    torch.testing.assert_close(attacked, images.detach() + 0.1 * step.view_as(images))


@pytest.mark.parametrize("eps", [0, 0.3])
@pytest.mark.parametrize("norm", ORDERS)
def test_pgd_keeps_its_bounds_and_leaves_the_model_alone(norm, eps):
    model, images = varied(seeded()), torch.rand(4, 3, 32, 32).round()
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        attacked = pgd(model, images, torch.arange(4), eps=eps, steps=3, step_size=1, norm=norm)
    assert eps / 2 <= distances(attacked, images, norm).min()
    assert distances(attacked, images, norm).max() <= eps * (1 + 1e-6)
    assert torch.equal(attacked, attacked.clamp(0, 1))
    assert not attacked.requires_grad
    assert not model.training
    assert all(tensor.grad is None for tensor in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("norm", ORDERS)
def test_a_nan_gradient_leaves_the_pixels_finite(norm):
    model, images, labels = linear(3), torch.zeros(2, *SHAPE), torch.arange(2)
    options = {"eps": 0.1, "steps": 2, "step_size": 0.1, "norm": norm, "start": images}
    assert torch.equal(pgd(lambda x: model(x * x.sqrt()), images, labels, **options), images)


@pytest.mark.parametrize("norm", ORDERS)
def test_random_starts_fill_the_ball_evenly(norm):
    draws = draw_from_ball(torch.empty(4000, 3, 1, 1), norm)
    radii = distances(draws, 0, norm)
    assert radii.max() <= 1
    # In three dimensions, half the radius holds an eighth of the volume.
    assert (radii < 0.5).float().mean() == pytest.approx(1 / 8, abs=0.02)
    assert draws.mean(0).abs().max() < 0.04


def test_the_lipschitz_constant_of_a_linear_output_is_near_its_l1_norm():
    model, images, noise = linear(1), mid_tones(8), torch.randn(8, *SHAPE)

    def constant(outputs):
        return local_lipschitz(outputs, images, noise, eps=0.031, steps=20, step_size=0.003)

    found, bound = constant(model), model[1].weight.detach().abs().sum()
    assert 0.9 * bound < found.min()
    assert found.max() <= 1.001 * bound
    torch.testing.assert_close(constant(lambda x: -4 * model(x)), 4 * found)
    torch.testing.assert_close(constant(lambda x: model(x) + 1), found, rtol=1e-3, atol=0)
    torch.testing.assert_close(
        constant(lambda x: nn.functional.pad(model(x), (0, 1), value=-torch.inf)), found
    )
    assert not constant(lambda x: 0 * model(x)).any()


def cut_short(suite):
    """Over many steps, the rounding of another batch size grows."""
    suite.apgd.n_iter = suite.apgd_targeted.n_iter = suite.fab.n_iter = 5


@pytest.mark.parametrize("name", ["apgd-ce", "apgd-t", "fab-t", "square"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.4), ("l2", 5.0)])
def test_each_image_of_a_batch_meets_the_attack_that_the_library_gives_it_alone(name, norm, eps):
    from pyautoattack import AutoAttack as Library

    model = nn.Sequential(
        nn.Flatten(), nn.Linear(300, 16), nn.Tanh(), nn.Linear(16, 4, bias=False)
    ).requires_grad_(False)
    images = torch.rand(3, 3, 10, 10)
    labels, state = model(images).argmax(1), torch.get_rng_state()
    ours = AutoAttackSuite(model, images.device, norm=norm, eps=eps, classes=4, queries=100)
    cut_short(ours._suite)
    attacked = ours.perturb(name, images, labels, seed=5)
    assert torch.equal(torch.get_rng_state(), state)
    assert 0 < distances(attacked, images, norm)[-1] <= eps * (1 + 1e-5)

    library = Library(model, norm=norm.capitalize(), eps=eps, seed=5, version="standard")
    library.attacks_to_run, library.square.n_queries = [name], 100
    cut_short(library)
    library.apgd_targeted.n_target_classes = library.fab.n_target_classes = 3
    alone, _ = library.run_standard_evaluation(images[-1:], labels[-1:])
    torch.testing.assert_close(attacked[-1:], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("text", ["8/255", "0.5/255", "0.031", "3", "0", "0.3333333333333333"])
def test_an_eps_is_shown_as_it_is_usually_written(text):
    assert eps_text(read_eps(text)) == {"0.3333333333333333": "85/255"}.get(text, text)
