"""Well-known training scripts and libraries, told from their checkpoints, and the settings that each implies.

To take another's checkpoints, give it a branch in `read_recorded`.
"""

import ast
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from benchbench._core.errors import option
from benchbench._core.sizes import sides
from benchbench._models.checkpoint.keys import unit_channels
from benchbench._models.checkpoint.metadata import (
    CheckpointMetadata,
    read_conventional,
    settings,
    square_side,
)
from benchbench._models.preprocessing import HALVES, IMAGENET, crop_settings, crop_share

_MAX_CONFIG_LENGTH = 1_000_000
_MAX_YAML_BYTES = 2**20
_MAX_EPOCH = 10**9


def read_recorded(content: Any, file: Path) -> CheckpointMetadata:
    """Return the checkpoint's metadata, read by the rules of the script that wrote it if that is known."""
    if not isinstance(content, dict):
        return CheckpointMetadata()
    meta = _mapping(content, "meta")
    if isinstance(source := meta.get("cfg", meta.get("config")), str):
        return _mmpretrain(source, file)
    found, arguments = read_conventional(content), _mapping(content, "args")
    if "gp" in arguments or {"arch", "version", "state_dict"} <= set(content):
        return _timm(found, arguments)
    if "val_resize_size" in arguments:
        return _torchvision(found, arguments)
    if "train_interpolation" in arguments or "blr" in arguments:
        return _deit_family(found, arguments)
    if "SWIN" in _mapping(_mapping(content, "config"), "MODEL"):
        return _swin(found, content["config"])
    if isinstance(content.get("model"), str) and {"dataset", "best_acc"} <= set(content):
        # These keys are those of AugMix's and PixMix's CIFAR scripts.
        return replace(found, usual={**found.usual, **HALVES})
    return found


def recorded_epoch(content: object) -> float | None:
    """Return the epoch that a training script saved beside the weights, if it saved one."""
    if not isinstance(content, dict):
        return None
    epoch = content.get("epoch", _mapping(content, "meta").get("epoch"))
    if isinstance(epoch, bool) or not isinstance(epoch, int | float):
        return None
    return epoch if 0 <= epoch <= _MAX_EPOCH else None


def read_timm_folder(config: dict[str, Any]) -> CheckpointMetadata:
    """Return the metadata in the config.json of a timm folder."""
    own = _mapping(config, "pretrained_cfg") or config
    found = read_conventional({**own, "label_names": config.get("label_names", own.get("label_names"))})
    arguments = _mapping(config, "model_args") | {"global_pool": config.get("global_pool")}
    # Both are read from the weights' shapes instead.
    arguments |= {"num_classes": None, "in_chans": None}
    mode = {"crop_mode": own["crop_mode"]} if isinstance(own.get("crop_mode"), str) else {}
    names = [name] if isinstance(name := config.get("architecture"), str) else []
    return replace(found, names=names, library="timm", arguments=arguments, stated={**found.stated, **mode})


def read_timm_arguments(file: Path, content: Any) -> CheckpointMetadata | None:
    """Read the args.yaml that timm's training script leaves beside its checkpoints, if there is one."""
    beside = file.with_name("args.yaml")
    if not beside.is_file() or (isinstance(content, dict) and "args" in content):
        return None
    try:
        with beside.open("rb") as stream:
            arguments = yaml.safe_load(stream.read(_MAX_YAML_BYTES))
    except (yaml.YAMLError, RecursionError, ValueError):
        return None
    is_timms = isinstance(arguments, dict) and "gp" in arguments
    return read_recorded({"args": arguments}, beside) if is_timms else None


def _mapping(content: dict[str, Any], key: str) -> dict[str, Any]:
    value = content.get(key)
    return value if isinstance(value, dict) else {}


def _timm(found: CheckpointMetadata, arguments: dict[str, Any]) -> CheckpointMetadata:
    """Read the arguments of timm's train.py, where an unset value means the architecture's default."""
    extra = {"global_pool": arguments.get("gp"), "bn_eps": arguments.get("bn_eps")}
    settings = {"mean": "mean", "std": "std", "interpolation": "interpolation", "img_size": "input_size"}
    settings |= {"crop_pct": "crop_pct"}
    unset = [field for name, field in settings.items() if name in arguments and not arguments[name]]
    # One of the two may be set alone.
    alone = {key: three for key in ("mean", "std") if (three := unit_channels(arguments.get(key), key))}
    return replace(
        found,
        library="timm",
        arguments=extra | _mapping(arguments, "model_kwargs"),
        stated={**alone, **found.stated},
        left_to_library=(*unset, "crop_mode") if unset else (),
    )


