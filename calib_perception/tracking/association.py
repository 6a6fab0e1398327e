"""Associating detections from frame to frame, with a constant-velocity gate and no odometry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from calib_perception.detections import Detections
from calib_perception.geometry.boxes import rotate_vectors
from calib_perception.geometry.transforms import Transform
from calib_perception.metrics.matching import match_greedily
from calib_perception.utils.arrays import Array

MAX_OBJECTS = 300
"""Only a frame's first detections, which score highest, are associated."""
_MAX_TRACKS = 1000
_MAX_COAST_S = 2.0


@dataclass(frozen=True, eq=False)
class Association:
    """The result for one frame of N detections, M of which the previous frame had too."""

    track_ids: Array
    """Shape (N,)."""
    indices: Array
    """The indices of those M in this frame."""
    previous_indices: Array


@dataclass(frozen=True, eq=False)
class _TrackStates:
    ids: Array
    classes: Array
    positions_xy: Array
    velocities_xy: Array
    has_velocity: Array
    coast_times_s: Array
    """Since each track's latest detection."""


class Associator:
    """Assigns one sensor's detections to tracks, greedily."""

    def __init__(self, id_generator: Iterator[int]) -> None:
        self._id_generator, self._previous_count = id_generator, 0
        self._tracks = self._start_tracks(np.empty(0, str), np.empty((0, 2)))
        """Those of the previous frame come first, in its order."""

    def associate(self, detections: Detections, positions_xy: Array, step_s: float) -> Association:
        """Add a frame, `step_s` after the previous one. `positions_xy`, (N, 2), are its centres."""
        positions_xy, tracks = positions_xy[:MAX_OBJECTS], self._tracks
        tracks.coast_times_s[:] += max(step_s, 1e-3)
        rows, columns = _match_tracks(detections, positions_xy, tracks)

        updated = self._start_tracks(detections.classes[:MAX_OBJECTS], positions_xy)
        updated.ids[rows], updated.has_velocity[rows] = tracks.ids[columns], True
        displacements = positions_xy[rows] - tracks.positions_xy[columns]
        updated.velocities_xy[rows] = displacements / tracks.coast_times_s[columns, None]

        is_coasting = tracks.coast_times_s < _MAX_COAST_S
        is_coasting[columns] = False
        coasting = np.flatnonzero(is_coasting)[: _MAX_TRACKS - len(positions_xy)]
        pairs = zip(vars(updated).values(), vars(tracks).values(), strict=True)
        self._tracks = _TrackStates(*(np.concatenate([a, b.take(coasting, 0)]) for a, b in pairs))
        is_consecutive, self._previous_count = columns < self._previous_count, len(positions_xy)
        return Association(updated.ids, rows[is_consecutive], columns[is_consecutive])

    def _start_tracks(self, classes: Array, positions_xy: Array) -> _TrackStates:
        count = len(classes)
        ids = np.fromiter(islice(self._id_generator, count), int, count)
        velocities, has_velocity = np.zeros((count, 2)), np.zeros(count, bool)
        return _TrackStates(ids, classes, positions_xy, velocities, has_velocity, np.zeros(count))


def _match_tracks(
    detections: Detections, positions_xy: Array, tracks: _TrackStates
) -> tuple[Array, Array]:
    """Return matched detection and track indices. A track with no velocity has a wider gate."""
    boxes, coast_times = detections.aligned_boxes[:MAX_OBJECTS], tracks.coast_times_s
    gate_times = np.minimum(coast_times, 0.5) * np.where(tracks.has_velocity, 1, 3.5)
    if detections.is_3d:
        gates = np.hypot(boxes[:, 3:4], boxes[:, 4:5]) / 2 + 10 * gate_times
    else:
        gates = (np.hypot(boxes[:, 2:3], boxes[:, 3:4]) + 1) * (0.3 + 2 * gate_times)
    x, y = tracks.positions_xy.T + tracks.velocities_xy.T * coast_times
    distances = np.hypot(positions_xy[:, :1] - x, positions_xy[:, 1:] - y) / gates
    rows, columns = np.nonzero(distances < 1)
    is_same_class = detections.classes[rows] == tracks.classes[columns]
    rows, columns = rows[is_same_class], columns[is_same_class]
    # High-scoring detections and recently observed tracks are matched first.
    costs = distances[rows, columns] + coast_times[columns] - detections.scores[rows] / 2
    matched = match_greedily(np.argsort(costs, kind="stable"), rows, columns)
    return rows[matched], columns[matched]


