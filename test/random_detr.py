"""A DETR with seeded random weights, for tests that may not download the published ones."""

import torch
from safetensors.torch import save_file

from calib_perception.camera.detr_model import export_checkpoint
from calib_perception.camera.instances import COCO_CLASS_IDS
from calib_perception.camera.networks.detr import Detr


def export_random_detr(directory):
    """Export a model whose queries give distinct, confident cars that depend on the image."""
    torch.manual_seed(0)
    weights = Detr(dropout=0, sample_count=1).state_dict()
    for name in list(weights):
        if name.startswith("backbone."):
            tensor = weights.pop(name)
            if name.endswith(".weight"):
                weights |= create_convolution_and_norm(name.removeprefix("backbone."), tensor)
        elif "encoder_attn.q_proj.weight" in name:
            # With uniform attention, every query would give the same box.
            weights[name] *= 12
    weights["class_labels_classifier.bias"][COCO_CLASS_IDS["car"]] = 5
    weights["bbox_predictor.layers.2.weight"] *= torch.tensor([[20], [20], [2], [2]])
    weights["bbox_predictor.layers.2.bias"] = torch.tensor([0.0, 0, -2, -2])
    save_file(weights, directory / "weights.safetensors")
    return export_checkpoint(directory / "weights.safetensors", directory / "model")


def create_convolution_and_norm(name, kernel):
    """Name a backbone convolution as the published checkpoint does, with an identity batch norm."""
    norm = name.removesuffix(".weight").replace("conv", "bn").replace("sample.0", "sample.1")
    values = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
    tensors = {f"{norm}.{key}": torch.full((len(kernel),), value) for key, value in values.items()}
    tensors[name] = kernel * 1.7  # keeps the activations from decaying with depth
    return {f"backbone.conv_encoder.model.{key}": tensor for key, tensor in tensors.items()}
