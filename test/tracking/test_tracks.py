"""Track associations, their jitter, and what is estimated from them without labels."""

from dataclasses import replace

import numpy as np
import pytest
from factories import make_car_box, make_detections, project_to_image
from simulated_tracks import CAR_COUNT, simulate_tracks

from calib_perception.calibration.fitting import FitOptions, calibrate_frames, fit_map
from calib_perception.calibration.fitting.unlabelled import fit_from_tracks
from calib_perception.detections import Detections, Header
from calib_perception.errors import InputError
from calib_perception.evaluation.figures import measure_calibration
from calib_perception.evaluation.tracker_metrics import (
    CONSTANT_COVARIANCE,
    PREDICTED_COVARIANCE,
    UNFILTERED,
    compute_tracker_metrics,
    run_kalman_filters,
)
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.metrics.matching import MatchRule
from calib_perception.tracking.association import TrackAssociations
from calib_perception.tracking.jitter import (
    PERSISTENCE_FACTOR,
    AgreementMonitor,
    TrackJitter,
    estimate_inflation,
)


def associate_frames(frames):
    return TrackAssociations.from_frames([frame for frame, _ in frames])


def fit_without_labels(frames, base_map=None):
    return fit_from_tracks(LabelledFrames.of(frames), associate_frames(frames), base_map).map


def measure_jitter(positions_xy, period_ns):
    """Return the variance of one track's residuals in x, and its estimated inflation."""
    frames = [
        make_detections([make_car_box(x, y)], header=Header(index * period_ns, "lidar"))
        for index, (x, y) in enumerate(positions_xy, start=1)
    ]
    jitter = TrackJitter.from_tracks(TrackAssociations.from_frames(frames))
    inflation = estimate_inflation(jitter.short_lag[:, 0] ** 2, jitter.long_lag[:, 0] ** 2)
    return np.nanvar(jitter.residuals[:, 0]), inflation


def convert_to_scaled_2d(frames):
    """Convert to 2D boxes whose size is proportional to their centre's error, as in an image.

    The simulated error is proportional to range. A 2D box has no range, so if all boxes had one
    size, no calibration map could outperform a constant covariance.
    """
    converted = []
    for (_, labels_3d), (frame, ground_truth) in zip(frames, project_to_image(frames), strict=True):
        scales = np.ones((CAR_COUNT, 4))
        scales[:, 2:] = np.hypot(*labels_3d.boxes[:, :2].T)[:, None] / 40
        boxes = frame.boxes * scales
        frame = Detections.plain(frame.classes, frame.scores, boxes, frame.model_id, frame.header)
        converted.append((frame, replace(ground_truth, boxes=ground_truth.boxes * scales)))
    return converted


@pytest.fixture(scope="module")
def calibration_map():
    return fit_without_labels(simulate_tracks(10))


def test_tracks_end_at_time_gap_and_at_dropped_frame():
    frames = simulate_tracks(2)
    tracks = associate_frames(frames[:10] + frames[11:])
    assert (len(tracks.start_rows), tracks.consecutive_count, tracks.period_s) == (
        3 * CAR_COUNT,
        76,
        0.1,
    )
    assert tracks.next_rows[:CAR_COUNT].tolist() == list(range(CAR_COUNT, 2 * CAR_COUNT))


@pytest.mark.parametrize(("is_random_walk", "growth"), [(False, 1), (True, 2)])
def test_jitter_cancels_smooth_motion_and_measures_error_growth(rng, is_random_walk, growth):
    noise, steps = rng.normal(0, 0.02, (3000, 2)), np.arange(1, 3001)
    errors = noise.cumsum(axis=0) if is_random_walk else noise
    motion = np.column_stack([0.1 * steps, 1e-4 * steps**2])
    variance, inflation = measure_jitter(motion + errors, 10**8)
    assert np.sqrt(variance) == pytest.approx(0.02 / 3 ** (is_random_walk / 2), rel=0.06)
    assert inflation == pytest.approx(PERSISTENCE_FACTOR * growth, rel=0.12)


@pytest.mark.parametrize("period_ns", [1, 2 * 10**8])
def test_sinusoidal_motion_is_not_counted_as_error_at_any_rate(rng, period_ns):
    motion = np.sin(np.arange(1000) * period_ns / 2e9 * np.pi)[:, None]
    variance, inflation = measure_jitter(motion + rng.normal(0, 0.02, (1000, 2)), period_ns)
    assert inflation * variance == pytest.approx(PERSISTENCE_FACTOR * 0.02**2, rel=0.25)


