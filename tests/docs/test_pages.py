"""The examples of the README and the manual work as they are written."""

import re
import shutil
import tomllib
from contextlib import chdir
from pathlib import Path

import cyclopts
import pytest
import torch
import yaml
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchbench import load_result
from tests.docs import stand_ins
from tests.docs.pages import PAGES, blocks, commands, follow, text_of, write_file
from tests.support.paths import REPOSITORY

OWN, CI, PAPERS, FORMATS = (f"docs/{name}.md" for name in ("own-model-and-data", "ci", "papers", "formats"))


@pytest.fixture(scope="module")
def _files(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("stand-ins")), pytest.MonkeyPatch.context() as patch:
        patch.setattr("benchbench._report.plots._drawn", lambda *_: {})
        stand_ins.write_all()
        return Path.cwd()


@pytest.fixture
def _project(_files):
    shutil.copytree(_files, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("page", PAGES)
def test_every_command_parses(page, cli, monkeypatch):
    """This covers those that cannot run here too. The parser is real, and only the command is replaced."""
    parse = cyclopts.App.parse_args
    monkeypatch.setattr(cyclopts.App, "parse_args", lambda *a, **k: (lambda *_, **__: 0, *parse(*a, **k)[1:]))
    shutil.copy(REPOSITORY / "docs/examples/plugin.py", ".")
    for _, block in blocks(page, "python"):
        write_file(block)
    for _, block in blocks(page, "sh"):
        for words in commands(block):
            if "benchbench" in words:
                code, _, errors = cli(*words[words.index("benchbench") + 1 :])
                assert code == 0, (words, errors)


def test_the_flags_extras_and_scripts_in_the_prose_exist(cli):
    text = "".join(map(text_of, PAGES))
    helps = "".join(
        cli(*command.split(), "--help")[1]
        for command in ("eval", "gate", "compare", "gallery", "leaderboard", "train", "data download")
    )
    helps += text_of("study/__main__.py")
    assert set(re.findall(r"`(--(?!grain-)[a-z-]+)", text)) <= set(re.findall(r"--[a-z-]+", helps))
    extras = tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"]
    assert set(re.findall(r'"\.\[(\w+)\]"', text)) <= set(extras)
    for script in re.findall(r"python (?:-m )?perf[./](\w+)", text):
        assert (REPOSITORY / f"perf/{script}.py").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("_project")
@pytest.mark.parametrize("page", [page for page in PAGES if page not in (OWN, CI, PAPERS, FORMATS)])
def test_a_page_can_be_followed(page, cli):
    follow(page, cli)


@pytest.mark.slow
@pytest.mark.usefixtures("_project")
def test_ones_own_checkpoint_gets_its_own_accuracy(cli):
    names = follow(OWN, cli, model=(model := stand_ins.own_model()))
    images, labels = next(iter(DataLoader(ImageFolder("data/val", names["val_transform"]), 100)))
    top1 = 100 * float((model(images).argmax(1) == labels).double().mean())
    assert 50 < top1 < 100
    for result in (*map(load_result, ("runs/first", "runs/flags", "runs/table")), names["result"]):
        assert result.to_dict()["custom/top1"] == pytest.approx(top1)
    assert list(load_result("runs/first").benchmarks) == ["custom", "corruptions", "night", "vignette"]


@pytest.mark.slow
@pytest.mark.usefixtures("_project")
def test_the_gate_passes_the_accepted_checkpoint_and_fails_a_worse_one(cli):
    for _, block in blocks(OWN, "python"):
        write_file(block)
    follow(CI, cli)
    torch.save(stand_ins.fitted("cifar_resnet8", [0, 2, 1], 3, 96).state_dict(), "best.pt")
    assert (cli("gate")[0], cli("eval")[0], cli("check", "runs/candidate")[0]) == (1, 0, 1)


@pytest.mark.slow
@pytest.mark.usefixtures("_project")
def test_a_papers_table_has_the_chosen_rows(cli):
    follow(PAPERS, cli)
    assert "DeiT-B + ANT" in Path("robustness.tex").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.usefixtures("_project")
def test_a_leaderboard_reads_the_files_of_the_formats_page(cli):
    with chdir("seeds"):
        follow(FORMATS, cli)
    code, page, _ = cli("leaderboard", "seeds")
    assert code == 0
    assert "Model-S" in page
    assert "With ANT" in page


def test_the_workflow_gives_the_action_all_that_it_requires():
    [(_, workflow)] = blocks(CI, "yaml")
    assert "with" not in yaml.safe_load(workflow)["steps"][-1]
    assert all("default" in item for item in yaml.safe_load(text_of("action.yml"))["inputs"].values())


def test_the_readme_is_short_and_has_the_command_that_ci_runs():
    assert len(text_of("README.md").split()) < 800
    assert re.search(r"^pip install .* && pytest", text_of("README.md"), re.M)
