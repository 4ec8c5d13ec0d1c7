"""The loader for image classifiers in folders that transformers' save_pretrained wrote."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.extras import import_extra
from benchbench._core.sizes import size_of
from benchbench._core.text import some_of
from benchbench._models.checkpoint.files import FileFormat, check_records, detect_format
from benchbench._models.checkpoint.metadata import names_in_order, recorded_size
from benchbench._models.loaded_model import LoadedModel, use_a_probe
from benchbench._models.preprocessing import PreprocessingHints, crop_settings, crop_share
from benchbench._options import ModelOptions

_PROCESSOR = "preprocessor_config.json"
_IRRELEVANT_TO_OUTPUTS = (
    "transformers_version",
    "_name_or_path",
    "id2label",
    "label2id",
    "dtype",
    "torch_dtype",
)
# In grey levels. Rounding and resampling move a ramp by less, and padding by more.
_MAX_OFF_RAMP = 3
# An attention implementation may name a repository, whose code transformers would fetch and run.
_HUB_KERNEL = re.compile(r'_implementation\w*": (\{[^}]*|"[^"]*)/')


class _Logits(nn.Module):
    """A wrapper that makes a transformers model return a plain tensor, and reorders channels if needed."""

    def __init__(self, model: nn.Module, *, takes_bgr: bool) -> None:
        super().__init__()
        self.model = model
        self.takes_bgr = takes_bgr

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.model(pixels.flip(1) if self.takes_bgr else pixels, return_dict=True).logits
        return logits


def from_folder(
    file: Path, weights: list[Path], config: dict[str, Any], options: ModelOptions
) -> LoadedModel:
    """Load the model in the folder of `file`.

    `weights` lists its weight files, and `config` is config.json.
    """
    folder = file.parent
    transformers = import_extra("transformers", "transformers", folder)
    has_own_class = config.get("auto_map") and str(config["model_type"]) not in transformers.CONFIG_MAPPING
    if (has_own_class or _HUB_KERNEL.search(json.dumps(config))) and not options.trust:
        raise BenchbenchError(
            f"{folder} brings its own modelling code. If you trust where it came from, add "
            f"{option('trust', True)}."
        )
    for part in weights:
        if detect_format(part) == FileFormat.ZIP:
            check_records(part)
    with _quiet(transformers, folder):
        model = _load(transformers, file, config, options)
        stated, takes_bgr = _preprocessing(transformers, folder, options)
    usual = {"input_size": size} if (size := recorded_size(config.get("image_size"))) else {}
    function = {key: value for key, value in config.items() if key not in _IRRELEVANT_TO_OUTPUTS}
    return LoadedModel(
        _Logits(model, takes_bgr=takes_bgr and not options.channels),
        type(model).__name__,
        folder.resolve().name,
        PreprocessingHints(stated, usual, knows_channels="mean" in stated),
        identified_by="metadata",
        code_sha256=hashlib.sha256(json.dumps(function, sort_keys=True).encode()).hexdigest(),
        class_names=names_in_order(config.get("id2label")),
    )


@contextmanager
def _quiet(transformers: Any, folder: Path) -> Iterator[None]:
    """Silence transformers' log and explain its errors. `_load` raises for the keys it would warn of."""
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    except BenchbenchError:
        raise
    except Exception as error:  # Its loaders share no base class.
        raise BenchbenchError(
            f"transformers cannot load {folder} as an image classifier ({describe(error, 200)}). "
            f"Check that it is one, and download or save it again. {use_a_probe()}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _load(transformers: Any, file: Path, config: dict[str, Any], options: ModelOptions) -> nn.Module:
    folder, named = file.parent, str((config.get("architectures") or [""])[0])
    # The class that the config names is preferred: a distilled DeiT's averages both of its heads.
    loader = getattr(transformers, named, None) if "ForImageClassification" in named else None
    extra = {} if loader else {"trust_remote_code": options.trust}
    is_backbone = bool(options.probe) and not loader
    automatic = transformers.AutoModel if is_backbone else transformers.AutoModelForImageClassification
    model, report = (loader or automatic).from_pretrained(
        folder,
        local_files_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_safetensors="safetensors" in file.name,
        **{"dtype" if int(transformers.__version__.partition(".")[0]) >= 5 else "torch_dtype": torch.float32},
        **extra,
    )
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    unexpected = sorted(key for key in report["unexpected_keys"] if ".pooler." not in key)
    if is_backbone:
        # No feature passes through a pooler's dense layer, or through the heads of pretraining.
        own = tuple(
            f"{start}{name}."
            for name, _ in model.named_children()
            for start in ("", f"{model.base_model_prefix}.")
        )
        missing = [key for key in missing if not key.startswith("pooler.dense.")]
        unexpected = [key for key in unexpected if key.startswith(own) and "mask_token" not in key]
        if getattr(model.config, "mask_ratio", 0):
            model.config.mask_ratio = 0.0  # MAE would hide most patches, at random.
    elif missing and all("classifier" in key or "head" in key for key in missing):
        raise BenchbenchError(
            f"{folder} holds a backbone without a classifier head: it lacks {some_of(missing, 3)}. "
            f"{use_a_probe()}"
        )
    problems = {
        "of another shape": sorted(
            str(key[0] if isinstance(key, tuple) else key) for key in report["mismatched_keys"]
        ),
        "missing": missing,
        "unexpected": unexpected,
    }
    if found := [f"{how}: {some_of(keys, 3)}" for how, keys in problems.items() if keys]:
        raise BenchbenchError(
            f"The weights in {folder} do not fit its config.json (keys {'; '.join(found)}). "
            "Download or save both again."
        )
    loaded: nn.Module = model
    return loaded


def _preprocessing(transformers: Any, folder: Path, options: ModelOptions) -> tuple[dict[str, Any], bool]:
    """Return the image processor's preprocessing values, and whether it outputs BGR.

    They are measured on plain colours, because processor classes give the same settings different meanings.
    """
    if not (folder / _PROCESSOR).is_file():
        return {}, False
    processor = transformers.AutoImageProcessor.from_pretrained(
        folder, local_files_only=True, trust_remote_code=options.trust
    )
    black, white, red = (
        processor(Image.new("RGB", (640, 480), colour), return_tensors="pt")["pixel_values"][0].double()
        for colour in ("black", "white", "red")
    )
    _, height, width = black.shape
    black, white, red = (pixels[:, height // 2, width // 2] for pixels in (black, white, red))
    levels = float(black[0]), float(white[0])
    takes_bgr = bool(red[2] != black[2])
    black, white = (values.flip(0) if takes_bgr else values for values in (black, white))
    measured = {"mean": -black / (white - black), "std": 1 / (white - black)}
    stated: dict[str, Any] = {}
    for name, values in measured.items():
        # The processor's own numbers are used if they agree, since float32 has not rounded them.
        own = torch.tensor(getattr(processor, f"image_{name}", None) or 0.0, dtype=torch.float64).expand(3)
        exact = own if torch.allclose(own, values, atol=1e-5) else values
        stated[name] = tuple(float(f"{value:.8g}") + 0.0 for value in exact.tolist())
    if isinstance(resample := getattr(processor, "resample", None), int) and resample in list(
        Image.Resampling
    ):
        stated["interpolation"] = Image.Resampling(resample).name.lower()
    if height == width:
        stated |= {"input_size": height, **_own_crop(processor, height, *levels)}
    elif {"height", "width"} <= _set_keys(processor, "size") | _set_keys(processor, "crop_size"):
        # Without such a setting, the shape is only that of the test image.
        stated["input_size"] = size_of(height, width)
    return stated, takes_bgr


def _set_keys(processor: Any, setting: str) -> set[str]:
    return {key for key, value in dict(getattr(processor, setting, None) or {}).items() if value}


def _own_crop(processor: Any, side: int, black: float, white: float) -> dict[str, Any]:
    """Return the processor's resize and crop, from the slope that it leaves of a ramp along each axis."""
    resized = []
    # A shape of 2 to 1 tells a squash from a resize that keeps the aspect ratio.
    for axis, ramp in enumerate(np.mgrid[:256, :512] // np.array([1, 2])[:, None, None]):
        image = Image.fromarray(ramp.astype(np.uint8)).convert("RGB")
        pixels = processor(image, return_tensors="pt")["pixel_values"][0, 0].double().numpy()
        line = (pixels.take(side // 2, 1 - axis) - black) / (white - black) * 255
        places = np.arange(side // 16 + 1, side - side // 16 - 1)
        slope, start = np.polyfit(places, line[places], 1)
        if np.abs(line[places] - slope * places - start).max() > _MAX_OFF_RAMP or slope <= 0:
            return {"crop_pct": 1.0, "crop_mode": "border"}
        resized.append(round(256 / slope))
    return crop_settings(crop_share(side, resized[0]), squash=resized[1] < 1.5 * resized[0])
