"""Reading a bag: one MCAP, sqlite3 or ROS 1 file, or a directory of them, optionally in zstd."""

import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import zstandard

from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.storage.base import Ros1Topic, StorageFile, merge_by_time
from calib_perception.bags.storage.listing import ZSTD_SUFFIX, get_storage_class, list_bag_files
from calib_perception.errors import EmptyBagFileError, InputError
from calib_perception.messages.ros1 import Ros1Converter

log = logging.getLogger(__name__)

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # never the start of a CDR message
_MAX_MESSAGE_BYTES, _MIN_FREE_BYTES, _COPY_BLOCK_BYTES = 1 << 30, 1 << 29, 1 << 17


class Bag:
    """A `Recording` that streams a bag as ROS 2 messages, skipping and counting damaged ones."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        file_paths, declared_count = list_bag_files(path)
        self._files: dict[Path, StorageFile] = {}
        for file_path in file_paths:
            try:
                self._files[file_path] = _open_storage_file(file_path)
            except EmptyBagFileError as error:
                if not self._files and file_path == file_paths[-1]:
                    raise
                log.warning("%s", error)
        counts: Counter[Topic] = Counter()
        for file in self._files.values():
            for topic, count in file.message_counts.items():
                counts[_get_ros2_conversion(topic)[0]] += count
        self.message_counts = dict(counts)
        self.undefined_count = sum(file.damage.undefined_count for file in self._files.values())
        """Intact messages that cannot be read, since their topic's definition is damaged."""
        self._missing_counts: Counter[tuple[Path, str]] = Counter()
        if declared_count is not None and counts.total() < declared_count:
            template = "%s contains %d messages, but its metadata declares %d"
            log.warning(template, path, counts.total(), declared_count)

    @property
    def damaged_count(self) -> int:
        """Messages lost to damage. In an indexed file, only the topics read so far count."""
        lost_count = sum(file.damage.lost_count for file in self._files.values())
        return lost_count + self._missing_counts.total()

    def read_messages(self, topic_names: Collection[str]) -> Iterator[Message]:
        """Yield the named topics' messages: file by file, or merged by time across ROS 1 files."""
        streams = [
            (file.start_ns, self._read_file(path, topic_names))
            for path, file in self._files.items()
            if any(topic.name in topic_names for topic in file.message_counts)
        ]
        timed_streams = [(start_ns, stream) for start_ns, stream in streams if start_ns]
        if len(timed_streams) == len(streams):
            return merge_by_time(timed_streams)
        return (message for _, stream in streams for message in stream)

    def _read_file(self, path: Path, topic_names: Collection[str]) -> Iterator[Message]:
        """Yield a file's intact messages, and report the missing ones once it is exhausted."""
        file, missing_counts = self._files[path], Counter[str]()
        for topic, count in file.message_counts.items():
            if topic.name in topic_names:
                missing_counts[topic.name] += count
        with _translate_read_errors(path), _decompress_file(path) as file.path:
            for message in file.read_messages(topic_names):
                topic, convert_data = _get_ros2_conversion(message.topic)
                try:
                    data = convert_data(message.data)
                except zstandard.ZstdError:
                    continue
                missing_counts[message.topic.name] -= 1
                yield Message(topic, message.time_ns, data)
        for name, count in missing_counts.items():
            if count > self._missing_counts[path, name]:
                self._missing_counts[path, name] = count
                log.warning("%s is damaged: %d messages on %s are lost", path, count, name)


def _open_storage_file(path: Path) -> StorageFile:
    storage_class = get_storage_class(path)
    assert storage_class, "only files of a known format are listed"
    with _translate_read_errors(path), _decompress_file(path) as decompressed_path:
        file = storage_class(decompressed_path)
    if not file.is_indexed:
        template = "%s has no usable index, and may be truncated; it has %d messages"
        log.warning(template, path, file.message_counts.total())
    if file.damage.has_skipped_data or file.damage.lost_count:
        log.warning("%s is damaged: at least %d messages are lost", path, file.damage.lost_count)
    return file


@lru_cache(maxsize=4096)
def _get_ros2_conversion(topic: Topic) -> tuple[Topic, Callable[[bytes], bytes]]:
    """Return the equivalent ROS 2 topic, and the function that converts stored data to CDR."""
    if not isinstance(topic, Ros1Topic):
        return topic, _decompress_message
    translation = Ros1Converter(topic.type, topic.definition)
    return Topic(
        topic.name, translation.type_name, translation.definition, topic.latched
    ), translation


def _decompress_message(data: bytes) -> bytes:
    if not data.startswith(_ZSTD_MAGIC):
        return data
    if (size := zstandard.frame_content_size(data)) > _MAX_MESSAGE_BYTES:
        raise InputError(f"a zstd message of {size:,} bytes exceeds {_MAX_MESSAGE_BYTES:,} bytes")
    return zstandard.decompress(data, _MAX_MESSAGE_BYTES)


@contextmanager
def _decompress_file(path: Path) -> Iterator[Path]:
    """Yield `path` or, for zstd, a temporary copy: SQLite and indexes need random access."""
    if path.suffix.lower() != ZSTD_SUFFIX:
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        with (
            zstandard.open(path, "rb") as source,
            Path(directory, path.stem).open("wb") as copy,
            suppress(zstandard.ZstdError),  # the copy is then read as a truncated file
        ):
            while block := source.read(_COPY_BLOCK_BYTES):
                if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
                    raise InputError(f"no space to decompress {path}; set TMPDIR to a larger disk")
                copy.write(block)
        yield Path(directory, path.stem)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Raise any exception of a parser or codec as an InputError that names `path`."""
    try:
        yield
    except EmptyBagFileError as error:
        raise EmptyBagFileError(f"cannot read {path}: {error}") from None
    except InputError:
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise InputError(f"cannot read {path} (it may be damaged or truncated): {cause}") from None
