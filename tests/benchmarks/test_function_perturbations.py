import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchbench import BenchbenchError, check, load_result
from tests.support.own_sets import StrongestChannel, own_set, run_own

SOURCE = "def tint(image, severity):\n    return image.roll(1, 0) if severity > {} else image\n"


@pytest.fixture(autouse=True)
def _own_set():
    own_set(wrong=1)


def noisy(image, severity):
    noise = torch.randn_like(image) + np.random.normal() + random.gauss(0, 1)  # noqa: NPY002
    return (image + 0.05 * severity * noise).clamp(0, 1)


def losses(result, name="p"):
    return result.predictions(name).set_index(["image", "severity"])["loss"]


def test_a_function_in_a_file_runs_at_five_severities_against_the_clean_images():
    Path("camera.py").write_text(SOURCE.format(3))
    run_own(perturbations="tint=camera.py:tint")
    Path("camera.py").unlink()
    tint = load_result("run").benchmarks["tint"]
    assert [(item.severity, item.correct) for item in tint.conditions] == list(enumerate([9, 9, 9, 0, 0], 1))
    assert [tint.metrics[key].value for key in ("top1", "retention", "gap")] == pytest.approx([45, 60, 30])
    assert tint.clean.paired
    assert check("run", require="tint.retention>=60")


def test_all_three_generators_are_seeded_by_seed_image_and_severity():
    first = losses(run_own(perturbations={"p": noisy}, batch_size=5))
    again = losses(run_own(perturbations={"p": noisy}, out="again", sample=20, batch_size=2))
    assert again.tolist() == pytest.approx(first[again.index].tolist(), rel=1e-4)
    assert not (losses(run_own(perturbations={"p": noisy}, seed=1)) == first).any()


def test_the_callers_generators_are_left_as_they_were():
    def draws(*, with_run):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
        if with_run:
            run_own(perturbations={"p": noisy})
        return random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002

    assert draws(with_run=True) == draws(with_run=False)


@pytest.mark.usefixtures("without_recheck")
def test_a_run_resumes_from_the_rows_that_it_has():
    counts = []
    for sample in (24, None, None):
        model = StrongestChannel()
        run_own(model=model, perturbations={"p": noisy}, sample=sample)
        counts.append(model.images)
    assert counts[1] - counts[2] == 12 * 5 - 24


def test_an_edited_file_does_not_reuse_rows():
    for limit, top1 in ((3, 45), (4, 60)):
        Path("camera.py").write_text(SOURCE.format(limit))
        assert run_own(perturbations="p=camera.py:tint").benchmarks["p"].metrics["top1"].value == top1


class Darken:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, image, severity):
        return image * self.factor


@pytest.mark.parametrize(
    "make",
    [
        Darken,
        lambda factor: lambda image, severity: image * factor,
        lambda factor: partial(lambda image, severity, by: image * by, by=factor),
    ],
)
def test_the_smallest_change_of_a_captured_value_does_not_reuse_rows(make):
    before = losses(run_own(perturbations={"p": make(0.5)}))
    assert (losses(run_own(perturbations={"p": make(0.5001)})) != before).all()


def test_runs_compare_only_under_the_same_function():
    one = run_own(out="one", perturbations={"p": lambda image, severity: image / severity})
    two = run_own(out="two", perturbations={"p": lambda image, severity: image / severity}, batch_size=3)
    assert check(two, one)
    with pytest.raises(BenchbenchError, match="output of the perturbation"):
        check(run_own(perturbations={"p": Darken(0.3)}), one)


def test_a_function_needs_only_the_chosen_severities():
    def three_levels(image, severity):
        return image * (0.9, 0.8, 0.7)[severity - 1]

    assert run_own(perturbations={"p": three_levels}, severities="1,3").benchmarks["p"].coverage == "full"
    with pytest.raises(BenchbenchError, match=r"p, at severity 4, failed \(IndexError"):
        run_own(perturbations={"p": three_levels})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda image: image, "failed (TypeError"),
        (lambda image, _: image[:, 1:], "shape [3, 31, 32]"),
        (lambda image, _: image.numpy(), "returned ndarray"),
        (lambda image, _: (image * 255).byte(), "torch.uint8"),
        (lambda image, _: image * 255, "values from 0 to"),
        (lambda image, _: image * torch.nan, "nan"),
        (lambda image, _: image * np.random.default_rng().random(), "would not repeat"),
    ],
)
def test_a_faulty_function_is_named(function, message):
    with pytest.raises(BenchbenchError, match="The perturbation blur") as raised:
        run_own(perturbations={"blur": function})
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("p=camera.py", "as in camera.py:vignette"),
        ("p=absent.py:tint", "absent.py does not exist"),
        ("p=camera.py:tnit", "Did you mean tint"),
        ("p=broken.py:tint", "broken.py, line 1, cannot be loaded"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_explained(spec, message):
    Path("camera.py").write_text(SOURCE.format(3))
    Path("broken.py").write_text("import absent_package")
    with pytest.raises(BenchbenchError, match=message):
        run_own(perturbations=spec)
