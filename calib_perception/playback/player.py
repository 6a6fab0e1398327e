"""The player node, which replaces a vehicle: it publishes inputs, and receives the outputs."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from subprocess import Popen
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from std_srvs.srv import Trigger

from calib_perception.bags.recording import Topic
from calib_perception.demo.run import FrameCounts
from calib_perception.errors import InputError, RuntimeFailure
from calib_perception.messages import topics
from calib_perception.messages.rig import StaticTransformMerger
from calib_perception.nodes.diagnostics import DIAGNOSTICS_TOPIC, CounterKey, NodeStatus
from calib_perception.nodes.process import open_executor, open_private_context
from calib_perception.nodes.transport import create_qos, import_message_class
from calib_perception.settings.sensors import Sensor
from calib_perception.utils.clock import MAX_GAP_NS

DRAIN_TIMEOUT_S = 15
_STARTUP_TIMEOUT_S = 900  # the first TensorRT build on a small board takes minutes
_DISCOVERY_DELAY_S = 0.5  # from the last node's start until the others have matched its topics
_MAX_PAUSE_NS = MAX_GAP_NS + 500_000_000  # a gap that is shortened to this is still a clock jump
_MAX_LAG_S = 0.1
_CLOCK_PERIOD_NS = 20_000_000  # each tick wakes every node
_FRAME_OUTCOMES = CounterKey.FRAMES_PROCESSED, CounterKey.FRAMES_STALE, CounterKey.FRAMES_INVALID


class Player:
    """Publishes serialized messages at their recorded rate, and supervises the nodes' processes."""

    def __init__(self, node: Any, executor: Any, processes: Mapping[str, "Popen[bytes]"]) -> None:
        self.node, self._executor, self._processes = node, executor, processes
        self.statuses: dict[str, NodeStatus] = {}
        """The latest diagnostics of each node, by its name without the namespace."""
        self.rate, self.publishes_clock, self.time_ns = 1.0, False, 0
        self._due_time_s: float | None = None
        self._clock_ns = 0
        self._clock_publisher = node.create_publisher(Clock, "/clock", 10)
        self._publishers: dict[str, Any] = {}
        self._mergers: dict[str, StaticTransformMerger] = {}
        node.create_subscription(DiagnosticArray, DIAGNOSTICS_TOPIC, self._on_diagnostics, 10)

    def advertise(self, topic: Topic, reliable: bool = True) -> None:
        """Create the publisher of `topic`."""
        qos = create_qos(10, reliable, topic.latched)
        message_class = import_message_class(topic.type)
        self._publishers[topic.name] = self.node.create_publisher(message_class, topic.name, qos)
        if topic.has_static_transforms:
            self._mergers[topic.name] = StaticTransformMerger()

    def publish(self, topic_name: str, data: bytes) -> None:
        """Publish a serialized message. Static transforms are merged with the earlier ones."""
        if merger := self._mergers.get(topic_name):
            with suppress(InputError):  # a malformed message is published unchanged
                merger.add_message(data)
                data = merger.encode_merged()
        self._publishers[topic_name].publish(data)

    def wait_until_due(self, time_ns: int) -> None:
        """Spin until the message that was recorded at `time_ns` is due, and advance /clock."""
        pause_s = min(max(time_ns - self.time_ns, 0), _MAX_PAUSE_NS) / 1e9 / self.rate
        if self._due_time_s is None:
            self._due_time_s = time.monotonic()
        else:  # Catching up on more lag, as after a slow read, would imitate a faster sensor.
            self._due_time_s = max(self._due_time_s + pause_s, time.monotonic() - _MAX_LAG_S)
        self.spin(self._due_time_s - time.monotonic())
        self.time_ns = time_ns
        if self.publishes_clock and not 0 <= time_ns - self._clock_ns < _CLOCK_PERIOD_NS:
            self._clock_ns = time_ns
            self._clock_publisher.publish(Clock(clock=Time(nanoseconds=time_ns).to_msg()))

    def wait_for_frames(
        self, sensor: str, played_count: int, timeout_s: float = DRAIN_TIMEOUT_S
    ) -> FrameCounts:
        """Wait until a sensor's detector has counted every frame. It never skips the last."""

        def get_counts() -> list[int]:
            return [self.statuses[f"{sensor}_detector"].values[key] for key in _FRAME_OUTCOMES]

        self.spin(timeout_s, until=lambda: sum(get_counts()) >= played_count)
        processed_count, _, invalid_count = get_counts()
        return FrameCounts(played_count, processed_count, invalid_count)

    def wait_until_ready(self, node_names: Iterable[str] = ()) -> None:
        """Wait until the supervised nodes and `node_names` have started and matched topics."""
        expected = {*self._processes, *node_names}
        if not self.spin(_STARTUP_TIMEOUT_S, until=lambda: expected <= self.statuses.keys()):
            missing = sorted(expected - self.statuses.keys())
            raise RuntimeFailure(f"the nodes {missing} did not start in {_STARTUP_TIMEOUT_S} s")
        self.spin(_DISCOVERY_DELAY_S)
        # On a busy machine, matching can take longer, and the first frames would be lost.
        self.spin(10, until=self._are_detectors_matched)

    def call_service(self, service_type: Any, name: str, request: Any) -> Any:
        """Call a service, and return its response. Raises RuntimeFailure on a timeout."""
        client = self.node.create_client(service_type, name)
        try:
            if self.spin(10, until=client.service_is_ready):
                future = client.call_async(request)
                if self.spin(30, until=future.done):
                    return future.result()
            raise RuntimeFailure(f"the call to the service {name} timed out")
        finally:
            self.node.destroy_client(client)

    def call_trigger(self) -> Any:
        """Call the monitor's manual trigger, and return its response."""
        return self.call_service(Trigger, "/corner_case_monitor/trigger", Trigger.Request())

    def spin(self, timeout_s: float, until: Callable[[], bool] = lambda: False) -> bool:
        """Run callbacks, and return whether `until` held in time. Raises if a node has exited."""
        deadline_s = time.monotonic() + timeout_s
        while not until():
            for name, process in self._processes.items():
                if (status := process.poll()) is not None:
                    error_type = InputError if status == 2 else RuntimeFailure
                    raise error_type(f"{name} stopped with status {status}; see its error above")
            if (remaining_s := deadline_s - time.monotonic()) <= 0:
                return False
            self._executor.spin_once(timeout_sec=min(remaining_s, 0.1))
        return True

    def _are_detectors_matched(self) -> bool:
        return all(
            status.values[CounterKey.OBJECTS_SUBSCRIBERS]
            >= self.node.count_subscribers(f"/{name.removesuffix('_detector')}/objects")
            for name, status in self.statuses.items()
            if name.endswith("_detector")
        )

    def _on_diagnostics(self, array: Any) -> None:
        for message in array.status:
            self.statuses[message.name.rpartition("/")[2]] = NodeStatus.from_message(message)


@contextmanager
def open_player(
    processes: Mapping[str, "Popen[bytes]"],
    on_output: Callable[[str, bytes], None] = lambda *_: None,
    outputs: Iterable[Topic] = (),
) -> Iterator[Player]:
    """Yield a player that calls `on_output(topic name, data)` for each message on `outputs`."""
    with (
        open_private_context() as context,
        open_executor(node := rclpy.create_node("player", context=context)) as executor,
    ):
        for topic in outputs:
            message_class, name = import_message_class(topic.type), topic.name
            node.create_subscription(message_class, name, partial(on_output, name), 100, raw=True)
        yield Player(node, executor, processes)


def list_output_topics(sensors: Iterable[Sensor]) -> dict[str, Topic]:
    """Return the topics that the sensors' detectors and the monitor publish, by name."""
    outputs = [
        Topic(f"/{sensor.name}/{output}", type_name)
        for sensor in sensors
        for output, type_name in topics.get_output_types(sensor.detector).items()
    ]
    return {topic.name: topic for topic in (*outputs, Topic.from_name(topics.CORNER_CASES))}
