"""The training recipe: data sources, augmentation and schedule, as in config/training.yaml."""

from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from calib_perception.lidar.model import (
    CLOSE_UP,
    PIXOR,
    LidarManifest,
    parse_class_names,
    parse_input_encoding,
)
from calib_perception.lidar.preprocessing import Grid
from calib_perception.training.empirical import ESTIMATORS
from calib_perception.training.pasting import SHAPE_FACTORIES
from calib_perception.utils.files import translate_field_errors

PRESETS: dict[str, dict[str, Any]] = {
    CLOSE_UP: {
        "grid": Grid("heights", (-70.4, 70.4), (-70.4, 70.4), (-1.2, 3.2), 0.2),
        "candidates": 256,
        "width": 64,
        "crop_cells": 112,
    },
    # The paper's z range is [-2.5, 1] m, relative to a lidar 1.73 m above the ground.
    PIXOR: {
        "grid": Grid("pixor", (0.0, 70.0), (-40.0, 40.0), (-0.77, 2.73), 0.1),
        "candidates": 2048,
        "width": 0,
        "crop_cells": 192,
    },
}
_INPUT_SOURCE = "own"  # the source name of the command's inputs, if the recipe has no sources
_DEFAULT_CLASSES = "car", "pedestrian", "cyclist"
_DEFAULT_GENERATED = {
    "car": 3,
    "pedestrian": 3.5,
    "cyclist": 1.2,
    "scenery": 7,
    "truck": 0.2,
    "bicycle": 0.4,
}
_RANGES = {
    "steps": (0, 10**8),
    "batch_size": (2, 4096),
    "crop_cells": (48, 1024),
    "crops_per_scene": (1, 10**4),
    "width": (0, 512),
    "seed": (0, 2**32),
    "emptied": (0.0, 1.0),
    "learning_rate": (0.0, 1.0),
    "weight_decay": (0.0, 1.0),
    "calibration_loss": (0.0, 1e4),
}


@dataclass(frozen=True)
class Source:
    """Training scans from one type of lidar."""

    share: float = 1.0  # sampling weight among the sources
    folders: tuple[str, ...] = ()  # labelled bags or KITTI directories
    simulated: bool = False  # simulate streets instead of reading `folders`
    paste_from: tuple[str, ...] = ()  # the sources whose objects are pasted into these scans
    drop_beams: float = 0.0  # the probability that a scan's beams are subsampled
    # Factors on length, width and height, since data sets differ in the margin around objects.
    label_scale: tuple[float, float, float] = (1.0, 1.0, 1.0)
    labelled_near: float = 0.0  # unless 0, cells more metres than this from all labels are ignored

    def __post_init__(self) -> None:
        if isinstance(self.folders, str) or isinstance(self.paste_from, str):
            raise ValueError(f"folders and paste_from must be lists: {self}")
        if not (self.share > 0 and 0 <= self.drop_beams <= 1 and self.labelled_near >= 0):
            raise ValueError(f"{self} needs share > 0, 0 <= drop_beams <= 1 and labelled_near >= 0")
        if len(self.label_scale) != 3 or min(self.label_scale) <= 0:
            raise ValueError(f"label_scale={self.label_scale} must be three positive factors")


