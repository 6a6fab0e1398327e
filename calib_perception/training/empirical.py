"""Estimators of empirical probability: the positive rate among samples with similar predictions.

An estimator takes a training set's predictions (N,) and binary labels (N,), and returns a function
of any prediction. A data loader may therefore shuffle and augment freely.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calib_perception.errors import InvalidValueError
from calib_perception.utils.arrays import Array

_MIN_SAMPLES_PER_BIN = 10


@dataclass(frozen=True)
class Bins:
    """The mean label in each of `count` quantile bins. Equal predictions fall in one bin."""

    count: int = 10

    def __post_init__(self) -> None:
        if not (isinstance(self.count, int) and self.count >= 1):
            raise InvalidValueError(f"count={self.count!r} must be a positive integer")

    def __call__(self, predictions: Array, labels: Array) -> Callable[[Array], Array]:
        _require_samples(self, len(labels), self.count * _MIN_SAMPLES_PER_BIN)
        ranks = np.arange(1, self.count + 1) * len(predictions) // self.count - 1
        upper_edges = np.unique(np.sort(predictions)[ranks])[:-1]
        bins = upper_edges.searchsorted(predictions)
        means = np.bincount(bins, labels) / np.bincount(bins)
        return lambda queries: means[upper_edges.searchsorted(queries)]


@dataclass(frozen=True)
class Kernel:
    """A Gaussian-weighted mean over the `neighbours` on each side, with `sigma` in probability."""

    sigma: float = 0.05
    neighbours: int = 100

    def __post_init__(self) -> None:
        if not (self.sigma > 0 and isinstance(self.neighbours, int) and self.neighbours >= 1):
            raise InvalidValueError(
                f"{self} needs a positive sigma and a positive integer for neighbours"
            )

    def __call__(self, predictions: Array, labels: Array) -> Callable[[Array], Array]:
        _require_samples(self, len(labels), self.neighbours + 1)
        order = np.argsort(predictions, kind="stable")
        predictions, labels = predictions[order], labels[order]
        label_sums, weight_sums = labels.astype(float), np.ones(len(labels))
        for lag in range(1, self.neighbours + 1):
            weights = np.exp(-(((predictions[lag:] - predictions[:-lag]) / self.sigma) ** 2) / 2)
            for centre, neighbour in ((np.s_[lag:], np.s_[:-lag]), (np.s_[:-lag], np.s_[lag:])):
                label_sums[centre] += weights * labels[neighbour]
                weight_sums[centre] += weights
        knots, knot_indices = np.unique(predictions, return_inverse=True)
        means = np.bincount(knot_indices, label_sums / weight_sums) / np.bincount(knot_indices)
        return lambda queries: np.interp(queries, knots, means)


ESTIMATORS: dict[str, Bins | Kernel] = {"bin": Bins(), "kernel": Kernel()}


def _require_samples(estimator: Bins | Kernel, count: int, min_count: int) -> None:
    if count < min_count:
        raise InvalidValueError(
            f"{estimator} needs at least {min_count} training samples, got {count}"
        )
