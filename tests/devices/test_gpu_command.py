"""`python -m perf.gpu` puts each rate in its own cell, and stops a stage whose time is up."""

import time

import pytest

from perf import gpu


def test_the_table_pairs_the_right_rates_and_leaves_gaps():
    records = [
        {"model": "a=a.pt", "usual": 500},
        {"model": "a=a.pt", "timm": 1500},
        {
            "model": "a=a.pt",
            "source": "imagenet-c",
            "ours": 3000,
            "whole": 2000,
            "rerun": 0.05,
            "way": "w",
        },
        {"model": "a=a.pt", "bare": 4000},
        {"model": "a=a.pt", "source": "imagenet-c", "differing": "1 of 9"},
        {"model": "b", "source": "fourier", "ours": 900},
    ]
    lines = gpu.table(records)
    assert [lines[2], lines[3], lines[7]] == [
        "| a | ImageNet-C files | 500.0 | 1,500.0 | 4,000.0 | 3,000.0 | 2.00 | 2,000.0 | 5.0% | 1 of 9 | w |",
        "| a | Generated corruptions | 500.0 | 1,500.0 | 4,000.0 | - | - | - | - | - | - |",
        "| b | Fourier noise | - | - | - | 900.0 | - | - | - | - | - |",
    ]


def test_a_stage_that_fails_or_overruns_has_not_passed():
    assert (
        gpu.run_stage(["timeit", "-n1", "import time; time.sleep(600)"], time.monotonic())
        == "ran out of time"
    )
    assert gpu.run_stage(["timeit", "-n1", "1 / 0"], time.monotonic() + 600) == "failed with exit code 1"


def test_skipped_tests_never_stand_for_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "no CUDA device" in capsys.readouterr().err
