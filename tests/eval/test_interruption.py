"""A run that is stopped at any moment must end with the figures of an unbroken one."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

from benchbench import evaluate
from benchbench._eval import predictor, stored_rows
from tests.support.networks import seeded
from tests.support.samples import NETWORKS, noise, save, val_id

COMMAND = ["eval", f"{NETWORKS}:stalling", "--data", "imagenet=val", "--batch-size", "2", "--no-speedups"]


@pytest.fixture(autouse=True)
def _images():
    for number in range(10):
        save(f"val/{val_id(6, number)}", noise(number), format="JPEG")


def assert_same_run(folder, reference):
    for name in ("result.json", "report.md"):
        assert Path(folder, name).read_text() == Path(reference, name).read_text()
    pd.testing.assert_frame_equal(
        pd.read_parquet(f"{folder}/predictions"),
        pd.read_parquet(f"{reference}/predictions"),
        check_exact=True,
    )


@contextmanager
def stalled_run():
    """Another process, stopped inside its fourth batch."""
    with subprocess.Popen(
        [sys.executable, "-m", "benchbench", *COMMAND, "--out", "run"],
        env=os.environ | {"STALL_AT": "4"},
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            while not Path("stalled").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_second_process_is_kept_out_and_resumes_after_the_first_is_stopped(cli, name, code):
    with stalled_run() as process:
        refusal, _, message = cli(*COMMAND, "--out", "run", "--overwrite")
        assert refusal == 2
        assert "Another process" in message
        process.send_signal(getattr(signal, name))
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == code

    assert "6 stored rows reused" in cli(*COMMAND, "--out", "run")[2]
    cli(*COMMAND, "--out", "unbroken")
    assert_same_run("run", "unbroken")


class Killed(BaseException):
    pass


@contextmanager
def killed_at_change(monkeypatch, step):
    """From the given change to the disk onwards nothing takes effect, clean-up included."""
    changes = itertools.count()

    def guarded(change):
        def run(path, *arguments, **options):
            # The lock library may remove its own file, which holds nothing.
            if not str(path).endswith(".lock") and next(changes) >= step:
                raise Killed
            return change(path, *arguments, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield


@pytest.mark.slow
@pytest.mark.parametrize("earlier", ["nothing", "other images", "another model"])
def test_a_kill_before_each_change_to_the_disk(monkeypatch, earlier):
    monkeypatch.setattr(stored_rows, "_MAX_SECONDS_APART", 0)
    monkeypatch.setattr(predictor, "_READING_SECONDS", 0)
    data = {"imagenet": "val", "imagenet-r": "val"}

    def run(out):
        evaluate(seeded(), data, out=out, batch_size=5, overwrite=True)

    run("unbroken")
    Path("start").mkdir()
    if earlier == "other images":
        save(f"other/{val_id(6, 0)}", noise(99))
        evaluate(seeded(), {"imagenet": "other"}, out="start")
    elif earlier == "another model":
        evaluate(seeded(1), data | {"imagenet-a": "val"}, out="start")

    for step in itertools.count():
        folder = shutil.copytree("start", f"run{step}")
        try:
            with killed_at_change(monkeypatch, step):
                run(folder)
            break
        except Killed:
            run(folder)
        assert_same_run(folder, "unbroken")
    assert step >= 15
