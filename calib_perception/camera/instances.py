"""Postprocessing of Monte Carlo dropout samples, shared by both camera networks."""

from dataclasses import dataclass, replace

import numpy as np

from calib_perception.detections import Detections2D, SensorStatistics, validate_boxes
from calib_perception.geometry.boxes import cxcywh_to_xyxy, to_boxes_3d, xyxy_to_cxcywh
from calib_perception.geometry.overlap import compute_bev_iou
from calib_perception.samples import compute_sample_statistics
from calib_perception.sensors.image import Picture
from calib_perception.utils.arrays import Array

SAMPLE_COUNT = 16
COCO_CLASS_IDS = {
    "car": 3,
    "pedestrian": 1,
    "cyclist": 0,  # not a COCO class; see `merge_cyclists`
    "truck": 8,
    "bus": 6,
    "motorcycle": 4,
    "bicycle": 2,
}
_CYCLIST_CLASSES = "pedestrian", "bicycle", "cyclist"
_MIN_RAW_SCORE = 0.05
_MIN_VARIANCE_PX2 = 1e-4


@dataclass(frozen=True, eq=False)
class Instances:
    """The dropout samples of N objects in one image."""

    probabilities: Array
    """Shape (N, samples, classes)."""
    boxes: Array
    """Centres and sizes in the image's pixels, shape (N, samples, 4)."""
    masks: Array | None = None
    """An object array of instance masks, shape (N,)."""

    @property
    def scores(self) -> Array:
        return self.probabilities.mean(axis=1).max(axis=1)

    @property
    def labels(self) -> Array:
        return self.probabilities.mean(axis=1).argmax(axis=1)

    def select(self, indices: Array | slice) -> "Instances":
        """Return the instances at `indices`."""
        masks = None if self.masks is None else self.masks[indices]
        return Instances(self.probabilities[indices], self.boxes[indices], masks)

    def filter_by_score(self) -> "Instances":
        """Return the instances with at least the minimum raw score, in descending score."""
        order = np.argsort(-self.scores, kind="stable")
        return self.select(order[self.scores[order] >= _MIN_RAW_SCORE])

    def compute_box_ious(self) -> Array:
        """Return the pairwise IoU of the mean boxes, shape (N, N)."""
        boxes_3d = to_boxes_3d(self.boxes.mean(axis=1))
        return compute_bev_iou(boxes_3d, boxes_3d)

    def merge_duplicates(self, is_duplicate: Array, is_part: Array | None = None) -> "Instances":
        """Merge into each instance, in descending score, the later ones of its class that match.

        Both arguments are (N, N). An instance keeps its probabilities, and each sample's box
        becomes the weighted mean over its duplicates. Its parts are dropped without moving the box.
        """
        labels, weights, boxes = self.labels, self.scores**2, self.boxes.copy()
        is_unassigned, kept = np.ones(len(boxes), bool), []
        for index in range(len(boxes)):
            if is_unassigned[index]:
                is_eligible = is_unassigned & (labels == labels[index])
                cluster = is_eligible & (is_duplicate[index] | (np.arange(len(boxes)) == index))
                cluster_weights = weights[cluster] / weights[cluster].sum()
                boxes[index] = np.einsum("n,nsv", cluster_weights, self.boxes[cluster])
                is_unassigned &= ~cluster
                if is_part is not None:
                    is_unassigned &= ~(is_eligible & is_part[index])
                kept.append(index)
        return replace(self, boxes=boxes).select(np.array(kept, int))

    def to_detections(
        self, picture: Picture, classes: tuple[str, ...], model_id: str
    ) -> Detections2D:
        """Convert to detections whose only covariance is the raw one, that of the box samples."""
        boxes, scores = validate_boxes(self.boxes.mean(axis=1)), self.scores.clip(0, 1)
        offsets = self.boxes - boxes[:, None]
        covariances = np.einsum("nsi,nsj->nij", offsets, offsets) / offsets.shape[1]
        samples = compute_sample_statistics(self.probabilities, offsets, boxes)
        if samples and self.masks is not None:
            uncertainties = np.array([mask.uncertainty for mask in self.masks], float)
            samples = replace(samples, mask_uncertainty=uncertainties)
        return Detections2D(
            header=picture.header,
            sensor_statistics=SensorStatistics(
                picture.checksum, brightness=picture.compute_brightness()
            ),
            image_size=np.array(picture.image.size),
            model_id=model_id,
            model_classes=classes,
            classes=np.array(classes)[self.labels],
            scores=scores,
            raw_scores=scores,
            aligned_boxes=boxes,
            raw_aligned_boxes=boxes,
            raw_covariances=covariances + _MIN_VARIANCE_PX2 * np.eye(4),
            samples=samples,
            masks=self.masks,
        )


def merge_cyclists(instances: Instances, classes: tuple[str, ...]) -> Instances:
    """Pair each pedestrian, in descending score, with the top-scoring bicycle beneath it.

    In each sample, P(cyclist) = P(pedestrian) * P(bicycle).
    """
    if not set(_CYCLIST_CLASSES) <= set(classes):
        return instances
    pedestrian, bicycle, cyclist = map(classes.index, _CYCLIST_CLASSES)
    probabilities, boxes = instances.probabilities.copy(), instances.boxes.copy()
    masks = None if instances.masks is None else instances.masks.copy()
    labels, mean_boxes, is_kept = instances.labels, boxes.mean(axis=1), np.ones(len(boxes), bool)
    for rider in np.flatnonzero(labels == pedestrian):
        is_match = is_kept & (labels == bicycle) & _is_ridden_by(mean_boxes, mean_boxes[rider])
        if not is_match.any():
            continue
        match = is_match.argmax()
        joint_probability = probabilities[rider, :, pedestrian] * probabilities[match, :, bicycle]
        probabilities[rider, :, cyclist] = joint_probability
        probabilities[rider, :, pedestrian] -= joint_probability
        if probabilities[rider].mean(axis=0).argmax() == cyclist:
            pair = cxcywh_to_xyxy(boxes[[rider, match]])
            boxes[rider] = xyxy_to_cxcywh(np.hstack([pair[..., :2].min(0), pair[..., 2:].max(0)]))
            is_kept[match] = False
            if masks is not None:
                masks[rider] = masks[rider].union(masks[match])
    return Instances(probabilities, boxes, masks).select(is_kept)


def _is_ridden_by(bicycles: Array, rider: Array) -> Array:
    """Flag the boxes (N, 4) whose position and height suit a bicycle under the box `rider`."""
    x, y, width, height = rider
    is_aligned = np.abs(bicycles[:, 0] - x) < np.maximum(bicycles[:, 2], width) * 0.4
    bottom_offsets = (bicycles[:, 1] + bicycles[:, 3] / 2 - y - height / 2) / height
    is_to_scale = (bicycles[:, 3] > 0.35 * height) & (bicycles[:, 3] < 1.2 * height)
    return is_aligned & is_to_scale & (bottom_offsets > -0.05) & (bottom_offsets < 0.6)
