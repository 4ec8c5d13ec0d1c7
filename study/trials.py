"""The trials' held-out figures, and the choice of each method's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchbench import load_result
from benchbench._report.document import Cell, Document, Section, Table
from benchbench._report.wording import cells, figure_text
from study.plan import EXTRA_CORRUPTIONS, Method, Plan, Training
from study.runs import Workspace

MAX_CLEAN_LOSS = 1.0


@dataclass(frozen=True)
class Trial:
    """One training's figures on the held-out images, in percent."""

    training: Training
    clean: float
    mean_error: float
    errors: tuple[float, ...] = ()
    """The error under each of the extra corruptions."""
    shares: tuple[float, ...] = ()
    """Under ANT, the largest `noise_cast` and `noise_axis` that were logged."""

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
        )


def choose(trials: Sequence[Trial], control: Trial) -> Trial:
    """Return the trial with the lowest mean error among those within a point of the control's clean top-1.

    If none is within a point, return the one that comes closest.
    """
    allowed = [trial for trial in trials if round(control.clean - trial.clean, 6) <= MAX_CLEAN_LOSS]
    if not allowed:
        return max(trials, key=lambda trial: trial.clean)
    return min(allowed, key=lambda trial: trial.mean_error)


def trials_document(plan: Plan, workspace: Workspace) -> Document:
    """Return the report of every trial. It warns if a recipe differs from the trial that `choose` picks."""
    control = Trial.read(plan.methods[0].trials[0], workspace)
    tables, warnings = [], []
    for method in plan.methods:
        trials = [Trial.read(training, workspace) for training in method.trials]
        chosen = choose(trials, control)
        tables.append(_table(method.title, trials, chosen))
        if not _has_settings_of(method, chosen.training):
            warnings.append(
                f"The seeds of {method.title} ran {method.loaded().name}, whose settings are not those of "
                f"the best trial, {chosen.training.name}."
            )
    ablations = _table("Not candidates", [Trial.read(training, workspace) for training in plan.ablations])
    lead = [
        f"Each trial is {control.training.loaded().name} with the settings shown, and seed 0. It is scored "
        "on the held-out training images, clean and under the four extra corruptions at five severities. "
        "No test image and none of the 15 main corruptions is used here. Figures are in percent.",
        "Bold marks the trial that is chosen: the one with the lowest mean error, among those whose clean "
        f"top-1 is at most {MAX_CLEAN_LOSS:g} point below the control's. If there is none, it is the one "
        "with the highest clean top-1.",
        "Cast and axis are the largest noise_cast and noise_axis in the trial's metrics.csv.",
    ]
    sections = [Section("Choosing the settings", tables), Section("Ablations", [ablations])]
    return Document("The study's trials", lead, sections, warnings, assumptions=[])


def _has_settings_of(method: Method, training: Training) -> bool:
    return method.loaded().fixed_settings() == training.loaded().fixed_settings()


def _table(title: str, trials: Sequence[Trial], chosen: Trial | None = None) -> Table:
    header = ["Trial", "Clean top-1↑", "Mean error↓", *EXTRA_CORRUPTIONS, "Cast", "Axis", "Settings"]
    rows = [
        [
            Cell(trial.training.name, mark="best" if trial is chosen else None),
            *(Cell(figure_text(figure)) for figure in (trial.clean, trial.mean_error, *trial.errors)),
            *([Cell(f"{share:.0f}") for share in trial.shares] or [Cell(""), Cell("")]),
            Cell(" ".join(trial.training.settings)),
        ]
        for trial in trials
    ]
    return Table(title, cells(*header), rows)
