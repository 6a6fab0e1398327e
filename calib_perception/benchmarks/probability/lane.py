"""The benchmark on real outcomes: whether an object enters the ego lane within two seconds."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from calib_perception.benchmarks.probability import methods
from calib_perception.calibration.fitting.cross_validation import Folds
from calib_perception.datasets.kitti_tracking import read_sequences
from calib_perception.errors import InputError
from calib_perception.training.cape import TensorLoader
from calib_perception.utils.arrays import Array

_LANE_HALF_WIDTH_M, _LANE_LENGTH_M = 1.5, 20.0
_HISTORY_FRAMES, _HORIZON_FRAMES = 4, 20  # at 10 Hz
_FOLD_COUNT, _MIN_SEQUENCES, _BATCH_SIZE = 6, 3, 512
_POSITION_SCALE_M = np.array([10.0, 30.0])  # normalises the inputs: rightward, forward


@dataclass(frozen=True, eq=False)
class LaneSamples:
    """One sample for each object and frame in which the object is outside the lane."""

    inputs: Array
    """Shape (N, 10): the normalised position, then the last four displacements in metres."""
    enters_lane: Array
    sequences: Array

    @classmethod
    def from_kitti_tracking(cls, root: Path) -> "LaneSamples":
        """Read the labels of a directory in KITTI's tracking layout."""
        samples = []
        for sequence, frames in read_sequences(root).items():
            tracks: dict[str, dict[int, Array]] = defaultdict(dict)
            for frame, labels in frames.items():
                for label in labels:
                    if label.is_object and label.track_id is not None:
                        tracks[label.track_id][frame] = label.bottom_centre[[0, 2]]
            last_frame = max(frames) - _HORIZON_FRAMES  # later outcomes are not observed
            for track in tracks.values():
                candidates = (_build_sample(track, frame) for frame in track if frame <= last_frame)
                samples += [(*sample, sequence) for sample in candidates if sample]
        if (count := len({sequence for *_, sequence in samples})) < _MIN_SEQUENCES:
            raise InputError(f"{root} has {count} sequences with tracks; it needs {_MIN_SEQUENCES}")
        return cls(*map(np.array, zip(*samples, strict=True)))


def _build_sample(track: dict[int, Array], frame: int) -> tuple[Array, bool] | None:
    """Return the inputs and outcome; None if the object is in the lane or lacks a history."""
    history = range(frame - _HISTORY_FRAMES, frame + 1)
    if _is_in_lane(track[frame]) or not all(index in track for index in history):
        return None
    displacements = np.diff([track[index] for index in history], axis=0)
    future = (track[i] for i in range(frame + 1, frame + _HORIZON_FRAMES + 1) if i in track)
    return np.append(track[frame] / _POSITION_SCALE_M, displacements), any(map(_is_in_lane, future))


def _is_in_lane(position: Array) -> bool:
    return bool(abs(position[0]) < _LANE_HALF_WIDTH_M and 0 < position[1] < _LANE_LENGTH_M)


def tabulate_brier_scores(samples: LaneSamples) -> list[list[str]]:
    """Return a header and a row per method: out-of-fold Brier scores by sequence, times 100."""
    inputs, outcomes, sequences = samples.inputs, samples.enters_lane, samples.sequences
    folds = Folds.from_drives(
        sequences, np.ones(len(outcomes)) + 20 * outcomes, _FOLD_COUNT
    ).fold_indices
    fold_count, tasks = folds.max() + 1, []
    predictions = {method: np.empty(len(folds)) for method in (*methods.METHODS, "the base rate")}
    for fold in range(fold_count):
        is_test, is_validation = folds == fold, folds == (fold + 1) % fold_count
        is_training = ~is_test & ~is_validation
        task = methods.ProbabilityTask(
            partial(methods.create_mlp, inputs.shape[1], 64),
            TensorLoader.from_arrays(inputs[is_training], outcomes[is_training], _BATCH_SIZE),
            TensorLoader.from_arrays(inputs[is_validation], outcomes[is_validation]),
            TensorLoader.from_arrays(inputs[is_test], outcomes[is_test]),
            seed=fold,
            learning_rate=2e-3,
            epochs=60,
            cape_epochs=30,
            max_stale_epochs=10,
        )
        tasks.append(task)
        predictions["the base rate"][is_test] = outcomes[~is_test].mean()
    results = methods.map_in_processes(methods.predict_with_all_methods, tasks, "entering the lane")
    for fold, fold_predictions in enumerate(results):
        for method, scores in fold_predictions.items():
            predictions[method][folds == fold] = scores
    masks = {"all": np.ones(len(folds), bool)}
    masks |= {name: sequences == name for name in np.unique(sequences).tolist()}
    rows = [["", *masks]]
    for method, scores in predictions.items():
        losses = 100 * (scores - outcomes) ** 2
        rows.append([method, *(f"{losses[mask].mean():.2f}" for mask in masks.values())])
    return rows
