"""Tuning `min_severity` to a recording budget on unlabelled drives, and the report of `tune`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from calib_perception.evaluation.rendering import Chart, ChartSeries, Color, render_page
from calib_perception.monitor.budget import ClipRequest, RecordingBudget
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.utils.arrays import Array
from calib_perception.utils.clock import MAX_GAP_NS

_CANDIDATE_COUNT, _SEVERITY_DECIMALS, _TIMELINE_BINS = 80, 4, 1000
_SEARCH_FACTOR = 3
"""A `min_severity` is tried if, with no limit, it records within this factor of the budget."""


@dataclass(frozen=True, eq=False)
class SimulatedRecording:
    """What the recorder would write. `is_recorded` has an element for each frame of all drives."""

    is_recorded: Array
    recorded_fraction: float
    expected_errors: float
    flag_count: int
    reasons: Counter[str]


class BudgetSimulator:
    """Applies the monitor's budget to the clip requests of each drive, one for each frame."""

    def __init__(self, drives: Sequence[Sequence[ClipRequest]], recorder: RecorderSettings) -> None:
        self._drives, self._recorder = drives, recorder
        self._requests = [request for drive in drives for request in drive]
        self.severities = np.array([request.severity for request in self._requests])
        times_ns = ([request.now_ns for request in drive] for drive in drives)
        steps_ns = np.concatenate([np.diff(times, prepend=-np.inf) for times in times_ns])
        is_continuous = (steps_ns >= 0) & (steps_ns <= MAX_GAP_NS)
        self.durations_s: Array = np.where(is_continuous, steps_ns / 1e9, 0)
        """The driving time since the previous frame; 0 after a clock jump."""
        self._times_s = np.cumsum(np.where(is_continuous, steps_ns / 1e9, 1e4))

    def simulate_recording(self, settings: MonitorSettings) -> SimulatedRecording:
        """Simulate the clips that `settings` would record."""
        is_flagged: list[bool] = []
        # With no limit, a request below min_severity changes no state, and most are below it.
        floor = settings.min_severity if settings.budget == 1 else 0.0
        for drive in self._drives:
            budget = RecordingBudget(settings, self._recorder)
            is_flagged += [
                bool(r.urgent_criteria or r.severity >= floor) and budget.admit_request(r)
                for r in drive
            ]
        flag_times, recorder = self._times_s[np.array(is_flagged)], self._recorder
        midpoints = self._times_s - self.durations_s / 2
        started = np.searchsorted(flag_times - recorder.seconds_before, midpoints, "right")
        is_recorded = started > np.searchsorted(flag_times + recorder.seconds_after, midpoints)
        reasons = Counter(name for r in compress(self._requests, is_flagged) for name in r.criteria)
        fraction = float(self.durations_s[is_recorded].sum() / self.durations_s.sum())
        errors = float((self.severities / (1 - self.severities))[is_recorded].sum())
        return SimulatedRecording(is_recorded, fraction, errors, len(flag_times), reasons)

    def sweep_min_severity(self, settings: MonitorSettings) -> dict[float, float]:
        """Return the recorded fraction with no budget limit, by descending `min_severity`."""
        descending, step = np.sort(self.severities)[::-1], 10.0**-_SEVERITY_DECIMALS
        sampled = descending[np.geomspace(1, len(descending), _CANDIDATE_COUNT).astype(int) - 1]
        levels = {1.0, 0.0, *(round(float(s // step * step), _SEVERITY_DECIMALS) for s in sampled)}
        candidates = (replace(settings, budget=1.0, min_severity=s) for s in sorted(levels)[::-1])
        return {c.min_severity: self.simulate_recording(c).recorded_fraction for c in candidates}


def tune_min_severity(
    simulator: BudgetSimulator, settings: MonitorSettings, fractions: dict[float, float]
) -> MonitorSettings:
    """Return `settings` with the `min_severity` that records the most expected errors in budget.

    `fractions` is from `sweep_min_severity`. Corner cases come in bursts that the saved budget
    cannot always cover, so with no limit the best value may record more than the budget.
    """
    best, max_errors = replace(settings, min_severity=1.0), 0.0
    start = sum(fraction < settings.budget / _SEARCH_FACTOR for fraction in fractions.values())
    for min_severity in list(fractions)[max(start - 1, 0) :]:
        candidate = replace(settings, min_severity=min_severity)
        result = simulator.simulate_recording(candidate)
        if result.recorded_fraction <= settings.budget and result.expected_errors > max_errors:
            best, max_errors = candidate, result.expected_errors
        if max_errors and fractions[min_severity] > settings.budget * _SEARCH_FACTOR:
            break
    return best


def render_tuning_report(
    simulator: BudgetSimulator,
    settings: MonitorSettings,
    recorded_fractions: Mapping[float, float],
    result: SimulatedRecording,
    metadata: Mapping[str, str],
) -> str:
    """Render the page. `recorded_fractions` is by `min_severity`, with no budget limit."""
    min_severity, budget = settings.min_severity, settings.budget
    charts = []
    for title, y_max in (("In clips", 1), ("Near the budget", min(1.0, 4 * budget))):
        x = [level for level, fraction in recorded_fractions.items() if fraction <= y_max]
        y = [recorded_fractions[level] for level in x]
        series = [
            ChartSeries("recorded with no limit", Color.BLUE, x, y),
            ChartSeries("the budget", Color.ORANGE, [0, 1], [budget, budget]),
            ChartSeries("chosen", Color.PURPLE, [min_severity, min_severity], [0, y_max]),
        ]
        charts.append(Chart(title, "min_severity", "fraction of the drive", series, y_max=y_max))
    return render_page(
        "evaluation/tuning_report.html.jinja",
        budget=budget,
        metadata=metadata,
        charts=charts,
        timeline=_build_timeline(simulator, result.is_recorded, min_severity),
        reasons=result.reasons.most_common(),
    )


def _build_timeline(simulator: BudgetSimulator, is_recorded: Array, min_severity: float) -> Chart:
    """Plot the peak severity in each time bin, and shade the bins that are recorded."""
    progress = np.cumsum(simulator.durations_s) / simulator.durations_s.sum()
    frame_bins = np.minimum(progress * _TIMELINE_BINS, _TIMELINE_BINS - 1).astype(int)
    bins, starts = np.unique(frame_bins, return_index=True)
    x, is_recorded = bins / _TIMELINE_BINS, np.maximum.reduceat(is_recorded, starts)
    series = [
        ChartSeries("clips", Color.ORANGE, x, is_recorded, is_filled=True),
        ChartSeries("severity", Color.BLUE, x, np.maximum.reduceat(simulator.severities, starts)),
        ChartSeries("chosen", Color.PURPLE, [0, 1], [min_severity, min_severity]),
    ]
    return Chart("Running severity. Clips are shaded.", "fraction of the drive", "severity", series)
