"""The keywords of the public functions, for editors and type checkers.

`python -m tools.generate` writes this file from `_options.py` and the benchmarks' `Settings`. Do not edit it.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from benchbench._core.extras import LazyModule
from benchbench._core.notices import DoubtKind

if TYPE_CHECKING:
    import torch
else:
    torch = LazyModule("torch")

StrPath = str | os.PathLike[str]


class ModelKeywords(TypedDict, total=False):
    """The keywords of `load_model`."""

    arch: str | None
    """Load a state dict into this timm name, torchvision:NAME or file.py:function. Default: identified."""
    weights: Literal["raw", "ema"] | None
    """Run the raw or the EMA weights, where a checkpoint has both. Default: raw."""
    entry: str | None
    """Run the weights under this key or prefix, where a checkpoint has several networks."""
    output: str | int | None
    """Score this output, by its name or position, where a model has several. Default: the logits."""
    head_classes: StrPath | None
    """Read the class of each output from a file, for a head that is not in the benchmark's order."""
    probe: Literal["knn", "linear"] | None
    """Score a backbone through a head fitted on clean training images. A model's own head is set aside."""
    probe_data: Any
    """Fit the probe on these images, or on their train split. Default: the clean set's train split."""
    probe_k: int | None
    """Let this many neighbours vote in the knn probe. Default: 20."""
    mean: Sequence[float] | float | str | None
    """Subtract this mean from 0..1 pixels. Default: the model's, else ImageNet's."""
    std: Sequence[float] | float | str | None
    """Divide pixels by this standard deviation. Default: the model's, else ImageNet's."""
    channels: Literal["rgb", "bgr", "grey"] | None
    """Feed RGB, BGR or one grey channel. --mean and --std stay in RGB order. Default: tested."""
    interpolation: Literal["bilinear", "bicubic", "nearest", "box", "hamming", "lanczos"] | None
    """Resize images with this filter. Default: the model's, else bilinear."""
    input_size: int | Sequence[int] | str | None
    """Feed images of this size, such as 224 or 128x256. Default: the model's, else the benchmark's."""
    name: str | None
    """Call the model this in results. Default: its timm or file name."""
    trained_on: Sequence[str] | str | None
    """Tell the leaderboard what noise and augmentations it trained on, such as speckle,augmix or none."""
    strict: bool | None
    """Stop instead of making an assumption."""
    trust: bool | None
    """Let the checkpoint run code, as TorchScript, .pt2 and pickled modules do."""


class CheckKeywords(TypedDict, total=False):
    """The keywords of `check`."""

    tolerance: float | None
    """Let each headline metric lose this many points against the baseline. Default: 0.5."""
    require: Sequence[str] | str | None
    """Require a limit, such as 'imagenet-c.mce<=55' or 'custom.top1[cat]>=80'. Repeat for more."""
    rules: StrPath | None
    """Read these settings from a TOML file. Default: tool.benchbench.check in pyproject.toml."""
    benchmarks: Sequence[str] | str | None
    """Compare only these benchmarks with the baseline. Default: all that it has."""
    strict: bool | None
    """Fail a rule that holds only as measured, or on a doubt that only eval accepted."""
    accept: Sequence[DoubtKind] | DoubtKind | str | None
    """Let a rule pass despite this kind of doubt, which its message names."""


