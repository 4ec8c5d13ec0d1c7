"""A result on standard output."""

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable

from benchbench._report.tables import (
    LEGEND,
    Table,
    breakdown_tables,
    describe_model,
    metrics_table,
    severity_table,
    spectrum_table,
)
from benchbench._results.schema import Result
from benchbench._text import printable


def plain_console() -> Console:
    """Names and paths are the user's text, never markup."""
    return Console(markup=False, emoji=False, highlight=False)


def print_result(result: Result) -> None:
    console = plain_console()
    console.print(printable(f"{result.name}: {describe_model(result)}"), style="bold", soft_wrap=True)
    for name, benchmark in result.benchmarks.items():
        tables = [metrics_table(name, benchmark), *breakdown_tables(name, benchmark)]
        if benchmark.missing and (severities := severity_table(name, benchmark)):
            tables.append(severities)
        if spectrum := spectrum_table(name, benchmark):
            tables.append(spectrum)
        for table in tables:
            print_table(console, table)
    console.print(f"\n{LEGEND}", style="dim", soft_wrap=True)
    console.print(printable(f"Run folder: {result.path}") + "\n", soft_wrap=True)


def print_table(console: Console, table: Table) -> None:
    console.print(f"\n{table.title}", style="bold", soft_wrap=True)
    if table.rows:
        # Folding keeps every digit in a narrow terminal, where an ellipsis would cut some off.
        columns = [
            Column(name, justify="right" if index else "left", overflow="fold")
            for index, name in enumerate(table.columns)
        ]
        rich_table = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in table.rows:
            rich_table.add_row(*row)
        console.print(rich_table)
    for note in table.notes:
        console.print(printable(note), style="dim", soft_wrap=True)
