"""`benchbench data` lists, downloads, verifies, packs and corrupts data sets."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from cyclopts import App, Parameter

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.builtin.data_sets import ImageNetC
from benchbench._benchmarks.geometry import MAX_SMALL_SIDE
from benchbench._benchmarks.registry import DATA_SETS, find_data_set
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import without_repeated_warnings
from benchbench._core.sizes import sides
from benchbench._core.text import counted, in_bytes, printable, suggestion
from benchbench._options import (
    DATA,
    MODEL,
    RUNNING,
    DataOptions,
    ModelOptions,
    Options,
    RunOptions,
    fill,
    flags,
    user_path,
)

_CHECK_FAILED = 1

data_app = App(name="data", help="Find, download, check, pack and corrupt data sets.")

_DataRoot = Annotated[DataOptions, flags("data_root", "plugin", group=DATA)]
_LABEL_FLAGS = ("labels", "classes", "numbering", "label_column", "split", "accept")
_DATA_DEFAULTS, _MODEL_DEFAULTS, _RUN_DEFAULTS = DataOptions(), ModelOptions(), RunOptions()


@data_app.command(name="list")
def list_command(*, options: _DataRoot = _DATA_DEFAULTS) -> None:
    """Show which data sets are found and which are missing, with their size, terms and source."""
    from benchbench._data.containers.base import read_entries
    from benchbench._data.containers.tar_cache import describe_cache
    from benchbench._data.download import download_size, how_to_get
    from benchbench._data.imagenet_x import IMAGENET_X
    from benchbench._data.locate import ROOT_VARIABLE, data_root, find_under

    if root := data_root(options.data_root):
        read_entries(root)
    print(printable(f"Data root: {root or f'none; give --data-root or set {ROOT_VARIABLE}'}"))
    print(printable(describe_cache()))
    for benchmark in (*DATA_SETS.values(), IMAGENET_X):
        try:
            location = find_under(root, benchmark) if root else None
            state = f"found at {location}" if location else f"missing. {how_to_get(benchmark)}"
        except BenchbenchError as error:
            state = f"unclear. {error}"
        print(f"\n{benchmark.name}: {printable(state)}")
        if (manifest := benchmark.manifest).images:
            conditions = f" x {len(benchmark.required_conditions)} conditions" if manifest.corruptions else ""
            size = download_size(benchmark, manifest.usual_archives)
            print(f"  {manifest.title} ({manifest.credit}): {manifest.images:,} images{conditions}, {size}")
            print(f"  Terms: {manifest.terms}")


@data_app.command(name="download")
def download_command(
    name: str,
    /,
    *,
    options: _DataRoot = _DATA_DEFAULTS,
    variant: str | None = None,
    mirror: str | None = None,
) -> None:
    """Download a data set's official archives into DATA_ROOT/NAME, and check them. Run it again to resume.

    Args:
        name: The data set, as `data list` names it.
        variant: Download this variant of ImageNetV2 or CIFAR-10.1. Default: matched-frequency, or v6.
        mirror: Download from this web folder, which holds the same files, instead of the official one.
    """
    from benchbench._core.progress import download_progress
    from benchbench._data.download import archives_to_fetch, download, download_folder, download_size
    from benchbench._data.imagenet_x import IMAGENET_X, is_imagenet_x
    from benchbench._data.locate import ROOT_VARIABLE, data_root

    benchmark = IMAGENET_X if is_imagenet_x(name) else find_data_set(name)
    archives = archives_to_fetch(benchmark, variant, mirror)
    if not (root := data_root(options.data_root)):
        raise BenchbenchError(f"Say where to save {benchmark.name}, with --data-root or {ROOT_VARIABLE}.")
    folder = download_folder(root, benchmark, archives[0].variant)
    print(f"Terms of {benchmark.manifest.title}: {benchmark.manifest.terms}", file=sys.stderr)
    print(f"{benchmark.manifest.title}: {download_size(benchmark, archives)}", file=sys.stderr)
    for archive in archives:
        with download_progress(archive.file) as progress:
            path = download(archive, folder, progress)
        check = "checksum correct" if archive.md5 or archive.sha256 else "no checksum is published"
        print(printable(f"{path}: {in_bytes(path.stat().st_size)}, {check}"))
    if benchmark.manifest.unpacking:
        print(benchmark.manifest.unpacking)


@data_app.command(name="verify")
def verify_command(
    *sets: Annotated[str, Parameter(name="NAME=PATH")],
    options: Annotated[
        DataOptions, flags("data_root", "plugin", "bit_depth", *_LABEL_FLAGS, group=DATA)
    ] = _DATA_DEFAULTS,
) -> int:
    """Check a copy of a data set: its counts, archive checksums and image sizes, and that it all decodes.

    Args:
        sets: Each data set and where it is. A name alone is looked for in the data root.
    """
    from benchbench._core.progress import progress
    from benchbench._data.plan import list_data
    from benchbench._data.verify import verify

    if not sets:
        raise BenchbenchError("Name a set to check, as in: benchbench data verify imagenet-c=PATH")
    names = [item.partition("=")[0] for item in sets]
    has_failed = False
    with without_repeated_warnings():
        data = list_data(_for_sets(options, names, sets))
        for benchmark, image_index in data.items():
            with progress(benchmark.name, len(image_index), 0, quiet=False) as advance:
                findings = verify(image_index, advance)
            verdict = counted(len(findings.problems), "problem") if findings.problems else "all sound"
            print(f"{benchmark.name}: {counted(findings.images, 'image')}, {verdict}")
            for file in findings.official_archives:
                print(f"  {file} has the official checksum.")
            for problem in findings.problems:
                print(f"  {printable(problem)}")
            has_failed |= bool(findings.problems)
    return _CHECK_FAILED if has_failed else 0


def _for_sets(options: DataOptions, names: list[str], sets: Sequence[str]) -> DataOptions:
    """Return the options with the data sets that a command's NAME=PATH arguments give."""
    return fill(
        DataOptions, vars(options) | {"benchmarks": names, "data": [item for item in sets if "=" in item]}
    )


