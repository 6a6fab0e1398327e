"""Quantile maps and their conformal intervals."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.isotonic import IsotonicRegression

from calib_perception.calibration.components import QuantileMap


def fit_quantiles(z_scores):
    return QuantileMap.fit(z_scores[:, None], np.zeros(len(z_scores), int), 2)


def compute_interval(quantile_map, level, class_index=0):
    boxes, covariances = np.zeros((1, 1)), np.ones((1, 1, 1))
    return quantile_map.compute_intervals(boxes, covariances, np.array([class_index]), level)[0, 0]


@pytest.mark.parametrize("level", [0.5, 0.83, 0.9, 0.95])
def test_intervals_from_50_skewed_errors_cover_at_least_their_level(rng, level):
    maps = [fit_quantiles(rng.exponential(size=50)) for _ in range(2000)]
    intervals = np.array([compute_interval(quantile_map, level) for quantile_map in maps])
    coverages = -np.diff(np.exp(-intervals))
    assert level - 0.003 < coverages.mean() < level + 0.06


def test_interval_is_nan_with_too_few_samples_for_its_level(rng):
    assert np.isnan(compute_interval(fit_quantiles(rng.normal(size=50)), 0.99)).all()
    assert np.isfinite(compute_interval(fit_quantiles(rng.normal(size=200)), 0.99)).all()


def test_rare_class_gets_pooled_quantiles(rng):
    z_scores, class_indices = rng.normal(size=(500, 1)), (np.arange(500) < 20).astype(int)
    quantile_map = QuantileMap.fit(z_scores, class_indices, 3)
    rare, pooled = (compute_interval(quantile_map, 0.9, index) for index in (1, 2))
    assert rare.tolist() == pooled.tolist()


def test_cdf_matches_isotonic_regression_of_observed_on_predicted_probability(rng):
    z_scores, queries = rng.laplace(0.3, 0.6, 5000), np.linspace(-1.5, 2, 30)
    observed = (np.argsort(np.argsort(z_scores)) + 1) / 5000
    expected = IsotonicRegression().fit(norm.cdf(z_scores), observed).predict(norm.cdf(queries))
    probabilities = fit_quantiles(z_scores).evaluate_cdf(queries[:, None], 0)[:, 0]
    assert probabilities == pytest.approx(expected, abs=0.006)
