"""A gallery's pixels equal those that the model was shown, or it says why it has none."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image
from timm.data import ImageNetInfo
from torch.utils.data import TensorDataset

from benchbench import evaluate, load_result
from benchbench._core.errors import BenchbenchError
from benchbench._data.containers import open as open_module
from benchbench._options import DataOptions, GalleryOptions
from benchbench._report.gallery.failures import choose_failures
from benchbench._report.gallery.replay import Replay, pixel_source
from tests.support.galleries import Gallery, Recorder, answer_of, figures_of, image_of, photos, recorded_run
from tests.support.networks import small
from tests.support.samples import UNNORMALISED, WNIDS, noise, save, val_id

GALLERY = ("gallery", "run", "--out", "page.html")
OWN = (*GALLERY, "--data", "custom=own")
CODE = """
import torch
from torchvision import transforms as T

def speckle(image, severity):
    return (image + 0.03 * severity * torch.randn_like(image)).clamp(0, 1)

crop = T.Compose([T.ToTensor(), T.Resize(40), T.CenterCrop(32)])
other = T.Compose([T.ToTensor(), T.Resize(36), T.CenterCrop(32)])
"""
PLUGIN = """
from dataclasses import dataclass
import torch, benchbench

@benchbench.register_benchmark
class Rolled(benchbench.ComputedBenchmark):
    name = "rolled"

    @dataclass(frozen=True)
    class Settings:
        steps: tuple[int, ...] = (1,)
        gain: float = 1.0

    def list_conditions(self):
        return [benchbench.Condition(parameter="steps", value=steps) for steps in self.settings.steps]

    def transform(self, pixels, condition, seeds):
        return pixels.roll(condition.value, 3) * self.settings.gain
"""


@pytest.fixture(autouse=True)
def _own_set():
    photos()
    Path("code.py").write_text(CODE)


def check(model, name, *, pairs, file="page.html"):
    """The page must show just the run's wrong rows of a benchmark, each as the model saw it."""
    page, rows = Gallery(file), load_result("run").predictions(name)
    cards = page.cards(name)
    assert sorted(map(image_of, cards)) == sorted(rows["image"][rows["label"] != rows["prediction"]])
    assert len(figures_of(cards)) == len(cards) * (2 if pairs else 1)
    page.check_seen_by(model, figures_of(cards))
    return page


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"input_size": (24, 40), "interpolation": "bicubic", "preprocess": "squash"},
        {"input_size": 96, "interpolation": "lanczos"},
        {"channels": "grey"},
    ],
    ids=["plain", "squashed", "cropped", "grey"],
)
def test_a_clean_set(cli, options):
    model = recorded_run(**options)
    assert cli(*OWN)[0] == 0
    assert ("nearest levels" in check(model, "custom", pairs=False).text) == ("channels" in options)


@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_the_runs_exif_rule_holds(cli, exif):
    (tags := Image.Exif())[ExifTags.Base.Orientation] = 6
    for file in Path("own").rglob("*.png"):
        save(file, Image.open(file).copy(), exif=tags)
    model = recorded_run(exif=exif, benchmarks="custom,low-pass", shifts={"copy": "own"}, accept="copies")
    assert cli(*OWN, "--shift", "copy=own")[0] == 0
    for name in ("custom", "copy", "low-pass"):
        check(model, name, pairs=name == "low-pass")


@pytest.mark.parametrize(
    ("name", "options", "conditions"),
    [
        ("corruptions", {"corruptions": "gaussian_noise,snow,glass_blur", "severities": "1,4"}, 6),
        ("fourier", {"fourier_grid": 3, "fourier_eps": 2.5}, 5),
        ("low-pass", {"low_pass_radii": "3,7.5"}, 2),
    ],
)
def test_computed_benchmarks_use_the_stored_seed_and_settings(cli, name, options, conditions):
    # Generated corruptions crop bilinearly, so their clean image is not the one that they corrupt.
    shape = {"input_size": 72, "interpolation": "bicubic"}
    model = recorded_run(benchmarks=["custom", name], seed=7, **shape, **options)
    assert cli(*OWN)[0] == 0
    page = check(model, name, pairs=True)
    assert len(page.example(name)) == 1 + conditions
    page.check_seen_by(model, page.example(name))
    assert f"under every condition ({conditions})" in page.text
    assert ("nearest levels" in page.text) == (name != "corruptions")


