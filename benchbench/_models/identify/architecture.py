"""The architectures of timm and torchvision: their names, their properties, and how to build them."""

import ast
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import timm
import torch
import torchvision
from torch import nn
from torch.overrides import TorchFunctionMode

from benchbench._architectures import factory
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.sizes import Size, sides
from benchbench._core.text import some_of, suggestion
from benchbench._models.checkpoint.keys import without_wrappers
from benchbench._models.checkpoint.metadata import recorded_size
from benchbench._models.checkpoint.strict_loading import Shapes, shapes_of
from benchbench._models.preprocessing import Normalisation, crop_settings, crop_share

TORCHVISION = "torchvision:"
CAFFE_STYLE = "caffe_style"

# These torchvision networks have auxiliary heads. With their own weights, they also turn ImageNet-normalised
# pixels into 0.5-normalised ones inside.
_INCEPTIONS = ("googlenet", "inception_v3")
_WITH_ARGUMENTS = re.compile(r"(?P<name>[^()]+)(\((?P<arguments>.*)\))?", re.DOTALL)
# These arguments make timm open or download other files, which a checkpoint must not be able to ask for.
_LOADING_ARGUMENTS = re.compile(r"pretrained.*|checkpoint_path|cache_dir|device|dtype")


def torchvision_names() -> list[str]:
    """Return the names of torchvision's classification models."""
    return list(torchvision.models.list_models(torchvision.models))


