"""Networks built from a timm name."""

from typing import Any

import timm

from benchbench._errors import BenchbenchError, describe
from benchbench._models.built import Built
from benchbench._models.preprocessing import Hints, from_timm_config
from benchbench._text import some_of, suggestion

IMAGENET_CLASSES = 1000


def is_timm_name(name: str) -> bool:
    return bool(timm.is_model(name))


def nearest_names(name: str) -> str:
    return suggestion(name.partition(".")[0], timm.list_models())


def _tagged_names(arch: str) -> list[str]:
    return [name for name in timm.list_pretrained(f"{arch}.*") if name.partition(".")[0] == arch]


def _config(name: str) -> dict[str, Any]:
    arch, _, tag = name.partition(".")
    if not is_timm_name(name):
        raise BenchbenchError(
            f"timm has no architecture '{arch}'.{nearest_names(name)} For one of your own, use "
            "file.py:function."
        )
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = [known.partition(".")[2] for known in _tagged_names(arch)]
        raise BenchbenchError(
            f"timm has no tag '{tag}' for {arch}.{suggestion(tag, tags)} Its tags: "
            f"{some_of(tags, 12) or 'none'}."
        ) from None
    return dict(config.to_dict()) if config else {}


def _size_arguments(config: dict[str, Any], input_size: int | None) -> dict[str, Any]:
    resized = input_size and config.get("fixed_input_size") and input_size != config["input_size"][-1]
    return {"img_size": input_size} if resized else {}


def pretrained(name: str, input_size: int | None) -> Built:
    arch, _, tag = name.partition(".")
    config = _config(name)
    if not any(config.get(place) for place in ("hf_hub_id", "url", "file")):
        raise BenchbenchError(f"timm has no trained weights for {name}. Give your own: FILE --arch {arch}.")
    assumptions = []
    if not tag and config.get("tag"):
        name = f"{arch}.{config['tag']}"
        if len(_tagged_names(arch)) > 1:
            assumptions.append(f"Assumed timm's default weights, {name}. Write the tag to choose others.")
    hints = Hints(recorded=from_timm_config(config))
    if size_arguments := _size_arguments(config, input_size):
        assumptions.append(f"Assumed that {name} may be adapted by timm to {input_size} px input.")
    try:
        network = timm.create_model(name, pretrained=True, **size_arguments)
    except Exception as error:  # The Hub client and the loaders share no base class.
        raise BenchbenchError(
            f"Cannot get the weights of {name} ({describe(error)}). "
            f"Check the connection to huggingface.co, or give a local file: FILE --arch {name}."
        ) from error
    return Built(network, arch, name, hints, assumptions=assumptions)


def untrained(name: str, input_size: int | None) -> Built:
    """A tag vouches for preprocessing. Without one, timm's values are only what is usual."""
    arch, _, tag = name.partition(".")
    config = _config(name)
    values = from_timm_config(config)
    hints = Hints(recorded=values) if tag else Hints(usual=_usual_for(arch, values))
    try:
        network = timm.create_model(name, num_classes=IMAGENET_CLASSES, **_size_arguments(config, input_size))
    except Exception as error:
        raise BenchbenchError(f"timm cannot build {name} ({describe(error)}). Check --input-size.") from error
    return Built(network, arch, name, hints)


def _usual_for(arch: str, default_tag: dict[str, Any]) -> dict[str, Any]:
    usual: dict[str, Any] = {
        key: default_tag[key] for key in ("mean", "std", "input_size") if key in default_tag
    }
    filters = {_config(name).get("interpolation") for name in _tagged_names(arch)}
    if filters == {default_tag.get("interpolation")}:
        usual["interpolation"] = default_tag["interpolation"]
    return usual
