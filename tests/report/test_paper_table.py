"""The one table of a paper, and the model card."""

import io
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from benchbench import BenchbenchError, compare
from benchbench._results.schema import Sample
from tests.report.test_compare import ALEXNET, GOOD, IMAGES, ONE_EACH, POOR, mce_by_image
from tests.report.test_compare_formats import NAME, Page, compiled
from tests.support.made_runs import chances, made_run

PUBLISHED = Path(__file__).parents[2] / "leaderboard/published"
TIAN = PUBLISHED / "tian-vit-robustness.toml"
CITED = f"{TIAN}#Table XV#Discrete ViT#Pyramid ViT#RVT-B#FAN-B"
SHIFTS = ["imagenet-3dcc", "imagenet-r", "imagenet-a", "imagenet-sketch"]
XV = ["imagenet.top1", "imagenet-c.mce", "imagenet-c.retention", *(f"{name}.top1" for name in SHIFTS)]
XVII = "imagenet-c.ce,imagenet-c.mce"
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [
        made_run(
            folder / name,
            flags | {item: chances(1, accuracy, 40, 60 if item == SHIFTS[0] else 1) for item in SHIFTS},
            parameters=86_567_656,
        )
        for name, flags, accuracy in (("poor", POOR, 0.3), ("good", GOOD, 0.5))
    ]


def test_a_lone_corruption_is_not_headed_as_its_group(runs):
    table = compare(runs, columns="imagenet-c.fog.error,imagenet-c.weather.error").render("markdown")
    assert (table.count("ImageNet-C error↓ fog"), table.count("weather error")) == (1, 1)


def clean(name, right, images=8, **options):
    return made_run(name, {"imagenet": np.arange(images) < right}, **options)


def table_of(comparison):
    lines = comparison.render("markdown").split("\n\n")[0].splitlines()
    return {row[0]: row[1:] for row in (line[2:-2].replace("\\", "").split(" | ") for line in lines)}


def frame_of(comparison):
    return pd.read_csv(io.StringIO(comparison.render("csv")), index_col="model")


def test_table_xv_sets_cited_rows_apart_from_measured_ones(runs):
    comparison = compare(runs, columns=XV, names="DeiT-B,DeiT-B + cond ANT", published=CITED)
    table = table_of(comparison)
    assert list(table)[2:] == [
        *("DeiT-B", "DeiT-B + cond ANT", "*Published in source 1, Table XV: against other robust models*"),
        *("Discrete ViT", "Pyramid ViT", "RVT-B", "FAN-B"),
    ]
    assert table["Discrete ViT"] == ["79.48", "46.22", "-", "-", "44.77", "27.19", "34.59"]
    assert table["FAN-B"] == ["83.60", "44.68", "77.73", "65.95", "50.93", "39.96", "37.73"]
    assert table["DeiT-B + cond ANT"][1] == f"**{mce_by_image(GOOD['imagenet-c']).mean():.2f} [b]**"
    assert table["DeiT-B"][1] == f"{mce_by_image(POOR['imagenet-c']).mean():.2f} [b]"
    assert table["DeiT-B"][2].endswith("[a,b]")
    for format in ("table", "markdown", "csv", "latex", "html"):
        text = " ".join(comparison.render(format).split())
        assert all(words in text for words in ("Rui Tian", "ImageNet-C (subset, 150 of 50,000 images)"))
    frame = frame_of(comparison)
    assert frame["source"].str.startswith("Published").tolist() == [False] * 2 + [True] * 4
    assert frame.loc["RVT-B", "imagenet-a.top1"] == 40.89


def test_table_xvii_holds_each_corruptions_ce(runs):
    frame = frame_of(compare(runs, columns=XVII, digits=3))
    expected = 100 * (~GOOD["imagenet-c"] / ALEXNET).reshape(15, -1).mean(axis=1)
    assert frame.loc["good"].iloc[:16].tolist() == pytest.approx([*expected, expected.mean()], abs=5.1e-4)
    assert frame.columns[9] == "imagenet-c.fog.ce"
    assert "CE is one corruption's error" in str(compare(runs, columns=XVII))


def test_columns_take_costs_errors_and_headings(runs):
    frame = frame_of(compare(runs, columns="parameters,ImageNet/error=IN error,imagenet-c", digits=1))
    assert frame.columns[:4].tolist() == ["parameters", "IN error", "imagenet-c.mce", "imagenet-c.retention"]
    assert frame.loc["good"].iloc[:2].tolist() == [86.6, round(100 * (~GOOD["imagenet"]).mean(), 1)]


