"""The loader for open_clip's models, which run as zero-shot classifiers."""

import hashlib
import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from benchbench._core.errors import BenchbenchError, describe, log, option
from benchbench._core.extras import import_extra
from benchbench._core.notices import note
from benchbench._core.text import suggestion
from benchbench._manifests import imagenet_indices
from benchbench._models.checkpoint.files import read_json
from benchbench._models.checkpoint.keys import State, unwrapped
from benchbench._models.checkpoint.strict_loading import differences_from, load_strictly
from benchbench._models.identify.architecture import SkipInitialisation
from benchbench._models.loaded_model import LoadedModel, weights_digest
from benchbench._models.preprocessing import HALVES, PreprocessingHints, crop_settings, from_timm_config
from benchbench._options import ModelOptions
from benchbench._results.schema import Identification

PREFIX = "open_clip:"
CONFIG = "open_clip_config.json"
WEIGHT_NAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
ZERO_SHOT = note("Scored zero-shot, with open_clip's 80 ImageNet prompts for each class.")


def is_clip_model(arch: str, state: State) -> bool:
    """Return whether --arch, or else the state dict's keys, indicate a CLIP model."""
    if arch:
        return arch.startswith(PREFIX)
    keys = {part for key in state for part in key.split(".")}
    return {"visual", "logit_scale"} <= keys and bool(keys & {"token_embedding", "text"})


def from_state(state: State, file: Path, options: ModelOptions) -> LoadedModel:
    """Build a CLIP model from --arch, the config beside `file`, or a built-in config that fits."""
    open_clip = import_extra("open_clip", "clip", f"{file} holds a CLIP model, which")
    state = {short: state[key] for key, short in unwrapped(state).items()}
    if options.arch:
        name = options.arch.removeprefix(PREFIX)
        if name not in (known := open_clip.list_models()):
            raise BenchbenchError(
                f"open_clip has no model '{name}'.{suggestion(name, known)} Check {option('arch')}."
            )
        return _build(open_clip, name, [name], state, file, "user")
    if file.with_name(CONFIG).is_file():
        if "trust_remote_code" in json.dumps(read_json(file.with_name(CONFIG))) and not options.trust:
            raise BenchbenchError(
                f"{file.with_name(CONFIG)} asks to run code. If you trust it, add {option('trust', True)}."
            )
        name = f"local-dir:{file.parent}"
        return _build(open_clip, name, [name], state, file, "metadata")
    if not (names := sorted(_fitting(open_clip, state, file), key=len)):
        raise BenchbenchError(
            f"{file} holds a CLIP model that fits none of open_clip's built-in configs. "
            f"Put its {CONFIG} beside it, or name it with {option('arch', PREFIX + 'NAME')}."
        )
    return _build(open_clip, names[0], names, state, file, "shapes")


