"""The `Comparison` that `benchbench.compare` returns.

Slow imports, such as matplotlib, are put off until a format needs them.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from benchbench._core.errors import BenchbenchError, explaining_os_errors
from benchbench._options import user_path
from benchbench._report.compare.destination import FILES, TABLE_FILES, Format, format_at, make_room
from benchbench._report.compare.seal import is_comparison, sealed
from benchbench._report.document import Document, Picture
from benchbench._report.formats import as_html, as_markdown
from benchbench._results.files import check_replaceable, output_file, plot_path, write_output

if TYPE_CHECKING:
    from rich.text import Text

    from benchbench._report.compare.lineup import Lineup
    from benchbench._report.compare.paper_options import PaperOptions
    from benchbench._report.compare.paper_table import PaperTable

SUMMARY_WIDTH = 100


class Comparison:
    """Several runs side by side, with each run's paired difference from the first.

    Print it, get it as text with `render`, or save it with `write`.
    """

    def __init__(self, lineup: "Lineup", options: "PaperOptions") -> None:
        self._lineup, self._options = lineup, options
        # A table that was asked for is built at once, so that a wrong column fails where it was named.
        self._chosen_table = self._table if options.are_given else None

    @property
    def warnings(self) -> list[str]:
        """Warnings about what could not be compared in full, along with each run's own warnings."""
        return self._lineup.warnings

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
                "--fragment is one LaTeX table. Use it with --format latex and without --details."
            )
        return sealed(self._text(format, details, fragment=fragment), format)

    def _text(self, format: Format, details: bool | None, *, fragment: bool) -> str:
        if format == "model-card":
            from benchbench._report.compare.model_card import as_model_card

            return as_model_card(self._lineup, self._table)
        is_short = fragment or (self._options.are_given if details is None else not details)
        if is_short and format == "table":
            return "".join(f"{line.plain}\n" for line in self._summary(SUMMARY_WIDTH, self.warnings))
        if is_short and format in TABLE_FILES:
            return self._one_table(format, fragment=fragment)
        return self._in_full(format)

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
            raise BenchbenchError("--out is empty. Name a folder or a file.")
        path = user_path(out)
        with explaining_os_errors():
            if found := format_at(path):
                check_replaceable(path, is_comparison)
                found = "model-card" if (found, format) == ("markdown", "model-card") else found
                write_output(
                    path, self.render(found, details=details, fragment=fragment and found == "latex")
                )
                return path
            self._write_folder(path, with_table=fragment or self._options.are_given)
        return path / FILES["html"]

    def __str__(self) -> str:
        return self.render()

    def _summary(self, width: int, warnings: Sequence[str]) -> list["Text"]:
        from benchbench._report.compare.paper_formats import as_lines
        from benchbench._report.compare.summary import closing, summary_lines

        table = self._chosen_table
        lines = as_lines(table, width) if table else summary_lines(self._lineup, width)
        return [*lines, *closing(self._lineup, width, warnings)]

    def _one_table(self, format: Format, *, fragment: bool) -> str:
        from benchbench._report.compare import paper_formats, paper_latex

        if format == "latex":
            return (paper_latex.as_fragment if fragment else paper_latex.as_document)(self._table)
        return (paper_formats.as_csv if format == "csv" else paper_formats.as_markdown)(self._table)

    def _in_full(self, format: Format) -> str:
        from benchbench._report.compare.records import as_csv, as_json
        from benchbench._report.formats import as_text
        from benchbench._report.latex import as_latex

        if format in ("csv", "json"):
            return (as_csv if format == "csv" else as_json)(self._lineup)
        if format == "html":
            return as_html(self._with_plots)
        return {"table": as_text, "markdown": as_markdown, "latex": as_latex}[format](self._document)

    def _write_folder(self, folder: Path, *, with_table: bool) -> None:
        document = self._with_plots
        texts = {name: sealed(self._in_full(format), format) for format, name in FILES.items()}
        texts[FILES["markdown"]] = sealed(as_markdown(document), "markdown")
        if with_table:
            texts |= {
                name: self.render(format, details=False, fragment=format == "latex")
                for format, name in TABLE_FILES.items()
            }
        files = {folder / name: text.encode() for name, text in texts.items()}
        for picture in (picture for section in document.sections for picture in section.pictures):
            files |= {
                plot_path(folder, picture.name, kind): content for kind, content in picture.files.items()
            }
        make_room(folder, files)
        for path, content in files.items():
            with output_file(path) as stream:
                stream.write(content)

    def _outline(self, pictures: Sequence[Picture] = ()) -> Document:
        from benchbench._report.compare.outline import outline
        from benchbench._report.compare.paper_formats import as_grid

        return outline(self._lineup, pictures, as_grid(self._chosen_table) if self._chosen_table else None)

    @cached_property
    def _table(self) -> "PaperTable":
        from benchbench._report.compare.paper_table import paper_table

        return paper_table(self._lineup, self._options)

    @cached_property
    def _document(self) -> Document:
        return self._outline()

    @cached_property
    def _with_plots(self) -> Document:
        from benchbench._report.compare.plots import pictures

        return self._outline(list(pictures(self._lineup)))
