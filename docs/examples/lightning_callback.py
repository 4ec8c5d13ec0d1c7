"""A Lightning callback that logs robustness after each validation epoch."""

from typing import Any

import lightning
from torch.utils.data import Dataset

import benchbench


class Robustness(lightning.Callback):
    """It logs figures such as custom/top1, which ModelCheckpoint and EarlyStopping can monitor."""

    def __init__(self, val: Dataset, **settings: Any) -> None:
        self.val, self.settings = val, settings
        self.figures: dict[str, float] | None = None

    def on_validation_batch_start(
        self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: Any, **__: Any
    ) -> None:
        # Weight averaging swaps weights in the epoch's hooks, so only a batch is sure to meet the average.
        if self.figures is None and not trainer.sanity_checking:
            # Every rank scores all of the images, so all log the same figures.
            result = benchbench.evaluate(
                module, self.val, device=module.device, out=False, quiet=True, **self.settings
            )
            self.figures = result.to_dict()

    def on_validation_epoch_end(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        module.log_dict(self.figures or {})
        self.figures = None
