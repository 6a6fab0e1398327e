"""Score and covariance metrics, against scikit-learn, SciPy and netcal."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal, norm
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, log_loss, precision_recall_curve

from calib_perception.metrics import gaussians
from calib_perception.metrics.resampling import Resamples, split_into_segments
from calib_perception.metrics.scores import (
    compute_ap,
    compute_brier_score,
    compute_log_losses,
    compute_precision_curve,
    compute_reliability,
    compute_score_ece,
    estimate_ece_noise,
)


def compute_exact_ap(scores, outcomes, label_count):
    resamples = Resamples.create_identity(len(scores))
    return compute_ap(
        compute_precision_curve(scores, outcomes, np.array([label_count]), resamples)
    )[0]


@pytest.mark.parametrize("decimals", [9, 1], ids=["distinct scores", "tied scores"])
def test_ap_agrees_with_scikit_learn_precision_recall_curve(rng, decimals):
    scores = rng.random(3000).round(decimals)
    outcomes = rng.random(3000) < scores
    precision, recall, _ = precision_recall_curve(outcomes, scores)
    recall = recall * outcomes.sum() / 2000  # the other labels are false negatives
    expected = [precision[recall >= level / 40 - 1e-9].max(initial=0) for level in range(1, 41)]
    assert compute_exact_ap(scores, outcomes, 2000) == pytest.approx(100 * np.mean(expected))


def test_ap_is_100_for_perfect_ranking_and_0_without_detections():
    assert compute_exact_ap(np.array([0.9, 0.1]), np.array([True, False]), 1) == 100
    assert compute_exact_ap(np.empty(0), np.empty(0, bool), 5) == 0


@pytest.fixture
def scored_outcomes(rng):
    scores = rng.random(1000)
    return scores, rng.random(1000) < scores**2, Resamples.create_identity(1000)


def test_score_metrics_agree_with_scikit_learn(scored_outcomes):
    scores, outcomes, _ = scored_outcomes
    observed, mean_scores = calibration_curve(outcomes, scores, n_bins=10, strategy="quantile")
    assert np.vstack(compute_reliability(*scored_outcomes)[:2]) == pytest.approx(
        np.array([mean_scores, observed])
    )
    assert compute_score_ece(*scored_outcomes) == pytest.approx(
        np.abs(observed - mean_scores).mean()
    )
    assert compute_score_ece(*scored_outcomes) > 4 * estimate_ece_noise(scores) > 0
    assert compute_brier_score(*scored_outcomes) == pytest.approx(
        brier_score_loss(outcomes, scores)
    )
    assert compute_log_losses(scores, outcomes).mean() == pytest.approx(log_loss(outcomes, scores))


def test_score_ece_puts_equal_scores_in_one_bin():
    outcomes = np.arange(100) < 50
    assert compute_score_ece(np.full(100, 0.5), outcomes, Resamples.create_identity(100)) == 0


def test_resampled_metric_equals_metric_of_the_drawn_groups(rng, scored_outcomes):
    scores, outcomes, _ = scored_outcomes
    resamples = Resamples.from_groups(rng.integers(0, 7, 1000))
    label_counts = resamples.sum(outcomes) + 20
    aps = compute_ap(compute_precision_curve(scores, outcomes, label_counts, resamples))
    for draw in range(5):
        rows = np.repeat(np.arange(1000), resamples.draw_counts[draw].astype(int)[resamples.groups])
        assert compute_brier_score(scores, outcomes, resamples)[draw] == pytest.approx(
            brier_score_loss(outcomes[rows], scores[rows])
        )
        assert aps[draw] == pytest.approx(
            compute_exact_ap(scores[rows], outcomes[rows], label_counts[draw])
        )


def test_segments_are_contiguous_and_within_one_drive():
    segments = split_into_segments(np.array([1, 1, 1, 1, 0, 0, 1, 1]), np.array([1, 3]))
    assert segments.tolist() == [1, 1, 2, 2, 0, 0, 3, 3]


@pytest.fixture
def gaussian_errors(rng):
    roots = rng.normal(size=(5000, 2, 2)) + 2 * np.eye(2)
    return (roots @ rng.normal(size=(5000, 2, 1)))[..., 0], roots @ roots.transpose(0, 2, 1)


def compute_x_quantile_curve(errors, covariances):
    z_scores = gaussians.compute_z_scores(errors, covariances)[:, 0]
    return gaussians.compute_quantile_curve(z_scores, Resamples.create_identity(len(errors)))[0]


def test_true_covariances_are_calibrated_and_underestimated_ones_are_not(gaussian_errors):
    errors, covariances = gaussian_errors
    assert gaussians.is_inside_ellipse(errors, covariances).mean() == pytest.approx(0.9, abs=0.015)
    halved = gaussians.is_inside_ellipse(errors, covariances / 2).mean()
    assert halved == pytest.approx(1 - 0.1**0.5, abs=0.02)
    assert gaussians.compute_quantile_ece(compute_x_quantile_curve(errors, covariances)) < 0.01
    assert gaussians.compute_quantile_ece(compute_x_quantile_curve(errors, covariances / 4)) > 0.09


def test_quantile_curve_and_nll_agree_with_scipy(gaussian_errors):
    errors, covariances = (values[:200] + 0.0 for values in gaussian_errors)
    errors += 0.5
    is_below = errors[:, :1] <= norm.ppf(
        gaussians.QUANTILE_LEVELS, 0, np.sqrt(covariances[:, :1, 0])
    )
    assert compute_x_quantile_curve(errors, covariances) == pytest.approx(is_below.mean(axis=0))
    log_densities = [
        multivariate_normal(cov=c).logpdf(e) for e, c in zip(errors, covariances, strict=True)
    ]
    assert gaussians.compute_nll(errors, covariances) == pytest.approx(-np.array(log_densities))
    constant = multivariate_normal(cov=errors.T @ errors / 200).logpdf(errors).mean()
    assert gaussians.compute_constant_nll(errors, Resamples.create_identity(200)) == pytest.approx(
        -constant
    )


def test_energy_score_agrees_with_monte_carlo_estimate(rng, gaussian_errors):
    errors, covariances = (values[:6] for values in gaussian_errors)
    errors = errors * np.array([[0], [0.5], [1], [1], [3], [20]])
    scores = gaussians.compute_energy_score(errors, covariances)
    for error, covariance, score in zip(errors, covariances, scores, strict=True):
        first, second = rng.multivariate_normal([0, 0], covariance, (2, 200_000))
        sampled = np.hypot(*(first - error).T).mean() - np.hypot(*(first - second).T).mean() / 2
        assert score == pytest.approx(sampled, rel=0.015)


def test_sharpness_is_sigma_of_isotropic_gaussian_of_equal_area():
    assert gaussians.compute_sharpness(np.diag([16.0, 1.0, 99.0])[None]) == pytest.approx(2)


@pytest.mark.filterwarnings("ignore")
def test_ece_nll_and_quantiles_agree_with_netcal(scored_outcomes, gaussian_errors):
    netcal = pytest.importorskip("netcal.metrics")
    scores, outcomes, _ = scored_outcomes
    expected = netcal.ECE(10, equal_intervals=False, detection=True).measure(
        scores, outcomes.astype(int)
    )
    assert compute_score_ece(*scored_outcomes) == pytest.approx(expected)

    errors, covariances = gaussian_errors[0], gaussian_errors[1] / 2 + 0.01 * np.eye(2)
    nll = netcal.NLL().measure((np.zeros_like(errors), covariances), errors, reduction="mean")
    assert gaussians.compute_nll(errors, covariances).mean() == pytest.approx(nll, rel=1e-4)

    # netcal counts central intervals, each of which lies between two of our quantiles.
    curve, central = compute_x_quantile_curve(errors, covariances), np.array([0.9, 0.8, 0.5])
    predicted = np.zeros((5000, 1)), np.sqrt(covariances[:, :1, 0])
    coverage = netcal.PICP().measure(predicted, errors[:, :1], central, reduction="none").picp
    assert curve[[18, 17, 14]] - curve[[0, 1, 4]] == pytest.approx(coverage.mean(axis=1).ravel())
