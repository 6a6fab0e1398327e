"""Reading bags that third-party libraries wrote, in every storage format."""

import sqlite3
import struct
import tracemalloc

import pytest
import yaml
import zstandard
from factories import HEADER, SECOND_NS, make_cloud_messages, make_tf_static_message
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1
from rosbags.rosbag2 import CompressionMode, StoragePlugin
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from third_party_bags import make_ros1_records, make_string_payloads, write_ros1_bag, write_rosbag2

from calib_perception.bags.reader import Bag
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.vision import BoxArray


def read_payloads(path, topic_name="/a"):
    return [message.data for message in Bag(path).read_messages({topic_name})]


def edit_metadata(bag, **changes):
    document = yaml.safe_load((bag / "metadata.yaml").read_text())
    document["rosbag2_bagfile_information"] |= changes
    (bag / "metadata.yaml").write_text(yaml.safe_dump(document))


@pytest.mark.parametrize("storage", StoragePlugin)
@pytest.mark.parametrize("mode", [CompressionMode.FILE, CompressionMode.MESSAGE])
def test_zstd_bag_is_read_with_and_without_metadata(tmp_path, storage, mode):
    bag = write_rosbag2(tmp_path / "bag", make_string_payloads(5), storage, mode)
    original_files = sorted(bag.iterdir())
    assert read_payloads(bag) == read_payloads(next(bag.glob("bag*"))) == make_string_payloads(5)
    assert sorted(bag.iterdir()) == original_files


def test_decompressed_copy_beside_zstd_file_is_ignored(tmp_path):
    bag = write_rosbag2(tmp_path / "bag", make_string_payloads(5), compression=CompressionMode.FILE)
    (bag / "metadata.yaml").unlink()
    (zstd_file,) = bag.iterdir()
    zstd_file.with_suffix("").write_bytes(zstandard.open(zstd_file).read()[:9000])
    assert read_payloads(bag) == make_string_payloads(5)


@pytest.mark.parametrize("version", range(4, 10))
def test_every_metadata_version_and_legacy_schema_is_read(tmp_path, version):
    bag = write_rosbag2(tmp_path / "bag", make_string_payloads(3))
    (file,) = bag.glob("*.db3")
    edit_metadata(bag, version=version, relative_file_paths=[f"bag/{file.name}"])
    with sqlite3.connect(file) as database:
        if version < 8:
            database.execute("DROP TABLE message_definitions")
            database.execute("ALTER TABLE topics DROP COLUMN type_description_hash")
    database.close()
    assert read_payloads(bag) == make_string_payloads(3)


def write_storage_files(directory):
    yield next(write_rosbag2(directory / "db3", make_string_payloads(60)).glob("*.db3"))
    yield next(write_rosbag2(directory / "long", make_string_payloads(20, 20_000)).glob("*.db3"))
    yield next(
        write_rosbag2(
            directory / "mcap", make_string_payloads(40, 200_000), StoragePlugin.MCAP
        ).glob("*.mcap")
    )
    yield write_ros1_bag(directory / "one.bag", make_ros1_records(make_string_payloads(60)))


def test_truncated_file_yields_complete_messages_and_warning(tmp_path, rng, caplog):
    for file in write_storage_files(tmp_path):
        expected, content = read_payloads(file), file.read_bytes()
        for size in rng.integers(0.5 * len(content), 0.95 * len(content), 8):
            caplog.clear()
            file.write_bytes(content[: size - size % 4096 * (size % 2)])
            actual = read_payloads(file)
            assert actual == expected[: len(actual)]
            assert len(actual) >= len(expected) * (size / len(content) - 0.2), file
            assert f"may be truncated; it has {len(actual)} messages" in caplog.text


def test_active_ros1_bag_with_unfinished_chunk_is_read(tmp_path):
    content = bytearray(
        write_ros1_bag(tmp_path / "a.bag", make_ros1_records(make_string_payloads(2))).read_bytes()
    )
    field_offset = content.index(b"index_pos=") + len(b"index_pos=")
    content[field_offset : field_offset + 8] = bytes(8)
    chunk_offset = 4096 + 13
    length_offset = chunk_offset + 4 + struct.unpack_from("<I", content, chunk_offset)[0]
    end = length_offset + 4 + struct.unpack_from("<I", content, length_offset)[0]
    content[length_offset : length_offset + 4] = bytes(4)
    (tmp_path / "b.bag.active").write_bytes(content[:end])
    assert read_payloads(tmp_path / "b.bag.active") == make_string_payloads(2)