@contextmanager
def _quiet(file: Path) -> Iterator[None]:
    """Silence open_clip's warning that it loaded no weights, since we load them, and explain its errors."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    except Exception as error:  # A model's constructor may raise any exception.
        raise BenchbenchError(
            f"open_clip cannot build the model of {file} ({describe(error)}). Check its config and "
            f"{option('arch')}."
        ) from error
    finally:
        logging.disable(before)


def _create(open_clip: Any, name: str, file: Path, device: str) -> Any:
    with _quiet(file), torch.device(device), SkipInitialisation():
        return open_clip.create_model(name, load_weights=False, pretrained_text=False, device=device)


def _fitting(open_clip: Any, state: State, file: Path) -> Iterator[str]:
    """Yield the names of the open_clip configs that fit the weights and build without a download.

    Comparing a few sizes first avoids building nearly all of them.
    """
    words = next(
        (tensor.shape for key, tensor in state.items() if key.endswith("token_embedding.weight")), None
    )
    patches = state.get("visual.conv1.weight", torch.empty(0)).shape
    tokens = state.get("visual.positional_embedding", torch.empty(0)).shape[0]
    for name in open_clip.list_models():
        config = open_clip.get_model_config(name)
        vision, text = config.get("vision_cfg", {}), config.get("text_cfg", {})
        if "hf_model_name" in text or words != (text.get("vocab_size"), text.get("width")):
            continue
        if isinstance(patch := vision.get("patch_size"), int) and "timm_model_name" not in vision:
            grid = vision.get("image_size", 224) // patch
            if patches != (vision.get("width"), 3, patch, patch) or math.isqrt(tokens) != grid:
                continue
        elif tokens or ("timm_model_name" in vision) == bool(patches[1:]):
            continue
        try:
            if not differences_from(_create(open_clip, name, file, "meta"), state):
                yield name
        except BenchbenchError:
            continue


def _build(
    open_clip: Any, name: str, names: list[str], state: State, file: Path, by: Identification
) -> LoadedModel:
    clip = _create(open_clip, name, file, "cpu")
    arch = f"{PREFIX}{type(clip).__name__ if by == 'metadata' else name}"
    load_strictly(clip, state, file, arch, f"Check its config and {option('arch')}.")
    with _quiet(file):
        tokenizer, config = open_clip.get_tokenizer(name), open_clip.get_model_config(name)
    own = open_clip.get_model_preprocess_cfg(clip)
    sides = own["size"] if isinstance(own["size"], list | tuple) else [own["size"]] * 2
    crop = crop_settings(1.0, squash=own.get("resize_mode") == "squash")
    crop |= {"crop_mode": "border"} if own.get("resize_mode") == "longest" else {}
    values = from_timm_config({**own, "input_size": (3, *sides), **crop})
    stated = values if by == "metadata" else {"input_size": values["input_size"]}
    code = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    return LoadedModel(
        ZeroShot(clip, tokenizer, code),
        arch,
        file.stem,
        PreprocessingHints(stated, values, other_normalisations=[HALVES], knows_channels=True),
        identified_by=by,
        code_sha256=code,
        other_architectures={
            PREFIX + other: partial(_build, open_clip, other, names, state, file, by)
            for other in names
            if other != name
        },
        takes_any_size=False,
        notices=[ZERO_SHOT],
    )


_MIN_CLASSES_TO_CACHE = 100


class ZeroShot(nn.Module):
    """A classifier made from a CLIP model. A class is the mean of its prompts' text features."""

    def __init__(self, clip: Any, tokenizer: Any, code: str, classes: Sequence[str] | None = None) -> None:
        """Set up a classifier for `classes`, which are ImageNet's unless given.

        `code` is a hash of the model's config, for the cache key.
        """
        super().__init__()
        self.clip: Any = clip
        self.training = clip.training
        self._tokenizer, self._code = tokenizer, code
        self._classes = tuple(classes or imagenet_indices())
        self._head: Tensor | None = None

    def with_classes(self, classes: Sequence[str]) -> "ZeroShot":
        """Return a classifier for other classes that shares this CLIP model."""
        if tuple(classes) == self._classes:
            return self
        return ZeroShot(self.clip, self._tokenizer, self._code, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the scaled similarity of each image to each class. The first call encodes the prompts."""
        if self._head is None:
            with torch.no_grad(), torch.autocast(pixels.device.type, enabled=False):
                self._head = self._cached_head(pixels.device)
        features = normalize(self.clip.encode_image(pixels), dim=-1)
        logits: Tensor = self.clip.logit_scale.exp() * features @ self._head.to(features.device).T
        return logits

    def _prompts(self) -> list[list[str]]:
        from open_clip import IMAGENET_CLASSNAMES, OPENAI_IMAGENET_TEMPLATES

        described = dict(zip(imagenet_indices(), IMAGENET_CLASSNAMES, strict=True))
        names = [described.get(name, name.replace("_", " ")) for name in self._classes]
        return [
            [
                template.format(name) if isinstance(template, str) else template(name)
                for template in OPENAI_IMAGENET_TEMPLATES
            ]
            for name in names
        ]

    def _cached_head(self, device: torch.device) -> Tensor:
        """Return the classes' text features.

        A CPU needs minutes for them, so there they are cached on disk.
        """
        prompts = self._prompts()
        if device.type != "cpu" or len(prompts) < _MIN_CLASSES_TO_CACHE:
            return self._new_head(prompts, device)
        key = hashlib.sha256(
            json.dumps([weights_digest(self.clip), self._code, prompts]).encode()
        ).hexdigest()
        file = Path(torch.hub.get_dir(), "benchbench", f"zero-shot-1-{key[:32]}.safetensors")
        with suppress(OSError, safetensors.SafetensorError, KeyError):
            return safetensors.torch.load(file.read_bytes())["head"]
        log.info("Encoding the prompts of %d classes, once for these weights.", len(prompts))
        head = self._new_head(prompts, device)
        with suppress(OSError):  # A file cut short fails to load, and is made again.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(safetensors.torch.save({"head": head}))
        return head

    def _new_head(self, prompts: list[list[str]], device: torch.device) -> Tensor:
        means = [
            normalize(self._encode(self._tokenizer(texts).to(device)), dim=-1).mean(0) for texts in prompts
        ]
        return normalize(torch.stack(means), dim=-1)

    def _encode(self, tokens: Tensor) -> Any:
        clip = self.clip
        if getattr(clip, "attn_mask", None) is None or getattr(clip, "text_pool_type", None) != "argmax":
            return clip.encode_text(tokens)
        # Under a causal mask the padding after the last token changes nothing, and it is most of the work.
        used = int(tokens.argmax(1).max()) + 1
        shorter = {
            "positional_embedding": clip.positional_embedding[:used],
            "attn_mask": clip.attn_mask[:used, :used],
        }
        output = torch.func.functional_call(clip, shorter, kwargs={"text": tokens[:, :used]})
        return output["text_features"] if isinstance(output, dict) else output[1]
