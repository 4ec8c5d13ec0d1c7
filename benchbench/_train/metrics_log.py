"""The metrics of a training run, as metrics.csv and as plots."""

import csv
import io
import json
import statistics
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from benchbench._report.plots import render
from benchbench._results.files import atomic_file, write_text

METRICS_FILE, CURVES_FILE, NOISE_FILE = "metrics.csv", "curves.png", "noise.png"
_COLUMNS = ("step", "epoch", "seconds", "lr", "loss", "val_loss", "val_top1", "val_top1_low", "val_top1_high")

MetricsRow = dict[str, float]


class MetricsLog:
    """The rows of metrics.csv, collected during training.

    It is saved in the checkpoint, so a resumed run neither repeats nor loses a row.
    """

    def __init__(self) -> None:
        self.rows: list[MetricsRow] = []
        self.seconds = 0.0
        self._losses: list[float] = []

    def add_step(self, loss: float, seconds: float) -> None:
        """Record one step's loss and duration."""
        self._losses.append(loss)
        self.seconds += seconds

    def add_row(self, **values: float) -> MetricsRow:
        """Append and return a row, whose loss is the mean over the steps since the previous row."""
        self.rows.append({**values, "seconds": self.seconds, "loss": statistics.fmean(self._losses)})
        self._losses = []
        return self.rows[-1]

    @property
    def validated(self) -> list[MetricsRow]:
        """The rows that have held-out figures."""
        return self.having("val_top1")

    def having(self, column: str) -> list[MetricsRow]:
        """Return the rows that have a value in `column`."""
        return [row for row in self.rows if column in row]

    def write(self, folder: Path) -> None:
        """Write metrics.csv in `folder`."""
        text = io.StringIO()
        # A method's own columns come last, so that the others are in the same place for every method.
        columns = dict.fromkeys([*_COLUMNS, *(key for row in self.rows for key in row)])
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        for row in self.rows:
            writer.writerow({key: value if key == "step" else f"{value:.6g}" for key, value in row.items()})
        write_text(folder / METRICS_FILE, text.getvalue())

    def state(self) -> str:
        """Return the log as JSON, for the checkpoint."""
        return json.dumps({"rows": self.rows, "seconds": self.seconds, "losses": self._losses})

    def restore(self, state: str) -> None:
        """Load what `state` returned."""
        content = json.loads(state)
        self.rows, self.seconds, self._losses = content["rows"], content["seconds"], content["losses"]


def write_plots(
    metrics_log: MetricsLog, clean: Tensor, noisy: Tensor | None, title: str, folder: Path
) -> None:
    """Write curves.png, and also noise.png if the method gave `noisy` forms of the `clean` images."""
    drawings = {CURVES_FILE: partial(_draw_curves, metrics_log)}
    if noisy is not None:
        drawings[NOISE_FILE] = partial(_draw_noise, clean.cpu(), noisy.cpu())
    for name, draw in drawings.items():
        with atomic_file(folder / name) as stream:
            stream.write(render(draw, [title], kinds=["png"])["png"])


def _columns(rows: list[MetricsRow], *names: str) -> list[list[float]]:
    return [[row[name] for row in rows] for name in ("epoch", *names)]


def _draw_curves(metrics_log: MetricsLog, figure: Figure) -> None:
    noise_rows = metrics_log.having("noise_cast")
    figure.set_size_inches((10, 6.2) if noise_rows else (10, 3.2))
    loss, top1, rate, *noise = figure.subplots(2, 2).flat if noise_rows else figure.subplots(1, 3)
    few = {"marker": "."} if len(metrics_log.rows) == 1 else {}
    loss.plot(*_columns(metrics_log.rows, "loss"), label="Training, augmented", **few)
    loss.plot(*_columns(metrics_log.validated, "val_loss"), marker=".", label="Held out, clean")
    loss.legend(frameon=False)
    top1.plot(*_columns(metrics_log.validated, "val_top1"), marker=".", color="C1")
    top1.fill_between(
        *_columns(metrics_log.validated, "val_top1_low", "val_top1_high"), color="C1", alpha=0.2, lw=0
    )
    rate.plot(*_columns(metrics_log.rows, "lr"), **few)
    labels = {loss: "Loss", top1: "Held-out top-1 (%), 95% interval", rate: "Learning rate"}
    for axes in noise:
        lone = {"marker": "."} if len(noise_rows) == 1 else {}
        axes.plot(*_columns(noise_rows, "noise_axis"), color="C2", label="Along its main colour axis", **lone)
        axes.plot(*_columns(noise_rows, "noise_cast"), color="C3", label="In a colour cast", **lone)
        axes.set_ylim(-3, 103)
        axes.legend(frameon=False)
        labels[axes] = "Share of the noise's energy (%)"
    for axes, label in labels.items():
        axes.set(xlabel="Epoch", ylabel=label, xlim=(0, None))
        axes.grid(alpha=0.3)


def _draw_noise(clean: Tensor, noisy: Tensor, figure: Figure) -> None:
    figure.set_size_inches(max(4, 1.2 * len(clean) + 0.4), 4)
    rows = {"Clean": clean, "Noise (grey is 0)": (0.5 + noisy - clean).clamp(0, 1), "Noisy": noisy}
    grid = figure.subplots(len(rows), len(clean), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for line, (label, images) in zip(grid, rows.items(), strict=True):
        line[0].set_ylabel(label)
        for axes, image in zip(line, images, strict=True):
            axes.imshow(image.permute(1, 2, 0).numpy(), interpolation="nearest")
