"""The latency of the lidar stage, the calibrator and calibration maps, against their baselines.

A whole frame goes from the serialized input to serialized outputs, and through the monitor.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from calib_perception.benchmarks import baselines, timing
from calib_perception.benchmarks.timing import Row, Table, Workload, measure_latency
from calib_perception.calibration.fitting import FitOptions, fit_map
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.detections import Detections, DetectionTable
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.lidar.detector import create_lidar_network
from calib_perception.messages import cdr
from calib_perception.messages.objects import decode_objects
from calib_perception.messages.sensor_data import decode_cloud, encode_cloud
from calib_perception.messages.vision import encode_detections
from calib_perception.metrics.labelled import LabelledFrames, compute_box_errors, match_detections
from calib_perception.monitor.monitor import CornerCaseMonitor
from calib_perception.runtime.selection import resolve_runtime_name
from calib_perception.settings.groups import CalibratorSettings, DetectorSettings
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.simulation.detector import simulate_detections
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar
from calib_perception.stages.calibrator import CalibratorStage
from calib_perception.stages.detectors import LidarStage

_LIDAR_POSITION_M = np.array([0, 0, 1.7], np.float32)
_LIDAR_RESOLUTIONS = (16, 900), (128, 4096), (128, 16384)
_PROFILED_FRAME_COUNT, _OBJECT_COUNTS = 100, (0, 10, 100, 1000)


def measure_lidar_speed(scans: list[bytes], settings: DetectorSettings) -> dict[str, Any]:
    """Measure whole frames, networks, pipeline steps and the calibrator, on all cores."""
    settings = replace(settings, threads=(core_count := len(os.sched_getaffinity(0))))
    stage, fp32_stage = LidarStage(settings), LidarStage(replace(settings, precision="fp32"))
    frames = {
        "whole frame": _create_frame_workload(stage, scans),
        "whole frame, FP32": _create_frame_workload(fp32_stage, scans),
    }
    for beam_count, column_count in _LIDAR_RESOLUTIONS:
        lidar = Lidar(tuple(np.linspace(-25, 2, beam_count)), column_count)
        clouds = [encode_cloud(scan.header, scan.points) for scan in SimulatedDrive(2, lidar=lidar)]
        name = f"whole frame, simulated {beam_count} x {column_count} lidar"
        frames[name] = _create_frame_workload(stage, clouds)

    detector, points = stage.pipeline.detector, decode_cloud(scans[0]).points + _LIDAR_POSITION_M
    inputs = {name: tensor.copy() for name, tensor in detector.preprocess(points).items()}
    graph = detector.model.graph_path.read_bytes()
    onnx_workload = baselines.create_onnx_workload(graph, inputs, core_count)
    pillars_workload = baselines.create_pillars_workload(core_count)
    networks: dict[str, Workload] = {
        "network alone": lambda: detector.runtime.run(inputs),
        "network alone, FP32": lambda: fp32_stage.pipeline.detector.runtime.run(inputs),
        "network alone, FP32 in ONNX Runtime": onnx_workload,
        "PointPillars' backbone alone, FP32 in ONNX Runtime": pillars_workload,
        "PIXOR's network alone, FP32 in torch": baselines.create_pixor_workload(core_count),
    }
    if resolve_runtime_name(settings) != "cpu":
        network = create_lidar_network(detector.model)
        networks["points to candidates, on the GPU"] = lambda: detector.detect(points)
        networks["network alone, in eager torch"] = baselines.create_eager_workload(network, inputs)
    return {
        "runtime": detector.runtime.description,
        "points": round(np.mean([len(decode_cloud(scan).points) for scan in scans])),
        "milliseconds": {name: _measure_frame(workload) for name, workload in frames.items()}
        | {name: measure_latency(workload) for name, workload in networks.items()},
        "stages": profile_steps(LidarStage(settings), scans),
        "another detector's boxes": _measure_calibrator(),
    }


def profile_steps(stage: LidarStage, scans: list[bytes]) -> Table:
    """Measure each step of a whole frame, excluding nested steps. This patches `stage`."""
    pipeline, detector, inclusive_s = stage.pipeline, stage.pipeline.detector, defaultdict(list)

    def add_timer(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any) -> Any:
            start_s, result = time.perf_counter(), function(*arguments)
            inclusive_s[name].append(time.perf_counter() - start_s)
            return result

        return call_timed

    owners = {"preprocess": detector, "run": detector.runtime, "detect": detector}
    owners |= {"calibrate": pipeline, "process_scan": pipeline, "process": stage}
    for method, owner in owners.items():
        setattr(owner, method, add_timer(method, getattr(owner, method)))
    process_frame = add_timer("total", _create_frame_workload(stage, scans))
    for _ in range(_PROFILED_FRAME_COUNT):
        process_frame()
    # On a GPU, `preprocess` and `run` are never called: they are one CUDA graph within `detect`.
    preprocess, run, detect, calibrate, process_scan, process, total = (
        np.array(inclusive_s[name] or [0.0] * _PROFILED_FRAME_COUNT) for name in (*owners, "total")
    )
    exclusive_s = {
        "rasterization": preprocess,
        "the network": run,
        "merging candidates": detect - preprocess - run,
        "ground, counts and samples": process_scan - detect - calibrate,
        "calibration": calibrate,
        "decoding and checking the input": process - process_scan,
        "encoding and criteria": total - process,
        "all but the network": total - run,
    }
    return {name: timing.summarize_latencies(values) for name, values in exclusive_s.items()}


def measure_map_speed(box_count: int = 100) -> Table:
    """Measure the latency of calibrating scores, covariances and intervals of `box_count` boxes."""
    data = LabelledFrames.of(list(simulate_detections(500)))
    options = FitOptions(scores="conditional", boxes="conditional")
    predicting_map = fit_map(data, options).map
    calibrated = predicting_map.rescored(data.detections)
    covariances = calibrated.covariances
    probabilistic = replace(data.detections, raw_covariances=covariances, covariances=covariances)
    scaling_map = fit_map(data.replace_detections(probabilistic), options).map

    def measure_map(calibration_map: CalibrationMap, table: DetectionTable) -> Row:
        empty_frame = Detections.plain([], [], [], table.model_id)
        frame = table.fill_frame(empty_frame, np.arange(box_count)).sort_by_score()
        return measure_latency(lambda: calibration_map.apply(frame))

    netcal_workload = _create_netcal_workload(data.replace_detections(calibrated), box_count)
    return {
        "for a detector with no covariance": measure_map(predicting_map, data.detections),
        "for a detector with a covariance": measure_map(scaling_map, probabilistic),
        "netcal's isotonic regression, boxes alone": measure_latency(netcal_workload),
    }


def _measure_frame(workload: Workload) -> Row:
    return measure_latency(workload) | timing.measure_allocation(workload)


def _create_frame_workload(stage: LidarStage, scans: list[bytes]) -> Workload:
    messages, monitor = cycle(scans), CornerCaseMonitor(MonitorSettings())

    def process_frame() -> None:
        result = stage.process(next(messages), cdr.POINT_CLOUD, StaticTransforms())
        for name in ("detections", "objects"):
            result.encoders[name]()
        monitor.observe_frame(result.detections, time.monotonic_ns())

    return process_frame


def _measure_calibrator() -> Table:
    calibration_map = fit_map(LabelledFrames.of(list(simulate_detections(200)))).map

    def create_workload(object_count: int) -> Workload:
        frames = simulate_detections(20, seed=1, mean_count=object_count)
        messages = cycle([encode_detections(detections) for detections, _ in frames])
        stage = CalibratorStage(CalibratorSettings(), calibration_map)
        monitor = CornerCaseMonitor(MonitorSettings())

        def process_frame() -> None:
            encoders = stage.process(next(messages), cdr.DETECTIONS, StaticTransforms()).encoders
            encoders["detections"]()
            monitor.observe_frame(decode_objects(encoders["objects"]()), time.monotonic_ns())

        return process_frame

    return {f"{count} a frame": _measure_frame(create_workload(count)) for count in _OBJECT_COUNTS}


def _create_netcal_workload(data: LabelledFrames, box_count: int) -> Workload:
    from netcal.regression import IsotonicRegression

    matches, regression = match_detections(data), IsotonicRegression()
    true_positives = data.detections.select(matches.is_true_positive)
    assert true_positives.covariances is not None
    means, sigmas = true_positives.boxes, np.sqrt(true_positives.covariances.diagonal(0, 1, 2))
    regression.fit(
        (means, sigmas), means + compute_box_errors(data, matches)[matches.is_true_positive]
    )
    return lambda: regression.transform((means[:box_count], sigmas[:box_count]))
