from benchbench import evaluate
from tests.support.changed_answers import AFTER, BEFORE, ITEMS, LABELS, OWN, ByNumber
from tests.support.galleries import Gallery, answer_of, image_of
from tests.support.samples import save

COMMAND = ("gallery", "int8", "--out", "page.html", "--data", "custom=own")


def test_it_counts_the_changed_answers_and_shows_each_beside_the_baselines(cli):
    for number, (image, label) in enumerate(ITEMS):
        save(f"own/{'abc'[label]}/{number}.png", image)
    for offsets, out in ((BEFORE, "fp32"), (AFTER, "int8")):
        evaluate(ByNumber(offsets), {"custom": "own"}, out=out, **OWN)
    assert cli(*COMMAND, "--baseline", "fp32")[0] == 0
    page = Gallery()
    assert len(page.cards("custom")) == 4
    assert all(words in page.text for words in ("12 of 400 answers changed", "Agreement 97.00", "--changed"))

    assert "12 of 12 changed answers" in cli(*COMMAND, "--baseline", "fp32", "--changed")[1]
    shown = {
        image_of(card): (card.get("data-change"), answer_of(card, "baseline")[1], answer_of(card)[1])
        for card in Gallery().cards("custom")
    }
    kinds = ["right to wrong", "wrong to right", "wrong to another wrong"]
    assert shown == {
        f"{'abc'[label]}/{n}.png": (
            kinds[n // 4],
            *("abc"[(label + side[n]) % 3] for side in (BEFORE, AFTER)),
        )
        for n, label in enumerate(LABELS[:12])
    }
    code, _, error = cli(*COMMAND, "--changed")
    assert (code, "Give --baseline" in error) == (2, True)
