"""The MCAP writer, checked by the readers of the rosbags and mcap libraries."""

import zlib

import pytest
from factories import write_bag
from mcap.reader import NonSeekingReader, SeekingReader
from mcap.records import Channel, Chunk, Footer, Schema
from mcap.records import Message as MessageRecord
from mcap.stream_reader import StreamReader, breakup_chunk
from rosbags.rosbag2 import Reader

from calib_perception.bags.recording import Message, Topic
from calib_perception.messages import cdr


@pytest.fixture
def messages(rng):
    return [
        Message(Topic(f"/topic{rng.integers(3)}", cdr.IMAGE), 1000 + index, rng.bytes(size))
        for index, size in enumerate(rng.choice([0, 9, 5000, 200_000, 1_100_000], 40))
    ]


def test_third_party_readers_return_written_messages(tmp_path, messages):
    bag = write_bag(tmp_path / "bag", messages)
    expected = [(message.topic.name, message.time_ns, message.data) for message in messages]
    with Reader(bag) as reader:
        actual = [
            (source.topic, time_ns, bytes(data)) for source, time_ns, data in reader.messages()
        ]
    assert actual == expected
    for reader_type in (NonSeekingReader, SeekingReader):
        with (bag / "bag.mcap").open("rb") as file:
            records = reader_type(file, validate_crcs=True).iter_messages()
            actual = [
                (channel.topic, record.log_time, record.data) for _, channel, record in records
            ]
        assert actual == expected


def test_chunks_have_crc_and_definitions_and_summary_has_crc(tmp_path, messages):
    path = write_bag(tmp_path / "bag", messages) / "bag.mcap"
    with path.open("rb") as file:
        records = list(StreamReader(file, emit_chunks=True).records)
    chunks = [record for record in records if isinstance(record, Chunk)]
    assert len(chunks) > 10
    for chunk in chunks:
        assert chunk.uncompressed_crc == zlib.crc32(chunk.data) != 0
        contents = breakup_chunk(chunk)
        chunk_messages = [record for record in contents if isinstance(record, MessageRecord)]
        channel_ids = {record.id for record in contents if isinstance(record, Channel)}
        assert {message.channel_id for message in chunk_messages} <= channel_ids
        assert any(isinstance(record, Schema) for record in contents)
        assert len(chunk_messages) == 1 or all(len(item.data) < 10**6 for item in chunk_messages)
    footer = records[-1]
    assert isinstance(footer, Footer)
    assert footer.summary_crc == zlib.crc32(path.read_bytes()[footer.summary_start : -12])
