"""Corrupted copies of a clean set, which `data corrupt` writes in ImageNet-C's layout."""

import io
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import torch
from PIL import Image

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin.data_sets import Custom, ImageNet
from benchbench._benchmarks.builtin.perturbations import GeneratedCorruptions
from benchbench._benchmarks.geometry import Geometry, PreCropped
from benchbench._benchmarks.registry import DATA_SETS, find_data_set
from benchbench._benchmarks.source import val_number
from benchbench._core.device import choose_device
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import doubt, note, settle, warn
from benchbench._core.progress import progress
from benchbench._core.ranks import usable_cores
from benchbench._core.sizes import sides
from benchbench._core.text import counted, some_of
from benchbench._data.containers.base import UnreadableImage, is_clutter, is_image, read_entries
from benchbench._data.containers.open import open_containers
from benchbench._data.decode.batches import Decoded
from benchbench._data.decode.pixels import UnfitImage, read_facts, refusing_truncated_images, row_checksum
from benchbench._data.index import ImageIndex, ImageRef
from benchbench._data.labels.formats import read_labels
from benchbench._data.listing import list_images, with_image_facts
from benchbench._data.locate import Location, locate_data
from benchbench._data.plan import unreadable
from benchbench._data.splits import set_named
from benchbench._eval.loader import Loader, in_pieces
from benchbench._manifests import imagenet_indices
from benchbench._options import DataOptions, ModelOptions, Preprocess, RunOptions, fill, user_path
from benchbench._perturb import corruptions
from benchbench._perturb.corruptions import CIFAR_SIDE
from benchbench._perturb.corruptions.codec import RELEASE_QUALITY, to_jpeg
from benchbench._perturb.seeds import seed_for
from benchbench._results.files import explaining_write_errors, locked_folder, resolved, write_text
from benchbench._results.image_facts import Trait
from benchbench._results.made_set import MADE_SET_FILE, MadeSet, read_made_set
from benchbench._results.schema import ModelInfo

_BATCH_SIZE = 32
# More threads only wait for the interpreter's lock.
_MAX_WORKERS = 8
# The first of each is added to a name that has none of them.
_PNG_SUFFIXES, _JPEG_SUFFIXES = (".png",), (".JPEG", ".jpg")

_CLEAN_SETS = {name: benchmark for name, benchmark in DATA_SETS.items() if benchmark.is_clean}
_SOURCES_FILE = ".sources.jsonl"
_ELSEWHERE = "Choose a new or empty folder with --out."


@dataclass(frozen=True)
class ExportSummary:
    """The number of source images that an export covers, and of files that it wrote."""

    benchmark: Benchmark
    geometry: Geometry
    images: int
    files: int


def corrupt_set(
    source: str, conditions: Sequence[Condition], model: ModelOptions, data: DataOptions, run: RunOptions
) -> ExportSummary:
    """Write each image of `source` under each condition to `run.out`. Files that exist are kept.

    `model` describes the input of the model that the set is for.
    """
    assert run.out
    corruptions.check_available()
    device = choose_device(run.device)
    location, image_index = _list_clean_set(source, data)
    _check_apart(location, run.out)
    with refusing_truncated_images():
        geometry, preprocess = _geometry_for(image_index, model, data.preprocess)
        corruptions.check_size(*sides(geometry.size))
        exporter = _Exporter(image_index, geometry, conditions, run.seed, _OutputFolder(run.out), device)
        return exporter.run(data, run, preprocess)


