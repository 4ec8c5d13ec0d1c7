"""The base class of every benchmark, and the conditions under which it shows its images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from benchbench._benchmarks.outputs import IMAGENET, ClassMap, Scorer
from benchbench._benchmarks.source import Source
from benchbench._core.text import eps_text
from benchbench._manifests import Manifest, read_manifest, subset_manifest
from benchbench._options import Preprocess
from benchbench._results.schema import BenchmarkSetup, ConditionRecord, ModelInfo, PluginRecord, Selection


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


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The definition of which images a model sees, under which conditions, and which metrics it gets.

    To add a data set, subclass this class, set `name`, `title` and `class_names`, and pass the subclass to
    `register_benchmark`. To perturb the images of a clean set, subclass `ComputedBenchmark` instead.

    The class attributes declare the benchmark. Its `source`, `class_map` and `scorer` do the work.
    """

    name = ""
    """What users type after --benchmarks and --data: lower-case letters, digits and hyphens."""
    title = ""
    """What reports call it."""
    protocol = 1
    """The version of its definition. Raise it with any change that moves its figures."""
    clean = IMAGENET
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
    scorer: ClassVar[Scorer] = Scorer()
    source: Source
    """Its files. A built-in class declares them, and listing adds what it finds."""
    class_subset: tuple[str, ...] = ()
    """The classes that it is narrowed to, for a head that has only some of ImageNet's."""
    selection: Selection | None = None
    """The conditions that --corruptions and --severities chose, if not all."""

    @classmethod
    def unlisted(cls, source: Source | None = None) -> Self:
        """Return a data set before its files are listed. A plug-in's class has no source of its own."""
        return cls(source=replace(source or cls.source, border=cls.border))  # type: ignore[misc]

    def with_source(self, **facts: Any) -> Self:
        """Return a copy in which these fields of `source` are set."""
        return replace(self, source=replace(self.source, **facts))

    @cached_property
    def class_map(self) -> ClassMap:
        """The way from a model's outputs to its labels."""
        return ClassMap(self.clean, self.manifest, self.source.own_classes)

    @property
    def is_clean(self) -> bool:
        """Whether it is a clean set, from which other benchmarks can be computed."""
        return self.name == self.clean

    @property
    def is_builtin(self) -> bool:
        """Whether it comes with benchbench, and not from a plug-in."""
        return type(self).__module__.startswith("benchbench._benchmarks.builtin")

    @cached_property
    def manifest(self) -> Manifest:
        """The facts about its data, for the conditions and classes that this run has."""
        whole, chosen = self._whole_manifest().of_variant(self.source.variant), self.selection
        if self.class_subset:
            whole = self._of_class_subset(whole)
        return whole.narrowed(chosen.corruptions, chosen.severities) if chosen else whole

    def _of_class_subset(self, whole: Manifest) -> Manifest:
        return whole.of_classes(self.class_subset, keeps_normaliser=False)

    def _whole_manifest(self) -> Manifest:
        """Return the facts about all its data. Those of built-in sets are in data_manifests/."""
        if self.is_builtin:
            subset = self.source.subset
            return subset_manifest(self.name, subset.name) if subset else read_manifest(self.name)
        outputs = self.source.own_classes or read_manifest(self.clean).classes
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

    @property
    def is_precropped(self) -> bool:
        """Whether the files of any of its conditions are stored already cropped."""
        return any(self.source.stored_size(condition.corruption) for condition in self.conditions)

    def check_installed(self) -> None:
        """Raise if a package that it needs is missing. This is called before any model is loaded."""

    def setup(self, model: ModelInfo, asked: Preprocess | None) -> BenchmarkSetup:
        """Return what is stored beside its rows, so that they can be scored without the data."""
        source, preprocess = self.source, self.source.preprocess_for(asked, model)
        rules = {source.geometry(model, preprocess, item.corruption).key for item in self.conditions}
        return BenchmarkSetup(
            protocol=self.protocol,
            preprocess=preprocess,
            preprocess_is_default=(bool(source.own_classes) and not asked) or None,
            geometry=sorted(rules),
            standard=preprocess == "standard" and model.input_size == source.standard_size,
            generated=source.generated or None,
            classes=list(source.own_classes) or None,
            variant=source.variant,
            subset=source.subset,
            selection=self.selection,
            class_subset=list(self.class_subset) or None,
            exif=source.exif_rule,
            bit_depth=source.bit_depth,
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
