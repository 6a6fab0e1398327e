"""autoware_perception_msgs/DetectedObjects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calib_perception.detections import Detections, Detections3D
from calib_perception.geometry.boxes import compute_orientations, rotate_vectors
from calib_perception.geometry.transforms import quaternions_to_rotations, rotations_to_quaternions
from calib_perception.messages import cdr
from calib_perception.messages.common import convert_header, create_header, create_pose
from calib_perception.messages.vision import (
    BoxArray,
    BoxArray3D,
    compute_pose_covariances,
    select_published_indices,
    validate_box_count,
)

_CLASSES = (
    *("unknown", "car", "truck", "bus", "trailer", "motorcycle", "cyclist", "pedestrian"),
    *("animal", "hazard", "over_drivable", "under_drivable"),
)
"""By label. Autoware's BICYCLE includes the rider."""
_LABELS = {name: label for label, name in enumerate(_CLASSES)}
_LABELS |= {"bicycle": _LABELS["cyclist"], "person": _LABELS["pedestrian"], "van": _LABELS["car"]}
_SIGN_UNKNOWN, _AVAILABLE = 1, 2
_BOUNDING_BOX, _POLYGON = 0, 2
_MAX_FLIP_PROBABILITY = 0.1


def decode_box_array(data: bytes, type_name: str) -> BoxArray:
    """Decode DetectedObjects or a vision_msgs detection array."""
    if type_name != cdr.AUTOWARE:
        return BoxArray.from_cdr(data, type_name)
    message = _decode_detected_objects(data)
    names, scores, rows = [], [], []
    for entry in message.objects:
        best = max(entry.classification, key=lambda option: option.probability, default=None)
        label = best.label if best else 0
        names.append(_CLASSES[label] if label < len(_CLASSES) else str(label))
        # Some of Autoware's detectors leave it at zero, and set only the class probability.
        scores.append(entry.existence_probability or (best.probability if best else 1.0))
        entry_pose = entry.kinematics.pose_with_covariance.pose
        p, q = entry_pose.position, entry_pose.orientation
        rows.append([p.x, p.y, p.z, q.x, q.y, q.z, q.w, *_compute_bounding_box(entry.shape)])
    table = np.array(rows, float).reshape(-1, 13)
    centres, quaternions, offsets = table[:, :3], table[:, 3:7], table[:, 7:10]
    if offsets.any():
        centres += rotate_vectors(offsets, quaternions_to_rotations(quaternions))
    header, ids = convert_header(message.header), [""] * len(names)
    return BoxArray3D(header, [*names], scores, ids, centres, quaternions, table[:, 10:])


def encode_autoware(detections: Detections) -> bytes:
    """Encode 3D detections as DetectedObjects with no twist."""
    get_class, boxes, objects = cdr.get_message_class, detections.boxes, []
    quaternions = rotations_to_quaternions(compute_orientations(boxes, detections.ground_alignment))
    flips = detections.flip_probabilities if isinstance(detections, Detections3D) else None
    flips = np.full(len(detections), 0.5) if flips is None else flips
    vector, footprint = get_class("geometry_msgs/Vector3"), get_class("geometry_msgs/Polygon")([])
    twist = get_class("geometry_msgs/Twist")(vector(0, 0, 0), vector(0, 0, 0))
    zero_twist = get_class("geometry_msgs/TwistWithCovariance")(twist, np.zeros(36))
    arrays = detections.classes, detections.scores, boxes, flips, quaternions
    rows = zip(*map(np.ndarray.tolist, arrays), compute_pose_covariances(detections), strict=True)
    for name, score, box, flip, quaternion, covariance in rows:
        centre = create_pose(box[:3], quaternion)
        kinematics = _get_autoware_class("DetectedObjectKinematics")(
            get_class("geometry_msgs/PoseWithCovariance")(centre, covariance),
            has_position_covariance=detections.covariances is not None,
            orientation_availability=_AVAILABLE if flip <= _MAX_FLIP_PROBABILITY else _SIGN_UNKNOWN,
            twist_with_covariance=zero_twist,
            has_twist=False,
            has_twist_covariance=False,
        )
        # The class probability is 1, because the score already includes the class uncertainty.
        classes = [_get_autoware_class("ObjectClassification")(_LABELS.get(name, 0), 1.0)]
        shape = _get_autoware_class("Shape")(_BOUNDING_BOX, footprint, vector(*box[3:6]))
        objects.append(_get_autoware_class("DetectedObject")(score, classes, kinematics, shape))
    return cdr.encode_fields(cdr.AUTOWARE, create_header(detections.header), objects)


def reencode_autoware(
    data: bytes, array: BoxArray, detections: Detections, thresholds: Sequence[float]
) -> bytes:
    """Return `data` with the scores, positions and covariances of `detections`.

    `array` is `data`, decoded, and `detections` are in its order. A pose moves by its box's
    correction, because a polygon's pose need not be at the box's centre.
    """
    assert isinstance(array, BoxArray3D), "Autoware's boxes are 3D"
    message, objects = _decode_detected_objects(data), []
    covariances = compute_pose_covariances(detections, array.compute_yaw_axes())
    corrections = detections.boxes[:, :3] - array.centres
    for index in select_published_indices(detections, thresholds).tolist():
        entry = replace(message.objects[index], existence_probability=detections.scores[index])
        estimate = entry.kinematics.pose_with_covariance
        estimate.covariance, entry.kinematics.has_position_covariance = covariances[index], True
        p = estimate.pose.position
        p.x, p.y, p.z = corrections[index] + [p.x, p.y, p.z]
        objects.append(entry)
    return cdr.encode_fields(cdr.AUTOWARE, message.header, objects)


def _decode_detected_objects(data: bytes) -> Any:
    offset = cdr.decode_prefix(data, "std_msgs/msg/Header", cdr.AUTOWARE)[1] + 4
    count_bytes = data[offset + -offset % 4 :][:4]
    validate_box_count(int.from_bytes(count_bytes, "little" if data[1] else "big"))
    return cdr.decode_message(data, cdr.AUTOWARE)


def _compute_bounding_box(shape: Any) -> list[float]:
    """Return the centre, in the frame of the object's pose, and the size of a Shape's box."""
    size = shape.dimensions
    if shape.type == _POLYGON and shape.footprint.points:
        vertices = np.array([(vertex.x, vertex.y) for vertex in shape.footprint.points])
        low, high = vertices.min(axis=0), vertices.max(axis=0)
        return [*(low + high) / 2, 0, *(high - low), size.z]
    return [0, 0, 0, size.x, size.y or (0 if shape.type == _BOUNDING_BOX else size.x), size.z]


def _get_autoware_class(name: str) -> Any:
    return cdr.get_message_class(f"autoware_perception_msgs/{name}")
