"""Published figures, and the words of --trained-on."""

import re
from pathlib import Path

import pytest

from benchbench._benchmarks.display import DISPLAYS
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._manifests import read_manifest
from benchbench._report.leaderboard.training import EFFECTS, METHODS, DeclaredTraining
from tests.support.leaderboard_pages import tables_in
from tests.support.paths import REPOSITORY

MANUAL = (REPOSITORY / "docs/formats.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"## Published figures.*?```toml\n(.*?)```", MANUAL, re.DOTALL)[1]


def shown(cli, text, file="board/published/smith.toml"):
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text(text, encoding="utf-8")
    return cli("leaderboard", "board")


@pytest.mark.parametrize("file", ["board/published/smith.toml", "board/smith.toml"])
def test_the_manuals_example_keeps_its_order_and_digits_and_has_no_rank(cli, file):
    _, out, _ = shown(cli, EXAMPLE, file)
    (table,) = tables_in(out)
    assert [list(table.rows[0]), *(list(row.values()) for row in table.rows)] == [
        ["Model", "Parameters (M)", "ImageNet val top-1 ↑", "ImageNet-C mCE ↓", "Training overlap"],
        ["Model-S", "22.1", "79.80", "54.6", "⚠ brightness, contrast, sharpness"],
        ["Model-B", "-", "81.8", "48.5", "not stated"],
    ]
    assert "Source: AUTHORS, TITLE, YEAR.\n" in out
    assert "<https://example.org/paper>" in out


def test_a_note_may_be_written_over_several_lines(cli):
    text = EXAMPLE.replace("[[tables]]", '[[tables]]\nnotes = ["""First\n  second"""]', 1)
    assert "First second" in shown(cli, re.sub(r"(?m)^notes = \[\"(?!\").*", "", text))[1]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("format = 1", "format = 2", "Upgrade benchbench"),
        ("format = 1", "", "lacks the key 'format'"),
        ("trained_on", "trained", "Did you mean trained_on?"),
        ("imagenet-c.mce", "imagenet-c.mCE", "Did you mean imagenet-c.mce"),
        ('"parameters"', '"imagenet.top1"', "named twice"),
        ('"-", ', "", "Model-B needs one figure for each"),
        ('"79.80"', '"79,80"', "79,80 is not a number"),
        ('"79.80"', "nan", "nan is not a number"),
        ('"79.80"', "798", "0 to 100"),
        ("https://example.org/paper", "https://a><b>", "web address"),
    ],
)
def test_mistakes_in_a_file_are_named(cli, old, new, said):
    code, _, err = shown(cli, EXAMPLE.replace(old, new))
    assert code == 2
    assert "smith.toml" in err
    assert said in err


def test_the_committed_figures_agree_with_the_gains_that_the_papers_text_states(cli):
    tables = {
        table.title.partition(":")[0]: table
        for table in tables_in(cli("leaderboard", REPOSITORY / "leaderboard")[1])
    }

    def gain(table, better, worse, column="ImageNet-C mCE ↓"):
        figures = {row["Model"]: row[column] for row in tables[table].rows}
        return round(abs(float(figures[better]) - float(figures[worse])), 2)

    assert gain("Table I", "PVTv2-B5", "PVTv1-L") == 13.96
    assert gain("Table I", "PVTv2-B5", "PVTv1-L", "ImageNet-3DCC top-1 ↑") == 5.16
    assert gain("Table IX", "DeiT-S + ANT, Gaussian", "DeiT-S") == 6.51
    assert gain("Table IX", "DeiT-S + ANT, Gaussian", "DeiT-S + 300 more epochs") == 4.22
    assert gain("Table XV", "DeiT-B + conditional ANT", "DeiT-B", "ImageNet val top-1 ↑") == 0.55


@pytest.mark.parametrize(
    ("words", "benchmark", "flag"),
    [
        ([], "imagenet-c", "not stated"),
        ([" ", "-"], "imagenet-c", "not stated"),
        (["None"], "imagenet-c", "none"),
        (["none", "Cond ANT Speckle"], "imagenet-c", "⚠⚠ noise"),
        (["Mixup", "cut_mix", "AugMix", "erasing"], "imagenet-c", "none"),
        (["augmix-m5-w3-d2"], "imagenet-c", "⚠ brightness, contrast, sharpness"),
        (["DeepAugment+AugMix"], "imagenet-c", "⚠ learnt distortions"),
        (["augmix"], "imagenet-3dcc", "⚠ posterising"),
        (["erasing", "jpeg"], "imagenet-c-bar", "⚠ occlusion"),
        (["gaussian blur"], "cifar10-c", "⚠ blur"),
        (["mixup", "giant"], "imagenet-c", "unjudged: giant"),
        (["no noise", "jpeg"], "imagenet-c", "⚠ compression; unjudged: no noise"),
    ],
)
def test_overlap(words, benchmark, flag):
    assert DeclaredTraining.of(words).overlap_with(read_manifest(benchmark).scored_corruptions) == flag


def test_effects_name_real_tests():
    real = {
        *(kind.resembles for kind in DISPLAYS.values()),
        *(test for name in DATA_SETS for test in read_manifest(name).corruptions),
    }
    assert {test for tests in EFFECTS.values() for test in tests} <= real
    assert {effect for method in METHODS for effect in method.effects} == set(EFFECTS)
