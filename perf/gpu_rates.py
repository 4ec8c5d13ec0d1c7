"""One model's timings for perf/gpu.py. Each goes to FOLDER/rates.jsonl at once, as time may run out."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from unittest.mock import patch

import timm
import torch
from timm.data import ImageDataset, create_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import benchbench
from benchbench._core.device import choose_device, cudnn_autotuning
from benchbench._core.errors import log
from benchbench._core.ranks import usable_cores
from benchbench._eval import evaluate as evaluation
from benchbench._eval import loop, model_run
from benchbench._eval.model_run import describe_environment
from benchbench._eval.speedups import Runner
from benchbench._eval.tuning import Choice, Tuner
from perf import made_data
from perf.contenders import SETTINGS
from perf.gpu import SOURCES, Record, add_timing_arguments

_KEYS = ["image", "corruption", "severity", "u", "v"]
_WARM_UP_ROUNDS = 2


def network_of(spec: str, sample: Tensor) -> nn.Module:
    """Return the network of ARCH=FILE, of a timm name with its tag, or of a bare name with random weights."""
    arch, _, file = spec.partition("=")
    torch.manual_seed(0)
    network = timm.create_model(arch, pretrained="." in arch and not file, checkpoint_path=file or None)
    if not file and "." not in arch:
        # Untrained logits hardly differ between images or classes, so all would be near ties.
        with torch.no_grad():
            logits, head = network.eval()(sample), network.get_classifier()
            scale = 3 / (logits - logits.mean(0)).std()
            head.bias.sub_(logits.mean(0)).mul_(scale)
            head.weight.mul_(scale)
    return network.eval()


class Timings:
    """The loops that run one model. Rates are images/s once a loop is running."""

    def __init__(self, scratch: Path, spec: str, arguments: argparse.Namespace) -> None:
        self.device, self.seconds = choose_device(arguments.device), arguments.seconds
        is_cpu = self.device.type == "cpu"
        self.batch, self.workers = 2 if is_cpu else 256, min(usable_cores(), 16)
        images = arguments.images or (1 if is_cpu else 9000 if "vit" in spec else 15_000)
        cropped, whole = (
            made_data.source_files(scratch, name, arguments.data) for name in ("imagenet-c", "val")
        )
        self.data = {
            "imagenet-c": made_data.corruption_folders(scratch / "c", cropped, images, max(1, images // 50)),
            "imagenet": made_data.class_folders(scratch / "val", whole, max(1, images // 10)),
        }
        self.folder = made_data.class_folders(scratch / "peers", cropped, 200 * self.batch, 10)
        steps = [transforms.ToTensor(), transforms.Normalize(SETTINGS["mean"], SETTINGS["std"])]
        self.images = datasets.ImageFolder(self.folder, transforms.Compose(steps))
        self.network = network_of(spec, torch.stack([self.images[number][0] for number in range(8)]))
        self.options = {"device": str(self.device), "quiet": True, "input_size": 224, "channels": "rgb"}
        self.options |= {**SETTINGS, "benchmarks": list(SOURCES), "fourier_grid": 3 if is_cpu else None}
        self.options["accept"] = "copies,resized"  # A few files are repeated to make the sets.
        self.precision, self.out = arguments.precision, scratch / "run"

    def _rate(self, batches: Iterable[tuple[Tensor, Tensor]], forward: Callable[[Tensor], Tensor]) -> float:
        """Time whole rounds, since the workers deliver in rounds of one batch each."""
        ends = []
        with torch.no_grad():
            for number, (pixels, _) in enumerate(batches, 1):
                forward(pixels).argmax(1).sum().item()
                ends += [time.perf_counter()] * (number % self.workers == 0)
                if len(ends) > _WARM_UP_ROUNDS and ends[-1] - ends[_WARM_UP_ROUNDS - 1] > self.seconds:
                    break
        timed = ends[_WARM_UP_ROUNDS - 1 :]
        return (len(timed) - 1) * self.workers * self.batch / (timed[-1] - timed[0])

    def usual(self) -> float:
        """Time torchvision's ImageFolder, with no setting of torch changed."""
        is_cuda, network = self.device.type == "cuda", self.network.to(self.device)
        loader = DataLoader(self.images, self.batch, num_workers=self.workers, pin_memory=is_cuda)
        return self._rate(loader, lambda pixels: network(pixels.to(self.device)))

    def timm(self) -> float:
        """Time the loader and the pass of timm's `validate.py --amp --channels-last --crop-pct 1`."""
        network = self.network.to(self.device, memory_format=torch.channels_last)
        options = {"crop_pct": 1.0, "num_workers": self.workers, "pin_memory": self.device.type == "cuda"}
        loader = create_loader(ImageDataset(str(self.folder)), 224, self.batch, device=self.device, **options)
        try:
            with cudnn_autotuning(True), torch.autocast(self.device.type, torch.float16):
                return self._rate(loader, lambda x: network(x.contiguous(memory_format=torch.channels_last)))
        finally:
            network.to("cpu", memory_format=torch.contiguous_format)

    def ours(self) -> Iterator[Record]:
        """Evaluate all the sources in one call, as a user would, and yield what each took."""
        started, running, ended, chosen = {}, {}, {}, {}
        score, take, choose = evaluation._score, loop._take, Tuner.choose

        def timed_score(benchmarks: list[benchbench.Benchmark], *rest: object) -> None:
            started[benchmarks[0].name] = time.perf_counter()
            score(benchmarks, *rest)
            ended[benchmarks[0].name] = time.perf_counter()

        def timed_take(*arguments: object) -> None:
            running.setdefault([*started][-1], time.perf_counter())
            take(*arguments)

        def noted(tuner: Tuner, model: object, *rest: object, **named: object) -> Choice:
            chosen[[*started][-1]] = model, choose(tuner, model, *rest, **named)
            return chosen[[*started][-1]][1]

        with (
            patch.object(evaluation, "_score", timed_score),
            patch.object(model_run, "sharing_files", lambda data, _: [[benchmark] for benchmark in data]),
            patch.object(loop, "_take", timed_take),
            patch.object(Tuner, "choose", noted),
        ):
            result = benchbench.evaluate(
                self.network, self.data, out=self.out, precision=self.precision, **self.options
            )
        for name in SOURCES:
            rows, audit = (
                sum(item.images for item in result.benchmarks[name].conditions),
                result.benchmarks[name].audit,
            )
            yield {
                "source": name,
                "ours": rows / (ended[name] - running[name]),
                "whole": rows / (ended[name] - started[name]),
                "way": str(chosen[name][1].speedups) or "untouched",
                "rerun": audit.rerun / rows if audit else 0,
            }
        yield {"bare": self._bare(*chosen["imagenet-c"])}
        yield from self._differing(result)

    def _bare(self, model: object, choice: Choice) -> float:
        """Time the model as the run tuned it, on a batch that is on the device, and with no reruns."""
        pixels = torch.randint(256, (choice.batch_size, 224, 224, 3), dtype=torch.uint8, device=self.device)
        with model.active():
            runner, done = Runner(model, choice.speedups, choice.batch_size, pads=True), 0
            runner(pixels).cpu()
            started = time.perf_counter()
            while time.perf_counter() - started < self.seconds:
                done += len(runner(pixels)) + len(runner(pixels).cpu())
        return done / (time.perf_counter() - started)

    def _differing(self, result: benchbench.Result) -> Iterator[Record]:
        """Compare a sample of each source's predictions with those of the untouched model in fp32."""
        sample = 30_000 if self.network.num_features > 1000 else 10_000
        options = {"precision": "fp32", "no_speedups": True, "sample": sample, "out": False}
        plain = benchbench.evaluate(self.network, self.data, **options, **self.options)
        for name in SOURCES:
            both = plain.predictions(name).merge(result.predictions(name), on=_KEYS, validate="1:1")
            differing = int((both["prediction_x"] != both["prediction_y"]).sum())
            yield {"source": name, "differing": f"{differing} of {len(both):,}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    add_timing_arguments(parser)
    arguments = parser.parse_args()
    log.setLevel("ERROR")  # Random weights and partial sets earn warnings that are beside the point.

    def record(values: Record) -> None:
        print(values, flush=True)
        with (arguments.folder / "rates.jsonl").open("a") as file:
            print(json.dumps({"model": arguments.model, **values}), file=file)

    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        timings = Timings(Path(scratch), arguments.model, arguments)
        environment = describe_environment(timings.device)
        facts = {**environment.hardware, **environment.versions}
        record({"note": f"Measured with {', '.join(f'{key} {value}' for key, value in facts.items())}."})
        record({"usual": timings.usual()})  # It goes first, while no setting of torch has been touched.
        record({"timm": timings.timm()})
        for values in timings.ours():
            record(values)


if __name__ == "__main__":
    main()
