"""The Fourier heatmap and the low-pass curve."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from benchbench import BenchbenchError, evaluate
from benchbench._perturb.frequency import fourier_basis, low_pass
from tests.support.containers import as_folder, as_tar, val_files
from tests.support.decodes import counted_decodes
from tests.support.networks import ColourReader, Then, seeded
from tests.support.samples import NETWORKS, UNNORMALISED, class_folders, noise, read_colours, save, val_id

CPU = torch.device("cpu")


def grey_images(count=2, side=224):
    for number in range(count):
        save(f"val/{val_id(0, number)}", Image.new("RGB", (side, side), (128, 128, 128)))
    return {"imagenet": "val"}


def cells_of(result):
    return [(condition.u, condition.v) for condition in result.benchmarks["fourier"].conditions]


def tuned_to(u, v):
    """Says class 1, and so errs, when an image has energy at that frequency."""

    def respond(pixels):
        energy = torch.fft.fft2(pixels)[:, :, u, v].abs().sum(1)
        return nn.functional.one_hot((energy > 1).long(), 1000).float() * 5

    return Then(nn.Identity(), respond)


@pytest.mark.parametrize(("u", "v"), [(3, -5), (0, 7), (-8, 2), (-8, -8)])
def test_a_model_tuned_to_one_frequency_lights_up_just_that_pair(u, v):
    options = {"benchmarks": "fourier", "input_size": 16, "out": "run", **UNNORMALISED}
    result = evaluate(tuned_to(u, v), grey_images(), **options)
    cells = pd.read_csv("run/plots/fourier.csv")
    assert len(cells) == 16 * 16
    assert set(cells["error"]) == {0, 100}
    mirror = tuple((8 - frequency) % 16 - 8 for frequency in (u, v))
    assert set(cells[cells["error"] == 100][["u", "v"]].itertuples(index=False, name=None)) == {
        (u, v),
        mirror,
    }
    # Four cells are their own mirrors.
    assert len(result.predictions("fourier")) == 2 * (16 * 16 + 4) // 2


@pytest.mark.parametrize("size", [7, 8])
def test_each_basis_has_norm_1_and_energy_in_one_pair(size):
    for u in range(-(size // 2), (size + 1) // 2):
        for v in range(-(size // 2), (size + 1) // 2):
            basis = fourier_basis(u, v, size, CPU).double().numpy()
            lit = set(map(tuple, np.argwhere(abs(np.fft.fft2(basis)) > 1e-5).tolist()))
            assert lit == {(u % size, v % size), (-u % size, -v % size)}
            assert np.linalg.norm(basis) == pytest.approx(1)


def test_the_basis_of_an_oblong_image_counts_cycles_along_each_side():
    for u in range(-3, 3):
        for v in range(-5, 5):
            basis = fourier_basis(u, v, (6, 10), CPU).double().numpy()
            lit = set(map(tuple, np.argwhere(abs(np.fft.fft2(basis)) > 1e-5).tolist()))
            assert lit == {(u % 6, v % 10), (-u % 6, -v % 10)}
            assert np.linalg.norm(basis) == pytest.approx(1)


@pytest.mark.parametrize("shape", [(12, 20), (21, 9)])
def test_the_low_pass_filter_of_an_oblong_image_is_round_in_cycles_per_pixel(shape):
    pixels = np.random.default_rng(0).random((1, 3, *shape))
    kept = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1])) <= 3.3 / min(shape)
    expected = np.fft.ifft2(np.fft.fft2(pixels) * kept).real.clip(0, 1)
    np.testing.assert_allclose(low_pass(torch.from_numpy(pixels), 3.3), expected, atol=1e-9)


def noise_seen(**options):
    model = ColourReader()
    options = {"benchmarks": "fourier", "fourier_grid": 3, "out": None, **options}
    result = read_colours(grey_images(8), model, **options)
    return torch.cat(model.scored) - 128 / 255, result


def test_the_noise_has_yins_strength_and_a_sign_per_image_and_channel():
    seen, result = noise_seen()
    assert cells_of(result) == [(-75, -75), (-75, 0), (-75, 75), (0, -75), (0, 0)]
    torch.testing.assert_close(seen.flatten(2).norm(dim=2), torch.full((40, 3), 15.7), atol=0.01, rtol=0)
    assert seen[:8].abs().max() == pytest.approx(0.0991, abs=1e-4)
    signs = seen[:, :, 0, 0].sign()
    assert len(signs.unique(dim=0)) >= 6
    assert not torch.equal(signs[:8], signs[8:16])


@pytest.mark.slow
def test_the_noise_depends_on_the_seed_alone_and_is_clipped():
    def in_order(seen):
        return sorted(map(tuple, seen[:, :, 0, :3].flatten(1).tolist()))

    first = in_order(noise_seen(out="a")[0])
    assert in_order(noise_seen(out="b", batch_size=3, workers=0)[0]) == first
    assert in_order(noise_seen(out="a", seed=1)[0]) != first
    strong = noise_seen(fourier_eps=500)[0] + 128 / 255
    assert (strong.min(), strong.max()) == (0, 1)


def test_noise_is_added_before_normalisation():
    model = ColourReader()
    evaluate(model, grey_images(1), benchmarks="fourier", fourier_grid=1, mean=[0] * 3, std=[0.25] * 3)
    assert (model.batches[-1] - 4 * 128 / 255).abs().max() == pytest.approx(4 * 15.7 / 224, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "frequencies", "eps"),
    [
        ({}, [-105, -90, -75, -60, -45, -30, -15, 0, 15, 30, 45, 60, 75, 90, 105], 15.7),
        ({"fourier_window": 5}, [-2, -1, 0, 1, 2], 15.7),
        ({"fourier_window": 63, "fourier_grid": 3}, [-21, 0, 21], 15.7),
        ({"fourier_grid": "4", "input_size": 32}, [-16, -8, 0, 8], 4.0),
        ({"fourier_grid": "all", "input_size": 5, "fourier_eps": 2}, [-2, -1, 0, 1, 2], 2),
        ({"fourier_grid": 1, "input_size": 448}, [0], 31.4),
    ],
)
def test_which_cells_run(options, frequencies, eps):
    settings = (
        read_colours(grey_images(1), benchmarks="fourier", **options).benchmarks["fourier"].perturbation
    )
    assert (settings.frequencies, settings.eps) == (frequencies, eps)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--fourier-grid=225", "finer than the 224"),
        ("--fourier-grid=0", "number of cells"),
        ("--fourier-window=300", "wider than the 224"),
        ("--fourier-eps=0", "greater than 0"),
        ("--low-pass-radii=20,-1", "greater than or equal to 0"),
        ("--low-pass-radii=", "--low-pass-radii"),
        ("--data=fourier=val", "no data set"),
    ],
)
def test_bad_settings(cli, flag, message):
    grey_images(1)
    code, _, errors = cli(
        "eval", f"{NETWORKS}:reader", "--data=imagenet=val", "--benchmarks=fourier,low-pass", flag
    )
    assert code == 2
    assert message in errors


def test_settings_for_a_benchmark_that_is_not_running_are_pointed_out(caplog):
    read_colours(grey_images(1), low_pass_radii="3")
    assert "low_pass_radii= is not used: add low-pass" in caplog.text


@pytest.mark.parametrize("size", [31, 32])
def test_low_pass_against_the_papers_formula(size):
    pixels = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    rows, columns = np.ogrid[:size, :size]
    for radius in (1, 5, 7.5):
        mask = np.hypot(rows - size // 2, columns - size // 2) <= radius
        spectrum = np.fft.fftshift(np.fft.fft2(pixels.double().numpy()), (2, 3)) * mask
        expected = np.fft.ifft2(np.fft.ifftshift(spectrum, (2, 3))).real.clip(0, 1)
        np.testing.assert_allclose(low_pass(pixels, radius), expected, atol=1e-5)


def test_radius_0_leaves_the_channel_means_and_a_large_one_the_input():
    save(f"val/{val_id(0, 1)}", noise(0, (256, 256)))
    model = ColourReader()
    read_colours({"imagenet": "val"}, model, benchmarks="imagenet,low-pass", low_pass_radii="1e9,0")
    clean, flat, whole = torch.cat(model.scored).split(1)
    torch.testing.assert_close(flat, clean.mean((2, 3), keepdim=True).expand_as(clean))
    torch.testing.assert_close(whole, clean)


@pytest.mark.parametrize(
    ("size", "radii"),
    [(224, [20, 25, 30, 35, 40, 45, 50, 55, 60]), (448, [40, 50, 60, 70, 80, 90, 100, 110, 120])],
)
def test_radii_scale_with_the_input(size, radii):
    result = read_colours(grey_images(1), benchmarks="low_pass", input_size=size)
    assert [condition.radius for condition in result.benchmarks["low-pass"].conditions] == radii


def test_images_are_spread_evenly_whatever_holds_them():
    files = val_files(range(0, 63, 3))
    for place, copy in enumerate(
        [as_folder("val", files), as_tar("val.tgz", dict(reversed(files.items())), "gz")]
    ):
        options = {
            "benchmarks": "low-pass",
            "low_pass_radii": "30",
            "low_pass_images": 5,
            "out": f"run{place}",
        }
        result = read_colours({"imagenet": copy}, **options)
        assert result.predictions("low-pass")["prediction"].tolist() == [0, 15, 30, 45, 60]
        assert result.benchmarks["low-pass"].coverage == "subset"


def test_a_draw_from_a_whole_set_is_a_sample():
    for seed, name in enumerate(("ant/1", "ant/2", "bee/1")):
        save(f"own/{name}.png", noise(seed))
    for most, coverage in ((2, "sample"), (3, "full")):
        result = evaluate(seeded_head(2), {"custom": "own"}, benchmarks="low-pass", low_pass_images=most)
        assert (result.benchmarks["low-pass"].images, result.benchmarks["low-pass"].coverage) == (
            most,
            coverage,
        )


def seeded_head(classes):
    return Then(seeded(), lambda logits: logits[:, :classes])


def test_each_image_is_decoded_once_and_rows_are_reused_while_they_hold(monkeypatch, without_recheck):
    decoded = counted_decodes(monkeypatch)

    def passes(**options):
        model = ColourReader()
        read_colours({"imagenet": "val"}, model, benchmarks="fourier", **options)
        return model.images_seen

    class_folders("val", [1, 2, 3])
    assert (passes(fourier_window=3), len(decoded)) == (3 * 5, 3)
    assert passes(fourier_window=5) == 3 * (13 - 5)
    assert passes(fourier_window=3) == 0
    assert passes(fourier_window=3, fourier_eps=1) == 3 * 5
    assert passes(fourier_window=5) == 0
    save(f"val/{val_id(1, 1)}", noise(0))
    assert passes(fourier_window=5) == 13


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_result(capsys):
    for number in range(5):
        save(f"val/{val_id(number, number)}", noise(number))
    options = {"data": {"imagenet": "val"}, "benchmarks": "fourier", "fourier_grid": 3, "batch_size": 2}
    options["no_speedups"] = True  # The audit would add calls.
    calls, stopped = [], []

    def stop_once(logits):
        calls.extend([len(logits)] if Path("broken/run.json").exists() and len(calls) < 5 else [])
        if len(calls) == 5 and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt
        return logits

    with pytest.raises(KeyboardInterrupt):
        evaluate(Then(seeded(), stop_once), out="broken", **options)
    resumed = evaluate(Then(seeded(), stop_once), out="broken", **options)
    assert "8 stored rows reused" in capsys.readouterr().err
    assert resumed.to_json() == evaluate(Then(seeded(), stop_once), out="whole", **options).to_json()


def test_a_broken_image_stops_it_or_is_skipped():
    class_folders("val", [1, 2, 3])
    save(f"val/{val_id(2, 2)}", noise(0)).write_bytes(b"no image")
    with pytest.raises(BenchbenchError, match=val_id(2, 2)):
        read_colours({"imagenet": "val"}, benchmarks="low-pass")
    result = read_colours({"imagenet": "val"}, benchmarks="low-pass", skip_unreadable=True).benchmarks[
        "low-pass"
    ]
    assert (result.images, [item.image for item in result.skipped]) == (2, [val_id(2, 2)])
