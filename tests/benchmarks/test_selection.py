import tarfile
from pathlib import Path

import pytest
from PIL import Image

from benchbench import BenchbenchError, check, evaluate, load_result
from tests.support.networks import ColourReader
from tests.support.own_sets import own_set, run_own
from tests.support.samples import UNNORMALISED, save


def imagenet_c(*corruptions):
    """Class 1 has four images, of which as many are wrong as the severity says, less one."""
    for corruption in corruptions:
        for severity in range(1, 6):
            for number in range(4):
                image = Image.new("RGB", (224, 224), (0, 1 + (number < severity - 1), number))
                save(f"c/{corruption}/{severity}/n01443537/{number}.png", image)


def run(data="c", **options):
    return evaluate(ColourReader(), {"imagenet-c": data}, channels="rgb", **UNNORMALISED, **options)


@pytest.mark.parametrize("packed", [False, True])
def test_a_chosen_part_of_a_released_set_is_complete_and_has_no_mce(packed):
    imagenet_c("fog", "snow", "saturate")
    with tarfile.open("c.tar.gz", "w:gz") as archive:
        archive.add("c")
    run("c.tar.gz" if packed else "c", corruptions="Fog,saturate", severities=[3, 1], out="run")
    result = load_result("run").benchmarks["imagenet-c"]
    assert [(item.corruption, item.severity) for item in result.conditions] == [
        (name, level) for name in ("fog", "saturate") for level in (1, 3)
    ]
    assert (result.metrics["top1"].value, result.missing, result.groups) == (75, [], {})
    assert not [key for key in result.metrics if "mce" in key]
    assert result.corruptions["fog"].ce is None
    verdict = check("run", "run", require="imagenet-c.fog.error<=25")
    assert verdict
    assert "only fog, saturate at severities 1, 3" in str(verdict)
    assert "mCE" not in Path("run/report.md").read_text()
    with pytest.raises(BenchbenchError, match="covers only fog"):
        check("run", require="imagenet-c.mce<=55")


def test_a_chosen_condition_that_the_data_lacks_makes_the_run_incomplete():
    imagenet_c("fog")
    assert run(corruptions="fog,snow").benchmarks["imagenet-c"].coverage == "incomplete"
    with pytest.raises(BenchbenchError, match="no images of snow"):
        run(corruptions="snow")


def test_runs_of_different_choices_are_not_compared():
    imagenet_c("fog")
    mild, harsh = (run(corruptions="fog", severities=level, out=f"run{level}") for level in (1, 5))
    with pytest.raises(BenchbenchError, match=r"chosen severities \(5 against 1\)"):
        check(mild, harsh)


def test_generated_corruptions_give_the_same_rows_in_any_choice():
    own_set()
    options = {"benchmarks": "corruptions", "corruptions": "gaussian_noise,fog"}
    wider = run_own(out="wider", severities="1,3", **options).predictions("corruptions")
    result = run_own(severities=3, **options)
    assert len(wider) == 12 * 4
    assert result.predictions("corruptions")["loss"].tolist() == pytest.approx(
        wider.query("severity == 3")["loss"].tolist(), rel=1e-5
    )
    assert result.benchmarks["corruptions"].coverage == "full"
    assert "retention" in result.benchmarks["corruptions"].metrics
    sampled = run_own(sample=14, out="sampled", severities="1,3", **options).benchmarks["corruptions"]
    assert sorted(item.images for item in sampled.conditions) == [3, 3, 4, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corruptions": "fgo,fog"}, "no corruption 'fgo'"),
        ({"severities": 6}, "no severity 6"),
        ({"severities": "high"}, "Bad value for severities"),
        ({"corruptions": []}, "Bad value for corruptions"),
        ({"corruptions": "fog", "benchmarks": None}, "name corruptions in benchmarks="),
        ({"corruptions": "fog", "reference": "other"}, "is for mCE"),
    ],
)
def test_a_bad_choice_is_explained(options, message):
    own_set()
    with pytest.raises(BenchbenchError, match=message):
        run_own(**{"benchmarks": "corruptions", **options})
