"""Ranking and calibration metrics of scores, shape (N,), with a result for each of R resamples.

`outcomes`, shape (N,), is True for a true positive and False for a false positive.
"""

import numpy as np

from calib_perception.metrics.resampling import Resamples, divide_or_nan
from calib_perception.utils.arrays import Array

RECALLS = np.arange(1, 41) / 40
_BIN_COUNT, _MAX_RESAMPLED_CUTOFFS = 10, 400


def compute_precision_curve(
    scores: Array, outcomes: Array, label_counts: Array, resamples: Resamples
) -> Array:
    """Compute the interpolated precision at `RECALLS`, shape (R, 40), for `label_counts` (R,)."""
    order = np.argsort(-scores, kind="stable")
    sort_keys, outcomes, resamples = -scores[order], outcomes[order], resamples.select(order)
    # No cutoff separates equal scores, so their order in a message cannot matter.
    cutoffs = np.unique(np.searchsorted(sort_keys, sort_keys[outcomes], "right"))
    true_counts = np.cumsum(outcomes)[None, cutoffs - 1]
    exact = _interpolate_precision(true_counts, cutoffs[None], label_counts[:1])
    # A subset of the cutoffs is accurate enough for a confidence interval.
    cutoffs = cutoffs[:: -(len(cutoffs) // _MAX_RESAMPLED_CUTOFFS + 1)][::-1]
    bins = np.searchsorted(cutoffs, np.arange(len(scores)), "right")
    true_counts = resamples.histogram(bins, len(cutoffs) + 1, outcomes).cumsum(axis=1)[1:, :-1]
    counts = resamples.histogram(bins, len(cutoffs) + 1).cumsum(axis=1)[1:, :-1]
    return np.vstack([exact, _interpolate_precision(true_counts, counts, label_counts[1:])])


def compute_ap(precision_curves: Array) -> Array:
    """Compute KITTI's average precision, from 0 to 100."""
    return 100 * precision_curves.mean(axis=1)


def compute_reliability(scores: Array, outcomes: Array, resamples: Resamples) -> tuple[Array, ...]:
    """Compute the mean score, precision and count of B <= 10 quantile bins; each is (R, B)."""
    bins, bin_count = _assign_quantile_bins(scores)
    counts = resamples.histogram(bins, bin_count)
    sums = (resamples.histogram(bins, bin_count, values) for values in (scores, outcomes))
    return *(divide_or_nan(total, counts) for total in sums), counts


def compute_score_ece(scores: Array, outcomes: Array, resamples: Resamples) -> Array:
    """Compute the expected calibration error over ten quantile bins."""
    gaps = resamples.histogram(*_assign_quantile_bins(scores), scores - outcomes)
    return divide_or_nan(np.abs(gaps).sum(axis=1), resamples.sum())


def estimate_ece_noise(scores: Array) -> float:
    """Estimate the ECE that sampling noise alone gives, were `scores` perfectly calibrated."""
    (bins, _), rng = _assign_quantile_bins(scores), np.random.default_rng(0)
    gaps = [np.bincount(bins, scores - (rng.random(len(scores)) < scores)) for _ in range(20)]
    return float(np.abs(gaps).sum(axis=1).mean() / len(scores))


def compute_brier_score(scores: Array, outcomes: Array, resamples: Resamples) -> Array:
    """Compute the mean squared difference between score and outcome."""
    return resamples.mean((scores - outcomes) ** 2)


def compute_log_losses(scores: Array, outcomes: Array) -> Array:
    """Compute the binary cross-entropy of each detection in nats, shape (N,)."""
    return -np.log(np.maximum(np.where(outcomes, scores, 1 - scores), 1e-9))


def _assign_quantile_bins(scores: Array) -> tuple[Array, int]:
    """Return each score's bin, and the bin count. Equal scores are in the same bin."""
    edges = np.quantile(scores, np.arange(1, _BIN_COUNT) / _BIN_COUNT)
    occupied, bins = np.unique(np.searchsorted(edges, scores), return_inverse=True)
    return bins, len(occupied)


def _interpolate_precision(true_counts: Array, counts: Array, label_counts: Array) -> Array:
    precision = np.pad(true_counts / np.maximum(counts, 1), [(0, 0), (0, 1)])
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    required = np.outer(label_counts, RECALLS) - 1e-9
    ranks = np.array(list(map(np.searchsorted, true_counts, required)), int).reshape(required.shape)
    return np.where(required > 0, np.take_along_axis(envelope, ranks, axis=1), np.nan)