def _torchvision(found: CheckpointMetadata, arguments: dict[str, Any]) -> CheckpointMetadata:
    crop, resize = (square_side(arguments.get(key)) for key in ("val_crop_size", "val_resize_size"))
    stated = {**found.stated, **(crop_settings(crop_share(crop, resize)) if crop and resize else {})}
    return replace(found, library="torchvision", stated=stated, usual=IMAGENET)


def _deit_family(found: CheckpointMetadata, arguments: dict[str, Any]) -> CheckpointMetadata:
    """Read the arguments of DeiT, PVT, MAE or ConvNeXt, which share one data pipeline."""
    stated, size = dict(found.stated), min(sides(found.stated.get("input_size", 224)))
    usual = {**IMAGENET, "interpolation": "bicubic", **crop_settings(0.875)}
    if "blr" in arguments and size > 224:
        usual |= crop_settings(1.0)
    if isinstance(imagenet := arguments.get("imagenet_default_mean_and_std"), bool):
        stated |= IMAGENET if imagenet else HALVES
        if size >= 384:
            stated |= crop_settings(1.0, squash=True)
    return replace(found, stated=stated, usual=usual)


def _swin(found: CheckpointMetadata, config: dict[str, Any]) -> CheckpointMetadata:
    values = settings(config)
    crop = crop_settings(0.875) if values.get(("test", "crop"), True) else crop_settings(1.0, squash=True)
    found = replace(found, stated={**found.stated, **crop}, usual=IMAGENET)
    if values.get(("model", "type")) != "swinv2":
        return found
    # V2's windows leave no trace in its weights.
    arguments = {
        key: values.get(("model", "swinv2", key)) for key in ("window_size", "pretrained_window_sizes")
    }
    return replace(found, arguments=arguments, family="swinv2_")


def _mmpretrain(source: str, file: Path) -> CheckpointMetadata:
    config = _assignments(source)
    found, values = read_conventional(config), settings(config)
    crop = _mmpretrain_crop(values)
    if any(path[-1] == "to_rgb" and value is False for path, value in values.items()) and (
        "LoadImageFromFile" in source
    ):
        return replace(
            found,
            stated={},
            assumptions=[
                f"Ignored the preprocessing in {file.name}, because it records to_rgb=False. If the model "
                f"takes BGR, add {option('channels', 'bgr')} with its {option('mean')} and {option('std')} "
                "in r,g,b order."
            ],
        )
    assumptions = ["Assumed that Pillow resizes closely enough to OpenCV, which mmpretrain uses."]
    found = replace(found, assumptions=assumptions, stated={**crop, **found.stated})
    depth = values.get(("model", "backbone", "depth"))
    if values.get(("model", "backbone", "type")) != "ResNet" or type(depth) is not int:
        return found
    caffe = values.get(("model", "backbone", "style")) == "caffe" and depth >= 50
    return replace(found, names=[f"resnet{depth}"], arguments={"caffe_style": caffe or None})


def _mmpretrain_crop(values: dict[tuple[str, ...], Any]) -> dict[str, Any]:
    """Return the size and crop of the validation pipeline, if it resizes to a square or by the short side."""
    places = (("val_dataloader", "dataset", "pipeline"), ("data", "val", "pipeline"), ("test_pipeline",))
    pipeline = next((found for place in places if isinstance(found := values.get(place), list)), [])
    steps = {str(step.get("type")): step for step in pipeline if isinstance(step, dict)}
    resize = steps.get("ResizeEdge") or steps.get("Resize") or {}
    scale: Any = resize.get("scale", resize.get("size"))
    # mmcls writes the short side as (256, -1), and `_value` reads no negative number.
    is_short_side = isinstance(scale, list) and scale[1:] == [None]
    side = square_side(scale[0] if is_short_side else scale)
    size = square_side(steps["CenterCrop"].get("crop_size")) if "CenterCrop" in steps else side
    if not (side and size) or resize.get("edge", "short") != "short":
        return {}
    keeps_shape = is_short_side or "ResizeEdge" in steps or resize.get("keep_ratio")
    return {"input_size": size, **crop_settings(crop_share(size, side), squash=not keeps_shape)}


def _assignments(source: str) -> dict[str, Any]:
    """Return the top-level assignments of a Python config, which is parsed and never run."""
    try:
        statements = ast.parse(source[:_MAX_CONFIG_LENGTH]).body
        return {
            statement.targets[0].id: _value(statement.value)
            for statement in statements
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
        }
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
            return {keyword.arg: _value(keyword.value) for keyword in keywords}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Constant(value=value):
            return value
    return None
