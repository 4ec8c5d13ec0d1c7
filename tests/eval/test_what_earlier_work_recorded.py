"""A run holds to what a checkpoint, a generated set, a baseline or a run folder has recorded."""

from pathlib import Path

import pytest
from PIL import Image

from benchbench import BenchbenchError, check, evaluate, gate, load_result
from tests.prepare.test_stated_crops import configured
from tests.prepare.test_user_preprocessing import Fussy, photographs
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, own_set, run_own, tinted
from tests.support.samples import UNNORMALISED, save
from tests.support.trainings import command

FOG = {"benchmarks": "corruptions", "corruptions": "fog"}


def sideways(folder, first=0):
    exif = Image.Exif()
    exif[0x0112] = 6
    for label, name in enumerate(CLASSES):
        Path(folder, name).mkdir(parents=True)
        for number in range(16):
            tinted(label, first + number).save(Path(folder, name, f"{first + number}.png"), exif=exif)


def test_a_model_that_was_trained_sideways_is_not_shown_upright_images_unasked(cli):
    sideways("data/train")
    sideways("data/val", 100)
    assert cli(*command("cifar10-plain", "data=custom", "max_steps=1", flags=["--exif=ignore"]))[0] == 0
    with pytest.raises(BenchbenchError, match="training ignored EXIF"):
        evaluate("out/last.pt", {"custom": "data/val"}, out=False)
    assert evaluate("out/last.pt", {"custom": "data/val"}, out=False, exif="ignore").model.warnings is None


@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_corrupted_copies_must_be_turned_as_their_clean_set_is(cli, exif):
    sideways("own")
    flags = ["--corruptions=fog", "--severities=1", "--input-size=32", f"--exif={exif}", "--workers=0"]
    assert cli("data", "corrupt", "own", "--out=fog", *flags)[0] == 0
    if exif == "ignore":
        with pytest.raises(BenchbenchError, match="without turning the photographs upright"):
            run_own(shifts={"foggy": "fog"})
    assert run_own(shifts={"foggy": "fog"}, exif=exif).benchmarks["foggy"].doubts is None


def test_a_change_to_a_rare_class_is_found():
    own_set(each=150)
    for file in sorted(Path("own/b").iterdir())[1:]:
        file.unlink()
    save("own/a/extra.png", tinted(0, 999))

    def model(is_broken):
        def hook(_, inputs, logits):
            is_b = (logits[:, 1] > logits[:, 0] + 6) & (logits[:, 1] > logits[:, 2] + 6)
            return logits.where(~(is_b & is_broken)[:, None], -logits)

        network = StrongestChannel()
        network.register_forward_hook(hook)
        return network

    run_own(model=model(False))
    with pytest.raises(BenchbenchError, match="its answers for the same"):
        run_own(model=model(True))


def test_a_sample_does_not_replace_all_the_rows_of_some_corruptions():
    whole = run_own(own_set(), **FOG)
    with pytest.raises(BenchbenchError, match="holds a full result of corruptions"):
        run_own(sample=15, **FOG)
    assert load_result("run").to_json() == whole.to_json()


def test_a_gate_keeps_out_of_the_folder_that_the_settings_give_to_eval():
    baseline, whole = run_own(own_set(), out="old"), run_own()
    Path("settings.toml").write_text('out = "run"\ndata = { custom = "own" }\n')
    assert gate(StrongestChannel(), baseline, config="settings.toml", **STATED)
    assert load_result("run-gate").identity == whole.identity
    assert check("run", baseline)


def test_a_candidate_without_a_config_gets_the_crop_that_the_baseline_ran_with():
    photographs()
    stated = {**UNNORMALISED, "input_size": 96, "interpolation": "bilinear", "channels": "rgb"}
    baseline = evaluate(configured(crop_pct=1.0), {"custom": "own"}, out="old", **stated)
    assert gate(Fussy(), baseline, {"custom": "own"}, out="new", accept="chance")
    assert load_result("new").benchmarks["custom"].preprocess == "crop:1"


def test_a_baseline_of_a_split_named_train_serves_once_the_run_confirms_it():
    own_set("set/train")
    baseline = run_own("set/train", out="old", accept="training-images")
    assert check(run_own("set/train", split="train"), baseline, strict=True)
    assert not check(baseline, baseline, strict=True)


def test_a_baseline_replaces_no_file_of_the_users(cli):
    run_own(own_set())
    Path("mine").mkdir()
    Path("mine/result.json").write_text('{"mine": 1}')
    assert cli("baseline", "run", "--out", "mine")[0] == 2
    assert Path("mine/result.json").read_text() == '{"mine": 1}'
