"""Tests of the simulated lidar, shapes and drives."""

import numpy as np
import pytest

from calib_perception.geometry.boxes import mask_points_in_box
from calib_perception.simulation import people, vehicles
from calib_perception.simulation.drive import BLOCKAGE_DEG, SimulatedDrive
from calib_perception.simulation.lidar import Lidar
from calib_perception.simulation.shapes import ELLIPSOID, Primitive, Shape, make_capsule


def make_shape(primitive):
    return Shape([primitive], primitive.size)


def test_ground_returns_match_analytic_range(rng):
    points = Lidar((-30.0, 5.0), columns=90, height=2.5, range_noise=0).simulate_scan([], rng)
    assert len(points) == 90
    assert np.hypot(points[:, 0], points[:, 1]) == pytest.approx(2.5 * 3**0.5)
    assert points[:, 2] == pytest.approx(-2.5)


@pytest.mark.parametrize("azimuth", [0.0, 2.0, np.pi])
def test_wall_is_fully_scanned_and_occludes_farther_wall(rng, azimuth):
    direction = np.array([np.cos(azimuth), np.sin(azimuth), 0])
    walls = [
        (make_shape(Primitive((0, 0, 0), (2, 20, 10))), distance * direction, azimuth)
        for distance in (11, 21)
    ]
    points = Lidar((0.0,), columns=3600, range_noise=0).simulate_scan(walls, rng)
    assert points[:, :3] @ direction == pytest.approx(10, abs=1e-4)
    assert len(points) == pytest.approx(900, abs=2)


def test_distant_sphere_is_accurate_to_1_mm(rng):
    centre, lidar = np.array([40.0, 45, 0]), Lidar(tuple(np.linspace(-1, 1, 40)), 7200, 1e3, 90, 0)
    points = lidar.simulate_scan(
        [(make_shape(Primitive((0, 0, 0), (2, 2, 2), ELLIPSOID)), centre, 1.0)], rng
    )
    assert len(points) > 500
    assert np.linalg.norm(points[:, :3] - centre, axis=1) == pytest.approx(1, abs=1e-3)


def test_capsule_spans_its_endpoints(rng):
    capsule = Shape([make_capsule((0, 0, -1), (1, 0, 0), diameter=0.1)], (2, 1, 1))
    lidar = Lidar(tuple(np.linspace(-14, 2, 200)), 3600, 1e3, 90, 0)
    x, _, z, _ = lidar.simulate_scan([(capsule, np.array([0, 5, 0]), 0.0)], rng).T
    assert z == pytest.approx(x - 1, abs=0.08)
    assert (x.min(), x.max()) == pytest.approx((0, 1), abs=0.07)


@pytest.mark.parametrize(
    "make_object", [vehicles.make_car, people.make_pedestrian, people.make_cyclist]
)
def test_label_box_contains_object_points(rng, make_object):
    inlier_fractions = []
    for _ in range(20):
        shape, yaw = make_object(rng), rng.uniform(-np.pi, np.pi)
        points = Lidar(columns=900).simulate_scan([(shape, np.array([9, 3, -1.73]), yaw)], rng)[
            :, :3
        ]
        box = np.array([9, 3, shape.size[2] / 2 - 1.73, *shape.size, yaw])
        inlier_fractions.append(
            mask_points_in_box(box, points[points[:, 2] > -1.6], margin=0.08).mean()
        )
    assert np.mean(inlier_fractions) > 0.97


def test_drive_is_deterministic_for_seed():
    first, repeated, other = (
        next(iter(SimulatedDrive(1, seed, Lidar(columns=90)))) for seed in (1, 1, 2)
    )
    assert np.array_equal(first.points, repeated.points)
    assert not np.array_equal(first.points, other.points)


def test_injected_blockage_affects_only_blocked_frames(scans):
    def is_blocked(scan):
        azimuth = np.degrees(np.arctan2(scan.points[:, 1], scan.points[:, 0]))
        return not np.any((azimuth > BLOCKAGE_DEG[0]) & (azimuth < BLOCKAGE_DEG[1]))

    assert [frame for frame, scan in enumerate(scans) if is_blocked(scan)] == [6, 7]
    assert set(scans[0].truth.classes) == {"car", "pedestrian", "cyclist"}
