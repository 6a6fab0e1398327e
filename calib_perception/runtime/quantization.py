"""Static INT8 quantization of an ONNX graph's convolutions and large matrix products."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from calib_perception.runtime.cpu import CpuRuntime
from calib_perception.utils.arrays import Array

_RANGE_QUANTILE = 1 - 1e-5
_MIN_GEMM_WEIGHT_COUNT = 500_000
"""A smaller matrix product gains less time than quantizing its input costs."""


def measure_activation_ranges(
    graph: bytes, examples: Iterable[Mapping[str, Array]]
) -> dict[str, float]:
    """Return the clipping magnitude of each quantizable layer's input, negated if it is signed."""
    model = onnx.load_from_string(graph)
    names = list(dict.fromkeys(node.input[0] for node in _find_quantizable_nodes(model.graph)))
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    runtime = CpuRuntime(model.SerializeToString(), threads=4, reduced_precision=False)

    def measure_range(values: Array) -> float:
        return np.copysign(np.quantile(np.abs(values), _RANGE_QUANTILE), values.min() + 0.0)

    ranges = [list(map(measure_range, runtime.run(example).values())) for example in examples]
    return dict(zip(names, np.mean(ranges, axis=0).tolist(), strict=True))


def quantize_to_int8(graph: bytes, ranges: Mapping[str, float]) -> bytes:
    """Quantize the activations in `ranges` to uint8, and their layers' weights per channel."""
    model = onnx.load_from_string(graph)
    body, nodes = model.graph, []
    constants = {tensor.name: tensor for tensor in body.initializer}
    layers = {node.output[0] for node in _find_quantizable_nodes(body) if node.input[0] in ranges}

    def add_constant(name: str, values: Array) -> str:
        body.initializer.append(numpy_helper.from_array(values, name))
        return name

    def add_qdq_pair(source: str, target: str, limit: float) -> None:
        scale = add_constant(f"{target}_step", np.array(max(limit / 255, -limit / 127), np.float32))
        zero = add_constant(f"{target}_zero", np.array(0 if limit > 0 else 128, np.uint8))
        quantized = f"{target}_byte"
        nodes.append(helper.make_node("QuantizeLinear", [source, scale, zero], [quantized]))
        nodes.append(helper.make_node("DequantizeLinear", [quantized, scale, zero], [target]))

    for node in body.node:
        output = node.output[0]
        if output in layers:
            name, weights = node.input[1], numpy_helper.to_array(constants[node.input[1]])
            magnitudes = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True)
            scales = np.maximum(magnitudes / 127, 1e-12).astype(np.float32)
            int8_weights = np.round(weights / scales).astype(np.int8)
            constants[name].CopyFrom(numpy_helper.from_array(int8_weights, f"{name}_int8"))
            inputs = f"{name}_int8", add_constant(f"{name}_step", scales.ravel())
            nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=0))
            # A signed input is quantized for this layer only; other consumers get exact values.
            if (limit := ranges[node.input[0]]) < 0:
                add_qdq_pair(node.input[0], f"{output}_input", limit)
                node.input[0] = f"{output}_input"
        nodes.append(node)
        if ranges.get(output, 0) > 0:
            node.output[0] = f"{output}_exact"
            add_qdq_pair(node.output[0], output, ranges[output])
    body.CopyFrom(helper.make_graph(nodes, body.name, body.input, body.output, body.initializer))
    return model.SerializeToString()


def _find_quantizable_nodes(body: onnx.GraphProto) -> Iterable[onnx.NodeProto]:
    large = {w.name for w in body.initializer if np.prod(w.dims) >= _MIN_GEMM_WEIGHT_COUNT}
    for node in body.node:
        if node.op_type == "Conv" or (node.op_type == "Gemm" and node.input[1] in large):
            yield node
