"""Instance masks: pasting a mask head's RoI masks into the image, and clustering by mask IoU."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from calib_perception.camera.instances import Instances
from calib_perception.geometry.boxes import cxcywh_to_xyxy
from calib_perception.samples import Mask
from calib_perception.utils.arrays import Array

_MAX_COMPARED_PIXELS = 250_000
"""Mask intersections are computed on an image downscaled to at most this size."""
_DUPLICATE_BOX_IOU = 0.9
"""Boxes this similar would get the same mask, which need not be computed twice."""
_DUPLICATE_MASK_IOU = 0.5
_MIN_PART_FRACTION = 0.8
"""A mask with this fraction inside a higher-scoring one is a part of it, such as a head."""
_MAX_COMPARED_INSTANCES, _MAX_INSTANCES = 300, 100

MaskHead = Callable[[Array, Array], Array]
"""Returns RoI masks (N, K, K) for corners (N, 4) and labels (N,)."""


def cluster_by_mask(proposals: Instances, mask_head: MaskHead, size: tuple[int, int]) -> Instances:
    """Return one instance per object, with its mask, in an image of `size` (width, height)."""
    instances = proposals.filter_by_score()
    instances = instances.merge_duplicates(instances.compute_box_ious() > _DUPLICATE_BOX_IOU)
    instances = instances.select(slice(_MAX_COMPARED_INSTANCES))
    corners = cxcywh_to_xyxy(instances.boxes.mean(axis=1))
    intersections = _intersect_masks(mask_head(corners, instances.labels), corners, size)
    areas = intersections.diagonal()
    ious = intersections / np.maximum(np.add.outer(areas, areas) - intersections, 1)
    # An empty mask carries no information, so the box IoU is used.
    ious = np.where(np.minimum.outer(areas, areas) == 0, instances.compute_box_ious(), ious)
    is_part = intersections > _MIN_PART_FRACTION * np.maximum(areas, 1)
    instances = instances.merge_duplicates(ious > _DUPLICATE_MASK_IOU, is_part)
    instances = instances.select(slice(_MAX_INSTANCES))

    masks, labels = np.empty(len(instances.boxes), object), instances.labels
    for index, sample_corners in enumerate(cxcywh_to_xyxy(instances.boxes)):
        roi_masks = mask_head(sample_corners, np.full(len(sample_corners), labels[index]))
        masks[index] = aggregate_masks(roi_masks, sample_corners, size)
    return Instances(instances.probabilities, instances.boxes, masks)


def aggregate_masks(roi_masks: Array, corners: Array, size: tuple[int, int]) -> Mask:
    """Return the pixel mean and stddev of one object's RoI masks (S, K, K) at `corners` (S, 4)."""
    low = np.clip(np.floor(corners[:, :2].min(axis=0)), 0, np.subtract(size, 1)).astype(int)
    high = np.clip(np.ceil(corners[:, 2:].max(axis=0)), low + 1, size).astype(int)
    mean, mean_square = np.zeros((2, *(high - low)[::-1]), np.float32)
    for roi_mask, box in zip(roi_masks, corners - np.tile(low, 2), strict=True):
        pasted = _paste_mask(roi_mask, box, tuple((high - low).tolist()))
        mean += pasted / len(roi_masks)
        mean_square += pasted**2 / len(roi_masks)
    stddev = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return Mask(*low.tolist(), *np.round(255 * np.stack([mean, stddev])).astype(np.uint8))


def _intersect_masks(roi_masks: Array, corners: Array, size: tuple[int, int]) -> Array:
    """Return the pairwise intersection areas (N, N) of RoI masks (N, K, K) at `corners` (N, 4)."""
    scale = min(np.sqrt(_MAX_COMPARED_PIXELS / np.prod(size)), 1)
    scaled_size = tuple(np.ceil(np.multiply(size, scale)).astype(int).tolist())
    pairs = zip(roi_masks, corners * scale, strict=True)
    binary_masks = [_paste_mask(roi_mask, box, scaled_size) > 0.5 for roi_mask, box in pairs]
    pixels = np.reshape(binary_masks, (-1, np.prod(scaled_size))).astype(np.float32)
    return pixels @ pixels.T


def _paste_mask(roi_mask: Array, corners: Array, size: tuple[int, int]) -> Array:
    """Resample the zero-padded `roi_mask` onto `corners` in an image of `size` (width, height)."""
    scales = len(roi_mask) / np.maximum(corners[2:] - corners[:2], 1e-3)
    offsets = 1 - corners[:2] * scales
    affine = scales[0], 0, offsets[0], 0, scales[1], offsets[1]
    roi = Image.fromarray(np.pad(roi_mask.astype(np.float32), 1))
    pasted = roi.transform(size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    return np.asarray(pasted)
