"""`benchbench gallery`, which writes one HTML page of a run's failures, as the model saw them."""

import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from typing import Annotated

from cyclopts import Group, Parameter

from benchbench._api import load_result
from benchbench._core.errors import BenchbenchError, log
from benchbench._core.notices import without_repeated_warnings
from benchbench._core.text import printable
from benchbench._eval.config import Config
from benchbench._options import DATA, DataOptions, GalleryOptions, fill, flags, user_path

_PAGE = Group("Page", sort_key=-1)
# These say where the files and the user's code are. The run itself records everything else.
_DATA_FLAGS = (
    *("data", "data_root", "shifts", "labels", "classes", "numbering", "label_column", "split"),
    *("perturbations", "plugin", "transform"),
)


def gallery_command(
    run: Annotated[str, Parameter(name="RUN")],
    /,
    *,
    out: Annotated[str, Parameter(metavar="FILE", group=_PAGE)],
    baseline: Annotated[str | None, Parameter(metavar="RUN", group=_PAGE)] = None,
    options: Annotated[GalleryOptions | None, flags(group=_PAGE)] = None,
    data_options: Annotated[DataOptions | None, flags(*_DATA_FLAGS, group=DATA)] = None,
    config: Annotated[str | None, Parameter(group=DATA, metavar="FILE")] = None,
    filed: Annotated[Config, Parameter(parse=False)],
    typed: Annotated[Collection[str], Parameter(parse=False)],
) -> None:
    """Write one HTML page of a run's failures, as the model saw them. It needs the data, but not the model.

    Args:
        run: A run folder, or its result.json.
        out: Write the page to this .html file. It holds images of the data sets.
        baseline: Count the answers that differ from this run's, and show only what it got right.
        config: Find the data as eval's settings in this TOML file do, or none. Default: pyproject.toml.
        filed: What that file holds.
        typed: The keywords of the flags on the command line, which replace the file's settings.
        data_options.shifts: Say where the files of one of the run's shifts are. Repeat for more.
        data_options.perturbations: Give the function of one of the run's perturbations. Repeat for more.
        data_options.transform: Give the validation transform that the run used.
        data_options.classes: Read the custom set's classes from a file. Default: those of the run.
    """
    if not out.lower().endswith((".html", ".htm")):
        raise BenchbenchError(f"Bad value for --out ({out}): give a file that ends in .html.")
    # An unset variable in a CI script must not turn into the current folder.
    if "" in (run, baseline):
        raise BenchbenchError("The path of a run is empty. Give a run folder, or its result.json.")
    given = {name: value for name, value in vars(data_options or DataOptions()).items() if name in typed}
    keywords = {**filed.keywords, **given}
    data = fill(DataOptions, {name: keywords.get(name) for name in _DATA_FLAGS})
    result, against = load_result(run), None if baseline is None else load_result(baseline)
    if filed.file:
        log.info("Settings from %s.", filed.file)
    from benchbench._report.gallery.write import list_and_write_gallery

    # The user's code may print, and standard output is for the result alone.
    with redirect_stdout(sys.stderr), without_repeated_warnings():
        written = list_and_write_gallery(result, against, data, options or GalleryOptions(), user_path(out))
    print(printable(str(written)))
