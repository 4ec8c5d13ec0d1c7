"""The user's own preprocessing: --transform, or none at all under --preprocess none.

In both cases the images decide the input size, so it is taken from the first of them.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import Transformed
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import assumption, warn
from benchbench._core.sizes import size_of, size_text
from benchbench._data.containers.base import UnreadableImage, reason_of
from benchbench._data.decode.pixels import UnfitImage, read_image, without_border
from benchbench._data.index import ImageIndex
from benchbench._data.plan import DataPlan
from benchbench._models.loaded_model import LoadedModel
from benchbench._models.preprocessing import UNCHANGED, describe_normalisation, resolve_preprocessing
from benchbench._options import ModelOptions, Options

_MAX_TRIES = 20


def _first_images(image_index: ImageIndex) -> Iterator[tuple[Image.Image, str] | BenchbenchError]:
    """Yield each of a set's first images and where it is, or the error that says why it cannot be read."""
    benchmark = image_index.benchmark
    with closing(image_index.all_items()) as items:
        for item in islice(items, _MAX_TRIES):
            try:
                image = read_image(item.read()[0], benchmark.source.exif_rule, benchmark.source.bit_depth)[0]
                yield without_border(image, benchmark.border), item.locate()
            except UnfitImage as error:
                yield error.at(item.locate())
            except (OSError, UnreadableImage) as error:
                yield BenchbenchError(f"Cannot read the image {item.locate()}: {reason_of(error)}.")


def _example(data: DataPlan, flag: str) -> tuple[Image.Image, str]:
    """Return the run's first readable image, and where it is."""
    failures = []
    for image_index in data.values():
        for found in _first_images(image_index):
            if not isinstance(found, BenchbenchError):
                return found
            failures.append(f"None of the first can be read. {found}")
    cause = failures[0] if failures else f"Give {option('data')}."
    raise BenchbenchError(f"{flag} needs an image to find the input size. {cause}")


def with_checked_transform(options: Options, data: DataPlan) -> Options:
    """Return the options with --transform loaded, checked and turned into a geometry."""
    if options.data.transform is None:
        return options
    from benchbench._models.user_transform import as_geometry

    image, where = _example(data, option("transform"))
    try:
        geometry = as_geometry(options.data.transform, image)
    except UnfitImage as error:
        raise error.at(where) from error.__cause__
    _refuse_contradictions(geometry, options.model)
    if options.model.interpolation:
        warn(f"{option('interpolation')} is not used: the transform does its own resizing.")
    for image_index in dict.fromkeys(data.values()):
        _warn_of_second_crop(image_index, geometry)
    if geometry.draws and any(isinstance(benchmark, ComputedBenchmark) for benchmark in data):
        # From another thread, it would take numbers from the generators that perturbations have seeded.
        options = replace(options, run=replace(options.run, workers=0))
    return replace(options, data=replace(options.data, transform=geometry))


def _refuse_contradictions(geometry: Transformed, flags: ModelOptions) -> None:
    if flags.input_size not in (None, geometry.size):
        raise BenchbenchError(
            f"The transform returns {size_text(geometry.size)} px images. Leave {option('input_size')} out."
        )
    for key, stated in geometry.stated.items():
        given = getattr(flags, key)
        if given and not (given == stated if isinstance(given, str) else np.allclose(given, stated)):
            step = "returns one channel" if isinstance(given, str) else f"normalises with another {key}"
            raise BenchbenchError(f"The transform {step}. Leave {option(key)} out.")


def _warn_of_second_crop(image_index: ImageIndex, geometry: Transformed) -> None:
    benchmark = image_index.benchmark
    if not (benchmark.manifest.corruptions and benchmark.is_precropped):
        return
    for image, _ in islice((found for found in _first_images(image_index) if isinstance(found, tuple)), 1):
        stored = np.asarray(image).transpose(2, 0, 1) / 255
        with suppress(UnfitImage):
            if (seen := geometry(image)).shape != stored.shape or not np.allclose(seen, stored, atol=1e-3):
                warn(
                    f"{benchmark.name}: Its files are already resized and cropped, and the transform changes "
                    "them again. Resampling weakens most corruptions. For figures that compare with "
                    f"published ones, leave {option('transform')} out."
                )


def with_user_preprocessing(loaded: LoadedModel, data: DataPlan, options: Options) -> LoadedModel:
    """Return the model with what the transform, or else the unresized images, say about its input.

    Where that overrules the model's own record, an assumption says so.
    """
    hints, geometry = loaded.hints, options.data.transform
    stated: dict[str, Any]
    if isinstance(geometry, Transformed):
        source = "the transform"
        # A tensor goes to the model as it is, as in the user's own loop.
        is_final = geometry.gives_floats and not loaded.has_fixed_preprocessing
        stated = {"input_size": geometry.size, "transform": geometry.digest}
        stated |= {**(UNCHANGED if is_final else {}), **geometry.stated}
        hints = replace(hints, knows_channels=hints.knows_channels or geometry.gives_floats)
    else:
        source = f"{option('preprocess', 'none')}"
        stated = {"input_size": size_of(*_example(data, source)[0].size[::-1])}
    # Nothing is resized with it, so it is no assumption.
    stated["interpolation"] = resolve_preprocessing(hints.with_flags(options.model))[0]["interpolation"]
    overruled = [
        f"{size_text(theirs)} px input" if key == "input_size" else describe_normalisation({key: theirs})
        for key in ("input_size", "mean", "std")
        if key in stated and (theirs := hints.recorded.get(key)) and not getattr(options.model, key)
        if not np.allclose(theirs, stated[key], atol=1e-3)
    ]
    assumed = (
        f"The model records {' and '.join(overruled)}, which {source} does not give it. Assumed that this "
        f"is intended. To confirm, state the values in use with {option('input_size')}, {option('mean')} "
        f"and {option('std')}."
    )
    notices = [*loaded.notices, *([assumption(assumed)] if overruled else [])]
    return replace(loaded, hints=replace(hints, recorded={**hints.recorded, **stated}), notices=notices)
