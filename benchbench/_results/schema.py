"""The records that describe a model and its benchmarks in result.json, and in the headers of rows.

docs/result.schema.json is generated from them. A new field needs a default, so that stored files still open.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import Notice, doubt, note, texts, warning_texts
from benchbench._core.sizes import Size
from benchbench._core.text import counted, printable, shareable, some_of
from benchbench._options import (
    PREPROCESS_PATTERN,
    Channels,
    Exif,
    Interpolation,
    Norm,
    ProbeKind,
    Reset,
    Weights,
)
from benchbench._results.files import check_format, read_json
from benchbench._stats.intervals import Estimate

_MAX_NAMED_FILES = 1000
STORED_DECIMALS = 6
"""The decimals that result.json keeps."""

Coverage = Literal["full", "sample", "subset", "stopped early", "incomplete"]
Identification = Literal["user", "file", "metadata", "shapes"]

# Later commands know some stored notices by these words, so they must not change.
AFTER_A_TRIAL, CLASS_ORDER = "after a trial", "class order"
STOPPED_EARLY, WOULD_BIAS = "Stopped early", "which would bias that"
OTHER_PIXELS, CUT_SHORT = "not the official pixels", " for only "


def says_cut_short(text: str) -> bool:
    """Return whether a note is the history of a training that stopped before its last step."""
    return text.startswith("Trained on ") and CUT_SHORT in text


class Record(BaseModel):
    """An immutable pydantic model whose attribute docstrings go into the JSON Schema."""

    # Fields added by a later release of the same format are kept, not dropped.
    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def read(cls, file: Path, supported: int, what: str, way_out: str) -> Self:
        """Read a JSON file of a format up to `supported`. An error calls it `what`, and ends in `way_out`."""
        try:
            content = read_json(file)
        except (OSError, ValueError) as error:
            raise BenchbenchError(f"Cannot read {file} as JSON ({describe(error)}). {way_out}") from None
        if isinstance(content, dict):
            check_format(file, content.get("format"), supported)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "top level"
            raise BenchbenchError(
                f"{file} is not a valid {what} ({where}: {first['msg']}). {way_out}"
            ) from None


class Adaptation(Record):
    """How a model adapted to the images that it was scored on. All of it is part of the run's identity."""

    method: str
    """norm, tent, eata, sar, eta for EATA without clean images, or the name of the user's function."""
    code: str | None = None
    """A hash of the user's function, and of the values and the user's other code that it refers to."""
    optimiser: str | None = None
    settings: dict[str, float] = {}
    fisher_images: int | None = None
    """How many clean images gave EATA's Fisher information."""
    fisher_checksum: str | None = None
    """A hash of those images and their resizing."""
    batch_size: int
    reset: Reset
    seed: int
    """The seed of the order in which the model met each condition's images."""

    @property
    def protocol(self) -> str:
        """What must be equal for two methods to be ranked together, in words."""
        reset = "reset for each condition" if self.reset == "condition" else "never reset"
        return f"in batches of {self.batch_size}, {reset}"

    @property
    def in_any_order(self) -> str:
        """A key that is equal for runs that differ only in their seed."""
        return self.model_dump_json(exclude={"seed"})

    def __str__(self) -> str:
        method = f"the function {self.method}" if self.code else self.method
        return f"adapted by {method} {self.protocol}, with seed {self.seed}"


class ProbeRecord(Record):
    """The head that --probe fitted on a backbone's features. All of it is part of the run's identity."""

    kind: ProbeKind
    features: str
    """Which values of the network the head reads."""
    images: int
    """How many training images the bank has."""
    bank: str
    """A hash of those images' bytes and labels, in any order."""
    geometry: str
    """How they were resized and cropped."""
    k: int | None = None
    temperature: float | None = None
    c: float | None = None
    """The inverse strength of the linear head's L2 penalty, as scikit-learn's C."""

    @property
    def method(self) -> str:
        """A key that is equal for probes that differ only in their backbone and their bank."""
        return f"{self.kind} {self.k} {self.temperature}"

    def __str__(self) -> str:
        head = f"k-NN probe (k = {self.k})" if self.kind == "knn" else f"linear probe (C = {self.c:.3g})"
        return f"{head} on {counted(self.images, 'image')} (bank {self.bank[:10]})"


