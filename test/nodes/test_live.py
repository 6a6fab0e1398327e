"""The lidar detector, monitor and recorder nodes, in separate processes over DDS."""

import json
import signal
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest
from factories import make_cloud_messages, make_tf_static_message, read_payloads, write_bag
from graph_client import PERCEPTION_NODES, open_client, strip_padding
from lifecycle_msgs.msg import State, Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import DescribeParameters

from calib_perception.bags.recording import Topic
from calib_perception.errors import InputError, RuntimeFailure
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import decode_settings
from calib_perception.messages.objects import decode_corner_case, decode_objects
from calib_perception.nodes.executables import PARAMETER_DIRECTORY_VARIABLE
from calib_perception.playback.player import list_output_topics
from calib_perception.playback.private_graph import spawn_nodes
from calib_perception.recorder.metadata import ClipMetadata
from calib_perception.runtime.selection import is_gpu_present
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import PlannedNode, resolve_sensors
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL

pytestmark = pytest.mark.usefixtures("ros_environment")
DETECTOR = "lidar_detector"
OUTPUTS = list_output_topics(resolve_sensors(Settings(), {"lidar": topics.POINTS}))


@pytest.fixture
def start_nodes(tmp_path):
    @contextmanager
    def open_graph(names=PERCEPTION_NODES, overrides=None, reliable=True, latched_messages=()):
        values = {"recorder.directory": str(tmp_path / "clips"), **(overrides or {})}
        nodes = [PlannedNode(name, name) for name in names]
        with (
            spawn_nodes(replace_settings(Settings(), values), nodes) as processes,
            open_client(processes, OUTPUTS.values()) as client,
        ):
            client.player.advertise(Topic.from_name(topics.POINTS), reliable)
            for message in latched_messages:
                client.player.advertise(message.topic)
                client.player.publish(message.topic.name, message.data)
            client.player.wait_until_ready()
            yield client

    return open_graph


@pytest.fixture
def cloud(scans):
    return make_cloud_messages(scans[:1])[0].data


def detect_objects(client, cloud):
    client.publish_and_wait(topics.POINTS, cloud, OUTPUTS.keys() - {topics.CORNER_CASES})
    return cdr.decode_message(client.received[topics.DETECTIONS][-1], cdr.DETECTIONS).detections


def request_transition(client, transition_id):
    request = ChangeState.Request(transition=Transition(id=transition_id))
    return client.player.call_service(ChangeState, f"/{DETECTOR}/change_state", request).success


def test_live_outputs_equal_replay(start_nodes, command, drive_bag, tmp_path):
    command("replay", drive_bag, "-o", tmp_path / "replayed")
    expected = {name: read_payloads(tmp_path / "replayed/bag", name) for name in OUTPUTS}
    with start_nodes() as client:
        for data in read_payloads(drive_bag, topics.POINTS):
            assert detect_objects(client, data)
        case_count = len(expected[topics.CORNER_CASES])
        client.wait_until(lambda: len(client.received[topics.CORNER_CASES]) == case_count > 0)
        client.wait_until(lambda: any((tmp_path / "clips").glob("[!.]*")))

    def hash_messages(messages, topic):
        return [sha256(data).hexdigest() for data in strip_padding(messages, topic.type)]

    for name, topic in OUTPUTS.items():
        actual = hash_messages(client.received[name], topic)
        assert actual == hash_messages(expected[name], topic), name


def test_detector_uses_previously_latched_extrinsics(start_nodes, command, scans, tmp_path):
    upside_down = make_tf_static_message(("base_link", "lidar", (1, 0, 1.73), (1, 0, 0, 0)))
    (cloud,) = make_cloud_messages([replace(scans[0], points=scans[0].points * [1, -1, -1, 1])])
    command("replay", write_bag(tmp_path / "in", [upside_down, cloud]), "-o", tmp_path / "replayed")
    (replayed,) = read_payloads(tmp_path / "replayed/bag", topics.DETECTIONS)
    with start_nodes([DETECTOR], latched_messages=[upside_down]) as client:
        actual = detect_objects(client, cloud.data)
        assert client.wait_for_status(DETECTOR).values["mounting"] == "known in base_link"
    expected = cdr.decode_message(replayed, cdr.DETECTIONS).detections
    assert len(actual) > 10
    assert [detection.bbox for detection in actual] == [detection.bbox for detection in expected]


