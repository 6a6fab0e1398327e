"""Writing rosbag2 MCAP bags."""

import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import cast

from mcap.opcode import Opcode
from rosbags import interfaces
from rosbags.interfaces import Connection
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.rosbag2.storage_mcap import McapWriter, PendingChunk, write_channel, write_schema

from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.storage import mcap
from calib_perception.errors import InputError
from calib_perception.messages.cdr import CAMERA_INFO, STRING, describe_type
from calib_perception.messages.rig import StaticTransformMerger
from calib_perception.utils.files import sync_to_disk, write_atomically

_CHUNK_BYTES = 256_000
"""The size that closes a chunk. A message this large is alone in its chunk, to confine damage."""
_MAX_TIME_NS = 2**63 - 1
_UNLIMITED = interfaces.QosTime(0, 0)
_LATCHED_QOS = interfaces.Qos(
    history=interfaces.QosHistory.KEEP_LAST,
    depth=100,  # in playback, one publisher replaces all the topic's original publishers
    reliability=interfaces.QosReliability.RELIABLE,
    durability=interfaces.QosDurability.TRANSIENT_LOCAL,
    deadline=_UNLIMITED,
    lifespan=_UNLIMITED,
    liveliness=interfaces.QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=_UNLIMITED,
    avoid_ros_namespace_conventions=False,
)


class _DirectMcapWriter(McapWriter):
    """Writes uncompressed chunks that each have a CRC and define their channels, for salvage.

    The rosbags writer stores no CRC, and defines a channel only in its first chunk. It also copies
    each message five times while holding the GIL, which blocks the recorder's subscriptions.
    """

    def write(self, connection: Connection, timestamp: int, data: bytes | memoryview) -> None:
        """Append a message. One that fills the chunk goes to the file without being copied."""
        if len(data) >= _CHUNK_BYTES and self.chunk.msgs:
            self.close_chunk()
        chunk, channel_id = self.chunk, connection.id
        if channel_id not in chunk.msgs:
            schema = next(schema for schema in self.schemas if schema.name == connection.msgtype)
            channel = next(channel for channel in self.channels if channel.id == channel_id)
            write_schema(chunk.bio, schema)
            write_channel(chunk.bio, channel, self.schemas)
        for time_range in (self, chunk):
            time_range.message_start_time = min(timestamp, time_range.message_start_time)
            time_range.message_end_time = max(timestamp, time_range.message_end_time)
        self.channel_stats[channel_id] += 1
        chunk.msgs[channel_id].append((timestamp, chunk.bio.tell()))
        header = mcap.MESSAGE_HEADER.pack(channel_id, 0, timestamp, timestamp)
        chunk.bio.write(mcap.RECORD_PREFIX.pack(Opcode.MESSAGE, len(header) + len(data)) + header)
        if chunk.bio.tell() + len(data) >= _CHUNK_BYTES:
            self.close_chunk(data)
        else:
            chunk.bio.write(data)

    def close_chunk(self, tail: bytes | memoryview = b"") -> None:
        """Write the pending chunk with `tail` appended, and a message index for each channel."""
        chunk, file = self.chunk, self.bio
        times_ns = min(chunk.message_start_time, chunk.message_end_time), chunk.message_end_time
        size = chunk.bio.tell() + len(tail)
        crc = zlib.crc32(tail, zlib.crc32(chunk.bio.getbuffer()))
        start, header = file.tell(), struct.pack("<QQQIIQ", *times_ns, size, crc, 0, size)
        file.write(mcap.RECORD_PREFIX.pack(Opcode.CHUNK, len(header) + size) + header)
        file.write(chunk.bio.getbuffer())
        file.write(tail)
        end, offsets = file.tell(), b""
        for channel_id, entries in chunk.msgs.items():
            offsets += struct.pack("<HQ", channel_id, file.tell())
            packed_entries = b"".join(struct.pack("<QQ", *entry) for entry in entries)
            index = struct.pack("<HI", channel_id, len(packed_entries)) + packed_entries
            file.write(mcap.RECORD_PREFIX.pack(Opcode.MESSAGE_INDEX, len(index)) + index)
        self.chunks.append(chunk_index := BytesIO())
        chunk_index.write(struct.pack("<QQQQI", *times_ns, start, end - start, len(offsets)))
        chunk_index.write(offsets + struct.pack("<QIQQ", file.tell() - end, 0, size, size))
        self.chunk = PendingChunk(_MAX_TIME_NS, 0, BytesIO(), defaultdict(list))

    def close(self, version: int, metadata: str) -> None:
        """Finish the file, and store the summary's CRC in its footer."""
        super().close(version, metadata)
        with self.path.open("r+b") as file:
            _, crc = mcap.read_summary_crcs(file)
            file.seek(mcap.SUMMARY_CRC_OFFSET, os.SEEK_END)
            file.write(struct.pack("<I", crc))


