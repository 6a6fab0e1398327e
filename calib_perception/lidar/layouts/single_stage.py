"""Decoding of the single-stage networks: PIXOR, and the network of format version 1.

`cells` (K,) are output cell indices, with their `logits` (K, classes) and `boxes` (K, columns).
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import expit

from calib_perception.geometry.covariance import compute_box_bases, transform_covariances
from calib_perception.lidar.postprocessing import (
    Candidates,
    apply_nms,
    compute_angles,
    fuse_candidates,
    rank_by_score,
)
from calib_perception.utils.arrays import Array

BIRDS_EYE_COLUMN_COUNT = 17


def decode_birds_eye(outputs: Mapping[str, Array], centres: Array, min_score: float) -> Candidates:
    """Decode and fuse the boxes of a format version 1 model."""
    class_samples = expit(outputs["logits"][:, None].astype(np.float64))
    indices = rank_by_score(class_samples, min_score)
    offsets, z, log_sizes, double_yaw, directions, log_variances = np.split(
        outputs["boxes"][indices].astype(np.float64), [2, 3, 6, 8, 10], axis=1
    )
    sizes = np.exp(log_sizes.clip(-3, 4))
    positions_xy = centres[outputs["cells"][indices]] + offsets
    boxes = np.column_stack([positions_xy, z, sizes, compute_angles(double_yaw) / 2])
    variances = np.exp(log_variances.clip(-12, 5))  # longitudinal, lateral, z, log sizes and yaw
    variances[:, 3:6] *= sizes**2
    covariances = transform_covariances(
        variances[:, None] * np.eye(7), compute_box_bases(boxes, np.eye(3))
    )
    decoded = Candidates(class_samples[indices], boxes, covariances, directions, 0 * boxes[:, None])
    return fuse_candidates(decoded)


PIXOR_TARGET_COUNT = 6
"""cos yaw, sin yaw, dx, dy, log width and log length. The log variance of each follows them."""
LOG_VARIANCE_RANGE = -8.0, 4.0
_ASSUMED_HEIGHT_M = 1.6
"""PIXOR predicts BEV boxes only, so every box gets this height and rests on the ground."""
_UNESTIMATED_VARIANCE_M2 = 1.0
"""Of z and height. A far larger one would dominate x and y in a slightly tilted frame."""


def decode_pixor(outputs: Mapping[str, Array], centres: Array, min_score: float) -> Candidates:
    """Decode PIXOR (Yang et al., arXiv 1902.06326) with variances (Feng et al., 1909.12358)."""
    class_samples = expit(outputs["logits"][:, None].astype(np.float64))
    indices = rank_by_score(class_samples, min_score)
    means, log_variances = np.split(outputs["boxes"][indices].astype(np.float64), 2, axis=1)
    target_vars = np.exp(log_variances.clip(*LOG_VARIANCE_RANGE))
    yaw, sizes = compute_angles(means[:, :2]), np.exp(means[:, [5, 4]].clip(-3, 4))
    heading = np.column_stack([np.cos(yaw), np.sin(yaw)])

    boxes = np.tile([0, 0, _ASSUMED_HEIGHT_M / 2, 0, 0, _ASSUMED_HEIGHT_M, 0], (len(indices), 1))
    boxes[:, :2] = centres[outputs["cells"][indices]] + means[:, 2:4]
    boxes[:, 3:5], boxes[:, 6] = sizes, yaw
    variances = np.full(boxes.shape, _UNESTIMATED_VARIANCE_M2)
    variances[:, :2], variances[:, 3:5] = target_vars[:, 2:4], target_vars[:, [5, 4]] * sizes**2
    variances[:, 6] = np.sum(target_vars[:, :2] * heading[:, ::-1] ** 2, axis=1)
    # The log ratio of the Gaussian's density at a unit heading and at its opposite.
    directions = 2 * means[:, :2] / target_vars[:, :2]
    covariances = variances[:, None] * np.eye(7)
    decoded = Candidates(class_samples[indices], boxes, covariances, directions, 0 * boxes[:, None])
    return apply_nms(decoded)
