"""The rule for which results of one benchmark are comparable, which needs nothing but result.json.

Figures may be ranked, averaged or joined by a line only if `differences` finds none. Pairing image by image
asks only for the same protocol, since it can match the rows themselves.
"""

import json
from collections.abc import Sequence

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.display import describe_attack
from benchbench._benchmarks.geometry import CUT
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.sizes import size_text
from benchbench._core.text import counted, some_of
from benchbench._manifests import EXTRA_GROUP
from benchbench._metrics.metrics import metric_of
from benchbench._metrics.result import Result
from benchbench._results.schema import BenchmarkResult

_CHECKSUM_DIGITS = 10


def protocol_differences(first: Result, second: Result, name: str) -> list[str]:
    """Return how two runs' protocols differ, in phrases such as "input size (224 against 384)"."""
    return list(_protocol_differences(first, second, name).values())


def differences(first: Result, second: Result, name: str, key: str = "") -> dict[str, str]:
    """Return each thing besides the model in which two runs differ, with a phrase that gives both sides.

    `key` names one figure, which may rest on more than the benchmark's own rows.
    """
    found = _protocol_differences(first, second, name)
    ours, theirs = _data(first, name, key), _data(second, name, key)
    found |= {what: what for what in ours | theirs if ours.get(what) != theirs.get(what)}
    if "images" in found:
        sides = (identify_images(result.benchmarks[name]) for result in (first, second))
        found["images"] = f"images ({' against '.join(sides)})"
    return found


def comparable_sets(results: Sequence[Result], name: str, key: str = "") -> list[list[int]]:
    """Split the results into sets within which there are no `differences`, and return their positions."""
    facts = [_protocol(result, name) | _data(result, name, key) for result in results]
    benchmarks = [result.benchmarks[name] for result in results]
    seeds = [fact.pop("seed") for fact in facts]
    sets: list[list[int]] = []
    for place, benchmark in enumerate(benchmarks):
        for alike in sets:
            if facts[alike[0]] == facts[place] and all(
                _are_framed_alike(benchmarks[other], benchmark)
                and (seeds[other] == seeds[place] or _may_differ_in_seed(results[other], results[place]))
                for other in alike
            ):
                alike.append(place)
                break
        else:
            sets.append([place])
    return sets


def clean_set_of(result: Result, name: str, key: str) -> str | None:
    """Return the name of the run's clean benchmark, if this figure depends on it."""
    benchmark = result.benchmarks[name]
    clean = recorded_benchmark(name, benchmark).clean
    return clean if metric_of(key, benchmark).needs_clean_rows and clean in result.benchmarks else None


def describe_images(benchmark: BenchmarkResult) -> str:
    """Return how many images a result rests on, in words."""
    images = counted(benchmark.images, "image")
    if sample := benchmark.sample:
        images = f"{sample.passes:,} passes drawn from {sample.drawn_from:,} images with seed {sample.seed}"
    return images + (f", {len(benchmark.skipped):,} skipped" if benchmark.skipped else "")


def identify_images(benchmark: BenchmarkResult) -> str:
    """Return `describe_images` with the checksum that tells equally many images apart."""
    return f"{describe_images(benchmark)}, checksum {_checksum(benchmark)[:_CHECKSUM_DIGITS]}"


