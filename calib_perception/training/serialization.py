"""Serialization of a network: training checkpoints, and model directories."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from calib_perception.errors import InputError
from calib_perception.lidar.model import INPUT_ROLE, OUTPUT_LAYOUTS, LidarManifest, LidarModel
from calib_perception.runtime.onnx_export import export_onnx
from calib_perception.training.optimization import Trainer


def write_model(network: torch.nn.Module, manifest: LidarManifest, directory: Path) -> LidarModel:
    """Write the manifest, weights and ONNX graph to a new directory, with no calibration map."""
    model = LidarModel(directory, manifest)
    model.save_manifest()
    model.weights_path.write_bytes(
        save({n: w.contiguous() for n, w in network.state_dict().items()})
    )
    example_inputs = {manifest.get_tensor_name(INPUT_ROLE): manifest.input.allocate_tensor()[None]}
    output_names = tuple(map(manifest.get_tensor_name, OUTPUT_LAYOUTS[manifest.kind].outputs))
    model.graph_path.write_bytes(export_onnx(network, example_inputs, output_names))
    return model


def save_checkpoint(path: Path, trainer: Trainer, completed_steps: int) -> None:
    """Write the manifest, the weights and the optimiser states atomically."""
    state = {
        "manifest": trainer.recipe.to_manifest().to_document(),
        "steps_done": completed_steps,
        "network": trainer.network.state_dict(),
        "optimisers": [optimiser.state_dict() for optimiser in trainer.optimisers],
    }
    partial_path = path.with_suffix(".partial")
    torch.save(state, partial_path)
    partial_path.replace(path)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, and parse its manifest."""
    try:
        state = torch.load(path, "cpu", weights_only=True)
        return state | {"manifest": LidarManifest.from_document(state["manifest"], path)}
    except (EOFError, KeyError, OSError, RuntimeError, TypeError, pickle.UnpicklingError):
        raise InputError(f"{path} is not a complete checkpoint of `train`") from None


def restore_checkpoint(path: Path, trainer: Trainer) -> int:
    """Load a checkpoint into `trainer`, and return the number of completed steps."""
    state = read_checkpoint(path)
    trainer.network.load_state_dict(state["network"])
    for optimiser, optimiser_state in zip(trainer.optimisers, state["optimisers"], strict=True):
        optimiser.load_state_dict(optimiser_state)
    return state["steps_done"]
