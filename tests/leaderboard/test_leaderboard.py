"""Ranking, ties and the command, on results whose figures are set by hand."""

import base64
import copy
import hashlib
import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from tests.support.leaderboard_pages import tables_in, tags_in
from tests.support.made_runs import made_run
from tests.support.paths import REPOSITORY


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    flags = {"imagenet": np.arange(10) < 8, "imagenet-c": np.tile(np.arange(10) < 5, (75, 1))}
    return json.loads(made_run(tmp_path_factory.mktemp("run"), flags).to_json())


@pytest.fixture
def entry(template):
    def write(
        file, figure=50, *, reach=1, on="imagenet-c", name=None, weights=None, model=(), ece=0, **changes
    ):
        result = copy.deepcopy(template)
        result["name"] = name or Path(file).stem
        result["identity"] = hashlib.sha256(ascii(weights or file).encode()).hexdigest()
        result["precision"] = changes.pop("precision", "fp32")
        result["model"].update({"sha256": result["identity"], **dict(model)})
        benchmark = result["benchmarks"][on] | {"images": 5000}
        benchmark["metrics"]["ece"]["value"] = ece or int(result["identity"][:6], 16) / 2**20
        ranked = "mce" if on == "imagenet-c" else "top1"
        benchmark["metrics"][ranked] = {"value": figure, "low": figure - reach, "high": figure + reach}
        result["benchmarks"] = {on: benchmark | changes}
        path = Path("board", file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
        return path

    return write


@pytest.fixture
def page(cli):
    def run(folder="board"):
        code, out, err = cli("leaderboard", folder)
        assert code == 0, err
        return out

    return run


def column(table, name):
    return [row[name] for row in table.rows]


def test_run_folders_are_ranked_by_figures_counted_by_hand(page):
    for name, right in (("weak", 200), ("strong", 900)):
        made_run(f"board/{name}", {"imagenet": np.arange(1000) < right}, parameters=25_557_032, gmacs=4.09)
    table = tables_in(page())[0]
    assert "subset, 1,000 of 50,000 images" in table.title
    weak, strong = (binomtest(right, 1000).proportion_ci(method="wilson") for right in (200, 900))
    assert [list(row.values()) for row in table.rows] == [
        ["1", "strong", f"90.00 ({100 * strong.low:.2f} to {100 * strong.high:.2f})", "none", "25.6", "4.1"],
        ["2", "weak", f"20.00 ({100 * weak.low:.2f} to {100 * weak.high:.2f})", "none", "25.6", "4.1"],
    ]
    assert "top-1 ↑" in table.rows[0]


def test_a_sliver_is_listed_last_by_name_with_no_rank_and_no_mce(entry, page):
    entry("large.json", on="imagenet")
    entry("a.json", 90, images=999)
    entry("b.json", 10, images=999)
    ranked, sliver, _ = tables_in(page())
    assert (column(ranked, "Rank"), column(sliver, "Model")) == (["1"], ["a", "b"])
    assert not [
        heading for heading in sliver.rows[0] if "Rank" in heading or "Tied" in heading or "mCE" in heading
    ]


@pytest.mark.parametrize(("images", "is_ranked"), [(30, True), (15, True), (14, False)])
def test_a_small_own_set_is_ranked_if_at_least_half_of_it_ran(entry, page, images, is_ranked):
    sample = {"seed": 0, "passes": images, "drawn_from": 30, "of_whole_set": True}
    path = entry("a.json", on="imagenet", images=images, classes=["cat", "dog"], sample=sample)
    path.write_text(path.read_text().replace('"imagenet"', '"custom"'))
    assert ("Rank" in tables_in(page())[0].rows[0]) == is_ranked


def test_one_set_of_weights_from_two_libraries_is_one_row(entry, page):
    entry("timm.json", ece=15.700824, model={"trained_on": ["speckle"]})
    entry("hub.json", ece=15.700826)
    entry("as-good.json", ece=15.701)
    entry("wider.json", ece=15.700824, model={"parameters": 7})
    table = tables_in(page())[0]
    assert column(table, "Model") == ["as-good", "hub = timm", "wider"]
    assert column(table, "Training overlap")[1] == "⚠⚠ noise"


@pytest.mark.parametrize("other", [{"ece": 16}, {"ece": 15, "model": {"sha256": "w", "gmacs": 9}}])
def test_one_set_of_weights_in_two_set_ups_is_two_rows(entry, page, other):
    entry("a.json", ece=15, model={"sha256": "w"})
    entry("b.json", **{"model": {"sha256": "w"}} | other)
    assert column(tables_in(page())[0], "Model") == ["a", "b"]


def test_a_caveat_names_its_seed_and_one_seeds_declaration_does_not_clear_another(entry, page):
    short = "Trained on cifar10 for only 3 of 100 steps, from scratch."
    entry("a-1.json", 50, model={"notes": [short], "trained_on": ["none"]})
    entry("a-2.json", 52)
    made_run("board/partial", {"imagenet-c": np.ones((70, 10), bool)}, warnings=["It collapsed."])
    grouped('a = "a-*"')
    ranked, unranked, _ = tables_in(page())
    assert f"Caution for a-1: {short}" in ranked.notes
    assert column(ranked, "Model") == ["a (2 runs) (training cut short)"]
    assert column(ranked, "Training overlap") == ["unjudged: some seeds"]
    assert "partial: It collapsed." in unranked.notes


def test_corruptions_come_first_with_the_clean_figure_if_all_share_its_images(page):
    corrupted = {"imagenet-c": np.tile(np.arange(1000) < 500, (75, 1))}
    made_run("board/a", {"imagenet": np.arange(1000) < 750} | corrupted)
    assert column(tables_in(page())[0], "clean top-1 ↑ (subset)")[0].startswith("75.00")
    for folder in ("board", "alone"):
        made_run(f"{folder}/b", {"imagenet": np.arange(1001) < 750} | corrupted)
        assert "clean" not in str(tables_in(page(folder))[0].rows)


def test_html_is_a_page_whose_one_script_is_allowed_and_that_can_be_checked_and_replaced(entry, cli):
    entry("a.json", name="</script><script>alert(1)</script>")
    assert cli("leaderboard", "board", "--out", "page.HTML")[0] == 0
    html = Path("page.HTML").read_text(encoding="utf-8")
    [script] = re.findall("<script>(.*?)</script>", html, re.DOTALL)
    assert (
        f"script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in html
    )
    assert cli("leaderboard", "board", "--out", "page.HTML", "--check")[0] == 0
    entry("b.json")
    assert cli("leaderboard", "board", "--out", "page.HTML", "--check")[0] == 1
    assert cli("leaderboard", "board", "--out", "page.HTML")[0] == 0


def test_a_page_of_an_earlier_release_is_replaced(entry, cli):
    entry("a.json")
    Path("old.md").write_text("# Leaderboard\n\nWritten by `benchbench leaderboard`; edits here are lost.")
    assert cli("leaderboard", "board", "--out", "old.md")[0] == 0


def test_lower_mce_ranks_first_and_equal_figures_share_a_rank(entry, page):
    for name, mce in (("a", 70), ("b", 60), ("c", 60), ("d", 9)):
        entry(f"{name}.json", mce)
    table = tables_in(page())[0]
    assert column(table, "Model") == ["d", "b", "c", "a"]
    assert column(table, "Rank") == ["1", "2", "2", "4"]
    assert column(table, "Tied with") == ["none", "2", "2", "none"]
    assert table.rows[0]["mCE ↓"] == "9.00 (8.00 to 10.00)"


def test_a_tie_ends_where_the_difference_does_and_does_not_chain(entry, page):
    # Two reaches of 1 add to the root of 2, so intervals may overlap without a tie.
    for name, mce in (("a", 50), ("b", 50 + math.sqrt(2) - 0.01), ("c", 50 + math.sqrt(2) + 0.01)):
        entry(f"{name}.json", mce)
    entry("vague.json", 60, reach=20)
    assert column(tables_in(page())[0], "Tied with") == ["2, 4", "1, 3, 4", "2, 4", "1 to 3"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"data_checksum": "0" * 16}, "checksum 0000000000 against"),
        ({"generated": True}, "origin of the files (generated against released)"),
        ({"model": {"input_size": 384}, "standard": False}, "input size (384 against 224)"),
        ({"preprocess": "native", "standard": False}, "each model's own crop"),
        ({"protocol": 0}, "protocol version (0 against 1)"),
        ({"subset": {"name": "robustbench", "listed": 10, "official": False}}, "not the published one"),
        (
            {"sample": {"seed": 7, "passes": 750, "drawn_from": 900, "of_whole_set": False}}
            | {"data_checksum": "1" * 16},
            "750 passes drawn from 900 images with seed 7",
        ),
    ],
)
def test_results_that_do_not_compare_get_their_own_table(entry, page, changes, said):
    entry("usual.json", 60, coverage="full")
    entry("odd.json", 10, **changes)
    first, second, _ = tables_in(page())
    assert (column(first, "Model"), column(second, "Model")) == (["usual"], ["odd"])
    assert said in second.notes
    assert "Not comparable with table 2" in first.notes


