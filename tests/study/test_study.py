"""The study's split, its rule for choosing settings, and a whole run of a tiny plan."""

import json
import statistics
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchbench import load_result
from benchbench._train.recipe_files import shipped_names
from study.__main__ import main
from study.held_out import hold_out
from study.plan import EXTRA_CORRUPTIONS, STUDY, Method, Plan, Training
from study.runs import benchbench
from tests.support.paths import REPOSITORY
from tests.support.samples import save

CLASSES = "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"


def cifar10(train=20, test=1):
    draws = np.random.default_rng(0)
    for split, count in ("train", train), ("test", test):
        for name in CLASSES:
            for number in range(count):
                pixels = draws.integers(0, 256, (32, 32, 3), dtype=np.uint8)
                save(Path("cifar10", split, name, f"{number}.png"), Image.fromarray(pixels))
    return Path("cifar10")


def pixels_in(folder):
    return [(file.parent.name, Image.open(file).tobytes()) for file in Path(folder).glob("*/*.png")]


def test_a_tenth_of_each_class_is_held_out_and_no_test_image_is_used():
    hold_out(cifar10(), Path("split"))
    train, val = pixels_in("split/train"), pixels_in("split/val")
    assert sorted(name for name, _ in val) == sorted(2 * CLASSES)
    assert sorted(train + val) == sorted(pixels_in("cifar10/train"))


def test_the_methods_have_equal_budgets_and_the_settings_of_a_trial():
    def budget(recipe):
        augment = recipe.augment.model_dump(exclude={"noise", "noise_levels", "prime", "augmix"})
        return recipe.epochs, recipe.batch_size, recipe.model, recipe.optimiser, augment

    for method in STUDY.methods:
        assert budget(method.loaded()) == budget(STUDY.methods[0].loaded())
        assert method.loaded().fixed_settings() in [
            trial.loaded().fixed_settings() for trial in method.trials
        ]
    assert {trial.loaded().seed for trial in STUDY.trials}.isdisjoint(STUDY.seeds)


def test_the_leaderboard_holds_every_tested_model_of_the_study():
    for training in STUDY.tested:
        result = load_result(REPOSITORY / f"leaderboard/cifar10-study/{training.name}.json")
        assert result.name == training.name
        assert set(training.loaded().trained_on()) <= set(result.model.trained_on)


def test_no_shipped_recipe_for_corruptions_was_measured_to_be_worse_than_its_control():
    def errors(method):
        files = (
            REPOSITORY / f"leaderboard/cifar10-study/{method.with_seed(n).name}.json" for n in STUDY.seeds
        )
        return [load_result(file).benchmarks["corruptions"].metrics["mean_error"].value for file in files]

    control, *others = STUDY.methods
    assert all(max(errors(method)) < min(errors(control)) for method in others)
    measured = {training.recipe for training in STUDY.tested}
    assert {name for name in shipped_names() if name.startswith("cifar10-")} == measured


@pytest.mark.slow
def test_a_failed_command_stops_the_study_with_its_message():
    with pytest.raises(SystemExit, match=r"(?s)benchbench train absent --show failed.*absent"):
        benchbench("train", "absent", "--show")


@pytest.mark.slow
def test_a_tiny_study_runs_to_its_report_and_leaderboard(cli, monkeypatch):
    def in_this_process(*arguments):
        code, _, errors = cli(*arguments)
        assert code == 0, errors

    recipes = {
        "base": 'base = "cifar10-plain"\nepochs = 2\nbatch_size = 60\nmodel.arguments.width = 4',
        "wide": 'base = "base.toml"\nmodel.arguments.width = 8',
        "plain": 'base = "base.toml"\nmodel.first_recipe = "base.toml"',
        "ant": 'base = "plain.toml"\nmethod = "ant"',
        "pgd": 'base = "plain.toml"\nmethod = "pgd"\npgd.steps = 1',
    }
    for name, text in recipes.items():
        Path(f"{name}.toml").write_text(f"format = 2\n{text}")
    tried = {"plain": [()], "ant": [("ant.eps=20",), ("ant.eps=300",)]}
    base, wide, pgd = (Training(name, f"{name}.toml") for name in ("base", "wide", "pgd"))
    plan = Plan(
        base,
        tuple(
            Method(
                name.upper(),
                f"{name}.toml",
                tuple(Training(f"try-{name}-{n}", f"{name}.toml", each) for n, each in enumerate(settings)),
            )
            for name, settings in tried.items()
        ),
        contrasts={"reversed": ("ANT", "PLAIN")},
        seeds=(1, 2),
        hardened=pgd,
        architectures=(wide,),
    )
    monkeypatch.setattr("study.__main__.STUDY", plan)
    monkeypatch.setattr("study.__main__._in_parallel", lambda work, _: [job() for job in work])
    monkeypatch.setattr("study.runs._ATTACKS", ("pgd", "--pgd-steps", "1"))
    monkeypatch.setattr("study.runs.benchbench", in_this_process)
    monkeypatch.setattr("study.publish.benchbench", in_this_process)
    words = [str(cifar10()), "--work", "work", "--report", "report", "--leaderboard", "board"]
    main(words)
    monkeypatch.setattr("study.runs.benchbench", lambda *_: pytest.fail("Finished work ran again."))
    main(words)

    trial, seeds = (
        load_result("work/runs/try-ant-0"),
        [load_result(f"work/runs/ant-seed-{n}") for n in (1, 2)],
    )
    assert (trial.benchmarks["cifar10"].images, seeds[0].benchmarks["cifar10"].images) == (20, 10)
    assert set(trial.benchmarks["corruptions"].corruptions) == set(EXTRA_CORRUPTIONS)
    assert set(seeds[0].benchmarks["corruptions"].corruptions).isdisjoint(EXTRA_CORRUPTIONS)
    assert "from base" in str(seeds[0].model.notes)

    figures = json.loads(Path("report/methods/comparison.json").read_text())["figures"]
    [row] = [row for row in figures if (row["run"], row["metric"]) == ("ANT", "mean_error")]
    errors = [seed.benchmarks["corruptions"].metrics["mean_error"].value for seed in seeds]
    assert (row["value"], row["sd"]) == pytest.approx(
        (statistics.mean(errors), statistics.stdev(errors)), abs=1e-4
    )
    trials = Path("report/trials.md").read_text(encoding="utf-8")
    assert trials.count("Warning") == 1
    errors = [
        load_result(f"work/runs/try-ant-{n}").benchmarks["corruptions"].metrics["mean_error"].value
        for n in (0, 1)
    ]
    assert f"ant, whose settings are not those of the best trial, try-ant-{np.argmin(errors)}" in trials
    assert "Fourier" in Path("report/architectures/report.md").read_text(encoding="utf-8")
    board = Path("board/README.md").read_text(encoding="utf-8")
    assert "| ANT, as ant (2 runs) |" in board
    assert "try-" not in board
