"""torchvision's Mask R-CNN (He et al. 2017), with dropout after its fully connected layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torchvision.models.detection import MaskRCNN, MaskRCNN_ResNet50_FPN_Weights
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from calib_perception.camera.instances import SAMPLE_COUNT
from calib_perception.errors import InputError, RuntimeFailure
from calib_perception.utils.arrays import Array

_CLASSIFIER_KEY = "roi_heads.box_predictor.cls_score.weight"
_MASK_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class RegionProposals:
    """One image's FPN features and RPN boxes, which are computed once for all dropout samples."""

    features: dict[str, Tensor]
    boxes: Tensor
    input_shape: tuple[int, int]
    scale: Tensor
    """From the network's pixels to the image's, for each corner coordinate, shape (4,)."""


class DropoutMaskRcnn:
    """Runs the stages of Mask R-CNN separately, with fixed dropout masks in the box head."""

    def __init__(self, network: MaskRCNN, dropout: float, device: torch.device) -> None:
        self._network, self._device = network.to(device).eval().requires_grad_(False), device
        shape = 2, SAMPLE_COUNT, 1, network.roi_heads.box_head.fc7.out_features
        masks = (np.random.RandomState(0).random_sample(shape) >= dropout) / (1 - dropout)
        self._dropout_masks = torch.tensor(masks, dtype=torch.float32, device=device)

    def compute_proposals(self, image: Image.Image) -> RegionProposals:
        """Run the backbone and the region proposal network."""
        pixels = torch.from_numpy(np.array(image)).to(self._device).permute(2, 0, 1) / 255
        batch, _ = self._network.transform([pixels])
        features = self._network.backbone(batch.tensors)
        (boxes,), _ = self._network.rpn(batch, features)
        (rows, columns), (width, height) = batch.image_sizes[0], image.size
        scale = pixels.new_tensor([width / columns, height / rows] * 2)
        return RegionProposals(features, boxes, (rows, columns), scale)

    def sample_boxes(self, proposals: RegionProposals) -> tuple[Array, Array]:
        """Return probabilities (P, samples, classes) and pixel corners (P, samples, classes, 4)."""
        heads, (fc6_mask, fc7_mask) = self._network.roi_heads, self._dropout_masks
        pooled = heads.box_roi_pool(proposals.features, [proposals.boxes], [proposals.input_shape])
        hidden = heads.box_head.fc6(pooled.flatten(1)).relu() * fc6_mask
        hidden = (heads.box_head.fc7(hidden).relu() * fc7_mask).transpose(0, 1)
        logits, deltas = heads.box_predictor(hidden.flatten(0, 1))
        anchors = proposals.boxes.repeat_interleave(SAMPLE_COUNT, 0)
        shape = len(proposals.boxes), SAMPLE_COUNT, logits.shape[1]
        corners = heads.box_coder.decode(deltas, [anchors]).reshape(*shape, 4) * proposals.scale
        return logits.softmax(1).reshape(shape).cpu().numpy(), corners.cpu().numpy()

    def predict_masks(self, proposals: RegionProposals, corners: Array, class_ids: Array) -> Array:
        """Return RoI mask probabilities (N, 28, 28) for pixel `corners` (N, 4) and `class_ids`."""
        heads, masks = self._network.roi_heads, [np.empty((0, 28, 28), np.float32)]
        for start in range(0, len(corners), _MASK_BATCH_SIZE):
            batch = slice(start, start + _MASK_BATCH_SIZE)
            boxes = proposals.scale.new_tensor(corners[batch]) / proposals.scale
            pooled = heads.mask_roi_pool(proposals.features, [boxes], [proposals.input_shape])
            logits = heads.mask_predictor(heads.mask_head(pooled))
            class_logits = logits[range(len(boxes)), class_ids[batch].tolist()]
            masks.append(class_logits.sigmoid().cpu().numpy())
        return np.concatenate(masks)


def read_state_dict(path: Path | None) -> Mapping[str, Tensor]:
    """Read a checkpoint, or for None torchvision's COCO weights. Only tensors are unpickled."""
    if path is None:
        coco_weights = MaskRCNN_ResNet50_FPN_Weights.COCO_V1
        try:
            return coco_weights.get_state_dict(progress=True, check_hash=True)
        except (OSError, RuntimeError) as error:
            raise RuntimeFailure(
                f"cannot download torchvision's Mask R-CNN: {error}. Set the parameter model to a "
                "copy of its file, or to another checkpoint"
            ) from None
    try:
        is_pickle = path.suffix != ".safetensors"
        content: Any = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path)
    except (OSError, EOFError, RuntimeError, KeyError, UnpicklingError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a file of tensors: {error}") from None
    entries = [content, *content.values()] if isinstance(content, dict) else []
    for state_dict in (entry for entry in entries if isinstance(entry, dict)):
        weights = {str(key).removeprefix("module."): value for key, value in state_dict.items()}
        if _CLASSIFIER_KEY in weights:
            return weights
    raise InputError(f"{path} is not a checkpoint of torchvision's maskrcnn_resnet50_fpn")


def build_mask_rcnn(weights: Mapping[str, Tensor], short_side: int, is_coco: bool) -> MaskRCNN:
    """Build maskrcnn_resnet50_fpn with `weights`, to resize images to `short_side` pixels."""
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    sides = {"min_size": short_side, "max_size": round(short_side * 1333 / 800)}
    network = MaskRCNN(backbone, len(weights[_CLASSIFIER_KEY]), **sides)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights do not fit maskrcnn_resnet50_fpn: {error!s:.300}") from None
    for module in network.modules():
        if is_coco and isinstance(module, FrozenBatchNorm2d):
            module.eps = 0.0  # as torchvision's COCO weights were trained
    return network
