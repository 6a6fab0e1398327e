"""The monitor's pipeline: frames -> criteria -> severity -> budget -> corner cases."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calib_perception.detections import Detections, Header
from calib_perception.monitor.budget import ClipRequest, RecordingBudget
from calib_perception.monitor.criteria import (
    MANUAL_CRITERION,
    CornerCase,
    CriterionScores,
    Reason,
    score_frame,
    score_track_changes,
)
from calib_perception.monitor.disagreement import SensorRig, score_disagreement
from calib_perception.monitor.faults import FaultDebouncer, FaultDetector, FaultReport
from calib_perception.monitor.synchronizer import FrameSynchronizer, FrameTime, TrackedFrame
from calib_perception.settings.monitor import CriterionSettings, MonitorSettings
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.settings.sensors import LIDAR
from calib_perception.tracking.association import MAX_OBJECTS, Associator
from calib_perception.utils.arrays import Array
from calib_perception.utils.clock import MAX_GAP_NS, is_jump_back

_RUNNING_MEAN_FRAMES = 20


@dataclass(frozen=True, eq=False)
class FrameAssessment:
    """One frame's faults and enabled criteria, as evaluated at `now_ns`."""

    now_ns: int
    frame: TrackedFrame
    paired_frames: list[TrackedFrame]
    faults: FaultReport
    settings: dict[str, CriterionSettings]
    scores: list[CriterionScores]
    evidence: dict[str, float]
    """By criterion, from all objects in range. A threshold only selects the reasons."""
    expected_errors: float
    running_errors: float
    """The running mean of `expected_errors`, which represents the content of a clip."""

    def create_request(self) -> ClipRequest:
        """Create the request to the recording budget."""
        tracks = [
            (scores.criterion, scores.frame.track_ids[indices].tolist())
            for scores, indices in self._apply_thresholds()
        ]
        urgent = [reason.criterion for reason in self.faults.new + self.faults.repeated]
        return ClipRequest(self.now_ns, _compute_severity(self.running_errors), urgent, tracks)

    def create_corner_case(self) -> CornerCase:
        """Create the corner case. A repeated fault has severity 0, so its clip evicts no other."""
        frames, settings, reasons = [self.frame, *self.paired_frames], self.settings, []
        for scores, indices in self._apply_thresholds():
            threshold = settings[scores.criterion].threshold
            reasons.append(scores.create_reason(indices, threshold, scores.frame in frames))
        errors = {name: settings[name].weight * value for name, value in self.evidence.items()}
        reasons.sort(key=lambda reason: -errors[reason.criterion])
        severity = _compute_severity(self.expected_errors)
        if faults := self.faults.new + self.faults.repeated:
            severity = 1.0 if self.faults.new else 0.0
        objects = {frame.sensor: frame.all_detections for frame in frames}
        return CornerCase(self.frame.detections.header, (*faults, *reasons), objects, severity)

    def _apply_thresholds(self) -> Iterator[tuple[CriterionScores, Array]]:
        for scores in self.scores:
            (indices,) = (scores.values >= self.settings[scores.criterion].threshold).nonzero()
            if len(indices):
                yield scores, indices


def _compute_severity(expected_errors: float) -> float:
    return expected_errors / (1 + expected_errors)