def test_other_extra_corruptions_and_precision_do_not_split_a_table(entry, page, template):
    scored = template["benchmarks"]["imagenet-c"]["data_checksum"]
    entry("plain.json", 50)
    entry("half.json", 60, precision="bf16", data_checksum="extras", headline_checksum=scored)
    assert column(tables_in(page())[0], "Model") == ["plain", "half (bf16)"]


def test_rows_whose_coverage_differs_each_show_theirs(entry, page):
    entry("a.json", 50, coverage="sample")
    entry("b.json", 60, coverage="subset")
    assert column(tables_in(page())[0], "Coverage") == ["sample", "subset"]


def test_an_incomplete_run_is_listed_without_a_rank(entry, page):
    entry("whole.json")
    made_run("board/partial", {"imagenet-c": np.ones((70, 10), bool)})
    ranked, unranked, _ = tables_in(page())
    assert column(ranked, "Model") == ["whole"]
    assert [(row["Model"], row["Conditions missing"]) for row in unranked.rows] == [("partial", "5")]


def test_warnings_and_assumptions_reach_the_page(entry, page):
    entry("a.json", warnings=["Near chance."], model={"assumptions": ["Assumed a mean."]})
    entry("b.json")
    ranked, models = tables_in(page())
    assert "Caution for a: Near chance." in ranked.notes
    assert "a: Assumed a mean." in models.notes


