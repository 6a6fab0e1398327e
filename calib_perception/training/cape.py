"""Calibrated Probability Estimation (Liu et al., Deep Probability Estimation), for any model.

Call `early_stop`, then `cape`. A loader yields batches of (inputs..., labels), which are moved to
the model's device. The model returns one logit per label. Both functions leave it in evaluation
mode with the weights of its lowest validation loss, and return that loss per epoch, from epoch 0.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from calib_perception.errors import InvalidValueError
from calib_perception.training.empirical import Bins, Kernel
from calib_perception.utils.arrays import Array

_EVALUATION_BATCH_SIZE = 4096

Loader = Iterable[Sequence[Any]]
LossFunction = Callable[[Tensor, Tensor], Tensor]  # of a batch's logits (N,) and labels (N,)
_Batch = tuple[list[Any], Tensor]

cross_entropy = nn.functional.binary_cross_entropy_with_logits


@dataclass(frozen=True, eq=False)
class TensorLoader:
    """A loader that slices in-memory tensors, without `DataLoader`'s per-sample overhead."""

    inputs: Tensor
    labels: Tensor
    batch_size: int | None = None  # of shuffled training batches; None gives large, ordered ones

    @classmethod
    def from_arrays(
        cls, inputs: Array, labels: Array, batch_size: int | None = None
    ) -> "TensorLoader":
        """Copy inputs (N, ...) and binary labels (N,) to float32 tensors."""
        return cls(torch.tensor(inputs).float(), torch.tensor(labels).float(), batch_size)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self)) if self.batch_size else torch.arange(len(self))
        for indices in order.split(self.batch_size or _EVALUATION_BATCH_SIZE) if len(self) else ():
            yield self.inputs[indices], self.labels[indices]


def early_stop(
    model: nn.Module,
    training: Loader,
    validation: Loader,
    *,
    optimiser: Optimizer | None = None,
    loss: LossFunction = cross_entropy,
    epochs: int = 200,
    patience: int = 20,
    after_epoch: Callable[[], object] = lambda: None,
) -> list[float]:
    """Train, by default with Adam, until the validation loss stalls for `patience` epochs."""
    optimiser = optimiser or torch.optim.Adam(model.parameters())

    def run_epoch(_: int) -> None:
        _train_epoch(model, _iterate_batches(training, model), optimiser, loss)
        after_epoch()

    return _run_epochs(model, validation, run_epoch, epochs, patience)


def cape(
    model: nn.Module,
    training: Loader,
    validation: Loader,
    estimator: Bins | Kernel = Bins(),
    *,
    optimiser: Optimizer | None = None,
    every: int = 3,
    epochs: int = 100,
    after_epoch: Callable[[], object] = lambda: None,
) -> list[float]:
    """Fine-tune an early-stopped model, on empirical probabilities for one epoch in `every`."""
    if not 1 <= every <= epochs:
        raise InvalidValueError(f"every={every} must be in [1, epochs={epochs}]")
    optimiser = optimiser or torch.optim.Adam(model.parameters(), 1e-4)

    def relabel_batches() -> Iterator[_Batch]:
        frozen = deepcopy(model)  # keeps the targets constant during the epoch
        curve = estimator(*predict(frozen, training))
        for inputs, labels in _iterate_batches(training, model):
            yield inputs, labels.new_tensor(curve(_compute_probabilities(frozen, inputs, labels)))

    def run_epoch(epoch: int) -> None:
        batches = _iterate_batches(training, model) if epoch % every else relabel_batches()
        _train_epoch(model, batches, optimiser, cross_entropy)
        after_epoch()

    return _run_epochs(model, validation, run_epoch, epochs, patience=epochs)


def predict(model: nn.Module, loader: Loader) -> tuple[Array, Array]:
    """Return the probabilities (N,) and labels (N,) of all samples, in the loader's order."""
    model.eval()
    pairs = [
        (_compute_probabilities(model, inputs, labels), labels.cpu().numpy())
        for inputs, labels in _iterate_batches(loader, model)
    ]
    probabilities, labels = map(np.concatenate, zip(*pairs, strict=True))
    return probabilities, labels


def _run_epochs(
    model: nn.Module, validation: Loader, train: Callable[[int], None], epochs: int, patience: int
) -> list[float]:
    """Call `train` per epoch, and restore the best weights even if it raises."""
    losses = [_compute_mean_loss(model, validation)]
    best_epoch, best_weights = 0, deepcopy(model.state_dict())
    try:
        while len(losses) <= min(epochs, best_epoch + patience):
            train(len(losses) - 1)
            losses.append(_compute_mean_loss(model, validation))
            if losses[-1] < losses[best_epoch]:
                best_epoch, best_weights = len(losses) - 1, deepcopy(model.state_dict())
    finally:
        model.eval().load_state_dict(best_weights)
    return losses


def _train_epoch(
    model: nn.Module, batches: Iterable[_Batch], optimiser: Optimizer, loss: LossFunction
) -> None:
    model.train()
    for inputs, labels in batches:
        optimiser.zero_grad()
        loss(_compute_logits(model, inputs, labels), labels).backward()
        optimiser.step()


@torch.no_grad()
def _compute_mean_loss(model: nn.Module, loader: Loader) -> float:
    model.eval()
    loss, sample_count = 0.0, 0
    for inputs, labels in _iterate_batches(loader, model):
        logits = _compute_logits(model, inputs, labels)
        loss += cross_entropy(logits, labels, reduction="sum").item()
        sample_count += len(labels)
    return loss / sample_count


@torch.no_grad()
def _compute_probabilities(model: nn.Module, inputs: list[Any], labels: Tensor) -> Array:
    return _compute_logits(model, inputs, labels).cpu().double().sigmoid().numpy()


def _compute_logits(model: nn.Module, inputs: list[Any], labels: Tensor) -> Tensor:
    logits = model(*inputs)
    if logits.numel() != len(labels):
        shapes = f"shape {tuple(logits.shape)} for {len(labels)} labels"
        raise InvalidValueError(f"the model must return one logit per label, but returned {shapes}")
    return logits.flatten().float()


def _iterate_batches(loader: Loader, model: nn.Module) -> Iterator[_Batch]:
    device, labels = next(model.parameters()).device, None
    for *inputs, raw_labels in loader:
        labels = torch.as_tensor(raw_labels, dtype=torch.float32).flatten()
        if (is_invalid := (labels != 0) & (labels != 1)).any():
            raise InvalidValueError(f"label={labels[is_invalid][0]:g} must be 0 or 1")
        yield [x.to(device) if isinstance(x, Tensor) else x for x in inputs], labels.to(device)
    if labels is None:
        raise InvalidValueError("a loader yielded no batch: it is empty, or an exhausted iterator")
