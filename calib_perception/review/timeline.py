"""Index a clip's frames, with their detections and corner cases, and synchronise its sensors."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message
from calib_perception.detections import Detections, Header
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import convert_header
from calib_perception.messages.objects import decode_corner_case, decode_objects
from calib_perception.messages.rig import update_rig
from calib_perception.monitor.criteria import CornerCase, Reason
from calib_perception.monitor.disagreement import SensorRig
from calib_perception.offline.inputs import is_derived_image
from calib_perception.utils.clock import MAX_GAP_NS

_SEARCH_WINDOW = 100  # a stream's latest frames, among which a message's header is looked up


class _MessageKey(NamedTuple):
    topic_name: str
    message_index: int  # within the topic


@dataclass(eq=False)
class ClipFrame:
    """One frame of one sensor. Its scan or image, if recorded, stays in the bag."""

    header: Header
    time_ns: int
    is_3d: bool
    message_key: _MessageKey | None = None
    detections: Detections | None = None
    reasons: list[Reason] = field(default_factory=list)
    severity: float | None = None  # None unless it was flagged


class ClipTimeline:
    """A clip as `frame_groups`: each frame of the reference sensor, then the others' nearest."""

    def __init__(self, clip_path: Path) -> None:
        self.rig, self._bag = SensorRig(), Bag(clip_path)
        self._streams: dict[str, list[ClipFrame]] = defaultdict(list)
        self._sensor_topics: dict[str, str] = {}  # by objects topic, once they have been matched
        self._read_streams()
        streams = sorted(filter(None, self._streams.values()), key=_rank_stream)
        streams[1:] = [_synchronise_frames(stream, streams[0]) for stream in streams[1:]]
        self.frame_groups: list[tuple[ClipFrame, ...]] = list(zip(*streams, strict=True))

    def list_flagged_indices(self) -> list[int]:
        """Return the index of the group nearest to each flagged frame, by descending severity."""
        flagged = (f for stream in self._streams.values() for f in stream if f.severity is not None)
        reference = [group[0] for group in self.frame_groups]
        indices = (
            reference.index(frame) if frame in reference else _find_nearest_index(frame, reference)
            for frame in sorted(flagged, key=lambda frame: -(frame.severity or 0))
        )
        return list(dict.fromkeys(indices))

    def read_messages(self, frames: Collection[ClipFrame]) -> Iterator[tuple[ClipFrame, Message]]:
        """Yield each of `frames` that has a scan or image with its message, in the bag's order."""
        by_key = {frame.message_key: frame for frame in frames if frame.message_key}
        messages = self._enumerate_messages({key.topic_name for key in by_key})
        return ((by_key[key], message) for key, message in messages if key in by_key)

    def _enumerate_messages(self, names: Collection[str]) -> Iterator[tuple[_MessageKey, Message]]:
        counts: Counter[str] = Counter()
        for message in self._bag.read_messages(names) if names else ():
            yield _MessageKey(message.topic.name, counts[message.topic.name]), message
            counts[message.topic.name] += 1

    def _read_streams(self) -> None:
        types = *cdr.SENSOR_TYPES, cdr.OBJECTS, cdr.CORNER_CASE, cdr.CAMERA_INFO
        names = {topic.name for topic in self._bag.message_counts if topic.type in types}
        for key, message in self._enumerate_messages({*names, topics.STATIC_TRANSFORMS}):
            topic, data = message.topic, message.data
            with suppress(InputError):  # an invalid frame, which the detector skipped too
                if topic.type in (cdr.CAMERA_INFO, cdr.TRANSFORMS):
                    update_rig(self.rig, topic.type, data)
                elif topic.type == cdr.OBJECTS:
                    self._add_detections(decode_objects(data), topic.name, message.time_ns)
                elif topic.type == cdr.CORNER_CASE:
                    self._add_corner_case(decode_corner_case(data))
                elif (is_3d := topic.type == cdr.POINT_CLOUD) or not is_derived_image(topic.name):
                    header = convert_header(cdr.decode_message(data, topic.type).header)
                    self._streams[topic.name].append(ClipFrame(header, message.time_ns, is_3d, key))

    def _add_detections(self, detections: Detections, topic: str, time_ns: int) -> None:
        for sensor_topic, stream in self._streams.items():
            for frame in reversed(stream[-_SEARCH_WINDOW:]):
                is_compatible = frame.is_3d == detections.is_3d or not len(detections)
                if frame.header == detections.header and frame.detections is None and is_compatible:
                    frame.detections, self._sensor_topics[topic] = detections, sensor_topic
                    if unmatched := self._streams.pop(topic, None):
                        stream[:] = sorted(unmatched + stream, key=lambda frame: frame.time_ns)
                    return
        frame = ClipFrame(detections.header, time_ns, detections.is_3d, detections=detections)
        self._streams[self._sensor_topics.get(topic, topic)].append(frame)

    def _add_corner_case(self, corner_case: CornerCase) -> None:
        recent = [f for stream in self._streams.values() for f in stream[-_SEARCH_WINDOW:][::-1]]
        if not recent:
            return
        by_header = {frame.header: frame for frame in reversed(recent)}  # the first one wins
        flagged = by_header.get(corner_case.header) or max(recent, key=lambda frame: frame.time_ns)
        flagged.severity = max(corner_case.severity, flagged.severity or 0)
        for reason in corner_case.reasons:
            detections = corner_case.objects.get(reason.sensor)
            frame = None if detections is None else by_header.get(detections.header)
            (frame or flagged).reasons.append(reason)
            if frame and frame.detections is None:
                frame.detections = detections


def _rank_stream(frames: list[ClipFrame]) -> tuple[bool, bool, int]:
    """Sort streams with detections first, then lidars before cameras, then the longest first."""
    is_camera = not all(frame.is_3d for frame in frames)
    return all(frame.detections is None for frame in frames), is_camera, -len(frames)


def _synchronise_frames(frames: list[ClipFrame], reference: list[ClipFrame]) -> list[ClipFrame]:
    """Pick the nearest frame with data to each reference frame. Flagged frames take precedence."""
    frames = [f for f in frames if f.message_key or f.severity is not None] or frames
    nearest = [frames[_find_nearest_index(frame, frames)] for frame in reference]
    for frame in frames:
        if frame.severity is not None:
            nearest[_find_nearest_index(frame, reference)] = frame
    return nearest


def _find_nearest_index(frame: ClipFrame, candidates: list[ClipFrame]) -> int:
    """Compare header stamps if both sensors use one clock, and otherwise receive times."""
    stamps, times = np.array([(other.header.stamp_ns, other.time_ns) for other in candidates]).T
    stamp_offsets, time_offsets = stamps - frame.header.stamp_ns, times - frame.time_ns
    is_same_clock = stamps.all() and abs(stamp_offsets[0] - time_offsets[0]) <= MAX_GAP_NS
    return int(np.abs(stamp_offsets if is_same_clock else time_offsets).argmin())