class ModelInfo(Record):
    """A model's description: its architecture, its weights and the preprocessing that it expects."""

    arch: str
    sha256: str
    """A hash of the tensors' names, shapes, types and values, whatever file they came from."""
    file_sha256: str | None = None
    """A hash of the checkpoint file, when there is one."""
    code_sha256: str | None = None
    """A hash of the module tree and the user's Python file, when no timm name gives the architecture."""
    classes_sha256: str | None = None
    """A hash of the names of the model's outputs, when the checkpoint or --head-classes gives them."""
    file_format: str | None = None
    entry: str | None = None
    """Where in the checkpoint the weights were."""
    output: str | None = None
    """The output that --output chose."""
    probe: ProbeRecord | None = None
    """The head that --probe fitted. `sha256` is then that of the network as it was loaded."""
    identified_by: Identification | None = None
    """What gave the architecture: the user, a file that is a program, its metadata or its shapes."""
    candidates: list[str] | None = None
    """Every architecture that the weights fit, when there are several."""
    parameters: int
    gmacs: float | None = None
    """Billions of multiply-accumulates per image, in convolutions and matrix products."""
    weights: Weights = "raw"
    other_weights: Weights | None = None
    """The other set of weights in the checkpoint, which was not used."""
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    channels: Channels | None = None
    """The input channels, if they were stated or found out. Otherwise they are RGB."""
    interpolation: Interpolation
    input_size: Size
    """The side of a square input, or its height and width."""
    transform: str | None = None
    """A hash of the user's own validation transform, which takes the place of resizing and cropping."""
    crop_pct: float | None = None
    """The model's own crop, which the user's own sets get. Official sets get it only on request."""
    crop_mode: str | None = None
    crop_is_usual: bool | None = None
    """True if that crop is only the architecture's usual one, which images of the model's size do not get."""
    trained_on: list[str] | None = None
    """Noise and augmentations in its training, as --trained-on or its checkpoint states them."""
    epoch: int | float | None = None
    """The training epoch that the checkpoint records, counted as its training script counts."""
    adaptation: Adaptation | None = None
    """What --adapt did. Absent for a model that stayed as it is."""
    assumptions: list[str] = []
    """A sentence for each setting that was not stated, giving the value that was assumed."""
    warnings: list[str] | None = None
    """The doubts about every figure of this model."""
    notes: list[str] | None = None
    """What was changed between the file and the network, and what trials showed."""
    notices: list[Notice] | None = None
    """The assumptions, warnings and notes, each with its kind."""

    @property
    def replicate(self) -> tuple[str, str]:
        """A key that is equal for runs that are no independent repeats: same weights, used alike."""
        return self.sha256, "".join(part.model_dump_json() for part in (self.adaptation, self.probe) if part)

    @property
    def caveats(self) -> list[str]:
        """What to say wherever its figures are quoted: its warnings, and that its training was cut short."""
        return [*(self.warnings or ()), *filter(says_cut_short, self.notes or ())]

    def with_notices(self, notices: Sequence[Notice]) -> Self:
        """Return a copy that holds these notices, and lists their texts without any full path."""
        notices = [replace(notice, text=shareable(notice.text)) for notice in notices]
        found = {
            "assumptions": texts(notices, "assumption"),
            "warnings": warning_texts(notices) or None,
            "notes": texts(notices, "note") or None,
            "notices": list(dict.fromkeys(notices)) or None,
        }
        return self.model_copy(update=found)

    def which_weights(self) -> str:
        """Return a message that says whether the raw or EMA weights are used, and how to get the others."""
        names = {"raw": "raw", "ema": "EMA"}
        ran = f"Using the {names[self.weights]} weights{f' under {self.entry}' if self.entry else ''}."
        if other := self.other_weights:
            return f"{ran} The file also has {names[other]} weights: {option('weights', other)} runs those."
        return ran


