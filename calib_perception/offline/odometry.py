"""Interpolate the sensor's pose at each frame from a recording's odometry or TF."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from calib_perception.bags.recording import Message, Recording
from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.geometry.transforms import (
    StaticTransforms,
    Transform,
    quaternions_to_rotations,
)
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import convert_header
from calib_perception.messages.rig import merge_transforms
from calib_perception.offline.inputs import list_topics
from calib_perception.utils.arrays import Array

_MAX_POSE_GAP_NS = 200_000_000
_MIN_COVERAGE = 0.9  # the fraction of frames that need a pose within that gap


def read_trajectories(
    recording: Recording, headers: Sequence[Header]
) -> dict[str, list[Transform]]:
    """Return a pose per header, by description of each source on the sensor's TF tree and clock."""
    names = {topic.name for topic in list_topics(recording, cdr.TRANSFORMS, cdr.ODOMETRY)}
    if names <= {topics.STATIC_TRANSFORMS}:
        return {}
    transforms, stamps = StaticTransforms(), np.array([header.stamp_ns for header in headers])
    sources: dict[tuple[str, str, str], dict[int, list[float]]] = defaultdict(dict)
    for message in recording.read_messages(names):
        if message.topic.name == topics.STATIC_TRANSFORMS:
            transforms = merge_transforms(transforms, message.data)
            continue
        with suppress(InputError):
            for stamped, t, q in _decode_poses(message):
                header = convert_header(stamped.header)
                samples = sources[message.topic.name, header.frame_id, stamped.child_frame_id]
                samples[header.stamp_ns] = [t.x, t.y, t.z, q.x, q.y, q.z, q.w]
    return {
        f"{parent} to {child} on {topic}": [pose.compose(extrinsics) for pose in poses]
        for (topic, parent, child), samples in sources.items()
        if (extrinsics := transforms.lookup_transform(headers[0].frame_id, child))
        and (poses := _interpolate_poses(samples, stamps))
    }


def _decode_poses(message: Message) -> list[tuple[Any, Any, Any]]:
    """Return each stamped message, with its translation and its quaternion."""
    decoded = cdr.decode_message(message.data, message.topic.type)
    if message.topic.type == cdr.ODOMETRY:
        return [(decoded, decoded.pose.pose.position, decoded.pose.pose.orientation)]
    return [(tf, tf.transform.translation, tf.transform.rotation) for tf in decoded.transforms]


def _interpolate_poses(samples: dict[int, list[float]], stamps: Array) -> list[Transform] | None:
    """Interpolate translations and quaternions linearly. Return None if coverage is too low."""
    times, poses = np.array(sorted(samples)), np.array([samples[t] for t in sorted(samples)])
    is_valid = np.isfinite(poses).all(axis=1) & poses[:, 3:].any(axis=1)
    times, poses = times[is_valid], poses[is_valid]
    if len(times) < 2:
        return None
    after = times.searchsorted(stamps).clip(1, len(times) - 1)
    gaps_ns = np.minimum(np.abs(times[after] - stamps), np.abs(times[after - 1] - stamps))
    if np.mean(gaps_ns <= _MAX_POSE_GAP_NS) < _MIN_COVERAGE:
        return None
    start, end = poses[after - 1], poses[after]
    end[(start * end)[:, 3:].sum(axis=1) < 0, 3:] *= -1  # takes the shorter arc
    fractions = ((stamps - times[after - 1]) / (times[after] - times[after - 1])).clip(-1, 2)
    poses = start + fractions[:, None] * (end - start)
    return list(map(Transform, quaternions_to_rotations(poses[:, 3:]), poses[:, :3]))
