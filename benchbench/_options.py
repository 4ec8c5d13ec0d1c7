"""Every option is declared here, once. The command line and the Python API fill the same dataclasses.

The string under each field is its text in --help. After a change, run `python -m tools.generate`, which
writes the reference and the keywords that editors complete.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from cyclopts import Group, Parameter
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, ValidationError
from pydantic.dataclasses import dataclass

from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import DoubtKind
from benchbench._core.precision import Arithmetic, Precision
from benchbench._core.sizes import Size, size_of
from benchbench._core.text import composed, loosely, suggestion

Interpolation = Literal["bilinear", "bicubic", "nearest", "box", "hamming", "lanczos"]
Weights = Literal["raw", "ema"]
Exif = Literal["apply", "ignore"]
Channels = Literal["rgb", "bgr", "grey"]
Norm = Literal["linf", "l2"]
ProbeKind = Literal["knn", "linear"]
AttackName = Literal["apgd-ce", "apgd-t", "fab-t", "square"]
Reset = Literal["condition", "never"]
Numbering = Literal["index", "index+1", "devkit", "devkit-1", "subset", "subset+1", "name"]

MAX_SIDE = 4096

PREPROCESS_PATTERN = r"standard|native|squash|none|(crop|squash):(1(\.0*)?|0?\.[1-9]\d*)"


def arithmetic_of(precision: Precision) -> Arithmetic:
    """Return the precision whose predictions this one gives. Runs that agree in it stand side by side."""
    return "fp32" if precision in ("auto", "fp16-checked") else precision


def preprocess_of(share: float, *, squash: bool) -> str:
    """Return the --preprocess that resizes an image, and then keeps this central share of each side."""
    text = f"{'squash' if squash else 'crop'}:{float(share)!r}".removesuffix(".0")
    return "squash" if text == "squash:1" else text


def _preprocess(value: str) -> str:
    if not re.fullmatch(PREPROCESS_PATTERN, value):
        raise ValueError(
            "give standard, native, squash or none, or the share that a centre crop keeps, from 0.1 to 1, "
            "as in crop:0.95 or squash:0.9"
        )
    kind, _, share = value.partition(":")
    return preprocess_of(float(share), squash=kind == "squash") if share else value


Preprocess = Annotated[Literal["standard", "native", "squash", "none"] | str, AfterValidator(_preprocess)]


# These are the sections of --help, in the order shown.
RULES = Group("Rules and reports", sort_key=0)
MOST_USED = Group("Most used", sort_key=1)
DATA = Group("Data", sort_key=2)
MODEL = Group("Model", sort_key=3)
TRAINING = Group("Training", sort_key=4)
LABELS = Group("Labels and classes", sort_key=5)
RUNNING = Group("Running", sort_key=6)
SETTINGS = Group("Benchmark settings", sort_key=7)
_FIRST = Parameter(group=MOST_USED)


@dataclasses.dataclass(frozen=True)
class Takes:
    """The type of a keyword in Python, where it cannot be told from the type of the parsed value."""

    annotation: str


def flags(*names: str, group: Group) -> Parameter:
    """Return the annotation that turns an option class's fields into a command's flags.

    With `names`, the command takes only those fields, and the others keep their defaults.
    """
    # cyclopts tries the pattern on the command's own parameter too, so its name must end in "options".
    return Parameter(name="*", group=group, parse=f"options$|^({'|'.join(names)})$" if names else None)


def flags_except(options: type, *names: str, group: Group) -> Parameter:
    """Return the annotation of `flags` for all the fields of an option class but these."""
    return flags(*(name for name in field_names(options) if name not in names), group=group)


def typed_values(typed: Collection[str], *groups: object) -> dict[str, Any]:
    """Return the values of the flags that the user typed. Of two groups with one name, the later counts."""
    return {name: value for group in groups if group for name, value in vars(group).items() if name in typed}


def split_commas(value: Any) -> Any:
    """Return "a,b", or a list of such strings, as a list of words. Other values pass through."""
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return [part.strip() for item in value for part in item.strip("[]() ").split(",") if part.strip()]
    return value


def _three_channels(value: Any) -> Any:
    value = split_commas(value.tolist() if hasattr(value, "tolist") else value)
    value = [value] if isinstance(value, int | float) else value
    if not isinstance(value, list | tuple) or len(value) not in (1, 3):
        raise ValueError("give three numbers, as r,g,b, or one for all channels")
    return tuple(value) * (3 // len(value))


def _size(value: Any) -> Size:
    parts = value if isinstance(value, list | tuple) else [value]
    found = re.fullmatch(r"(\d+)(?:\s*[x,]\s*(\d+))?", "x".join(map(str, parts)).strip("[]() ").lower())
    if not found:
        raise ValueError("give a square's side, such as 224, or the height and width, such as 128x256")
    height, width = int(found[1]), int(found[2] or found[1])
    if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
        raise ValueError(f"each side must be from 1 to {MAX_SIDE} pixels")
    return size_of(height, width)


def _unit_scale(value: tuple[float, float, float]) -> tuple[float, float, float]:
    if not all(0 <= channel <= 1 for channel in value):
        raise ValueError("pixels are on a 0..1 scale here, so divide 0..255 values by 255")
    return value


def _no_zero(value: tuple[float, float, float]) -> tuple[float, float, float]:
    if 0 in value:
        raise ValueError("pixels are divided by it, so it cannot be 0; 1,1,1 leaves them unscaled")
    return value


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return a user's path with a leading ~ expanded, which a shell does not do in NAME=~/data.

    Path.expanduser is not used, because it raises on a file named ~old.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _path_option(value: Any) -> Any:
    if value == "":
        raise ValueError("the path is empty")
    return user_path(value) if isinstance(value, str | os.PathLike) else value


@dataclasses.dataclass(frozen=True, eq=False)
class InMemory:
    """A data set that is a Python object, such as a torch Dataset."""

    dataset: Any


def _is_data_set(value: Any) -> bool:
    """Return whether a value holds images itself, and is no path or list of NAME=PATH."""
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], str | os.PathLike)
    return not isinstance(value, str | bytes | os.PathLike) and (
        isinstance(value, Iterable) or hasattr(value, "__getitem__")
    )


def _data_source(value: Any) -> Path | InMemory:
    if isinstance(value, InMemory) or _is_data_set(value):
        return value if isinstance(value, InMemory) else InMemory(value)
    if not isinstance(value, str | os.PathLike):
        raise ValueError("give a path, or in Python a Dataset or DataLoader that has images")
    return _path_option(value)  # type: ignore[no-any-return]


def _with_custom_name(value: Any) -> Any:
    """Take a bare Dataset as the custom set."""
    # A DatasetDict is a mapping too, but of splits.
    is_named = (isinstance(value, Mapping) and not hasattr(value, "column_names")) or (
        isinstance(value, tuple)
        and all(isinstance(item, tuple) and isinstance(item[0], str) for item in value)
    )
    return {"custom": value} if not is_named and _is_data_set(value) else value


def _classes(value: Any) -> Any:
    """Return the path of a class list, or the names themselves if Python or a config file lists them."""
    if isinstance(value, Mapping | Set) or not isinstance(value, Iterable | os.PathLike):
        raise ValueError("give a file, or a list of the class names in the model's output order")
    given = [value] if isinstance(value, str | os.PathLike) else list(value)
    if len(given) == 1:
        return _path_option(given[0])
    names = tuple(composed(str(name)) for name in given)
    if len(names) < 2 or not all(names) or len(set(names)) < len(names):
        raise ValueError("list two or more classes, each with a name of its own")
    return names


def _not_empty(value: tuple[Any, ...]) -> tuple[Any, ...]:
    if not value:
        raise ValueError("name one or more, or leave it out")
    return value


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


# Such a name is also a file name, and the text before the first dot of a rule.
OWN_NAME = re.compile(r"[^\W_][\w-]{0,99}")


def _own_name(name: str) -> str:
    if not OWN_NAME.fullmatch(name):
        raise ValueError("a name has only letters, digits, hyphens and underscores, as in site-2")
    return name


UserFunction = Callable[..., Any] | tuple[Path, str]
"""A function itself, or its file and its name."""


def _user_function(value: Any) -> UserFunction:
    if callable(value) or isinstance(value, tuple):
        return value  # type: ignore[no-any-return]
    file, _, name = str(value).rpartition(":")
    if not (file.lower().endswith(".py") and name.isidentifier()):
        raise ValueError("give a file and a function in it, as in camera.py:vignette")
    return user_path(file), name


def _one_function(value: Any) -> UserFunction | None:
    if isinstance(value, list):
        if len(value) != 1:
            raise ValueError("give one transform, such as a Compose of these steps")
        value = value[0]
    return None if value is None else _user_function(value)


def _method(value: Any) -> str | UserFunction | Literal[False]:
    """Return False for none, because None would leave the settings file's method in force."""
    value = value[-1] if isinstance(value, list) and value else value
    if not isinstance(value, str) or ":" in value:
        return False if value is False else _user_function(value)
    if (name := value.strip().lower()) not in ("norm", "tent", "eata", "sar", "none"):
        raise ValueError("give norm, tent, eata, sar or none, or a function, as in method.py:adapt")
    return False if name == "none" else name


