"""Narrowing of an `ImageIndex` to the images that --quick, --sample or --subset selects."""

import hashlib
import re
from collections.abc import Collection, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchbench._benchmarks.base import Benchmark, val_number
from benchbench._benchmarks.sampling import Draw, Plan, class_of, passes_for
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import warn
from benchbench._core.user_files.text import content_lines, read_text
from benchbench._data.index import ImageIndex, evenly
from benchbench._metrics.checks import is_official_set
from benchbench._results.schema import Sample, Subset
from benchbench._stats.intervals import Codes

# Of the sorted val numbers in RobustBench's helper_files/imagenet_test_image_ids.txt, joined by spaces.
_PUBLISHED = {"robustbench": "8bd4ebd803b6119fe1766bcd34925703fe025b5d527d5dda9905e02bcddebd8b"}
_WNID = re.compile(r"\bn[0-9]{8}\b", re.IGNORECASE)
_EXAMPLE = "n01440764/ILSVRC2012_val_00000293.JPEG"
_MAX_HEADER_LINES = 3


def on_subset(image_indexes: list[ImageIndex], name: str, path: Path) -> list[ImageIndex]:
    """Narrow the sets made from ImageNet val to the images listed in a file. Other sets stay whole."""
    classes = _read_list(path)
    digest = hashlib.sha256(" ".join(map(str, sorted(classes))).encode()).hexdigest()
    subset = Subset(name=name, listed=len(classes), official=digest == _PUBLISHED[name])
    if whole := [item.benchmark.name for item in image_indexes if not item.benchmark.shows_val_images]:
        if len(whole) == len(image_indexes):
            raise BenchbenchError(
                f"--subset lists ImageNet val images, which are not in {' or '.join(whole)}. Leave it out."
            )
        warn(f"--subset lists ImageNet val images, so it does not narrow {' or '.join(whole)}.")
    return [
        _narrowed(item, subset, classes, path) if item.benchmark.shows_val_images else item
        for item in image_indexes
    ]


def _read_list(path: Path) -> dict[int, str | None]:
    """Return the numbers of the listed val images, each with its wnid where the list gives one."""
    classes: dict[int, str | None] = {}
    for count, (line_number, line) in enumerate(content_lines(read_text(path, "list of images")).items()):
        number, wnid = val_number(line), _WNID.search(line)
        is_header = number is None and not classes and not wnid and count < _MAX_HEADER_LINES
        if is_header:
            continue
        if number is None or line.lower().count("ilsvrc2012_val_") > 1:
            raise BenchbenchError(
                f"Line {line_number} of {path} does not name one val image: {line[:80]}. "
                f"Write one a line, as in {_EXAMPLE}."
            )
        classes[number] = wnid[0].lower() if wnid else None
    if not classes:
        raise BenchbenchError(f"{path} names no val image. Write one a line, as in {_EXAMPLE}.")
    return classes


def _narrowed(
    image_index: ImageIndex, subset: Subset, classes: dict[int, str | None], path: Path
) -> ImageIndex:
    if image_index.sample and image_index.benchmark.subset != subset:
        raise BenchbenchError(
            f"{image_index.where} is a packed sample, drawn without this list. Give --subset the whole set."
        )

    def is_listed(image: str) -> bool:
        if (number := val_number(image)) not in classes:
            return False
        if (wnid := classes[number or 0]) not in (None, class_of(image)):
            raise BenchbenchError(
                f"{image_index.where} has {image}, which {path} puts in {wnid}. Check the labels of both."
            )
        return True

    benchmark = replace(image_index.benchmark, subset=subset)
    # The extra corruptions, which come last, have no errors on the subset to divide by.
    known = set(benchmark.conditions)
    narrowed = image_index.with_images(is_listed)
    narrowed = replace(narrowed.only(np.flatnonzero(narrowed.condition < len(known))), benchmark=benchmark)
    if not len(narrowed):
        raise BenchbenchError(
            f"None of the images in {path} is in {image_index.where}. Use a copy that keeps val's file names."
        )
    return narrowed


