"""Decoding of other detectors' vision_msgs arrays, as rclpy and the type store serialize them."""

import numpy as np
import pytest
from geometry_msgs.msg import Quaternion
from rclpy.serialization import deserialize_message, serialize_message
from scipy.spatial.transform import Rotation
from vision_msgs import msg

from calib_perception.errors import InputError
from calib_perception.messages import cdr
from calib_perception.messages.vision import MAX_BOX_COUNT, BoxArray, reencode_detections
from calib_perception.utils.class_names import ClassNameMap


def make_random_array(rng, is_3d):
    def make_string():
        return "é" * rng.integers(2) + "x" * rng.integers(9)

    array = (msg.Detection3DArray if is_3d else msg.Detection2DArray)()
    array.header.frame_id, array.header.stamp.nanosec = make_string(), 7
    for _ in range(rng.integers(5)):
        entry = (msg.Detection3D if is_3d else msg.Detection2D)(id=make_string())
        entry.header.frame_id, entry.bbox.center.position.y = make_string(), rng.normal()
        if is_3d:
            x, y, z, w = Rotation.from_euler("zy", [rng.uniform(-3, 3), 0.05]).as_quat()
            entry.bbox.center.orientation, entry.bbox.size.z = Quaternion(x=x, y=y, z=z, w=w), 2.0
        else:
            entry.bbox.center.theta, entry.bbox.size_y = 0.1, 2.0
        for _ in range(rng.integers(4)):
            hypothesis = msg.ObjectHypothesis(class_id=make_string(), score=rng.random())
            entry.results.append(msg.ObjectHypothesisWithPose(hypothesis=hypothesis))
        array.detections.append(entry)
    return array


@pytest.mark.parametrize("type_name", [cdr.DETECTIONS, cdr.DETECTIONS_2D])
def test_round_trip_in_either_byte_order_preserves_boxes_and_ids(rng, type_name):
    for _ in range(100):
        array = make_random_array(rng, type_name == cdr.DETECTIONS)
        little_endian = serialize_message(array)
        big_endian = cdr.get_type_store().serialize_cdr(
            cdr.decode_message(little_endian, type_name), type_name, little_endian=False
        )
        best_hypotheses = [
            max((r.hypothesis for r in e.results), key=lambda h: h.score, default=None)
            for e in array.detections
        ]
        for data in (little_endian, bytes(big_endian)):
            decoded = BoxArray.from_cdr(data, type_name)
            assert decoded.class_ids == [
                hypothesis and hypothesis.class_id for hypothesis in best_hypotheses
            ]
            assert decoded.scores == [
                hypothesis.score if hypothesis else 1 for hypothesis in best_hypotheses
            ]
            data = reencode_detections(decoded, decoded.to_detections("", ClassNameMap()), 0)
            actual = deserialize_message(data, type(array))
            order = np.argsort(np.negative(decoded.scores), kind="stable")
            expected = [array.detections[index] for index in order]
            assert actual.header == array.header
            assert [(e.id, e.bbox) for e in actual.detections] == [(e.id, e.bbox) for e in expected]


def test_corrupted_bytes_decode_to_finite_boxes_or_raise_input_error(rng):
    rejected_count = 0
    for _ in range(1500):
        data = bytearray(serialize_message(make_random_array(rng, is_3d=True)))
        for offset in rng.integers(min(len(data), 90), size=2):
            data[offset] = rng.integers(256)
        try:
            corrupted = bytes(data[: None if rng.random() < 0.7 else rng.integers(len(data))])
            frame = BoxArray.from_cdr(corrupted, cdr.DETECTIONS).to_detections("", ClassNameMap())
            assert np.isfinite(frame.boxes).all()
        except InputError:
            rejected_count += 1
    assert 500 < rejected_count < 1400


def encode_box(quaternion=(0.0, 0.0, 0.0, 1.0), score=0.5, x=0.0, count=1):
    entry = msg.Detection3D(results=[msg.ObjectHypothesisWithPose()])
    entry.bbox.center.orientation = Quaternion(**dict(zip("xyzw", quaternion, strict=True)))
    entry.results[0].hypothesis.score, entry.bbox.center.position.x = score, x
    return serialize_message(msg.Detection3DArray(detections=[entry] * count))


@pytest.mark.parametrize(
    ("quaternion", "yaw"), [((0.0, 0.0, 0.0, 0.0), 0), ((0.0, 0.0, 3.0, 3.0), np.pi / 2)]
)
def test_zero_and_unnormalised_quaternions_give_a_yaw(quaternion, yaw):
    frame = BoxArray.from_cdr(encode_box(quaternion), cdr.DETECTIONS).to_detections(
        "", ClassNameMap()
    )
    assert (frame.classes[0], frame.boxes[0, 6]) == ("unknown", pytest.approx(yaw))


@pytest.mark.parametrize(
    ("invalid_fields", "expected_error"),
    [
        ({"score": 87.0}, "score=87 must be from 0 to 1"),
        ({"x": float("nan")}, "NaN"),
        ({"quaternion": (0.7, 0.0, 0.0, 0.7)}, "whose z is up"),
        ({"count": MAX_BOX_COUNT + 1}, "the limit is 10000"),
    ],
)
def test_invalid_boxes_are_rejected(invalid_fields, expected_error):
    with pytest.raises(InputError, match=expected_error):
        BoxArray.from_cdr(encode_box(**invalid_fields), cdr.DETECTIONS).to_detections(
            "", ClassNameMap()
        )
