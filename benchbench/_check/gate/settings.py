"""The options of a gate: the user's, and what the baseline recorded wherever nothing else is stated."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from pydantic.dataclasses import dataclass

from benchbench._benchmarks.builtin.data_sets import Custom
from benchbench._benchmarks.own_tests import OWN_CORRUPTION_SET
from benchbench._benchmarks.registry import COMPUTED, DATA_SETS, benchmark_name, recorded_benchmark
from benchbench._check.gate.tracks import benchmarks_for
from benchbench._check.rules import Rules
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import warn
from benchbench._eval.config import Config
from benchbench._metrics.result import Result
from benchbench._options import DataOptions, ModelOptions, Options
from benchbench._results.files import predictions_path
from benchbench._results.folder import note_attempt
from benchbench._results.rows import read_rows


@dataclass(frozen=True, kw_only=True)
class _CandidateOptions(ModelOptions):
    """The options of a model that is held to a baseline."""

    of_baseline: Mapping[str, Any] = field(default_factory=dict)

    @property
    def inherited(self) -> Mapping[str, Any]:
        """The baseline's preprocessing. A trial of other values could repair a broken model."""
        return self.of_baseline


def options_for(baseline: Result, rules: Rules, filed: Config, given: Mapping[str, Any]) -> Options:
    """Return the options for the benchmarks that the rules read. Raise for what the gate cannot do."""
    names, stated = benchmarks_for(baseline, rules), {*filed.keywords, *given}
    stated |= {"preprocess"} if "transform" in stated else set()
    stated |= {"probe_k"} if "probe" in stated else set()
    recorded = {key: value for key, value in _recorded(baseline, names).items() if key not in stated}
    options = filed.options({**recorded, **given})
    if (out := options.run.out) and "out" not in given and _holds_an_eval(out, names):
        # The settings file serves `eval` too.
        options = replace(options, run=replace(options.run, out=Path(f"{out}-gate")))
    _check(options, baseline, names)
    if rules.benchmarks is None:
        _check_nothing_is_dropped(options.data, baseline)

    # Shifts and perturbations all run unless --benchmarks names some, so those without a rule are dropped.
    shifts, perturbations = (
        tuple(item for item in named or () if item[0] in names)
        for named in (options.data.shifts, options.data.perturbations)
    )
    listed = tuple(Custom.name if name == OWN_CORRUPTION_SET else name for name in names)
    data = replace(options.data, shifts=shifts, perturbations=perturbations, benchmarks=listed)
    data = replace(data, quick=False, sample=None, accept=(*data.accept, *rules.accept))
    if not any(baseline.benchmarks[name].selection for name in names):
        data = replace(data, corruptions=None, severities=None)
    taken = {"mean", "std", "channels", "interpolation", "input_size"}
    was_used = any(":" in item.preprocess for item in baseline.benchmarks.values())
    is_stated = baseline.model.crop_pct and (was_used or not baseline.model.crop_is_usual)
    if data.preprocess == "native" or (is_stated and _each_model_chooses(baseline)):
        taken |= {"crop_pct", "crop_mode"}
    model = _CandidateOptions(**vars(options.model), of_baseline=baseline.model.model_dump(include=taken))
    computed = filter(None, (baseline.benchmarks[name].perturbation for name in names))
    resizes_first = not any(item.resized_afterwards for item in computed)
    return replace(options, data=data, model=model, resizes_first=resizes_first)


def _holds_an_eval(folder: Path, names: list[str]) -> bool:
    for name in names:
        with suppress(BenchbenchError):
            if not read_rows(predictions_path(folder, name), ["partner"]).header.by_gate:
                return True
    return False


def _each_model_chooses(baseline: Result) -> bool:
    """Return whether the baseline's crop was its model's own, so that a candidate may state another."""
    return any(item.preprocess_is_default for item in baseline.benchmarks.values())


