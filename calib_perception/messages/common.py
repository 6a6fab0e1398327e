"""std_msgs and geometry_msgs: headers, poses, and a node's settings as JSON in a String."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.messages import cdr
from calib_perception.settings.declaration import iter_settings


def encode_settings(node_name: str, settings: object, metadata: Mapping[str, object] = {}) -> bytes:
    """Encode a node's parameters, and `metadata` about its model and calibration map."""
    parameters = {name: value for name, _, value in iter_settings(settings)}
    document = {"node": node_name, "parameters": parameters, **metadata}
    return cdr.encode_fields(cdr.STRING, json.dumps(document))


def decode_settings(data: bytes) -> tuple[str, dict[str, Any]]:
    """Return the node's name and its parameters."""
    try:
        document = json.loads(cdr.decode_message(data, cdr.STRING).data)
        return str(document["node"]), dict(document["parameters"])
    except (KeyError, TypeError, ValueError):
        raise InputError('the settings are not JSON with "node" and "parameters"') from None


def create_header(header: Header) -> Any:
    """Create a std_msgs/Header."""
    stamp = cdr.get_message_class("builtin_interfaces/Time")(*divmod(header.stamp_ns, 10**9))
    return cdr.get_message_class("std_msgs/Header")(stamp, header.frame_id)


def convert_header(message: Any) -> Header:
    """Convert a std_msgs/Header to a `Header`."""
    return Header(message.stamp.sec * 10**9 + message.stamp.nanosec, message.frame_id)


def decode_header(data: bytes) -> Header | None:
    """Decode only the header that a message begins with. Returns None if it is malformed."""
    try:
        return convert_header(cdr.decode_prefix(data, "std_msgs/msg/Header", "header")[0])
    except InputError:
        return None


def replace_stamp(data: bytes, stamp_ns: int) -> bytes:
    """Return a copy of a message that begins with a header, with another stamp."""
    stamp = np.array(divmod(stamp_ns, 10**9), "<u4" if data[1] else ">u4").tobytes()
    return b"".join([data[:4], stamp, memoryview(data)[12:]])


def decode_stamp_ns(data: bytes, type_name: str) -> int:
    """Return the header's stamp. Raises InputError if any part of the message is malformed."""
    return convert_header(cdr.decode_message(data, type_name).header).stamp_ns


def create_pose(position: Sequence[float], quaternion: Sequence[float] = (0, 0, 0, 1)) -> Any:
    """Create a geometry_msgs/Pose. The quaternion is x, y, z, w."""
    point = cdr.get_message_class("geometry_msgs/Point")(*position)
    orientation = cdr.get_message_class("geometry_msgs/Quaternion")(*quaternion)
    return cdr.get_message_class("geometry_msgs/Pose")(point, orientation)