def sampled(
    image_index: ImageIndex, budget: int | None, seed: int, partners: Set[str] = frozenset()
) -> ImageIndex:
    """Return the planned part of a set. No budget stands for --quick.

    A clean set also keeps the source images in `partners`, which retention needs. They are no part of
    its own sample.
    """
    benchmark = image_index.benchmark
    if image_index.sample and image_index.turn is not None:
        return _from_pack(image_index, image_index.sample, image_index.turn, budget, seed)
    if budget is None and len(benchmark.conditions) == 1:
        return image_index
    passes_for(benchmark, budget, 1)  # Refuses a small budget.
    sources = _sources(image_index)
    if not sources:
        return image_index  # Only extra corruptions, which make an incomplete result either way.
    plan = Draw(sources, seed, budget, of_whole_set=_is_whole(benchmark, sources)).plan(benchmark)

    place = [plan.draw.positions.get(benchmark.source_of(image), -1) for image in image_index.ids]
    slot = np.array([plan.slots.get(condition, -1) for condition in benchmark.conditions])
    scored = np.flatnonzero((slot >= 0)[image_index.condition])
    turn = plan.turns(
        np.array(place, dtype=np.int64)[image_index.image[scored]], slot[image_index.condition[scored]]
    )
    beyond = frozenset(source for source in partners & sources if plan.draw.positions[source] >= plan.passes)
    is_partner = np.array([benchmark.source_of(image) in beyond for image in image_index.ids], dtype=bool)

    planned = replace(
        image_index.only(scored[(turn < plan.passes) | is_partner[image_index.image[scored]]]),
        sample=plan.record,
        plan=plan,
        partners=beyond,
    )
    _check_same_images(image_index, planned, plan)
    return planned


def planned_sources(image_index: ImageIndex) -> set[str]:
    """Return the source images that a sampled index will score."""
    if plan := image_index.plan:
        return {source for source, position in plan.draw.positions.items() if position < plan.passes}
    return set(map(image_index.benchmark.source_of, image_index.ids))


def drawn(image_index: ImageIndex, most: int | None, budget: int | None, seed: int) -> ImageIndex:
    """Return the clean images for a benchmark that is computed from them.

    It keeps at most `most` images and draws their order. Conditions are assigned later, because they depend
    on the model's input size.
    """
    benchmark = image_index.benchmark
    ids = sorted(image_index.ids)
    sources = [benchmark.source_of(image) for image in ids]
    is_whole = image_index.sample.of_whole_set if image_index.sample else _is_whole(benchmark, sources)
    chosen = evenly(len(ids), most or len(ids))
    draw = Draw((sources[place] for place in chosen), seed, budget, of_whole_set=is_whole)
    kept = {ids[place] for place in chosen if draw.positions[sources[place]] < (budget or len(draw))}
    return replace(
        image_index.with_images(kept.__contains__),
        draw=draw,
        listed=image_index.listed or len(ids),
    )


def _sources(image_index: ImageIndex) -> set[str]:
    """Return the source images of the scored conditions."""
    benchmark = image_index.benchmark
    required = set(benchmark.required_conditions)
    is_required = np.array([condition in required for condition in benchmark.conditions])
    images = np.unique(image_index.image[is_required[image_index.condition]])
    return {benchmark.source_of(image_index.ids[image]) for image in images}


def _is_whole(benchmark: Benchmark, sources: Collection[str]) -> bool:
    return is_official_set(benchmark, np.unique(list(map(class_of, sources)), return_counts=True)[1])


def _check_same_images(whole: ImageIndex, planned: ImageIndex, plan: Plan) -> None:
    """Raise if the conditions do not hold the same images, which would leave holes in the plan."""
    benchmark = whole.benchmark
    present = [
        code for code in np.unique(whole.condition).tolist() if benchmark.conditions[code] in plan.slots
    ]
    expected = plan.passes * len(present) / len(plan.slots)
    if len(np.unique(planned.condition)) < len(present) or len(planned) < expected / 2:
        raise BenchbenchError(
            f"The conditions in {whole.where} do not show the same images: it has only {len(planned):,} of "
            f"the {plan.passes:,} files planned. Run it without --quick and --sample, or use a whole copy."
        )


def _from_pack(
    image_index: ImageIndex, held: Sample, turn: Codes, budget: int | None, seed: int
) -> ImageIndex:
    passes = passes_for(image_index.benchmark, budget, held.drawn_from)
    if passes > held.passes:
        raise BenchbenchError(
            f"{image_index.where} holds a sample of {held.passes:,} passes, not the {passes:,} that "
            f"{f'--sample {budget}' if budget else '--quick'} asks for. Leave that flag out, or pack again "
            "with it."
        )
    if seed != held.seed:
        warn(f"{image_index.where} was packed with --seed {held.seed}, so its sample keeps that seed.")
    return replace(
        image_index.only(np.flatnonzero(turn < passes)), sample=held.model_copy(update={"passes": passes})
    )
