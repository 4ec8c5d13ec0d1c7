"""The leaderboard as Markdown.

The page depends only on what the files contain, never on their names or locations.
"""

import re
from collections.abc import Iterator

from benchbench._benchmarks.registry import in_order
from benchbench._report.formats import escaped
from benchbench._report.leaderboard.folder import Contents
from benchbench._report.leaderboard.group_means import check_groups, group_rows
from benchbench._report.leaderboard.models import ListedModel, listed_models
from benchbench._report.leaderboard.published import Source
from benchbench._report.leaderboard.ranking import incomplete_rows, rankings_of
from benchbench._report.leaderboard.seed_groups import SeedGroup
from benchbench._report.leaderboard.tables import (
    WORDY_COLUMNS,
    groups_table,
    incomplete_table,
    models_table,
    published_table,
    ranking_table,
)
from benchbench._report.tables import Table

_OPENING = """\
# Leaderboard

Written by `benchbench leaderboard`; edits here are lost. Scores are in percent. ↑ means that higher is
better, and ↓ that lower is.

**Training overlap** flags a model that was trained on noise (⚠⚠) or on other operations (⚠) that resemble
the test's corruptions. Its figures say less about corruptions that it has not seen. The flag rests on what
was declared, so "not stated" and "unjudged" do not mean that there is no overlap."""

_MEASURED = """\
## Measured

Models share a table only when they ran the same protocol on the same images. Brackets hold 95% intervals
over source images. **Tied with** lists the ranks from which a model cannot be told apart: the interval of
the difference holds zero. That test is unpaired, and so cautious. `benchbench compare` on two run folders
gives the paired answer."""

_PUBLISHED = """\
## Published

Copied from the sources cited, in their order and with their digits. These figures were not measured here,
have no intervals, and are not ranked."""

_ADDING = """\
## Add an entry

Put a run folder, or only its `result.json`, anywhere in the leaderboard's folder, `DIR`. Then write this
page again.

```sh
benchbench eval MODEL --data-root DATA --trained-on randaugment,mixup --out RUN
cp RUN/result.json DIR/NAME.json
benchbench leaderboard DIR --out DIR/README.md
```

Published figures go in `DIR/published/NAME.toml`. benchbench's `docs/leaderboard.md` gives that format, and
the words for `--trained-on`."""


def leaderboard_page(contents: Contents) -> str:
    """Return the whole leaderboard page for a folder's contents."""
    models = listed_models(contents.results)
    check_groups(contents.groups, models)
    blocks = [_OPENING, *_measured(models, contents.groups), *_published(contents.sources), _ADDING]
    return "\n\n".join(blocks) + "\n"


def _measured(models: list[ListedModel], groups: list[SeedGroup]) -> Iterator[str]:
    if not models:
        return
    yield _MEASURED
    next_number = 1
    for name in in_order(
        name for listed in models for stored in listed.results for name in stored.result.benchmarks
    ):
        siblings = dict(enumerate(rankings_of(name, models), next_number))
        next_number += len(siblings)
        for number, ranking in siblings.items():
            yield from _table_blocks(ranking_table(ranking, number, siblings), 3)
            if averaged := group_rows(ranking, groups, models):
                yield from _table_blocks(groups_table(ranking, number, averaged), 4)
        if unranked := incomplete_rows(name, models):
            yield from _table_blocks(incomplete_table(name, unranked), 3)
    yield from _table_blocks(models_table(models), 3)


def _published(sources: list[Source]) -> Iterator[str]:
    if sources:
        yield _PUBLISHED
    distinct = {(source.title, source.model_dump_json()): source for source in sources}
    for _, source in sorted(distinct.items()):
        yield f"### {escaped(source.title)}"
        yield f"Source: {escaped(source.citation)}" + (f" <{source.url}>" if source.url else "")
        yield from _notes(source.notes)
        for table in source.tables:
            yield from _table_blocks(published_table(table), 4)


def _table_blocks(table: Table, level: int) -> Iterator[str]:
    yield f"{'#' * level} {escaped(table.title)}"
    rule = ["---" if column in WORDY_COLUMNS else "--:" for column in table.columns]
    lines = [map(escaped, table.columns), rule, *(map(escaped, row) for row in table.rows)]
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    yield from _notes(table.notes)


def _notes(notes: list[str]) -> Iterator[str]:
    if notes:
        # A note may open with a model's name, and one such as "+ ANT" or "1. try" would open a list.
        lines = (re.sub(r"^(\d*)([-+.)])", r"\1\\\2", escaped(" ".join(note.split()))) for note in notes)
        yield "\n".join(f"- {line}" for line in lines)
