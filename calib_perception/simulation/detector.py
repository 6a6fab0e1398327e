"""A simulated detector with known miscalibration and box noise, and its ground truth."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from calib_perception.detections import Detections, Header
from calib_perception.geometry.boxes import rotate_vectors, yaw_to_rotations
from calib_perception.ground_truth import GroundTruth
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import logit

_CLASSES = np.array(["car", "pedestrian", "cyclist"])
_CLASS_PROBABILITIES = (0.7, 0.2, 0.1)
_MEAN_SIZES_M = np.array([[4.2, 1.8, 1.5], [0.8, 0.7, 1.75], [1.8, 0.7, 1.7]])
_FRAMES_PER_DRIVE = 100


def compute_true_probability(scores: Array, ranges: Array) -> Array:
    """Return each detection's true-positive probability. Overconfidence grows with range."""
    return expit(0.6 * logit(scores) - np.log(ranges / 20))


def compute_error_sigmas(boxes: Array) -> Array:
    """Return the error's standard deviations (N, 7), in each box's axes. They grow with range."""
    scale = np.sqrt(np.hypot(boxes[:, :1], boxes[:, 1:2]) / 20)
    return 0.025 * scale * np.column_stack([boxes[:, 3:6], boxes[:, 3:6], np.ones(len(boxes))])


def simulate_detections(
    frame_count: int, seed: int = 0, mean_count: float = 15
) -> Iterator[tuple[Detections, GroundTruth]]:
    """Yield frames with a Poisson number of detections, without covariances, and their labels."""
    rng = np.random.default_rng(seed)
    for frame in range(frame_count):
        count, header = rng.poisson(mean_count), Header(10**9 + frame * 10**8, "lidar")
        class_indices = rng.choice(len(_CLASSES), count, p=_CLASS_PROBABILITIES)
        classes, ranges = _CLASSES[class_indices], rng.uniform(5, 70, count)
        azimuths = 2 * np.pi * (np.arange(count) / count + rng.random())
        sizes = _MEAN_SIZES_M[class_indices] * rng.uniform(0.9, 1.1, (count, 3))
        x, y, yaw = ranges * np.cos(azimuths), ranges * np.sin(azimuths), rng.uniform(-3, 3, count)
        boxes = np.column_stack([x, y, sizes[:, 2] / 2 - 1.7, sizes, yaw])
        scores, errors = rng.beta(1.5, 0.6, count), rng.normal(0, compute_error_sigmas(boxes))
        errors[:, :3] = rotate_vectors(errors, yaw_to_rotations(yaw))
        is_true_positive = rng.random(count) < compute_true_probability(scores, ranges)
        drive = f"drive {seed}-{frame // _FRAMES_PER_DRIVE}"
        label_boxes = (boxes + errors)[is_true_positive]
        labels = GroundTruth.plain(classes[is_true_positive], label_boxes, drive, header)
        yield Detections.plain(classes, scores, boxes, header=header), labels
