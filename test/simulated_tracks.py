"""A simulated detector on cars in motion, with autocorrelated errors."""

import numpy as np
from factories import SECOND_NS

from calib_perception.detections import Detections, Header
from calib_perception.geometry.boxes import rotate_vectors, yaw_to_rotations
from calib_perception.geometry.transforms import Transform
from calib_perception.ground_truth import GroundTruth

CAR_COUNT, FRAMES_PER_DRIVE = 12, 40


def get_ego_pose(frame, swerve):
    return Transform(yaw_to_rotations(swerve * np.sin(1.3 * frame)), np.array([0.3 * frame, 0, 0]))


def simulate_tracks(drives, seed=0, noise=1.0, persistent_fraction=0.72, swerve=0.0):
    """A fraction of each error's variance is constant for its car, and the rest is independent."""
    rng, frames = np.random.default_rng(seed), []
    for drive in range(drives):
        positions = rng.uniform(12, 60, CAR_COUNT) * np.exp(
            2j * np.pi * np.arange(CAR_COUNT) / CAR_COUNT
        )
        start = np.column_stack([positions.real, positions.imag, np.full(CAR_COUNT, -1)])
        velocities, persistent_errors = (
            rng.normal(0, 0.05, (CAR_COUNT, 3)) * [1, 1, 0],
            rng.normal(size=(CAR_COUNT, 7)),
        )
        for step in range(FRAMES_PER_DRIVE):
            header = Header((1 + 20 * drive) * SECOND_NS + step * SECOND_NS // 10, "lidar")
            pose = get_ego_pose(step, swerve)
            centres = rotate_vectors(start + step * velocities - pose.translation, pose.rotation.T)
            true_boxes = np.column_stack([centres, np.tile([4.2, 1.8, 1.5, 0.5], (CAR_COUNT, 1))])
            true_boxes[:, 6] -= swerve * np.sin(1.3 * step)
            errors = persistent_fraction**0.5 * persistent_errors + (
                1 - persistent_fraction
            ) ** 0.5 * rng.normal(size=(CAR_COUNT, 7))
            sigmas = 0.002 * noise * np.hypot(*centres[:, :2].T)[:, None]
            scores, classes = rng.uniform(0.6, 1, CAR_COUNT), ["car"] * CAR_COUNT
            detections = Detections.plain(
                classes, scores, true_boxes + sigmas * errors, header=header
            )
            frames.append(
                (detections, GroundTruth.plain(classes, true_boxes, f"{seed}-{drive}", header))
            )
    return frames