def test_copies_names_and_places_leave_the_page_as_it_was(entry, page, monkeypatch):
    first, second = entry("a.json", 40), entry("b.json", 40)
    before = page()
    Path("board/deep/run").mkdir(parents=True)
    Path("board/both.JSON").write_text(f"[{second.read_text()}, {first.read_text()}]", encoding="utf-16")
    first.rename("board/deep/run/result.json")
    second.unlink()
    Path("board/deep/loop").symlink_to("..")
    monkeypatch.chdir("board/deep")
    assert page("..") == before


def test_namesakes_are_told_apart_and_aliases_share_a_row(entry, page):
    entry("1.json", 10, name="best", weights="x")
    entry("2.json", 20, name="best ", weights="y")
    entry("3.json", 30, name="old", weights="z")
    entry("4.json", 30, name="new", weights="z")
    x, y = (hashlib.sha256(key).hexdigest()[:10] for key in (b"'x'", b"'y'"))
    assert column(tables_in(page())[0], "Model") == [f"best ({x})", f"best ({y})", "new = old"]


def test_runs_of_one_model_that_disagree_are_both_shown(entry, cli):
    entry("cpu.json", 50.1, name="net", weights="x")
    entry("gpu.json", 50.0, name="net", weights="x")
    _, out, err = cli("leaderboard", "board")
    assert column(tables_in(out)[0], "Model") == ["net, run 1", "net, run 2"]
    assert "gpu.json and board/cpu.json" in err


def test_a_copy_that_states_less_does_not_hide_a_flag(entry, page):
    entry("1.json", 10, name="net", weights="x", model={"trained_on": ["none"]})
    entry("2.json", 10, name="net", weights="x", on="imagenet", model={"trained_on": ["speckle"]})
    entry("silent.json", 20)
    corrupted, _, models = tables_in(page())
    assert column(corrupted, "Training overlap") == ["⚠⚠ noise", "not stated"]
    assert column(models, "Trained on") == ["speckle-noise", "not stated"]


@pytest.mark.parametrize(
    "name",
    ["a|b", "<img src=x>", "[x](http://y)", "*a* _b_ `c` ~~d~~", "+ ANT", "1. try", "# a", "C:\\|&amp;"],
)
def test_names_stay_text(entry, page, name):
    entry("a.json", name="plain", model={"assumptions": ["Assumed."], "trained_on": ["plain"]})
    usual = tags_in(page())
    entry("a.json", name=name, model={"arch": name, "assumptions": ["Assumed."], "trained_on": [name]})
    ranked, models = tables_in(page())
    assert column(ranked, "Model") == column(models, "Architecture") == [name]
    assert models.notes.endswith(f"run. {name}: Assumed.")
    assert tags_in(page()) == usual


