"""Detections and labels as vision_msgs arrays, and the GroundTruthInfo that supplements labels."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calib_perception.detections import BOX_2D_FIELDS, Detections, Header
from calib_perception.errors import InputError
from calib_perception.geometry.boxes import compute_orientations
from calib_perception.geometry.transforms import quaternions_to_rotations, rotations_to_quaternions
from calib_perception.ground_truth import CameraView, GroundTruth
from calib_perception.messages import cdr
from calib_perception.messages.common import create_header, create_pose
from calib_perception.utils.arrays import Array
from calib_perception.utils.class_names import ClassNameMap

MAX_BOX_COUNT = 10_000
_MIN_TILT_COSINE = math.cos(math.radians(45))
_POSE_WITH_COVARIANCE_BYTES = 8 * (7 + 36)
_BYTE_ORDERS = {b"\0\0": ">", b"\0\1": "<"}


@dataclass(frozen=True, eq=False)
class BoxArray:
    """The N boxes of any detector's message, in the message's order."""

    header: Header
    class_ids: list[str | None]
    """Of each box's best hypothesis; None for a box that has none."""
    scores: list[float]
    ids: list[str]
    centres: Array
    orientations: Array
    sizes: Array

    @staticmethod
    def from_cdr(data: bytes, type_name: str) -> "BoxArray":
        """Decode a Detection3DArray or a Detection2DArray."""
        try:
            return _parse_boxes(data[4:], _BYTE_ORDERS[data[:2]], type_name == cdr.DETECTIONS)
        except (KeyError, UnicodeDecodeError, struct.error):
            raise InputError(f"the {len(data)} bytes are not a whole {type_name}") from None

    def to_boxes(self) -> Array:
        """Return boxes of `BOX_2D_FIELDS` or `BOX_3D_FIELDS`. Yaw is about the frame's z axis."""
        return np.concatenate([self.centres, self.sizes], axis=1)

    def to_detections(self, model_id: str, class_map: ClassNameMap) -> Detections:
        """Convert to detections in the same order. Raises InputError if a box is invalid."""
        classes = class_map([class_id or "" for class_id in self.class_ids])
        return Detections.plain(classes, self.scores, self.to_boxes(), model_id, self.header)


class BoxArray2D(BoxArray):
    """Centres and sizes in pixels, shape (N, 2). Orientations are in radians, shape (N,)."""


class BoxArray3D(BoxArray):
    """Centres and sizes in metres, shape (N, 3). Orientations are quaternions of any norm."""

    def to_boxes(self) -> Array:
        yaws = [
            math.atan2(2 * (x * y + z * w), w * w + x * x - y * y - z * z)
            for x, y, z, w in self.orientations.tolist()
        ]
        return np.concatenate([self.centres, self.sizes, np.array(yaws)[:, None]], axis=1)

    def to_detections(self, model_id: str, class_map: ClassNameMap) -> Detections:
        detections = super().to_detections(model_id, class_map)
        for x, y, z, w in self.orientations.tolist():
            upright, tilted = w * w + z * z, x * x + y * y
            if abs(upright - tilted) < _MIN_TILT_COSINE * (upright + tilted):
                cause = f"a box is tilted by over 45 degrees in the frame {self.header.frame_id!r}"
                raise InputError(f"{cause}; publish the boxes in a frame whose z is up")
        return detections

    def compute_yaw_axes(self) -> Array:
        """Return each box's vertical axis, shape (N, 3), on the side of the frame's +z."""
        axes = quaternions_to_rotations(self.orientations)[:, :, 2]
        return axes * np.copysign(1, axes[:, 2:])


def validate_box_count(count: int) -> int:
    """Return `count`, or raise InputError if it is too large for one message."""
    if count > MAX_BOX_COUNT:
        raise InputError(f"the message has {count} boxes, and the limit is {MAX_BOX_COUNT}")
    return count


