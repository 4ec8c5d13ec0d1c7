import os
import tempfile
from pathlib import Path

import pytest
import torch

from benchbench._cli import main


def pytest_configure(config):
    # Set here, so that fixtures of any scope, and the processes that tests start, spare the user's cache.
    cache = tempfile.TemporaryDirectory(prefix="benchbench-test-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["BENCHBENCH_CACHE"] = cache.name
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Each worker has one core, and so have the processes that it starts.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # `-m` selects tests in this same hook, and must see the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("BENCHBENCH_TEST_DATA")
    if not folder:
        pytest.skip("BENCHBENCH_TEST_DATA does not name a folder of real images")
    return (Path(__file__).parents[1] / folder).resolve()


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BENCHBENCH_DATA", raising=False)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture(autouse=True)
def _without_drawing(request, monkeypatch):
    """Skip the plots, which take a second each, unless the test is marked `draws`."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("benchbench._report.plots._drawn", lambda *_: {})


@pytest.fixture(autouse=True)
def _bugs_raise(monkeypatch):
    """Let bugs raise. The command would exit 2, which a test of bad input could mistake for a refusal."""

    def raise_it(error):
        raise error

    monkeypatch.setattr("benchbench._cli._report_bug", raise_it)


@pytest.fixture
def without_recheck(monkeypatch):
    """Skip the recheck of stored rows, so that a test can count the passes that give new ones."""
    monkeypatch.setattr("benchbench._eval.recheck._ROWS", (0, 0))


@pytest.fixture
def cli(capsys):
    """Return a function that runs the command in this process and returns (exit code, stdout, stderr)."""

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
