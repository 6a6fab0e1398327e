"""The correction for a detector's systematic bias in range and bearing."""

from dataclasses import dataclass

import numpy as np

from calib_perception.errors import InputError
from calib_perception.geometry.boxes import project_onto_heading
from calib_perception.utils.arrays import Array

_PRIOR_COUNT = 30
_MAX_SHIFT = 0.5
_ID_SEPARATOR = "@"


@dataclass(frozen=True)
class Shift:
    """A shift of box centres. ObjectArray has no raw box, so its `map_id` carries the shift."""

    outward: float = 0.0
    """Along the line of sight, in box lengths: the occluded end is misjudged."""
    bearing: float = 0.0
    """In radians, anticlockwise about the sensor: the extrinsics or a clock are slightly off."""

    def __post_init__(self) -> None:
        if not (abs(self.outward) <= _MAX_SHIFT and abs(self.bearing) <= _MAX_SHIFT):
            values = f"outward={self.outward} and bearing={self.bearing}"
            raise ValueError(f"{values} must be in [-{_MAX_SHIFT}, {_MAX_SHIFT}]")

    def __bool__(self) -> bool:
        return bool(self.outward or self.bearing)

    @classmethod
    def fit(cls, boxes: Array, errors: Array) -> "Shift":
        """Fit medians, shrunk to 0, to ground-aligned boxes (N, 7) and centre errors (N, 3)."""
        if not len(boxes):
            return cls()
        (x, y), (true_x, true_y) = boxes[:, :2].T, (boxes[:, :2] + errors[:, :2]).T
        outward = (np.hypot(true_x, true_y) - np.hypot(x, y)) / np.maximum(boxes[:, 3], 0.1)
        bearing = np.arctan2(x * true_y - y * true_x, x * true_x + y * true_y)
        medians = np.median([outward, bearing], axis=1) * len(boxes) / (len(boxes) + _PRIOR_COUNT)
        return cls(*medians.clip(-_MAX_SHIFT, _MAX_SHIFT).round(5).tolist())

    @classmethod
    def from_map_id(cls, map_id: str) -> "Shift":
        """Parse the `id_suffix` of a message's `map_id`."""
        _, separator, values = map_id.partition(_ID_SEPARATOR)
        try:
            return cls(*map(float, values.split("/"))) if separator else cls()
        except (TypeError, ValueError):
            raise InputError(f"map_id={map_id!r} is not the id of a map") from None

    @property
    def id_suffix(self) -> str:
        """What follows the hash in a calibration map's id."""
        return f"{_ID_SEPARATOR}{self.outward}/{self.bearing}" if self else ""

    def invert(self) -> "Shift":
        """Return the shift that undoes this one."""
        return Shift(-self.outward, -self.bearing)

    def apply(self, boxes: Array) -> Array:
        """Return the shifted boxes. Both are ground-aligned, shape (N, 7)."""
        if not self:
            return boxes
        scale = 1 + self.outward * boxes[:, 3] / np.maximum(np.hypot(*boxes[:, :2].T), 1e-3)
        x, y = project_onto_heading(boxes, -self.bearing)
        return np.column_stack([x * scale, y * scale, boxes[:, 2:]])
