"""A damaged bag loses only its damaged messages, and reports their count."""

import errno
import os
import re
import sqlite3

import pytest
import zstandard
from factories import SECOND_NS, make_cloud_messages, write_bag
from mcap.reader import SeekingReader
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1
from rosbags.rosbag2 import CompressionMode
from third_party_bags import STRING_TYPE, make_ros1_records, write_ros1_bag, write_rosbag2

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.storage import mcap
from calib_perception.errors import InputError
from calib_perception.messages import cdr

MESSAGE_COUNT = 20


def make_payloads(rng, size):
    """Return random hexadecimal strings, which compress to half of their size."""
    return [
        cdr.encode_message(cdr.get_message_class(STRING_TYPE)(rng.bytes(size // 2).hex()))
        for _ in range(MESSAGE_COUNT)
    ]


def write_mcap(path, messages, **options):
    """Write with the mcap library. Each message of 10 kB or more closes a chunk."""
    with path.open("wb") as file:
        (writer := McapWriter(file, chunk_size=10_000, **options)).start("ros2")
        topic = messages[0].topic
        schema_id = writer.register_schema(topic.type, "ros2msg", b"")
        channel_id = writer.register_channel(topic.name, "cdr", schema_id)
        for message in messages:
            writer.add_message(channel_id, message.time_ns, message.data, message.time_ns)
        writer.finish()
    return path


def to_messages(payloads):
    return [
        Message(Topic("/a", STRING_TYPE), index * SECOND_NS, data)
        for index, data in enumerate(payloads)
    ]


def read_chunk_indexes(path):
    with path.open("rb") as file:
        return SeekingReader(file).get_summary().chunk_indexes


def flip_byte(content, offset):
    return content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :]


def remove_summary(content, chunk_indexes):
    last_chunk = chunk_indexes[-1]
    return content[
        : last_chunk.chunk_start_offset + last_chunk.chunk_length + last_chunk.message_index_length
    ]


def read_bag(path):
    """Return the payloads, and the count of damaged messages."""
    bag = Bag(path)
    return [message.data for message in bag.read_messages({"/a"})], bag.damaged_count


@pytest.fixture(params=["BagWriter", *CompressionType], ids=str)
def mcap_file(request, tmp_path, rng):
    payloads = make_payloads(rng, 300_000)
    if request.param == "BagWriter":
        return write_bag(tmp_path / "a", to_messages(payloads)) / "a.mcap", payloads
    path = write_mcap(tmp_path / "a.mcap", to_messages(payloads), compression=request.param)
    return path, payloads


@pytest.mark.parametrize("is_indexed", [True, False])
def test_flipped_byte_loses_only_its_chunk(mcap_file, is_indexed, caplog):
    path, payloads = mcap_file
    chunk_indexes, content = read_chunk_indexes(path), path.read_bytes()
    for index in (0, 7, MESSAGE_COUNT - 1):  # the first chunk also defines the channel
        chunk = chunk_indexes[index]
        content = flip_byte(content, chunk.chunk_start_offset + chunk.chunk_length * 9 // 10)
    path.write_bytes(content if is_indexed else remove_summary(content, chunk_indexes))
    assert read_bag(path) == (payloads[1:7] + payloads[8:-1], 3)
    assert "3 messages" in caplog.text


def test_unindexed_read_resumes_after_damaged_chunk_header(mcap_file):
    path, payloads = mcap_file
    chunk_indexes = read_chunk_indexes(path)
    content = remove_summary(path.read_bytes(), chunk_indexes)
    for offset in range(0, 53, 2):
        path.write_bytes(flip_byte(content, chunk_indexes[5].chunk_start_offset + offset))
        assert read_bag(path) in ((payloads, 0), (payloads[:5] + payloads[6:], 1)), offset


def test_zeroed_region_loses_only_overlapping_chunks(mcap_file):
    path, payloads = mcap_file
    chunk_indexes = read_chunk_indexes(path)
    content = bytearray(remove_summary(path.read_bytes(), chunk_indexes))
    start, end = (chunk_indexes[index].chunk_start_offset + 5000 for index in (4, 6))
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    actual, damaged_count = read_bag(path)
    assert actual == payloads[:4] + payloads[7:]
    assert 1 <= damaged_count <= 3


def test_damaged_summary_loses_no_message(mcap_file, rng):
    path, payloads = mcap_file
    content = path.read_bytes()
    data_size = len(remove_summary(content, read_chunk_indexes(path)))
    for offset in [*rng.integers(data_size, len(content), 10), len(content) - 24, 0]:
        path.write_bytes(flip_byte(content, offset))
        assert read_bag(path) == (payloads, 0), offset


def test_unchunked_read_resumes_after_damaged_record_header(tmp_path, rng):
    payloads = make_payloads(rng, 3000)
    path = write_mcap(tmp_path / "a.mcap", to_messages(payloads), use_chunking=False)
    content = path.read_bytes()
    for offset in (-31, -25):  # the opcode, and the length's high bytes
        path.write_bytes(flip_byte(content, content.index(payloads[5]) + offset))
        assert read_bag(path) == (payloads[:5] + payloads[6:], 1)


@pytest.mark.parametrize("is_indexed", [True, False])
def test_ros1_bag_loses_only_damaged_chunk(tmp_path, rng, is_indexed):
    payloads = make_payloads(rng, 20_000)
    path = write_ros1_bag(
        tmp_path / "a.bag", make_ros1_records(payloads), rosbag1.Writer.CompressionFormat.BZ2
    )
    content = path.read_bytes()
    content = flip_byte(content, len(content) * 3 // 8)
    path.write_bytes(content if is_indexed else content[:-50])
    actual, damaged_count = read_bag(path)
    assert (len(actual), damaged_count) == (MESSAGE_COUNT - 1, 1)
    assert actual == [payload for payload in payloads if payload in actual]


def test_database_loses_only_rows_of_damaged_page(tmp_path, rng):
    payloads = make_payloads(rng, 3000)
    (path,) = write_rosbag2(tmp_path / "bag", payloads).glob("*.db3")
    content = bytearray(path.read_bytes())
    page_start = content.index(payloads[5]) // 4096 * 4096
    content[page_start : page_start + 4096] = bytes(4096)
    path.write_bytes(content)
    assert read_bag(path) == (payloads[:5] + payloads[6:], 1)


def test_damaged_zstd_message_is_skipped(tmp_path, rng):
    payloads = make_payloads(rng, 3000)
    (path,) = write_rosbag2(tmp_path / "bag", payloads, compression=CompressionMode.MESSAGE).glob(
        "*.db3"
    )
    with sqlite3.connect(path) as database:
        database.execute("UPDATE messages SET data = substr(data, 1, 99) WHERE id = 6")
    database.close()
    assert read_bag(path) == (payloads[:5] + payloads[6:], 1)


def test_zstd_file_is_read_up_to_damage(tmp_path, rng, caplog):
    payloads = make_payloads(rng, 300_000)
    content = (write_bag(tmp_path / "a", to_messages(payloads)) / "a.mcap").read_bytes()
    compressed = zstandard.compress(content)
    middle = len(compressed) // 2
    path = tmp_path / "a.mcap.zstd"
    path.write_bytes(compressed[:middle] + bytes(200_000) + compressed[middle + 200_000 :])
    actual, _ = read_bag(path)
    assert MESSAGE_COUNT // 2 - 2 <= len(actual) < MESSAGE_COUNT
    assert actual == payloads[: len(actual)]
    assert "may be truncated" in caplog.text


def test_replay_skips_and_counts_damaged_chunk(command, scans, tmp_path):
    path = write_mcap(tmp_path / "a.mcap", list(make_cloud_messages(scans[:4])))
    chunk = read_chunk_indexes(path)[1]
    path.write_bytes(flip_byte(path.read_bytes(), chunk.chunk_start_offset + 5000))
    output = command("replay", path, "-o", tmp_path / "out")
    assert "frames 3," in output
    assert "messages lost to damage 1" in output


@pytest.mark.parametrize("file_name", ["a.mcap", "a.bag"])
def test_skipped_data_is_reported_even_if_no_loss_is_counted(tmp_path, rng, caplog, file_name):
    payloads, path = make_payloads(rng, 20_000), tmp_path / file_name
    if path.suffix == ".bag":
        content = write_ros1_bag(path, make_ros1_records(payloads)).read_bytes()
        offsets = [match.start() for match in re.finditer(rb"\x29\0{3}.{0,39}?op=\x05", content)]
    else:
        content = write_mcap(path, to_messages(payloads)).read_bytes()
        offsets = [chunk.chunk_start_offset for chunk in read_chunk_indexes(path)]
    path.write_bytes(content := content[: offsets[-1] + 100])
    assert read_bag(path) == (payloads[:-1], 0)
    assert "is damaged" not in caplog.text, "truncation alone is not damage"
    start, end = offsets[5:7]  # a chunk, and the index record that would count its message
    path.write_bytes(content[:start] + bytes(end - start) + content[end:])
    assert read_bag(path) == (payloads[:5] + payloads[6:-1], 0)
    assert "is damaged: at least 0 messages" in caplog.text


def test_io_error_is_not_skipped_as_damage(tmp_path, rng, monkeypatch):
    def raise_io_error(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    path = write_mcap(tmp_path / "a.mcap", to_messages(make_payloads(rng, 3000)))
    monkeypatch.setattr(mcap, "breakup_chunk", raise_io_error)
    with pytest.raises(InputError, match=os.strerror(errno.EIO)):
        read_bag(path)
