"""The `Comparison` that `benchbench.compare` returns, and the files that it writes.

Slow imports, such as pandas and matplotlib, are put off until a format needs them.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from rich.text import Text

from benchbench._core.errors import BenchbenchError, explaining_os_errors, option
from benchbench._options import user_path
from benchbench._report.document import Document, Picture
from benchbench._report.formats import WRITERS, Format, as_csv, is_our_output, plain_text, with_checksum
from benchbench._report.latex import latex_float
from benchbench._results.files import (
    PAGE_FILE,
    PICTURE_KINDS,
    PLOTS_FOLDER,
    REPORT_FILE,
    RESULT_FILE,
    RUN_FILE,
    check_replaceable,
    output_file,
    plot_path,
    read_json,
    resolved,
    write_output,
)

if TYPE_CHECKING:
    from benchbench._report.compare.pairing import ComparedRuns
    from benchbench._report.compare.paper import PaperOptions, PaperTable

SUMMARY_WIDTH = 100

_FILES: dict[Format, str] = {
    **{format: writer.file for format, writer in WRITERS.items() if writer.file},
    "csv": "comparison.csv",
    "json": "comparison.json",
}
_TABLE_FILES = {
    format: f"comparison-table{Path(file).suffix}"
    for format, file in _FILES.items()
    if format == "csv" or (format in WRITERS and WRITERS[format].table_alone)
}
_FORMAT_OF_SUFFIX = {Path(file).suffix: format for format, file in _FILES.items()}
# A folder may have dots in its name, as models do, but hardly these endings.
_OTHER_SUFFIXES = (".txt", ".htm", ".pdf", ".png", ".svg", ".tsv", ".xml", ".xlsx", ".docx")


class Comparison:
    """Several runs side by side, with each run's paired difference from the first.

    Print it, get it as text with `render`, or save it with `write`.
    """

    def __init__(self, compared: "ComparedRuns", options: "PaperOptions") -> None:
        self._compared, self._options = compared, options
        # A table that was asked for is built at once, so that a wrong column fails where it was named.
        self._chosen_table = self._paper if options.are_given else None

    @property
    def warnings(self) -> list[str]:
        """Warnings about what could not be compared in full, along with each run's own warnings."""
        return list(self._compared.warnings)

    def render(self, format: Format = "table", *, details: bool | None = None, fragment: bool = False) -> str:
        """Return the comparison as table, markdown, csv, latex, html, json or model-card.

        Only html has the plots.

        Args:
            format: The format of the text.
            details: True gives every table. False gives only the summary or, in markdown, csv and latex, the
                paper's table. The default is True unless `compare` was given options for a paper's table.
            fragment: For latex, give the paper's table as a float to input, and not a whole document.
        """
        if format not in get_args(Format):
            raise BenchbenchError(
                f"There is no format '{format}'. Choose one of {', '.join(get_args(Format))}."
            )
        if fragment and (format != "latex" or details):
            raise BenchbenchError(
                f"{option('fragment', True)} is one LaTeX table. Use it with {option('format', 'latex')} and "
                f"without {option('details', True)}."
            )
        is_short = fragment or (self._options.are_given if details is None else not details)
        if is_short and format == "table":
            return plain_text(self._summary(SUMMARY_WIDTH, self.warnings))
        if is_short and format in _TABLE_FILES:
            return self._one_table(format, fragment=fragment)
        return self._in_full(format, with_plots=format == "html")

    def write(
        self,
        out: str | os.PathLike[str],
        *,
        format: Format | None = None,
        details: bool | None = None,
        fragment: bool = False,
    ) -> Path:
        """Write the comparison, and return the path of the file or of the folder's report.html.

        If `out` ends in .html, .md, .csv, .tex or .json, one file of that format is written, with `details`
        and `fragment` as in `render`. Otherwise `out` is a folder, which gets every format and the plots.
        `format` matters only as "model-card", which makes a .md file a model card.
        """
        if out == "":
            raise BenchbenchError(f"{option('out')} is empty. Name a folder or a file.")
        path = user_path(out)
        with explaining_os_errors():
            if found := _format_at(path):
                check_replaceable(path, is_our_output)
                found = "model-card" if (found, format) == ("markdown", "model-card") else found
                write_output(
                    path, self.render(found, details=details, fragment=fragment and found == "latex")
                )
                return path
            self._write_folder(path, with_table=fragment or self._options.are_given)
        return path / PAGE_FILE

    def __str__(self) -> str:
        return self.render()

    def _summary(self, width: int, warnings: Sequence[str]) -> Iterator[Text]:
        from benchbench._report.compare.tables import closing_lines, summary_lines

        paper = self._chosen_table
        yield from paper.lines(width) if paper else summary_lines(self._compared, width)
        yield from closing_lines(self._compared, width, warnings)

    def _one_table(self, format: Format, *, fragment: bool) -> str:
        write = latex_float if fragment else format in WRITERS and WRITERS[format].table_alone
        if not write:
            return as_csv(self._paper.for_csv())
        # A fragment has them only as comments.
        is_bare = self._options.no_notes and not fragment
        remarks = ([], []) if is_bare else (self.warnings, self._compared.assumptions)
        return with_checksum(write(self._paper.table, *remarks), format)

    def _in_full(self, format: Format, *, with_plots: bool) -> str:
        from benchbench._report.compare.records import as_json, as_model_card, figure_records
        from benchbench._report.wording import table_of_records

        if format == "csv":
            return as_csv(table_of_records(figure_records(self._compared)))
        if format == "json":
            return as_json(self._compared)
        if format == "model-card":
            return with_checksum(as_model_card(self._compared, self._paper), "markdown")
        return with_checksum(WRITERS[format].document(self._document(with_plots=with_plots)), format)

    def _write_folder(self, folder: Path, *, with_table: bool) -> None:
        texts = {file: self._in_full(format, with_plots=True) for format, file in _FILES.items()}
        for format, file in _TABLE_FILES.items() if with_table else ():
            texts[file] = self._one_table(format, fragment=format == "latex")
        files = {folder / file: text.encode() for file, text in texts.items()}
        for picture in self._pictures:
            files |= {
                plot_path(folder, picture.name, kind): content for kind, content in picture.files.items()
            }
        _make_room(folder, files)
        for path, content in files.items():
            with output_file(path) as stream:
                stream.write(content)

    def _document(self, *, with_plots: bool = False) -> Document:
        from benchbench._report.compare.tables import comparison_document

        paper = self._chosen_table.table if self._chosen_table else None
        return comparison_document(self._compared, paper, self._pictures if with_plots else ())

    @cached_property
    def _paper(self) -> "PaperTable":
        from benchbench._report.compare.paper import PaperTable

        return PaperTable(self._compared, self._options)

    @cached_property
    def _pictures(self) -> list[Picture]:
        from benchbench._report.compare.plots import pictures

        return list(pictures(self._compared, raw_latex=self._options.raw_latex))


