"""A pinhole camera, simulated by ray casting against shapes. Its images are not photorealistic."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from calib_perception.geometry.cameras import Intrinsics
from calib_perception.simulation.shapes import CYLINDER_Y, PlacedShape, Shape
from calib_perception.utils.arrays import Array

_SKY_RGB, _ROAD_RGB = (170, 200, 235), (95, 95, 100)
_GLASS_AND_TYRE_RGB, _FOLIAGE_RGB = (25, 30, 35), (70, 110, 55)
_GLASS_TRANSPARENCY = 0.3  # the minimum for glass or foliage
_BACKGROUND_RANGE_M = 1e3


@dataclass(frozen=True)
class SimulatedCamera:
    """A pinhole camera at the lidar origin, facing +x. Its fields are in pixels."""

    width: int = 624
    height: int = 192
    focal_length: float = 360.0

    @property
    def intrinsics(self) -> Intrinsics:
        matrix = np.diag([self.focal_length, self.focal_length, 1.0])
        matrix[:2, 2] = self.width / 2, self.height / 2
        return Intrinsics.from_camera_matrix((self.width, self.height), matrix)

    def render_image(self, shapes: Iterable[PlacedShape]) -> Image.Image:
        """Render the shapes as an RGB image."""
        rows, columns = np.indices((self.height, self.width)) + 0.5
        forward = np.full(rows.shape, self.focal_length)
        rays = np.dstack([forward, self.width / 2 - columns, self.height / 2 - rows])
        rays /= np.linalg.norm(rays, axis=2, keepdims=True)
        ranges = np.full(rows.shape, _BACKGROUND_RANGE_M)
        colours = np.where(rays[..., 2:] > 0, _SKY_RGB, _ROAD_RGB)
        rng = np.random.default_rng(0)  # has no effect on opaque primitives
        for shape, position, yaw in shapes:
            roi = self._compute_roi(shape, position)
            for part, colour in _split_by_colour(shape) if rays[roi].size else ():
                hits = part.cast_rays(position, yaw, rays[roi].reshape(-1, 3), rng)
                hits = hits.reshape(ranges[roi].shape)
                is_nearer = hits < ranges[roi]
                colours[roi][is_nearer], ranges[roi][is_nearer] = colour, hits[is_nearer]
        # Shade by the range gradient: surfaces that face the camera are the brightest.
        slopes = np.hypot(*np.gradient(ranges)) * self.focal_length / ranges
        return Image.fromarray((colours * (0.5 + 0.5 / (1 + slopes[..., None] / 3))).astype("u1"))

    def _compute_roi(self, shape: Shape, position: Array) -> tuple[slice, slice]:
        """Return the rows and columns that bound the shape; empty unless it is fully in front."""
        x, y, z = position
        depths = x + np.array([-1, 1]) * shape.radius
        if depths[0] < 1:
            return slice(0), slice(0)

        def project_interval(size: int, low: float, high: float) -> slice:
            pixels = size / 2 - self.focal_length * np.outer([low, high], 1 / depths)
            return slice(*np.clip([pixels.min(), pixels.max() + 1], 0, size).astype(int))

        rows = project_interval(self.height, z, z + shape.size[2] + 0.3)
        return rows, project_interval(self.width, y - shape.radius, y + shape.radius)


def _split_by_colour(shape: Shape) -> Iterator[tuple[Shape, Array]]:
    """Yield opaque parts with their RGB. The size seeds the colour, so it is constant over time."""
    rng = np.random.default_rng(round(1e4 * sum(shape.size)))
    if shape.class_name:
        body_rgb, dark_rgb = rng.uniform(60, 220, 3), _GLASS_AND_TYRE_RGB
    else:
        body_rgb, dark_rgb = rng.uniform(120, 190) + rng.uniform(0, 25, 3), _FOLIAGE_RGB
    for is_dark, colour in ((False, body_rgb), (True, np.array(dark_rgb))):
        if primitives := [
            part._replace(transparency=0.0, roughness=0.0)
            for part in shape.primitives
            if is_dark == (part.transparency >= _GLASS_TRANSPARENCY or part.rounding == CYLINDER_Y)
        ]:
            yield replace(shape, primitives=primitives), colour
