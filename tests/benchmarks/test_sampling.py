"""--quick, --sample, --subset and data pack."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from benchbench import BenchbenchError
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._data.containers import folder as folders
from benchbench._results.schema import Subset
from tests.support import simulation
from tests.support.containers import as_folder, as_tar, as_zip, encoded, shuffled, under, val_files
from tests.support.made_rows import outcomes, scored, with_accuracy
from tests.support.networks import ColourReader
from tests.support.paths import STORED
from tests.support.samples import C_NAMES, WNIDS, read_colours, reader_of, refused, showing, val_id, values

LABELS = [3, 3, 3, 3, 7, 7, 7, 7]
CLEAN = val_files(LABELS)
CORRUPTED = {
    path: content
    for name in [*C_NAMES, "spatter"]
    for level in range(1, 6)
    for path, content in under(f"{name}/{level}", CLEAN).items()
}


@pytest.fixture(scope="module")
def corrupted(tmp_path_factory):
    return as_folder(tmp_path_factory.mktemp("c"), CORRUPTED)


def rows_of(result, name="imagenet-c"):
    return result.predictions(name).drop(columns="stamp").astype({"image": str, "corruption": object})


def pairs(ids, seed, budget):
    return {
        (condition, ids[image])
        for condition, image in zip(*simulation.planned(ids, seed, budget), strict=True)
    }


def test_quick_is_balanced_at_full_size():
    ids = [f"{number % 1000}/{number}" for number in range(50_000)]
    condition, image = simulation.planned(ids, 0, "quick")
    assert sorted(image) == list(range(50_000))
    assert set(np.bincount(condition)) == {666, 667}
    assert len(set(zip(condition, image % 1000, strict=True))) == 50_000
    assert set(np.bincount(simulation.planned(ids, 0, 2500)[1] % 1000)) == {2, 3}


@pytest.mark.parametrize("seed", range(12))
def test_budgets_nest_and_are_spent_evenly(seed):
    generator = np.random.default_rng(seed)
    ids = [
        f"{generator.integers(5) ** 2}/{number}" for number in range(generator.choice([1, 12, 75, 100, 450]))
    ]
    earlier = set()
    for budget in sorted([75, 75 * len(ids), *generator.integers(75, 75 * len(ids) + 1, size=3).tolist()]):
        found = pairs(ids, seed, budget)
        assert len(found) == budget
        assert earlier <= found == pairs(ids[::-1], seed, budget)
        by_condition, by_image = (Counter(part) for part in zip(*found, strict=True))
        assert len(by_condition) == 75
        assert np.ptp(list(by_condition.values())) <= 2
        assert np.ptp([by_image[name] for name in ids]) <= 1
        earlier = found


def test_the_plan_does_not_change_between_releases(corrupted):
    """Stored samples pair with new ones only while it stays."""
    rows = rows_of(read_colours({"imagenet-c": corrupted}, sample=75))
    assert [int(name[-7:-5]) for name in rows["image"][:6]] == [13, 16, 12, 12, 14, 11]


@pytest.mark.slow
def test_only_planned_files_are_read_and_a_larger_budget_reuses_them(corrupted, monkeypatch, without_recheck):
    read, read_file = set(), folders.read_file
    monkeypatch.setattr(folders, "read_file", lambda path: read.add(path) or read_file(path))
    result = read_colours({"imagenet-c": corrupted}, sample=80)
    rows = rows_of(result)
    assert read == {f"{corrupted}/{row.corruption}/{row.severity}/{row.image}" for row in rows.itertuples()}
    assert len(read) == 80
    assert values(result, "imagenet-c")["mce"] == 0
    assert result.benchmarks["imagenet-c"].coverage == "subset"
    for options, new in (({"sample": 100}, 20), ({"sample": 10**6}, 500), ({}, 40), ({"sample": 80}, 0)):
        model = ColourReader()
        result = read_colours({"imagenet-c": corrupted}, model, overwrite=True, **options)
        assert model.images_seen == new
    pd.testing.assert_frame_equal(rows_of(result), rows)


@pytest.mark.slow
def test_every_container_and_its_pack_give_the_same_sample(corrupted, cli):
    expected = read_colours({"imagenet-c": corrupted}, sample=90, seed=4)
    copies = [as_zip("c.zip", shuffled(CORRUPTED)), as_tar("c.tar.gz", shuffled(CORRUPTED), "gz")]
    for number, copy in enumerate([corrupted, copies[1]]):
        assert (
            cli("data", "pack", f"imagenet-c={copy}", "--sample=120", "--seed=4", f"--out={number}.parquet")[
                0
            ]
            == 0
        )
        copies.append(f"{number}.parquet")
    for number, copy in enumerate(copies):
        found = read_colours({"imagenet-c": copy}, sample=90, seed=4, out=f"run-{number}")
        pd.testing.assert_frame_equal(rows_of(found), rows_of(expected))
        assert found.to_json() == expected.to_json()
    for row in pq.read_table("0.parquet").to_pylist():
        assert (
            row["image"]["bytes"]
            == CORRUPTED[f"{row['corruption']}/{row['severity']}/{row['image']['path']}"]
        )


@pytest.mark.slow
def test_a_finished_archive_is_not_taken_for_another_budget():
    data = {"imagenet-c": as_tar("c.tar.gz", CORRUPTED, "gz")}
    assert [
        len(rows_of(read_colours(data, sample=budget, overwrite=True))) for budget in (80, 90, None, 80)
    ] == [
        80,
        90,
        640,
        80,
    ]


def test_a_pack_keeps_its_plan_and_refuses_other_uses(corrupted, cli):
    pack = ("data", "pack", f"imagenet-c={corrupted}", "--quick", "--out")
    assert cli(*pack, "cache/imagenet-c.parquet")[0] == 0
    refused({"imagenet-c": "cache"}, "holds a sample of 75 passes, not the 76", sample=76)
    refused({"imagenet": "cache"}, "is a pack of imagenet-c")
    expected = read_colours({"imagenet-c": corrupted}, quick=True).to_json()
    assert read_colours(None, data_root="cache", out="a").to_json() == expected
    assert read_colours({"imagenet-c": "cache"}, quick=True, out="b").to_json() == expected
    Path("notes.txt").write_text("mine")
    assert cli(*pack, "notes.txt")[0] == 2
    assert Path("notes.txt").read_text() == "mine"


def test_a_pack_of_format_1_opens():
    result = read_colours({"custom": STORED / "pack-1.parquet"}, reader_of(2))
    assert result.benchmarks["custom"].sample.drawn_from == 6
    assert result.predictions("custom")["label"].tolist() == [0, 0, 1, 1]
    assert values(result, "custom")["top1"] == 100


def test_small_budgets_are_refused_with_the_minimum(corrupted):
    clean = {"imagenet": as_folder("val", CLEAN)}
    refused({"imagenet-c": corrupted}, "The minimum is sample=75", sample=74)
    with pytest.raises(BenchbenchError, match="The minimum is sample=113"):
        read_colours(clean, sample=112, benchmarks="imagenet,fourier")
    assert not Path("run").exists()
    refused(clean, "Keep one", sample=5, quick=True)


def test_conditions_with_other_images_are_refused():
    files = {
        f"{name}/{level}/{val_id(3, 100 * place + level)}": encoded(showing(3))
        for place, name in enumerate(C_NAMES)
        for level in range(1, 6)
    }
    refused({"imagenet-c": as_folder("c", files)}, "do not show the same images", quick=True)


def test_a_missing_condition_stays_incomplete(corrupted):
    shutil.rmtree(shutil.copytree(corrupted, Path("c")) / "fog/2")
    assert read_colours({"imagenet-c": "c"}, quick=True).benchmarks["imagenet-c"].coverage == "incomplete"


def test_benchmarks_from_a_clean_set_are_sampled_within_their_full_run():
    files = {
        f"{name}/{number}.png": encoded(showing(label, (32, 32 + number)))
        for label, name in enumerate("ab")
        for number in range(6)
    }
    options = {
        "benchmarks": "custom,low-pass",
        "low_pass_radii": "2,4,8",
        "low_pass_images": 9,
        "input_size": 32,
    }
    data = {"custom": as_folder("own", files)}
    full = rows_of(read_colours(data, reader_of(2), **options), "low-pass")
    for flags, clean, passes in (({"quick": True}, "full", 9), ({"sample": 4}, "sample", 4)):
        result = read_colours(data, reader_of(2), overwrite=True, **options, **flags)
        rows = rows_of(result, "low-pass")
        assert rows["image"].nunique() == len(rows) == len(rows.merge(full)) == passes
        assert set(rows["radius"]) == {2, 4, 8}
        assert [item.coverage for item in result.benchmarks.values()] == [clean, "sample"]


def test_subset_scores_the_listed_images_and_says_what_is_amiss(corrupted):
    listed = [*list(CLEAN)[:2], val_id(9, 999)]
    Path("ids.txt").write_text("image id\r\n" + "\r\n".join(listed), "utf-16")
    data = {"imagenet": as_tar("val.tar.gz", val_files(LABELS * 3), "gz"), "imagenet-c": corrupted}
    result = read_colours(data, subset="robustbench=ids.txt")
    for name, rows in (("imagenet", 2), ("imagenet-c", 150)):
        assert len(rows_of(result, name)) == rows
        assert set(rows_of(result, name)["image"]) == set(listed[:2])
        assert "only 2 of the 3" in " ".join(result.benchmarks[name].warnings)
        assert not result.benchmarks[name].subset.official
    assert "RobustBench" in result.benchmarks["imagenet-c"].normaliser


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (val_id(9, 999), "None of the images"),
        (val_id(9, 11), f"puts in {WNIDS[9]}"),
        (f"{val_id(3, 11)}\nn01491361/cut", "Line 2"),
        ("", "names no val image"),
    ],
)
def test_bad_lists_are_refused(text, match):
    Path("ids.txt").write_text(text)
    refused({"imagenet": as_folder("val", CLEAN)}, match, subset="robustbench=ids.txt")


def test_robustbenchs_errors_give_its_mce():
    # Standard_R50's severity means in RobustBench's unaggregated_results.csv; its JSON file has 76.38.
    errors = [68536, 70904, 74012, 61096, 73232, 61868, 63684, 67848]
    errors += [62684, 54500, 32156, 60896, 55044, 55140, 46156]
    correct = {
        (name, level): with_accuracy(1 - error / 1e5, 5000)
        for name, error in zip(C_NAMES, errors, strict=True)
        for level in range(1, 6)
    }
    benchmark = DATA_SETS["imagenet-c"].with_source(
        subset=Subset(name="robustbench", listed=5000, official=True)
    )
    result = scored(replace(outcomes("imagenet-c", correct), benchmark=benchmark))
    assert result.metrics["mce"].value == pytest.approx(76.38, abs=0.01)


@pytest.mark.parametrize(("images", "budget"), [(100, "full"), (1000, "quick")])
def test_intervals_cover_and_the_gate_spares_equal_models(real_data, images, budget):
    found = simulation.simulate(simulation.real_errors(real_data)[0], images, budget, 1000)
    assert 0.93 <= np.mean(found.covered) <= 0.97
    # It allows for two more images that differ everywhere, which is much among 100.
    assert 0.93 <= np.mean(found.change_covered) <= (0.99 if images == 100 else 0.97)
    assert np.mean([simulation.gate_fails(item, 0) for item in found.equal]) < 0.05


@pytest.mark.parametrize("budget", ["quick", 75])
def test_estimates_are_unbiased_on_unbalanced_classes(real_data, budget):
    errors, ids = simulation.real_errors(real_data)
    plans = (simulation.planned(ids, seed, budget) for seed in range(600))
    estimates = [simulation.mce_of(errors[0][rows], rows, 100).value for rows in plans]
    assert np.mean(estimates) == pytest.approx(
        simulation.true_mce(errors[0]), abs=3 * np.std(estimates) / 600**0.5
    )
