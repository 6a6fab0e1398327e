"""Tests of lidar drivers' PointCloud2 layouts and missing-return conventions."""

import numpy as np
import pytest
from factories import HEADER

from calib_perception.messages.cdr import POINT_CLOUD, encode_message, get_message_class
from calib_perception.messages.common import create_header
from calib_perception.messages.sensor_data import decode_cloud
from calib_perception.settings.groups import IntensitySettings

DATATYPES = {"u1": 2, "u2": 4, "u4": 6, "f4": 7, "f8": 8}
OUSTER_FIELDS = "t:u4@20 reflectivity:u2@24 ring:u2@26 ambient:u2@28 range:u4@32"
DRIVERS = {
    "ouster": (f"intensity:f4@16 {OUSTER_FIELDS}", 48, 4, np.nan),
    "ouster xyzir": ("intensity:f4@16 ring:u2@20", 32, 4, np.nan),
    "ouster low data": ("t:u4@16 ring:u2@20 range:u4@24 reflectivity:u1@28", 48, 4, np.nan),
    "ouster 2020": ("intensity:f4@16 t:u4@20 reflectivity:u2@24 ring:u1@26", 48, 4, 0),
    "velodyne": ("intensity:f4@12 ring:u2@16 time:f4@18", 22, 16, np.nan),
    "velodyne foxy": ("intensity:f4@12 ring:u2@16", 18, 1, np.nan),
    "hesai": ("intensity:f4@12 ring:u2@16 timestamp:f8@18", 26, 1, 0),
    "livox": ("intensity:f4@12 tag:u1@16 line:u1@17 timestamp:f8@18", 26, 1, 0),
    "robosense": ("intensity:f4@12", 16, 16, np.nan),
    "robosense with features": ("intensity:f4@12 feature:u1@16", 17, 16, np.nan),
    "nebula": ("intensity:u1@12 return_type:u1@13 channel:u2@14 time_stamp:u4@28", 32, 1, 0),
    "autoware": ("intensity:u1@12 return_type:u1@13 channel:u2@14", 16, 1, 0),
    "luminar": ("intensity:f4@16 time_sec:u4@20 time_nsec:u4@24 laser_id:u2@28", 32, 1, 0),
}


@pytest.fixture(params=DRIVERS.values(), ids=DRIVERS)
def driver_scan(request, rng):
    """Return a serialized cloud, and the points and intensities of its valid returns."""
    extra_fields, point_step, height, missing_value = request.param
    parts = (
        field_text.replace("@", ":").split(":")
        for field_text in f"x:f4@0 y:f4@4 z:f4@8 {extra_fields}".split()
    )
    names, formats, offset_texts = zip(*parts, strict=True)
    offsets = list(map(int, offset_texts))
    layout = np.dtype(
        {"names": names, "formats": formats, "offsets": offsets, "itemsize": point_step}
    )
    data = rng.integers(0, 256, 64 * point_step, np.uint8)
    points, intensities = rng.normal(0, 20, (64, 3)), rng.integers(0, 256, 64)
    is_valid = rng.random(64) < 0.7
    records = data.view(layout)
    records["x"], records["y"], records["z"] = np.where(is_valid[:, None], points, missing_value).T
    records["intensity" if "intensity" in names else "reflectivity"] = intensities
    point_field = get_message_class("sensor_msgs/PointField")
    fields = [
        point_field(name, offset, DATATYPES[code], 1)
        for name, code, offset in zip(names, formats, offsets, strict=True)
    ]
    shape = height, 64 // height, fields, False, point_step, point_step * 64 // height
    message = get_message_class(POINT_CLOUD)(create_header(HEADER), *shape, data, is_dense=True)
    return encode_message(message), points[is_valid].astype(np.float32), intensities[is_valid]


def test_decode_cloud_recovers_points_and_intensity(driver_scan):
    data, points, intensities = driver_scan
    cloud = decode_cloud(data)
    assert np.array_equal(cloud.points, points)
    assert cloud.compute_reflectance(IntensitySettings(full_scale=255)) == pytest.approx(
        intensities / 255
    )


def test_decode_cloud_matches_sensor_msgs_py(driver_scan):
    reference = pytest.importorskip("sensor_msgs_py.point_cloud2")
    from rclpy.serialization import deserialize_message
    from sensor_msgs.msg import PointCloud2

    data, _, _ = driver_scan
    records = reference.read_points(deserialize_message(data, PointCloud2), list("xyz")).ravel()
    points = np.column_stack([records[axis] for axis in "xyz"])
    assert np.array_equal(decode_cloud(data).points, points[np.abs(points).sum(axis=1) > 0])
