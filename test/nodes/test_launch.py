"""The launch files under `ros2 launch`, and the RViz configuration."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest
import yaml
from factories import DETECTOR_TOPIC, ROOT, make_cloud_messages, make_image_message
from graph_client import PERCEPTION_NODES, open_client

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Topic
from calib_perception.messages import cdr, topics

requires_ros2 = pytest.mark.skipif(not shutil.which("ros2"), reason="ros2 launch is not installed")


@contextmanager
def start_launch(file_name, arguments, node_names, input_topic, outputs=()):
    """Yield a client of the launched nodes, and require a clean shutdown on SIGINT."""
    command = ["ros2", "launch", "calib_perception", file_name, *arguments]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        with open_client(dict.fromkeys(node_names, process), outputs) as client:
            client.player.advertise(input_topic)
            client.player.wait_until_ready()
            yield client
    finally:
        os.killpg(process.pid, signal.SIGINT)
    assert process.wait(30) == 0


def write_params_file(directory, parameters_by_section):
    """Write a parameter file, and return the launch argument that selects it."""
    sections = {name: {"ros__parameters": values} for name, values in parameters_by_section.items()}
    (directory / "p.yaml").write_text(yaml.safe_dump(sections))
    return f"params_file:={directory / 'p.yaml'}"


def list_first_clip_topics(directory):
    return {topic.name for topic in Bag(min(directory.iterdir())).message_counts}


@requires_ros2
def test_perception_launch_applies_namespace_and_input_topic(ros_environment, scans, tmp_path):
    clips = tmp_path / "clips"
    parameters = {"directory": str(clips), "seconds_before": 60, "seconds_after": 0.5}
    params_file = write_params_file(tmp_path, {"/**/recorder": parameters})
    arguments = ["namespace:=front", "points:=/os/points", params_file]
    messages = make_cloud_messages(scans[4:7], "/os/points")
    topic = messages[0].topic
    with start_launch("perception.launch.py", arguments, PERCEPTION_NODES, topic) as client:
        for message in messages:
            client.player.publish("/os/points", message.data)
            client.player.spin(0.5)
        client.wait_until(lambda: any(clips.iterdir()))
    expected = {"/os/points", "/front/lidar/detections", "/front/corner_cases"}
    assert expected <= list_first_clip_topics(clips)


@requires_ros2
def test_calibrator_launch_calibrates_and_records(
    ros_environment, detector_bag, detector_map, tmp_path
):
    clips = tmp_path / "clips"
    parameters = {"directory": str(clips), "seconds_before": 60, "budget": 1}
    arguments = [
        "namespace:=front",
        f"detections:={DETECTOR_TOPIC}",
        f"calibration:={detector_map}",
    ]
    arguments += ["corner_cases:=true", write_params_file(tmp_path, {"/**": parameters})]
    nodes = "calibrator", "corner_case_monitor", "recorder"
    message = next(Bag(detector_bag).read_messages({DETECTOR_TOPIC}))
    output = Topic("/front/calibrated/detections", message.topic.type)
    with start_launch("calibrator.launch.py", arguments, nodes, message.topic, [output]) as client:
        client.publish_until_received(DETECTOR_TOPIC, message.data, output.name)
        client.wait_until(lambda: any(clips.iterdir()))
    calibrated = cdr.decode_message(client.received[output.name][0], output.type)
    assert calibrated.detections[0].results[0].pose.covariance[0] > 0
    expected = {DETECTOR_TOPIC, "/front/calibrated/objects", "/front/perception_settings"}
    assert expected <= list_first_clip_topics(clips)


@requires_ros2
@pytest.mark.parametrize("name", ["camera", "front"], ids=["by argument", "named in the file"])
def test_perception_launch_starts_camera(ros_environment, detr, portrait, tmp_path, name):
    sections = {
        "/**/recorder": {"directory": str(tmp_path), "topics": ["/gps"]},
        "/**/camera_detector": {"model": str(detr.directory), "score_threshold": 0.5},
    }
    if name == "front":
        sections["/**"] = {"sensors": {name: {"type": "camera", "topic": "/usb/raw"}}}
    arguments = [write_params_file(tmp_path, sections)]
    if name == "camera":
        arguments += ["points:=none", "image:=/usb/raw"]
    nodes = f"{name}_detector", "corner_case_monitor", "recorder"
    message = make_image_message(portrait, "/usb/raw")
    output = Topic(f"/{name}/detections", cdr.DETECTIONS_2D)
    with start_launch("perception.launch.py", arguments, nodes, message.topic, [output]) as client:
        client.player.publish("/usb/raw", message.data)
        client.wait_until(lambda: bool(client.received[output.name]), 60)
        (recorded,) = client.get_parameters("recorder", "topics")
        expected = {"/gps", "/usb/raw", "/usb/camera_info", f"{name}/objects"}
        assert expected < set(recorded.string_array_value)
        assert client.wait_for_status("corner_case_monitor").problem is None
    assert len(cdr.decode_message(client.received[output.name][0], output.type).detections) == 1


@requires_ros2
def test_killed_node_respawns_with_run_time_parameters(ros_environment, scans):
    output, (cloud,) = Topic.from_name(topics.OBJECTS), make_cloud_messages(scans[:1])
    node, arguments = "lidar_detector", ["corner_cases:=false"]
    with start_launch("perception.launch.py", arguments, [node], cloud.topic, [output]) as client:
        assert client.set_parameter(node, "score_threshold", 0.75).successful
        process_group = str(client.processes[node].pid)
        subprocess.run(["pkill", "-9", "-g", process_group, "-f", node], check=True)
        client.publish_until_received(topics.POINTS, cloud.data, output.name, 60)
        (threshold,) = client.get_parameters(node, "score_threshold")
        assert threshold.double_value == 0.75


@requires_ros2
def test_replay_launch_plays_whole_bag(ros_environment, drive_bag, tmp_path):
    arguments = [f"bag:={drive_bag}", f"clips:={tmp_path}", "rate:=0.5"]
    command = ["ros2", "launch", "calib_perception", "replay.launch.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "lidar: 12 played" in result.stdout
    assert "Traceback" not in result.stdout + result.stderr
    assert list_first_clip_topics(tmp_path)


def test_rviz_displays_points_and_markers():
    configuration = yaml.safe_load((ROOT / "config/perception.rviz").read_text())
    displays = configuration["Visualization Manager"]["Displays"]
    names = {display["Topic"]["Value"] for display in displays if "Topic" in display}
    assert names == {
        topics.to_relative_name(topics.POINTS),
        topics.to_relative_name(topics.MARKERS),
    }
