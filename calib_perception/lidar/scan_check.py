"""Checks of one scan for a blind lidar, wrong extrinsics, unusable intensity and overflow."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calib_perception.errors import InputError, InputProblem
from calib_perception.geometry.ground import GroundPlane
from calib_perception.geometry.transforms import Transform
from calib_perception.lidar.preprocessing import Grid, PointList
from calib_perception.utils.arrays import Array

_SAMPLE_SIZE = 512
_MIN_POINT_COUNT, _MIN_FRACTION_IN_RANGE = 100, 0.05
_MAX_TILT_DEGREES, _MAX_HEIGHT_M = 10.0, 1.2
"""Between the ego vehicle's frame and the observed ground."""
_MAX_SATURATED_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class ScanCheck:
    """The pipeline's intermediate values for one scan, from which its problems are derived."""

    points: Array
    """Ground-aligned, shape (N, 3)."""
    reflectance: Array | None
    ground: GroundPlane | None
    """None if no ground plane was observed."""
    extrinsics: Transform | None
    encoding: Grid | PointList

    @cached_property
    def fraction_in_range(self) -> float:
        """Of a subsample of the points, within the model's range."""
        sample = self.points[:: 1 + len(self.points) // _SAMPLE_SIZE]
        low, high = np.transpose([self.encoding.x, self.encoding.y, self.encoding.z])
        return float(((sample >= low) & (sample < high)).all(axis=1).sum() / max(len(sample), 1))

    def check_blindness(self) -> InputProblem | None:
        """Return why an empty output would not mean a clear road, if it would not."""
        if (count := len(self.points)) < _MIN_POINT_COUNT:
            detail = f"the cloud has only {count} returns" if count else "the cloud is empty"
            return InputProblem("blind", detail)
        if (fraction := self.fraction_in_range) < _MIN_FRACTION_IN_RANGE:
            return InputProblem(
                "blind", f"only {fraction:.0%} of the points are in the model's range"
            )
        return None

    def check_quality(self) -> InputProblem | None:
        """Return the first problem with the ground, the intensity or the graph's capacity."""
        problem = self._check_ground() or self._check_reflectance()
        if not problem and (dropped_count := self.encoding.count_dropped_points(self.points)):
            return InputProblem("the cloud was thinned", f"{dropped_count} points did not fit")
        return problem

    def get_diagnostics(self, base_frame: str) -> dict[str, str]:
        """Return the scan's values for /diagnostics."""
        (x_min, x_max), (y_min, y_max) = self.encoding.x, self.encoding.y
        return {
            "mounting": f"known in {base_frame}"
            if self.extrinsics
            else "from the ground in the cloud",
            "area covered (m)": f"x {x_min:g} to {x_max:g}, y {y_min:g} to {y_max:g}",
            "points": str(len(self.points)),
            "points in range": f"{self.fraction_in_range:.0%}",
            "height above the ground (m)": f"{self.ground.height:.2f}" if self.ground else "",
        }

    def _check_ground(self) -> InputProblem | None:
        if not self.ground:
            remedy = "check that z is up, or publish the extrinsics on /tf_static"
            return InputProblem("no ground is seen", remedy)
        if self.extrinsics:
            ego_pose = self.ground.compose(self.extrinsics.inverse())
            tilt = math.degrees(math.acos(min(ego_pose.rotation[2, 2], 1)))
            if tilt > _MAX_TILT_DEGREES or abs(ego_pose.translation[2]) > _MAX_HEIGHT_M:
                offset = f"base_frame is {ego_pose.translation[2]:.1f} m above it"
                detail = f"{offset}, and tilted by {tilt:.0f} degrees"
                return InputProblem("the ground disagrees with /tf_static", detail)
        return None

    def _check_reflectance(self) -> InputProblem | None:
        if self.reflectance is None:
            return None
        if not np.ptp(self.reflectance):
            summary = "the model reads intensity, which is missing or constant"
            return InputProblem(summary, "set intensity.field")
        if (fraction := np.mean(self.reflectance >= 1)) > _MAX_SATURATED_FRACTION:
            detail = f"{fraction:.0%} of the points; raise intensity.full_scale"
            return InputProblem("intensity is saturated", detail)
        return None


def require_points_in_range(points: Array, encoding: Grid | PointList) -> None:
    """Raise InputError if all points, shape (N, 3), are out of range, as in a map frame."""
    min_distance = np.abs(points[:, :2]).max(axis=1).min() if len(points) else 0
    if min_distance > np.abs([encoding.x, encoding.y]).max():
        raise InputError(
            f"every point is {min_distance:.0f} m or more from the origin of the cloud's frame; "
            "publish the cloud in the lidar's or the ego vehicle's frame"
        )
