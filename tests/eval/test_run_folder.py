"""Which rows are reused, whose folder it is, and what a failing disk does."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from benchbench import BenchbenchError, evaluate, gate, load_model, load_result
from benchbench._benchmarks.builtin.data_sets import ImageNet
from tests.support.networks import ColourReader, Then, seeded
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, own_set, run_own
from tests.support.samples import (
    NETWORKS,
    class_folders,
    corruption_folders,
    read_colours,
    save,
    showing,
    val_id,
    values,
)


@pytest.fixture
def data(without_recheck):
    return {"imagenet": class_folders("val", [1, 2, 4, 6])}


def passes(data, **options):
    model = ColourReader()
    read_colours(data, model, **options)
    return model.images_seen


def contents(folder="run"):
    """Without the note that a failed eval leaves for `check`."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "unfinished.json")
    return {path: path.read_bytes() for path in files}


def test_paths_batch_size_and_workers_do_not_count(data):
    assert passes(data) == 4
    before = contents()
    shutil.copytree("val", "copy")
    assert passes({"imagenet": "copy"}, batch_size=3, workers=0) == 0
    assert contents() == before


def test_a_changed_image_is_scored_again_even_with_the_same_size_and_date(data):
    path = save(Path("val", val_id(2, 2)), showing(2), format="BMP")
    passes(data)
    status = path.stat()
    save(path, showing(3), format="BMP")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert passes(data) == 1
    assert values(load_result("run"), "imagenet")["top1"] == 75


def test_predictions_hold_just_the_current_data_and_no_row_is_lost(data):
    passes(data)
    assert passes({"imagenet": class_folders("other", [1, 9])}) == 1
    assert pd.read_parquet("run/predictions")["label"].tolist() == [1, 9]
    assert passes(data) == 0
    assert pd.read_parquet("run/predictions")["label"].tolist() == [1, 2, 4, 6]


def test_a_result_never_hands_out_a_later_runs_rows(data):
    first = read_colours(data)
    second = read_colours({"imagenet": class_folders("other", [1, 2, 4, 9])})
    with pytest.raises(BenchbenchError, match="later run"):
        first.predictions("imagenet")
    evaluate(seeded(), {"imagenet": "other"}, out="run", overwrite=True)
    with pytest.raises(BenchbenchError, match="later run"):
        second.predictions("imagenet")


def test_rows_are_not_shared_between_geometries(data):
    def run(preprocess):
        model = ColourReader()
        model.pretrained_cfg = {"crop_pct": 1.0, "crop_mode": "center"}
        assert (
            read_colours(data, model, preprocess=preprocess).benchmarks["imagenet"].preprocess == preprocess
        )
        return model.images_seen

    assert [run(preprocess) for preprocess in ("standard", "native", "standard", "native")] == [4, 4, 0, 0]


def test_a_new_protocol_version_scores_everything_again(data, monkeypatch):
    passes(data)
    monkeypatch.setattr(ImageNet, "protocol", 99)
    assert passes(data) == 4
    assert load_result("run").benchmarks["imagenet"].protocol == 99


def test_more_benchmarks_add_to_the_folder_in_any_order(data):
    corrupted = {"imagenet-c": corruption_folders("c", [1], right_up_to=2)}
    assert "retention" not in values(read_colours(corrupted), "imagenet-c")
    result = read_colours(data)
    assert values(result, "imagenet-c")["retention"] == 40
    assert result.to_json() == read_colours(data | corrupted, out="together").to_json()
    assert pd.read_parquet("run/predictions")["benchmark"].value_counts().to_dict() == {
        "imagenet-c": 75,
        "imagenet": 4,
    }


def test_other_weights_under_the_same_file_name_never_reuse_rows(data):
    def run(seed, **options):
        torch.save(seeded(seed).state_dict(), "model.pt")
        return evaluate("model.pt", data, arch=f"{NETWORKS}:small", **options)

    first, second = run(1), run(2)
    assert first.path != second.path
    assert first.path.parent == Path("reports").absolute()
    with pytest.raises(BenchbenchError, match=r"differs in weights.*overwrite=True"):
        run(2, out=first.path)
    replaced = run(2, out=first.path, overwrite=True)
    assert replaced.predictions("imagenet")["loss"].equals(second.predictions("imagenet")["loss"])


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"std": (0.5, 0.5, 0.5)}, "normalisation"),
        ({"interpolation": "bicubic"}, "interpolation"),
        ({"input_size": 112}, "input size"),
        ({"precision": "bf16"}, "precision"),
    ],
)
def test_other_settings_are_another_models_run(data, options, difference):
    passes(data)
    before = contents()
    with pytest.raises(BenchbenchError, match=f"differs in {difference}"):
        passes(data, **options)
    assert contents() == before


def test_other_code_around_the_same_weights_never_reuses_rows(data):
    first = evaluate(Then(seeded(), lambda logits: logits), data, out="run").predictions("imagenet")
    cooled = Then(seeded(), lambda logits: logits * 1.1)
    with pytest.raises(BenchbenchError, match="outputs for the same weights"):
        evaluate(cooled, data, out="run")
    replaced = evaluate(cooled, data, out="run", overwrite=True).predictions("imagenet")
    assert (replaced["confidence"] > first["confidence"]).all()


def test_a_loaded_model_that_was_trained_further_is_another_model(data):
    model = load_model(seeded())
    first = evaluate(model, data)
    model.network[0].bias.data += 1e-6
    assert evaluate(model, data).model.sha256 != first.model.sha256


