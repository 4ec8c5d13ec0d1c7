"""The data sets that come with benchbench. Their classes, sizes and downloads are in data_manifests/."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.geometry import MAX_SMALL_SIDE, Geometry, ResizeAndCrop, own_crop, pads
from benchbench._core.errors import BenchbenchError
from benchbench._core.sizes import sides
from benchbench._options import Preprocess, preprocess_of
from benchbench._results.schema import BenchmarkResult, ModelInfo

if TYPE_CHECKING:
    from torch import Tensor


CORRUPTION_METRICS = (
    *Benchmark.metrics,
    "mean_error",
    "mce",
    "mce_without_noise",
    "relative_mce",
    "retention",
)
_STIMULUS = re.compile(r"(?P<shape>[a-z]+)/(?P=shape)[0-9]+-(?P<texture>[a-z]+)[0-9]+\.\w+")


class ImageNet(Benchmark):
    """ImageNet's validation set: 50,000 photographs of 1,000 classes."""

    name = "imagenet"
    metrics = (*Benchmark.metrics, "real_top1")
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


class Tiny(Benchmark):
    """The base of the Tiny ImageNet sets, whose 64 px images are never cropped."""

    clean = "tiny-imagenet"
    is_imagenet = False
    standard_size = stored_side = 64

    def source_of(self, image: str) -> str:
        # A table's row may have no file name until `data corrupt` writes it.
        return image.removesuffix(".JPEG")


class TinyImageNet(Tiny):
    """Tiny ImageNet's validation set: 10,000 images of 200 classes."""

    name = "tiny-imagenet"
    trial_priority = 1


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


class CorruptionSet(Benchmark):
    """A set whose manifest lists its corruptions, and the reference errors that normalise mCE."""

    metrics = CORRUPTION_METRICS
    trial_priority: ClassVar[int | None] = 9


class ImageNetC(CorruptionSet):
    """ImageNet-C: 15 common corruptions at five severities, and four extra ones."""

    name = "imagenet-c"
    shows_val_images = True
    overview_metrics = ("mce", "retention")


class ImageNet3DCC(CorruptionSet):
    """ImageNet-3DCC: 12 corruptions that take each scene's depth into account."""

    name = "imagenet-3dcc"
    shows_val_images = True
    overview_metrics = ("top1", "mce")


class ImageNetCBar(CorruptionSet):
    """ImageNet-C-bar: ten corruptions that were chosen to be unlike those of ImageNet-C."""

    name = "imagenet-c-bar"
    shows_val_images = True


class Cifar10C(CorruptionSet, Cifar):
    """CIFAR-10's test images under ImageNet-C's corruptions."""

    name, clean = "cifar10-c", Cifar10.name


class Cifar100C(CorruptionSet, Cifar):
    """CIFAR-100's test images under ImageNet-C's corruptions."""

    name, clean = "cifar100-c", Cifar100.name


class TinyImageNetC(CorruptionSet, Tiny):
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


class _SetWithTrend(Benchmark):
    """A set whose manifest says how ordinary models do on it, given their top-1 on val."""

    metrics: ClassVar[Sequence[str]] = (*Benchmark.metrics, "effective_robustness")
    shows_clean_images = False


class ImageNetR(_SetWithTrend):
    """Renditions, such as art and toys, of 200 classes."""

    name = "imagenet-r"
    metrics = (*_SetWithTrend.metrics, "imagenet_200_top1", "imagenet_200_gap")
    trial_priority = 4

    def values_for_clean_rows(self, logits: "Tensor", mask: "Tensor") -> dict[str, "Tensor"]:
        return {"prediction_r": mask[logits.argmax(1)]}


class ImageNetA(_SetWithTrend):
    """Photographs of 200 classes, chosen because ResNet-50 gets them wrong."""

    name = "imagenet-a"
    metrics = (*_SetWithTrend.metrics, "rms_calibration_error", "rms_calibration_error_all_bins", "aurra")
    may_score_near_chance = True


class ImageNetSketch(_SetWithTrend):
    """Black-and-white drawings of all 1,000 classes."""

    name = "imagenet-sketch"
    trial_priority = 5


