"""Tracking whether a time window was recorded completely, and describing its gaps."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from calib_perception.bags.recording import Message
from calib_perception.messages.common import decode_header
from calib_perception.utils.clock import estimate_period

_MAX_INTERVAL_PERIODS = 1.75  # a longer interval means that a frame is missing
_MAX_DELAY_NS = 500_000_000  # extra receive delay allowed if the stamps show no missing frame
_PERIOD_SAMPLE_COUNT = 100
_MAX_HISTORY_LENGTH = 1_000_000  # bounds memory while the clock is paused


@dataclass(eq=False)
class TimeWindow:
    """A closed time interval, compared by identity. Either bound may be infinite."""

    start_ns: float
    end_ns: float


class _MessageLoss(NamedTuple):
    time_ns: int
    message_count: int
    written_to: TimeWindow | None


class _FrameArrival(NamedTuple):
    time_ns: float
    stamp_ns: int = 0
    interval_ns: float = math.inf  # since the previous frame


class _ArrivalHistory:
    """The receive times of one sensor topic's frames."""

    def __init__(self) -> None:
        self._arrivals: deque[_FrameArrival] = deque(maxlen=_MAX_HISTORY_LENGTH)
        self._intervals_ns: deque[int] = deque(maxlen=_PERIOD_SAMPLE_COUNT)

    def add_frame(self, time_ns: int, stamp_ns: int) -> None:
        """Add a frame. Intervals use the stamps, which have no transport jitter, if they rise."""
        interval_ns = math.inf
        if self._arrivals:
            previous = self._arrivals[-1]
            use_stamps = 0 < previous.stamp_ns < stamp_ns
            interval_ns = stamp_ns - previous.stamp_ns if use_stamps else time_ns - previous.time_ns
            if interval_ns > 0:
                self._intervals_ns.append(int(interval_ns))
        self._arrivals.append(_FrameArrival(time_ns, stamp_ns, interval_ns))

    def evict_before(self, time_ns: float) -> None:
        """Evict the frames before `time_ns`, except the newest of them."""
        while len(self._arrivals) > 1 and self._arrivals[1].time_ns < time_ns:
            self._arrivals.popleft()

    def measure_max_gap_ns(self, window: TimeWindow) -> float | None:
        """Return the longest duration in `window` with missing frames, or None if there is none."""
        period_ns = estimate_period(self._intervals_ns) if self._intervals_ns else 0
        max_interval_ns, gaps_ns = _MAX_INTERVAL_PERIODS * period_ns, []
        arrivals = [_FrameArrival(-math.inf), *self._arrivals, _FrameArrival(math.inf)]
        for previous, current in pairwise(arrivals):
            gap_ns = min(current.time_ns, window.end_ns) - max(previous.time_ns, window.start_ns)
            is_consecutive = current.interval_ns <= max_interval_ns
            is_inside = window.start_ns <= previous.time_ns and current.time_ns <= window.end_ns
            if is_inside and not is_consecutive:
                gap_ns = current.interval_ns
            if gap_ns > max_interval_ns + (_MAX_DELAY_NS if is_consecutive else 0):
                gaps_ns.append(gap_ns)
        return max(gaps_ns, default=None)


class CoverageTracker:
    """The recent interruptions, lost messages and sensor frame arrivals."""

    def __init__(self) -> None:
        self._histories: defaultdict[str, _ArrivalHistory] = defaultdict(_ArrivalHistory)
        self._interruptions: deque[tuple[TimeWindow, str]] = deque()
        self._losses: deque[_MessageLoss] = deque(maxlen=_MAX_HISTORY_LENGTH)

    def add_frame(self, message: Message) -> None:
        """Register the arrival of a scan or an image."""
        header = decode_header(message.data)
        stamp_ns = header.stamp_ns if header else 0
        self._histories[message.topic.name].add_frame(message.time_ns, stamp_ns)

    def add_interruption(self, start_ns: float, end_ns: float, description: str) -> None:
        """Register an interval in which nothing was recorded."""
        self._interruptions.append((TimeWindow(start_ns, end_ns), description))

    def add_loss(self, time_ns: int, count: int = 1, written_to: TimeWindow | None = None) -> None:
        """Register lost messages. They do not count for the clip that they were `written_to`."""
        self._losses.append(_MessageLoss(time_ns, count, written_to))

    def evict_before(self, time_ns: float) -> None:
        """Evict the entries that cannot affect a window that starts at or after `time_ns`."""
        for history in self._histories.values():
            history.evict_before(time_ns)
        while self._interruptions and self._interruptions[0][0].end_ns < time_ns:
            self._interruptions.popleft()
        while self._losses and self._losses[0].time_ns < time_ns:
            self._losses.popleft()

    def count_losses(self, window: TimeWindow) -> int:
        """Return the number of messages that the clip of `window` lacks."""
        losses = (loss for loss in self._losses if window.start_ns <= loss.time_ns <= window.end_ns)
        return sum(loss.message_count for loss in losses if loss.written_to is not window)

    def describe_gaps(self, window: TimeWindow, expected_topics: Collection[str]) -> Iterator[str]:
        """Describe each interruption, and each received or expected topic with missing frames."""
        for interruption, description in self._interruptions:
            if interruption.start_ns < window.end_ns and interruption.end_ns > window.start_ns:
                yield description
        for name in sorted({*self._histories, *expected_topics}):
            if gap_ns := self._histories.get(name, _ArrivalHistory()).measure_max_gap_ns(window):
                yield f"{name} has no frame for {gap_ns / 1e9:.2f} s"
