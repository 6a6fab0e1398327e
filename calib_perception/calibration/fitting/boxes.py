"""Fitting and selecting box maps, by Fisher scoring of log variances.

A solver takes a design (N, F), initial weights (F, V) for V variances, and the precision (F,) of a
Gaussian prior about those weights. Its errors are (V, N), so that sums run over contiguous rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib_perception.calibration.components import BoxMap, ViewGeometry, compute_conformal_bounds
from calib_perception.calibration.conditions import Conditions
from calib_perception.calibration.fitting.cross_validation import RAW, FoldRows, MethodComparison
from calib_perception.detections import DetectionColumns
from calib_perception.geometry.covariance import CHI_SQUARED_2D_90, compute_squared_mahalanobis
from calib_perception.metrics.gaussians import compute_nll
from calib_perception.utils.arrays import Array

_PRIOR_COUNT, _PRIOR_COUNT_WITHOUT_RAW = 20, 4
"""The weight, in examples, of the pooled variance as the prior of each class."""
_CORRELATION_PRIOR_COUNT, _COVERAGE_PRIOR_COUNT = 30, 50
_MIN_EXAMPLES_PER_CLASS, _MAX_EXAMPLES_PER_CLASS = 5, 6_000
_SLOPE_PRECISION, _INITIAL_RAY_FRACTION, _MAX_CORRELATION = 1.0, 0.3, 0.9
_DITHER_SIGMA = 1e-3
"""Of the noise added to every error, so that no variance is fitted as zero."""
_MAX_ITERATIONS, _TOLERANCE_NATS_PER_EXAMPLE = 25, 1e-4
_DAMPING = 0.03
"""A small variance component has almost no curvature, and would take unstable steps."""


@dataclass(frozen=True, eq=False)
class BoxExamples:
    """The errors (N, D) of true positives and the inputs of a box map, in the local axes."""

    errors: Array
    raw_covariances: Array | None
    class_indices: Array
    design: Array
    view: ViewGeometry

    @classmethod
    def from_detections(
        cls, detections: DetectionColumns, errors: Array, class_indices: Array, design: Array
    ) -> "BoxExamples":
        """Create examples from `errors` in the header's frame."""
        view = ViewGeometry.from_detections(detections)
        errors = errors + np.random.default_rng(0).normal(0, _DITHER_SIGMA, errors.shape)
        # A 2D raw covariance is the spread of the dropout samples, which is only a condition.
        raw = view.localise_covariances(detections.raw_covariances) if detections.is_3d else None
        return cls(view.localise_vectors(errors), raw, class_indices, design, view)

    def select(self, rows: Array) -> "BoxExamples":
        """Return the examples at `rows`."""
        raw = None if self.raw_covariances is None else self.raw_covariances[rows]
        class_indices, view = self.class_indices[rows], self.view.select(rows)
        return BoxExamples(self.errors[rows], raw, class_indices, self.design[rows], view)

    def predict_covariances(self, box_map: BoxMap) -> Array:
        """Return the calibrated covariances (N, D, D), in the local axes."""
        return box_map.apply_local(self.raw_covariances, self.class_indices, self.design, self.view)

    def get_centre_columns(self, box_map: BoxMap) -> list[int]:
        """Return the columns of `box_map.weights` for x, y and any ray noise."""
        return [0, 1, *range(self.errors.shape[1], box_map.weights.shape[2])]


def select_box_maps(
    fold_examples: Sequence[BoxExamples],
    split: FoldRows,
    class_count: int,
    conditions: Conditions,
    method: str,
) -> tuple[list[BoxMap], dict[str, MethodComparison]]:
    """Cross-validate the methods, separately for the centres and for the other box fields.

    `fold_examples`, which differ in their shift, and the returned maps follow `split.train_rows`.
    """
    has_rays = bool(fold_examples[0].view.rays.any())
    methods = {"temperature": (conditions.build_mask(()), False)}
    if method != "temperature":
        feature_sets = conditions.build_method_masks(include_score=True)
        methods |= {name: (mask, has_rays) for name, mask in feature_sets.items()}
    trains, fits = [], []
    for fold, examples in enumerate(fold_examples):
        rows = split.subsample_rows(fold, examples.class_indices, _MAX_EXAMPLES_PER_CLASS)
        trains.append(train := examples.select(rows))
        fits.append({name: fit_box_map(train, class_count, *methods[name]) for name in methods})
    tests = list(zip(map(BoxExamples.select, fold_examples, split.test_rows), fits, strict=False))
    errors, raw_covariances = fold_examples[-1].errors, fold_examples[-1].raw_covariances
    losses = {} if raw_covariances is None else {RAW: _compute_losses(errors, raw_covariances)}
    for name in methods:
        losses[name] = split.gather_results(
            _compute_losses(test.errors, test.predict_covariances(fit[name])) for test, fit in tests
        )
    comparisons = {}
    for column, component in enumerate(("centres", "other values")):
        columns = {name: values[:, column] for name, values in losses.items()}
        comparisons[component] = MethodComparison(columns, split.test_rows, method, False)
    centre_method, other_method = (comparison.best_method for comparison in comparisons.values())
    maps, others = [], np.s_[..., 2 : errors.shape[1]]
    for train, fit in zip(trains, fits, strict=True):
        weights = fit[centre_method].weights.copy()
        weights[others] = fit[other_method].weights[others]
        maps.append(calibrate_ellipses(replace(fit[centre_method], weights=weights), train))
    return maps, comparisons


