"""A folder's results grouped by model, with a unique label for each model."""

from collections import defaultdict
from dataclasses import dataclass

from benchbench._core.precision import arithmetic_of
from benchbench._core.text import composed
from benchbench._metrics.result import Result
from benchbench._report.leaderboard.folder import ResultFile
from benchbench._report.leaderboard.training import DeclaredTraining
from benchbench._results.schema import ModelInfo

# The name of a default run folder ends with this many digits of the identity.
DIGEST_DIGITS = 10


@dataclass(frozen=True)
class ListedModel:
    """One model identity under one name. Its benchmarks may come from several results."""

    label: str
    identity: str
    model: ModelInfo
    precision: str
    training: DeclaredTraining
    results: list[ResultFile]


def listed_models(results: list[ResultFile]) -> list[ListedModel]:
    """Group results by name and identity, and return the models sorted by label."""
    by_name: dict[str, dict[str, list[ResultFile]]] = defaultdict(lambda: defaultdict(list))
    # Pool `trained_on` over all of a model's results, so that one that omits it cannot hide an overlap.
    stated: dict[str, list[str]] = defaultdict(list)
    for stored in sorted(results, key=_fullest_first):
        result = stored.result
        by_name[_name_as_shown(result)][result.identity].append(stored)
        stated[result.identity] += result.model.trained_on or []

    models = []
    for name, namesakes in by_name.items():
        for identity, own in namesakes.items():
            first = own[0].result
            marks = [identity[:DIGEST_DIGITS]] if len(namesakes) > 1 else []
            marks += [first.precision] if arithmetic_of(first.precision) != "fp32" else []
            label = f"{name} ({', '.join(marks)})" if marks else name
            training = DeclaredTraining.of(stated[identity])
            models.append(ListedModel(label, identity, first.model, first.precision, training, own))
    return sorted(models, key=lambda listed: (listed.label.casefold(), listed.label, listed.identity))


def _fullest_first(stored: ResultFile) -> tuple[bool, str]:
    """Return a sort key that puts results with GMACs first and does not depend on file names."""
    return stored.result.model.gmacs is None, stored.result.to_json()


def _name_as_shown(result: Result) -> str:
    """Return the name as Markdown displays it, with each run of spaces as one."""
    return " ".join(composed(result.name).split()) or "unnamed"
