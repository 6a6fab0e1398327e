"""Building and caching of engines. TensorRT-RTX builds real engines without a GPU."""

import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from calib_perception.errors import RuntimeFailure
from calib_perception.runtime.engines import (
    build_engine,
    describe_tensorrt,
    format_engine_name,
    import_tensorrt,
    load_or_build_engine,
)
from calib_perception.runtime.graphs import convert_to_fp16, expand_layer_normalization
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL

GRAPH_PATHS = sorted(SHIPPED_LIDAR_MODEL.parent.rglob("*.onnx"))


@pytest.fixture
def trt():
    return pytest.importorskip("tensorrt_rtx")


@pytest.mark.parametrize("path", GRAPH_PATHS, ids=lambda path: path.parent.name)
def test_shipped_graph_builds_in_fp16_and_fp32(trt, path):
    fp16, fp32 = (build_engine(trt, path.read_bytes(), use_fp16) for use_fp16 in (True, False))
    graph_size = path.stat().st_size
    assert len(fp32) > 0.9 * graph_size
    assert 0.45 * graph_size < len(fp16) < len(fp32) - 0.3 * graph_size


def test_build_engine_rejects_an_invalid_graph(trt):
    with pytest.raises(RuntimeFailure, match="cannot read the graph"):
        build_engine(trt, b"not a graph", use_fp16=False)


@pytest.fixture
def install_modules(tmp_path, monkeypatch):
    """Replace the import path by a directory of modules that hold only a version."""

    def install(**versions):
        for name, version in versions.items():
            (tmp_path / f"{name}.py").write_text(f"__version__ = {version!r}")
        monkeypatch.setattr(sys, "path", [str(tmp_path)])

    loaded = {name: sys.modules.pop(name, None) for name in ("tensorrt", "tensorrt_rtx")}
    yield install
    for name, module in loaded.items():
        sys.modules.pop(name, None)
        sys.modules.update({name: module} if module else {})


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({"tensorrt": "10.3.0", "tensorrt_rtx": "1.4.0.76"}, "TensorRT 10.3.0"),
        ({"tensorrt": "10.13.3.9"}, "TensorRT 10.13.3.9"),
        ({"tensorrt": "11.1.0"}, "TensorRT 11.1.0"),
        ({"tensorrt_rtx": "1.4.0.76"}, "TensorRT-RTX 1.4.0.76"),
    ],
)
def test_tensorrt_rtx_is_used_only_if_tensorrt_is_absent(install_modules, versions, expected):
    install_modules(**versions)
    assert describe_tensorrt(import_tensorrt()) == expected


@pytest.mark.parametrize("version", ["8.6.2", "10.2.0", "12.0.0"])
def test_unsupported_tensorrt_version_raises_without_fallback(install_modules, version):
    install_modules(tensorrt=version, tensorrt_rtx="1.4.0.76")
    with pytest.raises(RuntimeFailure, match=version):
        import_tensorrt()


def create_normalization_graph(rng, axis, opset, has_bias):
    shape = (2, 3, 8)
    parameters = [
        numpy_helper.from_array(rng.normal(size=shape[axis:]).astype(np.float32), name)
        for name in ("scale", "bias")[: 1 + has_bias]
    ]
    inputs = ["x", *(tensor.name for tensor in parameters)]
    node = helper.make_node("LayerNormalization", inputs, ["y"], axis=axis, epsilon=0.01)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    body = helper.make_graph([node], "normalization", [x], [y], parameters)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(body, opset_imports=opsets, ir_version=8).SerializeToString()


@pytest.mark.parametrize(
    ("axis", "opset", "has_bias"), [(-1, 17, True), (-2, 18, False), (1, 17, False), (2, 20, True)]
)
def test_expanded_layer_normalization_matches_the_onnx_reference(rng, axis, opset, has_bias):
    graph = create_normalization_graph(rng, axis, opset, has_bias)
    expanded, expanded_fp16 = map(expand_layer_normalization, (graph, convert_to_fp16(graph)))
    onnx.checker.check_model(expanded_fp16, full_check=True)
    assert b"LayerNormalization" not in expanded
    for scale in (0.1, 1000):  # epsilon matters for the first; the second's square overflows FP16
        inputs = {"x": rng.normal(0, scale, (2, 3, 8)).astype(np.float32)}
        expected, actual, actual_fp16 = (
            ReferenceEvaluator(model).run(None, inputs)[0]
            for model in (graph, expanded, expanded_fp16)
        )
        assert actual == pytest.approx(expected, abs=1e-5)
        assert actual_fp16 == pytest.approx(expected, abs=0.01)


def test_parser_receives_no_layer_normalization(trt, rng, monkeypatch):
    """TensorRT 10.3 would reject it. TensorRT-RTX does not, so the parsed layers are checked."""
    layer_types, build = [], trt.Builder.build_serialized_network

    def record_layers(builder, network, config):
        layer_types.extend(network.get_layer(index).type for index in range(network.num_layers))
        return build(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", record_layers)
    assert build_engine(trt, create_normalization_graph(rng, -1, 17, True), use_fp16=True)
    assert trt.LayerType.REDUCE in layer_types
    assert trt.LayerType.NORMALIZATION not in layer_types


def test_engine_name_depends_on_graph_version_gpu_and_precision():
    base = {"graph": b"a", "version": "10.3.0", "gpu": "Orin / sm87", "use_fp16": True}
    changes = {"graph": b"b", "version": "10.4.0", "gpu": "Thor sm110", "use_fp16": False}
    variants = [base, *(base | {key: value} for key, value in changes.items())]
    names = {format_engine_name(**arguments) for arguments in variants}
    assert len(names) == 5
    assert not any("/" in name for name in names)


class FakeEngineBuilder:
    """Replaces TensorRT, and records the cache's calls."""

    def __init__(self, is_accurate=True):
        self.calls, self.is_accurate = [], is_accurate

    def open_engine(self, path):
        return load_or_build_engine(path, self.build, self.load, self.verify)

    def build(self):
        self.calls.append("build")
        return b"engine"

    def load(self, engine):
        if engine != b"engine":
            raise RuntimeFailure("cannot load")
        return SimpleNamespace(engine=engine)

    def verify(self, _):
        self.calls.append("verify")
        if not self.is_accurate:
            raise RuntimeFailure("disagrees")


def test_engine_is_built_and_verified_once(tmp_path):
    builder, path = FakeEngineBuilder(), tmp_path / "cache" / "a.engine"
    builder.open_engine(path)
    assert builder.open_engine(path).engine == b"engine"
    assert builder.calls == ["build", "verify"]
    assert list(path.parent.iterdir()) == [path]


def test_engine_that_fails_verification_is_not_cached(tmp_path):
    with pytest.raises(RuntimeFailure, match="disagrees"):
        FakeEngineBuilder(is_accurate=False).open_engine(tmp_path / "a.engine")
    assert not list(tmp_path.iterdir())


def test_corrupt_engine_is_rebuilt(tmp_path):
    (tmp_path / "a.engine").write_bytes(b"eng")
    FakeEngineBuilder().open_engine(tmp_path / "a.engine")
    assert (tmp_path / "a.engine").read_bytes() == b"engine"
