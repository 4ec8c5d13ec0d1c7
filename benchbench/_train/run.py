"""The setup of a training run in its output folder, from the start or from its checkpoint."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchbench._benchmarks.registry import find_data_set
from benchbench._core.device import is_out_of_memory, keeping_freed_memory, tuned_for
from benchbench._core.errors import BenchbenchError, describe, log
from benchbench._core.ranks import usable_cores
from benchbench._core.text import shareable
from benchbench._data.containers.base import checksum
from benchbench._data.index import ImageIndex, evenly
from benchbench._models.sources.trained import TrainingCard
from benchbench._options import TrainOptions
from benchbench._results.files import locked_folder, write_text
from benchbench._train.augment_images import ImageAugmenter
from benchbench._train.checkpoint import (
    CHECKPOINT_FILE,
    START_AGAIN,
    SavedCheckpoint,
    TrainingState,
    read_checkpoint,
)
from benchbench._train.distributed import RankGroup, failed_exchange, is_communication_error, join_rank_group
from benchbench._train.images import (
    ImageChecksums,
    RandomAccessImages,
    copy_if_needed,
    open_random_access,
    recording_undecodable,
)
from benchbench._train.initial_network import build_initial_network, build_network
from benchbench._train.loader import BatchLoader, workers_failed
from benchbench._train.loop import SHOWN_IMAGES, Loop, describe_validation, plot_training, standard_view
from benchbench._train.methods import METHODS
from benchbench._train.metrics_log import CURVES_FILE, METRICS_FILE, NOISE_FILE, MetricsLog
from benchbench._train.recipe import Recipe
from benchbench._train.recipe_files import as_toml, load_recipe
from benchbench._train.schedule import Schedule, check_split, reseed, seed_at
from benchbench._train.splits import Splits, check_held_out, list_splits
from benchbench._train.trainer import Trainer

RECIPE_FILE = "recipe-used.toml"
_FIRST_FOLDER = "first"
_COPIES_FOLDER = ".benchbench-images"
_DERIVED_FILES = (RECIPE_FILE, METRICS_FILE, CURVES_FILE, NOISE_FILE)
_MAX_WORKERS = 16
# On a CPU, the network needs nearly all of the cores.
_CORES_PER_CPU_WORKER = 4


def train(recipe: Recipe, data: Path, folder: Path, options: TrainOptions) -> str | None:
    """Train `recipe` on `data`, writing to `folder`. Return a summary on the first rank, else None."""
    with ExitStack() as stack:
        group = stack.enter_context(join_rank_group(options.device))
        check_split(recipe, group.ranks.count)
        splits = list_splits(recipe.data, data, options)
        cores = max(1, usable_cores() // group.ranks.local_count)
        stack.enter_context(tuned_for(group.device, cores))
        stack.enter_context(keeping_freed_memory())
        spare = cores // _CORES_PER_CPU_WORKER if group.device.type == "cpu" else cores
        workers = min(spare, _MAX_WORKERS) if options.workers is None else options.workers
        try:
            training = _train_in(folder, recipe, splits, group, workers, options)
        except RuntimeError as error:
            if group.ranks.count > 1 and is_communication_error(error):
                raise failed_exchange(error) from error
            if is_out_of_memory(error):
                raise BenchbenchError(
                    f"Training ran out of memory ({describe(error)}). Lower model.size or the sizes in "
                    "model.arguments, or free some memory."
                ) from None
            # torch raises this from a signal handler, wherever the training happens to be.
            if str(error).startswith("DataLoader worker"):
                raise workers_failed(workers, error) from None
            raise
    if not group.ranks.is_first:
        return None
    history, *caveats = (notice.text for notice in training.current_card.notices)
    rows = [row for row in training.metrics_log.validated if row["step"] == training.step]
    scores = [f"It reached a {describe_validation(row)}." for row in rows]
    return " ".join([f"{folder / CHECKPOINT_FILE}: {history}", *scores, *caveats])


def _train_in(
    folder: Path, recipe: Recipe, splits: Splits, group: RankGroup, workers: int, options: TrainOptions
) -> TrainingState:
    """Train one recipe in one folder. A recipe's `first_recipe` is trained by a nested call."""
    schedule = Schedule(recipe, len(splits.train))
    digest = checksum(ascii((splits.train.digest(), splits.classes)).encode())
    group.ranks.check_alike(
        (recipe, digest), "recipe or data", "Give all of them the same command and files."
    )
    with ExitStack() as stack:
        if group.ranks.is_first:
            stack.enter_context(locked_folder(folder, "Wait for it, or give another --out."))
        _check_own(folder)
        saved = None if options.overwrite else _saved_in(folder, recipe, digest)
        group.ranks.check_alike(saved and saved.card, "checkpoint", "Give an --out that all of them see.")
        earlier = saved.checksums() if saved else {}
        if saved:
            card = saved.card.model_copy(update={"name": recipe.name})
            _check_same_decoding(saved, options)
            network = build_network(recipe.model.arch, card.arguments, len(card.classes))
        else:
            weights = recipe.model.weights
            if recipe.model.first_recipe and not weights:
                first = _first_recipe(recipe)
                earlier = _train_in(folder / _FIRST_FOLDER, first, splits, group, workers, options).checksums
                weights = str(folder / _FIRST_FOLDER / CHECKPOINT_FILE)
            network, card = build_initial_network(recipe, splits.classes, schedule.steps, weights)
            if splits.train.benchmark.source.is_custom:
                own = {"exif": options.exif or "apply", "bit_depth": options.bit_depth}
                card = card.model_copy(
                    update=own | {"crop_pct": None if recipe.augment.crop == "resized" else 1.0}
                )
        views = ImageAugmenter(recipe.augment, card.input_size, card.interpolation, card.mean)
        trainer = Trainer(network, card, recipe, group)
        reseed(seed_at(recipe.seed, "method"))
        method = METHODS[recipe.method](trainer, schedule)
        to_read = splits._asdict() if group.ranks.is_first else {}
        checksums = group.ranks.from_first(
            {split: ImageChecksums.of(images, earlier.get(split)) for split, images in to_read.items()}
        )
        if not saved:
            check_held_out(checksums["train"].contents.tolist(), checksums["val"].contents.tolist(), options)
        training = TrainingState(
            recipe, digest, checksums, card, trainer, method, MetricsLog(), schedule.steps_per_epoch
        )
        if group.ranks.is_first:
            stack.callback(shutil.rmtree, folder / _COPIES_FOLDER, ignore_errors=True)
        if saved:
            saved.check_same_images(splits, checksums)
            training.restore(saved)
            del saved
            if training.step >= schedule.last_step:
                _complete_folder(folder, training, splits.val, group)
                return training
            log.info("Resuming after step %s.", f"{training.step:,}")

        stack.enter_context(recording_undecodable(folder))
        loader = BatchLoader(_dataset(splits.train, folder, group, card), views, group, workers)
        standard = standard_view(splits.val.benchmark, card)
        held_out = BatchLoader(_dataset(splits.val, folder, group, card), standard, group, workers)
        if group.ranks.is_first:
            _prepare_folder(folder, training)
        Loop(training, schedule, loader, held_out, folder, options.quiet or not group.ranks.is_first).run()
        group.ranks.gather(None)  # The last checkpoint is written before any rank goes on.
    return training