@dataclass(frozen=True)
class Recipe:
    """The settings of a training run. Its `repr` is hashed into the checkpoint's file name."""

    preset: str
    classes: tuple[str, ...]
    grid: Grid
    candidates: int
    width: int
    crop_cells: int
    sources: dict[str, Source]
    pasted: dict[str, float]  # mean attempts per scene to paste a real object, by class
    generated: dict[str, float]  # the same for simulated groups, by key of `SHAPE_FACTORIES`
    emptied: float = 0.2  # the probability that a scan's objects are removed
    validation: list[str] = field(default_factory=list)  # for selecting recipes and CaPE's epoch
    held_out: list[str] = field(default_factory=list)  # for the calibration map and the metrics
    steps: int = 10_000
    batch_size: int = 32
    crops_per_scene: int = 64
    learning_rate: float = 0.003
    weight_decay: float = 0.05
    calibration_loss: float = 0.0  # the weight of Feng's calibration loss, relative to the NLL
    cape: str = ""  # the estimator with which CaPE fine-tunes the score head, if any
    seed: int = 0
    provenance: str = ""
    licence: str = "unstated"

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if type(value) not in (int, type(low)) or not low <= value <= high:
                type_name = "an integer" if isinstance(low, int) else "a number"
                raise ValueError(f"{name}={value!r} must be {type_name} in [{low:g}, {high:g}]")
        if self.crop_cells % 16:
            raise ValueError(f"crop_cells={self.crop_cells} must be a multiple of 16")
        if self.preset == CLOSE_UP and self.width < 8:
            raise ValueError(f"width={self.width} must be at least 8")
        if self.cape not in ("", *ESTIMATORS):
            raise ValueError(f"cape={self.cape!r} must be {' or '.join(ESTIMATORS)}")
        if self.cape and self.preset != CLOSE_UP:
            raise ValueError(f"cape is for the preset {CLOSE_UP}, not {self.preset}")
        if not (self.steps or self.cape):
            raise ValueError("steps=0 must be at least 1, unless cape is set")
        paste_sources = {name for source in self.sources.values() for name in source.paste_from}
        for key, names, valid_names in (
            ("paste_from", paste_sources, self.sources),
            ("pasted", self.pasted, self.classes),
            ("generated", self.generated, SHAPE_FACTORIES),
        ):
            if unknown := set(names) - set(valid_names):
                raise ValueError(f"{key} has {min(unknown)}; valid names: {', '.join(valid_names)}")
        for name, count in (*self.pasted.items(), *self.generated.items()):
            if not 0 <= count <= 100:
                raise ValueError(f"{name}={count} in pasted or generated must be in [0, 100]")
        self.to_manifest()  # validates the remaining fields

    @property
    def has_source_paths(self) -> bool:
        """Whether every source is simulated or lists its directories."""
        return all(source.folders or source.simulated for source in self.sources.values())

    def to_manifest(self) -> LidarManifest:
        """Build the manifest of the model that this recipe trains."""
        return LidarManifest(
            self.preset,
            self.classes,
            self.grid,
            self.provenance,
            self.licence,
            reduced_precision=True,
            candidates=self.candidates,
            width=self.width,
        )

    @classmethod
    def from_document(cls, document: dict[str, Any], path: Path = Path("the recipe")) -> "Recipe":
        """Parse a recipe document, with defaults for its preset and classes. Errors name `path`."""
        with translate_field_errors(path):
            valid_keys = [recipe_field.name for recipe_field in fields(cls)]
            for key in document.keys() - set(valid_keys):
                similar = get_close_matches(key, valid_keys, 1)
                hint = f"; did you mean {similar[0]}?" if similar else ""
                raise ValueError(f"unknown setting {key}{hint}")
            if (preset := document.get("preset", CLOSE_UP)) not in PRESETS:
                raise ValueError(f"preset={preset!r} must be {' or '.join(PRESETS)}")
            classes = parse_class_names(document.get("classes", _DEFAULT_CLASSES))
            values = PRESETS[preset] | _build_data_defaults(classes) | document
            values |= {"preset": preset, "classes": classes}
            if not isinstance(values["grid"], Grid):
                values["grid"] = parse_input_encoding(values["grid"])
            for key, (low, _) in _RANGES.items():
                if isinstance(low, float) and isinstance(values.get(key), str):
                    values[key] = float(values[key])  # YAML parses 3e-3 as a string
            values["sources"] = {name: Source(**entry) for name, entry in values["sources"].items()}
            return cls(**values)


def _build_data_defaults(classes: tuple[str, ...]) -> dict[str, Any]:
    sources = {_INPUT_SOURCE: {"share": 0.9, "paste_from": [_INPUT_SOURCE], "drop_beams": 0.05}}
    # With other classes, simulated background (a bollard, a van) could be a labelled class.
    if not set(classes) <= set(_DEFAULT_CLASSES):
        return {"sources": sources, "pasted": dict.fromkeys(classes, 4), "generated": {}}
    sources["simulated"] = {"share": 0.1, "simulated": True, "paste_from": [_INPUT_SOURCE]}
    pasted = {name: 7 if name == "car" else 1 for name in classes}
    return {"sources": sources, "pasted": pasted, "generated": _DEFAULT_GENERATED}
