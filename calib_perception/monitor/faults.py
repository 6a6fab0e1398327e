"""Detection of sensor faults, and debouncing of one fault's repeats into one event."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calib_perception.detections import Detections
from calib_perception.monitor.criteria import Reason
from calib_perception.settings.monitor import MonitorSettings, PointLossSettings
from calib_perception.utils.arrays import Array

_BASELINE_FRAME_COUNT = 10
_MIN_BASELINE_POINTS = 200
"""A sector with fewer is at the edge of the field of view, or too noisy to check."""
_DARK_HYSTERESIS = 1.5
"""A dark camera recovers at this multiple of the threshold, so that dusk is a single fault."""
_DEBOUNCE_NS, _BACKOFF_FACTOR = 10 * 10**9, 4
"""A fault is reported again once it was absent this long, times the factor for each repeat."""
_EVENT_TIMEOUT_NS = 600 * 10**9
"""A fault that returns after this long is a new event."""


class FaultKey(NamedTuple):
    """The identity of a fault of one sensor."""

    type: str
    sector: int | None = None


_FaultIterator = Iterator[tuple[FaultKey, Reason]]


class FaultDetector:
    """Detects one sensor's point loss, dark images and frozen images."""

    def __init__(self, sensor: str) -> None:
        self._sensor, self._is_dark, self._repeat_count = sensor, False, 0
        self._recent_counts: deque[Array] = deque(maxlen=_BASELINE_FRAME_COUNT)
        self._checksum: int | None = None

    def detect_faults(self, frame: Detections, settings: MonitorSettings) -> dict[FaultKey, Reason]:
        """Return the faults that are present in the sensor's next frame."""
        statistics = frame.sensor_statistics
        if statistics.points_per_sector is not None:
            return dict(self._check_scan(statistics.points_per_sector, settings.point_loss))
        if statistics.brightness is not None:
            return dict(self._check_image(statistics.brightness, statistics.checksum, settings))
        return {}

    def _check_scan(self, counts: Array, settings: PointLossSettings) -> _FaultIterator:
        if self._recent_counts and len(self._recent_counts[-1]) != len(counts):
            self._recent_counts.clear()
        baseline = np.median(self._recent_counts or [counts], axis=0)
        self._recent_counts.append(counts)
        if not settings.enabled:
            return
        # The total is checked as one more sector.
        baseline, current = np.append(baseline, baseline.sum()), np.append(counts, counts.sum())
        loss = np.where(baseline >= _MIN_BASELINE_POINTS, 1 - current / np.maximum(baseline, 1), 0)

        def describe_loss(subject: str, index: int, threshold: float) -> Reason:
            text = f"{subject} fell from {baseline[index]:.0f} to {current[index]}"
            return Reason("point_loss", text, float(loss[index]), threshold, self._sensor)

        if loss[-1] >= settings.overall:
            yield FaultKey("scan_loss"), describe_loss("the scan's returns", -1, settings.overall)
        elif not counts.any():
            reason = Reason("point_loss", "the scan is empty", 1.0, settings.overall, self._sensor)
            yield FaultKey("scan_loss"), reason
        elif sectors := np.flatnonzero(loss[:-1] >= settings.threshold).tolist():
            for sector in sorted(sectors, key=lambda sector: -loss[sector]):
                azimuth = (sector + 0.5) * 360 / len(counts) - 180
                subject = f"{len(sectors)} of {len(counts)} sectors lost their returns; "
                subject += f"the one at {azimuth:.0f} degrees"
                reason = describe_loss(subject, sector, settings.threshold)
                yield FaultKey("sector_loss", sector), reason

    def _check_image(
        self, brightness: float, checksum: int | None, settings: MonitorSettings
    ) -> _FaultIterator:
        dark, frozen, sensor = settings.dark_image, settings.frozen_image, self._sensor
        self._is_dark = brightness < dark.threshold * (_DARK_HYSTERESIS if self._is_dark else 1)
        count = self._repeat_count + 1 if checksum is not None and checksum == self._checksum else 0
        self._repeat_count, self._checksum = count, checksum
        if self._is_dark and dark.enabled:
            text = f"the image is dark, at {brightness:.1%} of full brightness"
            yield FaultKey("dark"), Reason("dark_image", text, brightness, dark.threshold, sensor)
        elif frozen.enabled and count >= frozen.threshold:
            text = f"the same image came {count + 1} times"
            yield FaultKey("frozen"), Reason("frozen_image", text, count, frozen.threshold, sensor)


@dataclass
class _FaultEvent:
    last_observed_ns: float = -math.inf
    repeat_count: int = 0


class FaultReport(NamedTuple):
    """The faults that a frame is flagged for."""

    new: list[Reason]
    repeated: list[Reason]


class FaultDebouncer:
    """Reports a fault when it begins, and its repeats with exponential backoff, for one sensor."""

    def __init__(self) -> None:
        self._events: dict[FaultKey, _FaultEvent] = {}
        self._previous_keys: set[FaultKey] = set()
        self._reported_ns: dict[str, int] = {}
        """By fault type. Sectors that fail within the debounce time have one report."""

    def report_faults(self, faults: Mapping[FaultKey, Reason], now_ns: int) -> FaultReport:
        """Select the faults to report from those that are present in the sensor's next frame."""
        new, repeated = [], []
        for key, reason in faults.items():
            event = self._events.setdefault(key, _FaultEvent())
            absent_ns = 0 if key in self._previous_keys else now_ns - event.last_observed_ns
            event.last_observed_ns = now_ns
            if absent_ns >= _EVENT_TIMEOUT_NS:
                event.repeat_count = 0
            elif absent_ns >= _DEBOUNCE_NS * _BACKOFF_FACTOR**event.repeat_count:
                event.repeat_count += 1
            else:
                continue
            if now_ns - self._reported_ns.get(key.type, -math.inf) >= _DEBOUNCE_NS:
                self._reported_ns[key.type] = now_ns
                if event.repeat_count:
                    repeated.append(replace(reason, description=f"again, {reason.description}"))
                else:
                    new.append(reason)
        self._previous_keys = set(faults)
        return FaultReport(new, repeated)
