"""The choice between a file and a folder for `compare --out`, and the protection of a run's files."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from benchbench._core.errors import BenchbenchError
from benchbench._metrics.result import read_result
from benchbench._report.compare.seal import is_comparison
from benchbench._results.files import (
    PAGE_FILE,
    PICTURE_KINDS,
    PLOTS_FOLDER,
    REPORT_FILE,
    RESULT_FILE,
    RUN_FILE,
    check_replaceable,
    plot_path,
    read_json,
    resolved,
)

Format = Literal["table", "markdown", "csv", "latex", "html", "json", "model-card"]

TRAINING_PLOT = "robustness-over-training"
_JSON_FILE = "comparison.json"
FILES: dict[Format, str] = {
    "html": PAGE_FILE,
    "markdown": REPORT_FILE,
    "csv": "comparison.csv",
    "latex": "comparison.tex",
    "json": _JSON_FILE,
}
TABLE_FILES: dict[Format, str] = {
    "latex": "comparison-table.tex",
    "markdown": "comparison-table.md",
    "csv": "comparison-table.csv",
}
_FORMATS = {Path(name).suffix: format for format, name in FILES.items()}
# A folder may have dots in its name, as models do, but hardly these endings.
_OTHER_FILES = (".txt", ".htm", ".pdf", ".png", ".svg", ".tsv", ".xml", ".xlsx", ".docx")


def _is_run_folder(folder: Path) -> bool:
    return (folder / RUN_FILE).exists() or (folder / RESULT_FILE).exists()


def _belongs_to_a_run(file: Path) -> bool:
    if file.name in (RUN_FILE, RESULT_FILE, REPORT_FILE, PAGE_FILE) and _is_run_folder(file.parent):
        return True
    if file.suffix == ".json" and file.is_file():
        with suppress(BenchbenchError):
            return bool(read_result(file))
    return file.parent.name == PLOTS_FOLDER and _is_run_folder(file.parent.parent)


def format_at(path: Path) -> Format | None:
    """Return the format that the path's ending names, or None if the path stands for a folder.

    Raises BenchbenchError for an unsupported ending, a run folder or one of a run's own files.
    """
    target = resolved(path)
    suffix = "" if path.is_dir() else path.suffix.lower()
    if format := _FORMATS.get(suffix):
        if _belongs_to_a_run(target):
            raise BenchbenchError(f"{path} is one of a run's own files. Choose another name with --out.")
        return format
    if suffix in _OTHER_FILES or (path.exists() and not path.is_dir()):
        raise BenchbenchError(
            f"Cannot write a comparison to {path}. "
            f"Give --out a folder, or a file that ends in {', '.join(_FORMATS)}."
        )
    if _is_run_folder(path):
        raise BenchbenchError(
            f"{path} is a run folder, with reports of its own. "
            f"Choose another with --out, such as {path / 'comparison'}."
        )
    return None


def make_room(folder: Path, files: Iterable[Path]) -> None:
    """Refuse to replace others' files, and delete an earlier comparison's, which would pass for new ones."""
    record = folder / _JSON_FILE
    check_replaceable(record, is_comparison)
    earlier = _earlier_plots(folder) if record.exists() else set()
    for file in files:
        if file not in earlier:
            check_replaceable(file, is_comparison)
    for name in TABLE_FILES.values():
        with suppress(BenchbenchError):
            check_replaceable(folder / name, is_comparison)
            earlier.add(folder / name)
    for file in earlier:
        file.unlink(missing_ok=True)


def _earlier_plots(folder: Path) -> set[Path]:
    """Return the paths that the plots of the comparison in a folder may have."""
    names = []
    with suppress(ValueError, LookupError, TypeError):
        # The file may have been edited, so only a plain name is taken from it.
        listed = {figure["benchmark"] for figure in read_json(folder / _JSON_FILE)["figures"]}
        names = [name for name in listed if Path(name).name == name]
    forms = ("{}", "clean-against-{}", "{}-difference")
    plots = (TRAINING_PLOT, *(form.format(name) for name in names for form in forms))
    return {plot_path(folder, name, kind) for name in plots for kind in PICTURE_KINDS}
