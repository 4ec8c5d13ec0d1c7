"""A tenth of CIFAR-10's training images, set aside so that no choice is made on the test set."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchbench._options import TrainOptions
from benchbench._train.images import copy_if_needed, open_random_access
from benchbench._train.splits import list_splits

_ONE_IN = 10


def hold_out(data: Path, folder: Path) -> None:
    """Write every tenth training image of each class to `folder`/val, and the others to `folder`/train."""
    if folder.exists():
        return
    splits = list_splits("cifar10", data, TrainOptions())
    # The folder gets its name only when it is whole, so an interrupted split is never trained on.
    unfinished = folder.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    with TemporaryDirectory() as temporary:
        copy = Path(temporary, "images")
        images = open_random_access(splits.train, copy, copy_if_needed(splits.train, copy))
        for label, name in enumerate(splits.classes):
            for count, position in enumerate(np.flatnonzero(images.labels == label).tolist()):
                file = unfinished / ("train" if count % _ONE_IN else "val") / name / f"{position:05}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                images.image(position).save(file)
    unfinished.rename(folder)
