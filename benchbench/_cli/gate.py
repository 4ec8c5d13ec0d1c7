"""`benchbench gate` runs a model against a baseline, and `benchbench baseline` writes one to commit."""

import signal
import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from typing import Annotated, Any

from cyclopts import Parameter

from benchbench._api import load_result, run_gate_with
from benchbench._check.verdict import Verdict
from benchbench._cli.check import report_verdict
from benchbench._core.errors import BenchbenchError
from benchbench._core.temporary import handling_signals
from benchbench._core.text import in_bytes, printable
from benchbench._eval.config import Config
from benchbench._metrics.comparability import describe_images
from benchbench._options import (
    DATA,
    MODEL,
    RULES,
    RUNNING,
    CheckOptions,
    DataOptions,
    ModelOptions,
    RunOptions,
    flags,
    flags_except,
    typed_values,
    user_path,
)


def gate_command(
    model: Annotated[str | None, Parameter(name="MODEL")] = None,
    /,
    *,
    baseline: Annotated[str | None, Parameter(metavar="RUN", group=RULES)] = None,
    max_passes: Annotated[int | None, Parameter(metavar="N", group=RULES)] = None,
    checks: Annotated[CheckOptions | None, flags(group=RULES)] = None,
    junit: Annotated[str | None, Parameter(metavar="FILE", group=RULES)] = None,
    summary: Annotated[str | None, Parameter(metavar="FILE", group=RULES)] = None,
    json: Annotated[bool, Parameter(group=RULES)] = False,
    data_options: Annotated[
        DataOptions | None,
        flags_except(DataOptions, "accept", "benchmarks", "quick", "sample", "skip_unreadable", group=DATA),
    ] = None,
    model_options: Annotated[ModelOptions | None, flags_except(ModelOptions, "strict", group=MODEL)] = None,
    run_options: Annotated[
        RunOptions | None, flags_except(RunOptions, "devices", "gallery", group=RUNNING)
    ] = None,
    settings: Any = None,
    config: Annotated[str | None, Parameter(group=RUNNING, metavar="FILE")] = None,
    filed: Annotated[Config, Parameter(parse=False)],
    typed: Annotated[Collection[str], Parameter(parse=False)],
) -> int:
    """Run a model against a baseline, and stop once the verdict is sure. The exit codes are those of check.

    Args:
        model: A checkpoint file or folder, a timm name, hf-hub:REPO, torchvision:NAME or file.py:function.
        baseline: Fail if the model is worse than the run in this folder.
        max_passes: Spend at most this many forward passes in all. Default: one for each row of the baseline.
        junit: Write JUnit XML to this file.
        summary: Write a Markdown summary to this file. It is also added to $GITHUB_STEP_SUMMARY.
        json: Print the verdict as JSON and nothing else.
        config: Read eval's settings and further rules from this TOML file, or none. Default: pyproject.toml.
        filed: What that file holds.
        typed: The keywords of the flags on the command line, which replace the file's settings.
    """

    def decide() -> Verdict:
        if model is None and len(filed.models) != 1:
            raise BenchbenchError("Name one model: a checkpoint file, a timm name or file.py:function.")
        given = typed_values(typed, data_options, model_options, run_options, settings, checks)
        with redirect_stdout(sys.stderr), handling_signals(signal.default_int_handler, signal.SIGTERM):
            return run_gate_with(
                filed.models[0] if model is None else model, baseline, filed, given, max_passes
            )

    return report_verdict(decide, junit, summary, as_json=json)


def baseline_command(
    run: Annotated[str, Parameter(name="RUN")],
    /,
    *,
    out: Annotated[str, Parameter(metavar="DIR")],
    sample: Annotated[int, Parameter(metavar="N")] = 50_000,
) -> None:
    """Copy the files that gate and check need from a run folder, so that they can be committed.

    Args:
        run: The run folder of the model that later ones are held to.
        out: Write result.json and predictions/ to this folder. An earlier baseline there is replaced.
        sample: Keep at most this many rows of each benchmark that has several conditions.
    """
    from benchbench._check.gate.baseline import write_baseline

    result = write_baseline(load_result(run), user_path(out), sample)
    folder = result.path
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".json", ".parquet"))
    for file in files:
        benchmark = result.benchmarks.get(file.stem) if file.suffix == ".parquet" else None
        held = f" ({describe_images(benchmark)})" if benchmark else ""
        size = in_bytes(file.stat().st_size)
        print(printable(f"{user_path(out) / file.relative_to(folder)}: {size}{held}"))
