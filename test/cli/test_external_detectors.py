"""The commands on an external detector's output, which --detections selects."""

import json
from dataclasses import replace

import numpy as np
import pytest
from factories import (
    DETECTOR_TOPIC,
    SECOND_NS,
    project_to_image,
    read_payloads,
    write_bag,
    write_detector_bag,
)

from calib_perception.bags.reader import Bag
from calib_perception.detections import Header
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import decode_objects
from calib_perception.messages.vision import UNKNOWN_VARIANCE
from calib_perception.simulation.detector import simulate_detections
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL

DETECTIONS_OPTION = "--detections", DETECTOR_TOPIC


def load_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def get_values(estimates):
    return {key: estimate["value"] for key, estimate in estimates.items()}


@pytest.mark.parametrize("is_3d", [True, False])
def test_numeric_classes_without_variance_get_calibrated_covariance(command, tmp_path, is_3d):
    def write_renamed_bag(name, seed):
        ids = {"car": "2", "pedestrian": "Person", "cyclist": "CYCLIST"}
        frames = simulate_detections(400, seed)
        renamed = [
            (replace(frame, classes=np.array([ids[key] for key in frame.classes], str)), labels)
            for frame, labels in (frames if is_3d else project_to_image(frames))
        ]
        return write_detector_bag(tmp_path / name, renamed)

    class_map = "calibrator.class_map:=2=car, person=pedestrian"
    map_option = "--calibration", tmp_path / "m"
    command(
        "calibrate",
        write_renamed_bag("fit", 0),
        *DETECTIONS_OPTION,
        "-p",
        class_map,
        "-o",
        tmp_path / "m",
    )
    command(
        "replay",
        test_bag := write_renamed_bag("unseen", 1),
        *DETECTIONS_OPTION,
        *map_option,
        "-o",
        tmp_path / "run",
    )
    assert "optimistic" not in command(
        "evaluate", test_bag, *DETECTIONS_OPTION, *map_option, "-o", tmp_path / "direct"
    )
    command("evaluate", tmp_path / "run", "-o", tmp_path / "recorded")

    direct = get_values(load_metrics(tmp_path / "direct")["classes"]["car"])
    recorded = get_values(load_metrics(tmp_path / "recorded")["classes"]["car"])
    raw = get_values(load_metrics(tmp_path / "direct")["raw"]["classes"]["car"])
    assert direct["ellipse_90_coverage"] == pytest.approx(0.9, abs=0.02)
    assert direct["interval_coverage"] == pytest.approx(0.9, abs=0.02)
    assert direct["score_ece"] < 0.04 < raw["score_ece"]
    assert recorded == pytest.approx(direct, abs=0.01)

    type_name, axes = (cdr.DETECTIONS, [*range(6)]) if is_3d else (cdr.DETECTIONS_2D, [0, 1])
    published = read_payloads(tmp_path / "run/bag", topics.CALIBRATED)
    before = cdr.decode_message(read_payloads(test_bag, DETECTOR_TOPIC)[0], type_name)
    after = cdr.decode_message(published[0], type_name)
    objects = decode_objects(read_payloads(tmp_path / "run/bag", topics.CALIBRATED_OBJECTS)[0])
    assert (len(published), after.header) == (400, before.header)
    assert sorted(repr(entry.bbox) for entry in after.detections) == sorted(
        repr(entry.bbox) for entry in before.detections
    )
    (result,) = after.detections[0].results
    covariance = result.pose.covariance.reshape(6, 6)
    assert result.hypothesis.class_id == objects.classes[0]
    assert result.hypothesis.score == objects.scores[0]
    assert np.array_equal(covariance[:2, :2], objects.covariances[0, :2, :2])
    assert np.flatnonzero(covariance.diagonal() < UNKNOWN_VARIANCE).tolist() == axes


def test_calibrate_prints_method_and_held_out_metrics(command, detector_bag, tmp_path):
    output = command(
        "calibrate", detector_bag, *DETECTIONS_OPTION, "--distance", 1, "-o", tmp_path / "m"
    )
    assert "6 folds of whole drives" in output
    assert "* conditional on range" in output
    assert "calibrated, out of fold" in output
    assert "no better" not in output
    document = json.loads((tmp_path / "m").read_text())
    assert (document["model_id"], document["frames"], document["drives"]) == (
        DETECTOR_TOPIC,
        600,
        6,
    )

    output = command(
        "evaluate",
        detector_bag,
        *DETECTIONS_OPTION,
        "--calibration",
        tmp_path / "m",
        "-o",
        tmp_path / "out",
    )
    assert "fitted on 6 of these 6 drives" in output
    assert load_metrics(tmp_path / "out")["match_rule"] == "centre distance 1"


def test_calibrate_keeps_already_calibrated_scores(command, detector_bag, detector_map, tmp_path):
    command(
        "replay",
        detector_bag,
        *DETECTIONS_OPTION,
        "--calibration",
        detector_map,
        "-o",
        tmp_path / "run",
    )
    output = command(
        "calibrate", tmp_path / "run", "--detections", topics.CALIBRATED, "-o", tmp_path / "m"
    )
    assert "For the scores, the fit is no better than the raw values, which are kept" in output


