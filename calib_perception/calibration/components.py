"""The components of a calibration map: its score, box and quantile maps.

Their arrays have C rows: one for each class, and a last one for all classes pooled.
`class_indices`, shape (N,), gives each detection's row, and `design`, shape (N, F), is the design
matrix of `Conditions`. A box has D fields. The components' field names are keys in the map file.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtr

from calib_perception.detections import DetectionColumns
from calib_perception.geometry.boxes import project_onto_heading
from calib_perception.geometry.covariance import compute_box_bases, transform_covariances
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import logit

MIN_SLOPE = 1e-3
"""Preserves the ranking within a class where the data would flatten or reverse it."""
QUANTILE_LEVELS = np.array([0.005, 0.01, *np.arange(1, 40) / 40, 0.99, 0.995])
_MIN_QUANTILE_SAMPLES = 50


@dataclass(frozen=True, eq=False)
class ScoreMap:
    """logit(score) = slopes * curve(logit(raw score)) + weights . design, with weights (C, F)."""

    slopes: Array
    weights: Array
    knots: Array
    """Raw logits, shape (K,). With K = 0, the curve is the identity."""
    curves: Array
    """Logits at the knots, shape (C, K)."""

    def __post_init__(self) -> None:
        is_monotonic = (np.diff(self.knots) > 0).all() and (np.diff(self.curves) >= 0).all()
        if not (is_monotonic and (self.slopes > 0).all()) or len(self.knots) == 1:
            raise ValueError("scores: slopes must be positive, and knots and curves must increase")

    @classmethod
    def create_identity(cls, class_count: int, feature_count: int) -> "ScoreMap":
        """Create the map that leaves scores unchanged."""
        weights = np.zeros((class_count, feature_count))
        return cls(np.ones(class_count), weights, np.empty(0), np.empty((class_count, 0)))

    def apply(self, raw_scores: Array, class_indices: Array, design: Array) -> Array:
        """Return calibrated scores, shape (N,)."""
        offsets = np.einsum("nf,nf->n", design, self.weights.take(class_indices, 0))
        logits = self.evaluate_curve(logit(raw_scores), class_indices)
        return expit(self.slopes[class_indices] * logits + offsets)

    def evaluate_curve(self, logits: Array, class_indices: Array) -> Array:
        """Interpolate each class's curve at raw `logits`, shape (N,)."""
        if not len(self.knots):
            return logits
        positions = np.interp(logits, self.knots, np.arange(len(self.knots)))
        segments = np.minimum(positions.astype(int), len(self.knots) - 2)
        low, high = self.curves[class_indices, segments], self.curves[class_indices, segments + 1]
        return low + (high - low) * (positions - segments) + MIN_SLOPE * logits


@dataclass(frozen=True, eq=False)
class ViewGeometry:
    """The local axes of N boxes: longitudinal and lateral first, both pointing from the sensor.

    Each box is thus mirrored so that its occluded end and side are the positive ones.
    """

    axes: Array
    """From the local axes to the header's frame, shape (N, D, D)."""
    error_scales: Array
    """1 in 3D, and the box's size in an image, shape (N, D)."""
    rays: Array
    """The unit line of sight in the first two local axes, shape (N, 2). Zero in an image."""

    @classmethod
    def from_detections(cls, detections: DetectionColumns) -> "ViewGeometry":
        """Compute the geometry of the raw boxes."""
        boxes, count = detections.raw_aligned_boxes, len(detections)
        if not detections.is_3d:
            axes = np.broadcast_to(np.eye(4), (count, 4, 4))
            return cls(axes, np.maximum(boxes[:, [2, 3, 2, 3]], 1), np.zeros((count, 2)))
        signs = np.ones((count, 7))
        longitudinal, lateral = project_onto_heading(boxes, boxes[:, 6])
        signs[:, 0], signs[:, 1] = np.copysign(1, longitudinal), np.copysign(1, lateral)
        signs[:, 6] = signs[:, 0] * signs[:, 1]
        ranges = np.maximum(np.hypot(longitudinal, lateral), 1e-3)
        axes = compute_box_bases(boxes, detections.ground_alignment) * signs[:, None]
        return cls(axes, np.ones((count, 7)), (np.abs([longitudinal, lateral]) / ranges).T)

    def select(self, rows: Array) -> "ViewGeometry":
        """Return the geometry of the boxes at `rows`."""
        return ViewGeometry(self.axes[rows], self.error_scales[rows], self.rays[rows])

    def localise_vectors(self, vectors: Array) -> Array:
        """Transform box differences (N, D) to the local axes."""
        return (vectors[:, None] @ self.axes)[:, 0]

    def localise_covariances(self, covariances: Array | None) -> Array | None:
        """Transform covariances (N, D, D), if any, to the local axes."""
        return None if covariances is None else self.axes.swapaxes(1, 2) @ covariances @ self.axes


