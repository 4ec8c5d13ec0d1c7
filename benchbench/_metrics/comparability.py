"""The decision whether two results of one benchmark compare, which needs nothing but result.json."""

import json

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.display import describe_attack
from benchbench._benchmarks.geometry import CUT
from benchbench._core.sizes import size_text
from benchbench._core.text import counted, some_of
from benchbench._metrics.result import Result
from benchbench._results.schema import BenchmarkResult


def protocol_of(result: Result, name: str) -> dict[str, object]:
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


def images_of(benchmark: BenchmarkResult) -> str:
    """Return a checksum of the files and labels behind a result's headline metrics."""
    return benchmark.headline_checksum or benchmark.data_checksum


def protocol_differences(first: Result, second: Result, name: str) -> list[str]:
    """Return how two runs differ, in phrases such as "input size (224 against 384)"."""
    ours, theirs = protocol_of(first, name), protocol_of(second, name)
    if not _are_framed_alike(*(setups := (first.benchmarks[name], second.benchmarks[name]))):
        ours["preprocessing"], theirs["preprocessing"] = (setup.preprocess for setup in setups)
    return [
        f"{key} ({_shown(key, ours[key])} against {_shown(key, theirs[key])})"
        for key in ours
        if ours[key] != theirs[key]
    ]


def _are_framed_alike(first: BenchmarkResult, second: BenchmarkResult) -> bool:
    """Return whether two runs saw the same pixels of an own set, or each those of its model's own choice."""
    # Under none, every image has the model's size, and a squash to that size changes nothing.
    is_untouched = {first.preprocess, second.preprocess} == {"none", "squash"}
    are_default = first.preprocess_is_default and second.preprocess_is_default
    return bool(first.geometry == second.geometry or is_untouched or are_default)


def describe_images(benchmark: BenchmarkResult) -> str:
    """Return how many images a result rests on, in words."""
    images = counted(benchmark.images, "image")
    if sample := benchmark.sample:
        images = f"{sample.passes:,} passes drawn from {sample.drawn_from:,} images with seed {sample.seed}"
    return images + (f", {len(benchmark.skipped):,} skipped" if benchmark.skipped else "")


def _shown(key: str, value: object) -> str:
    if value is None:
        return "all" if key.startswith("chosen ") else "none"
    return some_of(value, 9) if isinstance(value, tuple) else str(value)