class FrameAssessor:
    """Assesses frames in stamp order. `now_ns` is receipt or log time: stamps can be arbitrary."""

    def __init__(self, settings: MonitorSettings, rig: SensorRig) -> None:
        self.settings, self.rig = settings, rig
        self._id_generator, self._now_ns = itertools.count(), 0
        self._reset_history()

    def observe_frame(
        self, detections: Detections, now_ns: int, sensor: str
    ) -> list[FrameAssessment]:
        """Add a frame, and assess those that are ready: with a single sensor, this one."""
        flushed = self.advance_time(now_ns) if is_jump_back(self._now_ns, now_ns) else []
        time = FrameTime(detections.header.stamp_ns, now_ns)
        previous = self._previous_frames.get(sensor)
        if not previous or now_ns - previous.time.received_ns > MAX_GAP_NS:
            previous, self._associators[sensor] = None, Associator(self._id_generator)
            self._fault_detectors[sensor] = FaultDetector(sensor)

        tracked = detections
        if len(detections) > MAX_OBJECTS:
            tracked = detections.select(np.arange(MAX_OBJECTS))
        positions_xy = tracked.aligned_boxes[:, :2]
        step_s = time.compute_offset_ns(previous.time) / 1e9 if previous else 0.0
        association = self._associators[sensor].associate(tracked, positions_xy, step_s)
        ranges = np.hypot(*positions_xy.T) if tracked.is_3d else np.zeros(len(tracked))
        frame = TrackedFrame(sensor, time, detections, tracked, association.track_ids, ranges)

        scores = list(score_frame(frame))
        if previous:
            scores += score_track_changes(frame, previous, association)
        faults = self._fault_detectors[sensor].detect_faults(detections, self.settings)
        self._pending[frame] = self._debouncers[sensor].report_faults(faults, now_ns), scores
        self._previous_frames[sensor] = frame
        self._synchronizer.add_frame(frame)
        return flushed + self.advance_time(now_ns)

    def advance_time(self, now_ns: int) -> list[FrameAssessment]:
        """Assess the frames that are ready, or have timed out waiting for another sensor."""
        flushed = []
        if is_jump_back(self._now_ns, now_ns):
            flushed, self._now_ns = self.flush_frames(), now_ns
            self._reset_history()
        self._now_ns = max(now_ns, self._now_ns)
        return [*flushed, *map(self._assess_frame, self._synchronizer.pop_frames(self._now_ns))]

    def flush_frames(self) -> list[FrameAssessment]:
        """Assess all pending frames."""
        frames = self._synchronizer.pop_frames(self._now_ns, flush=True)
        return list(map(self._assess_frame, frames))

    def _reset_history(self) -> None:
        self._running_errors, self._averaged_count = 0.0, 0
        self._synchronizer = FrameSynchronizer(self.settings.sensors)
        self._pending: dict[TrackedFrame, tuple[FaultReport, list[CriterionScores]]] = {}
        self._previous_frames: dict[str, TrackedFrame] = {}
        self._associators: dict[str, Associator] = {}
        self._fault_detectors: dict[str, FaultDetector] = {}
        self._debouncers: defaultdict[str, FaultDebouncer] = defaultdict(FaultDebouncer)
        """Unlike the other per-sensor state, kept across a gap: failing sensors often have one."""

    def _assess_frame(self, frame: TrackedFrame) -> FrameAssessment:
        (faults, all_scores), criteria = self._pending.pop(frame), self.settings.criteria
        paired = self._synchronizer.find_paired_frames(frame, self.settings.pairing_tolerance)
        for other in paired:
            all_scores += score_disagreement(frame, other, self.rig)
        enabled = [
            scores.limit_range(criteria[scores.criterion].max_range)
            for scores in all_scores
            if criteria[scores.criterion].enabled
        ]
        evidence = dict.fromkeys((scores.criterion for scores in enabled), 0.0)
        for scores in enabled:
            evidence[scores.criterion] += float(np.fmax(scores.values * scores.weights, 0).sum())
        errors = sum(criteria[name].weight * value for name, value in evidence.items())
        # The mean is kept across a gap. If reset, it would be one frame's, and often rank first.
        self._averaged_count = min(self._averaged_count + 1, _RUNNING_MEAN_FRAMES)
        self._running_errors += (errors - self._running_errors) / self._averaged_count
        results = faults, criteria, enabled, evidence, errors, self._running_errors
        return FrameAssessment(self._now_ns, frame, paired, *results)


class CornerCaseMonitor:
    """Flags the frames that the budget admits. `recorder` gives the duration of a clip."""

    def __init__(
        self,
        settings: MonitorSettings,
        recorder: RecorderSettings = RecorderSettings(),
        rig: SensorRig | None = None,
    ) -> None:
        self.rig, self.budget = rig or SensorRig(), RecordingBudget(settings, recorder)
        self.compared_count = 0
        """The number of frames in which a lidar and a camera were compared."""
        self._assessor = FrameAssessor(settings, self.rig)
        self._latest_frames: dict[str, Detections] = {}

    def update_settings(self, settings: MonitorSettings) -> None:
        """Apply new settings, and keep the history."""
        self._assessor.settings = self.budget.settings = settings

    def observe_frame(
        self, frame: Detections, now_ns: int, sensor: str = LIDAR
    ) -> list[CornerCase]:
        """Add a frame that was received or logged at `now_ns`, and return new corner cases."""
        self._latest_frames[sensor] = frame
        return self._select_cases(self._assessor.observe_frame(frame, now_ns, sensor))

    def advance_time(self, now_ns: int) -> list[CornerCase]:
        """Return the corner cases of frames that have timed out waiting for another sensor."""
        return self._select_cases(self._assessor.advance_time(now_ns))

    def flush_frames(self) -> list[CornerCase]:
        """Return the corner cases of all pending frames, at the end of a recording."""
        return self._select_cases(self._assessor.flush_frames())

    def trigger_flag(self, now_ns: int) -> CornerCase:
        """Flag the latest frame of each sensor that has one, whatever the budget."""
        self.budget.admit_request(ClipRequest(now_ns, 1.0, [MANUAL_CRITERION]))
        reasons = (Reason(MANUAL_CRITERION, "the trigger service was called", 1.0, 1.0),)
        headers = (frame.header for frame in self._latest_frames.values())
        return CornerCase(next(headers, Header(now_ns, "")), reasons, dict(self._latest_frames))

    def _select_cases(self, results: list[FrameAssessment]) -> list[CornerCase]:
        self.compared_count += sum("disagreement" in result.evidence for result in results)
        admitted = (
            result for result in results if self.budget.admit_request(result.create_request())
        )
        return [result.create_corner_case() for result in admitted]