@pytest.mark.parametrize("name", ["corruptions", "low-pass"])
def test_small_images_are_perturbed_before_they_are_enlarged(cli, name):
    photos("small", size=(32, 32))
    options = (
        {"corruptions": "snow", "severities": "2"} if name == "corruptions" else {"low_pass_radii": "3,7"}
    )
    model = recorded_run("small", benchmarks=["custom", name], input_size=72, **options)
    assert cli(*GALLERY, "--data", "custom=small")[0] == 0
    page = check(model, name, pairs=True)
    page.check_seen_by(model, page.example(name))


def test_a_page_replaces_only_a_gallery(cli):
    recorded_run()
    Path("page.html").write_text("<p>My own page.</p>")
    code, _, errors = cli(*OWN)
    assert (code, "not as benchbench wrote it" in errors) == (2, True)
    Path("run/gallery.html").write_text("<p>My own page.</p>")
    with pytest.raises(BenchbenchError, match="not as benchbench wrote it"):
        recorded_run(gallery=True)
    assert Path("page.html").read_text() == Path("run/gallery.html").read_text() == "<p>My own page.</p>"
    Path("page.html").unlink()
    assert [cli(*OWN)[0] for _ in range(2)] == [0, 0]


def test_a_page_holds_no_full_path(cli):
    recorded_run(perturbations="speckle=code.py:speckle", severities="2")
    errors = cli(*OWN, "--perturbation", f"speckle={Path('gone.py').resolve()}:speckle")[2]
    assert str(Path.cwd()) in errors
    assert "gone.py" in Gallery().text
    assert str(Path.cwd()) not in Path("page.html").read_text()


def test_a_picture_that_the_run_did_not_score_gets_no_answer(cli):
    model = recorded_run(benchmarks="low-pass", low_pass_radii="3,5,7", quick=True)
    assert cli(*OWN)[0] == 0
    page = Gallery()
    scored = [figure for figure in page.example("low-pass") if "Not scored" not in "".join(figure.itertext())]
    assert (len(page.example("low-pass")), len(scored)) == (4, 1)
    page.check_seen_by(model, scored)


def test_a_perturbation_function_must_be_given_and_unchanged(cli):
    flag = ("--perturbation", "speckle=code.py:speckle")
    model = recorded_run(perturbations=flag[1], severities="2,5", seed=3)
    assert cli(*OWN, *flag)[0] == 0
    check(model, "speckle", pairs=True)

    code, _, errors = cli(*OWN)
    assert code == 0
    assert not Gallery().cards("speckle")
    for text in (errors, Gallery().text):
        assert "--perturbation speckle=FILE.py:FUNCTION" in text

    Path("code.py").write_text(CODE.replace("0.03", "0.0301"))
    code, _, errors = cli(*OWN, *flag, "--benchmarks", "speckle")
    assert (code, "has changed since the run" in errors) == (2, True)


def test_a_plugin_gets_the_stored_settings_and_its_own_conditions(cli):
    Path("plugin.py").write_text(PLUGIN)
    model = recorded_run(plugin="plugin.py", benchmarks="rolled", rolled_steps="2,9", rolled_gain=0.5)
    assert cli(*OWN, "--plugin", "plugin.py")[0] == 0
    check(model, "rolled", pairs=True)
    assert "--plugin FILE.py" in cli(*OWN)[2]


def test_a_transform_must_be_given_and_unchanged(cli):
    model = recorded_run(
        transform="code.py:crop", benchmarks="custom,low-pass", interpolation=None, gallery=True
    )
    check(model, "low-pass", pairs=True, file="run/gallery.html")
    assert cli(*OWN, "--transform", "code.py:crop")[0] == 0
    check(model, "low-pass", pairs=True)
    Path("page.html").unlink()
    for flags, message in [
        ((), "Give it with --transform"),
        (("--transform", "code.py:other"), "not the one"),
    ]:
        code, _, errors = cli(*OWN, *flags)
        assert (code, message in errors) == (2, True)
    assert not Path("page.html").exists()


