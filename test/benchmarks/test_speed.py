"""The speed benchmarks: their rows, workloads and attribution of time to pipeline steps."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from factories import make_cloud_messages

from calib_perception.settings.groups import DetectorSettings
from calib_perception.stages import detectors

pytest.importorskip("torch")

from calib_perception.benchmarks import speed


def test_bench_speed_reports_every_workload(command, drive_bag, scans, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    for name, value in {
        "benchmarks.timing._DURATION_S": 1e-9,
        "benchmarks.timing._WARM_UP_COUNT": 0,
        "benchmarks.speed._PROFILED_FRAME_COUNT": 2,
        "benchmarks.speed._LIDAR_RESOLUTIONS": [(16, 900)],
        "benchmarks.commands._SHORT_SCAN_COUNT": 1,
        "cli.bench.find_spec": lambda _: None,  # test_live.py covers the nodes
    }.items():
        monkeypatch.setattr(f"calib_perception.{name}", value)
    printed = command("bench", "speed", "--input", drive_bag, "-o", tmp_path / "speed.json")
    result = json.loads((tmp_path / "speed.json").read_text())
    assert [row["runs"] for row in result["milliseconds"].values()] == [1] * 8
    assert all(name in printed for name in [*result["milliseconds"], *result["commands"]])
    assert result["points"] == round(np.mean([len(scan.points) for scan in scans]))
    # A frame holds at least the scan's coordinates, as three float32 values per point.
    assert result["milliseconds"]["whole frame"]["peak MB"] > 12 * result["points"] / 1e6
    allocations_mb = [row["peak MB"] for row in result["another detector's boxes"].values()]
    assert allocations_mb[0] < allocations_mb[2] < allocations_mb[3]
    *steps_ms, remainder_ms = (row["median"] for row in result["stages"].values())
    assert min(steps_ms) > 0
    assert sum(steps_ms) == pytest.approx(remainder_ms + result["stages"]["the network"]["median"])


def test_profile_attributes_each_delay_to_its_step(scans, monkeypatch):
    stage, clock = detectors.LidarStage(DetectorSettings()), SimpleNamespace(time_ms=0)

    def add_delay(owner, name, delay_ms):
        function = getattr(owner, name)

        def call_with_delay(*arguments):
            clock.time_ms += delay_ms
            return function(*arguments)

        monkeypatch.setattr(owner, name, call_with_delay)

    detector = stage.pipeline.detector
    add_delay(type(detector.model.manifest.input), "rasterize_points", 1)
    add_delay(type(detector.runtime), "run", 2)
    add_delay(detector, "postprocess", 4)
    add_delay(detector, "build_detections", 8)
    add_delay(type(stage.calibration_map), "apply", 16)
    add_delay(detectors, "decode_cloud", 32)
    add_delay(detectors, "encode_objects", 64)
    add_delay(detectors, "encode_detections", 128)
    add_delay(speed.CornerCaseMonitor, "observe_frame", 256)
    fake_time = SimpleNamespace(perf_counter=lambda: clock.time_ms / 1e3, monotonic_ns=lambda: 0)
    monkeypatch.setattr(speed, "time", fake_time)
    monkeypatch.setattr(speed, "_PROFILED_FRAME_COUNT", 3)
    rows = speed.profile_steps(stage, [message.data for message in make_cloud_messages(scans[:2])])
    expected_ms = {
        "rasterization": 1,
        "the network": 2,
        "merging candidates": 4,
        "ground, counts and samples": 8,
        "calibration": 16,
        "decoding and checking the input": 32,
        "encoding and criteria": 64 + 128 + 256,
        "all but the network": 511 - 2,
    }
    assert rows == {
        name: pytest.approx({"median": ms, "p99": ms, "runs": 3})
        for name, ms in expected_ms.items()
    }


def test_map_workloads_calibrate_the_requested_number_of_boxes(monkeypatch):
    pytest.importorskip("netcal")
    monkeypatch.setattr(speed, "measure_latency", lambda workload: workload())
    predicted, scaled, (_, _, netcal_cdf) = speed.measure_map_speed(box_count=37).values()
    for detections in (predicted, scaled):
        assert detections.covariances.shape == (37, 7, 7)
        assert detections.intervals.shape == (37, 7, 2)
    assert predicted.raw_covariances is None
    assert scaled.raw_covariances is not None
    assert netcal_cdf.shape[1:] == (37, 7)
