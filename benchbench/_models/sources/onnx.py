"""The loader for ONNX models, which ONNX Runtime runs on the CPU or with its CUDA provider."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchbench._benchmarks.geometry import STANDARD_SIZE
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.extras import import_extra
from benchbench._core.notices import warn
from benchbench._core.sizes import Size, sides, size_of, size_text
from benchbench._models.checkpoint.files import FileFormat, explaining_damage, file_digest
from benchbench._models.checkpoint.metadata import class_names_in
from benchbench._models.graphs import in_batches_of
from benchbench._models.loaded_model import LoadedModel, OnnxGraphInfo, WeightsOrigin, choose_output
from benchbench._models.preprocessing import BYTES, UNCHANGED, PreprocessingHints
from benchbench._options import ModelOptions

_BYTES = "tensor(uint8)"
_INPUT_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    _BYTES: torch.uint8,
}
_ERRORS_ONLY = 4
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# By default the provider computes in TF32, and times every kernel again for each batch size.
_CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}


class _Session(nn.Module):
    """An ONNX Runtime session that can be called as a torch module."""

    def __init__(
        self, session: Any, file: Path, output: str | None, open_on_gpu: Callable[[int], Any]
    ) -> None:
        super().__init__()
        self._session, self._open_on_gpu = session, open_on_gpu
        self._gpu_sessions: dict[torch.device, Any] = {}
        inputs = session.get_inputs()
        shape = (
            [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
            if inputs
            else []
        )
        self.channels_last = len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
        if len(inputs) != 1 or len(shape) != 4 or inputs[0].type not in _INPUT_TYPES:
            taken = ", ".join(f"{item.type} {item.shape}" for item in inputs) or "nothing"
            raise BenchbenchError(
                f"{file} takes {taken}, not one batch of images as floats or bytes. Export it with one."
            )
        holds_floats = {
            item.name: item.type in _INPUT_TYPES and item.type != _BYTES for item in session.get_outputs()
        }
        self._input, self._output = inputs[0], choose_output(holds_floats, output, file)
        self.takes_bytes = self._input.type == _BYTES
        self.batch = shape[0]
        height, width, channels = shape[1:] if self.channels_last else (*shape[2:], shape[1])
        self.size = size_of(height, width) if height and width else None
        self.is_grey = channels == 1

    def device_for(self, wanted: torch.device) -> torch.device:
        """Return `wanted` if the runtime can run the graph there, and otherwise the CPU."""
        if wanted.type == "cuda":
            gpu = torch.device("cuda", torch.cuda.current_device() if wanted.index is None else wanted.index)
            if gpu not in self._gpu_sessions:
                self._gpu_sessions[gpu] = self._open_on_gpu(gpu.index)
            if self._gpu_sessions[gpu]:
                return wanted
        return torch.device("cpu")

    def _run(self, pixels: Tensor) -> Tensor:
        session = self._gpu_sessions.get(pixels.device) or self._session
        pixels = pixels.permute(0, 2, 3, 1) if self.channels_last else pixels
        pixels = (pixels * 255).round().clamp(0, 255) if self.takes_bytes else pixels
        array = pixels.detach().to("cpu", _INPUT_TYPES[self._input.type]).contiguous().numpy()
        return torch.from_numpy(session.run([self._output], {self._input.name: array})[0])

    def forward(self, pixels: Tensor) -> Tensor:
        output: Tensor = in_batches_of(self.batch or len(pixels), self._run, pixels)
        return output.to(pixels.device)


def device_for(network: nn.Module, wanted: torch.device) -> torch.device:
    """Return the device on which a network will run. It is `wanted`, except for some ONNX models."""
    return network.device_for(wanted) if isinstance(network, _Session) else wanted


def _gpu_session(runtime: Any, file: Path, settings: Any, index: int) -> Any:
    """Return a session on that GPU, or None with a warning if the runtime cannot use it."""
    reason = "ONNX Runtime has no CUDA provider. Install onnxruntime-gpu in place of onnxruntime."
    if _CUDA in runtime.get_available_providers():
        providers = [(_CUDA, {"device_id": str(index), **_CUDA_OPTIONS}), _CPU]
        advice = "Check that onnxruntime-gpu was built for this CUDA and cuDNN."
        try:
            session = runtime.InferenceSession(file, settings, providers=providers)
        except Exception as error:  # The runtime's errors share no narrower base class.
            reason = f"ONNX Runtime's CUDA provider fails ({describe(error)}). {advice}"
        else:
            # The runtime moves to the CPU by itself, now or after an error, and the result would name a GPU.
            if _CUDA in session.get_providers():
                session.disable_fallback()
                return session
            reason = f"ONNX Runtime's CUDA provider does not start. {advice}"
    warn(f"{file.name} runs on the CPU, because {reason}")
    return None


def from_file(file: Path, options: ModelOptions) -> LoadedModel:
    """Load an ONNX file that takes one batch of RGB or grey images."""
    # This must be set before the import, which is when the runtime would first send telemetry.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnx, runtime = (import_extra(module, "onnx", file) for module in ("onnx", "onnxruntime"))
    runtime.disable_telemetry_events()
    with explaining_damage(file):
        model = onnx.load(file, format="protobuf", load_external_data=False)
    files = [item.absolute() for item in (file, *_side_files(model, file))]
    digest = file_digest(files)
    settings = runtime.SessionOptions()
    settings.log_severity_level = _ERRORS_ONLY
    settings.intra_op_num_threads = torch.get_num_threads()

    def open_on_gpu(index: int) -> Any:
        session = _gpu_session(runtime, files[0], settings, index)
        if session and file_digest(files) != digest:
            raise BenchbenchError(f"{file} has changed since it was loaded. Load it again.")
        return session

    with explaining_damage(file):
        session = runtime.InferenceSession(file, settings, providers=[_CPU])
        network = _Session(session, file, options.output, open_on_gpu)
    if network.size and options.input_size not in (None, network.size):
        raise BenchbenchError(
            f"{file} takes only {size_text(network.size)} px input. Leave {option('input_size')} out."
        )
    parameters = sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
    macs = _macs(onnx, model, network, network.size or options.input_size or STANDARD_SIZE)
    stated: dict[str, Any] = {"input_size": network.size, "channels": "grey" if network.is_grey else None}
    stated |= UNCHANGED if network.takes_bytes else {}
    is_coarse = any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node) or any(
        tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer
    )
    return LoadedModel(
        network,
        "ONNX",
        file.stem,
        PreprocessingHints(
            {key: value for key, value in stated.items() if value}, other_normalisations=[BYTES]
        ),
        identified_by="file",
        origin=WeightsOrigin(digest, str(FileFormat.ONNX)),
        graph=OnnxGraphInfo(digest, parameters, macs, network.takes_bytes, is_coarse),
        class_names=class_names_in({item.key: item.value for item in model.metadata_props}, file),
    )


def _side_files(model: Any, file: Path) -> list[Path]:
    tensors = [*model.graph.initializer, *(item.t for node in model.graph.node for item in node.attribute)]
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not (file.parent / name).is_file():
            raise BenchbenchError(
                f"{file} keeps its weights in {name}, which is not beside it. Put it there."
            )
    return [file.parent / name for name in sorted(names)]


def _macs(onnx: Any, model: Any, network: _Session, size: Size) -> int | None:
    """Count the multiply-accumulates of convolutions and matrix products for one image.

    The result is None if some shape is known only when the graph runs.
    """
    batch, channels = network.batch or 1, 1 if network.is_grey else 3
    shape = (batch, *sides(size), channels) if network.channels_last else (batch, channels, *sides(size))
    [image] = (item for item in model.graph.input if item.name == network._input.name)
    for axis, side in zip(image.type.tensor_type.shape.dim, shape, strict=False):
        axis.dim_value = side
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except Exception:  # The count is optional, and the runtime has accepted the graph.
        return None
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer} | {
        item.name: [axis.dim_value for axis in item.type.tensor_type.shape.dim]
        for item in (*graph.input, *graph.value_info, *graph.output)
    }
    counts = []
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            left, right, result = (shapes.get(name) or [0] for name in (*node.input[:2], node.output[0]))
            counts.append(math.prod(result) * (math.prod(right[1:]) if node.op_type == "Conv" else left[-1]))
    return sum(counts) // batch if counts and all(counts) else None
