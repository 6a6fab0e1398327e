"""A spinning lidar, simulated by ray casting against shapes on a ground plane."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from calib_perception.simulation.shapes import PlacedShape
from calib_perception.utils.arrays import Array


@dataclass(frozen=True)
class Lidar:
    """A lidar's beam pattern, mounting height and range noise. Lengths are in metres."""

    elevations: tuple[float, ...] = tuple(np.linspace(-24.8, 2.0, 64))  # of each beam, in degrees
    columns: int = 1800
    height: float = 1.73
    max_range: float = 90.0
    range_noise: float = 0.02
    azimuths: tuple[float, float] = (-np.pi, np.pi)  # the field of view that the columns divide

    @cached_property
    def _rays(self) -> Array:
        """Unit rays, shape (columns, beams, 3), anticlockwise."""
        azimuths = np.linspace(*self.azimuths, self.columns, endpoint=False)
        return compute_unit_rays(azimuths[:, None], np.radians(self.elevations))

    def simulate_scan(self, shapes: Iterable[PlacedShape], rng: Generator) -> Array:
        """Return x, y, z in the lidar frame and intensity, shape (N, 4), float32."""
        ranges = self.height / np.maximum(-self._rays[..., 2], 1e-9)
        intensity = np.full(ranges.shape, 0.1)
        for shape, position, yaw in shapes:
            if len(columns := self._select_columns(position, shape.radius)):
                rays = self._rays[columns]
                hits = shape.cast_rays(position, yaw, rays.reshape(-1, 3), rng)
                hits = hits.reshape(rays.shape[:2])
                intensity[columns] = np.where(hits < ranges[columns], 0.5, intensity[columns])
                ranges[columns] = np.minimum(hits, ranges[columns])
        ranges += rng.normal(0, self.range_noise, ranges.shape)
        in_range = ranges < self.max_range
        points = self._rays[in_range] * ranges[in_range, None]
        return np.column_stack([points, intensity[in_range]]).astype(np.float32)

    def _select_columns(self, position: Array, radius: float) -> Array:
        """Return the indices of the columns that intersect a vertical cylinder."""
        x, y, _ = position
        if x * x + y * y <= radius**2:
            return np.arange(self.columns)
        projections = self._rays[:, 0, :2] @ [x, y] / np.cos(np.radians(self.elevations[0]))
        return np.flatnonzero(projections >= np.sqrt(x * x + y * y - radius**2))


def compute_unit_rays(azimuths: Array, elevations: Array) -> Array:
    """Return unit vectors, shape (..., 3), for broadcast angles in radians."""
    horizontal = np.cos(elevations)
    components = np.cos(azimuths) * horizontal, np.sin(azimuths) * horizontal, np.sin(elevations)
    return np.stack(np.broadcast_arrays(*components), axis=-1)
