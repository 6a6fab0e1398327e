"""The experiments of Feng et al. 2019 (arXiv 1909.12358), on the most frequent class.

Every calibration map is fitted, and its method selected, without the frames that evaluate it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.special import ndtr
from tqdm import tqdm

from calib_perception.benchmarks.timing import Row, Table
from calib_perception.calibration.fitting import FitOptions, calibrate_frames, fit_map
from calib_perception.calibration.fitting.cross_validation import Folds
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.errors import InputError
from calib_perception.evaluation.calibration_metrics import MIN_ECE_SCORE
from calib_perception.metrics import gaussians
from calib_perception.metrics.labelled import (
    LabelledFrame,
    LabelledFrames,
    compute_box_errors,
    match_detections,
)
from calib_perception.metrics.resampling import Resamples
from calib_perception.metrics.scores import compute_score_ece, estimate_ece_noise
from calib_perception.utils.arrays import Array

_METHODS = {
    name: FitOptions(scores=name, boxes="temperature", move_boxes=False, min_matches=0)
    for name in ("temperature", "isotonic")
} | {"chosen by calibrate": FitOptions(min_matches=0)}
_SAMPLE_SIZES, _DRAW_COUNT = (2, 5, 10, 20, 50, 100, 200, 500, 1000), 5

Frames = Sequence[LabelledFrame]


@dataclass(frozen=True, eq=False)
class _Outcomes:
    """The N evaluated detections of one class, of which M are true positives."""

    box_fields: tuple[str, ...]
    scores: Array
    is_true_positive: Array
    cdf_values: Array
    """The predicted CDF at each label, shape (M, D). Without covariances, M is 0."""
    is_inside_ellipse: Array


def compare_methods(frames: Frames, baselines: Mapping[str, Frames]) -> Table:
    """Cross-validate each method. `baselines` are other networks' frames, which stay raw."""
    class_name, runs = find_most_frequent_class(frames), {"raw": frames, **baselines}
    rows = {name: _compute_metrics(_evaluate_map(run, class_name)) for name, run in runs.items()}
    for method in tqdm(_METHODS, "methods", delay=2):
        folds = (_evaluate_method(method, *split, class_name) for split in _split_folds(frames, 10))
        rows[method] = _compute_metrics(*folds)
    return rows


def compare_sample_sizes(frames: Frames) -> Table:
    """Fit on random samples of frames from half of the drives, and evaluate on the other half."""
    class_name, splits = find_most_frequent_class(frames), list(_split_folds(frames, 2))
    rows = {"raw": _average_metrics([_evaluate_map(test, class_name) for _, test in splits])}
    rng, max_size = np.random.default_rng(0), min(len(training) for training, _ in splits)
    for size in tqdm([size for size in _SAMPLE_SIZES if size <= max_size], "sample sizes", delay=2):
        draws = [
            ([training[i] for i in np.sort(rng.choice(len(training), size, replace=False))], test)
            for training, test in splits * _DRAW_COUNT
        ]
        drawn_labels = (labels for training, _ in draws for _, labels in training)
        label_count = sum(int((labels.classes == class_name).sum()) for labels in drawn_labels)
        for method in _METHODS:
            row = _average_metrics([_evaluate_method(method, *draw, class_name) for draw in draws])
            rows[f"{size} frames, {method}"] = row | {"labels fitted on": label_count / len(draws)}
    return rows


def compare_sensor_transfer(source: Frames, target: Frames) -> Table:
    """Evaluate the `target` sensor raw, under the `source` sensor's map, and with refitting."""
    source_map = fit_map(LabelledFrames.of(source)).map
    class_name, refitted = find_most_frequent_class(target), compare_sample_sizes(target)
    outcomes = [_evaluate_map(test, class_name, source_map) for _, test in _split_folds(target, 2)]
    return {"raw": refitted["raw"], "the old map": _average_metrics(outcomes)} | refitted


