"""The synthetic benchmark: outcomes whose true probability depends on a handwritten digit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.special import expit
from sklearn.datasets import load_digits
from torch import Tensor, nn

from calib_perception.benchmarks.probability import methods
from calib_perception.benchmarks.probability.methods import METHODS, ProbabilityTask
from calib_perception.evaluation.rendering import Chart, ChartSeries, Color, render_page
from calib_perception.metrics.resampling import Resamples
from calib_perception.metrics.scores import (
    compute_brier_score,
    compute_log_losses,
    compute_reliability,
    compute_score_ece,
)
from calib_perception.training.cape import TensorLoader, cape, early_stop, predict
from calib_perception.training.empirical import Bins
from calib_perception.utils.arrays import Array

SCENARIOS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda z: z / 100,
    "sigmoid": lambda z: expit(25 * (z / 100 - 0.29)),
    "skewed": lambda z: z / 250,
    "centered": lambda z: z / 300 + 0.35,
    "discrete": lambda z: 0.1 + 0.2 * (z // 20),
}
"""The true probability as a function of z = 10 * digit + 5."""
METRIC_TITLES = {
    "mse_p": "Squared error to the true probability",
    "kl_p": "KL divergence from the true probability",
    "brier": "Brier score",
    "ece": "Expected calibration error",
    "mce": "Maximum calibration error",
    "ks": "Kolmogorov-Smirnov error",
}
_TRAINING_SIZE, _VALIDATION_SIZE, _BATCH_SIZE, _NOISE_STD = 1000, 500, 64, 0.3


@dataclass(frozen=True, eq=False)
class DigitsTrial:
    """One scenario and seed: metrics by method, and `mse_p` by epoch after the early stop."""

    metrics: dict[str, dict[str, float]]
    cross_entropy_curve: list[float]
    cape_curve: list[float]


@dataclass(frozen=True, eq=False)
class DigitsResults:
    """The trials by scenario, with one for each seed."""

    trials: dict[str, list[DigitsTrial]]

    @classmethod
    def from_seed_count(cls, seed_count: int) -> "DigitsResults":
        """Run every method in every scenario, with `seed_count` seeds."""
        jobs = [(scenario, seed) for scenario in SCENARIOS for seed in range(seed_count)]
        trials = iter(methods.map_in_processes(_run_trial, jobs, "digits"))
        return cls({name: [next(trials) for _ in range(seed_count)] for name in SCENARIOS})

    def compute_means(self) -> dict[str, dict[str, dict[str, float]]]:
        """Average over seeds, by scenario, method and metric key."""
        return {
            scenario: {
                method: {key: self._get_values(scenario, method, key).mean() for key in metrics}
                for method, metrics in trials[0].metrics.items()
            }
            for scenario, trials in self.trials.items()
        }

    def tabulate_metric(self, key: str) -> list[list[str]]:
        """Return a header and a row per method: mean and deviation over seeds, times 100."""
        rows = [["", *self.trials]]
        for method in METHODS:
            columns = (100 * self._get_values(scenario, method, key) for scenario in self.trials)
            cells = (f"{c.mean():.2f} \N{PLUS-MINUS SIGN} {c.std():.2f}" for c in columns)
            rows.append([method, *cells])
        return rows

    def render_report(self, lane_table: list[list[str]] | None) -> str:
        """Render a page with the paper's plot, a table for each metric, and `lane_table`."""
        tables = {title: self.tabulate_metric(key) for key, title in METRIC_TITLES.items()}
        if lane_table:
            tables["Entering the lane: Brier score by sequence"] = lane_table
        return render_page(
            "benchmarks/probability/report.html.jinja",
            charts=[_build_chart(scenario, trials) for scenario, trials in self.trials.items()],
            seed_count=len(next(iter(self.trials.values()))),
            tables=tables,
        )

    def _get_values(self, scenario: str, method: str, key: str) -> Array:
        return np.array([trial.metrics[method][key] for trial in self.trials[scenario]])


