"""Run the eleven methods on one task, selecting hyperparameters by validation loss."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from typing import TypeVar

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from calib_perception.benchmarks.probability import baselines
from calib_perception.training.cape import (
    LossFunction,
    TensorLoader,
    cape,
    cross_entropy,
    early_stop,
    predict,
)
from calib_perception.training.empirical import Bins, Kernel
from calib_perception.utils.arrays import Array

T = TypeVar("T")
R = TypeVar("R")

_LEARNING_RATE_FACTORS, _CAPE_LEARNING_RATE_FACTOR = (0.5, 1, 3, 10), 10
_CALIBRATORS = {
    "temperature": baselines.fit_temperature,
    "platt": baselines.fit_platt,
    "dirichlet": baselines.fit_dirichlet,
    "mix_n_match": baselines.fit_mix_n_match,
}
_LOSSES: dict[str, list[LossFunction]] = {
    "focal": [partial(baselines.compute_mean_focal_loss, gamma) for gamma in (0.25, 0.5, 1, 2)],
    "entropy": [partial(baselines.compute_entropy_loss, weight) for weight in (0.03, 0.1, 0.3, 1)],
    "mmce": [partial(baselines.compute_mmce_loss, weight) for weight in (0.3, 1, 3, 10)],
}
_ESTIMATORS: dict[str, tuple[Bins | Kernel, ...]] = {
    "cape_bin": (Bins(5), Bins(7)),
    "cape_kernel": (Kernel(0.05), Kernel(0.15)),
}
_ENSEMBLE_SIZE = 5
METHODS = ("early_stop", *_CALIBRATORS, *_LOSSES, "deep_ensemble", *_ESTIMATORS)


@dataclass(frozen=True, eq=False)
class TrainedClassifier:
    """A model at its best epoch, and the learning rate that it was trained with."""

    model: nn.Module
    validation_loss: float
    learning_rate: float


@dataclass(frozen=True, eq=False)
class ProbabilityTask:
    """A binary prediction problem: its network, data splits and training schedule."""

    create_model: Callable[[], nn.Module]
    training: TensorLoader
    validation: TensorLoader
    test: TensorLoader
    seed: int
    learning_rate: float = 1e-3
    epochs: int = 150
    cape_epochs: int = 90
    max_stale_epochs: int = 25

    def train_model(
        self, learning_rate: float, loss: LossFunction = cross_entropy, seed_offset: int = 0
    ) -> TrainedClassifier:
        """Train a new model with early stopping. Ensemble members differ in `seed_offset`."""
        torch.manual_seed(self.seed * _ENSEMBLE_SIZE + seed_offset)
        model = self.create_model()
        losses = early_stop(
            *(model, self.training, self.validation),
            optimiser=torch.optim.Adam(model.parameters(), learning_rate, fused=True),
            loss=loss,
            epochs=self.epochs,
            patience=self.max_stale_epochs,
        )
        return TrainedClassifier(model, min(losses), learning_rate)

    def fine_tune_model(
        self,
        initial: TrainedClassifier,
        train: Callable[..., list[float]],
        on_epoch_end: Callable[[nn.Module], object] = lambda _: None,
    ) -> TrainedClassifier:
        """Continue a copy of `initial` with `train`, at a learning rate that decays to zero."""
        model = deepcopy(initial.model)
        learning_rate = self.learning_rate * _CAPE_LEARNING_RATE_FACTOR
        optimiser = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, self.cape_epochs)

        def finish_epoch() -> None:
            scheduler.step()
            on_epoch_end(model)

        options = {"optimiser": optimiser, "epochs": self.cape_epochs, "after_epoch": finish_epoch}
        losses = train(model, self.training, self.validation, **options)
        return TrainedClassifier(model, min(losses), learning_rate)


def predict_with_all_methods(task: ProbabilityTask) -> dict[str, Array]:
    """Return the predicted probabilities of the N test samples, shape (N,), by method."""

    def predict_test(trained: TrainedClassifier) -> Array:
        return predict(trained.model, task.test)[0]

    def select_best(candidates: Iterable[TrainedClassifier]) -> TrainedClassifier:
        return min(candidates, key=lambda candidate: candidate.validation_loss)

    base = select_best(task.train_model(task.learning_rate * f) for f in _LEARNING_RATE_FACTORS)
    predictions, learning_rate = {"early_stop": predict_test(base)}, base.learning_rate
    validation_samples = predict(base.model, task.validation)
    for method, fit in _CALIBRATORS.items():
        predictions[method] = fit(*validation_samples)(predictions["early_stop"])
    for method, losses in _LOSSES.items():
        best = select_best(task.train_model(learning_rate, loss) for loss in losses)
        predictions[method] = predict_test(best)
    members = [task.train_model(learning_rate, seed_offset=i) for i in range(1, _ENSEMBLE_SIZE)]
    predictions["deep_ensemble"] = np.mean(list(map(predict_test, [base, *members])), axis=0)
    for method, estimators in _ESTIMATORS.items():
        tuned = (task.fine_tune_model(base, partial(cape, estimator=e)) for e in estimators)
        predictions[method] = predict_test(select_best(tuned))
    return predictions


def create_mlp(input_size: int, width: int) -> nn.Module:
    """Create a perceptron with two hidden layers of `width` units, and one output logit."""
    hidden = nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def map_in_processes(function: Callable[[T], R], jobs: Sequence[T], description: str) -> list[R]:
    """Run `jobs` in one single-threaded process per core: the networks are too small for more."""
    core_count, initializer = len(os.sched_getaffinity(0)), partial(torch.set_num_threads, 1)
    pool = ProcessPoolExecutor(min(core_count, len(jobs)), get_context("spawn"), initializer)
    try:
        return list(tqdm(pool.map(function, jobs), description, len(jobs), unit="run", leave=False))
    finally:
        pool.shutdown(cancel_futures=True)
