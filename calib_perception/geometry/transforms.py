"""Rotations, rigid transforms and the static transform tree. Quaternions are (x, y, z, w)."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from calib_perception.utils.arrays import Array


def rotations_to_quaternions(rotations: Array) -> Array:
    """Convert rotations (N, 3, 3) to unit quaternions (N, 4) with a positive largest component.

    Every message needs this, and `Rotation.from_matrix` takes 2.3 times as long for N = 1 or 30.
    """
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotations.transpose(1, 2, 0)
    # Row i is the quaternion scaled by its component i; the largest is the best conditioned.
    candidates = np.array(
        [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
    ).transpose(2, 0, 1)
    best = candidates[np.arange(len(rotations)), np.einsum("nii->ni", candidates).argmax(axis=1)]
    return best / np.linalg.norm(best, axis=1, keepdims=True)


def quaternions_to_rotations(quaternions: Array) -> Array:
    """Convert quaternions (N, 4) to rotations (N, 3, 3). Zero or non-finite ones give identity."""
    norms = np.linalg.norm(quaternions, axis=1, keepdims=True)
    valid = np.where(np.isfinite(norms) & (norms > 0), quaternions, [0.0, 0.0, 0.0, 1.0])
    return Rotation.from_quat(valid).as_matrix() if len(valid) else np.empty((0, 3, 3))


def euler_to_rotation(roll: float, pitch: float, yaw: float) -> Array:
    """Build a rotation (3, 3) from radians about the fixed x, y and z axes, as in ROS."""
    return Rotation.from_euler("xyz", [roll, pitch, yaw]).as_matrix()


@dataclass(frozen=True, eq=False)
class Transform:
    """A rigid transform, which maps a point p to `rotation @ p + translation`."""

    rotation: Array = field(default_factory=lambda: np.eye(3))
    translation: Array = field(default_factory=lambda: np.zeros(3))

    def apply(self, points: Array) -> Array:
        """Transform points (N, 3). The result is column-major."""
        # Not a matrix product: BLAS would leave threads spinning on the cores that inference needs.
        result, term = np.empty((3, len(points)), points.dtype), np.empty(len(points), points.dtype)
        rotation_rows = self.rotation.tolist()
        for row, factors, offset in zip(result, rotation_rows, self.translation, strict=True):
            row.fill(offset)
            for coordinate, factor in zip(points.T, factors, strict=True):
                row += np.multiply(coordinate, factor, out=term)
        return result.T

    def inverse(self) -> "Transform":
        """Return the inverse transform."""
        return Transform(self.rotation.T, -self.translation @ self.rotation)

    def compose(self, first: "Transform") -> "Transform":
        """Return the composition that applies `first` and then this transform."""
        translation = self.rotation @ first.translation + self.translation
        return Transform(self.rotation @ first.rotation, translation)


@dataclass(frozen=True)
class StaticTransforms:
    """The transforms received on /tf_static. Immutable, and therefore thread-safe.

    A frame id's leading slash, which drivers ported from ROS 1 still send, is ignored.
    """

    parents: dict[str, tuple[str, Transform]] = field(default_factory=dict)
    """The parent frame and the child-to-parent transform, by child frame."""

    def with_transform(self, child: str, parent: str, transform: Transform) -> "StaticTransforms":
        """Return a copy in which `transform` maps `child` to `parent`."""
        return StaticTransforms(self.parents | {child.lstrip("/"): (parent.lstrip("/"), transform)})

    def lookup_transform(self, source: str, target: str) -> Transform | None:
        """Return the transform from frame `source` to `target`; None if they are not connected."""
        from_source, from_target = self._find_ancestors(source), self._find_ancestors(target)
        common = next((frame for frame in from_source if frame in from_target), None)
        return (
            None if common is None else from_target[common].inverse().compose(from_source[common])
        )

    def _find_ancestors(self, frame: str) -> dict[str, Transform]:
        frame = frame.lstrip("/")
        ancestors = {frame: Transform()}
        while frame in self.parents and self.parents[frame][0] not in ancestors:  # stop at a cycle
            parent, to_parent = self.parents[frame]
            ancestors[parent], frame = to_parent.compose(ancestors[frame]), parent
        return ancestors
