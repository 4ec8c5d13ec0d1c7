"""What a listing noticed, as texts."""

from benchbench._core.notices import open_doubts, texts


def doubts(image_index):
    return [notice.text for notice in open_doubts([*image_index.notices, *image_index.left_out_notices])]


def assumptions(image_index):
    return texts(image_index.all_notices, "assumption")


def notes(image_index):
    return texts(image_index.all_notices, "note")
