"""Message types and their CDR serialization, through the rosbags type store."""

import os
import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from calib_perception.errors import InputError
from calib_perception.utils.resources import get_share_path

POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
DETECTIONS = "vision_msgs/msg/Detection3DArray"
DETECTIONS_2D = "vision_msgs/msg/Detection2DArray"
IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
SENSOR_TYPES = POINT_CLOUD, IMAGE, COMPRESSED_IMAGE
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
STRING = "std_msgs/msg/String"
MARKERS = "visualization_msgs/msg/MarkerArray"
TRANSFORMS = "tf2_msgs/msg/TFMessage"
AUTOWARE = "autoware_perception_msgs/msg/DetectedObjects"
ODOMETRY = "nav_msgs/msg/Odometry"
OBJECTS = "calib_perception/msg/ObjectArray"
MASKS = "calib_perception/msg/MaskArray"
CORNER_CASE = "calib_perception/msg/CornerCase"
LABEL_INFO = "calib_perception/msg/GroundTruthInfo"


@cache
def get_type_store() -> Typestore:
    """Return the store of ROS's standard types and of the definitions in this package."""
    is_humble = os.environ.get("ROS_DISTRO") == "humble"
    store = get_typestore(Stores.ROS2_HUMBLE if is_humble else Stores.ROS2_JAZZY)
    types: dict[str, Any] = {}
    for package in ("calib_perception", "vision_msgs", "autoware_perception_msgs"):
        directory = "msg" if package == "calib_perception" else f"msg/standard/{package}"
        for path in get_share_path(directory).glob("*.msg"):
            types |= get_types_from_msg(path.read_text(), f"{package}/msg/{path.stem}")
    store.register(types)
    return store


@cache
def get_message_class(type_name: str) -> Any:
    """Return the class of a type such as geometry_msgs/Point or geometry_msgs/msg/Point."""
    package, *_, name = type_name.split("/")
    return get_type_store().types[f"{package}/msg/{name}"]


def precompile_types(type_names: Iterable[str]) -> None:
    """Generate the types' serializers now, which would otherwise delay their first message."""
    for type_name in type_names:
        get_type_store().get_msgdef(type_name)


def encode_message(message: Any) -> bytes:
    """Serialize a message as little-endian CDR."""
    return bytes(get_type_store().serialize_cdr(message, message.__msgtype__))


def encode_fields(type_name: str, /, *fields: Any, **named_fields: Any) -> bytes:
    """Serialize the message of `type_name` that has these field values."""
    return encode_message(get_message_class(type_name)(*fields, **named_fields))


def decode_message(data: bytes, type_name: str) -> Any:
    """Deserialize a message. Unlike the type store, this accepts rclpy's trailing bytes."""
    return decode_prefix(data, type_name, type_name)[0]


def decode_prefix(data: bytes, prefix_type: str, type_name: str) -> tuple[Any, int]:
    """Return the leading fields, as a `prefix_type`, and their end offset in `data[4:]`."""
    msgdef = get_type_store().get_msgdef(prefix_type)
    readers = {b"\0\0": msgdef.deserialize_cdr_be, b"\0\1": msgdef.deserialize_cdr_le}
    try:
        return readers[data[:2]](memoryview(data)[4:], 0, msgdef.cls, get_type_store())
    except (KeyError, SerdeError, ValueError, struct.error):
        raise InputError(f"the {len(data)} bytes are not a whole {type_name}") from None


@cache
def describe_type(type_name: str, definition: str = "") -> tuple[str, str]:
    """Return a type's full definition and hash, from `definition`, our types or a sourced ROS."""
    if definition:
        store = Typestore()
        try:
            store.register(get_types_from_msg(definition, type_name))
            return definition, store.hash_rihs01(type_name)
        except (KeyError, TypesysError):
            raise InputError(f"the bag's definition of {type_name} is incomplete") from None
    _register_workspace_type(type_name)
    store = get_type_store()
    return store.generate_msgdef(type_name, ros_version=2)[0], store.hash_rihs01(type_name)


def _register_workspace_type(type_name: str) -> None:
    if type_name in get_type_store().types:
        return
    prefixes = os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)
    paths = (Path(prefix, "share", f"{type_name}.msg") for prefix in prefixes)
    if not (path := next(filter(Path.exists, paths), None)):
        raise InputError(f"there is no definition of {type_name}; source the workspace that has it")
    types = get_types_from_msg(path.read_text(encoding="utf-8"), type_name)
    for _, (_, field_type) in types[type_name][1]:
        if isinstance(field_type, tuple) and isinstance(field_type[0], tuple):  # an array
            field_type = field_type[0][1]
        if isinstance(field_type, str):
            _register_workspace_type(field_type)
    get_type_store().register(types)
