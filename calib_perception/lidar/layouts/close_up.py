"""Decoding of the close-up network: dropout samples of each proposal, in its canonical frame.

`cells` (K,) are output cell indices. `frames` (K, 6) hold the offset in metres from each cell's
centre to the frame's origin, and its x and y unit vectors, which may be left-handed. `logits`
(S, K, classes) are relative to the background's. `boxes` (S, K, COLUMN_COUNT) are in that frame.
"""

from collections.abc import Mapping

import numpy as np

from calib_perception.geometry.boxes import wrap_angle
from calib_perception.geometry.covariance import transform_covariances
from calib_perception.lidar.postprocessing import (
    Candidates,
    compute_angles,
    fuse_candidates,
    rank_by_score,
)
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import softmax_with_background

CENTRE = slice(0, 3)
LOG_SIZE = slice(3, 6)
DOUBLE_YAW = slice(6, 8)
"""Cosine and sine of twice the yaw: the orientation modulo 180 degrees."""
DIRECTION = slice(8, 10)
"""As `Candidates.direction_logits`."""
LOG_STDDEV = slice(10, 17)
"""Of each error in centre, log size and yaw, conditional on the preceding errors."""
COUPLING = slice(17, 38)
"""The strictly lower triangle of the unit triangular matrix that decorrelates the seven errors."""
COLUMN_COUNT = 38
LOG_STDDEV_RANGE = -5.5, 1.5
_LOWER_TRIANGLE = np.tril_indices(7, -1)


def decode_close_up(outputs: Mapping[str, Array], centres: Array, min_score: float) -> Candidates:
    """Transform the boxes from their canonical frames to the ground-aligned one, and fuse them."""
    class_samples = softmax_with_background(outputs["logits"].swapaxes(0, 1).astype(np.float64))
    indices = rank_by_score(class_samples, min_score)
    frames = outputs["frames"][indices].astype(np.float64)
    means = outputs["boxes"].mean(axis=0, dtype=np.float64)[indices]
    samples = outputs["boxes"][..., : DOUBLE_YAW.stop].swapaxes(0, 1)[indices].astype(np.float64)
    local_boxes = _decode_local_boxes(means)

    # Rounded to BF16, the axes would scale all that they rotate by up to 0.5%.
    x_axes = frames[:, 2:4] / np.linalg.norm(frames[:, 2:4], axis=1, keepdims=True)
    handedness = np.sign(x_axes[:, 0] * frames[:, 5] - x_axes[:, 1] * frames[:, 4])
    local_to_ground = np.tile(np.eye(7), (len(indices), 1, 1))
    local_to_ground[:, :2, 0] = x_axes
    local_to_ground[:, :2, 1] = x_axes[:, ::-1] * [-1, 1] * handedness[:, None]
    local_to_ground[:, 6, 6] = handedness

    boxes = (local_to_ground @ local_boxes[..., None])[..., 0]
    boxes[:, :2] += centres[outputs["cells"][indices]] + frames[:, :2]
    boxes[:, 6] += compute_angles(x_axes)
    offsets = _decode_local_boxes(samples) - local_boxes[:, None]
    offsets[..., 6] = wrap_angle(offsets[..., 6], np.pi)
    offsets = offsets @ local_to_ground.swapaxes(1, 2)
    log_size_jacobians = np.ones((len(indices), 1, 7))
    log_size_jacobians[:, 0, 3:6] = local_boxes[:, 3:6]
    covariances = transform_covariances(
        _decode_covariances(means), local_to_ground * log_size_jacobians
    )
    directions = (local_to_ground[:, :2, :2] @ means[:, DIRECTION, None])[..., 0]
    decoded = Candidates(class_samples[indices], boxes, covariances, directions, offsets)
    return fuse_candidates(decoded)


def _decode_local_boxes(regression: Array) -> Array:
    sizes = np.exp(regression[..., LOG_SIZE].clip(-3, 4))
    yaw = compute_angles(regression[..., DOUBLE_YAW])[..., None] / 2
    return np.concatenate([regression[..., CENTRE], sizes, yaw], axis=-1)


def _decode_covariances(regression: Array) -> Array:
    lower = np.zeros((len(regression), 7, 7))
    lower[:, _LOWER_TRIANGLE[0], _LOWER_TRIANGLE[1]] = regression[:, COUPLING]
    # The inverse of I + L is (I - L)(I + L^2)(I + L^4), since L^7 is zero.
    squared, identity = lower @ lower, np.eye(7)
    inverse = (identity - lower) @ (identity + squared) @ (identity + squared @ squared)
    cholesky = inverse * np.exp(regression[:, None, LOG_STDDEV].clip(*LOG_STDDEV_RANGE))
    return cholesky @ cholesky.swapaxes(1, 2)
