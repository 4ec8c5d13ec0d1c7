"""The projection, the generators, and what each method does in a step."""

import copy
import math

import pytest
import torch
from timm.layers import CondConv2d
from torch.nn import functional

from benchbench._train.noise_generator import ExpertConvolution, NoiseGenerator, project
from benchbench._train.recipe import AntSettings
from benchbench._train.schedule import reseed, seed_at
from benchbench._train.step import take_step
from tests.support.trainings import method_around, random_micro_batch, toy_network


@pytest.fixture(autouse=True)
def _seeded():
    reseed(0)


def distances(one, other):
    return (one - other).flatten(1).double().norm(dim=1)


def by_bisection(x, d, eps):
    low, high = torch.zeros(len(x), 1).double(), torch.full((len(x), 1), 1e9).double()
    for _ in range(100):
        middle = (low + high) / 2
        is_far = distances((x + middle * d).clamp(0, 1), x)[:, None] > eps
        low, high = torch.where(is_far, low, middle), torch.where(is_far, middle, high)
    return (x + low * d).clamp(0, 1)


def trained_looking(generator):
    with torch.no_grad():
        for parameter in generator.parameters():
            parameter.normal_(0, 0.2)
    return generator


def test_the_projection_of_a_worked_example():
    noisy = project(torch.tensor([[0.9, 0.5, 0.5, 0.0]]), torch.tensor([[1.0, 1, -1, -1]]), 0.3)
    torch.testing.assert_close(noisy, torch.tensor([[1, 0.7, 0.3, 0]]))


def test_the_distance_is_eps_after_clipping():
    x, d = torch.rand(2, 3, 224, 224), torch.randn(2, 3, 224, 224)
    assert distances(project(x, d, 80), x).tolist() == pytest.approx([80, 80], abs=1e-3)
    scaled_first = (x + 80 * d / distances(d, 0).view(-1, 1, 1, 1)).clamp(0, 1)
    assert distances(scaled_first, x).tolist() == pytest.approx([70.7, 70.7], abs=0.3)


@pytest.mark.parametrize("eps", [0.01, 1, 4, 6, 100])
def test_the_projection_agrees_with_bisection_at_any_scale_of_the_direction(eps):
    x = (torch.rand(50, 100) * 1.4 - 0.2).clamp(0, 1)
    d = torch.randn(50, 100) * torch.rand(50, 100).square().add(0.01) * (torch.rand(50, 100) > 0.1)
    expected = by_bisection(x, d, eps).float()
    for scale in (1e-12, 1, 1e12):
        torch.testing.assert_close(project(x, d * scale, eps), expected, atol=2e-4, rtol=0)


def test_the_projections_gradient_is_exact_and_orthogonal_to_the_direction():
    x, d = torch.rand(2, 30).double(), torch.randn(2, 30).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda d: project(x, d, 1.5), d)
    [gradient] = torch.autograd.grad((project(x, d, 1.5) * torch.randn(2, 30)).sum(), d)
    assert gradient.norm() > 0.1
    assert (gradient * d).sum(1).abs().max() < 1e-12


@pytest.mark.parametrize("constraint", ["none", "zero_mean", "whitened"])
@pytest.mark.parametrize("is_conditional", [False, True])
@pytest.mark.parametrize(("noise", "eps"), [("speckle", 80), ("gaussian", 1e5)])
def test_black_images_and_an_eps_out_of_reach_stay_finite(noise, eps, is_conditional, constraint):
    settings = AntSettings(noise=noise, eps=eps, constraint=constraint)
    generator = NoiseGenerator(settings, is_conditional=is_conditional)
    noisy = generator(torch.zeros(2, 3, 8, 8))
    noisy.sum().backward()
    assert set(noisy.unique().tolist()) == ({0} if noise == "speckle" else {0, 1})
    assert all(parameter.grad.abs().max() < 1e-3 for parameter in generator.parameters())


