"""The Python API has typed keywords, resolvable annotations, and errors that speak Python."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import benchbench
from benchbench import BenchbenchError, check, compare, evaluate, load_model
from benchbench._core.errors import COMMAND_VARIABLE, option
from tests.support.made_runs import made_run
from tests.support.paths import REPOSITORY
from tests.support.samples import NETWORKS, class_folders, corruption_folders, read_colours

SMALL = f"{NETWORKS}:small"
PUBLIC = [name for name in benchbench.__all__ if name != "__version__"]


@pytest.mark.slow
def test_a_type_checker_knows_the_keywords():
    api = pytest.importorskip("mypy.api")
    Path("user.py").write_text(
        "from benchbench import check, evaluate, gate, load_model\n"
        "evaluate('m.pt', {'imagenet': 'val'}, quick=True, mean=0.5, pgd_eps=['4/255'], out=False)\n"
        "gate('m.pt', 'old', tolerance=1, batch_size=8, require='custom.top1>=50')\n"
        "evaluate('m.pt', batch_size='large')\n"
        "evaluate('m.pt', batchsize=8)\n"
        "load_model('m.pt', device='cpu')\n"
        "gate('m.pt', 'old', quick=True)\n"
        "check('run', precision='fp16')\n"
    )
    # Only the two modules with the signatures are read, which takes seconds and not minutes.
    Path("mypy.ini").write_text(
        f"[mypy]\nmypy_path = {REPOSITORY}\nfollow_imports = skip\nignore_missing_imports = true\n"
        "[mypy-benchbench,benchbench._api,benchbench._keywords,benchbench._core.*]\nfollow_imports = silent\n"
    )
    report = api.run(["user.py"])[0]
    assert re.findall(r"^user.py:(\d+): error", report, re.M) == ["4", "5", "6", "7", "8"], report


def own_members(cls):
    for owner in cls.__mro__:
        if owner.__module__.startswith("benchbench"):
            for name, member in vars(owner).items():
                member = getattr(member, "fget", getattr(member, "__func__", member))
                if name[0] != "_" and inspect.isfunction(member) and member.__module__ == owner.__module__:
                    yield member


@pytest.mark.parametrize("name", PUBLIC)
def test_annotations_resolve_and_name_exported_types(name):
    item = getattr(benchbench, name)
    hints = typing.get_type_hints(item)
    assert inspect.getdoc(item)
    if inspect.isclass(item):
        for member in own_members(item):
            assert "return" in typing.get_type_hints(member)
    elif inspect.isclass(returned := hints["return"]) and returned.__module__.startswith("benchbench"):
        assert getattr(benchbench, returned.__name__) is returned


def test_the_docs_describe_every_public_name():
    """A name has a heading in the reference, or belongs to the plug-in interface, which has its own page."""
    headings = re.findall(r"^### (\w+)$", (REPOSITORY / "docs/api.md").read_text(encoding="utf-8"), re.M)
    plugins = "".join(page.read_text(encoding="utf-8") for page in REPOSITORY.glob("docs/plugins.md"))
    assert set(headings) <= set(PUBLIC)
    assert set(PUBLIC) <= {*headings, *re.findall(r"(?:`|@benchbench\.)(\w+)", plugins)}


def test_only_the_classifier_type_imports_torch():
    script = (
        "import sys, benchbench; from benchbench import Verdict, evaluate;"
        "assert 'Classifier' in dir(benchbench) and not hasattr(benchbench, 'Absent');"
        "assert not {'torch', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert isinstance(load_model(SMALL), benchbench.Classifier)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluate(SMALL, batch_size=0), "Bad value for batch_size="),
        (lambda: evaluate(SMALL, quick=True, sample=5), "quick=True and sample= both"),
        (lambda: evaluate(SMALL, device="abacus"), "give device='cpu'."),
        (lambda: evaluate(SMALL), "data={'imagenet': PATH}"),
        (lambda: evaluate(SMALL, settings={}), "no option 'settings'"),
        (lambda: evaluate(SMALL, batchsize=None), "Did you mean batch_size"),
        (lambda: load_model(SMALL, strict=True), "strict=True"),
        (lambda: load_model(SMALL, device="cpu"), "no option 'device'"),
        (lambda: check("run"), "baseline=RUN, require='imagenet-c.mce<=55' or rules=FILE."),
        (lambda: compare("run", benchmarks=[]), "benchmarks= is empty"),
        (lambda: compare("run").write(""), "out= is empty"),
    ],
)
def test_errors_name_keywords(call, message):
    made_run("run", {"imagenet": np.arange(8) < 6})
    with pytest.raises(BenchbenchError, match=re.escape(message)) as caught:
        call()
    assert "--" not in str(caught.value)


@pytest.mark.parametrize("command", [["check", "run"], ["compare", "run", "--benchmarks", ","]])
def test_commands_that_call_the_api_still_name_flags(cli, command):
    made_run("run", {"imagenet": np.arange(8) < 6})
    assert re.search("--baseline RUN|--benchmarks is", cli(*command)[2])


@pytest.mark.parametrize(
    ("arguments", "flag", "keyword"),
    [
        (["batch_size"], "--batch-size", "batch_size="),
        (["quick", True], "--quick", "quick=True"),
        (["sample", 75], "--sample 75", "sample=75"),
        (["labels", "FILE"], "--labels FILE", "labels=FILE"),
        (["require", "custom.top1>=50"], "--require 'custom.top1>=50'", "require='custom.top1>=50'"),
        (["shifts", {"night": "PATH"}], "--shift night=PATH", "shifts={'night': PATH}"),
    ],
)
def test_an_option_is_named_as_its_caller_writes_it(monkeypatch, arguments, flag, keyword):
    assert option(*arguments) == keyword
    monkeypatch.setenv(COMMAND_VARIABLE, "1")
    assert option(*arguments) == flag


def test_the_users_own_text_stays_as_it_is():
    with pytest.raises(BenchbenchError, match="my --quick run"):
        check("my --quick run", require="imagenet.top1>=50")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gone.pt", {}, "gone.pt does not exist"),
        ("gone.py:build", {}, "Cannot read .*gone.py"),
        ("resnet81", {}, "Did you mean resnet18"),
        (SMALL, {"device": "abacus"}, "Cannot use the device"),
        (SMALL, {"device": "cpu", "precision": "tf32"}, "cannot compute in tf32"),
        (SMALL, {"labels": "gone.csv"}, "gone.csv"),
        (SMALL, {"classes": "gone.txt"}, "gone.txt"),
        (SMALL, {"head_classes": "gone.txt"}, "gone.txt"),
    ],
)
def test_cheap_mistakes_are_found_before_any_data_is_listed(monkeypatch, model, options, message):
    monkeypatch.setattr("benchbench._eval.evaluate.plan_data", lambda *_: pytest.fail("The data was listed."))
    with pytest.raises(BenchbenchError, match=message):
        evaluate(model, {"imagenet": "val"}, **options)


def test_a_rerun_does_not_log_the_warnings_of_results_that_it_replaces(caplog):
    val = class_folders("val", [1, 2])
    wrong = class_folders("wrong", range(1, 41), shown=[50] * 40)
    partial = corruption_folders("c", [1], ["fog"])
    read_colours({"imagenet": val, "imagenet-sketch": wrong, "imagenet-c": partial})
    assert "near chance" in caplog.text
    caplog.clear()
    read_colours({"imagenet": val, "imagenet-sketch": class_folders("right", range(1, 41))})
    assert "near chance" not in caplog.text
    assert "imagenet-c: Incomplete" in caplog.text
