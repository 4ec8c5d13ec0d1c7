import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy.stats import norm
from sklearn import metrics
from torch import nn

from benchbench import BenchbenchError, check, compare, evaluate
from benchbench._manifests import imagenet_indices, read_manifest
from benchbench._stats import detection
from benchbench._stats.intervals import bounded
from tests.support.samples import UNNORMALISED, save

STATED = {**UNNORMALISED, "channels": "rgb", "input_size": 32, "interpolation": "bilinear", "quiet": True}
CLASSES = read_manifest("imagenet-o").classes
MASK = [imagenet_indices()[wnid] for wnid in CLASSES]


def by_sklearn(positives, negatives, negative_weight=1):
    truth, scores = np.repeat([1, 0], [len(positives), len(negatives)]), np.r_[positives, negatives]
    fpr, tpr, _ = metrics.roc_curve(truth, scores, drop_intermediate=False)
    weights = np.where(truth, 1, negative_weight)
    aupr = metrics.average_precision_score(truth, scores, sample_weight=weights)
    return aupr, metrics.roc_auc_score(truth, scores), fpr[tpr >= 0.95].min()


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_the_metrics_equal_scikit_learns_with_and_without_ties(decimals):
    rng = np.random.default_rng(decimals)
    for _ in range(40):
        positives, negatives = (rng.normal(mean, 1, rng.integers(1, 90)).round(decimals) for mean in (1, 0))
        weight = rng.choice([1, 0.3, 7])
        assert (
            detection.average_precision(positives, negatives, weight).value,
            detection.auroc(positives, negatives).value,
            detection.false_positive_rate(positives, negatives, 0.95).value,
        ) == pytest.approx(by_sklearn(positives, negatives, weight))


def test_the_intervals_cover_the_values_of_two_normal_distributions():
    grid = norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    truths = by_sklearn(grid + 1, grid, 5)[0], norm.cdf(0.5**0.5), norm.sf(1 - norm.ppf(0.95))
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        scores = rng.normal(1, 1, 200), rng.normal(0, 1, 1000)
        areas = detection.average_precision(*scores), detection.auroc(*scores)
        found = [bounded(item.value, item.influence @ item.influence, item.sources) for item in areas]
        found.append(detection.false_positive_rate(*scores, 0.95))
        covered.append([item.low <= truth <= item.high for item, truth in zip(found, truths, strict=True)])
    assert all(0.92 <= share <= 0.99 for share in np.mean(covered, 0))


class Seeded(nn.Module):
    """It gives each colour its own random logits, whose spread grows with the green."""

    def __init__(self, sharpness=1.0):
        super().__init__()
        self.register_buffer(
            "table", sharpness * torch.randn(256, 1000, generator=torch.Generator().manual_seed(0))
        )
        self.images = 0

    def forward(self, pixels):
        self.images += len(pixels)
        red, green = (pixels[:, channel, 5, 5] for channel in (0, 1))
        return self.table[(red * 255).round().long()] * (1 + 3 * green[:, None])


def score(red, green):
    return -float(
        Seeded()(torch.tensor([red, green, 0])[None, :, None, None].expand(1, 3, 8, 8) / 255)[0, MASK]
        .softmax(0)
        .max()
    )


@pytest.fixture
def data():
    for number in range(60):
        # A third of val is of a class outside the mask.
        wnid = CLASSES[number % 2] if number < 40 else "n01440764"
        save(f"val/{wnid}/{number}.png", Image.new("RGB", (500, 300 + number), (number, 90, 0)))
    for number in range(18):
        save(
            f"o/{CLASSES[number % 3]}/{number}.png",
            Image.new("RGB", (500, 300 + number), (100 + number, 0, 0)),
        )
    return {"imagenet": "val", "imagenet-o": "o"}


def figures(result):
    return [result.to_dict()[f"imagenet-o/{key}"] / 100 for key in ("aupr", "auroc", "fpr95")]