def test_other_files_are_not_entries(entry, cli, page):
    entry("a.json")
    before = page()
    others = {
        "config.json": '{"format": 1, "name": "x", "model": "y"}',
        "timings.json": '{"benchmarks": [], "version": "4"}',
        "labels.json": "[1, 2]",
        "._a.json": "\0\5\26\7",
        "recipe.toml": "epochs = 3",
        "log.json": '{"loss": 1}\n{"loss": 2}\n',
    }
    for name, text in others.items():
        Path("board", name).write_text(text)
    _, out, err = cli("leaderboard", "board")
    assert out == before
    assert err.count("warning") == err.count("log.json") == 1


@pytest.mark.parametrize("file", ["run/result.json", "copy.json"])
@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:500], "as JSON"),
        (lambda text: "", "as JSON"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade benchbench"),
        (lambda text: text.replace('"identity"', '"id"'), "identity"),
        (lambda text: text.replace('"benchmarks"', '"scores"'), "benchmarks"),
        (lambda text: text.replace('"imagenet-c"', '"imagenet-z"'), "no benchmark imagenet-z"),
        (lambda text: text.replace('"value": 77,', '"value": NaN,'), "finite"),
        (lambda text: text.replace('"value": 77,', '"value": 7,'), "outside its own interval"),
        (lambda text: text.replace('"mce"', '"x"'), "not its metrics"),
        (lambda text: text.replace('"mce"', '"x"').replace('"top1"', '"y"'), "no headline metric"),
    ],
)
def test_a_damaged_result_is_an_error_that_names_it(entry, cli, file, damage, said):
    entry("sound.json")
    path = entry(file, 77)
    path.write_text(damage(path.read_text()))
    code, out, err = cli("leaderboard", "board")
    assert (code, out) == (2, "")
    assert str(path) in err
    assert said in err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["empty"], "holds no results"),
        (["absent"], "does not exist"),
        (["board/a.json"], "is not a folder"),
        ([""], "is empty"),
        (["board", "--out", "board"], "is a folder"),
        (["board", "--out", "board/a.json"], "End it in .md or .html"),
    ],
)
def test_bad_paths_are_refused(entry, cli, arguments, said):
    entry("a.json")
    Path("empty").mkdir()
    code, _, err = cli("leaderboard", *arguments)
    assert code == 2
    assert said in err


def test_check_writes_nothing_and_its_advice_refreshes_the_page(entry, cli):
    entry("a.json")
    folder = Path("board").rename("my board")
    file = folder / "README.md"
    code, _, err = cli("leaderboard", folder, "--check")
    assert (code, file.exists()) == (1, False)
    assert cli(*shlex.split(err.partition("with: benchbench")[2]))[:2] == (0, "")

    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("leaderboard", folder, "--check")[0] == 0
    assert cli("leaderboard", folder, "--check", "--out", "other.md")[0] == 1

    stored = file.read_bytes()
    entry("b.json").rename(folder / "b.json")
    code, _, err = cli("leaderboard", folder, "--check")
    assert (code, file.read_bytes()) == (1, stored)
    assert "is stale" in err


def test_the_committed_page_is_what_a_process_without_torch_prints_in_any_locale():
    script = (
        "import sys; from benchbench._cli import main; "
        "sys.exit(main(['leaderboard', 'leaderboard']) or 'torch' in sys.modules)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script],
        cwd=REPOSITORY,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        encoding="utf-8",
        check=True,
    ).stdout
    stored = (REPOSITORY / "leaderboard/README.md").read_text(encoding="utf-8")
    assert printed == stored, "Run: benchbench leaderboard leaderboard --out leaderboard/README.md"


def seeds(entry, name, figures, **changes):
    for seed, figure in enumerate(figures):
        model = {"sha256": f"{name}{seed}", **changes.get("model", {})}
        entry(f"{name}-seed-{seed}.json", figure, **changes | {"model": model})


def grouped(*lines, file="seed-groups.toml", start="format = 1\n[groups]"):
    Path("board", file).parent.mkdir(exist_ok=True)
    Path("board", file).write_text("\n".join([start, *lines]), encoding="utf-8")


