"""The criterion `disagreement`, and the synchronisation of lidar and camera frames."""

from dataclasses import replace

import numpy as np
import pytest
from factories import SECOND_NS, enable_only, make_car_box, make_detections, make_detections_2d

from calib_perception.detections import Header
from calib_perception.geometry.cameras import BODY_TO_OPTICAL
from calib_perception.geometry.transforms import Transform
from calib_perception.monitor.monitor import CornerCaseMonitor
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.simulation.camera import SimulatedCamera

BOX_3D, BOX_2D = make_car_box(15), [312, 122, 50, 44]
"""One car in both sensors: its rear face is 13 m away, and the focal length is 360 pixels."""
INTRINSICS = SimulatedCamera().intrinsics


def make_monitor(intrinsics=INTRINSICS, has_extrinsics=True) -> CornerCaseMonitor:
    settings = MonitorSettings(sensors=("lidar", "camera"), budget=1.0)
    monitor = CornerCaseMonitor(replace_settings(settings, enable_only("disagreement")))
    monitor.rig.cameras["camera"] = intrinsics
    if has_extrinsics:
        extrinsics = Transform(BODY_TO_OPTICAL.T)
        monitor.rig.transforms = monitor.rig.transforms.with_transform(
            "camera", "lidar", extrinsics
        )
    return monitor


def set_stamp(frame, stamp_s):
    return replace(frame, header=Header(round(stamp_s * SECOND_NS), frame.header.frame_id))


def collect_reasons(lidar_frame, camera_frame, stamps=(5, 5), **rig_options):
    monitor = make_monitor(**rig_options)
    cases = monitor.observe_frame(set_stamp(lidar_frame, stamps[0]), SECOND_NS, "lidar")
    cases += (
        monitor.observe_frame(set_stamp(camera_frame, stamps[1]), SECOND_NS + 10**7, "camera")
        + monitor.flush_frames()
    )
    return [reason for case in cases for reason in case.reasons]


def test_object_detected_by_both_sensors_is_not_flagged():
    assert not collect_reasons(make_detections([BOX_3D]), make_detections_2d([BOX_2D]))
    doubled = make_detections_2d([np.multiply(BOX_2D, 2)], image_size=np.array([1248, 384]))
    assert not collect_reasons(make_detections([BOX_3D]), doubled), (
        "the size may differ from CameraInfo's"
    )


def test_object_detected_by_one_sensor_is_flagged_once_with_that_sensor():
    (reason,) = collect_reasons(make_detections([BOX_3D]), make_detections_2d([]))
    assert (reason.sensor, reason.object_indices, reason.value) == ("lidar", (0,), 0.99)
    assert reason.description == "a car at 15 m scores 0.99, but camera does not confirm it"
    (reason,) = collect_reasons(make_detections([]), make_detections_2d([BOX_2D]))
    assert (reason.criterion, reason.sensor) == ("disagreement", "camera")


@pytest.mark.parametrize(
    ("lidar_frame", "camera_frame"),
    [
        (
            make_detections([make_car_box(-15), make_car_box(5, 12), make_car_box(1)]),
            make_detections_2d([]),
        ),
        (make_detections([BOX_3D, make_car_box(22)]), make_detections_2d([BOX_2D])),
        (make_detections([make_car_box(45)]), make_detections_2d([[100, 100, 12, 10]])),
        (
            make_detections([], points_per_sector=np.array([900] * 4 + [0] * 8 + [900] * 4)),
            make_detections_2d([BOX_2D]),
        ),
        (make_detections([]), make_detections_2d([BOX_2D], classes=np.array(["bus"]))),
    ],
    ids=["out of view", "occluded", "out of range", "unscanned sector", "unsupported class"],
)
def test_object_undetectable_by_the_other_sensor_is_not_flagged(lidar_frame, camera_frame):
    assert not collect_reasons(lidar_frame, camera_frame)


def test_raw_and_rectified_projections_both_match():
    intrinsics = replace(INTRINSICS, distortion=np.array([-0.45, 0, 0, 0, 0]))
    off_axis = make_detections([[15, 10, -0.5, 1, 1, 1.8, 0]])
    for column in (72, 120):
        assert not collect_reasons(
            off_axis, make_detections_2d([[column, 107, 30, 42]]), intrinsics=intrinsics
        )
    assert collect_reasons(off_axis, make_detections_2d([[120, 107, 30, 42]]))


def test_pairing_requires_close_stamps_and_extrinsics():
    lidar_only = make_detections([BOX_3D]), make_detections_2d([])
    assert collect_reasons(*lidar_only, stamps=(5, 5.05))
    assert not collect_reasons(*lidar_only, stamps=(5, 5.07))
    assert collect_reasons(*lidar_only, stamps=(5, 5e6)), (
        "unrelated clocks fall back to receipt time"
    )
    assert collect_reasons(*lidar_only, stamps=(0, 0))
    assert not collect_reasons(*lidar_only, has_extrinsics=False)


@pytest.mark.parametrize("seed", range(4))
def test_flags_are_independent_of_detector_latency(seed):
    def collect_flags(lidar_latency_s, camera_latency_s):
        rng, arrivals = np.random.default_rng(seed), []
        for index in range(40):
            lidar_frame = make_detections(
                [make_car_box(15, y) for y in rng.uniform(-9, 9, rng.integers(2))]
            )
            camera_frame = make_detections_2d(
                [[x, 120, 50, 44] for x in rng.uniform(99, 500, rng.integers(2))]
            )
            arrivals += [
                (index / 10 + lidar_latency_s, "lidar", set_stamp(lidar_frame, 9 + index / 10))
            ]
            arrivals += [
                (
                    index / 10 + camera_latency_s,
                    "camera",
                    set_stamp(camera_frame, 9.02 + index / 10),
                )
            ]
        monitor, arrivals = make_monitor(), sorted(arrivals, key=lambda arrival: arrival[0])
        cases = []
        for time_s, sensor, frame in arrivals:
            cases += monitor.observe_frame(frame, round(time_s * SECOND_NS), sensor)
        return [
            (case.header, case.reasons, case.severity) for case in cases + monitor.flush_frames()
        ]

    assert collect_flags(0, 0.02) == collect_flags(0.03, 0.31) == collect_flags(0.25, 0.04) != []


def test_missing_sensor_times_out_after_half_a_second():
    monitor = CornerCaseMonitor(MonitorSettings(sensors=("lidar", "camera"), budget=1.0))
    assert not monitor.observe_frame(make_detections([BOX_3D], [0.5]), 0) + monitor.advance_time(
        SECOND_NS // 2
    )
    assert len(monitor.advance_time(SECOND_NS // 2 + 1)) == 1
