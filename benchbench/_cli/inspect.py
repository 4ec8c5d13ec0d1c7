"""`benchbench inspect` shows how a model was identified and how its input will be preprocessed."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from cyclopts import Parameter
from rich.table import Column, Table

from benchbench._core.notices import without_repeated_warnings
from benchbench._core.sizes import size_text
from benchbench._core.text import printable
from benchbench._options import DATA, MODEL, DataOptions, ModelOptions, Options, RunOptions, flags
from benchbench._report.formats import plain_console
from benchbench._results.schema import Inspection

_HOW_SURE = {
    "user": "Certain: you named it.",
    "file": "Certain: the file holds the network itself.",
    "metadata": "High: the checkpoint records it, and every key and shape agrees.",
    "shapes": "Good: no other architecture of timm or torchvision has these keys and shapes.",
}


def _rows(found: Inspection) -> dict[str, str | None]:
    others = [name for name in found.candidates or () if name != found.arch]
    return {
        "Format": found.file_format,
        "Architecture": found.arch,
        "How sure": f"Open: {len(others) + 1} architectures have these keys and shapes."
        if others
        else _HOW_SURE[found.identified_by or "user"],
        "Also fits": "\n".join(others),
        "Weights": found.which_weights(),
        "Outputs": f"{found.outputs:,}" if found.outputs else "zero-shot: the benchmark's classes",
        "Probe": str(found.probe or ""),
        "Parameters": f"{found.parameters:,}",
        "GMACs": f"{found.gmacs:.4g}" if found.gmacs else "cannot be counted",
        "Input": f"{size_text(found.input_size)} px, "
        + ("from your own transform" if found.transform else f"{found.interpolation} resizing"),
        "Mean": ", ".join(f"{value:g}" for value in found.mean),
        "Std": ", ".join(f"{value:g}" for value in found.std),
        "SHA-256": found.sha256,
        "Channels": found.channels and found.channels.upper(),
        "Warnings": "\n".join(found.warnings or ()),
        "Notes": "\n".join(found.notes or ()),
        "Assumptions": "\n".join(found.assumptions) or "none",
    }


def print_inspection(found: Inspection) -> None:
    """Print the findings as a table on standard output."""
    console = plain_console()
    console.print(printable(found.name), style="bold", soft_wrap=True)
    table = Table(Column(style="dim"), Column(overflow="fold"), box=None, show_header=False)
    for label, text in _rows(found).items():
        if text:
            table.add_row(label, "\n".join(map(printable, text.split("\n"))))
    console.print(table)


def inspect_command(
    model: Annotated[str, Parameter(name="MODEL")],
    /,
    *,
    options: Annotated[ModelOptions | None, flags(group=MODEL)] = None,
    data: Annotated[DataOptions | None, flags(group=DATA)] = None,
    json: bool = False,
) -> None:
    """Show a model's architecture, preprocessing, parameters and GMACs, and what had to be assumed.

    With data, the likely preprocessing values are tested on some of its images, as eval does.

    Args:
        model: A checkpoint file or folder, a timm name, hf-hub:REPO, torchvision:NAME or file.py:function.
        json: Print the findings as JSON and nothing else.
    """
    from benchbench._data.plan import plan_data

    data = data or DataOptions()
    chosen = Options(options or ModelOptions(), data, RunOptions())
    with redirect_stdout(sys.stderr), without_repeated_warnings():
        # $BENCHBENCH_DATA alone does not count: a look at a model should not wait for a set to be listed.
        images = plan_data(chosen) if data.data or data.data_root or data.benchmarks else {}
        from benchbench._eval.prepare.steps import inspect_model

        found = inspect_model(model, images, chosen)
    if json:
        print(found.model_dump_json(indent=1))
    else:
        print_inspection(found)