class Inspection(ModelInfo):
    """The output of `benchbench inspect --json`: the model's description, name and output count."""

    name: str
    outputs: int | None
    """None for a zero-shot model, which takes each benchmark's classes."""


class MetricValue(Record):
    """A figure with its 95% interval over source images.

    All built-in metrics except `lipschitz` are in percent.
    """

    value: float
    low: float
    high: float
    label: str | None = None
    """What reports call the metric. Breakdowns, and results of the first release, leave it out."""
    better: Literal["higher", "lower"] | None = None
    """Which direction is better. It is present wherever `label` is."""

    @classmethod
    def of(cls, estimate: Estimate, scale: float = 1) -> Self:
        """Return an estimate times `scale`, rounded so that machines agree on its digits."""
        value, low, high = (round(scale * item, STORED_DECIMALS) for item in astuple(estimate))
        return cls(value=value, low=low, high=high)


class MetricRecord(Record):
    """The description of a plug-in's metric. Each row's value is in the column metric.NAME."""

    label: str
    better: Literal["higher", "lower"]
    percent: bool
    headline: bool
    code: str
    """A hash of the code that computed the values."""


class Environment(Record):
    """The software and hardware that computed some of a run's rows."""

    versions: dict[str, str]
    hardware: dict[str, str | int]
    warnings: list[str] | None = None
    """Where the device did not give the CPU's results, or could not be held to them, and what was done."""


class ConditionRecord(Record):
    """A condition, such as fog at severity 3. Fields that do not apply are left out."""

    corruption: str | None = None
    severity: int | None = None
    u: int | None = None
    """Signed vertical frequency, in cycles per image. The mirror cell (-u, -v) is the same condition."""
    v: int | None = None
    """Signed horizontal frequency."""
    radius: float | None = None
    eps: float | None = None
    """An attack's bound, for pixels in 0..1."""
    parameter: str | None = None
    """What varies between the conditions of a plug-in."""
    value: float | None = None


class ShiftRecord(Record):
    """How a set of --shift relates to the clean set."""

    paired: bool
    """Whether each of its images has an original of the same name in the clean set."""
    cropped_size: Size | None = None
    """The size of its files, if they were already cropped."""


class PluginRecord(Record):
    """The description of a benchmark that a plug-in, --shift or --perturbation defined.

    With it, the results can be read without the user's code.
    """

    title: str
    clean: str
    metrics: list[str]
    class_names: list[str] | None = None
    class_groups: dict[str, list[str]] | None = None
    pooling: Literal["max", "mean"] | None = None
    images: int | None = None
    conditions: list[ConditionRecord] | None = None
    code: str | None = None
    """A hash of the code of its transform. Runs compare only if it is equal."""
    file_digest: str | None = None
    """A hash of the file that defines its transform. Rows are reused only if it is equal."""
    shift: ShiftRecord | None = None


class ConditionResult(ConditionRecord):
    """Counts of the images that were scored under one condition, and of the correct predictions."""

    images: int
    correct: int


class SkippedImage(ConditionRecord):
    """An image that could not be read under one condition, with the reason."""

    image: str
    reason: str


class Reason(StrEnum):
    """Why a file is not scored. The user reads the value, and results store it, so it is never reworded."""

    NO_IMAGE_FORMAT = "They have no known image extension. Convert or rename any images, and move the rest."
    NESTED = "An archive inside an archive is not opened. Unpack them."
    BROKEN_LINK = "They are links that cannot be followed. Fix or remove them."
    SPECIAL = "They are pipes, sockets or devices. Replace them with regular files, or remove them."
    UNFINISHED = "They are unfinished downloads. Finish or remove them."
    STRAY = "They lie outside any class folder. Move them into one, or out of the set."
    NO_CONDITION = "Their folders name no corruption and severity of this set. Rename or move them."
    MISSING_SHARD = (
        "These shards are missing, judging by the others' names. Get every shard, and name them all."
    )
    NOT_CACHED = "The Hub cannot be reached, and its cache lacks them. Run the same command online."


