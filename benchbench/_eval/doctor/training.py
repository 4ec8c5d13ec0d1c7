"""Checks that a step of each training method changes the weights as it does on the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchbench._core.runtime.device import seeded_randomness, to_unit_floats
from benchbench._eval.doctor.checks import Check, Finding, images_per_second
from benchbench._eval.doctor.inputs import CLASSES, SMALL_SIDE, made_images, seeded_network, smooth_network
from benchbench._eval.inference.device_check import CPU
from benchbench._models.sources.trained import TrainingCard
from benchbench._perturb.user_code import restoring_generators
from benchbench._train.distributed import RankGroup
from benchbench._train.loader import MicroBatch
from benchbench._train.methods import METHODS
from benchbench._train.recipe import Recipe
from benchbench._train.schedule import Schedule
from benchbench._train.step import PlainTraining, take_step
from benchbench._train.trainer import Trainer

_BATCH = 20
_LR = 0.1
# In a smooth network fp32 moves a gradient by about 1e-5 of its length. PGD's signs make that up to 1e-3.
_TOLERANCE = 0.02


class DrawingOnCpu(TorchFunctionMode):
    """Inside this block the CPU draws training's random tensors, so that every device gets the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.randn_like, Tensor.normal_, Tensor.uniform_):
            return func(*args, **(kwargs or {}))
        like = args[0]
        drawn = func(torch.empty(like.shape, dtype=like.dtype), *args[1:], **(kwargs or {})).to(like.device)
        return drawn if func is torch.randn_like else like.copy_(drawn)


def training_checks(device: torch.device) -> Iterator[Check]:
    """Yield a check for each training method."""
    for name in METHODS:
        yield Check("training", name, partial(_compare, name, device))


def made_method(name: str, device: torch.device, precision: str = "fp32", **tables: Any) -> PlainTraining:
    """Return a training method with a small network. `tables` replace those of its recipe."""
    recipe = Recipe.model_validate(
        {"name": name, "data": "custom", "method": name, "epochs": 1, "batch_size": _BATCH}
        | {"precision": precision, "model": {"arch": "small", "size": SMALL_SIDE}, "pgd": {"steps": 3}}
        | {"optimiser": {"kind": "sgd", "weight_decay": 0.0}, "augment": {"mixup": 0.8, "erasing": 0.5}}
        | tables
    )
    card = TrainingCard(
        name=name,
        arch=recipe.model.arch,
        arguments={},
        mean=(0.5, 0.5, 0.5),
        std=(0.25, 0.25, 0.25),
        interpolation="bilinear",
        input_size=SMALL_SIDE,
        data=recipe.data,
        classes=list(map(str, range(CLASSES))),
        trained_on=[],
        steps=1,
    )
    trainer = Trainer(seeded_network(smooth_network), card, recipe, RankGroup(device))
    with seeded_randomness(CPU):
        return METHODS[name](trainer, Schedule(recipe, _BATCH))


def made_batch(device: torch.device) -> MicroBatch:
    """Return the batch that a step trains on."""
    images = to_unit_floats(torch.from_numpy(made_images(_BATCH, SMALL_SIDE)).to(device))
    return MicroBatch(images, (torch.arange(_BATCH) % CLASSES).to(device), 0)


def _compare(name: str, device: torch.device) -> Finding:
    with restoring_generators(), seeded_randomness(device):
        expected, found = (_effects_of_step(name, place) for place in (CPU, device))
        for label, values in expected.items():
            if not (error := float((found[label] - values).norm() / values.norm())) <= _TOLERANCE:
                return Finding("MISMATCH", detail=f"The {label} is off by {error:.1%} of the CPU's.")
        # These steps take the precision that training would, and raise if a loss is not finite.
        method, batch = made_method(name, device, "auto"), made_batch(device)
        rate = images_per_second(
            lambda: torch.tensor(take_step(method.trainer, method, [batch], 1e-3)), _BATCH
        )
    return Finding("ok", rate)


def _effects_of_step(name: str, device: torch.device) -> dict[str, Tensor]:
    method = made_method(name, device)
    network = method.trainer.network
    before = {key: weight.detach().cpu().clone() for key, weight in network.named_parameters()}
    with DrawingOnCpu():
        effects = {"loss": torch.tensor(take_step(method.trainer, method, [made_batch(device)], _LR))}
    for key, weight in network.named_parameters():
        effects[f"update of {key}"] = weight.detach().cpu() - before[key]
    # Adam's first step keeps only each gradient's sign, while its running mean keeps the gradient.
    if moments := method.state().get("optimiser", {}).get("state"):
        parts = [moments[key]["exp_avg"].cpu().flatten() for key in sorted(moments)]
        effects["noise generator's gradient"] = torch.cat(parts)
    return effects
