"""Fitting score maps, with scikit-learn as the reference."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from calib_perception.calibration.components import ScoreMap
from calib_perception.calibration.fitting.scores import (
    ScoreExamples,
    fit_isotonic,
    fit_logistic,
    pool_adjacent_violators,
)
from calib_perception.utils.probability import logit

TEMPERATURE_MASK, PLATT_MASK, CONDITIONAL_MASK = np.array([[0, 0], [1, 0], [1, 1]], bool)
IDENTITY_MAP = ScoreMap.create_identity(3, 2)


def sample_examples(rng, count, compute_probability, class_indices=0):
    raw_scores, feature = np.sort(rng.uniform(0.02, 0.98, count)), rng.uniform(-1, 1, count)
    design = np.column_stack([np.ones(count), feature])
    outcomes = rng.random(count) < compute_probability(raw_scores, feature)
    return ScoreExamples(raw_scores, np.zeros(count, int) + class_indices, design, outcomes)


@pytest.mark.parametrize("feature_mask", [TEMPERATURE_MASK, PLATT_MASK, CONDITIONAL_MASK])
def test_fit_logistic_matches_scikit_learn(rng, feature_mask):
    examples = sample_examples(rng, 20_000, lambda raw, x: expit(2 * logit(raw) - 0.7 - x))
    design = np.column_stack([logit(examples.raw_scores), examples.design[:, feature_mask]])
    reference = LogisticRegression(C=1e9, fit_intercept=False, tol=1e-8)
    expected = reference.fit(design, examples.is_true_positive).predict_proba(design)[:, 1]
    scores = examples.predict_scores(fit_logistic(examples, feature_mask, IDENTITY_MAP))
    assert scores == pytest.approx(expected, abs=0.001)


def test_pool_adjacent_violators_matches_scikit_learn(rng):
    for count in rng.integers(1, 40, 50):
        indices = np.arange(count)
        values, weights = rng.normal(indices / 9, 1), rng.uniform(0.1, 5, count)
        expected = IsotonicRegression().fit_transform(indices, values, sample_weight=weights)
        assert pool_adjacent_violators(values, weights) == pytest.approx(expected)


def test_isotonic_map_fits_step_function_and_preserves_ranking(rng):
    examples = sample_examples(rng, 30_000, lambda raw, _: np.where(raw < 0.8, 0.2, 0.9))
    platt_map = fit_logistic(examples, PLATT_MASK, IDENTITY_MAP)
    scores = examples.predict_scores(fit_isotonic(examples, platt_map))
    expected = IsotonicRegression().fit_transform(examples.raw_scores, examples.is_true_positive)
    assert np.abs(scores - expected).mean() < 0.015
    assert np.abs(examples.predict_scores(platt_map) - expected).mean() > 0.1
    assert np.all(np.diff(scores) > 0)


@pytest.mark.parametrize(
    "compute_outcome", [lambda s: s > 0.5, lambda s: s < 0.5, lambda s: s > 0, lambda s: s < 0]
)
def test_degenerate_outcomes_give_strictly_increasing_map(rng, compute_outcome):
    examples = sample_examples(rng, 300, lambda raw, _: compute_outcome(raw))
    platt_map = fit_logistic(examples, PLATT_MASK, IDENTITY_MAP)
    for score_map in (platt_map, fit_isotonic(examples, platt_map)):
        scores = examples.predict_scores(score_map)
        assert np.all(np.diff(scores) > 0)
        assert scores.mean() == pytest.approx(examples.is_true_positive.mean(), abs=0.03)


def test_only_rare_class_is_shrunk_toward_pooled_map(rng):
    def predict_by_class(count):
        """Class 1 has `count` of the 4,000 detections, and all of those are true positives."""
        mask = np.arange(4000) % (4000 // count) == 0
        examples = sample_examples(rng, 4000, lambda raw, _: np.where(mask, 1, raw**2), mask)
        score_map = fit_logistic(examples, PLATT_MASK, IDENTITY_MAP)
        return score_map.apply(np.full(3, 0.5), np.arange(3), np.eye(2)[[0, 0, 0]])

    _, rare_score, pooled_score = predict_by_class(2)
    assert pooled_score < rare_score < 0.55
    assert predict_by_class(500)[1] > 0.95


def test_almost_equal_scores_give_distinct_knots_after_rounding(rng):
    raw_scores, outcomes = 0.3 + 1e-15 * np.arange(400), rng.random(400) < 0.6
    examples = ScoreExamples(raw_scores, np.zeros(400, int), np.ones((400, 2)), outcomes)
    score_map = fit_isotonic(examples, fit_logistic(examples, PLATT_MASK, IDENTITY_MAP))
    assert np.all(np.diff(score_map.knots.round(6)) > 0)
    assert examples.predict_scores(score_map) == pytest.approx(0.6, abs=0.06)
