"""A figure must rest on the inputs that it records, and `check` must not pass on one that is out of date."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from benchbench import BenchbenchError, check, compare, load_result
from benchbench._eval import model_run
from benchbench._results.folder import differing_outputs
from tests.support.networks import ColourReader, Then
from tests.support.own_sets import StrongestChannel, own_set, run_own, tinted
from tests.support.samples import (
    C_NAMES,
    class_folders,
    corruption_folders,
    read_colours,
    save,
    showing,
    val_id,
    values,
)

GOOD = "custom.top1>=90"
WITH_CORRUPTIONS = {"benchmarks": "custom,corruptions", "quick": True}


def test_retention_records_its_clean_rows_and_is_withheld_beside_others():
    first = run_own(own_set(), **WITH_CORRUPTIONS)
    clean, corruptions = first.benchmarks.values()
    assert (corruptions.clean.data_checksum, corruptions.clean.geometry) == (
        clean.data_checksum,
        clean.geometry,
    )

    for other in (own_set("same-names", wrong=2), own_set("other-names", first=50), own_set("fewer", each=3)):
        corruptions = run_own(other).benchmarks["corruptions"]
        assert (corruptions.clean, corruptions.metrics.get("retention")) == (None, None)
        with pytest.raises(BenchbenchError, match=r"no corruptions\.retention.*other images or labels"):
            check("run", require="corruptions.retention>=50")
    grown = run_own(own_set("grown", each=6))
    assert values(grown, "corruptions") == values(first, "corruptions")


def test_figures_are_withheld_beside_clean_rows_of_another_crop():
    model = ColourReader()
    model.pretrained_cfg = {"crop_pct": 0.95, "crop_mode": "center"}
    val = class_folders("val", [1, 2])
    shifted = {"imagenet-c": corruption_folders("c", [1, 2]), "imagenet-r": val}
    on_clean = {"retention", "relative_mce", "imagenet_200_gap"}

    def kept(data, **options):
        result = read_colours(data, model, input_size=8, **options)
        return on_clean & {*values(result, "imagenet-c"), *values(result, "imagenet-r")}

    assert kept({"imagenet": val, **shifted}) == on_clean
    assert kept({"imagenet": val}, preprocess="native") == set()
    assert "preprocess='native'" in load_result("run").benchmarks["imagenet-c"].warnings[0]
    assert kept({"imagenet-r": val}, preprocess="native") == {"imagenet_200_gap"}


def test_a_sample_pairs_retention_without_moving_the_clean_sets_own_figures():
    """The model is wrong on the second half of val, and on one of the four corrupted photographs."""
    for number in range(1, 201):
        save(f"val/{val_id(number, number)}", showing(number + 500 * (number > 100), (8, 8 + number)))
    for name in C_NAMES:
        for severity in range(1, 6):
            for number in (3, 40, 77, 150):
                save(f"c/{name}/{severity}/{val_id(number, number)}", showing(number + 500 * (number > 100)))
    options = {"input_size": 8, "sample": 75}
    alone = read_colours({"imagenet": "val"}, out="alone", **options)
    both = read_colours({"imagenet": "val", "imagenet-c": "c"}, **options)
    assert both.benchmarks["imagenet"] == alone.benchmarks["imagenet"]
    assert len(both.predictions("imagenet")) == 75
    assert (both.benchmarks["imagenet-c"].clean.images, both.benchmarks["imagenet-c"].clean.paired) == (
        4,
        True,
    )
    assert values(both, "imagenet-c")["retention"] == pytest.approx(values(both, "imagenet-c")["top1"] / 0.75)
    assert both.benchmarks["imagenet-c"].warnings == []
    assert check(both, alone, benchmarks="imagenet")
    Path("rules.toml").write_text('[tolerances]\n"imagenet-c.retention" = 1')
    assert check(both, both, rules="rules.toml").findings[-1].images == 4

    later = read_colours({"imagenet": "val"}, input_size=8, sample=1).benchmarks["imagenet-c"]
    assert "retention" not in later.metrics
    assert "sampled photographs" in later.warnings[0]


def broken_image():
    Path("own/c/z.png").write_text("no image")
    run_own()


@pytest.mark.parametrize(
    "failing",
    [
        broken_image,
        lambda: run_own("nowhere"),
        lambda: run_own(model="no-such-model.pt"),
        lambda: run_own(model=StrongestChannel(shift=1)),
        lambda: run_own(batch_size=0),
        lambda: run_own(device="no-such-device"),
    ],
)
def test_check_refuses_after_a_failed_eval_until_one_succeeds(failing):
    before = run_own(own_set()).to_json()
    with pytest.raises(BenchbenchError):
        failing()
    assert Path("run/result.json").read_text() == before
    for options in ({}, {"benchmarks": "custom"}):
        with pytest.raises(BenchbenchError, match="latest eval"):
            check("run", require=GOOD, **options)
    assert any("latest eval" in warning for warning in compare("run").warnings)
    run_own(own_set("sound"))
    assert check("run", require=GOOD)
    assert not Path("run/unfinished.json").exists()


def test_a_mistyped_flag_also_supersedes_the_result(cli):
    run_own(own_set())
    assert cli("check", "run", "--require", GOOD, "--junit=junit.xml")[0] == 0
    assert cli("eval", "model.pt", "--out", "run", "--no-such-flag")[0] == 2
    assert cli("check", "run", "--require", GOOD)[0] == 2
    assert cli("check", "run", "--junit=junit.xml", "--tolerance=much")[0] == 2
    assert 'errors="1"' in Path("junit.xml").read_text()


@pytest.mark.parametrize("flag", ["--batch-size", "--workers", "--fourier-images"])
def test_absurd_sizes_are_refused_by_name(cli, flag):
    code, _, err = cli("eval", "model.pt", flag, 10**10)
    assert (code, f"Bad value for {flag}" in err) == (2, True)


def test_another_benchmarks_success_does_not_vouch_for_a_failed_one():
    run_own(own_set())
    with pytest.raises(BenchbenchError):
        run_own("nowhere")
    run_own(benchmarks="low-pass", low_pass_radii="30")
    assert check("run", require="low-pass.top1>=90", benchmarks="low-pass")
    with pytest.raises(BenchbenchError, match="eval of custom stopped part way"):
        check("run", require=GOOD, benchmarks="low-pass")


def test_strict_does_not_pass_a_figure_that_is_in_doubt(cli):
    own_set()
    for file in sorted(Path("own").glob("*/*"))[1:]:
        file.write_text("no image")
    run_own(skip_unreadable=True)
    assert cli("check", "run", "--require", GOOD)[0] == 0
    code, out, _ = cli("check", "run", "--require", GOOD, "--strict")
    assert (code, "Skipped 11 unreadable images" in out) == (1, True)
    assert not check("run", "run", strict=True)

    stored = json.loads(Path("run/result.json").read_text())
    del stored["benchmarks"]["custom"]["doubts"]
    Path("run/result.json").write_text(json.dumps(stored))
    assert not check("run", require=GOOD, strict=True)


def test_an_inconclusive_check_does_not_end_like_a_pass(cli):
    run_own(own_set(), out="old")
    run_own(model=nn.Sequential(StrongestChannel()))
    code, out, _ = cli("check", "run", "--baseline", "old", "--require", GOOD)
    assert code == 0
    assert out.splitlines()[-1].startswith("Inconclusive")
    assert "pass" not in out.splitlines()[-1]


def test_a_model_that_mixes_images_is_in_doubt_everywhere():
    model = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), StrongestChannel())
    with pytest.raises(BenchbenchError, match=r"another batch.*batch-dependent"):
        run_own(own_set(), model)
    run_own(model=model, accept="batch-dependent")
    for file in ("result.json", "report.md", "report.html"):
        assert "another batch" in Path("run", file).read_text()
    assert "another batch" in compare("run").render("markdown")
    assert check("run", require="custom.top1>=0")
    assert not check("run", require="custom.top1>=0", strict=True)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda logits: nn.functional.pad(logits, (0, 1), value=-1e4),
        lambda logits: nn.functional.pad(logits, (0, 900), value=torch.finfo(torch.float32).min),
        lambda logits: torch.cat([logits, logits.repeat(1, 9) - 1e4], 1),
        lambda logits: nn.functional.pad(logits, (0, 1), value=-torch.inf),
        lambda logits: logits + 1e4,
        lambda logits: logits / 1e4,
    ],
)
def test_no_mask_offset_or_scale_hides_a_change_or_makes_rounding_one(disguise):
    logits = torch.tensor([[3.0, 1.0, -2.0], [0.5, 4.0, 1.0]])
    changed, rounded = logits + torch.tensor([[0], [1.0]]) * logits.roll(1, 1), logits * (1 + 1e-6)
    assert differing_outputs(disguise(changed), disguise(logits), 1e-3).tolist() == [False, True]
    assert not differing_outputs(disguise(rounded), disguise(logits), 1e-3).any()


def test_a_changed_model_with_a_masked_class_gets_new_rows():
    own_set()
    Path("four.txt").write_text("a\nb\nc\nretired")
    for shift, top1 in ((0, 100), (1, 0)):
        model = Then(StrongestChannel(shift), lambda logits: nn.functional.pad(logits, (0, 1), value=-1e4))
        assert values(run_own(model=model, classes="four.txt", overwrite=True), "custom")["top1"] == top1


class History:
    """Random commands on one run folder, beside what each benchmark's figures should rest on."""

    REQUESTS = ({}, {"benchmarks": "low-pass", "low_pass_radii": "9,30"}, WITH_CORRUPTIONS, {"sample": 5})

    def __init__(self, seed, monkeypatch):
        self.random, self.monkeypatch = random.Random(seed), monkeypatch
        self.shift, self.versions, self.fresh = 0, 0, {}
        self.inputs = {}
        """By benchmark: the model, the data's version and the request of the eval that last finished it."""
        self.superseded = set()
        shutil.copytree(own_set(each=3, wrong=1), "data-0")

    def change_data(self):
        name = self.random.choice("abc")
        path = Path(f"own/{name}/{self.random.randrange(1, 5)}.png")
        self.versions += 1
        if path.exists() and self.random.random() < 0.3:
            path.unlink()
        else:
            save(path, tinted(self.random.randrange(3), 100 + self.versions))
        shutil.copytree("own", f"data-{self.versions}")

    def change_model(self):
        self.shift = (self.shift + 1) % 3

    def eval(self):
        request, overwrite = self.random.randrange(len(self.REQUESTS)), self.random.random() < 0.7
        names = self.REQUESTS[request].get("benchmarks", "custom").split(",")
        stop = self.random.choice([None, None, None, "listing", "rows", "result"])
        finished, result_after = [], model_run.ModelRun.result_after

        def interrupt(*_):
            raise KeyboardInterrupt

        def scoring(run, benchmark):
            if stop == "result" and benchmark.name == names[-1]:
                interrupt()
            result = result_after(run, benchmark)
            finished.append(benchmark.name)
            return result

        with self.monkeypatch.context() as patch:
            patch.setattr(model_run.ModelRun, "result_after", scoring)
            if stop == "rows":
                patch.setattr("benchbench._eval.job.BenchmarkJob.commit", interrupt)
            try:
                folder, model = "nowhere" if stop == "listing" else "own", StrongestChannel(self.shift)
                result = run_own(folder, model, overwrite=overwrite, **self.REQUESTS[request])
            except (BenchbenchError, KeyboardInterrupt):
                result = None
        self.superseded = (self.superseded | set(names)) - set(finished)
        self.inputs |= dict.fromkeys(finished, (self.shift, self.versions, request))
        if result:
            self.assert_as_fresh(result, set(result.benchmarks) - self.superseded)

    def assert_as_fresh(self, result, names):
        for name in names:
            shift, version, request = key = self.inputs[name]
            if key not in self.fresh:
                options = {"out": f"fresh-{len(self.fresh)}", **self.REQUESTS[request]}
                self.fresh[key] = run_own(f"data-{version}", StrongestChannel(shift), **options)
            ours, fresh = result.benchmarks[name], self.fresh[key].benchmarks[name]
            assert ours.data_checksum == fresh.data_checksum
            assert fresh.metrics.keys() - ours.metrics.keys() <= {"retention"}
            for metric, figure in ours.metrics.items():
                assert figure.value == pytest.approx(fresh.metrics[metric].value, abs=1e-4), (name, metric)
            if ours.clean:
                assert ours.clean.data_checksum == result.benchmarks["custom"].data_checksum

    def check(self):
        for name in self.inputs:
            try:
                assert check("run", require=f"{name}.top1>=0", benchmarks=name)
            except BenchbenchError:
                continue
            assert name not in self.superseded
            self.assert_as_fresh(load_result("run"), [name])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_commands_gives_the_figures_of_a_fresh_folder(seed, monkeypatch):
    history = History(seed, monkeypatch)
    for _ in range(25):
        history.random.choices([history.eval, history.change_data, history.change_model], [6, 3, 1])[0]()
        history.check()
    assert len(history.fresh) > 1


def test_strict_check_refuses_figures_computed_from_a_clean_set_that_was_replaced():
    run_own(own_set("first", each=1), benchmarks="corruptions", sample=75)
    assert check("run", require="corruptions.top1>=5", strict=True)
    run_own(own_set("second", first=50))
    verdict = check("run", require="corruptions.top1>=5", strict=True)
    assert not verdict
    assert "of other images or labels" in verdict.findings[0].message
