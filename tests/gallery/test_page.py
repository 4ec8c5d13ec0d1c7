"""What a gallery chooses and says, how large it is, and when a run folder has one."""

import json
from collections import Counter
from pathlib import Path

import pytest

from benchbench import BenchbenchError, load_result
from tests.support.browser import CHROMIUM, chromium
from tests.support.galleries import Gallery, Recorder, answer_of, image_of, photos, recorded_run
from tests.support.own_sets import StrongestChannel, own_set, run_own

OWN = ("gallery", "run", "--out", "page.html", "--data", "custom=own")
CORRUPTED = {"benchmarks": "corruptions", "corruptions": "fog,contrast", "severities": "1,5"}
MARKUP = ['"><img src=x onerror=alert(1)>', "<script>document.title=1<!--", "it's {{ 7*7 }} &amp;"]


def wrong_rows(run, name):
    rows = load_result(run).predictions(name)
    return rows[rows["label"] != rows["prediction"]]


def key_of(card):
    return image_of(card), card.get("data-condition"), int(card.get("data-severity"))


def keys(rows):
    return set(zip(rows["image"], rows["corruption"], rows["severity"], strict=True))


def test_it_counts_the_failures_and_names_label_and_prediction(cli):
    run_own(own_set(wrong=1))
    code, printed, _ = cli(*OWN)
    page = Gallery()
    assert (code, "pictures of 3 of 3 failures" in printed) == (0, True)
    assert "gets 3 of 12 predictions wrong" in page.text
    found = [(card.get("data-class"), *answer_of(card)[:2]) for card in page.cards("custom")]
    assert found == [("a", "wrong", "b"), ("b", "wrong", "c"), ("c", "wrong", "a")]


def test_a_run_without_failures_gets_a_page_that_says_so(cli):
    run_own(own_set())
    assert cli(*OWN)[0] == 0
    assert "gets 0 of 12 predictions wrong" in Gallery().text


def test_the_page_keeps_its_size_and_spreads_its_pictures(cli):
    photos(each=12, size=(80, 80))
    recorded_run(input_size=72, **CORRUPTED)
    assert cli(*OWN, "--max-mb", 1, "--benchmarks", "corruptions")[0] == 0
    page, wrong = Gallery(), wrong_rows("run", "corruptions")
    cards = page.cards("corruptions")
    assert 900_000 < Path("page.html").stat().st_size <= 1_000_000
    assert len(cards) < len(wrong)
    assert f"gets {len(wrong)} of 144 predictions wrong" in page.text
    assert f"shows {len(cards)} of those failures" in page.text
    assert "at most 1 MB" in page.text
    shares = Counter(key_of(card)[1:] for card in cards).values()
    assert (len(shares), max(shares) - min(shares) <= 1) == (4, True)
    right_when_clean = wrong[~wrong["image"].isin(wrong_rows("run", "custom")["image"])]
    assert keys(right_when_clean) <= set(map(key_of, cards))
    first = Path("page.html").read_bytes()
    cli(*OWN, "--max-mb", 1, "--benchmarks", "corruptions")
    assert Path("page.html").read_bytes() == first


def test_conditions_that_do_not_fit_are_counted(cli):
    recorded_run(photos(each=1, size=(128, 128)), input_size=112, benchmarks="fourier", fourier_grid=9)
    assert cli(*OWN, "--max-mb", 1)[0] == 0
    page = Gallery()
    assert Path("page.html").stat().st_size <= 1_000_000
    assert f"under {len(page.example('fourier')) - 1} of the 41 conditions" in page.text
    assert page.cards("fourier")


def test_long_names_do_not_pass_the_size(cli, monkeypatch):
    monkeypatch.setattr("benchbench._report.gallery.page.ImageCard.filters", {"class": "x" * 50_000})
    recorded_run(photos(each=20))
    assert cli(*OWN, "--max-mb", 1)[0] == 0
    assert Path("page.html").stat().st_size <= 1_000_000