def find_most_frequent_class(frames: Frames) -> str:
    """Return the class with the most true positives."""
    data = LabelledFrames.of(frames)
    if not len(classes := data.detections.classes[match_detections(data).is_true_positive]):
        raise InputError(f"none of the {data.describe_match_failure('IoU 0.5')}")
    names, counts = np.unique(classes, return_counts=True)
    return str(names[counts.argmax()])


def _split_folds(frames: Frames, max_fold_count: int) -> Iterator[tuple[Frames, Frames]]:
    """Yield the training and test frames of each fold."""
    data = LabelledFrames.of(frames)
    weights = np.bincount(
        data.frame_indices[match_detections(data).is_true_positive], minlength=len(data)
    )
    folds = Folds.from_drives(data.drives, weights, max_fold_count)
    for fold, is_training in enumerate(folds.train_masks):
        yield (
            list(compress(frames, is_training)),
            list(compress(frames, folds.fold_indices == fold)),
        )


def _evaluate_method(method: str, training: Frames, test: Frames, class_name: str) -> _Outcomes:
    """Evaluate isotonic regression by its quantile map, and the others by their Gaussian."""
    calibration_map = fit_map(LabelledFrames.of(training), _METHODS[method]).map
    return _evaluate_map(test, class_name, calibration_map, use_quantiles=method == "isotonic")


def _evaluate_map(
    frames: Frames,
    class_name: str,
    calibration_map: CalibrationMap | None = None,
    use_quantiles: bool = False,
) -> _Outcomes:
    data = LabelledFrames.of(frames)
    data = calibrate_frames(data, calibration_map) if calibration_map else data.remove_calibration()
    table, matches = data.detections, match_detections(data)
    is_counted = matches.is_counted & (table.classes == class_name)
    is_matched = matches.is_true_positive & (table.classes == class_name)
    cdf_values, is_inside = np.empty((0, len(table.targets))), np.empty(0)
    if table.covariances is not None:
        errors, covariances = (
            compute_box_errors(data, matches)[is_matched],
            table.covariances[is_matched],
        )
        z_scores = gaussians.compute_z_scores(errors, covariances)
        cdf_values, is_inside = ndtr(z_scores), gaussians.is_inside_ellipse(errors, covariances)
        if use_quantiles and calibration_map and calibration_map.quantiles:
            class_index = calibration_map.get_class_indices(np.array([class_name]))[0]
            cdf_values = calibration_map.quantiles.evaluate_cdf(z_scores, class_index)
    scores = table.scores[is_counted]
    return _Outcomes(table.targets, scores, is_matched[is_counted], cdf_values, is_inside)


def _compute_metrics(*folds: _Outcomes) -> Row:
    """Pool the folds, and return the ECE of the score and of each box field."""
    scores = np.concatenate([fold.scores for fold in folds])
    is_true_positive = np.concatenate([fold.is_true_positive for fold in folds])
    row: Row = {"matches": int(is_true_positive.sum())}
    if (is_scored := scores >= MIN_ECE_SCORE).any():
        scores, is_true_positive = scores[is_scored], is_true_positive[is_scored]
        row["score"] = compute_score_ece(
            scores, is_true_positive, Resamples.create_identity(len(scores))
        )[0]
        row["score by chance"] = estimate_ece_noise(scores)
    if len(cdf_values := np.concatenate([fold.cdf_values for fold in folds])):
        eces = gaussians.compute_quantile_ece(
            (cdf_values[..., None] <= gaussians.QUANTILE_LEVELS).mean(axis=0)
        )
        coverage = np.concatenate([fold.is_inside_ellipse for fold in folds]).mean()
        row |= dict(zip(folds[0].box_fields, eces.tolist(), strict=True))
        row |= {"mean of targets": eces.mean(), "inside ellipse": coverage}
    return row


def _average_metrics(runs: Sequence[_Outcomes]) -> Row:
    rows = [_compute_metrics(outcomes) for outcomes in runs]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: float(np.mean([row[key] for row in rows if key in row])) for key in keys}
