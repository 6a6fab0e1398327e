"""Reading and rewriting ONNX graphs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from calib_perception.errors import InputError, RuntimeFailure
from calib_perception.utils.arrays import Array


def read_io_tensors(path: Path) -> tuple[dict[str, Array], dict[str, Array]]:
    """Allocate the inputs and outputs of an ONNX file, or raise InputError if it is invalid."""
    try:
        return allocate_io_tensors(path.read_bytes())
    except (DecodeError, ValueError) as error:
        raise InputError(f"cannot load the graph {path}: {error}") from None


def allocate_io_tensors(graph: bytes) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return (inputs, outputs): zeros of each tensor's shape and dtype, in the graph's order."""

    def allocate(value: onnx.ValueInfoProto) -> Array:
        tensor = value.type.tensor_type
        shape = [axis.dim_value for axis in tensor.shape.dim]
        if not (tensor.HasField("shape") and all(size > 0 for size in shape)):
            raise ValueError(f"the shape of {value.name} is not static")
        return np.zeros(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))

    body = onnx.load_from_string(graph).graph
    if any(weights.data_location == TensorProto.EXTERNAL for weights in body.initializer):
        raise ValueError("its weights are external data; save the model as a single file")
    constants = {weights.name for weights in body.initializer}
    inputs = {value.name: allocate(value) for value in body.input if value.name not in constants}
    return inputs, {value.name: allocate(value) for value in body.output}


def convert_to_fp16(graph: bytes) -> bytes:
    """Convert to FP16, keeping the input and output dtypes. TensorRT 11 has no FP16 flag."""
    model = onnx.load_from_string(graph)
    body = model.graph
    resize_scales = {name for op in body.node if op.op_type == "Resize" for name in op.input[1:]}
    constants = {tensor.name: tensor for tensor in body.initializer}
    for node in body.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                constants[node.output[0]] = attribute.t
            elif (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT):
                attribute.i = TensorProto.FLOAT16
    for name, tensor in constants.items():
        if tensor.data_type == TensorProto.FLOAT and name not in resize_scales:
            fp16_values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(fp16_values, tensor.name))

    dtypes = {value.name: value.type.tensor_type.elem_type for value in (*body.input, *body.output)}
    fp16_names = {name: f"{name}_fp16" for name in dtypes if dtypes[name] == TensorProto.FLOAT}
    for node in body.node:
        node.input[:] = [fp16_names.get(name, name) for name in node.input]
        node.output[:] = [fp16_names.get(name, name) for name in node.output]
    for name in (value.name for value in body.input if value.name in fp16_names):
        cast = helper.make_node("Cast", [name], [fp16_names[name]], to=TensorProto.FLOAT16)
        body.node.insert(0, cast)
    for name in (value.name for value in body.output if value.name in fp16_names):
        body.node.append(helper.make_node("Cast", [fp16_names[name]], [name], to=TensorProto.FLOAT))
    del body.value_info[:]
    return model.SerializeToString()


def expand_layer_normalization(graph: bytes) -> bytes:
    """Replace each LayerNormalization node by primitive operators, with statistics in FP32.

    The ONNX parsers of TensorRT 10.3 to 10.5 set a compute precision on that node, which a
    strongly typed network does not allow. JetPack 6 has 10.3.
    """
    try:
        model = onnx.load_from_string(graph)
    except DecodeError as error:
        raise RuntimeFailure(f"cannot read the graph: {error}") from None
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        nodes += _expand_layer_norm(node, model) if node.op_type == "LayerNormalization" else [node]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def _expand_layer_norm(layer_norm: onnx.NodeProto, model: onnx.ModelProto) -> list[onnx.NodeProto]:
    attributes = {entry.name: helper.get_attribute_value(entry) for entry in layer_norm.attribute}
    source, scale, *bias = filter(None, layer_norm.input)
    output, nodes = layer_norm.output[0], list[onnx.NodeProto]()
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))

    def add_node(operator: str, *inputs: str, **options: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{output}_step{len(nodes)}"], **options))
        return nodes[-1].output[0]

    def add_constant(values: Array) -> str:
        return add_node("Constant", value=numpy_helper.from_array(values))

    def add_mean(tensor: str) -> str:
        if opset < 18:  # from 18 on, the axes are an input
            return add_node("ReduceMean", tensor, axes=axes)
        return add_node("ReduceMean", tensor, add_constant(np.array(axes, np.int64)))

    first_axis = attributes.get("axis", -1)
    axes = list(range(first_axis, 0 if first_axis < 0 else _infer_rank(model, source)))
    values = add_node("Cast", source, to=TensorProto.FLOAT)
    centred = add_node("Sub", values, add_mean(values))
    variance = add_mean(add_node("Mul", centred, centred))
    epsilon = add_constant(np.array(attributes.get("epsilon", 1e-5), np.float32))
    normalized = add_node("Div", centred, add_node("Sqrt", add_node("Add", variance, epsilon)))
    scaled = add_node("Mul", add_node("CastLike", normalized, source), scale)
    if bias:
        add_node("Add", scaled, *bias)
    nodes[-1].output[0] = output
    return nodes


def _infer_rank(model: onnx.ModelProto, tensor_name: str) -> int:
    body = onnx.shape_inference.infer_shapes(model).graph
    values = {value.name: value for value in (*body.input, *body.value_info, *body.output)}
    return len(values[tensor_name].type.tensor_type.shape.dim)


def set_input_shapes(graph: bytes, inputs: Mapping[str, Array]) -> bytes:
    """Fix the dynamic axes of the graph's inputs at the shapes of `inputs`."""
    try:
        model = onnx.load_from_string(graph)
    except DecodeError as error:
        raise ValueError(error) from None
    for value in model.graph.input:
        axes = value.type.tensor_type.shape.dim
        for axis, size in zip(axes, inputs[value.name].shape, strict=True):
            axis.dim_value = size
    return model.SerializeToString()
