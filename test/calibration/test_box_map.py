"""Fitting and applying box maps."""

from dataclasses import replace

import numpy as np
import pytest
from factories import make_car_box, make_detections, make_random_boxes, make_random_rotations
from scipy.optimize import minimize

from calib_perception.calibration.components import BoxMap, ViewGeometry
from calib_perception.calibration.fitting.boxes import BoxExamples, calibrate_ellipses, fit_box_map
from calib_perception.metrics.gaussians import compute_nll, is_inside_ellipse

CONSTANT_MASK, CONDITIONAL_MASK = np.array([[1, 0], [1, 1]], bool)


def sample_examples(rng, true_map, count, raw_covariances=None):
    frame = make_detections(
        make_random_boxes(rng, count), ground_alignment=make_random_rotations(rng, 1)[0]
    )
    design = np.column_stack([np.ones(count), rng.uniform(-1, 1, count)])
    class_indices, view = np.zeros(count, int), ViewGeometry.from_detections(frame)
    examples = BoxExamples(np.zeros((count, 7)), raw_covariances, class_indices, design, view)
    roots = np.linalg.cholesky(examples.predict_covariances(true_map))
    return replace(examples, errors=(roots @ rng.normal(size=(count, 7, 1)))[..., 0])


@pytest.fixture
def conditional_map():
    """Variances that depend on a condition, ray noise, and a centre correlated with the length."""
    correlations = np.eye(7)
    correlations[[0, 3, 0, 1], [3, 0, 1, 0]] = 0.6, 0.6, 0.3, 0.3
    intercepts = np.log([0.04, 0.004, 0.01, 0.09, 0.01, 0.01, 0.001, 0.02, 0.002])
    return BoxMap(np.array([[intercepts, [1, 1, 0.5, 1, 0, 0, -1, 2, 0]]]), correlations[None])


def test_temperature_fit_recovers_factors_and_preserves_raw_correlations(rng):
    factors, roots = np.array([4, 0.5, 1, 2, 3, 0.25, 9]), rng.normal(size=(20_000, 7, 9))
    true_map = BoxMap(np.array([[np.log(factors), np.zeros(7)]]))
    examples = sample_examples(rng, true_map, 20_000, roots @ roots.swapaxes(1, 2))
    box_map = fit_box_map(examples, 2, CONSTANT_MASK, with_rays=False)
    scales = np.exp(box_map.weights[0, 0] / 2)
    assert scales**2 == pytest.approx(factors, rel=0.04)
    assert box_map.correlations is None
    expected = examples.raw_covariances * np.outer(scales, scales)
    assert np.allclose(examples.predict_covariances(box_map), expected)


def test_fit_without_raw_covariance_matches_scipy_optimum(rng, conditional_map):
    examples = sample_examples(rng, conditional_map, 3000)
    box_map = fit_box_map(examples, 2, CONDITIONAL_MASK, with_rays=True)

    def compute_centre_loss(weights):
        candidate = replace(conditional_map, weights=weights.reshape(1, 2, 9))
        covariances = examples.predict_covariances(candidate)
        return compute_nll(examples.errors[:, :2], covariances[:, :2, :2]).mean()

    initial = conditional_map.weights.ravel()
    optimum = minimize(compute_centre_loss, initial, method="L-BFGS-B", options={"maxiter": 15})
    assert compute_centre_loss(box_map.weights[0]) < optimum.fun + 0.005
    assert box_map.correlations[0] == pytest.approx(conditional_map.correlations[0], abs=0.1)
    assert box_map.weights[0, :, 2:7] == pytest.approx(conditional_map.weights[0, :, 2:7], abs=0.15)


def test_calibrated_ellipse_covers_90_percent_of_heavy_tailed_errors(rng, conditional_map):
    examples = sample_examples(rng, conditional_map, 4000)
    examples.errors[::25] *= 10
    likelihood_map = fit_box_map(examples, 2, CONDITIONAL_MASK, with_rays=True)
    coverages = [
        is_inside_ellipse(examples.errors, examples.predict_covariances(box_map)).mean()
        for box_map in (likelihood_map, calibrate_ellipses(likelihood_map, examples))
    ]
    assert coverages == pytest.approx([0.96, 0.9], abs=0.01)


@pytest.mark.parametrize(("x", "y", "yaw"), [(20, 5, 0), (20, 5, np.pi), (-20, 5, 0), (20, -5, 0)])
def test_length_error_correlates_with_range_error_in_any_quadrant(conditional_map, x, y, yaw):
    view = ViewGeometry.from_detections(make_detections([make_car_box(x, y, yaw)]))
    (covariance,) = conditional_map.apply(None, np.zeros(1, int), np.eye(2)[:1], view)
    assert covariance[0, 3] * np.sign(x) == pytest.approx(0.6 * 0.2 * 0.3)
    assert covariance[0, 1] * np.sign(x * y) > 0
