"""All metrics of one set of detections, by class and by range, with AP by KITTI's protocol."""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from calib_perception.errors import InputError
from calib_perception.evaluation.calibration_metrics import CalibrationEvaluator
from calib_perception.evaluation.estimates import (
    MetricEstimate,
    MetricEstimates,
    create_ap_key,
    resample_drives,
)
from calib_perception.ground_truth import Difficulty
from calib_perception.metrics.labelled import LabelledFrames, compute_ranges, match_detections
from calib_perception.metrics.matching import MatchRule
from calib_perception.metrics.resampling import Resamples
from calib_perception.metrics.scores import compute_ap, compute_precision_curve
from calib_perception.utils.arrays import Array

_RANGE_EDGES_M, _HEIGHT_EDGES_PX = (0, 20, 40, 60, np.inf), (0, 25, 50, 100, np.inf)
_DIFFICULTIES = Difficulty.MODERATE, Difficulty.EASY, Difficulty.HARD
_CAR_IOU = 0.7


@dataclass(frozen=True)
class ClassMetrics:
    """One class's metrics: overall, by box parameter, and by range (in 2D, by box height)."""

    figures: MetricEstimates
    targets: dict[str, MetricEstimates]
    ranges: dict[str, MetricEstimates]
    curves: dict[str, Any]


class _ApEvaluator:
    """The published detections, matched under one rule at one difficulty."""

    def __init__(self, data: LabelledFrames, rule: MatchRule, difficulty: Difficulty) -> None:
        views = {"iou": "bev" if data.detections.is_3d else "2d", "solid_iou": "3d"}
        self.key = create_ap_key(views.get(rule.kind, rule.kind), rule.threshold, difficulty)
        self.is_car_only = rule.kind in views and rule.threshold == _CAR_IOU
        self._data = data
        self._matches = match_detections(data, rule, difficulty, data.is_published)

    def evaluate_class(
        self, class_name: str, resamples: Resamples, low: float = 0, high: float = np.inf
    ) -> tuple[MetricEstimate, Array] | None:
        """Return the AP and precision curve for ranges in [low, high), or None without labels."""
        detections, labels, matches = self._data.detections, self._data.labels, self._matches
        label_mask = matches.is_label_counted & (labels.classes == class_name)
        mask = matches.is_counted & (detections.classes == class_name)
        if (low, high) != (0, np.inf):
            label_ranges = compute_ranges(labels.aligned_boxes, detections.is_3d)
            matched_ranges = np.append(label_ranges, 0)[matches.matched_labels]
            ranges = np.where(matches.is_true_positive, matched_ranges, self._data.distances)
            label_mask &= (low <= label_ranges) & (label_ranges < high)
            mask &= (low <= ranges) & (ranges < high)
        if not (label_count := int(label_mask.sum())):
            return None
        label_counts = resamples.select(labels.frame_indices[label_mask]).sum()
        scores, outcomes = detections.scores[mask], matches.is_true_positive[mask]
        resamples = resamples.select(detections.frame_indices[mask])
        curves = compute_precision_curve(scores, outcomes, label_counts, resamples)
        return MetricEstimate.from_bootstrap(compute_ap(curves), label_count), curves[0]


def measure(data: LabelledFrames, rule: MatchRule = MatchRule()) -> dict[str, ClassMetrics]:
    """Compute the metrics of each class. A metric with too few detections is omitted."""
    resamples, is_3d = resample_drives(data.drives)[0], data.detections.is_3d
    calibration = CalibrationEvaluator(data, rule, resamples)
    standard_rules = product(("iou", "solid_iou") if is_3d else ("iou",), (0.5, _CAR_IOU))
    rules = dict.fromkeys([rule, *(MatchRule(*fields) for fields in standard_rules)])
    difficulties = _DIFFICULTIES if data.labels.difficulties.any() else _DIFFICULTIES[:1]
    primary, *secondary = (_ApEvaluator(data, *case) for case in product(rules, difficulties))
    edges, unit = (_RANGE_EDGES_M, "m") if is_3d else (_HEIGHT_EDGES_PX, "px tall")
    metrics_by_class = {}
    for class_name in data.classes:
        is_class = data.detections.classes == class_name
        curves, average_precisions, ranges = calibration.compute_curves(is_class), {}, {}
        for ap in (primary, *(e for e in secondary if class_name == "car" or not e.is_car_only)):
            if result := ap.evaluate_class(class_name, resamples):
                average_precisions[ap.key], precisions = result
                curves.setdefault("precision", precisions.tolist())
        for low, high in pairwise(edges):
            is_in_range = (low <= data.distances) & (data.distances < high)
            metrics = calibration.compute_metrics(is_class & is_in_range)
            if result := primary.evaluate_class(class_name, resamples, low, high):
                metrics = {primary.key: result[0]} | metrics
            if metrics:
                span = f"over {low}" if np.isinf(high) else f"{low} to {high}"
                ranges[f"{span} {unit}"] = metrics
        metrics = average_precisions | calibration.compute_metrics(is_class)
        targets = calibration.compute_target_metrics(is_class)
        metrics_by_class[class_name] = ClassMetrics(metrics, targets, ranges, curves)
    return metrics_by_class


def measure_calibration(
    data: LabelledFrames, rule: MatchRule = MatchRule()
) -> dict[str, MetricEstimates]:
    """Compute, by class, only the metrics that a calibration map is meant to improve."""
    evaluator = CalibrationEvaluator(data, rule, resample_drives(data.drives)[0])
    return {c: evaluator.compute_metrics(data.detections.classes == c) for c in data.classes}


def compute_car_ap(data: LabelledFrames, iou: float, max_range_m: float = np.inf) -> MetricEstimate:
    """Compute the BEV AP of cars at moderate difficulty, ignoring objects beyond `max_range_m`."""
    evaluator = _ApEvaluator(data, MatchRule("iou", iou), Difficulty.MODERATE)
    if result := evaluator.evaluate_class("car", resample_drives(data.drives)[0], 0, max_range_m):
        return result[0]
    raise InputError(f"the labels have no car that counts within max_range_m={max_range_m:g}")
