"""Sharing files among benchmarks, models and ranks, and grouping them by condition, must change no row."""

import gc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from benchbench import evaluate
from benchbench._benchmarks.builtin.perturbations import GeneratedCorruptions
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._benchmarks.sampling import Draw
from benchbench._core.temporary import collecting_new_objects_only
from benchbench._eval import inputs
from benchbench._perturb import corruptions
from tests.support.containers import as_folder, as_zip, encoded
from tests.support.decodes import counted_decodes
from tests.support.networks import Then
from tests.support.samples import UNNORMALISED, noise


def pixel_reader():
    """Return a model whose loss shows a change in any pixel, and does not depend on the batch."""

    def logits(pixels):
        levels = (pixels * 255).round().long().flatten(1)
        total = (levels * torch.arange(1, levels.shape[1] + 1)).sum(1, keepdim=True)
        return (total % torch.tensor([1009, 1013])).float() / 100

    return Then(torch.nn.Identity(), logits)


FILES = {f"{'ab'[number % 2]}/{number}.png": encoded(noise(number, (20, 20))) for number in range(36)}
SMALL = {"input_size": 16, "batch_size": 4, "workers": 2, "channels": "rgb", **UNNORMALISED}
OWN = {
    "corruptions": {"corruptions": "shot_noise,snow,contrast", "severities": "1,2"},
    "fourier": {"fourier_grid": 2, "fourier_images": 7},
    "low-pass": {"low_pass_radii": "2,4", "low_pass_images": 20},
}


def run(data, names, **options):
    settings = {key: value for name in names for key, value in OWN[name].items()}
    return evaluate(pixel_reader(), {"custom": data}, benchmarks=list(names), **SMALL | settings | options)


@pytest.mark.parametrize("sample", [None, 30])
@pytest.mark.parametrize("container", [as_folder, as_zip])
def test_computed_benchmarks_share_each_decode_and_keep_their_own_rows(monkeypatch, container, sample):
    data, options = container("own.zip", FILES), {"sample": sample, "interpolation": "bicubic"}
    alone = {name: run(data, [name], out=False, batch_size=1, **options) for name in OWN}
    monkeypatch.setattr(inputs, "_MAX_WINDOW", 16)
    decoded = counted_decodes(monkeypatch)
    together = run(data, OWN, **options)
    for name in OWN:
        pd.testing.assert_frame_equal(
            together.predictions(name), alone[name].predictions(name), check_categorical=False
        )
    shown = set().union(*(together.predictions(name)["image"] for name in OWN))
    assert len(decoded) == len(together.predictions("custom")) + len(shown)


def test_a_sample_is_perturbed_in_groups_and_extends_a_smaller_one(monkeypatch, without_recheck):
    data, corrupt, sizes = as_folder("own", FILES), corruptions.corrupt, []
    monkeypatch.setattr(
        corruptions, "corrupt", lambda pixels, *rest: sizes.append(len(pixels)) or corrupt(pixels, *rest)
    )
    expected = run(data, ["corruptions"], sample=36, out=False).predictions("corruptions")
    assert np.mean(sizes) > 2
    run(data, ["corruptions"], sample=13, out="run")
    sizes.clear()
    found = run(data, ["corruptions"], sample=36, out="run").predictions("corruptions")
    pd.testing.assert_frame_equal(found, expected, check_categorical=False)
    assert sum(sizes) == 36 - 13


class Table:
    """A container of a million members that can only be read forwards."""

    names = range(1_000_000)

    def __init__(self, size):
        self.content, self.read = bytes(size), []

    def span(self, _):
        return None

    def fetch(self, keys):
        return (self.read.append(key) or (lambda key=key: (self.content, key)) for key in keys)


def scheduled(images, rank=0, ranks=1, size=10):
    """Return the files and rows of images that each have one of 75 conditions."""
    benchmark, numbers = GeneratedCorruptions.of(DATA_SETS["imagenet"]), np.arange(images)
    index = SimpleNamespace(
        containers=[Table(size)], container=0 * numbers, key=numbers, image=numbers, ids=numbers
    )
    shown = [[condition] for condition in benchmark.conditions]
    sources = SimpleNamespace(conditions_of=lambda image: shown[image % 75])
    ranks = SimpleNamespace(index=rank, count=ranks, from_first=lambda value: value)
    own = object.__new__(inputs.PerturbedInputs)
    vars(own).update(benchmark=benchmark, index=index, entries=numbers, _sources=sources)
    files, [plan] = own.schedule([own], ranks, 256, inputs.FileOrder.ANY)
    return files, plan


def test_images_come_in_long_runs_of_one_condition():
    files, plan = scheduled(50_000)
    assert (plan.condition == files.key % 75).all()
    assert np.count_nonzero(np.diff(plan.condition)) < 1.5 * 50_000 / 256


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_table_is_read_forwards_and_only_so_much_of_it_is_held(ranks):
    files, _ = scheduled(3000, ranks - 1, ranks, size=1 << 20)
    table, positions = files.containers[0], np.arange(len(files.key))[::2]
    table.read.clear()
    found = [(read()[1], len(table.read) - done) for done, read in enumerate(files.reads(positions))]
    assert [key for key, _ in found] == files.key[positions].tolist()
    assert table.read == sorted(table.read)
    assert max(held for _, held in found) <= 256


@pytest.mark.parametrize("images", [9, 1000, 50_000])
@pytest.mark.parametrize("count", [3, 8])
def test_every_rank_gets_its_share_of_a_computed_benchmark(images, count):
    shares = [scheduled(images, rank, count)[1].entry.tolist() for rank in range(count)]
    assert Counter(entry for share in shares for entry in share) == Counter(range(images))
    assert max(map(len, shares)) - min(map(len, shares)) <= max(1, images / count / 16)


@pytest.mark.parametrize("budget", [None, 75, 200, 1001, 9000])
def test_remembered_conditions_are_those_of_the_plan(budget):
    sources = [f"{number % 4}/{number}" for number in range(160)]
    plan = Draw(sources, 1, budget, of_whole_set=False).plan(DATA_SETS["imagenet-c"])
    for source in sources:
        planned = [item for item in plan.slots if plan.place_of(source, item) is not None]
        assert list(plan.conditions_of(source)) == planned


def test_the_garbage_collector_is_left_as_it_was():
    with pytest.raises(KeyboardInterrupt), collecting_new_objects_only():  # noqa: PT012
        with collecting_new_objects_only():
            pass
        assert gc.get_freeze_count() > 10_000
        raise KeyboardInterrupt
    assert gc.get_freeze_count() == 0