def test_shifts_stand_beside_a_clean_image_only_if_they_are_copies_of_it(cli):
    photos("night", first=1000)
    for severity in (1, 2):
        photos(f"lens/smear/{severity}", first=2000 * severity, size=(32, 32))
    model = recorded_run(shifts={"night": "night", "lens": "lens"})
    assert cli(*OWN, "--shift", "night=night", "--shift", "lens=lens")[0] == 0
    check(model, "night", pairs=False)
    page = check(model, "lens", pairs=True)
    for card in page.cards("lens"):
        original = Image.open(Path("own", image_of(card))).resize((36, 32), Image.Resampling.BILINEAR)
        assert page.pixels(card.find(".//figure")).tobytes() == original.crop((2, 0, 34, 32)).tobytes()
    assert "--shift night=PATH" in cli(*OWN)[2]


def test_a_corruption_set_without_a_clean_set(cli):
    for severity in (1, 2):
        photos(f"lens/smear/{severity}", first=1000 * severity, size=(32, 32))
    model = recorded_run("lens")
    assert cli(*GALLERY, "--data", "custom=lens")[0] == 0
    check(model, "custom-c", pairs=False)


def imagenet_run(**options):
    for number, label in enumerate((1, 134, 517), 1):
        save(Path("val", val_id(label, number)), noise(number, (260, 240)), format="JPEG")
        for place, folder in enumerate(("fog/1", "fog/3", "snow/1"), 1):
            save(Path("c", folder, val_id(label, number)), noise(10 * place + number), format="JPEG")
    settings = {"out": "run", "channels": "rgb", "interpolation": "bicubic", **UNNORMALISED, **options}
    evaluate(model := Recorder(1000), {"imagenet": "val", "imagenet-c": "c"}, quiet=True, **settings)
    return model


def test_a_corruption_folder_is_not_listed_and_classes_have_names(cli, monkeypatch):
    model, listed, tree = imagenet_run(), [], open_module._tree
    monkeypatch.setattr(
        open_module, "_tree", lambda *given: listed.append(given[1].path.name) or tree(*given)
    )
    assert cli(*GALLERY, "--data", "imagenet=val", "--data", "imagenet-c=c")[0] == 0
    assert listed == ["val"]
    page = Gallery()
    cards = page.cards("imagenet-c")
    assert (len(cards), len(figures_of(cards))) == (9, 18)
    assert {card.get("data-class") for card in cards} == {
        "goldfish",
        "crane (n02012849)",
        "crane (n03126707)",
    }
    names = [text.split(",")[0] for text in ImageNetInfo().label_descriptions()]
    names = [name if names.count(name) == 1 else f"{name} ({WNIDS[at]})" for at, name in enumerate(names)]
    page.check_seen_by(model, figures_of(cards), names)

    assert "--data imagenet=PATH" in cli(*GALLERY, "--data", "imagenet-c=c")[2]
    assert [len(card.findall(".//img")) for card in Gallery().cards("imagenet-c")] == [1] * 9

    Path("c/fog/3", val_id(517, 3)).unlink()
    assert "Left out 1 picture" in cli(*GALLERY, "--data", "imagenet-c=c")[2]
    assert len(Gallery().cards("imagenet-c")) == 8


def test_a_compressed_archive(cli):
    with tarfile.open("own.tar.gz", "w:gz") as archive:
        archive.add("own")
    model = recorded_run("own.tar.gz", benchmarks="custom,low-pass")
    assert cli(*GALLERY, "--data", "custom=own.tar.gz")[0] == 0
    check(model, "low-pass", pairs=True)


def test_eval_shows_a_dataset_and_a_function_that_exist_only_in_memory():
    images = torch.randint(256, (9, 3, 32, 32), generator=torch.Generator().manual_seed(0)) / 255
    shaken = {"shaken": lambda image, severity: image * torch.rand(3, 1, 1) ** severity}
    model = recorded_run(TensorDataset(images, torch.arange(9) % 3), perturbations=shaken, gallery=True)
    check(model, "shaken", pairs=True, file="run/gallery.html")


