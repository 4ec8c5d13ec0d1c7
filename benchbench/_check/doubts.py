"""The doubts that keep a rule from passing, and the baselines that no model can be held to."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._check.rules import Rules
from benchbench._check.verdict import Finding
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, accepting, doubt, explained, open_doubts, texts
from benchbench._metrics.checks import near_chance
from benchbench._metrics.result import Result

# Means and stds that are this close, as CIFAR's and ImageNet's means are, repair nothing.
_SIMILAR = 0.05


def notices_of(result: Result, names: Iterable[str], rules: Rules) -> list[Notice]:
    """Return the notices of a model and of these benchmarks. Under --strict, what eval accepted is open."""
    found = list(result.model.notices or ())
    for stored in (result.benchmarks[name] for name in names if name in result.benchmarks):
        found += stored.notices or ()
    found = [replace(notice, accepted=False) for notice in found] if rules.strict else found
    return accepting(found, rules.accept)


def notices_of_baseline(baseline: Result, names: Iterable[str], rules: Rules) -> list[Notice]:
    """Return a baseline's notices, except the doubt about training images.

    The run is on the same images, so it raises that doubt itself unless the user has since settled it.
    """
    return [notice for notice in notices_of(baseline, names, rules) if notice.kind != "training-images"]


def repairs(run: Result, baseline: Result, rules: Rules) -> list[Notice]:
    """Return a doubt if a trial set the run up otherwise than the baseline, which can hide a fault."""
    ours, theirs = run.model, baseline.model
    is_alike = (ours.channels == "bgr") == (theirs.channels == "bgr") and np.allclose(
        [ours.mean, ours.std], [theirs.mean, theirs.std], atol=_SIMILAR
    )
    chosen = [
        text
        for text in texts(ours.notices or (), "assumption")
        if "after a trial" in text
        and not (ours.classes_sha256 == theirs.classes_sha256 if "class order" in text else is_alike)
    ]
    if not chosen:
        return []
    text = (
        f"A trial set this model up otherwise than the baseline. {' '.join(chosen)} State what it will be "
        "served with, by --mean, --std, --channels or --classes."
    )
    return accepting([doubt("preprocessing", text)], rules.accept)


def unless_in_doubt(finding: Finding, notices: Iterable[Notice]) -> Finding:
    """Return the finding, made inconclusive if it would let the run pass on a figure with an open doubt."""
    if not (doubts := open_doubts(notices)) or finding.status == "fail":
        return finding
    message = f"{finding.message} The figure is in doubt. {explained(doubts)}"
    return replace(finding, status="inconclusive", tolerated=False, message=message)


def check_baseline(baseline: Result, names: Iterable[str], rules: Rules) -> list[Notice]:
    """Raise if a baseline is at chance, since any model would pass. Return that doubt if it is accepted."""
    found = []
    for name in filter(baseline.benchmarks.__contains__, names):
        stored = baseline.benchmarks[name]
        # A computed benchmark has its clean set's labels, so only that set shows a broken model.
        if stored.perturbation and stored.perturbation.source in baseline.benchmarks:
            name, stored = stored.perturbation.source, baseline.benchmarks[stored.perturbation.source]
        signs = near_chance(recorded_benchmark(name, stored), stored.metrics)
        kinds = [*rules.accept, *(() if rules.strict else stored.accepted or ())]
        found += accepting([doubt("chance", f"On {name}: {text}") for text in signs], kinds)
    refuse_baseline(baseline, found)
    return list(dict.fromkeys(found))


def refuse_baseline(baseline: Result, notices: Iterable[Notice]) -> None:
    """Raise if any of a baseline's notices is an open doubt."""
    if doubts := open_doubts(notices):
        raise BenchbenchError(f"{baseline.name} cannot serve as a baseline. {explained(doubts)}")
