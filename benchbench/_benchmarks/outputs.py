"""What a benchmark makes of a model's outputs: the classes that compete, and the columns that it keeps."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benchbench._core.errors import BenchbenchError
from benchbench._manifests import Manifest, read_manifest

if TYPE_CHECKING:
    from torch import Tensor

IMAGENET = "imagenet"
_STIMULUS = re.compile(r"(?P<shape>[a-z]+)/(?P=shape)[0-9]+-(?P<texture>[a-z]+)[0-9]+\.\w+")


class ClassMap:
    """The way from a model's outputs to a benchmark's labels."""

    def __init__(self, clean: str, manifest: Manifest, own_classes: tuple[str, ...]) -> None:
        self._groups = manifest.class_groups
        self.clean_manifest = read_manifest(clean)
        """The facts about the clean set, which also say how models and copies name its classes."""
        self.outputs = own_classes or self.clean_manifest.classes
        """What a model's outputs must stand for, in order."""
        self.labels = manifest.classes if self._groups else self.outputs
        """What labels and predictions are positions in."""
        self.shown = own_classes or manifest.classes
        """Those of `labels` that the set has images of."""
        self.is_imagenet = clean == IMAGENET and not self._groups
        """Whether the labels are ImageNet's wnids."""

    @property
    def mask(self) -> list[int] | None:
        """The positions of the logits that compete, in ascending order. It is None when all do."""
        shown = set(self.shown)
        mask = [label for label, name in enumerate(self.labels) if name in shown]
        return mask if len(mask) < len(self.labels) else None

    @property
    def groups(self) -> list[list[int]]:
        """For a set with class groups, the positions of the outputs that count as each."""
        position = {name: place for place, name in enumerate(self.outputs)}
        return [[position[name] for name in members] for members in self._groups.values()]


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """What a benchmark's metrics need beyond the usual columns of its own rows."""

    needs: Sequence[str] = ()
    """The benchmarks, apart from the clean set, whose rows it uses if the run has them."""
    needs_clean_set: bool = False
    """Whether it has no figure at all without the clean set's rows."""
    records_clean_rows: bool = False
    """Whether it stores which clean rows it ran with, because nothing else ties it to them."""
    clean_columns: Sequence[str] = ()
    """The columns that `values_for_clean_rows` fills. Stored clean rows that lack them are computed again."""
    dependants: Sequence[str] = ()
    """The data sets for which a clean set's rows store values, through their `values_for_clean_rows`."""
    may_score_near_chance: bool = False
    """Whether a correctly configured model may score no better than chance."""
    values_for_clean_rows: Callable[["Tensor", "Tensor"], Mapping[str, "Tensor"]] = lambda _logits, _mask: {}
    """The columns that it needs of clean images, given the logits in its mask and that mask."""
    own_values: Callable[["Tensor"], Mapping[str, "Tensor"]] = lambda _logits: {}
    """Further columns for its own rows, given the logits of all outputs."""
    check_name: Callable[[str, Sequence[str]], object] = lambda _image, _labels: None
    """What raises if an image's id lacks something that the metrics read from it."""


def texture_of(image: str, labels: Sequence[str]) -> int:
    """Return the class of an image's texture, which only its name tells."""
    if not (found := _STIMULUS.fullmatch(image.lower())) or found["texture"] not in labels:
        raise BenchbenchError(
            f"{image} is not named as a cue-conflict image is, such as cat/cat4-bird2.png, so its "
            "texture is unknown. Give the set under its own names, without the edges and silhouettes."
        )
    return labels.index(found["texture"])


MASKED_CLEAN = Scorer(values_for_clean_rows=lambda logits, mask: {"prediction_r": mask[logits.argmax(1)]})
"""ImageNet-R's, which compares with the clean set's predictions under the same mask."""
OPEN_RULE = Scorer(own_values=lambda logits: {"prediction_open": logits.argmax(1)})
"""ObjectNet's, which also keeps the prediction among all outputs."""
DETECTION = Scorer(
    needs_clean_set=True,
    clean_columns=("confidence_o",),
    values_for_clean_rows=lambda logits, _: {"confidence_o": logits.log_softmax(1).amax(1).exp()},
    may_score_near_chance=True,
)
"""ImageNet-O's, which tells its images from the clean set's by their confidence."""
