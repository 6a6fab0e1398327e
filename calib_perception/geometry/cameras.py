"""Camera intrinsics and projection."""

from dataclasses import dataclass, field

import numpy as np

from calib_perception.geometry.transforms import Transform
from calib_perception.utils.arrays import Array

BODY_TO_OPTICAL = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])
"""The rotation from a body frame (x forward, z up) to a forward-facing camera's optical frame."""


@dataclass(frozen=True, eq=False)
class Intrinsics:
    """A camera model for points in the optical frame: x right, y down and z forward."""

    size: tuple[int, int]
    """Image width and height in pixels."""
    matrix: Array
    """Camera matrix K of the raw image, shape (3, 3)."""
    projection_matrix: Array
    """Projection matrix P of the rectified image, shape (3, 4)."""
    distortion: Array = field(default_factory=lambda: np.zeros(5))
    model: str = "plumb_bob"

    @classmethod
    def from_camera_matrix(cls, size: tuple[int, int], matrix: Array) -> "Intrinsics":
        """Create a distortion-free model from a camera matrix (3, 3)."""
        return cls(size, matrix, matrix @ np.eye(3, 4))

    def project_raw(self, points: Array) -> Array:
        """Project points (..., 3) to raw image pixels (..., 2); NaN behind the camera."""
        x, y = np.moveaxis(_dehomogenize(points), -1, 0)
        k, r2 = np.pad(self.distortion, (0, 8)), x * x + y * y
        if self.model in ("equidistant", "fisheye"):
            radius = np.sqrt(np.maximum(r2, 1e-18))
            angle = np.arctan(radius)
            scale = angle * np.polyval([*k[3::-1], 1], angle**2) / radius
            x, y = scale * x, scale * y
        else:
            scale = np.polyval([k[4], k[1], k[0], 1], r2) / np.polyval([*k[7:4:-1], 1], r2)
            x, y = (
                scale * x + 2 * k[2] * x * y + k[3] * (r2 + 2 * x * x),
                scale * y + 2 * k[3] * x * y + k[2] * (r2 + 2 * y * y),
            )
        return np.stack([x, y], axis=-1) @ self.matrix[:2, :2].T + self.matrix[:2, 2]

    def project_rectified(self, points: Array) -> Array:
        """Project points (..., 3) to rectified image pixels (..., 2); NaN behind the camera."""
        return _dehomogenize(
            points @ self.projection_matrix[:, :3].T + self.projection_matrix[:, 3]
        )


def decompose_projection(projection: Array) -> tuple[Array, Transform]:
    """Decompose a projection (3, 4) into its camera matrix and extrinsics, by RQ decomposition."""
    rotation, triangular = np.linalg.qr(projection[::-1, :3].T)
    matrix, rotation = triangular.T[::-1, ::-1], rotation.T[::-1]
    signs = np.sign(matrix.diagonal())
    matrix, rotation = matrix * signs, signs[:, None] * rotation
    return matrix / matrix[2, 2], Transform(rotation, np.linalg.solve(matrix, projection[:, 3]))


def _dehomogenize(points: Array) -> Array:
    depth = points[..., 2:]
    return points[..., :2] / np.where(depth > 1e-6, depth, np.nan)
