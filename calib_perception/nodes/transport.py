"""Publishers and subscriptions of serialized messages, which avoid rclpy's slow conversions."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

from calib_perception.bags.recording import Topic
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.sensor_data import get_cloud_remedy

LARGE_MESSAGE_TYPES = cdr.POINT_CLOUD, cdr.IMAGE
LARGE_MESSAGE_DEPTH = 24
"""DDS never frees the memory that its queue has used, so large message types get a short queue."""
_POLL_PERIOD_S = 0.25
_HAS_MESSAGE_INFO = hasattr(Subscription, "CallbackType")


def import_message_class(type_name: str) -> Any:
    """Import the generated class of a message type such as `sensor_msgs/msg/Image`."""
    module, _, name = type_name.replace("/", ".").rpartition(".")
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        message = f"cannot load {type_name}; source the workspace that has it ({error})"
        raise InputError(message) from None


def create_output_publisher(
    factory: Callable[..., Any], topic: str, type_name: str | None = None
) -> Any:
    """Create a reliable publisher of an output topic with `factory`, a node's create method."""
    message_type = import_message_class(type_name or topics.TYPES[topic])
    return factory(message_type, topics.to_relative_name(topic), create_qos(10))


def create_qos(depth: int, reliable: bool = True, latched: bool = False) -> Any:
    """Create a QoS profile. `latched` selects transient-local durability."""
    return QoSProfile(
        depth=depth,
        reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
        durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
    )


def subscribe_latched(node: Node, name: str, callback: Callable[[bytes], None]) -> None:
    """Subscribe to a topic of this package on which several publishers each latch a message."""
    message_type = import_message_class(topics.TYPES[topics.to_absolute_name(name)])
    node.create_subscription(message_type, name, callback, create_qos(100, latched=True), raw=True)


def create_steady_timer(node: Node, period_s: float, callback: Callable[[], None]) -> Any:
    """Create a timer on the steady clock, which runs even if simulated time pauses or jumps."""
    return node.create_timer(period_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))


class AdaptiveSubscription:
    """A subscription that adopts its publishers' QoS and, with no `type_name`, their type.

    A reliable subscription receives nothing from a best-effort driver, and a best-effort one loses
    large messages that a reliable driver would retransmit. `fallbacks` are (topic, type) pairs that
    are tried in order while `name` has no publisher of the expected type.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        callback: Callable[[Topic, bytes], None],
        depth: int,
        type_name: str | None = None,
        fallbacks: Sequence[tuple[str, str | None]] = (),
        reliability: str = "auto",
    ) -> None:
        self.name = node.resolve_topic_name(name)
        self.error: str | None = None
        """Why no message can be received, if that is the case."""
        self.missed_count = 0
        """Counted from sequence numbers: from Jazzy on, and only with a single publisher."""
        self.topic: Topic | None = None
        """The subscribed topic, once its type is known."""
        self.has_matched = False
        """Whether a publisher of that type has ever been discovered."""
        self._publisher_count = self._sequence_number = 0
        self._node, self._callback, self._depth = node, callback, depth
        self._reliability = reliability
        self._candidates = [(name, type_name), *fallbacks]
        self._subscription: Any = None
        self._subscription_key: tuple[str, str, bool, bool] | None = None
        if type_name:
            self._subscribe(name, type_name, reliability != "best_effort", latched=False)
        self._timer = create_steady_timer(node, _POLL_PERIOD_S, self._poll_publishers)

    def close(self) -> None:
        """Destroy the subscription and its polling timer."""
        self._node.destroy_timer(self._timer)
        self._unsubscribe()

    def describe_no_input(self, message_noun: str) -> str:
        """Explain why no message is received, as far as the ROS graph shows it."""
        return self.error or (
            f"no {message_noun} arrives on {self.name}, though a publisher is matched. If it is "
            "sending, shared memory may be failing, as it does between containers or users: "
            "give both ends config/fastdds_udp.xml"
        )

    def _poll_publishers(self) -> None:
        problem = f"nothing publishes {self.name}"
        for name, expected_type in self._candidates:
            # Use the unresolved name: rclpy would remap a resolved one a second time.
            if not (publishers := self._node.get_publishers_info_by_topic(name)):
                continue
            actual_type = publishers[0].topic_type
            type_name = expected_type or actual_type
            if offers := [info.qos_profile for info in publishers if info.topic_type == type_name]:
                self._publisher_count, self.has_matched = len(offers), True
                self.error = self._match_qos(name, type_name, offers)
                return
            problem = f"{self._node.resolve_topic_name(name)} is {actual_type}, not {type_name}"
            if type_name == cdr.POINT_CLOUD and (remedy := get_cloud_remedy(actual_type)):
                problem += f". {remedy}"
        self.error = problem

    def _match_qos(self, name: str, type_name: str, offers: list[Any]) -> str | None:
        """Resubscribe if the offered QoS has changed. Returns the reason if that is impossible."""
        reliable = all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers)
        latched = all(offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers)
        if self._reliability == "reliable" and not reliable:
            return f"{self.name} is best effort, and reliability is set to reliable; set it to auto"
        reliable &= self._reliability != "best_effort"
        try:
            if (name, type_name, reliable, latched) != self._subscription_key:
                self._subscribe(name, type_name, reliable, latched)
        except InputError as error:
            return f"cannot receive {self.name}: {error}"
        return None

    def _subscribe(self, name: str, type_name: str, reliable: bool, latched: bool) -> None:
        topic = Topic(self._node.resolve_topic_name(name), type_name, latched=latched)
        message_type = import_message_class(type_name)
        self._unsubscribe()

        def on_message(data: bytes, info: Mapping[str, Any]) -> None:
            sequence_number = info.get("publication_sequence_number") or 0
            if self._sequence_number and self._publisher_count == 1:
                self.missed_count += max(sequence_number - self._sequence_number - 1, 0)
            self._sequence_number = sequence_number
            self._callback(topic, data)

        callback = on_message if _HAS_MESSAGE_INFO else lambda data: self._callback(topic, data)
        max_depth = LARGE_MESSAGE_DEPTH if type_name in LARGE_MESSAGE_TYPES else self._depth
        qos = create_qos(min(self._depth, max_depth), reliable, latched)
        self._sequence_number = 0
        subscribe = self._node.create_subscription
        self._subscription = subscribe(message_type, name, callback, qos, raw=True)
        self.topic, self._subscription_key = topic, (name, type_name, reliable, latched)
        if not reliable:
            self._node.get_logger().info(f"now best effort on {topic.name}")

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
