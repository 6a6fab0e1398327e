"""Lidar models: the supported output layouts, the manifest and the model directory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from calib_perception.errors import InputError
from calib_perception.lidar.layouts.boxes import decode_boxes
from calib_perception.lidar.layouts.close_up import decode_close_up
from calib_perception.lidar.layouts.single_stage import decode_birds_eye, decode_pixor
from calib_perception.lidar.postprocessing import Candidates
from calib_perception.lidar.preprocessing import OUTPUT_STRIDE, Grid, PointList
from calib_perception.runtime.model import (
    MANIFEST_FORMAT,
    MANIFEST_NAME,
    MANIFEST_VERSION,
    ModelDirectory,
)
from calib_perception.utils.arrays import Array
from calib_perception.utils.files import read_versioned_json, translate_field_errors, write_json

INPUT_ROLE = "input"
CLOSE_UP, PIXOR, BIRDS_EYE, BOXES = "close_up", "pixor", "birds_eye", "boxes"


@dataclass(frozen=True)
class OutputLayout:
    """The roles of a graph's output tensors, and their decoder."""

    outputs: tuple[str, ...]
    decode: Callable[[Mapping[str, Array], Array, float], Candidates]
    """Called as (outputs by role, output cell centres, min_score); returns one box per object."""
    min_score: float
    """The default minimum raw score of a decoded candidate."""
    optional_outputs: tuple[str, ...] = ()


OUTPUT_LAYOUTS = {
    CLOSE_UP: OutputLayout(("cells", "frames", "logits", "boxes"), decode_close_up, 0.04),
    PIXOR: OutputLayout(("cells", "logits", "boxes"), decode_pixor, 0.1),
    BIRDS_EYE: OutputLayout(("cells", "logits", "boxes"), decode_birds_eye, 0.2),
    BOXES: OutputLayout(
        ("boxes", "scores"), decode_boxes, 0.01, ("covariances", "flip_probabilities")
    ),
}


_MAX_CLASS_COUNT = 100
_KIND_PREFIX = "lidar_"
_BLOCK_CELLS = 2 * OUTPUT_STRIDE
"""The backbone's total stride, of which each side of the grid must be a multiple."""


@dataclass(frozen=True)
class LidarManifest:
    """A lidar graph's input encoding, output layout and classes, as in manifest.json."""

    kind: str
    """The output layout: a key of `OUTPUT_LAYOUTS`."""
    classes: tuple[str, ...]
    input: Grid | PointList
    provenance: str
    licence: str
    tensors: dict[str, str] = field(default_factory=dict)
    """The graph's tensor name for each role, where the two differ."""
    reduced_precision: bool = False
    """Whether the graph is numerically safe in FP16 and BF16."""
    candidates: int = 0
    """For the built-in networks: the number of top-scoring output cells that they return."""
    width: int = 0
    """For the close-up network: the channel count of its proposal stage."""

    def __post_init__(self) -> None:
        if not 0 < len(set(self.classes) - {""}) == len(self.classes) <= _MAX_CLASS_COUNT:
            raise ValueError(f"classes={self.classes} must be 1 to {_MAX_CLASS_COUNT} unique names")
        if type(self.reduced_precision) is not bool:
            raise ValueError(f"reduced_precision={self.reduced_precision!r} must be true or false")
        for name, value in ("candidates", self.candidates), ("width", self.width):
            if type(value) is not int:
                raise ValueError(f"{name}={value!r} must be an integer")
        roles = (
            INPUT_ROLE,
            *OUTPUT_LAYOUTS[self.kind].outputs,
            *OUTPUT_LAYOUTS[self.kind].optional_outputs,
        )
        if unknown := self.tensors.keys() - set(roles):
            raise ValueError(f"tensors has {', '.join(unknown)}; valid keys: {', '.join(roles)}")
        if self.kind == BOXES:
            return
        if not isinstance(self.input, Grid) or self.input.has_reflectance != (self.kind == PIXOR):
            raise ValueError(f"kind={self.kind} does not support encoding={self.input.encoding}")
        rows, columns, _ = self.input.shape
        if self.kind != PIXOR and (rows % _BLOCK_CELLS or columns % _BLOCK_CELLS):
            raise ValueError(f"x, y span {rows}, {columns} cells, not a multiple of {_BLOCK_CELLS}")
        if not 1 <= self.candidates <= (count := rows * columns // OUTPUT_STRIDE**2):
            raise ValueError(f"candidates={self.candidates} must be 1 to the {count} output cells")

    def get_tensor_name(self, role: str) -> str:
        """Return the graph's name for the tensor with `role`, such as "input" or "boxes"."""
        return self.tensors.get(role, role)

    @property
    def preprocessing(self) -> list[Any]:
        """Everything but the weights that a calibration map depends on; part of the model id."""
        geometry = asdict(self.input)
        if self.kind == BIRDS_EYE:  # format version 1's keys, so that its model ids stay valid
            assert isinstance(self.input, Grid)
            geometry = {"cells": self.input.shape[0], "cell_size": self.input.cell_size}
            geometry["lowest"], geometry["highest"] = self.input.z
        return [_KIND_PREFIX + self.kind, self.classes, geometry]

    def resize_grid(self, max_range: float) -> "LidarManifest":
        """Return a copy with a square grid that extends at least `max_range` m to each side."""
        assert isinstance(self.input, Grid)
        block_count = math.ceil(round(2 * max_range / self.input.cell_size) / _BLOCK_CELLS)
        return replace(self, input=self.input.to_square(block_count * _BLOCK_CELLS))

    def to_document(self) -> dict[str, Any]:
        """Return the content of manifest.json."""
        header = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION}
        return {**header, **asdict(self), "kind": _KIND_PREFIX + self.kind}

    @classmethod
    def load(cls, path: Path) -> "LidarManifest":
        """Read a manifest file of any supported format version."""
        return cls.from_document(
            read_versioned_json(path, MANIFEST_FORMAT, 1, MANIFEST_VERSION), path
        )

    @classmethod
    def from_document(cls, document: dict[str, Any], path: Path) -> "LidarManifest":
        """Parse the content of manifest.json. Errors name `path`."""
        with translate_field_errors(path):
            supported = [_KIND_PREFIX + name for name in OUTPUT_LAYOUTS]
            if (kind := document["kind"]) not in supported:
                raise InputError(f"{path} is a {kind} model, not {' or '.join(supported)}")
            fields = _upgrade_version_1(document) if document["version"] == 1 else dict(document)
            del fields["format"], fields["version"]
            fields["kind"] = kind.removeprefix(_KIND_PREFIX)
            fields["classes"] = parse_class_names(fields["classes"])
            fields["input"] = parse_input_encoding(fields["input"])
            return cls(**fields)


