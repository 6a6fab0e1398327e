"""The TensorRT and torch runtimes, which share their buffers, stream and CUDA graph capture."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from calib_perception.errors import RuntimeFailure
from calib_perception.runtime import engines
from calib_perception.runtime.graphs import allocate_io_tensors
from calib_perception.runtime.model import Network, Preprocessor, Runtime
from calib_perception.utils.arrays import Array


class _StagedTensors:
    """Named device tensors at fixed addresses, each with a staging copy in pinned host memory."""

    def __init__(self, arrays: Mapping[str, Array], device: torch.device) -> None:
        self._host = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if device.type == "cuda":
            self._host = {name: tensor.pin_memory() for name, tensor in self._host.items()}
        self.tensors = {name: tensor.to(device, copy=True) for name, tensor in self._host.items()}

    def upload(self, arrays: Mapping[str, Array]) -> None:
        """Copy to the device. An array with fewer rows than its tensor fills the first rows."""
        for name, array in arrays.items():
            rows = slice(len(array)) if array.ndim else ...
            self._host[name].numpy()[rows] = array
            self.tensors[name][rows].copy_(self._host[name][rows], non_blocking=True)

    def download(self) -> dict[str, Array]:
        for name, tensor in self.tensors.items():
            self._host[name].copy_(tensor, non_blocking=True)
        if (device := next(iter(self.tensors.values())).device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return {name: tensor.numpy().copy() for name, tensor in self._host.items()}


class _GraphBuffers:
    def __init__(self, graph: bytes, device: torch.device) -> None:
        self.device = device
        inputs, outputs = allocate_io_tensors(graph)
        self.inputs, self.outputs = _StagedTensors(inputs, device), _StagedTensors(outputs, device)


class DeviceRuntime:
    """Runs `compute`, which fills the output buffers from the input buffers on the current stream.

    On a GPU it is captured once and replayed as a CUDA graph. CPU tensors take the same path
    without the capture, so that this logic can be tested without a GPU.
    """

    def __init__(
        self,
        description: str,
        buffers: _GraphBuffers,
        compute: Callable[[], None],
        raw_inputs: _StagedTensors | None = None,
    ) -> None:
        self.description = description
        self._buffers, self._inputs = buffers, raw_inputs or buffers.inputs
        self._compute = compute  # also keeps alive the memory that the captured graph references
        self._stream = self._graph = None
        if buffers.device.type == "cuda":
            self._stream, self._graph = torch.cuda.Stream(buffers.device), torch.cuda.CUDAGraph()
            torch.cuda.synchronize(buffers.device)
            with torch.cuda.stream(self._stream):
                for _ in range(3):  # warm-up calls allocate and autotune, which capture forbids
                    compute()
            self._stream.synchronize()
            with torch.cuda.graph(self._graph, stream=self._stream):
                compute()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Upload `inputs`, run inference and return copies of the outputs."""
        if self._graph is None:
            return self._execute(inputs, self._compute)
        with torch.cuda.stream(self._stream):
            return self._execute(inputs, self._graph.replay)

    def attach_preprocessor(
        self, prepare: Preprocessor, raw: Mapping[str, Array], constants: Mapping[str, Array] = {}
    ) -> "DeviceRuntime":
        """Return a runtime on the same buffers that takes `raw` inputs and runs `prepare` first."""
        raw_inputs = _StagedTensors(raw, self._buffers.device)
        self._buffers.inputs.upload(constants)

        def compute() -> None:
            prepare(raw_inputs.tensors, self._buffers.inputs.tensors)
            self._compute()

        return DeviceRuntime(self.description, self._buffers, compute, raw_inputs)

    def _execute(self, inputs: Mapping[str, Array], launch: Callable[[], None]) -> dict[str, Array]:
        self._inputs.upload(inputs)
        launch()
        return self._buffers.outputs.download()


def describe_device(device: torch.device) -> str:
    """Return a GPU's name and compute capability, as in "Orin sm87", or else the device type."""
    if device.type != "cuda":
        return device.type
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} sm{major}{minor}"


def open_torch(network: Network, use_fp16: bool, device: torch.device) -> Runtime:
    """Load the network's torch module onto `device`."""
    dtype = torch.float16 if use_fp16 else torch.float32
    module = network.build_torch_module().to(device, dtype, memory_format=torch.channels_last)
    buffers = _GraphBuffers(network.graph, device)
    inputs, outputs = buffers.inputs.tensors.values(), buffers.outputs.tensors.values()

    def compute() -> None:
        arguments = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        with torch.no_grad():
            for buffer, result in zip(outputs, module(*arguments), strict=True):
                buffer.copy_(result)

    target = f"{describe_device(device)}, FP{16 if use_fp16 else 32}"
    return DeviceRuntime(f"torch: {torch.__version__} on {target}", buffers, compute)


def open_tensorrt(
    trt: Any, graph: bytes, use_fp16: bool, cache_directory: Path, verify: Callable[[Runtime], None]
) -> Runtime:
    """Load the graph's cached engine for the current GPU, or build, `verify` and cache one."""
    device = torch.device("cuda", torch.cuda.current_device())
    gpu = describe_device(device)
    description = f"tensorrt: {engines.describe_tensorrt(trt)} on {gpu}, FP{16 if use_fp16 else 32}"
    buffers = _GraphBuffers(graph, device)
    return engines.load_or_build_engine(
        cache_directory / engines.format_engine_name(graph, trt.__version__, gpu, use_fp16),
        build=lambda: engines.build_engine(trt, graph, use_fp16),
        load=lambda engine: DeviceRuntime(description, buffers, _BoundEngine(trt, engine, buffers)),
        verify=verify,
    )


class _BoundEngine:
    """An engine bound to buffers. It holds the TensorRT objects that must outlive the context."""

    def __init__(self, trt: Any, serialized_engine: bytes, buffers: _GraphBuffers) -> None:
        self._runtime = trt.Runtime(engines.get_logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(serialized_engine)
        if self._engine is None:
            raise RuntimeFailure("TensorRT cannot deserialize the engine; see its log")
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise RuntimeFailure("TensorRT cannot create a context; the GPU may be out of memory")
        for name, tensor in (buffers.inputs.tensors | buffers.outputs.tensors).items():
            if not self._context.set_tensor_address(name, tensor.data_ptr()):
                raise RuntimeFailure(f"the engine has no tensor {name}")

    def __call__(self) -> None:
        if not self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeFailure("TensorRT cannot execute the engine; see its log")
