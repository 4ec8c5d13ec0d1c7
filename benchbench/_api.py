"""The public functions. Each imports torch only if it needs it, and only when it is called."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, ParamSpec

from benchbench._check.verdict import Verdict
from benchbench._core.errors import BenchbenchError, explaining_os_errors, naming_keywords
from benchbench._core.exits import refusing_exit_0
from benchbench._core.extras import LazyModule
from benchbench._core.notices import DoubtKind, warn
from benchbench._core.precision import Precision
from benchbench._options import (
    AttackName,
    Channels,
    DataOptions,
    Exif,
    Interpolation,
    ModelOptions,
    Norm,
    Numbering,
    Preprocess,
    Weights,
    fill,
    reject_unknown,
    user_path,
)
from benchbench._report.compare.comparison import Comparison
from benchbench._results.result import Result, read_result

if TYPE_CHECKING:
    import torch

    from benchbench._eval.config import Config
    from benchbench._models import loaded_model
else:
    torch, loaded_model = LazyModule("torch"), LazyModule("benchbench._models.loaded_model")

_Path = str | os.PathLike[str]
_Run = _Path | Result
# A Dataset needs no base class, and naming the usual ones here would import their libraries.
_Dataset = Any
_Data = _Path | _Dataset
_Parameters = ParamSpec("_Parameters")


def _noting_given(function: Callable[_Parameters, Result]) -> Callable[_Parameters, Result]:
    """Tell `evaluate` which keywords were given, since even a default value overrides the config file."""

    @wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Result:
        kwargs["_given"] = [name for name, value in kwargs.items() if value is not None]
        return function(*args, **kwargs)

    return wrapper


@naming_keywords
@refusing_exit_0()
@_noting_given
def evaluate(
    model: "_Path | torch.nn.Module",
    data: Mapping[str, _Data] | Sequence[str] | _Dataset | None = None,
    *,
    shifts: Mapping[str, _Data] | Sequence[str] | str | None = None,
    perturbations: "Mapping[str, Callable[[torch.Tensor, int], torch.Tensor] | str] | str | None" = None,
    config: _Path | None = None,
    data_root: _Path | None = None,
    benchmarks: Sequence[str] | str | None = None,
    plugin: _Path | Sequence[_Path] = (),
    corruptions: Sequence[str] | str | None = None,
    severities: Sequence[int] | int | str | None = None,
    quick: bool = False,
    sample: int | None = None,
    subset: Mapping[str, _Path] | str | None = None,
    preprocess: Preprocess | None = None,
    transform: Callable[..., Any] | str | None = None,
    exif: Exif | None = None,
    bit_depth: int | None = None,
    split: str | None = None,
    label_column: str | None = None,
    accept: Sequence[DoubtKind] | str = (),
    skip_unreadable: bool = False,
    labels: _Path | None = None,
    classes: _Path | Sequence[str] | None = None,
    numbering: Mapping[str, Numbering] | Sequence[str] | str | None = None,
    arch: str | None = None,
    weights: Weights | None = None,
    entry: str | None = None,
    output: str | int | None = None,
    head_classes: _Path | None = None,
    mean: Sequence[float] | float | str | None = None,
    std: Sequence[float] | float | str | None = None,
    channels: Channels | None = None,
    interpolation: Interpolation | None = None,
    input_size: int | tuple[int, int] | str | None = None,
    name: str | None = None,
    trained_on: Sequence[str] | str | None = None,
    strict: bool = False,
    trust: bool = False,
    out: _Path | Literal[False] | None = None,
    overwrite: bool = False,
    gallery: bool = False,
    device: "str | torch.device" = "auto",
    devices: int | None = None,
    precision: Precision = "auto",
    batch_size: int | None = None,
    compile: bool = False,
    no_speedups: bool = False,
    workers: int | None = None,
    seed: int = 0,
    quiet: bool = False,
    reference: _Path | None = None,
    fourier_grid: int | Literal["all"] | None = None,
    fourier_window: int | None = None,
    fourier_eps: float | None = None,
    fourier_images: int | None = None,
    low_pass_radii: Sequence[float] | str | None = None,
    low_pass_images: int | None = None,
    pgd_eps: Sequence[float | str] | float | str | None = None,
    pgd_norm: Norm | None = None,
    pgd_steps: int | None = None,
    pgd_step_size: float | str | None = None,
    pgd_images: int | None = None,
    autoattack_eps: Sequence[float | str] | float | str | None = None,
    autoattack_norm: Norm | None = None,
    autoattack_attacks: Sequence[AttackName] | str | None = None,
    autoattack_queries: int | None = None,
    autoattack_images: int | None = None,
    lipschitz_eps: float | str | None = None,
    lipschitz_steps: int | None = None,
    lipschitz_step_size: float | str | None = None,
    lipschitz_images: int | None = None,
    **settings: Any,
) -> Result:
    """Run the benchmarks on a model, write its run folder and return the result.

    Each keyword is the flag of `benchbench eval` with the same name. A list may also be given as the
    flag's text, such as "imagenet,pgd".

    Args:
        model: A module, which is left as it was found. Or a checkpoint file or folder, a timm name,
            "hf-hub:REPO", "torchvision:NAME" or "file.py:function".
        data: Where each data set is, such as {"imagenet-c": path}. A path is a folder, an archive, a
            Parquet file, a folder of `save_to_disk` or "hf:owner/name". A value may also be a map-style
            Dataset of (image, label), a DataLoader over one, or a `datasets.Dataset`. One of those alone
            stands for {"custom": it}.
        shifts: Further test sets with the clean set's classes, such as {"night": path}. Each becomes a
            benchmark of that name, with its retention and gap to the clean set.
        perturbations: Functions of an image and a severity from 1 to 5, such as {"vignette": function} or
            {"vignette": "camera.py:vignette"}. Each takes and returns a 3 x H x W float tensor in 0..1.
        config: A TOML file of these keywords, or a pyproject.toml with [tool.benchbench.eval]. A keyword that
            is given replaces the file's. Unlike the command, this function reads no file unless it is named.
        data_root: A folder that holds data sets under their usual names. Default: $BENCHBENCH_DATA.
        benchmarks: The benchmarks to run: data sets, and those computed from a clean set, such as "pgd".
            Default: every data set that is found.
        plugin: One or more Python files that register benchmarks or metrics, for this call only.
        corruptions: The only corruptions to run, such as ["fog", "motion_blur"]. The result has no mCE.
        severities: The only severities to run, of corruptions and perturbations. The result has no mCE.
        quick: Score each source image under one condition only. That is 1/75 of ImageNet-C.
        sample: The number of forward passes for each benchmark, balanced over conditions and classes.
        subset: {"robustbench": file} scores only the images on RobustBench's list, and normalises mCE as
            RobustBench does.
        preprocess: "standard" takes the benchmark's crop. "native" takes the model's own, where the images
            are not already cropped. "squash" resizes the whole image, and "none" leaves it as it is.
            "crop:0.95" keeps that share of the short side. Default: "standard" on official sets, and on your
            own what the model states, with images of its size left alone.
        transform: Your own validation transform of an RGB PIL image, or "file.py:function". A final
            torchvision `Normalize` is taken as the model's mean and std.
        exif: Whether to turn your own sets' images upright by their EXIF data. Default: "apply".
        bit_depth: How many bits your own 16-bit files use, such as 12. Default: what they state, else 16.
        split: The split of your own sets to score, by name or by its value in a table. Default: held-out.
        label_column: The column of a table that holds the labels.
        accept: The kinds of doubt to go on despite, as the error names them. The result records them.
        skip_unreadable: Record each image that cannot be read and go on, instead of stopping.
        labels: A list, Kaggle's CSV or ImageNet's devkit, for images that are not in class folders.
        classes: The custom set's classes in the model's output order, as a list or a file. Default: the
            sorted folders, or the data set's own list.
        numbering: What each set's label numbers mean, such as {"imagenet": "index+1"}.
        arch: The architecture of a state dict: a timm name, "torchvision:NAME" or "file.py:function".
            Default: identified from the checkpoint.
        weights: Which weights to run, where a checkpoint has both raw and EMA ones. Default: "raw".
        entry: The key or prefix of the weights to run, where a checkpoint has several networks.
        output: The name or position of the output to score, where a model has several.
        head_classes: A file that names the class of each output, for a head in another order.
        mean: The red, green and blue means to subtract from 0..1 pixels, or one for all. Default: the
            model's, else ImageNet's.
        std: The standard deviations to divide by. Default: the model's, else ImageNet's.
        channels: Whether the model takes RGB, BGR or one grey channel. `mean` and `std` stay in RGB order.
        interpolation: The filter for resizing. Default: the model's, else "bilinear".
        input_size: The side of a square input in pixels, or (height, width). Default: the model's.
        name: The model's name in results. Default: its timm or file name.
        trained_on: The noise and augmentations in its training, or "none". The leaderboard shows them.
        strict: Raise instead of making an assumption.
        trust: Let the checkpoint run code, as TorchScript, .pt2 and pickled modules do.
        out: The run folder. Default: reports/NAME-HASH. False writes nothing, and the result keeps its rows.
        overwrite: Replace another model's run in the run folder, or a full result by a partial one.
        gallery: Also write gallery.html, with pictures of the failures. It holds images of the data sets.
        device: The torch device to run on. "auto" tries CUDA, then MPS, then the CPU.
        devices: The number of GPUs, or of CPU processes, to spread the work over. `model` must then be a
            path or a name.
        precision: The arithmetic of the forward pass. "fp16-checked" gives fp32's predictions by rerunning
            near ties in fp32. "auto" takes it where that is faster, and otherwise "fp32".
        batch_size: Images per batch. It is halved if memory runs out. Default: by the number of cores, or on
            a GPU by timing.
        compile: Run the model through torch.compile, which takes half a minute or more to start. A long run
            on a GPU does so by itself.
        no_speedups: Run the model exactly as given: with no other layout, no folding, no compiling, and fp16
            only if `precision` asks for it.
        workers: The number of workers that read images. Default: one per core, up to 16.
        seed: The seed of the sample, the generated corruptions, the Fourier noise and the attacks.
        quiet: Show no progress. Warnings are still logged.
        reference: The run whose errors divide CE and mCE in the "corruptions" benchmark. Default:
            AlexNet's, for ImageNet.
        fourier_grid: The number of cells on each side of the Fourier heatmap. Default: 15, or "all" within
            a window or up to 32 px.
        fourier_window: Map only the central N x N frequencies. Default: the whole spectrum.
        fourier_eps: The L2 norm of the noise in each channel. Default: 15.7 at 224 px, 4.0 at 32 px.
        fourier_images: The maximum number of images for the heatmap. Default: 1,000.
        low_pass_radii: The radii to keep, in cycles per image. Default: 20 to 60 in steps of 5 at 224 px.
        low_pass_images: The maximum number of images for the low-pass curve. Default: 5,000.
        pgd_eps: One or more bounds on the change of 0..1 pixels, such as "4/255". Default: 4/255, or 8/255
            up to 64 px; for "l2", 3 or 0.5.
        pgd_norm: The norm that `pgd_eps` bounds. Default: "linf".
        pgd_steps: The number of gradient steps. Default: 10.
        pgd_step_size: The length of each step. Default: 2.5 x eps / steps.
        pgd_images: The maximum number of images for PGD. Default: all.
        autoattack_eps: AutoAttack's bounds, with the same default as `pgd_eps`.
        autoattack_norm: The norm that `autoattack_eps` bounds. Default: "linf".
        autoattack_attacks: The attacks of a custom version. Default: all four.
        autoattack_queries: The Square attack's budget, for a custom version. Default: 5,000.
        autoattack_images: The maximum number of images for AutoAttack. Default: all.
        lipschitz_eps: The L-infinity radius to search. Default: 0.005, or 0.031 up to 64 px.
        lipschitz_steps: The number of gradient steps. Default: 10.
        lipschitz_step_size: The length of each step. Default: 0.003.
        lipschitz_images: The maximum number of images for the Lipschitz constant. Default: all.
        **settings: The settings of plug-in benchmarks. An unknown keyword is an error.

    Raises:
        BenchbenchError: On bad input. The rows that were finished are kept, and the same call resumes.
    """
    keywords = _keywords(locals())
    from benchbench._benchmarks.plugins import using_plugins
    from benchbench._eval.config import Config, read_config
    from benchbench._eval.launch import evaluate_all, note_bad_options

    names = {*settings, *keywords["_given"], *([] if data is None else ["data"])} - {"_given", "config"}
    given, filed = {name: keywords[name] for name in names}, Config()
    with ExitStack() as plugins:
        try:
            filed = filed if config is None else read_config(user_path(config))
            plugins.enter_context(
                using_plugins(fill(DataOptions, {"plugin": plugin or filed.keywords.get("plugin")}).plugin)
            )
            options = filed.options(given)
        except BenchbenchError:
            note_bad_options(filed.keywords.get("out") if out is None else out)
            raise
        return evaluate_all([model], options)[0]


@naming_keywords
@refusing_exit_0()
def load_model(
    model: "_Path | torch.nn.Module",
    *,
    arch: str | None = None,
    weights: Weights | None = None,
    entry: str | None = None,
    output: str | int | None = None,
    head_classes: _Path | None = None,
    mean: Sequence[float] | float | str | None = None,
    std: Sequence[float] | float | str | None = None,
    channels: Channels | None = None,
    interpolation: Interpolation | None = None,
    input_size: int | tuple[int, int] | str | None = None,
    name: str | None = None,
    trained_on: Sequence[str] | str | None = None,
    strict: bool = False,
    trust: bool = False,
    **settings: Any,
) -> "loaded_model.Classifier":
    """Load a model as `evaluate` would, and return a module that takes RGB pixels in 0..1.

    Args:
        model: A module, a checkpoint file or folder, a timm name, "hf-hub:REPO", "torchvision:NAME" or
            "file.py:function".
        arch: The architecture of a state dict: a timm name, "torchvision:NAME" or "file.py:function".
            Default: identified from the checkpoint.
        weights: Which weights to run, where a checkpoint has both raw and EMA ones. Default: "raw".
        entry: The key or prefix of the weights to run, where a checkpoint has several networks.
        output: The name or position of the output to score, where a model has several.
        head_classes: A file that names the class of each output, for a head in another order.
        mean: The red, green and blue means to subtract from 0..1 pixels, or one for all. Default: the
            model's, else ImageNet's.
        std: The standard deviations to divide by. Default: the model's, else ImageNet's.
        channels: Whether the model takes RGB, BGR or one grey channel. `mean` and `std` stay in RGB order.
        interpolation: The filter for resizing. Default: the model's, else "bilinear".
        input_size: The side of a square input in pixels, or (height, width). Default: the model's.
        name: The model's name in results. Default: its timm or file name.
        trained_on: The noise and augmentations in its training, or "none". The leaderboard shows them.
        strict: Raise instead of making an assumption.
        trust: Let the checkpoint run code, as TorchScript, .pt2 and pickled modules do.
        **settings: Any other keyword is an error, which names the closest one above.

    Raises:
        BenchbenchError: If the model cannot be loaded.
    """
    keywords = _keywords(locals())
    from benchbench._models.load import load_classifier

    reject_unknown(keywords, ModelOptions)
    with explaining_os_errors():
        return load_classifier(model, fill(ModelOptions, keywords))


def _keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return all of a call's options by name, given the `locals()` at its start."""
    named = {key: value for key, value in arguments.items() if key not in ("model", "settings")}
    return {**named, **arguments["settings"]}


