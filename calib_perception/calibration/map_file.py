"""Reading and writing calibration maps as JSON, in every format version."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from calib_perception.calibration.components import QUANTILE_LEVELS, BoxMap, QuantileMap, ScoreMap
from calib_perception.calibration.conditions import Conditions
from calib_perception.calibration.maps import CalibrationMap, MapProvenance
from calib_perception.calibration.shift import Shift
from calib_perception.detections import BOX_2D_FIELDS, BOX_3D_FIELDS
from calib_perception.errors import InputError
from calib_perception.metrics.matching import MatchRule
from calib_perception.settings.groups import NO_CALIBRATION
from calib_perception.utils.arrays import Array
from calib_perception.utils.class_names import ClassNameMap
from calib_perception.utils.files import read_versioned_json, translate_field_errors, write_json

_FORMAT, _VERSION = "calib_perception.calibration", 3
_CLASS_KEYS = "name", "detections", "matches"


def save_map(calibration_map: CalibrationMap, path: Path | str) -> None:
    """Write `calibration_map` to `path`, which must not exist."""
    write_json(Path(path), serialize_map(calibration_map))


def load_map(path: Path | str, model_id: str | None = None) -> CalibrationMap:
    """Read a calibration map. With `model_id`, reject a map for any other model."""
    path = Path(path).expanduser()
    document = read_versioned_json(path, _FORMAT, 1, 2, _VERSION)
    with translate_field_errors(path):
        if model_id and document["model_id"] != model_id:
            raise InputError(f"{path} is for model {document['model_id']}, not for {model_id}")
        return _parse_map(document)


def resolve_calibration_map(
    setting: str, default_path: Path | None, model_id: str
) -> CalibrationMap | None:
    """Load the map that a detector's `calibration` parameter names, or else the model's default."""
    if setting == NO_CALIBRATION:
        return None
    if path := setting or (default_path and default_path.exists() and default_path):
        return load_map(path, model_id)
    raise InputError(
        f"{default_path.parent if default_path else 'this network'} has no calibration.json: fit "
        f"a map with `calibrate`, or set calibration to {NO_CALIBRATION} for raw output"
    )


def round_trip_map(calibration_map: CalibrationMap) -> CalibrationMap:
    """Return the map with the rounding and the id that saving and loading would give it."""
    return _parse_map(serialize_map(calibration_map))


def serialize_map(calibration_map: CalibrationMap) -> dict[str, Any]:
    """Return the JSON document of `calibration_map`."""
    provenance, conditions = calibration_map.provenance, calibration_map.conditions
    counts = zip(
        provenance.classes, provenance.detection_counts, provenance.match_counts, strict=True
    )
    bounds = zip(conditions.names, conditions.bounds.tolist(), strict=True)
    boxes = _serialize_arrays(calibration_map.boxes)
    boxes.setdefault("correlations", [[]] * len(boxes["weights"]))
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "model_id": provenance.model_id,
        "caveat": provenance.caveat or "",
        "topic": provenance.topic or "",
        "sensor": {"frame_id": provenance.frame_id or "", "usual": dict(provenance.input_ranges)},
        "class_map": str(provenance.class_map),
        "match_rule": asdict(provenance.match_rule),
        "drives": provenance.drive_count,
        "drive_hashes": list(provenance.drive_hashes),
        "frames": provenance.frame_count,
        "classes": [dict(zip(_CLASS_KEYS, row, strict=True)) for row in counts],
        "targets": list(provenance.targets),
        "methods": calibration_map.methods,
        "conditions": [{"name": name, "bounds": pair} for name, pair in bounds],
        "scores": _serialize_arrays(calibration_map.scores),
        "boxes": boxes,
        "shift": asdict(calibration_map.shift),
        "quantiles": calibration_map.quantiles and _serialize_arrays(calibration_map.quantiles),
    }


def _serialize_arrays(component: ScoreMap | BoxMap | QuantileMap) -> dict[str, Any]:
    return {
        name: np.where(np.isnan(values), np.array(None), values.round(6)).tolist()
        for name, values in vars(component).items()
        if values is not None
    }


def _parse_map(document: dict[str, Any]) -> CalibrationMap:
    def parse_array(section: str, name: str, *shape: int | tuple[int, ...]) -> Array:
        """Each entry of `shape` is the length of an axis, or a tuple of the allowed lengths."""
        values = np.array(document[section][name], float)
        if values.shape[1:] == (0,) and len(shape) == 3:
            values = values.reshape(len(values), 0, 0)
        if values.ndim != len(shape) or not all(map(np.isin, values.shape, shape)):
            raise ValueError(f"{section}.{name} has the shape {values.shape}, not {shape}")
        if np.isinf(values).any() or (section != "quantiles" and np.isnan(values).any()):
            raise ValueError(f"{section}.{name} is not finite")
        return values

    # The id hashes the document before its upgrade, so that an older file keeps its id.
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
    if document["version"] == 1:
        document = _upgrade_version_1(document)
    if document["version"] <= 2:
        document = document | {"caveat": "", "sensor": {"frame_id": "", "usual": {}}}
    provenance, entries = _parse_provenance(document), document["conditions"]
    bounds = np.asarray_chkfinite([entry["bounds"] for entry in entries], float).reshape(-1, 2)
    rows, features, fields = len(provenance.classes) + 1, len(entries) + 1, len(provenance.targets)
    knot_count = len(document["scores"]["knots"])
    shift = Shift(document["shift"]["outward"], document["shift"]["bearing"])
    if provenance.targets == BOX_2D_FIELDS and shift:
        raise ValueError(f"shift={document['shift']} must be zero for 2D boxes")
    scores = ScoreMap(
        slopes=parse_array("scores", "slopes", rows),
        weights=parse_array("scores", "weights", rows, features),
        knots=parse_array("scores", "knots", knot_count),
        curves=parse_array("scores", "curves", rows, knot_count),
    )
    weights = parse_array("boxes", "weights", rows, features, (fields, fields + 2))
    correlations = parse_array("boxes", "correlations", rows, (0, fields), (0, fields))
    boxes, quantiles = BoxMap(weights, correlations if correlations.size else None), None
    if document["quantiles"]:
        sigmas = parse_array("quantiles", "sigmas", rows, fields, len(QUANTILE_LEVELS))
        quantiles = QuantileMap(sigmas)
    conditions = Conditions(tuple(entry["name"] for entry in entries), bounds)
    methods, map_id = dict(document["methods"]), digest + shift.id_suffix
    return CalibrationMap(provenance, methods, conditions, scores, boxes, shift, quantiles, map_id)


def _parse_provenance(document: dict[str, Any]) -> MapProvenance:
    entries, targets, sensor = document["classes"], tuple(document["targets"]), document["sensor"]
    classes, detections, matches = (tuple(entry[key] for entry in entries) for key in _CLASS_KEYS)
    if targets not in (BOX_3D_FIELDS, BOX_2D_FIELDS):
        raise ValueError(f"targets={targets} must be {BOX_3D_FIELDS} or {BOX_2D_FIELDS}")
    if len(set(classes)) < len(classes):
        raise ValueError(f"classes={classes} has a duplicate name")
    ranges = {name: (float(low), float(high)) for name, (low, high) in sensor["usual"].items()}
    return MapProvenance(
        model_id=str(document["model_id"]),
        targets=targets,
        classes=tuple(map(str, classes)),
        detection_counts=detections,
        match_counts=matches,
        drive_count=document["drives"],
        frame_count=document["frames"],
        drive_hashes=tuple(map(int, document["drive_hashes"])),
        match_rule=MatchRule(**document["match_rule"]),
        class_map=ClassNameMap.parse(document["class_map"]),
        topic=str(document["topic"]) or None,
        caveat=str(document["caveat"]) or None,
        frame_id=str(sensor["frame_id"]) or None,
        input_ranges=ranges,
    )


def _upgrade_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has Platt scaling and constant variance factors per class, and no intervals."""
    entries = document["classes"].values()
    temperatures = [entry["score"]["temperature"] for entry in entries]
    factors = [entry["box"]["factors"] for entry in entries] + [[1] * len(BOX_3D_FIELDS)]
    if (minimum := min([*temperatures, *map(min, factors)])) <= 0:
        raise ValueError(f"temperatures and factors must be positive, not {minimum}")
    return document | {
        "topic": "",
        "drive_hashes": [],
        "class_map": "",
        "match_rule": {"kind": "iou", "threshold": document["match_rule"]["threshold"]},
        "classes": [{"name": name, **entry} for name, entry in document["classes"].items()],
        "targets": BOX_3D_FIELDS,
        "methods": {"scores": "platt", "centres": "temperature", "other values": "temperature"},
        "conditions": [],
        "scores": {
            "slopes": [*(1 / temperature for temperature in temperatures), 1],
            "weights": [*([entry["score"]["offset"]] for entry in entries), [0]],
            "knots": [],
            "curves": [[]] * len(factors),
        },
        "boxes": {"weights": np.log(factors)[:, None], "correlations": [[]] * len(factors)},
        "shift": asdict(Shift()),
        "quantiles": None,
    }
