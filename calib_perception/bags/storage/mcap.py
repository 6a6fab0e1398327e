"""Reading an MCAP file of ROS 2 or ROS 1 messages.

The mcap library parses the records, but its readers raise at the first damaged chunk and cannot
resume. This module iterates over the records itself, and resynchronises after a damaged region.
"""

import os
import re
import struct
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import BytesIO
from typing import BinaryIO

import zstandard
from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.records import Channel, Chunk, MessageIndex, Schema
from mcap.records import Message as MessageRecord
from mcap.stream_reader import breakup_chunk, get_chunk_data_stream

from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.storage import base
from calib_perception.bags.storage.base import StrictReader, SuppressDamage, create_topic

RECORD_PREFIX = struct.Struct("<BQ")  # opcode, content length
MESSAGE_HEADER = struct.Struct("<HIQQ")  # channel id, sequence, log time, publish time
_FOOTER = struct.Struct("<QQI")  # summary offset, summary index offset, summary CRC
_MAGIC_BYTES = 8
SUMMARY_CRC_OFFSET = -_MAGIC_BYTES - 4  # from the end of the file
_MIN_PRIVATE_OPCODE = 0x80
_DECOMPRESSION_BLOCK_BYTES = 4096
_CHUNK_OR_INDEX_PATTERN = (
    rb"\x06.{5}\0{3}.{28}(?:\0{4}|\x04\0{3}zstd|\x03\0{3}lz4)(?P<records_length>.{5})\0{3}"
    rb"|\x07.{4}\0{4}..(?P<entries_length>.{4})"
)


class McapFile(base.StorageFile):
    """An .mcap file, chunked or not."""

    def _read_index(self) -> Counter[Topic]:
        with StrictReader(self.path) as file:
            summary = SeekingReader(file).get_summary()
            if not (summary and summary.statistics):
                raise LookupError
            stored_crc, actual_crc = read_summary_crcs(file)
        if stored_crc not in (0, actual_crc):
            raise LookupError
        self._chunk_indexes, counts = summary.chunk_indexes, Counter[Topic]()
        self._topics: dict[int, Topic] = {}
        for channel_id, channel in summary.channels.items():
            topic = _convert_channel(channel, summary.schemas.get(channel.schema_id))
            self._topics[channel_id] = topic
            counts[topic] += summary.statistics.channel_message_counts.get(channel_id, 0)
        if counts.total() != summary.statistics.message_count:
            raise LookupError
        return counts

    def _count_intact_messages(self) -> Counter[Topic]:
        """Resolve topics last, since the intact copy of a definition may follow its messages."""
        with StrictReader(self.path) as file:
            scanner = _RecordScanner(file)
            channel_counts = Counter(record.channel_id for record in scanner.read_messages())
        self._topics, self.damage, counts = {}, scanner.damage, Counter[Topic]()
        for channel_id, count in channel_counts.items():
            with suppress(KeyError, UnicodeDecodeError):
                channel = scanner.channels[channel_id]
                schema = scanner.schemas[channel.schema_id] if channel.schema_id else None
                self._topics[channel_id] = _convert_channel(channel, schema)
                counts[self._topics[channel_id]] += count
        self.damage.undefined_count = channel_counts.total() - counts.total()
        self.damage.lost_count += self.damage.undefined_count
        return counts

    def _read_by_index(self, topic_names: Collection[str]) -> Iterator[Message]:
        topics = {key: topic for key, topic in self._topics.items() if topic.name in topic_names}
        if not self._chunk_indexes:  # sorting would load the entire file into memory
            yield from (item for item in self._read_in_order() if item.topic.name in topic_names)
            return

        def read_chunk(offset: int) -> Iterator[Message]:
            records: list[MessageRecord] = []
            with SuppressDamage():
                file.seek(offset + RECORD_PREFIX.size)
                contents = breakup_chunk(Chunk.read(ReadDataStream(file)), validate_crc=True)
                records = [record for record in contents if isinstance(record, MessageRecord)]
            for record in sorted(records, key=lambda record: record.log_time):
                if topic := topics.get(record.channel_id):
                    yield Message(topic, record.log_time, record.data)

        with StrictReader(self.path) as file:
            yield from base.merge_by_time(
                (index.message_start_time, read_chunk(index.chunk_start_offset))
                for index in self._chunk_indexes
                if topics.keys() & (index.message_index_offsets or topics).keys()
            )

    def _read_in_order(self) -> Iterator[Message]:
        with StrictReader(self.path) as file:
            for record in _RecordScanner(file).read_messages():
                if topic := self._topics.get(record.channel_id):
                    yield Message(topic, record.log_time, record.data)


def read_summary_crcs(file: BinaryIO) -> tuple[int, int]:
    """Return the summary's CRC as the footer stores it (0 for none), and as computed."""
    file.seek(-_MAGIC_BYTES - _FOOTER.size, os.SEEK_END)
    summary_start, _, stored_crc = _FOOTER.unpack(file.read(_FOOTER.size))
    file.seek(summary_start)
    return stored_crc, zlib.crc32(memoryview(file.read())[:SUMMARY_CRC_OFFSET])


def _convert_channel(channel: Channel, schema: Schema | None) -> Topic:
    name, encoding = channel.topic, channel.message_encoding
    if schema is None or encoding not in ("cdr", "ros1"):  # listed, with a type that has no decoder
        return create_topic(name, f"{encoding}/msg/{schema.name if schema else ''}", "", False)
    if encoding == "ros1":
        is_latched = channel.metadata.get("latching") == "1"
        return create_topic(name, schema.name, schema.data.decode(), is_latched, base.Ros1Topic)
    definition = schema.data.decode() if schema.encoding == "ros2msg" else ""
    is_latched = base.is_transient_local(channel.metadata.get("offered_qos_profiles", ""))
    return create_topic(name, schema.name, definition, is_latched)


