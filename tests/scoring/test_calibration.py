import numpy as np
import pytest

from benchbench._stats.calibration import aurra, expected_calibration_error, rms_calibration_error


def sample(generator, images, overconfidence):
    confidence = generator.uniform(0.3, 1, images)
    return confidence, generator.random(images) < confidence - overconfidence


def test_ece_by_hand():
    # Gaps: |0.5 - 0.95| on two images, |1 - 0.5| on one and |1 - 1| on the one that shares the top bin.
    confidence, correct = np.array([0.95, 0.95, 0.5, 1.0]), np.array([True, False, True, True])
    assert expected_calibration_error(confidence, correct, np.arange(4)).value == pytest.approx(0.35)


def test_ece_has_15_bins():
    def ece(*confidence):
        return expected_calibration_error(np.array(confidence), np.array([True, False]), np.arange(2)).value

    assert ece(0.47, 0.53) == pytest.approx(0)
    assert ece(0.46, 0.47) == pytest.approx((0.54 + 0.47) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("images", [100, 3000])
@pytest.mark.parametrize("true_ece", [0, 0.03, 0.2])
def test_the_ece_interval_covers_the_true_ece_despite_the_bias(images, true_ece):
    generator = np.random.default_rng(0)
    estimates = [
        expected_calibration_error(*sample(generator, images, true_ece), np.arange(images))
        for _ in range(200)
    ]
    assert np.mean([found.low <= true_ece <= found.high for found in estimates]) >= 0.93
    assert np.mean([found.high - found.low for found in estimates]) < 2.8 / images**0.5


def test_the_ece_interval_does_not_shrink_when_images_repeat():
    confidence, correct = sample(np.random.default_rng(0), 300, 0.1)
    once = expected_calibration_error(confidence, correct, np.arange(300))
    often = expected_calibration_error(
        *(np.tile(array, 75) for array in (confidence, correct, np.arange(300)))
    )
    assert (often.low, often.high) == pytest.approx((once.low, once.high), abs=1e-6)


def test_rms_skips_the_most_confident_bin_as_the_official_code_does():
    # Bins of 100, 100 and 150 images, with gaps of 0.2, 0.1 and 0.9.
    confidence = np.repeat([0.9, 0.2, 0.6], [150, 100, 100])
    correct = np.repeat([False, True, False], [250, 50, 50])
    official = rms_calibration_error(confidence, correct, skip_last_bin=True)
    all_bins = rms_calibration_error(confidence, correct, skip_last_bin=False)
    assert official.value == pytest.approx(((100 * 0.04 + 100 * 0.01) / 350) ** 0.5)
    assert all_bins.value == pytest.approx(((100 * 0.04 + 100 * 0.01 + 150 * 0.81) / 350) ** 0.5)


def test_rms_is_absent_where_the_official_code_would_say_zero():
    assert rms_calibration_error(np.full(199, 0.9), np.zeros(199, bool), skip_last_bin=True) is None


def test_aurra_by_hand():
    estimate = aurra(np.array([0.2, 0.9, 0.5, 0.7]), np.array([False, True, True, False]))
    assert estimate.value == pytest.approx((1 + 1 / 2 + 2 / 3 + 2 / 4) / 4)


def test_file_order_cannot_break_ties_in_confidence():
    correct = np.arange(10) < 3
    assert aurra(np.ones(10), correct) == aurra(np.ones(10), correct[::-1])
    assert aurra(np.ones(10), correct).value == pytest.approx(0.3)


@pytest.mark.slow
@pytest.mark.parametrize("metric", [aurra, lambda *rows: rms_calibration_error(*rows, skip_last_bin=True)])
def test_bootstrap_intervals_cover_the_mean_over_fresh_samples(metric):
    generator = np.random.default_rng(0)
    estimates = [metric(*sample(generator, 500, 0.25)) for _ in range(150)]
    mean = np.mean([found.value for found in estimates])
    assert 0.9 <= np.mean([found.low <= mean <= found.high for found in estimates]) <= 0.99