def create_model(
    name: str, overlap: int = 0, conv_ffn: bool = False, **timm_arguments: Any
) -> "torch.nn.Module":
    """Build a bare network as `timm.create_model` does, optionally with another patch embedding or FFN.

    Args:
        name: A timm name, or one that benchbench registers, such as pvt_v1_tiny or cvt_13.
        overlap: Pixels that the patch embedding of a DeiT, ViT or Swin sees on each side of its patch.
        conv_ffn: Whether each FFN of a DeiT, ViT, Swin or CvT gets a depthwise 3 x 3 convolution.
        **timm_arguments: Those of `timm.create_model`; `conv_ffn_experts` for the conditional convolution;
            `without_overlap` for PVTv2 and CvT; `without_conv_ffn` for PVTv2. Given stock weights by
            `pretrained` or `checkpoint_path`, added layers start so that the logits are unchanged.

    Raises:
        BenchbenchError: On an unknown name, bad arguments, or an option that the model does not take.
    """
    from benchbench import _architectures

    return _architectures.create_model(name, overlap, conv_ffn, **timm_arguments)


def load_result(path: _Path) -> Result:
    """Read a run folder, or its result.json. This needs neither torch nor the model.

    A run that was stored without ReaL top-1 or effective robustness gets them here. No file is changed.
    """
    from benchbench._metrics.added_metrics import with_added_metrics

    with explaining_os_errors():
        return with_added_metrics(read_result(user_path(path)), with_reasons=False)


