"""Detecting input drift: statistics outside the ranges that a calibration map was fitted on."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import median

import numpy as np

from calib_perception.detections import DetectionColumns, Detections, SensorStatistics
from calib_perception.errors import InputProblem
from calib_perception.utils.arrays import Array

InputRanges = Mapping[str, tuple[float, float]]

_RANGE_QUANTILES, _MARGIN_FACTOR = (0.01, 0.99), 1.5
_WINDOW_FRAMES, _MIN_FRAMES = 100, 20


def compute_input_ranges(
    table: DetectionColumns, frames: Sequence[SensorStatistics]
) -> InputRanges:
    """Return the 1% and 99% quantiles of each input statistic, to four significant digits."""
    ranges = {}
    for name, values in _compute_statistics(table, frames).items():
        if (values > 0).any():
            low, high = np.quantile(values[values > 0], _RANGE_QUANTILES)
            ranges[name] = float(f"{low:.4g}"), float(f"{high:.4g}")
    return ranges


class DriftMonitor:
    """Compares each statistic's median over the recent frames with its expected range."""

    def __init__(self, expected_ranges: InputRanges) -> None:
        self._expected_ranges = expected_ranges
        self._windows: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=_WINDOW_FRAMES))

    def check_frame(self, detections: Detections) -> InputProblem | None:
        """Add a frame, and report the statistics that have drifted, if any."""
        details = []
        for name, values in _compute_statistics(detections, [detections.sensor_statistics]).items():
            window = self._windows[name]
            if len(values) and (value := median(values.tolist())) > 0:
                window.append(value)
            if name in self._expected_ranges and len(window) >= _MIN_FRAMES:
                (low, high), current = self._expected_ranges[name], median(window)
                if not low / _MARGIN_FACTOR <= current <= high * _MARGIN_FACTOR:
                    details.append(f"{name} {current:.4g}, expected {low:g} to {high:g}")
        summary = "the input is unlike the map's, which may not hold"
        return InputProblem(summary, ", and ".join(details)) if details else None


def _compute_statistics(
    detections: DetectionColumns, frames: Sequence[SensorStatistics]
) -> dict[str, Array]:
    # Box statistics reveal a change of coordinate frame or of units in any detector's output.
    boxes, image_size = detections.boxes, detections.image_size
    if detections.is_3d:
        statistics = {"object range": np.hypot(*boxes[:, :2].T), "object height": boxes[:, 5]}
    else:
        image_heights = 1 if image_size is None else image_size[..., 1]
        statistics = {"object height": boxes[:, 3] / image_heights}
    # The densest sector distinguishes lidars, whatever their horizontal field of view.
    sectors = [frame.points_per_sector for frame in frames]
    return statistics | {
        "returns in a sector": np.array([counts.max() for counts in sectors if counts is not None]),
        "brightness": np.array([frame.brightness for frame in frames if frame.brightness]),
    }
