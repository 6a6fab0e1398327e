"""A third-party ONNX graph, packaged by `export` with the documented manifest."""

import json

import numpy as np
import onnx
import pytest
from factories import HEADER
from onnx import parser

from calib_perception.pipeline import LidarPipeline
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import DetectorSettings

# Outputs one box at the highest point, scored by that point's reflectance, and pads with zeros.
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
highest (float[1, 50000, 4] cloud)
=> (float[1, 2, 7] bboxes, float[1, 2, 2] scores, float[1, 2, 7] variances) {
    two = Constant <value = int64 {2}> ()
    z = Gather <axis = 2> (cloud, two)
    row = ArgMax <axis = 1, keepdims = 0> (z)
    point = Gather <axis = 1> (cloud, row)
    position, reflectance = Split <axis = 2> (point, parts)
    box = Concat <axis = 2> (position, size_and_yaw)
    bboxes = Mul (box, padding_mask)
    probabilities = Mul (reflectance, classes)
    scores = Mul (probabilities, padding_mask)
    variances = Add (bboxes, variance_offset)
}
"""
CONSTANTS = {
    "parts": np.array([3, 1]),
    "size_and_yaw": np.float32([[[4, 2, 1.5, 0.25]]]),
    "padding_mask": np.float32([[[1], [0]]]),
    "classes": np.float32([0.1, 0.8]),
    "variance_offset": np.float32(100),
}
MANIFEST = {
    "format": "calib_perception.model",
    "version": 2,
    "kind": "lidar_boxes",
    "classes": ["Cone", "Crane"],
    "input": {
        "encoding": "points",
        "rows": 50000,
        "x": [0, 69],
        "y": [-40, 40],
        "z": [-1, 6],
        "ground_z": -1.73,
    },
    "tensors": {"input": "cloud", "boxes": "bboxes"},
    "provenance": "A test.",
    "licence": "MIT",
}


@pytest.fixture
def export_graph(command, tmp_path):
    def export(status=0, text=GRAPH, **changes):
        graph = parser.parse_model(text)
        for name, values in CONSTANTS.items():
            graph.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        onnx.save(graph, tmp_path / "external.onnx")
        (tmp_path / "external.json").write_text(json.dumps(MANIFEST | changes))
        arguments = tmp_path / "external.onnx", "--manifest", tmp_path / "external.json"
        return command("export", *arguments, "-o", tmp_path / "model", status=status)

    return export


def detect_objects(model_directory, points, intensity=200.0):
    pipeline = LidarPipeline(DetectorSettings(model=str(model_directory), calibration="none"))
    assert "FP32" in pipeline.detector.description, "BF16 lacks centimetre resolution"
    return pipeline.process(
        Cloud(HEADER, points, read_intensity=lambda _: np.full(len(points), intensity))
    )


@pytest.fixture
def cloud_in_base_link(rng):
    ground = rng.uniform([-30, -30, 0], [30, 30, 0.01], (5000, 3))
    return np.vstack([ground, [[61.37, -12.5, 5], [-5, 0, 5.5], [20, 0, 7]]]).astype(np.float32)


def test_boxes_are_returned_in_the_cloud_frame(export_graph, tmp_path, cloud_in_base_link):
    export_graph()
    detections = detect_objects(tmp_path / "model", cloud_in_base_link)
    assert detections.classes.tolist() == ["crane"]
    assert detections.scores == pytest.approx([0.8])
    assert detections.boxes[0] == pytest.approx([61.37, -12.5, 5, 4, 2, 1.5, 0.25], abs=1e-3)
    assert np.linalg.eigvalsh(detections.covariances).min() > 0
    assert detections.flip_probabilities == pytest.approx([0.5])
    assert detections.samples is None


def test_predicted_variances_are_published(export_graph, tmp_path, cloud_in_base_link):
    export_graph(tensors=MANIFEST["tensors"] | {"covariances": "variances"})
    variances = np.diag(detect_objects(tmp_path / "model", cloud_in_base_link).covariances[0])
    # The z variance shows the graph's input z: 5 m above ground_z=-1.73.
    assert variances == pytest.approx([161.37, 87.5, 103.27, 104, 102, 101.5, 100.25], abs=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"boxes": "bboxes"}}, "takes {'cloud': 'float32[1, 50000, 4]'}"),
        ({"tensors": {"input": "cloud"}}, "has no output boxes; it has bboxes, scores, variances"),
        ({"tensors": {"labels": "bboxes"}}, "tensors has labels"),
        ({"classes": ["cone"]}, "gives scores the shape (1, 2, 2)"),
        ({"input": MANIFEST["input"] | {"columns": 3}}, "gives cloud float32[50000, 3]"),
        ({"input": MANIFEST["input"] | {"x": [69, 0]}}, "from low to high"),
        (
            {"input": MANIFEST["input"] | {"rows": 5e4}},
            "rows=50000.0 must be an integer from 1 to 8,000,000",
        ),
        ({"reduced_precision": "false"}, "reduced_precision='false' must be true or false"),
        ({"kind": "lidar_close_up"}, "does not support encoding=points"),
        ({"text": GRAPH.replace("[1, 50000, 4]", "[1, N, 4]")}, "the shape of cloud is not static"),
    ],
)
def test_export_rejects_a_mismatched_manifest_and_names_the_cause(
    export_graph, tmp_path, changes, message
):
    assert message in export_graph(status=2, **changes)
    assert not (tmp_path / "model").exists()
