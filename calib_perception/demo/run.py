"""The summary of a demo run, and the offline run that replaces the live nodes without ROS."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib_perception.bags.recording import Recording
from calib_perception.offline.chain import StageCache, build_detector_chain
from calib_perception.offline.inputs import Selection, SensorTopics
from calib_perception.offline.replay import replay_recording
from calib_perception.settings.groups import Settings


@dataclass(frozen=True)
class FrameCounts:
    """One sensor's frame counts. A frame that is neither processed nor invalid was dropped."""

    played: int
    processed: int
    invalid: int

    def __str__(self) -> str:
        counts = f"{self.played} played, {self.processed} processed, {self.invalid} bad"
        return f"{counts}, {self.played - self.processed - self.invalid} dropped"


@dataclass(frozen=True)
class SensorSummary:
    """One detector's `Stage.describe`, frame counts, and latencies from frame to detections."""

    detector: Mapping[str, str]
    frames: FrameCounts
    latencies_s: Sequence[float]


@dataclass(frozen=True)
class DemoSummary:
    """The outcome of a run, whose `mode` says whether the nodes or the offline pipeline ran."""

    mode: str
    sensors: Mapping[str, SensorSummary]
    corner_case_count: int
    """Excludes the manual trigger, which is called if the count is zero."""

    def format_rows(self) -> dict[str, str]:
        """Return the labelled lines for the terminal and the report."""
        rows = {"mode": self.mode}
        for name, sensor in self.sensors.items():
            median_ms, max_ms = np.percentile(sensor.latencies_s, [50, 100]) * 1e3
            prefix, detector = f"{name} " if len(self.sensors) > 1 else "", sensor.detector
            rows[f"{prefix}runtime"] = detector["runtime"]
            rows[f"{prefix}model"] = f"{detector['model']}, with the map {detector['map']}"
            rows[f"{prefix}frames"] = str(sensor.frames)
            rows[f"{prefix}latency"] = f"{median_ms:.0f} ms median and {max_ms:.0f} ms at worst"
        flagged = self.corner_case_count or "nothing, so the manual trigger was called"
        return rows | {"flagged": str(flagged)}


DemoRunner = Callable[[Recording, Path, SensorTopics, Settings, Selection], DemoSummary]


def run_offline(
    recording: Recording,
    output: Path,
    sources: SensorTopics,
    settings: Settings,
    selection: Selection,
) -> DemoSummary:
    """Write `output/bag` and `output/clips`, as `run_live` does."""
    chain = build_detector_chain(recording, sources, settings.recorder, StageCache())
    summary = replay_recording(
        recording, selection, chain, output, settings, trigger_if_unflagged=True
    )
    sensors = {}
    for binding in chain.bindings:
        frames, description = summary.frames[binding.sensor], binding.stage.describe()
        processed, skipped = len(frames.latencies_s), frames.skipped_count
        counts = FrameCounts(processed + skipped, processed, skipped)
        sensors[binding.sensor] = SensorSummary(description, counts, frames.latencies_s)
    mode = "offline pipeline: this Python has no ROS, so no node ran"
    return DemoSummary(mode, sensors, summary.corner_case_count)
