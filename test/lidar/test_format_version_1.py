"""Model directories of format version 1 load with unchanged ids, so their maps stay valid."""

import hashlib
import json

import numpy as np
import pytest
from factories import HEADER

from calib_perception.lidar.detector import create_lidar_network
from calib_perception.lidar.model import LidarModel
from calib_perception.pipeline import LidarPipeline
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import DetectorSettings

torch = pytest.importorskip("torch")

from safetensors.torch import save_file  # noqa: E402

from calib_perception.lidar.networks.birds_eye import BirdsEyeNetwork  # noqa: E402
from calib_perception.runtime.onnx_export import export_onnx  # noqa: E402

MANIFEST = """{
  "format": "calib_perception.model", "version": 1, "kind": "lidar_birds_eye", "classes": ["car"],
  "grid": {"cells": 64, "cell_size": 0.2, "lowest": -1.2, "highest": 3.2},
  "candidates": 1, "provenance": "", "licence": ""
}"""
HASHED_PREPROCESSING = (
    '["lidar_birds_eye", ["car"], {"cell_size": 0.2, "cells": 64, "highest": 3.2, "lowest": -1.2}]'
)
STATE_DICT_HASH = "ea120926d06c373f"
"""Of the names and shapes of the weights that version 1 stored, for one class."""


@pytest.fixture
def directory(tmp_path):
    """A model whose only box is 2 x 1 x 1 m, offset 30 m from its cell, with heading +y."""
    network = BirdsEyeNetwork(1, 1).eval().requires_grad_(False)
    network.score_head.bias.fill_(5)
    network.box_head[-1].weight.zero_()
    columns = [30, 0, 0.5, np.log(2), 0, 0, -1, 0, 0, 3, *np.log([0.09, 0.01, 1, 0.01, 1, 1, 1])]
    network.box_head[-1].bias.copy_(torch.tensor(columns))
    save_file(network.state_dict(), tmp_path / "weights.safetensors")
    example = {"grid": np.zeros((1, 64, 64, 16), np.uint8)}
    graph = export_onnx(network, example, ("cells", "logits", "boxes"))
    (tmp_path / "graph.onnx").write_bytes(graph)
    (tmp_path / "manifest.json").write_text(MANIFEST)
    return tmp_path


def test_model_id_and_state_dict_layout_are_unchanged(directory):
    model = LidarModel.load(directory)
    assert (
        model.id
        == hashlib.sha256(
            HASHED_PREPROCESSING.encode() + model.weights_path.read_bytes()
        ).hexdigest()[:16]
    )
    weights = create_lidar_network(model).build_torch_module().state_dict()
    tensors = json.dumps(sorted((name, list(tensor.shape)) for name, tensor in weights.items()))
    assert hashlib.sha256(tensors.encode()).hexdigest()[:16] == STATE_DICT_HASH


def test_reexport_keeps_the_model_id_and_detections(directory, command):
    command("export", directory, "-o", directory / "exported")
    assert LidarModel.load(directory / "exported").id == LidarModel.load(directory).id
    for path in (directory, directory / "exported"):
        settings = DetectorSettings(model=str(path), calibration="none", precision="fp32")
        detections = LidarPipeline(settings).process(Cloud(HEADER, np.ones((1, 3), np.float32)))
        assert detections.boxes[0, 2:] == pytest.approx([0.5 - 1.75, 2, 1, 1, np.pi / 2])
        assert np.diag(detections.covariances[0]) == pytest.approx([0.01, 0.09, 1, 0.04, 1, 1, 1])
