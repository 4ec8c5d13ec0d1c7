"""`benchbench demo` runs a small evaluation that needs no data set."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from benchbench._benchmarks.settings import read_options
from benchbench._core.notices import watched_log
from benchbench._core.text import printable
from benchbench._options import RUNNING, GalleryOptions, RunOptions, flags
from benchbench._report.gallery import GALLERY_FILE
from benchbench._report.run_report import print_result
from benchbench._report.summary import print_summary

_MODEL = "resnet18.a1_in1k"
_OUT = "reports/demo"
_SETTINGS = {"fourier_grid": 5, "low_pass_radii": (7, 14, 28, 56, 112), "gallery": True}
_GALLERY = GalleryOptions(max_mb=25)
_NEXT = f"""Gallery: {{gallery}}

{{images}} images make only a rough figure, as the wide intervals show. For the real benchmarks:
  benchbench data list
  benchbench eval {_MODEL} --data-root DATA
With only a clean set, yours or ImageNet's:
  benchbench eval model.pt --data imagenet=VAL --benchmarks corruptions,fourier,low-pass"""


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
    with watched_log(enabled=not (details or json)) as logged:
        [result] = evaluate_and_report(lambda: demo_data(chosen.settings), [_MODEL], chosen, Ranks())
    if json:
        print(result.to_json(), end="")
    elif details:
        print_result(result)
    else:
        print_summary([result], logged)
    images = max(benchmark.images for benchmark in result.benchmarks.values())
    gallery = printable(str(Path(run.out or _OUT, GALLERY_FILE)))
    print(_NEXT.format(images=images, gallery=gallery), file=sys.stderr if json else sys.stdout)
