"""Serialized messages in time order, whether from a bag, a data set or the simulator."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from calib_perception.messages import cdr, topics


@dataclass(frozen=True)
class Topic:
    """A topic's name, message type, .msg definition (empty if unknown) and durability."""

    name: str
    type: str
    definition: str = field(default="", repr=False)
    latched: bool = False

    @property
    def has_static_transforms(self) -> bool:
        """Whether this is /tf_static, in any namespace."""
        return self.type == cdr.TRANSFORMS and self.name.endswith(topics.STATIC_TRANSFORMS)

    @property
    def is_persistent(self) -> bool:
        """Whether a message is valid until replaced. Some cameras publish CameraInfo only once."""
        return self.latched or self.type == cdr.CAMERA_INFO

    @property
    def has_sensor_frames(self) -> bool:
        """Whether this is a stream of scans or images."""
        return self.type in cdr.SENSOR_TYPES and not self.latched

    @classmethod
    def from_name(cls, name: str) -> "Topic":
        """Create one of this package's topics, with the type that `topics` declares for it."""
        return cls(name, topics.TYPES[name])


TF_STATIC_TOPIC = replace(Topic.from_name(topics.STATIC_TRANSFORMS), latched=True)


@dataclass(frozen=True)
class Message:
    """A serialized message. `time_ns` is its receive or log time, not its header stamp."""

    topic: Topic
    time_ns: int
    data: bytes = field(repr=False)


class Recording(Protocol):
    """A source of messages. `name` is its path as the user typed it, for error messages."""

    name: str
    message_counts: dict[Topic, int]

    def read_messages(self, topic_names: Collection[str], /) -> Iterator[Message]:
        """Yield the messages on the named topics."""


def find_topics_by_type(recording: Recording, type_name: str) -> list[Topic]:
    """Return the non-empty topics of a message type, one per name."""
    non_empty = (topic for topic, count in recording.message_counts.items() if count)
    return list({topic.name: topic for topic in non_empty if topic.type == type_name}.values())
