"""Copy-paste augmentation of a scan with real and simulated objects, with mutual occlusion."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from calib_perception.geometry.boxes import (
    mask_points_in_box,
    project_onto_heading,
    yaw_to_rotations,
)
from calib_perception.simulation import people, scenery, vehicles
from calib_perception.simulation.shapes import Shape
from calib_perception.training.scenes import IGNORED, BeamPattern, TrainingScene
from calib_perception.utils.arrays import Array

_MIN_VISIBLE_POINTS, _MIN_CUTOUT_POINTS = 4, 8
_MIN_RANGE_M, _MAX_RANGE_M = 1.0, 75.0
_BIN_COUNT = 1200
_BINS_PER_RAD = _BIN_COUNT / (2 * np.pi)
_MAX_OCCLUDER_HEIGHT_M = 2.2  # higher points are overhangs, and occlude nothing below them
_LOG_SIZE_STD = 0.08, 0.045, 0.055  # of a cutout's length, width and height
_LABEL_NOISE_STD = 0.035, 0.025, 0.03, 0.06, 0.03, 0.03, 0.015  # of a box, between annotators
_PEDESTRIAN_BIAS_M = 0.05  # annotators centre a pedestrian on its points, toward the lidar

_CLUTTER = (
    scenery.make_pole,
    scenery.make_pole,
    scenery.make_tree,
    scenery.make_bush,
    scenery.make_bush,
    scenery.make_cabinet,
)
_FURNITURE = (
    scenery.make_hedge,
    scenery.make_fence,
    scenery.make_cabinet,
    scenery.make_wall_corner,
    scenery.make_mound,
)
_SCENERY = _CLUTTER + _FURNITURE
SHAPE_FACTORIES: dict[str, Callable[[Generator], Shape]] = {
    "car": vehicles.make_car,
    "truck": vehicles.make_truck,
    "pedestrian": people.make_pedestrian,
    "cyclist": people.make_cyclist,
    "bicycle": people.make_bicycle,
    "scenery": lambda rng: _SCENERY[rng.integers(len(_SCENERY))](rng),
}


@dataclass(frozen=True, eq=False)
class PasteCandidate:
    """An object that is positioned in a scene's frame, on z = 0."""

    box: Array  # (7,)
    points: Array  # (N, 4)
    label: int | None  # class index, or None for background


class AzimuthIndex:
    """A scene's points, sorted into narrow azimuth bins for occlusion queries."""

    def __init__(self, scene: TrainingScene) -> None:
        self.beams = scene.beams
        bins, _, _ = self.to_polar(scene.points)
        self.points = scene.points[np.argsort(bins.astype(np.int16), kind="stable")]
        self.bins, self.distances, self.slopes = self.to_polar(self.points)
        self._bin_starts = np.searchsorted(self.bins, np.arange(_BIN_COUNT + 1))
        self.in_view = np.convolve(np.diff(self._bin_starts), np.ones(7), "same") > 0
        # A bin is free up to its nearest point at the height of a car roof.
        is_tall = (self.points[:, 2] > 1.4) & (self.points[:, 2] < _MAX_OCCLUDER_HEIGHT_M)
        self._free_ranges = np.where(self.in_view, np.inf, 0).astype(np.float32)
        np.minimum.at(self._free_ranges, self.bins[is_tall], self.distances[is_tall])

    def to_polar(self, points: Array) -> tuple[Array, Array, Array]:
        """Convert points (N, 3+) to azimuth bins, BEV distances in metres, and ray slopes."""
        x, y, z = np.ascontiguousarray(points[:, :3].T, np.float32)
        bins = np.minimum((np.arctan2(y, x) + np.pi) * _BINS_PER_RAD, _BIN_COUNT - 1)
        distances, sensor_z = np.sqrt(x * x + y * y) + 1e-6, np.float32(self.beams.sensor_height)
        return bins.astype(np.intp), distances, (z - sensor_z) / distances

    def sample_free_bearing(self, distance: float, rng: Generator) -> float | None:
        """Sample a bearing in radians that is unoccluded up to `distance` metres, if any is."""
        bins = np.flatnonzero(self._free_ranges > distance)
        if not len(bins) or distance > _MAX_RANGE_M:
            return None
        return float((bins[rng.integers(len(bins))] + rng.random()) / _BINS_PER_RAD - np.pi)

    def find_sector(self, box: Array) -> slice | None:
        """Find the points in a box's direction; None if it is at the sensor or wraps around pi."""
        distance, radius = np.hypot(box[0], box[1]), np.hypot(box[3], box[4]) / 2 + 0.6
        centre, span = np.arctan2(box[1], box[0]) + np.pi, np.arcsin(min(radius / distance, 1))
        first, last = int((centre - span) * _BINS_PER_RAD), int((centre + span) * _BINS_PER_RAD)
        if distance < radius + 1 or first < 0 or last >= _BIN_COUNT:
            return None
        return slice(self._bin_starts[first], self._bin_starts[last + 1])


