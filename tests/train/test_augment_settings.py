import pytest

from benchbench._core.errors import BenchbenchError
from benchbench._core.user_files import validated
from benchbench._report.leaderboard.training import DeclaredTraining
from benchbench._train.recipe import Augment


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"jsd": 12, "augmix": "augmix", "mixup": 0.8}, "Set mixup and cutmix to 0, or jsd to 0"),
        ({"jsd": 12, "prime": "cifar", "cutmix": 1}, "Set mixup and cutmix to 0, or jsd to 0"),
        ({"jsd": 12}, "needs augmix or prime"),
        ({"pixmix": True}, "Set pixmix_pictures to a folder"),
        ({"color_jitter": 0.3}, "Did you mean colour_jitter"),
        ({"flip": 1}, "for flip"),
        ({"mixup": True}, "for mixup"),
        ({"mixup": "0.8"}, "for mixup"),
        ({"mixup": float("inf")}, "for mixup"),
        ({"cutmix": -1}, "for cutmix"),
        ({"erasing": 25}, "for erasing"),
        ({"repeats": 0}, "for repeats"),
        ({"repeats": 3.0}, "for repeats"),
        ({"label_smoothing": 1}, "for label_smoothing"),
        ({"crop": "centre"}, "'resized', 'padded' or 'none'"),
        ({"noise_levels": ["0.1"]}, "for noise_levels"),
        ({"noise_levels": [0.1, float("nan")]}, "for noise_levels"),
        ({"noise_levels": 0.5}, "for noise_levels"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(BenchbenchError, match=message):
        validated(Augment, table, "the recipe")


def test_settings_survive_json():
    settings = Augment.model_validate({"noise": "gaussian", "noise_levels": [0.5, 1], "mixup": 1})
    assert settings.noise_deviations == (0.5, 1)
    assert Augment.model_validate(settings.model_dump(mode="json")) == settings


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({}, "none"),
        ({"crop": "padded", "flip": True}, "crop flip"),
        ({"colour_jitter": 0.3}, "colour-jitter"),
        ({"randaugment": "rand-m9"}, "randaugment"),
        ({"randaugment": "rand-m9-t3aw"}, "randaugment blur"),
        ({"three_augment": True}, "three-augment"),
        ({"augmix": "augmix-m5", "jsd": 12}, "timm-augmix"),
        ({"pixmix": True, "pixmix_pictures": "fractals"}, "pixmix"),
        ({"pixmix": True, "pixmix_pictures": "generated"}, "pixmix-generated"),
        ({"pixmix_pictures": "generated", "noise_levels": [0.5], "label_smoothing": 0.1}, "none"),
        ({"prime": "cifar"}, "prime"),
        ({"noise": "gaussian"}, "gaussian-noise"),
        ({"noise": "speckle"}, "speckle-noise"),
        ({"mixup": 0.8, "erasing": 0.25}, "mixup erasing"),
        ({"cutmix": 1, "repeats": 3}, "cutmix repeated-augmentation"),
    ],
)
def test_the_leaderboard_knows_what_a_run_was_trained_on(table, words):
    stated = Augment(**{"crop": "none", "flip": False} | table).trained_on()
    assert stated == words.split()
    assert {method.word for method in DeclaredTraining.of(stated).methods} == set(stated)
