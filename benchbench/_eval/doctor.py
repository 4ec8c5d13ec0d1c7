"""`benchbench doctor`, which holds a device's models, perturbations, attacks and training to the CPU's."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.builtin.attacks import AttackBenchmark, AutoAttack, Lipschitz, Pgd
from benchbench._benchmarks.builtin.data_sets import Cifar10
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.registry import BUILTIN_NAMES, COMPUTED
from benchbench._core.device import (
    CPU,
    check_precision,
    choose_device,
    how_to_get,
    is_cpu,
    seeded_randomness,
    to_unit_floats,
    tuned_for,
)
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.precision import Arithmetic
from benchbench._core.ranks import usable_cores
from benchbench._core.text import counted, printable
from benchbench._data.decode.pixels import Pixels
from benchbench._eval.device_check import DeviceMismatch, check_model, find_mismatches, pixel_difference
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.inputs import perturb_on_cpu
from benchbench._eval.model_run import describe_environment
from benchbench._eval.prepare.dry_run import synthetic_images
from benchbench._models.loaded_model import LoadedModel, classifier_of
from benchbench._models.preprocessing import PreprocessingHints
from benchbench._models.sources.trained import TrainingCard
from benchbench._options import AttackName, ModelOptions, Norm
from benchbench._perturb.attacks import AttackBatch, log_odds_against
from benchbench._perturb.seeds import seed_for
from benchbench._perturb.user_code import restoring_generators
from benchbench._train.distributed import RankGroup
from benchbench._train.loader import MicroBatch
from benchbench._train.methods import METHODS
from benchbench._train.recipe import Recipe
from benchbench._train.schedule import Schedule
from benchbench._train.step import PlainTraining, take_step
from benchbench._train.trainer import Trainer

_TIMED_SECONDS = 0.2


@dataclass(frozen=True)
class Diagnosis:
    """The result of one check."""

    status: Literal["ok", "MISMATCH", "FAILED", "skipped"]
    rate: float | None = None
    """Images per second on the device."""
    detail: str = ""


@dataclass(frozen=True)
class DoctorCheck:
    """A comparison of one thing that a device computes with the CPU's result."""

    kind: str
    name: str
    compare: Callable[[], Diagnosis]

    def run(self) -> Diagnosis:
        """Return the finding. An exception is one too, so that the other checks still run."""
        try:
            return self.compare()
        except Exception as error:
            text = str(error) if isinstance(error, BenchbenchError) else describe(error)
            return Diagnosis("FAILED", detail=text)


def _images_per_second(step: Callable[[], Tensor], images: int) -> float:
    """Repeat a step for a moment, after one untimed call in which the device chooses its kernels."""

    def wait_for_step() -> None:
        output = step()
        output[(0,) * output.dim()].item()

    wait_for_step()
    started, steps = time.perf_counter(), 0
    while not steps or time.perf_counter() - started < _TIMED_SECONDS:
        wait_for_step()
        steps += 1
    return steps * images / (time.perf_counter() - started)


def _timed_batch_size(device: torch.device) -> int:
    """Return how many images of 224 px are timed at once."""
    return 2 if device.type == "cpu" else 64


def all_checks(device: torch.device) -> Iterator[DoctorCheck]:
    """Return the checks in the order in which they run."""
    return chain(
        _model_checks(device), _perturbation_checks(device), _attack_checks(device), _training_checks(device)
    )


def run_doctor(device_name: str) -> bool:
    """Print the versions, the hardware and each check's finding. Return whether the device passed."""
    device = choose_device(device_name)
    environment = describe_environment(device)
    for facts in (environment.versions, environment.hardware):
        print(", ".join(f"{key} {value}" for key, value in facts.items()))
    if device_name == "auto" and is_cpu(device):
        print(f"\nNo GPU was found, so this checks the CPU. {how_to_get('cuda')}")
    print(f"\n{_line('Kind', 'Check', 'Result', 'Images/s', 'Detail')}", flush=True)
    bad = ran = skipped = 0
    with tuned_for(device, usable_cores()):
        for check in all_checks(device):
            finding = check.run()
            rate = "" if finding.rate is None else f"{finding.rate:,.0f}"
            print(_line(check.kind, check.name, finding.status, rate, finding.detail), flush=True)
            ran += finding.status != "skipped"
            skipped += finding.status == "skipped"
            bad += finding.status in ("MISMATCH", "FAILED")
    print("\nThe rates come from a fraction of a second each, so they show only what is very slow.")
    passed = f"{counted(ran, 'check')} passed" + (f" ({skipped} skipped)" if skipped else "")
    if bad:
        print(f"{device} failed {bad} of {counted(ran, 'check')}. Please report that with this output.")
    elif is_cpu(device):
        print(f"{passed}. The device is the CPU, so it was only compared with itself.")
    else:
        print(f"{device} agrees with the CPU: {passed}.")
    return not bad


