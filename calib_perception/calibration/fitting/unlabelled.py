"""Fitting a calibration map's covariances without labels, from the jitter of tracks."""

from dataclasses import dataclass, replace

import numpy as np

from calib_perception.calibration.components import ScoreMap, ViewGeometry
from calib_perception.calibration.conditions import Conditions
from calib_perception.calibration.fitting import build_provenance, finalise_map, require_one_model
from calib_perception.calibration.fitting.boxes import BoxExamples, select_box_maps
from calib_perception.calibration.fitting.cross_validation import (
    AUTO,
    FoldRows,
    Folds,
    MethodComparison,
)
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.detections import DetectionColumns
from calib_perception.errors import InputError
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.metrics.matching import MatchRule
from calib_perception.tracking.association import MAX_PERIOD_S, TrackAssociations
from calib_perception.tracking.jitter import (
    MIN_STEPS,
    PERSISTENCE_BY_FIELD,
    TrackJitter,
    estimate_inflation,
)
from calib_perception.utils.arrays import Array

_MIN_TRACKS, _MIN_TRACK_FRAMES, _MIN_JITTER = 20, 5, 1e-4
_MIN_OVERLAP_FRACTION = 2 / 3
"""Of a box with one of equal size, at an IoU of 0.5."""
_CAVEAT = (
    "Fitted with no labels. It cannot see a steady bias, such as a mounting that is off or boxes "
    "that are always too short, and it takes the errors that last for seconds as a fixed multiple "
    "of the rest. The scores are left as they were, and there are no intervals."
)
"""Stored in the map file, so any rewording changes the ids of fitted maps."""


@dataclass(frozen=True, eq=False)
class TrackFit:
    """The map fitted without labels, and the results of its cross-validation."""

    map: CalibrationMap
    folds: Folds
    comparisons: dict[str, MethodComparison]
    track_count: int
    inflations: dict[str, float]
    """By class: the variance of the centres' error over that of their jitter."""


def fit_from_tracks(
    data: LabelledFrames,
    tracks: TrackAssociations,
    base_map: CalibrationMap | None = None,
    method: str = AUTO,
) -> TrackFit:
    """Fit covariances to the raw detections of `data`, and keep the scores of `base_map`."""
    require_one_model(data)
    if base_map:
        base_map.require_model(data.detections.model_id)
    jitter = TrackJitter.from_tracks(tracks)
    track_count = _validate_tracks(data, tracks, jitter)
    errors, inflations = _estimate_errors(data.detections, jitter)
    is_inlier = _find_inliers(data.detections, errors)
    inliers = data.detections.select(is_inlier)
    folds = Folds.from_drives(data.drives, np.bincount(inliers.frame_indices, minlength=len(data)))

    classes = np.union1d(inliers.classes, (base_map.provenance if base_map else inliers).classes)
    conditions, class_count = Conditions.from_detections(inliers), len(classes) + 1
    scores = ScoreMap.create_identity(class_count, len(conditions.names) + 1)
    if base_map:
        scores, conditions = _inherit_scores(base_map, classes, conditions)
    indices, design = classes.searchsorted(inliers.classes), conditions.build_design(inliers)
    split = FoldRows(folds, inliers.frame_indices)
    examples = BoxExamples.from_detections(inliers, errors[is_inlier], indices, design)
    fold_examples = [examples] * len(split.train_rows)
    boxes, comparisons = select_box_maps(fold_examples, split, class_count, conditions, method)

    rule = base_map.provenance.match_rule if base_map else MatchRule()
    provenance = replace(build_provenance(data, classes, inliers, inliers, rule), caveat=_CAVEAT)
    methods = {"scores": "as they were"}
    methods |= {component: result.best_method for component, result in comparisons.items()}
    final_map = finalise_map(CalibrationMap(provenance, methods, conditions, scores, boxes[-1]))
    return TrackFit(final_map, folds, comparisons, track_count, inflations)


def _validate_tracks(data: LabelledFrames, tracks: TrackAssociations, jitter: TrackJitter) -> int:
    """Return the number of long tracks, or raise InputError if the data cannot support a fit."""
    if 2 * tracks.consecutive_count < len(data):
        raise InputError(
            f"only {tracks.consecutive_count} of the {len(data)} frames are consecutive, with "
            f"evenly spaced stamps at most {MAX_PERIOD_S:g} s apart; tracking needs every frame"
        )
    residuals = jitter.residuals[np.isfinite(jitter.residuals[:, 0]), :2]
    count = int((tracks.get_neighbours(_MIN_TRACK_FRAMES - 1)[-1, tracks.start_rows] >= 0).sum())
    if count < _MIN_TRACKS or len(residuals) < MIN_STEPS:
        raise InputError(
            f"the {len(data.detections)} detections in {len(data)} frames form {count} tracks of "
            f"{_MIN_TRACK_FRAMES} frames or more, with {len(residuals)} steps; "
            f"{_MIN_TRACKS} tracks and {MIN_STEPS} steps are required"
        )
    if np.median(np.abs(residuals).max(axis=1)) < _MIN_JITTER:
        raise InputError(f"{count} tracks have no jitter: use a detector's output, not a tracker's")
    return count


def _estimate_errors(
    table: DetectionColumns, jitter: TrackJitter
) -> tuple[Array, dict[str, float]]:
    """Scale the residuals to box errors (N, D). Also return each class's variance inflation."""
    scales, inflations = ViewGeometry.from_detections(table).error_scales[:, :2], {}
    errors = jitter.residuals * (np.sqrt(PERSISTENCE_BY_FIELD) if table.is_3d else 1)
    short_lag = ((jitter.short_lag[:, :2] / scales) ** 2).sum(axis=1)
    long_lag = ((jitter.long_lag[:, :2] / scales) ** 2).sum(axis=1)
    for name in np.unique(table.classes).tolist():
        rows = table.classes == name
        inflations[name] = estimate_inflation(short_lag[rows], long_lag[rows])
        errors[rows] *= np.sqrt(inflations[name])
    return errors, inflations


def _find_inliers(table: DetectionColumns, errors: Array) -> Array:
    """Flag the errors small enough for a true positive, on which a covariance is conditional."""
    sizes = table.boxes[:, 3:5] if table.is_3d else table.boxes[:, 2:4]
    offsets = np.abs(ViewGeometry.from_detections(table).localise_vectors(errors)[:, :2])
    return (1 - offsets / np.maximum(sizes, 1e-6)).clip(0).prod(axis=1) >= _MIN_OVERLAP_FRACTION


def _inherit_scores(
    base_map: CalibrationMap, classes: Array, conditions: Conditions
) -> tuple[ScoreMap, Conditions]:
    """Reindex the base's score map. Its conditions come first, and keep their bounds."""
    scores, rows = base_map.scores, np.append(base_map.get_class_indices(classes), -1)
    is_used = np.append(True, scores.weights[:, 1:].any(axis=0))
    inherited = base_map.conditions.select(is_used)
    added = conditions.select(~conditions.build_mask(inherited.names))
    weights = np.pad(scores.weights[rows][:, is_used], [(0, 0), (0, len(added.names))])
    merged = Conditions(inherited.names + added.names, np.vstack([inherited.bounds, added.bounds]))
    return ScoreMap(scores.slopes[rows], weights, scores.knots, scores.curves[rows]), merged
