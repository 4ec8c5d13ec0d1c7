"""A gallery's content, and its rendering as one HTML page that needs no other file."""

import base64
import hashlib
import re
from collections import Counter
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2

from benchbench._benchmarks.base import Condition
from benchbench._core.text import printable
from benchbench._report.gallery.rows import Row
from benchbench._report.gallery.stale import GENERATOR


@dataclass(frozen=True)
class Figure:
    """One picture, with the model's answer to it."""

    caption: str
    png: bytes | None
    """The picture, or None for a clean image whose file is not at hand."""
    row: Row | None
    """The model's answer, or None if the run did not score this picture."""
    is_rounded: bool = False


@dataclass(frozen=True)
class Card:
    """One image under one condition, beside its clean form if it has one."""

    image: str
    label: str
    condition: Condition
    figure: Figure
    clean: Figure | None = None
    baseline: Row | None = None

    @property
    def figures(self) -> list[Figure]:
        """The figures in the order in which they are shown."""
        return [self.clean, self.figure] if self.clean else [self.figure]

    @property
    def filters(self) -> dict[str, str]:
        """Its value for each of the page's filters. A corruption's severities share one condition."""
        condition = self.condition
        name = "" if condition == Condition() else condition.corruption or condition.key
        return {"condition": name, "severity": str(condition.severity or ""), "class": self.label}


@dataclass
class Section:
    """One benchmark's cards, and what must be said about them."""

    name: str
    title: str
    terms: str
    doubts: list[str]
    """The run's own warnings that put this benchmark's counts in doubt."""
    summary: str = ""
    problems: list[str] = field(default_factory=list)
    """What is not shown and why, with the way out."""
    failures: list[Card] = field(default_factory=list)
    example: list[Card] = field(default_factory=list)
    """One image under the benchmark's conditions."""
    example_summary: str = ""

    @property
    def is_rounded(self) -> bool:
        """Whether the model got values between the 256 levels in any of its pictures."""
        return any(item.is_rounded for card in (*self.failures, *self.example) for item in card.figures)


@dataclass(frozen=True)
class Page:
    """The whole content of a gallery."""

    title: str
    lead: list[str]
    warnings: list[str]
    sections: list[Section]
    height: int
    width: int
    """The size of every picture, which is the model's input size."""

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


def render(page: Page) -> bytes:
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
    numbers: dict[bytes, int] = {}

    def stored(png: bytes) -> tuple[int, str | None]:
        is_new = png not in numbers
        return numbers.setdefault(png, len(numbers)), base64.b64encode(png).decode() if is_new else None

    # The script is the same in every gallery, so no name can become code.
    script = folder.joinpath("filters.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = environment.from_string(folder.joinpath("page.html.jinja").read_text(encoding="utf-8"))
    return template.render(
        page=page, stored=stored, script=script, digest=digest, generator=GENERATOR
    ).encode()