def test_parameters_have_descriptors_and_apply_at_run_time(start_nodes, cloud):
    with start_nodes() as client:
        assert detect_objects(client, cloud)
        assert client.set_parameter(DETECTOR, "score_threshold", 1).successful
        assert not detect_objects(client, cloud)
        assert not client.set_parameter(DETECTOR, "score_threshold", -0.5).successful
        assert "from 0 to 1" in client.set_parameter(DETECTOR, "score_threshold", "high").reason
        assert "only at start" in client.set_parameter(DETECTOR, "runtime", "cpu").reason
        assert not detect_objects(client, cloud)
        assert client.set_parameter(DETECTOR, "class_thresholds", "car=0.3").successful
        assert "names cra" in client.set_parameter(DETECTOR, "class_thresholds", "cra=1").reason
        assert not client.set_parameter(DETECTOR, "no_such_name", 1).successful
        results = [detection.results[0] for detection in detect_objects(client, cloud)]
        assert {result.hypothesis.class_id for result in results} == {"car"}

        assert not client.received[topics.CORNER_CASES]
        for name, value in {"entropy.threshold": 0.0, "budget": 1}.items():
            assert client.set_parameter("corner_case_monitor", name, value).successful
        detect_objects(client, cloud)
        client.wait_until(lambda: bool(client.received[topics.CORNER_CASES]))

        request = DescribeParameters.Request(names=["seconds_before"])
        service_name = "/recorder/describe_parameters"
        response = client.player.call_service(DescribeParameters, service_name, request)
        assert response.descriptors[0].description == "Time recorded before a flag."
        assert response.descriptors[0].floating_point_range[0].to_value == 600


def test_detector_reloads_calibration_map_and_rejects_invalid_one(start_nodes, cloud, tmp_path):
    document = json.loads((SHIPPED_LIDAR_MODEL / "calibration.json").read_text())
    (tmp_path / "other.json").write_text(json.dumps(document | {"model_id": "another"}))
    with start_nodes([DETECTOR]) as client:

        def receive_objects():
            detect_objects(client, cloud)
            return decode_objects(client.received[topics.OBJECTS][-1])

        default = receive_objects()
        assert client.set_parameter(DETECTOR, "calibration", "none").successful
        rejection = client.set_parameter(DETECTOR, "calibration", str(tmp_path / "other.json"))
        raw = receive_objects()
        assert client.set_parameter(DETECTOR, "calibration", "").successful
        assert client.set_parameter(DETECTOR, "interval_level", 0.5).successful
        narrow = receive_objects()
    assert "is for model another" in rejection.reason
    assert (raw.map_id, narrow.map_id) == (None, default.map_id)
    assert np.array_equal(raw.scores, raw.raw_scores)
    assert np.all(np.diff(narrow.intervals) < np.diff(default.intervals))


def test_detector_reports_malformed_and_empty_best_effort_clouds(start_nodes, scans, cloud):
    malformed = cdr.encode_message(
        replace(cdr.decode_message(cloud, cdr.POINT_CLOUD), width=777_777)
    )
    (empty,) = make_cloud_messages([replace(scans[0], points=scans[0].points[:0])])
    with start_nodes([DETECTOR], reliable=False) as client:
        initial = client.wait_for_status(DETECTOR)
        client.player.publish(topics.POINTS, malformed)
        client.wait_for_problem(DETECTOR, "1 x 777777 points")
        assert detect_objects(client, cloud)
        assert not detect_objects(client, empty.data)
        status = client.wait_for_status(DETECTOR)
    assert "no cloud arrives" in initial.problem
    assert initial.values["variance by the tracks, over ours"] == "too few tracks"
    assert initial.values.keys() <= status.values.keys()
    assert status.problem.startswith("blind")
    assert (status.values["frames processed"], status.values["frames skipped as bad"]) == (2, 1)
    assert status.values["runtime"].startswith(("cpu", "tensorrt"))