class _RecordScanner:
    """Reads every intact message without the file's summary."""

    def __init__(self, file: StrictReader) -> None:
        self.schemas: dict[int, Schema] = {}
        self.channels: dict[int, Channel] = {}
        self.damage = base.DamageReport()
        self._file, self._is_chunked = file, False

    def read_messages(self) -> Iterator[MessageRecord]:
        """Yield the messages in file order, and fill `schemas`, `channels` and `damage`."""
        offset: int | None = _MAGIC_BYTES
        search_start = _MAGIC_BYTES
        while offset is not None and offset + _MAGIC_BYTES < self._file.size:
            if prefix := self._read_prefix(offset):
                opcode, length = prefix
                yield from self._read_record(opcode, length)
                # This record's length may be the damaged field, so a search covers its content.
                search_start, offset = offset + 1, offset + RECORD_PREFIX.size + length
            else:
                offset = self._find_record(search_start)
                self.damage.has_skipped_data |= offset is not None

    def _read_prefix(self, offset: int) -> tuple[int, int] | None:
        """Return the opcode and length at `offset`, or None if they cannot be a record's."""
        max_length = self._file.size - offset - RECORD_PREFIX.size
        if max_length < 0:
            return None
        self._file.seek(offset)
        opcode, length = RECORD_PREFIX.unpack(self._file.read(RECORD_PREFIX.size))
        is_known = Opcode.HEADER <= opcode <= Opcode.DATA_END or opcode >= _MIN_PRIVATE_OPCODE
        return (opcode, length) if is_known and 0 < length <= max_length else None

    def _read_record(self, opcode: int, length: int) -> list[MessageRecord]:
        stream = ReadDataStream(self._file)
        with SuppressDamage():
            if opcode == Opcode.MESSAGE and length >= MESSAGE_HEADER.size:
                return [MessageRecord.read(stream, length)]
            if opcode == Opcode.CHUNK:
                return self._unpack_chunk(Chunk.read(stream))
            if opcode == Opcode.MESSAGE_INDEX:
                index = MessageIndex.read(stream)
                self.damage.add_index((index.channel_id, time_ns) for time_ns, _ in index.records)
            else:
                self._read_unverified_definition(opcode, stream)
            return []
        self.damage.has_skipped_data = True
        return []

    def _unpack_chunk(self, chunk: Chunk) -> list[MessageRecord]:
        self._is_chunked = True
        try:
            records = breakup_chunk(chunk, validate_crc=True)
        except Exception:
            self._recover_definitions(chunk)
            raise
        self.schemas |= {record.id: record for record in records if isinstance(record, Schema)}
        self.channels |= {record.id: record for record in records if isinstance(record, Channel)}
        messages = [record for record in records if isinstance(record, MessageRecord)]
        self.damage.add_intact_chunk((record.channel_id, record.log_time) for record in messages)
        return messages

    def _read_unverified_definition(self, opcode: int, stream: ReadDataStream) -> None:
        """Read a schema or channel that no CRC verifies, so it replaces no other with its id."""
        if opcode == Opcode.SCHEMA:
            schema = Schema.read(stream)
            self.schemas.setdefault(schema.id, schema)
        elif opcode == Opcode.CHANNEL:
            channel = Channel.read(stream)
            self.channels.setdefault(channel.id, channel)

    def _recover_definitions(self, chunk: Chunk) -> None:
        """Read a damaged chunk's definitions: most writers define a channel only once."""
        records = BytesIO()
        with suppress(Exception):  # keeps the data that precedes the damage
            if chunk.compression == "zstd":
                decompressor = zstandard.ZstdDecompressor().decompressobj()
                for start in range(0, len(chunk.data), _DECOMPRESSION_BLOCK_BYTES):
                    block = chunk.data[start : start + _DECOMPRESSION_BLOCK_BYTES]
                    records.write(decompressor.decompress(block))
            else:
                stream, size = get_chunk_data_stream(chunk)
                records.write(stream.read(size))
        records.seek(0)
        with suppress(Exception):
            while prefix := records.read(RECORD_PREFIX.size):
                opcode, length = RECORD_PREFIX.unpack(prefix)
                content = ReadDataStream(BytesIO(records.read(length)))
                self._read_unverified_definition(opcode, content)

    def _find_record(self, start: int) -> int | None:
        """Return the offset of the next chunk, message index or unchunked message."""
        pattern = _CHUNK_OR_INDEX_PATTERN
        if self.channels and not self._is_chunked:
            channel_ids = (re.escape(struct.pack("<H", channel_id)) for channel_id in self.channels)
            pattern += rb"|\x05.{4}\0{4}(?:%b)" % b"|".join(channel_ids)
        matches = self._file.find_matches(pattern, start)
        return next((offset for offset, match in matches if self._is_record(offset, match)), None)

    def _is_record(self, offset: int, match: re.Match[bytes]) -> bool:
        """Check that the lengths at `offset` agree, to reject payload that resembles a record."""
        if not (prefix := self._read_prefix(offset)):
            return False
        opcode, length = prefix
        if opcode == Opcode.MESSAGE:
            end = offset + RECORD_PREFIX.size + length
            ends_at_boundary = end == self._file.size or self._read_prefix(end) is not None
            return length > MESSAGE_HEADER.size and ends_at_boundary
        size = int.from_bytes(match["records_length"] or match["entries_length"], "little")
        is_valid_size = size > 0 and (opcode == Opcode.CHUNK or size % 16 == 0)
        return is_valid_size and length == len(match[0]) - RECORD_PREFIX.size + size