def _recorded(baseline: Result, names: list[str]) -> dict[str, Any]:
    """Return the keywords of `evaluate` that these benchmarks of a baseline record."""
    results = [baseline.benchmarks[name] for name in names]
    records = [*(item.perturbation for item in results), *(item.sample for item in results)]
    chosen = [item.selection for item in results if item.selection]
    named = zip(names, results, strict=True)
    own = [item for name, item in named if recorded_benchmark(name, item).source.is_custom]
    # Sets that their authors cropped are standard whatever was asked for.
    crop = next((item.preprocess for item in results if item.preprocess != "standard"), "standard")
    found = {
        "seed": next((record.seed for record in records if record and record.seed is not None), None),
        "corruptions": list(dict.fromkeys(name for item in chosen for name in item.corruptions)) or None,
        "severities": sorted({level for item in chosen for level in item.severities}) or None,
        "preprocess": None if crop == "transform" or _each_model_chooses(baseline) else crop,
        "group_by": next(
            (item.grouping.columns for item in results if item.grouping and item.grouping.groups), None
        ),
        "probe": baseline.model.probe and baseline.model.probe.kind,
        "probe_k": baseline.model.probe and baseline.model.probe.k,
        "bit_depth": next((item.bit_depth for item in own), None),
        "exif": next((item.exif or "ignore" for item in own), None),
        # These are in the order of the outputs, unless the baseline's model had names of its own.
        "classes": None if baseline.model.classes_sha256 else next((item.classes for item in own), None),
    }
    return {key: value for key, value in found.items() if value is not None}


def _check(options: Options, baseline: Result, names: list[str]) -> None:
    out = options.run.out
    if out and baseline._folder and out.resolve() == baseline.path.resolve():
        raise BenchbenchError(
            f"{out} is the baseline, which the gate would write over. Give another {option('out')}."
        )
    if out:
        note_attempt(out, names)
    if options.run.adapt or baseline.model.adaptation:
        raise BenchbenchError(
            "The gate scores a few rows of each condition and stops early, but a model that adapts needs its "
            f"whole stream. Run `benchbench eval` with {option('adapt')} and then `benchbench check`"
            + ("." if options.run.adapt else f", or gate on a baseline that ran without {option('adapt')}.")
        )
    if (options.run.devices or 1) > 1 or options.data.skip_unreadable:
        flag = option("skip_unreadable", True) if options.data.skip_unreadable else option("devices")
        raise BenchbenchError(f"The gate scores each of the baseline's rows on one device. Leave {flag} out.")
    if options.run.gallery:
        warn("The gate writes no gallery. Run `benchbench gallery RUN --baseline RUN` after it.")
    for name in names:
        if name not in (*DATA_SETS, *COMPUTED, OWN_CORRUPTION_SET, *options.data.own_names):
            raise BenchbenchError(
                f"The baseline has {name}, which this command does not define. Give its {option('shifts')}, "
                f"{option('perturbations')} or {option('plugin')}, or leave it out with "
                f"{option('benchmarks')}."
            )


def _check_nothing_is_dropped(data: DataOptions, baseline: Result) -> None:
    """Raise, as `check` would after `eval`, if the options name a benchmark that the baseline lacks."""
    own = [name for name, _ in (*data.running(data.shifts), *data.running(data.perturbations))]
    asked = data.other_benchmarks if data.benchmarks else [name for name, _ in data.data or ()]
    # A clean set may be given only for other benchmarks to be computed from.
    stored = baseline.benchmarks.items()
    sources = {
        recorded_benchmark(name, item).clean for name, item in stored if item.perturbation or item.plugin
    }
    for name in (*map(benchmark_name, asked or ()), *own):
        if name not in (*baseline.benchmarks, *sources):
            raise BenchbenchError(
                f"The baseline has no {name}, so the gate cannot hold the model to it. Make the baseline "
                f"again with {name}, or leave it out with {option('benchmarks')}."
            )
