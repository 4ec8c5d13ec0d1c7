"""A gallery's content, and its rendering as one HTML page that needs no other file."""

import base64
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2
import PIL

from benchbench._benchmarks.base import Condition
from benchbench._core.sizes import sides, sides_text
from benchbench._core.text import counted, printable, shareable
from benchbench._metrics.result import Result
from benchbench._options import GalleryOptions
from benchbench._report.formats import script_hash
from benchbench._report.gallery import GENERATOR
from benchbench._report.gallery.failures import MAX_FAILURES, Answer, Failures
from benchbench._report.wording import coverage_of
from benchbench._results.folder import read_unfinished

_CHANGES = {
    (True, False): "right to wrong",
    (False, False): "wrong to another wrong",
    (False, True): "wrong to right",
}


@dataclass(frozen=True)
class CardPicture:
    """One picture, with the model's answer to it."""

    caption: str
    png: bytes | None
    """The picture, or None for a clean image whose file is not at hand."""
    row: Answer | None
    """The model's answer, or None if the run did not score this picture."""
    is_rounded: bool = False


@dataclass(frozen=True)
class ImageCard:
    """One image under one condition, beside its clean form if it has one."""

    image: str
    label: str
    condition: Condition
    figure: CardPicture
    clean: CardPicture | None = None
    baseline: Answer | None = None

    @property
    def figures(self) -> list[CardPicture]:
        """The figures in the order in which they are shown."""
        return [self.clean, self.figure] if self.clean else [self.figure]

    @property
    def change(self) -> str:
        """How its answer differs from the baseline's, if there is a baseline."""
        before, now = self.baseline, self.figure.row
        return _CHANGES[before.is_right, now.is_right] if before and now else ""

    @property
    def filters(self) -> dict[str, str]:
        """Its value for each of the page's filters. A corruption's severities share one condition."""
        condition = self.condition
        name = "" if condition == Condition() else condition.corruption or condition.key
        values = {"condition": name, "severity": str(condition.severity or ""), "class": self.label}
        return values | ({"change": self.change} if self.change else {})


@dataclass
class BenchmarkSection:
    """One benchmark's cards, and what must be said about them."""

    name: str
    title: str
    terms: str
    doubts: list[str]
    """The run's own warnings that put this benchmark's counts in doubt."""
    found: Failures | None = None
    """The counts, unless the benchmark has none to show."""
    problems: list[str] = field(default_factory=list)
    """What is not shown and why, with the way out."""
    failures: list[ImageCard] = field(default_factory=list)
    example: list[ImageCard] = field(default_factory=list)
    """One image under the benchmark's conditions."""

    def note(self, problem: str) -> None:
        """Add a problem, unless it is there already."""
        if problem not in self.problems:
            self.problems.append(problem)

    def in_order(self, cards: list[ImageCard]) -> list[ImageCard]:
        """Return the cards as shown: failures that a condition caused, then those of the clean image too."""
        conditions = self.found.benchmark.conditions if self.found else []
        place = {condition: code for code, condition in enumerate(conditions)}

        def order(card: ImageCard) -> tuple[str, bool, int, str, str]:
            is_wrong_anyway = bool(card.clean and card.clean.row and not card.clean.row.is_right)
            return card.change, is_wrong_anyway, place[card.condition], card.label.lower(), card.image

        return sorted(cards, key=order)

    @property
    def is_rounded(self) -> bool:
        """Whether the model got values between the 256 levels in any of its pictures."""
        return any(item.is_rounded for card in (*self.failures, *self.example) for item in card.figures)


