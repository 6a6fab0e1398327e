"""The acceptance test of a runtime: latency, memory, and agreement with the FP32 graph."""

import resource
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from calib_perception.bags.recording import Recording, Topic
from calib_perception.detections import Detections
from calib_perception.doctor.checks import FAIL, Finding
from calib_perception.errors import InputError
from calib_perception.geometry.boxes import to_boxes_3d
from calib_perception.geometry.overlap import compute_bev_iou
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.metrics.matching import match_greedily
from calib_perception.offline.inputs import Selection
from calib_perception.offline.runner import FrameHandler, OfflineRunner
from calib_perception.settings.sensors import Sensor
from calib_perception.stages.detectors import DetectorStage, open_detector_stage
from calib_perception.utils.arrays import Array

_MAX_FRAMES, _MAX_LATENCY_MS = 1000, 100.0
_MIN_SCORE, _MIN_IOU, _MIN_OBJECTS = 0.3, 0.5, 20
_MAX_UNMATCHED_FRACTION, _MAX_SCORE_ERROR, _MAX_VARIANCE_ERROR = 0.05, 0.02, 0.1


def check_engine(
    recording: Recording, selection: Selection, sensor: Sensor, topic: Topic
) -> Iterator[Finding]:
    """Time the sensor's runtime on `topic`, and compare its output with FP32 on the CPU."""

    def run_stage(stage: DetectorStage) -> tuple[list[Detections], list[float]]:
        def process_frame(data: bytes, transforms: StaticTransforms) -> Detections:
            result = stage.process(data, topic.type, transforms)
            for name in ("detections", "objects"):  # the latency includes encoding
                result.encoders[name]()
            return result.detections

        runner = OfflineRunner(recording, selection, [FrameHandler(topic, process_frame, "sensor")])
        frames = list(islice(runner.yield_results(), _MAX_FRAMES))
        return frames, runner.statistics["sensor"].latencies_s

    frames, latencies_s = run_stage(stage := open_detector_stage(sensor.detector))
    runtime = stage.pipeline.detector.description
    yield Finding(sensor.name, f"{runtime}; {len(frames)} frames of {topic.name}")
    # A camera's first frame initializes its runtime.
    median_ms, p99_ms = 1e3 * np.percentile(latencies_s[1:] or latencies_s, [50, 99])
    text = f"{median_ms:.1f} ms at the median, and {p99_ms:.1f} ms at p99"
    fix = "10 Hz needs 100 ms: use TensorRT, or more threads"
    yield Finding("latency", text).require(p99_ms <= _MAX_LATENCY_MS, fix)
    text = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:,.0f} MB at the peak"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        text += f"; {(total - free) / 1e6:,.0f} MB of the GPU are in use, by all processes"
    yield Finding("memory", text)
    reference = open_detector_stage(replace(sensor.detector, runtime="cpu", precision="fp32"))
    yield from compare_detections(frames, run_stage(reference)[0])


def compare_detections(
    actual: Sequence[Detections], expected: Sequence[Detections]
) -> Iterator[Finding]:
    """Compare two runs frame by frame, on the objects that either scores at 0.3 or more."""
    fix = "set precision to fp32"
    if len(actual) != len(expected):
        yield Finding("frames", f"{len(actual)} ran, of the reference's {len(expected)}", FAIL, fix)
        return
    per_frame = zip(*map(_compute_errors, actual, expected), strict=True)
    score_errors, variance_errors, unmatched = map(np.concatenate, per_frame)
    if (count := len(score_errors) + len(unmatched)) < _MIN_OBJECTS:
        raise InputError(f"the frames hold {count} objects; the comparison needs {_MIN_OBJECTS}")
    text = f"{len(unmatched)} of {count} are detected by only this runtime or only the FP32 graph"
    yield Finding("objects", text).require(len(unmatched) <= _MAX_UNMATCHED_FRACTION * count, fix)
    if len(score_errors):
        mean, p99 = score_errors.mean(), np.quantile(score_errors, 0.99)
        text = f"differ by {mean:.4f} on average, and {p99:.3f} at p99"
        yield Finding("scores", text).require(mean <= _MAX_SCORE_ERROR, fix)
    if len(variance_errors):
        median, p99 = np.expm1(np.percentile(variance_errors, [50, 99]))
        text = f"differ by {median:.1%} at the median, and {p99:.1%} at p99"
        yield Finding("variances", text).require(median <= _MAX_VARIANCE_ERROR, fix)


def _compute_errors(actual: Detections, expected: Detections) -> tuple[Array, Array, Array]:
    """Return the matches' absolute errors in score and log variance, and the unmatched scores."""
    iou = compute_bev_iou(to_boxes_3d(actual.boxes), to_boxes_3d(expected.boxes))
    rows, columns = np.nonzero((iou >= _MIN_IOU) & (actual.classes[:, None] == expected.classes))
    matches = match_greedily(np.argsort(-iou[rows, columns]), rows, columns)
    rows, columns = rows[matches], columns[matches]
    unmatched = np.append(np.delete(actual.scores, rows), np.delete(expected.scores, columns))
    is_confident = np.maximum(actual.scores[rows], expected.scores[columns]) >= _MIN_SCORE
    actual, expected = actual.select(rows[is_confident]), expected.select(columns[is_confident])
    ratios = np.empty(0)
    if actual.covariances is not None and expected.covariances is not None:
        ratios = actual.covariances.diagonal(0, 1, 2) / expected.covariances.diagonal(0, 1, 2)
    score_errors = np.abs(actual.scores - expected.scores)
    return score_errors, np.abs(np.log(ratios.ravel())), unmatched[unmatched >= _MIN_SCORE]
