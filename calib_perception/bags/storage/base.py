"""The interface of a storage file, and the damage handling that all formats use."""

import errno
import heapq
import io
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path

from calib_perception.bags.recording import Message, Topic
from calib_perception.errors import EmptyBagFileError, InputError
from calib_perception.messages.topics import STATIC_TRANSFORMS, to_absolute_name

_SEARCH_BLOCK_BYTES, _MAX_MATCH_BYTES = 1 << 20, 64


@dataclass
class DamageReport:
    """What a sequential read had to skip, apart from a truncated end."""

    has_skipped_data: bool = False
    lost_count: int = 0
    """Messages known to be lost. It is a lower bound, since their index may be lost too."""
    undefined_count: int = 0
    """The lost messages that are intact, but whose topic definition is damaged."""
    _unindexed_keys: Counter[Hashable] = field(default_factory=Counter)

    def add_intact_chunk(self, message_keys: Iterable[Hashable]) -> None:
        """Register the (topic, time) keys of the messages in the chunk that was just read."""
        self._unindexed_keys = Counter(message_keys)

    def add_index(self, message_keys: Iterable[Hashable]) -> None:
        """Count as lost the entries of an index record that the last intact chunk lacks."""
        indexed_keys = Counter(message_keys)
        self.lost_count += (indexed_keys - self._unindexed_keys).total()
        self._unindexed_keys -= indexed_keys


class SuppressDamage(AbstractContextManager[object]):
    """Suppresses the exceptions that a file's content causes, and propagates I/O failures.

    Damage raises any type of exception: EINVAL is a seek to a damaged offset, and bz2 raises an
    OSError with no errno.
    """

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError):
            return error.errno in (None, errno.EINVAL)
        return isinstance(error, Exception)


class StorageFile(ABC):
    """One file of a bag, read by its index or else sequentially. Damaged messages are skipped.

    `message_counts` comes from the index if the file `is_indexed`, and so includes damaged
    messages. Otherwise it counts the intact ones, and `damage` the rest.
    """

    start_ns: int | None = None
    """The first message's time, in formats whose files may overlap in time and must be merged."""

    def __init__(self, path: Path) -> None:
        self.path, self.damage, self.is_indexed = path, DamageReport(), False
        with SuppressDamage():
            self.message_counts, self.is_indexed = self._read_index(), True
            return
        self.message_counts = self._count_intact_messages()
        if self.message_counts:
            return
        if count := self.damage.undefined_count:
            raise InputError(f"the topic definitions of all {count} messages of {path} are damaged")
        raise EmptyBagFileError("it contains no complete message: it is damaged or truncated")

    def read_messages(self, topic_names: Collection[str]) -> Iterator[Message]:
        """Yield the intact messages on the named topics."""
        if self.is_indexed:
            return self._read_by_index(topic_names)
        return (message for message in self._read_in_order() if message.topic.name in topic_names)

    def _count_intact_messages(self) -> Counter[Topic]:
        return Counter(message.topic for message in self._read_in_order())

    @abstractmethod
    def _read_index(self) -> Counter[Topic]:
        """Load the index, and return its message counts. Raises if it is absent or damaged."""

    @abstractmethod
    def _read_by_index(self, topic_names: Collection[str]) -> Iterator[Message]:
        """Yield the intact messages on the named topics, in time order."""

    @abstractmethod
    def _read_in_order(self) -> Iterator[Message]:
        """Yield all intact messages in file order, without the index."""


class StrictReader(io.BufferedReader):
    """Raises EOFError in place of a short read, which a parser would accept as a full record."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self.size = path.stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        """Read exactly `size` bytes or, by default, the rest of the file."""
        if (size or 0) > self.size - self.tell():
            raise EOFError
        return super().read(size)

    def find_matches(self, pattern: bytes, start: int) -> Iterator[tuple[int, re.Match[bytes]]]:
        """Yield (offset, match) from `start` on. Matches may overlap, and the caller may seek."""
        expression = re.compile(pattern, re.DOTALL)
        for block_start in range(start, self.size, _SEARCH_BLOCK_BYTES):
            self.seek(block_start)
            block = self.read(min(_SEARCH_BLOCK_BYTES + _MAX_MATCH_BYTES, self.size - block_start))
            match = expression.search(block)
            while match and match.start() < _SEARCH_BLOCK_BYTES:
                yield block_start + match.start(), match
                match = expression.search(block, match.start() + 1)


class Ros1Topic(Topic):
    """A topic whose definition and messages are still in ROS 1 format."""


def create_topic(
    name: str, type_name: str, definition: str, is_latched: bool, topic_class: type[Topic] = Topic
) -> Topic:
    """Create a topic with an absolute name and a ROS 2 type name. /tf_static is always latched."""
    package, _, short_name = type_name.partition("/")
    if "/" not in short_name:
        type_name = f"{package}/msg/{short_name}"
    name = to_absolute_name(name)
    return topic_class(name, type_name, definition, is_latched or name.endswith(STATIC_TRANSFORMS))


def is_transient_local(qos_profiles: str) -> bool:
    """Return whether rosbag2's YAML `offered_qos_profiles` describes a latched topic."""
    return "durability: 1" in qos_profiles or "transient_local" in qos_profiles


def merge_by_time(streams: Iterable[tuple[int, Iterator[Message]]]) -> Iterator[Message]:
    """Merge (start time in ns, stream) pairs by time. No stream is read before its start time."""

    def add_keys(start_ns: int, stream: Iterator[Message]) -> Iterator[tuple[int, Message | None]]:
        yield start_ns, None
        yield from ((message.time_ns, message) for message in stream)

    entries = heapq.merge(*starmap(add_keys, streams), key=lambda entry: entry[0])
    return (message for _, message in entries if message)
