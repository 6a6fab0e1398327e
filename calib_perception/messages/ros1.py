"""Conversion of ROS 1 messages to ROS 2, through the rosbags type store."""

import struct
from typing import Any

from rosbags.serde import SerdeError
from rosbags.typesys import TypesysError, get_types_from_msg
from rosbags.typesys.store import Typestore

from calib_perception.messages import cdr

_RENAMED_TYPES = {"tf/msg/tfMessage": cdr.TRANSFORMS}
_COMPATIBLE_TYPES = *cdr.SENSOR_TYPES, cdr.CAMERA_INFO, cdr.TRANSFORMS, cdr.ODOMETRY
"""Their ROS 1 and ROS 2 definitions differ at most in field names."""
_DETECTION_TYPES = cdr.DETECTIONS, cdr.DETECTIONS_2D
_BUILTINS = "std_msgs/msg/Header", "builtin_interfaces/msg/Time", "builtin_interfaces/msg/Duration"


class Ros1Converter:
    """Converts one type's messages. A malformed one becomes b"", which every decoder rejects."""

    def __init__(self, type_name: str, definition: str) -> None:
        self.type_name, self.definition = _RENAMED_TYPES.get(type_name, type_name), ""
        self._store = cdr.get_type_store()
        if self.type_name in _COMPATIBLE_TYPES:
            return
        self._store = Typestore()
        try:
            builtin_types = {name: cdr.get_type_store().fielddefs[name] for name in _BUILTINS}
            self._store.register(get_types_from_msg(definition, type_name) | builtin_types)
            if self.type_name not in _DETECTION_TYPES:
                self.definition = self._store.generate_msgdef(type_name, ros_version=2)[0]
        except (KeyError, TypesysError):
            self.type_name = f"unreadable/msg/{type_name}"

    def __call__(self, data: bytes) -> bytes:
        try:
            converted = self._store.ros1_to_cdr(data, self.type_name)
            if self.type_name not in _DETECTION_TYPES:
                return bytes(converted)
            array: Any = self._store.deserialize_cdr(converted, self.type_name)
            detections = [_convert_detection(entry, self.type_name) for entry in array.detections]
            return cdr.encode_fields(self.type_name, array.header, detections)
        except (AssertionError, KeyError, SerdeError, TypesysError, ValueError, struct.error):
            return b""


def _convert_detection(detection: Any, array_type: str) -> Any:
    """In ROS 1, a class is an integer, and neither a hypothesis nor a 2D centre is nested."""
    get_class, bbox, results = cdr.get_message_class, detection.bbox, []
    for result in detection.results:
        hypothesis = get_class("vision_msgs/ObjectHypothesis")(str(result.id), result.score)
        results.append(get_class("vision_msgs/ObjectHypothesisWithPose")(hypothesis, result.pose))
    if hasattr(bbox, "size_x"):
        point = get_class("vision_msgs/Point2D")(bbox.center.x, bbox.center.y)
        centre = get_class("vision_msgs/Pose2D")(point, bbox.center.theta)
        bbox = get_class("vision_msgs/BoundingBox2D")(centre, bbox.size_x, bbox.size_y)
    return get_class(array_type.removesuffix("Array"))(detection.header, results, bbox, "")
