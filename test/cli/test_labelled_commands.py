"""`evaluate` and `calibrate` on labelled bags, with the built-in detector."""

import json
import re
from dataclasses import replace

import pytest
from factories import (
    DETECTOR_TOPIC,
    SECOND_NS,
    make_car_box,
    make_cloud_messages,
    make_detections,
    make_tf_static_message,
    write_bag,
    write_detector_bag,
)

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Topic
from calib_perception.datasets.frames import ScanRecording
from calib_perception.detections import Header
from calib_perception.messages import topics
from calib_perception.messages.objects import encode_objects
from calib_perception.messages.vision import encode_labels
from calib_perception.offline.labels import skip_repeated_stamps
from calib_perception.simulation.detector import simulate_detections


def load_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_recorded_objects_and_rerun_give_equal_metrics(command, drive_bag, tmp_path):
    command("replay", drive_bag, "-o", tmp_path / "run")
    command("evaluate", tmp_path / "run/bag", "-o", tmp_path / "recorded")
    command("evaluate", drive_bag, "-o", tmp_path / "fresh")
    recorded, fresh = (
        load_metrics(tmp_path / name)["classes"]["car"] for name in ("recorded", "fresh")
    )
    comparable_keys = recorded.keys() - {"brier"}  # Brier also counts unpublished detections
    assert {key: recorded[key]["value"] for key in comparable_keys} == pytest.approx(
        {key: fresh[key]["value"] for key in comparable_keys}
    )
    assert fresh["bev_ap_0.5"]["value"] > 60
    assert f"{fresh['bev_ap_0.5']['value']:.1f}" in (tmp_path / "fresh/report.html").read_text()

    command("evaluate", tmp_path / "run/bag", "-o", tmp_path / "raw", "--calibration", "none")
    assert load_metrics(tmp_path / "raw")["map"] == "none"
    raw = [
        load_metrics(tmp_path / run)["raw"]["targets"]["car"]["x"]["bias"]
        for run in ("raw", "fresh")
    ]
    assert raw[0]["value"] == pytest.approx(raw[1]["value"], abs=0.005)


def test_inverted_lidar_gives_same_metrics_as_upright(command, scans, tmp_path):
    def invert_scan(scan):
        labels = replace(scan.truth, boxes=scan.truth.boxes * [1, -1, -1, 1, 1, 1, -1])
        return replace(scan, points=scan.points * [1, -1, -1, 1], truth=labels)

    def evaluate_scans(name, frames, quaternion):
        extrinsics = make_tf_static_message(("base_link", "lidar", (0, 0, 1.73), quaternion))
        messages = ScanRecording(name, frames, 3).read_messages(
            {topics.POINTS, topics.LIDAR_LABELS}
        )
        bag = write_bag(tmp_path / name, [extrinsics, *messages])
        command("evaluate", bag, "-o", tmp_path / f"{name}_out")
        cars = load_metrics(tmp_path / f"{name}_out")["classes"]["car"]
        return [cars[key]["value"] for key in ("bev_ap_0.7", "3d_ap_0.7", "ellipse_90_coverage")]

    upright = evaluate_scans("upright", scans[:3], (0, 0, 0, 1))
    assert upright[1] > 20
    inverted = evaluate_scans("inverted", list(map(invert_scan, scans[:3])), (1, 0, 0, 0))
    assert inverted == pytest.approx(upright)


def test_fitted_map_is_applied_and_gives_nominal_coverage(command, drive_bag, tmp_path):
    output = command("calibrate", drive_bag, "-o", tmp_path / "map.json")
    command("evaluate", drive_bag, "-o", tmp_path / "out", "--calibration", tmp_path / "map.json")
    result = load_metrics(tmp_path / "out")
    assert f"map {result['map']}" in output
    assert result["classes"]["car"]["ellipse_90_coverage"]["value"] == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ([], "has no labels on /ground_truth/lidar"),
        ([Header(5, "lidar")], "none of the 1 frames .* the nearest are 0.999999995 s apart"),
        ([Header(10**9, "base_link")], "the labels are in the frame 'base_link'"),
        ([Header(10**9, "lidar")] * 2, "twice"),
    ],
)
def test_labels_that_mismatch_point_clouds_are_rejected(command, scans, tmp_path, headers, cause):
    encoded_labels = [
        encode_labels(replace(scan.truth, header=header))
        for scan, header in zip(scans, headers, strict=False)
    ]
    messages = [Message(Topic.from_name(topics.LIDAR_LABELS), 0, data) for data in encoded_labels]
    bag = write_bag(tmp_path / "in", messages + make_cloud_messages(scans[:1]))
    assert re.search(cause, command("evaluate", bag, "-o", tmp_path / "out", status=2))


