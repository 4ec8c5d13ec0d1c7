"""The trials' held-out figures, and the choice of each method's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchbench import load_result
from benchbench._report.document import Cell, Document, Section, Table
from benchbench._report.wording import cells, figure_text
from benchbench._train.checkpoint import CHECKPOINT_FILE, read_checkpoint
from study.plan import EXTRA_CORRUPTIONS, Method, Plan, Training
from study.runs import Workspace


@dataclass(frozen=True)
class Trial:
    """One training's figures on the held-out images, in percent."""

    training: Training
    clean: float
    mean_error: float
    errors: tuple[float, ...]
    """The error under each of the extra corruptions."""
    shares: tuple[float, ...]
    """Under ANT, the largest `noise_cast` and `noise_axis` that were logged."""
    has_collapsed: bool

    @classmethod
    def read(cls, training: Training, workspace: Workspace) -> "Trial":
        """Return the figures of a finished trial."""
        benchmarks = load_result(workspace.run_folder(training.name)).benchmarks
        corrupted, log = benchmarks["corruptions"], workspace.logged(training.name)
        columns = [column for column in ("noise_cast", "noise_axis") if column in log[0]]
        return cls(
            training,
            benchmarks["cifar10"].metrics["top1"].value,
            corrupted.metrics["mean_error"].value,
            tuple(corrupted.corruptions[name].error.value for name in EXTRA_CORRUPTIONS),
            tuple(max(float(row[column]) for row in log if row[column]) for column in columns),
            bool(read_checkpoint(workspace.training_folder(training.name) / CHECKPOINT_FILE).card.collapse),
        )


def trials_document(plan: Plan, workspace: Workspace) -> Document:
    """Return the report of every trial. It warns if a recipe differs from its method's best trial."""
    tables, warnings = [], []
    for method in plan.methods:
        trials = [Trial.read(training, workspace) for training in method.trials]
        chosen = min(trials, key=lambda trial: (trial.has_collapsed, trial.mean_error))
        tables.append(_table(method.title, trials, chosen))
        if not _has_settings_of(method, chosen.training):
            warnings.append(
                f"The seeds of {method.title} ran {method.loaded().name}, whose settings are not those of "
                f"the best trial, {chosen.training.name}."
            )
    lead = [
        f"Each trial is {plan.methods[0].loaded().name} with the settings shown, and seed 0. It is scored "
        "on the held-out training images, clean and under the four extra corruptions at five severities. "
        "No test image and none of the 15 main corruptions is used here. Figures are in percent.",
        "Bold marks the trial whose settings the method's recipe has. It has the lowest mean error among "
        "those whose generator did not collapse. Each ran once, so a gap of a few tenths may be chance.",
        "Cast and axis are the largest noise_cast and noise_axis in the trial's metrics.csv.",
    ]
    return Document("The study's trials", lead, [Section("By method", tables)], warnings, assumptions=[])


def _has_settings_of(method: Method, training: Training) -> bool:
    return method.loaded().fixed_settings() == training.loaded().fixed_settings()


def _table(title: str, trials: Sequence[Trial], chosen: Trial) -> Table:
    header = [
        "Trial",
        "Clean top-1↑",
        "Mean error↓",
        *EXTRA_CORRUPTIONS,
        "Cast",
        "Axis",
        "Collapsed",
        "Settings",
    ]
    rows = [
        [
            Cell(trial.training.name, mark="best" if trial is chosen else None),
            *(Cell(figure_text(figure)) for figure in (trial.clean, trial.mean_error, *trial.errors)),
            *([Cell(f"{share:.0f}") for share in trial.shares] or [Cell(""), Cell("")]),
            Cell(("yes" if trial.has_collapsed else "no") if trial.shares else ""),
            Cell(" ".join(trial.training.settings)),
        ]
        for trial in trials
    ]
    return Table(title, cells(*header), rows)