@data_app.command(name="pack")
def pack_command(
    data: Annotated[str, Parameter(name="NAME=PATH")],
    /,
    *,
    out: Annotated[str, Parameter(metavar="FILE")],
    options: Annotated[
        DataOptions,
        flags("data_root", "plugin", "quick", "sample", "subset", "group_by", *_LABEL_FLAGS, group=DATA),
    ] = _DATA_DEFAULTS,
    run_options: Annotated[RunOptions, flags("seed", group=DATA)] = _RUN_DEFAULTS,
) -> None:
    """Copy the images of a sample, unchanged, into one Parquet file that eval accepts as the data set.

    Args:
        data: The data set and where it is. A name alone is looked for in the data root.
        out: Write this file, such as imagenet-c.parquet.
    """
    from benchbench._core.progress import progress
    from benchbench._data.decode.pixels import refusing_truncated_images
    from benchbench._data.listing import DOUBTS_OF_DECODING
    from benchbench._data.packs import write_pack
    from benchbench._data.plan import plan_one_set

    if not (options.quick or options.sample or options.subset):
        raise BenchbenchError("Say which images to pack, with --quick, --sample N or --subset.")
    name = find_data_set(data.partition("=")[0].strip()).name
    chosen = Options(ModelOptions(), _for_sets(options, [name], [data]), run_options)
    path = user_path(out)
    with without_repeated_warnings(), refusing_truncated_images():
        image_index = plan_one_set(chosen)
        if image_index.benchmark.name != name:
            raise BenchbenchError("A corruption set of your own cannot be packed. Give eval --quick instead.")
        kept = [notice for notice in image_index.notices if notice.kind not in DOUBTS_OF_DECODING]
        image_index = replace(image_index, notices=kept)
        # The pack keeps its doubts, and eval stops on them.
        for notice in (*image_index.notices, *image_index.left_out_notices):
            notice.tell(name)
        with progress(name, len(image_index), 0, quiet=False) as advance:
            images = write_pack(image_index, path, advance)
    print(printable(f"{path}: {counted(images, 'image')}, {in_bytes(path.stat().st_size)}"))