def test_it_is_held_against_the_val_images_of_its_classes_under_its_mask(data, cli):
    result = evaluate(Seeded(), data, benchmarks="imagenet-o", out="runs/a", **STATED)
    expected = by_sklearn([score(100 + n, 0) for n in range(18)], [score(n, 90) for n in range(40)])
    assert figures(result) == pytest.approx(expected)
    assert "By chance AUPR would be 31.03" in Path("runs/a/report.md").read_text()

    other = evaluate(Seeded(0.2), data, out="runs/b", **STATED)
    [finding] = check(other, result, benchmarks="imagenet-o").findings
    assert (finding.baseline, finding.value) == pytest.approx((100 * expected[0], 100 * figures(other)[0]))
    assert "AUROC" in str(comparison := compare(result, other))
    assert not [text for text in comparison.warnings if "cannot be compared" in text]
    assert any(
        "part of imagenet and of imagenet-o" in text and "31.03" in text for text in comparison.warnings
    )
    assert "| Model | AUPR ↑ |" in cli("leaderboard", "runs")[1]


def test_a_sample_is_weighted_back_to_the_proportions_of_the_whole(data):
    result = evaluate(Seeded(), data, sample=15, out="run", **STATED)
    unknown, known = (
        result.predictions("imagenet-o"),
        result.predictions("imagenet").dropna(subset="confidence_o"),
    )
    expected = by_sklearn(-unknown["confidence"], -known["confidence_o"], (60 / 15) / (18 / 15))
    assert figures(result) == pytest.approx(expected)
    whole = evaluate(Seeded(), data, out="whole", **STATED)
    [finding] = check(result, whole, benchmarks="imagenet-o").findings
    assert (finding.baseline, finding.value) == pytest.approx((100 * expected[0],) * 2)


def test_a_pack_needs_no_val_and_gives_the_samples_figures(data, cli):
    assert cli("data", "pack", "imagenet-o=o", "--sample", 15, "--out", "o.parquet")[0] == 0
    expected = figures(evaluate(Seeded(), data, sample=15, out=False, **STATED))
    packed = evaluate(Seeded(), data | {"imagenet-o": "o.parquet"}, sample=15, out=False, **STATED)
    assert figures(packed) == pytest.approx(expected)


def test_a_run_without_negatives_is_listed_on_the_leaderboard_with_the_reason(data, cli):
    for wnid in CLASSES[:2]:
        shutil.rmtree(f"val/{wnid}")
    evaluate(Seeded(), data, out="runs/a", **STATED)
    code, page, _ = cli("leaderboard", "runs")
    assert (code, "so not ranked" in page, "AUPR ↑" in page) == (0, True, False)
    assert "they need val images of its classes" in page.partition("so not ranked")[2]


@pytest.mark.usefixtures("without_recheck")
def test_val_rows_of_an_earlier_release_are_computed_again_only_where_they_are_needed(data):
    expected = figures(evaluate(Seeded(), data, out="run", **STATED))
    file = "run/predictions/imagenet.parquet"
    pq.write_table(pq.read_table(file).drop_columns("confidence_o"), file)
    passes = []
    for names in (["imagenet"], ["imagenet", "imagenet-o"]):
        result = evaluate(model := Seeded(), data, benchmarks=names, out="run", **STATED)
        passes.append(model.images)
        assert bool(result.benchmarks["imagenet-o"].metrics) == ("imagenet-o" in names)
    assert (passes[1] - passes[0], figures(result)) == (40, pytest.approx(expected))


def test_it_needs_val_to_be_scored_but_not_to_be_verified(data, cli, caplog):
    with pytest.raises(BenchbenchError, match="measured against the imagenet set"):
        evaluate(Seeded(), {"imagenet-o": "o"}, **STATED)
    assert "imagenet-o: 18 images" in cli("data", "verify", "imagenet-o=o")[1]
    Path("root").mkdir()
    Path("o").rename("root/imagenet-o")
    result = evaluate(Seeded(), {"imagenet-sketch": "val"}, data_root="root", out=False, **STATED)
    assert (list(result.benchmarks), "It is left out" in caplog.text) == (["imagenet-sketch"], True)
