"""Ordering and pairing of several sensors' frames by stamp, whatever their detectors' latency."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cmp_to_key
from typing import NamedTuple

from calib_perception.detections import Detections
from calib_perception.utils.arrays import Array
from calib_perception.utils.clock import MAX_GAP_NS

_TIMEOUT_NS = 500_000_000
_QUEUE_LENGTH = 64
"""Frames per sensor, which last longer than the timeout."""


class FrameTime(NamedTuple):
    """A frame's header stamp and its time of receipt."""

    stamp_ns: int
    received_ns: int

    def compute_offset_ns(self, other: "FrameTime") -> int:
        """Return the time since `other`: by stamp if both are on one clock, and else by receipt."""
        by_stamp, by_receipt = self.stamp_ns - other.stamp_ns, self.received_ns - other.received_ns
        has_stamps = self.stamp_ns and other.stamp_ns
        return by_stamp if has_stamps and abs(by_stamp - by_receipt) <= MAX_GAP_NS else by_receipt


@dataclass(eq=False, slots=True)
class TrackedFrame:
    """One sensor's frame. Only its N highest-scoring detections are tracked and assessed."""

    sensor: str
    time: FrameTime
    all_detections: Detections
    detections: Detections
    """Those N, at most `MAX_OBJECTS`."""
    track_ids: Array
    ranges: Array
    """In metres, or 0 in an image, shape (N,)."""


_BY_TIME = cmp_to_key(FrameTime.compute_offset_ns)


class FrameSynchronizer:
    """Delays a frame until all other sensors have reached its time, or until a timeout."""

    def __init__(self, sensors: Iterable[str]) -> None:
        self._pending: dict[str, deque[TrackedFrame]] = {sensor: deque() for sensor in sensors}
        self._recent = {sensor: deque[TrackedFrame]((), _QUEUE_LENGTH) for sensor in self._pending}

    def add_frame(self, frame: TrackedFrame) -> None:
        """Queue a frame. Its sensor need not be one of `sensors`."""
        self._pending.setdefault(frame.sensor, deque()).append(frame)
        self._recent.setdefault(frame.sensor, deque(maxlen=_QUEUE_LENGTH)).append(frame)

    def pop_frames(self, now_ns: int, flush: bool = False) -> Iterator[TrackedFrame]:
        """Yield the frames that need no further delay, or with `flush` all, in time order."""
        while heads := [queue[0] for _, queue in sorted(self._pending.items()) if queue]:
            first = min(heads, key=lambda frame: _BY_TIME(frame.time))
            has_timed_out = now_ns - min(head.time.received_ns for head in heads) > _TIMEOUT_NS
            is_full = any(len(queue) >= _QUEUE_LENGTH for queue in self._pending.values())
            is_synchronized = all(
                queue and queue[-1].time.compute_offset_ns(first.time) >= 0
                for queue in self._list_other_queues(first)
            )
            if not (flush or has_timed_out or is_full or is_synchronized):
                return
            yield self._pending[first.sensor].popleft()

    def find_paired_frames(self, frame: TrackedFrame, tolerance_s: float) -> list[TrackedFrame]:
        """Return each other sensor's nearest frame in time, if it is within `tolerance_s`."""

        def get_gap_ns(other: TrackedFrame) -> int:
            return abs(other.time.compute_offset_ns(frame.time))

        nearest = (min(queue, key=get_gap_ns) for queue in self._list_other_queues(frame) if queue)
        return [other for other in nearest if get_gap_ns(other) <= tolerance_s * 1e9]

    def _list_other_queues(self, frame: TrackedFrame) -> list[deque[TrackedFrame]]:
        return [queue for sensor, queue in sorted(self._recent.items()) if sensor != frame.sensor]
