"""The in-memory buffer of recent messages, from which a clip starts."""

import weakref
from collections import deque
from dataclasses import replace
from itertools import islice

from calib_perception.bags.recording import Message
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import decode_settings

_MAX_ESSENTIAL_BYTES = 100_000
_MESSAGE_OVERHEAD_BYTES, _HEAP_FRAGMENTATION_FACTOR = 500, 1.08


class MessageBuffer:
    """A FIFO of messages, numbered from 0, that also retains evicted persistent messages."""

    def __init__(self) -> None:
        self.next_sequence_number = 0
        self._messages: deque[Message] = deque()
        self._persistent_messages: dict[tuple[str, ...], Message] = {}
        self._used_bytes = 0
        self._freed_sizes: deque[int] = deque()  # any thread may append

    def __len__(self) -> int:
        return len(self._messages)

    @property
    def used_bytes(self) -> int:
        """The memory of the messages that are still referenced, here or in the write queue."""
        while self._freed_sizes:
            self._used_bytes -= self._freed_sizes.popleft()
        return self._used_bytes

    def append(self, message: Message) -> None:
        """Append a message. Raises InputError for a malformed persistent message."""
        if message.topic.is_persistent:
            _get_replacement_key(message)  # validate now, not on eviction
        # A new object, so that the caller's reference does not delay the finalizer.
        message = Message(message.topic, message.time_ns, message.data)
        size = round(len(message.data) * _HEAP_FRAGMENTATION_FACTOR) + _MESSAGE_OVERHEAD_BYTES
        self._used_bytes += size
        weakref.finalize(message, self._freed_sizes.append, size)
        self._messages.append(message)
        self.next_sequence_number += 1

    def evict_before(self, time_ns: float) -> None:
        """Evict the messages that are older than `time_ns`."""
        while self._messages and self._messages[0].time_ns < time_ns:
            self.evict_oldest()

    def evict_oldest(self) -> int | None:
        """Evict one message. Returns its time in ns, or None if it is retained as persistent."""
        message = self._messages.popleft()
        if not message.topic.is_persistent:
            return message.time_ns
        key = _get_replacement_key(message)
        self._persistent_messages.pop(key, None)  # keeps arrival order, as transforms may overlap
        self._persistent_messages[key] = message
        return None

    def get_persistent_messages(self) -> list[Message]:
        """Return the evicted persistent messages, with the time of the oldest buffered message."""
        time_ns = self._messages[0].time_ns
        return [replace(message, time_ns=time_ns) for message in self._persistent_messages.values()]

    def get_messages_from(self, sequence_number: int) -> list[Message]:
        """Return the buffered messages from `sequence_number` on, oldest first."""
        count = self.next_sequence_number - sequence_number
        return list(islice(reversed(self._messages), count))[::-1]


def is_essential(message: Message) -> bool:
    """Return whether a message is exempt from the memory, rate and shutdown time limits."""
    is_small = len(message.data) < _MAX_ESSENTIAL_BYTES
    return message.topic.type == cdr.CORNER_CASE or (is_small and message.topic.is_persistent)


def _get_replacement_key(message: Message) -> tuple[str, ...]:
    """Return the topic, with the node or child frames. A message replaces one with an equal key."""
    name = message.topic.name
    if name.endswith(topics.SETTINGS):
        return name, decode_settings(message.data)[0]
    if message.topic.type != cdr.TRANSFORMS:
        return (name,)
    transforms = cdr.decode_message(message.data, cdr.TRANSFORMS).transforms
    return name, *sorted(transform.child_frame_id for transform in transforms)