def _check_own(folder: Path) -> None:
    """Refuse a folder in which another program has left files under a training's names."""
    if (folder / RECIPE_FILE).exists():
        return
    if (folder / CHECKPOINT_FILE).exists():
        read_checkpoint(folder / CHECKPOINT_FILE)
    elif others := [name for name in _DERIVED_FILES if (folder / name).exists()]:
        raise BenchbenchError(
            f"{folder} holds {others[0]}, which training would replace. Move it, or give another --out."
        )


def _saved_in(folder: Path, recipe: Recipe, digest: int) -> SavedCheckpoint | None:
    """Return the checkpoint to resume from, or None to start from step 0."""
    if not (folder / CHECKPOINT_FILE).exists():
        if others := [name for name in _DERIVED_FILES if (folder / name).exists()]:
            raise BenchbenchError(f"{folder} holds {others[0]}, which training would replace. {START_AGAIN}")
        return None
    saved = read_checkpoint(folder / CHECKPOINT_FILE)
    if saved.card.step == 0:
        return None
    saved.check_same_run(recipe, digest)
    return saved


def _check_same_decoding(saved: SavedCheckpoint, options: TrainOptions) -> None:
    """Refuse options that would change the pixels halfway. Without any, the checkpoint's go on."""
    for flag, given, before in (
        ("--exif", options.exif, saved.card.exif or "ignore"),
        ("--bit-depth", options.bit_depth, saved.card.bit_depth or 16),
    ):
        if given not in (None, before) and find_data_set(saved.card.data).source.is_custom:
            raise BenchbenchError(f"{saved.file} was trained with {flag} {before}. {START_AGAIN}")


def _first_recipe(recipe: Recipe) -> Recipe:
    """Load `model.first_recipe`, with this recipe's data, network, batch, step limit, precision and seed."""
    first = load_recipe(recipe.model.first_recipe, format=recipe.format)
    if first.model.first_recipe:
        raise BenchbenchError(f"{first.name} has a first recipe of its own. Train it, and set model.weights.")
    shared = recipe.model_dump(include={"data", "batch_size", "accumulate", "max_steps", "precision", "seed"})
    if recipe.format > 1:
        network = recipe.model.model_dump(include={"arch", "arguments", "size"})
        shared["model"] = first.model.model_copy(update=network)
    log.info("Training %s first. If you have it already, --set model.weights=PATH skips this.", first.name)
    return first.model_copy(update=shared)


def _complete_folder(folder: Path, training: TrainingState, val: ImageIndex, group: RankGroup) -> None:
    """Rewrite a finished run's other files, in case it was killed just after its last checkpoint."""
    shown = _dataset(val.only(np.array(evenly(len(val), SHOWN_IMAGES))), folder, group, training.card)
    if group.ranks.is_first:
        held_out = BatchLoader(shown, standard_view(val.benchmark, training.card), group, workers=0)
        training.metrics_log.write(folder)
        plot_training(training, held_out, folder)
        if not (folder / RECIPE_FILE).exists():
            write_text(folder / RECIPE_FILE, as_toml(training.recipe.with_paths(shareable)))


def _dataset(
    image_index: ImageIndex, folder: Path, group: RankGroup, card: TrainingCard
) -> RandomAccessImages:
    copy = folder / _COPIES_FOLDER / str(image_index.benchmark.source.split)
    sizes = copy_if_needed(image_index, copy) if group.ranks.is_first else None
    images = open_random_access(image_index, copy, group.ranks.from_first(sizes))
    return replace(images, exif=card.exif, bit_depth=card.bit_depth)


def _prepare_folder(folder: Path, training: TrainingState) -> None:
    if not training.step:
        # A step-0 checkpoint marks the folder as a training run's, and replaces an overwritten run's.
        training.save(folder / CHECKPOINT_FILE)
        for name in _DERIVED_FILES:
            (folder / name).unlink(missing_ok=True)
    write_text(folder / RECIPE_FILE, as_toml(training.recipe.with_paths(shareable)))
    training.metrics_log.write(folder)