@pytest.mark.parametrize(("on", "heading", "best"), [("imagenet-c", "mCE ↓", 1), ("imagenet", "top-1 ↑", -1)])
def test_seed_groups_get_their_mean_and_sample_deviation_best_first(entry, page, on, heading, best):
    seeds(entry, "a", [50, 52, 57], on=on)
    seeds(entry, "b", [40, 60], on=on)
    entry("other.json", 10, on=on)
    entry("copy.json", 50, on=on, name="a-seed-0", weights="a-seed-0.json", model={"sha256": "a0"})
    grouped('"<b>a</b> | all" = "A-Seed-*"', 'b = "b-seed-?"')
    ranking, models = tables_in(page())
    # The variances are (9 + 1 + 16) / 2 = 13 and 200.
    expected = [
        ("other", "10.00 (9.00 to 11.00)"),
        ("b (2 runs)", "50.00 ± 14.14"),
        ("<b>a</b> | all (3 runs)", "53.00 ± 3.61"),
    ]
    assert [(row["Model"], row[heading]) for row in ranking.rows] == expected[::best]
    assert column(models, "Model") == ["<b>a</b> | all", "b", "other"]


def test_a_groups_tie_allows_for_its_seeds(entry, page):
    # Student's t for two degrees of freedom is 4.303, so the seeds reach 4.303 / 3**0.5 and all three 2.859.
    seeds(entry, "a", [49, 50, 51])
    entry("near.json", 52.85)
    entry("far.json", 47.13)
    grouped('a = "a-*"')
    assert column(tables_in(page())[0], "Tied with") == ["none", "3", "2"]


def test_a_seed_group_is_averaged_only_within_a_table_and_says_who_is_missing(entry, page):
    seeds(entry, "a", [50, 52])
    entry("a-seed-2.json", 90, model={"sha256": "a2"}, data_checksum="other images")
    entry("a-seed-3.json", 54, model={"sha256": "a3", "arch": "another"})
    grouped('a = "a-*"')
    *tables, models = tables_in(page())
    [means] = [table for table in tables if column(table, "Model") != ["a-seed-2"]]
    assert [(row["Model"], row["mCE ↓"]) for row in means.rows] == [("a (3 of 4 runs)", "52.00 ± 2.00")]
    assert "differ in architecture" in means.notes
    assert "a holds a-seed-0, a-seed-1, a-seed-2, a-seed-3." in models.notes


@pytest.mark.parametrize(("second", "differs"), [("Flip, mixup", False), ("mixup,flip,ant", True)])
def test_a_seed_group_says_if_its_models_were_trained_differently(entry, page, second, differs):
    for seed, words in enumerate(["mixup,flip", second]):
        entry(f"{seed}.json", name="net", model={"sha256": str(seed), "trained_on": [words]})
    grouped('both = "net"')
    assert ("differ in what they were trained on" in tables_in(page())[0].notes) == differs


def test_a_pattern_that_matches_nothing_is_told_the_names_that_would_match(entry, cli):
    for seed in "01":
        entry(f"{seed}.json", name="net", model={"sha256": seed})
    grouped('both = "net (*)"')
    assert "(net). Change it" in cli("leaderboard", "board")[2]


@pytest.mark.parametrize(
    ("lines", "start", "message"),
    [
        (['a = "x-*"'], "format = 1\n[groups]", "matches no model"),
        (['a = "a-seed-0"'], "format = 1\n[groups]", "only the weights of a-seed-0"),
        (['a = "*"'], "format = 1\n[groups]", "have the same weights"),
        (['first = "a-*"'], "format = 1\n[groups]", "both define first"),
        (["a = 3"], "format = 1\n[groups]", "groups.a"),
        (['a = "a-*"'], "format = 1\n[group]", "group"),
        (['a = "a-*"'], "format = 2\n[groups]", "Upgrade benchbench"),
    ],
)
def test_a_bad_seed_group_is_refused_with_its_cause(entry, cli, lines, start, message):
    seeds(entry, "a", [50, 52])
    entry("half-precision.json", 51, precision="fp16", model={"sha256": "a0"})
    grouped('first = "a-*"', file="inner/seed-groups.toml")
    grouped(*lines, start=start)
    code, _, errors = cli("leaderboard", "board")
    assert code == 2
    assert message in errors
    assert "seed-groups.toml" in errors
