"""benchbench inspect"""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from cyclopts import Parameter

from benchbench._api import inspect_model
from benchbench._options import DataOptions, ModelOptions, Options, RunOptions
from benchbench._report.inspection import print_inspection


def inspect_command(
    model: Annotated[str, Parameter(name="MODEL")],
    /,
    *,
    options: Annotated[ModelOptions | None, Parameter(name="*", group="Model")] = None,
    data: Annotated[DataOptions | None, Parameter(name="*", group="Data, to try assumptions on")] = None,
    json: bool = False,
) -> None:
    """Show what a model is taken to be and how sure that is, with its parameters and GMACs.

    Args:
        model: A checkpoint file or folder, a timm name, hf-hub:REPO, torchvision:NAME or file.py:function.
        json: Print the findings as JSON and nothing else.
    """
    with redirect_stdout(sys.stderr):
        found = inspect_model(model, Options(options or ModelOptions(), data or DataOptions(), RunOptions()))
    if json:
        print(found.model_dump_json(indent=1))
    else:
        print_inspection(found)