@pytest.mark.parametrize(
    ("kernel", "is_conditional", "count"), [(1, False, 983), (3, False, 4183), (1, True, 15792)]
)
def test_generators_have_the_papers_sizes_and_start_as_the_identity(kernel, is_conditional, count):
    generator = NoiseGenerator(AntSettings(kernel=kernel), is_conditional=is_conditional)
    assert sum(parameter.numel() for parameter in generator.parameters()) == count
    noise, margin = torch.randn(4, 3, 10, 10), kernel // 2
    shaped = generator.shaped(noise, generator.routing(torch.rand(4, 3, 8, 8)))
    assert (shaped - noise[..., margin : 10 - margin, margin : 10 - margin]).abs().max() < 1e-4


@pytest.mark.parametrize("noise", ["gaussian", "speckle"])
@pytest.mark.parametrize("kernel", [1, 3])
def test_eps_scales_with_the_image(noise, kernel):
    images = torch.rand(3, 3, 32, 32)
    noisy = trained_looking(NoiseGenerator(AntSettings(noise=noise, kernel=kernel), is_conditional=True))(
        images
    )
    assert distances(noisy, images).tolist() == pytest.approx([11.43] * 3, abs=0.005)


def wave(shape, step):
    return (torch.arange(math.prod(shape), dtype=torch.float64).square() * step).sin().view(shape)


# The generators and fix_perturbation_size of bethgelab/game-of-noise (commit 2989b43) gave these in float64:
# the loss, and each weight's and bias's gradient as its dot product with a fixed pattern.
AUTHORS = {
    1: [4.5356206, -0.0972554, 0.0060851, -0.4609490, -0.1328073, 1.3352501, 0.5749539, 0.2416763, 0.5305201],
    3: [5.2563370, -0.0397068, 0.1865017, 3.3376617, 0.1270417, 2.2480446, 0.3900662, 1.3487443, 0.7733366],
}


@pytest.mark.parametrize("kernel", AUTHORS)
def test_the_attacks_loss_and_gradients_equal_those_of_the_authors_code(monkeypatch, kernel):
    generator = NoiseGenerator(AntSettings(kernel=kernel), is_conditional=False).double()
    for parameter in generator.parameters():
        parameter.data = 0.2 * wave(parameter.shape, 0.7)
    monkeypatch.setattr(torch, "randn_like", lambda like: 2 * wave(like.shape, 1.1))
    noisy = generator((0.5 + 0.6 * wave((4, 3, 8, 8), 0.3)).clamp(0, 1))
    loss = functional.cross_entropy(noisy.flatten(1) @ wave((192, 3), 0.9), torch.tensor([0, 1, 2, 0]))
    gradients = torch.autograd.grad(loss, list(generator.parameters()))
    products = [(gradient * wave(gradient.shape, 1.3).cos()).sum().item() for gradient in gradients]
    assert [loss.item(), *products] == pytest.approx(AUTHORS[kernel], abs=1e-7)


def test_speckle_starts_in_proportion_to_the_image():
    images = torch.full((1, 3, 32, 32), 0.4)
    images[..., 16:] = 0.1
    noise = NoiseGenerator(AntSettings(noise="speckle", eps=10), is_conditional=False)(images) - images
    assert (noise[..., :16].std() / noise[..., 16:].std()).item() == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("kernel", [1, 3])
def test_expert_convolutions_equal_timms(kernel):
    ours = trained_looking(ExpertConvolution(3, 5, kernel, 4, 1))
    theirs = CondConv2d(3, 5, kernel, padding=0, bias=True, num_experts=4)
    theirs.load_state_dict({"weight": ours.weight.flatten(1), "bias": ours.bias})
    maps, routing = torch.randn(6, 3, 7, 9), torch.rand(6, 4)
    torch.testing.assert_close(ours(maps, routing), theirs(maps, routing))


def test_the_pointwise_generator_commutes_with_shuffling_and_routes_by_mean_colour():
    generator = trained_looking(NoiseGenerator(AntSettings(), is_conditional=True))
    images, noise, order = torch.rand(2, 3, 4, 4), torch.randn(2, 3, 4, 4), torch.randperm(16)

    def shuffled(maps):
        return maps.flatten(2)[..., order].view_as(maps)

    routing = generator.routing(images)
    torch.testing.assert_close(generator.routing(shuffled(images)), routing)
    assert not torch.allclose(routing[0], routing[1])
    assert routing.sum(1).min() > 2  # No softmax.
    torch.testing.assert_close(
        generator.shaped(shuffled(noise), routing), shuffled(generator.shaped(noise, routing))
    )


