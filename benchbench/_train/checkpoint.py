"""The writer and reader of last.pt, the checkpoint from which a training run resumes.

The file holds only plain values and tensors. Its keys are a stored format, so they must not be renamed.
"""

import io
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchbench._core.errors import BenchbenchError, describe, log
from benchbench._core.notices import warn
from benchbench._core.text import counted, shareable, some_of
from benchbench._core.user_files import validated
from benchbench._models.checkpoint.files import detect_format, read_content
from benchbench._models.sources.trained import (
    CARD,
    EMA,
    FORMAT,
    FORMAT_KEY,
    RAW,
    TrainingCard,
    card_of,
    is_ours,
)
from benchbench._results.files import atomic_file
from benchbench._train.images import ImageChecksums, was_undecodable
from benchbench._train.metrics_log import MetricsLog
from benchbench._train.recipe import Recipe
from benchbench._train.splits import Splits
from benchbench._train.step import Diverged, PlainTraining
from benchbench._train.trainer import Trainer

CHECKPOINT_FILE = "last.pt"
START_AGAIN = "Give another --out, or add --overwrite to start again."
_CHECKSUMS = "image_checksums"


def _disguised(setting: str) -> str:
    """Return a path or URL without its folders or password, but so that it still differs from any other."""
    if not (Path(setting).is_absolute() or "://" in setting):
        return setting
    return f".../{Path(shareable(setting)).name} ({zlib.crc32(ascii(setting).encode()):08x})"


@dataclass
class TrainingState:
    """Everything that a training run needs in order to resume."""

    recipe: Recipe
    data_digest: int
    checksums: dict[str, ImageChecksums]
    """The images' checksums for each split, train and val."""
    card: TrainingCard
    trainer: Trainer
    method: PlainTraining
    metrics_log: MetricsLog
    steps_per_epoch: int
    step: int = 0

    @property
    def current_card(self) -> TrainingCard:
        """The card with what has happened up to this step."""
        collapse = self.method.collapse or self.card.collapse
        return self.card.model_copy(update={"step": self.step, "collapse": collapse})

    def save(self, file: Path) -> None:
        """Replace `file` atomically. Raise `Diverged` instead if a weight is not finite."""
        trainer, method = self.trainer, self.method.state()
        weights = [*trainer.network.parameters(), *method.get("generator", {}).values()]
        if not all(weight.isfinite().all() for weight in weights):
            raise Diverged("a weight is no longer finite")
        content = {
            FORMAT_KEY: FORMAT,
            CARD: self.current_card.model_dump_json(),
            "epoch": self.step / self.steps_per_epoch,
            "recipe": self.recipe.with_paths(_disguised).model_dump_json(),
            "data_digest": self.data_digest,
            _CHECKSUMS: {split: found.state() for split, found in self.checksums.items()},
            RAW: trainer.network.state_dict(),
            **({EMA: trainer.ema.module.state_dict()} if trainer.ema else {}),
            "learner": trainer.state(),
            "method": method,
            "log": self.metrics_log.state(),
        }
        # Serialise in memory first: on a full disk, torch.save raises an error that names no cause.
        torch.save(content, buffer := io.BytesIO())
        with atomic_file(file) as stream:
            stream.write(buffer.getbuffer())

    def restore(self, saved: "SavedCheckpoint") -> None:
        """Load the weights, optimisers, log and step number from a checkpoint."""
        content, trainer = saved.content, self.trainer
        try:
            trainer.network.load_state_dict(content[RAW])
            if trainer.ema:
                trainer.ema.module.load_state_dict(content[EMA])
            trainer.restore(content["learner"])
            self.method.restore(content["method"])
            self.metrics_log.restore(content["log"])
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise BenchbenchError(
                f"Cannot resume from {saved.file} ({describe(error)}). {START_AGAIN}"
            ) from error
        self.step = saved.card.step


@dataclass(frozen=True)
class SavedCheckpoint:
    """A last.pt that has been read, with the checks that must pass before resuming."""

    file: Path
    content: dict[str, Any]
    card: TrainingCard

    def check_same_run(self, recipe: Recipe, data_digest: int) -> None:
        """Refuse to resume if the recipe, the images' names or their labels have changed."""
        stored = validated(Recipe, json.loads(self.content.get("recipe", "{}")), f"the recipe in {self.file}")
        before, now = (item.with_paths(_disguised).fixed_settings() for item in (stored, recipe))
        changes = [
            f"{key} was {before.get(key, 'unset')!r}, not {now.get(key, 'unset')!r}"
            for key in before | now
            if before.get(key) != now.get(key)
        ]
        if changes:
            raise BenchbenchError(f"{self.file} is from another recipe: {some_of(changes, 3)}. {START_AGAIN}")
        if self.content.get("data_digest") != data_digest:
            raise BenchbenchError(f"{self.file} was trained on other images or labels. {START_AGAIN}")

    def checksums(self) -> dict[str, ImageChecksums]:
        """Return the images' checksums by split, or nothing for a checkpoint that has none."""
        return {
            split: ImageChecksums.restored(state) for split, state in self.content.get(_CHECKSUMS, {}).items()
        }

    def check_same_images(self, splits: Splits, now: dict[str, ImageChecksums]) -> None:
        """Refuse to resume if a training image's bytes have changed. Call it after `check_same_run`."""
        if not (before := self.checksums()):
            log.info(
                "%s holds no checksums of its images, so only their names and labels were compared.",
                self.file,
            )
            return
        old, new = before["train"].contents, now["train"].contents
        differing = np.flatnonzero(old != new).tolist()
        if changed := [entry for entry in differing if not was_undecodable(self.file.parent, old[entry])]:
            places = some_of(map(splits.train.locate, changed), 3)
            raise BenchbenchError(
                f"{self.file} was trained on other images: the contents of "
                f"{counted(len(changed), 'image')} changed ({places}). "
                f"Restoring them lets it resume. {START_AGAIN}"
            )
        if differing:
            log.info(
                "Resuming with new contents for %s that could not be decoded before.",
                counted(len(differing), "training image"),
            )
        if not before["val"].is_same(now["val"]):
            warn(
                "The held-out images or their labels have changed. The held-out figures up to step "
                f"{self.card.step:,} were measured on the earlier ones."
            )


def read_checkpoint(file: Path) -> SavedCheckpoint:
    """Read a training checkpoint with `eval`'s reader, which verifies its CRCs and runs no code."""
    content = read_content(file, detect_format(file))
    if not is_ours(content):
        raise BenchbenchError(f"{file} was not written by benchbench train. Move it, or give another --out.")
    return SavedCheckpoint(file, content, card_of(content, file))
