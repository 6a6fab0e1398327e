"""The convolutional BEV backbone, the single-stage network, and layers that all networks use."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_perception.lidar import preprocessing
from calib_perception.lidar.layouts.single_stage import BIRDS_EYE_COLUMN_COUNT

PRIOR_LOGIT = -4.0  # initial bias of a score head: nearly every cell is background


def build_conv(
    in_channels: int, out_channels: int, stride: int = 1, kernel: int = 3
) -> nn.Sequential:
    """Build a block of convolution, batch normalisation and ReLU."""
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def to_signed(images: Tensor, like: Tensor) -> Tensor:
    """Convert uint8 grids (B, X, Y, C) to zero-centred floats of the autocast or `like`'s dtype."""
    device = images.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype
    return images.to(dtype).sub_(preprocessing.ZERO_POINT)


def flatten_cells(feature_maps: Tensor) -> Tensor:
    """Reshape (B, C, X, Y) to (B, X * Y, C)."""
    return feature_maps.permute(0, 2, 3, 1).flatten(1, 2)


class Backbone(nn.Module):
    """A two-scale feature pyramid with class logits for every output cell."""

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        fine_width, coarse_width = width // 2, width * 3 // 2
        self.detail = nn.Sequential(
            build_conv(preprocessing.BEARING_Y + 1, fine_width, stride=2),
            build_conv(fine_width, width, stride=2),
            build_conv(width, width),
        )
        self.context = nn.Sequential(
            build_conv(width, coarse_width, stride=2),
            build_conv(coarse_width, coarse_width),
            build_conv(coarse_width, coarse_width),
            build_conv(coarse_width, width, kernel=1),
        )
        self.merge = build_conv(width, width)
        self.score_head = nn.Linear(width, class_count)
        nn.init.constant_(self.score_head.bias, PRIOR_LOGIT)

    def compute_proposals(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        """Compute features (B, width, X, Y) and logits (B, classes, X, Y) from signed grids."""
        # A permutation directly before a convolution lets runtimes avoid copying the data.
        detail = self.detail(grids.permute(0, 3, 1, 2))
        context = functional.interpolate(self.context(detail), scale_factor=2.0)
        features, head = self.merge(detail + context), self.score_head
        return features, functional.conv2d(features, head.weight[..., None, None], head.bias)


class BirdsEyeNetwork(Backbone):
    """The single-stage network of version 1 model directories."""

    def __init__(self, class_count: int, candidate_count: int) -> None:
        super().__init__(class_count, width=64)
        self.candidate_count = candidate_count
        self.box_head = nn.Sequential(
            nn.Linear(64, 192),
            nn.ReLU(),
            nn.Linear(192, 192),
            nn.ReLU(),
            nn.Linear(192, BIRDS_EYE_COLUMN_COUNT),
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the outputs of `layouts.birds_eye` for one uint8 grid (1, X, Y, C)."""
        outputs = self.compute_proposals(to_signed(image, self.score_head.weight))
        features, logits = (flatten_cells(output)[0] for output in outputs)
        cells = logits.amax(dim=1).topk(self.candidate_count).indices
        return cells.int(), logits[cells], self.box_head(features[cells])
