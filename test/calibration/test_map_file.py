"""Saving and loading calibration maps, in every format version."""

import json
from pathlib import Path

import numpy as np
import pytest
from factories import make_car_box, make_detections

from calib_perception.calibration.fitting import FitOptions, fit_map
from calib_perception.calibration.map_file import load_map, save_map
from calib_perception.errors import InputError
from calib_perception.messages.objects import encode_objects
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.simulation.detector import simulate_detections

VERSION_1 = {
    "format": "calib_perception.calibration",
    "version": 1,
    "method": "temperature",
    "match_rule": {"kind": "birds_eye_iou", "threshold": 0.5},
    "model_id": "model",
    "classes": {
        "car": {
            "score": {"temperature": 0.5, "offset": -1.0},
            "box": {"factors": [4.0, 0.25, 1.0, 2.0, 3.0, 1.5, 9.0]},
            "detections": 90,
            "matches": 60,
        }
    },
    "drives": 2,
    "frames": 20,
}
VERSION_1_ID = "5f963cb8e1c39de6"


@pytest.fixture(scope="module")
def frames():
    return list(simulate_detections(200))


@pytest.fixture(scope="module")
def calibration_map(frames):
    return fit_map(LabelledFrames.of(frames), FitOptions(scores="isotonic")).map


def test_saved_map_round_trips_and_is_not_overwritten(frames, calibration_map, tmp_path):
    save_map(calibration_map, path := tmp_path / "map.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    loaded = load_map(path, "external")
    assert (loaded.provenance, loaded.id) == (calibration_map.provenance, calibration_map.id)
    calibrated = loaded.apply(frames[0][0])
    assert encode_objects(calibrated) == encode_objects(calibration_map.apply(frames[0][0]))
    assert encode_objects(calibrated) == encode_objects(loaded.apply(calibrated))
    with pytest.raises(InputError, match="already exists"):
        save_map(calibration_map, path)


def test_absent_values_are_none_in_memory_and_empty_in_the_file(tmp_path):
    (path := tmp_path / "old.json").write_text(json.dumps(VERSION_1))
    loaded = load_map(path)
    assert loaded.boxes.correlations is None
    assert (loaded.provenance.topic, loaded.provenance.frame_id, loaded.provenance.caveat) == (
        None,
    ) * 3
    save_map(loaded, path := tmp_path / "new.json")
    document = json.loads(path.read_text())
    assert document["boxes"]["correlations"] == [[], []]
    assert (document["topic"], document["sensor"]["frame_id"], document["caveat"]) == ("",) * 3


def test_version_1_map_keeps_its_id_and_output(tmp_path):
    (path := tmp_path / "map.json").write_text(json.dumps(VERSION_1))
    calibrated = load_map(path, "model").apply(
        make_detections([make_car_box(yaw=np.pi / 2)], [0.8])
    )
    assert (calibrated.map_id, calibrated.intervals) == (VERSION_1_ID, None)
    assert calibrated.scores == pytest.approx(1 / (1 + np.e / 16))
    assert calibrated.boxes[0].tolist() == make_car_box(yaw=np.pi / 2)
    assert calibrated.covariances[0] == pytest.approx(0.01 * np.diag([0.25, 4, 1, 2, 3, 1.5, 9]))


def test_version_2_map_keeps_its_id_and_output():
    loaded = load_map(Path(__file__).with_name("version_2.json"))
    calibrated = loaded.apply(
        make_detections([make_car_box()], [0.8], model_id=loaded.provenance.model_id)
    )
    assert (calibrated.map_id, loaded.provenance.input_ranges) == (
        "41a828960ae977f3@-0.01558/-0.00129",
        {},
    )
    assert (calibrated.scores[0], calibrated.covariances[0, 0, 0]) == pytest.approx(
        (0.5839939, 0.01312128)
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda doc: doc.update(version=4), "format version 4"),
        (lambda doc: doc.update(format="x"), "wrong file format"),
        (lambda doc: doc.update(model_id="other"), "is for model other, not for external"),
        (lambda doc: doc["classes"].pop(), r"scores.slopes has the shape \(4,\), not \(3,\)"),
        (lambda doc: doc["scores"].update(slopes=[-1] * 4), "slopes must be positive"),
        (lambda doc: doc["scores"].pop("knots"), "lacks the field 'knots'"),
        (lambda doc: doc["conditions"][0].update(name="colour"), "condition colour must be one"),
        (lambda doc: doc["boxes"].update(correlations=np.ones((4, 7, 7)).tolist()), "definite"),
        (lambda doc: doc["quantiles"]["sigmas"][0][0].reverse(), "must increase with the level"),
    ],
)
def test_load_map_names_the_invalid_field(calibration_map, tmp_path, corrupt, message):
    save_map(calibration_map, path := tmp_path / "map.json")
    corrupt(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        load_map(path, "external")


@pytest.mark.parametrize("version", [1, 3])
def test_random_corruption_is_rejected_or_gives_valid_output(
    rng, calibration_map, tmp_path, version
):
    save_map(calibration_map, path := tmp_path / "map.json")
    text = path.read_text() if version == 3 else json.dumps(VERSION_1)
    invalid_values = [None, "x", -1, 0, 1e308, float("nan"), [], {}, [[1]], True]
    for _ in range(400):
        parent = document = json.loads(text)
        while True:
            keys = list(parent) if isinstance(parent, dict) else range(len(parent))
            key = keys[rng.integers(len(keys))]
            if not (parent[key] and isinstance(parent[key], dict | list)) or rng.random() < 0.2:
                break
            parent = parent[key]
        parent[key] = invalid_values[rng.integers(len(invalid_values))]
        path.write_text(json.dumps(document))
        try:
            loaded = load_map(path)
            calibrated = loaded.apply(
                make_detections([make_car_box()], model_id=loaded.provenance.model_id)
            )
        except InputError:
            continue
        assert 0 <= calibrated.scores[0] <= 1
        assert np.linalg.eigvalsh(calibrated.covariances).min() > 0


def test_class_name_with_underscore_matches_name_with_space(tmp_path):
    document = VERSION_1 | {"classes": {"traffic_cone": VERSION_1["classes"]["car"]}}
    (tmp_path / "map.json").write_text(json.dumps(document))
    names = np.array(["traffic cone", "traffic_cone", "car"])
    assert load_map(tmp_path / "map.json").get_class_indices(names).tolist() == [0, 0, 1]