@dataclass
class _Exporter:
    """The state of one export."""

    image_index: ImageIndex
    geometry: Geometry
    conditions: Sequence[Condition]
    seed: int
    folder: "_OutputFolder"
    device: torch.device

    def __post_init__(self) -> None:
        self._is_lossless = self.geometry.size == corruptions.CIFAR_SIDE
        self._traits: Counter[int] = Counter()
        self._names: set[str] = set()

    def run(self, data: DataOptions, run: RunOptions, preprocess: str) -> ExportSummary:
        """Decode, corrupt and write every image that lacks a file."""
        image_index, folder = self.image_index, self.folder
        names = list(map(self._name, image_index.ids, image_index.labels.tolist()))
        settings = MadeSet(
            source=image_index.benchmark.name,
            geometry=self.geometry.key,
            seed=self.seed,
            version=corruptions.VERSION,
            preprocess=preprocess,
            exif=image_index.benchmark.source.exif_rule,
        )
        workers = min(usable_cores(), _MAX_WORKERS) if run.workers is None else run.workers
        files = skipped = 0
        with folder.claimed(settings):
            self._check_no_others(data.accept)
            # Only the first release recorded no --preprocess. New names would hold its images twice.
            if (
                names != list(image_index.ids)
                and (made := read_made_set(folder.path))
                and not made.preprocess
            ):
                raise BenchbenchError(
                    f"An earlier release named the files in {folder.path} otherwise, so eval reads them, but "
                    f"none can be added. {_ELSEWHERE}"
                )
            total = sum(sum(self._missing(name)) for name in names)
            geometries = [self.geometry]
            pieces = (
                (items, [(item.read, geometries) for item in items])
                for items in in_pieces(self._unfinished(image_index.all_items()), _BATCH_SIZE)
            )
            with (
                progress("corrupt", total, 0, quiet=run.quiet or total == 0) as advance,
                _pool(workers) as pool,
                closing(Loader(workers)) as loader,
                closing(loader.batches(pieces, geometries, _BATCH_SIZE, len(names), self.device)) as loaded,
            ):
                for batch in loaded:
                    readable = self._record_batch(batch.about, batch.decoded, data.skip_unreadable)
                    skipped += len(batch.decoded.unreadable)
                    write = partial(
                        self._write, [batch.about[at] for at in readable], batch.pixels[0][readable]
                    )
                    for count in pool.map(write, self.conditions):
                        files += count
                        advance(count)
        self._note_traits()
        if skipped == len(self._names):
            raise BenchbenchError(f"No image in {image_index.where} can be read. Check the copy.")
        return ExportSummary(image_index.benchmark, self.geometry, len(self._names) - skipped, files)

    def _check_no_others(self, accept: Collection[str]) -> None:
        folder = self.folder
        if gone := sorted(folder.sources.keys() - set(self.image_index.ids)):
            text = (
                f"It also holds {counted(len(gone), 'image')} from an earlier run that the clean set lacks: "
                f"{some_of(gone, 3)}. Choose a new folder with --out."
            )
            for notice in settle(str(folder.path), [doubt("unpaired", text)], accept):
                notice.tell(folder.path)

    def _note_traits(self) -> None:
        benchmark = self.image_index.benchmark
        rotated, transparent = (
            sum(count for traits, count in self._traits.items() if traits & trait)
            for trait in (Trait.EXIF_APPLIED, Trait.TRANSPARENT)
        )
        if rotated:
            note(f"Turned {counted(rotated, 'image')} upright by the EXIF orientation.").tell()
        if transparent and benchmark.source.own_classes:
            note(f"Dropped the transparency of {counted(transparent, 'image')}.").tell()

    def _name(self, image: str, label: int) -> str:
        """Return an image's path as CLASS/NAME, with the extension of the format that is written."""
        _check_file_name(image, self.image_index.benchmark.class_map.labels[label])
        suffixes = _PNG_SUFFIXES if self._is_lossless else _JPEG_SUFFIXES
        if not is_image(image):
            return image + suffixes[0]
        if image.lower().endswith(tuple(map(str.lower, suffixes))):
            return image
        # Val's copies are paired by their names' stems. Elsewhere a.png and a.jpg may be two images.
        replaced = PurePosixPath(image).suffix if self.image_index.benchmark.source.shows_val_images else ""
        return image.removesuffix(replaced) + suffixes[0]

    def _missing(self, name: str) -> Iterator[bool]:
        return (not self.folder.has(f"{condition}/{name}") for condition in self.conditions)

    def _unfinished(self, items: Iterable[ImageRef]) -> Iterator[ImageRef]:
        """Yield the images that lack a file. The others are read only to check that they are unchanged."""
        ignores_case = self.folder.ignores_case
        for item in items:
            name = self._name(item.image, item.label)
            if (key := name.casefold() if ignores_case else name) in self._names:
                raise BenchbenchError(
                    f"{item.locate()} and an earlier image would both be {name}. Rename one."
                )
            self._names.add(key)
            if not any(self._missing(name)):
                with suppress(OSError, UnreadableImage, UnfitImage):  # The loader then reports it.
                    content = item.read()[0]
                    facts = read_facts(content, self.geometry.exif, self.geometry.bit_depth)
                    self.folder.check_source(item.image, row_checksum(content, facts), item.locate())
                    continue
            yield item

    def _record_batch(self, items: list[ImageRef], decoded: Decoded, skip_unreadable: bool) -> list[int]:
        """Note the sources of a batch, and return the positions of the readable ones."""
        if decoded.unfit:
            position, unfit = decoded.unfit
            raise unfit.at(items[position].locate()) from unfit.__cause__
        for position, reason in sorted(decoded.unreadable.items()):
            if not skip_unreadable:
                raise unreadable(items[position].locate(), reason)
            warn(f"Skipping {items[position].locate()}: {reason}.")
        readable = [position for position in range(len(items)) if position not in decoded.unreadable]
        self._traits.update(decoded.facts["traits"][readable].tolist())
        found = [(items[position], int(decoded.facts["checksum"][position])) for position in readable]
        for item, content in found:
            self.folder.check_source(item.image, content, item.locate())
        self.folder.record_sources({item.image: content for item, content in found})
        return readable

    def _write(self, items: list[ImageRef], pixels: torch.Tensor, condition: Condition) -> int:
        assert condition.corruption
        assert condition.severity
        files = [f"{condition}/{self._name(item.image, item.label)}" for item in items]
        wanted = [index for index, file in enumerate(files) if not self.folder.has(file)]
        seeds = [seed_for(self.seed, items[index].image, str(condition)) for index in wanted]
        distorted = corruptions.distort(pixels[wanted], condition.corruption, condition.severity, seeds)
        for index, image in zip(wanted, distorted.cpu().numpy(), strict=True):
            self.folder.write(files[index], self._encode(Image.fromarray(image)))
        return len(wanted)

    def _encode(self, image: Image.Image) -> bytes:
        if not self._is_lossless:
            return to_jpeg(image, RELEASE_QUALITY, optimise=True)
        file = io.BytesIO()
        image.save(file, "PNG")
        return file.getvalue()