def _line(kind: str, name: str, status: str, rate: str, detail: str = "") -> str:
    return printable(f"{kind:<11} {name:<28} {status:<8} {rate:>9}  {detail}".rstrip())


_CLASSES = 10
_SMALL_SIDE, _LARGE_SIDE = 32, 224


def made_images(count: int, side: int) -> Pixels:
    """Return uint8 images with coloured patches under fine noise."""
    generator, patch = np.random.default_rng(0), side // 4
    patches = generator.integers(192, size=(count, 4, 4, 3), dtype=np.uint8).repeat(patch, 1).repeat(patch, 2)
    return np.asarray(patches + generator.integers(64, size=patches.shape, dtype=np.uint8))


def smooth_network() -> nn.Module:
    """Return a small CNN without ReLU or max-pooling, whose kinks would amplify rounding in its gradients."""
    layers = [
        layer
        for before, after in ((3, 16), (16, 32))
        for layer in (nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.GELU())
    ]
    return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(128, _CLASSES))


def seeded_network(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a network with fixed weights, and move those at 0 or 1, where a wrong use would not show."""
    with seeded_randomness(torch.device("cpu")), torch.no_grad():
        network = build()
        for tensor in network.state_dict().values():
            if tensor.is_floating_point() and tensor.dim() == 1:
                tensor += 0.1 * torch.rand(tensor.shape)
    return network.eval()


def _device_model_of(network: nn.Module, name: str, side: int, device: torch.device) -> DeviceModel:
    """Return the network as a run would hold it in fp32, before any speed-up."""
    options = ModelOptions(mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), input_size=side)
    classifier = classifier_of(LoadedModel(network, name, name, PreprocessingHints()), options)
    return DeviceModel(classifier, device, "fp32")


def made_benchmark(kind: type[ComputedBenchmark], side: int, **settings: object) -> ComputedBenchmark:
    """Return a built-in benchmark as it runs on a clean set of ten classes, for images of this side."""
    benchmark = kind.of(Cifar10.unlisted(), kind.Settings(**settings))
    return benchmark.with_perturbation(size=side, **benchmark.resolve(side, 0))


_ARCHITECTURES = ("resnet18", "deit_tiny_patch16_224")
_MODEL_IMAGES = 3


def _model_checks(device: torch.device) -> Iterator[DoctorCheck]:
    """Yield a check for each architecture in each precision."""
    for name in _ARCHITECTURES:
        build = cache(partial(_untrained, name, device))
        for precision in get_args(Arithmetic):
            yield DoctorCheck(
                "model", f"{name}, {precision}", partial(_compare_model, build, device, precision)
            )


def _untrained(name: str, device: torch.device) -> DeviceModel:
    return _device_model_of(seeded_network(partial(timm.create_model, name)), name, _LARGE_SIDE, device)


def _compare_model(
    build: Callable[[], DeviceModel], device: torch.device, precision: Arithmetic
) -> Diagnosis:
    if device.type == "cpu" and precision != "fp32":
        return Diagnosis("skipped", detail="A CPU is checked in fp32 only.")
    try:
        check_precision(device, precision)
    except BenchbenchError:
        return Diagnosis("skipped", detail="The device lacks this precision.")
    model, size = replace(build(), precision=precision), _timed_batch_size(device)
    try:
        notice = check_model(
            model, made_images(_MODEL_IMAGES, _LARGE_SIDE), size, needs_gradients=precision == "fp32"
        )
    except DeviceMismatch as error:
        return Diagnosis("MISMATCH", detail=error.finding)
    if notice:
        return Diagnosis("MISMATCH", detail=notice.text)
    batch = torch.from_numpy(made_images(size, _LARGE_SIDE)).to(device)
    with model.active():
        return Diagnosis("ok", _images_per_second(lambda: model.forward(batch), size))


def _perturbation_checks(device: torch.device) -> Iterator[DoctorCheck]:
    """Yield a check for each corruption, and one for each other benchmark that perturbs images."""
    for name, kind in COMPUTED.items():
        if name in BUILTIN_NAMES and not issubclass(kind, AttackBenchmark):
            # The small size has other parameters, and no JPEG coding to blur a difference.
            sized = {side: made_benchmark(kind, side) for side in (_SMALL_SIDE, _LARGE_SIDE)}
            for corruption in dict.fromkeys(item.corruption for item in sized[_LARGE_SIDE].conditions):
                compare = partial(_compare_perturbation, sized, corruption, device)
                yield DoctorCheck("corruption" if corruption else "frequency", corruption or name, compare)


def _conditions(benchmark: ComputedBenchmark, corruption: str | None) -> list[Condition]:
    return [condition for condition in benchmark.conditions if condition.corruption == corruption]


def _compare_perturbation(
    sized: dict[int, ComputedBenchmark], corruption: str | None, device: torch.device
) -> Diagnosis:
    for side, benchmark in sized.items():
        conditions = _conditions(benchmark, corruption)
        if found := find_mismatches(benchmark, synthetic_images(side), device, "fp32", conditions):
            return Diagnosis("MISMATCH", detail=f"At {side} px {found[0]}.")
    benchmark, size = sized[_LARGE_SIDE], _timed_batch_size(device)
    conditions = _conditions(benchmark, corruption)
    batch, middle = (
        torch.from_numpy(made_images(size, _LARGE_SIDE)).to(device),
        conditions[len(conditions) // 2],
    )
    # A large batch may take other kernels, or be split. Its last images show whether that went wrong.
    seeds = list(range(size))
    found_last = benchmark.perturb(batch, middle, seeds)[-2:].cpu()
    if problem := pixel_difference(
        found_last, perturb_on_cpu(benchmark, batch[-2:].cpu(), middle, seeds[-2:])
    ):
        return Diagnosis("MISMATCH", detail=f"In a batch of {size} under {middle}, {problem}.")
    return Diagnosis("ok", _images_per_second(lambda: benchmark.perturb(batch, middle, seeds), size))


_ATTACKED_IMAGES = 8
# Within this bound AutoAttack's gradients break every image, and its random starts alone do not.
_WIDE_EPS = 0.06


class _Measure(NamedTuple):
    """A figure for an attack's strength, with the share by which two devices' figures may differ."""

    label: str
    compute: Callable[[AttackBatch, Tensor], float]
    """The function that gives the figure from the attacked batch and the clean logits."""
    tolerance: float


class _BoundedBatch(AttackBatch):
    """A batch that raises if an attack oversteps its bound, which would pass for strength."""

    norm: Norm

    def attack_in_turn(self, attacks: Mapping[str, Callable[[list[int]], Tensor]]) -> None:
        super().attack_in_turn({name: partial(self._bounded, perturb) for name, perturb in attacks.items()})

    def _bounded(self, perturb: Callable[[list[int]], Tensor], places: list[int]) -> Tensor:
        attacked = perturb(places)
        change = (attacked.cpu() - self.images.cpu()[places]).flatten(1)
        distance = float(change.norm(2 if self.norm == "l2" else torch.inf, dim=1).max())
        if not distance <= 1.001 * self.eps:
            raise BenchbenchError(f"It moves an image by {distance:.3g}, and eps is {self.eps:.3g}.")
        return attacked


def _gain(batch: AttackBatch, clean: Tensor) -> float:
    return float(
        (log_odds_against(batch.logits, batch.labels) - log_odds_against(clean, batch.labels)).mean()
    )


def _broken(batch: AttackBatch, _: Tensor) -> float:
    return float((batch.logits.argmax(1) != batch.labels).sum())


_GAIN = _Measure("gain in loss", _gain, 0.05)
_CONSTANT = _Measure("constant", lambda batch, _: float(batch.columns["lipschitz"].mean()), 0.05)
_BROKEN = _Measure("number of broken images", _broken, 0.25)


def _attack_checks(device: torch.device) -> Iterator[DoctorCheck]:
    """Yield a check for PGD in each norm, for the Lipschitz constant, and for each part of AutoAttack.

    They compare strength and not pixels, since rounding flips a faint gradient's sign, which a step follows.
    """

    def check(name: str, kind: type[AttackBenchmark], measure: _Measure, **settings: Any) -> DoctorCheck:
        return DoctorCheck("attack", name, partial(_compare_attack, kind, settings, measure, device))

    for norm in get_args(Norm):
        yield check(f"{Pgd.name}, {norm}", Pgd, _GAIN, norm=norm)
    yield check(Lipschitz.name, Lipschitz, _CONSTANT)
    for name in get_args(AttackName):
        settings = {"attacks": (name,), "eps": (_WIDE_EPS,), "queries": 300}
        yield check(f"{AutoAttack.name}, {name}", AutoAttack, _BROKEN, **settings)


def _compare_attack(
    kind: type[AttackBenchmark], settings: dict[str, Any], measure: _Measure, device: torch.device
) -> Diagnosis:
    benchmark = made_benchmark(kind, _SMALL_SIDE, **settings)
    assert isinstance(benchmark, AttackBenchmark)
    try:
        benchmark.check_installed()
    except BenchbenchError as error:
        return Diagnosis("skipped", detail=str(error))
    expected, started = _strength(benchmark, measure, CPU), time.perf_counter()
    found, seconds = _strength(benchmark, measure, device), time.perf_counter() - started
    if not abs(found - expected) < measure.tolerance * expected:
        return Diagnosis(
            "MISMATCH", detail=f"The {measure.label} is {found:.3g}, and {expected:.3g} on the CPU."
        )
    return Diagnosis("ok", _ATTACKED_IMAGES / seconds)


def _strength(benchmark: AttackBenchmark, measure: _Measure, device: torch.device) -> float:
    model = _device_model_of(seeded_network(smooth_network), "a small CNN", _SMALL_SIDE, device)
    images = to_unit_floats(torch.from_numpy(made_images(_ATTACKED_IMAGES, _SMALL_SIDE)).to(device))
    with model.active():
        clean = model.forward(images)
        batch = _BoundedBatch(
            model=model.forward,
            images=images,
            labels=clean.argmax(1),
            logits=clean.clone(),
            image_ids=list(map(str, range(_ATTACKED_IMAGES))),
            eps=benchmark.attack.eps[0],
            seed_for=lambda name: seed_for(0, name, ""),
        )
        batch.norm = benchmark.attack.norm
        benchmark.predict(batch)
        return measure.compute(batch, clean)


_BATCH = 20
_LR = 0.1
# In a smooth network fp32 moves a gradient by about 1e-5 of its length. PGD's signs make that up to 1e-3.
_STEP_TOLERANCE = 0.02


class DrawingOnCpu(TorchFunctionMode):
    """Inside this block the CPU draws training's random tensors, so that every device gets the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.randn_like, Tensor.normal_, Tensor.uniform_):
            return func(*args, **(kwargs or {}))
        like = args[0]
        drawn = func(torch.empty(like.shape, dtype=like.dtype), *args[1:], **(kwargs or {})).to(like.device)
        return drawn if func is torch.randn_like else like.copy_(drawn)


def _training_checks(device: torch.device) -> Iterator[DoctorCheck]:
    """Yield a check for each training method."""
    for name in METHODS:
        yield DoctorCheck("training", name, partial(_compare_training, name, device))


def made_method(name: str, device: torch.device, precision: str = "fp32", **tables: Any) -> PlainTraining:
    """Return a training method with a small network. `tables` replace those of its recipe."""
    recipe = Recipe.model_validate(
        {"name": name, "data": "custom", "method": name, "epochs": 1, "batch_size": _BATCH}
        | {"precision": precision, "model": {"arch": "small", "size": _SMALL_SIDE}, "pgd": {"steps": 3}}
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
        input_size=_SMALL_SIDE,
        data=recipe.data,
        classes=list(map(str, range(_CLASSES))),
        trained_on=[],
        steps=1,
    )
    trainer = Trainer(seeded_network(smooth_network), card, recipe, RankGroup(device))
    with seeded_randomness(CPU):
        return METHODS[name](trainer, Schedule(recipe, _BATCH))


def made_batch(device: torch.device) -> MicroBatch:
    """Return the batch that a step trains on."""
    images = to_unit_floats(torch.from_numpy(made_images(_BATCH, _SMALL_SIDE)).to(device))
    return MicroBatch(images, (torch.arange(_BATCH) % _CLASSES).to(device), 0)


def _compare_training(name: str, device: torch.device) -> Diagnosis:
    with restoring_generators(), seeded_randomness(device):
        expected, found = (_effects_of_step(name, place) for place in (CPU, device))
        for label, values in expected.items():
            if not (error := float((found[label] - values).norm() / values.norm())) <= _STEP_TOLERANCE:
                return Diagnosis("MISMATCH", detail=f"The {label} is off by {error:.1%} of the CPU's.")
        # These steps take the precision that training would, and raise if a loss is not finite.
        method, batch = made_method(name, device, "auto"), made_batch(device)
        rate = _images_per_second(
            lambda: torch.tensor(take_step(method.trainer, method, [batch], 1e-3)), _BATCH
        )
    return Diagnosis("ok", rate)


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
