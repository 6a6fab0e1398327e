"""The calibration benchmark, on a simulated detector whose errors are known."""

import json

import pytest
from factories import DETECTOR_TOPIC

from calib_perception.benchmarks.calibration import compare_sensor_transfer
from calib_perception.datasets.frames import ScanRecording
from calib_perception.offline.inputs import save_recording
from calib_perception.simulation.detector import simulate_detections
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar


@pytest.fixture(autouse=True)
def reduce_draws(monkeypatch):
    monkeypatch.setattr("calib_perception.benchmarks.calibration._DRAW_COUNT", 1)
    monkeypatch.setattr("calib_perception.benchmarks.calibration._SAMPLE_SIZES", (2, 100))


def test_ece_falls_with_calibration_and_with_sample_size(command, detector_bag, tmp_path):
    output_path = tmp_path / "out.json"
    printed = command(
        "bench",
        "calibration",
        "--input",
        detector_bag,
        "--detections",
        DETECTOR_TOPIC,
        "-o",
        output_path,
    )
    methods, sizes = json.loads(output_path.read_text()).values()
    assert methods["raw"]["score"] > methods["temperature"]["score"] > methods["isotonic"]["score"]
    assert methods["isotonic"]["mean of targets"] < 0.01
    assert methods["chosen by calibrate"]["inside ellipse"] == pytest.approx(0.9, abs=0.02)
    assert sizes["2 frames, isotonic"]["x"] > sizes["100 frames, isotonic"]["x"]

    # Every simulated label has a detection, and cross-validation evaluates each frame once.
    car_count = sum((labels.classes == "car").sum() for _, labels in simulate_detections(600))
    assert "for the class car" in printed
    assert [row["matches"] for row in methods.values()] == pytest.approx([car_count] * 4, rel=0.01)
    label_count = sizes["100 frames, isotonic"]["labels fitted on"]
    assert label_count == pytest.approx(car_count / 6, rel=0.1)


def test_refitting_corrects_the_bias_of_another_sensor():
    biased_frames = list(simulate_detections(300, seed=1))
    for _, labels in biased_frames:
        labels.boxes[:, 2] += 0.08
    rows = compare_sensor_transfer(list(simulate_detections(200)), biased_frames)
    assert rows["the old map"]["z"] > 0.3 > 0.05 > rows["100 frames, isotonic"]["z"]


def test_fine_tuning_has_a_row_with_and_without_the_calibration_loss(command, drive_bag, tmp_path):
    pytest.importorskip("torch")
    drive = SimulatedDrive(2, seed=8, lidar=Lidar(columns=600))
    save_recording(ScanRecording("", drive, 2), tmp_path / "train")
    options = "--train", tmp_path / "train", "--steps", 2, "-o", tmp_path / "out.json"
    command("bench", "calibration", "--input", drive_bag, *options)
    rows = json.loads((tmp_path / "out.json").read_text())["methods"]
    assert rows["fine-tuned"] != rows["fine-tuned with the calibration loss"] != rows["raw"]
