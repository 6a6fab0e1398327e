"""Torch rasterization of a scan or a batch of crops, tested for equality with `Grid`'s in NumPy.

No shape depends on the data and nothing synchronises the device, so a CUDA graph can capture it.
"""

import torch
from torch import Tensor

from calib_perception.lidar.preprocessing import (
    FEATURE_SCALE,
    MIN_SLICE_VALUE,
    SLICE_COUNTS,
    ZERO_POINT,
    Grid,
)

_FIXED_POINT_SCALE = 2**24  # a GPU adds in any order, so only integer sums are deterministic


def rasterize_points(
    grid: Grid, points: Tensor, batch_indices: Tensor, sensors_xy: Tensor
) -> Tensor:
    """Rasterize points (N, 4) into uint8 grids (B, X, Y, C), by `batch_indices` (N,); -1 omits one.

    `sensors_xy` (B, 2) is each lidar's position in the grid's frame, in metres.
    """
    row_count, column_count, channel_count = grid.shape
    u = (points[:, 0] - grid.x[0]) * (1 / grid.cell_size)
    v = (points[:, 1] - grid.y[0]) * (1 / grid.cell_size)
    w = (points[:, 2] - grid.z[0]) * (1 / (grid.z[1] - grid.z[0]))
    is_inside = (u >= 0) & (u < row_count) & (v >= 0) & (v < column_count) & (w >= 0) & (w < 1)
    is_inside &= batch_indices >= 0
    u, v, w, batch = (torch.where(is_inside, values, 0) for values in (u, v, w, batch_indices))
    point_indices = torch.arange(len(points), device=points.device)
    cell_count = len(sensors_xy) * row_count * column_count
    cells = (batch * row_count + u.long()) * column_count + v.long()
    # Each omitted point gets a separate padding cell, which avoids contention on atomics.
    cells = torch.where(is_inside, cells, cell_count + point_indices)
    # A cell's features are accumulated in the slot of its first point.
    first_points = cells.new_full((cell_count + len(points),), len(points))
    slots = first_points.scatter_reduce_(0, cells, point_indices, "amin")[cells]
    counts = torch.zeros_like(slots).index_add_(0, slots, torch.ones_like(slots)).clamp(min=1)

    def average_by_cell(values: Tensor) -> Tensor:
        sums = torch.zeros_like(slots).index_add_(0, slots, (values * _FIXED_POINT_SCALE).long())
        return sums / (counts * _FIXED_POINT_SCALE)

    level, slices = (
        w * SLICE_COUNTS[grid.encoding],
        w.new_zeros(len(points), SLICE_COUNTS[grid.encoding]),
    )
    min_value = MIN_SLICE_VALUE if grid.encoding == "heights" else 1.0
    slice_values = min_value + (1 - min_value) * level.frac()
    slices.view(-1).scatter_reduce_(0, slots * slices.shape[1] + level.long(), slice_values, "amax")
    if grid.has_reflectance:
        channels = [average_by_cell(points[:, 3])]
    else:
        mean_u, mean_v = average_by_cell(u.frac()), average_by_cell(v.frac())
        sensor_x, sensor_y = sensors_xy[batch].unbind(dim=1)
        x = (u.floor() + mean_u) * grid.cell_size + grid.x[0] - sensor_x
        y = (v.floor() + mean_v) * grid.cell_size + grid.y[0] - sensor_y
        twice_distance = 2 * x.hypot(y) + 1e-9
        top = torch.zeros_like(w).scatter_reduce_(0, slots, w, "amax")
        channels = [(counts.log1p() / 4).clamp(max=1), 2 * mean_u - 1, 2 * mean_v - 1, 2 * top - 1]
        channels += [x / twice_distance, y / twice_distance]

    features = torch.cat([slices, torch.stack(channels, dim=1)], dim=1)
    images = points.new_full((len(first_points), channel_count), ZERO_POINT, dtype=torch.uint8)
    images.index_copy_(
        0, cells, (features * FEATURE_SCALE + (ZERO_POINT + 0.5)).to(torch.uint8)[slots]
    )
    return images[:cell_count].view(len(sensors_xy), *grid.shape)


def rasterize_scan(
    grid: Grid, name: str, raw: dict[str, Tensor], inputs: dict[str, Tensor]
) -> None:
    """Rasterize the first `raw["count"]` rows of `raw["points"]` (N, 4) into `inputs[name]`."""
    points = raw["points"]
    batch = torch.where(torch.arange(len(points), device=points.device) < raw["count"], 0, -1)
    inputs[name].copy_(
        rasterize_points(grid, points, batch, points.new_zeros(1, 2)).view_as(inputs[name])
    )