def test_eval_shows_a_sample():
    model = recorded_run(benchmarks="corruptions", corruptions="fog,snow", sample=20, seed=2, gallery=True)
    check(model, "corruptions", pairs=True, file="run/gallery.html")


def test_a_changed_file_is_never_shown(cli):
    model = recorded_run(benchmarks="custom,low-pass")
    cli(*OWN)
    changed = image_of(Gallery().cards("custom")[0])
    save(Path("own", changed), noise(999, (50, 44)))
    code, _, errors = cli(*OWN)
    page = Gallery()
    cards = page.cards("custom") + page.cards("low-pass")
    assert code == 0
    assert changed not in map(image_of, cards)
    page.check_seen_by(model, figures_of(cards))
    assert f"Left out 1 picture, such as {changed}" in errors
    assert f"Left out 1 picture, such as {changed}" in page.text

    photos(first=5000)
    code, _, errors = cli(*OWN)
    assert (code, "There is no picture to show" in errors) == (2, True)


def test_clean_rows_of_other_files_do_not_stand_beside_a_perturbed_image(cli):
    recorded_run(benchmarks="low-pass")
    recorded_run(photos("other", first=5000))
    assert cli(*OWN, "--benchmarks", "low-pass")[0] == 0
    for card in Gallery().cards("low-pass"):
        clean, perturbed = card.iter("figure")
        assert "Not scored" in "".join(clean.itertext())
        assert answer_of(perturbed)[0] == "wrong"


def test_an_attack_has_no_pictures(cli):
    recorded_run(model=small(3), benchmarks="pgd", pgd_steps=1, gallery=True)
    page = Gallery("run/gallery.html")
    assert not page.cards("pgd") + page.example("pgd")
    assert "An attack's pixels depend on the model" in page.text
    assert cli(*OWN, "--benchmarks", "pgd")[0] == 2


def test_objectnet_has_no_pictures(cli):
    save("objectnet/images/banana/1.png", noise(0))
    evaluate(Recorder(1000), {"objectnet": "objectnet"}, out="run", quiet=True, gallery=True)
    assert "data:image/png" not in Path("run/gallery.html").read_text(encoding="utf-8")
    code, _, errors = cli(*GALLERY, "--data", "objectnet=objectnet")
    assert (code, "red border" in errors) == (2, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decoder": "nvjpeg"}, "decoded custom with nvjpeg"),
        ({"geometry": ["another rule"]}, "in another way"),
        ({"protocol": 0}, "version 0 of custom"),
    ],
)
def test_pixels_that_this_release_would_make_otherwise_are_refused(change, message):
    recorded_run()
    result = load_result("run")
    failures = choose_failures(result, None, GalleryOptions())["custom"]
    altered = {"custom": result.benchmarks["custom"].model_copy(update=change)}
    source, sets = pixel_source(failures.benchmark), {}
    source.list_into(sets, failures.chosen, DataOptions(data="custom=own"), with_clean=False)
    with pytest.raises(BenchbenchError, match=message):
        Replay(result.model_copy(update={"benchmarks": altered}), sets).decoded(failures.chosen)


def test_a_moved_copy_of_the_data_serves(cli):
    model = recorded_run()
    shutil.move("own", "elsewhere")
    Path("pyproject.toml").write_text('[tool.benchbench.eval]\ndata = {custom = "elsewhere"}\nseed = 4\n')
    assert cli(*GALLERY)[0] == 0
    check(model, "custom", pairs=False)


def test_real_images_under_imagenet_c(cli, real_data):
    data = {"imagenet": real_data / "imagenet-val", "imagenet-c": real_data / "imagenet-c"}
    model = Recorder(1000)
    evaluate(model, data, out="run", quiet=True, sample=75, channels="rgb", **UNNORMALISED)
    assert cli(*GALLERY, *(f"--data={name}={path}" for name, path in data.items()))[0] == 0
    page = Gallery()
    figures = figures_of(page.cards("imagenet-c"))
    assert len(figures) > 100
    assert all(page.pixels(figure).tobytes() in model.answers for figure in figures)
