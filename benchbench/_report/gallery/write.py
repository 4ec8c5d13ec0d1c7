"""The making of a gallery's cards up to its size limit, and the writing of its file."""

import io
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.display import display_of
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import warn
from benchbench._core.text import counted, in_bytes
from benchbench._data.decode.pixels import Pixels, refusing_truncated_images
from benchbench._data.plan import DataPlan
from benchbench._metrics.base import Outcomes
from benchbench._metrics.result import Result
from benchbench._options import DataOptions, GalleryOptions, UserFunction
from benchbench._report.gallery import is_gallery
from benchbench._report.gallery.failures import Answer, CleanRows, Failures, answer_at, choose_failures
from benchbench._report.gallery.page import BenchmarkSection, CardPicture, GalleryPage, ImageCard, render
from benchbench._report.gallery.replay import Replay, Sets, pixel_source
from benchbench._results.files import check_replaceable, output_file

# The examples come first, and may take this share of the page.
_EXAMPLES_SHARE = 0.7
# These are estimates of the markup around the pictures. The rendered page is measured too.
_PAGE_BYTES, _CARD_BYTES = 20_000, 1_200


@dataclass(frozen=True)
class WrittenGallery:
    """A summary of what a gallery holds, which prints as one sentence."""

    path: Path
    size: int
    shown: int
    failures: int
    """How many failures there are in all, in the benchmarks whose failures were counted."""
    noun: str

    def __str__(self) -> str:
        return (
            f"Wrote {self.path} ({in_bytes(self.size)}), with pictures of {self.shown:,} of "
            f"{counted(self.failures, self.noun)}."
        )


def write_gallery(
    result: Result,
    data: DataPlan,
    out: Path,
    *,
    transform: UserFunction | None,
    options: GalleryOptions | None,
) -> WrittenGallery:
    """Write the gallery of a run whose data is listed already.

    What cannot be shown is explained on the page and in a warning, and raises no error.
    """
    check_replaceable(out, is_gallery)
    whole = [found if found.before_sampling is None else found.before_sampling for found in data.values()]
    sets = {found.benchmark.name: found for found in whole}
    page = _empty_page(result, None, options or GalleryOptions())
    html = _filled(page, Replay(result, sets, transform, planned={item.name: item for item in data}))
    return _write(page, html, out)


def list_and_write_gallery(
    result: Result, baseline: Result | None, data: DataOptions, options: GalleryOptions, out: Path
) -> WrittenGallery:
    """Write the gallery of a stored run, listing only the data that its pictures need.

    Raise, and write no file, if no benchmark can be shown.
    """
    check_replaceable(out, is_gallery)
    page = _empty_page(result, baseline, options)
    sets: Sets = {}
    for section in page.sections:
        if (found := section.found) and (found.count or found.example):
            pixel_source(found.benchmark).list_into(sets, found.chosen, data, with_clean=bool(found.clean))
    html = _filled(page, Replay(result, sets, data.transform, dict(data.perturbations or ())))
    if all(section.problems and not (section.failures or section.example) for section in page.sections):
        problems = [f"{section.name}: {text}" for section in page.sections for text in section.problems]
        raise BenchbenchError(f"There is no picture to show. {' '.join(problems)}")
    return _write(page, html, out)


def _empty_page(result: Result, baseline: Result | None, options: GalleryOptions) -> GalleryPage:
    """Return the page with its counts and its chosen rows, but no cards."""
    sections = []
    for name, found in choose_failures(result, baseline, options).items():
        benchmark = recorded_benchmark(name, result.benchmarks[name])
        doubts = [*(result.model.warnings or ()), *(result.benchmarks[name].doubts or ())]
        heading = display_of(benchmark).heading(benchmark)
        sections.append(section := BenchmarkSection(name, heading, benchmark.manifest.terms, doubts))
        if isinstance(found, str):
            section.note(found)
        else:
            section.found = found
    return GalleryPage(result, baseline, options, sections)


def _write(page: GalleryPage, html: bytes, out: Path) -> WrittenGallery:
    for text in page.warnings():
        warn(f"Gallery: {text}")
    for section in page.sections:
        for text in section.problems:
            warn(f"Gallery of {section.name}: {text}")
    with output_file(out) as stream:
        stream.write(html)
    failures = sum(section.found.count for section in page.sections if section.found)
    shown = sum(len(section.failures) for section in page.sections)
    return WrittenGallery(out, len(html), shown, failures, page.noun)


@dataclass(frozen=True)
class _Queue:
    """The supply of cards for one list on the page."""

    section: BenchmarkSection
    taken: list[ImageCard]
    cards: Iterator[ImageCard]


class _Budget:
    """A running count of bytes, spent on cards from several queues in turn."""

    def __init__(self) -> None:
        self._spent = _PAGE_BYTES
        self._pictures: set[bytes] = set()
        self.additions: list[list[ImageCard]] = []
        """The list that each card went to, in the order in which they were taken."""

    def fill(self, queues: list[_Queue], limit: float) -> None:
        """Take cards until each queue is empty, or its next card would pass the limit."""
        waiting = deque(queues)
        while waiting:
            queue = waiting.popleft()
            try:
                card = next(queue.cards, None)
            except BenchbenchError as error:
                queue.section.note(str(error))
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
                queue.section.note(
                    f"No {what} fits on the page. Give `benchbench gallery` a larger --max-mb, or fewer "
                    f"{option('benchmarks')}."
                )


