"""Fitting and selecting score maps, by logistic and isotonic regression."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from calib_perception.calibration.components import MIN_SLOPE, ScoreMap
from calib_perception.calibration.conditions import Conditions
from calib_perception.calibration.fitting.cross_validation import RAW, FoldRows, MethodComparison
from calib_perception.metrics.scores import compute_log_losses
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import logit

_PRIOR_COUNT = 10.0
"""The weight, in detections, of the pooled map as the prior of each class."""
_PRIOR_PRECISION = _PRIOR_COUNT / 4
_MAX_KNOTS, _ROWS_PER_KNOT = 40, 20
_MAX_CLASS_ROWS = 20_000
"""Enough to fit a few dozen parameters. Every example is still used to test the fit."""


@dataclass(frozen=True, eq=False)
class ScoreExamples:
    """The inputs of a score map for N detections, and their outcomes."""

    raw_scores: Array
    class_indices: Array
    design: Array
    is_true_positive: Array

    def select(self, rows: Array) -> "ScoreExamples":
        """Return the examples at `rows`."""
        return ScoreExamples(*(column[rows] for column in vars(self).values()))

    def predict_scores(self, score_map: ScoreMap) -> Array:
        """Return the calibrated scores, shape (N,)."""
        return score_map.apply(self.raw_scores, self.class_indices, self.design)


def select_score_maps(
    examples: ScoreExamples, split: FoldRows, class_count: int, conditions: Conditions, method: str
) -> tuple[list[ScoreMap], MethodComparison]:
    """Cross-validate the methods. Return the best one's map for each of `split.train_rows`."""
    constant, fits = conditions.build_mask(()), []
    identity = ScoreMap.create_identity(class_count, len(constant))
    for fold in range(len(split.train_rows)):
        train = examples.select(split.subsample_rows(fold, examples.class_indices, _MAX_CLASS_ROWS))
        maps = {RAW: identity}
        maps["temperature"] = fit_logistic(train, np.zeros_like(constant), identity)
        maps["platt"] = fit_logistic(train, constant, identity)
        maps["isotonic"] = fit_isotonic(train, maps["platt"])
        for name, feature_mask in conditions.build_method_masks(include_score=False).items():
            maps[name] = fit_logistic(train, feature_mask, identity)
            maps[f"{name}, isotonic"] = fit_logistic(train, feature_mask, maps["isotonic"])
        fits.append(maps)
    tests, losses = list(zip(map(examples.select, split.test_rows), fits, strict=False)), {}
    for name in fits[0]:
        scores = split.gather_results(test.predict_scores(maps[name]) for test, maps in tests)
        losses[name] = compute_log_losses(scores, examples.is_true_positive)
    comparison = MethodComparison(losses, split.test_rows, method)
    best_method = comparison.best_method
    return [maps[best_method] for maps in fits], comparison


def fit_logistic(examples: ScoreExamples, feature_mask: Array, base_map: ScoreMap) -> ScoreMap:
    """Fit a slope on the curve of `base_map`, and weights for the columns in `feature_mask`.

    With no column this is temperature scaling, and with only the constant it is Platt scaling.
    """
    class_indices, outcomes = examples.class_indices, examples.is_true_positive
    logits = base_map.evaluate_curve(logit(examples.raw_scores), class_indices)
    design = np.column_stack([logits, examples.design[:, feature_mask]])
    pooled = _fit_increasing(design, outcomes, prior=np.eye(design.shape[1])[0])
    coefficients = np.tile(pooled, (len(base_map.slopes), 1))
    for index in np.unique(class_indices):
        rows = class_indices == index
        coefficients[index] = _fit_increasing(design[rows], outcomes[rows], pooled)
    weights = np.zeros_like(base_map.weights)
    weights[:, feature_mask] = coefficients[:, 1:]
    return replace(base_map, slopes=coefficients[:, 0], weights=weights)


def fit_isotonic(examples: ScoreExamples, platt_map: ScoreMap) -> ScoreMap:
    """Fit monotonic curves over equal-count bins, with pseudo-counts from `platt_map`."""
    # Without rounding, almost equal scores would give equal knots.
    logits, class_count = logit(examples.raw_scores).round(4), len(platt_map.slopes)
    bin_count = min(len(logits) // _ROWS_PER_KNOT, _MAX_KNOTS)
    edges = np.quantile(logits, np.arange(1, bin_count) / bin_count) if bin_count else logits[:0]
    _, bins, sizes = np.unique(edges.searchsorted(logits), return_inverse=True, return_counts=True)
    if (bin_count := len(sizes)) < 2:
        return platt_map
    knots, pseudo_count = np.bincount(bins, logits) / sizes, _PRIOR_COUNT / bin_count
    prior = expit(np.outer(platt_map.slopes, knots) + platt_map.weights[:, :1])
    cells = examples.class_indices * bin_count + bins
    positives = np.bincount(cells, examples.is_true_positive, prior.size).reshape(prior.shape)
    counts = np.bincount(cells, minlength=prior.size).reshape(prior.shape)
    positives[-1], counts[-1] = positives.sum(axis=0), counts.sum(axis=0)
    precisions = (positives + pseudo_count * prior) / (counts + pseudo_count)
    curves = logit(np.array(list(map(pool_adjacent_violators, precisions, counts + pseudo_count))))
    weights = np.zeros(platt_map.weights.shape)
    return ScoreMap(np.ones(class_count), weights, knots, np.maximum.accumulate(curves, 1))


def _fit_increasing(design: Array, outcomes: Array, prior: Array) -> Array:
    coefficients = _run_newton(design, outcomes, prior)
    if coefficients[0] < MIN_SLOPE:  # The score is uninformative, so fit only the other columns.
        return np.append(MIN_SLOPE, _run_newton(design[:, 1:], outcomes, prior[1:]))
    return coefficients


def _run_newton(design: Array, outcomes: Array, prior: Array) -> Array:
    coefficients = np.zeros(len(prior))  # From zero, the first steps never overshoot.
    for _ in range(50):
        scores = expit(design @ coefficients)
        hessian = design.T * (scores * (1 - scores)) @ design
        gradient = (scores - outcomes) @ design + _PRIOR_PRECISION * (coefficients - prior)
        step = np.linalg.solve(hessian + _PRIOR_PRECISION * np.eye(len(prior)), gradient)
        coefficients -= step
        if np.abs(step).max(initial=0) < 1e-3:
            break
    return coefficients


def pool_adjacent_violators(values: Array, weights: Array) -> Array:
    """Solve weighted isotonic regression, shape (K,). SciPy has it only from version 1.12."""
    blocks: list[tuple[float, float, int]] = []
    for total, weight in zip((values * weights).tolist(), weights.tolist(), strict=True):
        size = 1
        while blocks and blocks[-1][0] * weight > total * blocks[-1][1]:
            last_total, last_weight, last_size = blocks.pop()
            total, weight, size = total + last_total, weight + last_weight, size + last_size
        blocks.append((total, weight, size))
    return np.array([total / weight for total, weight, size in blocks for _ in range(size)])