def test_overwrite_drops_the_other_run_keeps_the_users_files_and_still_resumes(data):
    evaluate(seeded(), data | {"imagenet-r": "val"}, out="run")
    mine = [Path("run/notes.txt"), Path("run/predictions/mine.parquet")]
    for file in mine:
        pd.DataFrame({"a": [1]}).to_parquet(file)
    assert [passes(data, overwrite=True), passes(data, overwrite=True)] == [4, 0]
    assert list(load_result("run").benchmarks) == ["imagenet"]
    assert not Path("run/predictions/imagenet-r.parquet").exists()
    assert all(file.exists() for file in mine)


OWN_FILES = [
    *["report.md", "report.html", "result.json", "run.json", "unfinished.json"],
    *["plots/imagenet-c.png", "plots/imagenet-c.csv", "predictions/imagenet-c.parquet"],
]


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", OWN_FILES)
def test_someone_elses_file_is_not_written_over(data, name, has_run):
    if has_run:
        passes(data)
    (file := Path("run", name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(mine := pd.DataFrame({"a": [1]}).to_parquet() if "parquet" in name else b'{"a": 1}')
    corrupted = {"imagenet-c": corruption_folders("c", [1], ["fog"])}
    for overwrite in (False, True):
        with pytest.raises(BenchbenchError, match=file.name):
            passes(corrupted, overwrite=overwrite)
        assert file.read_bytes() == mine


def test_overwrite_deletes_its_own_plots_and_not_the_users(data):
    evaluate(seeded(), data | {"imagenet-c": corruption_folders("c", [1], ["fog"])}, out="run")
    mine = [Path("run/plots/imagenet.csv"), Path("run/plots/imagenet.png")]
    for file in mine:
        file.write_text("mine")
    assert Path("run/plots/imagenet-c.csv").exists()
    passes(data, overwrite=True)
    assert sorted(Path("run/plots").iterdir()) == mine


NARROWINGS = [{"quick": True}, {"sample": 80}, {"corruptions": "fog"}, {"severities": 1}]


@pytest.mark.parametrize("narrowing", NARROWINGS)
def test_a_partial_run_does_not_replace_a_full_result(narrowing):
    corrupted = {"imagenet-c": corruption_folders("c", [1, 2])}
    full = read_colours(corrupted, out=None, input_size=8)
    part = read_colours(corrupted, out=None, input_size=8, **narrowing)
    assert part.path.name == f"{full.path.name}-part"
    with pytest.raises(BenchbenchError, match=r"full result of imagenet-c.*overwrite=True"):
        read_colours(corrupted, out=full.path, input_size=8, **narrowing)
    assert len(load_result(full.path).predictions("imagenet-c")) == 150
    replaced = read_colours(corrupted, out=full.path, input_size=8, overwrite=True, **narrowing)
    assert replaced.to_json() == part.to_json()


def test_the_gate_replaces_its_own_result_and_no_full_one():
    baseline = run_own(own_set(), out="old")
    full = run_own(model=torch.nn.Sequential(StrongestChannel()), out=None)
    before = contents(full.path)

    def gated(out):
        model = torch.nn.Sequential(StrongestChannel())
        return gate(model, baseline, data={"custom": "own"}, classes=CLASSES, out=out, **STATED)

    assert all(map(gated, [None, "gated", "gated"]))
    with pytest.raises(BenchbenchError, match="full result of custom"):
        gated(full.path)
    assert contents(full.path) == before


def test_the_models_record_holds_no_full_path_or_password(data, monkeypatch):
    found = "Read /home/ann/client/net.pt from https://ann:secret@host/net.pt."
    monkeypatch.setattr("benchbench._eval.prepare.steps._notes", lambda *_: [found])
    model = ColourReader()
    model.pretrained_cfg = {"architecture": "local-dir:/home/ann/client/net"}
    assert "net.pt" in read_colours(data, model).model.notes[-1]
    for name in ("run.json", "result.json", "report.md"):
        assert not re.search("home|client|secret", Path("run", name).read_text())


def test_damaged_rows_are_computed_again(data, caplog):
    expected = read_colours(data).to_json()
    file = Path("run/predictions/imagenet.parquet")
    file.write_bytes(file.read_bytes()[:200])
    Path("run/result.json").write_text("{")
    assert passes(data) == 4
    assert "Cannot read the rows" in caplog.text
    assert load_result("run").to_json() == expected


def test_an_unwritable_output_is_refused_before_the_data_runs(data):
    Path("file").touch()
    model = ColourReader()
    with pytest.raises(BenchbenchError, match=r"Cannot write file.run.*out="):
        read_colours(data, model, out="file/run")
    assert model.images_seen == 0


def test_a_full_disk_is_named_and_what_was_saved_stays(data, monkeypatch):
    passes(data)
    before = contents()
    writes = iter([os.fsync] * 3)

    def fsync(descriptor):
        if write := next(writes, None):
            return write(descriptor)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(BenchbenchError, match=r"disk is full.*imagenet-r.*resume"):
            passes({"imagenet-r": "val"})
    assert contents() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "as JSON"),
        ("[]", "not a valid result"),
        (json.dumps({"format": 2}), "Upgrade"),
        (None, "does not exist"),
    ],
)
def test_load_result_explains_what_it_cannot_read(content, message):
    if content:
        Path("result.json").write_text(content)
    with pytest.raises(BenchbenchError, match=message):
        load_result(".")
