"""Reading a ROS 1 bag.

The rosbags library parses the record headers, but its `Reader` rejects a bag whose index is
missing, as after a power loss, and keeps an index entry for every message in memory.
"""

import struct
from collections import Counter
from collections.abc import Collection, Iterator
from io import BytesIO
from typing import BinaryIO, NamedTuple

from rosbags.rosbag1.reader import Header, RecordType, decompressors, read_bytes, read_uint32

from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.storage import base
from calib_perception.bags.storage.base import StrictReader, SuppressDamage

_MAGIC = b"#ROSBAG V2.0\n"
_CHUNK_OR_INDEX_PATTERN = rb"[\x29\x28\x2f]\0{3}.{0,39}?\x04\0{3}op=[\x04\x05]"
"""The header length of a chunk (by its compression) or an index, and then its `op` field."""


class _ChunkInfo(NamedTuple):
    start_ns: int
    offset: int
    topic_names: set[str]


class Ros1File(base.StorageFile):
    """A .bag file of format 2.0."""

    def _read_index(self) -> Counter[Topic]:
        self._topics: dict[int, Topic] = {}
        self._chunks: list[_ChunkInfo] = []
        counts: Counter[Topic] = Counter()
        with StrictReader(self.path) as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise LookupError
            bag_header, _ = _read_record(file, RecordType.BAGHEADER)
            if not (index_offset := bag_header.get_uint64("index_pos")):
                raise EOFError
            file.seek(index_offset)
            for _ in range(bag_header.get_uint32("conn_count")):
                self._add_connection(*_read_record(file, RecordType.CONNECTION))
            for _ in range(bag_header.get_uint32("chunk_count")):
                header, data = _read_record(file, RecordType.CHUNK_INFO)
                chunk = _ChunkInfo(
                    header.get_time("start_time"), header.get_uint64("chunk_pos"), set()
                )
                for connection_id, count in struct.iter_unpack("<II", data):
                    counts[self._topics[connection_id]] += count
                    chunk.topic_names.add(self._topics[connection_id].name)
                self._chunks.append(chunk)
        self._chunks.sort(key=lambda chunk: (chunk.start_ns, chunk.offset))
        self.start_ns = self._chunks[0].start_ns if self._chunks else None
        return counts

    def _read_by_index(self, topic_names: Collection[str]) -> Iterator[Message]:
        def read_chunk(offset: int) -> Iterator[Message]:
            messages = []
            with SuppressDamage():
                file.seek(offset)
                contents = self._parse_chunk(*_read_record(file))
                messages = [message for message in contents if message.topic.name in topic_names]
            yield from sorted(messages, key=lambda message: message.time_ns)

        with StrictReader(self.path) as file:
            yield from base.merge_by_time(
                (chunk.start_ns, read_chunk(chunk.offset))
                for chunk in self._chunks
                if not chunk.topic_names.isdisjoint(topic_names)
            )

    def _read_in_order(self) -> Iterator[Message]:
        self.damage, offset = base.DamageReport(), len(_MAGIC)
        with StrictReader(self.path) as file:
            while offset < file.size:
                if (messages := self._scan_record(file, offset)) is not None:
                    offset = file.tell()
                    yield from messages
                else:
                    matches = file.find_matches(_CHUNK_OR_INDEX_PATTERN, offset + 1)
                    offset, _ = next(matches, (file.size, None))
                    self.damage.has_skipped_data |= offset < file.size

    def _scan_record(self, file: StrictReader, offset: int) -> list[Message] | None:
        """Return the messages of the top-level record at `offset`, or None if it is damaged."""
        with SuppressDamage():
            file.seek(offset)
            header, data = _read_record(file)
            if (record_type := header.get_uint8("op")) == RecordType.CHUNK:
                messages = list(self._parse_chunk(header, data))
                self.damage.add_intact_chunk((item.topic, item.time_ns) for item in messages)
                return messages
            if record_type == RecordType.IDXDATA:
                topic = self._topics.get(header.get_uint32("conn"))
                entries = struct.iter_unpack("<III", data)
                self.damage.add_index((topic, sec * 10**9 + nsec) for sec, nsec, _ in entries)
            # An unfinished chunk still has length 0, so its records appear at the top level.
            return list(self._parse_record(header, data))
        return None

    def _parse_chunk(self, header: Header, data: bytes) -> Iterator[Message]:
        records = BytesIO(data := decompressors[header.get_string("compression")](data))
        while records.tell() < len(data):
            yield from self._parse_record(*_read_record(records))

    def _parse_record(self, header: Header, data: bytes) -> Iterator[Message]:
        if (record_type := header.get_uint8("op")) == RecordType.CONNECTION:
            self._add_connection(header, data)
        elif record_type == RecordType.MSGDATA:
            yield Message(self._topics[header.get_uint32("conn")], header.get_time("time"), data)

    def _add_connection(self, header: Header, data: bytes) -> None:
        fields = Header.read(BytesIO(len(data).to_bytes(4, "little") + data))
        name, type_name = header.get_string("topic"), fields.get_string("type")
        definition = fields.get_string("message_definition")
        is_latched = fields.get("latching") == b"1"
        topic = base.create_topic(name, type_name, definition, is_latched, base.Ros1Topic)
        self._topics[header.get_uint32("conn")] = topic


def _read_record(file: BinaryIO, expected_type: RecordType | None = None) -> tuple[Header, bytes]:
    return Header.read(file, expected_type), read_bytes(file, read_uint32(file))
