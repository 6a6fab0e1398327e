"""Corner cases, and the per-object criteria. Those on dropout samples are Heidecker's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calib_perception.detections import Detections, Header
from calib_perception.monitor.synchronizer import TrackedFrame
from calib_perception.tracking.association import Association
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import compute_entropy_bits

MANUAL_CRITERION = "manual"
"""The criterion of the trigger service."""


@dataclass(frozen=True)
class Reason:
    """Why a frame was flagged. The fields are those of Reason.msg."""

    criterion: str
    description: str
    value: float
    threshold: float
    sensor: str = ""
    object_indices: tuple[int, ...] = ()


@dataclass(frozen=True)
class CornerCase:
    """A flagged frame: its reasons, most severe first, and its detections by sensor."""

    header: Header
    reasons: tuple[Reason, ...]
    objects: dict[str, Detections]
    severity: float = 1.0


_MAX_ADJACENT_STEP_NS = 300_000_000
"""Frames that are further apart may differ without an error."""
_IMAGE_EDGE_FRACTION, _AZIMUTH_EDGE_FRACTION = 0.02, 0.03
_CROWDING_DISTANCE_M, _CROWDING_DISTANCE_HEIGHTS = 1.5, 0.25
_DESCRIPTIONS = {
    "entropy": "scores {score:.2f}",
    "crowding": "is hard to tell from its neighbour",
    "class_spread": "has a class that varies by {value:.2f} between samples",
    "box_spread": "has a box that varies by {value:.2f} between samples",
    "mask_uncertainty": "has a mask that varies by {value:.2f} between samples",
    "appeared": "appeared, by {value:.2f} of score",
    "vanished": "vanished, by {value:.2f} of score",
    "disagreement": "scores {score:.2f}, but {sensor} does not confirm it",
}


class CriterionScores(NamedTuple):
    """One criterion's values for the N detections of a frame."""

    criterion: str
    frame: TrackedFrame
    values: Array
    """Shape (N,); NaN where the criterion does not apply."""
    weights: Array | float = 1.0
    """The frame's evidence is the weighted sum of the values."""
    ranges: Array | None = None
    """In metres, if the criterion has a better estimate than the frame."""
    other_sensor: str | None = None

    def limit_range(self, max_range: float) -> "CriterionScores":
        """Return the scores with NaN for the detections beyond `max_range` metres."""
        ranges = self.frame.ranges if self.ranges is None else self.ranges
        if (is_in_range := ranges <= max_range).all():
            return self
        return self._replace(values=np.where(is_in_range, self.values, np.nan))

    def create_reason(self, indices: Array, threshold: float, has_frame: bool) -> Reason:
        """Describe the detections at `indices`, and list them if the corner case has the frame."""
        frame, index = self.frame, indices[self.values[indices].argmax()]
        detections, value = frame.detections, float(self.values[index])
        (x, y), range_m = detections.aligned_boxes[index, :2], frame.ranges[index]
        location = f"{range_m:.0f} m" if detections.is_3d else f"pixel ({x:.0f}, {y:.0f})"
        fields = {"value": value, "score": detections.scores[index], "sensor": self.other_sensor}
        text = f"a {detections.classes[index]} at {location} "
        text += _DESCRIPTIONS[self.criterion].format(**fields)
        if len(indices) > 1:
            text += f" (and {len(indices) - 1} more)"
        object_indices = tuple(indices.tolist()) if has_frame else ()
        return Reason(self.criterion, text, value, threshold, frame.sensor, object_indices)


def score_frame(frame: TrackedFrame) -> Iterator[CriterionScores]:
    """Yield the criteria that need only one frame."""
    scores = frame.detections.scores
    yield CriterionScores("entropy", frame, compute_entropy_bits(scores))
    yield CriterionScores("crowding", frame, _compute_crowding(frame.detections))
    if samples := frame.detections.samples:
        yield CriterionScores("class_spread", frame, samples.class_spread)
        yield CriterionScores("box_spread", frame, samples.box_spread, scores)
        if samples.mask_uncertainty is not None:
            yield CriterionScores("mask_uncertainty", frame, samples.mask_uncertainty, scores)


def _compute_crowding(detections: Detections) -> Array:
    """Return the probability that an object and a neighbour both exist: groups are miscounted."""
    x, y = detections.aligned_boxes[:, :2].T
    distances = np.hypot(x[:, None] - x, y[:, None] - y)
    if detections.is_3d:
        is_near = distances < _CROWDING_DISTANCE_M
    else:  # in an image, objects of similar height are at a similar range
        heights = detections.boxes[:, 3:4]
        is_near = np.hypot(distances, heights - heights.T) < _CROWDING_DISTANCE_HEIGHTS * heights
    np.fill_diagonal(is_near, False)
    return detections.scores * (is_near * detections.scores).max(axis=1, initial=0)


def score_track_changes(
    frame: TrackedFrame, previous: TrackedFrame, association: Association
) -> Iterator[CriterionScores]:
    """Yield `appeared` and `vanished`: how much higher a track scores in one of the two frames."""
    if frame.time.compute_offset_ns(previous.time) > _MAX_ADJACENT_STEP_NS:
        return
    indices, previous_indices = association.indices, association.previous_indices
    for criterion, scored_frame, matched, other_scores in (
        ("appeared", frame, indices, previous.detections.scores[previous_indices]),
        ("vanished", previous, previous_indices, frame.detections.scores[indices]),
    ):
        changes = scored_frame.detections.scores.copy()
        changes[matched] = np.maximum(changes[matched] - other_scores, 0)
        changes[_is_at_edge(scored_frame.detections)] = 0
        yield CriterionScores(criterion, scored_frame, changes, changes)


def _is_at_edge(detections: Detections) -> Array:
    """Return whether each object may be crossing the limit of the sensor's field of view."""
    size, sector_counts = detections.image_size, detections.sensor_statistics.points_per_sector
    if size is not None:
        offsets = np.abs(detections.boxes[:, 0] - size[0] / 2) + detections.boxes[:, 2] / 2
        return offsets > (0.5 - _IMAGE_EDGE_FRACTION) * size[0]
    if sector_counts is None or sector_counts.all():
        return np.zeros(len(detections), bool)
    return ~is_scanned(detections.boxes, sector_counts, _AZIMUTH_EDGE_FRACTION)


def is_scanned(directions: Array, points_per_sector: Array, margin: float = 0.0) -> Array:
    """Return whether the lidar has returns `margin` revolutions around each direction, (N, >=2)."""
    azimuths = np.arctan2(directions[:, 1], directions[:, 0]) / (2 * np.pi) + 0.5
    sectors = np.floor(np.add.outer([-margin, margin], azimuths) * len(points_per_sector))
    return points_per_sector.take(sectors.astype(int), mode="wrap").all(axis=0)
