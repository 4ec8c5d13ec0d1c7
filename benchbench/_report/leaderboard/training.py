"""The meaning of the words of --trained-on, and flags for training that resembles a benchmark."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from benchbench._core.text import composed, loosely

NOT_STATED = "not stated"

_NOISES = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise", "iso_noise", "low_light"),
    *("blue_noise_sample", "brownish_noise", "perlin_noise", "plasma_noise", "noise"),
)
_BLURS = (
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("near_focus", "far_focus", "xy_motion_blur", "z_motion_blur", "blur"),
)
# The corruptions that each effect resembles. A benchmark without corruptions is matched by its `resembles`.
# To flag training on a new built-in benchmark, add its corruptions here, or set its `resembles` to one of
# the names in these tuples.
EFFECTS: dict[str, tuple[str, ...]] = {
    "noise": _NOISES,
    "blur": _BLURS,
    "brightness": ("brightness", "flash", "low_light"),
    "contrast": ("contrast",),
    "sharpness": _BLURS,
    "weather": ("snow", "frost", "fog", "spatter", "fog_3d"),
    "warping": ("elastic_transform", "caustic_refraction"),
    "pixelation": ("pixelate",),
    "compression": ("jpeg_compression", "h265_abr", "h265_crf"),
    "posterising": ("color_quant",),
    "occlusion": ("checkerboard_cutout",),
    "fractals": ("plasma_noise",),
    "learnt distortions": (*_NOISES, *_BLURS),
    "attacks": ("attacks",),
}


class Method(NamedTuple):
    """One kind of training augmentation, with the effects that it has on images."""

    word: str
    effects: tuple[str, ...] = ()
    spellings: str = ""
    """A pattern for its other names, in lower case and without hyphens, underscores or spaces."""


_ANT = r"(gaussian|speckle)?(ant|adversarialnoise(training)?)(gaussian|speckle)?(1x1|3x3)?"
_POLICY = ("brightness", "contrast", "sharpness", "posterising")
_NONE = Method("none")
# A new word also goes in docs/papers.md, which a test checks.
METHODS = (
    Method("gaussian-noise", ("noise",), "gauss(ian)?"),
    Method("speckle-noise", ("noise",), "speckle"),
    Method("noise", ("noise",), "(shot|impulse|uniform|patch)noise|patch(gaussian|uniform)|noisymix"),
    Method("ant", ("noise",), _ANT),
    Method("conditional-ant", ("noise",), f"(gaussian|speckle)?cond(itional)?{_ANT}"),
    Method("pgd", ("attacks",), "pgdat|fgsm|trades|adversarialtraining"),
    # timm names its policies as in rand-m9-mstd0.5-inc1 and augmix-m5-w3-d2.
    Method("randaugment", _POLICY, r"randaug|rand(augment)?m\d.*"),
    Method("autoaugment", _POLICY, "autoaug"),
    Method("trivialaugment", _POLICY, "trivialaugmentwide|tawide"),
    Method("colour-jitter", ("brightness", "contrast"), "colorjitter"),
    Method("three-augment", ("blur", "brightness", "contrast"), "(three|3)aug(ment)?|3a"),
    Method("augmix", ("posterising",), "originalaugmix|augmixoriginal"),
    Method("timm-augmix", _POLICY, r"augmixtimm|torchvisionaugmix|augmixm\d.*"),
    Method("pixmix", ("posterising", "fractals")),
    Method("pixmix-generated", ("posterising", "fractals")),
    Method("prime", ("blur", "brightness", "contrast", "warping")),
    Method("deepaugment", ("learnt distortions",), "deepaug"),
    Method("erasing", ("occlusion",), "randomeras(e|ing)|cutout"),
    Method("blur", ("blur",), "(gaussian|defocus|glass|motion|zoom)blur"),
    Method("brightness", ("brightness",)),
    Method("contrast", ("contrast",)),
    Method("weather", ("weather",), "snow|frost|fog"),
    Method("elastic", ("warping",), "elastictransform"),
    Method("pixelate", ("pixelation",)),
    Method("jpeg", ("compression",), "jpegcompression"),
    Method("stylisation", (), "styli[sz](ation|ed(imagenet)?)|sin"),
    Method("mixup"),
    Method("cutmix"),
    Method("repeated-augmentation", (), "repeatedaug"),
    Method("crop", (), "random(resized)?crop"),
    Method("flip", (), "hflip|(random)?horizontalflip"),
    _NONE,
)


def _method_named(word: str) -> Method | None:
    key = loosely(word)
    for method in METHODS:
        if key == loosely(method.word) or re.fullmatch(method.spellings, key):
            return method
    return None


@dataclass(frozen=True)
class DeclaredTraining:
    """What a model is declared to be trained on: known methods, and words that are not known."""

    methods: tuple[Method, ...]
    unjudged: tuple[str, ...]

    @classmethod
    def of(cls, statements: Iterable[str]) -> "DeclaredTraining":
        """Parse statements such as "randaugment,mixup". "none" is dropped if anything else is stated."""
        parts = {part.strip() for statement in statements for part in re.split(r"[,;+]", statement)}
        named = {composed(part): _method_named(part) for part in parts if loosely(part)}
        found = set(named.values())
        if len(found) > 1:
            found.discard(_NONE)
        return cls(
            tuple(method for method in METHODS if method in found),
            tuple(sorted(word for word, method in named.items() if method is None)),
        )

    @classmethod
    def pooled(cls, trainings: Iterable["DeclaredTraining"]) -> "DeclaredTraining":
        """Return all that any of these declares."""
        return cls.of(str(item) for item in trainings if item.is_stated)

    @property
    def is_stated(self) -> bool:
        """Whether anything at all was declared."""
        return bool(self.methods or self.unjudged)

    def __str__(self) -> str:
        return ", ".join([*(method.word for method in self.methods), *self.unjudged]) or NOT_STATED

    def overlap_with(self, tests: Collection[str]) -> str:
        """Return the text of the "Training overlap" column for these corruptions.

        It is "none" only when something was stated, every word is known and no effect overlaps.
        """
        if not self.is_stated:
            return NOT_STATED
        used = {effect for method in self.methods for effect in method.effects}
        shared = [effect for effect in effects_tested_by(tests) if effect in used]
        signs = "\N{WARNING SIGN}" * (2 if "noise" in shared else 1)
        flags = [f"{signs} {', '.join(shared)}"] if shared else []
        flags += [f"unjudged: {', '.join(self.unjudged)}"] if self.unjudged else []
        return "; ".join(flags) or "none"


def effects_tested_by(tests: Collection[str]) -> list[str]:
    """Return the training effects that resemble any of these corruptions."""
    return [effect for effect, resembled in EFFECTS.items() if any(test in tests for test in resembled)]
