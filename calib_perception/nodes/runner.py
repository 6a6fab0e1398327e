"""The live runner, which executes any stage on a node's topics, and its worker thread."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from rclpy.node import Node

from calib_perception.bags.recording import Topic
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.nodes.diagnostics import CounterKey, NodeStatus, record_frame_arrival
from calib_perception.nodes.topic_statistics import TopicStatistics
from calib_perception.nodes.transport import AdaptiveSubscription, create_output_publisher
from calib_perception.stages.stage import Stage, catch_frame_error

T = TypeVar("T")

_INPUT_TIMEOUT_S = 2.0
_STALE_LATENCY_S = 0.8
_ON_DEMAND_OUTPUTS = ("markers", "annotated")
"""Encoded only while they have a subscriber."""


class LatestTaskWorker:
    """A thread with at most one pending task, so that a slow frame never delays later ones."""

    def __init__(self) -> None:
        self.skipped_count = 0
        self.error: Exception | None = None
        """The latest exception that a submitted task has raised."""
        self._pending_task: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(max_workers=1)

    def submit(self, task: Callable[[], None]) -> None:
        """Queue `task`. A task that is still pending is replaced, and counted as skipped."""
        with self._lock:
            if self._pending_task:
                self.skipped_count += 1
            else:
                self._executor.submit(self._run_pending_task)
            self._pending_task = task

    def skip_if_superseded(self) -> bool:
        """Return whether a newer task is pending, and if so count the running one as skipped."""
        with self._lock:
            self.skipped_count += self._pending_task is not None
            return self._pending_task is not None

    def call(self, function: Callable[[], T]) -> T:
        """Call `function` after the pending task, on the worker thread, which owns CUDA state."""
        return self._executor.submit(function).result()

    def close(self) -> None:
        """Finish the pending task, and stop the thread."""
        self._executor.shutdown()

    def _run_pending_task(self) -> None:
        with self._lock:
            task, self._pending_task = self._pending_task, None
        try:
            if task:
                task()
        except Exception as error:
            self.error = error


class LiveRunner:
    """Subscribes to a stage's input, publishes its outputs, and keeps its diagnostics."""

    def __init__(
        self,
        node: Node,
        create_publisher: Callable[..., Any],
        output_namespace: str,
        frame_noun: str,
        worker: LatestTaskWorker | None = None,
    ) -> None:
        """A `worker` processes the latest frame. Without one, the callback processes all."""
        self.stage: Stage | None = None
        self.transforms = StaticTransforms()
        self._node, self._create_publisher, self._worker = node, create_publisher, worker
        self._output_namespace, self._frame_noun = output_namespace, frame_noun
        self._publishers: dict[str, Any] = {}
        self._subscription: AdaptiveSubscription | None = None
        self._statistics = TopicStatistics()
        self._processed_count = self._invalid_count = 0
        self._was_stale = False
        self._frame_problems: list[str] = []
        self._frame_diagnostics: Mapping[str, str] = {}

    def set_stage(self, stage: Stage | None) -> None:
        """Replace the stage, and discard the diagnostics of the previous one's last frame."""
        self.stage, self._frame_diagnostics = stage, stage.initial_diagnostics if stage else {}

    def advertise_outputs(self, output_types: Mapping[str, str]) -> None:
        """Create the publishers that do not exist yet, for message types by output name."""
        for name, type_name in output_types.items():
            if name not in self._publishers:
                topic, factory = f"{self._output_namespace}/{name}", self._create_publisher
                self._publishers[name] = create_output_publisher(factory, topic, type_name)

    def subscribe(self, inputs: Sequence[tuple[str, str]], queue_depth: int) -> str:
        """Receive the first (topic, type) that has a publisher. Return the first's full name."""
        assert self.stage, "the stage is set before subscribing"
        (name, type_name), *fallbacks = inputs
        reliability = self.stage.settings.reliability
        self._subscription = AdaptiveSubscription(
            self._node, name, self._on_message, queue_depth, type_name, fallbacks, reliability
        )
        return self._subscription.name

    def unsubscribe(self) -> None:
        """Stop receiving frames."""
        if self._subscription:
            self._subscription.close()
        self._subscription = None

    def get_status(self) -> NodeStatus:
        """Return the node's diagnostics. Raises any fatal error of the worker thread."""
        if self._worker and self._worker.error:
            raise self._worker.error
        now_s, statistics = time.monotonic(), self._statistics
        values: dict[str, object] = {
            **(self.stage.describe() | dict(self._frame_diagnostics) if self.stage else {}),
            CounterKey.OBJECTS_SUBSCRIBERS: self._publishers["objects"].get_subscription_count(),
            CounterKey.FRAMES_PROCESSED: self._processed_count,
            **({CounterKey.FRAMES_STALE: self._worker.skipped_count} if self._worker else {}),
            CounterKey.FRAMES_INVALID: self._invalid_count,
            **statistics.get_diagnostics(now_s),
        }
        if not self._subscription:
            return NodeStatus("not active", values)
        if now_s - statistics.latest_arrival_s > _INPUT_TIMEOUT_S:
            return NodeStatus(self._subscription.describe_no_input(self._frame_noun), values)
        problems = filter(None, [*self._frame_problems, statistics.warning])
        return NodeStatus("; ".join(problems) or None, values)

    def _on_message(self, topic: Topic, data: bytes) -> None:
        assert self.stage, "frames arrive only while there is a stage"
        self.advertise_outputs(self.stage.get_output_types(topic.type))
        arrival_s = record_frame_arrival(self._node, self._statistics, data)
        process = partial(self._process, data, topic.type, self.transforms, arrival_s)
        if self._worker:
            self._worker.submit(partial(self._skip_if_invalid, process))
        else:
            self._skip_if_invalid(process)

    def _skip_if_invalid(self, process_frame: Callable[[], None]) -> None:
        if error := catch_frame_error(process_frame):
            self._invalid_count += 1
            self._frame_problems = [f"skipped a frame: {error}"]
            self._node.get_logger().warning(self._frame_problems[0], throttle_duration_sec=5.0)

    def _process(
        self, data: bytes, type_name: str, transforms: StaticTransforms, arrival_s: float
    ) -> None:
        assert self.stage, "the stage is released only after the pending frame"
        result = self.stage.process(data, type_name, transforms)
        self._frame_diagnostics = result.diagnostics
        # A single late result, as after opening a runtime, is dropped if a newer frame is pending.
        # If every result is late, the network is slow, and they are published.
        is_stale = time.monotonic() - arrival_s > _STALE_LATENCY_S
        is_first_stale, self._was_stale = is_stale and not self._was_stale, is_stale
        if is_first_stale and self._worker and self._worker.skip_if_superseded():
            return
        for name in self.stage.get_output_types(type_name):
            publisher = self._publishers[name]
            if name not in _ON_DEMAND_OUTPUTS or publisher.get_subscription_count():
                publisher.publish(result.encoders[name]())
        self._processed_count += 1
        self._statistics.record_output(time.monotonic(), arrival_s)
        self._frame_problems = list(map(str, result.problems))
