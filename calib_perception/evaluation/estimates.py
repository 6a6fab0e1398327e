"""Metric keys and titles, and metric estimates with bootstrap confidence intervals."""

import re
from dataclasses import dataclass

import numpy as np

from calib_perception.ground_truth import Difficulty
from calib_perception.metrics.resampling import Resamples, split_into_segments
from calib_perception.utils.arrays import Array

_MIN_RESAMPLED_DRIVES, _SEGMENT_COUNT, _MAX_BOOTSTRAP_GROUPS = 5, 10, 200
_AP_TITLES = {"bev": "Bird's-eye AP at IoU", "3d": "3D AP at IoU", "2d": "2D AP at IoU"}
_STORED_AP_KEY = re.compile(r"(\w+)_ap_([^_]+)(?:_(easy|hard))?")
_TITLES = {
    "score_ece": "Score ECE",
    "score_ece_noise": "Score ECE of chance alone",
    "brier": "Brier score",
    "brier_gain": "Brier gain over the map",
    "ellipse_90_coverage": "90% ellipse coverage",
    "quantile_ece": "Quantile ECE",
    "nats_over_constant": "Nats over a constant covariance",
    "nll": "NLL of the centre",
    "box_nll": "NLL of the whole box",
    "energy_score": "Energy score of the centre",
    "sharpness": "Sharpness: the centre's mean sigma",
    "interval_coverage": "Interval coverage",
    "sigma": "Mean sigma",
    "bias": "Bias: label minus detection",
    "rmse": "RMS error of the centre",
    "nees": "NEES, ideally 2",
    "inflation": "Inflation needed",
    "nees_inflated": "NEES after inflation, out of fold",
    "autocorrelation_1": "Autocorrelation at 1 frame",
    "autocorrelation_5": "at 5",
    "autocorrelation_10": "at 10",
    "auroc": "AUROC",
    "caught_at_1": "Caught in 1% of frames",
    "caught_at_5": "in 5%",
    "caught_at_10": "in 10%",
}
_PERCENT_KEYS = "ellipse_90_coverage", "interval_coverage", *(f"caught_at_{n}" for n in (1, 5, 10))


class AveragePrecisionKey(str):
    """An AP metric's key in metrics.json. It carries the title, which depends on the match rule."""

    display_title: str


def create_ap_key(view: str, threshold: float, difficulty: Difficulty = Difficulty.MODERATE) -> str:
    """Create the key of AP at an IoU for the `view` "bev", "3d" or "2d", or within a "distance"."""
    suffixes = [] if difficulty == Difficulty.MODERATE else [difficulty.name.lower()]
    key = AveragePrecisionKey("_".join([f"{view}_ap_{threshold:g}", *suffixes]))
    key.display_title = ", ".join([f"{_AP_TITLES.get(view, 'AP within')} {threshold:g}", *suffixes])
    return key


def decode_metric_key(key: str) -> str:
    """Return a key that was read from metrics.json, as an `AveragePrecisionKey` if it is one."""
    if not (parsed := _STORED_AP_KEY.fullmatch(key)):
        return key
    view, threshold, difficulty = parsed.groups("moderate")
    return create_ap_key(view, float(threshold), Difficulty[difficulty.upper()])


def get_metric_title(key: str) -> str:
    """Return the display title of the metric `key`; an unknown key is its own title."""
    return key.display_title if isinstance(key, AveragePrecisionKey) else _TITLES.get(key, key)


def _format_number(number: float, key: str) -> str:
    if isinstance(key, AveragePrecisionKey):
        return f"{number:.1f}"
    return f"{number:.1%}" if key in _PERCENT_KEYS else f"{number:.3f}"


@dataclass(frozen=True)
class MetricEstimate:
    """A metric's value, sample count and 95% bootstrap confidence interval."""

    value: float
    count: int
    interval: tuple[float, float] | None = None

    @classmethod
    def from_bootstrap(cls, results: Array, count: int) -> "MetricEstimate":
        """Summarise `results`, shape (1 + R,): the metric on the data, then on R resamples."""
        resampled = np.sort(results[1:][np.isfinite(results[1:])])
        if not len(resampled):
            return cls(float(results[0]), count)
        tail = round(0.025 * (len(resampled) - 1))
        value, low, high = map(float, (results[0], resampled[tail], resampled[-1 - tail]))
        # Resampling noise biases an ECE upward, so the percentile interval may exclude the value.
        return cls(value, count, (min(low, value), max(high, value)))

    def format_value(self, key: str) -> str:
        """Format the value in the number format of the metric `key`."""
        return _format_number(self.value, key)

    def format_interval(self, key: str) -> str:
        """Format the interval as "low to high"; the text is empty without an interval."""
        return " to ".join(_format_number(bound, key) for bound in self.interval or ())

    def format_summary(self, key: str) -> str:
        """Format the estimate as "value (low to high), n=count"."""
        interval = f" ({self.format_interval(key)})" if self.interval else ""
        return f"{self.format_value(key)}{interval}, n={self.count}"


MetricEstimates = dict[str, MetricEstimate]
"""Estimates by metric key."""


def create_estimates(results: dict[str, Array], count: int) -> MetricEstimates:
    """Apply `MetricEstimate.from_bootstrap` to the results of each metric key."""
    return {key: MetricEstimate.from_bootstrap(values, count) for key, values in results.items()}


def resample_drives(drives: Array) -> tuple[Resamples, str]:
    """Return bootstrap resamples of frames, and the name of the unit that is resampled.

    `drives`, shape (F,), is each frame's drive. Few drives are split into time segments.
    """
    drive_names, drive_indices = np.unique(drives, return_inverse=True)
    if len(drive_names) >= _MIN_RESAMPLED_DRIVES:
        return Resamples.from_groups(drive_indices % _MAX_BOOTSTRAP_GROUPS), "drives"
    segment_counts = np.ceil(_SEGMENT_COUNT * np.bincount(drive_indices) / len(drives)).astype(int)
    segments = split_into_segments(drive_indices, segment_counts)
    return Resamples.from_groups(segments), "stretches of time"
