"""Fitting whole calibration maps on labelled frames."""

from dataclasses import replace

import numpy as np
import pytest
from factories import (
    make_car_box,
    make_detections,
    make_labels,
    make_random_boxes,
    make_random_rotations,
    project_to_image,
    replace_fields,
)

from calib_perception.calibration.fitting import FitOptions, calibrate_frames, fit_map
from calib_perception.detections import Detections
from calib_perception.errors import InputError
from calib_perception.evaluation.figures import measure, measure_calibration
from calib_perception.geometry.covariance import compute_box_bases, transform_covariances
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.simulation.detector import (
    compute_error_sigmas,
    compute_true_probability,
    simulate_detections,
)


def fit_frames(frames, options=FitOptions()):
    return fit_map(LabelledFrames.of(list(frames)), options)


def sample_overconfident_frame(rng, drive, sigma_m=0.2, bias_m=0.0):
    """The true probability is the square of the score, and the predicted sigma is 0.1 m."""
    boxes = np.array([make_car_box(8.0 * index + 8) for index in range(20)])
    scores = np.sort(rng.uniform(0.2, 0.98, 20))[::-1]
    sigmas = sigma_m * np.array([1, 0.5, 0, 0, 0, 0, 0])
    true_boxes = boxes + rng.normal([bias_m, *[0] * 6], sigmas, boxes.shape)
    return make_detections(boxes, scores), make_labels(
        true_boxes[rng.random(20) < scores**2], drive=drive
    )


@pytest.fixture(scope="module")
def calibration_map():
    return fit_frames(simulate_detections(800)).map


@pytest.fixture(scope="module")
def held_out_data():
    return LabelledFrames.of(list(simulate_detections(1500, seed=1)))


def test_fit_recovers_true_probabilities_and_sigmas(calibration_map, held_out_data):
    calibrated = calibrate_frames(held_out_data, calibration_map).detections
    expected_scores = compute_true_probability(calibrated.raw_scores, held_out_data.distances)
    assert np.abs(calibrated.scores - expected_scores).mean() < 0.015
    to_box_axes = compute_box_bases(calibrated.boxes, np.eye(3)).swapaxes(1, 2)
    covariances = transform_covariances(calibrated.covariances, to_box_axes)
    ratios = np.sqrt(covariances.diagonal(0, 1, 2)) / compute_error_sigmas(calibrated.boxes)
    assert np.abs(np.log(ratios)).mean(axis=0).max() < 0.08
    assert np.array_equal(calibrated.boxes, held_out_data.detections.boxes)


def test_only_conditional_map_calibrates_every_range_bin(calibration_map, held_out_data):
    def compute_max_errors(candidate_map):
        bins = measure(calibrate_frames(held_out_data, candidate_map))["car"].ranges.values()
        return (
            max(metrics["score_ece"].value for metrics in bins),
            max(abs(metrics["ellipse_90_coverage"].value - 0.9) for metrics in bins),
            max(abs(metrics["interval_coverage"].value - 0.9) for metrics in bins),
        )

    options = FitOptions(scores="platt", boxes="temperature")
    unconditional_map = fit_frames(simulate_detections(800), options).map
    assert max(compute_max_errors(calibration_map)) < 0.035
    assert min(compute_max_errors(unconditional_map)) > 0.06


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("convert_frames", [list, project_to_image], ids=["3d", "2d"])
def test_map_from_50_matches_generalises(seed, convert_frames):
    frames, label_count = [], 0
    for frame, ground_truth in simulate_detections(100, seed=100 + seed, mean_count=4):
        if label_count < 52:
            frames.append((frame, ground_truth))
            label_count += len(ground_truth.boxes)
    data = LabelledFrames.of(convert_frames(simulate_detections(300, seed=1)))
    raw = measure_calibration(data)
    calibrated = measure_calibration(calibrate_frames(data, fit_frames(convert_frames(frames)).map))
    assert calibrated["car"]["brier"].value < raw["car"]["brier"].value
    assert 0.75 < calibrated["car"]["ellipse_90_coverage"].value < 0.99
    assert 0.8 < calibrated["car"]["interval_coverage"].value < 0.98
    assert calibrated["cyclist"]["ellipse_90_coverage"].value > 0.7


def test_2d_boxes_are_calibrated_out_of_fold():
    metrics = measure_calibration(fit_frames(project_to_image(simulate_detections(500))).held_out)[
        "car"
    ]
    assert metrics["ellipse_90_coverage"].value == pytest.approx(0.9, abs=0.02)
    assert metrics["score_ece"].value < 0.04


def test_overconfident_detector_is_calibrated_on_held_out_drives(rng):
    fit = fit_frames(sample_overconfident_frame(rng, f"drive {index % 6}") for index in range(240))
    raw, calibrated = (measure_calibration(data)["car"] for data in (fit.raw, fit.held_out))
    assert raw["score_ece"].value > 0.15 > 0.03 > calibrated["score_ece"].value
    assert raw["ellipse_90_coverage"].value < 0.7
    low, high = calibrated["ellipse_90_coverage"].interval
    assert 0.86 < low < calibrated["ellipse_90_coverage"].value < high < 0.94
    assert not fit.map.shift
    # The errors in z are exactly zero, and its variance must still be positive.
    assert np.linalg.eigvalsh(fit.held_out.detections.covariances).min() > 1e-7


def test_held_out_drive_does_not_influence_its_map(rng):
    frames = [sample_overconfident_frame(rng, "accurate", sigma_m=0.02) for _ in range(40)]
    frames += [sample_overconfident_frame(rng, "noisy", sigma_m=0.3) for _ in range(40)]
    held_out = fit_frames(frames, FitOptions(boxes="temperature")).held_out
    variances = held_out.detections.covariances[:, 0, 0]
    assert variances[0] == pytest.approx(0.3**2, rel=0.3)
    assert variances[-1] < 0.05**2


