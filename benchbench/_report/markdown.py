"""report.md"""

import re
from collections.abc import Iterable, Iterator

from benchbench._report.plots import plotted_rows
from benchbench._report.tables import (
    LEGEND,
    Table,
    breakdown_tables,
    describe_model,
    metrics_table,
    severity_table,
    spectrum_table,
)
from benchbench._results.files import PLOTS_FOLDER, REPORT_FILE, write_text
from benchbench._results.schema import Result
from benchbench._text import printable

# Inline markup, and what GitHub turns into maths, emoji, mentions and links. An underscore inside a
# word is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], printable(text))


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(item)}" for item in items)


def table_blocks(table: Table, level: int) -> Iterator[str]:
    yield f"{'#' * level} {escaped(table.title)}"
    if table.rows:
        header, *body = ([escaped(cell) for cell in row] for row in (table.columns, *table.rows))
        rule = ["---", *["--:"] * (len(header) - 1)]
        yield "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
    yield from map(escaped, table.notes)


def _blocks(result: Result) -> Iterator[str]:
    model = result.model
    yield f"# {escaped(result.name)}"
    yield bullets(
        [
            f"Model: {describe_model(result)}",
            f"Weights: {model.weights}, SHA-256 of the tensors {model.sha256}",
            f"Normalisation: mean {model.mean}, std {model.std}",
            *model.assumptions,
        ]
    )
    yield LEGEND
    for name, benchmark in result.benchmarks.items():
        yield from table_blocks(metrics_table(name, benchmark), 2)
        yield escaped(f"Protocol {benchmark.protocol}. Geometry: {'; '.join(benchmark.geometry)}.")
        yield from (f"> **Warning:** {escaped(warning)}" for warning in benchmark.warnings)
        if plotted_rows(name, benchmark):
            yield f"![Plot of {name}]({PLOTS_FOLDER}/{name}.png)"
        for table in (
            *breakdown_tables(name, benchmark),
            severity_table(name, benchmark),
            spectrum_table(name, benchmark),
        ):
            if table:
                yield from table_blocks(table, 3)
    yield "## Software and hardware"
    yield bullets(
        ", ".join(f"{key} {value}" for key, value in facts.items())
        for environment in result.environments
        for facts in (environment.versions, environment.hardware)
    )


def write_report(result: Result) -> None:
    write_text(result.path / REPORT_FILE, "\n\n".join(_blocks(result)) + "\n")
