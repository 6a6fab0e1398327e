"""The mounting benchmark, with the shipped model and with a detector of known AP."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from factories import HEADER, make_car_box, make_labels

from calib_perception.benchmarks import mounting
from calib_perception.datasets.frames import ScanRecording
from calib_perception.detections import Detections
from calib_perception.messages.sensor_data import decode_cloud, encode_cloud
from calib_perception.offline.inputs import save_recording
from calib_perception.offline.labels import LabelledCloud
from calib_perception.settings.groups import DetectorSettings

NEAR_AP = "car_bev_ap_0.5_within_40_m"


def evaluate_frame(process, points, boxes):
    """Run the benchmark on one scan, with `process` as the pipeline."""
    frame = LabelledCloud(decode_cloud(encode_cloud(HEADER, points)), None, make_labels(boxes))
    pipeline = SimpleNamespace(process=process, settings=DetectorSettings())
    return mounting.evaluate_perturbations(pipeline, [frame])


def test_bench_mounting_detects_the_same_cars_under_every_perturbation(command, scans, tmp_path):
    save_recording(ScanRecording("drive", scans[:3], label_count=3), tmp_path / "drive")
    command("bench", "mounting", "--input", tmp_path / "drive", "-o", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())
    near_ap = {name: row[NEAR_AP]["value"] for name, row in rows.items()}
    assert min(value for name, value in near_ap.items() if "elevations" not in name) > 75
    assert near_ap["no intensity"] == near_ap["as recorded"]
    assert near_ap["as recorded"] > near_ap["a quarter of the elevations"]


def test_exact_detector_has_the_same_known_ap_under_every_rigid_transform(monkeypatch):
    """Three points mark the near car's centre, heading and up axis. The far car has none."""
    near_car, far_car = make_car_box(10, 5, yaw=0.6), make_car_box(60, 0)
    offsets = [[0, 0, 0], [np.cos(0.6), np.sin(0.6), 0], [0, 0, 1]]
    points = np.column_stack([np.add(near_car[:3], offsets), np.ones(3)])

    def detect_markers(cloud, transforms):
        centre, heading, up = cloud.points[0], *(cloud.points[1:] - cloud.points[0])
        alignment = np.array([heading, np.cross(up, heading), up], float)
        detections = Detections.plain(["car"], [0.9], [[*alignment @ centre, *near_car[3:6], 0]])
        return replace(detections, ground_alignment=alignment)

    rigid = {name: p for name, p in mounting.PERTURBATIONS.items() if p.beam_stride == 1}
    monkeypatch.setattr(mounting, "PERTURBATIONS", rigid)
    rows = evaluate_frame(detect_markers, points, [near_car, far_car])
    assert [row["car_bev_ap_0.7"].value for row in rows.values()] == pytest.approx([50] * 8)
    assert [row[NEAR_AP].value for row in rows.values()] == pytest.approx([100] * 8)


def test_pipeline_receives_the_perturbed_beams_intensity_and_extrinsics():
    elevations = np.radians(0.42 * (np.arange(-8, 8) + 0.5))
    points = np.column_stack([np.full(16, 10), np.zeros(16), 10 * np.tan(elevations), np.ones(16)])
    clouds, extrinsics = [], []

    def record_input(cloud, transforms):
        clouds.append(cloud)
        extrinsics.append(transforms.lookup_transform(HEADER.frame_id, "base_link"))
        return Detections.plain(["car"], [0.9], [make_car_box()])

    evaluate_frame(record_input, points, [make_car_box()])
    assert [len(cloud.points) for cloud in clouds] == [16] * 8 + [8, 4]
    assert [cloud.read_intensity("").max() for cloud in clouds] == [1] * 6 + [255, 0, 1, 1]
    assert clouds[2].points == pytest.approx(points[:, :3] * [-1, -1, 1], abs=1e-5)
    assert [index for index, transform in enumerate(extrinsics) if transform] == [5]
    assert extrinsics[5].apply(clouds[5].points) == pytest.approx(points[:, :3], abs=1e-5)
