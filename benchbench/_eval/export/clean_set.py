"""The listing of the clean set that `data corrupt` reads, and the choice of how to crop its images."""

from pathlib import Path

from benchbench._benchmarks.base import Benchmark, Condition, val_number
from benchbench._benchmarks.builtin.clean_sets import Custom, ImageNet
from benchbench._benchmarks.builtin.generated_corruptions import GeneratedCorruptions
from benchbench._benchmarks.geometry import Geometry, PreCropped
from benchbench._benchmarks.registry import DATA_SETS, find_data_set
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import settle, warn
from benchbench._data.containers.open import open_containers
from benchbench._data.index import ImageIndex
from benchbench._data.labels.formats import read_labels
from benchbench._data.listing import list_images, with_image_facts
from benchbench._data.locate import Location, locate_data
from benchbench._data.splits import set_named
from benchbench._manifests import imagenet_indices
from benchbench._options import DataOptions, ModelOptions, Preprocess, fill, user_path
from benchbench._perturb.corruptions import CIFAR_SIDE
from benchbench._results.model_info import ModelInfo

_CLEAN_SETS = {name: benchmark for name, benchmark in DATA_SETS.items() if benchmark.is_clean}


def list_clean_set(source: str, options: DataOptions) -> tuple[Location, ImageIndex]:
    """Return the location and index of PATH or NAME=PATH. Without a name, the data shows which set it is."""
    name, separator, path = source.partition("=")
    if not (path if separator else source):
        raise BenchbenchError("The clean set's path is empty. Name its folder or archive.")
    is_named = bool(separator) and not user_path(source).exists() and "/" not in name
    benchmark = find_data_set(name) if is_named else _named_by_path(source)
    if not benchmark.is_clean:
        raise BenchbenchError(f"{benchmark.name} is not a clean set. Name one of {', '.join(_CLEAN_SETS)}.")
    (location,) = locate_data(
        fill(DataOptions, {"data": {benchmark.name: path if is_named else source}, "split": options.split})
    ).values()
    if not location.path.exists():
        raise BenchbenchError(f"{location.path} does not exist. Check the path.")
    if is_named:
        image_index = list_images(benchmark, location, options)
    else:
        image_index = _list_by_guess(benchmark, location, options)
    image_index = with_image_facts(image_index, options)
    # The class order affects no file's name or pixels, so that assumption is not shown.
    for notice in settle(
        str(location), [*image_index.notices, *image_index.left_out_notices], options.accept
    ):
        notice.tell()
    if options.labels and not image_index.uses_label_file:
        warn(f"{options.labels} is not used: the images have labels of their own.")
    return location, image_index


def _named_by_path(source: str) -> Benchmark:
    for benchmark in _CLEAN_SETS.values():
        if Path(source).name in [archive.file for archive in benchmark.manifest.archives]:
            return benchmark
    return _CLEAN_SETS.get(set_named("/".join(Path(source).parts[-2:])) or "", Custom())


def _list_by_guess(benchmark: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
    try:
        if options.classes:
            benchmark = Custom()
        elif benchmark.is_custom and _shows_imagenet(location, options):
            benchmark = ImageNet()
        return list_images(benchmark, location, options)
    except BenchbenchError as error:
        raise BenchbenchError(
            f"{error} (It was read as {benchmark.name}. For another of {', '.join(_CLEAN_SETS)}, give it as "
            "NAME=PATH.)"
        ) from None


def _shows_imagenet(location: Location, options: DataOptions) -> bool:
    benchmark = ImageNet(asked_split=options.split, label_column=options.label_column)
    parts = open_containers(benchmark, location).parts
    members = [member for part in parts for member in part.container.images()]
    classes = {label or folder.rpartition("/")[2] for _, folder, _, label in members}
    if options.labels:
        classes |= set(read_labels(options.labels, (), benchmark).labels.values())
    wnids = classes & imagenet_indices().keys()
    return 2 * len(wnids) >= len(classes) > 0 or any(val_number(name) for _, _, name, _ in members)


def framing(
    image_index: ImageIndex, options: ModelOptions, asked: Preprocess | None
) -> tuple[Geometry, Preprocess]:
    """Return how the corruptions benchmark frames the images for such a model, and that --preprocess.

    Without an input size, images get 224 px as for ImageNet-C, unless they are small or not to be resized.
    """
    clean, size = image_index.benchmark, options.input_size
    if size is None and (usual := clean.usual_size):
        if usual == CIFAR_SIDE:
            return clean.decoding(PreCropped(CIFAR_SIDE, "bilinear", CIFAR_SIDE)), "squash"
        size = usual if asked == "none" else None
    model = ModelInfo.model_construct(
        input_size=size or clean.standard_size, interpolation=options.interpolation or "bilinear"
    )
    benchmark = GeneratedCorruptions.of(clean, GeneratedCorruptions.Settings()).for_model(model, 0, asked)
    if whole := benchmark.perturbed_as:
        return whole, "squash"
    preprocess = benchmark.preprocess_for(asked, model)
    return benchmark.geometry(Condition(), model, preprocess), preprocess