@pytest.mark.parametrize("convert_frames", [list, convert_to_scaled_2d], ids=["3d", "2d"])
def test_unlabelled_fit_calibrates_other_drives_and_keeps_scores(convert_frames):
    data = LabelledFrames.of(convert_frames(simulate_tracks(10, seed=1)))
    calibrated = calibrate_frames(data, fit_without_labels(convert_frames(simulate_tracks(10))))
    metrics = measure_calibration(calibrated)["car"]
    assert metrics["ellipse_90_coverage"].value == pytest.approx(0.9, abs=0.05)
    assert metrics["nats_over_constant"].value > 0.1
    assert calibrated.detections.scores == pytest.approx(data.detections.scores, abs=1e-8)


def test_unlabelled_fit_keeps_scores_of_base_map():
    frames = simulate_tracks(6, noise=3)
    base_map = fit_map(LabelledFrames.of(frames), FitOptions(scores="conditional")).map
    raw = replace(frames[0][0], classes=np.array(["car", "bus"] * (CAR_COUNT // 2)))
    assert base_map.scores.weights[:, 1:].any()
    refitted_map = fit_without_labels(simulate_tracks(4, seed=2), base_map)
    assert refitted_map.rescored(raw).scores == pytest.approx(base_map.rescored(raw).scores)


@pytest.mark.parametrize(
    ("create_frames", "message"),
    [
        (lambda: simulate_tracks(1), "480 detections in 40 frames form 12 tracks"),
        (lambda: simulate_tracks(4)[::4], "only 0 of the 40 frames are consecutive"),
        (lambda: simulate_tracks(3, noise=0), "have no jitter"),
    ],
)
def test_unlabelled_fit_rejects_insufficient_data(create_frames, message):
    with pytest.raises(InputError, match=message):
        fit_without_labels(create_frames())


@pytest.mark.parametrize(("noise", "has_problem"), [(1, False), (2.2, True), (0.35, True)])
def test_agreement_monitor_reports_only_changed_noise(calibration_map, noise, has_problem):
    monitor = AgreementMonitor()
    for frame, _ in simulate_tracks(3, seed=5, noise=noise):
        agreement = monitor.add_frame(calibration_map.apply(frame))
    assert agreement.variance_ratio == pytest.approx(noise**2, rel=0.3)
    assert bool(agreement.problem) == has_problem


def test_kalman_filter_without_process_noise_equals_weighted_line_fit(rng):
    tracks, variances = associate_frames(simulate_tracks(1)), rng.uniform(0.01, 0.1, 40 * CAR_COUNT)
    centres, covariances = run_kalman_filters(
        tracks, variances[:, None, None] * np.eye(2), np.zeros(1)
    )
    coefficients, expected_covariance = np.polyfit(
        np.arange(-39, 1),
        tracks.boxes[::CAR_COUNT, 0],
        1,
        w=variances[::CAR_COUNT] ** -0.5,
        cov="unscaled",
    )
    assert centres[0, -CAR_COUNT, 0] == pytest.approx(coefficients[1], abs=1e-4)
    assert covariances[0, -CAR_COUNT, 0, 0] == pytest.approx(expected_covariance[1, 1], rel=1e-3)


def test_tracker_metrics_reveal_persistent_errors():
    def compute_metric_values(persistent_fraction):
        frames = simulate_tracks(10, persistent_fraction=persistent_fraction)
        held_out = fit_map(LabelledFrames.of(frames)).held_out
        rows = compute_tracker_metrics(held_out, associate_frames(frames), MatchRule())
        return {name: {key: row[key].value for key in row} for name, row in rows.items()}

    independent, persistent = compute_metric_values(0), compute_metric_values(0.7)
    assert independent[PREDICTED_COVARIANCE]["inflation"] == pytest.approx(1, abs=0.2)
    assert independent[PREDICTED_COVARIANCE]["rmse"] < 0.6 * independent[UNFILTERED]["rmse"]
    assert independent[CONSTANT_COVARIANCE]["nees"] == pytest.approx(2, abs=0.4)
    assert persistent[UNFILTERED]["autocorrelation_5"] == pytest.approx(0.7, abs=0.08)
    assert persistent[PREDICTED_COVARIANCE]["inflation"] > 2
    assert persistent[PREDICTED_COVARIANCE]["nees_inflated"] == pytest.approx(2, rel=0.25)
