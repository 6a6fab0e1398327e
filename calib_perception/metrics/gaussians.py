"""Calibration metrics of Gaussian predictions, for errors (N, D) and covariances (N, D, D).

A result has a row for each of the R resamples if there are any, and otherwise shape (N,).
"""

from statistics import NormalDist

import numpy as np

from calib_perception.geometry.covariance import CHI_SQUARED_2D_90, compute_squared_mahalanobis
from calib_perception.metrics.resampling import Resamples, divide_or_nan
from calib_perception.utils.arrays import Array

QUANTILE_LEVELS = np.arange(1, 20) / 20
_NORMAL = NormalDist()
_QUANTILES = np.array([_NORMAL.inv_cdf(level) for level in QUANTILE_LEVELS])
_PROJECTION_ANGLES = np.arange(16) * np.pi / 16
_Z_GRID = np.linspace(0, 6, 301)
_EXCESS = np.array([2 * _NORMAL.pdf(z) - 2 * z * _NORMAL.cdf(-z) for z in _Z_GRID])
"""E|Z - z| - |z| for a standard normal Z."""


def is_inside_ellipse(errors: Array, covariances: Array) -> Array:
    """Return whether each true centre is inside the 90% confidence ellipse over x and y."""
    return compute_squared_mahalanobis(errors[:, :2], covariances[:, :2, :2]) <= CHI_SQUARED_2D_90


def compute_nll(errors: Array, covariances: Array) -> Array:
    """Compute the negative log-likelihood of each error, in nats."""
    log_determinants = np.linalg.slogdet(2 * np.pi * covariances)[1]
    return (compute_squared_mahalanobis(errors, covariances) + log_determinants) / 2


def compute_energy_score(errors: Array, covariances: Array) -> Array:
    """Compute E|X - label| - E|X - X'| / 2 over x and y, for X and X' drawn from the prediction.

    A 2D norm is pi / 2 times the mean absolute projection, which has a closed form for a Gaussian.
    """
    total = np.zeros(len(errors))
    xx, xy, yy = covariances[:, [0, 0, 1], [0, 1, 1]].T.copy()
    for cos, sin in zip(np.cos(_PROJECTION_ANGLES), np.sin(_PROJECTION_ANGLES), strict=True):
        error = np.abs(cos * errors[:, 0] + sin * errors[:, 1])
        sigma = np.sqrt(cos * cos * xx + 2 * cos * sin * xy + sin * sin * yy)
        total += error + sigma * (np.interp(error / sigma, _Z_GRID, _EXCESS) - np.pi**-0.5)
    return total * np.pi / 2 / len(_PROJECTION_ANGLES)


def compute_sharpness(covariances: Array) -> Array:
    """Compute the sigma of the isotropic Gaussian with the same ellipse area over x and y."""
    return np.linalg.det(covariances[:, :2, :2]) ** 0.25


def compute_z_scores(errors: Array, covariances: Array) -> Array:
    """Divide each error by its predicted standard deviation; shape (N, D)."""
    return errors / np.sqrt(covariances.diagonal(axis1=1, axis2=2))


def compute_quantile_curve(z_scores: Array, resamples: Resamples) -> Array:
    """Compute Feng's curve: the fraction of `z_scores` (N,) below each quantile; shape (R, 19)."""
    counts = resamples.histogram(np.searchsorted(_QUANTILES, z_scores), len(_QUANTILES) + 1)
    return divide_or_nan(counts.cumsum(axis=1)[:, :-1], counts.sum(axis=1, keepdims=True))


def compute_quantile_ece(curves: Array) -> Array:
    """Compute the mean distance of quantile curves, shape (..., 19), from the diagonal."""
    return np.abs(curves - QUANTILE_LEVELS).mean(axis=-1)


def compute_constant_nll(errors: Array, resamples: Resamples) -> Array:
    """Compute the mean NLL of x and y under the maximum-likelihood constant covariance."""
    x, y = errors[:, :2].T
    xx, xy, yy = (resamples.mean(product) for product in (x * x, x * y, y * y))
    return 1 + np.log(2 * np.pi) + np.log(np.maximum(xx * yy - xy**2, 1e-18)) / 2
