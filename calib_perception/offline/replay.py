"""Replay a recording through the stages, the monitor and the recorder, for `replay` and `tune`."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Recording, Topic
from calib_perception.bags.writer import create_bag
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import encode_settings
from calib_perception.messages.objects import decode_objects, encode_corner_case
from calib_perception.monitor.budget import ClipRequest
from calib_perception.monitor.criteria import CornerCase
from calib_perception.monitor.monitor import CornerCaseMonitor
from calib_perception.offline.chain import (
    StageCache,
    StageChain,
    assess_frames,
    build_chain,
    create_object_handlers,
    find_sensor_to_rerun,
    list_camera_info_topics,
)
from calib_perception.offline.inputs import Selection, list_label_topics, list_topics
from calib_perception.offline.runner import FrameHandler, FrameStatistics, OfflineRunner
from calib_perception.recorder.recorder import ClipRecorder
from calib_perception.recorder.sink import ClipSink
from calib_perception.recorder.store import BYTES_PER_MB, ClipStore
from calib_perception.recorder.writer import ClipWriter
from calib_perception.settings.groups import Settings
from calib_perception.utils.files import write_atomically

log = logging.getLogger(__name__)

_BAG_RESERVE_MB = 4.0  # free space that clips must leave for the output bag's buffers and summary
_CORNER_CASES = Topic.from_name(topics.CORNER_CASES)
_SETTINGS = replace(Topic.from_name(topics.SETTINGS), latched=True)


@dataclass(frozen=True)
class ReplaySummary:
    """The counts of one replay."""

    frames: dict[str, FrameStatistics]  # by sensor
    corner_case_count: int
    clip_count: int
    failed_clip_count: int  # because of a full or failing disk
    damaged_message_count: int


def replay_recording(
    recording: Recording,
    selection: Selection,
    chain: StageChain,
    output_directory: Path,
    settings: Settings,
    trigger_if_unflagged: bool = False,
) -> ReplaySummary:
    """Write all outputs and any labels to `bag`, and the clips to `clips`, in `output_directory`.

    With `trigger_if_unflagged`, a drive with no corner case ends in the manual trigger, which
    the summary does not count.
    """
    handlers = [FrameHandler(b.topic, b.encode_outputs, b.sensor) for b in chain.bindings]
    runner = OfflineRunner(recording, selection, handlers, chain.camera_info_topics)
    monitor_settings = replace(settings.corner_case_monitor, sensors=tuple(runner.statistics))
    monitor = CornerCaseMonitor(monitor_settings, chain.recorder, runner.rig)

    outputs = [topic for b in chain.bindings for topic in b.get_output_topics().values()]
    output_names = {topic.name for topic in (*outputs, _CORNER_CASES)}
    bag_topics = {*output_names, *runner.rig_topics, *list_label_topics(recording)}
    clip_topics = {*map(topics.to_absolute_name, chain.recorder.topics), topics.CORNER_CASES}
    rates = {
        topics.to_absolute_name(name): hz for name, hz in chain.recorder.parse_rate_limits().items()
    }
    chain.recorder.require_recorded(rates, clip_topics)

    (output_directory / "clips").mkdir(parents=True)
    writer = ClipWriter(ClipStore(output_directory / "clips"))
    recorder = ClipRecorder(ClipSink(writer), chain.recorder, rates)
    sensor_topics = {topic.name for topic in recording.message_counts if topic.has_sensor_frames}
    recorder.expected_topics = clip_topics & sensor_topics
    node_settings = [
        *((b.node_name, b.stage.settings, b.stage.get_metadata()) for b in chain.bindings),
        ("corner_case_monitor", monitor_settings, {}),
        ("recorder", chain.recorder, {}),
    ]
    for arguments in node_settings:
        recorder.add_message(Message(_SETTINGS, 0, encode_settings(*arguments)))

    # A clip holds the outputs of an earlier run, which must not mix with this run's.
    copied_topics = (bag_topics | clip_topics) - {*output_names, topics.SETTINGS}
    corner_case_count, time_ns, errors = 0, 0, {}
    with create_bag(output_directory / "bag", [*outputs, _CORNER_CASES]) as write_message:

        def record_message(message: Message) -> None:
            if message.topic.name in bag_topics:
                recorder.sink.release_space(_BAG_RESERVE_MB + len(message.data) / BYTES_PER_MB)
                write_message(message)
            if message.topic.name in clip_topics:
                try:
                    recorder.add_message(message)
                except InputError as error:  # the recorder node continues too
                    errors[message.topic.name] = str(error)

        for message in _generate_messages(runner, chain, monitor, copied_topics):
            corner_case_count += message.topic is _CORNER_CASES
            time_ns = message.time_ns
            record_message(message)
        if trigger_if_unflagged and not corner_case_count:
            record_message(_create_message(monitor.trigger_flag(time_ns), time_ns))
        recorder.close()
        recorder.sink.release_space(_BAG_RESERVE_MB)
    for name, error in errors.items():
        log.warning("clips lack messages on %s: %s", name, error)
    if recorder.dropped_count:
        log.warning("recorder.memory_limit kept %d messages from clips", recorder.dropped_count)
    return ReplaySummary(
        frames=runner.statistics,
        corner_case_count=corner_case_count,
        clip_count=writer.finished_count - writer.store.deleted_count,
        failed_clip_count=writer.started_count - writer.finished_count,
        damaged_message_count=recording.damaged_count if isinstance(recording, Bag) else 0,
    )


def _generate_messages(
    runner: OfflineRunner[dict[str, bytes]],
    chain: StageChain,
    monitor: CornerCaseMonitor,
    copied_topics: Collection[str],
) -> Iterator[Message]:
    """Yield each input message, followed by what the nodes would publish on receiving it."""
    output_topics = {binding.sensor: binding.get_output_topics() for binding in chain.bindings}
    time_ns = 0
    for step in runner.run(copied_topics):
        yield step.message
        time_ns = step.message.time_ns
        for sensor, outputs in step.results.items():
            for name, data in outputs.items():
                yield Message(output_topics[sensor][name], time_ns, data)
                if name == "objects":  # decoded, so that its rounding is the monitor node's
                    for corner_case in monitor.observe_frame(decode_objects(data), time_ns, sensor):
                        yield _create_message(corner_case, time_ns)
    for corner_case in monitor.flush_frames():
        yield _create_message(corner_case, time_ns)


def _create_message(corner_case: CornerCase, time_ns: int) -> Message:
    return Message(_CORNER_CASES, time_ns, encode_corner_case(corner_case))


@dataclass
class RecordingJobs:
    """Picklable jobs that share their settings and, within a process, their loaded stages."""

    settings: Settings
    selection: Selection
    _cache: StageCache = field(default_factory=StageCache, init=False)

    def replay_to_directory(self, output_directory: Path, recording: Recording) -> ReplaySummary:
        """Replay `recording` into `output_directory`, which appears only when it is complete."""
        chain = build_chain(recording, self.selection, self.settings, self._cache)
        with write_atomically(output_directory) as directory:
            return replay_recording(recording, self.selection, chain, directory, self.settings)

    def collect_clip_requests(self, recording: Recording) -> list[ClipRequest]:
        """Return the monitor's clip request for each frame."""
        if object_topics := self._find_recorded_objects(recording):
            log.info("%s has recorded objects, so the detector is not run", recording.name)
            handlers = create_object_handlers(object_topics)
            info_topics = list_camera_info_topics(recording)
            runner = OfflineRunner(recording, self.selection, handlers, info_topics)
        else:
            chain = build_chain(recording, self.selection, self.settings, self._cache)
            handlers = [FrameHandler(b.topic, b.receive_objects, b.sensor) for b in chain.bindings]
            runner = OfflineRunner(recording, self.selection, handlers, chain.camera_info_topics)
        assessments = assess_frames(runner, self.settings.corner_case_monitor)
        if not (requests := [assessment.create_request() for assessment in assessments]):
            raise InputError(f"{recording.name} has no valid frame of recorded objects")
        return requests

    def _find_recorded_objects(self, recording: Recording) -> list[Topic]:
        """Recorded objects are used as they are, unless the settings name a model to run."""
        recorded, selection = list_topics(recording, cdr.OBJECTS), self.selection
        if selection.use_camera is False:
            recorded = [topic for topic in recorded if topic.name != topics.CAMERA_OBJECTS]
        if selection.detections_topic:
            return [t for t in recorded if t == selection.find_detections_topic(recording)]
        must_rerun = any(find_sensor_to_rerun(recording, t, self.settings) for t in recorded)
        return [] if must_rerun else recorded
