"""Writing and opening bags, and selecting their topics and frames."""

import shutil

import pytest
import yaml
from factories import SECOND_NS, make_car_box, make_detections, write_bag
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import StoragePlugin, Writer

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.writer import create_bag
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import encode_objects
from calib_perception.offline.inputs import Selection


def make_cloud_messages(topic_name, count=3):
    topic = Topic(topic_name, cdr.POINT_CLOUD)
    return [Message(topic, index * SECOND_NS, bytes([index])) for index in range(count)]


def get_times_s(messages):
    return [message.time_ns // SECOND_NS for message in messages]


def test_rosbags_decodes_written_bag_from_embedded_definitions(tmp_path):
    data = encode_objects(make_detections([make_car_box()]))
    path = write_bag(tmp_path / "bag", [Message(Topic.from_name(topics.OBJECTS), 5, data)])
    with AnyReader([path]) as reader:
        ((connection, time_ns, raw_data),) = reader.messages()
        assert reader.deserialize(raw_data, connection.msgtype).objects[0].class_id == "car"
    assert time_ns == 5
    metadata = yaml.safe_load((path / "metadata.yaml").read_text())["rosbag2_bagfile_information"]
    assert (metadata["version"], metadata["storage_identifier"]) == (8, "mcap")
    with (path / "bag.mcap").open("rb") as file:
        assert make_reader(file).get_header().profile == "ros2"


def test_interrupted_write_leaves_no_bag(tmp_path):
    def interrupt_write():
        with create_bag(tmp_path / "bag") as write_message:
            write_message(make_cloud_messages("/a")[0])
            assert not (tmp_path / "bag").exists()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_write()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("storage", StoragePlugin)
def test_bag_reads_directory_single_file_and_split_files(tmp_path, storage):
    split_bag = tmp_path / "odd ?#% name"
    split_bag.mkdir()
    for index in (2, 10):
        with Writer(tmp_path / f"b_{index}", version=9, storage_plugin=storage) as writer:
            connection = writer.add_connection(
                "/a", cdr.POINT_CLOUD, typestore=cdr.get_type_store()
            )
            writer.write(connection, index * SECOND_NS, b"cloud")
        file = shutil.copy(next((tmp_path / f"b_{index}").glob("b_*")), split_bag)
    assert get_times_s(Bag(tmp_path / "b_2").read_messages({"/a"})) == [2]
    assert get_times_s(Bag(split_bag / file).read_messages({"/a"})) == [10]
    assert get_times_s(Bag(split_bag).read_messages({"/a"})) == [2, 10]
    assert list(Bag(split_bag).message_counts.values()) == [2]
    assert not get_times_s(Bag(split_bag).read_messages({"/b"}))
    assert len(list(split_bag.iterdir())) == 2, "reading left files behind"


@pytest.mark.parametrize(
    ("corrupt_file", "expected_error"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:200]), "damaged or truncated"),
        (lambda file: file.write_bytes(b""), "damaged or truncated"),
        (lambda file: file.unlink(), "lists bag.mcap, which is missing"),
        (lambda file: [path.unlink() for path in file.parent.iterdir()], "is not a bag"),
        (lambda file: shutil.rmtree(file.parent), "does not exist"),
    ],
)
def test_unreadable_bag_error_names_the_cause(tmp_path, corrupt_file, expected_error):
    corrupt_file(write_bag(tmp_path / "bag", make_cloud_messages("/a")) / "bag.mcap")
    with pytest.raises(InputError, match=expected_error):
        Bag(tmp_path / "bag")


@pytest.mark.parametrize(
    ("type_name", "remedy"),
    [
        ("livox_ros_driver2/msg/CustomMsg", "xfer_format"),
        ("velodyne_msgs/msg/VelodyneScan", "decoder"),
    ],
)
def test_raw_lidar_packet_error_names_topic_and_remedy(command, tmp_path, type_name, remedy):
    bag = write_bag(tmp_path / "bag", [Message(Topic("/raw", type_name, "uint8 x"), 0, b"")])
    output = command("replay", bag, "-o", tmp_path / "out", status=2)
    assert f"/raw ({type_name}, 1 messages)" in output
    assert remedy in output


def test_lidar_topic_is_selected_by_type_and_ambiguity_lists_candidates(tmp_path):
    single_lidar = Bag(write_bag(tmp_path / "one", make_cloud_messages("/os/points")))
    dual_lidar = Bag(
        write_bag(tmp_path / "two", make_cloud_messages("/front") + make_cloud_messages("/rear"))
    )
    assert Selection().find_lidar_topic(single_lidar).name == "/os/points"
    assert Selection("rear").find_lidar_topic(dual_lidar).name == "/rear"
    with pytest.raises(InputError, match=r"several clouds: /front, /rear\. Choose with --lidar"):
        Selection().find_lidar_topic(dual_lidar)
    with pytest.raises(InputError, match=r"on /x\. It holds /os/points \(.*, 3 messages\)"):
        Selection("/x").find_lidar_topic(single_lidar)


def test_time_selection_keeps_its_frames_and_latched_messages(tmp_path):
    tf_static = Message(Topic("/tf_static", cdr.TRANSFORMS, latched=True), 0, b"")
    bag = Bag(write_bag(tmp_path / "bag", [tf_static, *make_cloud_messages("/a", 10)]))
    lidar_topic = Selection().find_lidar_topic(bag)
    selected = Selection(start_s=3, end_s=8, stride=2).read_messages(
        bag, [lidar_topic], ["/tf_static"]
    )
    assert get_times_s(selected) == [0, 3, 5, 7]
    with pytest.raises(InputError, match="no frame from 20"):
        list(Selection(start_s=20).read_messages(bag, [lidar_topic]))
