"""A network as benchbench would run it, for the scripts that time its passes alone."""

from functools import partial

import torch
from torch import nn

import benchbench
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.prepare.dry_run import count_macs, synthetic_images
from benchbench._eval.tuning import Choice, Tuner
from benchbench._options import RunOptions


def tuned(network: nn.Module, rows: int, **options: object) -> tuple[DeviceModel, Choice]:
    """Return the untouched model, and the speed-ups of a run of so many rows."""
    run, classifier = (
        RunOptions(**options),
        benchbench.load_model(network, input_size=224, mean=0.5, std=0.25),
    )
    model = DeviceModel(classifier, torch.device(run.device), run.arithmetic)
    info = classifier.info.model_copy(update={"gmacs": count_macs(model) / 1e9})
    tuner = Tuner(model, info, partial(synthetic_images, 224), run, is_auditable=True)
    return model, tuner.choose(model, rows)
