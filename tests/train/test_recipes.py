"""Recipe files, --set, and the schedule. Expected settings are those of the papers and their code."""

import io
import tomllib
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import timm
import torch

from benchbench import BenchbenchError, create_model
from benchbench._cli import main
from benchbench._report.leaderboard.training import DeclaredTraining
from benchbench._train.augment_images import ImageAugmenter
from benchbench._train.initial_network import build_initial_network
from benchbench._train.methods import METHODS
from benchbench._train.recipe import METHOD_FACTS
from benchbench._train.recipe_files import load_recipe, shipped_names
from benchbench._train.schedule import Schedule, check_split
from tests.support.paths import REPOSITORY
from tests.support.samples import noise, save
from tests.support.trainings import method_around

IMAGENET = 1_281_167
DOCS = REPOSITORY / "docs"


@pytest.mark.slow
def test_every_recipe_builds():
    save("fractals_and_fvis/1.png", noise(0))
    built = set()
    for recipe in map(load_recipe, shipped_names()):
        check_split(recipe, ranks=8)
        size = recipe.model.size
        views = ImageAugmenter(recipe.augment, size, recipe.model.interpolation, (0.5,) * 3)(
            noise(1, (size, size))
        )
        assert views.shape == (recipe.augment.views, size, size, 3)
        assert not DeclaredTraining.of(recipe.trained_on()).unjudged
        assert recipe.description
        if (key := (recipe.model.arch, str(recipe.model.arguments))) not in built:
            built.add(key)
            with torch.device("meta"):
                network, card = build_initial_network(recipe, tuple("abcdefg"), 1, "")
            assert network.num_classes == 7
            # timm's pretrained_cfg keeps ImageNet's size even for a ViT that is built for CIFAR's.
            usual = 32 if recipe.data == "cifar10" else network.pretrained_cfg["input_size"][-1]
            assert card.input_size == usual


def test_every_method_has_a_class_and_a_word_that_the_leaderboard_knows():
    assert list(METHODS) == list(METHOD_FACTS)
    words = [load_recipe("cifar10-plain", [f"method={name}"]).trained_on() for name in METHODS]
    assert [each[0] for each in words[:4]] == ["crop", "gaussian-ant", "gaussian-conditional-ant", "pgd"]
    assert not any(DeclaredTraining.of(each).unjudged for each in words)


def test_no_two_recipes_are_alike_and_released_weights_fit_their_architecture():
    recipes = list(map(load_recipe, shipped_names()))
    assert len({str(recipe.fixed_settings()) for recipe in recipes}) == len(recipes)
    for model in (recipe.model for recipe in recipes if recipe.model.weights):
        assert timm.get_pretrained_cfg(model.weights).has_weights
        assert model.weights.startswith(f"{model.arch}.")
    for model in (recipe.model for recipe in recipes if recipe.model.first_recipe):
        assert load_recipe(model.first_recipe).model.arch == model.arch


@pytest.mark.parametrize(("name", "warmup_epochs"), [("deit-s", 5), ("swin-b-robust", 20)])
def test_the_rate_warms_up_to_a_thousandth_and_ends_at_the_floor(name, warmup_epochs):
    schedule = Schedule(load_recipe(name), IMAGENET)
    assert (schedule.steps_per_epoch, schedule.steps) == (1251, 375_300)
    peak = warmup_epochs * 1251
    places = 0, peak, (peak + 375_299) / 2, 375_299
    assert [schedule.lr(step) for step in places] == pytest.approx([1e-6, 1e-3, 5.05e-4, 1e-5])
    assert all(one > other for one, other in pairwise(map(schedule.lr, range(peak, 375_300, 997))))
    halved = Schedule(load_recipe(name, ["batch_size=512"]), IMAGENET)
    assert halved.lr(halved.steps - 1) == pytest.approx(1e-5 if name == "deit-s" else 5e-6)


@pytest.mark.parametrize(("repeats", "counts"), [(1, {1: 96}), (3, {3: 32})])
def test_an_epoch_shows_each_image_once_or_a_third_of_them_thrice(repeats, counts):
    schedule = Schedule(load_recipe("deit-s", ["batch_size=12", f"repeats={repeats}"]), 100)
    assert Counter(Counter(schedule.batches(0).flatten().tolist()).values()) == counts
    assert schedule.batches(0).tolist() != schedule.batches(1).tolist()


def test_only_weight_matrices_decay():
    network = create_model("deit_tiny_patch16_224", 1, True, img_size=8, patch_size=4, depth=1, num_classes=3)
    optimiser = method_around(network, "deit-s").trainer.optimiser
    decay = {id(item): group["weight_decay"] for group in optimiser.param_groups for item in group["params"]}
    for name, parameter in network.named_parameters():
        assert decay[id(parameter)] == (0.05 if name.endswith(".weight") and parameter.ndim > 1 else 0), name


