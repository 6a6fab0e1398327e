"""The sensor rig: extrinsics as tf2_msgs/TFMessage, and intrinsics as sensor_msgs/CameraInfo."""

import logging
from functools import cache
from typing import Any

import numpy as np

from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.geometry.cameras import Intrinsics
from calib_perception.geometry.transforms import (
    StaticTransforms,
    Transform,
    quaternions_to_rotations,
    rotations_to_quaternions,
)
from calib_perception.messages import cdr
from calib_perception.messages.common import create_header
from calib_perception.monitor.disagreement import SensorRig
from calib_perception.utils.arrays import Array

log = logging.getLogger(__name__)

_NORM_TOLERANCE = 0.1
"""Quaternions that were typed into a launch file have only approximately unit norm."""


def encode_transform(header: Header, child_frame_id: str, child_to_parent: Transform) -> bytes:
    """Encode one transform as a TFMessage. The header's frame is the parent."""
    quaternion = rotations_to_quaternions(child_to_parent.rotation[None])[0]
    transform = cdr.get_message_class("geometry_msgs/Transform")(
        cdr.get_message_class("geometry_msgs/Vector3")(*child_to_parent.translation),
        cdr.get_message_class("geometry_msgs/Quaternion")(*quaternion),
    )
    stamped_class = cdr.get_message_class("geometry_msgs/TransformStamped")
    stamped = stamped_class(create_header(header), child_frame_id, transform)
    return cdr.encode_fields(cdr.TRANSFORMS, [stamped])


def merge_transforms(tree: StaticTransforms, data: bytes) -> StaticTransforms:
    """Return `tree` with a TFMessage's transforms. As in tf2, non-rigid ones are skipped."""
    try:
        message = cdr.decode_message(data, cdr.TRANSFORMS)
    except InputError as error:
        log.warning("skipped a message of static transforms: %s", error)
        return tree
    for stamped in message.transforms:
        child_frame_id = stamped.child_frame_id
        if transform := _to_rigid_transform(stamped):
            tree = tree.with_transform(child_frame_id, stamped.header.frame_id, transform)
        else:
            log.warning("skipped the static transform of %s: it is not rigid", child_frame_id)
    return tree


class StaticTransformMerger:
    """Accumulates the messages of a static transform topic into one.

    A single publisher that replaces many, as in `ros2 bag play`, keeps only its last 10
    messages for late subscribers. The last message must therefore hold every transform.
    """

    def __init__(self) -> None:
        self._stamped_by_child: dict[str, Any] = {}

    def add_message(self, data: bytes) -> None:
        """Merge a serialized TFMessage. Raises InputError if it is malformed."""
        for stamped in cdr.decode_message(data, cdr.TRANSFORMS).transforms:
            child_frame_id = stamped.child_frame_id.lstrip("/")
            if child_frame_id not in self._stamped_by_child or _to_rigid_transform(stamped):
                self._stamped_by_child[child_frame_id] = stamped

    def encode_merged(self) -> bytes:
        """Encode each child frame's latest transform in one TFMessage."""
        return cdr.encode_fields(cdr.TRANSFORMS, list(self._stamped_by_child.values()))


def _to_rigid_transform(stamped: Any) -> Transform | None:
    q, t = stamped.transform.rotation, stamped.transform.translation
    quaternion, translation = np.array([q.x, q.y, q.z, q.w]), np.array([t.x, t.y, t.z])
    if abs(np.linalg.norm(quaternion) - 1) < _NORM_TOLERANCE and np.isfinite(translation).all():
        return Transform(quaternions_to_rotations(quaternion[None])[0], translation)
    return None


def decode_camera_info(data: bytes) -> tuple[str, Intrinsics]:
    """Return the frame id, and the intrinsics of the published image, after its ROI and binning."""
    info = cdr.decode_message(data, cdr.CAMERA_INFO)
    matrix = info.k.reshape(3, 3)
    is_finite = np.isfinite(np.concatenate([info.k, info.d, info.r, info.p])).all()
    if not (is_finite and min(info.width, info.height, *matrix.diagonal()) > 0):
        raise InputError(f"the CameraInfo of {info.header.frame_id!r} is not calibrated")
    projection, rectification = matrix @ np.eye(3, 4), np.eye(4)
    if info.p[0] > 0 and info.r.any():
        rectification[:3, :3] = info.r.reshape(3, 3)
        projection = info.p.reshape(3, 4) @ rectification
    size, crop = _compute_crop(info)
    distortion = info.d.copy(), info.distortion_model
    return info.header.frame_id, Intrinsics(size, crop @ matrix, crop @ projection, *distortion)


def _compute_crop(info: Any) -> tuple[tuple[int, int], Array]:
    """Return the published image's size, and the (3, 3) map to its pixels from calibrated ones.

    As in REP 104, the ROI is in unbinned pixels, and zeros mean the whole image and no binning.
    """
    roi, calibrated_size = info.roi, np.array([info.width, info.height])
    offset = np.array([roi.x_offset, roi.y_offset])
    extent = np.where([roi.width, roi.height], [roi.width, roi.height], calibrated_size - offset)
    binning = np.maximum([info.binning_x, info.binning_y], 1)
    if np.any(extent < binning) or np.any(offset + extent > calibrated_size):
        raise InputError(
            f"the CameraInfo of {info.header.frame_id!r} has an roi of {roi.width} x {roi.height} "
            f"at ({roi.x_offset}, {roi.y_offset}) with binning {binning[0]} x {binning[1]}, "
            f"which does not fit its {info.width} x {info.height} pixels"
        )
    crop = np.eye(3)
    crop[:2] = np.column_stack([np.eye(2), -offset]) / binning[:, None]
    return tuple((extent // binning).tolist()), crop


def encode_camera_info(header: Header, intrinsics: Intrinsics) -> bytes:
    """Encode a CameraInfo with no ROI, binning or rectifying rotation."""
    arrays = intrinsics.distortion, intrinsics.matrix, np.eye(3), intrinsics.projection_matrix
    fields = *intrinsics.size[::-1], intrinsics.model, *map(np.ravel, arrays)
    binning, roi = (0, 0), cdr.get_message_class("sensor_msgs/RegionOfInterest")(0, 0, 0, 0, False)
    return cdr.encode_fields(cdr.CAMERA_INFO, create_header(header), *fields, *binning, roi)


def update_rig(rig: SensorRig, type_name: str, data: bytes) -> None:
    """Add a TFMessage of static transforms, or a CameraInfo, to `rig`."""
    if type_name == cdr.TRANSFORMS:
        rig.transforms = merge_transforms(rig.transforms, data)
        return
    try:
        frame_id, intrinsics = decode_camera_info(data)
        rig.cameras[frame_id.lstrip("/")] = intrinsics
    except InputError as error:
        _warn_once(str(error))


@cache
def _warn_once(cause: str) -> None:
    log.warning("%s, so no lidar is compared with that camera", cause)