@dataclass(frozen=True)
class Architecture:
    """A library's model name with arguments, as --arch takes and results store it."""

    library: Literal["timm", "torchvision"]
    name: str
    tag: str = ""
    """The name of released weights, which also states their preprocessing. It does not change the network."""
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in sorted(self.arguments.items()))
        prefix = TORCHVISION if self.library == "torchvision" else ""
        return f"{prefix}{self.name}{f'({arguments})' if arguments else ''}"

    @classmethod
    def named(cls, text: str) -> "Architecture":
        """Split NAME[.TAG] or torchvision:NAME[@WEIGHTS], without checking that it is installed."""
        if text.startswith(TORCHVISION):
            name, _, tag = text.removeprefix(TORCHVISION).partition("@")
            return cls("torchvision", name, tag)
        name, _, tag = text.partition(".")
        return cls("timm", name, tag)

    @classmethod
    def parse(cls, text: str) -> "Architecture":
        """Parse and check what the user typed: an installed name, optionally followed by (key=value, ...)."""
        match = _WITH_ARGUMENTS.fullmatch(text.strip())
        found = cls.named(match["name"].strip() if match else text)
        if not (match and found.is_installed):
            known = timm.list_models() if found.library == "timm" else torchvision_names()
            raise BenchbenchError(
                f"{found.library} has no architecture '{found.name}'.{suggestion(found.name, known)} "
                "For one of your own, use file.py:function."
            )
        found.preprocessing()  # This raises for an unknown tag.
        return found.with_arguments(_keywords(match["arguments"] or "", text))

    @property
    def is_installed(self) -> bool:
        """Whether the installed library has this name."""
        if self.library == "torchvision":
            return self.name in torchvision_names()
        return bool(re.fullmatch(r"\w+", self.name) and timm.is_model(self.name))

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Architecture":
        """Return a copy with more arguments, except those that are None or would load other files."""
        allowed = {
            key: value
            for key, value in arguments.items()
            if isinstance(key, str) and value is not None and not _LOADING_ARGUMENTS.fullmatch(key)
        }
        return replace(self, arguments={**self.arguments, **allowed})

    def preprocessing(self) -> dict[str, Any]:
        """Return the config of the tag's weights, or of the default weights, under timm's key names."""
        read = _timm_config if self.library == "timm" else _torchvision_config
        return read(self.name, self.tag)

    @property
    def released_tags(self) -> list[str]:
        """The tags of all weights released for this architecture."""
        if self.library == "torchvision":
            return [weights.name for weights in torchvision.models.get_model_weights(self.name)]
        registered = timm.models.get_arch_pretrained_cfgs(self.name)
        return [tag for tagged in registered if (tag := tagged.partition(".")[2])]

    def released_preprocessing(self) -> list[dict[str, Any]]:
        """Return the config of each set of released weights."""
        return [replace(self, tag=tag).preprocessing() for tag in self.released_tags]

    def released_normalisations(self) -> list[Normalisation]:
        """Return the mean and std of each set of released weights."""
        return [
            {key: tuple(config[key]) for key in ("mean", "std")} for config in self.released_preprocessing()
        ]

    def without_unknown_tag(self) -> "Architecture":
        """Return a copy without its tag, if the installed library does not know the tag."""
        return self if self.tag in self.released_tags else replace(self, tag="")

    def without_default_pooling(self) -> "Architecture":
        """Drop a `global_pool` argument that repeats the default, so that one network has one name."""
        rest = replace(
            self, arguments={key: value for key, value in self.arguments.items() if key != "global_pool"}
        )
        if rest != self:
            with suppress(Exception), torch.device("meta"):
                pooling = rest.build(1).global_pool
                if getattr(pooling, "pool_type", pooling) == self.arguments["global_pool"]:
                    return rest
        return self

    @property
    def has_released_weights(self) -> bool:
        """Whether the library can download weights for it."""
        return any(self.preprocessing().get(place) for place in ("hf_hub_id", "url", "file"))

    @property
    def default_size(self) -> Size:
        """The input size that its arguments give, or else that of its released weights."""
        given = recorded_size(self.arguments.get("img_size", self.arguments.get("image_size")))
        return given or int(self.preprocessing().get("input_size", (224,))[-1])

    @property
    def has_small_stem(self) -> bool:
        """Whether its stem was edited to downsample less, as is done for 32 px images."""
        conv1, maxpool = self.arguments.get("conv1"), self.arguments.get("maxpool", True)
        return not maxpool or (conv1 is not None and conv1[1] == 1)

    @property
    def is_built_for_one_size(self) -> bool:
        """Whether the network takes one input size only, as a ViT does."""
        return bool(self.preprocessing().get("fixed_input_size"))

    def build(self, classes: int, size: Size | None = None) -> nn.Module:
        """Build the network with zeros for weights. `size` is only for those that are built for one size."""
        arguments = {**self.arguments, "num_classes": classes}
        caffe_style = arguments.pop(CAFFE_STYLE, False)
        conv1, maxpool = arguments.pop("conv1", None), arguments.pop("maxpool", True)
        network: nn.Module
        with SkipInitialisation(), warnings.catch_warnings(action="ignore"):
            if self.library == "timm":
                name = f"{self.name}.{self.tag}" if self.tag else self.name
                arguments |= {"img_size": size} if size else {}
                network = factory.build(name, **arguments)
            else:
                channels = arguments.pop("in_chans", 3)
                network = torchvision.models.get_model(
                    self.name, **self._torchvision_arguments(size) | arguments
                )
                if channels != 3:
                    _set_input_channels(network, channels)
            if conv1 is not None or not maxpool:
                _set_stem(network, conv1, maxpool=maxpool)
        if caffe_style:
            _stride_first(network)
        return network

    def _torchvision_arguments(self, size: Size | None) -> dict[str, Any]:
        if self.name in _INCEPTIONS:
            return {"aux_logits": False, "init_weights": False}
        if size is None:
            return {}
        return {"input_size": sides(size)} if self.name.startswith("maxvit") else {"image_size": size}

    def skeleton(self, classes: int, size: Size | None = None) -> nn.Module:
        """Build the network for its shapes alone, without allocating weights if that is possible."""
        for cheaply in (torch.device("meta"), ParametersOnMeta()):
            with suppress(RuntimeError, NotImplementedError), cheaply:
                return self.build(classes, size)
        return self.build(classes, size)

    def shapes(self, classes: int, size: Size | None = None) -> Shapes:
        """Return the keys and shapes of its state dict, for this number of classes and input size."""
        network = self.skeleton(classes, size)
        # A few architectures call a part 'module', and saved keys have lost that word by now.
        return {without_wrappers(key): shape for key, shape in shapes_of(network.state_dict()).items()}


