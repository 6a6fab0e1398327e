"""Rates, frame loss, latency and clock skew of a node's input."""

import logging
from collections import deque

from calib_perception.utils.clock import MAX_GAP_NS, estimate_period

log = logging.getLogger(__name__)

MAX_SKEW_S = 1.0
_WINDOW_SIZE = 100
_RATE_WINDOW_S = 3.0
_MIN_INTERVAL_COUNT = 10
_MAX_LOSS_FRACTION = 0.1


class TopicStatistics:
    """Statistics in steady-clock seconds. One thread may record arrivals, and another outputs."""

    def __init__(self) -> None:
        self.latest_arrival_s = float("-inf")
        self.skew_s, self._has_warned = 0.0, False
        self._lost_count = 0
        self._previous_stamp_ns: int | None = None
        self._arrival_times_s: deque[float] = deque(maxlen=_WINDOW_SIZE)
        self._output_times_s: deque[float] = deque(maxlen=_WINDOW_SIZE)
        self._latencies_ms: deque[float] = deque(maxlen=_WINDOW_SIZE)
        self._intervals_ns: deque[int] = deque(maxlen=_WINDOW_SIZE)
        self._lost_per_interval: deque[int] = deque(maxlen=_WINDOW_SIZE)

    def record_arrival(self, now_s: float, stamp_ns: int | None, clock_ns: int) -> None:
        """Record a frame, whose stamp is None if it is malformed. `clock_ns` is the node's time."""
        self.latest_arrival_s = now_s
        self._arrival_times_s.append(now_s)
        previous_ns, self._previous_stamp_ns = self._previous_stamp_ns, stamp_ns
        if stamp_ns is None:
            return
        if previous_ns and 0 < stamp_ns - previous_ns <= MAX_GAP_NS:  # longer is an outage
            self._record_interval(stamp_ns - previous_ns)
        self.skew_s = (stamp_ns - clock_ns) / 1e9
        if clock_ns and abs(self.skew_s) > MAX_SKEW_S and not self._has_warned:
            self._has_warned = True
            log.warning("%s. No frame is dropped because of this", describe_skew(self.skew_s))

    def record_output(self, now_s: float, arrival_s: float) -> None:
        """Record the output for the frame that arrived at `arrival_s`."""
        self._output_times_s.append(now_s)
        self._latencies_ms.append(1e3 * (now_s - arrival_s))

    @property
    def loss_fraction(self) -> float:
        """The fraction of recent frames that were lost, inferred from the stamps."""
        lost_count = sum(self._lost_per_interval)
        return lost_count / max(lost_count + len(self._lost_per_interval), 1)

    @property
    def warning(self) -> str | None:
        """A warning if the frame loss is excessive."""
        loss = self.loss_fraction
        if loss <= _MAX_LOSS_FRACTION or len(self._lost_per_interval) < _MIN_INTERVAL_COUNT:
            return None
        return f"{loss:.0%} of the frames are lost on the way: run calib-perception doctor"

    def get_input_rate(self, now_s: float) -> float:
        """Return the recent input rate in Hz."""
        return _estimate_rate(list(self._arrival_times_s), now_s)

    def get_diagnostics(self, now_s: float) -> dict[str, object]:
        """Return the statistics as diagnostics values, by key."""
        latencies_ms = list(self._latencies_ms) or [0.0]
        return {
            "input rate (Hz)": f"{self.get_input_rate(now_s):.1f}",
            "output rate (Hz)": f"{_estimate_rate(list(self._output_times_s), now_s):.1f}",
            "frames lost on the way": self._lost_count,
            "recent loss": f"{self.loss_fraction:.0%}",
            "latency (ms)": f"{latencies_ms[-1]:.1f}",
            "worst recent latency (ms)": f"{max(latencies_ms):.1f}",
            "stamps less the clock (s)": f"{self.skew_s:.3f}",
        }

    def _record_interval(self, interval_ns: int) -> None:
        self._intervals_ns.append(interval_ns)
        if len(self._intervals_ns) >= _MIN_INTERVAL_COUNT:
            period_ns = estimate_period(self._intervals_ns)
            self._lost_per_interval.append(max(int(interval_ns / period_ns + 0.25) - 1, 0))
            self._lost_count += self._lost_per_interval[-1]


def describe_skew(skew_s: float) -> str:
    """Describe the offset of a sensor's stamps from the node's clock."""
    offset_s, direction = abs(skew_s), "ahead of" if skew_s > 0 else "behind"
    duration = f"{offset_s / 86400:.0f} days" if offset_s > 2 * 86400 else f"{offset_s:.1f} s"
    return f"the sensor's stamps are {duration} {direction} this node's clock"


def _estimate_rate(times_s: list[float], now_s: float) -> float:
    recent = [time_s for time_s in times_s if time_s > now_s - _RATE_WINDOW_S]
    if len(recent) < 2:
        return len(recent) / _RATE_WINDOW_S
    span_s = recent[-1] - recent[0]
    return (len(recent) - 1) / max(span_s, now_s - recent[0] - span_s / (len(recent) - 1), 1e-3)
