"""Ground plane estimation, which makes detection independent of the lidar's extrinsics."""

from dataclasses import dataclass

import numpy as np

from calib_perception.geometry.boxes import wrap_angle
from calib_perception.geometry.transforms import Transform
from calib_perception.utils.arrays import Array

ROOF_HEIGHT_M = 1.75
_MAX_TILT_RAD = np.radians(20.0)
_MAX_RANGE_M = 32.0
_CELL_SIZE_M = 2.0
_INLIER_THRESHOLD_M = 0.15
_MIN_CELL_COUNT = 6
_RANSAC_SAMPLES = np.random.default_rng(0).random((128, 3))
"""Drawn once, so that the fit is deterministic."""


@dataclass(frozen=True, eq=False)
class GroundPlane(Transform):
    """The transform from a cloud's frame to the ground-aligned frame, where z is height.

    That frame has the ego vehicle's origin and heading or, with no extrinsics, the cloud's.
    """

    @property
    def height(self) -> float:
        """Height of the cloud's origin above the ground, in metres."""
        return float(self.translation[2])

    @property
    def ground_alignment(self) -> Array:
        """The minimal rotation (3, 3) that aligns the cloud's z axis with the ground normal."""
        return _compute_alignment(self.rotation[2])

    def recentre_boxes(self, boxes: Array) -> Array:
        """Return boxes, shape (N, 7), in the cloud's frame under `ground_alignment`."""
        heading = self.ground_alignment @ self.rotation.T  # a rotation about z
        yaw = wrap_angle(boxes[:, 6] + np.arctan2(heading[1, 0], heading[0, 0]))
        return np.column_stack([(boxes[:, :3] - self.translation) @ heading.T, boxes[:, 3:6], yaw])


def get_default_ground(extrinsics: Transform | None) -> GroundPlane:
    """Return the ground for a sparse cloud: at the vehicle's origin, or below a roof lidar."""
    if extrinsics is None:
        return GroundPlane(translation=np.array([0, 0, ROOF_HEIGHT_M]))
    return GroundPlane(extrinsics.rotation, extrinsics.translation)


def estimate_ground(points: Array, extrinsics: Transform | None = None) -> GroundPlane | None:
    """Fit a plane to the lowest of the points (N, 3) around the vehicle; None if there is none."""
    extrinsics = extrinsics or Transform()
    lowest = _select_lowest_points(extrinsics.apply(points[:: max(1, len(points) // 20_000)]))
    if len(lowest) < _MIN_CELL_COUNT or (plane := _fit_plane_ransac(lowest)) is None:
        return None
    design = np.column_stack([lowest[:, :2], np.ones(len(lowest))])
    for _ in range(3):
        inliers = np.abs(design @ plane - lowest[:, 2]) < _INLIER_THRESHOLD_M
        plane = np.linalg.lstsq(design[inliers], lowest[inliers, 2], rcond=None)[0]
    normal = np.array([-plane[0], -plane[1], 1.0])
    normal /= np.linalg.norm(normal)
    correction = Transform(_compute_alignment(normal), np.array([0, 0, -plane[2] * normal[2]]))
    return GroundPlane(**vars(correction.compose(extrinsics)))


def _select_lowest_points(points: Array) -> Array:
    """Select one point per BEV cell, so that dense near returns and walls do not dominate."""
    x, y, z = points.T
    is_in_range = (np.abs(x) < _MAX_RANGE_M) & (np.abs(y) < _MAX_RANGE_M)
    x, y, z = x[is_in_range], y[is_in_range], z[is_in_range]
    grid_size = int(2 * _MAX_RANGE_M / _CELL_SIZE_M) + 1
    rows, columns = (((values + _MAX_RANGE_M) / _CELL_SIZE_M).astype(np.intp) for values in (x, y))
    cells = rows * grid_size + columns
    min_z = np.full(grid_size**2, np.inf, z.dtype)
    np.minimum.at(min_z, cells, z)
    indices = np.flatnonzero(z == min_z[cells])
    indices = indices[np.unique(cells[indices], return_index=True)[1]]
    return np.column_stack([x[indices], y[indices], z[indices]]).astype(np.float64)


def _fit_plane_ransac(points: Array) -> Array | None:
    """Return (a, b, c) of z = ax + by + c. Points far below a hypothesis lower its score."""
    first, second, third = points[(_RANSAC_SAMPLES * len(points)).astype(np.intp).T]
    normals = np.cross(second - first, third - first)
    is_valid = np.abs(normals[:, 2]) > np.cos(_MAX_TILT_RAD) * np.linalg.norm(normals, axis=1)
    if not is_valid.any():
        return None
    slopes = -normals[is_valid, :2] / normals[is_valid, 2:]
    intercepts = first[is_valid, 2] - np.sum(slopes * first[is_valid, :2], axis=1)
    residuals = points[:, 2] - slopes @ points[:, :2].T - intercepts[:, None]
    inlier_counts = np.sum(np.abs(residuals) < _INLIER_THRESHOLD_M, axis=1)
    best = np.argmax(inlier_counts - 0.5 * np.sum(residuals < -0.5, axis=1))
    return np.append(slopes[best], intercepts[best])


def _compute_alignment(normal: Array) -> Array:
    """Return the minimal rotation of a unit normal to +z, after a 180° roll if it points down."""
    x, y, z = normal
    if z < 0:  # the minimal rotation is ill-conditioned for an inverted sensor
        return _compute_alignment(np.array([x, -y, -z])) @ np.diag([1.0, -1.0, -1.0])
    skew = np.array([[0, 0, -x], [0, 0, -y], [x, y, 0]])
    return np.eye(3) + skew + skew @ skew / (1 + z)
