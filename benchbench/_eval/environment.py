"""The software and hardware that a result records."""

import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch
from PIL import features

from benchbench._core.runtime.cpu import usable_cores
from benchbench._results.schema import Environment
from benchbench._version import __version__


def describe_environment(device: torch.device) -> Environment:
    """Return the library versions and the hardware, which results record."""
    versions = {
        "benchbench": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    versions |= {package: version(package) for package in ("torchvision", "timm", "numpy")}
    versions["pillow"] = str(features.version("pil"))
    versions["libjpeg"] = str(features.version("libjpeg_turbo") or features.version("jpg"))
    hardware: dict[str, str | int] = {
        "device": device.type,
        "cpu": _cpu_name(),
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if device.type == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name(device)
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return Environment(versions=versions, hardware=hardware)


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
