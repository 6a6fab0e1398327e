"""The CPU runtime: OpenVINO."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from calib_perception.errors import InputError
from calib_perception.utils.arrays import Array


class CpuRuntime:
    """Runs an ONNX graph in FP32 or, with `reduced_precision` on a CPU that has it, in BF16."""

    def __init__(self, graph: bytes, threads: int, reduced_precision: bool) -> None:
        core = _get_core()
        use_bf16 = reduced_precision and has_bf16()
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if use_bf16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # the cores are shared with other nodes
        }
        try:
            compiled = core.compile_model(core.read_model(graph), "CPU", options)
        except RuntimeError as error:
            raise InputError(f"cannot load the graph: {error}") from None
        self._request = compiled.create_infer_request()
        self._output_names = [output.any_name for output in compiled.outputs]
        processor = core.get_property("CPU", "FULL_DEVICE_NAME").strip()
        thread_count = compiled.get_property("INFERENCE_NUM_THREADS")
        precision = "BF16" if use_bf16 else "FP32"
        self.description = f"cpu: OpenVINO on {processor}, {precision}, threads: {thread_count}"

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run inference and return the outputs by name."""
        outputs = self._request.infer(dict(inputs), share_inputs=True)
        return dict(zip(self._output_names, outputs.to_tuple(), strict=True))


def has_bf16() -> bool:
    """Return whether the CPU has BF16, which implies fast INT8 products without overflow."""
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@cache
def _get_core() -> Any:
    """Share one Core: each swaps the signal stack, and two can leave a freed stack installed."""
    # The optional model converter sends telemetry to Intel on import, so its import is blocked.
    converter = "openvino.tools.ovc"
    modules: dict[str, Any] = sys.modules
    modules.setdefault(converter, None)
    try:
        import openvino
    finally:
        if modules[converter] is None:
            del modules[converter]
    return openvino.Core()
