"""Encoding of a ground-aligned scan as a network's input: a BEV grid or a padded point list."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from calib_perception.sensors.point_cloud import MAX_POINTS
from calib_perception.utils.arrays import Array

ZERO_POINT, FEATURE_SCALE = 128, 127
"""Zero point and scale of the uint8 features, which are cheap to copy to a GPU every frame."""
OUTPUT_STRIDE = 4
"""Input cells per output cell, along each axis."""
SLICE_COUNTS = {"heights": 10, "occupancy": 10, "pixor": 35}
"""The number of height slices of each encoding."""
DENSITY, OFFSET_X, OFFSET_Y, MAX_HEIGHT, BEARING_X, BEARING_Y = range(10, 16)
"""The channels that follow the slices, except in `pixor`."""
MIN_SLICE_VALUE = 0.3
"""In `heights`, the value of a slice whose highest point is on its lower bound."""
_MAX_CELLS_PER_AXIS = 4096
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

Interval = tuple[float, float]


@dataclass(frozen=True)
class Grid:
    """A bird's-eye-view (BEV) grid indexed [x, y], in metres, with z measured from the ground.

    In `heights`, a cell holds each slice's maximum height, the point density, the mean offset in x
    and y, the maximum height, and the bearing from the origin. Intensity is omitted because its
    scale varies between drivers. `occupancy` is the same with binary slices. `pixor` holds binary
    slices and mean reflectance.
    """

    encoding: str
    x: Interval
    y: Interval
    z: Interval
    cell_size: float

    ground_z: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        if self.encoding not in SLICE_COUNTS:
            raise ValueError(f"encoding={self.encoding!r} must be one of {', '.join(SLICE_COUNTS)}")
        if not (isinstance(self.cell_size, int | float) and self.cell_size > 0):
            raise ValueError(f"cell_size={self.cell_size!r} must be a positive number")
        for axis, (low, high), cell_count in zip("xy", (self.x, self.y), self.shape, strict=False):
            is_exact = abs(cell_count * self.cell_size - (high - low)) < 1e-6
            if not (
                is_exact
                and cell_count in range(OUTPUT_STRIDE, _MAX_CELLS_PER_AXIS + 1, OUTPUT_STRIDE)
            ):
                expected = f"a multiple of {OUTPUT_STRIDE} cells, up to {_MAX_CELLS_PER_AXIS}"
                raise ValueError(f"{axis}={[low, high]} must span {expected}")

    @property
    def has_reflectance(self) -> bool:
        return self.encoding == "pixor"

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, columns = (round((high - low) / self.cell_size) for low, high in (self.x, self.y))
        return rows, columns, SLICE_COUNTS[self.encoding] + (1 if self.has_reflectance else 6)

    def to_square(self, cell_count: int) -> "Grid":
        """Return a copy with `cell_count` cells on each side, centred on the origin."""
        half_extent = round(cell_count * self.cell_size / 2, 9)
        return replace(self, x=(-half_extent, half_extent), y=(-half_extent, half_extent))

    def allocate_tensor(self) -> Array:
        """Return the uint8 input tensor of an empty scan, shape (X, Y, channels)."""
        return np.full(self.shape, ZERO_POINT, np.uint8)

    def compute_output_centres(self) -> Array:
        """Return the (x, y) of the output cells, shape (cells, 2), by the network's cell index."""
        axes = (
            (np.arange(cell_count // OUTPUT_STRIDE) + 0.5) * OUTPUT_STRIDE * self.cell_size + low
            for cell_count, (low, _) in zip(self.shape, (self.x, self.y), strict=False)
        )
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)

    def count_dropped_points(self, points: Array) -> int:
        """Return 0, since a grid encodes every point in range."""
        return 0

    def rasterize_points(
        self, points: Array, out: Array | None = None, reflectance: Array | None = None
    ) -> Array:
        """Encode ground-aligned `points` (N, 3), with `reflectance` (N,) in [0, 1].

        Returns the input tensor, which is `out`, overwritten, if that buffer is passed.
        """
        rows, columns, channels = self.shape
        u = (points[:, 0] - self.x[0]) * (1 / self.cell_size)
        v = (points[:, 1] - self.y[0]) * (1 / self.cell_size)
        w = (points[:, 2] - self.z[0]) * (1 / (self.z[1] - self.z[0]))
        is_inside = (u >= 0) & (u < rows) & (v >= 0) & (v < columns) & (w >= 0) & (w < 1)
        inside = np.flatnonzero(is_inside)
        u, v, w = u.take(inside), v.take(inside), w.take(inside)
        cells = u.astype(np.int32) * columns + v.astype(np.int32)
        occupied, pillars = _index_pillars(cells, rows * columns)
        counts = np.bincount(pillars)

        features = np.zeros((len(occupied), channels), w.dtype)
        slice_heights = w * SLICE_COUNTS[self.encoding]
        slice_indices = np.floor(slice_heights)
        feature_indices = pillars * channels + slice_indices.astype(np.intp)
        if self.encoding == "heights":
            values = MIN_SLICE_VALUE + (1 - MIN_SLICE_VALUE) * (slice_heights - slice_indices)
            np.maximum.at(features.reshape(-1), feature_indices, values)
        else:
            features.reshape(-1)[feature_indices] = 1

        if not self.has_reflectance:
            mean_u, mean_v = np.bincount(pillars, u) / counts, np.bincount(pillars, v) / counts
            max_w = np.zeros(len(occupied), w.dtype)
            np.maximum.at(max_w, pillars, w)
            x, y = mean_u * self.cell_size + self.x[0], mean_v * self.cell_size + self.y[0]
            twice_distance = 2 * np.sqrt(x * x + y * y) + 1e-9
            features[:, DENSITY] = np.minimum(np.log1p(counts) / 4, 1)
            features[:, OFFSET_X] = 2 * (mean_u - occupied // columns) - 1
            features[:, OFFSET_Y] = 2 * (mean_v - occupied % columns) - 1
            features[:, MAX_HEIGHT] = 2 * max_w - 1
            features[:, BEARING_X], features[:, BEARING_Y] = x / twice_distance, y / twice_distance
        elif reflectance is not None:
            features[:, -1] = np.bincount(pillars, reflectance[inside]) / counts

        out = self.allocate_tensor() if out is None else out
        out.fill(ZERO_POINT)
        features *= FEATURE_SCALE
        features += ZERO_POINT + 0.5
        cell_dtype = np.dtype((np.void, channels))  # copies whole cells, not single bytes
        out.reshape(-1).view(cell_dtype).put(occupied, features.astype(np.uint8).view(cell_dtype))
        return out


def _index_pillars(cells: Array, cell_count: int) -> tuple[Array, Array]:
    """Return `np.unique(cells, return_inverse=True)` without its sort, about 7 times as fast."""
    cells = cells.astype(np.intp)
    is_occupied = np.zeros(cell_count, bool)
    is_occupied[cells] = True
    occupied = np.flatnonzero(is_occupied)
    pillars = np.empty(cell_count, np.int32)
    pillars[occupied] = np.arange(len(occupied), dtype=np.int32)
    return occupied, pillars.take(cells).astype(np.intp)


@dataclass(frozen=True)
class PointList:
    """Zero-padded rows of x, y, z and optional reflectance, for a graph that voxelizes them."""

    ENCODING: ClassVar[str] = "points"

    encoding: str
    x: Interval
    y: Interval
    z: Interval
    """In metres above the ground."""
    rows: int
    columns: int = 4
    ground_z: float = 0.0
    """The z at which the graph expects the ground, such as -1.73 m if it was trained on KITTI."""

    def __post_init__(self) -> None:
        if not math.isfinite(self.ground_z):
            raise ValueError(f"ground_z={self.ground_z} must be a finite height in metres")
        if not (type(self.rows) is int and 0 < self.rows <= MAX_POINTS):
            raise ValueError(f"rows={self.rows!r} must be an integer from 1 to {MAX_POINTS:,}")
        if not (type(self.columns) is int and self.columns in (3, 4)):
            raise ValueError(f"columns={self.columns!r} must be 3 or 4")

    @property
    def has_reflectance(self) -> bool:
        return self.columns == 4

    def allocate_tensor(self) -> Array:
        """Return the float32 input tensor of an empty scan, shape (rows, columns)."""
        return np.zeros((self.rows, self.columns), np.float32)

    def compute_output_centres(self) -> Array:
        """Return shape (0, 2), since such a graph has no output cells."""
        return np.empty((0, 2))

    def count_dropped_points(self, points: Array) -> int:
        """Count the `points` (N, 3) in range that exceed `rows` and so are not encoded."""
        return max(len(self._find_in_range(points)) - self.rows, 0)

    def rasterize_points(
        self, points: Array, out: Array | None = None, reflectance: Array | None = None
    ) -> Array:
        """Encode as `Grid.rasterize_points` does, subsampling uniformly to at most `rows`."""
        indices = self._find_in_range(points)
        if len(indices) > self.rows:  # every nth point could drop whole beams of an organised cloud
            order = np.argpartition(np.arange(len(indices)) * _GOLDEN_RATIO % 1, self.rows)
            indices = indices[np.sort(order[: self.rows])]
        out = self.allocate_tensor() if out is None else out
        out.fill(0)
        out[: len(indices), :3] = points[indices] + np.array([0, 0, self.ground_z], np.float32)
        if reflectance is not None:
            out[: len(indices), 3] = reflectance[indices]
        return out

    def _find_in_range(self, points: Array) -> Array:
        low, high = np.transpose([self.x, self.y, self.z])[..., None]
        coordinates = np.ascontiguousarray(points.T)  # reducing along rows of 3 is slow
        return np.flatnonzero(np.all((coordinates >= low) & (coordinates < high), axis=0))
