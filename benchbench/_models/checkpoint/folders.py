"""The checkpoints in a folder, which is either one model or a whole training."""

from pathlib import Path

from benchbench._core.text import natural_key
from benchbench._models.checkpoint import distributed
from benchbench._models.checkpoint.read import SHARD_NAME

SUFFIXES = (".pt", ".pth", ".safetensors", ".bin", ".ckpt", ".tar", ".th", ".pt2", ".onnx", ".pkl")
# These are the names that save_pretrained and the Hub give to weights, in order of preference.
STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def checkpoint_files(folder: Path) -> list[Path]:
    """Return one file for each checkpoint in a folder, so that the shards of one count once."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    found = [file for file in files if file.name.endswith(".index.json")] or [
        file
        for file in files
        if file.suffix in SUFFIXES
        and not ((shard := SHARD_NAME.fullmatch(file.name)) and int(shard["part"]) > 1)
    ]
    return [part] if (part := distributed.part_in(files, found)) else found


def checkpoints_of_training(folder: Path) -> list[Path]:
    """Return a folder's checkpoint files, or else the subfolders that have some, in natural order."""
    found = checkpoint_files(folder) or [
        inner
        for inner in folder.iterdir()
        if inner.is_dir() and not inner.name.startswith(".") and checkpoint_files(inner)
    ]
    return sorted(found, key=lambda path: natural_key(path.name))
