"""DETR (Carion et al. 2020, arXiv 2005.12872), with Monte Carlo dropout in its last decoder layer.

Parameters are named as in the published checkpoint. No operation reads a tensor's size, so one
exported graph serves every canvas.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from calib_perception.camera.detr_model import EMBED_DIM
from calib_perception.camera.instances import SAMPLE_COUNT
from calib_perception.camera.networks.resnet import ResNet50, fold_batch_norms

_HEAD_COUNT, _FFN_DIM, _LAYER_COUNT, _QUERY_COUNT, _COCO_LOGIT_COUNT = 8, 2048, 6, 100, 92
_HEAD_DIM = EMBED_DIM // _HEAD_COUNT
_DROPOUT_RATE = 0.1  # as in training
_IMAGENET_MEAN, _IMAGENET_STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BACKBONE_PREFIX = "backbone.conv_encoder.model."
_Dropout = Tensor | None  # a dropout mask, or None for no dropout


class Detr(nn.Module):
    """DETR with a ResNet-50 backbone and `sample_count` fixed dropout masks."""

    encoder: Any
    decoder: Any
    bbox_predictor: Any
    mean: Tensor
    gain: Tensor

    def __init__(self, dropout: float, sample_count: int) -> None:
        super().__init__()
        self.backbone = ResNet50()
        self.input_projection = nn.Conv2d(ResNet50.channels, EMBED_DIM, 1)
        self.encoder = _group_layers([_DetrLayer(is_decoder=False) for _ in range(_LAYER_COUNT)])
        self.decoder = _group_layers([_DetrLayer(is_decoder=True) for _ in range(_LAYER_COUNT)])
        self.decoder["layernorm"] = nn.LayerNorm(EMBED_DIM)
        self.query_position_embeddings = nn.Embedding(_QUERY_COUNT, EMBED_DIM)
        self.class_labels_classifier = nn.Linear(EMBED_DIM, _COCO_LOGIT_COUNT)
        widths = EMBED_DIM, EMBED_DIM, 4
        self.bbox_predictor = _group_layers([nn.Linear(EMBED_DIM, width) for width in widths])
        # The masks of the cross-attention output, FFN hidden layer and FFN output are constants,
        # since the exporter removes dropout layers. Buffer names are ONNX tensor names.
        rng = np.random.RandomState(0)  # the only stream that is stable across NumPy versions
        for name, width in ("attended", EMBED_DIM), ("hidden", _FFN_DIM), ("fed", EMBED_DIM):
            mask = (rng.random_sample((sample_count, 1, width)) >= dropout) / (1 - dropout)
            self.register_buffer(name, torch.tensor(mask, dtype=torch.float32), persistent=False)
        mean, stddev = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STDDEV])[..., None, None]
        self.register_buffer("mean", 255 * mean, persistent=False)
        self.register_buffer("gain", 1 / 255 / stddev, persistent=False)

    def forward(self, pixels: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Take uint8 `pixels` (1, H, W, 3) and the position embedding of their 32-pixel cells.

        Returns logits of classes (samples, queries, 92) and normalized boxes (samples, queries, 4).
        """
        images = (pixels.to(positions.dtype).permute(0, 3, 1, 2) - self.mean) * self.gain
        features = self.input_projection(self.backbone(images))
        memory = features.permute(0, 2, 3, 1).reshape(-1, EMBED_DIM)
        for layer in self.encoder["layers"]:
            memory = layer.feed_forward(layer.attend_to_self(memory, positions))

        query_positions, keys = self.query_position_embeddings.weight, memory + positions
        queries, (*layers, last) = query_positions * 0, self.decoder["layers"]
        for layer in layers:
            queries = layer.attend_to_self(queries, query_positions)
            queries = layer.feed_forward(layer.cross_attend(queries, query_positions, keys, memory))
        queries = last.attend_to_self(queries, query_positions)
        queries = last.cross_attend(queries, query_positions, keys, memory, self.attended)
        queries = self.decoder["layernorm"](last.feed_forward(queries, self.hidden, self.fed))

        first, second, third = self.bbox_predictor["layers"]
        return self.class_labels_classifier(queries), third(second(first(queries).relu()).relu())


def load_detr_module(
    path: Path, dropout: float = _DROPOUT_RATE, sample_count: int = SAMPLE_COUNT
) -> Detr:
    """Load a safetensors checkpoint in the published layout, for inference."""
    network = Detr(dropout, sample_count)
    weights = {name.removeprefix("model."): tensor for name, tensor in load_file(path).items()}
    backbone_names = [name for name in weights if name.startswith(_BACKBONE_PREFIX)]
    backbone = {name.removeprefix(_BACKBONE_PREFIX): weights.pop(name) for name in backbone_names}
    weights |= {f"backbone.{name}": tensor for name, tensor in fold_batch_norms(backbone).items()}
    network.load_state_dict(weights)
    return network.eval()


def resize_to_canvas(raw: dict[str, Tensor], inputs: dict[str, Tensor]) -> None:
    """Fill the graph's `pixels` from the raw `image` (rows, columns, 3), on their device."""
    pixels, image = inputs["pixels"], raw["image"].permute(2, 0, 1)[None].float()
    resized = functional.interpolate(image, pixels.shape[1:3], mode="bilinear", antialias=True)
    pixels.copy_(resized.round().clamp(0, 255).permute(0, 2, 3, 1))


class _DetrLayer(nn.Module):
    def __init__(self, is_decoder: bool) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = _Attention(), nn.LayerNorm(EMBED_DIM)
        if is_decoder:
            self.encoder_attn = _Attention()
            self.encoder_attn_layer_norm = nn.LayerNorm(EMBED_DIM)
        self.fc1, self.fc2 = nn.Linear(EMBED_DIM, _FFN_DIM), nn.Linear(_FFN_DIM, EMBED_DIM)
        self.final_layer_norm = nn.LayerNorm(EMBED_DIM)

    def attend_to_self(self, tokens: Tensor, positions: Tensor) -> Tensor:
        keys = tokens + positions
        return self.self_attn_layer_norm(tokens + self.self_attn(keys, keys, tokens))

    def cross_attend(
        self, tokens: Tensor, positions: Tensor, keys: Tensor, memory: Tensor, mask: _Dropout = None
    ) -> Tensor:
        residual = self.encoder_attn(tokens + positions, keys, memory)
        return self.encoder_attn_layer_norm(tokens + _apply_dropout(residual, mask))

    def feed_forward(
        self, tokens: Tensor, hidden_mask: _Dropout = None, output_mask: _Dropout = None
    ) -> Tensor:
        residual = self.fc2(_apply_dropout(self.fc1(tokens).relu(), hidden_mask))
        return self.final_layer_norm(tokens + _apply_dropout(residual, output_mask))


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        projections = [nn.Linear(EMBED_DIM, EMBED_DIM) for _ in range(4)]
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = projections

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        def split_heads(tokens: Tensor) -> Tensor:
            return tokens.reshape(1, -1, _HEAD_COUNT, _HEAD_DIM).transpose(1, 2)

        queries = split_heads(self.q_proj(queries) * _HEAD_DIM**-0.5)
        weights = (queries @ split_heads(self.k_proj(keys)).transpose(2, 3)).softmax(-1)
        context = weights @ split_heads(self.v_proj(values))
        return self.out_proj(context.transpose(1, 2).reshape(-1, EMBED_DIM))


def _group_layers(layers: list[nn.Module]) -> nn.ModuleDict:
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


def _apply_dropout(values: Tensor, mask: _Dropout) -> Tensor:
    return values if mask is None else values * mask
