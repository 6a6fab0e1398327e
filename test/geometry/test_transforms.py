"""Rotations and the static transform tree."""

import numpy as np
import pytest
from factories import make_tf_static_message
from scipy.spatial.transform import Rotation

from calib_perception.geometry.transforms import (
    StaticTransforms,
    euler_to_rotation,
    quaternions_to_rotations,
    rotations_to_quaternions,
)
from calib_perception.messages.rig import merge_transforms

IDENTITY_QUATERNION = 0, 0, 0, 1


def build_tree(*messages):
    transforms = StaticTransforms()
    for links in messages:
        transforms = merge_transforms(transforms, make_tf_static_message(*links).data)
    return transforms


@pytest.mark.parametrize("seed", range(5))
def test_lookup_matches_homogeneous_matrices(seed):
    rng, to_root, links = np.random.default_rng(seed), [np.eye(4)], []
    for child in range(1, 9):
        parent, rotation, matrix = rng.integers(child), Rotation.random(random_state=rng), np.eye(4)
        matrix[:3] = np.column_stack([rotation.as_matrix(), rng.normal(size=3)])
        to_root.append(to_root[parent] @ matrix)
        links.append((f"f{parent}", f"f{child}", matrix[:3, 3], rotation.as_quat()))
    tree = build_tree(links[4:], links[:4])
    for source, target in rng.integers(9, size=(20, 2)):
        expected = np.linalg.inv(to_root[target]) @ to_root[source] @ [1, 2, 3, 1]
        actual = tree.lookup_transform(f"f{source}", f"f{target}").apply(np.array([[1.0, 2, 3]]))
        assert actual[0] == pytest.approx(expected[:3])


def test_leading_slashes_and_rounded_quaternions_are_accepted():
    tree = build_tree([("/base_link", "/velodyne", (1, 0, 2), (0, 0, 0.707, 0.707))])
    assert tree.lookup_transform("velodyne", "base_link").rotation[1] == pytest.approx([1, 0, 0])


def test_later_message_replaces_transform():
    tree = build_tree(
        [("base", "lidar", (1, 0, 0), IDENTITY_QUATERNION)],
        [("base", "lidar", (2, 0, 0), IDENTITY_QUATERNION)],
    )
    assert tree.lookup_transform("lidar", "base").translation[0] == 2


@pytest.mark.parametrize(
    "links",
    [
        [("mast", "lidar", (0, 0, 0), IDENTITY_QUATERNION)],
        [
            ("mast", "lidar", (0, 0, 0), IDENTITY_QUATERNION),
            ("lidar", "mast", (0, 0, 0), IDENTITY_QUATERNION),
        ],
        [("base", "lidar", (0, 0, 0), (0, 0, 0, 0))],
        [("base", "lidar", (np.nan, 0, 0), IDENTITY_QUATERNION)],
    ],
    ids=["disconnected", "cycle", "zero quaternion", "NaN"],
)
def test_lookup_returns_none_for_disconnected_frames(links):
    assert build_tree(links).lookup_transform("lidar", "base") is None


def test_malformed_message_keeps_existing_transforms():
    tree = build_tree([("base", "lidar", (1, 0, 0), IDENTITY_QUATERNION)])
    assert merge_transforms(tree, b"\0\1\0\0\7").lookup_transform("lidar", "base")


def test_euler_angles_use_fixed_xyz_axes(rng):
    for angles in rng.uniform(-3, 3, (10, 3)):
        roll, pitch, yaw = Rotation.from_rotvec(np.diag(angles)).as_matrix()
        assert euler_to_rotation(*angles) == pytest.approx(yaw @ pitch @ roll)


def test_quaternion_conversions_match_scipy(rng):
    half_turns = Rotation.from_rotvec(np.pi * np.eye(3)).as_quat()
    rotations = Rotation.from_quat(np.vstack([rng.normal(size=(200, 4)), half_turns]))
    assert quaternions_to_rotations(rotations.as_quat()) == pytest.approx(rotations.as_matrix())
    dot_products = np.sum(
        rotations_to_quaternions(rotations.as_matrix()) * rotations.as_quat(), axis=1
    )
    assert np.abs(dot_products) == pytest.approx(1)