def test_evaluate_compares_two_runs(command, detector_bag, detector_map, tmp_path):
    command(
        "evaluate",
        detector_bag,
        *DETECTIONS_OPTION,
        "--calibration",
        detector_map,
        "-o",
        tmp_path / "a",
    )
    half = write_detector_bag(tmp_path / "half", simulate_detections(300))
    for name, baseline in {"b": tmp_path / "a", "c": half}.items():
        output = command(
            "evaluate",
            detector_bag,
            *DETECTIONS_OPTION,
            "--compare",
            baseline,
            "-o",
            tmp_path / name,
        )
    assert "compared" in output
    first, second = load_metrics(tmp_path / "a"), load_metrics(tmp_path / "b")
    assert second["compared"] == {key: first[key] for key in first.keys() - {"format", "version"}}
    assert load_metrics(tmp_path / "c")["compared"]["frames"] == 300
    assert (
        f"{first['classes']['car']['nll']['value']:.3f}" in (tmp_path / "b/report.html").read_text()
    )


@pytest.mark.parametrize("name", ["calibrate", "evaluate"])
@pytest.mark.parametrize(
    ("get_changes", "cause"),
    [
        (
            lambda labels: {"header": Header(labels.header.stamp_ns + 10**12, "lidar")},
            "none of the 30 frames",
        ),
        (
            lambda labels: {"header": Header(labels.header.stamp_ns, "map")},
            "in the frame 'map' (30 messages)",
        ),
        (
            lambda labels: {"boxes": labels.boxes + 500 * np.eye(7)[0]},
            "in the same frame and units?",
        ),
        (lambda labels: {"classes": np.char.add(labels.classes, "s")}, "class_map renames them"),
        (lambda labels: {"boxes": labels.boxes[:, 2:6]}, "no labels on /ground_truth/lidar"),
    ],
    ids=["clock", "frame", "position", "classes", "sensor"],
)
def test_unmatchable_labels_are_rejected_with_cause(command, tmp_path, name, get_changes, cause):
    frames = [
        (frame, replace(labels, **get_changes(labels))) for frame, labels in simulate_detections(30)
    ]
    bag = write_detector_bag(tmp_path / "in", frames)
    assert cause in command(name, bag, *DETECTIONS_OPTION, "-o", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["replay", "evaluate"])
def test_calibration_map_of_another_model_is_rejected(
    command, detector_bag, detector_map, drive_bag, tmp_path, name
):
    def get_error(*arguments):
        return command(name, *arguments, "-o", tmp_path / "out", status=2)

    bag_2d = write_detector_bag(tmp_path / "bag_2d", project_to_image(simulate_detections(3)))
    map_option, shipped = ("--calibration", detector_map), SHIPPED_LIDAR_MODEL / "calibration.json"
    assert "not for another detector" in get_error(
        detector_bag, *DETECTIONS_OPTION, "--calibration", shipped
    )
    assert f"is for model {DETECTOR_TOPIC}, not for" in get_error(drive_bag, *map_option)
    assert "not for v2" in get_error(
        detector_bag, *DETECTIONS_OPTION, *map_option, "-p", "calibrator.model:=v2"
    )
    assert "is a vision_msgs/msg/Detection2DArray" in get_error(
        bag_2d, *DETECTIONS_OPTION, *map_option
    )
    assert "Choose a detector with --detections" in get_error(detector_bag)
    assert f"It holds {DETECTOR_TOPIC}" in get_error(
        detector_bag, "--detections", "/absent", *map_option
    )


def test_empty_frames_are_counted(command, tmp_path):
    frames = list(simulate_detections(200, mean_count=1))
    command(
        "evaluate",
        write_detector_bag(tmp_path / "in", frames),
        *DETECTIONS_OPTION,
        "-o",
        tmp_path / "out",
    )
    result = load_metrics(tmp_path / "out")
    assert (result["frames"], result["empty_frames"]) == (
        200,
        sum(not len(frame) for frame, _ in frames),
    )
    assert result["resampled"] == "stretches of time"


def test_labelled_frames_without_detection_message_are_counted(command, detector_bag, tmp_path):
    messages = Bag(detector_bag).read_messages({DETECTOR_TOPIC, topics.LIDAR_LABELS})
    kept = (
        m
        for m in messages
        if m.topic.name != DETECTOR_TOPIC or m.time_ns % SECOND_NS != SECOND_NS // 2
    )
    command(
        "evaluate", write_bag(tmp_path / "in", kept), *DETECTIONS_OPTION, "-o", tmp_path / "out"
    )
    result = load_metrics(tmp_path / "out")
    assert (result["frames"], result["labelled_frames_with_no_message"]) == (540, 60)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("evaluation.frames.MAX_DETECTIONS", "thin them with --every"),
        ("metrics.labelled._MAX_PAIRS", "are close"),
    ],
)
def test_input_above_memory_limit_is_rejected(
    command, detector_bag, tmp_path, monkeypatch, limit, cause
):
    monkeypatch.setattr(f"calib_perception.{limit}", 100)
    assert cause in command(
        "evaluate", detector_bag, *DETECTIONS_OPTION, "-o", tmp_path / "out", status=2
    )
