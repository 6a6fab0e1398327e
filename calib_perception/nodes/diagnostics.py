"""Publishing a node's status on /diagnostics, and parsing it."""

import time
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from calib_perception.messages.common import decode_header
from calib_perception.nodes.topic_statistics import TopicStatistics
from calib_perception.nodes.transport import create_steady_timer

DIAGNOSTICS_TOPIC = "/diagnostics"
DIAGNOSTICS_PERIOD_S = 1.0


class CounterKey(str, Enum):
    """The diagnostics keys that this package reads back. Their values are integers."""

    OBJECTS_SUBSCRIBERS = "subscribers to objects"
    FRAMES_PROCESSED = "frames processed"
    FRAMES_STALE = "frames skipped as stale"
    FRAMES_INVALID = "frames skipped as bad"
    FRAMES_OBSERVED = "frames seen"
    MESSAGES_RECEIVED = "messages received"
    MESSAGES_MISSED = "messages missed"
    MESSAGES_DROPPED = "messages dropped"


class NodeStatus(NamedTuple):
    """A node's diagnostics. A `problem` has the level WARN or, with `is_error`, ERROR."""

    problem: str | None
    values: Mapping[str, Any]
    """By key. After parsing, the value of a `CounterKey` is an int, and any other is a str."""
    is_error: bool = False

    @classmethod
    def from_message(cls, message: Any) -> "NodeStatus":
        """Parse a diagnostic_msgs/DiagnosticStatus."""
        values = {pair.key: pair.value for pair in message.values}
        # Other packages publish on the topic too, and may use a key for something else.
        values |= {key: int(values[key]) for key in CounterKey if values.get(key, "").isdecimal()}
        problem = None if message.level == DiagnosticStatus.OK else message.message
        return cls(problem, values, message.level == DiagnosticStatus.ERROR)


def record_frame_arrival(node: Node, statistics: TopicStatistics, data: bytes) -> float:
    """Record the arrival of a serialized frame, and return its steady-clock time in seconds."""
    header, now_s, clock_ns = (
        decode_header(data),
        time.monotonic(),
        node.get_clock().now().nanoseconds,
    )
    statistics.record_arrival(now_s, header.stamp_ns if header else None, clock_ns)
    return now_s


def start_diagnostics(node: Node, get_status: Callable[[], NodeStatus]) -> None:
    """Publish the result of `get_status` every `DIAGNOSTICS_PERIOD_S`."""
    publisher = node.create_publisher(DiagnosticArray, DIAGNOSTICS_TOPIC, 10)

    def publish_status() -> None:
        problem, values, is_error = get_status()
        problem_level = DiagnosticStatus.ERROR if is_error else DiagnosticStatus.WARN
        status = DiagnosticStatus(
            level=problem_level if problem else DiagnosticStatus.OK,
            name=node.get_fully_qualified_name(),
            message=problem or "ok",
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )
        array = DiagnosticArray(status=[status])
        array.header.stamp = node.get_clock().now().to_msg()
        publisher.publish(array)

    create_steady_timer(node, DIAGNOSTICS_PERIOD_S, publish_status)
