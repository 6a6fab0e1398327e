"""Ground plane estimation."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from calib_perception.geometry.boxes import compute_orientations
from calib_perception.geometry.ground import estimate_ground
from calib_perception.geometry.transforms import Transform


@pytest.mark.parametrize("seed", range(8))
def test_ground_is_estimated_without_extrinsics(scans, seed):
    rng = np.random.default_rng(seed)
    tilt = Rotation.from_euler("zyx", rng.uniform(-1, 1, 3) * [180, 10, 10], degrees=True)
    height = rng.uniform(0, 3)
    aligned_points = scans[0].points[:, :3] + [0, 0, 1.73 - height]
    points = tilt.apply(aligned_points).astype(np.float32)

    ground = estimate_ground(points)

    assert ground.height == pytest.approx(height, abs=0.05)
    assert ground.apply(points)[:, 2] == pytest.approx(aligned_points[:, 2] + height, abs=0.15)
    assert ground.inverse().apply(ground.apply(points)) == pytest.approx(points, abs=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_ground_corrects_inaccurate_extrinsics_at_any_orientation(scans, seed):
    rng = np.random.default_rng(seed)
    rotation, translation = Rotation.random(random_state=seed), rng.uniform(-2, 2, 3)
    vehicle_points = scans[0].points[:, :3] + [0, 0, 1.73]
    points = rotation.inv().apply(vehicle_points - translation).astype(np.float32)
    pitch_error = Rotation.from_euler("y", 2, degrees=True)

    ground = estimate_ground(
        points, Transform((pitch_error * rotation).as_matrix(), translation + 0.3 * np.eye(3)[2])
    )

    assert ground.apply(points) == pytest.approx(vehicle_points, abs=0.2)
    assert ground.ground_alignment @ rotation.inv().apply([0, 0, 1]) == pytest.approx(
        [0, 0, 1], abs=0.005
    )
    box = ground.recentre_boxes(np.array([[10, 0, 1, 4, 2, 1.5, 0.5]]))
    assert ground.apply(box[:, :3] @ ground.ground_alignment)[0] == pytest.approx([10, 0, 1])
    heading = rotation.apply(compute_orientations(box, ground.ground_alignment)[0, :, 0])
    assert heading == pytest.approx([np.cos(0.5), np.sin(0.5), 0], abs=0.005)


def test_wall_or_sparse_cloud_has_no_ground(rng):
    wall = rng.uniform([5, -30, -2], [5, 30, 2], (5000, 3))
    assert estimate_ground(wall) is None
    assert estimate_ground(wall[:3]) is None
    assert estimate_ground(wall[:0]) is None
