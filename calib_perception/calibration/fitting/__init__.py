"""Fitting a calibration map on labelled frames, and applying maps to such frames. Offline only."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calib_perception.calibration.components import BoxMap, QuantileMap
from calib_perception.calibration.conditions import Conditions
from calib_perception.calibration.drift import compute_input_ranges
from calib_perception.calibration.fitting.boxes import BoxExamples, select_box_maps
from calib_perception.calibration.fitting.cross_validation import (
    AUTO,
    FoldRows,
    Folds,
    MethodComparison,
)
from calib_perception.calibration.fitting.scores import ScoreExamples, select_score_maps
from calib_perception.calibration.map_file import round_trip_map
from calib_perception.calibration.maps import INTERVAL_LEVEL, CalibrationMap, MapProvenance
from calib_perception.calibration.shift import Shift
from calib_perception.detections import DetectionColumns, DetectionTable
from calib_perception.errors import InputError
from calib_perception.geometry.boxes import rotate_vectors
from calib_perception.geometry.covariance import transform_covariances
from calib_perception.metrics.gaussians import compute_z_scores
from calib_perception.metrics.labelled import LabelledFrames, compute_box_errors, match_detections
from calib_perception.metrics.matching import MatchRule
from calib_perception.utils.arrays import Array

log = logging.getLogger(__name__)

MIN_MATCHES = 50
_METHODS = {
    "scores": (AUTO, "temperature", "platt", "isotonic", "conditional"),
    "boxes": (AUTO, "temperature", "conditional"),
}


@dataclass(frozen=True)
class FitOptions:
    """The match rule and the methods for `fit_map`. "auto" selects by cross-validation."""

    rule: MatchRule = MatchRule()
    scores: str = AUTO
    boxes: str = AUTO
    move_boxes: bool | None = None
    """Whether to try a `Shift`. By default, only for a detector with a raw covariance."""
    min_matches: int = MIN_MATCHES

    def __post_init__(self) -> None:
        for name, methods in _METHODS.items():
            if (method := getattr(self, name)) not in methods:
                raise InputError(f"{name}={method!r} must be one of {', '.join(methods)}")


@dataclass(frozen=True, eq=False)
class CalibrationFit:
    """The map fitted on all frames, and the results of its cross-validation."""

    map: CalibrationMap
    raw: LabelledFrames
    held_out: LabelledFrames
    """Each frame, calibrated by a map that was fitted without its drive or time segment."""
    folds: Folds
    comparisons: dict[str, MethodComparison]


def fit_map(data: LabelledFrames, options: FitOptions = FitOptions()) -> CalibrationFit:
    """Select each component's method by cross-validation, and refit it on all of `data`."""
    data = data.remove_calibration()
    matches = match_detections(data, options.rule)
    is_usable = matches.is_counted & np.isin(data.detections.classes, _get_labelled_classes(data))
    detections, is_match = data.detections.select(is_usable), matches.is_true_positive[is_usable]
    require_one_model(data)
    if is_match.sum() < options.min_matches:
        counts = f"{options.min_matches} matches, and only {is_match.sum()}"
        raise InputError(f"a map needs {counts} of the {data.describe_match_failure(options.rule)}")
    matched = detections.select(is_match)
    folds = Folds.from_drives(data.drives, np.bincount(matched.frame_indices, minlength=len(data)))

    classes, indices = np.unique(detections.classes, return_inverse=True)
    conditions, class_count = Conditions.from_detections(detections), len(classes) + 1
    design, split = conditions.build_design(detections), FoldRows(folds, detections.frame_indices)
    outcomes = ScoreExamples(detections.raw_scores, indices, design, is_match)
    scores, comparison = select_score_maps(outcomes, split, class_count, conditions, options.scores)

    errors = compute_box_errors(data, matches)[is_usable][is_match]
    examples = BoxExamples.from_detections(matched, errors, indices[is_match], design[is_match])
    split = FoldRows(folds, matched.frame_indices)
    shifts, shift_comparison = [Shift()] * len(split.train_rows), None
    has_raw = examples.raw_covariances is not None
    if matched.is_3d and (has_raw if options.move_boxes is None else options.move_boxes):
        shifts, shift_comparison = _select_shifts(
            matched, errors, examples, split, class_count, conditions
        )
    shifted = [_apply_shift(examples, shift, matched) for shift in shifts]
    boxes, box_comparisons = select_box_maps(shifted, split, class_count, conditions, options.boxes)

    tests = map(BoxExamples.select, shifted, split.test_rows)
    z_scores = split.gather_results(map(_compute_z_scores, tests, boxes))
    quantiles = [
        QuantileMap.fit(z_scores[rows], examples.class_indices[rows], class_count)
        for rows in split.train_rows
    ]

    comparisons = {"scores": comparison} | box_comparisons
    comparisons |= {"shift": shift_comparison} if shift_comparison else {}
    methods = {component: result.best_method for component, result in comparisons.items()}
    provenance = build_provenance(data, classes, detections, matched, options.rule)
    *fold_maps, final_map = (
        CalibrationMap(provenance, methods, conditions, *components, id="out of fold")
        for components in zip(scores, boxes, shifts, quantiles, strict=True)
    )
    held_out = calibrate_folds(data, fold_maps, folds.fold_indices, INTERVAL_LEVEL)
    return CalibrationFit(finalise_map(final_map), data, held_out, folds, comparisons)


