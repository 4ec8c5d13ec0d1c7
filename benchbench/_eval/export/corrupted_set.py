"""Corrupted copies of a clean set, which `data corrupt` writes in ImageNet-C's layout."""

import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

import torch
from PIL import Image

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.geometry import Geometry
from benchbench._core.device import choose_device
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import doubt, note, settle, warn
from benchbench._core.progress import progress
from benchbench._core.ranks import usable_cores
from benchbench._core.sizes import sides
from benchbench._core.text import counted, some_of
from benchbench._data.containers.base import UnreadableImage, checksum, is_image
from benchbench._data.decode.batches import Decoded
from benchbench._data.decode.pixels import UnfitImage, read_facts, refusing_truncated_images
from benchbench._data.index import ImageIndex, ImageRef
from benchbench._data.plan import unreadable
from benchbench._eval.export.clean_set import framing, list_clean_set
from benchbench._eval.export.output_folder import CorruptFolder, check_apart, check_file_name
from benchbench._eval.loader import Loader, in_pieces
from benchbench._options import DataOptions, ModelOptions, RunOptions
from benchbench._perturb import corruptions
from benchbench._perturb.corruptions.codec import RELEASE_QUALITY, to_jpeg
from benchbench._perturb.seeds import seed_for
from benchbench._results.image_facts import Trait
from benchbench._results.made_set import MadeSet

_BATCH_SIZE = 32
# More threads only wait for the interpreter's lock.
_MAX_WORKERS = 8
# The first of each is added to a name that has none of them.
_PNG_SUFFIXES, _JPEG_SUFFIXES = (".png",), (".JPEG", ".jpg")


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
    location, image_index = list_clean_set(source, data)
    check_apart(location, run.out)
    with refusing_truncated_images():
        geometry, preprocess = framing(image_index, model, data.preprocess)
        corruptions.check_size(*sides(geometry.size))
        exporter = _Exporter(image_index, geometry, conditions, run.seed, CorruptFolder(run.out), device)
        return exporter.run(data, run, preprocess)