def test_flags_narrow_the_pictures_and_the_counts(cli):
    recorded_run(photos(), **CORRUPTED)
    assert (
        cli(*OWN, "--corruptions", "fog", "--severities", 5, "--only-class", "a", "--only-class", "c")[0] == 0
    )
    wrong = wrong_rows("run", "corruptions").query("corruption == 'fog' and severity == 5 and label != 1")
    assert set(map(key_of, Gallery().cards("corruptions"))) == keys(wrong)
    assert f"gets {len(wrong)} of 6 predictions wrong" in Gallery().text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--only-class", "d"), "no class 'd'"),
        (("--corruptions", "fogg"), "Did you mean fog?"),
        (("--severities", "2"), "no severity '2'"),
        (("--benchmarks", "fourier"), "This run has no fourier"),
        (("--max-mb", "0"), "--max-mb"),
        (("--baseline", ""), "is empty"),
    ],
)
def test_bad_flags(cli, flags, message):
    recorded_run(photos(), **CORRUPTED)
    code, _, errors = cli(*OWN, *flags)
    assert (code, message in errors, Path("page.html").exists()) == (2, True, False)


def test_a_choice_that_the_run_never_scored_is_not_shown_as_no_failures(cli):
    recorded_run(photos(), **CORRUPTED, sample=4)
    rows = load_result("run").predictions("corruptions")
    [label] = rows.query("corruption == 'fog' and severity == 5")["label"]
    code, _, errors = cli(*OWN, "--corruptions", "fog", "--severities", 5, "--only-class", "abc"[label - 1])
    assert (code, "scored no image" in errors, f"It has {'abc'[label]}." in errors) == (2, True, True)


def test_it_needs_data_and_does_not_write_over_a_result(cli):
    recorded_run(photos())
    assert "Add --data custom=PATH" in cli(*OWN[:4])[2]
    assert "ends in .html" in cli("gallery", "run", "--out", "run/result.json")[2]


@pytest.mark.parametrize("sample", [None, 20])
def test_with_a_baseline_it_shows_what_went_from_right_to_wrong(cli, sample):
    old = recorded_run(photos(each=5), Recorder(salt=1), out="old", **CORRUPTED)
    recorded_run(sample=sample, **CORRUPTED)
    assert cli(*OWN, "--baseline", "old")[0] == 0
    page, shared = Gallery(), keys(load_result("run").predictions("corruptions"))
    now, before = keys(wrong_rows("run", "corruptions")), keys(wrong_rows("old", "corruptions")) & shared
    assert set(map(key_of, page.cards("corruptions"))) == now - before != set()
    assert f"{len(now - before)} went from right to wrong, and {len(before - now)} from wrong" in page.text
    for card in page.cards("corruptions"):
        figure = card.findall(".//figure")[-1]
        confidence = 100 * float(old.answers[page.pixels(figure).tobytes()].max())
        expected = "right", card.get("data-class"), pytest.approx(confidence, abs=0.051)
        assert answer_of(figure, "baseline") == expected


def test_a_baseline_that_does_not_pair_is_refused(cli):
    recorded_run(photos(), **CORRUPTED)
    recorded_run(out="seeded", seed=1, **CORRUPTED)
    code, _, errors = cli(*OWN, "--baseline", "seeded")
    assert (code, "differ in seed" in errors, Gallery().cards("corruptions")) == (0, True, [])
    recorded_run(photos("other", first=900), out="other-run")
    code, _, errors = cli(*OWN, "--baseline", "other-run")
    assert (code, "are on different images" in errors) == (2, True)


