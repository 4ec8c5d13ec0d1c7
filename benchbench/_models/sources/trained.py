"""The loader for the checkpoints of `benchbench train`, which record everything needed to run them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import JsonValue, ValidationError

from benchbench._architectures.factory import create_model
from benchbench._benchmarks.builtin.data_sets import Custom
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import Notice, note, warning
from benchbench._models.checkpoint.entries import choose_entry, find_entries
from benchbench._models.checkpoint.metadata import CheckpointMetadata
from benchbench._models.checkpoint.strict_loading import load_strictly
from benchbench._models.identify.architecture import Architecture
from benchbench._models.loaded_model import LoadedModel, WeightsOrigin
from benchbench._models.preprocessing import PreprocessingHints
from benchbench._models.sources.state_dicts import from_checkpoint
from benchbench._models.sources.user_code import names_a_function
from benchbench._options import Exif, Interpolation, ModelOptions
from benchbench._results.files import check_format
from benchbench._results.schema import CUT_SHORT, Record

FORMAT = 1
FORMAT_KEY = "benchbench_training"
CARD, RAW, EMA = "card", "model", "model_ema"


class Collapse(Record):
    """The percentages of a collapsed generator's noise in a colour cast, and along one colour axis."""

    cast: float
    axis: float

    def __str__(self) -> str:
        return (
            f"Its noise generator collapsed in training: {self.cast:.0f}% of the noise's energy was a "
            f"colour cast, and {self.axis:.0f}% lay along one colour axis. It may have learnt to ignore "
            "only such noise."
        )


class TrainingCard(Record):
    """The description of a trained model, stored as JSON in the checkpoint under CARD."""

    name: str
    arch: str
    """A name for `create_model`, or file.py:function."""
    arguments: dict[str, JsonValue]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    interpolation: Interpolation
    input_size: int
    crop_pct: float | None = None
    """The centre crop's share, which is 1 if training showed each image's whole central square."""
    exif: Exif | None = None
    """What training did about EXIF orientation. An earlier release, which left it out, ignored that."""
    bit_depth: int | None = None
    data: str
    classes: list[str]
    trained_on: list[str]
    start: str | None = None
    """The name of the weights that training began with, or None for training from scratch."""
    step: int = 0
    steps: int
    """The length of the whole schedule, of which `step` steps are done."""
    collapse: Collapse | None = None
    """The latest measurement that showed ANT's generator collapsed, if any did."""

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The preprocessing, under the field names of `ModelInfo`."""
        return self.model_dump(
            include={"mean", "std", "interpolation", "input_size", "crop_pct"}, exclude_none=True
        )

    @property
    def history(self) -> str:
        """A sentence that says how the model was trained."""
        done = " for " if self.step == self.steps else f"{CUT_SHORT}{self.step:,} of "
        return f"Trained on {self.data}{done}{self.steps:,} steps, from {self.start or 'scratch'}."

    @property
    def notices(self) -> list[Notice]:
        """What every result of the model says about its training."""
        return [note(self.history), *([warning(str(self.collapse))] if self.collapse else [])]


def is_ours(content: object) -> bool:
    """Return whether `benchbench train` wrote this checkpoint."""
    return isinstance(content, dict) and FORMAT_KEY in content


def card_of(content: Mapping[str, Any], file: Path) -> TrainingCard:
    """Return the checkpoint's card, after checking that this version can read its format."""
    check_format(file, content[FORMAT_KEY], FORMAT)
    try:
        return TrainingCard.model_validate_json(content.get(CARD, ""))
    except ValidationError as error:
        raise BenchbenchError(
            f"{file} has a damaged description of its model ({describe(error, 100)}). Copy it again."
        ) from None


def from_training(content: dict[str, Any], file: Path, options: ModelOptions) -> LoadedModel:
    """Load a checkpoint of `benchbench train`. --arch overrides the architecture that it records."""
    card = card_of(content, file)
    networks = {key: content[key] for key in (RAW, EMA) if key in content}
    if options.arch or RAW not in networks:
        loaded = from_checkpoint(networks, CheckpointMetadata(stated=card.preprocessing), file, options)
    elif names_a_function(card.arch):
        raise BenchbenchError(
            f"{file} holds weights for your own code, which benchbench runs only if you name it. "
            f"Add {option('arch', card.arch)}."
        )
    else:
        loaded = _as_recorded(card, networks, file, options)
    return loaded.changed(
        *card.notices,
        name=card.name,
        class_names=tuple(card.classes),
        trained_on=tuple(card.trained_on),
        was_trained_sideways=card.exif != "apply" and card.data == Custom.name,
    )


def _as_recorded(
    card: TrainingCard, networks: dict[str, Any], file: Path, options: ModelOptions
) -> LoadedModel:
    choice = choose_entry(find_entries(networks), file, options.weights, options.entry)
    # This drops the arguments that would make timm open or fetch other files.
    architecture = Architecture.named(card.arch).with_arguments(card.arguments)
    if not architecture.is_installed:
        raise BenchbenchError(
            f"{file} is for {card.arch}, which is not installed. Upgrade benchbench and timm."
        )
    try:
        network = create_model(architecture.name, **architecture.arguments, num_classes=len(card.classes))
    except Exception as error:  # A model's constructor may raise any exception.
        raise BenchbenchError(
            f"Cannot build {architecture} for {file} ({describe(error)}). Install the timm that trained it."
        ) from error
    load_strictly(network, choice.entry.state, file, str(architecture), "Install the timm that trained it.")
    return LoadedModel(
        network,
        str(architecture),
        card.name,
        PreprocessingHints(card.preprocessing, knows_channels=True),
        identified_by="metadata",
        origin=WeightsOrigin(
            entry=choice.entry.name, weights=choice.entry.weights, other_weights=choice.other_weights
        ),
        takes_any_size=not architecture.is_built_for_one_size,
    )
