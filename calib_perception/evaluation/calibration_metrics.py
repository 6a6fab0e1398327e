"""Calibration metrics of scores, covariances and intervals, with bootstrap intervals."""

from typing import Any

import numpy as np

from calib_perception.evaluation.estimates import MetricEstimate, MetricEstimates, create_estimates
from calib_perception.metrics import gaussians
from calib_perception.metrics.labelled import LabelledFrames, compute_box_errors, match_detections
from calib_perception.metrics.matching import MatchRule
from calib_perception.metrics.resampling import Resamples
from calib_perception.metrics.scores import (
    compute_brier_score,
    compute_reliability,
    compute_score_ece,
    estimate_ece_noise,
)
from calib_perception.utils.arrays import Array

MIN_ECE_SCORE = 0.1
"""Score ECE excludes lower scores, which are numerous and trivially well calibrated."""
_MIN_SAMPLES = 10


class CalibrationEvaluator:
    """Matches once, then evaluates the detections that a `mask`, shape (N,), selects."""

    def __init__(self, data: LabelledFrames, rule: MatchRule, frame_resamples: Resamples) -> None:
        self._detections, self._matches = data.detections, match_detections(data, rule)
        self._resamples = frame_resamples.select(data.frame_indices)
        self._has_error = rows = self._matches.is_true_positive & data.is_published
        self._errors = errors = compute_box_errors(data, self._matches)[rows]
        """Box errors, shape (M, D), for the M published true positives."""
        self._z_scores: Array | None = None
        self._object_values: dict[str, Array] = {}
        """Shape (M,), by the key of the metric that is their mean. `_target_values` are (M, D)."""
        self._target_values = {"bias": errors}
        if data.detections.covariances is not None and rows.any():
            covariances = data.detections.covariances[rows]
            self._z_scores = gaussians.compute_z_scores(errors, covariances)
            self._object_values = {
                "ellipse_90_coverage": gaussians.is_inside_ellipse(errors, covariances),
                "nll": gaussians.compute_nll(errors[:, :2], covariances[:, :2, :2]),
                "box_nll": gaussians.compute_nll(errors, covariances),
                "energy_score": gaussians.compute_energy_score(errors, covariances),
                "sharpness": gaussians.compute_sharpness(covariances),
            }
            self._target_values["sigma"] = np.sqrt(covariances.diagonal(0, 1, 2))
        intervals = data.detections.intervals
        if intervals is not None and np.isfinite(bounds := intervals[rows]).any():
            label_boxes = data.detections.boxes[rows] + errors
            is_inside = ~((label_boxes < bounds[..., 0]) | (label_boxes > bounds[..., 1]))
            self._object_values["interval_coverage"] = is_inside.mean(axis=1)
            self._target_values["interval_coverage"] = is_inside

    def compute_metrics(self, mask: Array) -> MetricEstimates:
        """Compute the metrics of the scores and of the box centres."""
        metrics = {}
        scores, outcomes, resamples = self._select_scores(mask, MIN_ECE_SCORE)
        if (count := len(scores)) >= _MIN_SAMPLES:
            ece = compute_score_ece(scores, outcomes, resamples)
            metrics["score_ece"] = MetricEstimate.from_bootstrap(ece, count)
            metrics["score_ece_noise"] = MetricEstimate(estimate_ece_noise(scores), count)
        scores, outcomes, resamples = self._select_scores(mask)
        if len(scores) >= _MIN_SAMPLES:
            brier_scores = compute_brier_score(scores, outcomes, resamples)
            metrics["brier"] = MetricEstimate.from_bootstrap(brier_scores, len(scores))
        rows, resamples = self._select_errors(mask)
        if self._z_scores is None or len(rows) < _MIN_SAMPLES:
            return metrics
        means = {key: resamples.mean(values[rows]) for key, values in self._object_values.items()}
        centre_z_scores = self._z_scores[rows, :2].T
        curves = [gaussians.compute_quantile_curve(z, resamples) for z in centre_z_scores]
        constant_nll = gaussians.compute_constant_nll(self._errors[rows], resamples)
        results = {
            "ellipse_90_coverage": means["ellipse_90_coverage"],
            "quantile_ece": gaussians.compute_quantile_ece(np.array(curves)).mean(axis=0),
            "nats_over_constant": constant_nll - means["nll"],
        }
        return metrics | create_estimates(results | means, len(rows))

    def compute_target_metrics(self, mask: Array) -> dict[str, MetricEstimates]:
        """Compute the metrics of each box parameter."""
        rows, resamples = self._select_errors(mask)
        if len(rows) < _MIN_SAMPLES:
            return {}
        metrics = {}
        for column, target in enumerate(self._detections.targets):
            results = {k: resamples.mean(v[rows, column]) for k, v in self._target_values.items()}
            if self._z_scores is not None:
                curves = gaussians.compute_quantile_curve(self._z_scores[rows, column], resamples)
                results["quantile_ece"] = gaussians.compute_quantile_ece(curves)
            metrics[target] = create_estimates(results, len(rows))
        return metrics

    def compute_curves(self, mask: Array) -> dict[str, Any]:
        """Compute the reliability diagram, and the quantile curve of each box parameter."""
        curves: dict[str, Any] = {}
        scores, outcomes, resamples = self._select_scores(mask, MIN_ECE_SCORE)
        if len(scores) >= _MIN_SAMPLES:
            means, precisions, counts = compute_reliability(scores, outcomes, resamples)
            observed = map(MetricEstimate.from_bootstrap, precisions.T, map(int, counts[0]))
            curves["reliability"] = {"stated": means[0].tolist(), "observed": list(observed)}
        rows, resamples = self._select_errors(mask)
        if self._z_scores is not None and len(rows) >= _MIN_SAMPLES:
            curves["quantiles"] = {
                target: gaussians.compute_quantile_curve(z, resamples)[0].tolist()
                for target, z in zip(self._detections.targets, self._z_scores[rows].T, strict=True)
            }
        return curves

    def _select_scores(self, mask: Array, min_score: float = 0) -> tuple[Array, Array, Resamples]:
        scores, matches = self._detections.scores, self._matches
        rows = mask & matches.is_counted & (scores >= min_score)
        return scores[rows], matches.is_true_positive[rows], self._resamples.select(rows)

    def _select_errors(self, mask: Array) -> tuple[Array, Resamples]:
        return np.flatnonzero(mask[self._has_error]), self._resamples.select(mask & self._has_error)
