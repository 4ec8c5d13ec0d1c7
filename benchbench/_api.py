"""The public functions. Each imports torch only if it needs it, and only when it is called."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Unpack

from benchbench._check.verdict import Verdict
from benchbench._core.errors import BenchbenchError, explaining_os_errors, option, refusing_exit_0
from benchbench._core.extras import LazyModule
from benchbench._core.notices import warn
from benchbench._keywords import CheckKeywords, EvaluateKeywords, GateKeywords, ModelKeywords, StrPath
from benchbench._metrics.result import Result, read_result
from benchbench._options import CheckOptions, ModelOptions, field_names, fill, reject_unknown, user_path
from benchbench._report.compare.comparison import Comparison

if TYPE_CHECKING:
    import torch

    from benchbench._eval.config import Config
    from benchbench._models import loaded_model
else:
    torch, loaded_model = LazyModule("torch"), LazyModule("benchbench._models.loaded_model")

_Run = StrPath | Result
# A Dataset needs no base class, and naming the usual ones here would import their libraries.
_Dataset = Any
_Data = StrPath | _Dataset


@refusing_exit_0()
def evaluate(
    model: "StrPath | torch.nn.Module",
    data: Mapping[str, _Data] | Sequence[str] | _Dataset | None = None,
    *,
    config: StrPath | None = None,
    **options: Unpack[EvaluateKeywords],
) -> Result:
    """Run the benchmarks on a model, write its run folder and return the result.

    Args:
        model: A module, which is left as it was found. Or a checkpoint file or folder, a timm name,
            "hf-hub:REPO", "torchvision:NAME" or "file.py:function".
        data: Where each data set is, such as {"imagenet-c": path}. A path is a folder, an archive, a
            Parquet file, a folder of `save_to_disk` or "hf:owner/name". A value may also be a map-style
            Dataset of (image, label), a DataLoader over one, or a `datasets.Dataset`. One of those alone
            stands for {"custom": it}.
        config: A TOML file of these keywords, or a pyproject.toml with [tool.benchbench.eval]. A keyword that
            is given replaces the file's. Unlike the command, this function reads no file unless it is named.
        **options: The flags that `benchbench eval --help` lists, such as `quick=True` or `batch_size=64`.
            None means the default. A list may be given as the flag's text, such as "imagenet,pgd".
            `shifts` and `perturbations` map names to their values. A perturbation or `transform` may be the
            function itself, and `classes` a list. `out=False` writes nothing, and the result keeps its rows.

    Raises:
        BenchbenchError: On bad input. The rows that were finished are kept, and the same call resumes.
    """
    from benchbench._eval.config import Config, read_config
    from benchbench._eval.evaluate import evaluate_all, note_bad_options
    from benchbench._plugins import using_plugins

    given, filed = {**options, "data": data}, Config()
    with ExitStack() as plugins:
        try:
            filed = filed if config is None else read_config(user_path(config))
            plugins.enter_context(using_plugins(filed.plugins(options.get("plugin"))))
            chosen = filed.options(given)
        except BenchbenchError:
            note_bad_options(filed.with_given(given).get("out"))
            raise
        return evaluate_all([model], chosen)[0]


@refusing_exit_0()
def load_model(
    model: "StrPath | torch.nn.Module", **options: Unpack[ModelKeywords]
) -> "loaded_model.Classifier":
    """Load a model as `evaluate` would, and return a module that takes RGB pixels in 0..1.

    Args:
        model: A module, a checkpoint file or folder, a timm name, "hf-hub:REPO", "torchvision:NAME" or
            "file.py:function".
        **options: The keywords of `evaluate` that concern the model, such as `arch`, `mean` and `std`.

    Raises:
        BenchbenchError: If the model cannot be loaded.
    """
    from benchbench._models.load import load_classifier

    reject_unknown(options, ModelOptions)
    with explaining_os_errors():
        return load_classifier(model, fill(ModelOptions, options))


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


def load_result(path: StrPath) -> Result:
    """Read a run folder, or its result.json. This needs neither torch nor the model.

    A run that was stored without ReaL top-1 or effective robustness gets them here. No file is changed.
    """
    with explaining_os_errors():
        return read_result(user_path(path))


def check(run: _Run, baseline: _Run | None = None, **options: Unpack[CheckKeywords]) -> Verdict:
    """Check a run against limits and a baseline, and return a verdict that is true if it passed.

    This needs neither torch nor the models. Printing the verdict shows each rule's outcome.

    Args:
        run: A run folder, its result.json or a `Result`.
        baseline: The run that it must not fall behind.
        **options: The rules, as the flags of `benchbench check`: `tolerance`, `require`, `rules`,
            `benchmarks`, `strict` and `accept`.

    Raises:
        BenchbenchError: If a rule cannot be checked, for example because a benchmark is missing or the two
            runs scored different images.
    """
    from benchbench._check.judge import judge
    from benchbench._check.rules import RuleFiles

    reject_unknown(options, CheckOptions)
    rules = options.pop("rules", None)
    with explaining_os_errors():
        result, files = _result_of(run), RuleFiles.read(None if rules is None else user_path(rules))
        gathered = files.with_options(result, **options)
        against = files.baseline if baseline is None else baseline
        return judge(result, None if against is None else _result_of(against), gathered)


@refusing_exit_0()
def gate(
    model: "StrPath | torch.nn.Module",
    baseline: _Run | None = None,
    data: Mapping[str, _Data] | Sequence[str] | _Dataset | None = None,
    *,
    max_passes: int | None = None,
    config: StrPath | None = None,
    **options: Unpack[GateKeywords],
) -> Verdict:
    """Run a model on a baseline's images until the rules of `check` are decided, and return the verdict.

    The verdict's `passes` is the number of forward passes that it took.

    Args:
        model: Anything that `evaluate` takes.
        baseline: The run that the model must not fall behind. Default: the one that the rules file names.
        data: Where the baseline's data sets are, as for `evaluate`.
        max_passes: The most forward passes to spend in all. Default: one for each row of the baseline.
        config: A TOML file of the keywords of `evaluate`. Rules under its [check] apply too.
        **options: The keywords of `check`, and those of `evaluate` except `quick`, `sample`,
            `skip_unreadable` and `devices`.

    Raises:
        BenchbenchError: On bad input, or if the data or the settings are not those of the baseline.
    """
    from benchbench._eval.config import Config, read_config
    from benchbench._plugins import using_plugins

    given = {name: value for name, value in {**options, "data": data}.items() if value is not None}
    if given.get("quick") or given.get("sample"):
        raise BenchbenchError(
            f"The gate chooses its own sample. To limit it, give {option('max_passes', 'N')}."
        )
    filed = Config() if config is None else read_config(user_path(config))
    with using_plugins(filed.plugins(given.get("plugin"))):
        return run_gate_with(model, baseline, filed, given, max_passes)


def run_gate_with(
    model: "StrPath | torch.nn.Module",
    baseline: _Run | None,
    filed: "Config",
    given: dict[str, Any],
    max_passes: int | None,
) -> Verdict:
    """Run the gate for the function and the command alike. The plug-ins must be loaded."""
    from benchbench._check.gate.run import run_gate
    from benchbench._check.gate.settings import options_for
    from benchbench._check.rules import RuleFiles

    if max_passes is not None and not (isinstance(max_passes, int) and max_passes > 0):
        raise BenchbenchError(
            f"Bad value for {option('max_passes')} ({max_passes}): give a whole number above 0."
        )
    checks = {name: given.pop(name, None) for name in field_names(CheckOptions)}
    rules = checks.pop("rules")
    with explaining_os_errors():
        files = RuleFiles.read(None if rules is None else user_path(rules), filed.file)
        if (baseline := files.baseline if baseline is None else baseline) is None:
            raise BenchbenchError(
                f"The gate needs the run that the model is held to. Give {option('baseline', 'RUN')}."
            )
        against = _result_of(baseline)
        gathered = files.with_options(against, **checks)
        return run_gate(model, against, options_for(against, gathered, filed, given), gathered, max_passes)


def compare(
    *runs: _Run | Iterable[_Run],
    benchmarks: str | Iterable[str] | None = None,
    group: Mapping[str, _Run | Iterable[_Run]] | str | Iterable[str] | None = None,
    names: str | Iterable[str] | None = None,
    columns: str | Iterable[str] | None = None,
    digits: int | None = None,
    published: StrPath | Iterable[StrPath] | None = None,
    caption: str | None = None,
    label: str | None = None,
    raw_latex: bool = False,
    no_notes: bool = False,
) -> Comparison:
    """Compare runs side by side, with each one's paired difference from the first.

    This needs neither torch nor the models. Runs that cannot be paired image by image keep their own
    figures, and get a warning in place of a difference. Any of the keywords from `columns` on makes the
    text, Markdown, CSV and LaTeX forms the one table of a paper.

    Args:
        *runs: Run folders, folders of runs, result.json files or results, one by one or in a list.
        benchmarks: The benchmarks to compare. Default: all that any run has.
        group: Rows that each average several runs, such as {"ant": "runs/ant-*"}. They follow `runs`.
        names: A name for each of `runs`, in order.
        columns: The table's columns, such as "imagenet.top1,imagenet-c.mce". Default: the headline figures.
        digits: The decimals in the table. Default: 2.
        published: Files of published figures to cite. FILE#TABLE#MODEL takes only part of one.
        caption: The table's caption.
        label: The table's LaTeX label.
        raw_latex: Let LaTeX run the names, headings and caption that this call gives, and not print them.
        no_notes: Leave out the notes and footnotes under the table.
    """
    from benchbench._report.compare.find_runs import find_runs
    from benchbench._report.compare.pairing import ComparedRuns
    from benchbench._report.compare.paper import PaperOptions
    from benchbench._report.published import cited_tables

    with explaining_os_errors():
        cited = None if published is None else cited_tables(published)
        options = PaperOptions(columns, digits, cited, caption, label, bool(raw_latex), bool(no_notes))
        compared = ComparedRuns(find_runs(runs, group), benchmarks, names, options.figures)
        comparison = Comparison(compared, options)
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
