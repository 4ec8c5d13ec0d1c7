"""A run's identity, which decides whether two runs are of the same model.

It covers what can change a prediction, and leaves out paths, batch size and the like.
"""

import hashlib
import json
import re
from typing import Final, Literal

import numpy as np

from benchbench._core.precision import Arithmetic
from benchbench._results.model_info import ModelInfo
from benchbench._results.record import Record
from benchbench._results.schema import Environment
from benchbench._stats.agreement import differing_outputs

RUN_FORMAT: Final = 1

# The tolerance for `differing_outputs`. It is well above fp32 rounding, which differs between devices.
PROBE_TOLERANCE = 1e-3


class RunRecord(Record):
    """The content of run.json, which names a folder's model. It is written before any row."""

    format: Literal[1]
    name: str
    model: ModelInfo
    precision: Arithmetic
    """The run's arithmetic. fp16-checked counts as fp32, whose predictions it gives."""
    probe: list[float]
    """Outputs on two fixed synthetic images. They expose changes of code that leave the weights alone."""
    environments: list[Environment]

    def _identity(self) -> dict[str, object]:
        # These keys and values are hashed into stored rows: changing them needs a migration.
        model = self.model
        return {
            "weights": model.sha256,
            "architecture": [model.arch, model.code_sha256],
            "normalisation": [model.mean, model.std],
            "interpolation": model.interpolation,
            "input size": model.input_size,
            "precision": self.precision,
            **({"transform": model.transform} if model.transform else {}),
            **({"output": model.output} if model.output else {}),
            **({"order of classes": model.classes_sha256} if model.classes_sha256 else {}),
            **({"order of channels": model.channels} if model.channels not in (None, "rgb") else {}),
        }

    @property
    def digest(self) -> str:
        """The SHA-256 of the identity, which results and files of rows store."""
        return hashlib.sha256(json.dumps(self._identity(), sort_keys=True).encode()).hexdigest()

    @property
    def folder_name(self) -> str:
        """The default name of the run folder: the model's name and the start of the digest."""
        safe_name = re.sub(r"[^\w.]+", "-", self.name).strip("-.")[:50]
        return f"{safe_name or 'model'}-{self.digest[:10]}"

    def differences(self, other: "RunRecord") -> list[str]:
        """Return the ways in which another run's model differs from this one, such as "weights"."""
        ours, theirs = self._identity(), other._identity()
        named = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        return named or ([] if self._behaves_like(other) else ["outputs for the same weights and input"])

    def _behaves_like(self, other: "RunRecord") -> bool:
        if self.probe == other.probe:
            return True
        if len(self.probe) != len(other.probe) or len(self.probe) % 2:
            return False
        ours, theirs = (np.reshape(record.probe, (2, -1)) for record in (self, other))
        return not differing_outputs(ours, theirs, PROBE_TOLERANCE).any()