def test_replay_reads_truncated_split_bag_with_empty_last_file(command, scans, tmp_path, caplog):
    clouds = make_cloud_messages(scans[:4])
    records = [(cloud.topic.name, cloud.topic.type, cloud.time_ns, cloud.data) for cloud in clouds]
    (tmp_path / "in").mkdir()
    content = write_ros1_bag(tmp_path / "complete.bag", records).read_bytes()
    (tmp_path / "in/part_0.bag").write_bytes(content[: len(content) * 7 // 8])
    (tmp_path / "in/part_1.bag").touch()
    assert "frames 3," in command("replay", tmp_path / "in", "-o", tmp_path / "out")
    assert "part_1.bag: it contains no complete message" in caplog.text


@pytest.mark.parametrize(
    ("corrupt_bag", "warning"),
    [
        (
            lambda bag: edit_metadata(bag, message_count=9),
            "contains 3 messages, but its metadata declares 9",
        ),
        (lambda bag: (bag / "metadata.yaml").write_text(""), "so every storage file in"),
        (lambda bag: (bag / "later.db3").touch(), "does not list later.db3"),
    ],
)
def test_metadata_mismatch_is_logged(tmp_path, caplog, corrupt_bag, warning):
    corrupt_bag(bag := write_rosbag2(tmp_path / "bag", make_string_payloads(3)))
    assert read_payloads(bag) == make_string_payloads(3)
    assert warning in caplog.text


@pytest.mark.parametrize("compression", [None, *rosbag1.Writer.CompressionFormat])
def test_overlapping_ros1_files_are_merged_by_time(tmp_path, compression):
    write_ros1_bag(
        tmp_path / "a.bag",
        make_ros1_records(make_string_payloads(10))
        + make_ros1_records(make_string_payloads(10), "/b", 2),
        compression,
    )
    write_ros1_bag(
        tmp_path / "c.bag", make_ros1_records(make_string_payloads(3), "/c", 4), compression
    )
    messages = list(Bag(tmp_path).read_messages({"/a", "/b", "/c"}))
    assert [message.time_ns // SECOND_NS for message in messages] == sorted(
        [*range(1, 21), 4, 6, 8]
    )
    assert [
        message.data for message in messages if message.topic.name == "/b"
    ] == make_string_payloads(10)


@pytest.mark.parametrize("use_chunking", [True, False])
def test_ros1_channels_in_mcap_are_read_among_other_encodings(tmp_path, scans, use_chunking):
    (cloud,) = make_cloud_messages(scans[:1])
    transform = make_tf_static_message(("a", "b", (1, 2, 3), (0, 0, 0, 1)))
    with (tmp_path / "a.mcap").open("wb") as file:
        (writer := McapWriter(file, use_chunking=use_chunking)).start()
        for name, ros1_type, message in (
            ("points", "sensor_msgs/PointCloud2", cloud),
            ("/tf_static", "tf/tfMessage", transform),
        ):
            schema_id = writer.register_schema(ros1_type, "ros1msg", b"")
            data = bytes(cdr.get_type_store().cdr_to_ros1(message.data, message.topic.type))
            writer.add_message(writer.register_channel(name, "ros1", schema_id), 1, data, 1)
        writer.add_message(writer.register_channel("/notes", "json", 0), 2, b"{}", 2)
        writer.finish()
    assert read_payloads(tmp_path / "a.mcap", "/points") == [cloud.data]
    assert read_payloads(tmp_path / "a.mcap", topics.STATIC_TRANSFORMS) == [transform.data]
    assert sum(Bag(tmp_path / "a.mcap").message_counts.values()) == 3


def test_ros1_detections_use_numeric_ids_as_class_names(tmp_path):
    typestore = get_typestore(Stores.ROS1_NOETIC)
    for name, fields in {
        "ObjectHypothesisWithPose": "int64 id\nfloat64 score\n"
        "geometry_msgs/PoseWithCovariance pose",
        "BoundingBox2D": "geometry_msgs/Pose2D center\nfloat64 size_x\nfloat64 size_y",
        "Detection2D": "Header header\nObjectHypothesisWithPose[] results\nBoundingBox2D bbox",
        "Detection2DArray": "Header header\nDetection2D[] detections",
    }.items():
        typestore.register(get_types_from_msg(fields, f"vision_msgs/msg/{name}"))
    header = struct.pack("<4I", 7, 1, 500_000_000, 5) + b"lidar"
    entry = (
        header + struct.pack("<Iqd", 1, 3, 0.75) + bytes(43 * 8) + struct.pack("<5d", 1, 2, 0, 3, 4)
    )
    with rosbag1.Writer(tmp_path / "a.bag") as writer:
        connection = writer.add_connection("/a", cdr.DETECTIONS_2D, typestore=typestore)
        writer.write(connection, SECOND_NS, header + struct.pack("<I", 1) + entry)
        writer.write(connection, SECOND_NS, header)
    valid, malformed = read_payloads(tmp_path / "a.bag")
    array = BoxArray.from_cdr(valid, cdr.DETECTIONS_2D)
    assert (array.header, array.class_ids, array.scores) == (HEADER, ["3"], [0.75])
    assert array.to_boxes().tolist() == [[1, 2, 3, 4]]
    with pytest.raises(InputError, match="not a whole"):
        BoxArray.from_cdr(malformed, cdr.DETECTIONS_2D)


def test_every_format_is_streamed_in_bounded_memory(tmp_path):
    payloads = make_string_payloads(200, 200_000)
    bags = [write_ros1_bag(tmp_path / "a.bag", make_ros1_records(payloads))]
    bags += [
        write_rosbag2(tmp_path / storage.name, payloads, storage, CompressionMode.FILE)
        for storage in StoragePlugin
    ]
    for bag in bags:
        tracemalloc.start()
        assert sum(1 for _ in Bag(bag).read_messages({"/a"})) == 200
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 15e6, bag
