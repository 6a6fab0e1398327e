"""Autoware messages, checked against the classes that rosidl generates from their definitions."""

from dataclasses import replace

import numpy as np
import pytest
from factories import DETECTOR_TOPIC, make_car_box, make_detections, read_payloads, write_bag
from rclpy.serialization import deserialize_message, serialize_message

from calib_perception.bags.recording import Message, Topic
from calib_perception.errors import InputError
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.messages import cdr
from calib_perception.messages.autoware import decode_box_array, encode_autoware
from calib_perception.settings.groups import CalibratorSettings
from calib_perception.stages.calibrator import CalibratorStage
from calib_perception.utils.class_names import ClassNameMap

autoware_msgs = pytest.importorskip("autoware_perception_msgs.msg")
pytestmark = pytest.mark.usefixtures("ros_environment")
Label, Kinematics = autoware_msgs.ObjectClassification, autoware_msgs.DetectedObjectKinematics


def test_encode_fills_the_fields_as_autoware_defines_them():
    frame = make_detections(
        [make_car_box(yaw=np.pi / 2), make_car_box(20), make_car_box(30)], [0.9, 0.6, 0.3]
    )
    frame.covariances[0, 0, 1] = frame.covariances[0, 1, 0] = 0.004
    frame = replace(
        frame,
        classes=np.array(["car", "cyclist", "tug"]),
        flip_probabilities=np.array([0.01, 0.4, np.nan]),
    )
    objects = deserialize_message(
        data := encode_autoware(frame), autoware_msgs.DetectedObjects
    ).objects
    assert [entry.existence_probability for entry in objects] == pytest.approx([0.9, 0.6, 0.3])
    class_labels = [entry.classification[0].label for entry in objects]
    assert class_labels == [Label.CAR, Label.BICYCLE, Label.UNKNOWN]
    availabilities = [entry.kinematics.orientation_availability for entry in objects]
    assert availabilities == [
        Kinematics.AVAILABLE,
        Kinematics.SIGN_UNKNOWN,
        Kinematics.SIGN_UNKNOWN,
    ]
    kinematics = objects[0].kinematics
    assert (kinematics.has_position_covariance, kinematics.has_twist) == (True, False)
    assert kinematics.pose_with_covariance.covariance[[0, 1, 35]].tolist() == [0.01, 0.004, 0.01]
    assert (objects[0].shape.type, objects[0].shape.dimensions.x) == (
        autoware_msgs.Shape.BOUNDING_BOX,
        4,
    )
    assert decode_box_array(data, cdr.AUTOWARE).to_boxes() == pytest.approx(frame.boxes)


def test_decode_handles_cylinders_polygons_and_zero_existence_probability():
    from geometry_msgs.msg import Point32

    person, bush = (
        autoware_msgs.DetectedObject(),
        autoware_msgs.DetectedObject(existence_probability=0.5),
    )
    person.classification = [Label(label=1, probability=0.25), Label(label=7, probability=0.75)]
    person.shape.type, person.shape.dimensions.x = autoware_msgs.Shape.CYLINDER, 0.6
    bush.shape.type = autoware_msgs.Shape.POLYGON
    bush.shape.footprint.points = [Point32(x=-1.0), Point32(x=2.0), Point32(y=1.0)]
    data = serialize_message(autoware_msgs.DetectedObjects(objects=[person, bush]))
    frame = decode_box_array(data, cdr.AUTOWARE).to_detections("", ClassNameMap())
    assert frame.classes.tolist() == ["pedestrian", "unknown"]
    assert frame.scores.tolist() == [0.75, 0.5]
    assert frame.boxes[:, 3:5].tolist() == [[0.6, 0.6], [3, 1]]
    with pytest.raises(InputError, match="not a whole"):
        decode_box_array(data[:-40], cdr.AUTOWARE)


def test_polygon_box_is_centred_on_the_footprint_and_the_pose_is_unchanged(detector_map):
    from geometry_msgs.msg import Point32

    message = deserialize_message(
        encode_autoware(make_detections([make_car_box(10, 5, np.pi / 2)])),
        autoware_msgs.DetectedObjects,
    )
    shape = message.objects[0].shape
    shape.type = autoware_msgs.Shape.POLYGON
    shape.footprint.points = [Point32(x=x, y=y) for x, y in [(0.0, 0.0), (4.0, 0.0), (4.0, 2.0)]]
    calibrator = CalibratorStage(CalibratorSettings(calibration=str(detector_map)))
    encoders = calibrator.process(
        serialize_message(message), cdr.AUTOWARE, StaticTransforms()
    ).encoders

    (box,) = decode_box_array(encoders["detections"](), cdr.DETECTIONS).to_boxes()
    assert box == pytest.approx([9, 7, -1, 4, 2, 1.5, np.pi / 2])
    data = encoders["detected_objects"]()
    (published,) = deserialize_message(data, autoware_msgs.DetectedObjects).objects
    position = published.kinematics.pose_with_covariance.pose.position
    assert (position.x, position.y, published.shape) == (10, 5, shape)


def test_calibrator_preserves_the_fields_that_it_does_not_correct(command, detector_map, tmp_path):
    message = deserialize_message(
        encode_autoware(make_detections([make_car_box()])), autoware_msgs.DetectedObjects
    )
    kinematics = message.objects[0].kinematics
    kinematics.has_twist, kinematics.has_position_covariance = True, False
    kinematics.twist_with_covariance.twist.linear.x = 7.0
    bag = write_bag(
        tmp_path / "in",
        [Message(Topic(DETECTOR_TOPIC, cdr.AUTOWARE), 1, serialize_message(message))],
    )
    command(
        "replay",
        bag,
        "--detections",
        DETECTOR_TOPIC,
        "--calibration",
        detector_map,
        "-o",
        tmp_path / "o",
    )
    (data,) = read_payloads(tmp_path / "o/bag", "/calibrated/detected_objects")
    (array_data,) = read_payloads(tmp_path / "o/bag", "/calibrated/detections")
    (result,) = cdr.decode_message(array_data, cdr.DETECTIONS).detections[0].results
    (published,) = deserialize_message(data, autoware_msgs.DetectedObjects).objects
    assert published.existence_probability == pytest.approx(result.hypothesis.score)
    assert np.array_equal(
        published.kinematics.pose_with_covariance.covariance, result.pose.covariance
    )
    assert published.kinematics.has_position_covariance
    assert published.kinematics.twist_with_covariance.twist.linear.x == 7
