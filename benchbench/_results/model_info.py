"""What a result records about its model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import model_validator

from benchbench._core.notices import Notice, texts, warning_texts
from benchbench._core.sizes import Size
from benchbench._core.text import shareable
from benchbench._options import Channels, Interpolation, Weights
from benchbench._results.earlier_notices import with_kinds
from benchbench._results.record import Record

Identification = Literal["user", "file", "metadata", "shapes"]


class ModelInfo(Record):
    """A model's description: its architecture, its weights and the preprocessing that it expects."""

    arch: str
    sha256: str
    """A hash of the tensors' names, shapes, types and values, whatever file they came from."""
    file_sha256: str | None = None
    """A hash of the checkpoint file, when there is one."""
    code_sha256: str | None = None
    """A hash of the module tree and the user's Python file, when no timm name gives the architecture."""
    classes_sha256: str | None = None
    """A hash of the names of the model's outputs, when the checkpoint or --head-classes gives them."""
    file_format: str | None = None
    entry: str | None = None
    """Where in the checkpoint the weights were."""
    output: str | None = None
    """The output that --output chose."""
    identified_by: Identification | None = None
    """What gave the architecture: the user, a file that is a program, its metadata or its shapes."""
    candidates: list[str] | None = None
    """Every architecture that the weights fit, when there are several."""
    parameters: int
    gmacs: float | None = None
    """Billions of multiply-accumulates per image, in convolutions and matrix products."""
    weights: Weights = "raw"
    other_weights: Weights | None = None
    """The other set of weights in the checkpoint, which was not used."""
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    channels: Channels | None = None
    """The input channels, if they were stated or found out. Otherwise they are RGB."""
    interpolation: Interpolation
    input_size: Size
    """The side of a square input, or its height and width."""
    transform: str | None = None
    """A hash of the user's own validation transform, which takes the place of resizing and cropping."""
    crop_pct: float | None = None
    """The model's own crop, which the user's own sets get. Official sets get it only on request."""
    crop_mode: str | None = None
    crop_is_usual: bool | None = None
    """True if that crop is only the architecture's usual one, which images of the model's size do not get."""
    trained_on: list[str] | None = None
    """Noise and augmentations in its training, as --trained-on or its checkpoint states them."""
    epoch: int | float | None = None
    """The training epoch that the checkpoint records, counted as its training script counts."""
    assumptions: list[str] = []
    """A sentence for each setting that was not stated, giving the value that was assumed."""
    warnings: list[str] | None = None
    """The doubts about every figure of this model."""
    notes: list[str] | None = None
    """What was changed between the file and the network, and what trials showed."""
    notices: list[Notice] | None = None
    """The assumptions, warnings and notes, each with its kind."""

    @model_validator(mode="before")
    @classmethod
    def _with_kinds(cls, fields: Any) -> Any:
        return with_kinds(fields, assumptions="assumption", warnings="earlier-release", notes="note")

    def with_notices(self, notices: Sequence[Notice]) -> Self:
        """Return a copy that holds these notices, and lists their texts without any full path."""
        notices = [replace(notice, text=shareable(notice.text)) for notice in notices]
        found = {
            "assumptions": texts(notices, "assumption"),
            "warnings": warning_texts(notices) or None,
            "notes": texts(notices, "note") or None,
            "notices": list(dict.fromkeys(notices)) or None,
        }
        return self.model_copy(update=found)

    def which_weights(self) -> str:
        """Return a message that says whether the raw or EMA weights are used, and how to get the others."""
        names = {"raw": "raw", "ema": "EMA"}
        ran = f"Using the {names[self.weights]} weights{f' under {self.entry}' if self.entry else ''}."
        if other := self.other_weights:
            return f"{ran} The file also has {names[other]} weights: --weights {other} runs those."
        return ran


class Inspection(ModelInfo):
    """The output of `benchbench inspect --json`: the model's description, name and output count."""

    name: str
    outputs: int | None
    """None for a zero-shot model, which takes each benchmark's classes."""
