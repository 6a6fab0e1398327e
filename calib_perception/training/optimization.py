"""One training step: mixed precision, the learning rate schedule, and Muon with Adam."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calib_perception.lidar.model import CLOSE_UP, PIXOR
from calib_perception.training.crops import CropBatch
from calib_perception.training.losses import compute_close_up_loss, compute_pixor_loss
from calib_perception.training.recipe import Recipe

_LOSSES: dict[str, Callable[[Any, CropBatch, float], Tensor]] = {
    CLOSE_UP: compute_close_up_loss,
    PIXOR: compute_pixor_loss,
}
_WARMUP_FRACTION = 0.03
_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ADAMW_UPDATE_RMS = 0.2  # Muon matches it, so that both optimisers take one learning rate


class Trainer:
    """A network with its loss and optimisers, on a device."""

    def __init__(self, network: nn.Module, recipe: Recipe, device: torch.device) -> None:
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        self.network, self.recipe = network.train(), recipe
        self._autocast = partial(torch.autocast, device.type, torch.bfloat16, _has_bf16(device))
        # Muon updates the hidden layers; Adam updates the heads, biases and normalisation.
        parameters = dict(network.named_parameters())
        hidden = [name for name, x in parameters.items() if x.ndim > 1 and "_head" not in name]
        muon = Muon([parameters.pop(name) for name in hidden], recipe.weight_decay)
        self.optimisers = muon, torch.optim.Adam(parameters.values())

    def train_step(self, crops: CropBatch, progress: float) -> Tensor:
        """Optimise on one batch, at the fraction `progress` of the schedule; return its loss."""
        with self._autocast():
            loss = _LOSSES[self.recipe.preset](self.network, crops, self.recipe.calibration_loss)
        self.network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 5.0)
        learning_rate = self.recipe.learning_rate * min(progress / _WARMUP_FRACTION, 1 - progress)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = learning_rate
            with self._autocast():
                optimiser.step()
        return loss.detach()


def _has_bf16(device: torch.device) -> bool:
    """Test for BF16 in hardware: emulation is far slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


class Muon(torch.optim.Optimizer):
    """Momentum orthogonalised by Newton-Schulz iteration. torch's Muon rejects convolutions."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        # Parameters of one shape are batched, since kernel launches dominate the cost on a GPU.
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for parameter in parameters:
            by_shape.setdefault(parameter.shape, []).append(parameter)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    def step(self, closure: Any = None) -> Any:
        """Apply decoupled weight decay and one update. `closure` is ignored."""
        for group in self.param_groups:
            parameters, learning_rate = group["params"], group["lr"]
            gradients = torch.stack([parameter.grad.flatten(1) for parameter in parameters])
            velocity = self.state[parameters[0]].setdefault("velocity", torch.zeros_like(gradients))
            velocity.mul_(_MOMENTUM).add_(gradients)
            updates = _orthogonalize_matrices(gradients.add_(velocity, alpha=_MOMENTUM))
            step_size = _ADAMW_UPDATE_RMS * max(updates.shape[1:]) ** 0.5 * learning_rate
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.data.mul_(1 - learning_rate * group["weight_decay"])
                parameter.data.sub_(update.reshape(parameter.shape), alpha=step_size)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move every singular value of matrices (B, M, N) near 1, keeping the singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
