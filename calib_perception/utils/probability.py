"""Probabilities and logits."""

import numpy as np
from scipy import special

from calib_perception.utils.arrays import Array


def logit(probabilities: Array) -> Array:
    """Compute the log-odds of probabilities, clipped to [1e-9, 1 - 1e-9]."""
    return special.logit(np.clip(probabilities, 1e-9, 1 - 1e-9))


def compute_entropy_bits(probabilities: Array) -> Array:
    """Compute the Bernoulli entropy in bits."""
    logits = logit(probabilities)
    return (np.logaddexp(0, logits) - probabilities * logits) / np.log(2)


def softmax_with_background(logits: Array) -> Array:
    """Apply softmax along the last axis, with an implicit background class of logit 0."""
    max_logit = np.maximum(logits.max(axis=-1, keepdims=True), 0)
    odds = np.exp(logits - max_logit)
    return odds / (odds.sum(axis=-1, keepdims=True) + np.exp(-max_logit))
