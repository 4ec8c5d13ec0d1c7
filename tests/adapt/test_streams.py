"""What reaches a model that adapts, in which order, and when its stored rows hold."""

from functools import partial
from pathlib import Path

import pytest
import torch

from benchbench import BenchbenchError, load_result
from benchbench._eval.adapt.user_code import digest_of_function
from tests.support import adapting
from tests.support.adapting import TWO_CONDITIONS, Watcher, batches, files, losses, run, stream, watched
from tests.support.containers import as_folder, as_parquet, as_tar, as_zip, shuffled, under
from tests.support.own_sets import CLASSES


def sizes(streams):
    return [[len(batch) for batch in item] for item in streams]


def _parquet(content):
    return as_parquet("own.parquet", content, [CLASSES.index(name[0]) for name in content], CLASSES)


@pytest.mark.parametrize(
    "store", [partial(as_folder, "own"), partial(as_tar, "own.tar"), partial(as_zip, "own.zip"), _parquet]
)
def test_only_the_seeded_permutation_reaches_the_model_from_any_container(store, monkeypatch):
    monkeypatch.setattr("benchbench._eval.inputs._MAX_WINDOW", 5)
    streams = watched(monkeypatch)
    # With nothing stated, the preprocessing is tried on labelled images.
    run(Watcher, {"custom": store(shuffled(files()))}, seed=3, workers=2, channels=None, batch_size=5)
    torch.testing.assert_close(streams, [list(batches(stream(3), 5))], rtol=0, atol=0)


def test_each_condition_of_a_stored_set_and_each_shift_is_one_stream(monkeypatch):
    as_tar("noisy.tar", shuffled(under("fog/1", files()) | under("fog/2", files())))
    streams = watched(monkeypatch)
    run(Watcher, {"custom": "noisy.tar"})
    expected = [list(batches(stream(condition=f"fog/{level}"), 8)) for level in (1, 2)]
    torch.testing.assert_close(streams, expected, rtol=0, atol=0)
    streams.clear()
    as_folder("night", dict(list(files(70).items())[50::7]))
    run(Watcher, shifts={"night": "night"})
    assert sizes(streams) == [[8] * 5 + [2], [8, 8, 7]]


def test_generated_corruptions_show_the_pixels_of_a_plain_run():
    plain, same = run(None, **TWO_CONDITIONS), run(lambda model: model, **TWO_CONDITIONS)
    assert losses(same, "corruptions") == pytest.approx(losses(plain, "corruptions"), abs=1e-5)


@pytest.mark.parametrize(("reset", "expected"), [(None, [1, 1, 1]), ("never", [1, 2])])
def test_a_reset_comes_with_each_condition_or_each_benchmark(reset, expected, monkeypatch):
    streams = watched(monkeypatch)
    run(Watcher, adapt_reset=reset, batch_size=20, **TWO_CONDITIONS)
    assert sizes(streams) == [[20, 20, 2] * conditions for conditions in expected]


@pytest.mark.parametrize(("reset", "batches_left"), [("condition", [6]), ("never", [12])])
def test_a_run_resumes_at_a_reset(reset, batches_left, monkeypatch):
    options = {"adapt_reset": reset, **TWO_CONDITIONS}
    unbroken = run(Watcher, **options)
    watched(monkeypatch, stop_after=15)
    with pytest.raises(KeyboardInterrupt):
        run(Watcher, out="run", **options)
    streams = watched(monkeypatch)
    assert losses(run(Watcher, out="run", **options), "corruptions") == losses(unbroken, "corruptions")
    run(Watcher, out="run", **options)
    assert list(map(len, streams)) == batches_left


@pytest.mark.parametrize(("reset", "batches_run"), [("condition", [6]), ("never", [12])])
def test_a_further_condition_comes_first_in_a_continual_stream(reset, batches_run, monkeypatch):
    run(Watcher, out="run", adapt_reset=reset, **{**TWO_CONDITIONS, "corruptions": "contrast"})
    streams = watched(monkeypatch)
    run(Watcher, out="run", adapt_reset=reset, **TWO_CONDITIONS)
    assert list(map(len, streams)) == batches_run


def test_rows_of_another_stream_are_never_reused():
    first, other = stream()[0], files(70)["a/a60.png"]
    whole = losses(run(Watcher, out="run"))
    for change in (Path("own", first).unlink, partial(Path("own", first).write_bytes, other)):
        change()
        data = {"custom": "own"}
        assert losses(run(Watcher, data, out="run")) == losses(run(Watcher, data)) != whole
        assert losses(run(Watcher, out="run")) == whole


def test_a_stream_that_a_broken_file_cut_short_is_run_again():
    whole = losses(run(Watcher))
    Path("own", stream()[38]).write_bytes(b"no image")
    with pytest.raises(BenchbenchError, match="Cannot read the image"):
        run(Watcher, {"custom": "own"}, out="run")
    assert len(losses(run(Watcher, {"custom": "own"}, out="run", skip_unreadable=True))) == 41
    assert losses(run(Watcher, out="run")) == whole


@pytest.mark.parametrize(
    "change", [{"adapt": None}, {"adapt": "sar"}, {"seed": 1}, {"batch_size": 9}, {"adapt_reset": "never"}]
)
def test_the_way_of_adapting_is_part_of_the_identity(change):
    run("tent", out="run")
    with pytest.raises(BenchbenchError, match="differs in adaptation"):
        run(**{"adapt": "tent", "out": "run", **change})


_METHOD = """
import torch
RATE = 1
def helper(x):
    return x * 2
class Own(torch.nn.Module):
    scale = 3
    def forward(self, x):
        return helper(x) * RATE * 4
def adapt(model, steps=5):
    return Own()
"""


@pytest.mark.parametrize("digit", "12345")
def test_a_function_is_known_by_all_that_it_refers_to(digit):
    def digest(text):
        exec(compile(text, "method.py", "exec"), found := {"__name__": "method"})
        return digest_of_function(found["adapt"])

    assert digest(_METHOD) == digest(f"# A comment\n{_METHOD}") != digest(_METHOD.replace(digit, "9"))


def test_a_function_is_known_by_its_bound_values():
    def closing_over(rate):
        return lambda model: (model, rate)

    functions = [make(rate) for make in (closing_over, partial(partial, max)) for rate in (1, 2, 1)]
    first, second, again, *others = map(digest_of_function, functions)
    assert first == again != second
    assert others[0] == others[2] != others[1]
    teachers = [adapting.network() for _ in range(3)]
    teachers[2][0].bias.data += 1
    first, again, other = (digest_of_function(closing_over(teacher)) for teacher in teachers)
    assert first == again != other


@pytest.mark.slow
@pytest.mark.parametrize("reset", ["condition", "never"])
def test_two_ranks_leave_the_rows_of_one(reset):
    options = {"model": f"{adapting.__file__}:network", "adapt_reset": reset, **TWO_CONDITIONS}
    one = run(method := f"{adapting.__file__}:Watcher", **options)
    run(method, devices=2, out="run", **options)
    for name in ("custom", "corruptions"):
        assert losses(load_result("run"), name) == pytest.approx(losses(one, name), abs=1e-6)
