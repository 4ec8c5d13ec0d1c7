"""Training in processes of its own: two ranks, and runs that are stopped or killed."""

import errno
import gc
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from benchbench import BenchbenchError
from benchbench._core.ranks import Ranks
from benchbench._train import loader, loop, run
from benchbench._train.distributed import RankGroup
from tests.support.paths import REPOSITORY
from tests.support.trainings import TINY, TINY_VIT, assert_same_state, colour_set, command, logged

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses POSIX signals and the loopback's name"),
]

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(REPOSITORY), "GLOO_SOCKET_IFNAME": "lo"}
# Three trainings for one start of the ranks, each of which keeps what it ends up with.
ON_EACH_RANK = """
import os, sys, torch
from benchbench._cli import main
from benchbench._train import loop, run

def keep(folder, *arguments):
    training = train_in(folder, *arguments)
    state = training.trainer.network.state_dict(), training.method.state()["generator"]
    torch.save(state, f"{folder}-{os.environ['RANK']}.pt")
    return training

def all_runs(folder, recipe, splits, team, workers, options):
    for method in ("ant", "conditional-ant"):
        recipe = recipe.model_copy(update={"method": method})
        keep(folder.with_name(method), recipe, splits, team, workers, options)
    return keep(folder, run.load_recipe("cifar10-ant", sys.argv[1].split()), splits, team, workers, options)

train_in, run._train_in, loop.plot_training = run._train_in, all_runs, lambda *_: None
sys.exit(main(sys.argv[2:]))
"""
KILLED_WHILE_SAVING = """
import os, signal, sys
from benchbench._cli import main
from benchbench._train import checkpoint, loop

def save(training, file):
    if training.step == 5:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    saving(training, file)

saving, checkpoint.TrainingState.save = checkpoint.TrainingState.save, save
loop.plot_training = lambda *_: None
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _data(monkeypatch):
    colour_set()
    monkeypatch.setattr(loop, "plot_training", lambda *_: None)


def test_two_ranks_stay_in_step_and_learn_what_one_does_with_two_passes(cli):
    Path("ranks.py").write_text(ON_EACH_RANK)
    settings = *TINY_VIT, "mixup=0.8", "kind=sgd", "lr=0.1"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    arguments = ["--local-addr=127.0.0.1", "ranks.py", " ".join(TINY), *command("cifar10-ant", *settings)]
    done = subprocess.run(
        [*torchrun, *arguments], env=ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("last.pt: Trained on custom for 6 steps") == 1
    # The last has BatchNorm.
    for name in ("ant", "conditional-ant", "out"):
        torch.testing.assert_close(*(torch.load(f"{name}-{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)
    for method in ("ant", "conditional-ant"):
        assert (
            cli(
                *command("cifar10-ant", *settings, f"method={method}", "accumulate=2", out=f"{method}-alone")
            )[0]
            == 0
        )
        assert_same_state(method, f"{method}-alone", rtol=1e-3, atol=1e-5)
        assert logged(method)[-1]["val_top1"] == logged(f"{method}-alone")[-1]["val_top1"]


def test_a_run_killed_while_saving_resumes_to_the_same_weights_with_other_workers(cli):
    settings = "cifar10-cond-ant", "save_minutes=0", "mixup=0.8", "randaugment=rand-m9", "ema_decay=0.9"
    assert cli(*command(*settings, out="whole"))[0] == 0
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *command(*settings)], env=ENVIRONMENT)
    assert killed.returncode == -signal.SIGKILL
    code, _, errors = cli(*command(*settings, workers=2))
    assert code == 0
    assert "Resuming after step 4" in errors
    assert_same_state("out", "whole")
    assert logged() == logged("whole")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_under_way(cli, monkeypatch, stop):
    settings = "cifar10-ant", "log_every=3"
    assert cli(*command(*settings, out="whole"))[0] == 0
    take_step, handler = loop.take_step, signal.getsignal(stop)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "take_step", lambda *given: signal.raise_signal(stop) or take_step(*given))
        assert cli(*command(*settings))[0] == 130
    assert signal.getsignal(stop) == handler
    assert "Resuming after step 1" in cli(*command(*settings))[2]
    assert_same_state("out", "whole")
    assert logged() == logged("whole")


def test_a_worker_that_cannot_start_is_blamed_on_the_workers(cli, monkeypatch):
    monkeypatch.setattr(os, "fork", Mock(side_effect=OSError(errno.ENOMEM, "Cannot allocate memory")))
    # torch's half-built iterator fails in __del__.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    code, _, errors = cli(*command("cifar10-plain", workers=2))
    gc.collect()
    assert code == 2
    assert "--workers 2" in errors
    assert "Cannot allocate memory" in errors


def test_a_killed_worker_is_blamed_on_the_workers(cli, monkeypatch):
    monkeypatch.setattr(loader, "_leave_process_group", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    code, _, errors = cli(*command("cifar10-plain", workers=1))
    assert code == 2
    assert "--workers 1" in errors


def test_a_failed_exchange_keeps_the_backends_text(cli, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("NCCL error in: " + "a long path " * 50 + "\nLast error: no space in /dev/shm")

    ranks = Ranks()
    ranks.count = 2
    group = RankGroup(torch.device("cpu"), ranks)
    monkeypatch.setattr(torch.distributed, "all_reduce", fail)
    with pytest.raises(BenchbenchError, match="no space in /dev/shm"):
        group.average([torch.ones(1)])

    monkeypatch.setattr(run, "join_rank_group", lambda _: nullcontext(group))
    monkeypatch.setattr(run, "_train_in", fail)
    code, _, errors = cli(*command("cifar10-plain"))
    assert code == 2
    assert "no space in /dev/shm" in errors
