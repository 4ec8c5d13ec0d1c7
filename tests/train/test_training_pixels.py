"""Training decodes an own set as `eval` does, and a resumed run keeps its pixels."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchbench import evaluate
from tests.support.samples import save
from tests.support.trainings import assert_same_state, colour_set, command, logged, stored


def rewritten(folder, change, **options):
    for file in Path("data").rglob("*.png"):
        save(Path(folder, file.relative_to("data")), change(Image.open(file)), **options)


def sideways():
    colour_set()
    (exif := Image.Exif())[274] = 6
    rewritten("sideways", lambda image: image.transpose(Image.Transpose.ROTATE_90), exif=exif)


def test_photographs_are_trained_on_upright(cli):
    sideways()
    for data in ("data", "sideways"):
        assert cli(*command("cifar10-plain", data=data, out=f"{data}-run"))[0] == 0
    assert_same_state("data-run", "sideways-run")
    assert logged("data-run") == logged("sideways-run")


def test_a_checkpoint_that_records_no_exif_rule_goes_on_ignoring_it(cli):
    sideways()
    ignoring = {"data": "sideways", "flags": ["--exif=ignore"]}
    cli(*command("cifar10-plain", out="whole", **ignoring))
    cli(*command("cifar10-plain", "max_steps=3", **ignoring))
    content = stored()
    content["card"] = json.dumps(
        {key: value for key, value in json.loads(content["card"]).items() if key != "exif"}
    )
    torch.save(content, "out/last.pt")
    assert (
        "trained with --exif ignore"
        in cli(*command("cifar10-plain", data="sideways", flags=["--exif=apply"]))[2]
    )
    assert cli(*command("cifar10-plain", data="sideways"))[0] == 0
    assert_same_state("out", "whole")


def test_12_bit_files_need_their_depth(cli):
    colour_set()
    rewritten("grey", lambda image: image.convert("L"))
    rewritten(
        "deep",
        lambda image: Image.fromarray((np.array(image.convert("L")) / 255 * 4095).round().astype("u2")),
    )
    code, _, errors = cli(*command("cifar10-plain", data="deep"))
    assert (code, "--bit-depth 12" in errors) == (2, True)
    cli(*command("cifar10-plain", data="deep", flags=["--bit-depth=12"]))
    cli(*command("cifar10-plain", data="grey", out="grey-run"))
    assert_same_state("out", "grey-run")


def test_a_model_that_trained_on_whole_squares_is_scored_on_them(cli):
    colour_set()
    rewritten("wide", lambda image: image.resize((100, 80)))
    assert cli(*command("cifar10-plain", "model.size=72", "max_steps=1", data="wide"))[0] == 0
    result = evaluate("out/last.pt", {"custom": "wide/val"}, out=False, workers=0)
    assert result.benchmarks["custom"].preprocess == "crop:1"
