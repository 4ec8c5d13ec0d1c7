"""Definitions in words of mCE, CE and retention, for the tables that show them."""

from collections.abc import Iterable

from benchbench._report.compare.findings import Findings
from benchbench._report.reading_notes import retention_in_words


def definitions(findings: Findings, columns: Iterable[tuple[str, str]]) -> list[str]:
    """Return a sentence for each term that these figures use. A column is a benchmark's name and a key."""
    references: dict[str, dict[str, None]] = {}
    keys, of_retention = set(), dict[str, None]()
    for name, key in columns:
        keys.add(key := "ce" if key.endswith(".ce") else key)
        for _, benchmark in findings.having(name) if key == "retention" else ():
            of_retention |= {retention_in_words(benchmark): None} if key in benchmark.metrics else {}
        for _, benchmark in findings.having(name) if key == "ce" or "mce" in key.split("_") else ():
            if benchmark.normaliser:
                references.setdefault(benchmark.normaliser, {})[findings.title(name)] = None
    reference = (
        " and ".join(
            f"for {model}" + (f" on {', '.join(titles)}" if len(references) > 1 else "")
            for model, titles in references.items()
        )
        or "for the reference model"
    )
    said = []
    if "ce" in keys:
        said.append(f"CE is one corruption's error, scaled to be 100 {reference}. mCE is its mean.")
    elif any("mce" in key.split("_") for key in keys):
        said.append(f"mCE is the mean corruption error, which is 100 {reference}.")
    return [*said, *of_retention]
