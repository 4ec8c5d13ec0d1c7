"""The base class of benchmarks that perturb a clean set during the run."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import xxhash
from pydantic_core import to_jsonable_python

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.geometry import Geometry, PreCropped, ResizeAndCrop
from benchbench._benchmarks.outputs import Scorer
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.extras import LazyModule
from benchbench._core.sizes import Size
from benchbench._manifests import Manifest, read_manifest
from benchbench._options import Preprocess
from benchbench._results.schema import BenchmarkSetup, ConditionRecord, ModelInfo, Perturbation, PluginRecord

if TYPE_CHECKING:
    import torch
else:
    torch = LazyModule("torch")


@dataclass(frozen=True, kw_only=True)
class ComputedBenchmark(Benchmark):
    """A benchmark that perturbs the images of a clean set, and so needs no files of its own.

    A subclass sets `name` and `title`, and defines up to three things, which are used in this order:

    1. `Settings`, a dataclass. Each field becomes a flag and a keyword, and is read as `self.settings`.
    2. `list_conditions`, which says under which conditions each image is shown.
    3. `transform`, which perturbs a batch of images for one condition.
    """

    @dataclass(frozen=True)
    class Settings:
        """A benchmark has no settings unless it declares them."""

    metrics: ClassVar[Sequence[str]] = (*Benchmark.metrics, "retention")
    scorer = Scorer(may_score_near_chance=True)
    _preposition = "of"
    keeps_small_images = False
    """Whether small images are perturbed at their own size, and resized afterwards."""

    clean: str = field()
    """The name of the clean set, whose `source` it shares."""
    settings: Any = field(default=None, compare=False)
    """The user's choices, as an instance of `Settings`."""
    perturbation: Perturbation = field(compare=False)
    """What is stored about the settings. It is complete once `for_model` has seen the input size."""

    def list_conditions(self) -> Sequence[Condition]:
        """Return the conditions under which each image is shown. By default there is one."""
        return [Condition()]

    def transform(self, pixels: "torch.Tensor", condition: Condition, seeds: Sequence[int]) -> "torch.Tensor":
        """Return a batch of images as the model should see them under one condition.

        Args:
            pixels: N x 3 x H x W float32 RGB values in 0..1, on the model's device. They are already resized
                and cropped, and not yet normalised. They may be changed in place.
            condition: One of those that `list_conditions` returned.
            seeds: One seed for each image. Draw random numbers from these alone, so that an image gets the
                same perturbation in any batch and for any model.

        Returns:
            A float tensor of the same shape, with values in 0..1.
        """
        raise NotImplementedError

    @classmethod
    def of(cls, clean: Benchmark, settings: Any = None, perturbation: Perturbation | None = None) -> Self:
        """Return the benchmark as computed from a clean set."""
        perturbation = perturbation or Perturbation(source=clean.name)
        return cls(clean=clean.name, source=clean.source, settings=settings, perturbation=perturbation)

    @property
    def max_images(self) -> int | None:
        """The most clean images to use, which a setting named `images` limits."""
        return getattr(self.settings, "images", None)

    def with_perturbation(self, **values: object) -> Self:
        """Return a copy in which these fields of `perturbation` are set."""
        return replace(self, perturbation=self.perturbation.model_copy(update=values))

    def for_model(
        self,
        model: ModelInfo,
        seed: int,
        preprocess: Preprocess | None = None,
        *,
        resizes_first: bool = False,
    ) -> Self:
        """Return the benchmark with the settings that depend on the model filled in."""
        is_kept = self.keeps_small_images and not resizes_first
        side = self.source.small_side(model, preprocess) if is_kept else None
        size, own = side or model.input_size, self.with_perturbation(resized_afterwards=bool(side) or None)
        sized = own.with_perturbation(size=size, most_images=self.max_images, **own.resolve(size, seed))
        return sized if self.is_builtin else sized.with_perturbation(fingerprint=sized._fingerprint(size))

    def _fingerprint(self, size: Size) -> str:
        from benchbench._perturb.user_code import fingerprint

        def under(condition: Condition) -> str:
            subject = f"The transform of {self.name}, under {condition},"
            return fingerprint(lambda pixels, seeds: self.perturb(pixels, condition, seeds), size, subject)

        return xxhash.xxh3_64_hexdigest("".join(map(under, self.conditions)).encode())[:10]

    def resolve(self, size: Size, seed: int) -> Mapping[str, object]:
        """Return the fields of `perturbation`. All settings count for reuse and for comparability."""
        settings = {name: value for name, value in asdict(self.settings).items() if name != "images"}
        return {"seed": seed, "settings": to_jsonable_python(settings) or None}

    def perturb(self, pixels: "torch.Tensor", condition: Condition, seeds: Sequence[int]) -> "torch.Tensor":
        """Apply `transform` to uint8 N x H x W x 3 pixels, and check what it returns."""
        from benchbench._perturb.user_code import apply_checked

        where = f"The transform of {self.name}, under {condition},"
        return apply_checked(lambda images: self.transform(images, condition, seeds), pixels, where)

    def _whole_manifest(self) -> Manifest:
        """Return the facts about the clean set, under this benchmark's title."""
        clean = read_manifest(self.clean)
        title = f"{self.title or self.name} {self._preposition} {clean.title}"
        return clean.model_copy(update={"title": title, "archives": ()})

    @cached_property
    def conditions(self) -> list[Condition]:
        """What `list_conditions` returns, once it has been checked."""
        try:
            conditions = list(self.list_conditions())
        except Exception as error:
            raise BenchbenchError(f"list_conditions of {self.name} failed ({describe(error)}).") from error
        if not self.is_builtin:
            _check_conditions(self.name, conditions)
        return conditions

    @property
    def perturbed_as(self) -> Geometry | None:
        """How the files are decoded, if `geometry` applies only after the perturbation."""
        if not (self.perturbation.resized_afterwards and isinstance(side := self.perturbation.size, int)):
            return None
        if self.source.stored_side:
            return PreCropped(side, "bilinear", side)
        return self.source.decoding(ResizeAndCrop(side, "bilinear", side, squash=True))

    def setup(self, model: ModelInfo, asked: Preprocess | None) -> BenchmarkSetup:
        """Return what is stored beside its rows, with its settings."""
        geometry = [self.source.geometry(model, self.source.preprocess_for(asked, model)).key]
        own = {"geometry": geometry, "perturbation": self.perturbation}
        return super().setup(model, asked).model_copy(update=own)

    def _plugin_record(self) -> PluginRecord:
        file = Path(type(self).transform.__code__.co_filename)
        own = {
            "conditions": [ConditionRecord(**asdict(condition)) for condition in self.conditions],
            "code": code_digest(type(self).transform),
            "file_digest": xxhash.xxh3_64_hexdigest(file.read_bytes()) if file.is_file() else None,
        }
        return super()._plugin_record().model_copy(update=own)


