"""benchbench against the usual loop and the bare model, in interleaved rounds.

python -m perf.throughput [--data TEST_DATA]
python -m perf.throughput --no-usual --rounds 7
python -m perf.throughput --device cuda [--precision bf16] [--compile]

Without --data it makes its own images and uses untrained weights, so it needs no download.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from benchbench._eval.model_run import describe_environment
from perf import contenders, made_data
from perf.contenders import Task, Timing
from perf.ratios import median_and_range

CONTENDERS = {
    "usual": contenders.usual,
    "ours": contenders.ours,
    "bare": contenders.bare,
}
MODELS = ["resnet18.a1_in1k", "resnet50.a1_in1k", "deit_small_patch16_224"]
_NEAR_TIE = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 0.2}


def rounds_of(task: Task, warm_up: Task, rounds: int, loops: list[str]) -> list[dict[str, Timing]]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        # Apart, so that one's allocator and thread settings do not help another.
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",)))
            for name in loops
        }

        def one_round(given: Task, names: list[str]) -> dict[str, Timing]:
            return {name: pools[name].submit(CONTENDERS[name], given).result() for name in names}

        one_round(warm_up, loops)
        return [one_round(task, loops[:: -1 if number % 2 else 1]) for number in range(rounds)]


def report(task: Task, rounds: list[dict[str, Timing]]) -> str:
    def against(other: str) -> str:
        return median_and_range([found[other].seconds / found["ours"].seconds for found in rounds])

    rates = [task.images / statistics.median(found[name].seconds for found in rounds) for name in rounds[0]]
    rest = statistics.median(found["ours"].whole_call - found["ours"].seconds for found in rounds)
    cells = [
        task.model,
        task.benchmark,
        *(f"{rate:,.1f}" for rate in rates),
        against("bare"),
        f"{rest:.1f} s",
    ]
    if usual := rounds[0].get("usual"):
        answers = zip(usual.predictions, rounds[0]["ours"].predictions, usual.margins, strict=True)
        margins = [margin for theirs, own, margin in answers if theirs != own]
        clear = sum(margin > _NEAR_TIE[task.precision] for margin in margins)
        cells += [against("usual"), f"{clear} + {len(margins) - clear} near ties"]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32", choices=_NEAR_TIE)
    parser.add_argument("--compile", action="store_true", help="for benchbench and the bare model")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sets", nargs="+", default=["imagenet-c", "imagenet"])
    parser.add_argument("--images", type=int, help="in a round; default 256 on a CPU, else 49,920")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-usual", action="store_true", help="leave out the slow usual loop")
    arguments = parser.parse_args()
    loops = ["ours", "bare"] if arguments.no_usual else list(CONTENDERS)
    is_cpu = arguments.device == "cpu"
    images = arguments.images or (256 if is_cpu else 49_920)
    print(describe_environment(torch.device(arguments.device)).hardware, f"torch {torch.__version__}")
    usual_columns = "" if arguments.no_usual else " | x usual | predictions differ"
    print(f"model | files | images/s: {' | '.join(loops)} | of bare | rest of call{usual_columns}")
    with tempfile.TemporaryDirectory() as name:
        for benchmark in arguments.sets:
            files = made_data.source_files(Path(name), benchmark, arguments.data)
            sets = []
            for count in (images, 8 if is_cpu else 512):
                data = Path(name, f"{benchmark}-{len(sets)}")
                classes = made_data.class_folders(
                    data / "fog/3" if benchmark == "imagenet-c" else data, files, count
                )
                sets.append({"data": data, "classes": classes, "images": count})
            for model in arguments.models:
                settings = {key: getattr(arguments, key) for key in ("device", "precision", "compile")}
                task = Task(model, bool(arguments.data) and "." in model, benchmark, **sets[0], **settings)
                rounds = rounds_of(task, replace(task, **sets[1]), arguments.rounds, loops)
                print(report(task, rounds), flush=True)


if __name__ == "__main__":
    main()