def _by_set(example: str) -> BeforeValidator:
    def pairs(value: Any) -> Any:
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, tuple) and all(isinstance(item, tuple) for item in value):
            return value  # As dataclasses.replace hands it back.
        named: dict[str, str] = {}
        for item in value if isinstance(value, list | tuple) else [value]:
            name, separator, text = (part.strip() for part in str(item).partition("="))
            if not (name and separator):
                raise ValueError(f"give it a name, as in {example}")
            if named.setdefault(name, text) != text:
                raise ValueError(f"{name} is given twice")
        return list(named.items())

    return BeforeValidator(pairs)


_PerChannel = Annotated[
    tuple[FiniteFloat, FiniteFloat, FiniteFloat],
    BeforeValidator(_three_channels),
    AfterValidator(_unit_scale),
]
_SOME = AfterValidator(_not_empty)
_COMMAS = BeforeValidator(lambda value: [value] if isinstance(value, int) else split_commas(value))
UserPath = Annotated[Path, BeforeValidator(_path_option)]
_Classes = Annotated[Path | tuple[str, ...], BeforeValidator(_classes)]
_Source = Annotated[Any, BeforeValidator(_data_source)]
_Device = Annotated[str, BeforeValidator(str), Takes("str | torch.device")]
_Function = Takes("Callable[..., Any] | str")
_Method = Annotated[Any, BeforeValidator(lambda value: value if value is None else _method(value)), _Function]
_Name = Annotated[str, BeforeValidator(str), Field(min_length=1), Takes("str | int")]
_NamedSources = Annotated[
    tuple[tuple[str, _Source], ...],
    _by_set("imagenet-c=PATH, or custom=PATH for your own classes"),
    BeforeValidator(_with_custom_name),
    # A Dataset needs no base class.
    Takes("Any"),
]
_OwnName = Annotated[str, AfterValidator(_own_name)]
_Shifts = Annotated[tuple[tuple[_OwnName, _Source], ...], _by_set("night=photos/night")]
_Perturbations = Annotated[
    tuple[tuple[_OwnName, Annotated[Any, BeforeValidator(_user_function), _Function]], ...],
    _by_set("vignette=camera.py:vignette"),
]
_NamedNumberings = Annotated[tuple[tuple[str, Numbering], ...], _by_set("imagenet-r=subset")]
_NamedSubsets = Annotated[
    tuple[tuple[Literal["robustbench"], UserPath], ...], _by_set("robustbench=imagenet_test_image_ids.txt")
]


