import numpy as np
import pytest

from tests.support.made_rows import CLEAN, outcomes, scored, with_accuracy
from tests.support.samples import C_EXTRA, C_NAMES


def everywhere(flags, names=C_NAMES):
    return {(name, severity): np.array(flags) for name in names for severity in range(1, 6)}


def test_extra_corruptions_move_no_headline_figure():
    main = everywhere([1, 1, 0, 1])
    with_extra = scored(outcomes("imagenet-c", main | everywhere([0, 0, 0, 0], C_EXTRA)))
    assert with_extra.metrics == scored(outcomes("imagenet-c", main)).metrics
    assert with_extra.groups["extra"].error.value == 100


def test_a_missing_severity_leaves_only_what_is_whole():
    correct = everywhere([1, 0])
    del correct["fog", 5]
    result = scored(outcomes("imagenet-c", correct))
    assert (result.coverage, result.metrics) == ("incomplete", {})
    assert [(item.corruption, item.severity) for item in result.missing] == [("fog", 5)]
    assert set(result.corruptions) == set(C_NAMES) - {"fog"}
    assert set(result.groups) == {"noise", "blur", "digital"}
    assert len(result.conditions) == 74


def test_a_partial_extra_corruption_gets_no_ce_and_spoils_nothing():
    result = scored(outcomes("imagenet-c", everywhere([1, 0]) | {("spatter", 1): [1, 1]}))
    assert result.coverage == "subset"
    assert "spatter" not in result.corruptions


def test_conditions_count_equally_whatever_their_size():
    correct = everywhere([1] * 10) | {("fog", 1): [0, 0]}
    result = scored(outcomes("imagenet-c", correct))
    assert result.metrics["mean_error"].value == pytest.approx(100 / 75)
    assert "fog/1 has 2" in result.warnings[0]


@pytest.mark.parametrize(
    ("labels", "coverage"),
    [
        (np.arange(50_000) % 1000, "full"),
        (np.arange(49_999) % 1000, "subset"),
        (np.arange(50_000) % 999, "subset"),
        (np.r_[np.arange(49_999) % 1000, 0], "subset"),
    ],
)
def test_full_coverage_needs_every_class_filled(labels, coverage):
    assert scored(outcomes("imagenet", {CLEAN: with_accuracy(0.7, len(labels))}, labels)).coverage == coverage


def test_retention_takes_clean_accuracy_over_the_same_images():
    clean = outcomes("imagenet", {CLEAN: [1, 1, 0, 0, 1, 1, 1, 1]})
    result = scored(outcomes("imagenet-c", everywhere([1, 0, 0, 0])), clean)
    assert result.metrics["retention"].value == 50
    assert (result.clean.images, result.clean.paired, result.warnings) == (4, True, [])


def test_retention_narrows_both_sides_when_the_clean_set_is_smaller():
    result = scored(outcomes("imagenet-c", everywhere([1, 0, 0, 0])), outcomes("imagenet", {CLEAN: [1, 1]}))
    assert result.metrics["retention"].value == 50
    assert result.metrics["top1"].value == 25
    assert "Only 2 of its 4" in result.notices[0].text


def test_retention_says_so_when_no_ids_match():
    clean = outcomes("imagenet", {CLEAN: [1, 1, 1, 1, 0]}, first_number=900)
    result = scored(outcomes("imagenet-c", everywhere([1, 0])), clean)
    assert result.metrics["retention"].value == 62.5
    assert not result.clean.paired
    assert "do not match" in result.warnings[0]


def test_retention_is_left_out_at_zero_clean_accuracy():
    result = scored(outcomes("imagenet-c", everywhere([1, 0])), outcomes("imagenet", {CLEAN: [0, 0]}))
    assert "retention" not in result.metrics
    assert "undefined" in result.warnings[0]


@pytest.mark.parametrize(
    ("benchmark", "warns"), [("imagenet", True), ("imagenet-sketch", True), ("imagenet-a", False)]
)
def test_near_chance_accuracy_warns_except_where_it_is_normal(benchmark, warns):
    warnings = scored(outcomes(benchmark, {CLEAN: with_accuracy(0.002, 500)})).warnings
    assert any("near chance" in warning and "mean=" in warning for warning in warnings) == warns


def test_imagenet_a_gets_its_confidence_metrics():
    metrics = scored(outcomes("imagenet-a", {CLEAN: with_accuracy(0.1, 400)})).metrics
    assert metrics["aurra"].value == pytest.approx(10)
    assert metrics["rms_calibration_error_all_bins"].value == pytest.approx(40)
    assert metrics["rms_calibration_error"].value == pytest.approx(40 * 0.75**0.5)


@pytest.mark.parametrize("seed", range(40))
def test_every_interval_holds_its_value_and_has_width(seed):
    generator = np.random.default_rng(seed)
    images = int(generator.choice([1, 2, 3, 20]))
    accuracy, clean_accuracy = generator.choice([0, 0.05, 0.5, 0.95, 1], 2)
    correct = {key: generator.random(images) < accuracy for key in everywhere([])}
    clean = outcomes("imagenet", {CLEAN: generator.random(images) < clean_accuracy})
    result = scored(outcomes("imagenet-c", correct), clean)
    for metric in (*result.metrics.values(), *(entry.ce for entry in result.corruptions.values())):
        assert metric.low <= metric.value <= metric.high
        assert metric.high - metric.low > 1
    assert 0 <= result.metrics["top1"].low < result.metrics["top1"].high <= 100
