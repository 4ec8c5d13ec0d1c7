"""What each way of building a network hands back."""

from dataclasses import dataclass, field

from torch import nn

from benchbench._models.preprocessing import Hints


@dataclass(frozen=True)
class Built:
    network: nn.Module
    arch: str
    name: str
    hints: Hints
    code_sha256: str | None = None
    file_sha256: str | None = None
    assumptions: list[str] = field(default_factory=list)
