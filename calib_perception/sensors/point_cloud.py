"""Decoding of PointCloud2 messages with any field layout."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.settings.groups import IntensitySettings
from calib_perception.utils.arrays import Array

MAX_POINTS = 8_000_000
_SECTOR_COUNT = 16
_MIN_RANGE_M, _MAX_RANGE_M = 0.05, 1e8
"""Drivers mark a missing return with NaN or with zeros, regardless of `is_dense`."""
_INTENSITY_FIELDS = "intensity", "reflectivity", "i"
_DATATYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "b1"), 1))
"""NumPy type codes by PointField datatype. The last three were added in ROS 2 Lyrical."""


@dataclass(frozen=True, eq=False)
class Cloud:
    """A lidar scan: its valid returns, shape (N, 3), float32, in metres."""

    header: Header
    points: Array
    checksum: int = 0
    read_intensity: Callable[[str], Array | None] = lambda field_name: None
    """Reads the intensities (N,) in the driver's scale. Lazy, since only some models use them."""
    layout: str = ""
    """The message's fields and point step, as text for logs."""

    def compute_reflectance(self, settings: IntensitySettings = IntensitySettings()) -> Array:
        """Return the intensity scaled to [0, 1], shape (N,); zeros if the cloud has none."""
        intensity = self.read_intensity(settings.field)
        if intensity is None or not len(intensity):
            return np.zeros(len(self.points), np.float32)
        intensity = np.nan_to_num(intensity.astype(np.float32), posinf=0, neginf=0)
        scale = settings.full_scale or np.quantile(intensity[:: 1 + len(intensity) // 4096], 0.99)
        return np.clip(intensity / np.float32(scale if scale > 0 else np.inf), 0, 1)

    def count_points_per_sector(self) -> Array:
        """Count the points in 16 equal azimuth sectors, anticlockwise from -x."""
        azimuths = np.arctan2(self.points[:, 1], self.points[:, 0])
        sectors = (azimuths + np.pi) * (_SECTOR_COUNT / (2 * np.pi))
        # For so few bins, counting by comparison is several times faster than np.bincount.
        cumulative_counts = [np.count_nonzero(sectors < edge) for edge in range(1, _SECTOR_COUNT)]
        return np.diff([0, *cumulative_counts, len(sectors)])


def convert_cloud_message(header: Header, message: Any) -> Cloud:
    """Convert a sensor_msgs/PointCloud2, dropping its missing returns."""
    if (point_count := message.width * message.height) > MAX_POINTS:
        raise InputError(f"the cloud has {point_count:,} points; the limit is {MAX_POINTS:,}")
    coordinates = np.empty((3, point_count), np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        if point_count:
            for name, values in zip("xyz", coordinates, strict=True):
                values.reshape(message.height, message.width)[:] = _view_field(message, name)
        distances = np.abs(coordinates).max(axis=0)
    is_valid = (distances > _MIN_RANGE_M) & (distances < _MAX_RANGE_M)
    points = coordinates if is_valid.all() else coordinates.compress(is_valid, axis=1)

    def read_intensity(field_name: str) -> Array | None:
        names = {field.name.lower() for field in message.fields}
        name = field_name.lower() or next(
            (name for name in _INTENSITY_FIELDS if name in names), None
        )
        return _view_field(message, name).ravel()[is_valid] if name and point_count else None

    fields = (f"{f.name}:{_DATATYPES.get(f.datatype, '?')}@{f.offset}" for f in message.fields)
    layout = f"{' '.join(fields)} in {message.point_step} bytes"
    return Cloud(header, points.T, zlib.crc32(message.data), read_intensity, layout)


def _infer_row_step(message: Any) -> int:
    size, height, step = len(message.data), message.height, message.row_step
    packed_step = message.width * message.point_step
    if size == packed_step * height:
        return packed_step  # drivers often set row_step incorrectly
    if packed_step <= step and step * (height - 1) + packed_step <= size <= step * height:
        return step  # the last row may lack its padding
    raise InputError(
        f"the cloud's data is {size} bytes, but {height} x {message.width} points "
        f"of {message.point_step} bytes need {packed_step * height}"
    )


def _view_field(message: Any, name: str) -> Array:
    """Return a view of one field, shape (height, width)."""
    shape, strides = (message.height, message.width), (_infer_row_step(message), message.point_step)
    field = next((field for field in message.fields if field.name.lower() == name), None)
    if field is None:
        field_names = ", ".join(field.name for field in message.fields) or "none"
        raise InputError(f"the cloud has no field {name}; its fields are: {field_names}")
    if field.datatype not in _DATATYPES:
        raise InputError(f"the cloud's field {name} has the unknown datatype {field.datatype}")
    dtype = np.dtype((">" if message.is_bigendian else "<") + _DATATYPES[field.datatype])
    if field.offset + dtype.itemsize > message.point_step:
        raise InputError(
            f"the cloud's field {name} at offset={field.offset} does not fit "
            f"in point_step={message.point_step} bytes"
        )
    return np.ndarray(shape, dtype, message.data, field.offset, strides)
