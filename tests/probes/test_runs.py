"""Whole evaluations through a probe: the bank, the cache, the run's identity and the benchmarks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from benchbench import BenchbenchError, check, compare, evaluate, gate, load_result
from benchbench._eval.probes import features
from tests.probes.test_heads import plain_votes
from tests.support.samples import save

CLASSES = ["ant", "bee", "cat"]
STATED = {"mean": 0.5, "std": 0.25, "input_size": 32, "interpolation": "bilinear", "channels": "rgb"}
FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in STATED.items()]
NETWORK = f"{__file__}:backbone"


def backbone():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 12, 4, 4), nn.BatchNorm2d(12), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers).eval()


def pictures(count, seed):
    """Yield blotchy images with labels. A class has a little more of one colour."""
    random = np.random.default_rng(seed)
    for number in range(count):
        blotches = random.integers(30, 200, (8, 8, 3)) + 14 * np.eye(3, dtype=int)[number % 3]
        yield (
            Image.fromarray(blotches.astype(np.uint8)).resize((32, 32), Image.Resampling.NEAREST),
            number % 3,
        )


TRAIN, TEST = list(pictures(120, 0)), list(pictures(60, 1))


def write(folder, images, first=0):
    for number, (image, label) in enumerate(images, first):
        save(f"{folder}/{CLASSES[label]}/{number:03d}.png", image)


@pytest.fixture(autouse=True)
def _data(monkeypatch, tmp_path):
    monkeypatch.setenv("BENCHBENCH_CACHE", str(tmp_path / "cache"))
    write("set/train", TRAIN)
    write("set/test", TEST)


@pytest.fixture
def computed(monkeypatch):
    """Return a list that gathers how many bank images' features each part computes."""
    counts, compute = [], features._Extractor.compute
    monkeypatch.setattr(
        features._Extractor, "compute", lambda self, part: counts.append(len(part)) or compute(self, part)
    )
    return counts


def run(model=None, data="set", **options):
    given = {"probe": "knn", "out": "run", "quiet": True, **STATED, **options}
    return evaluate(model or backbone(), {"custom": data}, **given)


def by_plain_loop(k=20):
    with torch.no_grad():
        bank, test = (
            backbone()((torch.stack([to_tensor(image) for image, _ in images]) - 0.5) / 0.25).double().numpy()
            for images in (TRAIN, TEST)
        )
    return [plain_votes(query, bank, [label for _, label in TRAIN], k).most_common()[0][0] for query in test]


def predictions(result):
    rows = result.predictions("custom")
    found = dict(zip((int(Path(image).stem) for image in rows["image"]), rows["prediction"], strict=True))
    return [found[number] for number in sorted(found)]


@pytest.mark.parametrize("options", [{}, {"probe_k": 3}, {"precision": "fp16-checked"}], ids=str)
def test_knn_matches_a_plain_loop_image_by_image(options):
    expected = by_plain_loop(options.get("probe_k", 20))
    assert expected != [label for _, label in TEST]
    assert predictions(run(**options)) == expected


def test_a_live_module_with_datasets_is_left_as_it_was_and_nothing_is_written():
    model = nn.Sequential(backbone(), nn.Linear(12, 7)).train()
    train, test = ([(to_tensor(image), label) for image, label in images] for images in (TRAIN, TEST))
    assert predictions(run(model, test, probe_data=train, out=False)) == by_plain_loop()
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert not Path("cache").exists()


