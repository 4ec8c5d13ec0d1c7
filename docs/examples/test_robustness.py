"""A robustness gate as a test. The pack comes from `benchbench data pack imagenet-c=PATH --quick`."""

import benchbench


def test_the_checkpoint_is_robust(tmp_path):
    run = benchbench.evaluate("model.pt", data={"imagenet-c": "imagenet-c.parquet"}, out=tmp_path / "run")
    verdict = benchbench.check(run, baseline="baseline", require="imagenet-c.mce<=70")
    assert verdict, verdict
