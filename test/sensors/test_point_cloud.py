"""Tests of PointCloud2 decoding."""

from dataclasses import replace

import numpy as np
import pytest
from factories import HEADER

from calib_perception.errors import InputError
from calib_perception.messages.cdr import (
    POINT_CLOUD,
    decode_message,
    encode_message,
    get_message_class,
)
from calib_perception.messages.sensor_data import decode_cloud, encode_cloud

DATATYPES = {"i2": 3, "i4": 5, "f4": 7, "f8": 8, "i8": 9}
POINTS = np.array([[1, 2, 3], [-4, 5, 6], [7, -8, 9], [10, 11, -12]], np.float32)


def make_message(points=POINTS, **overrides):
    data = encode_cloud(HEADER, np.column_stack([points, np.ones(len(points))]))
    return replace(decode_message(data, POINT_CLOUD), **overrides)


def make_field(name, offset, datatype=7):
    return get_message_class("sensor_msgs/PointField")(name, offset, datatype, 1)


@pytest.mark.parametrize("seed", range(30))
def test_decoded_points_are_independent_of_field_layout(seed):
    rng = np.random.default_rng(seed)
    byte_order, codes = rng.choice(["<", ">"]), rng.choice(list(DATATYPES), 3)
    offsets = (rng.permutation(3) * 9 + rng.integers(4)).tolist()
    step, padding = int(rng.integers(30, 49)), int(rng.integers(3))
    layout = {
        "names": list("xyz"),
        "formats": [byte_order + code for code in codes],
        "offsets": offsets,
    }
    records = np.zeros(4, {**layout, "itemsize": step})
    records["x"], records["y"], records["z"] = POINTS.T
    rows = np.pad(records.view(np.uint8).reshape(2, -1), [(0, 0), (0, padding)])
    cloud = make_message(
        height=2,
        width=2,
        fields=list(map(make_field, "xyz", offsets, map(DATATYPES.get, codes))),
        is_bigendian=byte_order == ">",
        point_step=step,
        row_step=rows.shape[1] if padding else 0,
        data=rows.ravel(),
    )
    assert np.array_equal(decode_cloud(encode_message(cloud)).points, POINTS)


def test_missing_returns_are_dropped_regardless_of_is_dense():
    missing = [[0, 0, 0], [np.nan, 1, 1], [1, np.inf, 1]]
    cloud = decode_cloud(encode_message(make_message(np.vstack([missing, POINTS]), is_dense=True)))
    assert np.array_equal(cloud.points, POINTS)
    assert cloud.header == HEADER


def test_empty_cloud_requires_no_fields():
    assert decode_cloud(encode_message(make_message(POINTS[:0], fields=[]))).points.shape == (0, 3)


def test_sectors_are_ordered_anticlockwise_from_negative_x():
    points = np.array([[-5, -0.1, 0], [5, 0.1, 0], [5, 0.2, 0], [-5, 0.1, 0]])
    sectors = decode_cloud(encode_message(make_message(points))).count_points_per_sector()
    assert {index: count for index, count in enumerate(sectors) if count} == {0: 1, 8: 2, 15: 1}


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"width": 5}, "64 bytes, but 1 x 5 points of 16 bytes need 80"),
        ({"fields": [make_field("x", 0), make_field("y", 4)]}, "no field z; its fields are: x, y"),
        ({"fields": [make_field("x", 13)]}, "offset=13 does not fit"),
        ({"fields": [make_field("x", 0, 42)]}, "unknown datatype 42"),
        ({"width": 2**31}, "the limit is 8,000,000"),
    ],
)
def test_malformed_cloud_error_names_cause(overrides, expected_error):
    with pytest.raises(InputError, match=expected_error):
        decode_cloud(encode_message(make_message(**overrides)))


def test_corrupted_data_decodes_to_finite_points_or_raises_input_error(rng):
    valid_data, rejected_count = np.frombuffer(encode_message(make_message()), np.uint8), 0
    for _ in range(2000):
        data = valid_data[: rng.integers(len(valid_data)) if rng.random() < 0.1 else None].copy()
        data[rng.random(len(data)) < 0.01] = rng.integers(256)
        try:
            assert np.isfinite(decode_cloud(data.tobytes()).points).all()
        except InputError:
            rejected_count += 1
    assert 200 < rejected_count < 1800


@pytest.mark.parametrize("scale", [1, 255, 65535])
def test_reflectance_is_invariant_to_intensity_scale_and_outliers(rng, scale):
    points, intensities = rng.uniform(1, 9, (1000, 3)), rng.random(1000)
    points[3], intensities[7] = np.nan, 500
    cloud = decode_cloud(encode_cloud(HEADER, np.column_stack([points, intensities * scale])))
    assert cloud.compute_reflectance() == pytest.approx(
        np.delete(intensities, 3).clip(0, 1), abs=0.02
    )


def test_reflectance_is_zero_without_intensity_field():
    xyz_message = make_message(fields=list(map(make_field, "xyz", (0, 4, 8))))
    assert decode_cloud(encode_message(xyz_message)).compute_reflectance().tolist() == [0] * 4
