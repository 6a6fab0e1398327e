"""The column-wise parser of ObjectArray."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
from factories import make_car_box, make_detections, make_detections_2d
from rclpy.serialization import deserialize_message, serialize_message

from calib_perception.errors import InputError
from calib_perception.messages import cdr
from calib_perception.messages.objects import (
    create_object_array,
    decode_objects,
    encode_objects,
    parse_object_columns,
)
from calib_perception.nodes.transport import import_message_class
from calib_perception.sensors.point_cloud import Cloud


@pytest.fixture
def messages(pipeline, scans):
    sampled = pipeline.process(Cloud(scans[0].header, scans[0].points[:, :3]))
    names = np.array(["é" * (index % 9) for index in range(len(sampled))])
    frames = (
        replace(sampled, classes=names),
        make_detections([make_car_box()] * 2),
        make_detections_2d([[1, 2, 3, 4]]),
    )
    return [create_object_array(frame) for frame in frames]


@pytest.mark.parametrize("writer", ["is_little_endian-endian", "big-endian", "rclpy"])
def test_columns_equal_the_serialized_fields(messages, writer):
    for message in messages:
        is_little_endian = writer != "big-endian"
        data = bytes(
            cdr.get_type_store().serialize_cdr(message, cdr.OBJECTS, little_endian=is_little_endian)
        )
        if writer == "rclpy":
            data = serialize_message(deserialize_message(data, import_message_class(cdr.OBJECTS)))
        prefix, classes, columns = parse_object_columns(data)
        assert (prefix.model_id, classes) == (
            message.model_id,
            [o.class_id for o in message.objects],
        )
        assert len(columns) == 19
        for name, column in columns.items():
            np.testing.assert_array_equal(column, list(map(attrgetter(name), message.objects)))


def test_corrupted_bytes_decode_or_raise_input_error(messages, rng):
    data, rejected_count = (
        cdr.encode_message(replace(messages[0], objects=messages[0].objects[:3])),
        0,
    )
    for size in range(0, len(data), 7):
        with pytest.raises(InputError):
            decode_objects(data[:size])
    for offset in range(4, len(data), 3):
        try:
            with np.errstate(all="ignore"):
                assert len(decode_objects(data[:offset] + rng.bytes(1) + data[offset + 1 :])) <= 3
        except InputError:
            rejected_count += 1
    assert rejected_count > 10


def test_objects_with_unequal_array_lengths_are_rejected():
    message = cdr.decode_message(encode_objects(make_detections([make_car_box()] * 2)), cdr.OBJECTS)
    message.objects[1].interval_lower = np.zeros(7)
    with pytest.raises(InputError, match="differ in length"):
        decode_objects(cdr.encode_message(message))