MAX_PERIOD_S = 0.25
_PERIOD_TOLERANCE = 0.3
"""As a fraction of the period. A sensor scans evenly, but its host's stamps have jitter."""


@dataclass(frozen=True, eq=False)
class TrackAssociations:
    """Tracks as doubly linked lists over the N rows of `DetectionTable.from_frames(frames)`."""

    previous_rows: Array
    """Shape (N + 1,), with -1 for none. The last entry is -1, so lookups can be chained."""
    next_rows: Array
    period_s: float
    consecutive_count: int
    """The number of frames that are one period after the previous frame."""
    boxes: Array
    """Shape (N, D), in the world frame if there are poses."""
    world_rotations: Array
    """From the sensor's frame to that of `boxes`, shape (N, 3, 3) or (3, 3)."""

    @classmethod
    def from_frames(
        cls, frames: Sequence[Detections], poses: Sequence[Transform] = ()
    ) -> "TrackAssociations":
        """Associate consecutive frames. `poses` map each to a fixed world frame with z up."""
        steps_s = np.diff([frame.header.stamp_ns for frame in frames]) / 1e9
        periods_s = steps_s[(steps_s > 0) & (steps_s <= MAX_PERIOD_S)]
        period_s = float(np.median(periods_s)) if len(periods_s) else MAX_PERIOD_S
        is_periodic = np.abs(steps_s - period_s) <= _PERIOD_TOLERANCE * period_s
        is_consecutive = np.append(False, is_periodic) & bool(len(periods_s))
        sizes = list(map(len, frames))
        starts, previous_rows = np.cumsum([0, *sizes]), np.full(sum(sizes) + 1, -1)
        boxes = [frame.boxes for frame in frames]
        boxes = list(map(_transform_to_world, boxes, poses)) or boxes
        for index, frame in enumerate(frames):
            if not is_consecutive[index]:
                associator = Associator(count())
            positions_xy = (boxes[index] if poses else frame.aligned_boxes)[:, :2]
            step_s = steps_s[index - 1] if is_consecutive[index] else 0.0
            association = associator.associate(frame, positions_xy, step_s)
            rows = starts[index] + association.indices
            previous_rows[rows] = starts[index - 1] + association.previous_indices
        next_rows, rows = np.full_like(previous_rows, -1), np.flatnonzero(previous_rows >= 0)
        next_rows[previous_rows[rows]] = rows
        rotations = np.repeat([pose.rotation for pose in poses], sizes, 0) if poses else np.eye(3)
        table = np.concatenate(list(filter(len, boxes)) or boxes[:1])
        return cls(previous_rows, next_rows, period_s, int(is_consecutive.sum()), table, rotations)

    @property
    def start_rows(self) -> Array:
        """The first row of each track."""
        return np.flatnonzero(self.previous_rows[:-1] < 0)

    def truncate_rows(self, row_count: int) -> "TrackAssociations":
        """Return the tracks within the first `row_count` rows."""
        next_rows, rotations = self.next_rows[:-1][:row_count], self.world_rotations
        return replace(
            self,
            previous_rows=np.append(self.previous_rows[:-1][:row_count], -1),
            next_rows=np.append(np.where(next_rows < row_count, next_rows, -1), -1),
            boxes=self.boxes[:row_count],
            world_rotations=rotations[:row_count] if rotations.ndim == 3 else rotations,
        )

    def get_neighbours(self, radius: int, stride: int = 1) -> Array:
        """Return each row's track, `stride` frames apart, shape (2 radius + 1, N); -1 for none."""
        before, after = [np.arange(len(self.boxes))], [np.arange(len(self.boxes))]
        for _ in range(radius * stride):
            before.append(self.previous_rows[before[-1]])
            after.append(self.next_rows[after[-1]])
        return np.array([*before[::-stride], *after[stride::stride]])

    def rotate_to_sensor(self, vectors: Array) -> Array:
        """Rotate box differences (N, D) from the frame of `boxes` to each row's sensor frame."""
        inverses = self.world_rotations.swapaxes(-1, -2)
        return np.hstack([rotate_vectors(vectors, inverses), vectors[:, 3:]])

    def rotate_to_world(self, vectors: Array) -> Array:
        """Rotate box differences (N, D) from each row's sensor frame to the frame of `boxes`."""
        return np.hstack([rotate_vectors(vectors, self.world_rotations), vectors[:, 3:]])


def _transform_to_world(boxes: Array, pose: Transform) -> Array:
    heading = np.arctan2(pose.rotation[1, 0], pose.rotation[0, 0])
    return np.column_stack([pose.apply(boxes[:, :3]), boxes[:, 3:6], boxes[:, 6:] + heading])
