"""Everything that needs a GPU, in under 10 minutes and with no download.

python -m perf.gpu [--data TEST_DATA] [--models resnet50=WEIGHTS vit_base_patch16_224] [--out gpu.md]
python -m perf.gpu --device cpu      # a dry run at a small size

It times each model with perf/gpu_rates.py, and then runs the `gpu` tests and `benchbench doctor`. Each is a
process that is stopped when the time is up. It writes a Markdown table, with a gap for whatever did not
finish, and exits 1 unless everything passed.

Only trained weights give a true share of reruns in fp32, and so a true rate. Each 1% of reruns should cost
about 7% of the bare model's time. If the rate is lower than that explains, the GPU is waiting for the loader
or the host. `python -m perf.host_work` counts the host's work for each corruption.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

REPOSITORY = Path(__file__).resolve().parents[1]
SOURCES = {
    "imagenet-c": "ImageNet-C files",
    "corruptions": "Generated corruptions",
    "fourier": "Fourier noise",
}
STAGES = ["rates", "tests", "doctor"]
PASSED = "passed"

Record = dict[str, str | float]


def add_timing_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda", help="default: cuda")
    parser.add_argument("--data", type=Path, help="the tests' folder of real images; default: made ones")
    parser.add_argument("--precision", default="auto", help="benchbench's; default: auto")
    parser.add_argument(
        "--images", type=int, help="in each of ImageNet-C's conditions; default: enough to compile"
    )
    parser.add_argument("--seconds", type=float, default=4, help="how long each other loop is timed")


def run_stage(arguments: list[str], deadline: float) -> str:
    """Run a Python module until the deadline at the latest, and return how that went."""
    print(f"\n$ python -m {' '.join(arguments)}", flush=True)
    process = subprocess.Popen([sys.executable, "-m", *arguments], cwd=REPOSITORY, start_new_session=True)
    try:
        code = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            # Its workers are in its own group, and would keep the GPU busy during the next stage.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
            process.wait()
    return f"failed with exit code {code}" if code else PASSED


def gpu_test_files() -> list[str]:
    """Return the files with `gpu` tests. Collecting the others takes long, and needs every extra."""
    files = sorted((REPOSITORY / "tests").rglob("test_*.py"))
    return [
        str(file.relative_to(REPOSITORY)) for file in files if b"@pytest.mark." + b"gpu" in file.read_bytes()
    ]


def table(records: list[Record]) -> list[str]:
    """Return the lines of the Markdown table. A dash stands for what was not measured."""
    found: dict[tuple[object, object], Record] = {}
    for item in records:
        found.setdefault((item["model"], item.get("source")), {}).update(item)
    lines = [
        "| Model | Images | Usual | timm | Bare | Ours | x timm | With tuning | Rerun | Differ | Way |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|---|",
    ]
    for model in dict.fromkeys(item["model"] for item in records):
        for source, title in SOURCES.items():
            row = found.get((model, None), {}) | found.get((model, source), {})
            if "ours" in row and "timm" in row:
                row["ratio"] = row["ours"] / row["timm"]
            formats = dict.fromkeys(("usual", "timm", "bare", "ours"), ",.1f")
            formats |= {"ratio": ".2f", "whole": ",.1f", "rerun": ".1%", "differing": "", "way": ""}
            cells = [format(row[key], form) if key in row else "-" for key, form in formats.items()]
            lines.append(f"| {' | '.join([str(model).partition('=')[0], title, *cells])} |")
    return lines


def page(records: list[Record], outcomes: dict[str, str], arguments: argparse.Namespace) -> str:
    """Return the table with its method."""
    notes = [
        "Rates are images/s once a loop runs, from one measurement, on repeated files in the page cache.",
        "The usual loop has PyTorch's defaults, and timm's AMP and channels-last. Both read ImageNet-C.",
        "Ours is timed from its first batch to the written rows. With tuning, that includes compiling.",
        "Differ counts predictions that are not those of the untouched model in fp32, on a sample.",
        *(
            f"{model} has random weights, so its share of reruns is not a trained model's."
            for model in arguments.models
            if "=" not in model and "." not in model
        ),
        *dict.fromkeys(str(item["note"]) for item in records if "note" in item),
        " ".join(f"{name}: {outcome}." for name, outcome in outcomes.items()),
    ]
    return "\n".join([*table(records), "", *(f"- {note}" for note in notes)]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_timing_arguments(parser)
    parser.add_argument(
        "--models",
        nargs="+",
        default=["resnet50", "vit_base_patch16_224"],
        help="timm names for 224 px: with a tag to download weights, as ARCH=FILE, or bare for random ones",
    )
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all stages together")
    parser.add_argument("--out", type=Path, default=Path("gpu.md"), help="default: gpu.md")
    arguments = parser.parse_args()
    started, is_cuda = time.monotonic(), arguments.device.startswith("cuda")
    if is_cuda and not torch.cuda.is_available():
        # pytest would skip every `gpu` test, and exit as if they had passed.
        parser.error("torch finds no CUDA device. --help shows a dry run on the CPU.")
    arguments.out.write_text("")  # A bad path shows now, and an earlier table never stands for this run.
    given = vars(arguments) | {"data": arguments.data and arguments.data.resolve()}
    flags = [
        f"--{key}={given[key]}" for key in ("device", "data", "precision", "images", "seconds") if given[key]
    ]

    with tempfile.TemporaryDirectory() as scratch:
        commands = {
            "rates": {model: ["perf.gpu_rates", scratch, model, *flags] for model in arguments.models},
            "tests": {"The `gpu` tests": ["pytest", "-q", "-m", "gpu", *gpu_test_files()]} if is_cuda else {},
            "doctor": {"`benchbench doctor`": ["benchbench", "doctor", flags[0]]},
        }
        outcomes = {
            name: run_stage(command, started + 60 * arguments.minutes)
            for stage in arguments.stages
            for name, command in commands[stage].items()
        }
        file = Path(scratch, "rates.jsonl")
        # A last line without its end was cut short.
        records = list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []
    arguments.out.write_text(text := page(records, outcomes, arguments))
    print(f"\n{text}\nWrote {arguments.out} after {time.monotonic() - started:.0f} s.")
    return int(set(outcomes.values()) != {PASSED})


if __name__ == "__main__":
    sys.exit(main())
