"""The plots of a training run."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchbench._core.text import printable
from benchbench._data.index import evenly
from benchbench._report.plots import render
from benchbench._results.files import atomic_file
from benchbench._train.checkpoint import TrainingState
from benchbench._train.data.loader import BatchLoader
from benchbench._train.methods.ant import NoiseTraining
from benchbench._train.metrics_log import MetricsLog, MetricsRow

CURVES_FILE, NOISE_FILE = "curves.png", "noise.png"
SHOWN_IMAGES = 8


def example_images(held_out: BatchLoader) -> Tensor:
    """Return the few held-out images, in 0..1, on which a generator's noise is shown and measured."""
    positions = evenly(len(held_out.dataset), SHOWN_IMAGES)
    pixels = np.concatenate([held_out.views(held_out.dataset.image(position)) for position in positions])
    return torch.from_numpy(pixels).to(held_out.group.device).permute(0, 3, 1, 2) / 255


def write_plots(training: TrainingState, held_out: BatchLoader, folder: Path) -> None:
    """Write curves.png, and also noise.png if the method has a noise generator."""
    drawings = {CURVES_FILE: partial(_draw_curves, training.metrics_log)}
    if isinstance(method := training.method, NoiseTraining):
        clean = example_images(held_out)
        drawings[NOISE_FILE] = partial(_draw_noise, clean.cpu(), method.with_fixed_noise(clean).cpu())
    title = f"{printable(training.card.name)} after {training.step:,} steps"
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
