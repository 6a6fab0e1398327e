"""Estimating box errors from the jitter of tracks, to check covariances without labels.

A finite difference along a track cancels smooth motion, and leaves the part of the error that
changes between frames. Two factors scale its variance to that of the whole error:

- Its growth from a lag of 0.1 s to 0.2 s, which is measured: 1 for independent errors, and 2 for a
  random walk. Any excess is motion.
- A constant for more persistent errors, which cannot be distinguished from motion.
"""

from collections import deque
from dataclasses import dataclass
from math import comb

import numpy as np

from calib_perception.detections import Detections, DetectionTable
from calib_perception.errors import InputProblem
from calib_perception.geometry.boxes import wrap_angle
from calib_perception.geometry.covariance import compute_squared_mahalanobis
from calib_perception.tracking.association import TrackAssociations
from calib_perception.utils.arrays import Array

PERSISTENCE_FACTOR = 3.3
"""Fitted on PointRCNN's cars."""
PERSISTENCE_BY_FIELD = np.array([1, 1, 1.1, 1.8, 1.8, 1.8, 0.7])
"""Further factors for a 3D box, from the same cars. Size errors persist the longest."""
_LAG_S, _MAX_STRIDE = 0.1, 20
_DEFAULT_GROWTH, _MIN_GROWTH_SAMPLES = 1.2, 100
SCALE_QUANTILE = 0.8
"""Association errors would dominate a mean, and a median says little about the tails."""


@dataclass(frozen=True, eq=False)
class TrackJitter:
    """Differences (N, D), scaled to keep the variance of independent errors; NaN with no track."""

    residuals: Array
    """Second differences."""
    short_lag: Array
    """Fourth differences, which cancel more motion. `long_lag` has them at twice the lag."""
    long_lag: Array

    @classmethod
    def from_tracks(cls, tracks: TrackAssociations) -> "TrackJitter":
        """Compute the differences along every track, in the sensor's frame."""
        if tracks.period_s > 1.5 * _LAG_S:  # Already the long lag, at which motion matters more.
            return cls(*[_compute_differences(tracks, 2, 1)] * 3)
        stride = min(round(_LAG_S / tracks.period_s), _MAX_STRIDE)
        stencils = (1, stride), (2, stride), (2, 2 * stride)
        return cls(*(_compute_differences(tracks, *stencil) for stencil in stencils))


def estimate_inflation(short_lag: Array, long_lag: Array) -> float:
    """Estimate error variance over jitter variance, from the differences' squared norms (N,)."""
    is_valid = np.isfinite(short_lag + long_lag)
    if is_valid.sum() < _MIN_GROWTH_SAMPLES:
        return PERSISTENCE_FACTOR * _DEFAULT_GROWTH
    short, long = np.quantile([short_lag[is_valid], long_lag[is_valid]], SCALE_QUANTILE, axis=1)
    return PERSISTENCE_FACTOR * float(np.clip(long / max(short, 1e-18), 1, 2))


def _compute_differences(tracks: TrackAssociations, radius: int, stride: int) -> Array:
    neighbours, total = tracks.get_neighbours(radius, stride), np.zeros_like(tracks.boxes)
    weights = np.array([(-1) ** i * comb(2 * radius, i) for i in range(2 * radius + 1)])
    for weight, rows in zip(weights / np.linalg.norm(weights), neighbours, strict=True):
        offsets = tracks.boxes[rows] - tracks.boxes
        offsets[:, 6:] = wrap_angle(offsets[:, 6:], np.pi)
        total += weight * offsets
    return np.where(neighbours.min(axis=0)[:, None] >= 0, tracks.rotate_to_sensor(total), np.nan)


MIN_STEPS = 200
_MIN_RATIO, _MAX_RATIO, _MIN_SCORE = 0.25, 2.5, 0.5
_BATCH_FRAMES, _WINDOW_BATCHES = 30, 20


@dataclass(frozen=True)
class TrackAgreement:
    """The centre variance that the tracks imply, over the published variance."""

    variance_ratio: float
    step_count: int

    @classmethod
    def from_distances(cls, distances: Array) -> "TrackAgreement | None":
        """Estimate the ratio from `compute_jitter_distances`, or return None for too few steps."""
        if (step_count := distances.shape[1]) < MIN_STEPS:
            return None
        ratio = np.quantile(distances[0], SCALE_QUANTILE) / (-2 * np.log(1 - SCALE_QUANTILE))
        return cls(float(ratio * estimate_inflation(*distances[1:])), step_count)

    def __str__(self) -> str:
        detail = f"they imply {self.variance_ratio:.2g} times the variance"
        result = self.problem or f"the covariance agrees with the tracks: {detail}"
        return f"Over {self.step_count} steps, {result}. Tracks cannot reveal a constant bias."

    @property
    def problem(self) -> InputProblem | None:
        """The diagnostic for a ratio outside its limits."""
        if _MIN_RATIO <= self.variance_ratio <= _MAX_RATIO:
            return None
        return InputProblem(
            "the covariance disagrees with the tracks",
            f"they imply {self.variance_ratio:.2g} times the variance. Fit a calibration map for "
            "this sensor, with calibrate --no-labels if there are no labels",
        )


def compute_jitter_distances(detections: DetectionTable, jitter: TrackJitter) -> Array:
    """Return squared Mahalanobis distances (3, M) of `jitter`, for confident tracked centres."""
    rows = np.flatnonzero((detections.scores >= _MIN_SCORE) & np.isfinite(jitter.residuals[:, 0]))
    if not len(rows) or detections.covariances is None:
        return np.empty((3, 0))
    covariances = detections.covariances[rows, :2, :2]
    differences = jitter.residuals, jitter.short_lag, jitter.long_lag
    return np.array([compute_squared_mahalanobis(d[rows, :2], covariances) for d in differences])


class AgreementMonitor:
    """Estimates the agreement over about the last minute of a stream, once per batch of frames."""

    def __init__(self) -> None:
        self._agreement: TrackAgreement | None = None
        self._batch: list[Detections] = []
        self._distances: deque[Array] = deque(maxlen=_WINDOW_BATCHES)

    def add_frame(self, detections: Detections) -> TrackAgreement | None:
        """Add a frame, and return the latest estimate, if any."""
        self._batch.append(detections.filter_by_score(_MIN_SCORE / 2))
        if len(self._batch) == _BATCH_FRAMES:
            jitter = TrackJitter.from_tracks(TrackAssociations.from_frames(self._batch))
            table, self._batch = DetectionTable.from_frames(self._batch), []
            self._distances.append(compute_jitter_distances(table, jitter))
            self._agreement = TrackAgreement.from_distances(np.hstack(self._distances))
        return self._agreement
