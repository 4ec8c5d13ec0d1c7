"""What a comparison and a run's page look like to the programs that open them."""

import base64
import csv
import io
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from benchbench import BenchbenchError, compare
from tests.benchmarks.test_frequencies import grey_images, tuned_to
from tests.report.test_plots import texts
from tests.support.made_runs import chances, made_run
from tests.support.samples import class_folders, read_colours

NAME = '_[b]*a* <script>"x"</script> | $\\y^2$ 5% #1 {~} &amp; -- é模'
CLEAN = {"imagenet": np.arange(8) < 6}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        return [base64.b64decode(item.partition(",")[2]) for item in self.addresses if "image/svg" in item]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return compare(
        made_run(
            folder / str(seed),
            {"imagenet": chances(seed, 0.8, 30, 1), "imagenet-c": chances(seed, 0.5, 30)},
            name=name,
            assumptions=["Assumed <much>."],
        )
        for seed, name in enumerate(("plain", NAME + "\x1b"))
    )


def test_a_name_stays_text(hostile):
    shown = NAME + "\\x1b"
    assert json.loads(hostile.render("json"))["runs"][1]["name"] == shown
    assert shown in hostile.render("table")
    assert pd.read_csv(io.StringIO(hostile.render("csv")))["run"].unique().tolist() == ["plain", shown]
    markdown = MarkdownIt().enable("table").render(hostile.render("markdown"))
    for page in (Page(markdown), Page(hostile.render("html"))):
        assert page.text.count(shown) > 5
        assert "All runs: Assumed <much>." in page.text
        assert not page.tags & {"script", "em", "much"}


def test_csv_keeps_names_as_text_and_numbers_as_numbers():
    names = ["=1+1", "+a", "-a", "@a", " =a", "1e5", "3-4", "50epochs", 'a,"b";c']
    runs = [
        made_run(f"run{n}", {"imagenet": np.arange(8) < 8 - n % 4}, name=name) for n, name in enumerate(names)
    ]
    text = compare(runs).render("csv")
    assert len({len(row) for row in csv.reader(io.StringIO(text))}) == 1
    table = pd.read_csv(io.StringIO(text)).query("metric == 'top1'")
    assert table["run"].tolist() == [f"'{name}" for name in names[:7]] + names[7:]
    assert table["difference"].tolist()[1:5] == [-12.5, -25, -37.5, 0]
    assert ",-12.5," in text


def compiled(text):
    Path("table.tex").write_text(text, encoding="ascii")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "table.tex"]
    subprocess.run(command, check=True, capture_output=True)
    return Path("table.log").read_text(errors="replace")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_fits_the_page(hostile):
    long = made_run("long", CLEAN, name="[" + "W" * 150)
    many = compare([long, *[made_run("short", CLEAN, name="*ß")] * 40])
    for comparison in (hostile, many):
        assert not re.search("Overfull|Missing character", compiled(comparison.render("latex")))
    assert r"\toprule" in hostile.render("latex")


