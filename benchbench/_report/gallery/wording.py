"""What a gallery says about its counts, its choice of pictures and their limits."""

from collections.abc import Iterator

from benchbench._core.sizes import sides_text
from benchbench._core.text import counted
from benchbench._options import GalleryOptions
from benchbench._report.gallery.failures import MAX_FAILURES, Failures
from benchbench._report.gallery.page import Card
from benchbench._report.wording import coverage_of
from benchbench._results.result import Result
from benchbench._results.unfinished import read_unfinished


def title(result: Result, baseline: Result | None) -> str:
    """Return the page's heading."""
    return (
        f"New failures of {result.name} against {baseline.name}" if baseline else f"Failures of {result.name}"
    )


def lead(result: Result, baseline: Result | None, options: GalleryOptions) -> list[str]:
    """Return the page's opening paragraph, and then those on how it was made."""
    chosen = (("corruptions", options.corruptions), ("severities", options.severities))
    limits = [
        f"the {what} {', '.join(map(str, given))}"
        for what, given in (*chosen, ("classes", options.only_class))
        if given
    ]
    what = "the baseline got right and this model gets wrong" if baseline else "the model gets wrong"
    grey = " The model takes one channel, so these are the images' luminance."
    return [
        f"These are images that {what}, as the model saw them, with its prediction and confidence. The page "
        f"holds at most {options.max_mb} MB and {MAX_FAILURES} failures of each benchmark."
        + (f" Its pictures and counts cover only {' and '.join(limits)}." if limits else ""),
        "Where not all failures fit, the benchmarks take turns, and so do each one's conditions. Within a "
        "condition, the images that the model gets right when they are clean come first, and the classes "
        "take turns. The rest is a fixed random order. So the number of pictures of a condition or a class "
        "says nothing about its error rate.",
        f"Each picture is the model's input of {sides_text(result.model.input_size)} pixels before "
        "normalisation, stored without loss. It was made again with the run's geometry, seed and settings, "
        "from a file whose checksum is the one that the run stored. On another kind of processor than the "
        "run's, rounding may change a few values of a computed benchmark."
        + (grey if result.model.channels == "grey" else ""),
        f"The model's identity is {result.identity[:12]}"
        + (f", and the baseline's is {baseline.identity[:12]}." if baseline else "."),
    ]


def warnings(result: Result, baseline: Result | None, pillow: str) -> Iterator[str]:
    """Yield what puts the whole page in doubt. `pillow` is the version that decodes its pictures."""
    for run in (result, baseline):
        if run and run._folder and (reason := read_unfinished(run.path).explain(run.path.name)):
            yield f"{reason} Run its eval command again."
    if others := {item.versions.get("pillow", pillow) for item in result.environments} - {pillow}:
        yield (
            f"The run decoded images with Pillow {' and '.join(sorted(others))}, and this page with "
            f"{pillow}, so some pixels may differ slightly. To rule that out, install the run's version."
        )


def summary(result: Result, baseline: Result | None, failures: Failures, shown: int) -> str:
    """Return how many failures a benchmark has in all, and how many of them the page shows."""
    name, count = failures.benchmark.name, failures.count
    stored, predictions = result.benchmarks[name], counted(failures.predictions, "prediction")
    text = f"The model gets {count:,} of {predictions} wrong (coverage: {coverage_of(stored)})."
    if baseline:
        text = (
            f"Of {predictions} that both runs have, {count:,} went from right to wrong, and "
            f"{failures.fixed:,} from wrong to right."
        )
        if (theirs := baseline.benchmarks[name].geometry) != stored.geometry:
            text += f" The baseline saw the same files prepared in another way ({'; '.join(theirs)})."
    share = "all" if shown == count else f"{shown:,}"
    return (
        f"{text} This page shows {share} of {'the new' if baseline else 'those'} failures." if count else text
    )


def example_summary(cards: list[Card], conditions: int) -> str:
    """Return which image stands under a computed benchmark's conditions, and under how many of them."""
    text = f"This is {cards[0].image}, labelled {cards[0].label}, under "
    if len(cards) == conditions:
        return f"{text}every condition ({conditions:,})."
    return (
        f"{text}{len(cards):,} of the {conditions:,} conditions, spread evenly. The rest do not fit: raise "
        "--max-mb of `benchbench gallery` for more."
    )