def _protocol(result: Result, name: str) -> dict[str, object]:
    """Return everything besides the model and the images that moves a figure."""
    benchmark = result.benchmarks[name]
    settings, plugin, metrics = benchmark.perturbation, benchmark.plugin, benchmark.plugin_metrics or {}
    size = result.model.input_size
    return {
        "protocol version": benchmark.protocol,
        # An own set has no published protocol, so each model may be shown it in its own way.
        "preprocessing": None if benchmark.classes else benchmark.preprocess,
        "bit depth": benchmark.bit_depth or 16,
        "input size": size if isinstance(size, int) else size_text(size),
        "decoder": benchmark.decoder or "pillow",
        "classes": benchmark.classes and tuple(benchmark.classes),
        "ImageNet classes of the head": benchmark.class_subset and tuple(benchmark.class_subset),
        "variant": benchmark.variant,
        "origin of the files": "generated" if benchmark.generated else "released",
        "subset": benchmark.subset and benchmark.subset.name,
        "chosen corruptions": benchmark.selection and benchmark.selection.corruptions,
        "chosen severities": benchmark.selection and benchmark.selection.severities,
        "normaliser": benchmark.normaliser,
        "how the images were grouped": benchmark.grouping and benchmark.grouping.checksum,
        "clean set": settings and settings.source,
        "seed": settings and settings.seed,
        "eps": settings and settings.eps,
        "frequencies": settings and settings.frequencies and tuple(settings.frequencies),
        "radii": settings and settings.radii and tuple(settings.radii),
        "attack": settings and settings.attack and describe_attack(settings.attack),
        "reference errors": settings and settings.reference and tuple(settings.reference.errors.values()),
        "settings": settings and settings.settings and json.dumps(settings.settings, sort_keys=True),
        "conditions": plugin and tuple(Condition.of(item).key for item in plugin.conditions or ()),
        "class mask": plugin and tuple(plugin.class_names or ()),
        "class groups": plugin and plugin.class_groups and json.dumps([plugin.pooling, plugin.class_groups]),
        "border": next((text.partition(",")[0] for text in benchmark.geometry if text.startswith(CUT)), None),
        "code of the perturbation": plugin and plugin.code,
        "output of the perturbation": settings and settings.fingerprint,
        "headline metrics from plug-ins": tuple(
            f"{name} {item.code}" for name, item in sorted(metrics.items()) if item.headline
        )
        or None,
    }


def _data(result: Result, name: str, key: str) -> dict[str, object]:
    """Return what one figure was computed from, under the words that messages use."""
    benchmark = result.benchmarks[name]
    data: dict[str, object] = {"images": _checksum(benchmark)}
    if benchmark.coverage == "stopped early":
        # The rows at which the gate stopped depend on the model, so such a run is like no other.
        data["where the gate stopped"] = result.identity
    part = key.rpartition(".")[0]
    if part == EXTRA_GROUP or getattr(benchmark.corruptions.get(part), "group", None) == EXTRA_GROUP:
        data["the images of the extra corruptions"] = benchmark.data_checksum
    if key and (clean := clean_set_of(result, name, key)):
        data["the clean images or their protocol"] = _protocol(result, clean) | _data(result, clean, "")
    if record := (benchmark.plugin_metrics or {}).get(key):
        data[f"the code of {key}"] = (record.code, record.percent, record.better)
    return data


def _checksum(benchmark: BenchmarkResult) -> str:
    """Return the checksum of the files and labels behind a result's headline metrics."""
    return benchmark.headline_checksum or benchmark.data_checksum


def _protocol_differences(first: Result, second: Result, name: str) -> dict[str, str]:
    ours, theirs = _protocol(first, name), _protocol(second, name)
    if not _are_framed_alike(*(setups := (first.benchmarks[name], second.benchmarks[name]))):
        ours["preprocessing"], theirs["preprocessing"] = (setup.preprocess for setup in setups)
    if _may_differ_in_seed(first, second):
        ours["seed"] = theirs["seed"]
    return {
        what: f"{what} ({_shown(what, ours[what])} against {_shown(what, theirs[what])})"
        for what in ours
        if ours[what] != theirs[what]
    }


def _may_differ_in_seed(first: Result, second: Result) -> bool:
    """Return whether either run adapted. Its seeds are repeats, each with its own order and its own noise."""
    return bool(first.model.adaptation or second.model.adaptation)


def _are_framed_alike(first: BenchmarkResult, second: BenchmarkResult) -> bool:
    """Return whether two runs of an own set were resized alike, or each as its model would choose."""
    modes = {first.preprocess, second.preprocess}
    # Under none, every image has the model's size, and a squash to that size changes nothing.
    is_untouched = modes == {"none", "squash"}
    are_default = first.preprocess_is_default and second.preprocess_is_default
    return bool(len(modes) == 1 or first.geometry == second.geometry or is_untouched or are_default)


def _shown(what: str, value: object) -> str:
    if value is None:
        return "all" if what.startswith("chosen ") else "none"
    return some_of(value, 9) if isinstance(value, tuple) else str(value)