def _compute_losses(errors: Array, covariances: Array) -> Array:
    """Return the joint NLL of x and y, and the other fields' summed marginal NLL, shape (N, 2)."""
    variances = covariances.diagonal(0, 1, 2)[:, 2:]
    others = (errors[:, 2:] ** 2 / variances + np.log(2 * np.pi * variances)).sum(axis=1) / 2
    return np.column_stack([compute_nll(errors[:, :2], covariances[:, :2, :2]), others])


def fit_box_map(
    examples: BoxExamples, class_count: int, feature_mask: Array, with_rays: bool
) -> BoxMap:
    """Fit the design columns in `feature_mask`. A rare class stays close to the pooled map."""
    field_count, has_raw = examples.errors.shape[1], examples.raw_covariances is not None
    initial = np.zeros((len(feature_mask), field_count + 2 * with_rays))
    if len(examples.errors):
        variances = np.mean((examples.errors / examples.view.error_scales) ** 2, axis=0)
        initial[0, :field_count] = 0 if has_raw else np.log(variances)
        initial[0, field_count:] = np.log(_INITIAL_RAY_FRACTION * variances[:2].mean())
    prior = BoxMap(initial[None], None if has_raw else np.eye(field_count)[None])
    pooled = _fit_class(examples, feature_mask, prior) if len(examples.errors) else prior
    maps = [pooled] * class_count
    for index in np.flatnonzero(np.bincount(examples.class_indices) >= _MIN_EXAMPLES_PER_CLASS):
        class_examples = examples.select(examples.class_indices == index)
        maps[index] = _fit_class(class_examples, feature_mask, pooled)
    weights = np.concatenate([box_map.weights for box_map in maps])
    matrices = [box_map.correlations for box_map in maps if box_map.correlations is not None]
    return BoxMap(weights, np.concatenate(matrices) if matrices else None)


def calibrate_ellipses(box_map: BoxMap, examples: BoxExamples) -> BoxMap:
    """Scale the variances of x and y so that the 90% ellipse covers 90% of non-Gaussian errors."""
    covariances = examples.predict_covariances(box_map)[:, :2, :2]
    squared_distances = compute_squared_mahalanobis(examples.errors[:, :2], covariances)

    def fit_log_factor(samples: Array, prior: float) -> float:
        (bound,) = compute_conformal_bounds(samples, np.array([0.9]))
        weight = len(samples) / (len(samples) + _COVERAGE_PRIOR_COUNT)
        return prior + weight * (np.log(bound / CHI_SQUARED_2D_90) - prior) if bound > 0 else prior

    pooled, weights = fit_log_factor(squared_distances, 0.0), box_map.weights.copy()
    for index in range(len(weights)):
        log_factor = fit_log_factor(squared_distances[examples.class_indices == index], pooled)
        weights[index, 0, examples.get_centre_columns(box_map)] += log_factor
    return replace(box_map, weights=weights)


def _fit_class(examples: BoxExamples, feature_mask: Array, prior: BoxMap) -> BoxMap:
    view, raw, design = examples.view, examples.raw_covariances, examples.design[:, feature_mask]
    if raw is None:
        assert prior.correlations is not None
        scales, correlation = view.error_scales, prior.correlations[0, 0, 1]
    else:
        scales = np.sqrt(raw.diagonal(0, 1, 2))
        correlation = raw[:, 0, 1] / scales[:, :2].prod(1)
    precision = np.full(design.shape[1], _SLOPE_PRECISION)
    precision[0] = (_PRIOR_COUNT_WITHOUT_RAW if raw is None else _PRIOR_COUNT) / 2
    errors, fitted = (examples.errors / scales).T.copy(), prior.weights[0, feature_mask].copy()
    centre, others = examples.get_centre_columns(prior), np.s_[2 : len(errors)]

    rays = np.array([view.rays.T, view.rays.T[::-1] * [[-1], [1]]]) / scales[:, :2].T
    box_axes = np.broadcast_to(np.eye(2)[..., None], rays.shape)
    directions = np.concatenate([box_axes, rays[: len(centre) - 2]])
    fitted[:, centre], centre_variances, correlation = _fit_centre_variances(
        errors[:2], design, fitted[:, centre], precision, directions, correlation, raw is None
    )
    fitted[:, others] = _fit_variances(errors[others], design, fitted[:, others], precision)
    weights = prior.weights.copy()
    weights[0, feature_mask] = fitted
    if prior.correlations is None:
        return BoxMap(weights)
    # The correlations are those of the box's error without the ray noise.
    variances = np.exp(fitted[:, : len(errors)].T @ design.T)
    total_variances = np.vstack([centre_variances, variances[2:]])
    z_scores = errors / np.sqrt(total_variances)
    moments = z_scores @ z_scores.T
    norms = np.sqrt(moments.diagonal()) * np.sqrt(np.mean(variances / total_variances, axis=1))
    observed = moments / np.outer(norms, norms)
    observed[0, 1] = observed[1, 0] = correlation
    return BoxMap(weights, _shrink_correlations(observed, prior.correlations[0], len(design))[None])


