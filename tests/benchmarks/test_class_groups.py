import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import binomtest
from torch import nn

from benchbench import BenchbenchError, check, compare, evaluate, load_result
from benchbench._manifests import read_manifest
from tests.support.samples import UNNORMALISED, save

STATED = {**UNNORMALISED, "channels": "rgb", "input_size": 224, "interpolation": "bilinear", "quiet": True}
TENCH, BANANA, ANALOG_CLOCK, DIGITAL_CLOCK, AIRLINER, TABBY, BEAGLE, KNIFE = (
    0,
    954,
    409,
    530,
    404,
    281,
    162,
    499,
)


class Table(nn.Module):
    """It looks its logits up by the centre pixel's green, and notes the most red that it has seen."""

    def __init__(self, *rows):
        super().__init__()
        self.register_buffer("logits", torch.zeros(256, 1000))
        for number, row in enumerate(rows):
            self.logits[number, list(row)] = torch.tensor(list(row.values())).float()
        self.red = 0

    def forward(self, pixels):
        is_plain = (pixels[:, 2] == 0).flatten(1).all(1)
        self.red = max([self.red, *pixels[is_plain, 0].flatten(1).amax(1).tolist()])
        return self.logits[(pixels[:, 1, 100, 100] * 255).round().long()]


def objectnet(*folders):
    for number, folder in enumerate(folders):
        image = ImageOps.expand(Image.new("RGBA", (60, 40), (0, number, 0, 255)), 2, "red")
        save(f"root/objectnet-1.0/images/{folder}/{number}.png", image)
    Path("root/objectnet-1.0/mappings").mkdir()
    Path("root/objectnet-1.0/mappings/imagenet_to_label_2012_v2").write_text("tench")
    return {"objectnet": "root/objectnet-1.0"}


def test_objectnet_has_the_published_classes():
    manifest = read_manifest("objectnet")
    assert (len(manifest.classes), len(manifest.unscored_classes)) == (113, 200)
    assert len({wnid for group in manifest.class_groups.values() for wnid in group}) == 125


def test_objectnet_is_scored_by_the_masked_and_by_the_open_rule():
    objectnet("alarm_clock", "alarm_clock", "alarm_clock", "banana", "squeegee")
    model = Table(
        {DIGITAL_CLOCK: 5},
        {TENCH: 9, ANALOG_CLOCK: 5},
        # The sum of the clock's probabilities would win, and its best logit does not.
        {ANALOG_CLOCK: 5, DIGITAL_CLOCK: 5, BANANA: 5.3},
        {BANANA: 5},
    )
    result = evaluate(model, data_root="root", out="run", **STATED)
    found = load_result("run").benchmarks["objectnet"]
    assert (found.images, found.metrics["top1"].value, found.metrics["open_top1"].value) == (4, 75, 50)
    assert not found.warnings
    assert "masked rule" in Path("run/report.md").read_text()
    assert result.per_class("objectnet")["class"].tolist() == ["alarm_clock", "banana"]
    Path("rules.toml").write_text('[tolerances]\n"objectnet.open_top1" = 1')
    assert [item.value for item in check(result, result, rules="rules.toml").findings] == [75, 50]


@pytest.mark.parametrize(
    "options", [{"preprocess": "squash"}, {"transform": lambda image: image.resize((224, 224))}]
)
def test_no_red_of_the_border_reaches_the_model(options):
    result = evaluate(model := Table(), objectnet("banana", "chair"), out=False, **STATED, **options)
    assert model.red == 0
    assert result.benchmarks["objectnet"].geometry[0].startswith("cut 2 px from each side, ")


def test_objectnets_wrong_layouts_are_explained(cli):
    data = objectnet("banana", "bananas")
    with pytest.raises(BenchbenchError, match="not a class of objectnet: bananas"):
        evaluate(Table(), data, **STATED)
    with zipfile.ZipFile("objectnet-1.0.zip", "w") as archive:
        archive.writestr("objectnet-1.0/images/banana/1.png", b"")
        archive.filelist[0].flag_bits |= 1
    with pytest.raises(BenchbenchError, match="needs a password"):
        evaluate(Table(), {"objectnet": "objectnet-1.0.zip"}, **STATED)
    shutil.rmtree("root/objectnet-1.0/images/bananas")
    shutil.move("objectnet-1.0.zip", "root")
    assert not evaluate(Table({BANANA: 1}), {"objectnet": "root"}, **STATED).benchmarks["objectnet"].warnings
    assert "may be tuned on it" in cli("data", "list")[1]


