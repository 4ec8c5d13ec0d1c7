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

from benchbench._benchmarks.display import plot_of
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
    assert {NAME, "Top-1 error (%)", "u: vertical frequency (cycles per image)"} <= texts(
        "run/plots/fourier.svg"
    )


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
