"""Watching a stage's input over time for blindness, poor quality, drift and miscalibration."""

import logging
from collections import Counter, deque

from calib_perception.calibration.drift import DriftMonitor
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.detections import Detections
from calib_perception.errors import InputProblem
from calib_perception.tracking.jitter import AgreementMonitor, TrackAgreement

log = logging.getLogger(__name__)

_QUALITY_WINDOW_FRAMES = 9


class InputMonitor:
    """Reports each frame's problems, and logs the first with each summary."""

    def __init__(self) -> None:
        self._calibration_map: CalibrationMap | None = None
        self._logged_summaries: set[str] = set()
        self._quality_window: deque[InputProblem | None] = deque(maxlen=_QUALITY_WINDOW_FRAMES)
        self.reset()

    def reset(self) -> None:
        """Clear the history of earlier frames."""
        origin = self._calibration_map.provenance if self._calibration_map else None
        self._drift, self._tracks = (
            DriftMonitor(origin.input_ranges if origin else {}),
            AgreementMonitor(),
        )
        self._quality_window.clear()

    def check_frame(
        self,
        detections: Detections,
        calibration_map: CalibrationMap | None,
        blindness: InputProblem | None = None,
        quality_problem: InputProblem | None = None,
    ) -> tuple[list[InputProblem], dict[str, str]]:
        """Return the current problems, and the values for /diagnostics.

        `blindness` is reported at once and alone. `quality_problem` is reported when most of the
        recent frames have it.
        """
        if calibration_map is not self._calibration_map:
            self._calibration_map = calibration_map
            self.reset()
            if calibration_map and calibration_map.provenance.caveat:
                log.info(
                    "calibration map %s: %s", calibration_map.id, calibration_map.provenance.caveat
                )
        agreement = self._tracks.add_frame(detections) if calibration_map else None
        candidates = (
            self._debounce(quality_problem),
            self._drift.check_frame(detections),
            agreement.problem if agreement else None,
        )
        problems = [blindness] if blindness else [problem for problem in candidates if problem]
        for problem in problems:
            if problem.summary not in self._logged_summaries:
                self._logged_summaries.add(problem.summary)
                log.warning("%s", problem)
        return problems, format_agreement(agreement)

    def _debounce(self, problem: InputProblem | None) -> InputProblem | None:
        """Return the latest problem with the summary that a majority of the window has."""
        window = self._quality_window
        window.append(problem)
        counts = Counter(recent.summary for recent in window if recent)
        majority = (p for p in reversed(window) if p and 2 * counts[p.summary] > len(window))
        return next(majority, None)


def format_agreement(agreement: TrackAgreement | None) -> dict[str, str]:
    """Return the diagnostics value of the covariance's agreement with the tracks."""
    ratio = f"{agreement.variance_ratio:.2f}" if agreement else "too few tracks"
    return {"variance by the tracks, over ours": ratio}
