"""Bags written by the rosbags library's own writers, as independent input for our reader."""

from factories import SECOND_NS
from rosbags import rosbag1, rosbag2
from rosbags.rosbag2 import CompressionFormat, StoragePlugin
from rosbags.typesys import Stores, get_typestore

from calib_perception.messages import cdr

NOETIC_TYPES = get_typestore(Stores.ROS1_NOETIC)
STRING_TYPE = "std_msgs/msg/String"


def make_string_payloads(count, size=3000):
    """Return `count` distinct serialized strings of `size` characters."""
    texts = (f"{index} ".ljust(size, "x") for index in range(count))
    return [cdr.encode_message(cdr.get_message_class(STRING_TYPE)(text)) for text in texts]


def write_rosbag2(path, payloads, storage=StoragePlugin.SQLITE3, compression=None):
    """Write `payloads` on /a at 1 Hz, and return `path`."""
    writer = rosbag2.Writer(path, version=9, storage_plugin=storage)
    if compression:
        writer.set_compression(compression, CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection("/a", STRING_TYPE, typestore=cdr.get_type_store())
        for index, data in enumerate(payloads):
            writer.write(connection, index * SECOND_NS, data)
    return path


def write_ros1_bag(path, records, compression=None):
    """Write (topic name, type name, time in ns, CDR data) records, and return `path`."""
    writer, connections = rosbag1.Writer(path), {}
    writer.chunk_threshold = 10_000
    if compression:
        writer.set_compression(compression)
    with writer:
        for name, type_name, time_ns, data in records:
            if name not in connections:
                connections[name] = writer.add_connection(name, type_name, typestore=NOETIC_TYPES)
            writer.write(
                connections[name], time_ns, cdr.get_type_store().cdr_to_ros1(data, type_name)
            )
    return path


def make_ros1_records(payloads, topic_name="/a", start_s=1):
    """Return records for `write_ros1_bag`, 2 s apart."""
    return [
        (topic_name, STRING_TYPE, (start_s + 2 * index) * SECOND_NS, data)
        for index, data in enumerate(payloads)
    ]
