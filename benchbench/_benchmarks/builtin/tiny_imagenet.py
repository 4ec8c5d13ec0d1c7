"""Tiny ImageNet, with 200 of ImageNet's classes at 64 px, and its corruption set Tiny-ImageNet-C."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.builtin.corruption_sets import CorruptionSet
from benchbench._results.schema import BenchmarkResult

if TYPE_CHECKING:
    from benchbench._metrics.outcomes import Scoring

# A model that guesses, or always gives one answer, hardly ever does this well in another order.
_TELLING_TOP1, _TELLING_CLASSES = 0.1, 5


def _check_class_order(scoring: "Scoring") -> None:
    """Doubt the figures if the predictions fit another usual order of the classes better.

    The Hub's order begins as the sorted one does, so a mix-up need not score near chance.
    """
    outcomes = scoring.outcomes
    benchmark, right = outcomes.benchmark, outcomes.correct.mean()
    predicted = outcomes.rows["prediction"].to_numpy()
    for name, order in benchmark.clean_manifest.other_orders.items():
        fits = np.array([benchmark.classes.index(wnid) for wnid in order])[predicted] == outcomes.label
        if (
            fits.mean() >= max(2 * right, _TELLING_TOP1)
            and len(set(outcomes.label[fits])) >= _TELLING_CLASSES
        ):
            scoring.doubt(
                "class-order",
                f"The model's outputs seem to be in another class order: {fits.mean():.1%} of its "
                f"predictions would be right instead of {right:.1%}. Run it with --head-classes "
                f"{name}.",
            )


class _Tiny(Benchmark):
    """The base of the Tiny ImageNet sets, whose 64 px images are never cropped."""

    clean = "tiny-imagenet"
    is_imagenet = False
    standard_size = stored_side = 64
    row_checks: ClassVar[Sequence[Callable[..., None]]] = (_check_class_order,)

    def source_of(self, image: str) -> str:
        # A table's row may have no file name until `data corrupt` writes it.
        return image.removesuffix(".JPEG")


class TinyImageNet(_Tiny):
    """Tiny ImageNet's validation set: 10,000 images of 200 classes."""

    name = "tiny-imagenet"
    trial_priority = 1


class TinyImageNetC(CorruptionSet, _Tiny):
    """ImageNet-C's corruptions, on crops that Tiny-ImageNet-C's authors made of ImageNet's val set."""

    name = "tiny-imagenet-c"

    @property
    def shows_clean_images(self) -> bool:  # type: ignore[override]
        """Only what `data corrupt` writes shows the images of Tiny ImageNet's val split."""
        return self.generated

    def notes(self, result: BenchmarkResult) -> list[str]:
        if not result.clean or result.generated:
            return []
        return [f"Its images are not those of {self.clean}, so retention compares different photographs."]
