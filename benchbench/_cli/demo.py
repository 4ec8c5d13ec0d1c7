"""`benchbench demo` runs a small evaluation that needs no data set."""

import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from benchbench._core.errors import log
from benchbench._core.text import printable
from benchbench._eval.config import read_options
from benchbench._options import RUNNING, GalleryOptions, RunOptions, flags
from benchbench._report.gallery import GALLERY_FILE
from benchbench._report.run_report import print_result
from benchbench._report.summary import print_headlines
from benchbench._results.files import PAGE_FILE

_MODEL = "resnet18.a1_in1k"
_OUT = "reports/demo"
_SETTINGS = {"fourier_grid": 5, "low_pass_radii": (7, 14, 28, 56, 112), "gallery": True}
_GALLERY = GalleryOptions(max_mb=4)
_NEXT = f"""Figures are in percent. The 95% intervals are wide, as {{images}} images say little.
mCE is error relative to AlexNet's. Retention is top-1 over clean top-1.
Fourier adds a wave of one frequency, and low-pass keeps those within a radius.

Open {{page}} for the plots, and {GALLERY_FILE} for the failures.
Next, try your own model, or the real benchmarks:
  benchbench eval model.pt --data custom=VAL --benchmarks corruptions
  benchbench eval {_MODEL} --data-root DATA --quick"""


def demo_command(
    *,
    options: Annotated[RunOptions | None, flags("out", "device", group=RUNNING)] = None,
    details: Annotated[bool, Parameter(group=RUNNING)] = False,
    json: Annotated[bool, Parameter(group=RUNNING)] = False,
) -> None:
    """Run a pretrained ResNet-18 on 20 photographs: clean, corrupted, with Fourier noise and low-passed.

    Args:
        details: Print each benchmark's tables instead of the summary.
        json: Print result.json and nothing else.
        options.out: Write the run to this folder. Default: reports/demo.
    """
    from benchbench._core.ranks import Ranks
    from benchbench._eval.demo import demo_data
    from benchbench._eval.evaluate import evaluate_and_report

    run = options or RunOptions()
    chosen = read_options({"out": run.out or _OUT, "device": run.device, **_SETTINGS})
    chosen = replace(chosen, gallery_options=_GALLERY)
    log.setLevel(logging.WARNING)
    [result] = evaluate_and_report(lambda: demo_data(chosen.settings), [_MODEL], chosen, Ranks())
    if json:
        print(result.to_json(), end="")
    elif details:
        print_result(result)
    else:
        print_headlines(result)
    images = max(benchmark.images for benchmark in result.benchmarks.values())
    page = printable(str(Path(run.out or _OUT, PAGE_FILE)))
    print(_NEXT.format(images=images, page=page), file=sys.stderr if json else sys.stdout)