def test_latex_spells_out_markup_and_what_its_fonts_lack():
    text = compare(made_run("run", CLEAN, name='[a_b] -- 5% "é" \\x|Дę')).render("latex")
    assert text.isascii()
    assert r"{[}a\_b{]} -{}- 5\% \texttt{\char34}\'e\texttt{\char34} {\textbackslash}x\textbar{}" in text
    assert all(code in text for code in ("U+0414", "U+0119"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_every_latin_character():
    name = " ".join(map(chr, range(0x21, 0x500)))
    assert "Missing character" not in compiled(compare(made_run("run", CLEAN, name=name)).render("latex"))


def test_a_narrow_terminal_keeps_every_figure_whole(cli, monkeypatch):
    made_run(
        "run",
        {"imagenet": CLEAN["imagenet"], "imagenet-a": np.arange(8) < 2, "imagenet-v2": np.arange(8) < 4},
    )
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "40")
    summary, out = cli("compare", "run")[1], cli("compare", "run", "--details")[1]
    # Wilson's intervals for 6, 2 and 4 of 8.
    for interval in ("40.93 to 92.85", "7.15 to 59.07", "21.52 to 78.48"):
        assert interval in out
        assert interval in summary
    assert out.count("\nrun ") >= 3


def test_out_writes_a_folder_or_one_file(cli, hostile):
    assert hostile.write("v1.2") == Path("v1.2/report.html")
    plot = Path("v1.2/plots/clean-against-imagenet-c.png")
    assert "(plots/clean-against-imagenet-c.png)" in Path("v1.2/report.md").read_text(encoding="utf-8")
    assert any(NAME[:20] in text for text in texts(plot.with_suffix(".svg")))
    page = Page(Path("v1.2/report.html").read_text(encoding="utf-8"))
    assert sorted(page.pictures) == sorted(file.read_bytes() for file in plot.parent.glob("*.svg"))
    assert len(page.pictures) == 3
    assert all(address.startswith(("data:", "#")) for address in page.addresses)

    made_run("run", CLEAN)
    plot.with_name("mine.png").touch()
    code, out, _ = cli("compare", "run", "--out", "v1.2", "--format", "csv")
    assert (code, out) == (0, Path("v1.2/comparison.csv").read_text(encoding="utf-8"))
    assert [file.name for file in plot.parent.iterdir()] == ["mine.png"]
    assert json.loads(Path("v1.2/comparison.json").read_text())["format"] == 1
    assert "75.00" in cli("compare", "run", "--out", "new/table.tex")[1]
    assert Path("new/table.tex").read_text() == Path("v1.2/comparison.tex").read_text()


@pytest.mark.parametrize(
    "out", ["run", "run/report.html", "run/run.json", "run/plots/imagenet.csv", "copy.json", "link.md"]
)
def test_a_runs_own_files_are_never_written_over(out):
    run = made_run("run", CLEAN)
    shutil.copy("run/result.json", "copy.json")
    Path("link.md").symlink_to("run/report.md")

    def contents():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    before = contents()
    with pytest.raises(BenchbenchError, match=r"another (name|place|with)"):
        compare(run).write(out)
    assert contents() == before


@pytest.mark.slow
def test_the_difference_of_heatmaps_is_red_where_the_later_run_errs_more():
    data = grey_images(1)
    runs = [
        read_colours(
            data,
            tuned_to(*cell),
            benchmarks="fourier,low-pass",
            fourier_grid=3,
            low_pass_radii="9,30",
            name=name,
            out=name,
        )
        for name, cell in (("_first", (0, 75)), ("second", (-75, 75)))
    ]
    compare(runs).write("both")
    pixels = np.asarray(Image.open("both/plots/fourier-difference.png").convert("RGB")).astype(int)
    # Left of the colour bar.
    pixels = pixels[:, : int(pixels.shape[1] * 0.78)]
    redness = pixels[:, :, 0] - pixels[:, :, 2]
    rows, columns = np.nonzero(abs(redness) > 50)
    down, across = (np.linspace(side.min(), side.max(), 7)[1::2].astype(int) for side in (rows, columns))
    cells = redness[np.ix_(down, across)]
    assert (np.sign(cells) * (abs(cells) > 50)).tolist() == [[0, 0, 1], [-1, 0, -1], [1, 0, 0]]
    for plot in ("fourier", "low-pass"):
        assert {"_first (subset, 1 image)", "second (subset, 1 image)"} <= texts(f"both/plots/{plot}.svg")


@pytest.mark.draws
def test_every_run_gets_a_page_that_stands_alone():
    data = {"imagenet": class_folders("val", [1, 2, 3], shown=[1, 2, 4])}
    result = read_colours(data, benchmarks="imagenet,low-pass", low_pass_radii="30", name=NAME)
    html = Path("run/report.html").read_text(encoding="utf-8")
    page = Page(html)
    assert page.pictures == [Path("run/plots/low-pass.svg").read_bytes()]
    assert re.search(r"ImageNet val top-1↑ 66\.67 20\.77 to 93\.85 subset, 3 images", page.text)
    assert all(text in page.text for text in (NAME, *result.model.assumptions))
    assert "script" not in page.tags
    assert str(Path.cwd()) not in html


def test_someone_elses_page_is_not_written_over():
    Path("run").mkdir()
    Path("run/report.html").write_text("mine")
    with pytest.raises(BenchbenchError, match=r"report\.html"):
        read_colours({"imagenet": class_folders("val", [1])})
    assert Path("run/report.html").read_text() == "mine"


@pytest.mark.slow
def test_help_imports_nothing_heavy_and_comparing_no_torch():
    made_run("a", CLEAN)
    made_run("b", {"imagenet": np.arange(8) < 4})
    script = (
        "import sys, benchbench._cli as cli; cli.main(['compare', '--help']);"
        "assert not {'pandas', 'matplotlib', 'jinja2'} & set(sys.modules);"
        "cli.main(['compare', 'a', 'b', '--details', '--out', 'both']); sys.exit('torch' in sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", script]).decode()
    assert "-25.00" in out