class _Rosbag2Writer(Writer):
    STORAGE_PLUGINS = {StoragePlugin.MCAP: _DirectMcapWriter}  # noqa: RUF012


class BagWriter:
    """A callable that writes one message to an open bag.

    Consecutive static transforms are written as one message. A later one is merged with all
    earlier ones, so that the last message always contains the complete tree.
    """

    def __init__(self, writer: Writer) -> None:
        self.directory, self._writer = writer.path, writer
        self._connections: dict[tuple[str, str], Connection] = {}
        self._mergers: defaultdict[str, StaticTransformMerger] = defaultdict(StaticTransformMerger)
        self._pending_transforms: dict[str, Message] = {}

    def __call__(self, message: Message) -> None:
        topic = message.topic
        if topic.has_static_transforms:
            with suppress(InputError):  # a malformed message is written unchanged
                self._mergers[topic.name].add_message(message.data)
                self._pending_transforms[topic.name] = message
                return
        if topic.type not in (STRING, CAMERA_INFO):  # at start-up, these interleave with transforms
            self.write_static_transforms()
        self._writer.write(self.register_topic(topic), message.time_ns, message.data)

    def write_static_transforms(self) -> None:
        """Write the merged message of each static transform topic that has had new input."""
        for name, message in self._pending_transforms.items():
            data = self._mergers[name].encode_merged()
            self._writer.write(self.register_topic(message.topic), message.time_ns, data)
        self._pending_transforms.clear()

    def register_topic(self, topic: Topic) -> Connection:
        """Return the topic's connection, adding it to the bag on first use."""
        key = topic.name, topic.type
        if key not in self._connections:
            definition, type_hash = describe_type(topic.type, topic.definition)
            qos_profiles = [_LATCHED_QOS] if topic.latched else []
            self._connections[key] = self._writer.add_connection(
                *key, msgdef=definition, rihs01=type_hash, offered_qos_profiles=qos_profiles
            )
        return self._connections[key]

    def flush(self) -> Path:
        """Flush all messages to the OS, where they survive a crash, and return the file's path."""
        self.write_static_transforms()
        storage = cast(_DirectMcapWriter, self._writer.storage)
        if storage.chunk.msgs:
            storage.close_chunk()
        storage.bio.flush()
        return storage.path


@contextmanager
def create_bag(path: Path, topics: Iterable[Topic] = ()) -> Iterator[BagWriter]:
    """Write a bag that appears at `path` atomically. `topics` are listed even if empty."""
    with write_atomically(path) as directory, open_bag_writer(directory, topics) as bag:
        yield bag


@contextmanager
def open_bag_writer(
    directory: Path, topics: Iterable[Topic] = (), custom_data: Mapping[str, str] = {}
) -> Iterator[BagWriter]:
    """Write a bag of version 8, the newest that Humble reads, in a new `directory`, and sync it."""
    with _Rosbag2Writer(directory, version=8, storage_plugin=StoragePlugin.MCAP) as writer:
        for key, value in custom_data.items():
            writer.set_custom_data(key, value)
        bag = BagWriter(writer)
        for topic in topics:
            bag.register_topic(topic)
        yield bag
        bag.write_static_transforms()
    for path in (*directory.iterdir(), directory):
        sync_to_disk(path)
