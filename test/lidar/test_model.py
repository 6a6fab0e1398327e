"""Loading and validation of lidar model directories."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest

from calib_perception.errors import InputError
from calib_perception.lidar.model import LidarModel
from calib_perception.pipeline import LidarPipeline
from calib_perception.settings.groups import DetectorSettings


@pytest.fixture
def model_copy(model, tmp_path):
    return shutil.copytree(model.directory, tmp_path / "model")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_shipped_model_is_under_8_mb_and_covers_70_m(model):
    assert sum(path.stat().st_size for path in model.directory.parent.rglob("*")) < 8e6
    assert np.abs([model.manifest.input.x, model.manifest.input.y]).min() >= 70


def test_model_id_depends_on_weights_and_preprocessing_but_not_on_the_export(model, model_copy):
    (model_copy / "graph.onnx").write_bytes(b"another export")
    update_json(model_copy / "manifest.json", provenance="reworded")
    assert LidarModel.load(model_copy).id == model.id
    update_json(model_copy / "manifest.json", input=vars(model.manifest.input) | {"cell_size": 0.1})
    regridded_id = LidarModel.load(model_copy).id
    (model_copy / "weights.safetensors").write_bytes(b"other weights")
    assert len({model.id, regridded_id, LidarModel.load(model_copy).id}) == 3


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: update_json(path / "manifest.json", version=3), "format version 3"),
        (lambda path: update_json(path / "manifest.json", input=[]), "malformed"),
        (lambda path: update_json(path / "manifest.json", classes="car"), "must be a list"),
        (lambda path: update_json(path / "manifest.json", classes=["a", "A"]), "unique names"),
        (lambda path: update_json(path / "manifest.json", classes=["car"]), "scores 3 classes"),
        (lambda path: update_json(path / "manifest.json", tensors={"boxes": "b"}), "no output b;"),
        (lambda path: update_json(path / "manifest.json", kind="camera"), "is a camera model"),
        (lambda path: update_json(path / "calibration.json", model_id="x"), "is for model x"),
        (lambda path: (path / "calibration.json").unlink(), "fit a map with `calibrate`"),
        (lambda path: (path / "graph.onnx").unlink(), "has no graph"),
        (lambda path: (path / "graph.onnx").write_bytes(b"?"), "cannot load the graph"),
        (shutil.rmtree, "cannot read .*manifest.json"),
    ],
)
def test_invalid_model_raises_an_error_that_names_the_cause(model_copy, corrupt, message):
    corrupt(model_copy)
    with pytest.raises(InputError, match=message):
        LidarPipeline(DetectorSettings(model=str(model_copy), runtime="cpu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"calibration": "missing.json"}, "cannot read missing.json"),
        ({"class_thresholds": "tram=0.5"}, "tram"),
    ],
)
def test_settings_are_validated_before_the_runtime_opens(changes, message):
    opening_fails = patch(
        "calib_perception.lidar.detector.open_runtime", side_effect=AssertionError
    )
    with opening_fails, pytest.raises(InputError, match=message):
        LidarPipeline(DetectorSettings(**changes))