def _check_conditions(name: str, conditions: list[Condition]) -> None:
    def is_valid(item: object) -> bool:
        return (
            isinstance(item, Condition)
            and item == Condition(severity=item.severity, parameter=item.parameter, value=item.value)
            and item.severity in (None, item.value)
            and isinstance(item.parameter, str if len(conditions) > 1 or item.value is not None else object)
            and (item.value is None or (isinstance(item.value, int | float) and abs(item.value) < 1e300))
        )

    if not conditions or not all(map(is_valid, conditions)):
        raise BenchbenchError(
            f"list_conditions of {name} returned {conditions!r:.200}. Return one or more conditions with a "
            "name and, if you like, a finite number, such as Condition(parameter='bits', value=4)."
        )
    if len({condition.key for condition in conditions}) < len(conditions):
        raise BenchbenchError(f"{name} lists a condition twice. Give each value of its settings once.")


def code_digest(function: Callable[..., Any]) -> str:
    """Return a hash of a function's code that ignores its comments, docstring and layout."""
    text = _bytecode(function.__code__)
    with suppress(OSError, SyntaxError):  # A function that was typed at a prompt has no source.
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        # A lambda's source is the whole statement around it.
        if isinstance(definition, ast.FunctionDef) and definition.name == function.__code__.co_name:
            text = "\n".join(map(ast.unparse, definition.body[bool(function.__doc__) :]))
    return xxhash.xxh3_64_hexdigest(text.encode())[:10]


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(item) if isinstance(item, CodeType) else item for item in code.co_consts]
    return repr((code.co_code, code.co_names, constants))