def _parse_boxes(body: bytes, byte_order: str, is_3d: bool) -> BoxArray:
    """Parse CDR directly: for 30 boxes, 6 times as fast as through the rosbags type store.

    CDR aligns each value to its size, hence `offset += -offset % size`.
    """
    width = 10 if is_3d else 5
    read_uint32, read_float64, read_stamp, read_box = (
        struct.Struct(byte_order + codes).unpack_from for codes in ("I", "d", "iI", f"{width}d")
    )

    def read_string(offset: int) -> tuple[str, int]:
        offset += -offset % 4 + 4
        end = offset + read_uint32(body, offset - 4)[0]
        if end > len(body):
            raise struct.error
        return body[offset : end - 1].decode(), end

    (seconds, nanoseconds), (frame_id, offset) = read_stamp(body), read_string(8)
    offset += -offset % 4 + 4
    class_ids, scores, ids = [], [], []
    values: list[float] = []
    for _ in range(validate_box_count(read_uint32(body, offset - 4)[0])):
        offset += -offset % 4 + 12  # the detection's stamp, and the length of its frame_id
        offset += read_uint32(body, offset - 4)[0]
        offset += -offset % 4 + 4
        best_class_id, best_score = None, 1.0
        for _ in range(read_uint32(body, offset - 4)[0]):
            class_id, offset = read_string(offset)
            offset += -offset % 8
            (score,) = read_float64(body, offset)
            offset += 8 + _POSE_WITH_COVARIANCE_BYTES
            if best_class_id is None or score > best_score:
                best_class_id, best_score = class_id, score
        offset += -offset % 8
        values += read_box(body, offset)
        detection_id, offset = read_string(offset + 8 * width)
        class_ids.append(best_class_id)
        scores.append(best_score)
        ids.append(detection_id)
    header = Header(seconds * 10**9 + nanoseconds, frame_id)
    rows = np.array(values).reshape(-1, width)
    if is_3d:
        return BoxArray3D(header, class_ids, scores, ids, rows[:, :3], rows[:, 3:7], rows[:, 7:])
    return BoxArray2D(header, class_ids, scores, ids, rows[:, :2], rows[:, 2], rows[:, 3:])


UNKNOWN_VARIANCE = 1e4
"""Of an axis that is not estimated. Zero would claim that it is exact."""
TILT_VARIANCE = np.radians(1.2) ** 2
"""Of roll and pitch, in rad²: how the road under a car differs from the scan's ground plane."""


def get_array_type(is_3d: bool) -> str:
    """Return the message type of 3D or 2D detections."""
    return cdr.DETECTIONS if is_3d else cdr.DETECTIONS_2D


def encode_detections(detections: Detections) -> bytes:
    """Encode a Detection3DArray or a Detection2DArray."""
    orientations = np.zeros(len(detections))
    if detections.is_3d:
        rotations = compute_orientations(detections.boxes, detections.ground_alignment)
        orientations = rotations_to_quaternions(rotations)
    return _encode_array(detections, orientations, None, [""] * len(detections))


def reencode_detections(
    array: BoxArray, detections: Detections, thresholds: Sequence[float]
) -> bytes:
    """Encode `detections`, which are in the order of `array`, with its ids and orientations."""
    indices = select_published_indices(detections, thresholds)
    orientations, yaw_axes = array.orientations[indices], None
    if isinstance(array, BoxArray3D):
        # A publisher with no heading often leaves the quaternion at zero.
        orientations[~orientations.any(axis=1), 3] = 1
        yaw_axes = array.compute_yaw_axes()[indices]
    ids = [array.ids[index] for index in indices]
    return _encode_array(detections.select(indices), orientations, yaw_axes, ids)


def select_published_indices(detections: Detections, thresholds: Sequence[float]) -> Array:
    """Return the indices of the detections at or above their thresholds, in descending score."""
    indices = np.argsort(-detections.scores, kind="stable")
    return indices[(detections.scores >= np.asarray(thresholds))[indices]]


def _encode_array(
    detections: Detections, orientations: Array, yaw_axes: Array | None, ids: Sequence[str]
) -> bytes:
    """Consumers differ in which header and which pose they read, so all are filled."""
    header, type_name = create_header(detections.header), get_array_type(detections.is_3d)
    get_class, messages = cdr.get_message_class, []
    arrays = detections.classes, detections.scores, detections.boxes, orientations
    covariances = compute_pose_covariances(detections, yaw_axes)
    rows = zip(*(array.tolist() for array in arrays), ids, covariances, strict=True)
    for name, score, box, orientation, box_id, covariance in rows:
        if detections.is_3d:
            centre = create_pose(box[:3], orientation)
            size = get_class("geometry_msgs/Vector3")(*box[3:6])
            bbox = get_class("vision_msgs/BoundingBox3D")(centre, size)
        else:
            centre, point = create_pose([*box[:2], 0.0]), get_class("vision_msgs/Point2D")(*box[:2])
            pose_2d = get_class("vision_msgs/Pose2D")(point, orientation)
            bbox = get_class("vision_msgs/BoundingBox2D")(pose_2d, *box[2:])
        result = get_class("vision_msgs/ObjectHypothesisWithPose")(
            get_class("vision_msgs/ObjectHypothesis")(name, score),
            get_class("geometry_msgs/PoseWithCovariance")(centre, covariance),
        )
        messages.append(get_class(type_name.removesuffix("Array"))(header, [result], bbox, box_id))
    return cdr.encode_fields(type_name, header, messages)