class _RunKeywords(ModelKeywords, total=False):
    """The keywords of both `evaluate` and `gate`."""

    labels: StrPath | None
    """Read the labels of images outside class folders from a list, Kaggle's CSV or ImageNet's devkit."""
    classes: StrPath | Sequence[str] | None
    """Read the custom set's classes from a file, in the model's output order. Default: sorted folders."""
    numbering: (
        Mapping[str, Literal["index", "index+1", "devkit", "devkit-1", "subset", "subset+1", "name"]]
        | Sequence[str]
        | str
        | None
    )
    """Say what a set's label numbers mean: index, index+1, devkit, devkit-1, subset, subset+1 or name."""
    label_column: str | None
    """Take the labels from this column of a table. Default: the one that is named or filled like labels."""
    exif: Literal["apply", "ignore"] | None
    """Turn your own sets' images upright by their EXIF data, or not. Default: apply."""
    bit_depth: int | None
    """Scale your own 16-bit files from this many bits, such as 12. Default: what they state, else 16."""
    shifts: Mapping[str, Any] | Sequence[str] | str | None
    """Add a test set with the clean set's classes, and report its retention and gap. Repeat for more."""
    perturbations: Mapping[str, Callable[..., Any] | str] | Sequence[str] | str | None
    """Apply function(image, severity) to the clean images, at severities 1 to 5. Repeat for more."""
    data_root: StrPath | None
    """Look for data sets in this folder, under their usual names. Default: $BENCHBENCH_DATA."""
    split: str | int | None
    """Score this split of your own sets, by its name or its value in a table. Default: the held-out one."""
    group_by: Sequence[str] | str | None
    """Cross the classes with these columns of a table, for worst_group. imagenet-x gives error ratios."""
    plugin: Sequence[StrPath] | StrPath | None
    """Load benchmarks and metrics from this Python file. Repeat for more."""
    corruptions: Sequence[str] | str | None
    """Run only these corruptions, such as fog,motion_blur. The result then has no mCE."""
    severities: Sequence[int] | int | str | None
    """Run only these severities of each corruption and perturbation. The result then has no mCE."""
    subset: Mapping[str, StrPath] | Sequence[str] | str | None
    """Take only the val images on RobustBench's list, and normalise mCE as RobustBench does."""
    preprocess: Literal["standard", "native", "squash", "none"] | str | None
    """Resize by standard, native, squash, none or crop:SHARE. Default: the model's way on your own sets."""
    transform: Callable[..., Any] | str | None
    """Preprocess each PIL image with your own validation transform. A final Normalize gives mean and std."""
    device: "str | torch.device | None"
    """Run on this torch device, such as cpu or cuda:1. auto tries CUDA, then MPS, then the CPU."""
    workers: int | None
    """Read images with this many workers; 0 uses none. Default: one per core, up to 16."""
    quiet: bool | None
    """Show no progress. Warnings still appear."""
    out: StrPath | Literal[False] | None
    """Write the run to this folder; with several models, to folders in it. Default: reports/NAME-HASH."""
    overwrite: bool | None
    """Replace another model's run in the run folder, or a full result by a partial one."""
    precision: Literal["auto", "fp16-checked", "fp32", "tf32", "bf16", "fp16"] | None
    """Compute in this precision. fp16-checked reruns near ties in fp32; auto takes it where it is faster."""
    batch_size: int | None
    """Put this many images in a batch, or fewer if memory runs out. Default: by the cores, or timed."""
    compile: bool | None
    """Run the model through torch.compile, which takes half a minute to start. Default: for long GPU runs."""
    no_speedups: bool | None
    """Run the model exactly as given: no other layout, folding, compiling, or fp16 unless it is asked for."""
    seed: int | None
    """Seed the choice of a sample, generated corruptions, Fourier noise, attacks and the order of --adapt."""
    adapt: Callable[..., Any] | str | None
    """Adapt at test time by norm, tent, eata, sar or FILE.py:FUNCTION. The batch size is the paper's."""
    adapt_reset: Literal["condition", "never"] | None
    """Start adapting afresh for each condition, or never within a benchmark. Default: condition."""
    reference: StrPath | None
    """Run whose errors divide CE and mCE in the corruptions benchmark. Default: AlexNet's."""
    fourier_grid: int | Literal["all"] | str | None
    """Cells on each side of the heatmap, or all. Default: 15; all within a window or up to 32 px."""
    fourier_window: int | None
    """Map only the central N x N frequencies. Default: the whole spectrum."""
    fourier_eps: float | None
    """L2 norm of the noise in each channel. Default: 15.7 at 224 px, 4.0 at 32 px."""
    fourier_images: int | None
    """Most images for the heatmap. Default: 1,000."""
    low_pass_radii: Sequence[float] | float | str | None
    """Radii to keep, in cycles per image. Default: 20 to 60 in steps of 5 at 224 px."""
    low_pass_images: int | None
    """Most images for the low-pass curve. Default: 5,000."""
    pgd_eps: Sequence[float | str] | float | str | None
    """Bounds on the change of 0..1 pixels. Default: 4/255, or 8/255 up to 64 px; for l2, 3 or 0.5."""
    pgd_norm: Literal["linf", "l2"] | None
    """Norm that eps bounds: linf or l2. Default: linf."""
    pgd_steps: int | None
    """Gradient steps. Default: 10."""
    pgd_step_size: float | str | None
    """Length of each step. Default: 2.5 x eps / steps."""
    pgd_images: int | None
    """Most images for PGD. Default: all."""
    autoattack_eps: Sequence[float | str] | float | str | None
    """Bounds on the change of 0..1 pixels, with the same default as --pgd-eps."""
    autoattack_norm: Literal["linf", "l2"] | None
    """Norm that eps bounds: linf or l2. Default: linf."""
    autoattack_attacks: (
        Sequence[Literal["apgd-ce", "apgd-t", "fab-t", "square"]]
        | Literal["apgd-ce", "apgd-t", "fab-t", "square"]
        | str
        | None
    )
    """Some of apgd-ce, apgd-t, fab-t and square, for a custom version. Default: all four."""
    autoattack_queries: int | None
    """Queries that Square may spend, for a custom version. Default: 5,000."""
    autoattack_images: int | None
    """Most images for AutoAttack. Default: all."""
    lipschitz_eps: float | str | None
    """L-infinity radius to search. Default: 0.005, or 0.031 up to 64 px."""
    lipschitz_steps: int | None
    """Gradient steps. Default: 10."""
    lipschitz_step_size: float | str | None
    """Length of each step. Default: 0.003."""
    lipschitz_images: int | None
    """Most images for the Lipschitz constant. Default: all."""


class EvaluateKeywords(_RunKeywords, total=False):
    """The keywords of `evaluate`."""

    accept: Sequence[DoubtKind] | DoubtKind | str | None
    """Go on despite this kind of doubt, which the error names. The result and its reports record it."""
    benchmarks: Sequence[str] | str | None
    """Run these data sets, and benchmarks computed from them, such as pgd. Default: every set found."""
    quick: bool | None
    """Take each source image under one condition only. That is 1/75 of ImageNet-C."""
    sample: int | None
    """Spend this many forward passes on each benchmark, balanced over conditions and classes."""
    skip_unreadable: bool | None
    """Report each image that cannot be read and go on, instead of stopping."""
    gallery: bool | None
    """Also write gallery.html, with pictures of the failures. It holds images of the data sets."""
    devices: int | None
    """Spread the work over this many GPUs of this machine, or this many processes on a CPU."""


class GateKeywords(_RunKeywords, CheckKeywords, total=False):
    """The keywords of `gate`."""
