"""One lidar and two cameras, with the nodes in separate processes over DDS."""

import pytest
import yaml
from factories import make_cloud_messages, make_image_message, read_payloads, write_bag
from graph_client import start_graph, strip_padding
from PIL import Image

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Topic
from calib_perception.messages import topics
from calib_perception.messages.objects import decode_corner_case
from calib_perception.playback.player import list_output_topics
from calib_perception.settings.groups import CameraSettings, Settings
from calib_perception.settings.parameter_files import apply_parameter_file
from calib_perception.settings.sensors import plan_nodes, resolve_sensors

pytestmark = pytest.mark.usefixtures("ros_environment")
SENSORS = {
    "roof": {"type": "lidar", "topic": "/os/points"},
    "front": {"type": "camera", "topic": "/cam0/raw"},
    "rear": {"type": "camera", "topic": "/cam1/raw", "calibration": "none"},
}


def test_each_sensor_has_separate_topics_whose_outputs_equal_replay(
    command, detr, portrait, scans, tmp_path
):
    common = {"sensors": SENSORS, "directory": str(tmp_path / "clips"), "entropy.enabled": False}
    sections = {
        "/**": {"ros__parameters": common | {"seconds_before": 100, "seconds_after": 0.2}},
        "camera_detector": {"ros__parameters": {"model": str(detr.directory)}},
    }
    (path := tmp_path / "p.yaml").write_text(yaml.safe_dump(sections))
    mirrored = portrait.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    messages = [
        *make_cloud_messages(scans[:1], "/os/points"),
        make_image_message(portrait, "/cam0/raw"),
        make_image_message(portrait, "/cam0/raw/compressed"),
        make_image_message(mirrored, "/cam1/raw/compressed"),
    ]
    bag = write_bag(tmp_path / "in", messages)
    command("replay", bag, "--params-file", path, "-o", tmp_path / "run")

    settings = apply_parameter_file(Settings(), path)
    sensors = resolve_sensors(settings, {})
    inputs, outputs = [message.topic for message in messages], list_output_topics(sensors)
    with start_graph(settings, plan_nodes(settings, sensors), outputs.values(), inputs) as client:
        player = client.player
        client.wait_until(lambda: "/raw" not in client.get_diagnostic("recorder", "not recording"))
        player.spin(1)
        for message in messages:
            player.publish(message.topic.name, message.data)
        client.wait_until(lambda: len(client.received) == len(outputs) - 1)
        client.wait_until(lambda: client.get_diagnostic("corner_case_monitor", "frames seen") == 3)
        player.call_trigger()
        client.wait_until(lambda: any((tmp_path / "clips").glob("[!.]*")))
        live_outputs = {name: list(received) for name, received in client.received.items()}

        def is_blind():
            return (player.statuses["front_detector"].problem or "").startswith("blind")

        assert client.set_parameter("front_detector", "score_threshold", 1).successful
        black = make_image_message(Image.new("RGB", portrait.size), "/cam0/raw")
        for _ in range(30):  # repeated, since the diagnostics report an input timeout after 2 s
            player.publish(black.topic.name, black.data)
            if player.spin(1, until=is_blind):
                break
        assert is_blind()

    (case,) = map(decode_corner_case, live_outputs.pop(topics.CORNER_CASES))
    is_calibrated = {name: bool(objects.map_id) for name, objects in case.objects.items()}
    assert is_calibrated == {"roof": True, "front": True, "rear": False}
    for name, received in live_outputs.items():
        expected = read_payloads(tmp_path / "run/bag", name)
        assert strip_padding(received, outputs[name].type) == expected, name
    front_x, rear_x = (case.objects[name].boxes[0, 0] for name in ("front", "rear"))
    assert front_x + rear_x == pytest.approx(portrait.width, abs=10)
    recorded = {topic.name for topic in Bag(next((tmp_path / "clips").iterdir())).message_counts}
    assert {"/os/points", "/cam0/raw", "/cam1/raw/compressed", "/rear/objects"} < recorded


def test_camera_accepts_compressed_topic_as_input(detr, portrait):
    settings = Settings(camera_detector=CameraSettings(model=str(detr.directory)))
    sensors = resolve_sensors(settings, {"camera": topics.COMPRESSED_IMAGE})
    message = make_image_message(portrait, topics.COMPRESSED_IMAGE)
    nodes, output = plan_nodes(settings, sensors)[:1], Topic.from_name(topics.CAMERA_OBJECTS)
    with start_graph(settings, nodes, [output], [message.topic]) as client:
        client.player.spin(1)
        client.publish_and_wait(message.topic.name, message.data, [output.name])