def test_pictures_are_opt_in_and_a_later_eval_removes_them(caplog):
    file = Path("run/gallery.html")
    run_own(own_set(wrong=1))
    assert not file.exists()
    run_own(gallery=True)
    assert len(Gallery(file).cards("custom")) == 3
    with caplog.at_level("INFO", "benchbench"):
        run_own(own_set(wrong=2))
    assert (file.exists(), "Removed the gallery" in caplog.text) == (False, True)
    run_own(gallery=True)
    run_own(model=StrongestChannel(1), overwrite=True)
    assert not file.exists()
    file.write_text("The user's own page")
    run_own(overwrite=True)
    assert file.read_text() == "The user's own page"


def test_the_flag_of_eval_serves_each_model(cli):
    photos()
    Path("nets.py").write_text(
        "from tests.support.galleries import Recorder as one\ntwo = lambda: one(salt=1)"
    )
    flags = ("--data", "custom=own", "--input-size", 32, "--out", "runs", "--gallery", "--json")
    code, printed, _ = cli("eval", "nets.py:one", "nets.py:two", *flags)
    assert (code, len(json.loads(printed))) == (0, 2)
    for run in Path("runs").iterdir():
        shown = map(image_of, Gallery(run / "gallery.html").cards("custom"))
        assert sorted(shown) == sorted(wrong_rows(run, "custom")["image"])


def test_a_run_without_a_folder_has_no_gallery():
    with pytest.raises(BenchbenchError, match="gallery=True writes into the run folder"):
        recorded_run(photos(), out=False, gallery=True)


def test_a_superseded_result_is_marked(cli):
    recorded_run(photos())
    with pytest.raises(BenchbenchError):
        recorded_run("absent")
    cli(*OWN)
    assert "the result there is an earlier command's" in Gallery().text


def marked_up_run():
    recorded_run(photos(classes=MARKUP), classes=MARKUP, name="</title><b>net", gallery=True, **CORRUPTED)


def test_names_stay_text():
    marked_up_run()
    page = Gallery("run/gallery.html")
    assert page.root.find("body/main/h1").text == "Failures of </title><b>net"
    assert {card.get("data-class") for card in page.cards("corruptions")} == set(MARKUP)
    assert len(page.root.findall(".//script")) == 1
    assert all(item.get("src", "data:").startswith("data:") for item in page.root.iter())


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="no Chromium")
def test_the_filters_in_a_browser(tmp_path):
    marked_up_run()
    wrong, clean = wrong_rows("run", "corruptions"), wrong_rows("run", "custom")
    everything = [*wrong["image"], *clean["image"]]
    with chromium(tmp_path / "profile") as tab:

        def choose(**values):
            for name, value in values.items():
                tab.run(
                    f"var menu = document.querySelector('select[name={name}]');"
                    f"menu.value = {json.dumps(value)}; menu.dispatchEvent(new Event('change'))"
                )
            images = "[...document.querySelectorAll('.image')].filter(item => item.checkVisibility())"
            return sorted(tab.run(f"{images}.map(item => item.textContent)"))

        tab.open("run/gallery.html")
        assert tab.run("document.title") == "Failures of </title><b>net"
        assert set(
            tab.run("Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))")
        ) == {32}
        assert choose() == sorted(everything)
        assert choose(condition="fog") == sorted(wrong.query("corruption == 'fog'")["image"])
        for label, name in enumerate(MARKUP):
            expected = wrong.query(f"corruption == 'fog' and severity == 5 and label == {label}")["image"]
            assert choose(severity="5", **{"class": name}) == sorted(expected)
        status = tab.run("document.querySelector('output').textContent")
        assert status == f"{len(expected)} of the {len(everything)} on this page"
        assert choose(benchmark="custom") == []
        assert tab.run("document.getElementById('no-match').checkVisibility()")
        assert choose(condition="", severity="", **{"class": ""}) == sorted(clean["image"])
        tab.call(
            "Emulation.setDeviceMetricsOverride", width=360, height=700, deviceScaleFactor=1, mobile=False
        )
        assert choose(benchmark="") == sorted(everything)
        assert tab.run("document.documentElement.scrollWidth <= innerWidth")