def paste_objects(
    scene: TrainingScene, index: AzimuthIndex, candidates: Iterable[PasteCandidate], rng: Generator
) -> TrainingScene:
    """Paste the candidates, nearest first, skipping those that collide or are occluded."""
    is_visible = np.ones(len(index.points), bool)
    shadow_slopes = np.where(index.in_view, -np.inf, np.inf).astype(np.float32)
    occupied, pasted_points = scene.boxes, []
    boxes, labels = list(scene.boxes), list(scene.labels)
    for candidate in sorted(candidates, key=lambda candidate: np.hypot(*candidate.box[:2])):
        box, points, sector = candidate.box, candidate.points, index.find_sector(candidate.box)
        if sector is None or len(points) < _MIN_VISIBLE_POINTS or _has_collision(box, occupied):
            continue
        ground_z = _find_free_ground_z(box, index.points[sector], index.distances[sector])
        if ground_z is None:
            continue
        box, points = box.copy(), points.copy()
        box[2] += ground_z
        points[:, 2] += ground_z
        bins, distances, slopes = index.to_polar(points)

        scene_bins, scene_slopes = index.bins[sector], index.slopes[sector]
        in_front = index.distances[sector] < distances.min()
        max_occluder_z = ground_z + _MAX_OCCLUDER_HEIGHT_M
        is_occluder = in_front & is_visible[sector] & (index.points[sector, 2] < max_occluder_z)
        occluded_slopes = shadow_slopes.copy()
        np.maximum.at(occluded_slopes, scene_bins[is_occluder], scene_slopes[is_occluder])
        is_unoccluded = slopes > occluded_slopes[bins]
        if np.count_nonzero(is_unoccluded) < _MIN_VISIBLE_POINTS:
            continue

        casts_shadow = points[:, 2] < max_occluder_z
        np.maximum.at(shadow_slopes, bins[casts_shadow], slopes[casts_shadow])
        in_shadow = ~in_front & (scene_slopes < shadow_slopes[scene_bins])
        is_visible[sector] &= ~in_shadow | (rng.random(len(in_shadow)) < 0.05)
        occupied = np.vstack([occupied, box])
        pasted_points.append(points[is_unoccluded])
        if candidate.label is not None:
            boxes.append(box)
            labels.append(candidate.label)
    return replace(
        scene,
        points=np.concatenate([index.points[is_visible], *pasted_points], dtype=np.float32),
        boxes=np.reshape(boxes, (-1, 7)),
        labels=np.array(labels, np.intp),
    )


