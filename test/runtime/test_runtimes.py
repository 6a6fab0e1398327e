import subprocess
import sys

import numpy as np
import onnx
import pytest

from calib_perception.errors import RuntimeFailure
from calib_perception.lidar.detector import LidarDetector, create_lidar_network
from calib_perception.pipeline import LidarPipeline
from calib_perception.runtime.cpu import CpuRuntime
from calib_perception.runtime.graphs import allocate_io_tensors, convert_to_fp16
from calib_perception.runtime.selection import is_gpu_present, open_runtime
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import DetectorSettings

needs_no_gpu = pytest.mark.skipif(is_gpu_present(), reason="there is a GPU")


@pytest.fixture(scope="module")
def reference(model):
    return CpuRuntime(model.graph_path.read_bytes(), threads=2, reduced_precision=False)


@pytest.fixture
def assert_detects_as_reference(model, reference, scans):
    def compare_runtime(runtime):
        create_lidar_network(model).verify_runtime(runtime, reference)
        settings = DetectorSettings(calibration="none")
        pipeline, reference_pipeline = (
            LidarPipeline(settings, LidarDetector(model, r)) for r in (runtime, reference)
        )
        for scan in (scans[0], scans[-1]):  # two, or stale buffers would pass
            cloud = Cloud(scan.header, scan.points[:, :3])
            actual, expected = (
                pipeline.process(cloud),
                reference_pipeline.process(cloud).filter_by_score(0.6),
            )
            distances = np.linalg.norm(expected.boxes[:, None, :3] - actual.boxes[:, :3], axis=2)
            assert len(expected) > 5
            score_errors = np.abs(actual.scores[distances.argmin(axis=1)] - expected.scores)
            # Rounding can flip a near-tie between two hypotheses for a far car, so a few differ.
            assert np.all(np.quantile(distances.min(axis=1), [0.5, 0.9]) < [0.02, 0.1])
            assert np.all(np.quantile(score_errors, [0.5, 0.9]) < [0.01, 0.04])

    return compare_runtime


def test_default_precision_matches_fp32(model, assert_detects_as_reference):
    assert_detects_as_reference(
        open_runtime(create_lidar_network(model), DetectorSettings(runtime="cpu"))
    )


def test_fp16_graph_matches_fp32(model, tmp_path, assert_detects_as_reference):
    fp32_graph = model.graph_path.read_bytes()
    half = convert_to_fp16(fp32_graph)
    onnx.checker.check_model(half, full_check=True)
    assert len(half) < 0.55 * len(fp32_graph)
    assert repr(allocate_io_tensors(half)) == repr(allocate_io_tensors(fp32_graph))
    (tmp_path / "half.onnx").write_bytes(half)
    assert_detects_as_reference(
        CpuRuntime((tmp_path / "half.onnx").read_bytes(), 2, reduced_precision=False)
    )


@pytest.mark.parametrize("half", [False, True])
def test_torch_runtime_on_cpu_tensors_matches_fp32(model, half, assert_detects_as_reference):
    torch = pytest.importorskip("torch")
    from calib_perception.runtime.device import open_torch

    assert_detects_as_reference(open_torch(create_lidar_network(model), half, torch.device("cpu")))


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        ("logits", lambda values: values - 1, "scores differ"),
        ("logits", lambda values: values * np.nan, "not finite"),
        ("boxes", lambda values: values + 0.3, "boxes differ"),
        ("boxes", lambda values: values + 0.3 * (np.arange(38) == 12), "deviations differ"),
        ("cells", lambda values: values * 0, "boxes differ"),
    ],
)
def test_corrupt_runtime_fails_the_agreement_check(model, reference, name, corrupt, cause):
    class CorruptRuntime:
        description = "damaged"

        def run(self, inputs):
            outputs = reference.run(inputs)
            return outputs | {name: corrupt(outputs[name])}

    with pytest.raises(RuntimeFailure, match=cause):
        create_lidar_network(model).verify_runtime(CorruptRuntime(), reference)


@needs_no_gpu
@pytest.mark.parametrize("name", ["tensorrt", "torch"])
def test_requested_runtime_has_no_fallback(model, name):
    with pytest.raises(RuntimeFailure, match=f"the {name} runtime failed"):
        open_runtime(create_lidar_network(model), DetectorSettings(runtime=name))


@needs_no_gpu
def test_auto_selects_the_cpu_without_a_gpu(pipeline):
    assert pipeline.detector.description.startswith("cpu: OpenVINO")


def test_cpu_pipeline_imports_no_telemetry_torch_or_ros():
    script = """
import sys
import calib_perception.cli.calibrate, calib_perception.cli.evaluate, calib_perception.cli.replay
from calib_perception.pipeline import DetectorSettings, LidarPipeline
LidarPipeline(DetectorSettings(runtime="cpu"))
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "openvino" in loaded
    assert not loaded & {"openvino_telemetry", "torch", "rclpy", "calib_perception.msg"}


def test_signal_handler_survives_releasing_two_cpu_runtimes():
    script = """
import gc, signal
from calib_perception.pipeline import LidarPipeline
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
first, second = LidarPipeline(), LidarPipeline()
del first, second
gc.collect()
signal.raise_signal(signal.SIGUSR1)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "handled\n")


def test_device_rasterization_matches_the_cpu_for_varying_scan_sizes(model, reference, scans):
    torch = pytest.importorskip("torch")
    from calib_perception.runtime.device import open_torch

    runtime = open_torch(create_lidar_network(model), False, torch.device("cpu"))
    device, host = LidarDetector(model, runtime), LidarDetector(model, reference)
    points = scans[0].points[:, :3] + np.float32([0, 0, 1.73])
    for scan_points in (np.vstack([points, points + 0.05, points - 0.05]), points[::3], points[:0]):
        actual, expected = device.detect(scan_points), host.detect(scan_points)
        assert actual.scores[:10] == pytest.approx(expected.scores[:10], abs=0.01)
