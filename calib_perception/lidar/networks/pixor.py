"""The PIXOR network (Yang et al. 2018, arXiv 1902.06326), with a variance for each target."""

from torch import Tensor, nn

from calib_perception.lidar.layouts.single_stage import PIXOR_TARGET_COUNT
from calib_perception.lidar.networks.birds_eye import (
    PRIOR_LOGIT,
    build_conv,
    flatten_cells,
    to_signed,
)
from calib_perception.lidar.preprocessing import FEATURE_SCALE, Grid

_STEM_WIDTH, _TOP_WIDTH, _HEAD_WIDTH = 32, 196, 96
_STAGE_WIDTHS, _STAGE_DEPTHS = (24, 48, 64, 96), (3, 6, 6, 3)  # each stage halves the resolution


class _PixorBottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            build_conv(in_channels, width, kernel=1),
            build_conv(width, width, stride),
            nn.Conv2d(width, 4 * width, 1, bias=False),
            nn.BatchNorm2d(4 * width),
        )
        nn.init.zeros_(self.residual[-1].get_parameter("weight"))  # initially only the shortcut
        self.shortcut = (
            nn.Conv2d(in_channels, 4 * width, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, features: Tensor) -> Tensor:
        return (self.residual(features) + self.shortcut(features)).relu()


class _TopDownBlock(nn.Module):
    def __init__(self, coarse_channels: int, fine_channels: int, out_channels: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(
            coarse_channels, out_channels, 3, 2, padding=1, output_padding=1
        )
        self.lateral = nn.Conv2d(fine_channels, out_channels, 1)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        # The paper's grid is 175 output cells long, an odd number, so upsampling needs a crop.
        row_count, column_count = fine.shape[2:]
        return self.up(coarse)[..., :row_count, :column_count] + self.lateral(fine)


class PixorNetwork(nn.Module):
    """A residual backbone, top-down merging to stride 4, and dense score and box heads."""

    def __init__(self, class_count: int, grid: Grid, candidate_count: int) -> None:
        super().__init__()
        self.candidate_count, channels = candidate_count, _STEM_WIDTH
        self.stem = nn.Sequential(*(build_conv(n, channels) for n in (grid.shape[2], channels)))
        self.stages = nn.ModuleList()
        for width, depth in zip(_STAGE_WIDTHS, _STAGE_DEPTHS, strict=True):
            blocks = (_PixorBottleneck(4 * width, width, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(_PixorBottleneck(channels, width, 2), *blocks))
            channels = 4 * width
        self.top = nn.Conv2d(channels, _TOP_WIDTH, 1)
        self.to_eighth = _TopDownBlock(_TOP_WIDTH, 4 * _STAGE_WIDTHS[2], 128)
        self.to_quarter = _TopDownBlock(128, 4 * _STAGE_WIDTHS[1], _HEAD_WIDTH)
        self.header = nn.Sequential(*(build_conv(_HEAD_WIDTH, _HEAD_WIDTH) for _ in range(4)))
        self.score_head = nn.Conv2d(_HEAD_WIDTH, class_count, 3, padding=1)
        self.box_head = nn.Conv2d(_HEAD_WIDTH, 2 * PIXOR_TARGET_COUNT, 3, padding=1)
        nn.init.constant_(self.score_head.get_parameter("bias"), PRIOR_LOGIT)

    def predict_dense(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Predict logits (B, cells, classes) and boxes (B, cells, 12) for every output cell."""
        levels = [self.stem(to_signed(images, self.top.weight).permute(0, 3, 1, 2) / FEATURE_SCALE)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        stride_8_features = self.to_eighth(self.top(levels[4]), levels[3])
        features = self.header(self.to_quarter(stride_8_features, levels[2]))
        return flatten_cells(self.score_head(features)), flatten_cells(self.box_head(features))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the outputs of `layouts.pixor` for one uint8 grid (1, X, Y, C)."""
        logits, boxes = self.predict_dense(image)
        cells = logits[0].amax(dim=1).topk(self.candidate_count).indices
        return cells.int(), logits[0][cells], boxes[0][cells]