def _find_free_ground_z(box: Array, points: Array, distances: Array) -> float | None:
    """Estimate the ground height under a box; None if an obstacle occupies the box."""
    nearby = points[np.abs(distances - np.hypot(box[0], box[1])) < box[3] / 2 + 2, :3]
    if len(nearby) <= 5:
        return 0.0
    decile = len(nearby) // 10
    ground_z = min(max(float(np.partition(nearby[:, 2], decile)[decile]), -1.0), 0.4)
    obstacles = nearby[nearby[:, 2] > ground_z + 0.3] - [0, 0, ground_z]
    return (
        ground_z if np.count_nonzero(mask_points_in_box(box, obstacles, margin=0.1)) <= 2 else None
    )


def _has_collision(box: Array, others: Array) -> bool:
    """Test footprints for overlap on the two axes of `box` only, which is conservative."""
    along, across = project_onto_heading(others[:, :2] - box[:2], box[6])
    cos, sin = np.abs(np.cos(others[:, 6] - box[6])), np.abs(np.sin(others[:, 6] - box[6]))
    length = box[3] + others[:, 3] * cos + others[:, 4] * sin
    width = box[4] + others[:, 3] * sin + others[:, 4] * cos
    # The boxes of adjacent pedestrians overlap slightly in real data.
    return bool(np.any((2 * np.abs(along) < length - 0.2) & (2 * np.abs(across) < width - 0.2)))


@dataclass(frozen=True, eq=False)
class Cutout:
    """A real object in the ground-truth sampling database."""

    points: Array  # (N, 4) in the box frame
    size: Array
    distance: float
    aspect: float  # yaw relative to the line of sight, which determines the visible faces
    label: int
    beams: BeamPattern

    def compute_min_distance(self, beams: BeamPattern) -> float:
        """Compute the distance in metres at which `beams` have the spacing of these points."""
        return self.distance * max(self.beams.beam_gap / beams.beam_gap, 0.7)

    def sample_candidate(self, index: AzimuthIndex, rng: Generator) -> PasteCandidate | None:
        """Scale, mirror, move and subsample the object at random; None if no bearing is free."""
        distance = self.compute_min_distance(index.beams) * 0.85 * 2.2 ** rng.random()
        if (bearing := index.sample_free_bearing(distance, rng)) is None:
            return None
        mirror, scale = 1 - 2 * int(rng.integers(2)), np.exp(rng.normal(0, _LOG_SIZE_STD))
        size, yaw = self.size * scale, bearing + mirror * self.aspect + rng.normal(0, 0.08)
        centre = distance * np.cos(bearing), distance * np.sin(bearing), size[2] / 2
        ratio = index.beams.ray_density / self.beams.ray_density * (self.distance / distance) ** 2
        points = self.points[rng.random(len(self.points)) < ratio * rng.uniform(0.7, 1.2)]
        # Shift the interior lengthwise and vertically, keeping the faces of the box fixed.
        normalized, shift = points[:, :3] / (self.size / 2), rng.normal(0, 0.09, 3) * [1, 0, 1]
        xyz = (normalized + shift * np.maximum(1 - normalized**2, 0)) * (size / 2) * [1, mirror, 1]
        points[:, :3] = xyz @ yaw_to_rotations(yaw).T + centre + rng.normal(0, 0.01, xyz.shape)
        return PasteCandidate(np.array([*centre, *size, yaw]), points, self.label)


def extract_cutouts(scene: TrainingScene) -> Iterator[Cutout]:
    """Extract each labelled object that has enough points above the ground."""
    x = np.ascontiguousarray(scene.points[:, 0])
    for box, label in zip(scene.boxes, scene.labels, strict=True):
        nearby = scene.points[np.abs(x - box[0]) < box[3] + box[4]]
        points = nearby[mask_points_in_box(box, nearby[:, :3], margin=0.1)]
        points = points[points[:, 2] > box[2] - box[5] / 2 + 0.1]
        if label != IGNORED and len(points) >= _MIN_CUTOUT_POINTS:
            points[:, :3] = (points[:, :3] - box[:3]) @ yaw_to_rotations(box[6])
            distance, aspect = np.hypot(box[0], box[1]), box[6] - np.arctan2(box[1], box[0])
            yield Cutout(points, box[3:6], distance, aspect, label, scene.beams)


