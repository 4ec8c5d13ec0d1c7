"""Byte-identical files, which count as one image in intervals."""

import shutil
from pathlib import Path

import pytest
from PIL import Image
from scipy import stats

from benchbench import check, gate
from benchbench._metrics.paired import pair_runs
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, own_set, run_own
from tests.support.samples import save


def copied(folder, times):
    for file in list(Path(folder).glob("*/*.png")):
        for number in range(1, times):
            shutil.copy(file, file.with_stem(f"{file.stem}-{number}"))
    return folder


def dim(image, severity):
    return image / severity


def test_copies_narrow_no_interval():
    found = []
    for folder in (own_set("once", 8, wrong=2), copied(own_set("often", 8, wrong=2), 5)):
        old, new = (
            run_own(folder, StrongestChannel(shift), out=False, perturbations={"dim": dim})
            for shift in (0, -1)
        )
        figures = [
            item.metrics[key] for item in old.benchmarks.values() for key in ("top1", "balanced_accuracy")
        ]
        changes = [pair_runs(old, new, name).change("top1") for name in old.benchmarks]
        found.append([item.high - item.low for item in figures] + [item.standard_error for item in changes])
    assert found[1] == pytest.approx(found[0], rel=0.03)
    clean = old.benchmarks["custom"]
    expected = stats.binomtest(18, 24).proportion_ci(method="wilson")
    assert (clean.metrics["top1"].low / 100, clean.metrics["top1"].high / 100) == pytest.approx(expected)
    assert (clean.images, clean.warnings, [notice.kind for notice in clean.notices]) == (120, [], ["note"])


def test_the_figure_counts_every_file():
    for number in range(4):
        shutil.copy(own_set(wrong=1) / "a/0.png", f"own/a/copy-{number}.png")
    assert run_own().to_dict()["custom/top1"] == 100 * 9 / 16


def test_a_set_of_three_plain_colours_proves_nothing_and_still_shows_a_loss():
    for label, name in enumerate(CLASSES):
        colour = tuple(200 * (channel == label) for channel in range(3))
        for number in range(100):
            save(f"own/{name}/{number}.png", Image.new("RGB", (32, 32), colour))

    class Other(StrongestChannel):
        pass

    old, options = run_own(out=False), {"out": False, "tolerance": 5, "workers": 0, **STATED}
    for verdict in (
        check(run_own(model=Other(), out=False), old),
        gate(Other(), old, {"custom": "own"}, **options),
    ):
        assert (bool(verdict), verdict.findings[0].status, verdict.findings[0].images) == (
            True,
            "inconclusive",
            3,
        )
    assert not gate(StrongestChannel(1), old, {"custom": "own"}, **options)