@naming_keywords
def check(
    run: _Run,
    baseline: _Run | None = None,
    *,
    tolerance: float | None = None,
    require: str | Sequence[str] = (),
    rules: _Path | None = None,
    benchmarks: str | Sequence[str] | None = None,
    strict: bool = False,
    accept: Sequence[DoubtKind] | str = (),
) -> Verdict:
    """Check a run against limits and a baseline, and return a verdict that is true if it passed.

    This needs neither torch nor the models. Printing the verdict shows each rule's outcome.

    Args:
        run: A run folder, its result.json or a `Result`.
        baseline: The run that it must not fall behind.
        tolerance: The points that each headline metric may lose against the baseline. Default: 0.5.
        require: One or more limits, such as "imagenet-c.mce<=55".
        rules: A TOML file of these settings. Default: tool.benchbench.check in the nearest pyproject.toml.
        benchmarks: The benchmarks to compare with the baseline. Default: all.
        strict: Fail a rule that holds only as measured, or on a doubt that only `evaluate` accepted.
        accept: The kinds of doubt that a rule may pass despite, as its message names them.

    Raises:
        BenchbenchError: If a rule cannot be checked, for example because a benchmark is missing or the two
            runs scored different images.
    """
    from benchbench._check.judge import judge
    from benchbench._check.rules import RuleFiles

    with explaining_os_errors():
        result, files = _result_of(run), RuleFiles.read(None if rules is None else user_path(rules))
        gathered = files.with_options(
            result, tolerance=tolerance, require=require, benchmarks=benchmarks, strict=strict, accept=accept
        )
        against = files.baseline if baseline is None else baseline
        return judge(result, None if against is None else _result_of(against), gathered)