def compute_pose_covariances(detections: Detections, yaw_axes: Array | None = None) -> Array:
    """Return row-major 6x6 covariances, shape (N, 36), as geometry_msgs defines them.

    The angles are about the fixed x, y and z axes of the header's frame, so tf2 can rotate them.
    `yaw_axes`, shape (N, 3), are the unit vectors that yaw is about; by default the ground normal.
    """
    covariances = np.tile(UNKNOWN_VARIANCE * np.eye(6), (len(detections), 1, 1))
    box_covariances = detections.covariances
    if box_covariances is not None and not detections.is_3d:
        covariances[:, :2, :2] = box_covariances[:, :2, :2]
    elif box_covariances is not None:
        axes = (detections.ground_alignment[2] if yaw_axes is None else yaw_axes)[..., None, :]
        projections = axes.swapaxes(-1, -2) * axes
        covariances[:, :3, :3] = box_covariances[:, :3, :3]
        covariances[:, :3, 3:] = box_covariances[:, :3, 6:] * axes
        covariances[:, 3:, :3] = covariances[:, :3, 3:].swapaxes(1, 2)
        covariances[:, 3:, 3:] = box_covariances[:, 6:, 6:] * projections
        covariances[:, 3:, 3:] += TILT_VARIANCE * (np.eye(3) - projections)
    return covariances.reshape(-1, 36)


def encode_labels(labels: GroundTruth) -> bytes:
    """Encode the labels as detections with a score of 1."""
    columns = labels.classes, np.ones(len(labels.boxes)), labels.boxes
    return encode_detections(Detections.plain(*columns, header=labels.header))


def encode_label_info(labels: GroundTruth) -> bytes:
    """Encode the fields that vision_msgs lacks as a GroundTruthInfo."""
    view = labels.view or CameraView.from_dont_care([])
    return cdr.encode_fields(
        cdr.LABEL_INFO,
        header=create_header(labels.header),
        drive=labels.drive,
        follows_previous=labels.follows_previous,
        selection=labels.selection,
        view_projection=np.empty(0) if view.projection is None else view.projection.ravel(),
        view_width=view.width,
        dont_care=view.dont_care.ravel(),
        ignore=labels.ignored,
        difficulty=labels.difficulties,
    )


def decode_labels(
    data: bytes, drive: str, type_name: str = cdr.DETECTIONS, names: ClassNameMap = ClassNameMap()
) -> GroundTruth:
    """Decode a frame of `drive` as fully labelled. `apply_label_info` can restrict that."""
    array = BoxArray.from_cdr(data, type_name)
    class_ids = [class_id for class_id in array.class_ids if class_id is not None]
    if len(class_ids) < len(array.ids):
        raise InputError("a label has empty results, and therefore no class")
    return GroundTruth.plain(names(class_ids), array.to_boxes(), drive, array.header)


def apply_label_info(labels: GroundTruth, info: Any) -> GroundTruth:
    """Return `labels` with the fields of a deserialized GroundTruthInfo."""
    count = len(labels.boxes)
    has_all_rows = len(info.ignore) == len(info.difficulty) == count
    if not has_all_rows or len(info.view_projection) not in (0, 12) or len(info.dont_care) % 4:
        raise InputError(f"the array lengths of a GroundTruthInfo do not fit its {count} labels")
    view, dont_care = None, info.dont_care.reshape(-1, 4).copy()
    if labels.boxes.shape[1] == len(BOX_2D_FIELDS):
        view = CameraView.from_dont_care(dont_care) if len(dont_care) else None
    elif len(info.view_projection):
        view = CameraView(info.view_projection.reshape(3, 4), info.view_width, dont_care)
    return replace(
        labels,
        ignored=info.ignore.astype(bool),
        difficulties=info.difficulty,
        drive=info.drive or labels.drive,
        follows_previous=info.follows_previous,
        view=view,
        selection=info.selection,
    )
