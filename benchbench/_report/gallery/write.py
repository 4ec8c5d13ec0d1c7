"""The filling of a gallery up to its size limit, and the writing of its file."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import PIL

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import warn
from benchbench._core.sizes import sides
from benchbench._core.text import counted, in_bytes, shareable
from benchbench._data.decode.pixels import refusing_truncated_images
from benchbench._data.plan import DataPlan
from benchbench._metrics.result import Result
from benchbench._options import DataOptions, GalleryOptions, UserFunction
from benchbench._report.gallery import wording
from benchbench._report.gallery.cards import Cards
from benchbench._report.gallery.failures import Failures, choose_failures
from benchbench._report.gallery.files import list_sets, sets_of
from benchbench._report.gallery.page import Card, Page, Section, render
from benchbench._report.gallery.replay import Replay
from benchbench._report.gallery.stale import is_gallery
from benchbench._results.files import check_replaceable, output_file

# The examples come first, and may take this share of the page.
_EXAMPLES_SHARE = 0.7
# These are estimates of the markup around the pictures. The rendered page is measured too.
_PAGE_BYTES, _CARD_BYTES = 20_000, 1_200

_Chosen = Mapping[str, Failures | str]


@dataclass(frozen=True)
class WrittenGallery:
    """A summary of what a gallery holds, which prints as one sentence."""

    path: Path
    size: int
    shown: int
    failures: int
    """How many failures there are in all, in the benchmarks whose failures were counted."""

    def __str__(self) -> str:
        return (
            f"Wrote {self.path} ({in_bytes(self.size)}), with pictures of {self.shown:,} of "
            f"{counted(self.failures, 'failure')}."
        )


def write_gallery(
    result: Result,
    data: DataPlan,
    out: Path,
    *,
    transform: UserFunction | None = None,
    baseline: Result | None = None,
    options: GalleryOptions | None = None,
) -> WrittenGallery:
    """Write the gallery of a run whose data is listed already.

    What cannot be shown is explained on the page and in a warning, and raises no error.
    """
    check_replaceable(out, is_gallery)
    options = options or GalleryOptions()
    replay = Replay(result, sets_of(data), transform, planned={item.name: item for item in data})
    chosen = choose_failures(result, baseline, options)
    return _write(*_fitted(replay, baseline, chosen, options), chosen, out)


def list_and_write_gallery(
    result: Result, baseline: Result | None, data: DataOptions, options: GalleryOptions, out: Path
) -> WrittenGallery:
    """Write the gallery of a stored run, listing only the data that its pictures need.

    Raises:
        BenchbenchError: If no benchmark can be shown. No file is written then.
    """
    check_replaceable(out, is_gallery)
    chosen = choose_failures(result, baseline, options)
    sets = list_sets([item for item in chosen.values() if isinstance(item, Failures)], data)
    replay = Replay(result, sets, data.transform, dict(data.perturbations or ()))
    page, html = _fitted(replay, baseline, chosen, options)
    if all(section.problems and not (section.failures or section.example) for section in page.sections):
        problems = [f"{section.name}: {text}" for section in page.sections for text in section.problems]
        raise BenchbenchError(f"There is no picture to show. {' '.join(problems)}")
    return _write(page, html, chosen, out)


def _write(page: Page, html: bytes, chosen: _Chosen, out: Path) -> WrittenGallery:
    for text in page.warnings:
        warn(f"Gallery: {text}")
    for section in page.sections:
        for text in section.problems:
            warn(f"Gallery of {section.name}: {text}")
    with output_file(out) as stream:
        stream.write(html)
    failures = sum(item.count for item in chosen.values() if isinstance(item, Failures))
    return WrittenGallery(out, len(html), sum(len(section.failures) for section in page.sections), failures)


@dataclass(frozen=True)
class _Queue:
    """The supply of cards for one list on the page."""

    section: Section
    taken: list[Card]
    cards: Iterator[Card]


class _Budget:
    """A running count of bytes, spent on cards from several queues in turn."""

    def __init__(self) -> None:
        self._spent = _PAGE_BYTES
        self._pictures: set[bytes] = set()
        self.additions: list[list[Card]] = []
        """The list that each card went to, in the order in which they were taken."""

    def fill(self, queues: list[_Queue], limit: float) -> None:
        """Take cards until each queue is empty, or its next card would pass the limit."""
        waiting = deque(queues)
        while waiting:
            queue = waiting.popleft()
            try:
                card = next(queue.cards, None)
            except BenchbenchError as error:
                if str(error) not in queue.section.problems:
                    queue.section.problems.append(str(error))
                continue
            if card is None:
                continue
            new = {figure.png for figure in card.figures if figure.png} - self._pictures
            if (spent := self._spent + _CARD_BYTES + sum(map(len, new)) * 4 // 3) <= limit:
                self._spent = spent
                self._pictures |= new
                queue.taken.append(card)
                self.additions.append(queue.taken)
                waiting.append(queue)
            elif not queue.taken:
                what = "failure" if queue.taken is queue.section.failures else "example of its conditions"
                queue.section.problems.append(
                    f"No {what} fits on the page. Give `benchbench gallery` a larger --max-mb, or fewer "
                    "--benchmarks."
                )


def _fitted(
    replay: Replay, baseline: Result | None, chosen: _Chosen, options: GalleryOptions
) -> tuple[Page, bytes]:
    """Return the page with as many cards as its size allows, and its HTML."""
    result, limit = replay.result, options.max_mb * 10**6
    sections, examples, failures = [], [], []
    for name, found in chosen.items():
        benchmark = recorded_benchmark(name, result.benchmarks[name])
        doubts = [*(result.model.warnings or ()), *(result.benchmarks[name].doubts or ())]
        sections.append(section := Section(name, benchmark.short_title, benchmark.manifest.terms, doubts))
        if isinstance(found, str):
            section.problems.append(found)
            continue
        try:
            cards = Cards(replay, found, section.problems)
        except BenchbenchError as error:
            section.problems.append(str(error))
            continue
        examples.append(_Queue(section, section.example, cards.example()))
        failures.append(_Queue(section, section.failures, cards.failures()))
    budget = _Budget()
    with refusing_truncated_images():
        budget.fill(examples, _EXAMPLES_SHARE * limit)
        budget.fill(failures, limit)
    while True:
        page = Page(
            wording.title(result, baseline),
            wording.lead(result, baseline, options),
            list(wording.warnings(result, baseline, PIL.__version__)),
            [_finished(section, chosen[section.name], result, baseline) for section in sections],
            *sides(result.model.input_size),
        )
        if len(html := render(_without_places(page))) <= limit or not budget.additions:
            return page, html
        # Very long names have passed the estimate.
        for _ in range(1 + len(budget.additions) // 20):
            budget.additions.pop().pop()


def _without_places(page: Page) -> Page:
    """Return the page without the paths and passwords that its messages may quote."""

    def clean(texts: list[str]) -> list[str]:
        return list(map(shareable, texts))

    sections = [
        replace(section, doubts=clean(section.doubts), problems=clean(section.problems))
        for section in page.sections
    ]
    return replace(page, title=shareable(page.title), warnings=clean(page.warnings), sections=sections)


def _finished(section: Section, found: Failures | str, result: Result, baseline: Result | None) -> Section:
    """Return a section with its summaries, and its cards in the order in which they are shown."""
    if isinstance(found, str):
        return section
    place = {condition: code for code, condition in enumerate(found.benchmark.conditions)}

    def order(card: Card) -> tuple[bool, int, str, str]:
        # The failures that a condition caused come before those that the clean image has too.
        is_wrong_anyway = bool(card.clean and card.clean.row and not card.clean.row.is_right)
        return is_wrong_anyway, place[card.condition], card.label.lower(), card.image

    example = sorted(section.example, key=order)
    conditions = len(found.example.conditions) if found.example else 0
    return replace(
        section,
        summary=wording.summary(result, baseline, found, len(section.failures)),
        failures=sorted(section.failures, key=order),
        example=example,
        example_summary=wording.example_summary(example, conditions) if example else "",
    )