@contextmanager
def _pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool. Each thread takes one condition at a time, so torch gets no threads of its own."""
    before = torch.get_num_threads()
    pool = ThreadPoolExecutor(max(workers, 1), "benchbench-corrupt", torch.set_num_threads, (1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


def _list_clean_set(source: str, options: DataOptions) -> tuple[Location, ImageIndex]:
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
    return _CLEAN_SETS.get(set_named("/".join(Path(source).parts[-2:])) or "", Custom.unlisted())


def _list_by_guess(benchmark: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
    try:
        if options.classes:
            benchmark = Custom.unlisted()
        elif benchmark.source.is_custom and _shows_imagenet(location, options):
            benchmark = ImageNet.unlisted()
        return list_images(benchmark, location, options)
    except BenchbenchError as error:
        raise BenchbenchError(
            f"{error} (It was read as {benchmark.name}. For another of {', '.join(_CLEAN_SETS)}, give it as "
            "NAME=PATH.)"
        ) from None


def _shows_imagenet(location: Location, options: DataOptions) -> bool:
    benchmark = ImageNet.unlisted().with_source(asked_split=options.split, label_column=options.label_column)
    parts = open_containers(benchmark, location).parts
    members = [member for part in parts for member in part.container.images()]
    classes = {label or folder.rpartition("/")[2] for _, folder, _, label in members}
    if options.labels:
        classes |= set(read_labels(options.labels, (), benchmark).labels.values())
    wnids = classes & imagenet_indices().keys()
    return 2 * len(wnids) >= len(classes) > 0 or any(val_number(name) for _, _, name, _ in members)


def _geometry_for(
    image_index: ImageIndex, options: ModelOptions, asked: Preprocess | None
) -> tuple[Geometry, Preprocess]:
    """Return how the corruptions benchmark crops the images for such a model, and that --preprocess.

    Without an input size, images get 224 px as for ImageNet-C, unless they are small or not to be resized.
    """
    clean, size = image_index.benchmark, options.input_size
    if size is None and (usual := clean.source.usual_size):
        if usual == CIFAR_SIDE:
            return clean.source.decoding(PreCropped(CIFAR_SIDE, "bilinear", CIFAR_SIDE)), "squash"
        size = usual if asked == "none" else None
    model = ModelInfo.model_construct(
        input_size=size or clean.source.standard_size, interpolation=options.interpolation or "bilinear"
    )
    benchmark = GeneratedCorruptions.of(clean, GeneratedCorruptions.Settings()).for_model(model, 0, asked)
    if whole := benchmark.perturbed_as:
        return whole, "squash"
    preprocess = benchmark.source.preprocess_for(asked, model)
    return benchmark.source.geometry(model, preprocess), preprocess


def _check_apart(source: Location, out: Path) -> None:
    """Raise if the output folder and the clean set lie one inside the other."""
    target = resolved(out)
    inputs = [source.path.joinpath(*file) for file in source.files] or [source.path]
    for path in map(resolved, inputs):
        if path.is_relative_to(target) or target.is_relative_to(path):
            raise BenchbenchError(f"{out} and the clean set {source} lie one inside the other. {_ELSEWHERE}")


def _check_file_name(image: str, class_name: str) -> None:
    """Raise unless an image's id can be written as the path CLASS/NAME."""
    name = image.removeprefix(f"{class_name}/")
    for part in (class_name, name):
        if not part or Path(part).name != part or is_clutter(part):
            raise BenchbenchError(
                f"Cannot write {image}: '{part}' is a path or a hidden name. Rename that class or image."
            )


