"""For what share of timm's and torchvision's architectures is a bare state dict identified, and how fast?

python perf/identify.py [--changed] [NAME...]

Each state dict comes from the library's own constructor. With --changed it has 37 classes and, where the
architecture is built for one input size, twice that size.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision

from benchbench._models.checkpoint.keys import candidate_states
from benchbench._models.checkpoint.metadata import CheckpointMetadata
from benchbench._models.identify.architecture import TORCHVISION
from benchbench._models.identify.index import installed_names
from benchbench._models.identify.match import match_any, without_size

CLASSES = 37


def build(name: str, **arguments: Any) -> torch.nn.Module:
    if name.startswith(TORCHVISION):
        return torchvision.models.get_model(name.removeprefix(TORCHVISION), **arguments)
    return timm.create_model(name, **arguments)


def bare_state(name: str, *, changed: bool) -> dict[str, torch.Tensor]:
    attempts: list[dict[str, Any]] = [{"num_classes": CLASSES if changed else 1000}]
    config = None if name.startswith(TORCHVISION) else timm.models.get_pretrained_cfg(name)
    if changed and config and config.fixed_input_size:
        attempts.insert(0, {**attempts[0], "img_size": 2 * config.input_size[-1]})
    for arguments in attempts:
        for device in ("meta", "cpu"):
            try:
                with torch.device(device):
                    return {
                        key: value.to("meta") for key, value in build(name, **arguments).state_dict().items()
                    }
            except (RuntimeError, NotImplementedError):  # Some constructors need real values.
                continue
            except (TypeError, ValueError, AssertionError):
                break
    return {}


def is_ours(name: str) -> bool:
    return timm.is_model(name) and timm.model_entrypoint(name).__module__.startswith("benchbench.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--changed", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = options.names or [name for name in installed_names() if not is_ours(name)]
    seconds, among, first, alone = {}, 0, 0, 0
    for name in names:
        state = bare_state(name, changed=options.changed)
        start = time.perf_counter()
        fits = (
            match_any(candidate_states(state, Path(name)), CheckpointMetadata(), None).fits if state else []
        )
        seconds[name] = time.perf_counter() - start
        found = [str(fit.architecture).partition("(")[0] for fit in fits]
        if options.changed:
            # At 448 px, eva02_base_patch14_224 is eva02_base_patch14_448.
            found = [name if without_size(other) == without_size(name) else other for other in found]
        among, first, alone = (
            among + (name in found),
            first + (found[:1] == [name]),
            alone + (found == [name]),
        )
        if name not in found:
            print(f"missed {name}: found {', '.join(found) or 'nothing'}", flush=True)
    for count, what in (
        (among, "among the candidates"),
        (first, "the usual choice"),
        (alone, "the only one"),
    ):
        print(f"{count} of {len(names)} ({count / len(names):.1%}) {what}")
    slowest = sorted(seconds, key=seconds.get, reverse=True)[:8]
    print(f"median {statistics.median(seconds.values()):.2f} s; slowest:")
    print(*(f"{name} {seconds[name]:.2f} s" for name in slowest), sep="\n")


if __name__ == "__main__":
    main()