def parse_class_names(names: Any) -> tuple[str, ...]:
    """Parse a list of class names, stripping and lower-casing each."""
    if isinstance(names, str):
        raise ValueError(f"classes={names!r} must be a list of names")
    return tuple(name.strip().lower() for name in names)


def parse_input_encoding(fields: dict[str, Any]) -> Grid | PointList:
    """Parse the `input` section of a manifest."""
    intervals: dict[str, Any] = {axis: tuple(fields[axis]) for axis in "xyz"}
    for axis, bounds in intervals.items():
        is_finite = all(type(bound) in (int, float) and math.isfinite(bound) for bound in bounds)
        if not (is_finite and len(bounds) == 2 and bounds[0] < bounds[1]):
            raise ValueError(f"{axis}={list(bounds)} must be two finite numbers, from low to high")
    return (PointList if fields["encoding"] == PointList.ENCODING else Grid)(**fields | intervals)


def _upgrade_version_1(document: dict[str, Any]) -> dict[str, Any]:
    grid = document["grid"]
    half_extent = grid["cells"] * grid["cell_size"] / 2
    xy, z = (-half_extent, half_extent), (grid["lowest"], grid["highest"])
    unchanged_keys = "format", "version", "kind", "classes", "candidates", "provenance", "licence"
    return {key: document[key] for key in unchanged_keys} | {
        "input": {
            "encoding": "occupancy",
            "cell_size": grid["cell_size"],
            "x": xy,
            "y": xy,
            "z": z,
        },
        "tensors": {INPUT_ROLE: "grid"},
        "reduced_precision": True,
    }


@dataclass(frozen=True)
class LidarModel(ModelDirectory):
    """A lidar model's directory and its parsed manifest."""

    manifest: LidarManifest

    @property
    def classes(self) -> tuple[str, ...]:
        return self.manifest.classes

    @cached_property
    def id(self) -> str:
        return self.compute_id(self.manifest.preprocessing)

    @classmethod
    def load(cls, directory: Path) -> "LidarModel":
        """Read the manifest in `directory`, and check that the graph exists."""
        model = cls(directory, LidarManifest.load(directory / MANIFEST_NAME))
        model.require_graph()
        return model

    def save_manifest(self) -> None:
        """Write the manifest into the model's directory, where none may exist yet."""
        write_json(self.directory / MANIFEST_NAME, self.manifest.to_document())