def _keywords(arguments: str, text: str) -> dict[str, Any]:
    try:
        call = ast.parse(f"build({arguments})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(item.arg for item in call.keywords):
            return {str(item.arg): ast.literal_eval(item.value) for item in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise BenchbenchError(
        f"Cannot read the arguments in {option('arch', text)}. Write them as in "
        "vit_small_patch16_224(num_heads=12, global_pool='avg')."
    )


def _timm_config(name: str, tag: str) -> dict[str, Any]:
    try:
        config = timm.models.get_pretrained_cfg(f"{name}.{tag}" if tag else name)
    except RuntimeError:
        raise _no_such_tag("timm", name, tag, Architecture("timm", name).released_tags) from None
    return dict(config.to_dict()) if config else {}


def torchvision_weights(name: str, tag: str) -> Any:
    """Return torchvision's weights for a tag, or its default ones if the tag is empty."""
    released = torchvision.models.get_model_weights(name).__members__
    if (weights := released.get(tag.upper() or "DEFAULT")) is None:
        raise _no_such_tag("torchvision", name, tag, list(released))
    return weights


def _torchvision_config(name: str, tag: str) -> dict[str, Any]:
    weights = torchvision_weights(name, tag)
    preset = weights.transforms()
    size, halves = preset.crop_size[0], (0.5, 0.5, 0.5)
    return {
        "tag": weights.name,
        "url": weights.url,
        "mean": halves if name in _INCEPTIONS else tuple(preset.mean),
        "std": halves if name in _INCEPTIONS else tuple(preset.std),
        "interpolation": preset.interpolation.value,
        "input_size": (3, size, size),
        "fixed_input_size": name.startswith(("vit_", "maxvit")),
        **crop_settings(crop_share(size, preset.resize_size[0])),
    }


def _no_such_tag(library: str, name: str, tag: str, tags: list[str]) -> BenchbenchError:
    return BenchbenchError(
        f"{library} has no tag '{tag}' for {name}.{suggestion(tag, tags)} "
        f"Its tags: {some_of(tags, 12) or 'none'}."
    )


def _stride_first(network: nn.Module) -> None:
    """Move each bottleneck's stride from its 3 x 3 convolution to the first 1 x 1 one, as in He et al."""
    for block in network.modules():
        first, second = getattr(block, "conv1", None), getattr(block, "conv2", None)
        if isinstance(first, nn.Conv2d) and isinstance(second, nn.Conv2d) and hasattr(block, "conv3"):
            first.stride, second.stride = second.stride, first.stride


def _set_stem(network: nn.Module, conv1: tuple[int, int, int] | None, *, maxpool: bool) -> None:
    """Give a ResNet's first convolution this kernel size, stride and padding, and keep or drop its pool."""
    first = getattr(network, "conv1", None)
    if not (isinstance(first, nn.Conv2d) and hasattr(network, "maxpool")):
        raise ValueError("conv1 and maxpool are only for ResNets whose stem is one convolution")
    if conv1 is not None:
        kernel, stride, padding = conv1
        network.conv1 = nn.Conv2d(first.in_channels, first.out_channels, kernel, stride, padding, bias=False)
    if not maxpool:
        network.maxpool = nn.Identity()


def _set_input_channels(network: nn.Module, channels: int) -> None:
    """Make the network's first convolution read this many channels."""
    first = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    first.in_channels = channels
    first.weight = nn.Parameter(first.weight.new_zeros(first.out_channels, channels, *first.kernel_size))


_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}
_RESCALINGS = {"erfinv_", "mul_", "add_", "div_", "clamp_"}


class SkipInitialisation(TorchFunctionMode):
    """A context in which new parameters get zeros, which is faster than values that a file will replace.

    Buffers are still computed, as a file may lack them.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        name = getattr(func, "__name__", "")
        # Some constructors fill large tables cell by cell, which is wasted on a tensor without values.
        if name == "__setitem__" and getattr(target, "is_meta", False):
            return None
        if name in _RANDOM_FILLS and isinstance(target, nn.Parameter):
            with torch.no_grad():
                return target.zero_()
        if name in _RESCALINGS and isinstance(target, nn.Parameter):
            return target
        return func(*args, **kwargs)


class ParametersOnMeta(TorchFunctionMode):
    """A context in which layers get their parameters on the meta device, but other tensors are real.

    It serves constructors that compute with tensors, which fails under torch.device("meta").
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))