class _Exporter:
    """The state of one export."""

    def __init__(
        self,
        image_index: ImageIndex,
        geometry: Geometry,
        conditions: Sequence[Condition],
        seed: int,
        folder: CorruptFolder,
        device: torch.device,
    ) -> None:
        self._image_index, self._conditions, self._seed = image_index, conditions, seed
        self._folder, self._device = folder, device
        self._geometry = geometry
        self._traits: Counter[int] = Counter()
        self._is_lossless = self._geometry.size == corruptions.CIFAR_SIDE
        self._has_matching_names = folder.has_matching_names
        self._classes = image_index.benchmark.classes
        self._seen: dict[str, str] = {}
        """Image ids by file name."""

    def run(self, data: DataOptions, run: RunOptions, preprocess: str) -> ExportSummary:
        """Decode, corrupt and write every image that lacks a file."""
        image_index, folder = self._image_index, self._folder
        names = list(map(self._name, image_index.ids, image_index.labels.tolist()))
        settings = MadeSet(
            source=image_index.benchmark.name,
            geometry=self._geometry.key,
            seed=self._seed,
            version=corruptions.VERSION,
            matching_names=self._has_matching_names,
            preprocess=preprocess,
            exif=image_index.benchmark.exif_rule,
        )
        workers = min(usable_cores(), _MAX_WORKERS) if run.workers is None else run.workers
        files = skipped = 0
        with folder.claimed(settings):
            self._check_no_others(data.accept)
            total = sum(sum(self._missing(name)) for name in names)
            geometries = [self._geometry]
            pieces = (
                (items, [(item.read, geometries) for item in items])
                for items in in_pieces(self._unfinished(image_index.all_items()), _BATCH_SIZE)
            )
            with (
                progress("corrupt", total, 0, quiet=run.quiet or total == 0) as advance,
                _pool(workers) as pool,
                closing(Loader(workers)) as loader,
                closing(loader.batches(pieces, geometries, _BATCH_SIZE, len(names), self._device)) as loaded,
            ):
                for batch in loaded:
                    readable = self._record_batch(batch.about, batch.decoded, data.skip_unreadable)
                    skipped += len(batch.decoded.unreadable)
                    write = partial(
                        self._write, [batch.about[at] for at in readable], batch.pixels[0][readable]
                    )
                    for count in pool.map(write, self._conditions):
                        files += count
                        advance(count)
        self._note_traits()
        if skipped == len(self._seen):
            raise BenchbenchError(f"No image in {image_index.where} can be read. Check the copy.")
        return ExportSummary(image_index.benchmark, self._geometry, len(self._seen) - skipped, files)

    def _check_no_others(self, accept: Collection[str]) -> None:
        folder = self._folder
        if gone := sorted(folder.sources.keys() - set(self._image_index.ids)):
            text = (
                f"It also holds {counted(len(gone), 'image')} from an earlier run that the clean set lacks: "
                f"{some_of(gone, 3)}. Choose a new folder with --out."
            )
            for notice in settle(str(folder.path), [doubt("unpaired", text)], accept):
                notice.tell(folder.path)

    def _note_traits(self) -> None:
        benchmark = self._image_index.benchmark
        rotated, transparent = (
            sum(count for traits, count in self._traits.items() if traits & trait)
            for trait in (Trait.EXIF_APPLIED, Trait.TRANSPARENT)
        )
        if rotated:
            note(f"Turned {counted(rotated, 'image')} upright by the EXIF orientation.").tell()
        if transparent and benchmark.own_classes:
            note(f"Dropped the transparency of {counted(transparent, 'image')}.").tell()

    def _name(self, image: str, label: int) -> str:
        """Return an image's path as CLASS/NAME, with the extension of the format that is written."""
        check_file_name(image, self._classes[label])
        suffixes = _PNG_SUFFIXES if self._is_lossless else _JPEG_SUFFIXES
        if not is_image(image):
            return image + suffixes[0]
        if image.lower().endswith(tuple(map(str.lower, suffixes))) or not self._has_matching_names:
            return image
        # Val's copies are paired by their names' stems. Elsewhere a.png and a.jpg may be two images.
        replaced = PurePosixPath(image).suffix if self._image_index.benchmark.shows_val_images else ""
        return image.removesuffix(replaced) + suffixes[0]

    def _missing(self, name: str) -> Iterator[bool]:
        return (not self._folder.has(f"{condition}/{name}") for condition in self._conditions)

    def _unfinished(self, items: Iterable[ImageRef]) -> Iterator[ImageRef]:
        """Yield the images that lack a file. The others are read only to check that they are unchanged."""
        ignores_case = self._folder.ignores_case
        for item in items:
            name = self._name(item.image, item.label)
            if (key := name.casefold() if ignores_case else name) in self._seen:
                raise BenchbenchError(
                    f"{item.locate()} and an earlier image would both be {name}. Rename one."
                )
            self._seen[key] = item.image
            if not any(self._missing(name)):
                with suppress(OSError, UnreadableImage, UnfitImage):  # The loader then reports it.
                    content = item.read()[0]
                    facts = read_facts(content, self._geometry.exif, self._geometry.bit_depth)
                    self._folder.check_source(
                        item.image, facts.row_checksum(checksum(content)), item.locate()
                    )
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
            self._folder.check_source(item.image, content, item.locate())
        self._folder.record_sources({item.image: content for item, content in found})
        return readable

    def _write(self, items: list[ImageRef], pixels: torch.Tensor, condition: Condition) -> int:
        assert condition.corruption
        assert condition.severity
        files = [f"{condition}/{self._name(item.image, item.label)}" for item in items]
        wanted = [index for index, file in enumerate(files) if not self._folder.has(file)]
        seeds = [seed_for(self._seed, items[index].image, str(condition)) for index in wanted]
        distorted = corruptions.distort(pixels[wanted], condition.corruption, condition.severity, seeds)
        for index, image in zip(wanted, distorted.cpu().numpy(), strict=True):
            self._folder.write(files[index], self._encode(Image.fromarray(image)))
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
