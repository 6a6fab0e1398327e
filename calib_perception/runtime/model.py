"""What both sensors' models share: the model directory, and the interface to a runtime."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from calib_perception.errors import InputError
from calib_perception.utils.arrays import Array

MANIFEST_NAME, MANIFEST_FORMAT, MANIFEST_VERSION = "manifest.json", "calib_perception.model", 2


@dataclass(frozen=True)
class ModelDirectory:
    """The files of a model: manifest, ONNX graph, weights and default calibration map."""

    directory: Path

    @property
    def graph_path(self) -> Path:
        return self.directory / "graph.onnx"

    @property
    def weights_path(self) -> Path:
        return self.directory / "weights.safetensors"

    @property
    def default_map_path(self) -> Path:
        return self.directory / "calibration.json"

    def compute_id(self, preprocessing: object) -> str:
        """Hash `preprocessing` with the source weights, so that a re-export keeps the model id."""
        source = self.weights_path if self.weights_path.exists() else self.graph_path
        text = json.dumps(preprocessing, sort_keys=True)
        return hashlib.sha256(text.encode() + source.read_bytes()).hexdigest()[:16]

    def require_graph(self) -> None:
        """Raise InputError unless the ONNX file exists."""
        if not self.graph_path.is_file():
            raise InputError(f"the model has no graph: {self.graph_path} does not exist")


class Runtime(Protocol):
    """An inference session for one ONNX graph."""

    description: str
    """Runtime name, device and precision, for logs and diagnostics."""

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run inference and return the outputs by name. Later calls do not overwrite them."""


Preprocessor = Callable[[dict[str, Any], dict[str, Any]], None]
"""Called as (raw tensors, graph input tensors), on one device; fills the latter in place."""


@runtime_checkable
class PreprocessingRuntime(Runtime, Protocol):
    """A runtime that can also preprocess on its device."""

    def attach_preprocessor(
        self, prepare: Preprocessor, raw: Mapping[str, Array], constants: Mapping[str, Array] = {}
    ) -> Runtime:
        """Return a runtime that runs `prepare` and the network in one CUDA graph.

        It takes arrays up to the size of `raw`. `constants` are graph inputs, uploaded only once.
        """


@dataclass(frozen=True)
class Network:
    """One network, in the representation that each runtime needs."""

    graph: bytes = field(repr=False)
    """ONNX in FP32, with static shapes: the reference for every runtime."""
    build_torch_module: Callable[[], Any]
    """Builds a module that takes and returns the graph's tensors in the graph's order."""
    verify_runtime: Callable[[Runtime, Runtime], None]
    """Called as (runtime, reference); raises RuntimeFailure unless their outputs agree."""
    reduced_precision: bool
    """Whether the graph is numerically safe in FP16 and BF16."""
    int8_ranges: Mapping[str, float] = field(default_factory=dict)
    """The activations that a CPU may quantize, as `measure_activation_ranges` returns them."""
