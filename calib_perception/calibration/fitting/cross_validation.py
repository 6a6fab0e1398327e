"""Cross-validation: folds of frames, and selecting a method by its out-of-fold loss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calib_perception.errors import InputError
from calib_perception.metrics.resampling import split_into_segments
from calib_perception.utils.arrays import Array

_MAX_FOLDS, _SEGMENT_COUNT = 10, 5
_MAX_DRIVE_FRACTION = 0.85
"""A drive with more of the matches would leave too few to fit on, and is split into segments."""
_MAX_GAP_FRAMES = 20
"""Excluded from training on each side of a test segment."""


@dataclass(frozen=True, eq=False)
class Folds:
    """A partition of T frames into K folds, such that no object is in both training and test."""

    fold_indices: Array
    """The fold that tests each frame, shape (T,)."""
    train_masks: Array
    """The frames that each fold trains on, shape (K, T)."""
    description: str

    @classmethod
    def from_drives(cls, drives: Array, counts: Array, max_folds: int = _MAX_FOLDS) -> "Folds":
        """Balance folds, given each frame's drive name and true positive count, shape (T,)."""
        if len(drives) < 2:
            raise InputError(f"cross-validation needs 2 labelled frames, not {len(drives)}")
        names, drive_indices = np.unique(drives, return_inverse=True)
        weights = counts + 1e-6
        is_split = np.bincount(drive_indices, weights) > _MAX_DRIVE_FRACTION * weights.sum()
        groups = split_into_segments(drive_indices, np.where(is_split, _SEGMENT_COUNT, 1))
        fold_indices = _assign_folds(np.bincount(groups, weights), max_folds)[groups]
        masks = fold_indices != np.arange(fold_indices.max() + 1)[:, None]
        if not is_split.any():
            return cls(fold_indices, masks, f"{len(masks)} folds of whole drives")
        frames = np.flatnonzero(is_split[drive_indices])
        gap = int(np.clip(len(frames) // (4 * _SEGMENT_COUNT), 1, _MAX_GAP_FRAMES))
        for mask in masks:
            mask[frames] = np.convolve(~mask[frames], np.ones(2 * gap + 1))[gap:-gap] == 0
        suffix = f" of {names[is_split][0]}" if len(names) > 1 else ""
        return cls(fold_indices, masks, f"{len(masks)} folds, with time segments{suffix}")


def _assign_folds(group_sizes: Array, max_folds: int) -> Array:
    """Assign groups in descending size, each to the fold that is then smallest."""
    fold_sizes = np.zeros(min(len(group_sizes), max_folds))
    fold_indices = np.empty(len(group_sizes), int)
    for group in np.argsort(-group_sizes, kind="stable"):
        fold_indices[group] = fold_sizes.argmin()
        fold_sizes[fold_indices[group]] += group_sizes[group]
    return fold_indices


AUTO, RAW = "auto", "raw"
_MIN_GAIN_NATS = 0.002
"""Per example. A method must gain this plus one standard error over a simpler one."""


@dataclass(frozen=True, eq=False)
class MethodComparison:
    """The out-of-fold losses, shape (N,), of methods in increasing order of complexity."""

    losses: Mapping[str, Array]
    test_rows: Sequence[Array]
    method_prefix: str = AUTO
    """Restricts the methods that can be selected."""
    is_raw_allowed: bool = True

    @property
    def best_method(self) -> str:
        """The simplest allowed method that no other significantly outperforms."""
        prefix = "" if self.method_prefix == AUTO else self.method_prefix
        allowed = [name for name in self.losses if name != RAW or self.is_raw_allowed]
        best, *others = (name for name in allowed if name.startswith(prefix))
        for name in others:
            if self._is_better(name, best):
                best = name
        return best

    @property
    def is_better_than_raw(self) -> bool:
        """Whether the best method significantly outperforms the raw values, if there are any."""
        return RAW not in self.losses or self._is_better(self.best_method, RAW)

    def _is_better(self, method: str, baseline: str) -> bool:
        gains = self.losses[baseline] - self.losses[method]
        if len(gains) < 2:
            return False
        # An object occurs in many frames, so folds often vary more than independent rows would.
        deviations = gains - gains.mean()
        fold_variance = sum(deviations[rows].sum() ** 2 for rows in self.test_rows)
        variance = max(np.sum(deviations**2), fold_variance)
        return bool(gains.mean() > _MIN_GAIN_NATS + np.sqrt(variance) / len(gains))


class FoldRows:
    """The row indices of each fold. `train_rows` has an extra last entry, with every row."""

    def __init__(self, folds: Folds, frame_indices: Array) -> None:
        fold_indices = folds.fold_indices[frame_indices]
        self.test_rows = [np.flatnonzero(fold_indices == k) for k in range(len(folds.train_masks))]
        self.train_rows = [np.flatnonzero(mask[frame_indices]) for mask in folds.train_masks]
        self.train_rows.append(np.arange(len(frame_indices)))

    def gather_results(self, results: Iterable[Array]) -> Array:
        """Combine each fold's results for its test rows, in the original row order."""
        return np.concatenate(list(results))[np.argsort(np.concatenate(self.test_rows))]

    def subsample_rows(self, fold: int, class_indices: Array, max_count: int) -> Array:
        """Return at most `max_count` evenly spaced rows of each class from `train_rows[fold]`."""
        rows = self.train_rows[fold]
        samples = [rows[:0]]
        for index in np.unique(class_indices[rows]):
            count = len(class_rows := rows[class_indices[rows] == index])
            samples.append(class_rows[np.linspace(0, count - 1, min(count, max_count)).astype(int)])
        return np.concatenate(samples)