@dataclass(frozen=True, eq=False)
class BoxMap:
    """Variance factors in a box's local axes, and ray noise, each exp(weights . design).

    Constant factors with no ray noise are Feng's temperature scaling (arXiv 1909.12358).
    """

    weights: Array
    """Shape (C, F, D), or (C, F, D + 2) with noise along and across the line of sight."""
    correlations: Array | None = None
    """Replace the raw covariance for a detector that has none, shape (C, D, D)."""

    def __post_init__(self) -> None:
        if (matrices := self.correlations) is not None:
            is_symmetric = np.allclose(matrices, matrices.swapaxes(1, 2))
            if not (is_symmetric and np.linalg.eigvalsh(matrices).min() > 0):
                raise ValueError("boxes.correlations must be symmetric and positive definite")
        if (norm := np.abs(self.weights).sum(axis=1).max()) > 100:
            raise ValueError(f"boxes.weights has an L1 norm of {norm:g}, which must be at most 100")

    def apply(
        self, raw_covariances: Array | None, class_indices: Array, design: Array, view: ViewGeometry
    ) -> Array:
        """Return calibrated covariances (N, D, D) in the header's frame."""
        raw = view.localise_covariances(raw_covariances) if self.correlations is None else None
        return transform_covariances(self.apply_local(raw, class_indices, design, view), view.axes)

    def apply_local(
        self, raw_covariances: Array | None, class_indices: Array, design: Array, view: ViewGeometry
    ) -> Array:
        """Calibrate like `apply`, with the input and output covariances in the local axes."""
        sigmas = np.exp((design[:, None] @ self.weights.take(class_indices, 0))[:, 0] / 2)
        field_count = view.error_scales.shape[1]
        scales = sigmas[:, :field_count]
        if self.correlations is not None:
            raw_covariances = self.correlations.take(class_indices, 0)
            scales = scales * view.error_scales
        assert raw_covariances is not None, "a map with no correlations needs raw_covariances"
        covariances = raw_covariances * np.einsum("ni,nj->nij", scales, scales)
        if sigmas.shape[1] > field_count:
            (cos, sin), (radial, tangential) = view.rays.T, sigmas[:, field_count:].T ** 2
            covariances[:, 0, 0] += tangential + (radial - tangential) * cos * cos
            covariances[:, 1, 1] += tangential + (radial - tangential) * sin * sin
            covariances[:, 0, 1] += (radial - tangential) * cos * sin
            covariances[:, 1, 0] = covariances[:, 0, 1]
        return covariances


@dataclass(frozen=True, eq=False)
class QuantileMap:
    """Quantiles of the z-scores: box errors in standard deviations of the published Gaussian.

    Feng's isotonic regression of observed on predicted probability (arXiv 1909.12358) reduces to
    these. At conformal ranks, an interval covers at least its level for any error distribution.
    """

    sigmas: Array
    """At `QUANTILE_LEVELS`, shape (C, D, L). NaN at a level that had too few samples."""

    def __post_init__(self) -> None:
        if (np.diff(self.sigmas) < 0).any():
            raise ValueError("quantiles.sigmas must increase with the level")

    @classmethod
    def fit(cls, z_scores: Array, class_indices: Array, class_count: int) -> "QuantileMap":
        """Fit to out-of-fold z-scores (N, D). A rare class gets the pooled quantiles."""
        tables = [compute_conformal_bounds(z_scores, QUANTILE_LEVELS)] * class_count
        for index in np.flatnonzero(np.bincount(class_indices) >= _MIN_QUANTILE_SAMPLES):
            class_z_scores = z_scores[class_indices == index]
            tables[index] = compute_conformal_bounds(class_z_scores, QUANTILE_LEVELS)
        return cls(np.array(tables).swapaxes(1, 2))

    def evaluate_cdf(self, z_scores: Array, class_index: int) -> Array:
        """Evaluate the calibrated CDF, which is the isotonic map, at z-scores (N, D)."""
        if not (is_known := ~np.isnan(self.sigmas[class_index, 0])).any():
            return ndtr(z_scores)
        levels = QUANTILE_LEVELS[is_known]
        columns = zip(z_scores.T, self.sigmas[class_index][:, is_known], strict=True)
        return np.column_stack([np.interp(z, quantiles, levels, 0, 1) for z, quantiles in columns])

    def compute_intervals(
        self, boxes: Array, covariances: Array, class_indices: Array, level: float
    ) -> Array:
        """Return bounds (N, D, 2) with the coverage `level`, rounded up to a stored level."""
        if (low := QUANTILE_LEVELS.searchsorted((1 - level) / 2 + 1e-9) - 1) < 0:
            return np.full((*boxes.shape, 2), np.nan)
        bounds = self.sigmas[..., [low, -1 - low]].take(class_indices, 0)
        return boxes[..., None] + np.sqrt(covariances.diagonal(0, 1, 2))[..., None] * bounds


def compute_conformal_bounds(samples: Array, levels: Array) -> Array:
    """Return quantiles along axis 0, with ranks rounded away from the median; NaN if too few."""
    padding = np.full((1, *samples.shape[1:]), np.nan)
    ranks = np.round((len(samples) + 1) * levels, 9)
    ranks = np.where(levels < 0.5, np.floor(ranks), np.ceil(ranks)).astype(int)
    return np.concatenate([padding, np.sort(samples, axis=0), padding])[ranks]
