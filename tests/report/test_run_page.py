"""What a run's report says about classes, confusions and published models."""

import shutil
import zipfile
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder
from scipy.stats import binomtest

from benchbench import load_result
from benchbench._report import summary
from benchbench._report.run_report import run_document, write_reports
from benchbench._results.schema import Sample, Subset
from tests.report.test_compare_formats import NAME, Page
from tests.report.test_summary import GOLDEN
from tests.support.made_runs import chances, made_run
from tests.support.paths import REPOSITORY
from tests.support.samples import WNIDS, class_folders, read_colours, reader_of, save, showing

SAMPLE = Sample(seed=0, passes=2000, drawn_from=50_000, of_whole_set=True)


def rows_of(result, title):
    [table] = [
        table for part in run_document(result).sections for table in part.tables if title in table.title
    ]
    return [[cell.text for cell in row] for row in table.rows]


def page_of(result):
    write_reports(result, [])
    return Page((result.path / "report.html").read_text(encoding="utf-8"))


def published_section(result):
    return run_document(result).opening[-1]


def test_classes_and_confusions_go_by_name_and_only_those_that_say_something():
    shown = {0: [0] * 6 + [1, 1, 1, 2], 1: [1] * 10, 134: [517] * 10, 2: [0, 0]}
    labels = [label for label, predictions in shown.items() for _ in predictions]
    result = read_colours({"imagenet": class_folders("val", labels, [*chain(*shown.values())])})
    found = binomtest(6, 10).proportion_ci(method="wilson")
    crane, tench = rows_of(result, "by class")
    assert crane[0] == "crane (n02012849)"
    assert tench == ["tench", "10", "60.00", f"{100 * found.low:.2f} to {100 * found.high:.2f}"]
    assert rows_of(result, "confusions") == [
        ["crane (n02012849) → crane (n03126707)", "10", "100.00"],
        ["tench → goldfish", "3", "30.00"],
        ["great white shark → tench", "2", "100.00"],
    ]


def test_classes_of_one_image_give_no_list_however_many_conditions_it_meets():
    text = page_of(made_run("run", {"imagenet-c": chances(0, 0.5, 30)})).text
    assert not any(words in text for words in ("by class", "confusions", "classes"))


def test_a_hundred_classes_give_bounded_tables_that_leave_out_the_extra_corruptions():
    right = chances(3, 0.6, 1000, 80)
    result = made_run("run", {"cifar100-c": right})
    # made_run deals the images to the classes in turn, and a wrong prediction is the next class.
    wrong = (~right[:75]).reshape(75, 10, 100)
    errors = np.sort(wrong.sum((0, 1)))[::-1]
    assert [row[2] for row in rows_of(result, "by class")] == [f"{100 - n / 7.5:.2f}" for n in errors[:20]]
    assert [row[1:3] for row in rows_of(result, "confusions")] == [
        [str(n), f"{n / 7.5:.2f}"] for n in errors[:10]
    ]
    assert "weakest 20 of 100 classes" in page_of(result).text


def test_rows_are_read_once_until_they_change(monkeypatch):
    reads, read = [], summary._from_rows
    monkeypatch.setattr(summary, "_from_rows", lambda *given: reads.append(1) or read(*given))
    result = made_run("run", {"cifar10": np.arange(100) != 1})
    page_of(result)
    assert (rows_of(load_result("run"), "by class")[0][0], len(reads)) == ("automobile", 1)
    assert rows_of(made_run("run", {"cifar10": np.arange(100) != 0}), "by class")[0][0] == "airplane"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: shutil.rmtree("run/predictions"),
        lambda: Path("run/predictions/cifar10.parquet").write_text("damaged"),
        lambda: made_run("run", {"cifar10": np.arange(100) < 25}),
    ],
)
def test_absent_damaged_or_replaced_rows_give_no_figures_by_class(spoil):
    result = made_run("run", {"cifar10": np.arange(100) < 75})
    assert "truck" in page_of(result).text
    spoil()
    text = page_of(result).text
    assert "no figures by class" in text
    assert "75.00" in text
    assert "truck" not in text