@naming_keywords
@refusing_exit_0()
def gate(
    model: "_Path | torch.nn.Module",
    baseline: _Run | None = None,
    data: Mapping[str, _Data] | Sequence[str] | _Dataset | None = None,
    *,
    max_passes: int | None = None,
    tolerance: float | None = None,
    require: str | Sequence[str] = (),
    rules: _Path | None = None,
    benchmarks: str | Sequence[str] | None = None,
    strict: bool = False,
    accept: Sequence[DoubtKind] | str = (),
    config: _Path | None = None,
    **options: Any,
) -> Verdict:
    """Run a model on a baseline's images until the rules of `check` are decided, and return the verdict.

    The verdict's `passes` is the number of forward passes that it took.

    Args:
        model: Anything that `evaluate` takes.
        baseline: The run that the model must not fall behind. Default: the one that the rules file names.
        data: Where the baseline's data sets are, as for `evaluate`.
        max_passes: The most forward passes to spend in all. Default: one for each row of the baseline.
        tolerance: The points that each headline metric may lose against the baseline. Default: 0.5.
        require: One or more limits, such as "imagenet-c.mce<=55".
        rules: A TOML file of these settings. Default: tool.benchbench.check in the nearest pyproject.toml.
        benchmarks: The benchmarks to compare with the baseline. Default: all that it has.
        strict: Fail a rule that holds only as measured, or on a doubt that only `evaluate` accepted.
        accept: The kinds of doubt that a rule may pass despite, as its message names them.
        config: A TOML file of the keywords of `evaluate`. Rules under its [check] apply too.
        **options: The keywords of `evaluate`, except `quick`, `sample`, `skip_unreadable` and `devices`.

    Raises:
        BenchbenchError: On bad input, or if the data or the settings are not those of the baseline.
    """
    from benchbench._benchmarks.plugins import using_plugins
    from benchbench._eval.config import Config, read_config

    given = {name: value for name, value in {**options, "data": data}.items() if value is not None}
    if given.get("quick") or given.get("sample"):
        raise BenchbenchError("The gate chooses its own sample. To limit it, give --max-passes N.")
    filed = Config() if config is None else read_config(user_path(config))
    checks = {"tolerance": tolerance, "require": require, "benchmarks": benchmarks, "strict": strict}
    with using_plugins(fill(DataOptions, {**filed.keywords, **given}).plugin):
        return run_gate_with(model, baseline, filed, given, rules, {**checks, "accept": accept}, max_passes)


