"""Online selection of frames, which limits clips to a fraction of the drive time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib_perception.settings.monitor import MonitorSettings
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.utils.clock import MAX_GAP_NS, is_jump_back

_RANKED_FRAME_COUNT = 18_000
"""Half an hour of one sensor."""
_MAX_CREDIT_CLIPS = 6
_MAX_FLAGGED_TRACKS = 100_000


@dataclass(frozen=True, slots=True)
class ClipRequest:
    """One frame's request for a clip."""

    now_ns: int
    severity: float
    """The running severity: a clip lasts seconds, which one frame's peak does not represent."""
    urgent_criteria: Sequence[str] = ()
    """The criteria that are never refused: sensor faults and the manual trigger."""
    tracks: Sequence[tuple[str, list[int]]] = ()
    """Criteria, each with the ids of the tracks at or above its threshold."""

    @property
    def criteria(self) -> set[str]:
        return {*self.urgent_criteria, *(criterion for criterion, _ in self.tracks)}


class RecordingBudget:
    """A token bucket: driving adds seconds of credit, and a flag costs the clip time it adds.

    A frame must also rank high among recent ones, and the higher the less credit there is, so no
    sensor-specific severity scale is needed. The first clip needs no credit, and no rank either
    if `min_severity` is set.
    """

    def __init__(self, settings: MonitorSettings, recorder: RecorderSettings) -> None:
        self.settings, self.recorder_settings = settings, recorder
        self.drive_time_s, self.clip_time_s, self.refused_count = 0.0, 0.0, 0
        self._now_ns: int | None = None
        self._reset_history()

    def _reset_history(self) -> None:
        self._credit_s, self._severities, self._frame_count = 0.0, np.empty(_RANKED_FRAME_COUNT), 0
        self._flagged_ids: set[int] = set()
        self._last_flag_ns: int | None = None
        self._last_flag_ns_by_criterion: dict[str, int] = {}

    def admit_request(self, request: ClipRequest) -> bool:
        """Return whether the frame is flagged, and if so deduct the cost of its clip."""
        now_ns = self._advance_time(request.now_ns)
        criteria = [name for name, ids in request.tracks if self._is_novel(name, ids, now_ns)]
        is_eligible = bool(criteria) and request.severity >= self.settings.min_severity
        is_urgent = bool(request.urgent_criteria)
        is_admitted = is_urgent or (is_eligible and self._is_affordable(request.severity, now_ns))
        self.refused_count += is_eligible and not is_admitted
        if not is_urgent:
            self._severities[self._frame_count % _RANKED_FRAME_COUNT] = request.severity
            self._frame_count += 1
        if is_admitted:
            cost_s = self._compute_cost_s(now_ns)
            self.clip_time_s += cost_s
            # The debt is bounded, so that many faults do not block other criteria for hours.
            self._credit_s = max(self._credit_s - cost_s, -_MAX_CREDIT_CLIPS * self._clip_s)
            self._last_flag_ns = now_ns
            self._last_flag_ns_by_criterion |= dict.fromkeys(criteria, now_ns)
            if len(self._flagged_ids) > _MAX_FLAGGED_TRACKS:
                self._flagged_ids.clear()
            self._flagged_ids.update(*(ids for _, ids in request.tracks))
        return is_admitted

    @property
    def _clip_s(self) -> float:
        return self.recorder_settings.seconds_before + self.recorder_settings.seconds_after

    def _advance_time(self, now_ns: int) -> int:
        """Return the budget's time, which a step back that is no clock jump leaves unchanged."""
        previous_ns = now_ns if self._now_ns is None else self._now_ns
        if is_jump_back(previous_ns, now_ns):
            self._reset_history()
        elif now_ns < previous_ns:
            return previous_ns
        elif (step_ns := now_ns - previous_ns) <= MAX_GAP_NS:
            self.drive_time_s += step_ns / 1e9
            credit_s = self._credit_s + self.settings.budget * step_ns / 1e9
            self._credit_s = min(credit_s, _MAX_CREDIT_CLIPS * self._clip_s)
        self._now_ns = now_ns
        return now_ns

    def _is_novel(self, criterion: str, track_ids: list[int], now_ns: int) -> bool:
        elapsed_ns = now_ns - self._last_flag_ns_by_criterion.get(criterion, -np.inf)
        cooldown_ns = getattr(self.settings, criterion).cooldown * 1e9
        return elapsed_ns >= cooldown_ns and not self._flagged_ids.issuperset(track_ids)

    def _compute_cost_s(self, now_ns: int) -> float:
        """Return a clip's duration, minus its overlap with the previous flag's clip."""
        elapsed_ns = np.inf if self._last_flag_ns is None else now_ns - self._last_flag_ns
        return min(self._clip_s, elapsed_ns / 1e9)

    def _is_affordable(self, severity: float, now_ns: int) -> bool:
        fraction, recent = self.settings.budget, self._severities[: self._frame_count]
        if fraction in (0, 1):
            return fraction == 1
        if self._last_flag_ns is not None:
            if self._credit_s < self._compute_cost_s(now_ns):
                return False
            fill_level = self._credit_s / (_MAX_CREDIT_CLIPS * self._clip_s) if self._clip_s else 1
            fraction *= 0.5 + 3.5 * fill_level**3
        elif self.settings.min_severity:
            return True
        return bool(1 + np.count_nonzero(recent > severity) <= fraction * (len(recent) + 1))
