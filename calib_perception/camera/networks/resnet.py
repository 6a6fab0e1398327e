"""ResNet-50 (He et al. 2015, arXiv 1512.03385) for inference, with its batch norms folded."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))
"""Width, block count and stride."""
_EXPANSION = 4
_BATCH_NORM_EPS = 1e-5


class ResNet50(nn.Module):
    """The backbone, with torchvision's parameter names and without the classifier."""

    channels = _EXPANSION * _STAGES[-1][0]

    def __init__(self) -> None:
        super().__init__()
        self.conv1, in_channels = nn.Conv2d(3, 64, 7, 2, 3), 64
        for number, (width, block_count, stride) in enumerate(_STAGES, start=1):
            blocks = [_ResNetBlock(in_channels, width, stride)]
            in_channels = _EXPANSION * width
            blocks += [_ResNetBlock(in_channels, width, 1) for _ in range(block_count - 1)]
            self.add_module(f"layer{number}", nn.Sequential(*blocks))

    def forward(self, images: Tensor) -> Tensor:
        """Map normalized images (B, 3, H, W) to features (B, channels, H / 32, W / 32)."""
        stem, *stages = self.children()
        features = torch.max_pool2d(stem(images).relu(), 3, 2, 1)
        for stage in stages:
            features = stage(features)
        return features


class _ResNetBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        out_channels = _EXPANSION * width
        self.conv1 = nn.Conv2d(in_channels, width, 1)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1)
        self.conv3 = nn.Conv2d(width, out_channels, 1)
        projection = nn.Conv2d(in_channels, out_channels, 1, stride)
        self.downsample = nn.Sequential(*([projection] if in_channels != out_channels else []))

    def forward(self, features: Tensor) -> Tensor:
        residual = self.conv3(self.conv2(self.conv1(features).relu()).relu())
        return (residual + self.downsample(features)).relu()


def fold_batch_norms(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fold each batch norm of a torchvision-style state dict into the preceding convolution."""
    folded = {}
    for name in (key.removesuffix(".weight") for key, value in weights.items() if value.ndim == 4):
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain = weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + _BATCH_NORM_EPS).sqrt()
        folded[f"{name}.weight"] = weights[f"{name}.weight"] * gain[:, None, None, None]
        folded[f"{name}.bias"] = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
    return folded
