"""End-to-end frames on a GPU, from serialized input to output, against the CPU in FP32."""

from dataclasses import replace

import numpy as np
import pytest

from calib_perception.datasets.frames import ScanRecording
from calib_perception.doctor.acceptance import check_engine, compare_detections
from calib_perception.doctor.checks import FAIL
from calib_perception.lidar.model import LidarModel
from calib_perception.messages.objects import encode_objects
from calib_perception.offline.inputs import Selection, find_sensors
from calib_perception.pipeline import LidarPipeline
from calib_perception.runtime.engines import describe_tensorrt, import_tensorrt
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import DetectorSettings, Settings
from calib_perception.simulation.camera import SimulatedCamera
from calib_perception.simulation.drive import SimulatedDrive

CPU_FP32 = DetectorSettings(runtime="cpu", precision="fp32")
PRECISIONS = {"auto": "FP16", "fp32": "FP32"}


@pytest.fixture(scope="module")
def recording():
    drive = SimulatedDrive(30, seed=5, camera=SimulatedCamera(1242, 375, 720))
    return ScanRecording("drive", list(drive), 0, drive.camera.intrinsics)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("sensor_type", ["lidar", "camera"])
def test_end_to_end_outputs_match_the_cpu(
    request, recording, engine_cache, sensor_type, runtime_name, precision
):
    sources = find_sensors(recording, Settings(), Selection())
    sensor = next(sensor for sensor in sources if sensor.type == sensor_type)
    settings = request.getfixturevalue("camera_settings") if sensor_type == "camera" else CPU_FP32
    settings = replace(
        settings, runtime=runtime_name, precision=precision, engine_cache=engine_cache
    )
    findings = list(
        check_engine(recording, Selection(), replace(sensor, detector=settings), sources[sensor])
    )
    print("", *findings, sep="\n")
    assert findings[0].text.startswith(f"{runtime_name}: ")
    assert PRECISIONS[precision] in findings[0].text
    assert {finding.subject for finding in findings} >= {"objects", "scores"}
    # The latency is printed and not asserted, since it depends on the machine and its load.
    assert {finding.subject for finding in findings if finding.verdict == FAIL} <= {"latency"}


def test_scans_of_varying_size_match_the_cpu_and_are_deterministic(
    scans, engine_cache, runtime_name
):
    """The large scan makes the runtime capture its CUDA graph again, with larger buffers."""
    pipeline = LidarPipeline(DetectorSettings(runtime=runtime_name, engine_cache=engine_cache))
    points = scans[0].points[:, :3]
    large = np.vstack([points + np.float32(offset) for offset in (0, 0.01, -0.01, 0.02)])
    clouds = [Cloud(scans[0].header, array) for array in (points, large, points[::3], points[:0])]
    detections = list(map(pipeline.process, clouds))
    expected = list(map(LidarPipeline(CPU_FP32).process, clouds))
    assert [
        finding for finding in compare_detections(detections, expected) if finding.verdict == FAIL
    ] == []
    assert len(detections[-1]) == 0
    assert encode_objects(pipeline.process(clouds[0])) == encode_objects(detections[0])


@pytest.mark.parametrize("runtime_name", ["tensorrt"], indirect=True)
def test_auto_selects_tensorrt_and_reuses_the_cached_engine(runtime_name, scans, tmp_path):
    settings = DetectorSettings(engine_cache=str(tmp_path))
    built = LidarPipeline(settings)
    (engine_path,) = tmp_path.iterdir()
    modified_ns = engine_path.stat().st_mtime_ns
    cached = LidarPipeline(settings)
    assert [path.stat().st_mtime_ns for path in tmp_path.iterdir()] == [modified_ns]
    assert cached.detector.description.startswith(
        f"{runtime_name}: {describe_tensorrt(import_tensorrt())} on"
    )
    cloud = Cloud(scans[0].header, scans[0].points[:, :3])
    findings = compare_detections([cached.process(cloud)] * 3, [built.process(cloud)] * 3)
    assert [finding for finding in findings if finding.verdict == FAIL] == []


def test_fine_tuning_on_a_gpu_produces_a_usable_model(command, drive_bag, model, scans, tmp_path):
    options = "--steps", 4, "--batch-size", 4, "--device", "cuda"
    command("train", drive_bag, "-o", tmp_path / "model", *options)
    assert LidarModel.load(tmp_path / "model").id != model.id
    pipeline = LidarPipeline(replace(CPU_FP32, model=str(tmp_path / "model")))
    detections = pipeline.process(Cloud(scans[0].header, scans[0].points[:, :3]))
    assert len(detections.filter_by_score(0.5)) > 5
