"""Export of torch modules to ONNX. It is apart from graphs.py, which must not import torch."""

import io
import warnings
from collections.abc import Mapping

import onnx
import torch

from calib_perception.utils.arrays import Array

_OPSET = 17  # fully supported by TensorRT 10.3


def export_onnx(
    module: torch.nn.Module,
    example: Mapping[str, Array],
    output_names: tuple[str, ...],
    dynamic_axes: Mapping[str, dict[int, str]] = {},
) -> bytes:
    """Trace `module` on `example`. All shapes are static, except the inputs' `dynamic_axes`."""
    file, inputs = io.BytesIO(), tuple(map(torch.from_numpy, example.values()))
    with warnings.catch_warnings():
        # The dynamo exporter needs more packages, and writes source paths into the graph.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            module.eval(),
            inputs,
            file,  # type: ignore[arg-type, unused-ignore]
            input_names=list(example),
            output_names=list(output_names),
            opset_version=_OPSET,
            dynamic_axes=dict(dynamic_axes),
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    with torch.no_grad():
        for output, result in zip(model.graph.output, module(*inputs), strict=True):
            for axis, size in zip(output.type.tensor_type.shape.dim, result.shape, strict=True):
                axis.dim_value = size
    return model.SerializeToString()
