"""The recorder node, which writes a clip around each corner case."""

import ctypes
import os
import threading
from collections import Counter
from pathlib import Path

from rclpy.node import Node

from calib_perception.bags.recording import Message, Topic
from calib_perception.errors import InputError
from calib_perception.messages import topics
from calib_perception.nodes import transport
from calib_perception.nodes.diagnostics import CounterKey, NodeStatus, start_diagnostics
from calib_perception.nodes.parameters import NodeParameters
from calib_perception.nodes.process import run_node
from calib_perception.recorder.recorder import ClipRecorder
from calib_perception.recorder.salvage import find_temporary_directories, salvage_directory
from calib_perception.recorder.sink import AsyncClipSink
from calib_perception.recorder.store import BYTES_PER_MB, ClipStore
from calib_perception.recorder.writer import ClipWriter
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.settings.sensors import COMPRESSED_SUFFIX

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_QUEUE_DEPTH = 100
_TICK_PERIOD_S, _QUOTA_CHECK_PERIOD_S = 0.25, 2.0
_DRAIN_TIMEOUT_S = 2.5  # launch kills a node 5 s after SIGINT, and closing a clip takes time too


class RecorderNode(Node):
    """Callbacks only select the messages of a clip. Worker threads do the disk I/O."""

    def __init__(self) -> None:
        super().__init__("recorder")
        self._settings = NodeParameters(self, RecorderSettings())
        settings, resolve_name = self._settings.values, self.resolve_topic_name
        self._store = ClipStore(_create_writable_directory(settings.directory))
        self._sink = AsyncClipSink(ClipWriter(self._store, keep_failed=True))
        rates = {resolve_name(name): rate for name, rate in settings.parse_rate_limits().items()}
        self._recorder = ClipRecorder(self._sink, settings, rates)
        self._received_count = self._rejected_count = self._salvaged_count = self._missed_count = 0
        self._rejection: str | None = None
        self._max_message_bytes: Counter[str] = Counter()
        names = [
            *settings.topics,
            *map(topics.to_relative_name, (topics.CORNER_CASES, topics.SETTINGS)),
        ]
        names_by_resolved_name = {resolve_name(name): name for name in names}
        settings.require_recorded(rates, names_by_resolved_name)
        self._inputs = [self._subscribe(name) for name in names_by_resolved_name.values()]
        transport.create_steady_timer(self, _TICK_PERIOD_S, self._on_tick)
        self._checked_quota_mb: float | None = None
        self._check_quota()
        transport.create_steady_timer(self, _QUOTA_CHECK_PERIOD_S, self._check_quota)
        start_diagnostics(self, self._get_status)
        self.get_logger().info(f"writing clips to {self._store.directory}")
        # A daemon thread, since an interrupted salvage is retried at the next start.
        directories = find_temporary_directories(self._store.directory)
        threading.Thread(target=self._salvage_clips, args=[directories], daemon=True).start()

    def close(self) -> None:
        """Finish the open clip, and drain the write queue."""
        self._recorder.close()
        self._sink.shut_down(_DRAIN_TIMEOUT_S)
        if lost_count := self._sink.writer.lost_message_count:
            self.get_logger().warning(f"{lost_count} messages were lost from clips")

    def _subscribe(self, name: str) -> transport.AdaptiveSubscription:
        type_name, fallbacks = topics.TYPES.get(f"/{name}", ""), [(name + COMPRESSED_SUFFIX, "")]
        return transport.AdaptiveSubscription(
            self, name, self._on_message, _QUEUE_DEPTH, type_name, fallbacks
        )

    def _on_message(self, topic: Topic, data: bytes) -> None:
        self._recorder.settings = self._settings.values
        self._received_count += 1
        max_bytes = self._max_message_bytes
        if topic.type in transport.LARGE_MESSAGE_TYPES and len(data) > max_bytes[topic.name]:
            max_bytes[topic.name] = len(data)
            self._recorder.reserved_bytes = transport.LARGE_MESSAGE_DEPTH * max_bytes.total()
        try:
            self._recorder.add_message(Message(topic, self.get_clock().now().nanoseconds, data))
        except InputError as error:
            self._rejected_count += 1
            self._rejection = f"cannot record {topic.name}: {error}"
            self.get_logger().error(self._rejection, throttle_duration_sec=5.0)
        missed_count = sum(source.missed_count for source in self._inputs)
        if missed_count > self._missed_count:
            self._recorder.add_missed_messages(missed_count - self._missed_count)
            self._missed_count = missed_count

    def _list_expected_topics(self) -> list[str]:
        """Return the sensor topics that have had a publisher or, if none has, all candidates."""
        matched: list[str] = []
        unmatched: list[str] = []
        for source in self._inputs:
            if source.topic is None:
                unmatched.append(source.name)
            elif source.topic.has_sensor_frames:
                (matched if source.has_matched else unmatched).append(source.topic.name)
        return matched or unmatched

    def _check_quota(self) -> None:
        """Check the quota after an error or a parameter change. Each new clip also checks it."""
        quota_mb = self._settings.values.quota
        if self._store.quota_error or quota_mb != self._checked_quota_mb:
            self._checked_quota_mb = quota_mb
            self._sink.submit(lambda: self._store.check_quota(quota_mb))

    def _on_tick(self) -> None:
        self._recorder.expected_topics = self._list_expected_topics()
        self._recorder.advance_time(self.get_clock().now().nanoseconds)
        self._sink.submit(self._sink.writer.start_sync)

    def _salvage_clips(self, directories: list[Path]) -> None:
        for directory in directories:
            try:
                floor_mb = self._settings.values.free_space_floor
                self._salvaged_count += bool(salvage_directory(directory, self._store, floor_mb))
            except FileNotFoundError:
                continue  # another recorder has finished or salvaged it
            except (InputError, OSError) as error:
                self.get_logger().error(f"cannot salvage {directory}, which is kept: {error}")

    def _get_status(self) -> NodeStatus:
        dropped_count, warning = self._recorder.dropped_count, self._rejection
        if dropped_count and not warning:
            warning = f"{dropped_count} messages did not fit in memory_limit"
        if self._missed_count and not warning:
            warning = f"{self._missed_count} messages were published but never received"
        values = {
            "clips written": self._sink.writer.finished_count,
            "clips salvaged": self._salvaged_count,
            "clips deleted": self._store.deleted_count,
            "memory used (MB)": f"{self._recorder.buffer.used_bytes / BYTES_PER_MB:.0f}",
            CounterKey.MESSAGES_RECEIVED: self._received_count,
            CounterKey.MESSAGES_MISSED: self._missed_count,
            CounterKey.MESSAGES_DROPPED: dropped_count + self._rejected_count,
            "messages lost from clips": self._sink.writer.lost_message_count,
            "not recording": "; ".join(source.error for source in self._inputs if source.error),
        }
        error = self._sink.error or self._store.quota_error
        return NodeStatus(error or warning, values, is_error=bool(error))


def _create_writable_directory(path: str) -> Path:
    """Create the clip directory, so that an error occurs at start-up and not at the first clip."""
    directory = Path(path).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create the directory {directory}: {error.strerror}") from None
    if not os.access(directory, os.W_OK):
        raise InputError(f"the directory {directory} is not writable")
    return directory


def main() -> None:
    """Run the node until it is interrupted."""
    # Otherwise glibc returns each image's memory to the OS, and page-faults it in for the next.
    for option, threshold_mib in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 64)):
        ctypes.CDLL(None).mallopt(option, threshold_mib << 20)
    run_node(RecorderNode)
