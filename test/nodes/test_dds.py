"""DDS profile selection."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
from factories import ROOT, make_cloud_messages

from calib_perception.doctor.checks import OK, WARN, check_buffers
from calib_perception.nodes.dds import select_dds_profile
from calib_perception.playback.private_graph import isolate_ros_graph, spawn_nodes
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import PlannedNode

V2_VARIABLE, V3_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"
LOCALHOST = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}
LOCALHOST_ONLY = {"ROS_LOCALHOST_ONLY": "1"}
CYCLONE = {"RMW_IMPLEMENTATION": "rmw_cyclonedds_cpp"}


@pytest.mark.parametrize(
    ("distribution", "environment", "expected"),
    [
        ("", {}, {V2_VARIABLE: "fastdds.xml"}),
        ("humble", {"ROS_LOCALHOST_ONLY": "0"}, {V2_VARIABLE: "fastdds.xml"}),
        ("jazzy", {}, {V2_VARIABLE: "fastdds.xml"}),
        ("kilted", {}, {V3_VARIABLE: "fastdds.xml"}),
        ("rolling", {}, {V3_VARIABLE: "fastdds.xml"}),
        ("humble", LOCALHOST_ONLY, {V2_VARIABLE: "fastdds_localhost.xml"}),
        ("jazzy", LOCALHOST_ONLY, {V2_VARIABLE: "fastdds_localhost.xml"}),
        ("jazzy", LOCALHOST, {V2_VARIABLE: "fastdds_localhost.xml"}),
        ("lyrical", LOCALHOST, {V3_VARIABLE: "fastdds_localhost.xml"}),
        (
            "jazzy",
            {"ROS_AUTOMATIC_DISCOVERY_RANGE": "subnet"},
            {V2_VARIABLE: "fastdds_localhost.xml"},
        ),
        # These distributions ignore the variable, so their sensors may be on other hosts.
        ("humble", LOCALHOST, {V2_VARIABLE: "fastdds.xml"}),
        ("kilted", LOCALHOST_ONLY, {V3_VARIABLE: "fastdds.xml"}),
        ("jazzy", LOCALHOST | {"ROS_STATIC_PEERS": "lidar-host"}, {}),
        ("jazzy", {"ROS_AUTOMATIC_DISCOVERY_RANGE": "OFF"}, {}),
        ("kilted", {V2_VARIABLE: "user.xml"}, {}),
        ("kilted", {V3_VARIABLE: "user.xml"}, {}),
        ("jazzy", {"FASTDDS_BUILTIN_TRANSPORTS": "LARGE_DATA"}, {}),
        ("jazzy", CYCLONE, {"CYCLONEDDS_URI": "cyclonedds.xml"}),
        ("jazzy", CYCLONE | {"CYCLONEDDS_URI": "user.xml"}, {}),
        ("jazzy", {"RMW_IMPLEMENTATION": "rmw_zenoh_cpp"}, {}),
    ],
)
def test_profile_depends_on_distribution_and_preserves_user_configuration(
    distribution, environment, expected
):
    profile = select_dds_profile(environment | {"ROS_DISTRO": distribution})
    assert {variable: Path(path).name for variable, path in profile.items()} == expected


@pytest.mark.parametrize(
    ("environment", "verdict", "fix"),
    [
        ({"ROS_DISTRO": "kilted"}, WARN, f"export {V3_VARIABLE}="),
        ({"ROS_DISTRO": "jazzy", V3_VARIABLE: "user.xml"}, WARN, f"set {V2_VARIABLE}"),
        ({"ROS_DISTRO": "kilted", V3_VARIABLE: "user.xml"}, OK, ""),
        (LOCALHOST | {"ROS_STATIC_PEERS": "lidar-host"}, WARN, f"export {V2_VARIABLE}="),
        (LOCALHOST, OK, ""),
    ],
)
def test_doctor_warns_if_no_profile_takes_effect(environment, verdict, fix):
    finding = next(check_buffers(environment, 2_000_000))
    assert finding.verdict == verdict
    assert fix in finding.fix


@pytest.mark.parametrize("name", ["fastdds_loopback.xml", "fastdds_localhost.xml"])
def test_loopback_profile_has_only_loopback_addresses(name):
    profile = ElementTree.parse(ROOT / "config" / name)
    assert profile.find(".//{*}interfaceWhiteList/{*}address") is not None
    assert {address.text for address in profile.iterfind(".//{*}address")} == {"127.0.0.1"}


def test_demo_overrides_remote_discovery_variables():
    remote_variables = dict.fromkeys(
        ["ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "ROS2_EASY_MODE"], "host"
    )
    with patch.dict(
        os.environ, remote_variables | dict.fromkeys([V2_VARIABLE, V3_VARIABLE], "vehicle.xml")
    ):
        isolate_ros_graph()
        assert remote_variables.keys().isdisjoint(os.environ)
        assert {Path(os.environ[name]).name for name in (V2_VARIABLE, V3_VARIABLE)} == {
            "fastdds_loopback.xml"
        }
        assert os.environ["SKIP_DEFAULT_XML_FILE"] == "1"


UNCONFIGURED_DRIVER = """
import sys, time, rclpy
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import PointCloud2
from vision_msgs.msg import Detection3DArray

def spin_until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        rclpy.spin_once(node, timeout_sec=0.05)
    return condition()

def publish_and_wait(timeout_s):
    received.clear()
    publisher.publish(cloud)
    return spin_until(lambda: bool(received), timeout_s)

rclpy.init()
node, received, cloud = rclpy.create_node("driver"), [], sys.stdin.buffer.read()
publisher = node.create_publisher(PointCloud2, "lidar/points", qos_profile_sensor_data)
node.create_subscription(Detection3DArray, "lidar/detections", received.append, 10, raw=True)
assert any(publish_and_wait(1) for _ in range(60))
spin_until(lambda: False, 1)
print(all(publish_and_wait(5) for _ in range(20)))
"""


def test_localhost_discovery_loses_no_best_effort_cloud(ros_environment, scans):
    (cloud,) = make_cloud_messages(scans[:1])
    if int(Path("/proc/sys/net/core/rmem_max").read_text()) < len(cloud.data):
        pytest.skip("net.core.rmem_max is smaller than one cloud")
    assert len(cloud.data) > 2 * 512 * 1024, "it must overflow the default shared-memory segment"
    del os.environ[V2_VARIABLE], os.environ[V3_VARIABLE]
    os.environ.update(LOCALHOST | LOCALHOST_ONLY)
    with spawn_nodes(Settings(), [PlannedNode("lidar_detector", "lidar_detector")]):
        command = [sys.executable, "-c", UNCONFIGURED_DRIVER]
        assert subprocess.check_output(command, input=cloud.data).strip() == b"True"