def run_gate_with(
    model: "_Path | torch.nn.Module",
    baseline: _Run | None,
    filed: "Config",
    given: Mapping[str, Any],
    rules: _Path | None,
    checks: Mapping[str, object],
    max_passes: int | None,
) -> Verdict:
    """Run the gate for the function and the command alike. The plug-ins must be loaded."""
    from benchbench._check.gate.run import run_gate
    from benchbench._check.gate.settings import options_for
    from benchbench._check.rules import RuleFiles

    if max_passes is not None and not (isinstance(max_passes, int) and max_passes > 0):
        raise BenchbenchError(f"Bad value for --max-passes ({max_passes}): give a whole number above 0.")
    with explaining_os_errors():
        files = RuleFiles.read(None if rules is None else user_path(rules), filed.file)
        if (baseline := files.baseline if baseline is None else baseline) is None:
            raise BenchbenchError("The gate needs the run that the model is held to. Give --baseline RUN.")
        against = _result_of(baseline)
        gathered = files.with_options(against, **checks)
        return run_gate(model, against, options_for(against, gathered, filed, given), gathered, max_passes)


@naming_keywords
def compare(
    *runs: _Run | Iterable[_Run],
    benchmarks: str | Iterable[str] | None = None,
    group: Mapping[str, _Run | Iterable[_Run]] | str | Iterable[str] | None = None,
    names: str | Iterable[str] | None = None,
    columns: str | Iterable[str] | None = None,
    digits: int | None = None,
    published: _Path | Iterable[_Path] | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> Comparison:
    """Compare runs side by side, with each one's paired difference from the first.

    This needs neither torch nor the models. Runs that cannot be paired image by image keep their own
    figures, and get a warning in place of a difference. Any of the keywords from `columns` on makes the
    text, Markdown, CSV and LaTeX forms the one table of a paper.

    Args:
        *runs: Run folders, folders of runs, result.json files or results, one by one or in a list.
        benchmarks: The benchmarks to compare. Default: all that any run has.
        group: Rows that each average several runs, such as {"ant": "runs/ant-*"}. They follow `runs`.
        names: A name for each row, in order.
        columns: The table's columns, such as "imagenet.top1,imagenet-c.mce". Default: the headline figures.
        digits: The decimals in the table. Default: 2.
        published: Files of published figures to cite. FILE#TABLE#MODEL takes only part of one.
        caption: The table's caption, as plain text.
        label: The table's LaTeX label.
    """
    from benchbench._report.compare.find_runs import find_runs
    from benchbench._report.compare.pairing import ComparedRuns
    from benchbench._report.compare.paper import PaperOptions
    from benchbench._report.published import cited_tables

    with explaining_os_errors():
        cited = None if published is None else cited_tables(published)
        options = PaperOptions(columns, digits, cited, caption, label)
        comparison = Comparison(ComparedRuns(find_runs(runs, group), benchmarks, names), options)
    for text in comparison.warnings:
        warn(text)
    return comparison


def _result_of(run: _Run) -> Result:
    if isinstance(run, Result):
        return run
    # An unset variable in a CI script must not turn into the current folder.
    if not isinstance(run, str | os.PathLike) or run == "":
        raise BenchbenchError(f"{run!r:.80} is not a run. Give a run folder, its result.json or a Result.")
    return load_result(run)