class _OutputFolder:
    """An output folder, with a record of the settings and source images that it was made from."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sources: dict[str, int] = {}
        """The checksum of each source image that has files here."""

    @contextmanager
    def claimed(self, settings: MadeSet) -> Iterator[None]:
        """Lock the folder. It must be empty, or have been begun with the same settings."""
        self._check(settings)
        with locked_folder(self.path, "Wait for it to finish."):
            if not self._check(settings):
                write_text(self.path / _SOURCES_FILE, "")
                write_text(self.path / MADE_SET_FILE, settings.model_dump_json(indent=2) + "\n")
            self._read_sources()
            yield

    def _check(self, settings: MadeSet) -> bool:
        """Return whether the set was begun before. Raise if the folder holds anything else."""
        if not self.path.exists():
            return False
        if not self.path.is_dir():
            raise BenchbenchError(f"{self.path} is a file. {_ELSEWHERE}")
        if (earlier := read_made_set(self.path)) is None:
            entries = read_entries(self.path)
            sources = self.path / _SOURCES_FILE
            # A kill may have left the empty list that a new set begins with.
            hidden = [_SOURCES_FILE] if sources.exists() and sources.stat().st_size else []
            if held := [*entries.folders, *entries.files, *hidden]:
                raise BenchbenchError(
                    f"{self.path} holds {held[0]}, and no {MADE_SET_FILE} says how it was made. {_ELSEWHERE}"
                )
            return False
        # These and the sources' checksums decide the pixels, whatever --preprocess and --exif led to them.
        for field in ("source", "geometry", "seed", "version"):
            if (before := getattr(earlier, field)) != (value := getattr(settings, field)):
                raise BenchbenchError(
                    f"{self.path} was made with the {field} {before}, not {value}, and one set cannot mix "
                    f"the two. {_ELSEWHERE}"
                )
        return True

    def _read_sources(self) -> None:
        with suppress(FileNotFoundError):
            for line in (self.path / _SOURCES_FILE).read_bytes().splitlines():
                with suppress(ValueError):  # A kill may have cut a line short.
                    image, checksum = json.loads(line)
                    self.sources[image] = checksum

    def check_source(self, image: str, checksum: int, where: str) -> None:
        """Raise if the folder's files for this image were made from other content."""
        if self.sources.get(image, checksum) != checksum:
            raise BenchbenchError(
                f"{self.path} was made from another image than {where} now is, or with another --exif. "
                + _ELSEWHERE
            )

    def record_sources(self, checksums: dict[str, int]) -> None:
        """Record the checksums of source images. Call it before writing their files."""
        new = {image: checksum for image, checksum in checksums.items() if image not in self.sources}
        file = self.path / _SOURCES_FILE
        with explaining_write_errors(file), file.open("a") as stream:
            stream.writelines(f"\n{json.dumps(entry)}" for entry in new.items())
        self.sources |= new

    @property
    def ignores_case(self) -> bool:
        """Whether the file system ignores letter case."""
        return (self.path / MADE_SET_FILE.upper()).exists()

    def has(self, file: str) -> bool:
        """Return whether a file has been written."""
        try:
            # Millions of files are too many to sync, so a power cut can leave empty ones.
            return (self.path / file).stat().st_size > 0
        except OSError:
            return False

    def write(self, file: str, content: bytes) -> None:
        """Write a file atomically. Only one thread at a time may write to a class folder."""
        path = self.path / file
        draft = path.with_name(".draft")
        with explaining_write_errors(path):
            if not resolved(path.parent).is_relative_to(resolved(self.path)):
                raise BenchbenchError(f"A link leads {path} out of {self.path}. Remove the link.")
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.unlink(missing_ok=True)
                draft.write_bytes(content)
                draft.replace(path)
            except BaseException:
                with suppress(OSError):
                    draft.unlink()
                raise
