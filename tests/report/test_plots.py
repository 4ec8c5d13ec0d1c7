"""Plots, and the numbers beside them."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import binomtest

from benchbench import compare
from benchbench._benchmarks.display import plot_of
from benchbench._report.document import Picture
from benchbench._report.plots import draw_plot
from benchbench._report.run_report import write_reports
from tests.benchmarks.test_frequencies import grey_images, tuned_to
from tests.support.made_runs import chances, made_run
from tests.support.networks import seeded
from tests.support.samples import THREE_D_NAMES, class_folders, corruption_folders, read_colours

pytestmark = pytest.mark.draws
NAME = r"$\alpha_{1$ <b>&模型"


def texts(file):
    return {element.text for element in ElementTree.parse(file).iter("{http://www.w3.org/2000/svg}text")}


def test_a_heatmap_is_blue_for_low_and_red_for_high_with_u_downwards():
    before = dict(mpl.rcParams)
    read_colours(grey_images(1), tuned_to(-75, 75), benchmarks="fourier", fourier_grid=3, name=NAME)
    assert dict(mpl.rcParams) == before
    pixels = np.asarray(Image.open("run/plots/fourier.png").convert("RGB")).astype(int)
    # Left of the colour bar.
    pixels = pixels[:, : int(pixels.shape[1] * 0.82)]
    redness = pixels[:, :, 0] - pixels[:, :, 2]
    rows, columns = np.nonzero(abs(redness) > 50)
    down, across = (np.linspace(side.min(), side.max(), 7)[1::2].astype(int) for side in (rows, columns))
    assert np.sign(redness[np.ix_(down, across)]).tolist() == [[-1, -1, 1], [-1, -1, -1], [1, -1, -1]]
    assert {"Top-1 error (%)", "u: vertical frequency (cycles per image)"} <= texts("run/plots/fourier.svg")
    # The title is not drawn on it, but the file and the page still have it.
    assert NAME not in texts("run/plots/fourier.svg")
    assert ElementTree.parse("run/plots/fourier.svg").findtext("{*}title").startswith(NAME)
    assert (
        "Fourier heatmap" in Path("run/report.html").read_text(encoding="utf-8").partition("<figcaption")[2]
    )


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_comparison_draws_each_rows_errors_by_severity_and_by_corruption(monkeypatch, is_grouped):
    drawn = {}
    monkeypatch.setattr(
        "benchbench._report.compare.corruption_plots.picture",
        lambda name, draw, *_: draw(drawn.setdefault(name, Figure())) or Picture(name, "", {}),
    )
    flags = [chances(seed, 0.3 + seed / 10, 40, 95) for seed in range(4)]
    runs = [made_run(f"_{seed}", {"imagenet-c": own}) for seed, own in enumerate(flags)]
    (compare(group={"_a": runs[:2], "b": runs[2:]}) if is_grouped else compare(runs)).render("html")
    # The last 20 conditions are the extra corruptions, which count nowhere.
    errors = 100 * ~np.array(flags)[:, :75].reshape(4, 15, 5, 40)
    errors = errors.reshape(-1, 1 + is_grouped, 15, 5, 40)
    [curves], [bars] = (drawn[f"imagenet-c-by-{kind}"].axes for kind in ("severity", "corruption"))
    np.testing.assert_allclose([line.get_ydata() for line in curves.lines], errors.mean((1, 2, 4)), atol=1e-5)
    np.testing.assert_allclose(
        [item.datavalues for item in bars.containers], errors.mean((1, 3, 4)), atol=1e-5
    )
    band = curves.collections[0].get_paths()[0].vertices
    reach = np.ptp(band[band[:, 0] == 1, 1]) / 2
    first = errors[0, :, :, 0]
    if is_grouped:
        assert reach == pytest.approx(first.mean((1, 2)).std(ddof=1))
    else:
        assert reach == pytest.approx(1.96 * first[0].mean(0).std() / 40**0.5, rel=0.3)
    assert curves.figure.legends[0].get_texts()[0].get_text() == ("_a" if is_grouped else "_0")


def test_a_legend_shows_what_a_name_in_latex_prints():
    runs = [made_run(name, {"imagenet-c": chances(0, 0.5, 4)}) for name in "ab"]
    compare(runs, names=[r"Swin$^\dagger$~\cite{x}", r"\textbf{Ours}"], raw_latex=True).write("out")
    assert {"Swin†", "Ours"} <= texts("out/plots/imagenet-c-by-severity.svg")


def test_curves_carry_wilson_intervals_and_are_the_same_on_every_run():
    data = {"imagenet": class_folders("val", [1, 2, 3], shown=[1, 2, 4])}
    for out in ("run", "again"):
        read_colours(data, benchmarks="low-pass", low_pass_radii="30,20", out=out)
    interval = binomtest(2, 3).proportion_ci(method="wilson")
    expected = [[radius, 3, 200 / 3, 100 * interval.low, 100 * interval.high] for radius in (20, 30)]
    np.testing.assert_allclose(pd.read_csv("run/plots/low-pass.csv"), expected, atol=1e-5)
    for kind in ("png", "svg", "pdf"):
        assert (
            Path(f"run/plots/low-pass.{kind}").read_bytes()
            == Path(f"again/plots/low-pass.{kind}").read_bytes()
        )
    assert "(plots/low-pass.png)" in Path("run/report.md").read_text()


def test_a_released_set_gets_error_against_severity_and_another_models_run_removes_it():
    data = {"imagenet-3dcc": corruption_folders("set", [1], THREE_D_NAMES[:5], right_up_to=3)}
    read_colours(data)
    assert pd.read_csv("run/plots/imagenet-3dcc.csv")["error"].tolist() == [0, 0, 0, 100, 100] * 5
    assert set(THREE_D_NAMES[:5]) <= texts("run/plots/imagenet-3dcc.svg")
    Path("run/plots/mine.png").touch()
    read_colours({"imagenet": class_folders("val", [1])}, seeded(), overwrite=True)
    assert [file.name for file in Path("run/plots").iterdir()] == ["mine.png"]


def clean_line_of(result):
    benchmark = result.benchmarks["imagenet-c"]
    return plot_of("imagenet-c", benchmark).clean


def test_the_clean_line_is_the_error_on_the_originals_and_not_on_the_whole_clean_set():
    clean = np.array([1, 1, 1, 0, 0, 0, 0, 0, 0, 0])
    result = made_run("run", {"imagenet": clean, "imagenet-c": chances(0, 0.5, 4)})
    write_reports(result, ["imagenet-c"])
    assert "clean, on the same 4 images: 25.00%" in texts("run/plots/imagenet-c.svg")
    benchmark, figure = result.benchmarks["imagenet-c"], Figure()
    draw_plot(plot_of("imagenet-c", benchmark), figure)
    assert [list(axes.lines[-1].get_ydata()) for axes in figure.axes] == [[25, 25]] * 4


def test_the_clean_line_is_exact_for_many_images():
    clean = chances(1, 0.7, 1999, 1)
    result = made_run("run", {"imagenet": clean, "imagenet-c": chances(1, 0.01, 1999)})
    assert clean_line_of(result) == (100 * clean.sum() / 1999, 1999)


def test_there_is_no_clean_line_unless_every_image_has_its_original():
    corrupted = {"imagenet-c": chances(0, 0.5, 4)}
    assert clean_line_of(made_run("alone", corrupted)) is None
    assert clean_line_of(made_run("some", {"imagenet": [1, 1, 0], **corrupted})) is None
    data = {"imagenet": class_folders("val", [5]), "imagenet-c": corruption_folders("c", [1])}
    result = read_colours(data, accept="labels,unpaired")
    assert "retention" in result.benchmarks["imagenet-c"].metrics
    assert clean_line_of(result) is None


@pytest.mark.slow
def test_a_pdf_has_truetype_fonts_and_is_the_same_in_every_process():
    script = (
        "import sys; from benchbench._report.plots import render;"
        f"sys.stdout.buffer.write(render(lambda figure: figure.subplots(), [{NAME + '😀'!a}])['pdf'])"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert b"/FontFile2" in first
    assert b"/Type3" not in first
    assert b"Date" not in first