# Each of these files is one image at most, while an archive or a link may stand for any number.
_SINGLE_FILES = (Reason.NO_IMAGE_FORMAT, Reason.SPECIAL, Reason.STRAY, Reason.NO_CONDITION)
_MISSING = (Reason.MISSING_SHARD, Reason.NOT_CACHED, Reason.UNFINISHED)
_FEW_FILES, _SMALL_SHARE, _LARGE_SHARE = 5, 0.02, 0.25


class LeftOut(Record):
    """The files that may belong to a set but were not scored, all for the same reason."""

    reason: str
    """Why they were not scored and what to do about it, in whole sentences."""
    count: int
    files: list[str]
    """The first 1,000 of their names, relative to the set."""
    named_in: str | None = None
    """For files that do not exist: the name of the label file that lists them."""

    @classmethod
    def of(cls, files: Collection[str], reason: str) -> Self:
        """Return the record of these files. It holds no path, so that copies of a set give equal results."""
        names = sorted(map(printable, files))[:_MAX_NAMED_FILES]
        return cls(reason=reason, count=len(files), files=names)

    @property
    def warning(self) -> str:
        """The warning that reports show for these files."""
        rest = self.count - len(self.files[:3])
        names = ", ".join(self.files[:3]) + (f" and {rest:,} more" if rest else "")
        if self.named_in:
            subject = f"{counted(self.count, 'file')} named in {self.named_in}"
            return f"{subject} {'is' if self.count == 1 else 'are'} missing ({names}). {self.reason}"
        return f"Left out {counted(self.count, 'file')} ({names}). {self.reason}"


def left_out_notices(left_out: Iterable[LeftOut], images: int, *, is_whole: bool = False) -> list[Notice]:
    """Return a notice for each group of files beside `images` scored ones. A few strays are only a note.

    When every image of an official set is there, other files are no part of it.
    """
    few = max(_SMALL_SHARE * images, min(_FEW_FILES, _LARGE_SHARE * images), 1)
    return [
        note(files.warning)
        if is_whole or (files.reason in _SINGLE_FILES and files.count <= few)
        else doubt(
            "missing-files" if files.named_in or files.reason in _MISSING else "left-out", files.warning
        )
        for files in left_out
    ]


def are_missing(files: LeftOut) -> bool:
    """Return whether these are parts of the set that are known to be absent, before any row shows it."""
    return files.reason in (Reason.MISSING_SHARD, Reason.NOT_CACHED)


class Breakdown(Record):
    """The figures of one corruption, or one group of them, over all severities."""

    error: MetricValue
    ce: MetricValue | None = None
    """Absent where the set has no reference model."""
    group: str | None = None


class CleanReference(Record):
    """A description of the clean rows behind retention, relative mCE or a gap."""

    images: int
    paired: bool
    """Whether they are the sources of the corrupted images. If not, no ids matched and all were used."""
    data_checksum: str | None = None
    """The checksum of the clean benchmark whose rows were used."""
    geometry: list[str] | None = None
    """How the clean images were resized and cropped."""


class Reference(Record):
    """The run whose errors, as fractions from 0 to 1, divide CE and mCE."""

    name: str
    identity: str
    data_checksum: str
    errors: dict[str, float]
    clean_error: float | None = None


class Attack(Record):
    """The settings of the attack behind pgd, autoattack or lipschitz."""

    norm: Norm
    eps: list[float]
    """The bounds on the perturbation. Each is one condition."""
    steps: int
    step_size: float | None = None
    """Absent where it follows eps: PGD's is then 2.5 x eps / steps."""
    version: Literal["standard", "custom"] | None = None
    attacks: list[str] | None = None
    """The parts of AutoAttack that ran, in order."""
    queries: int | None = None
    """The query budget of the Square attack."""


