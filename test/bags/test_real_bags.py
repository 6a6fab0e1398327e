"""Real-world bags, checked against reference values from their vendors' tools."""

from zipfile import ZipFile

import numpy as np
import pytest
from factories import ROOT

from calib_perception.messages.sensor_data import decode_cloud, decode_image
from calib_perception.offline.inputs import Selection, open_input

ARCHIVE = ROOT.parent / "shared/data/bags/bags.zip"
pytestmark = pytest.mark.skipif(not ARCHIVE.exists(), reason="the real bags are not available")


@pytest.fixture(scope="module")
def bag_root(tmp_path_factory):
    ZipFile(ARCHIVE).extractall(directory := tmp_path_factory.mktemp("real"))
    return next(directory.rglob("zstd_db3")).parent


@pytest.mark.parametrize(
    ("name", "point_count", "centroid"),
    [
        ("ouster_os1_ros1_mcap", 131_072 - 85_356, (0.1327, 0.8375, 0.3621)),
        ("autoware_concat_ros1", 3122, (-6.6131, -6.4759, 1.9384)),
        ("swri_cloud_ros1", 124_914, (429.05, -1225.74, -4.29)),
        ("ros_numpy_mixed_ros1", 100, (0.4176, 0.5035, 0.5147)),
    ],
)
def test_cloud_matches_reference_count_and_centroid(bag_root, name, point_count, centroid):
    bag = open_input(bag_root / name)
    cloud = decode_cloud(next(bag.read_messages({Selection().find_lidar_topic(bag).name})).data)
    assert len(cloud.points) == point_count
    assert cloud.points.mean(axis=0, dtype=float) == pytest.approx(centroid, abs=0.005)


@pytest.mark.parametrize("suffix", ["", "/compressed"])
def test_image_matches_reference_mean_color(bag_root, suffix):
    (message,) = open_input(bag_root / "spot_cameras_ros1").read_messages(
        {f"/spot/camera/hand_color/image{suffix}"}
    )
    pixels = np.asarray(decode_image(message.data, message.topic.type).image)
    assert pixels.mean(axis=(0, 1)) == pytest.approx((122.8, 123.3, 119.2), abs=0.7)


@pytest.mark.parametrize(
    ("name", "message_count"),
    [
        ("nebula_vlp16_packets_db3", 4),
        ("zstd_db3", 6),
        ("rosbag2_own/talker_db3", 20),
        ("rosbag2_own/multiple_files_db3", 3177),
        ("rosbag2_own/empty_bag_db3", 0),
        ("rosbag2_own/bag_with_topics_and_service_events_mcap", 10),
    ],
)
def test_bag_without_sensor_is_fully_read_and_rejected_by_replay(
    bag_root, command, tmp_path, name, message_count
):
    bag = open_input(bag_root / name)
    assert (
        len(list(bag.read_messages({topic.name for topic in bag.message_counts}))) == message_count
    )
    output = command("replay", bag_root / name, "-o", tmp_path / "out", status=2)
    assert all(topic.name in output for topic in bag.message_counts)


@pytest.mark.parametrize(
    ("name", "status", "expected_text"),
    [
        ("ouster_os1_ros1_mcap", 0, "frames 2,"),
        ("autoware_concat_ros1", 0, "frames 4,"),
        ("swri_cloud_ros1", 2, "from the origin of the cloud's frame"),
        ("spot_cameras_ros1", 2, "several cameras"),
    ],
)
def test_replay_exit_status_and_output(bag_root, command, tmp_path, name, status, expected_text):
    assert expected_text in command(
        "replay", bag_root / name, "-o", tmp_path / "out", status=status
    )
