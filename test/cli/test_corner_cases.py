"""`tune`, the contents of clips, and the evaluation of corner case criteria."""

import json

import pytest
import yaml
from factories import (
    DETECTOR_TOPIC,
    SECOND_NS,
    make_car_box,
    make_detections,
    make_detections_2d,
    make_labels,
    read_payloads,
    write_bag,
)

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import TF_STATIC_TOPIC, Message, Topic
from calib_perception.calibration.map_file import load_map
from calib_perception.cli.main import main
from calib_perception.detections import Header
from calib_perception.geometry.cameras import BODY_TO_OPTICAL
from calib_perception.geometry.transforms import Transform
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import decode_objects, encode_objects
from calib_perception.messages.rig import encode_camera_info, encode_transform
from calib_perception.messages.vision import encode_labels
from calib_perception.recorder.store import list_finished_clips
from calib_perception.simulation.camera import SimulatedCamera


@pytest.fixture
def external_input(detector_bag, detector_map):
    return detector_bag, "--detections", DETECTOR_TOPIC, "--calibration", detector_map


def test_tuned_parameters_meet_budget_for_external_detector(command, external_input, tmp_path):
    window = "-p", "recorder.seconds_before:=0.6", "-p", "recorder.seconds_after:=0.4"
    output = command("tune", *external_input, "--budget", "10%", *window, "-o", tmp_path / "p.yaml")
    assert "60 s, in 600 frames" in output
    section = yaml.safe_load((tmp_path / "p.yaml").read_text())["/**/corner_case_monitor"]
    assert section["ros__parameters"]["budget"] == 0.1
    assert 0.5 < section["ros__parameters"]["min_severity"] < 1
    assert "<svg" in (tmp_path / "p_plot.html").read_text()

    command(
        "replay", *external_input[:3], "--params-file", tmp_path / "p.yaml", "-o", tmp_path / "out"
    )
    clips = list_finished_clips(tmp_path / "out/clips")
    assert 20 < sum(len(read_payloads(clip, DETECTOR_TOPIC)) - 1 for clip in clips) <= 60
    output += command(
        "tune", tmp_path / "out", "--budget", "0.1", *window, "-o", tmp_path / "q.yaml"
    )
    original, retuned = (line for line in output.splitlines() if "min_severity" in line)
    assert retuned == original, "recorded objects must give the same min_severity"


def test_tune_accepts_sensor_without_frames_in_the_time_window(command, tmp_path):
    def create_message(topic, create_detections, frame_index):
        header = Header(frame_index * SECOND_NS // 10, "sensor")
        data = encode_objects(create_detections([], header=header))
        return Message(Topic.from_name(topic), header.stamp_ns, data)

    messages = [create_message(topics.CAMERA_OBJECTS, make_detections_2d, 1)]
    messages += [create_message(topics.OBJECTS, make_detections, i) for i in range(2, 100)]
    bag = write_bag(tmp_path / "bag", messages)
    window = "-p", "recorder.seconds_before:=0.5", "-p", "recorder.seconds_after:=0.5"
    output = command("tune", bag, "--start", "1", "--budget", "50%", *window, "-o", tmp_path / "p")
    assert "in 89 frames" in output


def test_tune_rejects_bag_whose_recorded_objects_are_all_malformed(command, tmp_path):
    bag = write_bag(tmp_path / "bag", [Message(Topic.from_name(topics.OBJECTS), 1, b"????")])
    output = command("tune", bag, "-o", tmp_path / "p.yaml", status=2)
    assert "has no valid frame of recorded objects" in output


def test_tune_rejects_budget_shorter_than_one_clip(command, external_input, tmp_path):
    output = command("tune", *external_input, "--budget", "2%", "-o", tmp_path / "p.yaml", status=2)
    assert "2% of the 59.9 s of continuous driving is less than one clip" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("budget", ["2", "1", "0", "101%", "nan", "some"])
def test_tune_rejects_invalid_budget(budget, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "bag", "--budget", budget])
    assert "--budget" in capsys.readouterr().err


