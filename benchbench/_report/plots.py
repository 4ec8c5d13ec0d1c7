"""A run's plots: plots/BENCHMARK.png, .svg and .pdf, and .csv for the numbers.

matplotlib is imported only to draw, and without pyplot, so the caller's figures and backend are left alone.
"""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from benchbench._benchmarks.display import (
    CleanLine,
    Curve,
    Heatmap,
    Plot,
    Row,
    SeverityPanels,
    describe_settings,
    plot_of,
)
from benchbench._core.text import counted, printable
from benchbench._metrics.result import Result
from benchbench._report.document import Picture
from benchbench._report.formats import as_csv
from benchbench._report.wording import figure_text, table_of_records, title_of
from benchbench._results.files import PICTURE_KINDS, PLOT_KINDS, atomic_file, plot_path, write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

_STYLE = {
    "text.parse_math": False,  # A model's name is the user's text, never maths.
    "svg.fonttype": "none",
    "svg.hashsalt": "benchbench",  # This keeps the SVG's ids the same on every run.
    "pdf.fonttype": 42,  # This is TrueType. Publishers refuse the default, Type 3.
    "font.size": 9,
}
# Without dates and versions, the same figure is always the same bytes.
_METADATA = {
    "png": {"Software": None},
    "svg": {"Date": None, "Creator": None},
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
}
_DPI = 130
_PANELS_PER_ROW = 3
_MARKERS, _COLOURS = "os^Dv", 10
_MAX_TICKS = 17
_CHARACTERS_PER_INCH = 12

ACROSS, DOWN = "v: horizontal frequency (cycles per image)", "u: vertical frequency (cycles per image)"

# Drawing takes about a second, so each benchmark's latest plot is kept for later calls.
_LATEST: dict[str, tuple[object, dict[str, bytes]]] = {}


def write_plot(result: Result, name: str) -> None:
    """Write a benchmark's plot and its numbers. If it has none now, remove that of an earlier run."""
    benchmark = result.benchmarks[name]
    if not (plot := plot_of(name, benchmark)):
        for kind in PLOT_KINDS if benchmark.perturbation else ():
            plot_path(result.path, name, kind).unlink(missing_ok=True)
        return
    write_text(plot_path(result.path, name, "csv"), as_csv(table_of_records(plot.rows)))
    for kind, content in _drawn(result, name, plot).items():
        with atomic_file(plot_path(result.path, name, kind)) as stream:
            stream.write(content)


def titles_of(result: Result, name: str, plot: Plot | None) -> list[str]:
    """Return the lines that say what a benchmark's plot shows."""
    benchmark = result.benchmarks[name]
    subject = ": error by severity" if isinstance(plot, SeverityPanels) else ""
    return [printable(result.name), title_of(name, benchmark, subject), describe_settings(benchmark)]


def _drawn(result: Result, name: str, plot: Plot) -> dict[str, bytes]:
    titles = titles_of(result, name, plot)
    if name not in _LATEST or _LATEST[name][0] != (plot, titles):
        _LATEST[name] = (plot, titles), render(partial(draw_plot, plot), titles)
    return _LATEST[name][1]


def caption_of(titles: Sequence[str]) -> str:
    """Return a plot's titles as one caption."""
    return " ".join(f"{title.removesuffix('.')}." for title in titles if title)


def render(
    draw: Callable[[Figure], None], titles: Sequence[str], kinds: Sequence[str] = PICTURE_KINDS
) -> dict[str, bytes]:
    """Call `draw` on a new figure, and return the file's bytes for each format in `kinds`.

    The titles are drawn on the PNG. SVG and PDF go into papers, so they have them only as metadata.
    """
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.transforms import Bbox

    files = {}
    # A glyph that the font lacks is only a warning, and the SVG keeps the character.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure(layout="constrained", dpi=_DPI)
        draw(figure)
        width = int(figure.get_figwidth() * _CHARACTERS_PER_INCH)
        lines = [line for title in titles for line in textwrap.wrap(title, width, max_lines=3)]
        title = figure.suptitle("\n".join(lines), fontsize=10)
        # Laying the figure out takes longer than drawing it, so every format has this one layout.
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine("none")
        under_title = Bbox.from_extents(0, 0, figure.get_figwidth(), title.get_window_extent().y0 / _DPI)
        for kind in kinds:
            title.set_visible(kind == "png")
            metadata = {**_METADATA[kind], "Title": printable(caption_of(titles))}
            stream, crop = io.BytesIO(), None if kind == "png" else under_title
            figure.savefig(stream, format=kind, metadata=metadata, bbox_inches=crop)
            files[kind] = stream.getvalue()
    return files


def picture(name: str, draw: Callable[[Figure], None], *titles: str) -> Picture:
    """Return a plot in every format."""
    return Picture(name, caption_of(titles), render(draw, titles))


