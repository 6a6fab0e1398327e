"""The problems that a stage reports for its input."""

import numpy as np
import pytest
from factories import HEADER, make_car_box, make_detections, make_detections_2d

from calib_perception.calibration.drift import DriftMonitor, compute_input_ranges
from calib_perception.detections import DetectionTable
from calib_perception.geometry.ground import GroundPlane
from calib_perception.geometry.transforms import StaticTransforms, Transform
from calib_perception.lidar.preprocessing import PointList
from calib_perception.lidar.scan_check import ScanCheck
from calib_perception.messages import cdr
from calib_perception.messages.sensor_data import encode_cloud
from calib_perception.settings.groups import DetectorSettings
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar
from calib_perception.stages.detectors import LidarStage


@pytest.fixture
def list_problems():
    stage = LidarStage(DetectorSettings())

    def process_clouds(*clouds, transforms=StaticTransforms()):
        for points in clouds:
            result = stage.process(encode_cloud(HEADER, points), cdr.POINT_CLOUD, transforms)
        return "; ".join(map(str, result.problems))

    return process_clouds


def test_blindness_is_distinguished_from_an_empty_road(list_problems, scans, caplog):
    caplog.set_level("INFO")
    road = scans[0].points[scans[0].points[:, 2] < -1.6]
    assert list_problems(road) == ""
    assert list_problems(road[:0]) == "blind: the cloud is empty"
    assert list_problems(road[:40]) == "blind: the cloud has only 40 returns"
    assert "in the model's range" in list_problems(
        np.vstack([road[:200], road + np.array([500, 0, 0, 0])])
    )
    assert list_problems(road) == ""
    assert caplog.text.count("x:f4@0") == caplog.text.count("blind") == 1


def test_wrong_extrinsics_are_reported_only_when_they_persist(list_problems, scans):
    def make_transforms(height):
        extrinsics = Transform(translation=np.array([0, 0, height]))
        return StaticTransforms().with_transform("lidar", "base_link", extrinsics)

    scan = scans[0].points
    assert (
        list_problems(scan, scan, transforms=make_transforms(1.7))
        == list_problems(scan, transforms=make_transforms(0))
        == ""
    )
    assert "base_frame is 1.7 m above it" in list_problems(
        scan, scan, transforms=make_transforms(0)
    )


def test_shipped_map_reports_drift_for_16_beams_and_not_for_64(list_problems):
    def simulate_scans(lidar):
        return [scan.points for scan in SimulatedDrive(2, lidar=lidar)] * 11

    assert list_problems(*simulate_scans(Lidar())) == ""
    sparse_scans = simulate_scans(Lidar(tuple(range(-15, 16, 2)), 1800))
    assert "unlike the map's, which may not hold: returns in a sector" in list_problems(
        *sparse_scans, *sparse_scans[:4]
    )


@pytest.mark.parametrize(
    ("baseline", "drifted", "expected"),
    [
        (
            make_detections([make_car_box(20)]),
            make_detections([make_car_box(2000)]),
            "object range 2000",
        ),
        (
            make_detections_2d([9, 9, 9, 9]),
            make_detections_2d([9, 9, 9, 9], brightness=0.1),
            "brightness 0.1",
        ),
    ],
)
def test_drift_is_detected_from_detections_alone(baseline, drifted, expected):
    monitor = DriftMonitor(
        compute_input_ranges(
            DetectionTable.from_frames([baseline] * 3), [baseline.sensor_statistics] * 3
        )
    )
    assert not any(
        monitor.check_frame(frame) for frame in [baseline] * 30 + [baseline.drop_objects()] * 30
    )
    assert expected in [monitor.check_frame(drifted) for _ in range(70)][-1].detail


@pytest.mark.parametrize(
    ("reflectance", "dropped_count", "expected"),
    [
        ([0.1, 1], 0, ""),
        ([0, 0], 0, "missing or constant"),
        ([0, 1, 1], 0, "saturated"),
        ([0, 1], 7, "7 points"),
    ],
)
def test_unusable_intensity_and_dropped_points_are_reported(reflectance, dropped_count, expected):
    encoding = PointList("points", (0, 1), (0, 1), (0, 1), 10)
    problem = ScanCheck(
        np.zeros((10 + dropped_count, 3)), np.array(reflectance), GroundPlane(), None, encoding
    ).check_quality()
    assert expected in str(problem)
    assert bool(problem) == bool(expected)
