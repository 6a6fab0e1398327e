"""Square BEV crops, augmented and rasterized on the training device, and target assignment."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from calib_perception.lidar.networks.rasterization import rasterize_points
from calib_perception.lidar.preprocessing import Grid
from calib_perception.training.scenes import IGNORED, MASK_CELLS, MASK_RANGE_M

BACKGROUND = -2  # the class index of a negative sample
_MAX_BOXES_PER_CROP = 48


class PackedScenes(NamedTuple):
    """Scenes stacked along a batch axis, padded with out-of-range points and boxes."""

    points: Tensor  # (B, 4, N)
    boxes: Tensor
    labels: Tensor
    label_mask: Tensor
    crop_centres: Tensor  # (B, F, 2) candidates


@dataclass(frozen=True, eq=False)
class CropBatch:
    """Network inputs and labels. Positions are in metres from the centre of each crop."""

    images: Tensor  # (B, X, Y, C) uint8
    cell_centres: Tensor  # (cells, 2) of the output cells
    label_mask: Tensor  # (B, cells): whether an object there would be labelled
    boxes: Tensor  # (B, M, 7)
    labels: Tensor  # (B, M)
    sensors_xy: Tensor  # (B, 2)

    def assign_targets(
        self, positions: Tensor, label_mask: Tensor, min_half_size: float, max_distance: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Assign positions (B, P, 2) to boxes within `max_distance`: 0 at the centre, 1 at an edge.

        Returns class indices (or IGNORED or BACKGROUND), relative boxes (B, P, 7) and distances.
        """
        boxes = self.boxes[:, None]
        x, y = positions[..., None, 0] - boxes[..., 0], positions[..., None, 1] - boxes[..., 1]
        cos, sin = boxes[..., 6].cos(), boxes[..., 6].sin()
        half_length, half_width = (boxes[..., 3:5] / 2).clamp(min=min_half_size).unbind(dim=-1)
        along, across = (x * cos + y * sin) / half_length, (y * cos - x * sin) / half_width
        distances, nearest = torch.maximum(along.abs(), across.abs()).min(dim=-1)
        boxes = self.boxes.gather(1, nearest[..., None].expand(-1, -1, 7))
        unassigned = torch.where(label_mask, BACKGROUND, IGNORED)
        labels = torch.where(distances <= max_distance, self.labels.gather(1, nearest), unassigned)
        return labels, torch.cat([boxes[..., :2] - positions, boxes[..., 2:]], dim=-1), distances


def sample_crops(scenes: PackedScenes, grid: Grid, cell_centres: Tensor) -> CropBatch:
    """Sample one crop per scene, with random rotation, flip, scale, tilt, z shift and dropout."""
    batch_size, device, half_size = len(scenes.points), scenes.points.device, grid.x[1]

    def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(batch_size, *shape, device=device).uniform_(low, high)

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(batch_size, *shape, device=device)

    batch = torch.arange(batch_size, device=device)[:, None]
    choices = torch.randint(scenes.crop_centres.shape[1], (batch_size,), device=device)
    jitter = sample_uniform(-0.55 * half_size, 0.55 * half_size, 2)
    origin = scenes.crop_centres[batch[:, 0], choices] + jitter
    yaw, mirror = sample_uniform(-torch.pi, torch.pi), sample_normal().sign()
    scale = sample_uniform(0.97, 1.03)
    cos, sin = scale * yaw.cos(), scale * yaw.sin()
    warp = torch.stack([cos, -sin * mirror, sin, cos * mirror], dim=1).view(-1, 2, 2)
    # Roads are not planar, and the error of the fitted ground plane grows with range.
    slope = 0.012 * sample_normal(2)
    z_shift = (0.06 + 0.006 * origin.norm(dim=1)) * sample_normal()

    def to_crop_frame(x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y = x - origin[:, :1], y - origin[:, 1:]
        z = z_shift[:, None].addcmul(z, scale[:, None])
        z.addcmul_(x, slope[:, :1]).addcmul_(y, slope[:, 1:])
        u, v = ((x * warp[:, row, :1]).addcmul_(y, warp[:, row, 1:]) for row in (0, 1))
        return u, v, z

    x, y, z = to_crop_frame(*scenes.points[:, :3].unbind(dim=1))
    is_kept = torch.rand(x.shape[1], device=device) > sample_uniform(-0.4, 0.3, 1)
    indices = (is_kept & (x.abs() < half_size) & (y.abs() < half_size)).flatten().nonzero()[:, 0]
    fields = [field.flatten().index_select(0, indices) for field in (x, y, z, scenes.points[:, 3])]

    proximity = -(scenes.boxes[..., :2] - origin[:, None]).norm(dim=-1)
    nearest = proximity.topk(min(_MAX_BOXES_PER_CROP, proximity.shape[1])).indices
    boxes = scenes.boxes[batch, nearest]
    box_yaws = (mirror[:, None] * boxes[..., 6] + yaw[:, None])[..., None]
    box_centres = torch.stack(to_crop_frame(*boxes[..., :3].unbind(dim=-1)), dim=-1)
    boxes = torch.cat([box_centres, boxes[..., 3:6] * scale[:, None, None], box_yaws], dim=-1)
    # A box that the crop truncates would train the network to detect objects in empty cells.
    is_truncated = boxes[..., :2].abs().amax(dim=-1) > half_size - 1
    labels = torch.where(is_truncated, IGNORED, scenes.labels[batch, nearest])

    unwarped = (cell_centres[..., None] * warp[:, None]).sum(dim=2) / scale[:, None, None] ** 2
    mask_cells = (unwarped + origin[:, None] + MASK_RANGE_M) * (MASK_CELLS / (2 * MASK_RANGE_M))
    rows, columns = mask_cells.long().clamp(0, MASK_CELLS - 1).unbind(dim=-1)
    label_mask = scenes.label_mask[batch, rows, columns]
    # The origin of a cloud in the ego vehicle's frame is offset from the lidar.
    sensor_offsets = sample_uniform(-1, 1.5, 1).clamp(min=0) * sample_normal(2)
    sensors_xy = -(warp * origin[:, None]).sum(dim=-1) + sensor_offsets
    images = rasterize_points(grid, torch.stack(fields).T, indices // x.shape[1], sensors_xy)
    return CropBatch(images, cell_centres, label_mask, boxes, labels, sensors_xy)
