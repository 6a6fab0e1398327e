"""From decoded candidates to objects: box fusion, NMS, heading and ego vehicle filtering."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from calib_perception.geometry.boxes import project_onto_heading, wrap_angle
from calib_perception.geometry.overlap import compute_bev_iou
from calib_perception.settings.groups import BodySettings
from calib_perception.utils.arrays import Array

_MAX_DUPLICATE_OFFSET = 0.75
"""A candidate of the same class is a duplicate if its centre is within this many box sizes."""
_MAX_YAW_DIFFERENCE_RAD = np.radians(25)
_NMS_IOU_THRESHOLD = 0.1
_CLUSTER_BATCH_SIZE = 48
_SEGMENT_FRACTIONS = np.linspace(0, 1, 16)[:, None]
_EGO_MARGIN_FRACTION = 0.15
"""Of each box's size, since a lidar protrudes slightly from the bumper."""


@dataclass(frozen=True, eq=False)
class Candidates:
    """Boxes (N, 7) and covariances (N, 7, 7) in the ground-aligned frame, in descending score."""

    class_samples: Array
    """Probabilities, shape (N, samples, classes). A network without dropout has one sample."""
    boxes: Array
    covariances: Array
    direction_logits: Array
    """Shape (N, 2). Its dot product with a unit heading is the logit of facing that way."""
    box_offsets: Array
    """Each dropout sample's offset from the box, shape (N, samples, 7)."""

    @property
    def labels(self) -> Array:
        return self.class_samples.mean(axis=1).argmax(axis=1)

    @property
    def scores(self) -> Array:
        return self.class_samples.mean(axis=1).max(axis=1)

    def select(self, indices: Array) -> "Candidates":
        """Return the candidates at `indices`, an integer or boolean array."""
        return Candidates(*(column[indices] for column in vars(self).values()))


def rank_by_score(class_samples: Array, min_score: float) -> Array:
    """Return the indices of the candidates that score at least `min_score`, in descending score."""
    scores = class_samples.mean(axis=1).max(axis=1)
    return np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= min_score)]


def compute_angles(vectors: Array) -> Array:
    """Return the angle in radians of each (cosine, sine) pair along the last axis."""
    # On strided arrays, NumPy 1.26 selects its arctan2 by memory address, and the last bit varies.
    return np.arctan2(vectors[..., 1].copy(), vectors[..., 0].copy())


def fuse_candidates(candidates: Candidates) -> Candidates:
    """Average each object's candidates, weighted by inverse covariance, and keep the top score."""
    boxes, labels = candidates.boxes, candidates.labels
    seed_indices = _cluster_boxes(boxes, labels)
    seeds, clusters = np.unique(seed_indices, return_inverse=True)
    offsets = boxes - boxes[seed_indices]
    offsets[:, 6] = wrap_angle(offsets[:, 6], np.pi)
    is_inlier = (labels == labels[seed_indices]) & (np.abs(offsets[:, 6]) < _MAX_YAW_DIFFERENCE_RAD)
    weights = (candidates.scores**2 + 1e-12) * is_inlier
    weights /= np.bincount(clusters, weights)[clusters]
    order = np.argsort(clusters, kind="stable")
    starts = np.searchsorted(clusters[order], np.arange(len(seeds)))

    def average(values: Array) -> Array:
        return np.add.reduceat((values.T * weights).T[order], starts)

    # Candidates share their points, and so their errors: precisions are averaged, not summed.
    precisions = np.linalg.inv(candidates.covariances)
    covariances = np.linalg.inv(average(precisions))
    mean_offsets = (covariances @ average(precisions @ offsets[..., None]))[..., 0]
    residuals = offsets - mean_offsets[clusters]
    return replace(
        candidates.select(seeds),
        boxes=boxes[seeds] + mean_offsets,
        covariances=covariances + average(residuals[:, :, None] * residuals[:, None]),
        direction_logits=average(candidates.direction_logits),
    )


def _cluster_boxes(boxes: Array, labels: Array) -> Array:
    """Cluster greedily in descending score, and return the index of each box's seed, shape (N,)."""
    seed_indices, is_unassigned = np.arange(len(boxes)), np.ones(len(boxes), bool)
    for start in range(0, len(boxes), _CLUSTER_BATCH_SIZE):
        seeds = start + np.flatnonzero(is_unassigned[start : start + _CLUSTER_BATCH_SIZE])
        batch = boxes[seeds]
        along, across = project_onto_heading(boxes[:, :2] - batch[:, None, :2], batch[:, 6:])
        offsets = np.maximum(np.abs(along) / batch[:, 3:4], np.abs(across) / batch[:, 4:5])
        # Another class's centre must be inside the box, since pedestrians stand next to cars.
        max_offsets = np.where(labels == labels[seeds, None], _MAX_DUPLICATE_OFFSET, 0.5)
        for seed, is_member in zip(seeds.tolist(), offsets < max_offsets, strict=True):
            if is_unassigned[seed]:
                is_member &= is_unassigned
                seed_indices[is_member], is_unassigned[is_member] = seed, False
    return seed_indices


def apply_nms(candidates: Candidates) -> Candidates:
    """Apply class-agnostic non-maximum suppression by rotated BEV IoU."""
    remaining, kept = np.arange(len(candidates.boxes)), []
    while len(remaining):
        kept.append(remaining[0])
        ious = compute_bev_iou(candidates.boxes[remaining[:1]], candidates.boxes[remaining[1:]])[0]
        remaining = remaining[1:][ious < _NMS_IOU_THRESHOLD]
    return candidates.select(np.array(kept, np.intp))


def resolve_headings(candidates: Candidates) -> tuple[Array, Array]:
    """Return boxes (N, 7) with the likelier of two opposite yaws, and flip probabilities (N,)."""
    logits, _ = project_onto_heading(candidates.direction_logits, candidates.boxes[:, 6])
    boxes = candidates.boxes.copy()
    boxes[:, 6] = wrap_angle(boxes[:, 6] + np.pi * (logits < 0))
    return boxes, expit(-np.abs(logits))


def is_ego_vehicle(boxes: Array, sensor_position: Array, body: BodySettings) -> Array:
    """Flag the ego vehicle among `boxes` (N, 7), in the ground-aligned frame at its origin.

    No other object can cover the segment from that origin to the sensor, or be centred in `body`.
    """
    segment = _SEGMENT_FRACTIONS * sensor_position[:2]
    along, across = project_onto_heading(segment - boxes[:, None, :2], boxes[:, 6:])
    half_sizes = boxes[:, 3:5] * (1 + _EGO_MARGIN_FRACTION) / 2
    covers_segment = (np.abs(along) < half_sizes[:, :1]) & (np.abs(across) < half_sizes[:, 1:])
    x, y = boxes[:, 0], boxes[:, 1]
    is_in_footprint = (-body.rear < x) & (x < body.front) & (2 * np.abs(y) < body.width)
    return covers_segment.any(axis=1) | is_in_footprint
