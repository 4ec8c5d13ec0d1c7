"""--group-by from each kind of table, through eval, check, gate, compare and baselines."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from benchbench import BenchbenchError, check, evaluate, gate, load_result
from benchbench._data.groups import _tidied
from tests.data.notices import doubts, notes
from tests.support.containers import as_dataset, as_folder, as_parquet, as_tar, as_zip, encoded, index_of
from tests.support.own_sets import CLASSES, STATED, StrongestChannel, run_own, tinted

# Each class has 8 images by day and 4 by night. The model is wrong on 3 of b's by night, and 1 of a's by day.
LABELS = [name for name in CLASSES for _ in range(12)]
LIGHT = (["day"] * 8 + ["night"] * 4) * 3
WRONG = {0, 20, 21, 22}
NAMES = [f"{number}.png" for number in range(36)]
FILES = {name: encoded(tinted((at // 12 + (at in WRONG)) % 3, at)) for at, name in enumerate(NAMES)}
IN_FOLDERS = {f"{label}/{name}": FILES[name] for label, name in zip(LABELS, NAMES, strict=True)}
EXPECTED = [
    *(["a", "light=day", 8, 87.5], ["a", "light=night", 4, 100], ["b", "light=day", 8, 100]),
    *(["b", "light=night", 4, 25], ["c", "light=day", 8, 100], ["c", "light=night", 4, 100]),
]
SETTINGS = {"quiet": True, "workers": 0, **STATED}


def csv(sep=",", **columns):
    return pd.DataFrame({"file_name": NAMES, **columns}).to_csv(index=False, sep=sep).encode()


def given(files, **columns):
    Path("table.csv").write_bytes(csv(**columns))
    return as_folder("set", files), {"labels": "table.csv"}


def folder(name="set", **columns):
    return as_folder(name, IN_FOLDERS | {"metadata.csv": csv(label=LABELS, **{"light": LIGHT} | columns)})


def saved(**columns):
    as_dataset(IN_FOLDERS, **columns).save_to_disk("set")
    return "set", {}


def groups_of(result, name="custom"):
    return result.per_group(name)[["class", "group", "images", "top1"]].to_numpy().tolist()


CONTAINERS = {
    "given": lambda **columns: given(FILES, label=LABELS, **columns),
    "given with unnamed labels": lambda **columns: given(FILES, kind=LABELS, **columns),
    "given without labels": lambda **columns: given(IN_FOLDERS, **columns),
    "found": lambda **columns: (
        as_zip("set", FILES | {"metadata.csv": csv(";", label=LABELS, **columns)}),
        {},
    ),
    "found without labels": lambda **columns: (
        as_folder("set", IN_FOLDERS | {"metadata.csv": csv(**columns)}),
        {},
    ),
    "parquet": lambda **columns: (as_parquet("set.parquet", FILES, LABELS, **columns), {}),
    "arrow": saved,
    "dataset": lambda **columns: (as_dataset(IN_FOLDERS, **columns).class_encode_column("Light"), {}),
    "transformed": lambda **columns: (
        as_dataset(IN_FOLDERS, **columns).with_transform(lambda batch: batch),
        {},
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_table_gives_the_same_groups(container):
    path, options = CONTAINERS[container](Light=["Day", *LIGHT[1:]])
    result = run_own(path, group_by="light", out=False, **options)
    assert groups_of(result) == EXPECTED
    assert (result.to_dict()["custom/worst_group"], result.benchmarks["custom"].warnings) == (25, [])


def test_several_columns_are_crossed():
    result = run_own(folder(site=[1.0, 2.0] * 18), group_by="light,site")
    rows = pd.DataFrame({"class": LABELS, "light": LIGHT, "site": [1, 2] * 18})
    top1 = rows.assign(top1=[100 * (at not in WRONG) for at in range(36)]).groupby(list(rows)).top1.mean()
    assert result.per_group("custom").top1.tolist() == top1.tolist()
    assert result.predictions("custom").group[0] == "light=day, site=1"


def test_grouping_a_finished_run_reuses_its_rows(without_recheck, caplog):
    path, probes, model = folder(), StrongestChannel(), StrongestChannel()
    plain = run_own(path)
    with pytest.raises(BenchbenchError, match="group_by="):
        plain.per_group("custom")
    run_own(path, probes)
    assert groups_of(run_own(path, model, group_by="light")) == groups_of(load_result("run")) == EXPECTED
    assert model.images == probes.images
    for report in ("run/report.md", "run/report.html"):
        assert "b, light=night" in Path(report).read_text(encoding="utf-8")
    assert run_own(path).to_json() == plain.to_json()
    assert "no longer has groups" in caplog.text


def test_perturbations_and_shifts_have_groups_too(cli, caplog):
    def swap(image, severity):
        return image.roll(1, 0) if severity > 3 else image

    path = folder()
    assert cli("data", "corrupt", path, "--out", "c", "--corruptions", "contrast", "--severities", 1)[0] == 0
    shifts = {"far": folder("far", light=LIGHT[::-1]), "bare": as_folder("bare", IN_FOLDERS), "made": "c"}
    result = run_own(path, group_by="light", perturbations={"swap": swap}, shifts=shifts, accept="copies")
    rows = result.predictions("swap")
    light = [LIGHT[int(Path(image).stem)] for image in rows.image]
    expected = 100 * (rows.label == rows.prediction).groupby([rows.label, pd.Series(light)]).mean()
    assert result.per_group("swap").top1.tolist() == pytest.approx(expected.tolist())
    assert result.to_dict()["swap/worst_group"] == pytest.approx(expected.min())
    assert ["b", "light=day", 8, 62.5] in groups_of(result, "far")
    assert groups_of(result, "made") == EXPECTED
    assert "bare/worst_group" not in result.to_dict()
    assert "bare: It has no groups" in caplog.text


def test_an_image_without_a_value_is_a_doubt():
    path = folder(light=["", *LIGHT[1:]])
    with pytest.raises(BenchbenchError, match=r"no light for 1 image \(a/0.png\)"):
        run_own(path, group_by="light")
    assert ["a", "light=(blank)", 1, 0] in groups_of(run_own(path, group_by="light", accept="labels"))


@pytest.mark.parametrize(
    ("column", "message"),
    [("patient", "finds 36 values"), ("lihgt", "column lihgt"), ("light,other", "columns light and other")],
)
def test_what_is_no_grouping_is_refused(column, message):
    with pytest.raises(BenchbenchError, match=message):
        index_of(folder(patient=range(36)), group_by=column)


class Forgetful(StrongestChannel):
    """Gives some images the next class, or the one before."""

    def __init__(self, turns):
        super().__init__()
        pixels = [np.asarray(tinted((at // 12 + (at in WRONG)) % 3, at)) for at in turns]
        self.register_buffer("sums", torch.tensor([float(item.sum()) for item in pixels]))
        self.turns = list(turns.values())

    def forward(self, pixels):
        logits, sums = super().forward(pixels), (255 * pixels).round().sum((1, 2, 3))
        for known, turn in zip(self.sums, self.turns, strict=True):
            logits = torch.where((sums == known)[:, None], logits.roll(turn, 1), logits)
        return logits


def test_a_loss_in_the_worst_group_alone_does_not_pass(cli):
    path = folder()
    before = run_own(path, group_by="light", out="before")
    after = run_own(path, Forgetful({0: -1, 23: 1}), group_by="light", out="after")
    assert (after.to_dict()["custom/top1"], after.to_dict()["custom/worst_group"]) == (
        before.to_dict()["custom/top1"],
        0,
    )
    assert cli("baseline", "before", "--out", "base")[0] == 0
    for verdict in (
        check(after, "base"),
        gate(Forgetful({0: -1, 23: 1}), "base", {"custom": path}, **SETTINGS),
    ):
        assert not verdict
        assert [item.rule for item in verdict.findings if not item.tolerated] == [
            "custom.worst_group loses at most 0.5"
        ]
    assert check(before, "base")
    assert gate(StrongestChannel(), "base", {"custom": path}, **SETTINGS)
    assert check(before, require="custom.worst_group>=25")
    assert not check(before, require="custom.worst_group>=60")
    assert not gate(
        StrongestChannel(), "base", {"custom": path}, require="custom.worst_group>=60", **SETTINGS
    )
    code, out, _ = cli("compare", "before", "after")
    assert code == 0
    assert "-25.00" in out
    assert "groups is class b with light=night (4 images)" in Path("after/report.md").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize("other", [None, "site", "moved"])
def test_runs_with_other_groups_do_not_pair(other):
    before = run_own(folder(site=[1, 2] * 18), group_by="light", out="before")
    if other == "moved":
        other, _ = "light", folder(light=LIGHT[::-1])
    after = run_own("set", group_by=other)
    for sides in ((before, after), (after, before)):
        with pytest.raises(BenchbenchError, match="differ in how the images were grouped"):
            check(*sides)


def test_a_sample_that_lacks_a_group_gives_no_worst_group():
    whole = run_own(folder(), group_by="light", out="whole")
    sample = run_own("set", group_by="light", sample=5)
    assert "custom/worst_group" not in sample.to_dict()
    for rules in ({"baseline": whole, "tolerance": 100}, {"require": "custom.worst_group>=10"}):
        with pytest.raises(BenchbenchError, match="which may be the worst"):
            check(sample, **rules)


def test_a_pack_keeps_its_groups(cli):
    assert (
        cli("data", "pack", f"custom={folder()}", "--quick", "--group-by", "light", "--out", "p.parquet")[0]
        == 0
    )
    assert groups_of(run_own("p.parquet", group_by="light")) == EXPECTED
    assert index_of("p.parquet").grouping is None
    with pytest.raises(BenchbenchError, match="A pack has only"):
        index_of("p.parquet", group_by="site")


class TwoChannels(StrongestChannel):
    def forward(self, pixels):
        return super().forward(pixels)[:, :2]


def two_by_two(training):
    """Yield each image's number, label, attribute, split and bytes. The groups score 100, 80, 60 and 90."""
    number = 0
    for group, right in enumerate((10, 8, 6, 9)):
        for place, split in enumerate([2] * 10 + [1] + [0] * training[group]):
            number += 1
            content = encoded(tinted((group // 2 + (place >= right)) % 2, number)) if place < 12 else None
            yield number, group // 2, group % 2, split, content


def waterbirds(training=(1, 1, 1, 1)):
    lines, files = ["img_id,img_filename,y,split,place,place_filename"], {}
    for number, y, place, split, content in two_by_two(training):
        species = [["012.Yellow_headed_Blackbird", "200.Common_Yellowthroat"], ["001.Albatross", "002.Tern"]]
        name = f"{species[y][number % 2]}/Bird_{number:04d}_18.jpg"
        lines.append(f"{number},{name},{y},{split},{place},/o/ocean/{number % 7:08d}.jpg")
        files |= {name: content} if content else {}
    return as_folder("waterbirds", files | {"metadata.csv": "\n".join(lines).encode()})


def test_waterbirds_needs_no_other_option():
    result = evaluate(
        TwoChannels(), {"custom": waterbirds((3498, 184, 56, 1057))}, group_by="place", **SETTINGS
    )
    found = result.per_group("custom")
    assert found.top1.tolist() == [100, 80, 60, 90]
    assert found.training_images.tolist() == [3498, 184, 56, 1057]
    figures = result.to_dict()
    assert (figures["custom/top1"], figures["custom/worst_group"]) == (82.5, 60)
    assert figures["custom/weighted_top1"] == pytest.approx((349800 + 184 * 80 + 56 * 60 + 1057 * 90) / 4795)
    Path("rules.toml").write_text('tolerances = { "custom.weighted_top1" = 0 }')
    assert check(result, result, rules="rules.toml").findings[-1].value == figures["custom/weighted_top1"]
    said = " ".join(notice.text for notice in result.benchmarks["custom"].notices)
    assert "column y, not the folders" in said
    assert "Read the split 2=test" in said


@pytest.mark.parametrize(
    ("options", "images"),
    [
        *(({"split": split}, 4) for split in ("val", 1, "train")),
        *(({"split": split}, 40) for split in (None, "test", 2)),
        ({"classes": ["landbird", "waterbird"]}, 40),
        ({"labels": "waterbirds/metadata.csv", "label_column": "y"}, 40),
    ],
)
def test_waterbirds_splits_go_by_name_or_number(options, images):
    found = index_of(waterbirds(), **options)
    assert (len(found), len(found.benchmark.class_map.labels), doubts(found)) == (images, 2, [])


def test_waterbirds_archive_is_read_as_it_is():
    files = {path.as_posix(): path.read_bytes() for path in waterbirds().rglob("*.*") if path.is_file()}
    packed = index_of(as_tar("birds.tar.gz", files, "gz"), group_by="place")
    assert (len(packed), packed.grouping) == (40, index_of("waterbirds", group_by="place").grouping)


def test_three_folds_are_not_taken_for_train_val_and_test():
    with pytest.raises(BenchbenchError, match="splits 0, 1, 2"):
        index_of(folder(split=[0, 1, 2] * 12))


def test_a_coordinate_is_no_label():
    path = as_folder("set", IN_FOLDERS | {"metadata.csv": csv(x=range(36), y=[0, 1] * 18, split="test")})
    assert (sorted(index_of(path).ids), notes(index_of(path))) == (sorted(IN_FOLDERS), [])


def test_celebas_two_tables():
    attributes, splits, files = ["image_id,Bald,Blond_Hair,Male"], ["image_id,partition"], {}
    for number, blond, male, split, content in two_by_two((5, 3, 1, 1)):
        attributes.append(f"{number:06d}.jpg,-1,{2 * blond - 1},{2 * male - 1}")
        splits.append(f"{number:06d}.jpg,{split}")
        files |= {f"img_align_celeba/{number:06d}.jpg": content} if content else {}
    tables = {"list_attr_celeba.csv": attributes, "list_eval_partition.csv": splits}
    as_folder("celeba", files | {name: "\n".join(lines).encode() for name, lines in tables.items()})
    options = {"labels": "celeba/list_attr_celeba.csv", "label_column": "Blond_Hair", "group_by": "Male"}
    result = evaluate(TwoChannels(), {"custom": "celeba/img_align_celeba"}, **options, **SETTINGS)
    assert ["1", "Male=-1", 10, 60] in groups_of(result)
    assert result.to_dict()["custom/weighted_top1"] == pytest.approx(89)


def test_a_value_is_one_group_however_it_is_typed():
    typed = ["old", "old", "Old", "old.", "\uff4f\uff4c\uff44", "older"]
    assert {value for (value,) in _tidied((cell,) for cell in typed).values()} == {"old", "older"}
