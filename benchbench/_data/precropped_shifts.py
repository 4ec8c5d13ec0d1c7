"""Checks that a shift of corrupted crops is cropped and turned as its clean set is."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.geometry import ResizeAndCrop
from benchbench._benchmarks.own_tests import Shift
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import doubt
from benchbench._core.sizes import sides
from benchbench._data.index import ImageIndex
from benchbench._options import DataOptions
from benchbench._results.made_set import MadeSet, read_made_set
from benchbench._results.schema import ModelInfo


def check_same_framing(shift: Benchmark, model: ModelInfo, options: DataOptions) -> None:
    """Raise if the clean set's default framing is not the one that the shift's files were cropped with.

    Retention would then measure the crop as well as the corruption.
    """
    if not (isinstance(shift, Shift) and shift.cropped_size and shift.has_clean_set and shift.own_classes):
        return
    if options.preprocess or options.transform is not None:
        return
    made, clean = _made_set(shift, options), shift.source
    small = clean.small_side(model, None)
    if small and (small == shift.cropped_size or not made):
        return  # Small images are corrupted whole.
    theirs, ours = made.framing if made else "standard", clean.preprocess_for(None, model)
    made_for = model.model_copy(update={"input_size": shift.cropped_size})
    if theirs != ours and _part_shown(clean, made_for, theirs) != _part_shown(clean, model, ours):
        raise BenchbenchError(
            f"The files of {shift.name} {'were' if made else 'seem to have been'} cropped as by --preprocess "
            f"{theirs}, and {model.arch} would see the clean images as by --preprocess {ours}. Write them "
            f"again with `data corrupt --preprocess {ours}`, or give this command the --preprocess that they "
            "were made with."
        )


def with_orientation_doubt(shift: ImageIndex, sets: Sequence[ImageIndex], options: DataOptions) -> ImageIndex:
    """Return a shift's index, in doubt if `data corrupt` left sideways what the clean set turns upright."""
    made = _made_set(shift.benchmark, options)
    is_turned = any(
        found.has_turned_images for found in sets if found.benchmark.name == shift.benchmark.clean
    )
    if not made or made.exif == "apply" or not is_turned:
        return shift
    text = (
        "Its files may have been made without turning the photographs upright, as the clean ones now are. "
        "Write them again with `data corrupt`, or give this command --exif ignore."
    )
    return replace(shift, notices=[*shift.notices, doubt("unpaired", text)])


def _made_set(shift: Benchmark, options: DataOptions) -> MadeSet | None:
    source = dict(options.shifts or ()).get(shift.name)
    return read_made_set(source) if isinstance(source, Path) and source.is_dir() else None


def _part_shown(clean: Benchmark, model: ModelInfo, preprocess: str) -> tuple[float, bool]:
    """Return the share of a side that the crop keeps, and whether the longer side loses more."""
    geometry = clean.geometry(Condition(), model, preprocess)
    if not isinstance(geometry, ResizeAndCrop):
        return 1, False
    share = round(max(sides(geometry.size)) / max(sides(geometry.resize)), 2)
    return share, not (geometry.squash or isinstance(clean.usual_size, int))
