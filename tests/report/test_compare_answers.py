import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import cohen_kappa_score
from torch import nn

from benchbench import BenchbenchError, check, compare, evaluate, load_result
from tests.support.changed_answers import AFTER, BEFORE, ITEMS, OWN, run_of
from tests.support.made_runs import chances, made_run
from tests.support.own_sets import tinted

GOLDEN = Path(__file__).parents[1] / "golden"


def answers(*runs, **options):
    return json.loads(compare(*runs, **options).render("json"))["answers"]


def by_pandas(first, second, name):
    keys = ["image", "corruption", "severity", "u", "v", "radius", "eps"]
    ours, theirs = (run.predictions(name).astype(dict.fromkeys(keys, str)) for run in (first, second))
    rows = ours.merge(theirs, on=keys)
    before, after = rows["prediction_x"] == rows["label_x"], rows["prediction_y"] == rows["label_x"]
    return {
        "paired_answers": len(rows),
        "changed_answers": (rows["prediction_x"] != rows["prediction_y"]).sum(),
        "agreement": 100 * (rows["prediction_x"] == rows["prediction_y"]).mean(),
        "negative_flips": 100 * (before & ~after).mean(),
        "error_consistency": 100 * cohen_kappa_score(before, after),
    }


def assert_as_pandas(record, *runs):
    expected = by_pandas(*runs, record["benchmark"])
    assert {key: record[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_every_format_shows_the_answers_that_changed(cli):
    runs = run_of(BEFORE, "fp32"), run_of(AFTER, "int8")
    texts = [compare(*runs).render(format) for format in ("table", "markdown", "html", "latex")]
    for text in (*texts, cli("compare", "fp32", "int8")[1]):
        assert all(words in text for words in ("12 of 400", "97.00", "1.00", "93.75", "94.83"))
    lines = pd.read_csv(io.StringIO(compare(*runs).render("csv"))).dropna(subset="agreement")
    [line], [record] = lines.to_dict("records"), answers(*runs)
    assert (line["run"], line["metric"], line["difference"]) == ("int8", "top1", 0)
    assert (record["against"], record["right_to_wrong"], record["wrong_to_right"]) == ("fp32", 4, 4)
    for found in (line, record):
        assert_as_pandas(found, *runs)
    assert "12 of 400" in cli("compare", "fp32", "int8", run_of(BEFORE * 2, "other").path)[1]


def test_they_are_columns_of_a_papers_table():
    runs = run_of(BEFORE, "fp32"), run_of(AFTER, "int8")
    columns = ["custom.agreement", "custom.negative_flips", "custom.error_consistency"]
    table = pd.read_csv(io.StringIO(compare(*runs, columns=iter(columns)).render("csv")))
    assert table[columns].fillna(-1).to_numpy().tolist() == [[-1, -1, -1], [97, 1, 93.75]]
    assert "against those of fp32" in compare(*runs, columns=columns).render("latex")
    with pytest.raises(BenchbenchError, match="a figure of two runs"):
        compare("int8", columns=columns)


def test_a_sample_is_held_against_the_rows_that_it_shares():
    runs = run_of(BEFORE, "fp32"), run_of(AFTER, "int8", sample=150)
    [record] = answers(*runs)
    assert (record["shared_rows_only"], record["paired_answers"]) == (True, 150)
    assert_as_pandas(record, *runs)


def test_stored_runs_of_every_computed_benchmark_have_them():
    runs = [load_result(GOLDEN / name) for name in ("computed", "computed_second")]
    records = {record["benchmark"]: record for record in answers(*runs)}
    assert records.keys() == runs[0].benchmarks.keys()
    for name in ("custom", "fourier", "low-pass", "pgd"):
        assert_as_pandas(records[name], *runs)
    assert records["corruptions"]["paired_answers"] == 12 * 75  # The four extra corruptions are left out.
    assert "Under an attack" in str(compare(*runs))


def test_images_without_a_right_answer_have_only_agreement():
    old, new = (made_run(f"run{right}", {"imagenet-o": np.arange(40) < right}) for right in (30, 20))
    [record] = answers(old, new)
    assert (record["agreement"], record["negative_flips"], record["right_to_wrong"]) == (75, None, None)


def test_copies_of_an_image_do_not_narrow_the_interval():
    once, twice = (
        answers(
            run_of(BEFORE, f"fp32-{n}", ITEMS * n, accept="copies"),
            run_of(AFTER, f"int8-{n}", ITEMS * n, accept="copies"),
        )[0]
        for n in (1, 2)
    )
    assert (twice["changed_answers"], twice["agreement_low"]) == (24, pytest.approx(once["agreement_low"]))


def test_groups_have_none_and_say_so():
    for seed in range(4):
        made_run(f"{'ab'[seed // 2]}{seed}", {"imagenet": chances(seed, 0.8, 60, 1)})
    groups = {"a": "a*", "b": "b*"}
    assert answers(group=groups) == []
    assert "a group has none" in " ".join(compare(group=groups).render(details=False).split())
    with pytest.raises(BenchbenchError, match="a group has none"):
        compare(group=groups, columns="imagenet.agreement")
    assert [record["run"] for record in answers("a0", "a1", group={"b": "b*"})] == ["a1"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
def test_a_dynamically_quantised_copy_shows_the_answers_that_it_changed():
    torch.manual_seed(0)
    items = [(tinted(number % 3, number), number % 3) for number in range(400)]
    pixels = torch.tensor(np.stack([image for image, _ in items])).permute(0, 3, 1, 2) / 255
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3)).eval()
    with torch.no_grad():
        # A weak sense of colour among much noise leaves some images near a tie.
        weights = 0.03 * torch.randn(3, 3, 1024)
        weights += 3e-4 * torch.eye(3)[..., None] - weights.mean(2, keepdim=True)
        model[1].weight.copy_(weights.flatten(1))
        model[1].bias.zero_()
    copy = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    runs = [evaluate(net, items, out=out, batch_size=400, **OWN) for net, out in ((model, "a"), (copy, "b"))]
    changed = int((model(pixels).argmax(1) != copy(pixels).argmax(1)).sum())
    assert changed > 0
    assert answers(*runs)[0]["changed_answers"] == changed
    verdict = check(*runs[::-1], require=["custom.agreement>=100"])
    assert (verdict.passed, f"{changed} of 400 answers changed" in str(verdict)) == (False, True)