class Perturbation(Record):
    """How a benchmark was computed from a clean set. Settings that do not apply are left out."""

    source: str
    size: Size | None = None
    """Side of the perturbed images in pixels, or their height and width."""
    resized_afterwards: bool | None = None
    """True if small images were perturbed at their own size, and then resized for the model."""
    seed: int | None = None
    eps: float | None = None
    frequencies: list[int] | None = None
    """The frequencies of the heatmap's rows, which are also those of its columns."""
    radii: list[float] | None = None
    attack: Attack | None = None
    settings: dict[str, Any] | None = None
    """The settings of a plug-in's benchmark."""
    fingerprint: str | None = None
    """A hash of what a plug-in's transform does to two synthetic images."""
    most_images: int | None = None
    drawn_from: int | None = None
    """How many images the clean set had, when that is more than `most_images`."""
    reference: Reference | None = None

    def for_reuse(self) -> tuple[object, ...]:
        """Return the settings that change a row. The others only choose or score rows."""
        attack = self.attack and self.attack.model_dump(exclude={"eps"})
        return self.source, self.seed, self.eps, attack, self.settings, self.fingerprint


class Sample(Record):
    """A description of the sample that --quick or --sample drew."""

    seed: int
    passes: int
    """The number of rows planned, each of which is one forward pass."""
    drawn_from: int
    """Source images that the plan chose among."""
    of_whole_set: bool
    """Whether the sample was drawn from all of the set's images."""
    stopped_early: bool | None = None
    """True if `gate` ended it because of what its rows showed. Its figures are then biased."""


class Subset(Record):
    """A description of the list of images that --subset named."""

    name: str
    listed: int
    """Images on the list."""
    official: bool
    """Whether it is the published list of that name."""


class Selection(Record):
    """The corruptions and severities that a run was narrowed to."""

    corruptions: tuple[str, ...]
    """Empty for a perturbation, which has only severities."""
    severities: tuple[int, ...]

    def __str__(self) -> str:
        levels = f"severit{'ies' if self.severities[1:] else 'y'} {', '.join(map(str, self.severities))}"
        return f"{some_of(self.corruptions, 4)} at {levels}" if self.corruptions else levels


class Audit(Record):
    """How the rows that were computed with speed-ups were held to the untouched model."""

    audited: int
    """Rows of a seeded sample, which the untouched model computed too."""
    rerun: int
    """Other rows that were computed again in fp32, because they were, or may have been, near ties."""
    fp16_rows: int
    """Rows that had a pass in fp16. It is 0 unless the precision is fp16-checked."""
    threshold: float | None = None
    """In fp16, a gap between two logits that is under this is a near tie. Absent if every gap is."""
    failed: bool | None = None
    """True if an audited row differed by more than rounding. All unchecked rows were then replaced."""


class Group(Record):
    """The images of one class that agree in the columns of --group-by, or those of one ImageNet-X factor."""

    label: str | None = None
    """The class. A factor has none."""
    name: str
    """What the column `group` of its rows holds, such as place=1."""
    images: int
    training_images: int | None = None
    """Its rows in the training split, if the table has one."""


class GroupResult(Group):
    """A group's figures. Its `images` are the source images that were scored."""

    top1: MetricValue
    error_ratio: MetricValue | None = None
    """A factor's error divided by the error on all annotated images. It is not in percent."""


class Grouping(Record):
    """How --group-by divided a set."""

    columns: list[str]
    groups: list[Group] = []
    """Every group of the whole set, before any sample was drawn. Factors are not listed."""
    checksum: str | None = None
    """The columns, with a hash of each image's group and its training count. Absent for factors."""


