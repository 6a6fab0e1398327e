"""`calibrate --no-labels` and `evaluate` on drives without labels."""

import json
from dataclasses import replace

import numpy as np
import pytest
from factories import DETECTOR_TOPIC, SECOND_NS, make_tf_static_message, write_bag
from simulated_tracks import FRAMES_PER_DRIVE, get_ego_pose, simulate_tracks

from calib_perception.bags.recording import Message, Topic
from calib_perception.calibration.map_file import load_map
from calib_perception.detections import Header
from calib_perception.geometry.transforms import rotations_to_quaternions
from calib_perception.messages import cdr
from calib_perception.messages.common import create_header, create_pose
from calib_perception.messages.rig import encode_transform
from calib_perception.messages.vision import encode_detections

DETECTIONS_OPTION = "--detections", DETECTOR_TOPIC


def encode_tf_pose(header, ego_pose):
    return Topic("/tf", cdr.TRANSFORMS), encode_transform(header, "base_link", ego_pose)


def encode_odometry_pose(header, ego_pose):
    pose_message = create_pose(
        ego_pose.translation, rotations_to_quaternions(ego_pose.rotation[None])[0]
    )
    zero = cdr.get_message_class("geometry_msgs/Vector3")(0, 0, 0)
    message = cdr.get_message_class(cdr.ODOMETRY)(
        create_header(header),
        "base_link",
        cdr.get_message_class("geometry_msgs/PoseWithCovariance")(pose_message, np.zeros(36)),
        cdr.get_message_class("geometry_msgs/TwistWithCovariance")(
            cdr.get_message_class("geometry_msgs/Twist")(zero, zero), np.zeros(36)
        ),
    )
    return Topic("/odom", cdr.ODOMETRY), cdr.encode_message(message)


def write_unlabelled_bag(path, frames, encode_pose=None, swerve=0.0):
    messages = [make_tf_static_message(("base_link", "lidar", (0, 0, 0), (0, 0, 0, 1)))]
    for index, (detections, _) in enumerate(frames):
        stamp_ns = detections.header.stamp_ns
        messages.append(
            Message(Topic(DETECTOR_TOPIC, cdr.DETECTIONS), stamp_ns, encode_detections(detections))
        )
        if encode_pose:
            topic, data = encode_pose(
                Header(stamp_ns, "odom"), get_ego_pose(index % FRAMES_PER_DRIVE, swerve)
            )
            messages.append(Message(topic, stamp_ns + SECOND_NS // 100, data))
    return write_bag(path, messages)


def test_track_based_map_reports_caveat_and_agreement(command, tmp_path):
    bag, path = write_unlabelled_bag(tmp_path / "bag", simulate_tracks(5)), tmp_path / "map.json"
    assert "steady bias" in command("calibrate", bag, *DETECTIONS_OPTION, "--no-labels", "-o", path)
    assert "steady bias" in json.loads(path.read_text())["caveat"]
    for name, noise, agrees in (("same", 1, True), ("other", 2.5, False)):
        test_bag, directory = (
            write_unlabelled_bag(tmp_path / name, simulate_tracks(2, 7, noise)),
            tmp_path / f"{name}_out",
        )
        output = command(
            "evaluate", test_bag, *DETECTIONS_OPTION, "--calibration", path, "-o", directory
        )
        assert (
            json.loads((directory / "metrics.json").read_text())["agrees_with_the_tracks"] is agrees
        )
        assert ("disagrees" in output) != agrees
        assert "Fitted with no labels" in (directory / "report.html").read_text()
    output = command("evaluate", bag, *DETECTIONS_OPTION, "-o", tmp_path / "raw", status=2)
    assert "none has a covariance" in output


def test_odometry_compensates_ego_motion_unless_inconsistent(command, tmp_path, caplog):
    def fit_variance(name, swerve, encode_pose=None, reported_swerve=0.0):
        bag = write_unlabelled_bag(
            tmp_path / name, simulate_tracks(3, swerve=swerve), encode_pose, reported_swerve
        )
        command(
            "calibrate",
            bag,
            *DETECTIONS_OPTION,
            "--no-labels",
            "-o",
            path := tmp_path / f"{name}.json",
        )
        calibrated = load_map(path).rescored(
            replace(simulate_tracks(1, 9)[0][0], model_id=DETECTOR_TOPIC)
        )
        return np.trace(calibrated.covariances[:, :2, :2].mean(axis=0))

    baseline = fit_variance("straight", 0)
    assert fit_variance("no_odometry", 0.005) > 3 * baseline
    assert fit_variance("tf", 0.005, encode_tf_pose, 0.005) == pytest.approx(baseline, rel=0.1)
    assert fit_variance("odometry", 0.005, encode_odometry_pose, 0.005) == pytest.approx(
        baseline, rel=0.1
    )
    assert fit_variance("inconsistent", 0, encode_tf_pose, 0.005) == pytest.approx(baseline)
    assert "increases the tracks' jitter" in caplog.text


def test_calibrate_rejects_subsampled_frames(command, tmp_path):
    arguments = (
        write_unlabelled_bag(tmp_path / "bag", simulate_tracks(3)),
        *DETECTIONS_OPTION,
        "--no-labels",
        "--every",
        5,
    )
    assert "0 of the 24 frames" in command("calibrate", *arguments, "-o", tmp_path / "m", status=2)
    assert not (tmp_path / "m").exists()
