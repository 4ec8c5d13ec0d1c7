"""`benchbench train`, which trains a model from a recipe."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from cyclopts import Parameter

from benchbench._cli.printing import print_file
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import printable
from benchbench._options import TRAINING, TrainOptions, flags


def train_command(
    recipe: Annotated[str | None, Parameter(name="RECIPE")] = None,
    /,
    *,
    options: Annotated[TrainOptions | None, flags(group=TRAINING)] = None,
    list_recipes: Annotated[bool, Parameter(name="--list", group=TRAINING)] = False,
    list_all: Annotated[bool, Parameter(name="--all", group=TRAINING)] = False,
    show: Annotated[bool, Parameter(group=TRAINING)] = False,
) -> None:
    """Train a model from a recipe, and write last.pt. Run it again to resume.

    Args:
        recipe: A name from --list, or a TOML file.
        list_recipes: List the recipes to start from.
        list_all: With --list, add the recipes for every row of the papers' tables.
        show: Print the whole recipe, with its bases and --set applied, and train nothing.
        options.workers: Load images in this many processes on each rank. Default: by the cores, up to 16.
    """
    from benchbench._train.recipe_files import STARTERS, as_toml, load_recipe, shipped_names

    if list_recipes:
        names = shipped_names() if list_all else STARTERS
        width = max(map(len, names))
        for name in names:
            print(f"{name:{width}}  {load_recipe(name).description}")
        if others := len(shipped_names()) - len(names):
            print(f"\n--list --all adds {others} variants and rows of the papers' tables.", file=sys.stderr)
        return
    if list_all:
        raise BenchbenchError("--all is for --list. Write benchbench train --list --all.")
    if not recipe:
        raise BenchbenchError("Name a recipe: a TOML file, or one from benchbench train --list.")
    options = options or TrainOptions()
    loaded = load_recipe(recipe, options.set)
    if show:
        print_file(as_toml(loaded))
        return
    if not (options.data and options.out):
        raise BenchbenchError("Training needs --data DIR and --out DIR. See benchbench train --help.")

    from benchbench._train.run import train

    # Model code may print, and standard output is for results alone.
    with redirect_stdout(sys.stderr):
        summary = train(loaded, options.data, options.out, options)
    if summary:
        print(printable(summary))