def test_a_file_lies_over_its_bases_and_set_over_it():
    Path("mine").mkdir()
    Path("mine/first.toml").write_text(
        'base = "deit-s-overlap2"\nname = "not inherited"\naugment.mixup = 0.1'
    )
    text = 'base = "first.toml"\r\nepochs = 9\r\n[model.arguments]\r\nconv_ffn = true\r\n'
    Path("mine/second.toml").write_bytes(text.encode("utf-8-sig"))
    settings = [
        "lr=.002",
        "flip=False",
        "mean=0.5,0.5,0.25",
        "randaugment=",
        "max-steps = 5",
        "description=7",
        "noise_levels=0.5",
    ]
    recipe = load_recipe("mine/second.toml", settings)
    assert (recipe.name, recipe.description, recipe.epochs, recipe.max_steps) == ("second", "7", 9, 5)
    assert recipe.model.arguments == {"drop_path_rate": 0.1, "overlap": 2, "conv_ffn": True}
    assert (recipe.optimiser.lr, recipe.model.mean) == (0.002, [0.5, 0.5, 0.25])
    augment = recipe.augment
    assert augment.noise_levels == (0.5,)
    assert (augment.mixup, augment.cutmix, augment.flip, augment.randaugment) == (0.1, 1, False, "")


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("epoch = 3", [], "unknown key, 'epoch'. Did you mean epochs"),
        ("augment.mixupp = 1", [], "'augment.mixupp'. Did you mean mixup"),
        ("", ["max_step=3"], "unknown key, 'max_step'. Did you mean max_steps"),
        ("", ["optimiser.rl=3"], "unknown key, 'optimiser.rl'"),
        ("", ["eps=3"], "Write ant.eps or pgd.eps"),
        ("", ["method=trades"], "Write one of plain, ant"),
        ("", ["epochs"], "KEY=VALUE"),
        ("", ["epochs=true"], "Bad value for epochs"),
        ("", ["lr=nan"], "Bad value for optimiser.lr"),
        ("", ["epochs=1"], "warm-up of 1 epochs fills all"),
        ("pgd.eps = 8", [], 'write "8/255"'),
        ("", ["format=1"], "Write it in a file"),
        ("format = 3", [], "Upgrade benchbench"),
        ("", ["method=conditional-ant", "objective=random_target"], "must be true_label"),
        ("", ["method=pgd", "jsd=12", "prime=cifar"], "Set augment.jsd to 0"),
    ],
)
def test_mistakes_are_named(text, settings, message):
    Path("r.toml").write_text(f'base = "cifar10-plain"\n{text}')
    with pytest.raises(BenchbenchError, match=message):
        load_recipe("r.toml", settings)


@pytest.mark.parametrize("start", ["format = 1", ""])
def test_a_file_of_format_1_keeps_the_settings_of_its_base(start, caplog):
    caplog.set_level("INFO")
    Path("old.toml").write_text(f'{start}\nbase = "cifar10-ant"\nepochs = 30')
    Path("gone.toml").write_text(f'{start}\nbase = "cifar10-vit-cond-ant"')
    Path("new.toml").write_text('format = 2\nbase = "cifar10-ant"')
    old, gone = load_recipe("old.toml"), load_recipe("gone.toml")
    assert (old.epochs, old.batch_size, old.optimiser.lr, old.ant.eps, old.model.arguments) == (
        30,
        128,
        4e-3,
        80,
        {},
    )
    assert (gone.ant.eps, gone.ant.generator_lr, gone.model.first_recipe) == (20, 1e-5, "cifar10-vit-robust")
    assert caplog.text.count("lacks format = 2") == 2
    assert load_recipe("new.toml").fixed_settings() == load_recipe("cifar10-ant").fixed_settings()


def test_show_writes_utf8_in_any_locale(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["train", "cifar10-plain", "--show", "--set", "name=caf\u00e9"]) == 0
    assert tomllib.loads(written.getvalue().decode())["name"] == "caf\u00e9"


def test_unknown_and_circular_bases_are_refused():
    Path("r.toml").write_text('base = "r.toml"')
    with pytest.raises(BenchbenchError, match="its own base"):
        load_recipe("r.toml")
    with pytest.raises(BenchbenchError, match="Did you mean cifar10-cond-ant"):
        load_recipe("cifar10-condant")


def test_list_and_show(cli):
    code, out, errors = cli("train", "--list")
    assert code == 0
    names = [line.split()[0] for line in out.splitlines()]
    assert {f"cifar10-{name}" for name in ("plain", "noise", "ant", "cond-ant", "pgd")} < set(names)
    assert len(names) < 20
    assert f"--list --all adds {len(shipped_names()) - len(names)} " in errors
    assert [line.split()[0] for line in cli("train", "--list", "--all")[1].splitlines()] == shipped_names()
    assert cli("train", "cifar10-plain", "--all")[0] == 2
    code, out, errors = cli("train", "cifar10-pgd", "--show", "--set", "pgd.eps=2/255", "--set", "kernel=3")
    assert tomllib.loads(out)["pgd"]["eps"] == 2 / 255
    assert "ant.kernel does nothing" in errors
    Path("shown.toml").write_text(out)
    assert load_recipe("shown.toml") == load_recipe("cifar10-pgd", ["pgd.eps=2/255"])
