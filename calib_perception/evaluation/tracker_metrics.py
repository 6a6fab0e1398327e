"""Linking frames into tracks, and evaluating covariances in a reference Kalman filter."""

import logging
from collections.abc import Sequence
from itertools import islice

import numpy as np

from calib_perception.bags.recording import Recording
from calib_perception.calibration.fitting.cross_validation import Folds
from calib_perception.detections import Detections
from calib_perception.evaluation.estimates import MetricEstimates, create_estimates, resample_drives
from calib_perception.evaluation.frames import FrameSource
from calib_perception.geometry.covariance import compute_squared_mahalanobis, transform_covariances
from calib_perception.geometry.transforms import Transform
from calib_perception.metrics.labelled import LabelledFrames, compute_box_errors, match_detections
from calib_perception.metrics.matching import MatchRule
from calib_perception.metrics.resampling import Resamples
from calib_perception.offline.odometry import read_trajectories
from calib_perception.tracking.association import TrackAssociations
from calib_perception.tracking.jitter import TrackJitter
from calib_perception.utils.arrays import Array

log = logging.getLogger(__name__)

PREDICTED_COVARIANCE, CONSTANT_COVARIANCE = "our covariance", "the best constant one"
UNFILTERED = "no filter"
_MAX_JITTER_RATIO = 1.1
"""The factor by which the noise of odometry may increase the tracks' jitter."""
_INITIAL_VELOCITY_VARIANCE = 1e4
"""Of a new track's displacement per frame, in multiples of its first covariance."""
_PROCESS_NOISES = np.logspace(-3.5, 1, 10)
"""The candidates, in multiples of the variance of the centre errors."""
_MIN_CLASS_SAMPLES, _MIN_SAMPLES, _MAX_DETECTIONS, _MAX_JITTER_FRAMES = 10, 100, 40_000, 1000


def link_frames(frames: Sequence[Detections], sources: Sequence[FrameSource]) -> TrackAssociations:
    """Link `frames`, those of `sources` in order, compensating ego motion where it is known."""
    remaining, poses, has_ego_motion = iter(frames), [], False
    for source in sources:
        source_frames = list(islice(remaining, len(source.frames)))
        source_poses = _select_ego_poses(source_frames, source.recording)
        poses += source_poses or [Transform()] * len(source_frames)
        has_ego_motion |= bool(source_poses)
    return TrackAssociations.from_frames(frames, poses if has_ego_motion else ())


def _select_ego_poses(frames: list[Detections], recording: Recording) -> list[Transform] | None:
    """Select the trajectory with the least track jitter, which rejects a jumping localisation."""

    def measure_jitter(poses: list[Transform]) -> float:
        links = TrackAssociations.from_frames(
            frames[:_MAX_JITTER_FRAMES], poses[:_MAX_JITTER_FRAMES]
        )
        residuals = TrackJitter.from_tracks(links).residuals
        norms = np.hypot(*residuals[np.isfinite(residuals[:, 0]), :2].T)
        return float(np.median(norms)) if len(norms) else np.inf

    if not all(frame.is_3d or not len(frame) for frame in frames):
        return None
    candidates = read_trajectories(recording, [frame.header for frame in frames])
    if not (candidates and any(map(len, frames))):
        return None
    jitters = {name: measure_jitter(poses) for name, poses in candidates.items()}
    best = min(jitters, key=lambda name: jitters[name])
    if jitters[best] > _MAX_JITTER_RATIO * measure_jitter([]):
        log.warning("%s: %s increases the tracks' jitter, and is not used", recording.name, best)
        return None
    log.info("%s: ego motion is taken from %s", recording.name, best)
    return candidates[best]


def run_kalman_filters(
    links: TrackAssociations, covariances: Array, noises: Array
) -> tuple[Array, Array]:
    """Run a constant-velocity filter over all tracks at once, for each of A process `noises`.

    A noise is the variance of acceleration, with time in frames. Returns the centres (A, N, 2) and
    covariances (A, N, 2, 2) after each detection. All is in the frame of `links.boxes`.
    """
    positions_xy, count, rows = links.boxes[:, :2], len(noises), links.start_rows
    transition = np.kron([[1, 1], [0, 1]], np.eye(2))
    process_noise = noises[:, None, None, None] * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
    centres = np.empty((count, len(positions_xy), 2))
    posteriors = np.empty((*centres.shape, 2))
    state, covariance = np.zeros((count, len(rows), 4, 1)), np.zeros((count, len(rows), 4, 4))
    state[..., :2, 0], covariance[..., :2, :2] = positions_xy[rows], covariances[rows]
    covariance[..., 2:, 2:] = _INITIAL_VELOCITY_VARIANCE * covariances[rows]
    while len(rows):
        centres[:, rows], posteriors[:, rows] = state[..., :2, 0], covariance[..., :2, :2]
        has_next = links.next_rows[rows] >= 0
        rows, state = links.next_rows[rows[has_next]], transition @ state[:, has_next]
        covariance = transition @ covariance[:, has_next] @ transition.T + process_noise
        gain = covariance[..., :2] @ np.linalg.inv(covariance[..., :2, :2] + covariances[rows])
        state = state + gain @ (positions_xy[rows, :, None] - state[..., :2, :])
        covariance = covariance - gain @ covariance[..., :2, :]
        covariance = (covariance + covariance.swapaxes(-1, -2)) / 2
    return centres, posteriors


