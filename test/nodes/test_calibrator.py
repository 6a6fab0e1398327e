"""The calibrator node, in a separate process over DDS."""

from contextlib import contextmanager

import pytest
from factories import DETECTOR_TOPIC, project_to_image, read_payloads, write_detector_bag
from graph_client import start_graph, strip_padding

from calib_perception.bags.recording import Topic
from calib_perception.calibration.map_file import load_map
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import decode_objects
from calib_perception.settings.groups import CalibratorSettings, Settings
from calib_perception.settings.sensors import PlannedNode
from calib_perception.simulation.detector import simulate_detections

pytestmark = pytest.mark.usefixtures("ros_environment")
NODE = "calibrator"
INPUT_OPTIONS = "--detections", DETECTOR_TOPIC


def list_outputs(type_name):
    return [Topic(topics.CALIBRATED, type_name), Topic.from_name(topics.CALIBRATED_OBJECTS)]


@contextmanager
def start_calibrator(map_path, type_name=cdr.DETECTIONS):
    settings = Settings(calibrator=CalibratorSettings(calibration=str(map_path)))
    nodes, inputs = [PlannedNode(NODE, NODE)], [Topic(topics.UNCALIBRATED, type_name)]
    with start_graph(settings, nodes, list_outputs(type_name), inputs, reliable=False) as client:
        client.wait_until(lambda: client.get_diagnostic(NODE, "subscribers to objects") == 1)
        client.wait_for_status(NODE)
        yield client


def calibrate_frame(client, data):
    output_names = [topics.CALIBRATED, topics.CALIBRATED_OBJECTS]
    client.publish_and_wait(topics.UNCALIBRATED, data, output_names)
    return decode_objects(client.received[topics.CALIBRATED_OBJECTS][-1])


@pytest.fixture
def bag_and_map_2d(command, tmp_path):
    bag = write_detector_bag(tmp_path / "bag_2d", project_to_image(simulate_detections(50)))
    command("calibrate", bag, *INPUT_OPTIONS, "-o", tmp_path / "map_2d.json")
    return bag, tmp_path / "map_2d.json"


@pytest.mark.parametrize("type_name", [cdr.DETECTIONS, cdr.DETECTIONS_2D])
def test_live_outputs_equal_replay(
    command, detector_bag, detector_map, bag_and_map_2d, tmp_path, type_name
):
    bag, map_path = (detector_bag, detector_map) if type_name == cdr.DETECTIONS else bag_and_map_2d
    options = "--calibration", map_path, "--end", 1, "-o", tmp_path / "run"
    command("replay", bag, *INPUT_OPTIONS, *options)
    with start_calibrator(map_path, type_name) as client:
        for data in read_payloads(bag, DETECTOR_TOPIC)[:11]:
            calibrate_frame(client, data)
    for topic in list_outputs(type_name):
        actual = strip_padding(client.received[topic.name], topic.type)
        assert actual == read_payloads(tmp_path / "run/bag", topic.name)


def test_calibration_map_and_settings_change_at_run_time(
    command, detector_bag, detector_map, bag_and_map_2d, tmp_path
):
    platt_map = tmp_path / "platt.json"
    command("calibrate", detector_bag, *INPUT_OPTIONS, "--scores", "platt", "-o", platt_map)
    data = read_payloads(detector_bag, DETECTOR_TOPIC)[0]
    with start_calibrator(detector_map) as client:
        initial_keys = client.player.statuses[NODE].values.keys()
        assert calibrate_frame(client, data).map_id == load_map(detector_map).id
        assert client.set_parameter(NODE, "calibration", str(platt_map)).successful
        for name, value, expected_reason in [
            ("calibration", "/absent", "cannot read /absent"),
            ("calibration", bag_and_map_2d[1], "the map is for a vision_msgs/msg/Detection2DArray"),
            ("model", "v2", "not for v2"),
            ("class_map", "car", "FROM=TO"),
        ]:
            assert expected_reason in client.set_parameter(NODE, name, str(value)).reason
        assert calibrate_frame(client, data).map_id == load_map(platt_map).id

        assert client.set_parameter(NODE, "class_map", "car=auto").successful
        assert client.set_parameter(NODE, "score_threshold", 1).successful
        assert "auto" in calibrate_frame(client, data).classes
        published = cdr.decode_message(client.received[topics.CALIBRATED][-1], cdr.DETECTIONS)
        assert not published.detections

        invalid = cdr.decode_message(data, cdr.DETECTIONS)
        invalid.detections[0].results[0].hypothesis.score = 87.0
        client.player.publish(topics.UNCALIBRATED, cdr.encode_message(invalid))
        client.wait_until(lambda: client.get_diagnostic(NODE, "frames skipped as bad") == 1)
        assert client.get_diagnostic(NODE, "classes with no map of their own") == "auto"
        assert client.player.statuses[NODE].values.keys() == initial_keys


def test_missing_calibration_map_stops_node_with_remedy(capfd):
    with pytest.raises(InputError, match="status 2"), start_calibrator(""):
        pass
    assert "calibrate --detections" in capfd.readouterr().err
