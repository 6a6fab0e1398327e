"""The monitor node, in a separate process over DDS."""

import pytest
from factories import SECOND_NS, make_car_box, make_detections, make_detections_2d
from graph_client import start_graph

from calib_perception.bags.recording import TF_STATIC_TOPIC, Topic
from calib_perception.detections import Header
from calib_perception.geometry.cameras import BODY_TO_OPTICAL
from calib_perception.geometry.transforms import Transform
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import decode_corner_case, encode_objects
from calib_perception.messages.rig import encode_camera_info, encode_transform
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import PlannedNode, plan_nodes, resolve_sensors
from calib_perception.simulation.camera import SimulatedCamera

pytestmark = pytest.mark.usefixtures("ros_environment")
NODE = "corner_case_monitor"


def test_monitor_receives_camera_info_and_recorder_window(tmp_path):
    overrides = {f"{NODE}.min_severity": 0.1, "recorder.directory": str(tmp_path)}
    settings = replace_settings(Settings(), overrides)
    sensors = resolve_sensors(settings, {"lidar": "/os/points", "camera": "/usb/image_raw"})
    lidar, camera = Header(SECOND_NS, "lidar"), Header(SECOND_NS, "camera")
    rig = {
        TF_STATIC_TOPIC: encode_transform(lidar, "camera", Transform(BODY_TO_OPTICAL.T)),
        Topic("/usb/camera_info", cdr.CAMERA_INFO): encode_camera_info(
            camera, SimulatedCamera().intrinsics
        ),
    }
    frames = {
        Topic.from_name(topics.OBJECTS): encode_objects(
            make_detections([make_car_box(15)], header=lidar)
        ),
        Topic.from_name(topics.CAMERA_OBJECTS): encode_objects(
            make_detections_2d([], header=camera)
        ),
    }
    nodes, outputs = plan_nodes(settings, sensors)[2:], [Topic.from_name(topics.CORNER_CASES)]
    with start_graph(settings, nodes, outputs, rig | frames) as client:
        assert client.set_parameter("recorder", "seconds_before", 7).successful
        for messages in (rig, frames):
            for topic, data in messages.items():
                client.player.publish(topic.name, data)
            client.player.spin(0.5)
        client.wait_until(lambda: client.get_diagnostic(NODE, "frames flagged") == "1")
    (case,) = map(decode_corner_case, client.received[topics.CORNER_CASES])
    assert [reason.criterion for reason in case.reasons] == ["disagreement"]
    assert client.get_diagnostic(NODE, "seconds in clips") == "9.0"


def test_monitor_skips_malformed_message(capfd):
    topic, data = (
        Topic.from_name(topics.OBJECTS),
        encode_objects(make_detections([make_car_box(15)])),
    )
    with start_graph(Settings(), [PlannedNode(NODE, NODE)], inputs=[topic]) as client:
        client.player.spin(1)
        for payload in (data[: len(data) // 2], data):
            client.player.publish(topic.name, payload)
        client.wait_until(lambda: client.get_diagnostic(NODE, "frames seen") == 1)
    assert "skipped a message" in capfd.readouterr().err
