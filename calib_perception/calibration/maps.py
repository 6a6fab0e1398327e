"""A detector's calibration map, and the record of the data that it was fitted on."""

import os
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from calib_perception.calibration.components import BoxMap, QuantileMap, ScoreMap, ViewGeometry
from calib_perception.calibration.conditions import Conditions
from calib_perception.calibration.drift import InputRanges
from calib_perception.calibration.shift import Shift
from calib_perception.detections import ColumnsT, Detections
from calib_perception.errors import InputError
from calib_perception.metrics.matching import MatchRule
from calib_perception.utils.arrays import Array
from calib_perception.utils.class_names import ClassNameMap

INTERVAL_LEVEL = 0.9


@dataclass(frozen=True)
class MapProvenance:
    """The detector and data that a map was fitted on. Tuples of counts follow `classes`."""

    model_id: str
    targets: tuple[str, ...]
    classes: tuple[str, ...]
    detection_counts: tuple[int, ...]
    match_counts: tuple[int, ...]
    drive_count: int
    frame_count: int
    drive_hashes: tuple[int, ...] = ()
    match_rule: MatchRule = MatchRule()
    class_map: ClassNameMap = ClassNameMap()
    topic: str | None = None
    """Of an external detector's output."""
    frame_id: str | None = None
    input_ranges: InputRanges = field(default_factory=dict)
    caveat: str | None = None
    """The limitations of a map that was fitted without labels."""

    @staticmethod
    def hash_drive_names(drives: Array) -> tuple[int, ...]:
        """Return the CRC-32 of each distinct name, by which an evaluation detects reused drives."""
        return tuple(zlib.crc32(os.fsencode(name)) for name in np.unique(drives).tolist())

    def count_fitted_drives(self, drives: Array) -> int:
        """Count the distinct names in `drives` that the map was fitted on."""
        return len(set(self.drive_hashes).intersection(self.hash_drive_names(drives)))


@dataclass(frozen=True, eq=False)
class CalibrationMap:
    """Converts one model's raw output to calibrated scores, covariances and intervals."""

    provenance: MapProvenance
    methods: dict[str, str]
    """The method that was selected for each component, for display."""
    conditions: Conditions
    scores: ScoreMap
    boxes: BoxMap
    shift: Shift = Shift()
    quantiles: QuantileMap | None = None
    id: str = "unsaved"

    @property
    def is_covariance_source(self) -> bool:
        """Whether the map predicts a covariance without a raw one."""
        return self.boxes.correlations is not None

    def apply(self, detections: ColumnsT, level: float = INTERVAL_LEVEL) -> ColumnsT:
        """Return the calibrated detections in descending score, with intervals at `level`."""
        return self.rescored(detections, level).sort_by_score()

    def rescored(self, detections: ColumnsT, level: float = INTERVAL_LEVEL) -> ColumnsT:
        """Calibrate like `apply`, in the same order. It reads raw values, so it is idempotent."""
        self.require_model(detections.model_id)
        if not len(detections):
            return self._calibrate_empty(detections)
        if detections.targets != self.provenance.targets:
            expected, actual = map(", ".join, (self.provenance.targets, detections.targets))
            raise InputError(f"the map is for boxes of {expected}, not of {actual}")
        if not self.is_covariance_source and detections.raw_covariances is None:
            raise InputError("the map scales the detector's covariance, and the input has none")
        view = ViewGeometry.from_detections(detections)
        indices = self.get_class_indices(detections.classes)
        design = self.conditions.build_design(detections)
        covariances = self.boxes.apply(detections.raw_covariances, indices, design, view)
        calibrated = replace(
            detections,
            map_id=self.id,
            scores=self.scores.apply(detections.raw_scores, indices, design),
            aligned_boxes=self.shift.apply(detections.raw_aligned_boxes),
            covariances=covariances,
            intervals=None,
            interval_level=None,
        )
        if not self.quantiles:
            return calibrated
        intervals = self.quantiles.compute_intervals(calibrated.boxes, covariances, indices, level)
        return replace(calibrated, intervals=intervals, interval_level=level)

    def get_class_indices(self, classes: Array) -> Array:
        """Return the components' row for each class name: the pooled row for an unknown one."""
        pooled_index = len(self.provenance.classes)
        return np.array([self._indices.get(name, pooled_index) for name in classes.tolist()], int)

    def require_model(self, model_id: str) -> None:
        """Raise InputError unless the map was fitted for `model_id`."""
        if model_id != self.provenance.model_id:
            raise InputError(f"the map is for model {self.provenance.model_id}, not for {model_id}")

    def _calibrate_empty(self, detections: Any) -> Any:
        """An empty list of boxes may be 2D or 3D, so it takes the map's type."""
        covariances = np.empty((0, *[len(self.provenance.targets)] * 2))
        if isinstance(detections, Detections) and detections.targets != self.provenance.targets:
            boxes = covariances[..., 0]
            detections = Detections.plain([], [], boxes, detections.model_id, detections.header)
        return replace(detections, covariances=covariances, map_id=self.id)

    @cached_property
    def _indices(self) -> dict[str, int]:
        """By class name. A map fitted on KITTI's labels has underscores in place of spaces."""
        indices = {name: index for index, name in enumerate(self.provenance.classes)}
        return {name.replace("_", " "): index for name, index in indices.items()} | indices