@pytest.mark.parametrize("folder", GOLDEN, ids=lambda folder: folder.name)
def test_a_stored_run_gets_a_page_with_all_its_warnings(folder):
    result = load_result(shutil.copytree(folder, "run"))
    text = page_of(result).text
    assert "no figures by class" not in text
    assert all(warning in text for item in result.benchmarks.values() for warning in item.warnings)


def test_the_page_opens_with_figures_and_warnings_and_ends_with_assumptions():
    flags = {"imagenet": np.arange(16) < 12, "imagenet-c": np.arange(16) < np.repeat([5, 6, 7], 25)[:, None]}
    text = page_of(made_run("run", flags, assumptions=["Assumed much."], warnings=["Random outputs."])).text
    order = [
        "keeps 50.0% on ImageNet-C",
        "same images' clean top-1",
        "Random outputs.",
        "Where it is weakest",
    ]
    places = [text.index(part) for part in (*order, "Against published", "Protocol 1", "Assumed much.")]
    assert places == sorted(places)


def test_class_names_stay_text():
    names = ["<b>&amp;", "<script>*x*"]
    for place, name in enumerate(names * 2):
        save(f"own/{name}/{place}.png", showing(0, (224 + place, 224)))
    page = page_of(read_colours({"custom": "own"}, reader_of(2), name=NAME))
    assert "<script>*x* → <b>&amp;" in page.text
    assert "script" not in page.tags


def test_a_sample_of_the_whole_set_stands_among_published_models():
    result = made_run("run", {"imagenet": np.arange(2000) < 1540}, setup={"sample": SAMPLE})
    # 77% of 2,000 reaches from 75.1 to 78.8. DeiT-T is below that, and the three ResNets are within it.
    assert published_section(result).lead == [
        "ImageNet val top-1 is 77.00. Among 9 published models, that is better than 1, too close to call "
        "against 3 and worse than 5."
    ]
    assert "sample, 2,000 images" in published_section(result).tables[0].rows[0][1].detail


def test_a_lower_mce_is_the_better_one():
    sample = SAMPLE.model_copy(update={"passes": 75 * 200})
    result = made_run("run", {"imagenet-c": chances(0, 0.95, 200)}, setup={"sample": sample})
    assert published_section(result).lead[0].endswith("that is better than 9.")


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({"sample": None}, "a subset may"),
        ({"sample": SAMPLE.model_copy(update={"of_whole_set": False})}, "a subset may"),
        ({"sample": SAMPLE.model_copy(update={"stopped_early": True})}, "stopped the run early"),
        ({"standard": False}, "not the standard one"),
        ({"generated": True}, "not the released ones"),
        ({"protocol": 0}, "another version"),
        ({"class_subset": WNIDS}, "only some of the classes"),
        ({"subset": Subset(name="robustbench", listed=5000, official=True)}, "RobustBench's list"),
        ({"data_warnings": ["It may be the training split."]}, "in doubt"),
    ],
)
def test_another_protocol_gets_a_reason_and_no_published_figure(setup, reason):
    section = published_section(
        made_run("run", {"imagenet": np.arange(2000) < 1540}, setup={"sample": SAMPLE} | setup)
    )
    assert reason in section.lead[0]
    assert not section.tables


def test_the_page_takes_published_figures_from_the_leaderboards_files():
    flags = {name: np.arange(2000) < 1000 for name in ("imagenet", "imagenet-r")}
    [table] = published_section(made_run("run", flags, setup={"sample": SAMPLE})).tables
    rows = {name.text: [cell.text for cell in figures] for name, *figures in table.rows}
    # Hendrycks's list gives the error, 23.85. DeiT-B's figures come from two tables.
    assert (rows["ResNet-50"], rows["DeiT-B"]) == (["76.15", "-"], ["81.80", "44.66"])


@pytest.mark.slow
def test_the_wheel_holds_the_published_figures():
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory="dist", versions=["standard"])
    for file in (REPOSITORY / "leaderboard/published").iterdir():
        assert (
            zipfile.Path(wheel, f"benchbench/published_figures/{file.name}").read_bytes() == file.read_bytes()
        )