def stimuli(*names):
    for number, name in enumerate(names):
        shape = name.partition("-")[0].rstrip("0123456789")
        save(f"cue/{shape}/{name}.png", Image.new("RGB", (224, 224), (0, number, 0)))
    return {"cue-conflict": "cue"}


def test_shape_bias_counts_the_decisions_by_mean_probability():
    data = stimuli("cat1-dog1", "dog1-knife1", "dog2-cat1", "airplane1-cat2", "cat2-knife1", "cat3-cat1")
    # The beagle has the highest logit, but is one of 109 dogs, and the knife is the only one.
    model = Table({TABBY: 9}, {BEAGLE: 9, KNIFE: 6}, {TABBY: 9}, {TABBY: 9}, {AIRLINER: 9}, {TABBY: 9})
    found = evaluate(model, data, out="run", **STATED).benchmarks["cue-conflict"]
    assert found.counts == {"conflicts": 5, "shape": 1, "texture": 3}
    bias, expected = found.metrics["shape_bias"], binomtest(1, 4).proportion_ci(method="wilson")
    assert (bias.value, bias.low, bias.high) == pytest.approx((25, 100 * expected.low, 100 * expected.high))
    assert (found.geometry, found.warnings) == (["as stored at 224 x 224"], [])

    by_shape = Table({TABBY: 9}, {BEAGLE: 19}, {BEAGLE: 19}, {AIRLINER: 9}, {KNIFE: 9}, {TABBY: 9})
    other = evaluate(by_shape, data, out="other", **STATED)
    assert "+55.00" in str(compare("run", other))
    assert [(item.baseline, item.value) for item in check("run", other).findings] == [(80, 25)]


def test_a_model_that_names_neither_cue_has_no_shape_bias_and_passes_no_gate():
    with pytest.raises(BenchbenchError, match="accept='chance'"):
        evaluate(Table({KNIFE: 9}, {KNIFE: 9}), stimuli("cat1-dog1", "dog1-cat1"), out="run", **STATED)
    result = load_result("run")
    assert result.benchmarks["cue-conflict"].metrics == {}
    with pytest.raises(BenchbenchError, match="no more often than chance"):
        check(result, result)
    assert "Cue conflict" in str(compare(result, result))


def test_stimuli_without_their_names_are_refused():
    with pytest.raises(BenchbenchError, match="texture is unknown"):
        evaluate(Table(), stimuli("cat1-dog1", "cat2"), **STATED)


def test_a_head_for_part_of_imagenet_is_refused():
    Path("two.txt").write_text("n01440764\nn02123045")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    with pytest.raises(BenchbenchError, match="needs all the classes of imagenet"):
        evaluate(model, stimuli("cat1-dog1"), head_classes="two.txt", **STATED)


PLUGIN = """
import benchbench

@benchbench.register_benchmark
class Things(benchbench.Benchmark):
    name, border, pooling = "things", 2, {pooling!r}
    class_groups = {{"clock": ["n02708093", "n03196217"], "banana": ["n07753592"]}}
"""


def test_a_plugin_groups_classes_in_the_same_way():
    objectnet("clock", "banana")
    model = Table({ANALOG_CLOCK: 5, BANANA: 4.6}, {BANANA: 1})
    for pooling, top1 in (("max", 100), ("mean", 50)):
        Path("things.py").write_text(PLUGIN.format(pooling=pooling))
        evaluate(model, {"things": "root"}, plugin="things.py", out="run", preprocess="squash", **STATED)
        assert load_result("run").to_dict()["things/top1"] == top1
    assert load_result("run").per_class("things")["top1"].tolist() == [0, 100]
    assert model.red == 0


def test_resnet18_makes_the_expected_decisions(real_data):
    expected = pd.read_csv(real_data / "expected/cue-conflict.csv").set_index("image")["decision"]
    result = evaluate("resnet18.a1_in1k", {"cue-conflict": real_data / "cue-conflict"}, out=False)
    rows, found = result.predictions("cue-conflict"), result.benchmarks["cue-conflict"]
    decisions = np.array(read_manifest("cue-conflict").classes)[rows["prediction"]]
    assert dict(zip(rows["image"], decisions, strict=True)) == expected.to_dict()
    assert found.counts == {"conflicts": 61, "shape": 8, "texture": 36}
    assert found.metrics["shape_bias"].value == pytest.approx(18.18, abs=0.005)