def test_clip_contains_calibration_map_and_parameters(command, drive_bag, tmp_path):
    threshold = "-p", "lidar_detector.score_threshold:=0.4"
    rate_limit = "-p", "recorder.rate_limits:=lidar/points=2"
    command("replay", drive_bag, "-o", tmp_path / "out", *threshold, *rate_limit)
    (clip,) = list_finished_clips(tmp_path / "out/clips")
    texts = (
        cdr.decode_message(data, cdr.STRING).data for data in read_payloads(clip, topics.SETTINGS)
    )
    metadata = {document["node"]: document for document in map(json.loads, texts)}
    assert metadata.keys() == {"lidar_detector", "corner_case_monitor", "recorder"}
    detector, objects = (
        metadata["lidar_detector"],
        decode_objects(read_payloads(clip, topics.OBJECTS)[0]),
    )
    assert (detector["model"], detector["parameters"]["score_threshold"]) == (objects.model_id, 0.4)
    (tmp_path / "map.json").write_text(json.dumps(detector["calibration"]))
    assert load_map(tmp_path / "map.json").id == objects.map_id
    assert (len(read_payloads(clip, topics.POINTS)), len(read_payloads(clip, topics.OBJECTS))) == (
        3,
        12,
    )


def test_rate_limit_on_unrecorded_topic_is_rejected(command, drive_bag, tmp_path):
    misspelt = "-p", "recorder.rate_limits:=lidar/point=2"
    output = command("replay", drive_bag, "-o", tmp_path / "out", *misspelt, status=2)
    assert "names /lidar/point," in output


def test_evaluate_ranks_predictive_criterion_highest(command, tmp_path):
    """In every tenth frame the lidar misses a car that the camera detects."""
    extrinsics = encode_transform(Header(0, "lidar"), "camera", Transform(BODY_TO_OPTICAL.T))
    info = encode_camera_info(Header(0, "camera"), SimulatedCamera().intrinsics)
    messages = [
        Message(TF_STATIC_TOPIC, 0, extrinsics),
        Message(Topic.from_name(topics.CAMERA_INFO), 0, info),
    ]
    for frame in range(100):
        lidar, camera = (Header((frame + 1) * SECOND_NS, name) for name in ("lidar", "camera"))
        boxes = [make_car_box(-9), make_car_box(15)] if frame % 10 else [make_car_box(-9)]
        lidar_objects = make_detections(boxes, [0.99] * len(boxes), header=lidar)
        camera_objects = make_detections_2d([[312, 122, 50, 44]], header=camera)
        for name, data in {
            topics.OBJECTS: encode_objects(lidar_objects),
            topics.CAMERA_OBJECTS: encode_objects(camera_objects),
            topics.LIDAR_LABELS: encode_labels(
                make_labels([make_car_box(-9), make_car_box(15)], header=lidar)
            ),
        }.items():
            messages.append(Message(Topic.from_name(name), lidar.stamp_ns, data))
    output = command("evaluate", write_bag(tmp_path / "in", messages), "-o", tmp_path / "out")
    assert "10 misses, 0 false alarms, 0 bad boxes" in output
    section = json.loads((tmp_path / "out/metrics.json").read_text())["corner_cases"]
    recall = {name: row["caught_at_10"]["value"] for name, row in section["rankings"].items()}
    assert [recall[name] for name in ("disagreement", "severity", "severity_refitted")] == [1, 1, 1]
    assert [recall[name] for name in ("entropy", "most_detections", "score_variance")] == [0, 0, 0]
    assert recall["random"] == pytest.approx(0.1)
    assert "class_spread" not in recall
    assert section["refitted_weights"]["disagreement"] > 0.5
    assert "Errors caught" in (tmp_path / "out/report.html").read_text()


def test_truncated_bag_is_replayed_up_to_truncation(command, drive_bag, tmp_path, caplog):
    data = (drive_bag / "drive.mcap").read_bytes()
    (tmp_path / "cut.mcap").write_bytes(data[: len(data) * 7 // 24])
    assert "frames 3," in command("replay", tmp_path / "cut.mcap", "-o", tmp_path / "out")
    assert "may be truncated" in caplog.text
    assert topics.OBJECTS in {topic.name for topic in Bag(tmp_path / "out/bag").message_counts}