@data_app.command(name="corrupt")
def corrupt_command(
    source: Annotated[str, Parameter(name="DIR")],
    /,
    *,
    out: Annotated[str, Parameter(metavar="DIR")],
    corruptions: Annotated[list[str] | None, Parameter(metavar="A,B")] = None,
    severities: Annotated[list[str] | None, Parameter(metavar="A,B")] = None,
    options: Annotated[
        DataOptions, flags("preprocess", "exif", "bit_depth", "skip_unreadable", *_LABEL_FLAGS, group=DATA)
    ] = _DATA_DEFAULTS,
    model_options: Annotated[
        ModelOptions, flags("input_size", "interpolation", group=MODEL)
    ] = _MODEL_DEFAULTS,
    run_options: Annotated[
        RunOptions, flags("seed", "device", "workers", "quiet", group=RUNNING)
    ] = _RUN_DEFAULTS,
) -> None:
    """Write corrupted copies of a clean data set, in ImageNet-C's layout. Run it again to resume.

    Args:
        source: The clean set. Write NAME=PATH to say which it is: imagenet, cifar10, custom or the like.
        out: Write into this folder. It must be new, empty, or one that this command began.
        corruptions: Apply only these corruptions. Default: all 19.
        severities: Apply only these severities, from 1 to 5. Default: all.
        options.preprocess: Resize and crop as the corruptions benchmark does with this flag.
        model_options.input_size: Write images of the model's size, unless they are small. Default: 224.
        model_options.interpolation: Resize with this filter, unless by the standard crop. Default: bilinear.
        run_options.workers: Use this many threads. Default: one per core, up to 8.
    """
    manifest = ImageNetC.unlisted().manifest
    names = _chosen("--corruptions", corruptions, list(manifest.corruptions))
    levels = _chosen("--severities", severities, list(map(str, manifest.severities)))
    conditions = [Condition(name, int(level)) for name in names for level in levels]
    run = fill(RunOptions, vars(run_options) | {"out": out})

    from benchbench._eval.export import corrupt_set

    with without_repeated_warnings():
        written = corrupt_set(source, conditions, model_options, options, run)
    extent = f"{counted(written.images, 'image')} x {counted(len(conditions), 'condition')}"
    print(printable(f"{run.out}: {extent}, {counted(written.files, 'file')} written"))
    is_sized = model_options.input_size or max(sides(written.geometry.size)) <= MAX_SMALL_SIDE
    hint = "" if is_sized else " For a model of another size, give --input-size."
    print(f"Geometry: {written.geometry.key}.{hint}")
    clean = written.benchmark
    released = DATA_SETS.get(f"{clean.name}-c")
    if released and written.geometry.size == released.source.standard_size:
        print(f"These are not the released {released.manifest.title}. To score a model on them:")
        data = ["--data", f"{released.name}={run.out}"]
    else:
        print("To score a model on them, with the flags that it needs on the clean set:")
        data = [
            "--data",
            f"{clean.name}={source.removeprefix(f'{clean.name}=')}",
            "--shift",
            f"corrupted={run.out}",
        ]
    print(printable(f"  benchbench eval MODEL {shlex.join(data)}"))


def _chosen(flag: str, given: list[str] | None, known: list[str]) -> list[str]:
    if given is None:
        return known
    words = [word.strip().lower() for item in given for word in item.split(",") if word.strip()]
    for word in words or [""]:
        if word not in known:
            raise BenchbenchError(
                f"Bad value for {flag} ({word or 'empty'}).{suggestion(word, known)} "
                f"Choose from {', '.join(known)}."
            )
    return [choice for choice in known if choice in words]
