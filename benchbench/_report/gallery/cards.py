"""Cards for a benchmark's chosen rows. Each picture is made only once it is wanted."""

import io
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import counted
from benchbench._data.decode.pixels import Pixels
from benchbench._metrics.base import Outcomes
from benchbench._report.gallery.failures import Failures
from benchbench._report.gallery.files import Frames, flags_for
from benchbench._report.gallery.page import Card, Figure
from benchbench._report.gallery.replay import Replay
from benchbench._report.gallery.rows import CleanRows, Row, has_originals, row_at

_CLEAN = "clean"


class Cards:
    """The maker of one benchmark's cards. Whatever it cannot show, it explains in `problems`."""

    def __init__(self, replay: Replay, failures: Failures, problems: list[str]) -> None:
        self._replay, self._failures, self._problems = replay, failures, problems
        self._clean_figures: dict[str, Figure] = {}
        benchmark = failures.benchmark
        self._perturb = replay.perturber(benchmark) if isinstance(benchmark, ComputedBenchmark) else None

    def failures(self) -> Iterator[Card]:
        """Yield a card for each chosen failure, in the order of choice."""
        failures = self._failures
        if not failures.count:
            return
        frames, originals = self._frames(failures.chosen), self._originals(failures.clean)
        if has_originals(failures.benchmark) and not self._perturb and not originals:
            self._note(
                "The run has no clean images that pair with these, so none stands beside them. Run both "
                "sets in one eval command."
            )
        for place, pixels in enumerate(frames.pixels):
            if pixels is None:
                continue
            row = row_at(failures.chosen, place)
            yield Card(
                row.image,
                row.label,
                row.condition,
                self._perturbed(pixels, row.image, row.condition, row),
                self._clean(row.source, originals.get(place), pixels),
                row_at(failures.baseline, place) if failures.baseline else None,
            )

    def example(self) -> Iterator[Card]:
        """Yield one image under each condition, in an order of which any first part is spread evenly."""
        if not (example := self._failures.example):
            return
        first = example.rows.only(np.zeros(1, np.int64))
        if (pixels := self._frames(first).pixels[0]) is None:
            return
        rows = [row_at(example.rows, place) for place in range(len(example.rows.source))]
        scored, image, label = {row.condition: row for row in rows}, rows[0].image, rows[0].label
        clean = self._clean(rows[0].source, self._originals(example.clean).get(0), pixels)
        # Sorting by the reversed binary digits gives 0, 4, 2, 6, 1, 5, 3, 7.
        for place in sorted(range(len(example.conditions)), key=lambda place: f"{place:032b}"[::-1]):
            condition = example.conditions[place]
            figure = self._perturbed(pixels, image, condition, scored.get(condition))
            yield Card(image, label, condition, figure, clean)

    def _note(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.append(problem)

    def _frames(self, rows: Outcomes) -> Frames:
        frames = self._replay.frames(rows)
        if lacking := frames.lacking:
            self._note(
                f"Left out {counted(len(lacking), 'picture')}, such as {lacking[0]}, because the data lacks "
                "the file or its bytes are not those that the model was shown. Give the copy that the run "
                f"scored with {flags_for(rows.benchmark)}, or run eval again."
            )
        return frames

    def _originals(self, clean: CleanRows | None) -> dict[int, tuple[Row, Pixels | None]]:
        """Return the clean row and pixels of each place whose original the run scored."""
        if not clean or not len(places := np.flatnonzero(clean.position >= 0)):
            return {}
        rows = clean.outcomes.only(clean.position[places])
        try:
            pixels = self._frames(rows).pixels
        except BenchbenchError as error:
            self._note(f"The clean images have no pictures. {error}")
            pixels = [None] * len(places)
        return {place: (row_at(rows, own), pixels[own]) for own, place in enumerate(places.tolist())}

    def _clean(
        self, source: str, original: tuple[Row, Pixels | None] | None, unperturbed: Pixels
    ) -> Figure | None:
        if source not in self._clean_figures and (original or self._perturb):
            # The clean set may be cropped in another way, and its answer must stand under its own pixels.
            row, pixels = original or (None, self._perturb.resized(unperturbed) if self._perturb else None)
            self._clean_figures[source] = self._figure(_CLEAN, pixels, row)
        return self._clean_figures.get(source)

    def _perturbed(self, pixels: Pixels, image: str, condition: Condition, row: Row | None) -> Figure:
        caption = condition.key
        if condition.corruption:
            caption = f"{condition.corruption}, severity {condition.severity}"
        elif condition == Condition():
            caption = "perturbed" if self._perturb else "prediction"
        return self._figure(
            caption, self._perturb(pixels, image, condition) if self._perturb else pixels, row
        )

    def _figure(self, caption: str, pixels: Pixels | None, row: Row | None) -> Figure:
        if pixels is None:
            return Figure(caption, None, row)
        levels, is_rounded = self._replay.as_bytes(pixels)
        # On photographs, run-length coding is about as small as the default, and several times as fast.
        Image.fromarray(levels).save(png := io.BytesIO(), "PNG", compress_type=zlib.Z_RLE)
        return Figure(caption, png.getvalue(), row, is_rounded)
