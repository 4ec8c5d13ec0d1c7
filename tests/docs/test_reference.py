"""The manual's lists of names are whole, and its defaults are the real ones."""

import re
import tomllib
from typing import get_args

import pytest

from benchbench._benchmarks.registry import COMPUTED, DATA_SETS
from benchbench._core.notices import DoubtKind
from benchbench._manifests import read_manifest
from benchbench._report.leaderboard.training import METHODS
from benchbench._train.recipe import Recipe
from tests.docs.pages import blocks, text_of

RECIPE_KEYS = [
    key
    for name, field in Recipe.model_fields.items()
    for key in getattr(field.annotation, "model_fields", [name])
]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("start", get_args(DoubtKind)),
        ("imagenet", [*DATA_SETS, *COMPUTED, *read_manifest("imagenet-c").corruptions]),
        ("papers", [method.word for method in METHODS]),
        ("training", RECIPE_KEYS),
    ],
)
def test_a_page_has_every_name_of_its_subject(page, names):
    text = text_of(f"docs/{page}.md")
    shown = {*re.findall(r"`(?:\w+\.)?([\w-]+)`", text), *re.findall(r"^(\w+) = ", text, re.M)}
    assert set(names) - shown == set()


def test_the_recipe_keys_are_shown_with_their_defaults():
    [shown] = [tomllib.loads(text) for _, text in blocks("docs/training.md", "toml") if "[optimiser]" in text]
    needed = {"name": "any", "data": "cifar10", "epochs": 1, "batch_size": 1, "model": {"arch": "resnet18"}}
    stated = needed | shown | {"model": needed["model"] | shown["model"]}
    assert Recipe.model_validate(stated).model_dump() == Recipe.model_validate(needed).model_dump()