@dataclass(frozen=True)
class GalleryPage:
    """The whole content of a gallery. The prose that is the same on every page is in the template."""

    result: Result
    baseline: Result | None
    options: GalleryOptions
    sections: list[BenchmarkSection]

    @property
    def title(self) -> str:
        """The page's heading."""
        name, baseline = self.result.name, self.baseline
        what = "Changed answers" if self.options.changed else "New failures"
        return f"{what} of {name} against {baseline.name}" if baseline else f"Failures of {name}"

    @property
    def noun(self) -> str:
        """What the page calls the thing that a card shows."""
        return "changed answer" if self.options.changed else "failure"

    @property
    def limits(self) -> list[str]:
        """The choices that narrow the pictures and the counts."""
        options = self.options
        chosen = {
            "corruptions": options.corruptions,
            "severities": options.severities,
            "classes": options.only_class,
        }
        return [f"the {what} {', '.join(map(str, given))}" for what, given in chosen.items() if given]

    def warnings(self) -> Iterator[str]:
        """Yield what puts the whole page in doubt."""
        for run in (self.result, self.baseline):
            if run and run._folder and (reason := read_unfinished(run.path).explain(run.path.name)):
                yield f"{reason} Run its eval command again."
        pillow = PIL.__version__
        if others := {item.versions.get("pillow", pillow) for item in self.result.environments} - {pillow}:
            yield (
                f"The run decoded images with Pillow {' and '.join(sorted(others))}, and this page with "
                f"{pillow}, so some pixels may differ slightly. To rule that out, install the run's version."
            )

    def summary(self, failures: Failures, shown: int) -> str:
        """Return how many failures a benchmark has in all, and how many of them the page shows."""
        name, count = failures.benchmark.name, failures.count
        stored, predictions = self.result.benchmarks[name], counted(failures.predictions, "prediction")
        text = f"The model gets {count:,} of {predictions} wrong (coverage: {coverage_of(stored)})."
        more = ""
        if self.baseline and (found := failures.agreement):
            text = f"On the rows that both runs have, {found}. {found.figures_text}"
            if found.changed > count:
                more = " To see the other changed answers too, give `benchbench gallery` the flag --changed."
            if (theirs := self.baseline.benchmarks[name].geometry) != stored.geometry:
                text += f" The baseline saw the same files prepared in another way ({'; '.join(theirs)})."
        which = "the" if self.options.changed else "the new" if self.baseline else "those"
        share = "all" if shown == count else f"{shown:,}"
        return (f"{text} This page shows {share} of {which} {self.noun}s." if count else text) + more

    @property
    def choices(self) -> dict[str, dict[str, int]]:
        """The values that each filter offers, with the number of failures on the page that have each."""
        found: dict[str, Counter[str]] = {}
        for section in self.sections:
            for card in section.failures:
                for name, value in {"benchmark": section.name, **card.filters}.items():
                    found.setdefault(name, Counter())[value] += 1
        return {
            name: {value: values[value] for value in sorted(values, key=_natural_order) if value}
            for name, values in found.items()
            if len(values) > 1
        }


def _natural_order(text: str) -> list[str | float]:
    """Return a key that puts radius 5 before radius 20."""
    parts = re.split(r"(-?[0-9]+(?:\.[0-9]+)?)", text.lower())
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def render(page: GalleryPage) -> bytes:
    """Return the page as HTML. A picture that several cards show is stored once."""
    folder = files("benchbench._report.gallery")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Markup is a subclass of str, and holds the template's own output.
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Messages may quote paths and passwords.
    environment.filters |= {"shareable": shareable, "sides": sides, "sides_text": sides_text}
    numbers: dict[bytes, int] = {}

    def stored(png: bytes) -> tuple[int, str | None]:
        is_new = png not in numbers
        return numbers.setdefault(png, len(numbers)), base64.b64encode(png).decode() if is_new else None

    # The script is the same in every gallery, so no name can become code.
    script = folder.joinpath("filters.js").read_text(encoding="utf-8")
    template = environment.from_string(folder.joinpath("page.html.jinja").read_text(encoding="utf-8"))
    return template.render(
        page=page,
        stored=stored,
        script=script,
        script_hash=script_hash(script),
        generator=GENERATOR,
        most=MAX_FAILURES,
    ).encode()
