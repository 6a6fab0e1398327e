"""Checking a lidar graph's input and output tensors against its manifest."""

from dataclasses import dataclass
from pathlib import Path

from calib_perception.errors import InputError
from calib_perception.lidar.layouts import boxes
from calib_perception.lidar.model import BOXES, INPUT_ROLE, OUTPUT_LAYOUTS, LidarManifest
from calib_perception.runtime.graphs import read_io_tensors
from calib_perception.utils.arrays import Array


@dataclass(frozen=True)
class TensorBindings:
    """The names under which a graph takes its input and returns its outputs."""

    input_name: str
    input_shape: tuple[int, ...]
    output_names: dict[str, str]
    """By role, such as `logits`."""


def bind_tensors(manifest: LidarManifest, path: Path) -> TensorBindings:
    """Read the ONNX graph at `path`. Raise InputError unless it has `manifest`'s tensors."""
    inputs, outputs = read_io_tensors(path)
    input_name, buffer, layout = (
        manifest.get_tensor_name(INPUT_ROLE),
        manifest.input.allocate_tensor(),
        OUTPUT_LAYOUTS[manifest.kind],
    )
    actual = {name: _describe_tensor(tensor) for name, tensor in inputs.items()}
    if actual not in [{input_name: _describe_tensor(tensor)} for tensor in (buffer, buffer[None])]:
        expected = f"{input_name} {_describe_tensor(buffer)}"
        raise InputError(f"{path} takes {actual}, and its manifest gives {expected}")

    optional = [role for role in layout.optional_outputs if role in {*manifest.tensors, *outputs}]
    output_names = {role: manifest.get_tensor_name(role) for role in (*layout.outputs, *optional)}
    if missing := [name for name in output_names.values() if name not in outputs]:
        raise InputError(
            f"{path} has no output {', '.join(missing)}; it has {', '.join(outputs)}. "
            "The manifest's tensors can give other names"
        )
    tensors, class_count = {r: outputs[n] for r, n in output_names.items()}, len(manifest.classes)
    if manifest.kind == BOXES:
        _require_box_shapes(tensors, class_count, path)
    elif (count := tensors["logits"].shape[-1]) != class_count:
        raise InputError(f"{path} scores {count} classes, and its manifest names {class_count}")
    return TensorBindings(input_name, inputs[input_name].shape, output_names)


def _describe_tensor(tensor: Array) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _require_box_shapes(tensors: dict[str, Array], class_count: int, path: Path) -> None:
    leading_shape = tensors["boxes"].shape[:-1]
    is_one_scan = len(leading_shape) == 1 or leading_shape[:-1] == (1,)
    for role, tensor in tensors.items():
        row_shapes = boxes.get_output_shapes(class_count)[role]
        if not (is_one_scan and tensor.shape in [leading_shape + shape for shape in row_shapes]):
            expected = " or ".join(str(("K", *shape)).replace("'", "") for shape in row_shapes)
            raise InputError(f"{path} gives {role} the shape {tensor.shape}, and not {expected}")
