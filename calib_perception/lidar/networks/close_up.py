"""The shipped two-stage network: BEV proposals, then refinement on a patch around each proposal.

A patch is rotated and mirrored into its proposal's frame, so the refinement stage need not learn
every shape at every heading. Only small offsets are held as floats: BF16 cannot index a full grid.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_perception.lidar.layouts import close_up as layout
from calib_perception.lidar.networks.birds_eye import PRIOR_LOGIT, Backbone, build_conv, to_signed
from calib_perception.lidar.preprocessing import (
    DENSITY,
    FEATURE_SCALE,
    OFFSET_X,
    OUTPUT_STRIDE,
    Grid,
)

_SAMPLE_COUNT = 16
_DROPOUT_RATE = 2 / _SAMPLE_COUNT
_MASK_SEED = 0
_RANGE_SCALE_M = 30.0  # normalises the range that the refinement stage receives
_REFINEMENT_WIDTH = 64
_PATCH_SHAPE = 32, 16  # samples along and across the box
_PATCH_CHANNELS = 14
_PATCH_PITCH_CELLS = 0.9  # below 1, so that a rotated lattice skips almost no cell


class CloseUpNetwork(Backbone):
    """A proposal stage, and a refinement stage that outputs Monte Carlo dropout samples."""

    masks: Tensor
    corner: Tensor

    def __init__(self, class_count: int, grid: Grid, candidate_count: int, width: int) -> None:
        super().__init__(class_count, width)
        self.class_count, self.grid, self.candidate_count = class_count, grid, candidate_count
        fine_width, coarse_width = _REFINEMENT_WIDTH * 3 // 4, _REFINEMENT_WIDTH * 3 // 2
        hidden_width = _REFINEMENT_WIDTH * 4
        self.proposal_head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4))
        self.patches = PatchSampler()
        self.close_up = nn.Sequential(
            build_conv(_PATCH_CHANNELS, fine_width, stride=2, kernel=2),
            build_conv(fine_width, _REFINEMENT_WIDTH, stride=2),
            build_conv(_REFINEMENT_WIDTH, _REFINEMENT_WIDTH),
            build_conv(_REFINEMENT_WIDTH, coarse_width, stride=2),
            nn.Flatten(),
        )
        patch_feature_count = coarse_width * (_PATCH_SHAPE[0] // 8) * (_PATCH_SHAPE[1] // 8)
        self.summary = nn.Linear(patch_feature_count + width + 3, hidden_width)
        self.hidden = nn.Linear(hidden_width, hidden_width)
        self.class_head = nn.Linear(hidden_width, class_count)
        self.box_head = nn.Linear(hidden_width, layout.COLUMN_COUNT)
        nn.init.constant_(self.class_head.bias, PRIOR_LOGIT / 2)
        nn.init.zeros_(self.box_head.weight)
        self.register_buffer("masks", _build_dropout_masks(hidden_width), persistent=False)
        self.register_buffer("corner", torch.tensor([grid.x[0], grid.y[0]]), persistent=False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Compute the outputs of `layouts.close_up` for one uint8 grid (1, X, Y, C)."""
        grids, column_count = (
            to_signed(image, self.score_head.weight),
            self.grid.shape[1] // OUTPUT_STRIDE,
        )
        features, logits = self.compute_proposals(grids)
        cells = rank_cells(logits).flatten().topk(self.candidate_count).indices.int()
        features = features.flatten(2).index_select(2, cells).transpose(1, 2)
        rows = cells // column_count
        indices = torch.stack([rows, cells - rows * column_count], dim=-1)[None]
        rays = (indices.to(features.dtype) + 0.5) * (
            OUTPUT_STRIDE * self.grid.cell_size
        ) + self.corner
        proposals = self.proposal_head(features)
        frames, embeddings = self.embed_proposals(grids, indices, rays, features, proposals)
        logits, boxes = self.predict_boxes(embeddings, self.masks)
        return cells, frames[0], logits, boxes

    def embed_proposals(
        self, grids: Tensor, indices: Tensor, rays: Tensor, features: Tensor, proposals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute local frames (B, K, 6) and embeddings (B, K, H) of proposals (B, K, 4).

        `indices` (B, K, 2) are output cells, and `rays` lead to them from the sensor, in metres.
        """
        offsets = proposals[..., :2]
        along, across = compute_box_axes(proposals[..., 2:], rays)
        anchors = indices * OUTPUT_STRIDE + OUTPUT_STRIDE // 2
        patches = self.patches(grids, anchors, offsets / self.grid.cell_size, along, across)
        rays = rays / _RANGE_SCALE_M  # in metres, the square could overflow FP16
        distance = (rays * rays).sum(-1, keepdim=True).sqrt() + 1 / _RANGE_SCALE_M
        aspect = [(axis * rays).sum(-1, keepdim=True) / distance for axis in (along, across)]
        patch_features = self.close_up(patches).reshape(*indices.shape[:2], -1)
        embeddings = self.summary(torch.cat([patch_features, features, *aspect, distance], dim=-1))
        return torch.cat([offsets, along, across], dim=-1), embeddings.relu()

    def predict_boxes(self, inputs: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Predict logits and boxes from embeddings, per mask pair or once with random dropout."""

        def apply_dropout(values: Tensor, layer: int) -> Tensor:
            if masks is None:
                return functional.dropout(values, _DROPOUT_RATE)
            return values * masks[layer]

        hidden = apply_dropout(self.hidden(apply_dropout(inputs, 0)).relu(), 1)
        return self.class_head(hidden), self.box_head(hidden)


def rank_cells(logits: Tensor) -> Tensor:
    """Compute priorities (B, cells) that favour local maxima, so a crowded scene fits the top K."""
    max_logits = logits.amax(dim=1, keepdim=True)
    return (2 * max_logits - functional.max_pool2d(max_logits, 3, 1, 1)).flatten(1)


def _build_dropout_masks(unit_count: int) -> Tensor:
    """Build masks (2, samples, 1, units): one fixed subnetwork per sample, for all objects.

    Every unit is dropped equally often, so the mean over samples has almost no sampling noise.
    """
    # RandomState's stream is frozen across NumPy releases.
    ranks = np.random.RandomState(_MASK_SEED).rand(2, _SAMPLE_COUNT, 1, unit_count).argsort(axis=1)
    return torch.from_numpy(ranks >= _SAMPLE_COUNT * _DROPOUT_RATE) / (1 - _DROPOUT_RATE)


def compute_box_axes(double_yaw: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Compute unit vectors (..., 2) along and across each box, both pointing away from the sensor.

    `double_yaw` (..., 2) is the cosine and sine of twice the yaw, at any scale.
    """
    cos, sin = double_yaw[..., :1], double_yaw[..., 1:]
    major = (cos * cos + sin * sin + 1e-4).sqrt() + cos.abs()
    along = torch.where(cos >= 0, torch.cat([major, sin], -1), torch.cat([sin, major], -1))
    along = along / (major * major + sin * sin).sqrt()
    across = torch.cat([-along[..., 1:], along[..., :1]], -1)
    return _orient_outward(along, rays), _orient_outward(across, rays)


def _orient_outward(directions: Tensor, rays: Tensor) -> Tensor:
    return torch.where((directions * rays).sum(-1, keepdim=True) < 0, -directions, directions)


class PatchSampler(nn.Module):
    """Rotated RoI pooling: nearest-neighbour samples of the input grid in each proposal's frame."""

    steps_along: Tensor
    steps_across: Tensor

    def __init__(self) -> None:
        super().__init__()
        along, across = (_PATCH_PITCH_CELLS * (torch.arange(n) - (n - 1) / 2) for n in _PATCH_SHAPE)
        self.register_buffer("steps_along", along[:, None], persistent=False)
        self.register_buffer("steps_across", across[None], persistent=False)

    def forward(
        self, grids: Tensor, anchors: Tensor, offsets: Tensor, along: Tensor, across: Tensor
    ) -> Tensor:
        """Sample patches (B * K, 14, 32, 16) at `anchors` (B, K, 2) plus `offsets`, in cells."""
        batch_size, row_count, column_count, channel_count = grids.shape
        (along_x, along_y), (across_x, across_y) = _split_xy(along), _split_xy(across)
        (anchor_x, anchor_y), (start_x, start_y) = _split_xy(anchors), _split_xy(offsets)
        rows, residual_x = self._locate_cells(anchor_x, start_x, along_x, across_x, row_count)
        columns, residual_y = self._locate_cells(anchor_y, start_y, along_y, across_y, column_count)
        grid_indices = torch.arange(batch_size, dtype=torch.int32, device=grids.device)
        grid_starts = grid_indices * (row_count * column_count)
        indices = (rows * column_count + columns).reshape(batch_size, -1) + grid_starts[:, None]
        cells = _GatherRows.apply(grids.reshape(-1, channel_count), indices.reshape(-1, 1).long())
        cells = cells.reshape(-1, *_PATCH_SHAPE, channel_count).permute(0, 3, 1, 2)

        slices_and_count, offset_x, offset_y, top, _ = cells.split([OFFSET_X, 1, 1, 1, 2], dim=1)
        occupancy = slices_and_count[:, DENSITY:].clamp(max=1)
        x, y = (offset_x + residual_x) * occupancy, (offset_y + residual_y) * occupancy
        offset_along = (x * along_x + y * along_y).to(top.dtype)
        offset_across = (x * across_x + y * across_y).to(top.dtype)
        patches = torch.cat([slices_and_count, top, offset_along, offset_across], dim=1)
        return patches.contiguous(memory_format=torch.channels_last)

    def _locate_cells(
        self, anchor: Tensor, start: Tensor, along: Tensor, across: Tensor, size: int
    ) -> tuple[Tensor, Tensor]:
        """Return, on one axis, each sample's cell and the offset of that cell's centre from it."""
        position = (start + along * self.steps_along) + across * self.steps_across
        cell = position.floor()
        return (anchor + cell.int()).clamp(0, size - 1), (cell - position + 0.5) * (
            2 * FEATURE_SCALE
        )


class _GatherRows(torch.autograd.Function):
    """Row selection by indices (N, 1), exported as GatherND: OpenVINO's Gather is far slower."""

    @staticmethod
    def forward(context: Any, table: Tensor, indices: Tensor) -> Tensor:
        return table.index_select(0, indices[:, 0])

    @staticmethod
    def symbolic(graph: Any, table: Any, indices: Any) -> Any:
        return graph.op("GatherND", table, indices)


def _split_xy(vectors: Tensor) -> tuple[Tensor, ...]:
    return vectors.reshape(-1, 2, 1, 1).split(1, dim=1)
