"""Runtime selection from the settings. A runtime that fails never falls back to another."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calib_perception.errors import RuntimeFailure, RuntimeUnavailableError
from calib_perception.runtime.cpu import CpuRuntime, has_bf16
from calib_perception.runtime.engines import find_tensorrt, import_tensorrt
from calib_perception.runtime.model import Network, Runtime
from calib_perception.runtime.quantization import quantize_to_int8
from calib_perception.settings.groups import NetworkSettings


def open_runtime(network: Network, settings: NetworkSettings) -> Runtime:
    """Load `network` into the runtime, and at the precision, that `settings` select."""
    name = resolve_runtime_name(settings)
    reduced_precision = network.reduced_precision and settings.precision == "auto"
    if name != "cpu":
        require_runtime(settings)
        with _translate_errors(name):
            return _open_gpu_runtime(name, network, settings, reduced_precision)
    if not (reduced_precision and network.int8_ranges and has_bf16()):
        return CpuRuntime(network.graph, settings.threads, reduced_precision)
    graph = quantize_to_int8(network.graph, network.int8_ranges)
    runtime = CpuRuntime(graph, settings.threads, reduced_precision)
    runtime.description = runtime.description.replace("BF16", "INT8 and BF16")
    return runtime


def require_runtime(settings: NetworkSettings) -> None:
    """Raise if a GPU runtime is selected and its libraries or a CUDA device are missing."""
    if (name := resolve_runtime_name(settings)) == "cpu":
        return
    with _translate_errors(name):
        import torch

        if not torch.cuda.is_available():
            raise RuntimeFailure(f"torch {torch.__version__} finds no CUDA device")
        if name == "tensorrt":
            import_tensorrt()


def resolve_runtime_name(settings: NetworkSettings) -> str:
    """Return `settings.runtime`, with "auto" resolved to "tensorrt" or "cpu"."""
    if settings.runtime != "auto":
        return settings.runtime
    return "tensorrt" if find_tensorrt() and is_gpu_present() else "cpu"


def is_gpu_present() -> bool:
    """Query the driver, so that a torch built without CUDA is an error and not a CPU fallback."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, RuntimeError, RuntimeFailure) as error:
        message = f"the {name} runtime failed in {sys.executable}: {error}"
        raise RuntimeUnavailableError(
            f"{message}. To run without it, set runtime to cpu"
        ) from error


def _open_gpu_runtime(
    name: str, network: Network, settings: NetworkSettings, use_fp16: bool
) -> Runtime:
    import torch

    from calib_perception.runtime.device import open_tensorrt, open_torch

    def verify(runtime: Runtime) -> None:
        network.verify_runtime(runtime, CpuRuntime(network.graph, settings.threads, False))

    if name == "torch":
        runtime = open_torch(network, use_fp16, torch.device("cuda"))
        verify(runtime)
        return runtime
    cache_directory = Path(settings.engine_cache).expanduser()
    return open_tensorrt(import_tensorrt(), network.graph, use_fp16, cache_directory, verify)