def style_at(place: int) -> dict[str, Any]:
    """Return a colour and marker for a run's position, so that it looks the same in every plot."""
    return {"color": f"C{place % _COLOURS}", "marker": _MARKERS[(place + place // _COLOURS) % len(_MARKERS)]}


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str], **style: Any) -> None:
    """Put a legend under the figure."""
    legend = figure.legend(handles, ["run"] * len(labels), loc="outside lower center", frameon=False, **style)
    # Set afterwards, because matplotlib drops a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _column(rows: Sequence[Row], name: str) -> list[float]:
    return [float(row[name]) for row in rows]


def add_grid(axes: Axes) -> None:
    """Give axes the faint grid and open frame that all plots share."""
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def curve(axes: Axes, rows: Sequence[Row], across: str, up: str, **style: Any) -> None:
    """Draw the column `up` against the column `across`, with its 95% interval as a band."""
    marker, x = _MARKERS[len(axes.lines) % len(_MARKERS)], _column(rows, across)
    [line] = axes.plot(x, _column(rows, up), markersize=4, clip_on=False, **{"marker": marker, **style})
    low, high = _column(rows, "low"), _column(rows, "high")
    if len(rows) > 1:
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.13, linewidth=0)
    else:
        axes.vlines(x, low, high, color=line.get_color(), alpha=0.3, linewidth=6)
    axes.set_ylim(0, 100)
    add_grid(axes)


def draw_plot(plot: Plot, figure: Figure) -> None:
    """Draw one benchmark's plot."""
    if isinstance(plot, SeverityPanels):
        _draw_severities(plot, figure)
    elif isinstance(plot, Heatmap):
        figure.set_size_inches(6, 5.4)
        axes = figure.subplots()
        image = heatmap(axes, plot.rows)
        axes.set(xlabel=ACROSS, ylabel=DOWN)
        figure.colorbar(image, label="Top-1 error (%)", shrink=0.85)
    else:
        figure.set_size_inches(6, 4.2)
        axes = figure.subplots()
        curve(axes, plot.rows, plot.x, "top1")
        label_curve(axes, plot)
        if plot.clean:
            _draw_clean_line(figure, plot.clean.top1, plot.clean)


def _draw_clean_line(figure: Figure, height: float, clean: CleanLine) -> None:
    """Draw the clean images' level across every panel, and name it once under them."""
    label = f"clean, on the same {counted(clean.images, 'image')}: {figure_text(height)}%"
    lines = [
        axes.axhline(height, color="0.25", linestyle="--", linewidth=1, clip_on=False, label=label)
        for axes in figure.axes
    ]
    figure.legend(handles=lines[:1], loc="outside lower center", fontsize=8, frameon=False)


def label_curve(axes: Axes, plot: Curve) -> None:
    """Label the axes of a curve."""
    if plot.tick_text:
        ticks = _column(plot.rows, plot.x)
        axes.set_xticks(ticks, list(map(plot.tick_text, ticks)), rotation=45)
    elif all(float(value).is_integer() for value in _column(plot.rows, plot.x)):
        axes.locator_params(axis="x", integer=True)
    axes.set(xlabel=plot.x_label, ylabel=f"{plot.y_label} (%), with its 95% interval")


def _draw_severities(plot: SeverityPanels, figure: Figure) -> None:
    """Draw error against severity, with one curve for each corruption that a panel lists."""
    rows, panels, clean = plot.rows, plot.panels, plot.clean
    columns = min(len(panels), _PANELS_PER_ROW)
    lines = math.ceil(len(panels) / columns)
    figure.set_size_inches(max(3.4 * columns, 6), 3.3 * lines + 0.8)
    for place, (title, corruptions) in enumerate(panels.items()):
        axes = figure.add_subplot(lines, columns, place + 1)
        for name in corruptions:
            curve(axes, [row for row in rows if row["corruption"] == name], "severity", "error", label=name)
        axes.set(title=title, xlabel="Severity", xticks=sorted(set(_column(rows, "severity"))))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize=8, frameon=False)
    figure.supylabel("Top-1 error (%), with its 95% interval", fontsize=9)
    if clean:
        _draw_clean_line(figure, 100 - clean.top1, clean)


def heatmap(
    axes: Axes, rows: Sequence[Row], colours: str = "RdYlBu_r", limits: tuple[float, float] = (0, 100)
) -> AxesImage:
    """Draw the error at each Fourier frequency, and return the image for use in a colour bar.

    The default scale is always 0 to 100%, so that any two heatmaps can be compared by eye.
    """
    from matplotlib.ticker import MaxNLocator

    frequencies = np.unique(_column(rows, "v"))
    errors = np.reshape(_column(rows, "error"), (len(frequencies), -1))
    half_cell = np.diff(frequencies).mean() / 2 if len(frequencies) > 1 else 0.5
    first, last = frequencies[0] - half_cell, frequencies[-1] + half_cell
    image = axes.imshow(
        errors,
        colours,
        vmin=limits[0],
        vmax=limits[1],
        extent=(first, last, last, first),
        interpolation="nearest",
    )
    for axis in (axes.xaxis, axes.yaxis):
        if len(frequencies) <= _MAX_TICKS:
            axis.set_ticks(
                frequencies[frequencies.tolist().index(0) % 2 :: 2] if len(frequencies) > 9 else frequencies
            )
        else:
            axis.set_major_locator(MaxNLocator(integer=True, symmetric=True))
    return image