def test_managed_lifecycle_transitions(start_nodes, cloud):
    with start_nodes([DETECTOR], {"lidar_detector.autostart": False}) as client:
        state = client.player.call_service(GetState, f"/{DETECTOR}/get_state", GetState.Request())
        assert state.current_state.id == State.PRIMARY_STATE_UNCONFIGURED
        assert client.set_parameter(DETECTOR, "model", "/absent").successful
        assert not request_transition(client, Transition.TRANSITION_CONFIGURE)
        assert "/absent" in client.wait_for_status(DETECTOR).problem
        assert client.set_parameter(DETECTOR, "model", "").successful
        for _ in range(2):
            assert request_transition(client, Transition.TRANSITION_CONFIGURE)
            assert request_transition(client, Transition.TRANSITION_ACTIVATE)
            assert not request_transition(client, Transition.TRANSITION_CONFIGURE)
            client.player.spin(1)
            assert "points" not in client.wait_for_status(DETECTOR).values
            assert detect_objects(client, cloud)
            assert request_transition(client, Transition.TRANSITION_DEACTIVATE)
            client.player.publish(topics.POINTS, cloud)
            assert client.wait_for_status(DETECTOR).problem == "not active"
            assert request_transition(client, Transition.TRANSITION_CLEANUP)
    assert len(client.received[topics.DETECTIONS]) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_closes_manually_triggered_clip(start_nodes, cloud, tmp_path, signal_number):
    overrides = {
        "corner_case_monitor.entropy.enabled": False,
        "recorder.seconds_before": 60,
        "recorder.seconds_after": 60,
        "recorder.topics": ["lidar/points", "/route"],
    }
    route = cdr.encode_message(cdr.get_message_class("std_msgs/String")("A to B!"))
    with start_nodes(overrides=overrides) as client:
        client.player.advertise(Topic("/route", "std_msgs/msg/String", latched=True))
        client.player.publish("/route", route)
        client.wait_until(lambda: not client.get_diagnostic("recorder", "not recording"))
        detect_objects(client, cloud)
        assert client.player.call_trigger().success
        client.wait_until(lambda: any((tmp_path / "clips").iterdir()))
        client.player.spin(0.5)
        for process in client.processes.values():
            process.send_signal(signal_number)
            process.send_signal(signal_number)
        assert [process.wait(30) for process in client.processes.values()] == [0, 0, 0]

    (clip,) = (tmp_path / "clips").iterdir()
    (case,) = map(decode_corner_case, read_payloads(clip, topics.CORNER_CASES))
    assert case.reasons[0].criterion == "manual"
    assert len(read_payloads(clip, topics.POINTS)) == 1
    assert read_payloads(clip, "/route") == [route]
    assert "recording ended in the window" in ClipMetadata.load(clip).gaps
    settings_by_node = dict(map(decode_settings, read_payloads(clip, topics.SETTINGS)))
    assert settings_by_node.keys() == {*PERCEPTION_NODES}
    assert settings_by_node["recorder"]["seconds_after"] == 60


def test_clip_without_frames_is_incomplete_and_exceeded_quota_is_error(start_nodes, tmp_path):
    overrides = {
        "recorder.seconds_before": 0.2,
        "recorder.seconds_after": 0.2,
        "recorder.quota": 0.001,
    }
    with start_nodes(["corner_case_monitor", "recorder"], overrides) as client:
        statuses = client.player.statuses
        client.wait_until(lambda: statuses["recorder"].problem is None)
        assert client.player.call_trigger().success
        client.wait_until(lambda: statuses["recorder"].is_error)
        assert client.set_parameter("recorder", "quota", 100.0).successful
        client.wait_until(lambda: statuses["recorder"].problem is None)
    (clip,) = (tmp_path / "clips").iterdir()
    metadata = ClipMetadata.load(clip)
    assert metadata.ending == "cut_short"
    assert metadata.gaps == ("/lidar/points has no frame for 0.40 s",)


def test_missing_model_stops_node_without_traceback(start_nodes, capfd):
    overrides = {"lidar_detector.model": "/absent"}
    with pytest.raises(InputError, match="status 2"), start_nodes([DETECTOR], overrides):
        pass
    stderr = capfd.readouterr().err
    assert "/absent/manifest.json" in stderr
    assert "Traceback" not in stderr


def test_parameters_set_at_run_time_survive_respawn(start_nodes, cloud, tmp_path, monkeypatch):
    monkeypatch.setenv(PARAMETER_DIRECTORY_VARIABLE, str(tmp_path / "parameters"))
    overrides = {"lidar_detector.score_threshold": 0.1}
    with start_nodes([DETECTOR], overrides) as client:
        initial_count = len(detect_objects(client, cloud))
        assert client.set_parameter(DETECTOR, "score_threshold", 0.9).successful
        assert client.set_parameter(DETECTOR, "use_sim_time", True).successful
        assert not client.set_parameter(DETECTOR, "calibration", "/absent.json").successful
        expected_count = len(detect_objects(client, cloud))
        client.processes[DETECTOR].kill()
    with start_nodes([DETECTOR], overrides) as client:
        assert len(detect_objects(client, cloud)) == expected_count < initial_count
        threshold, use_sim_time = client.get_parameters(DETECTOR, "score_threshold", "use_sim_time")
        assert (threshold.double_value, use_sim_time.bool_value) == (0.9, True)


@pytest.mark.skipif(is_gpu_present(), reason="there is a GPU")
def test_unavailable_runtime_stops_node(start_nodes):
    overrides = {"lidar_detector.runtime": "tensorrt"}
    with pytest.raises(RuntimeFailure, match="status 1"), start_nodes([DETECTOR], overrides):
        pass