def as_typed(metavar: str) -> Parameter:
    """Hand the command line's words to the validators above, so that both interfaces parse alike."""
    return Parameter(
        converter=lambda _, tokens: [token.value for token in tokens],
        n_tokens=1,
        accepts_keys=False,
        metavar=metavar,
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to load a model and how to preprocess its input."""

    arch: Annotated[str | None, _FIRST] = None
    """Load a state dict into this timm name, torchvision:NAME or file.py:function. Default: identified."""

    weights: Weights | None = None
    """Run the raw or the EMA weights, where a checkpoint has both. Default: raw."""

    entry: str | None = None
    """Run the weights under this key or prefix, where a checkpoint has several networks."""

    output: _Name | None = None
    """Score this output, by its name or position, where a model has several. Default: the logits."""

    head_classes: UserPath | None = None
    """Read the class of each output from a file, for a head that is not in the benchmark's order."""

    probe: ProbeKind | None = None
    """Score a backbone through a head fitted on clean training images. A model's own head is set aside."""

    probe_data: Annotated[Annotated[_Source, Takes("Any")] | None, as_typed("PATH")] = None
    """Fit the probe on these images, or on their train split. Default: the clean set's train split."""

    probe_k: Annotated[int | None, Field(gt=0, le=4096)] = None
    """Let this many neighbours vote in the knn probe. Default: 20."""

    mean: Annotated[_PerChannel | None, as_typed("R,G,B"), _FIRST] = None
    """Subtract this mean from 0..1 pixels. Default: the model's, else ImageNet's."""

    std: Annotated[Annotated[_PerChannel, AfterValidator(_no_zero)] | None, as_typed("R,G,B"), _FIRST] = None
    """Divide pixels by this standard deviation. Default: the model's, else ImageNet's."""

    channels: Channels | None = None
    """Feed RGB, BGR or one grey channel. --mean and --std stay in RGB order. Default: tested."""

    interpolation: Interpolation | None = None
    """Resize images with this filter. Default: the model's, else bilinear."""

    input_size: Annotated[Annotated[Size, BeforeValidator(_size)] | None, as_typed("SIDE|HxW"), _FIRST] = None
    """Feed images of this size, such as 224 or 128x256. Default: the model's, else the benchmark's."""

    name: Annotated[str | None, Field(min_length=1)] = None
    """Call the model this in results. Default: its timm or file name."""

    trained_on: Annotated[tuple[str, ...] | None, BeforeValidator(split_commas), as_typed("A,B")] = None
    """Tell the leaderboard what noise and augmentations it trained on, such as speckle,augmix or none."""

    strict: bool = False
    """Stop instead of making an assumption."""

    trust: bool = False
    """Let the checkpoint run code, as TorchScript, .pt2 and pickled modules do."""

    def __post_init__(self) -> None:
        if self.probe_data is not None and not self.probe:
            raise BenchbenchError(
                f"{option('probe_data')} is for a probe. Add {option('probe', 'knn')} or linear."
            )
        if self.probe_k and self.probe != "knn":
            raise BenchbenchError(f"{option('probe_k')} is for {option('probe', 'knn')}. Leave it out.")
        if self.probe and self.head_classes:
            raise BenchbenchError(
                f"{option('probe')} sets the model's own head aside. Leave {option('head_classes')} out."
            )

    @property
    def inherited(self) -> Mapping[str, Any]:
        """The preprocessing that holds where neither the model nor a flag states any. A gate has some."""
        return {}


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """How images and their labels are read, in every command that reads a data set."""

    labels: Annotated[UserPath | None, Parameter(group=LABELS)] = None
    """Read the labels of images outside class folders from a list, Kaggle's CSV or ImageNet's devkit."""

    classes: Annotated[_Classes | None, as_typed("FILE"), Parameter(group=LABELS)] = None
    """Read the custom set's classes from a file, in the model's output order. Default: sorted folders."""

    numbering: Annotated[_NamedNumberings | None, as_typed("NAME=KIND"), Parameter(group=LABELS)] = None
    """Say what a set's label numbers mean: index, index+1, devkit, devkit-1, subset, subset+1 or name."""

    label_column: Annotated[str | None, Field(min_length=1), Parameter(group=LABELS)] = None
    """Take the labels from this column of a table. Default: the one that is named or filled like labels."""

    exif: Exif | None = None
    """Turn your own sets' images upright by their EXIF data, or not. Default: apply."""

    bit_depth: Annotated[int | None, Field(ge=8, le=16)] = None
    """Scale your own 16-bit files from this many bits, such as 12. Default: what they state, else 16."""

    accept: Annotated[tuple[DoubtKind, ...], _COMMAS, as_typed("KIND"), Parameter(group=RUNNING)] = ()
    """Go on despite this kind of doubt, which the error names. The result and its reports record it."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadingOptions):
    """Where the data sets are, and which of their images to score."""

    data: Annotated[_NamedSources | None, as_typed("NAME=PATH"), _FIRST] = None
    """Say where a data set is: a folder, archive, Parquet file, saved Dataset or hf:owner/name."""

    shifts: Annotated[_Shifts | None, as_typed("NAME=PATH"), Parameter(name="--shift"), _FIRST] = None
    """Add a test set with the clean set's classes, and report its retention and gap. Repeat for more."""

    perturbations: Annotated[
        _Perturbations | None, as_typed("NAME=FILE.py:FUNCTION"), Parameter(name="--perturbation")
    ] = None
    """Apply function(image, severity) to the clean images, at severities 1 to 5. Repeat for more."""

    data_root: Annotated[UserPath | None, _FIRST] = None
    """Look for data sets in this folder, under their usual names. Default: $BENCHBENCH_DATA."""

    benchmarks: Annotated[tuple[str, ...] | None, _COMMAS, as_typed("A,B"), _FIRST] = None
    """Run these data sets, and benchmarks computed from them, such as pgd. Default: every set found."""

    split: _Name | None = None
    """Score this split of your own sets, by its name or its value in a table. Default: the held-out one."""

    group_by: Annotated[Annotated[tuple[str, ...], _SOME] | None, _COMMAS, as_typed("COLUMN")] = None
    """Cross the classes with these columns of a table, for worst_group. imagenet-x gives error ratios."""

    plugin: Annotated[tuple[UserPath, ...], BeforeValidator(_one_or_more), as_typed("FILE.py")] = ()
    """Load benchmarks and metrics from this Python file. Repeat for more."""

    corruptions: Annotated[Annotated[tuple[str, ...], _SOME] | None, _COMMAS, as_typed("A,B")] = None
    """Run only these corruptions, such as fog,motion_blur. The result then has no mCE."""

    severities: Annotated[Annotated[tuple[int, ...], _SOME] | None, _COMMAS, as_typed("1,3")] = None
    """Run only these severities of each corruption and perturbation. The result then has no mCE."""

    quick: Annotated[bool, _FIRST] = False
    """Take each source image under one condition only. That is 1/75 of ImageNet-C."""

    sample: Annotated[int | None, Field(gt=0, le=10**12)] = None
    """Spend this many forward passes on each benchmark, balanced over conditions and classes."""

    subset: Annotated[_NamedSubsets | None, as_typed("robustbench=FILE")] = None
    """Take only the val images on RobustBench's list, and normalise mCE as RobustBench does."""

    preprocess: Annotated[Preprocess | None, Parameter(metavar="HOW"), _FIRST] = None
    """Resize by standard, native, squash, none or crop:SHARE. Default: the model's way on your own sets."""

    transform: Annotated[
        Annotated[Any, BeforeValidator(_one_function), _Function] | None, as_typed("FILE.py:FUNCTION")
    ] = None
    """Preprocess each PIL image with your own validation transform. A final Normalize gives mean and std."""

    skip_unreadable: bool = False
    """Report each image that cannot be read and go on, instead of stopping."""

    def __post_init__(self) -> None:
        if self.quick and self.sample:
            raise BenchbenchError(
                f"{option('quick', True)} and {option('sample')} both set the number of passes. Keep one."
            )
        if self.transform is not None and self.preprocess not in (None, "standard"):
            raise BenchbenchError(
                f"{option('transform')} and {option('preprocess')} both say how images are resized. Keep one."
            )

    @property
    def own_names(self) -> list[str]:
        """The names that the user gave to shifts and perturbations."""
        return [name for name, _ in (*(self.shifts or ()), *(self.perturbations or ()))]

    @property
    def other_benchmarks(self) -> tuple[str, ...] | None:
        """What --benchmarks names besides those."""
        own = set(map(loosely, self.own_names))
        return self.benchmarks and tuple(name for name in self.benchmarks if loosely(name) not in own)

    def running(self, named: tuple[tuple[str, Any], ...] | None) -> list[tuple[str, Any]]:
        """Return the shifts or perturbations to run: all, unless --benchmarks names some of either."""
        asked = set(map(loosely, self.benchmarks or ())) & set(map(loosely, self.own_names))
        return [(name, value) for name, value in named or () if not asked or loosely(name) in asked]


@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    """Where the work runs, in every command that uses torch."""

    device: Annotated[_Device, Parameter(group=RUNNING)] = "auto"
    """Run on this torch device, such as cpu or cuda:1. auto tries CUDA, then MPS, then the CPU."""

    workers: Annotated[int | None, Field(ge=0, le=256), Parameter(group=RUNNING)] = None
    """Read images with this many workers; 0 uses none. Default: one per core, up to 16."""

    quiet: Annotated[bool, Parameter(group=RUNNING)] = False
    """Show no progress. Warnings still appear."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(ComputeOptions):
    """Where an evaluation writes its results and how it runs."""

    out: Annotated[UserPath | None, Takes("StrPath | Literal[False]"), _FIRST] = None
    """Write the run to this folder; with several models, to folders in it. Default: reports/NAME-HASH."""

    overwrite: bool = False
    """Replace another model's run in the run folder, or a full result by a partial one."""

    gallery: bool = False
    """Also write gallery.html, with pictures of the failures. It holds images of the data sets."""

    devices: Annotated[int | None, Field(gt=0, le=1024)] = None
    """Spread the work over this many GPUs of this machine, or this many processes on a CPU."""

    precision: Precision = "auto"
    """Compute in this precision. fp16-checked reruns near ties in fp32; auto takes it where it is faster."""

    batch_size: Annotated[int | None, Field(gt=0, le=65536), _FIRST] = None
    """Put this many images in a batch, or fewer if memory runs out. Default: by the cores, or timed."""

    compile: bool = False
    """Run the model through torch.compile, which takes half a minute to start. Default: for long GPU runs."""

    no_speedups: bool = False
    """Run the model exactly as given: no other layout, folding, compiling, or fp16 unless it is asked for."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seed the choice of a sample, generated corruptions, Fourier noise, attacks and the order of --adapt."""

    adapt: Annotated[_Method | None, as_typed("METHOD")] = None
    """Adapt at test time by norm, tent, eata, sar or FILE.py:FUNCTION. The batch size is the paper's."""

    adapt_reset: Reset | None = None
    """Start adapting afresh for each condition, or never within a benchmark. Default: condition."""

    def __post_init__(self) -> None:
        if self.compile and self.no_speedups:
            raise BenchbenchError(
                f"{option('compile', True)} is a speed-up, and {option('no_speedups', True)} turns them all "
                "off. Keep one."
            )

    @property
    def arithmetic(self) -> Arithmetic:
        """The precision whose predictions the run gives."""
        return arithmetic_of(self.precision)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckOptions:
    """The rules of `check` and `gate`. They are validated together with those of a rules file."""

    tolerance: Annotated[float | None, Parameter(metavar="POINTS")] = None
    """Let each headline metric lose this many points against the baseline. Default: 0.5."""

    require: Annotated[tuple[str, ...], Parameter(metavar="RULE")] = ()
    """Require a limit, such as 'imagenet-c.mce<=55' or 'custom.top1[cat]>=80'. Repeat for more."""

    rules: Annotated[str | None, Takes("StrPath"), Parameter(metavar="FILE")] = None
    """Read these settings from a TOML file. Default: tool.benchbench.check in pyproject.toml."""

    benchmarks: Annotated[tuple[str, ...] | None, Parameter(metavar="A,B")] = None
    """Compare only these benchmarks with the baseline. Default: all that it has."""

    strict: bool = False
    """Fail a rule that holds only as measured, or on a doubt that only eval accepted."""

    accept: Annotated[tuple[DoubtKind, ...], as_typed("KIND")] = ()
    """Let a rule pass despite this kind of doubt, which its message names."""


@dataclass(frozen=True, kw_only=True)
class GalleryOptions:
    """Which failures a gallery shows, and how large it may be."""

    benchmarks: Annotated[Annotated[tuple[str, ...], _SOME] | None, _COMMAS, as_typed("A,B")] = None
    """Show only these benchmarks. Default: all that the run has."""

    corruptions: Annotated[Annotated[tuple[str, ...], _SOME] | None, _COMMAS, as_typed("A,B")] = None
    """Show only these corruptions, such as fog,motion_blur."""

    severities: Annotated[Annotated[tuple[int, ...], _SOME] | None, _COMMAS, as_typed("1,3")] = None
    """Show only these severities."""

    only_class: Annotated[tuple[str, ...] | None, as_typed("NAME")] = None
    """Show only the images of this class, by its name or wnid. Repeat for more."""

    changed: bool = False
    """With --baseline, show every answer that changed, and not only those that went from right to wrong."""

    max_mb: Annotated[int, Field(gt=0, le=500)] = 50
    """Keep the page within this many megabytes."""


Count = Annotated[int, Field(gt=0, le=10**9)]


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ReadingOptions, ComputeOptions):
    """The options of `benchbench train`. The hyperparameters are in the recipe."""

    data: UserPath | None = None
    """Train on this folder, archive or hf:owner/name. It holds a train split, and a val or test split."""

    val_data: UserPath | None = None
    """Validate on these images, if --data has no val or test split."""

    out: UserPath | None = None
    """Write last.pt, the metrics log and the plots to this folder."""

    set: Annotated[tuple[str, ...], as_typed("KEY=VALUE")] = ()
    """Change a key of the recipe, as in max_steps=100 or augment.mixup=0. Repeat for more."""

    overwrite: bool = False
    """Start again, replacing the training in --out."""