def test_calibrated_detector_keeps_raw_scores(rng):
    def sample_calibrated_frame(drive):
        boxes = np.array([make_car_box(8.0 * index + 8) for index in range(20)])
        frame = make_detections(boxes, rng.random(20))
        true_boxes = boxes + rng.normal(0, 0.1, boxes.shape)
        return frame, make_labels(true_boxes[rng.random(20) < frame.scores], drive=drive)

    fit = fit_frames(sample_calibrated_frame(f"drive {index % 6}") for index in range(60))
    assert not any(
        fit.comparisons[name].is_better_than_raw for name in ("scores", "centres", "other values")
    )
    assert fit.held_out.detections.scores == pytest.approx(fit.raw.detections.scores)


@pytest.mark.parametrize(
    ("has_covariance", "move_boxes", "expected_shift_m"),
    [(True, None, 0.3), (True, False, 0), (False, None, 0), (False, True, 0.3)],
)
def test_bias_is_corrected_by_default_only_with_raw_covariance(
    rng, has_covariance, move_boxes, expected_shift_m
):
    frames = [sample_overconfident_frame(rng, f"drive {i % 6}", 0.1, bias_m=0.3) for i in range(60)]
    if not has_covariance:
        frames = [
            (Detections.plain(frame.classes, frame.scores, frame.boxes), ground_truth)
            for frame, ground_truth in frames
        ]
    fit, raw = fit_frames(frames, FitOptions(move_boxes=move_boxes)), frames[0][0]
    calibrated = fit.map.rescored(raw)
    assert calibrated.boxes[:, 0] - raw.boxes[:, 0] == pytest.approx(expected_shift_m, abs=0.03)
    assert calibrated.remove_calibration().boxes == pytest.approx(raw.boxes)
    assert fit.map.rescored(calibrated).boxes == pytest.approx(calibrated.boxes)
    metrics = measure_calibration(fit.held_out)["car"]
    assert metrics["interval_coverage"].value == pytest.approx(0.9, abs=0.1)
    assert metrics["ellipse_90_coverage"].value == pytest.approx(0.9, abs=0.04)


def test_unlabelled_class_gets_pooled_map(caplog):
    def rename_cyclists(frame):
        return replace(frame, classes=np.where(frame.classes == "cyclist", "cone", frame.classes))

    frames = simulate_detections(200)
    fit = fit_frames((rename_cyclists(frame), ground_truth) for frame, ground_truth in frames)
    assert "no label has the class cone" in caplog.text
    assert fit.map.apply(Detections.plain(["cone"], [0.99], [make_car_box()])).scores > 0.8


def test_covariances_are_valid_for_extreme_boxes_and_rotation_equivariant(rng, calibration_map):
    boxes = make_random_boxes(rng, 400) * 10.0 ** rng.integers(-6, 4, (400, 7))
    boxes[0], scores = 0, rng.choice([0, 1e-12, 0.5, 1], 400)
    raw = Detections.plain(rng.choice(["car", "cyclist", "?"], 400), scores, boxes)
    calibrated = calibration_map.apply(raw)
    assert np.all(np.diff(calibrated.scores) <= 0)
    assert 0 <= calibrated.scores.min() <= calibrated.scores.max() <= 1
    assert np.array_equal(calibrated.covariances, calibrated.covariances.swapaxes(1, 2))
    assert np.linalg.eigvalsh(calibrated.covariances).min() > 0
    assert np.all(np.diff(calibrated.intervals) > 0)

    rotation, jacobian = make_random_rotations(rng, 1)[0], np.eye(7)
    jacobian[:3, :3] = rotation
    raw = replace_fields(raw.select(np.arange(1, 400)), boxes=make_random_boxes(rng, 399))
    rotated = replace_fields(raw, boxes=raw.boxes @ jacobian.T, ground_alignment=rotation.T)
    expected = transform_covariances(calibration_map.rescored(raw).covariances, jacobian)
    assert calibration_map.rescored(rotated).covariances == pytest.approx(expected)


@pytest.mark.parametrize(
    ("boxes", "model_id", "message"),
    [
        ([make_car_box()], "other", "is for model external, not for other"),
        (np.ones((1, 4)), "external", "is for boxes of x, y, z"),
    ],
)
def test_apply_rejects_other_model_or_box_type(calibration_map, boxes, model_id, message):
    with pytest.raises(InputError, match=message):
        calibration_map.apply(Detections.plain(["car"], [1], boxes, model_id))


def test_too_few_matches_are_rejected_with_counts(rng):
    with pytest.raises(InputError, match=r"needs 50 .* only \d+ of the 40 detections in 2 frames"):
        fit_frames(sample_overconfident_frame(rng, "a") for _ in range(2))


@pytest.mark.parametrize(
    "boxes",
    [[], [make_car_box(50)], [make_car_box()]],
    ids=["no detection", "false positive", "true positive"],
)
def test_fit_with_almost_no_matches_keeps_raw_covariance(boxes):
    frames = [
        (make_detections(boxes), make_labels([make_car_box()])),
        (make_detections([]), make_labels([])),
    ]
    calibrated = fit_frames(frames, FitOptions(min_matches=0)).map.apply(
        make_detections([make_car_box()])
    )
    assert calibrated.covariances == pytest.approx(calibrated.raw_covariances, rel=0.3)


def test_fit_options_reject_unknown_method():
    with pytest.raises(InputError, match="boxes='platt' must be one of auto, temperature, condit"):
        FitOptions(boxes="platt")
