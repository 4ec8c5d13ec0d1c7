"""Trials of a backbone's unstated preprocessing and architecture, on bank images and never on scored ones."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from benchbench._core.notices import note
from benchbench._data.index import evenly
from benchbench._eval.prepare.class_mapping import ClassMapping
from benchbench._eval.prepare.dry_run import DryRun
from benchbench._eval.prepare.trials import Contender, run_trials
from benchbench._eval.probes.bank import Bank
from benchbench._options import Options

# A trial may end after 16 images, and each needs others of its class.
_CLASSES = 5


class _OnFeatures(Contender):
    """A backbone whose logits are each image's mean cosine with the other images of each class."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._runner = replace(self._runner, width=self.dry_run.width, gives_probabilities=False)
        self._logits = [torch.empty(0, self.dry_run.width)]

    def scores(self, count: int) -> tuple[Tensor, Tensor]:
        features, labels = super().scores(count)
        labels, features = labels.unique(return_inverse=True)[1], normalize(features - features.mean(0))
        members = one_hot(labels, _CLASSES).float()
        sums = (features @ features.T).fill_diagonal_(0) @ members
        return sums / (members.sum(0) - members).clamp_min(1), labels


def tried_on_bank(dry_run: DryRun, bank: Bank, options: Options) -> DryRun:
    """Return the dry run of the configuration whose features best tell a few classes apart."""
    first, present = dry_run.model, np.unique(bank.labels)
    if not first.unstated:
        return dry_run
    few = bank.index.only(np.flatnonzero(np.isin(bank.labels, present[evenly(len(present), _CLASSES)])))
    best = run_trials(dry_run, {bank.clean: ClassMapping()}, {bank.clean: few}, options, _OnFeatures)
    model = best.model
    if model.notices != first.notices:
        model = model.changed(note("The trials used only images of the probe's bank."))
    # The digest stays that of the weights as loaded, so that stating the winner gives the same run.
    return replace(
        best, model=replace(model, sha256=first.sha256) if model.network is first.network else model
    )