def test_published_figures_are_rounded_but_never_padded(runs, cli):
    Path("r/published").mkdir(parents=True)
    Path("r/published/a#b.toml").write_text(
        'format = 1\ntitle = "T"\ncitation = "C."\n[[tables]]\ntitle = "Table 1"\ncoverage = "full"\n'
        'columns = ["imagenet-c.fog.ce", "imagenet-c.mce", "imagenet.error"]\n'
        'rows = [{ model = "M", figures = ["46.25", "63", "23.9"] }]\n'
    )
    columns = "imagenet-c.fog.ce,imagenet-c.mce,imagenet.top1"
    comparison = compare(runs, columns=columns, digits=1, published="r/published/a#b.toml#M")
    assert table_of(comparison)["M"] == ["46.3", "63", "76.1 [c]"]
    assert "[c] Computed as 100 minus" in str(comparison)
    assert "ImageNet-C fog CE" in cli("leaderboard", "r")[1]


def test_the_best_is_marked_only_among_comparable_figures():
    runs = [
        clean("large", 8, input_size=384),
        clean("a", 4),
        clean("b", 6),
        clean("tie", 6),
        clean("few", 4, 4),
    ]
    table = table_of(compare(runs, digits=0))
    assert [name for name, row in table.items() if "**" in row[0]] == ["b", "tie"]
    assert all(words in str(compare(runs, digits=0)) for words in ("non-standard", "not comparable"))
    assert "**" not in str(table_of(compare(runs[:2], digits=0)))


def test_warnings_reach_the_table():
    comparison = compare(clean("a", 4, warnings=["It may be\nbroken."]), clean("b", 5), digits=1)
    for format in ("table", "markdown", "csv", "latex"):
        assert "broken." in comparison.render(format)
    assert "% Warning: a: It may be\\nbroken." in comparison.render("latex", fragment=True)


def test_a_name_stays_text():
    comparison = compare(clean("a", 4), clean("b", 5), names=[NAME, "=1+1"], columns="imagenet.top1=@<i>")
    page = Page(MarkdownIt().enable("table").render(comparison.render("markdown")))
    assert NAME in page.text
    assert not page.tags & {"script", "em", "i"}
    assert frame_of(comparison)["'@<i>"].to_dict() == {NAME: 50, "'=1+1": 62.5}


def test_latex_runs_only_what_was_typed_and_only_when_asked():
    runs = clean("net_a", 4), made_run("seeds/b", {"imagenet": np.arange(8) < 5})
    options = {
        "columns": r"imagenet.top1=$\Delta$",
        "caption": r"See \cite{x}",
        "group": {r"B$^\dagger$": runs[1]},
    }
    raw, plain = (
        compare(runs[0], **options, raw_latex=asked).render("latex", fragment=True) for asked in (True, False)
    )
    for code in (r"{$\Delta$}", r"\caption{See \cite{x}}", r"{B$^\dagger$} &"):
        assert (code in raw, code in plain) == (True, False)
    assert r"net\_a &" in raw


def test_without_notes_the_table_is_bare_and_the_terminal_says_what_a_note_would(cli, runs):
    words = (
        "compare",
        *(run.path for run in runs),
        "--columns",
        ",".join(XV),
        "--published",
        CITED,
        "--no-notes",
    )
    _, latex, said = cli(*words, "--fragment")
    assert not re.search("parbox|textsuperscript|source 1", latex)
    assert "ImageNet-C (subset, 150 of 50,000 images)" in " ".join(said.split())
    _, caption, end = cli(*words, "--format", "markdown")[1].strip().split("\n\n", 2)
    assert (caption[:6], end[:4]) == ("Table:", "<!--")


@pytest.mark.parametrize("digits", [1, 2])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_the_15_corruptions_and_mce_are_one_tabular(runs, digits, is_grouped):
    name = "DeiT-B with conditional speckle ANT"
    rows = {"group": {name: runs}} if is_grouped else {"names": ["DeiT-B", name]}
    comparison = compare(
        *([] if is_grouped else runs), columns=f"imagenet.top1,{XVII}", digits=digits, **rows
    )
    latex = comparison.render("latex", fragment=True)
    assert (latex.count(r"\toprule"), latex.count(r"\begin{table*}")) == (1, 1)
    assert r"\begin{tabular}{l" + "c" * 17 + "}" in latex
    assert r"\,\pm" not in latex  # A deviation beside its mean would shrink the table to half its size.


@needs_latex
@pytest.mark.slow
def test_the_fragments_compile_in_a_two_column_article(cli, runs):
    paths = [run.path for run in runs]
    tables = {
        "xv": [*paths, "--columns", ",".join(XV), "--published", CITED],
        "xvii": [*paths, "--columns", XVII, "--caption", "CE of 100% & more"],
        "seeds": ["--group", f"(both={paths[0].parent}/*", "--columns", "imagenet-c.mce"],
        "names": [*paths, "--names", NAME, "--names", "[" + "W" * 150, "--columns", "imagenet.top1=*_^"],
    }
    for name, words in tables.items():
        assert cli("compare", *words, "--label", f"tab:{name}", "--fragment", "--out", f"{name}.tex")[0] == 0
    body = "".join(rf"\input{{{name}}} See \ref{{tab:{name}}}. " for name in tables)
    article = rf"\documentclass[twocolumn]{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}"
    compiled(article + r"\end{document}")
    assert not re.search(
        "Overfull|Missing character|undefined|too large", compiled(article + r"\end{document}")
    )
    assert [r"\begin{table*}" in Path(f"{name}.tex").read_text() for name in tables][:3] == [
        True,
        True,
        False,
    ]
    if shutil.which("pdftotext"):
        text = subprocess.check_output(["pdftotext", "-layout", "table.pdf", "-"], text=True)
        assert re.search(r"RVT-B +82.60 +44.80 +78.47 +65.18 +50.48 +40.89 +34.79", text)
        assert "CE of 100% & more" in text
    assert "Overfull" not in compiled(compare(runs, columns=XVII).render("latex"))