def require_one_model(data: LabelledFrames) -> None:
    """Raise InputError if the detections come from more than one model."""
    if len(data.detections.model_ids) > 1:
        raise InputError(f"the detections come from several models: {data.detections.model_id}")


def build_provenance(
    data: LabelledFrames,
    classes: Array,
    detections: DetectionTable,
    matched: DetectionTable,
    rule: MatchRule,
) -> MapProvenance:
    """Describe a fit to the `detections` of `data`, of which `matched` are the true positives."""
    names = tuple(classes.tolist())
    return MapProvenance(
        model_id=detections.model_id,
        targets=detections.targets,
        classes=names,
        detection_counts=tuple(int((detections.classes == name).sum()) for name in names),
        match_counts=tuple(int((matched.classes == name).sum()) for name in names),
        drive_count=len(np.unique(data.drives)),
        frame_count=len(data),
        drive_hashes=MapProvenance.hash_drive_names(data.drives),
        match_rule=rule,
        frame_id=detections.frame_id,
        input_ranges=compute_input_ranges(data.detections, data.sensor_statistics),
    )


def finalise_map(full_map: CalibrationMap) -> CalibrationMap:
    """Drop the conditions that no component uses, and round the map as its file does."""
    scores, boxes = full_map.scores, full_map.boxes
    is_used = scores.weights.any(axis=0) | boxes.weights.any(axis=(0, 2))
    is_used[0] = True
    scores = replace(scores, weights=scores.weights[:, is_used])
    boxes = replace(boxes, weights=boxes.weights[:, is_used])
    conditions = full_map.conditions.select(is_used)
    return round_trip_map(replace(full_map, conditions=conditions, scores=scores, boxes=boxes))


def _get_labelled_classes(data: LabelledFrames) -> list[str]:
    """Any other class has only false positives, so a fit would suppress all of its detections."""
    labelled = sorted({*data.labels.classes.tolist()})
    if unlabelled := sorted({*data.detections.classes.tolist()}.difference(labelled)):
        message = "no label has the class %s, so it gets the pooled map; the labels have %s"
        log.warning(message, " or ".join(unlabelled), ", ".join(labelled) or "no objects")
    return labelled


def _select_shifts(
    matched: DetectionColumns,
    errors: Array,
    examples: BoxExamples,
    split: FoldRows,
    class_count: int,
    conditions: Conditions,
) -> tuple[list[Shift], MethodComparison]:
    boxes, errors = matched.raw_aligned_boxes, rotate_vectors(errors, matched.ground_alignment)
    shifts = [Shift.fit(boxes[rows], errors[rows]) for rows in split.train_rows]
    candidates, losses = {"none": [Shift()] * len(shifts), "range and bearing": shifts}, {}
    for name, shifts in candidates.items():
        shifted = [_apply_shift(examples, shift, matched) for shift in shifts]
        _, comparisons = select_box_maps(shifted, split, class_count, conditions, "temperature")
        losses[name] = comparisons["centres"].losses["temperature"]
    comparison = MethodComparison(losses, split.test_rows)
    return candidates[comparison.best_method], comparison


def _apply_shift(examples: BoxExamples, shift: Shift, matched: DetectionColumns) -> BoxExamples:
    if not shift:
        return examples
    shifted = replace(matched, aligned_boxes=shift.apply(matched.raw_aligned_boxes))
    offsets = examples.view.localise_vectors(shifted.boxes - matched.boxes)
    return replace(examples, errors=examples.errors - offsets)


def _compute_z_scores(examples: BoxExamples, box_map: BoxMap) -> Array:
    """Standardise the errors in the header's frame, which is that of the intervals."""
    axes = examples.view.axes
    covariances = transform_covariances(examples.predict_covariances(box_map), axes)
    return compute_z_scores((axes @ examples.errors[..., None])[..., 0], covariances)


def calibrate_frames(
    data: LabelledFrames, calibration_map: CalibrationMap, level: float = INTERVAL_LEVEL
) -> LabelledFrames:
    """Apply `calibration_map` to every frame, with intervals at `level`."""
    return calibrate_folds(data, [calibration_map], np.zeros(len(data), int), level)


def calibrate_folds(
    data: LabelledFrames, maps: Sequence[CalibrationMap], fold_indices: Array, level: float
) -> LabelledFrames:
    """Apply `maps[fold_indices[t]]` to frame t, in batches that bound the memory use."""
    data, batch_size = data.remove_calibration(), 5_000
    if not len(detections := data.detections):
        return data.replace_detections(maps[0].rescored(detections))
    sample = maps[0].rescored(detections.select(np.array([0])), level)
    names = ["scores", "covariances", *(["intervals"] if maps[0].quantiles else [])]
    if any(calibration_map.shift for calibration_map in maps):
        names.append("aligned_boxes")
    columns: dict[str, Any] = {
        name: np.empty((len(detections), *getattr(sample, name).shape[1:])) for name in names
    }
    for fold, calibration_map in enumerate(maps):
        fold_rows = np.flatnonzero(fold_indices[data.frame_indices] == fold)
        for start in range(0, len(fold_rows), batch_size):
            rows = fold_rows[start : start + batch_size]
            batch = calibration_map.rescored(detections.select(rows), level)
            for name, column in columns.items():
                column[rows] = getattr(batch, name)
    columns |= {"map_id": sample.map_id, "interval_level": sample.interval_level}
    return data.replace_detections(replace(detections, **columns))