def create_digits_task(scenario: str, seed: int) -> tuple[ProbabilityTask, Array]:
    """Return the task and its test samples' true probabilities. `seed` draws labels and split."""
    digits, rng = load_digits(), np.random.default_rng(seed)
    images, probabilities = digits.data / 16, SCENARIOS[scenario](10 * digits.target + 5)
    outcomes = rng.random(len(images)) < probabilities
    split_ends = np.cumsum([_TRAINING_SIZE, _VALIDATION_SIZE])
    training, validation, test = np.split(rng.permutation(len(images)), split_ends)
    task = ProbabilityTask(
        lambda: nn.Sequential(_GaussianNoise(), methods.create_mlp(64, 128)),
        TensorLoader.from_arrays(images[training], outcomes[training], _BATCH_SIZE),
        TensorLoader.from_arrays(images[validation], outcomes[validation]),
        TensorLoader.from_arrays(images[test], outcomes[test]),
        seed,
    )
    return task, probabilities[test]


def compute_probability_metrics(predicted: Array, outcomes: Array, true: Array) -> dict[str, float]:
    """Compute `METRIC_TITLES` from predicted and true probabilities and outcomes, all (N,)."""
    no_resamples = Resamples.create_identity(len(predicted))
    # Equal predictions are summed together, or the KS error would depend on their order.
    residuals = np.bincount(np.unique(predicted, return_inverse=True)[1], predicted - outcomes)
    bin_means, bin_frequencies, _ = compute_reliability(predicted, outcomes, no_resamples)

    def compute_expected_loss(scores: Array) -> Array:
        if_true, if_false = (
            compute_log_losses(scores, np.array(outcome)) for outcome in (True, False)
        )
        return true * if_true + (1 - true) * if_false

    metrics = {
        "mse_p": np.mean((predicted - true) ** 2),
        "kl_p": np.mean(compute_expected_loss(predicted) - compute_expected_loss(true)),
        "brier": compute_brier_score(predicted, outcomes, no_resamples)[0],
        "ece": compute_score_ece(predicted, outcomes, no_resamples)[0],
        "mce": np.abs(bin_means - bin_frequencies).max(),
        "ks": np.abs(np.cumsum(residuals)).max() / len(predicted),
    }
    return {key: float(value) for key, value in metrics.items()}


class _GaussianNoise(nn.Module):
    """Input augmentation, without which the network memorises the images within ten epochs."""

    def forward(self, images: Tensor) -> Tensor:
        return images + _NOISE_STD * torch.randn_like(images) if self.training else images


def _run_trial(job: tuple[str, int]) -> DigitsTrial:
    task, true_probabilities = create_digits_task(*job)
    metrics = {
        method: compute_probability_metrics(scores, task.test.labels.numpy(), true_probabilities)
        for method, scores in methods.predict_with_all_methods(task).items()
    }
    initial = task.train_model(task.learning_rate)

    def compute_mse(model: nn.Module) -> float:
        return float(np.mean((predict(model, task.test)[0] - true_probabilities) ** 2))

    def record_curve(train: Callable[..., list[float]]) -> list[float]:
        curve = [compute_mse(initial.model)]
        task.fine_tune_model(initial, train, lambda model: curve.append(compute_mse(model)))
        return curve

    cross_entropy_curve = record_curve(partial(early_stop, patience=task.cape_epochs))
    return DigitsTrial(metrics, cross_entropy_curve, record_curve(partial(cape, estimator=Bins(5))))


def _build_chart(scenario: str, trials: list[DigitsTrial]) -> Chart:
    means = 100 * np.mean([(t.cross_entropy_curve, t.cape_curve) for t in trials], axis=0)
    epochs, y_max = range(means.shape[1]), np.ceil(means.max())
    series = [
        ChartSeries("plain training", Color.ORANGE, epochs, means[0]),
        ChartSeries("CaPE, with 5 bins", Color.BLUE, epochs, means[1]),
    ]
    return Chart(scenario, "epochs", "squared error, times 100", series, epochs[-1], y_max)