def pushing(generator, channel):
    """Its noise is nearly all in one channel, which shows who made it."""
    with torch.no_grad():
        generator.layers[-1].bias[:, channel] = 1000
    return generator


def makers(noisy, images):
    noise = (noisy - images).abs().mean((2, 3))
    return [int(row.argmax()) if row.any() else None for row in noise]


def test_a_batch_of_20_splits_10_6_4():
    images = random_micro_batch().images * 0.5
    method = method_around(toy_network(), "cifar10-cond-ant")
    pushing(method.generator, 0), pushing(method.history, 1)
    assert makers(method.half_noisy(images), images) == [None] * 10 + [0] * 6 + [1] * 4

    method = method_around(toy_network(), "cifar10-ant")
    snapshots = [pushing(copy.deepcopy(method.generator), channel) for channel in (1, 2)]
    pushing(method.generator, 0)
    assert makers(method.half_noisy(images), images) == [None] * 10 + [0] * 10
    method.snapshots = snapshots
    endings = {tuple(makers(method.half_noisy(images), images)[15:]) for _ in range(20)}
    assert endings == {(0, 1, 1, 2, 2), (0, 2, 2, 1, 1)}
    method.snapshots = snapshots[:1]
    assert makers(method.half_noisy(images), images)[15:] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize(("when", "restarted"), [("after_epoch", [1, 2]), ("before_epoch", [0, 1, 2])])
def test_a_restart_trains_a_new_generator_and_hands_it_to_a_new_optimiser(when, restarted):
    method = method_around(toy_network(), "cifar10-ant", "restart_steps=3", f"restart_when={when}")
    images, asked = random_micro_batch().images * 0.5, []

    def extra_steps():
        asked.append(epoch)
        while True:
            yield [random_micro_batch()]

    for epoch in range(3):
        method.before_epoch(epoch, extra_steps)
        assert not method.optimiser.state
        assert method.optimiser.param_groups[0]["lr"] == 8e-5
        if epoch in restarted:  # Adam moves a weight by about its rate in each of the three steps.
            assert 5e-4 < method.generator.layers[-1].bias.abs().max() < 1.6e-3
        method.before_passes([random_micro_batch()])
        pushing(method.generator, epoch)
        if not epoch:
            assert makers(method.half_noisy(images), images)[10:] == [0] * 10
    assert asked == restarted
    # Rusak et al. save each generator while it is new, and not when its epoch ends.
    is_pushed = [bool(snapshot.layers[-1].bias.max() > 1) for snapshot in method.snapshots]
    assert is_pushed == ([True] * 2 if when == "after_epoch" else [False] * 3)


def test_from_scratch_every_image_is_shown_clean_and_noisy():
    micro_batch = random_micro_batch(10)
    inputs, targets = method_around(toy_network(), "cifar10-cond-ant", "ant.eps=80", "duplicate=true").inputs(
        *micro_batch[:2]
    )
    assert torch.equal(inputs[:10], micro_batch.images)
    assert distances(inputs[10:], micro_batch.images).tolist() == pytest.approx([80 * 8 / 224] * 10, abs=1e-4)
    assert targets.argmax(1).tolist() == micro_batch.labels.tolist() * 2


@pytest.mark.parametrize("mixing", ["early", "full", "separate"])
def test_the_mixing_orders(mixing):
    method = method_around(
        toy_network(20), "cifar10-cond-ant", "ant.eps=80", "mixup=50", f"mixing={mixing}", classes=20
    )
    images = random_micro_batch().images
    inputs, targets = method.inputs(images, torch.arange(20))
    # With one class for each image, the targets say which images were blended.
    noise = distances(inputs, torch.tensordot(targets, images, 1))
    assert (targets[:10, 10:].sum() == 0) == (mixing == "separate")
    assert (noise[:10].max() < 1e-5) == (mixing != "full")
    assert torch.allclose(noise[10:], torch.tensor(80 * 8 / 224).double(), atol=1e-4) == (mixing == "early")
    assert noise[10:].min() > 0.5


