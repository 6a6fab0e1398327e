"""The DETR model: its input canvas, its directory, and its export from the published weights."""

import hashlib
import logging
import os
import shutil
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from calib_perception.errors import InputError, RuntimeFailure
from calib_perception.runtime.graphs import set_input_shapes
from calib_perception.runtime.model import (
    MANIFEST_FORMAT,
    MANIFEST_NAME,
    MANIFEST_VERSION,
    ModelDirectory,
)
from calib_perception.runtime.quantization import measure_activation_ranges
from calib_perception.settings.groups import CameraSettings
from calib_perception.utils.arrays import Array
from calib_perception.utils.files import (
    read_versioned_json,
    translate_field_errors,
    write_atomically,
    write_json,
)
from calib_perception.utils.resources import SHIPPED_CAMERA_CALIBRATION

EMBED_DIM = 256
_BACKBONE_STRIDE = 32
_ASPECT_RATIOS = np.array([1, 4 / 3, 16 / 9, 7 / 3, 13 / 4, 5])


@dataclass(frozen=True)
class Canvas:
    """The network's input size in pixels. There are few, so that runtimes can use static shapes."""

    rows: int
    columns: int

    @classmethod
    def from_image_size(cls, width: int, height: int, pixel_count: int) -> "Canvas":
        """Return the canvas of about `pixel_count` pixels with the nearest aspect ratio."""
        log_errors = np.abs(np.log(_ASPECT_RATIOS) - abs(np.log(width / height)))
        aspect_ratio = _ASPECT_RATIOS[log_errors.argmin()]
        short_cells = round(np.sqrt(pixel_count / aspect_ratio) / _BACKBONE_STRIDE)
        sides = _BACKBONE_STRIDE * short_cells, _BACKBONE_STRIDE * round(short_cells * aspect_ratio)
        return cls(*(sides if width >= height else sides[::-1]))

    def resize_image(self, image: Image.Image) -> Array:
        """Stretch `image` to shape (1, rows, columns, 3). DETR would not fully ignore padding."""
        size = self.columns, self.rows
        return np.array(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2))[None]

    def compute_position_embedding(self) -> Array:
        """Return DETR's sinusoidal position embedding, shape (cells, EMBED_DIM)."""
        counts = np.array([self.rows, self.columns]) // _BACKBONE_STRIDE
        angles = 2 * np.pi * (np.indices(counts).reshape(2, -1).T + 1) / counts
        phases = angles[..., None] / 10_000 ** np.linspace(0, 1, EMBED_DIM // 4, endpoint=False)
        embedding = np.stack([np.sin(phases), np.cos(phases)], axis=3)
        return embedding.reshape(-1, EMBED_DIM).astype(np.float32)


log = logging.getLogger(__name__)

INPUT_NAMES, OUTPUT_NAMES = ("pixels", "places"), ("logits", "boxes")
REPOSITORY = "facebook/detr-resnet-50"
REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
"""A commit hash, for which the client returns a cached file with no network request."""
CACHE_DIRECTORY_NAME = "detr-resnet-50_1"
"""Increment the suffix whenever the export changes."""
_WEIGHTS_SHA256 = "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"
_MANIFEST_KIND = "camera_detr"
_MAX_TIMEOUT_S = 300
_EXPORT_REMEDY = "run `export detr` on another machine and set the parameter model to its output"


@dataclass(frozen=True)
class DetrManifest:
    """The fields of a DETR model's manifest.json."""

    pixels: int = 480_000
    """The approximate pixel count of the canvas, whatever the image's size."""
    int8_ranges: dict[str, float] = field(default_factory=dict)
    provenance: str = f"{REPOSITORY} (Carion et al.), trained on COCO 2017."
    licence: str = "Apache-2.0"

    def __post_init__(self) -> None:
        if type(self.pixels) is not int or not 10_000 <= self.pixels <= 4_000_000:
            raise ValueError(f"pixels={self.pixels!r} must be an integer from 10,000 to 4,000,000")
        for name, limit in self.int8_ranges.items():
            if not 0 < abs(limit) < 1e6:
                raise ValueError(f"int8_ranges[{name!r}]={limit} needs a magnitude in (0, 1e6)")


@dataclass(frozen=True)
class DetrModel(ModelDirectory):
    """A DETR model's directory and its parsed manifest."""

    manifest: DetrManifest

    @cached_property
    def id(self) -> str:
        return self.compute_id([_MANIFEST_KIND, self.manifest.pixels])

    @classmethod
    def load(cls, directory: Path) -> "DetrModel":
        """Read the manifest in `directory`, and check that the graph exists."""
        path = directory / MANIFEST_NAME
        document = read_versioned_json(path, MANIFEST_FORMAT, 1, MANIFEST_VERSION)
        with translate_field_errors(path):
            if (kind := document.pop("kind")) != _MANIFEST_KIND:
                raise InputError(f"{path} is a {kind} model, not {_MANIFEST_KIND}")
            del document["format"], document["version"]
            model = cls(directory, DetrManifest(**document))
        model.require_graph()
        return model


def load_detr_model(settings: CameraSettings) -> DetrModel:
    """Load `settings.model` or else the default, which is downloaded and exported on first use."""
    if settings.model:
        return DetrModel.load(Path(settings.model).expanduser())
    directory = Path(settings.model_cache).expanduser() / CACHE_DIRECTORY_NAME
    if not directory.exists():
        log.info("preparing %s in %s, which happens once", REPOSITORY, directory)
        try:
            with write_atomically(directory) as temporary_directory:
                export_detr(temporary_directory)
        except (InputError, OSError):
            if not directory.exists():  # otherwise another camera's node won the race
                raise
    return DetrModel.load(directory)


def configure_hub_client() -> None:
    """Disable telemetry, and bound the timeouts that the environment sets.

    A very large timeout overflows in the HTTP client's connect. The `etag_timeout` argument
    cannot bound it, because `HF_HUB_ETAG_TIMEOUT` takes precedence over the argument.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_S))


def download_weights() -> Path:
    """Return the checkpoint's path in the Hub's cache, downloading it if it is not there."""
    configure_hub_client()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
    except Exception as error:  # the exception types vary between releases of its HTTP client
        message = f"cannot download {REPOSITORY}: {error}. Without a network, {_EXPORT_REMEDY}"
        raise RuntimeFailure(message) from None


def export_detr(directory: Path) -> DetrModel:
    """Export the published DETR to a new `directory`, which loads without torch or a network."""
    if not find_spec("torch"):
        remedy = f"Install this package's extra `camera`, or {_EXPORT_REMEDY}"
        raise RuntimeFailure(f"exporting {REPOSITORY} needs torch. {remedy}")
    weights_path = download_weights()
    if hashlib.sha256(weights_path.read_bytes()).hexdigest() != _WEIGHTS_SHA256:
        raise RuntimeFailure(f"{weights_path} fails the shipped calibration map's SHA-256 check")
    model = export_checkpoint(weights_path, directory)
    shutil.copyfile(SHIPPED_CAMERA_CALIBRATION, model.default_map_path)
    return model


def export_checkpoint(weights_path: Path, directory: Path) -> DetrModel:
    """Create a model directory, with no calibration map, from weights in the published layout."""
    from calib_perception.camera.networks.detr import load_detr_module
    from calib_perception.runtime.onnx_export import export_onnx

    files = ModelDirectory(directory)
    directory.mkdir(parents=True)
    shutil.copyfile(weights_path, files.weights_path)

    log.info("exporting the graph")
    canvas = Canvas.from_image_size(4, 3, DetrManifest.pixels)
    examples = [generate_inputs(canvas, seed) for seed in range(3)]
    dynamic_axes = {"pixels": {1: "rows", 2: "columns"}, "places": {0: "cells"}}
    graph = export_onnx(
        load_detr_module(files.weights_path), examples[0], OUTPUT_NAMES, dynamic_axes
    )
    files.graph_path.write_bytes(graph)

    log.info("measuring activation ranges for INT8")
    ranges = measure_activation_ranges(set_input_shapes(graph, examples[0]), examples)
    manifest = DetrManifest(int8_ranges=ranges)
    header = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, "kind": _MANIFEST_KIND}
    write_json(directory / MANIFEST_NAME, header | asdict(manifest))
    return DetrModel(directory, manifest)


def generate_inputs(canvas: Canvas, seed: int) -> dict[str, Array]:
    """Return the graph's inputs for a synthetic image."""
    image = render_dead_leaves(canvas.columns, canvas.rows, seed)
    return dict(
        zip(
            INPUT_NAMES,
            (canvas.resize_image(image), canvas.compute_position_embedding()),
            strict=True,
        )
    )


def render_dead_leaves(width: int, height: int, seed: int) -> Image.Image:
    """Render a "dead leaves" test image: occluding ellipses and rectangles of random sizes."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", (width, height))
    painter = ImageDraw.Draw(image)
    for _ in range(4000):
        centre = rng.random(2) * image.size
        half_size = min(4 / np.sqrt(rng.random()), 150) * np.exp(rng.normal(0, 0.5, 2))
        colour = np.clip(rng.uniform(0, 255) + rng.normal(0, 30, 3), 0, 255).astype(int)
        draw_shape = painter.ellipse if rng.random() < 0.5 else painter.rectangle
        draw_shape([*(centre - half_size), *(centre + half_size)], tuple(colour.tolist()))
    return image.filter(ImageFilter.GaussianBlur(0.5))
