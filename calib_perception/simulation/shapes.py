"""Shapes composed of rounded box primitives, and ray casting against them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from calib_perception.geometry.boxes import yaw_to_rotations
from calib_perception.utils.arrays import Array

Vector3 = tuple[float, float, float]

CUBOID, CYLINDER_Z, CYLINDER_Y = (0.1, 0.1, 0.1), (1.0, 1.0, 0.1), (1.0, 0.1, 1.0)
CAPSULE, ROUNDED_BOX, ELLIPSOID = (1.0, 1.0, 0.6), (0.75, 0.75, 0.75), (1.0, 1.0, 1.0)
"""Values of `Primitive.rounding`."""
_NORMALS = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]], float)


class Primitive(NamedTuple):
    """The intersection of a box with a concentric ellipsoid. Lengths are in metres."""

    centre: Vector3
    size: Vector3
    rounding: Vector3 = CUBOID  # the box's size divided by the ellipsoid's, along each axis
    taper: Vector3 = (0.0, 0.0, 0.0)  # the inset of the front, rear and side faces at the top
    pitch: float = 0.0  # in radians; positive tilts the top towards +x
    transparency: float = 0.0  # the fraction of rays that pass through, as with glass or foliage
    roughness: float = 0.0  # the mean penetration depth of a ray that returns


def make_capsule(
    start: Vector3, end: Vector3, diameter: float, transparency: float = 0.0
) -> Primitive:
    """Create a capsule between two points that have the same y."""
    dx, dz = end[0] - start[0], end[2] - start[2]
    centre = start[0] + dx / 2, start[1], start[2] + dz / 2
    size = diameter, diameter, math.hypot(dx, dz) + diameter / 2
    return Primitive(centre, size, CAPSULE, pitch=math.atan2(dx, dz), transparency=transparency)


@dataclass(frozen=True, eq=False)
class Shape:
    """An object model on the ground at the origin, facing +x. Scenery has no `class_name`."""

    primitives: list[Primitive]
    size: Vector3
    class_name: str | None = None

    @cached_property
    def _field_arrays(self) -> list[Array]:
        return [np.array(values) for values in zip(*self.primitives, strict=True)]

    @cached_property
    def radius(self) -> float:
        """The radius of a vertical bounding cylinder, with a margin for limbs and mirrors."""
        return math.hypot(*self.size[:2]) / 2 + 0.2

    def cast_rays(self, position: Array, yaw: float, rays: Array, rng: Generator) -> Array:
        """Return the range (N,) along unit rays (N, 3) to the shape at a pose; inf for a miss."""
        centres, sizes, rounding, taper, pitch, transparency, roughness = self._field_arrays
        rotation = yaw_to_rotations(yaw)
        pitch_rotations = yaw_to_rotations(pitch)[:, [0, 2, 1]][:, :, [0, 2, 1]]
        to_cube = pitch_rotations @ rotation.T / (sizes[..., None] / 2)
        origins = -to_cube @ (centres @ rotation.T + position)[..., None]

        normals = np.tile(_NORMALS, (len(sizes), 1, 1))
        normals[:, :4, 2] = taper[:, [0, 1, 2, 2]] / sizes[:, [0, 0, 1, 1]]
        offsets = 1 - normals @ origins
        offsets[:, :4, 0] -= normals[:, :4, 2]
        directions, to_sphere = rays.T.astype(np.float32), rounding[..., None]
        slopes = _transform_rays(normals @ to_cube, directions)
        box_near, box_far = _intersect_planes(slopes, offsets)
        sphere_directions = _transform_rays(to_sphere * to_cube, directions)
        near, far = _intersect_unit_sphere(sphere_directions, to_sphere * origins)
        near, far = np.maximum(box_near, near), np.minimum(box_far, far)

        samples = rng.random((2, *near.shape), np.float32)
        is_hit = (near > 0) & (near <= far) & (samples[0] >= transparency[:, None])
        penetration = -np.log1p(-samples[1]) * roughness[:, None].astype(np.float32)
        return np.where(is_hit, near + penetration, np.inf).min(axis=0)


class PlacedShape(NamedTuple):
    """A shape with its pose in the lidar frame."""

    shape: Shape
    position: Array
    yaw: float


def _transform_rays(matrices: Array, directions: Array) -> Array:
    rows = matrices.reshape(-1, 3).astype(np.float32) @ directions
    return rows.reshape(*matrices.shape[:2], directions.shape[1])


def _intersect_planes(slopes: Array, offsets: Array) -> tuple[Array, Array]:
    """Return the entry and exit ranges of rays in the intersection of half-spaces."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ranges = offsets.astype(np.float32) / (slopes + 0.0)  # the sum turns -0.0 into 0.0
    is_entry = slopes < 0
    near = np.where(is_entry, ranges, -np.inf).max(axis=1)
    return near, np.where(is_entry, np.inf, ranges).min(axis=1)


def _intersect_unit_sphere(directions: Array, origins: Array) -> tuple[Array, Array]:
    """Solve from each ray's closest approach, which keeps float32 accurate at any range."""
    origins = origins.astype(np.float32)
    squared_norms = (directions * directions).sum(axis=1)
    closest_ranges = -(directions * origins).sum(axis=1) / squared_norms
    closest_points = origins + directions * closest_ranges[:, None]
    with np.errstate(invalid="ignore"):
        half_chord = np.sqrt((1 - (closest_points * closest_points).sum(axis=1)) / squared_norms)
    return closest_ranges - half_chord, closest_ranges + half_chord
