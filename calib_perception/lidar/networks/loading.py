"""Construction of a network from its manifest, and loading of its weights."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from calib_perception.errors import InputError
from calib_perception.lidar.model import BOXES, CLOSE_UP, PIXOR, LidarManifest, LidarModel
from calib_perception.lidar.networks.birds_eye import BirdsEyeNetwork
from calib_perception.lidar.networks.close_up import CloseUpNetwork
from calib_perception.lidar.networks.pixor import PixorNetwork
from calib_perception.lidar.preprocessing import Grid


def build_network(manifest: LidarManifest) -> nn.Module:
    """Build the network that `manifest` describes, with random weights."""
    assert isinstance(manifest.input, Grid)
    class_count, grid = len(manifest.classes), manifest.input
    if manifest.kind == CLOSE_UP:
        return CloseUpNetwork(class_count, grid, manifest.candidates, manifest.width)
    if manifest.kind == PIXOR:
        return PixorNetwork(class_count, grid, manifest.candidates)
    return BirdsEyeNetwork(class_count, manifest.candidates)


def read_weights(model: LidarModel) -> dict[str, Tensor]:
    """Read the state dict from the model's safetensors file."""
    if model.manifest.kind == BOXES or not model.weights_path.exists():
        raise InputError(
            f"{model.directory} is only a graph: it has no weights of a built-in network"
        )
    try:
        return load_file(model.weights_path)
    except SafetensorError as error:
        raise InputError(f"cannot read {model.weights_path}: {error}") from None


def load_network(model: LidarModel) -> nn.Module:
    """Load the model's network, in evaluation mode."""
    return restore_network(model.manifest, read_weights(model), model.weights_path)


def restore_network(
    manifest: LidarManifest, weights: dict[str, Tensor], weights_path: Path
) -> nn.Module:
    """Build a network with `weights`, in evaluation mode. Errors name `weights_path`."""
    network = build_network(manifest)
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"the weights of {weights_path} do not match their manifest") from None
    return network.eval()
