"""The results, published figures and seed groups in a leaderboard's folder, at any depth."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import warn
from benchbench._core.text import composed
from benchbench._core.user_files import MAX_TOML_BYTES, read_toml, validated
from benchbench._metrics.metrics import headline_metrics
from benchbench._metrics.migration import migrated
from benchbench._metrics.result import Result
from benchbench._report.compare.find_runs import walk
from benchbench._report.published import Publication, read_publication
from benchbench._results.files import RESULT_FILE, RUN_FILE, check_format, read_json
from benchbench._results.folder import RESULT_FORMAT, read_unfinished

PUBLISHED_FOLDER = "published"
SEED_GROUPS_FILE = "seed-groups.toml"
SEED_GROUPS_FORMAT: Final = 1

# A result names its format at its start.
_SEARCHED_JSON_BYTES = 65_536
_WAY_OUT = "Restore it, run its eval command again, or move it out of the folder."
# Other programs' files have a name or a format too, and run.json has most of a result's keys.
_OWN_KEYS = {"identity", "benchmarks"}
_SHARED_KEYS = {"format", "name", "model", "precision", "environments"}
_REMAINS_OF_A_RESULT = re.compile(rb'"(format|identity|benchmarks)"|\A(\W*\Z|version https://git-lfs)')


@dataclass(frozen=True)
class ResultFile:
    """One result, together with the file that it was read from."""

    file: Path
    """The file's path, which is used in messages only and never appears on the page."""
    result: Result


_Text = Annotated[str, Field(min_length=1, max_length=1000)]


class _GroupsFile(BaseModel):
    """The content of seed-groups.toml: a pattern of model names for each group's name."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    format: Literal[1]
    groups: dict[_Text, _Text]


@dataclass(frozen=True)
class GroupPattern:
    """A seed group's name, and the pattern that its models' names match."""

    name: str
    pattern: str
    file: Path
    """The file's path, which is used in messages only and never appears on the page."""

    def matches(self, model_name: str) -> bool:
        """Return whether a model of this name is a member. Letter case is ignored."""
        return fnmatchcase(composed(model_name).casefold(), composed(self.pattern).casefold())


@dataclass(frozen=True)
class LeaderboardFolder:
    """The results, publications and seed groups in a folder."""

    results: list[ResultFile]
    publications: list[Publication]
    groups: list[GroupPattern]


def read_folder(folder: Path) -> LeaderboardFolder:
    """Read all results and published figures under a folder. A damaged one is an error."""
    if not folder.is_dir():
        state = "is not a folder" if folder.exists() else "does not exist"
        raise BenchbenchError(f"{folder} {state}. Name a folder that holds run folders or result files.")
    results, publications, groups = [], [], []
    for file in _files_in(folder):
        if file.suffix.lower() == ".json":
            results += [ResultFile(file, _checked(file, content)) for content in _results_in(file)]
        elif file.name.lower() == SEED_GROUPS_FILE:
            groups += _read_seed_groups(file)
        elif file.suffix.lower() == ".toml" and _is_published(file):
            publications.append(read_publication(file))
    if not results and not publications:
        raise BenchbenchError(
            f"{folder} holds no results. Add a run with: benchbench eval MODEL --out {folder / 'NAME'}"
        )
    return LeaderboardFolder(results, publications, groups)


def _read_seed_groups(file: Path) -> list[GroupPattern]:
    """Read and validate one file of groups."""
    content = read_toml(file, "file of seed groups")
    check_format(file, content.get("format"), SEED_GROUPS_FORMAT)
    written = validated(_GroupsFile, content, str(file))
    return [GroupPattern(name, pattern, file) for name, pattern in written.groups.items()]


def _is_published(file: Path) -> bool:
    """Return whether a TOML file holds published figures, and not a recipe or rules."""
    if PUBLISHED_FOLDER in (file.parent.name.lower(), file.parent.resolve().name.lower()):
        return True
    stored = _start_of(file, MAX_TOML_BYTES)
    return b"[[tables]]" in stored and b"citation" in stored


def _start_of(file: Path, size: int) -> bytes:
    """Return the file's first bytes, to search. Without its zero bytes, UTF-16 reads as ASCII."""
    with file.open("rb") as stream:
        return stream.read(size).replace(b"\0", b"")


def _files_in(folder: Path) -> Iterator[Path]:
    for here, _, files in walk(folder):
        if RUN_FILE in files and RESULT_FILE not in files:
            warn(f"{here} has a {RUN_FILE} and no {RESULT_FILE}. Has its run finished?")
        elif RUN_FILE in files and (reason := read_unfinished(here).explain(here)):
            warn(reason)
        for file in (here / file for file in sorted(files) if not file.startswith(".")):
            if not file.exists():
                warn(f"Left out {file}, a link that leads nowhere.")
            elif file.is_file():
                yield file


def _results_in(file: Path) -> list[Any]:
    is_named_so = file.name.lower() == RESULT_FILE
    try:
        content = read_json(file)
    except ValueError as error:
        if is_named_so or _REMAINS_OF_A_RESULT.search(_start_of(file, _SEARCHED_JSON_BYTES)):
            raise BenchbenchError(f"Cannot read {file} as JSON ({describe(error)}). {_WAY_OUT}") from None
        warn(f"Left out {file}, which is neither valid JSON nor like a result ({describe(error)}).")
        return []
    # `eval --json` prints a list for several models.
    items = content if isinstance(content, list) and content else [content]
    return items if is_named_so or any(map(_is_like_a_result, items)) else []


def _is_like_a_result(content: object) -> bool:
    if not isinstance(content, dict):
        return False
    own, shared = len(content.keys() & _OWN_KEYS), len(content.keys() & _SHARED_KEYS)
    is_newer = isinstance(content.get("format"), int) and content["format"] > RESULT_FORMAT
    return own > 0 and (own + shared >= 4 or is_newer)


def _checked(file: Path, content: Any) -> Result:
    def invalid(cause: str) -> BenchbenchError:
        return BenchbenchError(f"{file} is not a valid result ({cause}). {_WAY_OUT}")

    if isinstance(content, dict):
        check_format(file, content.get("format"), RESULT_FORMAT)
    try:
        result = Result.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid(f"{'.'.join(map(str, first['loc'])) or 'top level'}: {first['msg']}") from None
    if not result.benchmarks:
        raise invalid("it has no benchmark")
    for name, benchmark in result.benchmarks.items():
        try:
            recorded_benchmark(name, benchmark)
        except BenchbenchError as error:
            raise BenchbenchError(f"{file}: {error}") from None
        headlines = [benchmark.metrics[key] for key in headline_metrics(benchmark)]
        is_explained = benchmark.warnings or benchmark.withheld
        if not (headlines or is_explained or benchmark.coverage in ("incomplete", "stopped early")):
            raise invalid(f"{name} has no headline metric")
        if not all(metric.low <= metric.value <= metric.high for metric in headlines):
            raise invalid(f"a figure of {name} lies outside its own interval")
        if not benchmark.data_checksum:
            raise invalid(f"{name} does not say which images it ran on")
    return migrated(result._kept_in(file.parent))