class BenchmarkSetup(Record):
    """A record of how a benchmark was run. With the rows, it is all that scoring needs."""

    protocol: int
    """Raised whenever a change to benchbench moves this benchmark's figures."""
    preprocess: Annotated[str, Field(pattern=f"^({PREPROCESS_PATTERN}|transform)$")]
    """The value of --preprocess that gives these pixels, or "transform"."""
    preprocess_is_default: bool | None = None
    """True if the model and the files of an own set chose `preprocess`, and no option did."""
    geometry: list[str]
    """Each rule that turned files into model input."""
    standard: bool
    """False for another input size, crop or decoder, which do not compare with published figures.

    It says nothing about the user's own sets, which have no published figures.
    """
    classes: list[str] | None = None
    """A custom set's classes. Labels and predictions are positions in this list."""
    class_subset: list[str] | None = None
    """The ImageNet classes that were scored, if the model's head lacks the others.

    Such figures do not compare with those over all classes. Labels are still positions among all 1,000.
    """
    variant: str | None = None
    """Which of ImageNetV2's test sets ran; absent when nothing named it."""
    generated: bool | None = None
    """True for files that `data corrupt` made. Their figures do not compare with the released set's."""
    perturbation: Perturbation | None = None
    plugin: PluginRecord | None = None
    plugin_metrics: dict[str, MetricRecord] | None = None
    no_speedups: bool | None = None
    """True if --no-speedups ran the model exactly as it was given."""
    audit: Audit | None = None
    """Absent if the untouched model computed every row."""
    decoder: str | None = None
    """Absent when the pixels are Pillow's, as they are in every new run."""
    exif: Exif | None = None
    """What was done about the EXIF orientation of an own set. If it is absent, that was ignored."""
    bit_depth: int | None = None
    """What --bit-depth said of an own set."""
    sample: Sample | None = None
    subset: Subset | None = None
    selection: Selection | None = None
    """What --corruptions and --severities chose. Coverage is then judged against that choice."""
    grouping: Grouping | None = None
    run_with: CleanReference | None = None
    """For a shift, the clean rows that were in the folder when it ran. It is held against no others."""
    assumptions: list[str] | None = None
    """A sentence for each fact about the data that was not stated, giving what was assumed."""
    data_warnings: list[str] | None = None
    """What was found wrong with the data when it was listed."""
    notices: list[Notice] | None = None
    """Everything that was noticed, each with its kind. The header of rows has only those of the listing."""
    accepted: list[str] | None = None
    """The kinds of doubt that --accept named."""
    left_out: list[LeftOut] | None = None
    skipped: list[SkippedImage] = []
    data_checksum: str = ""
    """A hash of the scored files' bytes and labels, in row order. Copies of one data set share it."""

    @property
    def is_non_standard(self) -> bool:
        """Whether it departs from a published protocol. The user's own sets have none to depart from."""
        return not (self.standard or self.classes)

    @property
    def has_other_pixels(self) -> bool:
        """Whether the listing found the images to be an altered copy of the official ones."""
        return any(OTHER_PIXELS in text for text in texts(self.notices or (), "warning"))


class BenchmarkResult(BenchmarkSetup):
    """One benchmark's figures and warnings, together with the setup that produced them."""

    coverage: Coverage
    images: int
    """Distinct source images."""
    headline_checksum: str | None = None
    """As data_checksum, without the extra corruptions. Absent when none of them ran."""
    metrics: dict[str, MetricValue]
    """Empty when coverage is incomplete."""
    counts: dict[str, int] | None = None
    """The numbers of images behind the metrics that do not use them all."""
    withheld: dict[str, str] | None = None
    """Why a metric has no figure here, by the metric's name. This puts no other figure in doubt."""
    normaliser: str | None = None
    """The model whose errors divide CE and mCE."""
    clean: CleanReference | None = None
    groups: dict[str, Breakdown] = {}
    corruptions: dict[str, Breakdown] = {}
    by_group: list[GroupResult] | None = None
    """The figures of each group of --group-by that has rows."""
    conditions: list[ConditionResult]
    missing: list[ConditionRecord] = []
    """Conditions that the metrics need and the data lacks."""
    warnings: list[str] = []
    doubts: list[str] | None = None
    """The warnings that mean that a figure may be wrong."""

    def __repr_args__(self) -> list[tuple[str, object]]:
        # Hundreds of conditions would flood a notebook.
        values = {key: round(figure.value, 2) for key, figure in self.metrics.items()}
        return [("coverage", self.coverage), ("images", self.images), ("metrics", values)]
