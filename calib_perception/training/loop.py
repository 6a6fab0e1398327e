"""The training loop, with weight initialisation and resumption from a checkpoint."""

import logging
import os
import time
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from calib_perception.errors import RuntimeFailure
from calib_perception.lidar.model import LidarModel
from calib_perception.lidar.networks.loading import build_network, load_network
from calib_perception.training.loader import AugmentedScenes, iterate_batches
from calib_perception.training.optimization import Trainer
from calib_perception.training.recipe import Recipe
from calib_perception.training.scenes import TrainingScene
from calib_perception.training.serialization import restore_checkpoint, save_checkpoint

log = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_S = 15.0
_MAX_WORKERS = 8
_CLASS_HEAD_PREFIXES = "score_head.", "class_head."


def select_device(name: str) -> torch.device:
    """Resolve "auto", "cpu" or "cuda" to an available device."""
    if name == "cuda" and not torch.cuda.is_available():
        raise RuntimeFailure(f"device=cuda, but torch {torch.__version__} detects no CUDA device")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def train_network(
    recipe: Recipe,
    scenes: dict[str, list[TrainingScene]],
    checkpoint_path: Path,
    device: torch.device,
    pretrained: LidarModel | None = None,
) -> nn.Module:
    """Train from the checkpoint if it exists, else from `pretrained`, else from scratch."""
    torch.manual_seed(recipe.seed)
    trainer = Trainer(initialize_network(recipe, pretrained), recipe, device)
    start = restore_checkpoint(checkpoint_path, trainer) if checkpoint_path.exists() else 0
    if start == recipe.steps:
        return trainer.network.cpu().eval()
    log.info("training on %s, from step %d of %d", device, start, recipe.steps)
    torch.manual_seed(recipe.seed + start)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    spare_cores = max(1, len(os.sched_getaffinity(0)) - 1)
    worker_count = min(spare_cores, _MAX_WORKERS) if device.type == "cuda" else 1
    torch.set_num_threads(1 if device.type == "cuda" else spare_cores)

    dataset = AugmentedScenes(recipe, scenes, [recipe.seed, start])
    batches = iterate_batches(dataset, device, worker_count)
    steps = range(start + 1, recipe.steps + 1)
    progress = tqdm(steps, "training", recipe.steps, initial=start, unit="step", mininterval=2)
    losses, saved_at = [], time.monotonic()
    for step in progress:
        losses.append(trainer.train_step(next(batches), (step - 0.5) / recipe.steps))
        if step == recipe.steps or time.monotonic() - saved_at > _CHECKPOINT_INTERVAL_S:
            loss = torch.stack(losses).mean()
            if not loss.isfinite():
                raise RuntimeFailure(f"loss={loss} at step {step}; reduce learning_rate")
            progress.set_postfix(loss=loss.item())
            save_checkpoint(checkpoint_path, trainer, step)
            losses, saved_at = [], time.monotonic()
    return trainer.network.cpu().eval()


def initialize_network(recipe: Recipe, pretrained: LidarModel | None) -> nn.Module:
    """Build the network, copying `pretrained`'s weights and matching class heads by class name."""
    network = build_network(recipe.to_manifest())
    if pretrained:
        weights = network.state_dict()
        for key, tensor in load_network(pretrained).state_dict().items():
            if not key.startswith(_CLASS_HEAD_PREFIXES):
                weights[key].copy_(tensor)
                continue
            for index, class_name in enumerate(pretrained.classes):
                if class_name in recipe.classes:
                    weights[key][recipe.classes.index(class_name)] = tensor[index]
    return network
