"""The clean sets: ImageNet's validation set, CIFAR's test sets and the user's own set."""

from typing import ClassVar

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin.imagenet_o import ImageNetO
from benchbench._benchmarks.builtin.imagenet_real import RealTop1
from benchbench._benchmarks.builtin.shifted_sets import ImageNetR
from benchbench._benchmarks.geometry import MAX_SMALL_SIDE, Geometry, ResizeAndCrop, own_crop, pads
from benchbench._core.sizes import sides
from benchbench._options import Preprocess, preprocess_of
from benchbench._results.model_info import ModelInfo


class ImageNet(Benchmark):
    """ImageNet's validation set: 50,000 photographs of 1,000 classes."""

    name = "imagenet"
    metrics = (*Benchmark.metrics, RealTop1.name)
    shows_val_images = True
    trial_priority = 0

    @property
    def dependants(self) -> tuple[Benchmark, ...]:
        """The two sets that are measured against val under their own masks."""
        return ImageNetR(), ImageNetO()


class Cifar(Benchmark):
    """The base of the CIFAR sets, whose 32 px images are never cropped."""

    is_imagenet, is_cifar = False, True
    standard_size = stored_side = 32
    trial_priority: ClassVar[int | None] = 1
    test_batches = training_batches = ""
    """Patterns for the names of the set's own files."""
    has_coarse_labels = False


class Cifar10(Cifar):
    """CIFAR-10's test set: 10,000 images of 10 classes."""

    name = clean = "cifar10"
    test_batches, training_batches = r"test_batch(\.bin)?", r"data_batch_[1-5](\.bin)?"


class Cifar100(Cifar):
    """CIFAR-100's test set: 10,000 images of 100 classes."""

    name = clean = "cifar100"
    test_batches, training_batches = r"test(\.bin)?", r"train(\.bin)?"
    has_coarse_labels = True


class Custom(Benchmark):
    """The user's own set, whose classes are known once its data is listed."""

    name = clean = "custom"
    is_imagenet, is_custom = False, True
    trial_priority = 2

    def preprocess_for(self, asked: Preprocess | None, model: ModelInfo) -> Preprocess:
        """Return what was asked for, or else what the model and the files call for.

        That is called standard wherever it gives the standard pixels, so that such runs stand side by side.
        """
        if asked:
            return asked
        chosen = self._called_for(model)
        # Under standard, small images are enlarged before they are perturbed.
        if not self._enlarges(model) and self._pixels(model, chosen) == self._pixels(model, "standard"):
            return "standard"
        return chosen

    def _called_for(self, model: ModelInfo) -> Preprocess:
        size = model.input_size
        has_its_size = self.usual_size == size
        is_stated = model.crop_pct and not model.crop_is_usual and not (has_its_size and self.holds_tensors)
        if not is_stated:
            if self._enlarges(model) or (has_its_size and not _is_shown_whole(model)):
                return "squash"
            if not model.crop_pct or pads(model) or has_its_size or _is_small(model):
                return "standard"
        kind, _, share = own_crop(model).partition(":")
        return preprocess_of(float(share), squash=kind == "squash")

    def _enlarges(self, model: ModelInfo) -> bool:
        side = self.usual_size
        return isinstance(side, int) and side <= MAX_SMALL_SIDE and not _is_small(model)

    def _pixels(self, model: ModelInfo, preprocess: Preprocess) -> str:
        return self.geometry(Condition(), model, preprocess).key

    def small_side(self, model: ModelInfo, preprocess: Preprocess | None) -> int | None:
        """Return the side of small images that are enlarged for this model, unless by the standard crop."""
        is_kept = self._enlarges(model) and preprocess not in ("standard", "native")
        return self.usual_size if is_kept and isinstance(self.usual_size, int) else None

    def geometry(self, condition: Condition, model: ModelInfo, preprocess: Preprocess) -> Geometry:
        """Return the usual resize and crop. A small model gets no margin, and a non-square one no crop."""
        size = model.input_size
        if preprocess == "standard" and _is_shown_whole(model):
            return self.decoding(ResizeAndCrop(size, model.interpolation, size, not isinstance(size, int)))
        return super().geometry(condition, model, preprocess)


def _is_small(model: ModelInfo) -> bool:
    return max(sides(model.input_size)) <= MAX_SMALL_SIDE


def _is_shown_whole(model: ModelInfo) -> bool:
    return not isinstance(model.input_size, int) or _is_small(model)
