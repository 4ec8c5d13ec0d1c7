"""What only a real GPU can show. Each test takes a few seconds."""

import pytest
import torch

from benchbench._core.cuda import captured
from benchbench._eval import loader, predictor, speedups, tuning
from tests.support.near_ties import as_folders, cnn, images, logits_of, outcomes, run, stored_outcomes, vit
from tests.support.networks import Then

PIXELS = images(3000)
CUDA = torch.device("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("build", "compiles"), [(cnn, False), (vit, False), (cnn, True)])
def test_a_long_run_gives_the_cpus_outcomes_and_never_waits(monkeypatch, caplog, build, compiles):
    """It covers the pinned ring, the second stream, the graph and the reruns."""
    labels, network, add, graphs = as_folders(PIXELS), build(), predictor.Predictor.add, []

    def strictly(self, images):
        # The first batch captures the graph, which waits.
        torch.cuda.set_sync_debug_mode("error" if self._fast and self._fast._graphs else "default")
        try:
            add(self, images)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(tuning, "_MIN_GMACS_TO_TIME", 0)
    monkeypatch.setattr("benchbench._eval.audit._SHARE", 0.1)  # Full batches of reruns then come early.
    monkeypatch.setattr(predictor, "_READING_ROWS", 128)
    monkeypatch.setattr(predictor.Predictor, "add", strictly)
    monkeypatch.setattr(speedups, "captured", lambda *given: graphs.append(captured(*given)) or graphs[-1])
    result = run(network, device="cuda", compile=compiles, workers=2)
    assert stored_outcomes(result) == outcomes(logits_of(network, PIXELS), labels)
    assert (result.precision, next(network.parameters()).device.type) == ("fp16-checked", "cpu")
    assert graphs
    assert all(graphs)
    assert "runs without" not in caplog.text


@pytest.mark.gpu
def test_the_ring_is_pinned():
    ring = loader._Ring()
    ring.reserve(1 << 20, CUDA, is_shared=True)
    assert torch.frombuffer(ring.memory, dtype=torch.uint8).is_pinned()
    ring.close()


@pytest.mark.gpu
def test_code_that_waits_is_not_captured_and_cuda_goes_on():
    ones = torch.ones(3, device=CUDA)
    assert captured(lambda x: x * x.sum().item(), ones) is None
    first, second = captured(lambda x: x * x.sum(), ones), captured(lambda x: x + x.sum(), ones)
    assert [graph(2 * ones).tolist() for graph in (first, second, first)] == [[12] * 3, [8] * 3, [12] * 3]


@pytest.mark.gpu
def test_a_real_lack_of_memory_lowers_the_batch_size(caplog):
    as_folders(PIXELS[:70])
    each = torch.cuda.mem_get_info()[0] // 10

    def hungry(logits):
        torch.empty(len(logits) * each, dtype=torch.uint8, device=logits.device)
        return logits

    assert run(Then(cnn(), hungry), device="cuda", precision="auto").benchmarks["custom"].images == 70
    assert "goes on with batches of 8" in caplog.text
    torch.cuda.empty_cache()