def _shrink_correlations(observed: Array, prior: Array, sample_count: int) -> Array:
    """Shrink `observed` (D, D) toward `prior`, and make it a positive definite correlation."""
    np.fill_diagonal(observed, 1)
    weight = sample_count / (sample_count + _CORRELATION_PRIOR_COUNT)
    eigenvalues, eigenvectors = np.linalg.eigh(prior + weight * (observed.clip(-1, 1) - prior))
    definite = eigenvectors * np.maximum(eigenvalues, 0.1) @ eigenvectors.T
    return (definite + definite.T) / 2 / np.outer(*[np.sqrt(definite.diagonal())] * 2)


def _fit_variances(errors: Array, design: Array, initial: Array, precision: Array) -> Array:
    """Fit the weights of independent Gaussian errors."""
    weights, inverse = initial.copy(), np.linalg.inv(design.T @ design / 2 + np.diag(precision))
    for _ in range(_MAX_ITERATIONS):
        derivatives = (errors**2 * np.exp(-weights.T @ design.T) - 1) / 2
        gradient = (derivatives @ design).T + precision[:, None] * (initial - weights)
        step = inverse @ gradient
        weights += _limit_step(step, design)
        if np.sum(step * gradient) < _TOLERANCE_NATS_PER_EXAMPLE * len(design):
            break
    return weights


def _fit_centre_variances(
    errors: Array,
    design: Array,
    initial: Array,
    precision: Array,
    directions: Array,
    correlation: Array,
    fit_correlation: bool,
) -> tuple[Array, Array, Array]:
    """Fit errors (2, N) that are a sum of V components, one along each of `directions` (V, 2, N).

    Only the first two, the box's axes, are correlated. Returns the weights, the variances of the
    sum (2, N), and that correlation.
    """
    (count, feature_count), size, weights = design.shape, len(directions), initial.copy()
    products = (design[:, :, None] * design[:, None]).reshape(count, -1)
    for _ in range(_MAX_ITERATIONS):
        xs, ys = (directions * np.exp(weights.T @ design.T / 2)[:, None]).swapaxes(0, 1)
        variances = np.array([np.sum(xs * xs, 0), np.sum(ys * ys, 0)])
        # Whiten, so that inner products under the inverse covariance become dot products.
        shear = (np.sum(xs * ys, 0) + correlation * xs[0] * ys[1]) / variances[0]
        sigma_x, sigma_y = np.sqrt([variances[0], variances[1] - shear**2 * variances[0]])
        xs, ys = xs / sigma_x, (ys - shear * xs) / sigma_y
        projections = xs * (errors[0] / sigma_x) + ys * ((errors[1] - shear * errors[0]) / sigma_y)
        gram = xs[:, None] * xs + ys[:, None] * ys
        # These are twice the log-likelihood's derivatives in each component's log variance.
        derivatives = projections**2 - xs**2 - ys**2
        correlation_derivatives = projections[0] * projections[1] - gram[0, 1]
        derivatives[:2] += correlation * correlation_derivatives
        if fit_correlation:
            curvature = np.sum(gram[0, 0] * gram[1, 1] + gram[0, 1] ** 2) + 1
            step = np.clip(correlation_derivatives.sum() / curvature, -0.2, 0.2)
            correlation = np.clip(correlation + step, -_MAX_CORRELATION, _MAX_CORRELATION)
        fisher = (gram**2 + _DAMPING * np.eye(size)[..., None]).reshape(-1, count) @ products / 2
        fisher = fisher.reshape(size, size, feature_count, feature_count).swapaxes(1, 2)
        fisher = fisher.reshape(initial.size, -1) + np.diag(np.tile(precision, size))
        gradient = (derivatives / 2 @ design + precision * (initial - weights).T).ravel()
        step = np.linalg.solve(fisher, gradient)
        weights += _limit_step(step.reshape(size, -1).T, design)
        if step @ gradient < _TOLERANCE_NATS_PER_EXAMPLE * count:
            break
    return weights, variances, correlation


def _limit_step(step: Array, design: Array) -> Array:
    """Scale `step` so that a typical example's variances change by at most a factor of e."""
    return step / np.maximum(np.sqrt(np.mean((design @ step) ** 2, axis=0)), 1)