def _is_run_folder(folder: Path) -> bool:
    return (folder / RUN_FILE).exists() or (folder / RESULT_FILE).exists()


def _belongs_to_a_run(file: Path) -> bool:
    if file.name in (RUN_FILE, RESULT_FILE, REPORT_FILE, PAGE_FILE) and _is_run_folder(file.parent):
        return True
    return file.parent.name == PLOTS_FOLDER and _is_run_folder(file.parent.parent)


def _format_at(path: Path) -> Format | None:
    """Return the format that the path's ending names, or None if the path stands for a folder.

    Raises BenchbenchError for an unsupported ending, a run folder or one of a run's own files.
    """
    target = resolved(path)
    suffix = "" if path.is_dir() else path.suffix.lower()
    if format := _FORMAT_OF_SUFFIX.get(suffix):
        if _belongs_to_a_run(target):
            raise BenchbenchError(
                f"{path} is one of a run's own files. Choose another name with {option('out')}."
            )
        return format
    if suffix in _OTHER_SUFFIXES or (path.exists() and not path.is_dir()):
        raise BenchbenchError(
            f"Cannot write a comparison to {path}. "
            f"Give {option('out')} a folder, or a file that ends in {', '.join(_FORMAT_OF_SUFFIX)}."
        )
    if _is_run_folder(path):
        raise BenchbenchError(
            f"{path} is a run folder, with reports of its own. "
            f"Choose another with {option('out')}, such as {path / 'comparison'}."
        )
    return None


def _make_room(folder: Path, files: Iterable[Path]) -> None:
    """Refuse to replace others' files, and delete an earlier comparison's, which would pass for new ones."""
    record = folder / _FILES["json"]
    check_replaceable(record, is_our_output)
    earlier = _earlier_plots(folder) if record.exists() else set()
    for file in files:
        if file not in earlier:
            check_replaceable(file, is_our_output)
    for name in _TABLE_FILES.values():
        with suppress(BenchbenchError):
            check_replaceable(folder / name, is_our_output)
            earlier.add(folder / name)
    for file in earlier:
        file.unlink(missing_ok=True)


def _earlier_plots(folder: Path) -> set[Path]:
    """Return the paths that the plots of the comparison in a folder may have."""
    from benchbench._report.compare.plots import possible_names

    names = []
    with suppress(ValueError, LookupError, TypeError):
        # The file may have been edited, so only a plain name is taken from it.
        listed = {figure["benchmark"] for figure in read_json(folder / _FILES["json"])["figures"]}
        names = [name for name in listed if Path(name).name == name]
    return {plot_path(folder, name, kind) for name in possible_names(names) for kind in PICTURE_KINDS}