def test_named_model_replaces_recorded_objects_or_is_rejected(
    command, scans, model, tmp_path, caplog
):
    recording = ScanRecording("drive", scans[:2], label_count=2)
    messages = list(recording.read_messages({topics.POINTS, topics.LIDAR_LABELS}))
    objects = [
        Message(Topic.from_name(topics.OBJECTS), scan.header.stamp_ns, encode_objects(recorded))
        for scan in scans[:2]
        for recorded in [
            make_detections([make_car_box(10)], header=scan.header, model_id="recorded")
        ]
    ]
    with_scans = write_bag(tmp_path / "with_scans", messages + objects)
    labels = [message for message in messages if message.topic.name == topics.LIDAR_LABELS]
    without_scans = write_bag(tmp_path / "without_scans", labels + objects)
    model_option, out = ("-p", f"lidar_detector.model:={model.directory}"), tmp_path / "out"

    for name in ("evaluate", "calibrate"):
        assert "has no lidar data to run" in command(
            name, without_scans, *model_option, "-o", out, status=2
        )
    assert "has no lidar data" in command(
        "tune", without_scans, "--budget", "5%", *model_option, status=2
    )
    assert "would not be run" in command(
        "evaluate", with_scans, "--detections", topics.OBJECTS, *model_option, "-o", out, status=2
    )
    command("evaluate", with_scans, "-p", "camera_detector.model:=other", "-o", tmp_path / "lidar")
    assert "camera_detector.model is not run" in caplog.text
    command("evaluate", with_scans, *model_option, "--compare", without_scans, "-o", out)
    assert (load_metrics(out)["model"], load_metrics(out)["compared"]["model"]) == (
        model.id,
        "recorded",
    )


def test_recorded_objects_of_named_model_use_named_threshold(command, drive_bag, model, tmp_path):
    command("replay", drive_bag, "--end", 0.2, "-o", tmp_path / "run")
    options = ["-p", f"lidar_detector.model:={model.directory}"]
    options += ["-p", "lidar_detector.score_threshold:=0"]
    output = command("evaluate", tmp_path / "run", *options, "-o", tmp_path / "out")
    assert "At scores of 0 and more" in output
    assert load_metrics(tmp_path / "out")["drives_that_the_model_was_trained_on"] == 0


@pytest.mark.parametrize("looped_topics", [{DETECTOR_TOPIC}, {DETECTOR_TOPIC, topics.LIDAR_LABELS}])
def test_looped_bag_and_repeated_input_count_once(command, tmp_path, looped_topics, caplog):
    once = write_detector_bag(tmp_path / "once", simulate_detections(30))
    bag = Bag(once)
    messages = list(bag.read_messages({topic.name for topic in bag.message_counts}))
    duration_ns = messages[-1].time_ns - messages[0].time_ns + SECOND_NS
    repeats = [
        replace(message, time_ns=message.time_ns + loop * duration_ns)
        for loop in (1, 2)
        for message in messages
        if message.topic.name in looped_topics
    ]
    looped = write_bag(tmp_path / "looped", messages + repeats)
    command("evaluate", once, "--detections", DETECTOR_TOPIC, "-o", tmp_path / "expected")
    command("evaluate", looped, looped, "--detections", DETECTOR_TOPIC, "-o", tmp_path / "actual")
    assert load_metrics(tmp_path / "actual") == load_metrics(tmp_path / "expected")
    assert "60 frames repeat an earlier frame's stamp" in caplog.text


def test_unlabelled_deduplication_skips_loops_but_keeps_coarse_stamps(drive_bag):
    stamps = [1, 1, 2, 2, 3, 3] * 2
    assert list(skip_repeated_stamps(Bag(drive_bag), stamps, int, is_labelled=False)) == stamps[:6]
