"""The splits that a Hub set's card, its README.md, assigns to its files."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, describe
from benchbench._data.containers.base import is_image, is_packed
from benchbench._data.listing.layout import split_named
from benchbench._data.listing.stated_splits import choose_split

CARD = "README.md"
_CONFIGS = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def follows_card(benchmark: Benchmark) -> bool:
    """Return whether a card's splits matter. The official shifted sets have no training images."""
    return benchmark.is_clean or benchmark.is_custom


def in_card_split(
    benchmark: Benchmark, folder: Path, files: Sequence[str], where: object
) -> tuple[list[str], str | None]:
    """Return the files without the images of other splits, and the split, if the folder's card gives one."""
    card = folder / CARD
    configs = _configs(card) if follows_card(benchmark) and card.is_file() else []
    data = [file for file in files if is_image(file) or is_packed(file)] if configs else []
    # Another configuration counts only where the path that was given leaves out the default one's files.
    splits = _files_by_split([config for config in configs if config[0]], data) or _files_by_split(
        configs, data
    )
    if not splits or (split := choose_split(benchmark, splits, f"The card of {where}")) is None:
        return list(files), None
    others = set(data) - splits[split]
    if split_named(split) != "train":
        others = others.union(*(found for name, found in splits.items() if split_named(name) == "train"))
    return [file for file in files if file not in others], split


_Config = tuple[bool, list[tuple[str, str]]]
"""Whether a configuration is the default, and the split and pattern of each of its entries."""


def _configs(card: Path) -> list[_Config]:
    import yaml

    header = _CONFIGS.match(card.read_text("utf-8-sig", "replace"))
    if not (header and re.search(r"^configs:", header[1], re.MULTILINE)):
        return []
    try:
        return [
            (bool(config.get("default")) or config.get("config_name") == "default", list(_patterns(config)))
            for config in yaml.safe_load(header[1])["configs"] or ()
        ]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise BenchbenchError(
            f"Cannot read the splits under 'configs' in {card} ({describe(error)}). Correct it, or name the "
            "held-out split's own files."
        ) from None


def _patterns(config: Any) -> Iterator[tuple[str, str]]:
    entries = config.get("data_files") or ()
    if isinstance(entries, dict):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    for entry in entries:
        if isinstance(entry, dict):
            for path in [entry["path"]] if isinstance(entry["path"], str) else entry["path"]:
                yield str(entry["split"]), str(PurePosixPath(config.get("data_dir") or "", path))


def _files_by_split(configs: list[_Config], files: list[str]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for split, pattern in (entry for _, entries in configs for entry in entries):
        # fnmatch's star crosses folders, which only a double star may.
        depth, glob = None if "**" in pattern else pattern.count("/"), pattern.replace("**/", "*")
        if matches := {
            file for file in files if fnmatchcase(file, glob) and depth in (None, file.count("/"))
        }:
            found.setdefault(split, set()).update(matches)
    return found
