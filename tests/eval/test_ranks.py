"""Any number of ranks must leave the rows of one, and score each image once."""

import os
import shutil
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from benchbench import BenchbenchError, evaluate
from benchbench._core.device import device_of_rank
from benchbench._core.ranks import Ranks, local_ranks
from benchbench._eval.inputs import shard
from tests.support.containers import as_folder, as_tar, under, val_files
from tests.support.networks import small
from tests.support.samples import NETWORKS, val_id

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses POSIX signals and the loopback's name")

EVAL = ["eval", f"{NETWORKS}:logging_reader", "--data-root=data", "--batch-size=2", "--skip-unreadable"]
EVAL += [
    "--mean=0,0,0",
    "--std=1,1,1",
    "--input-size=8",
    "--channels=rgb",
    "--benchmarks=imagenet,imagenet-c,imagenet-sketch,low-pass",
]
EVAL += ["--low-pass-radii=8,9", "--json", "--no-speedups"]
# Each label is one image's. Those of val come once clean and once for each radius.
ONCE = Counter([*range(1, 24)] * 3 + [*range(100, 140), *range(200, 219)])


@pytest.fixture
def _expected(cli):
    broken = {val_id(500, 999): b"no image"}
    as_folder("data/imagenet", val_files(range(1, 24)) | broken)
    as_tar("data/imagenet-c/noise.tar", under("shot_noise/1", val_files(range(100, 120)) | broken), "gz")
    as_tar("data/imagenet-c/weather.tar", under("fog/2", val_files(range(120, 140), 50)), "gz")
    as_tar("data/imagenet-sketch.tar.gz", val_files(range(200, 219)), "gz")
    assert cli(*EVAL, "--out=alone")[0] == 0
    assert scored() == (ONCE, 1)


def scored():
    """Since the last call: how often each image was, and by how many processes."""
    files = [file.read_text() for file in Path("scored").glob("*")]
    shutil.rmtree("scored", ignore_errors=True)
    return Counter(map(int, " ".join(files).split())), len(files)


def assert_same_as_alone():
    assert Path("run/result.json").read_text() == Path("alone/result.json").read_text()
    pd.testing.assert_frame_equal(*(pd.read_parquet(f"{run}/predictions") for run in ("run", "alone")))
    assert not Path("run/.benchbench-cache").exists()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def run_together(launches):
    """Each launch is a command's start and its environment. Gives their exit codes and outputs."""
    with ExitStack() as stack:
        processes = []
        for start, environment in launches:
            process = subprocess.Popen(
                [sys.executable, *start, "-m", "benchbench", *EVAL, "--out=run"],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [(*process.communicate(timeout=240), process.returncode) for process in processes]


def on_gloo(count, **extra):
    """With the variables that torchrun sets, but without the seconds that it takes to start."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **extra}
    return run_together([([], shared | {"RANK": str(rank)}) for rank in range(count)])


@pytest.mark.slow
@pytest.mark.usefixtures("_expected")
def test_three_ranks_on_gloo(cli):
    found = on_gloo(3)
    assert [(out, code) for out, _, code in found] == [
        (Path("alone/result.json").read_text(), 0),
        ("", 0),
        ("", 0),
    ]
    assert scored() == (ONCE, 3)
    assert_same_as_alone()
    assert cli(*EVAL, "--out=run")[0] == 0
    assert scored() == (Counter(), 0)


@pytest.mark.slow
@pytest.mark.usefixtures("_expected")
def test_two_nodes_under_torchrun():
    start = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    found = run_together([([*start, f"--node-rank={node}"], {}) for node in range(2)])
    assert [code for *_, code in found] == [0, 0], found
    assert scored() == (ONCE, 2)
    assert_same_as_alone()


@pytest.mark.slow
@pytest.mark.usefixtures("_expected")
def test_a_killed_rank_loses_its_own_work_only_and_another_number_resumes(cli):
    (_, message, code), (*_, killed) = on_gloo(2, DYING_RANK="1")
    assert (code, killed) == (2, -9)
    assert "Another rank has stopped" in message
    assert "Traceback" not in message
    before, _ = scored()
    assert before.total() == 12 + 4
    assert cli(*EVAL, "--out=run", "--devices=3", "--device=cpu")[0] == 0
    assert scored() == (ONCE - before, 3)
    assert_same_as_alone()


@pytest.mark.slow
@pytest.mark.usefixtures("_expected")
def test_an_error_on_another_rank_is_the_commands_error(cli):
    strict = [word for word in EVAL if word != "--skip-unreadable"]
    code, out, message = cli(*strict, "--out=run", "--devices=2", "--device=cpu")
    assert (code, out) == (2, "")
    assert f"Cannot read the image data/imagenet/{val_id(500, 999)}" in message


FOLLOWER = """
import os
from benchbench._core.ranks import follow

def work(ranks, word):
    ranks.gather(word * ranks.index)
    os._exit(1)

follow(work)
"""


@pytest.mark.slow
def test_local_ranks_exchange_values_beside_a_training_jobs_group_and_notice_a_death(monkeypatch):
    Path("follower.py").write_text(FOLLOWER)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with local_ranks(2, "follower", "long") as ranks:
            assert ranks.gather(None) == [None, "long"]
            with pytest.raises(BenchbenchError, match=r"has stopped.*to resume"):
                ranks.gather(None)
        assert torch.distributed.get_world_size() == 1
    finally:
        torch.distributed.destroy_process_group()


def test_a_rank_that_dies_while_it_starts_is_not_waited_for(monkeypatch):
    Path("dying.py").write_text("import sys; sys.stdin.buffer.read(1)")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(BenchbenchError, match="Rank 1 has stopped"), local_ranks(2, "dying") as ranks:
        ranks.gather(None)


@pytest.mark.slow
@pytest.mark.usefixtures("_expected")
def test_evaluate_stays_alone_inside_a_training_job(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert (
        evaluate(small(), {"imagenet-sketch": "data/imagenet-sketch.tar.gz"})
        .benchmarks["imagenet-sketch"]
        .images
        == 19
    )
    with pytest.raises(BenchbenchError, match="each process loads the model itself"):
        evaluate(small(), data_root="data", devices=2)


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("benchbench._core.device.choose_device", torch.device)
    ranks = Ranks()
    ranks.local_index, ranks.local_count = 1, 2
    assert device_of_rank("auto", ranks) == torch.device("cuda:1")
    with pytest.raises(BenchbenchError, match="cannot share"):
        device_of_rank("cuda:0", ranks)
    ranks.local_count = 3
    with pytest.raises(BenchbenchError, match="this machine shows 2"):
        device_of_rank("auto", ranks)


def test_shards_hold_each_image_once():
    generator = np.random.default_rng(0)
    for images, count, size in generator.integers(1, [3000, 20, 300], size=(100, 3)).tolist():
        ranks = [SimpleNamespace(index=index, count=count) for index in range(count)]
        listed = np.concatenate([shard(images, rank, size) for rank in ranks])
        assert sorted(listed) == list(range(images))
