"""The base class of every benchmark, and the conditions under which it shows its images."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, ClassVar, Literal, Self, TypeVar

from benchbench._benchmarks.display import (
    DetailTable,
    Plot,
    severity_panels,
)
from benchbench._benchmarks.geometry import (
    STANDARD_SIZE,
    Geometry,
    PreCropped,
    photograph_geometry,
    video_geometry,
)
from benchbench._core.extras import LazyModule
from benchbench._core.sizes import Size
from benchbench._core.text import eps_text
from benchbench._manifests import Manifest, read_manifest, subset_manifest
from benchbench._options import Exif, Preprocess
from benchbench._results.schema import (
    BenchmarkResult,
    BenchmarkSetup,
    ConditionRecord,
    ModelInfo,
    PluginRecord,
    Selection,
    Subset,
)

if TYPE_CHECKING:
    import torch
else:
    torch = LazyModule("torch")

_Geometry = TypeVar("_Geometry", bound=Geometry)
_VAL_NAME = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)


def val_number(file_name: str) -> int | None:
    """Return which val image this is, whatever suffix or extension a copy gave its name."""
    found = _VAL_NAME.search(file_name)
    return int(found[1]) if found else None


@dataclass(frozen=True)
class Condition:
    """One way in which a benchmark shows its images, such as fog at severity 3.

    A plug-in writes `Condition(parameter="bits", value=4)`. The other fields serve the built-in benchmarks.
    """

    corruption: str | None = None
    severity: int | None = None
    u: int | None = None
    v: int | None = None
    radius: float | None = None
    eps: float | None = None
    parameter: str | None = None
    """The name of what varies from one condition to the next, such as "bits"."""
    value: float | None = None
    """The parameter's value. Leave it out for a condition that has only a name, such as "mirrored"."""

    @classmethod
    def of(cls, record: ConditionRecord) -> Self:
        """Return the condition that a stored record describes."""
        return cls(*(getattr(record, name) for name in CONDITION_FIELDS))

    @property
    def key(self) -> str:
        """The text from which seeds and sampling plans are made. A change to it moves figures."""
        if self.parameter is not None:
            return self.parameter if self.value is None else f"{self.parameter} {self.value:.12g}"
        if self.u is not None:
            return f"frequency {self.u},{self.v}"
        if self.radius is not None:
            return f"radius {self.radius:g}"
        if self.eps is not None:
            return f"eps {eps_text(self.eps)}"
        return f"{self.corruption}/{self.severity}" if self.corruption else "all images"

    def __str__(self) -> str:
        return self.key


