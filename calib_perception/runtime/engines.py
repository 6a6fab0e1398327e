"""Building and caching TensorRT engines.

`trt` is the `tensorrt` module, or `tensorrt_rtx`, which has the same API and builds without a GPU.
"""

import hashlib
import logging
import os
import re
import uuid
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from calib_perception.errors import RuntimeFailure
from calib_perception.runtime.graphs import convert_to_fp16, expand_layer_normalization
from calib_perception.runtime.model import Runtime

log = logging.getLogger(__name__)

_PRODUCT_NAMES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
"""By module name, in order of preference."""


def find_tensorrt() -> str | None:
    """Return the name of the preferred TensorRT module that is installed, without importing it."""
    return next(filter(find_spec, _PRODUCT_NAMES), None)


def import_tensorrt() -> Any:
    """Import TensorRT or, only where it is not installed, TensorRT-RTX."""
    if (module_name := find_tensorrt()) is None:
        raise RuntimeFailure("neither TensorRT nor TensorRT-RTX is installed")
    trt = import_module(module_name)
    version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    if module_name == "tensorrt" and not (10, 3) <= version < (12, 0):
        raise RuntimeFailure(f"TensorRT {trt.__version__} is unsupported; install 10.3 to 11")
    return trt


def describe_tensorrt(trt: Any) -> str:
    """Return the product name and version, as in "TensorRT-RTX 1.4.0.76"."""
    return f"{_PRODUCT_NAMES[trt.__name__]} {trt.__version__}"


@cache
def get_logger(trt: Any) -> Any:
    """Return the process-wide logger: TensorRT keeps a pointer to the first one that it gets."""
    return trt.Logger(trt.Logger.WARNING)


def build_engine(trt: Any, graph: bytes, use_fp16: bool) -> bytes:
    """Compile an FP32 ONNX graph into a serialized, strongly typed engine."""
    builder = trt.Builder(get_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, get_logger(trt))
    graph = expand_layer_normalization(convert_to_fp16(graph) if use_fp16 else graph)
    if not parser.parse(graph):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise RuntimeFailure(f"{describe_tensorrt(trt)} cannot read the graph: {errors}")
    engine = builder.build_serialized_network(network, builder.create_builder_config())
    if engine is None:
        raise RuntimeFailure(f"{describe_tensorrt(trt)} cannot build an engine; see its log")
    return bytes(engine)


def format_engine_name(graph: bytes, version: str, gpu: str, use_fp16: bool) -> str:
    """Name a cache file: an engine is specific to its graph, TensorRT version, GPU and dtype."""
    parts = hashlib.sha256(graph).hexdigest()[:16], version, gpu, "fp16" if use_fp16 else "fp32"
    return "_".join(re.sub(r"[^\w.]+", "-", part) for part in parts) + ".engine"


def load_or_build_engine(
    path: Path,
    build: Callable[[], bytes],
    load: Callable[[bytes], Runtime],
    verify: Callable[[Runtime], None],
) -> Runtime:
    """Load the engine at `path`, or build one. Only an engine that passes `verify` is cached."""
    if path.exists():
        try:
            return load(path.read_bytes())
        except RuntimeFailure as error:
            log.warning("%s is unusable: %s", path, error)
    log.info("building %s, which can take minutes", path)
    engine = build()
    runtime = load(engine)
    verify(runtime)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    with temporary_path.open("xb") as file:
        file.write(engine)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    return runtime