class ImageNetV2(_SetWithTrend):
    """New photographs that were collected as ImageNet's original ones were."""

    name = "imagenet-v2"
    trial_priority = 3


class Cifar10Point1(Cifar):
    """New images that were collected as CIFAR-10's were."""

    name, clean = "cifar10-1", Cifar10.name
    metrics = (*Benchmark.metrics, "retention", "gap")
    shows_clean_images = False
    trial_priority = 3


class ObjectNet(Benchmark):
    """The 113 ObjectNet classes that ImageNet has too. The set's terms forbid tuning, so no trial uses it."""

    name = "objectnet"
    metrics = ("top1", "open_top1", "balanced_accuracy", "top5", "ece")
    is_imagenet = False
    # Its terms speak of one pixel, and its files have two.
    border = 2
    caveat = "Top-1 is by the masked rule, in which only ObjectNet's classes compete."

    def own_values(self, logits: "Tensor") -> dict[str, "Tensor"]:
        return {"prediction_open": logits.argmax(1)}

    def notes(self, result: BenchmarkResult) -> list[str]:
        return [f"{self.caveat} By the open rule all 1,000 of ImageNet's do. The two do not compare."]


class CueConflict(Benchmark):
    """A test of whether a model goes by shape or by texture. An image's label is its shape."""

    name = "cue-conflict"
    metrics = ("shape_bias",)
    is_imagenet = False
    stored_side = 224
    pooling = "mean"
    may_score_near_chance = True
    caveat = "Shape bias describes how a model decides, not how often it is right."

    def check_name(self, image: str) -> None:
        self.texture_of(image)

    def texture_of(self, image: str) -> int:
        """Return the class of an image's texture, which only its name tells."""
        if not (found := _STIMULUS.fullmatch(image.lower())) or found["texture"] not in self.classes:
            raise BenchbenchError(
                f"{image} is not named as a cue-conflict image is, such as cat/cat4-bird2.png, so its "
                "texture is unknown. Give the set under its own names, without the edges and silhouettes."
            )
        return self.classes.index(found["texture"])

    def notes(self, result: BenchmarkResult) -> list[str]:
        if not (counts := result.counts):
            return []
        return [
            f"Of {counts['conflicts']:,} images whose shape and texture differ, the model named the shape of "
            f"{counts['shape']:,} and the texture of {counts['texture']:,}. Shape bias is the first as a "
            "share of both. For people it is about 96."
        ]


class ImageNetO(Benchmark):
    """A set of 2,000 images of classes that ImageNet lacks. Val's images of 200 classes are the negatives."""

    name = "imagenet-o"
    metrics = ("aupr", "auroc", "fpr95")
    overview_metrics = ("aupr", "auroc")
    may_score_near_chance = True
    shows_clean_images = False
    needs_clean_set = True
    clean_columns = ("confidence_o",)

    def values_for_clean_rows(self, logits: "Tensor", mask: "Tensor") -> dict[str, "Tensor"]:
        return {"confidence_o": logits.log_softmax(1).amax(1).exp()}

    def notes(self, result: BenchmarkResult) -> list[str]:
        if not (counts := result.counts):
            return []
        is_weighted = (counts["unknown"], counts["known"]) != (
            counts["unknown_in_set"],
            counts["known_in_set"],
        )
        weights = f"They are weighted as {counts['unknown_in_set']:,} and {counts['known_in_set']:,}. "
        return [
            f"Its {counts['unknown']:,} images are told from {counts['known']:,} val images by the highest "
            f"softmax over its classes. {weights if is_weighted else ''}By chance AUPR would be "
            f"{chance_aupr(counts):.2f}, and AUROC 50. This is detection, not the top-1 that OpenCLIP's "
            "tables call ImageNet-O."
        ]


def chance_aupr(counts: Mapping[str, int]) -> float:
    """Return the AUPR of random scores, in percent."""
    return 100 * counts["unknown_in_set"] / (counts["unknown_in_set"] + counts["known_in_set"])