@pytest.mark.parametrize("objective", ["true_label", "random_target"])
def test_an_attack_step_serves_its_objective_and_leaves_the_classifier_alone(objective):
    method = method_around(toy_network(), "cifar10-ant", f"objective={objective}", "generator_lr=1e-4")
    trainer, micro_batch = method.trainer, random_micro_batch()
    before = copy.deepcopy(trainer.network.state_dict())

    def loss():
        reseed(seed_at(micro_batch.seed, "attack"))
        labels = (
            micro_batch.labels if objective == "true_label" else torch.randint_like(micro_batch.labels, 3)
        )
        with trainer.eval_mode():
            return functional.cross_entropy(
                trainer.logits(method.generator(micro_batch.images)).double(), labels
            )

    first = loss()
    method.before_passes([micro_batch])
    assert loss() > first if objective == "true_label" else loss() < first
    torch.testing.assert_close(trainer.network.state_dict(), before, rtol=0, atol=0)
    assert trainer.network.training
    assert all(parameter.grad is None for parameter in trainer.network.parameters())


def test_the_free_step_makes_one_pass_in_which_the_classifier_descends_and_the_generator_ascends():
    settings = "kind=sgd", "momentum=0", "weight_decay=0", "generator_lr=1e-5", "mixup=1", "erasing=0.5"
    method = method_around(toy_network(), "cifar10-cond-ant", *settings)
    network, micro_batch, calls = method.trainer.network, random_micro_batch(), []
    frozen = copy.deepcopy(network)

    def loss():
        reseed(micro_batch.seed)
        inputs, targets = method.inputs(micro_batch.images, micro_batch.labels)
        return functional.cross_entropy(frozen(inputs.detach()).double(), targets.double())

    (first := loss()).backward()
    network.register_forward_hook(lambda *_: calls.append(1))
    assert take_step(method.trainer, method, [micro_batch], lr=1) == pytest.approx(first.item())
    assert len(calls) == 1
    for now, before in zip(network.parameters(), frozen.parameters(), strict=True):
        torch.testing.assert_close(before - now, before.grad)
    assert loss() > first


@pytest.mark.parametrize("momentum", [0, 0.25, 1])
def test_history_follows_the_generator_by_momentum_alone(momentum):
    method = method_around(toy_network(), "cifar10-cond-ant", f"history_momentum={momentum}")
    before = copy.deepcopy(trained_looking(method.history).state_dict())
    take_step(method.trainer, method, [random_micro_batch()], lr=0.1)
    now = method.generator.state_dict()
    expected = {key: momentum * before[key] + (1 - momentum) * now[key] for key in before}
    torch.testing.assert_close(method.history.state_dict(), expected)
    assert "router.weight" in expected
    assert all(parameter.grad is None for parameter in method.history.parameters())


def test_clipping_and_the_schedule_leave_the_generator_out():
    def generator_after(lr, *settings):
        method = method_around(toy_network(), "cifar10-cond-ant", *settings)
        take_step(method.trainer, method, [random_micro_batch()], lr)
        return method.optimiser.state_dict()["state"], method.generator.state_dict()

    changed = generator_after(0.5, "clip_norm=1e-9", "weight_decay=0.9")
    torch.testing.assert_close(changed, generator_after(0.001), rtol=0, atol=0)


def test_pgd_training_shows_attacked_images_and_keeps_batchnorm_out_of_the_attack():
    method = method_around(toy_network(), "cifar10-pgd")
    trainer, micro_batch = method.trainer, random_micro_batch()
    inputs, _ = method.inputs(micro_batch.images, micro_batch.labels)
    assert math.isclose((inputs - micro_batch.images).abs().max(), 8 / 255, abs_tol=1e-6)
    assert trainer.network[1].num_batches_tracked == 0
    with trainer.eval_mode():
        clean, attacked = (
            functional.cross_entropy(trainer.logits(x), micro_batch.labels)
            for x in (micro_batch.images, inputs)
        )
    assert attacked > clean + 0.001
