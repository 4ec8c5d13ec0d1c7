"""What users have stored opens whole in every later release. Never rewrite the files in stored/."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from benchbench import BenchbenchError, check, evaluate, load_result
from benchbench._metrics.result import json_schema
from tests.support.paths import REPOSITORY, STORED
from tests.support.samples import val_id


def evaluate_stored_model(out):
    """On PPM files, whose bytes no library version can change."""
    for folder in ("val", "c/fog/1"):
        for label in (0, 30):
            path = Path(folder, val_id(label, label))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"P6 224 224 255\n" + bytes([label, 200, 90]) * 224 * 224)
    return evaluate(f"{STORED}/network.py:build", {"imagenet": "val", "imagenet-c": "c"}, out=out)


def test_a_format_1_result_opens_whole():
    result = load_result(STORED / "format-1")
    # Reading gives each stored sentence a kind, says why a later metric is absent, and changes nothing else.
    added = {"model": {"notices"}, "benchmarks": {"__all__": {"notices", "withheld"}}}
    assert [
        notice.text for notice in result.model.notices if notice.kind == "assumption"
    ] == result.model.assumptions
    assert result.model_dump(mode="json", exclude_none=True, exclude=added) == json.loads(
        (STORED / "format-1/result.json").read_text()
    )
    assert result.predictions("imagenet-c")["image"].tolist() == [val_id(0, 0), val_id(30, 30)]


@pytest.mark.parametrize(("strays", "kind"), [(1, "note"), (9, "left-out")])
def test_an_earlier_doubt_gets_todays_kind_and_verdict(strays, kind):
    file = Path(shutil.copytree(STORED / "baseline-1/baseline", "old"), "result.json")
    text = file.read_text().replace('"count": 1,', f'"count": {strays},')
    if strays > 1:
        text = text.replace("1 file (a/stray.xyz)", f"{strays} files (a/stray.xyz and {strays - 1} more)")
    file.write_text(text)
    stored = load_result("old").benchmarks["custom"]
    kinds = {notice.text: notice.kind for notice in stored.notices}
    assert [kinds[text] for text in stored.doubts] == ["note", "note", kind, "note"]
    assert bool(check("old", require="custom.top1>=2")) == (kind == "note")


def test_a_format_1_run_resumes_without_a_forward_pass(capsys):
    result = evaluate_stored_model(shutil.copytree(STORED / "format-1", "run"))
    assert capsys.readouterr().err.count(": 2 stored rows reused") == 2
    pd.testing.assert_frame_equal(
        result.predictions("imagenet"), load_result(STORED / "format-1").predictions("imagenet")
    )


def test_rows_of_a_later_format_are_refused_and_kept():
    file = Path(shutil.copytree(STORED / "format-1", "run"), "predictions/imagenet.parquet")
    pq.write_table(pq.read_table(file).replace_schema_metadata({"benchbench": '{"format": 2}'}), file)
    before = file.read_bytes()
    with pytest.raises(BenchbenchError, match="Upgrade benchbench"):
        evaluate_stored_model("run")
    assert file.read_bytes() == before


def test_the_published_schema_is_current():
    assert json.loads((REPOSITORY / "docs/result.schema.json").read_text()) == json_schema()
