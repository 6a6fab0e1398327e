"""The offline runner: the one loop that processes a recording's frames, for every command."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from calib_perception.bags.recording import Message, Recording, Topic
from calib_perception.errors import InputError, RuntimeFailure
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.messages import topics
from calib_perception.messages.rig import update_rig
from calib_perception.monitor.disagreement import SensorRig
from calib_perception.offline.inputs import Selection
from calib_perception.stages.stage import catch_frame_error

log = logging.getLogger(__name__)

T = TypeVar("T")
_MAX_WARNINGS = 5


@dataclass(frozen=True, eq=False)
class FrameHandler(Generic[T]):
    """What to do with each frame on one topic."""

    topic: Topic
    process: Callable[[bytes, StaticTransforms], T | None]
    """Takes a serialized frame. It returns None to ignore it, and raises if it is invalid."""
    sensor: str = ""
    is_required: bool = True  # whether the run fails without a valid frame


@dataclass
class FrameStatistics:
    """The counts and latencies of one handler's frames."""

    latencies_s: list[float] = field(default_factory=list)  # of each valid frame
    skipped_count: int = 0
    error: Exception | None = None  # of the latest invalid frame


@dataclass(frozen=True)
class Step(Generic[T]):
    """One message of the recording, and the results of its handlers by sensor."""

    message: Message
    results: dict[str, T]


class OfflineRunner(Generic[T]):
    """Runs handlers over the selected frames, in the recording's order, and drops none."""

    def __init__(
        self,
        recording: Recording,
        selection: Selection,
        handlers: Sequence[FrameHandler[T]],
        camera_info_topics: Collection[str] = (),
    ) -> None:
        self.rig = SensorRig()  # the extrinsics and intrinsics received so far
        self.rig_topics = {topics.STATIC_TRANSFORMS, *camera_info_topics}
        self.statistics = {handler.sensor: FrameStatistics() for handler in handlers}
        self._recording, self._selection, self._handlers = recording, selection, handlers

    def run(self, other_topics: Collection[str] = ()) -> Iterator[Step[T]]:
        """Yield a step for each frame, and for each message of the rig or on `other_topics`."""
        frame_topics = [handler.topic for handler in self._handlers]
        other_topics = {*self.rig_topics, *other_topics}
        for message in self._selection.read_messages(self._recording, frame_topics, other_topics):
            if message.topic.name in self.rig_topics:
                update_rig(self.rig, message.topic.type, message.data)
            results = {
                handler.sensor: result
                for handler in self._handlers
                if handler.topic.name == message.topic.name
                and (result := self._process_frame(handler, message)) is not None
            }
            yield Step(message, results)
        for handler in self._handlers:
            statistics = self.statistics[handler.sensor]
            if handler.is_required and not statistics.latencies_s:
                error_type = type(statistics.error or InputError())
                cause = statistics.error or f"{handler.topic.name} has none in the time window"
                raise error_type(f"no frame of {self._recording.name} could be used: {cause}")

    def yield_results(self) -> Iterator[T]:
        """Run, and yield only the handlers' results."""
        return (result for step in self.run() for result in step.results.values())

    def _process_frame(self, handler: FrameHandler[T], message: Message) -> T | None:
        statistics, start = self.statistics[handler.sensor], time.perf_counter()
        result = catch_frame_error(partial(handler.process, message.data, self.rig.transforms))
        if not isinstance(result, InputError | RuntimeFailure):
            statistics.latencies_s.append(time.perf_counter() - start)
            return result
        # A traceback would keep the frame alive.
        statistics.error = result.with_traceback(None)
        statistics.skipped_count += 1
        if statistics.skipped_count <= _MAX_WARNINGS:
            log.warning("skipped the frame at %.3f s: %s", message.time_ns / 1e9, result)
        return None


def process_topic(
    recording: Recording,
    selection: Selection,
    topic: Topic,
    process: Callable[[bytes, StaticTransforms], T | None],
) -> Iterator[T]:
    """Run one handler, and yield its results."""
    return OfflineRunner(recording, selection, [FrameHandler(topic, process)]).yield_results()