def compute_tracker_metrics(
    data: LabelledFrames, links: TrackAssociations, rule: MatchRule
) -> dict[str, MetricEstimates]:
    """Compute metrics by measurement covariance, over true positives with two predecessors."""
    table, links = data.detections, links.truncate_rows(_MAX_DETECTIONS)
    errors, count = compute_box_errors(data, match_detections(data, rule)), len(links.boxes)
    errors = links.rotate_to_world(errors[:count])[:, :2]
    is_true_positive = np.isfinite(errors[:, 0])
    rows = np.flatnonzero(is_true_positive & (links.get_neighbours(2)[0] >= 0))
    if len(rows) < _MIN_SAMPLES or table.covariances is None:
        return {}
    frames = data.frame_indices[rows]
    resamples = resample_drives(data.drives)[0].select(data.frame_indices)
    folds = Folds.from_drives(data.drives, np.bincount(frames, minlength=len(data)))
    rotations, size = (links.world_rotations, 3) if table.is_3d else (np.eye(2), 2)
    predicted = transform_covariances(table.covariances[:count, :size, :size], rotations)[:, :2, :2]
    constant = _fit_constant_covariances(errors, table.classes[:count])
    noises, metrics = _PROCESS_NOISES * np.mean(errors[is_true_positive] ** 2), {}
    for name, covariances in ((PREDICTED_COVARIANCE, predicted), (CONSTANT_COVARIANCE, constant)):
        centres, posteriors = run_kalman_filters(links, covariances, noises)
        residuals = links.boxes[rows, :2] + errors[rows] - centres[:, rows]
        metrics[name] = _evaluate_filters(
            residuals, posteriors[:, rows], folds, frames, resamples.select(rows)
        )
    rmse = np.sqrt(resamples.select(rows).mean((errors[rows] ** 2).sum(axis=1)))
    metrics[UNFILTERED] = create_estimates({"rmse": rmse}, len(rows))
    for lag in (1, 5, 10):  # the autocorrelation is about zero, since a bias persists too
        earlier = links.get_neighbours(1, lag)[0]
        rows = np.flatnonzero((earlier >= 0) & np.isfinite(errors[:, 0] + errors[earlier, 0]))
        if len(rows) >= _MIN_SAMPLES:
            current, lagged, selected = errors[rows], errors[earlier[rows]], resamples.select(rows)
            variance = selected.mean(((current**2 + lagged**2) / 2).sum(axis=1))
            ratio = selected.mean((current * lagged).sum(axis=1)) / variance
            metrics[UNFILTERED] |= create_estimates({f"autocorrelation_{lag}": ratio}, len(rows))
    return metrics


def _fit_constant_covariances(errors: Array, classes: Array) -> Array:
    """Fit each class's covariance in sample, to `errors` (N, 2), of which NaN rows are ignored."""

    def compute_second_moment(samples: Array) -> Array:
        return samples.T @ samples / len(samples) + 1e-9 * np.eye(2)

    is_valid = np.isfinite(errors[:, 0])
    covariances = np.tile(compute_second_moment(errors[is_valid]), (len(errors), 1, 1))
    for name in np.unique(classes[is_valid]):
        if len(samples := errors[is_valid & (classes == name)]) >= _MIN_CLASS_SAMPLES:
            covariances[classes == name] = compute_second_moment(samples)
    return covariances


def _evaluate_filters(
    errors: Array, covariances: Array, folds: Folds, frames: Array, resamples: Resamples
) -> MetricEstimates:
    """Evaluate each fold with the process noise and inflation that are best on the other folds."""
    squared_errors = (errors**2).sum(axis=2)
    nees = np.array(list(map(compute_squared_mahalanobis, errors, covariances)))
    filter_indices, inflations = np.empty(len(frames), int), np.empty(len(frames))
    for fold, is_train in enumerate(folds.train_masks[:, frames]):
        is_test, is_train = (
            folds.fold_indices[frames] == fold,
            is_train if is_train.any() else ~is_train,
        )
        filter_indices[is_test] = best = squared_errors[:, is_train].mean(axis=1).argmin()
        inflations[is_test] = nees[best, is_train].mean() / 2
    selected = filter_indices, np.arange(len(frames))
    results = {
        "rmse": np.sqrt(resamples.mean(squared_errors[selected])),
        "nees": resamples.mean(nees[selected]),
        "inflation": resamples.mean(nees[selected]) / 2,
        "nees_inflated": resamples.mean(nees[selected] / inflations),
    }
    return create_estimates(results, len(frames))
