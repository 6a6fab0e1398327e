"""Post-hoc calibrators and training losses that only this benchmark uses.

Every `fit_*` function takes predicted probabilities and binary outcomes, both of shape (N,).
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from calib_perception.calibration.components import ScoreMap
from calib_perception.calibration.fitting.scores import ScoreExamples, fit_isotonic, fit_logistic
from calib_perception.metrics.scores import compute_log_losses
from calib_perception.training.cape import cross_entropy
from calib_perception.training.losses import compute_focal_loss
from calib_perception.utils.arrays import Array

ProbabilityMap = Callable[[Array], Array]

_MMCE_KERNEL_WIDTH, _EM_ITERATIONS, _FOLD_COUNT = 0.4, 200, 5


def fit_temperature(predictions: Array, outcomes: Array) -> ProbabilityMap:
    """Fit a scale of the logit."""
    return _wrap_score_map(_fit_logistic_map(predictions, outcomes, feature_count=0))


def fit_platt(predictions: Array, outcomes: Array) -> ProbabilityMap:
    """Fit a scale and an offset of the logit."""
    return _wrap_score_map(_fit_logistic_map(predictions, outcomes, feature_count=1))


def fit_dirichlet(predictions: Array, outcomes: Array) -> ProbabilityMap:
    """Fit a logit linear in log p and log (1 - p), regularised toward the identity as above."""
    return _wrap_score_map(_fit_logistic_map(predictions, outcomes, feature_count=2))


def fit_mix_n_match(predictions: Array, outcomes: Array) -> ProbabilityMap:
    """Fit ensemble temperature scaling, then an isotonic map if cross-validation prefers it."""
    folds = np.arange(len(outcomes)) * _FOLD_COUNT // len(outcomes)
    test_masks = folds == np.arange(_FOLD_COUNT)[:, None]

    def cross_validate(fit: Callable[[Array, Array], ProbabilityMap]) -> float:
        held_out = [fit(predictions[~m], outcomes[~m])(predictions[m]) for m in test_masks]
        return compute_log_losses(np.concatenate(held_out), outcomes).mean()

    return min(_fit_mixture, _fit_isotonic_mixture, key=cross_validate)(predictions, outcomes)


def compute_mean_focal_loss(gamma: float, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the focal loss per sample, for `logits` and `labels` of shape (N,)."""
    return compute_focal_loss(logits, labels, gamma) / len(labels)


def compute_entropy_loss(weight: float, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross entropy minus `weight` times the entropy of the predictions."""
    return cross_entropy(logits, labels) - weight * cross_entropy(logits, logits.sigmoid())


def compute_mmce_loss(weight: float, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross entropy plus `weight` times the MMCE under a Laplacian kernel."""
    predictions = logits.sigmoid()
    kernel = torch.exp(-(predictions[:, None] - predictions).abs() / _MMCE_KERNEL_WIDTH)
    residuals = (labels - predictions) / len(labels)
    return cross_entropy(logits, labels) + weight * (residuals @ kernel @ residuals + 1e-12).sqrt()


def _fit_mixture(predictions: Array, outcomes: Array) -> ProbabilityMap:
    """Weight the prediction, its temperature-scaled value and 0.5 by expectation maximisation."""
    scale = fit_temperature(predictions, outcomes)

    def stack_components(scores: Array) -> Array:
        return np.column_stack([scores, scale(scores), np.full(len(scores), 0.5)])

    likelihoods = np.exp(-compute_log_losses(stack_components(predictions), outcomes[:, None]))
    weights = np.full(3, 1 / 3)
    for _ in range(_EM_ITERATIONS):
        weights = weights * (likelihoods / (likelihoods @ weights)[:, None]).mean(axis=0)
    return lambda scores: stack_components(scores) @ weights


def _fit_isotonic_mixture(predictions: Array, outcomes: Array) -> ProbabilityMap:
    mixture = _fit_mixture(predictions, outcomes)
    mixed = mixture(predictions)
    platt_map = _fit_logistic_map(mixed, outcomes, feature_count=1)
    isotonic_map = _wrap_score_map(fit_isotonic(_build_examples(mixed, outcomes), platt_map))
    return lambda scores: isotonic_map(mixture(scores))


def _fit_logistic_map(predictions: Array, outcomes: Array, feature_count: int) -> ScoreMap:
    examples = _build_examples(predictions, outcomes)
    return fit_logistic(examples, np.arange(2) < feature_count, ScoreMap.create_identity(2, 2))


def _wrap_score_map(score_map: ScoreMap) -> ProbabilityMap:
    def apply_map(scores: Array) -> Array:
        examples = _build_examples(scores, np.empty(0))
        # Use the last, class-agnostic row: the class's row would count the same samples twice.
        return score_map.apply(scores, examples.class_indices + 1, examples.design)

    return apply_map


def _build_examples(predictions: Array, outcomes: Array) -> ScoreExamples:
    design = np.column_stack([np.ones(len(predictions)), np.log(1 + 1e-9 - predictions)])
    return ScoreExamples(predictions, np.zeros(len(predictions), int), design, outcomes)