def test_a_table_too_tall_for_a_page_is_warned_of(cli, runs):
    assert "may not fit" in cli("compare", runs[0].path, "--published", TIAN, "--fragment")[2]


def test_a_folder_gets_the_table_beside_its_usual_files(cli):
    clean("run", 6)
    cli("compare", "run", "--out", "plain")
    out = cli("compare", "run", "--digits", "1", "--format", "latex", "--fragment", "--out", "out")[1]
    assert out == Path("out/comparison-table.tex").read_text()
    assert "documentclass" not in out
    for name in ("comparison.csv", "comparison.json"):
        assert Path("out", name).read_text() == Path("plain", name).read_text()
    cli("compare", "run", "--out", "out")
    assert not list(Path("out").glob("comparison-table.*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--columns", "top1"], "imagenet.top1"),
        (["--columns", "imagenet.top2"], "Did you mean top5 or top1"),
        (["--columns", "imagenet.ce"], "No row has the figure"),
        (["--columns", "imagenet-c.mce"], "No row has imagenet-c"),
        (["--columns", ","], "is empty"),
        (["--columns", "imagenet,imagenet.top1"], "named twice"),
        (["--digits", "9"], "from 0 to 6"),
        (["--label", "a}b"], "as a label"),
        (["--caption", ""], "has no text"),
        (["--fragment", "--format", "csv"], "--format latex"),
        (["--fragment", "--details"], "without --details"),
        (["--published", "gone.toml"], "gone.toml"),
        (["--published", f"{TIAN}#Table X"], "no table or model 'Table X'"),
        (["--published", f"{TIAN}#Table XVI#RVT-B"], "no table or model 'RVT-B'"),
        (["--published", TIAN, "--columns", "imagenet.top5"], "none of the table's columns"),
        (["run", "--format", "model-card"], "describes one model"),
    ],
)
def test_bad_options_exit_2_with_one_line(cli, words, message):
    clean("run", 6)
    code, out, err = cli("compare", "run", *words)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_huggingface_hub_reads_the_model_card_back(cli):
    name = NAME + ": --- #"
    made_run("run", {"cifar10": np.arange(10_000) < 9_123}, name=name, input_size=32)
    out = cli("compare", "run", "--format", "model-card", "--out", "README.md")[1]
    card = ModelCard.load("README.md")
    [found] = card.data.eval_results
    assert out == Path("README.md").read_text(encoding="utf-8")
    assert card.data.model_name == name
    assert (found.task_type, found.metric_type, found.metric_value) == (
        "image-classification",
        "accuracy",
        91.23,
    )
    assert (found.dataset_type, found.dataset_name) == ("cifar10", "CIFAR-10")
    # Wilson's interval for 9,123 of 10,000.
    assert found.metric_args == {"low": 90.66, "high": 91.77, "images": 10_000}


def test_a_model_card_presents_nothing_partial_as_the_benchmark(runs):
    def results(run):
        return ModelCard(compare(run).render("model-card")).data.eval_results

    assert all(item.dataset_type.endswith("-subset") for item in results(runs[1]))
    sample = Sample(seed=7, passes=IMAGES, drawn_from=50_000, of_whole_set=True)
    flags = {"imagenet-c": GOOD["imagenet-c"]}
    [mce] = results(made_run("quick", flags, shown=ONE_EACH, setup={"sample": sample}))
    assert mce.dataset_type == "imagenet-c-sample"
    assert "sample, 150 of 50,000 images" in mce.dataset_name
    [large] = results(made_run("large", {"cifar10": np.arange(10_000) < 9_000}, input_size=64))
    assert (large.dataset_type, "non-standard" in large.dataset_name) == ("cifar10-custom", True)

    incomplete = made_run("part", GOOD | {"imagenet-c": GOOD["imagenet-c"][:70]})
    assert [item.dataset_type for item in results(incomplete)] == ["imagenet-subset"]
    stopped = sample.model_copy(update={"stopped_early": True})
    with pytest.raises(BenchbenchError, match="no finished benchmark"):
        results(made_run("stopped", flags, shown=ONE_EACH, setup={"sample": stopped}))