CONDITION_FIELDS = tuple(item.name for item in fields(Condition))
CLEAN_SET_TRAITS = ("is_imagenet", "is_cifar", "standard_size", "stored_side")
"""The attributes that a plug-in, a shift or a computed benchmark takes from its clean set."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The definition of which images a model sees, under which conditions, and which metrics it gets.

    To add a data set, subclass this class, set `name`, `title` and `class_names`, and pass the subclass to
    `register_benchmark`. To perturb the images of a clean set, subclass `ComputedBenchmark` instead.

    The class attributes declare the benchmark. The fields hold what one run found out about its data.
    """

    name = ""
    """What users type after --benchmarks and --data: lower-case letters, digits and hyphens."""
    title = ""
    """What reports call it."""
    protocol = 1
    """The version of its definition. Raise it with any change that moves its figures."""
    clean = "imagenet"
    """The clean set whose classes the model's outputs stand for."""
    class_names: ClassVar[Sequence[str]] = ()
    """The classes that a data set shows, if not all. Only their logits compete, as in ImageNet-R."""
    class_groups: ClassVar[Mapping[str, Sequence[str]]] = {}
    """For a data set with classes of its own: the clean set's classes that count as each of them."""
    pooling: ClassVar[Literal["max", "mean"]] = "max"
    """Whether such a group scores its highest logit, or the mean of its probabilities."""
    border: ClassVar[int] = 0
    """How many pixels to cut from each side of a data set's files, before they are resized."""
    images: ClassVar[int | None] = None
    """How many images the whole data set has. A copy with fewer is reported as a subset."""
    metrics: ClassVar[Sequence[str]] = ("top1", "balanced_accuracy", "top5", "ece")
    """The names of its metrics."""

    # The attributes from here on serve the built-in benchmarks, and are not part of the public interface.
    is_imagenet = True
    is_cifar = False
    is_custom = False
    shows_val_images = False
    shows_clean_images = True
    """Whether its images come from the clean set's, so that retention can pair them."""
    records_clean_rows = False
    """Whether it stores which clean rows it ran with, because nothing else ties it to them."""
    needs_clean_set = False
    """Whether it has no figure at all without the clean set's rows."""
    clean_columns: ClassVar[Sequence[str]] = ()
    """The columns that `values_for_clean_rows` fills. Stored clean rows that lack them are computed again."""
    standard_size = STANDARD_SIZE
    """The input size that the protocol was made for."""
    stored_side: ClassVar[int | None] = None
    """The side of all its files, if they are stored at their final size and so are never cropped."""
    needs_gradients = False
    may_score_near_chance = False
    """Whether a correctly configured model may score no better than chance."""
    trial_priority: ClassVar[int | None] = None
    """Unstated model settings are tested on the set with the lowest number. None rules a set out."""
    needs: ClassVar[Sequence[str]] = ()
    """The benchmarks, apart from the clean set, whose rows it uses if the run has them."""
    overview_metrics: ClassVar[Sequence[str]] = ()
    """The metrics that overviews show, if not the headline ones."""
    resembles = ""
    """The kind of training that would give a model an unfair lead, for the leaderboard."""
    caveat = ""
    """What must be said wherever its figures are compared."""

    own_classes: tuple[str, ...] = ()
    """A custom set's classes, once its data is listed."""
    variant: str | None = None
    generated: bool = False
    """Whether other files stand in for the authors', as those of `data corrupt` and of the demo do."""
    subset: Subset | None = None
    class_subset: tuple[str, ...] = ()
    """The classes that it is narrowed to, for a head that has only some of ImageNet's."""
    selection: Selection | None = None
    """The conditions that --corruptions and --severities chose, if not all."""
    split: Literal["train", "val"] | None = None
    """Which split of a clean set is listed for training."""
    asked_split: str | None = field(default=None, compare=False)
    """What --split says, while its data is listed."""
    label_column: str | None = field(default=None, compare=False)
    """What --label-column says, while its data is listed."""
    exif: Exif | None = None
    """What is done about the EXIF orientation of an own set, once its data is listed."""
    bit_depth: int | None = None
    """What --bit-depth says of an own set."""
    usual_size: Size | None = field(default=None, compare=False)
    """The size that most files of an own set have, if there is one."""
    holds_tensors: bool = field(default=False, compare=False)
    """Whether an own set is a Dataset of float tensors, which a plain loop gives straight to the model."""

    @property
    def is_clean(self) -> bool:
        """Whether it is a clean set, from which other benchmarks can be computed."""
        return self.name == self.clean

    @property
    def is_builtin(self) -> bool:
        """Whether it comes with benchbench, and not from a plug-in."""
        return type(self).__module__.startswith("benchbench._benchmarks.builtin")

    @property
    def exif_rule(self) -> Exif | None:
        """What decoding does about EXIF orientation. It is None for official sets, which never look."""
        return (self.exif or "apply") if self.is_custom else None

    @property
    def why_no_pictures(self) -> str | None:
        """Why a gallery never shows its failures, in whole sentences. It is None if a gallery may."""
        listed = f"In Python, load_result(RUN).predictions({self.name!r}) lists each image's answer."
        if self.needs_gradients:
            return (
                "An attack's pixels depend on the model and are not stored, so they cannot be made again. "
                + listed
            )
        if reason := self.manifest.no_pictures:
            return f"{reason} {listed}"
        if "top1" not in self.metrics:
            return f"It has no top-1, so none of its answers counts as a failure. {listed}"
        return None

    @cached_property
    def manifest(self) -> Manifest:
        """The facts about its data, for the conditions and classes that this run has."""
        whole, chosen = self.whole_manifest().of_variant(self.variant), self.selection
        if self.class_subset:
            # AlexNet's errors are over all classes, while the user's reference ran on these.
            whole = whole.of_classes(self.class_subset, keeps_normaliser=self.has_reference)
        return whole.narrowed(chosen.corruptions, chosen.severities) if chosen else whole

    @property
    def has_reference(self) -> bool:
        """Whether another run of the user's gives the errors that divide CE."""
        return False

    def whole_manifest(self) -> Manifest:
        """Return the facts about all its data. Those of built-in sets are in data_manifests/."""
        if self.is_builtin:
            return subset_manifest(self.name, self.subset.name) if self.subset else read_manifest(self.name)
        outputs = self.output_classes
        return Manifest(
            format=1,
            title=self.title or self.name,
            credit="A plug-in",
            terms="See the plug-in",
            folders=(self.name,),
            classes=tuple(self.class_groups or sorted(self.class_names or outputs, key=outputs.index)),
            class_groups={name: tuple(members) for name, members in self.class_groups.items()},
            images=self.images,
        )

    @property
    def short_title(self) -> str:
        """What column headings call it."""
        return self.manifest.title

    @property
    def output_classes(self) -> tuple[str, ...]:
        """What a model's outputs must stand for, in order."""
        return self.own_classes or read_manifest(self.clean).classes

    @property
    def clean_manifest(self) -> Manifest:
        """The facts about the clean set, which also say how models and copies name its classes."""
        return read_manifest(self.clean)

    @property
    def classes(self) -> tuple[str, ...]:
        """What labels and predictions are positions in. It is `output_classes`, unless those are grouped."""
        return self.manifest.classes if self.manifest.class_groups else self.output_classes

    @property
    def group_members(self) -> list[list[int]]:
        """For a set with class groups, the positions of the outputs that count as each."""
        position = {name: place for place, name in enumerate(self.output_classes)}
        return [[position[name] for name in members] for members in self.manifest.class_groups.values()]

    @property
    def shown_classes(self) -> tuple[str, ...]:
        """Those of `classes` that the set has images of."""
        return self.own_classes or self.manifest.classes

    @property
    def class_mask(self) -> list[int] | None:
        """The positions of the logits that compete, in ascending order. It is None when all do."""
        shown = set(self.shown_classes)
        mask = [label for label, name in enumerate(self.classes) if name in shown]
        return mask if len(mask) < len(self.classes) else None

    @property
    def dependants(self) -> Sequence["Benchmark"]:
        """The benchmarks for which a clean set's rows store values, through `values_for_clean_rows`."""
        return ()

    def values_for_clean_rows(
        self, logits: "torch.Tensor", mask: "torch.Tensor"
    ) -> Mapping[str, "torch.Tensor"]:
        """Return the columns that it needs of clean images, given the logits of the classes in its mask."""
        return {}

    def own_values(self, logits: "torch.Tensor") -> Mapping[str, "torch.Tensor"]:
        """Return further columns for its own rows, given the logits of all `output_classes`."""
        return {}

    def check_name(self, image: str) -> None:
        """Raise if an image's id lacks something that the metrics read from it."""

    @cached_property
    def conditions(self) -> list[Condition]:
        """Every condition under which it shows images."""
        manifest = self.manifest
        corrupted = [Condition(name, level) for name in manifest.corruptions for level in manifest.severities]
        return corrupted or [Condition()]

    @property
    def required_conditions(self) -> list[Condition]:
        """The conditions that the metrics average over, which leaves out the extra corruptions."""
        scored = (None, *self.manifest.scored_corruptions)
        return [condition for condition in self.conditions if condition.corruption in scored]

    def stored_size(self, condition: Condition) -> int | None:
        """Return the side that a condition's files must have, if they are stored already cropped."""
        if condition.corruption is None:
            return self.stored_side
        return None if self.manifest.corruptions[condition.corruption].video else self.standard_size

    def geometry(self, condition: Condition, model: ModelInfo, preprocess: Preprocess) -> Geometry:
        """Return how a condition's files are resized and cropped for this model."""
        if stored := self.stored_size(condition):
            return self.decoding(PreCropped(model.input_size, model.interpolation, stored))
        if condition.corruption:
            return video_geometry(model)
        return self.decoding(replace(photograph_geometry(model, preprocess), border=self.border))

    def decoding(self, geometry: _Geometry) -> _Geometry:
        """Return a geometry under this set's rules for EXIF orientation and bit depth."""
        return replace(geometry, exif=self.exif_rule, bit_depth=self.bit_depth)

    def small_side(self, model: ModelInfo, preprocess: Preprocess | None) -> int | None:
        """Return the side of a clean set's small images, if they are resized for this model."""
        return self.stored_side if self.stored_side != model.input_size else None

    def source_of(self, image: str) -> str:
        """Return the photograph behind an image id, whatever suffix or extension a copy gave its name."""
        if not self.shows_val_images:
            # A row of CIFAR has no file name until `data corrupt` writes it.
            return image.removesuffix(".png") if self.is_cifar else image
        wnid, _, file_name = image.partition("/")
        number = _VAL_NAME.search(file_name)
        return f"{wnid}/{number[1] if number else PurePosixPath(file_name).stem}"

    def check_installed(self) -> None:
        """Raise if a package that it needs is missing. This is called before any model is loaded."""

    def preprocess_for(self, asked: Preprocess | None, model: ModelInfo) -> Preprocess:
        """Return the --preprocess that applies. A set that its authors cropped has only the standard one."""
        return "standard" if self.manifest.corruptions or self.stored_side else asked or "standard"

    def setup(self, model: ModelInfo, asked: Preprocess | None) -> BenchmarkSetup:
        """Return what is stored beside its rows, so that they can be scored without the data."""
        preprocess = self.preprocess_for(asked, model)
        rules = {self.geometry(condition, model, preprocess).key for condition in self.conditions}
        return BenchmarkSetup(
            protocol=self.protocol,
            preprocess=preprocess,
            preprocess_is_default=(bool(self.own_classes) and not asked) or None,
            geometry=sorted(rules),
            standard=preprocess == "standard" and model.input_size == self.standard_size,
            generated=self.generated or None,
            classes=list(self.own_classes) or None,
            variant=self.variant,
            subset=self.subset,
            selection=self.selection,
            class_subset=list(self.class_subset) or None,
            exif=self.exif_rule,
            bit_depth=self.bit_depth,
            plugin=None if self.is_builtin else self._plugin_record(),
        )

    def _plugin_record(self) -> PluginRecord:
        return PluginRecord(
            title=self.title or self.name,
            clean=self.clean,
            metrics=list(self.metrics),
            class_names=sorted(self.class_names) or None,
            images=self.images,
            class_groups={name: list(members) for name, members in self.class_groups.items()} or None,
            pooling=self.pooling if self.class_groups else None,
        )

    def as_recorded(self, setup: BenchmarkSetup) -> Self:
        """Return the benchmark with what `setup` stored about its data."""
        return replace(
            self,
            own_classes=tuple(setup.classes or ()),
            variant=setup.variant,
            subset=setup.subset,
            generated=bool(setup.generated),
            exif=(setup.exif or "ignore") if self.is_custom else None,
            bit_depth=setup.bit_depth,
        )

    def notes(self, result: BenchmarkResult) -> list[str]:
        """Return the sentences that stand under its table of metrics."""
        return []

    def table(self, result: BenchmarkResult) -> DetailTable | None:
        """Return a table of its conditions. The tables of corruptions come without it."""
        return None

    def plot(self, result: BenchmarkResult) -> Plot | None:
        """Return what to plot of its result."""
        return severity_panels(result, self.manifest)
