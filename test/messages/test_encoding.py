"""Encoded messages, as rclpy deserializes them."""

from dataclasses import replace

import numpy as np
import pytest
from factories import (
    HEADER,
    make_car_box,
    make_detections,
    make_labels,
    make_random_boxes,
    make_random_rotations,
)
from rclpy.serialization import deserialize_message, serialize_message
from scipy.spatial.transform import Rotation

from calib_perception.detections import Detections, SensorStatistics
from calib_perception.ground_truth import CameraView
from calib_perception.messages import cdr
from calib_perception.messages.objects import (
    decode_corner_case,
    decode_objects,
    encode_corner_case,
    encode_objects,
)
from calib_perception.messages.vision import (
    TILT_VARIANCE,
    apply_label_info,
    decode_labels,
    encode_detections,
    encode_label_info,
    encode_labels,
)
from calib_perception.messages.visualization import encode_markers
from calib_perception.monitor.criteria import CornerCase, Reason
from calib_perception.nodes.transport import import_message_class


def decode_with_rclpy(data, type_name):
    return deserialize_message(data, import_message_class(type_name))


def reserialize(data, type_name):
    return serialize_message(decode_with_rclpy(data, type_name))


def assert_fields_equal(expected, actual):
    for name, value in vars(expected).items():
        actual_value = getattr(actual, name)
        if isinstance(value, CameraView | SensorStatistics):
            assert_fields_equal(value, actual_value)
        elif np.asarray(value).dtype.kind == "f":
            assert actual_value == pytest.approx(value, abs=1e-12, nan_ok=True), name
        else:
            assert np.array_equal(value, actual_value), name


@pytest.fixture
def frame(rng):
    factors = rng.normal(size=(5, 7, 7))
    covariances, alignment = factors @ factors.transpose(0, 2, 1), make_random_rotations(rng, 1)[0]
    return make_detections(
        make_random_boxes(rng, 5), covariances=covariances, ground_alignment=alignment, map_id="m"
    )


def test_detection_has_both_headers_both_poses_and_the_covariance(frame):
    array = decode_with_rclpy(encode_detections(frame), cdr.DETECTIONS)
    detection, box, box_covariance = array.detections[2], frame.boxes[2], frame.covariances[2]
    (result,) = detection.results
    assert (array.header.stamp.sec, array.header.stamp.nanosec) == (1, 500_000_000)
    assert detection.header == array.header
    assert (result.hypothesis.class_id, result.hypothesis.score) == ("car", frame.scores[2])
    assert result.pose.pose == detection.bbox.center
    p, size, q = result.pose.pose.position, detection.bbox.size, result.pose.pose.orientation
    assert [p.x, p.y, p.z, size.x, size.y, size.z] == box[:6].tolist()
    orientation = Rotation.from_quat([q.x, q.y, q.z, q.w])
    aligned = Rotation.from_matrix(frame.ground_alignment) * orientation
    assert aligned.as_rotvec() == pytest.approx([0, 0, box[6]])

    covariance = np.reshape(result.pose.covariance, (6, 6))
    assert np.array_equal(covariance[:3, :3], box_covariance[:3, :3])
    assert covariance[:3, 3:] @ frame.ground_alignment.T == pytest.approx(
        np.outer(box_covariance[:3, 6], [0, 0, 1])
    )
    about_ground_axes = frame.ground_alignment @ covariance[3:, 3:] @ frame.ground_alignment.T
    assert about_ground_axes == pytest.approx(
        np.diag([TILT_VARIANCE, TILT_VARIANCE, box_covariance[6, 6]])
    )
    assert np.linalg.eigvalsh(covariance).min() > 0


@pytest.mark.parametrize("count", [0, 5])
def test_objects_round_trip(frame, count):
    frame = frame.select(np.arange(count))
    assert_fields_equal(frame, decode_objects(reserialize(encode_objects(frame), cdr.OBJECTS)))


@pytest.mark.parametrize("width", [4, 7])
def test_external_objects_round_trip_with_intervals_and_no_raw_covariance(rng, width):
    raw = Detections.plain(["a", "b"], [0.9, 0.2], rng.uniform(1, 9, (2, width)), header=HEADER)
    covariances, intervals = np.tile(np.eye(width), (2, 1, 1)), rng.random((2, width, 2))
    frame = replace(raw, covariances=covariances, intervals=intervals, interval_level=0.8)
    assert_fields_equal(frame, decode_objects(reserialize(encode_objects(frame), cdr.OBJECTS)))


def test_absent_estimates_are_encoded_as_nan(frame):
    array = decode_with_rclpy(encode_objects(frame), cdr.OBJECTS)
    first_object = array.objects[0]
    assert np.isnan(
        [array.sensor.brightness, first_object.interval_level, first_object.samples.entropy]
    ).all()


def test_corner_case_round_trip(frame):
    case = CornerCase(
        HEADER, (Reason("entropy", "why", 0.9, 0.8, "lidar", (1, 3)),), {"lidar": frame}
    )
    decoded = decode_corner_case(reserialize(encode_corner_case(case), cdr.CORNER_CASE))
    assert (decoded.header, decoded.reasons) == (case.header, case.reasons)
    assert_fields_equal(frame, decoded.objects["lidar"])


@pytest.mark.parametrize("view", [None, CameraView(np.eye(3, 4), 1242.0, np.ones((2, 4)))])
def test_labels_round_trip(rng, view):
    info_fields = {"drive": "d", "follows_previous": True, "ignored": np.array([True, False])}
    ground_truth = make_labels(make_random_boxes(rng, 2), ["car", "van"], view=view, **info_fields)
    decoded = decode_labels(reserialize(encode_labels(ground_truth), cdr.DETECTIONS), "bag")
    assert decoded.drive == "bag"
    info = cdr.decode_message(
        reserialize(encode_label_info(ground_truth), cdr.LABEL_INFO), cdr.LABEL_INFO
    )
    assert_fields_equal(ground_truth, apply_label_info(decoded, info))


def test_markers_delete_the_previous_frame_and_draw_the_90_percent_ellipse():
    delete_all, box, ellipse, text = decode_with_rclpy(
        encode_markers(make_detections([make_car_box()])), cdr.MARKERS
    ).markers
    assert delete_all.action == delete_all.DELETEALL
    assert {(p.x, p.y) for p in box.points} == {(x, y) for x in (8, 12) for y in (-0.9, 0.9)}
    radii = [np.hypot(p.x - 10, p.y) for p in ellipse.points]
    assert radii == pytest.approx([0.1 * 4.605**0.5] * len(radii), abs=1e-4)
    assert text.text == "car 0.99"