def _filled(page: GalleryPage, replay: Replay) -> bytes:
    """Give the page as many cards as its size allows, and return its HTML."""
    limit, examples, failures = page.options.max_mb * 10**6, [], []
    for section in page.sections:
        try:
            if section.found:
                cards = _CardMaker(replay, section.found, section.note)
                examples.append(_Queue(section, section.example, cards.example()))
                failures.append(_Queue(section, section.failures, cards.failures()))
        except BenchbenchError as error:
            section.note(str(error))
    budget = _Budget()
    with refusing_truncated_images():
        budget.fill(examples, _EXAMPLES_SHARE * limit)
        budget.fill(failures, limit)
    while len(html := render(page)) > limit and budget.additions:
        # Very long names have passed the estimate.
        for _ in range(1 + len(budget.additions) // 20):
            budget.additions.pop().pop()
    return html


class _CardMaker:
    """The maker of one benchmark's cards. Each picture is made only once it is wanted."""

    def __init__(self, replay: Replay, failures: Failures, note: Callable[[str], None]) -> None:
        self._replay, self._failures, self._note = replay, failures, note
        self._clean_figures: dict[str, CardPicture] = {}
        self._source = pixel_source(failures.benchmark)
        self._perturb = self._source.perturber(replay)

    def failures(self) -> Iterator[ImageCard]:
        """Yield a card for each chosen failure, in the order of choice."""
        failures = self._failures
        if not failures.count:
            return
        frames, originals = self._frames(failures.chosen), self._originals(failures.clean)
        if self._source.has_originals and not self._perturb and not originals:
            self._note(
                "The run has no clean images that pair with these, so none stands beside them. Run both "
                "sets in one eval command."
            )
        for place, pixels in enumerate(frames):
            if pixels is None:
                continue
            row = answer_at(failures.chosen, place)
            yield ImageCard(
                row.image,
                row.label,
                row.condition,
                self._perturbed(pixels, row.image, row.condition, row),
                self._clean(row.source, originals.get(place), pixels),
                answer_at(failures.baseline, place) if failures.baseline else None,
            )

    def example(self) -> Iterator[ImageCard]:
        """Yield one image under each condition, in an order of which any first part is spread evenly."""
        if not (example := self._failures.example):
            return
        first = example.rows.only(np.zeros(1, np.int64))
        if (pixels := self._frames(first)[0]) is None:
            return
        rows = [answer_at(example.rows, place) for place in range(len(example.rows.source))]
        scored, image, label = {row.condition: row for row in rows}, rows[0].image, rows[0].label
        clean = self._clean(rows[0].source, self._originals(example.clean).get(0), pixels)
        # Sorting by the reversed binary digits gives 0, 4, 2, 6, 1, 5, 3, 7.
        for place in sorted(range(len(example.conditions)), key=lambda place: f"{place:032b}"[::-1]):
            condition = example.conditions[place]
            figure = self._perturbed(pixels, image, condition, scored.get(condition))
            yield ImageCard(image, label, condition, figure, clean)

    def _frames(self, rows: Outcomes) -> list[Pixels | None]:
        frames, source = self._replay.decoded(rows), pixel_source(rows.benchmark)
        absent = [answer_at(rows, place) for place, pixels in enumerate(frames) if pixels is None]
        files = dict.fromkeys((row.image, None if source.is_computed else row.condition) for row in absent)
        if files:
            self._note(
                f"Left out {counted(len(files), 'picture')}, such as {absent[0].image}, because the data "
                "lacks the file or its bytes are not those that the model was shown. Give the copy that the "
                f"run scored with {source.flags}, or run eval again."
            )
        return frames

    def _originals(self, clean: CleanRows | None) -> dict[int, tuple[Answer, Pixels | None]]:
        """Return the clean row and pixels of each place whose original the run scored."""
        if not clean or not len(places := np.flatnonzero(clean.position >= 0)):
            return {}
        rows = clean.outcomes.only(clean.position[places])
        try:
            pixels = self._frames(rows)
        except BenchbenchError as error:
            self._note(f"The clean images have no pictures. {error}")
            pixels = [None] * len(places)
        return {place: (answer_at(rows, own), pixels[own]) for own, place in enumerate(places.tolist())}

    def _clean(
        self, source: str, original: tuple[Answer, Pixels | None] | None, unperturbed: Pixels
    ) -> CardPicture | None:
        if source not in self._clean_figures and (original or self._perturb):
            # The clean set may be cropped in another way, and its answer must stand under its own pixels.
            row, pixels = original or (None, self._perturb.resized(unperturbed) if self._perturb else None)
            self._clean_figures[source] = self._figure("clean", pixels, row)
        return self._clean_figures.get(source)

    def _perturbed(self, pixels: Pixels, image: str, condition: Condition, row: Answer | None) -> CardPicture:
        caption = condition.key
        if condition.corruption:
            caption = f"{condition.corruption}, severity {condition.severity}"
        elif condition == Condition():
            caption = "perturbed" if self._perturb else "prediction"
        return self._figure(
            caption, self._perturb(pixels, image, condition) if self._perturb else pixels, row
        )

    def _figure(self, caption: str, pixels: Pixels | None, row: Answer | None) -> CardPicture:
        if pixels is None:
            return CardPicture(caption, None, row)
        levels, is_rounded = self._replay.as_bytes(pixels)
        # On photographs, run-length coding is about as small as the default, and several times as fast.
        Image.fromarray(levels).save(png := io.BytesIO(), "PNG", compress_type=zlib.Z_RLE)
        return CardPicture(caption, png.getvalue(), row, is_rounded)
