"""`benchbench train` from the command line to `eval`, in one process."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import benchbench
from benchbench._architectures.rbformer.network import NAMES
from benchbench._options import TrainOptions
from benchbench._train import images as training_images
from benchbench._train import loop
from benchbench._train.noise_generator import NoiseGenerator
from benchbench._train.recipe_files import load_recipe
from benchbench._train.schedule import Schedule
from benchbench._train.splits import list_splits
from tests.support.paths import STORED
from tests.support.samples import NETWORKS
from tests.support.trainings import TINY, TINY_VIT, assert_same_state, colour_set, command, logged, stored

MIXED = (
    "mixup=0.8",
    "cutmix=1",
    "erasing=0.5",
    "randaugment=rand-m9-mstd0.5-inc1",
    "repeats=3",
    "ema_decay=0.9",
)
METHODS = {
    "plain": (
        "cifar10-plain",
        *TINY_VIT,
        *MIXED,
        "model.arguments.overlap=1",
        "model.arguments.conv_ffn=true",
    ),
    "ant": ("cifar10-ant", "restart_steps=2", "kernel=3", "accumulate=2", "epochs=3"),
    "conditional": ("cifar10-cond-ant", *MIXED, "ant.noise=speckle", "duplicate=true"),
    "restarts first": ("cifar10-ant", "restart_steps=2", "restart_when=before_epoch", "constraint=whitened"),
    "fp16": ("cifar10-cond-ant", "precision=fp16"),
    "pgd": ("cifar10-pgd",),
    "muon": ("cifar10-augmix-cond-ant", "kind=muon"),
}


@pytest.fixture(autouse=True)
def _data(request, monkeypatch):
    colour_set()
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(loop, "plot_training", lambda *_: None)


def succeeds(cli, *arguments, **options):
    code, out, errors = cli(*command(*arguments, **options))
    assert code == 0, errors
    return out + errors


def fails(cli, message, *arguments, **options):
    code, _, errors = cli(*command(*arguments, **options))
    assert (code, errors.count("error:")) == (2, 1)
    assert message in errors


@pytest.mark.draws
def test_a_run_learns_and_eval_needs_no_flags(cli):
    said = succeeds(
        cli, "cifar10-cond-ant", "epochs=12", "lr=0.02", "ema_decay=0.5", "mean=0.1,0.2,0.3", "name=$x$"
    )
    assert "held-out top-1 of 100.00" in said
    assert [row["step"] for row in logged()] == [str(step) for step in range(1, 37)]
    files = {file.name for file in Path("out").iterdir()} - {".lock"}
    assert files == {"last.pt", "metrics.csv", "recipe-used.toml", "curves.png", "noise.png"}
    assert all(len(Image.open(f"out/{name}.png").getcolors(10**6)) > 100 for name in ("curves", "noise"))

    code, out, _ = cli(
        "eval", "out/last.pt", "--data", "custom=data/val", "--out", "run", "--json", "--strict"
    )
    result = json.loads(out)
    model = result["model"]
    assert (code, result["name"], model["assumptions"]) == (0, "$x$", [])
    assert (model["arch"], model["input_size"], model["mean"]) == (
        "cifar_resnet8(width=4)",
        16,
        [0.1, 0.2, 0.3],
    )
    assert model["trained_on"] == ["speckle-conditional-ant", "crop", "flip"]
    assert model["parameters"] == sum(
        item.numel() for item in benchbench.create_model("cifar_resnet8", width=4, num_classes=3).parameters()
    )
    assert result["benchmarks"]["custom"]["metrics"]["top1"]["value"] == 100
    averaged = benchbench.load_model("out", weights="ema").network.state_dict()
    torch.testing.assert_close(averaged, stored()["model_ema"])
    assert not torch.equal(averaged["head.weight"], stored()["model"]["head.weight"])


def test_a_collapse_is_logged_and_warned_of_once_and_the_advice_prevents_it(cli):
    hasty = "cifar10-cond-ant", "generator_lr=0.02", "epochs=4", "ant.eps=20"
    said = succeeds(cli, *hasty)
    assert said.count("has collapsed") == 1
    assert "--set ant.constraint=whitened" in said
    assert float(logged()[-1]["noise_axis"]) > 70
    assert "collapsed" not in succeeds(cli, *hasty, "ant.constraint=whitened", out="whitened")
    assert all(float(row["noise_axis"]) < 45 and float(row["noise_cast"]) < 1 for row in logged("whitened"))
    succeeds(cli, "cifar10-plain", "max_steps=1", out="plain")
    assert list(logged()[0]) == [*logged("plain")[0], "noise_cast", "noise_axis"]


def test_a_collapse_outlasts_a_resume_and_stands_beside_every_figure_as_does_a_short_training(
    cli, monkeypatch
):
    hasty = "cifar10-cond-ant", "generator_lr=0.02", "epochs=5", "ant.eps=20"
    succeeds(cli, *hasty, "max_steps=12")
    axis = f"{float(logged()[-1]['noise_axis']):.0f}% lay along one colour axis"
    monkeypatch.setattr("benchbench._train.noise_generator.NoiseShares.has_collapsed_from", lambda *_: False)
    assert axis in " ".join(cli(*command(*hasty, "max_steps=13"))[1:])
    cli("eval", "out/last.pt", "--data=custom=data/val", "--out=runs/a", "--accept=chance")
    pages = cli("leaderboard", "runs")[1], cli("compare", "runs/a", "--digits=1", "--format=markdown")[1]
    for text in (
        *pages,
        " ".join(benchbench.compare("runs/a").warnings),
        Path("runs/a/report.md").read_text(encoding="utf-8"),
    ):
        assert axis in text
        assert "only 13 of 15 steps" in text


def test_a_first_recipe_trains_the_network_of_the_second(cli):
    succeeds(cli, "cifar10-noise", *TINY_VIT, "first_recipe=cifar10-plain", "max_steps=1")
    assert benchbench.load_model("out/first").info.arch == benchbench.load_model("out").info.arch
    succeeds(cli, "cifar10-noise", *TINY_VIT, "weights=out/first", out="whole")
    [caveat] = benchbench.load_model("whole").info.caveats
    assert "for 6 steps, from first, itself trained for only part" in caveat


def test_a_first_recipe_of_format_1_has_its_earlier_settings(cli):
    Path("old.toml").write_text('format = 1\nbase = "cifar10-ant"')
    succeeds(cli, "old.toml", "first_recipe=cifar10-noise", "model.arguments={}", "max_steps=1")
    first = load_recipe("out/first/recipe-used.toml")
    assert (first.epochs, first.optimiser.kind, first.model.arguments) == (8, "adamw", {})


def test_measuring_the_generator_leaves_the_training_unchanged(cli):
    succeeds(cli, "cifar10-cond-ant", "log_every=1")
    succeeds(cli, "cifar10-cond-ant", "log_every=100", out="seldom")
    assert_same_state("out", "seldom")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_run_cut_short_goes_on_to_the_same_weights(cli, method):
    succeeds(cli, *METHODS[method], out="whole")
    for steps in (2, 3, 4):
        assert f"only {steps} of" in succeeds(cli, *METHODS[method], f"max_steps={steps}")
    assert "Resuming after step 4" in succeeds(cli, *METHODS[method])
    assert_same_state("out", "whole")
    assert [row["loss"] for row in logged()] == [row["loss"] for row in logged("whole")]
    assert "Resuming" not in succeeds(cli, *METHODS[method])


@pytest.mark.slow
def test_each_switch_takes_real_steps_and_changes_them(cli):
    ant = ("method=ant", "mixup=1")
    switches = [
        *([], ["seed=1"], ["mixup=1"], ["cutmix=1"], ["erasing=1"], ["repeats=3"], ["three_augment=true"]),
        *(["randaugment=rand-m9"], ["augmix=augmix-m5-w3-d2", "jsd=12"], ["prime=cifar"], ["crop=resized"]),
        *(["pixmix=true", "pixmix_pictures=data/val"], ["augment.noise=gaussian"], ["augment.noise=speckle"]),
        *(["kind=sgd"], ["clip_norm=1e-9"], ["precision=bf16"], ["accumulate=2"], ["method=pgd"]),
        *(ant, [*ant, "mixing=early"], [*ant, "mixing=full"], [*ant, "objective=random_target"]),
        *([*ant, "ant.noise=speckle"], [*ant, "kernel=3"], [*ant, "method=conditional-ant"]),
    ]
    heads = set()
    for number, settings in enumerate(switches):
        succeeds(cli, "cifar10-plain", "max_steps=2", *settings, out=number)
        heads.add(str(stored(str(number))["model"]["head.weight"].tolist()))
    assert len(heads) == len(switches)


@pytest.mark.slow
@pytest.mark.parametrize("names", [NAMES[32][0::2], NAMES[32][1::2], ["rbformer_vmlp_n_224"]])
def test_every_rbformer_goes_from_train_to_eval(cli, names):
    for name in names:
        shrunk = (
            f"arch={name}",
            f"size={name.rpartition('_')[2]}",
            "model.arguments={width=0.015625, depths=1}",
        )
        briefly = "max_steps=1", "batch_size=2", "epochs=9", "steps=1", "crop=resized"
        succeeds(cli, "rbformer-cifar10-pgd", *shrunk, *briefly, out=name)
        result = benchbench.evaluate(f"{name}/last.pt", {"custom": "data/val"}, out=f"run-{name}", quiet=True)
        assert result.model.assumptions == []
        loss = result.predictions("custom")["loss"].mean()
        assert loss == pytest.approx(float(logged(name)[-1]["val_loss"]), abs=1e-4)


def test_fine_tuning_starts_from_the_weights_with_their_preprocessing_and_past(cli):
    succeeds(cli, "cifar10-noise", *TINY_VIT, "mean=0.1,0.2,0.3", out="stock")
    variant = "model.arguments.overlap=2", "model.arguments.conv_ffn=true", "weights=stock/last.pt"
    succeeds(cli, "cifar10-ant", *TINY_VIT, *variant, "max_steps=1")  # The warm-up starts at a rate of 0.
    stock, tuned, images = (
        benchbench.load_model("stock"),
        benchbench.load_model("out"),
        torch.rand(2, 3, 16, 16),
    )
    torch.testing.assert_close(tuned(images), stock(images))
    assert tuned.info.parameters > stock.info.parameters
    assert {"gaussian-ant", "gaussian-noise"} < set(tuned.info.trained_on)
    assert "only 1 of 6 steps, from cifar10-noise" in str(tuned.info.notes)

    for split in ("train", "val"):
        shutil.move(f"data/{split}/red", f"data/{split}/crimson")
    said = succeeds(cli, "cifar10-plain", *TINY_VIT, "weights=stock", "max_steps=1", out="other")
    assert "starts afresh" in said
    same = {
        key for key, value in stored("other")["model"].items() if value.equal(stored("stock")["model"][key])
    }
    assert set(stored("stock")["model"]) - same == {"head.weight", "head.bias"}
    fails(cli, "do not fit cifar_resnet8", "cifar10-plain", "weights=stock", out="misfit")


def test_weights_of_unknown_past_leave_the_training_unjudged(cli):
    torch.save(benchbench.create_model("cifar_resnet8", width=4, num_classes=3).state_dict(), "bare.pt")
    assert "Assumed mean" in succeeds(cli, "cifar10-plain", "weights=bare.pt", "max_steps=1")
    assert benchbench.load_model("out").info.trained_on == ["crop", "flip", "pretraining"]


def test_shared_files_hold_no_full_path_and_a_resume_still_tells_two_paths_apart(cli):
    succeeds(cli, "cifar10-plain", "max_steps=1", out="first")
    shutil.copytree("first", "other")
    start, other = (f"weights={Path(name, 'last.pt').absolute()}" for name in ("first", "other"))
    succeeds(cli, "cifar10-plain", "max_steps=1", start)
    for name in ("last.pt", "recipe-used.toml"):
        assert Path.cwd().name.encode() not in Path("out", name).read_bytes()
    fails(cli, "is from another recipe: model.weights", "cifar10-plain", "max_steps=2", other)
    assert "Resuming after step 1" in succeeds(cli, "cifar10-plain", "max_steps=2", start)


@pytest.mark.parametrize("name", ["last.pt", "metrics.csv"])
def test_overwrite_replaces_no_other_programs_files(cli, name):
    Path("out").mkdir()
    torch.save({"mine": torch.ones(1)}, Path("out", name))
    code, _, errors = cli(*command("cifar10-plain"), "--overwrite")
    assert (code, "Move it, or give another --out" in errors) == (2, True)
    assert "mine" in torch.load(Path("out", name))


def test_a_first_recipe_is_trained_and_then_started_from(cli):
    Path("small.toml").write_text('base = "cifar10-noise"\nmodel.size = 16\nmodel.arguments.width = 4')
    succeeds(cli, "cifar10-ant", "first_recipe=small.toml", "max_steps=1")
    torch.testing.assert_close(stored()["model"]["head.weight"], stored("out/first")["model"]["head.weight"])
    assert "gaussian-noise" in benchbench.load_model("out").info.trained_on
    fails(cli, "max_steps was 1, not 0", "cifar10-ant", "first_recipe=small.toml")


def test_a_users_own_network_trains_and_its_checkpoint_runs_no_code_unasked(cli):
    arch = f"{NETWORKS.with_name('trainings.py')}:toy_network"
    succeeds(cli, "cifar10-plain", f"arch={arch}", "model.arguments={}")
    with pytest.raises(benchbench.BenchbenchError, match="Add arch="):
        benchbench.load_model("out")
    info = benchbench.load_model("out", arch=arch).info
    assert (info.assumptions, info.input_size) == ([], 16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["accumulate=3"], "Make batch_size a multiple of 3"),
        (["restart_when=before_epoch"], "Set ant.restart_steps above 0"),
        (["accumulate=4"], "cannot split that 50/30/20"),
        (["batch_size=64"], "24 training images, fewer than one batch"),
        (["arch=resnet1"], "Did you mean"),
        (["model.arguments.wdith=3"], "wdith"),
        (["model.arguments.pretrained=true"], "cannot hold pretrained"),
        (["size=2"], "does not run on 2 px images"),
        (["randaugment=rand-q7"], "rand-q7"),
        (["weights=absent.pt"], "absent.pt does not exist"),
    ],
)
def test_bad_settings_stop_before_a_checkpoint_is_written(cli, settings, message):
    fails(cli, message, "cifar10-ant", *settings)
    assert not Path("out/last.pt").exists()


def test_a_nan_loss_stops_the_run_and_the_last_good_checkpoint_stays(cli, monkeypatch):
    succeeds(cli, "cifar10-cond-ant", out="whole")
    succeeds(cli, "cifar10-cond-ant", "max_steps=3")
    good = Path("out/last.pt").read_bytes()
    for name, spoil in (("loss", lambda x: x * torch.nan), ("gradient", lambda x: (x - x).sqrt())):
        with monkeypatch.context() as patch:
            patch.setattr("benchbench._train.augment_batches.loss", lambda x, *_, spoil=spoil: spoil(x).sum())
            fails(
                cli,
                f"the {name} is nan. out/last.pt still holds step 3",
                "cifar10-cond-ant",
                "save_minutes=0",
            )
        assert Path("out/last.pt").read_bytes() == good
    succeeds(cli, "cifar10-cond-ant")
    assert_same_state("out", "whole")
    fails(cli, "diverged", "cifar10-plain", "kind=sgd", "lr=1e30", out="steep")
    assert all(value.isfinite().all() for value in stored("steep")["model"].values())


def test_nothing_in_the_folder_is_replaced_unasked(cli):
    succeeds(cli, "cifar10-plain", "max_steps=1")
    fails(cli, "optimiser.lr was 0.004, not 0.1", "cifar10-plain", "lr=0.1")
    Path("data/train/red/0.png").rename("data/train/blue/moved.png")
    fails(cli, "other images or labels", "cifar10-plain")
    whole = Path("out/last.pt").read_bytes()
    Path("out/last.pt").write_bytes(whole[:-999])
    fails(cli, "cut off, damaged", "cifar10-plain")
    torch.save({"model": {}}, "out/last.pt")
    fails(cli, "not written by benchbench train", "cifar10-plain")
    torch.save({"benchbench_training": 2}, "out/last.pt")
    fails(cli, "Upgrade benchbench", "cifar10-plain")
    Path("out/last.pt").unlink()
    fails(cli, "which training would replace", "cifar10-plain")
    succeeds(cli, "cifar10-plain", flags=["--overwrite"])
    assert len(logged()) == 6


def test_changed_contents_stop_a_resume_and_a_copy_does_not(cli):
    succeeds(cli, "cifar10-plain", out="whole")
    succeeds(cli, "cifar10-plain", "max_steps=2")
    one, other = Path("data/train/red/5.png"), Path("data/train/blue/5.png")
    original, saved = one.read_bytes(), Path("out/last.pt").read_bytes()
    one.write_bytes(other.read_bytes())
    fails(cli, f"the contents of 1 image changed ({one})", "cifar10-plain")
    fails(cli, "the contents of 1 image changed", "cifar10-plain", out="whole")
    assert Path("out/last.pt").read_bytes() == saved

    one.write_bytes(original)
    shutil.copytree("data", "copy")
    said = succeeds(cli, "cifar10-plain", data="copy")
    assert "Resuming after step 2" in said
    assert "warning" not in said
    assert_same_state("out", "whole")


def test_images_are_read_for_their_checksums_only_after_a_file_was_touched(cli, monkeypatch):
    reads, checksum_of = [], training_images._checksum_of
    monkeypatch.setattr(training_images, "_checksum_of", lambda item: reads.append(1) or checksum_of(item))

    def reads_up_to(step):
        reads.clear()
        succeeds(cli, "cifar10-plain", f"max_steps={step}")
        return len(reads)

    assert [reads_up_to(1), reads_up_to(2)] == [24 + 9, 0]
    os.utime("data/train/red/0.png", (1, 1))
    assert [reads_up_to(3), reads_up_to(4)] == [24, 0]


def test_changed_held_out_images_resume_with_a_warning(cli):
    succeeds(cli, "cifar10-plain", "max_steps=3")
    shutil.copy("data/val/red/0.png", "data/val/blue/0.png")
    assert "held-out figures up to step 3 were measured on the earlier ones" in succeeds(cli, "cifar10-plain")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_that_stopped_the_run_can_be_replaced(cli, workers):
    succeeds(cli, "cifar10-plain", out="whole")
    last = Schedule(load_recipe("cifar10-plain", TINY), 24).batches("", 0)[-1, -1]
    file = Path(list_splits("custom", Path("data"), TrainOptions()).train.locate(last))
    original = file.read_bytes()
    file.write_bytes(original[:100])
    fails(cli, "Replace the image", "cifar10-plain", "save_minutes=0", workers=workers)
    file.write_bytes(original)
    assert "Resuming after step 2" in succeeds(cli, "cifar10-plain")
    assert_same_state("out", "whole")


@pytest.mark.slow
@pytest.mark.draws
def test_the_same_command_writes_what_a_kill_left_absent_or_stale(cli):
    settings = "cifar10-cond-ant", "max_steps=2"
    succeeds(cli, *settings)
    whole = {file: file.read_bytes() for file in Path("out").glob("[!.]*")}
    Path("out/noise.png").unlink()
    for name in ("curves.png", "metrics.csv"):
        Path("out", name).write_text("of an earlier step")
    succeeds(cli, *settings)
    assert {file: file.read_bytes() for file in Path("out").glob("[!.]*")} == whole


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["plain", "ant", "conditional", "pgd"])
def test_backward_passes_and_the_generator_run_without_tf32_or_autocast(cli, monkeypatch, method, precision):
    seen = set()

    def watch(owner, name):
        def watched(*arguments, **keywords):
            seen.add((torch.backends.cudnn.allow_tf32, torch.is_autocast_enabled("cpu")))
            return original(*arguments, **keywords)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    for place in ((torch.autograd, "backward"), (torch.autograd, "grad"), (NoiseGenerator, "forward")):
        watch(*place)
    run = loop.Loop.run
    monkeypatch.setattr(loop.Loop, "run", lambda self: seen.clear() or run(self))
    assert torch.backends.cudnn.allow_tf32
    succeeds(cli, *METHODS[method], f"precision={precision}", "max_steps=4")
    assert seen == {(False, False)}
    assert torch.backends.cudnn.allow_tf32


def test_a_cpu_out_of_memory_names_the_way_out(cli, monkeypatch):
    monkeypatch.setattr(loop, "take_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    fails(cli, "ran out of memory. Add --set accumulate=2", "cifar10-plain")


def test_a_checkpoint_cannot_make_eval_load_other_files(cli):
    succeeds(cli, "cifar10-plain", "max_steps=1")
    content = stored()
    card = json.loads(content["card"])
    card["arguments"]["checkpoint_path"] = "absent.pt"
    torch.save(content | {"card": json.dumps(card)}, "edited.pt")
    assert benchbench.load_model("edited.pt").info.arch == "cifar_resnet8(width=4)"


@pytest.mark.parametrize("method", ["ant", "cond-ant"])
def test_checkpoints_and_recipes_of_format_1_resume_and_load(cli, method):
    Path("out").mkdir()
    shutil.copy(STORED / f"training-1/{method}.pt", "out/last.pt")
    recipe = STORED / f"training-1/{method}.toml"
    assert (
        benchbench.load_model("out").info.notes[0] == "Trained on custom for only 4 of 6 steps, from scratch."
    )
    code, _, errors = cli("train", recipe, "--data", "data", "--out", "out", "--set", "max_steps=0")
    assert code == 0
    assert "Resuming after step 4" in errors
    assert "holds no checksums of its images" in errors
    assert len(stored()["image_checksums"]["train"]["contents"]) == 24
    assert [row["step"] for row in logged()] == list("123456")
    assert [bool(row["noise_cast"]) for row in logged()] == [False] * 4 + [True] * 2


@pytest.mark.gpu
def test_conditional_ant_trains_on_a_gpu(cli):
    """`doctor` takes a step of every method."""
    succeeds(cli, *METHODS["conditional"], "epochs=12", "lr=0.02", flags=["--device", "cuda"])
    rows = [row for row in logged() if row["val_loss"]]
    assert float(rows[-1]["val_loss"]) < float(rows[0]["val_loss"])
