"""The benchmark of the eleven methods on the lidar detector's score head."""

from copy import deepcopy
from dataclasses import replace

import numpy as np

from calib_perception.benchmarks.probability import methods
from calib_perception.calibration.fitting import FitOptions, fit_map
from calib_perception.evaluation.estimates import (
    MetricEstimate,
    MetricEstimates,
    create_ap_key,
    resample_drives,
)
from calib_perception.evaluation.figures import measure
from calib_perception.lidar.model import LidarModel
from calib_perception.metrics.labelled import match_detections
from calib_perception.metrics.scores import compute_brier_score
from calib_perception.training.cape import TensorLoader
from calib_perception.training.data import TrainingData
from calib_perception.training.score_head import BATCH_SIZE, FeatureExtractor

_REPORTED_KEYS = "brier", "score_ece", *(create_ap_key("bev", iou) for iou in (0.5, 0.7))


def evaluate_score_heads(
    model: LidarModel, data: TrainingData
) -> tuple[str, dict[str, MetricEstimates]]:
    """Return the most frequent class, and its metrics on the held-out frames by method.

    Every method rescores the same detections, and starts from the trained head.
    """
    observer = FeatureExtractor(model)
    training, validation = (
        observer.extract_from_scenes(data.all_scenes),
        observer.extract_from_clouds(data.validation),
    )
    test = observer.extract_from_clouds(data.held_out)
    task = methods.ProbabilityTask(
        lambda: deepcopy(observer.head),
        *(training.create_loader(BATCH_SIZE), validation.create_loader()),
        TensorLoader.from_arrays(test.inputs, np.zeros(len(test.inputs))),
        seed=0,
    )
    detections, matches = test.frames.detections, match_detections(test.frames)
    fit = fit_map(test.frames, FitOptions(scores="platt", move_boxes=False))
    calibrated_scores = fit.held_out.detections.scores
    baselines = {"as trained": detections.scores, "as trained, with its map": calibrated_scores}
    class_name = max(model.classes, key=lambda name: (test.frames.labels.classes == name).sum())
    is_counted = matches.is_counted & (detections.classes == class_name)
    resamples = resample_drives(test.frames.drives)[0].select(test.frames.frame_indices[is_counted])
    is_true_positive = matches.is_true_positive[is_counted]
    calibrated_brier = compute_brier_score(
        calibrated_scores[is_counted], is_true_positive, resamples
    )
    rows = {}
    for method, scores in (baselines | methods.predict_with_all_methods(task)).items():
        gain = calibrated_brier - compute_brier_score(
            scores[is_counted], is_true_positive, resamples
        )
        rescored = test.frames.replace_detections(replace(detections, scores=scores))
        metrics = measure(rescored)[class_name].figures
        rows[method] = {key: metrics[key] for key in _REPORTED_KEYS if key in metrics}
        rows[method]["brier_gain"] = MetricEstimate.from_bootstrap(gain, int(is_counted.sum()))
    return class_name, rows
