"""The official data sets, as the TOML files in data_manifests/ describe them."""

import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

_PACKAGE = Path(__file__).parent
# A wheel holds the manifests inside the package; a checkout holds them beside it.
_FOLDER = next(
    folder for folder in (_PACKAGE / "data_manifests", _PACKAGE.parent / "data_manifests") if folder.is_dir()
)

EXTRA_GROUP = "extra"


class _Fact(BaseModel):
    """The base of a manifest's records, which are immutable and refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Archive(_Fact):
    """One file of a data set's official download, with its size and hashes where known."""

    file: str
    url: str
    bytes: int | None = None
    md5: str | None = None
    sha256: str | None = None
    variant: str | None = None
    labels: str | None = None
    """The file of its labels, if it is a NumPy array of images."""


class Corruption(_Fact):
    """A corruption's group, the normaliser's error on it, and whether it comes from video."""

    normaliser_error: float | None = None
    group: str | None = None
    video: bool = False


class Normaliser(_Fact):
    """The model whose errors divide CE, such as AlexNet for ImageNet-C."""

    name: str
    clean_error: float | None = None


class SubsetNormaliser(Normaliser):
    """The normaliser of a published subset, with its own error for each corruption."""

    errors: dict[str, float]


class TrendLine(_Fact):
    """A line through the logits of ordinary models' clean and shifted top-1."""

    up_to: float
    """The highest clean top-1 that it covers, in percent. It starts where the line before it ends."""
    slope: float
    intercept: float
    models: int
    scatter: tuple[float, float]
    """The 2.5th and 97.5th percentiles of those models' distances from it, in points."""


class Trend(_Fact):
    """A prediction of top-1 on a shifted set from clean top-1. Effective robustness is measured from it."""

    source: str
    variant: str | None = None
    start: float
    """The lowest clean top-1 that it was fitted on, in percent."""
    lines: tuple[TrendLine, ...]


class Manifest(_Fact):
    """The description of one data set: its credit, layout, classes, size, downloads and corruptions."""

    format: Literal[1]
    title: str
    credit: str
    terms: str
    no_pictures: str | None = None
    """Why its terms rule out showing its images as a model saw them, as a sentence."""
    registration: str | None = None
    folders: tuple[str, ...]
    classes: tuple[str, ...] = ()
    class_aliases: dict[str, str] = {}
    """Other names that well-known copies give to classes, each with the class that it means."""
    other_orders: dict[str, tuple[str, ...]] = {}
    """Other orders of the classes that models are trained in, by the name that --head-classes takes."""
    normalisations: tuple[dict[str, tuple[float, ...]], ...] = ()
    """Each mean and std that models of this set often use."""
    class_groups: dict[str, tuple[str, ...]] = {}
    """For a set with classes of its own, the clean set's classes that count as each."""
    unscored_classes: frozenset[str] = frozenset()
    """The classes of the release that are no part of the benchmark."""
    images: int | None = None
    images_per_class: int | None = None
    pixel_checksums: str | None = None
    """The file that lists the low 16 bits of each image's CRC-32, over its RGB bytes row by row."""
    variant_images: dict[str, int] = {}
    """The number of images in each variant that differs in size from the usual one."""
    index_folders: bool = False
    archives: tuple[Archive, ...] = ()
    unpacking: str | None = None
    """What to do with archives that cannot be read as they are."""
    approximate_bytes: int | None = None
    """The size of the whole download, where the archives' own sizes are not known."""
    severities: tuple[int, ...] = ()
    strength_folders: bool = False
    corruptions: dict[str, Corruption] = {}
    normaliser: Normaliser | None = None
    subsets: dict[str, SubsetNormaliser] = {}
    trend: Trend | None = None

    @property
    def scored_corruptions(self) -> list[str]:
        """The corruptions that the headline metrics average over, which leaves out the extra ones."""
        return [name for name, corruption in self.corruptions.items() if corruption.group != EXTRA_GROUP]

    @property
    def groups(self) -> dict[str, list[str]]:
        """The corruptions in each group, such as noise."""
        groups: dict[str, list[str]] = {}
        for name, corruption in self.corruptions.items():
            if corruption.group:
                groups.setdefault(corruption.group, []).append(name)
        return groups

    def narrowed(self, corruptions: Iterable[str], severities: tuple[int, ...]) -> "Manifest":
        """Return the manifest of only these conditions, all of which count.

        It has no normaliser and no groups, because their figures are defined over all conditions.
        """
        kept = {name: Corruption(video=self.corruptions[name].video) for name in corruptions}
        return self.model_copy(update={"corruptions": kept, "severities": severities, "normaliser": None})

    def of_classes(self, classes: tuple[str, ...], *, keeps_normaliser: bool) -> "Manifest":
        """Return the manifest of only these classes. It keeps the whole set's number of images."""
        facts = {"classes": classes, "title": f"{len(classes):,}-class {self.title}"}
        if keeps_normaliser:
            return self.model_copy(update=facts)
        corruptions = {
            name: Corruption(group=item.group, video=item.video) for name, item in self.corruptions.items()
        }
        return self.model_copy(update={**facts, "corruptions": corruptions, "normaliser": None})

    def of_variant(self, variant: str | None) -> "Manifest":
        """Return the manifest with this variant's number of images."""
        if variant not in self.variant_images:
            return self
        return self.model_copy(update={"images": self.variant_images[variant], "images_per_class": None})

    @property
    def variants(self) -> list[str]:
        """The test sets that share this name and must not be mixed. The usual one is first."""
        return list(dict.fromkeys(archive.variant for archive in self.archives if archive.variant))

    @property
    def usual_archives(self) -> list[Archive]:
        """The archives to download by default, which leave out all variants but the first."""
        return [archive for archive in self.archives if archive.variant in (None, *self.variants[:1])]


@cache
def read_manifest(name: str) -> Manifest:
    """Return the manifest in data_manifests/NAME.toml, with its list of classes loaded."""
    facts = tomllib.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    if "classes" in facts:
        facts["classes"] = _read_words(facts["classes"])
    facts["other_orders"] = {key: _read_words(file) for key, file in facts.get("other_orders", {}).items()}
    return Manifest.model_validate({"classes": list(facts.get("class_groups", ())), **facts})


def _read_words(file: str) -> tuple[str, ...]:
    return tuple((_FOLDER / file).read_text(encoding="utf-8").split())


@cache
def pixel_checksums(file: str) -> frozenset[int]:
    """Return the checksums in the file that a manifest's `pixel_checksums` names."""
    return frozenset(int(word, 16) for word in _read_words(file))


@cache
def subset_manifest(name: str, subset: str) -> Manifest:
    """Return a set's manifest with the normaliser that the subset's published figures use."""
    manifest = read_manifest(name)
    if (normaliser := manifest.subsets.get(subset)) is None:
        return manifest
    corruptions = {
        key: manifest.corruptions[key].model_copy(update={"normaliser_error": error})
        for key, error in normaliser.errors.items()
    }
    return manifest.model_copy(update={"normaliser": normaliser, "corruptions": corruptions})


@cache
def devkit_classes() -> tuple[str, ...]:
    """Return the wnids in the order of the ImageNet devkit's ids, which start at 1."""
    return _read_words("classes/imagenet-devkit.txt")


@cache
def imagenet_indices() -> dict[str, int]:
    """Map each ImageNet wnid to its class index, which is its position among all 1,000 sorted wnids."""
    return {wnid: index for index, wnid in enumerate(read_manifest("imagenet").classes)}
