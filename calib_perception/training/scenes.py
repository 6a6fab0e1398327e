"""Labelled scans in the ground-aligned frame, their beam patterns, and scan-level augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from calib_perception.geometry.boxes import (
    align_yaw_to_ground,
    count_points_in_boxes,
    mask_points_in_box,
    wrap_angle,
)
from calib_perception.geometry.ground import ROOF_HEIGHT_M, GroundPlane
from calib_perception.ground_truth import NEIGHBOUR_CLASSES, GroundTruth
from calib_perception.simulation.lidar import compute_unit_rays
from calib_perception.utils.arrays import Array

IGNORED = -1  # the class index of a box that is excluded from the loss
MASK_CELLS, MASK_RANGE_M = 200, 100.0  # side and half extent of a scene's `label_mask`
_MAX_HEIGHT_M = 4.0
_MIN_BOX_POINTS = 3
_MASK_AXIS = (np.arange(MASK_CELLS) + 0.5) * (2 * MASK_RANGE_M / MASK_CELLS) - MASK_RANGE_M
_MASK_X, _MASK_Y = np.meshgrid(_MASK_AXIS, _MASK_AXIS, indexing="ij")
_MASK_AZIMUTHS = np.arctan2(_MASK_Y, _MASK_X)
_SECTOR_RAD = np.radians(3.0)
_HORIZON_RAD = np.radians([-6.0, 1.0])  # the elevations of nearly all objects
_MIN_BEAM_GAP_RAD = np.radians(0.35)


@dataclass(frozen=True, eq=False)
class BeamPattern:
    """The rays of a scan's densest narrow sector. Tiled in azimuth, they cover any object."""

    azimuths: Array  # (N,) radians from the sector's edge
    elevations: Array  # (N,) radians
    sensor_height: float  # metres above the ground
    beam_gap: float  # radians, near the horizon
    ray_density: float  # per steradian, near the horizon

    @classmethod
    def from_points(cls, points: Array, origin_height: float) -> "BeamPattern":
        """Estimate it from ground-aligned points (N, 3+). A low origin is the ego vehicle's."""
        height = origin_height if origin_height > 0.6 else ROOF_HEIGHT_M
        x, y, z = points[:, :3].T
        sectors, azimuths = np.divmod(np.arctan2(y, x) + np.pi, _SECTOR_RAD)
        elevations = np.arctan2(z - height, np.hypot(x, y))
        at_horizon = (elevations > _HORIZON_RAD[0]) & (elevations < _HORIZON_RAD[1])
        in_sector = sectors == np.bincount(sectors.astype(np.intp), at_horizon + 1e-3).argmax()
        horizon_rays, span = elevations[in_sector & at_horizon], _HORIZON_RAD[1] - _HORIZON_RAD[0]
        beam_gap = span / max(len(np.unique(horizon_rays // _MIN_BEAM_GAP_RAD)), 1)
        ray_density = max(len(horizon_rays), 1) / (_SECTOR_RAD * span)
        return cls(azimuths[in_sector], elevations[in_sector], height, beam_gap, ray_density)

    def sample_rays(self, position: Array, radius: float, height: float, rng: Generator) -> Array:
        """Sample unit rays (N, 3) that cover a vertical cylinder on the ground, in metres."""
        distance, bearing = np.hypot(*position[:2]), np.arctan2(position[1], position[0])
        half_angle = np.arcsin(min(radius / distance, 1))
        z_limits = np.array([[-0.1], [height + 0.1]]) - self.sensor_height
        limits = np.arctan2(z_limits, [max(distance - radius, 0.1), distance + radius])
        # Road slope and ego pitch shift the beams vertically on an object.
        elevations = self.elevations + rng.uniform(-1, 1) * min(self.beam_gap, 0.015)
        in_limits = (elevations > limits.min()) & (elevations < limits.max())
        starts = np.arange(-half_angle - rng.uniform(0, _SECTOR_RAD), half_angle, _SECTOR_RAD)
        azimuths = starts[:, None] + self.azimuths[in_limits]
        elevations = np.broadcast_to(elevations[in_limits], azimuths.shape)
        is_inside = np.abs(azimuths) < half_angle
        return compute_unit_rays(bearing + azimuths[is_inside], elevations[is_inside])


@dataclass(frozen=True, eq=False)
class TrainingScene:
    """A labelled scan in the ground-aligned frame, in metres."""

    points: Array  # (N, 4) float32: x, y, z and reflectance
    boxes: Array  # (M, 7)
    labels: Array  # (M,) class indices, or IGNORED
    label_mask: Array  # BEV mask, indexed [x, y]: whether an object there would be labelled
    beams: BeamPattern

    def crop_sector(self, max_points: int, rng: Generator) -> "TrainingScene":
        """Crop to a random azimuth sector with at most `max_points` points."""
        if len(self.points) <= max_points:
            return self
        azimuths = np.arctan2(self.points[:, 1], self.points[:, 0])
        centre = float(rng.choice(azimuths))
        offsets = np.abs(wrap_angle(azimuths - centre))
        half_angle = np.partition(offsets, max_points)[max_points]
        box_offsets = np.abs(wrap_angle(np.arctan2(self.boxes[:, 1], self.boxes[:, 0]) - centre))
        mask = self.label_mask & (np.abs(wrap_angle(_MASK_AZIMUTHS - centre)) < half_angle - 0.05)
        scene = self.select_boxes(box_offsets < half_angle)
        return replace(scene, points=self.points[offsets < half_angle], label_mask=mask)

    def select_boxes(self, indices: Array) -> "TrainingScene":
        """Keep the boxes and labels at `indices`, or where a boolean mask is true."""
        return replace(self, boxes=self.boxes[indices], labels=self.labels[indices])

    def remove_objects(self, rng: Generator) -> "TrainingScene":
        """Remove the objects and scale z at random, so that the background takes new shapes."""
        points = self.points
        for box in self.boxes[self.labels != IGNORED]:
            near = np.flatnonzero(np.abs(points[:, 0] - box[0]) < box[3])
            points = np.delete(
                points, near[mask_points_in_box(box, points[near, :3], margin=0.25)], axis=0
            )
        scale = np.array([1, 1, rng.uniform(0.6, 1.5), 1], np.float32)
        return replace(self.select_boxes(self.labels == IGNORED), points=points * scale)

    def drop_beams(self, rng: Generator) -> "TrainingScene":
        """Keep every nth beam, for a random n from 2 to 5."""
        x, y, z, _ = self.points.T
        elevations = np.degrees(np.arctan2(z - self.beams.sensor_height, np.hypot(x, y)))
        beam_indices = np.floor(elevations / 0.42 + rng.uniform(0, 5))
        return replace(self, points=self.points[beam_indices % rng.integers(2, 6) == 0])

    def restrict_label_mask(self, max_distance_m: float) -> "TrainingScene":
        """Mask out cells far from every box, for data sets that do not label off-road cars."""
        is_near = np.zeros_like(self.label_mask)
        for x, y in self.boxes[:, :2]:
            is_near |= (_MASK_X - x) ** 2 + (_MASK_Y - y) ** 2 < max_distance_m**2
        return replace(self, label_mask=self.label_mask & is_near)

    def is_labelled(self, positions: Array) -> Array:
        """Look up `label_mask` at positions (N, 2+), in metres."""
        cells = ((positions[:, :2] + MASK_RANGE_M) * (MASK_CELLS / (2 * MASK_RANGE_M))).astype(int)
        return self.label_mask[tuple(cells.clip(0, MASK_CELLS - 1).T)]

    def ignore_sparse_boxes(self) -> "TrainingScene":
        """Mark boxes with too few points to detect as IGNORED."""
        is_sparse = count_points_in_boxes(self.boxes, self.points[:, :3]) < _MIN_BOX_POINTS
        return replace(self, labels=np.where(is_sparse, IGNORED, self.labels))


def index_classes(classes: Sequence[str]) -> dict[str, int]:
    """Map label names to class indices. A neighbouring class (van) maps to car unless listed."""
    indices = {name: index for index, name in enumerate(classes)}
    return {
        NEIGHBOUR_CLASSES[name]: indices[name] for name in classes if name in NEIGHBOUR_CLASSES
    } | indices


def prepare_scene(
    points: Array,
    reflectance: Array,
    ground_truth: GroundTruth,
    ground: GroundPlane,
    classes: Sequence[str],
    label_scale: Sequence[float] = (1.0, 1.0, 1.0),
) -> TrainingScene:
    """Align points (N, 3) and the labels of `classes` to the ground, and scale the box sizes."""
    class_indices = index_classes(classes)
    is_known = np.isin(ground_truth.classes, list(class_indices))
    labels = np.array([class_indices[name] for name in ground_truth.classes[is_known]], np.intp)
    labels[ground_truth.ignored[is_known]] = IGNORED
    boxes = ground_truth.boxes[is_known]
    boxes[:, :3] = ground.apply(boxes[:, :3])
    boxes[:, 3:6] *= label_scale
    boxes[:, 6] = align_yaw_to_ground(boxes[:, 6], ground.rotation)

    mask = np.ones(_MASK_X.shape, bool)
    if ground_truth.view is not None:
        centres = np.stack([_MASK_X, _MASK_Y, np.full(mask.shape, 0.8)], axis=-1).reshape(-1, 3)
        mask = ground_truth.view.contains_points(ground.inverse().apply(centres)).reshape(
            mask.shape
        )
    points = np.column_stack([ground.apply(points), reflectance]).astype(np.float32)
    beams = BeamPattern.from_points(points, ground.height)
    in_range = (points[:, 2] < _MAX_HEIGHT_M) & (np.abs(points[:, :2]).max(axis=1) < MASK_RANGE_M)
    return TrainingScene(points[in_range], boxes, labels, mask, beams)
