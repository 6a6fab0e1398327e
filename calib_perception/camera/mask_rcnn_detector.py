"""The Mask R-CNN detector of Heidecker et al.: uncalibrated 2D detections with instance masks."""

import hashlib
from pathlib import Path

import numpy as np
import torch

from calib_perception.camera.instances import COCO_CLASS_IDS, Instances, merge_cyclists
from calib_perception.camera.masks import cluster_by_mask
from calib_perception.camera.networks.mask_rcnn import (
    DropoutMaskRcnn,
    build_mask_rcnn,
    read_state_dict,
)
from calib_perception.detections import Detections2D
from calib_perception.errors import InputError, RuntimeFailure
from calib_perception.geometry.boxes import xyxy_to_cxcywh
from calib_perception.runtime.device import describe_device
from calib_perception.runtime.selection import is_gpu_present
from calib_perception.sensors.image import Picture
from calib_perception.settings.groups import CameraSettings
from calib_perception.utils.class_names import normalize_class_name

_COCO_LOGIT_COUNT = 91


class MaskRcnnDetector:
    """Runs Mask R-CNN with Monte Carlo dropout, in torch and FP32."""

    default_map_path: Path | None = None

    def __init__(self, settings: CameraSettings) -> None:
        device, options = _select_device(settings), settings.mask_rcnn
        weights = read_state_dict(Path(settings.model).expanduser() if settings.model else None)
        network = build_mask_rcnn(weights, options.short_side, is_coco=not options.classes)
        logit_count = network.roi_heads.box_predictor.cls_score.out_features
        class_ids = _parse_class_ids(options.classes, logit_count)
        self.classes, self._class_ids = tuple(class_ids), np.array(list(class_ids.values()))
        self._network = DropoutMaskRcnn(network, options.dropout, device)
        self.description = f"torch: {torch.__version__} on {describe_device(device)}, FP32"
        digest = hashlib.sha256(repr((class_ids, options.dropout, options.short_side)).encode())
        for _, tensor in sorted(network.state_dict().items()):
            digest.update(tensor.cpu().numpy().tobytes())
        self.model_id = digest.hexdigest()[:16]

    def detect(self, picture: Picture) -> Detections2D:
        """Return uncalibrated detections, with boxes and masks in the image's pixels."""
        network, size = self._network, picture.image.size
        proposals = network.compute_proposals(picture.image)
        probabilities, corners = network.sample_boxes(proposals)
        probabilities = probabilities[..., self._class_ids] * (self._class_ids > 0)
        # All samples of a proposal use the box of its top class, so that they are comparable.
        top_ids = self._class_ids[probabilities.mean(axis=1).argmax(axis=1)]
        boxes = xyxy_to_cxcywh(corners[np.arange(len(corners)), :, top_ids].clip(0, size * 2))
        instances = cluster_by_mask(
            Instances(probabilities.astype(float), boxes.astype(float)),
            lambda rois, labels: network.predict_masks(proposals, rois, self._class_ids[labels]),
            size,
        )
        if not self._class_ids.all():  # COCO's classes, which lack cyclist
            instances = merge_cyclists(instances, self.classes).filter_by_score()
        return instances.to_detections(picture, self.classes, self.model_id)


def _select_device(settings: CameraSettings) -> torch.device:
    if settings.runtime == "tensorrt":
        raise InputError("mask_rcnn does not support runtime=tensorrt; use auto, torch or cpu")
    if settings.runtime == "cpu" or not is_gpu_present():
        torch.set_num_threads(min(settings.threads, torch.get_num_threads()))
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeFailure(f"torch {torch.__version__} finds no CUDA device; set runtime to cpu")
    return torch.device("cuda")


def _parse_class_ids(classes: str, logit_count: int) -> dict[str, int]:
    """Return the logit index of each comma-separated class name. Index 0 is the background."""
    if not classes and logit_count == _COCO_LOGIT_COUNT:
        return COCO_CLASS_IDS
    class_ids = {
        normalize_class_name(name): index
        for index, name in enumerate(classes.split(","), 1)
        if classes
    }
    if list(class_ids.values()) != list(range(1, logit_count)):
        expected = f"the checkpoint's {logit_count - 1} classes"
        raise InputError(f"mask_rcnn.classes={classes!r} must name each of {expected} once")
    return class_ids
