"""The criterion `disagreement`: objects in view of a lidar and a camera that only one detects."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from calib_perception.geometry.boxes import compute_box_corners, cxcywh_to_xyxy
from calib_perception.geometry.cameras import Intrinsics
from calib_perception.geometry.transforms import StaticTransforms, Transform
from calib_perception.monitor.criteria import CriterionScores, is_scanned
from calib_perception.monitor.synchronizer import TrackedFrame
from calib_perception.utils.arrays import Array

_MIN_MATCH_IOU = 0.3
_MIN_IN_IMAGE_FRACTION, _MAX_OCCLUDED_FRACTION, _MIN_HEIGHT_PX = 0.7, 0.4, 20
_TYPICAL_HEIGHT_M = 1.6
"""Of cars and pedestrians alike, for estimating the range of an object in an image."""


@dataclass
class SensorRig:
    """The extrinsics from TF, and the intrinsics from CameraInfo by frame id, with no leading /."""

    transforms: StaticTransforms = StaticTransforms()
    cameras: dict[str, Intrinsics] = field(default_factory=dict)

    def lookup_camera(
        self, lidar_frame: str, camera_frame: str
    ) -> tuple[Intrinsics, Transform] | None:
        """Return the intrinsics and the lidar-to-camera transform, if both are known."""
        intrinsics = self.cameras.get(camera_frame.lstrip("/"))
        extrinsics = intrinsics and self.transforms.lookup_transform(lidar_frame, camera_frame)
        return (intrinsics, extrinsics) if intrinsics and extrinsics else None


def score_disagreement(a: TrackedFrame, b: TrackedFrame, rig: SensorRig) -> list[CriterionScores]:
    """Score both frames of a lidar-camera pair, in either order. Other pairs give no scores."""
    for lidar, camera in ((a, b), (b, a)):
        frame_ids = lidar.detections.header.frame_id, camera.detections.header.frame_id
        # An empty message does not show whether it is 2D or 3D.
        is_pair = lidar.detections.is_3d and not (
            camera.detections.is_3d and len(camera.detections)
        )
        if is_pair and (view := rig.lookup_camera(*frame_ids)):
            return list(_compare_frames(lidar, camera, *view))
    return []


def _compare_frames(
    lidar: TrackedFrame, camera: TrackedFrame, intrinsics: Intrinsics, extrinsics: Transform
) -> Iterator[CriterionScores]:
    objects_3d, objects_2d, size = lidar.detections, camera.detections, np.array(intrinsics.size)
    scale = np.ones(2) if objects_2d.image_size is None else size / objects_2d.image_size
    boxes_2d = cxcywh_to_xyxy(objects_2d.boxes[:, :4]) * np.tile(scale, 2)
    corners = compute_box_corners(objects_3d.boxes, objects_3d.ground_alignment)
    corners = corners @ extrinsics.rotation.T + extrinsics.translation
    # Whether the images are rectified is unknown, so a match in either projection counts.
    pixels = np.stack([intrinsics.project_raw(corners), intrinsics.project_rectified(corners)])
    projected = np.nan_to_num(np.concatenate([pixels.min(axis=2), pixels.max(axis=2)], axis=2))
    clipped = projected.clip(0, np.tile(size, 2))
    areas, overlaps = _compute_areas(clipped), _compute_overlaps(clipped[:, :, None], boxes_2d)
    unions = areas[..., None] + _compute_areas(boxes_2d) - overlaps
    is_match = (overlaps > _MIN_MATCH_IOU * unions).any(axis=0)
    is_match &= objects_3d.classes[:, None] == objects_2d.classes

    depths, rectified = corners[..., 2].mean(axis=1), clipped[1]
    is_occluder = (depths < depths[:, None]) & (objects_3d.scores > 0.5)
    occluded_areas = (_compute_overlaps(rectified[:, None], rectified) * is_occluder).sum(axis=1)
    is_visible = (areas > _MIN_IN_IMAGE_FRACTION * _compute_areas(projected)).all(axis=0)
    is_visible &= rectified[:, 3] - rectified[:, 1] >= _MIN_HEIGHT_PX * scale[1]
    is_visible &= occluded_areas < _MAX_OCCLUDED_FRACTION * areas[1]
    yield _score_unconfirmed(lidar, camera, is_match, is_visible, lidar.ranges)

    centres = np.column_stack([(boxes_2d[:, :2] + boxes_2d[:, 2:]) / 2, np.ones(len(boxes_2d))])
    rays = np.linalg.solve(intrinsics.matrix, centres.T).T
    heights = np.maximum(boxes_2d[:, 3] - boxes_2d[:, 1], 1) / intrinsics.matrix[1, 1]
    ranges = _TYPICAL_HEIGHT_M / heights * np.linalg.norm(rays, axis=1)
    counts = objects_3d.sensor_statistics.points_per_sector
    is_visible = is_scanned(rays @ extrinsics.rotation, np.ones(1) if counts is None else counts)
    yield _score_unconfirmed(camera, lidar, is_match.T, is_visible, ranges)


def _score_unconfirmed(
    frame: TrackedFrame, other: TrackedFrame, is_match: Array, is_visible: Array, ranges: Array
) -> CriterionScores:
    """Return each detection's score minus the highest score of its matches in `other`."""
    matched_scores = (is_match * other.detections.scores).max(axis=1, initial=0)
    differences = np.maximum(frame.detections.scores - matched_scores, 0)
    is_shared_class = np.isin(
        frame.detections.classes, np.array(other.detections.model_classes, str)
    )
    values = np.where(is_visible & is_shared_class, differences, np.nan)
    return CriterionScores("disagreement", frame, values, differences, ranges, other.sensor)


def _compute_overlaps(a_xyxy: Array, b_xyxy: Array) -> Array:
    low, high = np.maximum(a_xyxy, b_xyxy)[..., :2], np.minimum(a_xyxy, b_xyxy)[..., 2:]
    return np.maximum(high - low, 0).prod(axis=-1)


def _compute_areas(boxes_xyxy: Array) -> Array:
    return _compute_overlaps(boxes_xyxy, boxes_xyxy)