def test_unstated_preprocessing_is_tried_on_the_bank_alone():
    class NeedsBytes(nn.Module):
        def forward(self, pixels):
            # On any other scale, the colours are lost.
            colours = (pixels - 100).relu().mean((2, 3))
            return torch.cat([colours, 0.01 * pixels[:, 0, 0, ::4]], 1)

    for image, label in pictures(120, 3):
        tinted = np.asarray(image) + 40 * np.eye(3, dtype=np.uint8)[label]
        save(f"tinted/{CLASSES[label]}/{tinted.sum()}.png", Image.fromarray(tinted))
    write("mislabelled", [(image, number // 20) for number, (image, _) in enumerate(TEST)])
    model = run(NeedsBytes(), "mislabelled", probe_data="tinted", mean=None, std=None).model
    assert model.std == pytest.approx([1 / 255] * 3)


def test_the_bank_takes_the_clean_sets_order_of_classes():
    assert predictions(run(classes=CLASSES[::-1])) == [2 - label for label in by_plain_loop()]


def test_fp16_checked_gives_the_linear_probes_fp32_predictions():
    checked = run(probe="linear", precision="fp16-checked")
    assert checked.benchmarks["custom"].audit.fp16_rows
    assert not checked.benchmarks["custom"].audit.failed
    assert predictions(checked) == predictions(run(probe="linear", out="plain", no_speedups=True))


def test_features_are_shared_until_the_backbone_the_preprocessing_or_the_bank_changes(computed):
    first = run()
    shutil.copytree("set/train", "copy")
    run(probe="linear", out="linear")
    assert (run(probe_data="copy").identity, computed) == (first.identity, [120])
    changed = backbone()
    changed[2].forward = torch.sin  # Neither the weights nor the module tree show it.
    run(changed, out="code")
    run(std=0.5, out="std")
    save("set/train/ant/000.png", TRAIN[0][0].rotate(90))
    run(out="bank")
    assert computed == [120] * 4


def test_a_damaged_cache_is_made_again():
    run(probe="linear")
    for file in Path("cache").rglob("*.npz"):
        file.write_bytes(file.read_bytes()[:100])
    assert run(probe="linear").identity == load_result("run").identity


def test_a_speed_up_that_changes_the_features_is_dropped(monkeypatch):
    monkeypatch.setattr(
        "benchbench._eval.speedups.fuse_conv_bn_weights",
        lambda weight, bias, *_: (nn.Parameter(-weight), bias),
    )
    assert predictions(run()) == by_plain_loop()


@pytest.mark.parametrize("kind", ["knn", "linear"])
def test_the_command_names_the_probe_and_resumes_without_the_cache(cli, kind):
    command = "eval", NETWORK, "--data=custom=set", f"--probe={kind}", "--out=run", *FLAGS
    code, out, err = cli(*command)
    assert (code, "probe-cache" in err, "on 120 images (bank " in out) == (0, True, True)
    assert json.loads(Path("run/result.json").read_text())["model"]["probe"]["kind"] == kind
    assert str(load_result("run").model.probe) in Path("run/report.md").read_text()
    shutil.rmtree("cache")
    code, _, err = cli(*command)
    assert (code, "60 stored rows reused" in err) == (0, True)


@pytest.mark.parametrize("change", [{"probe": "linear"}, {"probe_k": 5}, {"probe_data": "fewer"}], ids=str)
def test_another_probe_is_another_run(change):
    run()
    write("fewer", TRAIN[1:])
    with pytest.raises(BenchbenchError, match=r"probe.*overwrite"):
        run(**change)


def test_the_settings_file_finds_the_bank_beside_it():
    write("project/bank", TRAIN[:90])
    Path("project/eval.toml").write_text('probe = "knn"\nprobe-data = "bank"')
    assert run(data="set/test", probe=None, config="project/eval.toml").model.probe.images == 90


@pytest.mark.parametrize("bank", [None, "set/test", "mixed", "few"])
def test_a_bank_with_test_images_is_refused_before_any_features(computed, bank):
    write("mixed", [*TRAIN, *TEST[:12]], first=500)
    write("few", TEST[:3])
    with pytest.raises(BenchbenchError, match=r"holds test images.*probe_data="):
        run(data="set/test", probe_data=bank)
    assert not computed


def test_a_stray_duplicate_is_only_noted():
    write("set/train", TEST[:2], first=500)
    assert any("2 of 60" in note for note in run().model.notes)


def test_a_bank_is_refused_if_only_corrupted_copies_of_it_are_scored():
    noise = np.random.default_rng(0).normal(0, 12, (60, 32, 32, 3))
    faded = [
        np.clip(np.asarray(image) * 0.6 + 40 + grain, 0, 255)
        for (image, _), grain in zip(TEST, noise, strict=True)
    ]
    write("noisy", [(Image.fromarray(pixels.astype(np.uint8)), n % 3) for n, pixels in enumerate(faded)], 700)
    with pytest.raises(BenchbenchError, match=r"look like copies.*accept='probe'"):
        run(data="noisy", probe_data="set/test")
    run(data="noisy", probe_data="set/train")


def test_a_bank_without_a_class_is_in_doubt():
    shutil.rmtree("set/train/cat")
    with pytest.raises(BenchbenchError, match=r"no image of 1 of the 3 classes \(cat\)"):
        run(probe="linear")
    assert set(predictions(run(probe="linear", accept="missing-files"))) == {0, 1}


def test_an_unreadable_bank_image_stops_the_run_unless_skipped():
    Path("set/train/bee/broken.png").write_bytes(b"nothing")
    for _ in range(2):
        with pytest.raises(BenchbenchError, match=r"broken\.png"):
            run()
        assert predictions(run(skip_unreadable=True)) == by_plain_loop()


@pytest.mark.parametrize("kind", ["knn", "linear"])
def test_attacks_and_heatmaps_run_through_the_head(kind):
    result = run(probe=kind, benchmarks="custom,pgd,fourier", pgd_eps="8/255", sample=600)
    assert result.benchmarks["custom"].metrics["top1"].value > 55
    assert result.benchmarks["pgd"].metrics["top1"].value < 10
    assert result.benchmarks["fourier"].images


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probe": None}, "12 outputs.*probe='knn'"),
        ({"probe": None, "probe_data": "set"}, "is for a probe"),
        ({"probe": "linear", "probe_k": 3}, "is for probe='knn'"),
        ({"probe_k": 121}, "only 120 images"),
        ({"probe_data": "gone"}, "gone"),
        ({"data": TEST}, "needs images to be fitted on"),
    ],
)
def test_bad_requests_get_the_way_out(options, message):
    with pytest.raises(BenchbenchError, match=message):
        run(**options)


@pytest.mark.slow
def test_ranks_compute_each_feature_once(cli):
    Path("counting.py").write_text(
        "import torch\n"
        "class Counting(torch.nn.Module):\n"
        "    def forward(self, pixels):\n"
        "        with open('passes', 'a') as file:\n"
        "            file.write('x' * len(pixels))\n"
        "        return pixels.mean((2, 3))\n"
    )
    write("set/train", pictures(2000, 2), first=200)
    command = "eval", "counting.py:Counting", "--data=custom=set", "--probe=linear", "--out=run", *FLAGS
    assert cli(*command, "--devices=2")[0] == 0
    assert 2120 + 60 < len(Path("passes").read_text()) < 2120 + 300


def test_a_small_share_of_test_images_in_the_bank_is_a_doubt():
    write("set/train", TEST[:3], first=500)
    with pytest.raises(BenchbenchError, match=r"3 of 60 .* also in the probe's bank.*accept='probe'"):
        run()


def test_the_gate_probes_as_the_baseline_did_and_check_doubts_another_head():
    baseline = run(probe_k=3, out="old")
    assert gate(backbone(), baseline, {"custom": "set"}, out="new", quiet=True, **STATED)
    assert load_result("new").model.probe == baseline.model.probe
    other = run(probe="linear")
    assert not (verdict := check(other, baseline, tolerance=100))
    assert "and the baseline with a k-NN probe (k = 3)" in str(verdict)
    assert check(other, baseline, tolerance=100, accept="probe")
    with pytest.raises(BenchbenchError, match="differ in their probe"):
        compare(group={"mixed": [baseline, other]})


def test_the_bank_needs_no_groups():
    rows = [
        f"{split}/{CLASSES[label]}/{number:03d}.png,{CLASSES[label]},{split},{place}"
        for split, images, places in (("train", TRAIN, [""]), ("test", TEST, "ab"))
        for number, (_, label) in enumerate(images)
        for place in [places[number % len(places)]]
    ]
    Path("set/metadata.csv").write_text("\n".join(["file_name,label,split,place", *rows]))
    assert len(run(group_by="place").per_group("custom")) == 6


def test_a_probed_backbone_can_adapt():
    adapted = run(adapt="norm", batch_size=60)
    assert (adapted.model.probe.kind, adapted.model.adaptation.method) == ("knn", "norm")
    assert predictions(adapted) != by_plain_loop()
