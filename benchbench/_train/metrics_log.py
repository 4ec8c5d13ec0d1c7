"""The training metrics, which are written to metrics.csv."""

import csv
import io
import json
import statistics
from pathlib import Path

from benchbench._results.files import write_text

METRICS_FILE = "metrics.csv"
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