@dataclasses.dataclass(frozen=True)
class Options:
    """All the options of one evaluation."""

    model: ModelOptions
    data: DataOptions
    run: RunOptions
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The benchmarks' own settings that the user gave, by keyword, such as pgd_eps."""
    writes_files: bool = True
    """False for `out=False`, which keeps the run in memory."""
    gallery_options: GalleryOptions = dataclasses.field(default_factory=GalleryOptions)
    """What the page of --gallery holds. `eval` has no flags for it."""
    resizes_first: bool = False
    """Whether small images too are resized before they are perturbed, as a gate's baseline may record."""

    @property
    def accepted(self) -> list[str]:
        """The kinds of doubt that do not stop the run. --skip-unreadable names one, unless under --strict."""
        skips = self.data.skip_unreadable and not self.model.strict
        return sorted({*self.data.accept, *(["unreadable"] if skips else [])})


_Group = TypeVar("_Group", ModelOptions, DataOptions, RunOptions)


def field_names(group: type) -> list[str]:
    """Return the keywords of an option class."""
    return [field.name for field in dataclasses.fields(group)]


OPTION_NAMES = [name for group in (ModelOptions, DataOptions, RunOptions) for name in field_names(group)]


def reject_unknown(keywords: Mapping[str, Any], *groups: type, others: Iterable[str] = ()) -> None:
    """Raise if a keyword is neither a field of these option classes nor one of the others."""
    known = [*(name for group in groups for name in field_names(group)), *others]
    for name in keywords:
        if name not in known:
            hint = suggestion(name, known) or f" The options are {', '.join(known)}."
            raise BenchbenchError(f"There is no option '{name}'.{hint}")


def fill(group: type[_Group], keywords: Mapping[str, Any]) -> _Group:
    """Build one option class from the keywords that belong to it. None stands for the default."""
    try:
        return group(
            **{name: keywords[name] for name in field_names(group) if keywords.get(name) is not None}
        )
    except ValidationError as error:
        raise invalid_option(error) from None


def invalid_option(error: ValidationError, keyword: str = "") -> BenchbenchError:
    """Return pydantic's first complaint as an error that names the option and its value."""
    first = error.errors()[0]
    name = option(keyword or str(first["loc"][0]))
    given = first["input"]
    shown = " ".join(map(str, given)) if isinstance(given, list) else given
    return BenchbenchError(
        f"Bad value for {name} ({shown!s:.200}): {first['msg'].removeprefix('Value error, ')}."
    )
