"""`calib-perception train`: train or fine-tune a lidar model, and fit its calibration map."""

import hashlib
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib_perception.cli.options import build_selection, load_settings
from calib_perception.cli.tables import print_metrics_by_class
from calib_perception.errors import InputError
from calib_perception.evaluation.frames import FrameReader
from calib_perception.evaluation.training_record import TrainingRecord
from calib_perception.lidar.model import LidarModel
from calib_perception.lidar.networks.loading import read_weights
from calib_perception.offline.inputs import Selection
from calib_perception.training.data import load_training_data
from calib_perception.training.finalization import finalize_model
from calib_perception.training.loop import select_device, train_network
from calib_perception.training.recipe import PRESETS, Recipe
from calib_perception.training.score_head import calibrate_head
from calib_perception.training.serialization import write_model
from calib_perception.utils.class_names import ClassNameMap
from calib_perception.utils.files import read_yaml, require_new_path, write_atomically
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL, SHIPPED_RECIPE, get_share_path

_OVERRIDES = "preset", "classes", "steps", "batch_size", "calibration_loss", "cape", "held_out"
_FINE_TUNING_DEFAULTS = {"steps": 1000, "learning_rate": 0.001}


def run(arguments: Namespace) -> None:
    """Train a model, and write it with its calibration map and model card."""
    all_settings = load_settings(arguments)
    output, settings, teacher = arguments.output, all_settings.lidar_detector, None
    require_new_path(output)
    device = select_device(arguments.device)
    recipe, pretrained = _resolve_recipe(arguments)
    if topic := arguments.labels_from:
        class_map = ClassNameMap.parse(all_settings.calibrator.class_map)
        teacher = FrameReader(Selection(detections_topic=topic), all_settings, class_map)
        recipe = replace(recipe, provenance=f"{recipe.provenance} Model-labelled, by {topic}.")
    data = load_training_data(
        recipe, arguments.inputs, build_selection(arguments), settings, teacher
    )

    # A run resumes only from a checkpoint of the same recipe, data and pretrained model.
    run_key = recipe, settings.intensity, data.checksum, pretrained and pretrained.id
    run_id = hashlib.sha256(repr(run_key).encode()).hexdigest()[:8]
    checkpoint_path = output.with_name(f"{output.name}.{run_id}.checkpoint")
    output.parent.mkdir(parents=True, exist_ok=True)
    network = train_network(recipe, data.scenes, checkpoint_path, device, pretrained)
    if recipe.cape:
        calibrate_head(network, recipe, data)
    with write_atomically(output) as directory:
        metrics = finalize_model(
            write_model(network, recipe.to_manifest(), directory), data, settings
        )
        record = (pretrained and TrainingRecord.load(pretrained.directory)) or TrainingRecord()
        record.add_frames(data.training_labels).save(directory)
    checkpoint_path.unlink(missing_ok=True)
    if metrics:
        print_metrics_by_class({"out of fold": metrics})
    has_map = LidarModel.load(output).default_map_path.exists()
    map_summary = f"a map from {len(data.held_out)} held-out frames" if has_map else "no map"
    print(f"{output} is written, with {map_summary}.")
    print(f"To run it, set lidar_detector's parameter model to {output.resolve()}")


def _resolve_recipe(arguments: Namespace) -> tuple[Recipe, LidarModel | None]:
    """Merge defaults, the recipe file and options; also return the model to fine-tune, if any."""
    path = arguments.config or _find_shipped_recipe(arguments.inputs[0])
    document = (read_yaml(path) or {}) if path else {}
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a recipe: it must be a YAML mapping")
    document |= {key: value for key in _OVERRIDES if (value := getattr(arguments, key)) is not None}

    shipped, pretrained = LidarModel.load(SHIPPED_LIDAR_MODEL), None
    has_shipped_preset = document.get("preset", shipped.manifest.kind) == shipped.manifest.kind
    if arguments.initial:
        pretrained = LidarModel.load(arguments.initial)
    elif "sources" not in document and has_shipped_preset and not arguments.scratch:
        pretrained = shipped
    input_names = ", ".join(input_path.resolve().name for input_path in arguments.inputs)
    defaults = {"provenance": f"Trained on {input_names}."}
    if pretrained:
        defaults = _inherit_defaults(pretrained, document, input_names)
    recipe = Recipe.from_document(defaults | document, path or Path("the recipe"))
    if not (recipe.steps or pretrained):
        raise InputError("steps=0 trains no weights, so --from is needed")
    return recipe, pretrained


def _find_shipped_recipe(root: Path) -> Path | None:
    """Return the shipped recipe's path if `root` contains its held-out directories."""
    path = get_share_path(SHIPPED_RECIPE)
    return path if all((root / name).is_dir() for name in read_yaml(path)["held_out"]) else None


def _inherit_defaults(
    model: LidarModel, document: dict[str, Any], input_names: str
) -> dict[str, Any]:
    manifest = model.manifest
    if manifest.kind not in PRESETS:
        raise InputError(f"a model with kind={manifest.kind} cannot be fine-tuned; use --scratch")
    read_weights(model)  # fails before the data is loaded
    architecture = {"preset": manifest.kind, "width": manifest.width}
    for key, expected in architecture.items():
        if (value := document.get(key, expected)) != expected:
            raise InputError(f"{key}={value}, but {model.directory} has {expected}; use --scratch")
    return _FINE_TUNING_DEFAULTS | {
        **architecture,
        "grid": manifest.input,
        "classes": manifest.classes,
        "candidates": manifest.candidates,
        "provenance": f"{manifest.provenance} Fine-tuned on {input_names}.",
        "licence": manifest.licence,
    }
