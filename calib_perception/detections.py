"""Detections as arrays: one frame's in 2D or 3D, and many frames' as a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from calib_perception.errors import InvalidValueError
from calib_perception.samples import SampleStatistics
from calib_perception.utils.arrays import Array

SCORE_FLOOR = 0.05
"""Detections below this calibrated score are not published on `objects`."""
BOX_3D_FIELDS = ("x", "y", "z", "length", "width", "height", "yaw")
"""In metres and radians."""
BOX_2D_FIELDS = ("cx", "cy", "width", "height")
"""In pixels."""
_MAX_BOX_VALUE = 1e8
_IDENTITY = np.eye(3)

ColumnsT = TypeVar("ColumnsT", bound="DetectionColumns")


@dataclass(frozen=True)
class Header:
    """The stamp and coordinate frame of a sensor's frame, as in std_msgs/Header."""

    stamp_ns: int
    frame_id: str


@dataclass(frozen=True, eq=False)
class SensorStatistics:
    """A summary of one scan or image, for detecting sensor faults."""

    checksum: int | None = None
    """CRC-32 of the sensor's payload."""
    points_per_sector: Array | None = None
    """Lidar returns in equal sectors of azimuth, anticlockwise from -x."""
    brightness: float | None = None
    """The image's mean, in [0, 1]."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectionColumns:
    """N detections, with D box fields each: what one frame and a table have in common.

    The ground-aligned frame is the header's frame, rotated about its origin so that z is the
    ground normal. Boxes are kept in it, and `boxes` converts them for output. Calibration
    replaces `scores`, `aligned_boxes` and `covariances`, and never changes a `raw_` column.
    """

    model_id: str
    model_classes: tuple[str, ...] = ()
    map_id: str | None = None
    """Of the calibration map that was applied."""
    classes: Array
    """Lower-case names, shape (N,)."""
    scores: Array
    """The probability of being a true positive, shape (N,)."""
    raw_scores: Array
    aligned_boxes: Array
    """Shape (N, D), in the ground-aligned frame or in pixels."""
    raw_aligned_boxes: Array
    covariances: Array | None = None
    """Of the error of `boxes`, given a true positive, shape (N, D, D)."""
    raw_covariances: Array | None = None
    intervals: Array | None = None
    """Bounds on each field of `boxes`, shape (N, D, 2), with the coverage `interval_level`."""
    interval_level: float | None = None
    samples: SampleStatistics | None = None
    """None for a network without dropout."""

    # Calibration reads these from any type. A subclass that has one takes it as an argument.
    is_3d: bool = field(default=False, init=False)
    ground_alignment: Array = field(default_factory=lambda: _IDENTITY, init=False)
    """The rotation from the header's frame to the ground-aligned frame, shape (3, 3)."""
    point_counts: Array | None = field(default=None, init=False)
    """Lidar returns inside each box, shape (N,)."""
    image_size: Array | None = field(default=None, init=False)
    """Width and height in pixels, shape (2,)."""

    _ROW_FIELDS: ClassVar[tuple[str, ...]] = (
        *("classes", "scores", "aligned_boxes", "covariances", "intervals"),
        *("raw_scores", "raw_aligned_boxes", "raw_covariances"),
    )
    """The arrays that have a row for each detection."""

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the D box fields."""
        return BOX_3D_FIELDS if self.is_3d else BOX_2D_FIELDS

    @cached_property
    def boxes(self) -> Array:
        """Shape (N, D), in the header's frame. Yaw is about the ground normal."""
        if not self.is_3d or self.ground_alignment is _IDENTITY:
            return self.aligned_boxes
        centres = (self.aligned_boxes[:, None, :3] @ self.ground_alignment)[:, 0]
        return np.hstack([centres, self.aligned_boxes[:, 3:]])

    def select(self: ColumnsT, rows: Array) -> ColumnsT:
        """Return the detections that a boolean mask or an index array selects."""
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return replace(self, **self._take_rows(indices, self._ROW_FIELDS))

    def sort_by_score(self: ColumnsT) -> ColumnsT:
        """Return the detections in descending score. The sort is stable."""
        return self.select((-self.scores).argsort(kind="stable"))

    def filter_by_score(self: ColumnsT, min_score: ArrayLike) -> ColumnsT:
        """Return the detections at or above `min_score`, a scalar or of shape (N,)."""
        return self.select(self.scores >= np.asarray(min_score))

    def remove_calibration(self: ColumnsT) -> ColumnsT:
        """Return the detections with their raw values, in the same order."""
        if self.map_id is None:
            return self
        return replace(
            self,
            map_id=None,
            scores=self.raw_scores,
            aligned_boxes=self.raw_aligned_boxes,
            # A 2D raw covariance is the spread of the dropout samples, not of the error.
            covariances=self.raw_covariances if self.is_3d else None,
            intervals=None,
            interval_level=None,
        )

    def _take_rows(self, indices: Array, names: Sequence[str]) -> dict[str, Any]:
        columns = vars(self)
        taken = {
            name: columns[name].take(indices, 0) for name in names if columns[name] is not None
        }
        return taken | {"samples": self.samples and self.samples.select(indices)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections(DetectionColumns):
    """One frame's detections. A pipeline returns them in descending score."""

    header: Header
    sensor_statistics: SensorStatistics = SensorStatistics()

    @staticmethod
    def plain(
        classes: ArrayLike,
        scores: ArrayLike,
        boxes: ArrayLike,
        model_id: str = "external",
        header: Header = Header(0, ""),
    ) -> "Detections":
        """Create `Detections3D` from boxes of shape (N, 7), or `Detections2D` from (N, 4)."""
        classes, scores = np.asarray(classes, str), np.asarray(scores, float)
        boxes = validate_boxes(boxes)
        if not len(classes) == len(scores) == len(boxes):
            raise InvalidValueError(
                f"{len(classes)} classes, {len(scores)} scores and {len(boxes)} boxes"
            )
        if not (is_valid := (scores >= 0) & (scores <= 1)).all():
            raise InvalidValueError(f"score={scores[~is_valid][0]:g} must be from 0 to 1")
        return (Detections3D if boxes.shape[1] == len(BOX_3D_FIELDS) else Detections2D)(
            header=header,
            model_id=model_id,
            classes=classes,
            scores=scores,
            raw_scores=scores,
            aligned_boxes=boxes,
            raw_aligned_boxes=boxes,
        )

    def drop_objects(self) -> "Detections":
        """Return the frame with no detections and only the columns that are required."""
        empty: dict[str, Any] = dict.fromkeys((*self._ROW_FIELDS, "samples"))
        return replace(self, **empty | _EMPTY_COLUMNS[self.targets])


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections2D(Detections):
    """Boxes of `BOX_2D_FIELDS` in one image."""

    image_size: Array | None = None
    masks: Array | None = None
    """`Mask` objects, shape (N,)."""

    _ROW_FIELDS = (*DetectionColumns._ROW_FIELDS, "masks")


@dataclass(frozen=True, eq=False, kw_only=True)
class Detections3D(Detections):
    """Boxes of `BOX_3D_FIELDS` in one scan."""

    is_3d: bool = field(default=True, init=False)
    ground_alignment: Array = field(default_factory=lambda: _IDENTITY)
    point_counts: Array | None = None
    flip_probabilities: Array | None = None
    """The probability that yaw is off by pi, which its variance excludes, shape (N,)."""

    _ROW_FIELDS = (*DetectionColumns._ROW_FIELDS, "point_counts", "flip_probabilities")


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectionTable(DetectionColumns):
    """Many frames' detections. `ground_alignment` and `image_size` have a row for each."""

    is_3d: bool = True
    frame_indices: Array
    """The frame of each detection, ascending, shape (N,)."""
    frame_id: str
    """The coordinate frame of the first detection."""
    model_ids: tuple[str, ...]
    """Sorted. `model_id` joins them, for display."""
    ground_alignment: Array = field()
    point_counts: Array | None = None
    image_size: Array | None = None

    _ROW_FIELDS = (
        *DetectionColumns._ROW_FIELDS,
        *("frame_indices", "ground_alignment", "point_counts", "image_size"),
    )

    @classmethod
    def from_frames(cls, frames: Sequence[Detections]) -> "DetectionTable":
        """Concatenate frames. A column is None unless every non-empty frame has it."""
        non_empty = [frame for frame in frames if len(frame)] or [frames[0]]
        if len({frame.is_3d for frame in non_empty}) > 1:
            raise InvalidValueError("the frames mix 3D and 2D boxes")
        columns: dict[str, Any] = {}
        for name in (*DetectionColumns._ROW_FIELDS, "point_counts"):
            columns[name] = _concatenate([getattr(frame, name) for frame in non_empty])
        for name in ("ground_alignment", "image_size"):
            values = [getattr(frame, name) for frame in non_empty]
            if all(value is not None for value in values):
                columns[name] = np.repeat(values, list(map(len, non_empty)), axis=0)
        if len({frame.interval_level for frame in non_empty}) > 1:
            columns["intervals"] = None
        samples = {
            name: _concatenate([getattr(frame.samples, name, None) for frame in non_empty])
            for name in SampleStatistics.__dataclass_fields__
        }
        if samples["class_means"] is not None:
            columns["samples"] = SampleStatistics(**samples)
        model_ids = sorted({frame.model_id for frame in frames})
        return cls(
            **columns,
            is_3d=non_empty[0].is_3d,
            frame_indices=np.repeat(np.arange(len(frames)), list(map(len, frames))),
            frame_id=non_empty[0].header.frame_id,
            model_ids=tuple(model_ids),
            model_id=", ".join(model_ids),
            model_classes=tuple({name: None for frame in frames for name in frame.model_classes}),
            map_id=", ".join(sorted({frame.map_id for frame in frames if frame.map_id})) or None,
            interval_level=non_empty[0].interval_level,
        )

    def fill_frame(self, empty_frame: Detections, indices: Array) -> Detections:
        """Return `empty_frame`, from `Detections.drop_objects`, with the rows at `indices`."""
        if not len(indices):
            return empty_frame
        return replace(empty_frame, **self._take_rows(indices, DetectionColumns._ROW_FIELDS))


def validate_boxes(boxes: ArrayLike) -> Array:
    """Return `boxes` as floats of shape (N, 7) or (N, 4), or raise BadValue. [] is (0, 7)."""
    values = np.asarray(boxes, float)
    values = values.reshape(0, len(BOX_3D_FIELDS)) if values.shape == (0,) else values
    if values.shape[1:] not in ((len(BOX_3D_FIELDS),), (len(BOX_2D_FIELDS),)):
        raise InvalidValueError(f"boxes must have the shape (N, 7) or (N, 4), not {values.shape}")
    if not (np.abs(values) < _MAX_BOX_VALUE).all():
        raise InvalidValueError(f"a box has a value that is NaN or beyond {_MAX_BOX_VALUE:g}")
    sizes = values[:, 3:6] if values.shape[1] == len(BOX_3D_FIELDS) else values[:, 2:]
    if sizes.min(initial=0) < 0:
        raise InvalidValueError(f"a box has a negative size, {sizes.min():g}")
    return values


def _concatenate(arrays: Sequence[Any]) -> Any:
    """Return None if an array is None, or if the rows differ in shape."""
    row_shapes = {None if array is None else array.shape[1:] for array in arrays}
    return np.concatenate(arrays) if len(row_shapes) == 1 and None not in row_shapes else None


_EMPTY_COLUMNS: dict[tuple[str, ...], dict[str, Any]] = {
    box_fields: {"classes": np.empty(0, str)}
    | dict.fromkeys(("scores", "raw_scores"), np.empty(0))
    | dict.fromkeys(("aligned_boxes", "raw_aligned_boxes"), np.empty((0, len(box_fields))))
    for box_fields in (BOX_3D_FIELDS, BOX_2D_FIELDS)
}
"""Shared between frames, because an evaluation empties every frame."""
