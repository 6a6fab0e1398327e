"""The agreement check that a GPU engine must pass before it processes real scans."""

import numpy as np

from calib_perception.errors import RuntimeFailure
from calib_perception.geometry.boxes import wrap_angle, yaw_to_rotations
from calib_perception.lidar.postprocessing import Candidates
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import logit

_COMPARED_COUNT = 30
_MIN_AGREEING_FRACTION = 0.75
"""Rounding can change which cells are proposed, and so move a few low-scoring boxes."""
_SCORE_TOLERANCE = 0.5
"""In logits, because the highest scores are all near 1."""
_BOX_TOLERANCE = 0.1
"""In metres and radians."""
_LOG_DEVIATION_TOLERANCE = 0.2


def require_same_candidates(actual: Candidates, expected: Candidates, runtime_name: str) -> None:
    """Raise RuntimeFailure unless `actual` has the highest-scoring candidates of `expected`."""

    def require_close(differences: Array, tolerance: float, quantity: str) -> None:
        row_maxima = np.abs(differences).reshape(len(differences), -1).max(axis=1)
        if not (difference := np.quantile(row_maxima, _MIN_AGREEING_FRACTION)) <= tolerance:
            raise RuntimeFailure(
                f"{runtime_name} disagrees with the graph: {quantity} differ by {difference:.3f}, "
                f"and the tolerance is {tolerance}"
            )

    expected = expected.select(np.arange(len(expected.boxes))[:_COMPARED_COUNT])
    if not (len(actual.boxes) and len(expected.boxes)):
        require_close(np.array([len(actual.boxes) - len(expected.boxes)]), 0, "box counts")
        return
    distances = np.linalg.norm(expected.boxes[:, None, :2] - actual.boxes[:, :2], axis=2)
    actual = actual.select(distances.argmin(axis=1))
    offsets = actual.boxes - expected.boxes
    offsets[:, 6] = wrap_angle(offsets[:, 6], np.pi)
    ratios = actual.covariances.diagonal(0, 1, 2) / expected.covariances.diagonal(0, 1, 2)
    require_close(offsets, _BOX_TOLERANCE, "boxes")
    require_close(logit(actual.scores) - logit(expected.scores), _SCORE_TOLERANCE, "scores")
    require_close(np.log(ratios) / 2, _LOG_DEVIATION_TOLERANCE, "deviations")


def generate_test_scan() -> Array:
    """Return 40 car-shaped shells of ground-aligned points, shape (16000, 3), in metres."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(40, 400, 3))
    directions[..., 2] = np.abs(directions[..., 2])
    shells = directions / np.linalg.norm(directions, 6, axis=2, keepdims=True)
    shells[..., 2] *= np.interp(shells[..., 0], [-1, -0.7, 0.2, 0.55, 1], [0.6, 1, 1, 0.6, 0.45])
    cars = (shells * [2.0, 0.85, 1.3]) @ yaw_to_rotations(rng.uniform(0, np.pi, 40))
    centres = np.mgrid[-30:40:10, -25:30:10].reshape(2, -1).T[:40] + rng.uniform(-2, 2, (40, 2))
    points = cars + np.column_stack([centres, np.full(40, 0.2)])[:, None]
    return points.reshape(-1, 3).astype(np.float32)
