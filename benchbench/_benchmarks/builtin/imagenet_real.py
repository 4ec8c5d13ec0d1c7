"""ImageNet-ReaL: val's predictions, scored against the reassessed labels of Beyer et al. 2020."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchbench._benchmarks.base import Benchmark, val_number
from benchbench._core.text import counted, printable
from benchbench._metrics.metrics import Metric, builtin_metric
from benchbench._metrics.outcomes import Outcomes, Scoring
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.intervals import Codes, ConditionMeans, Estimate, Flags, wilson
from benchbench._stats.paired import Linearised

# ReaL confirms 90% of val's own labels, and next to none of a copy that was numbered anew.
_MIN_CONFIRMED_LABELS = 0.5
_ORIGINAL_NAMES = "Use a copy of val with the original names, such as ILSVRC2012_val_00000293.JPEG."


@cache
def real_labels() -> Codes:
    """Return a row of class indices for each val image, in the order of their numbers. -1 pads the rows."""
    # The file is found by its path, since importing timm would import torch.
    timm = find_spec("timm")
    file = Path(str(timm and timm.origin)).parent / "data/_info/imagenet_real_labels.json"
    lists = json.loads(file.read_bytes())
    width = max(map(len, lists))
    return np.array([labels + [-1] * (width - len(labels)) for labels in lists], dtype=np.int16)


def _hits(outcomes: Outcomes) -> ConditionMeans | str:
    """Return the rate of right predictions on the images that ReaL labels, or why there is none."""
    if outcomes.benchmark.class_subset:
        return "its labels range over all 1,000 classes, and the model chooses among only some."
    images, table = outcomes.rows["image"].to_pylist(), real_labels()
    numbers = np.array([val_number(image) or 0 for image in images])
    if len(unnamed := np.flatnonzero((numbers < 1) | (numbers > len(table)))):
        return (
            f"its labels go by file name, and this copy has lost the name of {counted(len(unnamed), 'image')}"
            f", such as {printable(images[unnamed[0]])}. {_ORIGINAL_NAMES}"
        )
    if (uses := np.bincount(numbers)).max() > 1:
        return f"several files have the name ILSVRC2012_val_{uses.argmax():08d}. {_ORIGINAL_NAMES}"
    labels = table[numbers - 1]
    if not (is_labelled := labels[:, 0] >= 0).any():
        return "it has no label for any of these images. Run more."

    def is_among_labels(column: str) -> Flags:
        return np.asarray(((labels == outcomes.floats(column)[:, None]) & (labels >= 0)).any(axis=1))

    confirmed = wilson(float(is_among_labels("label")[is_labelled].mean()), int(is_labelled.sum()))
    if confirmed.high < _MIN_CONFIRMED_LABELS:
        return (
            f"by file name, it confirms only {confirmed.value:.0%} of this copy's labels, and 90% of val's. "
            f"The files were numbered anew, or their labels are wrong. {_ORIGINAL_NAMES}"
        )
    return outcomes.means(is_among_labels("prediction"), is_labelled)


@builtin_metric
class RealTop1(Metric):
    """ReaL top-1 is the share of images whose prediction is any of their reassessed labels."""

    name, label = "real_top1", "ReaL top-1"
    is_in_overview = is_on_leaderboard = is_added_to_stored_runs = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        """Return the figure over the images that have a ReaL label, and record their counts."""
        if isinstance(hits := _hits(scoring.outcomes), str):
            scoring.withheld[self.name] = f"No {self.label}: {hits}"
            return None
        scoring.counts |= {"real_images": int(hits.images[0]), "real_correct": int(hits.hits[0])}
        return hits.weighted_sum(np.ones(1)).estimate

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        """Return the figure in the form that a paired difference takes."""
        hits = _hits(outcomes)
        return None if isinstance(hits, str) else Linearised.of(hits, np.ones(1))

    def note(self, benchmark: Benchmark, result: BenchmarkResult) -> str:
        """Return whose labels these are, and how many images have one."""
        images = (result.counts or {}).get("real_images")
        extent = f"the {counted(images, 'image')}" if images else "the images"
        return f"{self.label} is over {extent} with a reassessed label (Beyer et al. 2020)."