def simulate_objects(
    name: str, label: int | None, index: AzimuthIndex, rng: Generator
) -> Iterator[PasteCandidate]:
    """Ray-cast one object, row or group of the shape `name`, with the scene's beam pattern."""
    max_range = _MAX_RANGE_M if name in ("car", "truck") or rng.random() < 0.2 else 48.0
    distance = rng.triangular(_MIN_RANGE_M, max_range / 3, max_range)
    if (bearing := index.sample_free_bearing(distance, rng)) is None:
        return
    # Roads run along the line of sight more often than across it.
    road_yaw = rng.normal(0, 8 / distance) if rng.random() < 0.6 else rng.uniform(0, np.pi)
    heading = bearing + road_yaw + np.pi * rng.integers(2)
    start = distance * np.array([np.cos(bearing), np.sin(bearing)])
    bias = _PEDESTRIAN_BIAS_M if name == "pedestrian" else 0.0
    for shape, position, yaw in _arrange_group(name, start, heading, rng):
        if np.hypot(*position) > shape.radius + 1:
            label_xy = position * (1 - bias / np.hypot(*position))
            box = np.array([*label_xy, shape.size[2] / 2, *shape.size, yaw])
            points = _cast_rays(shape, position, yaw, index.beams, rng)
            noise = rng.normal(0, _LABEL_NOISE_STD)
            yield PasteCandidate(box if label is None else box + noise, points, label)


def _arrange_group(
    name: str, position: Array, heading: float, rng: Generator
) -> Iterator[tuple[Shape, Array, float]]:
    """Yield the shape, BEV position and yaw of each member of a group."""
    if name == "pedestrian":
        for _ in range(rng.geometric(0.6)):
            yaw_std = 0.2 if rng.random() < 0.7 else 3
            yield SHAPE_FACTORIES[name](rng), position, rng.normal(heading, yaw_std)
            angle = rng.normal(heading + np.pi / 2, 0.5)
            position = position + rng.uniform(0.6, 1.6) * np.array([np.cos(angle), np.sin(angle)])
        return
    is_abreast, forward = rng.random() < 0.25, np.array([np.cos(heading), np.sin(heading)])
    for _ in range(rng.geometric(0.4 if name == "car" else 0.75)):
        shape = SHAPE_FACTORIES[name](rng)
        half_pitch = (shape.size[is_abreast] + rng.uniform(0.5, 1.2 if is_abreast else 3)) / 2
        yaw = heading + is_abreast * np.pi / 2 + np.pi * (rng.random() < 0.2) + rng.normal(0, 0.04)
        yield shape, position + half_pitch * forward + rng.normal(0, 0.1, 2), yaw
        position = position + 2 * half_pitch * forward


def _cast_rays(shape: Shape, xy: Array, yaw: float, beams: BeamPattern, rng: Generator) -> Array:
    rays = beams.sample_rays(xy, shape.radius, min(shape.size[2], 3.6), rng)
    ranges = shape.cast_rays(np.array([*xy, -beams.sensor_height]), yaw, rays, rng)
    # The return rate of a dark or specular surface falls with range.
    falloff_m = 25 * 7 ** rng.random()
    has_return = rng.random(len(rays)) < rng.uniform(0.6, 1.1) / (1 + (ranges / falloff_m) ** 3)
    ranges = ranges[has_return] + rng.normal(0, rng.uniform(0.008, 0.035), has_return.sum())
    points = rays[has_return] * ranges[:, None] + [0, 0, beams.sensor_height]
    points += rng.normal(0, rng.uniform(0.003, 0.022), points.shape)
    reflectance = rng.uniform(0, 0.5) * rng.uniform(0.3, 1.7, len(points))
    return np.column_stack([points, reflectance])[points[:, 2] > 0]
