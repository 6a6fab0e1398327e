"""Read a recording's labels, and pair them with its frames by stamp."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from calib_perception.bags.recording import Recording
from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.geometry.transforms import StaticTransforms, Transform
from calib_perception.ground_truth import DRAFT, MODEL_LABELLED, GroundTruth, check_drafts
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import convert_header
from calib_perception.messages.sensor_data import decode_cloud
from calib_perception.messages.vision import apply_label_info, decode_labels, get_array_type
from calib_perception.offline.inputs import Selection, create_missing_topic_error, list_label_topics
from calib_perception.offline.runner import process_topic
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.sensors import get_sensor_type
from calib_perception.utils.class_names import ClassNameMap

log = logging.getLogger(__name__)

T = TypeVar("T")
LabelsByStamp = dict[int, GroundTruth]


@dataclass(frozen=True)
class LabelledCloud:
    """A scan, its transform to the base frame if that is known, and its labels."""

    cloud: Cloud
    extrinsics: Transform | None
    ground_truth: GroundTruth


def read_labels(
    recording: Recording,
    is_3d: bool = True,
    class_map: ClassNameMap = ClassNameMap(),
    sensor: str | None = None,
) -> LabelsByStamp:
    """Read 3D or 2D labels, from the topic of `sensor` if it has one, or else of its type."""
    if not sensor or topics.get_label_topics(sensor)[0] not in list_label_topics(recording):
        sensor = get_sensor_type(is_3d)
    boxes_topic, info_topic = topics.get_label_topics(sensor)
    types = {boxes_topic: get_array_type(is_3d), info_topic: cdr.LABEL_INFO}
    labels: LabelsByStamp = {}
    infos, drive = {}, str(Path(recording.name))
    for message in recording.read_messages({boxes_topic, info_topic}):
        if message.topic.type != (expected_type := types[message.topic.name]):
            raise InputError(f"{message.topic.name} is a {message.topic.type}, not {expected_type}")
        if message.topic.name == info_topic:
            info = cdr.decode_message(message.data, expected_type)
            infos[convert_header(info.header).stamp_ns] = info
            continue
        frame = decode_labels(message.data, drive, expected_type, class_map)
        first = labels.setdefault(frame.header.stamp_ns, frame)  # a looped bag repeats its labels
        has_same_boxes = np.array_equal(first.boxes, frame.boxes)
        if not (has_same_boxes and np.array_equal(first.classes, frame.classes)):
            raise InputError(f"{recording.name} labels the stamp {frame.header.stamp_ns} ns twice")
    labelled_stamps = labels.keys() & infos
    return labels | {
        stamp: apply_label_info(labels[stamp], infos[stamp]) for stamp in labelled_stamps
    }


def read_required_labels(
    recording: Recording,
    is_3d: bool = True,
    class_map: ClassNameMap = ClassNameMap(),
    sensor: str | None = None,
) -> LabelsByStamp:
    """Call `read_labels`, and raise InputError if there are none."""
    if labels := read_labels(recording, is_3d, class_map, sensor):
        return labels
    topic, _ = topics.get_label_topics(get_sensor_type(is_3d))
    raise create_missing_topic_error(recording, f"labels on {topic}")


def exclude_drafts(
    recordings: Sequence[tuple[Recording, LabelsByStamp]],
) -> list[tuple[Recording, LabelsByStamp]]:
    """Remove unedited drafts from each recording's labels, and omit recordings left with none."""
    check_drafts([frame for _, labels in recordings for frame in labels.values()])
    return [
        (recording, remaining)
        for recording, labels in recordings
        if (remaining := {stamp: f for stamp, f in labels.items() if f.selection != DRAFT})
    ]


def skip_repeated_stamps(
    recording: Recording, frames: Iterable[T], get_stamp: Callable[[T], int], is_labelled: bool
) -> Iterator[T]:
    """Yield each frame once, even from a looped bag, and log the number of repeats.

    Consecutive frames may share a coarse stamp, unless labels are to be paired by it.
    """
    stamps: set[int] = set()
    previous_stamp, is_repeat, repeat_count = None, False, 0
    for frame in frames:
        stamp = get_stamp(frame)
        if is_labelled or stamp != previous_stamp:
            is_repeat = stamp in stamps
        stamps.add(previous_stamp := stamp)
        repeat_count += is_repeat
        if not is_repeat:
            yield frame
    if repeat_count:
        message = "%s: %d frames repeat an earlier frame's stamp (a looped bag?), and are skipped"
        log.warning(message, recording.name, repeat_count)


def create_clock_mismatch_error(
    recording: Recording, stamps: Sequence[int], labels: Collection[int]
) -> InputError:
    """Return the error that none of the frames' `stamps` (ns) is among those of `labels`."""
    label_stamps = np.sort(np.fromiter(labels, np.int64))
    after = np.searchsorted(label_stamps, stamps)
    gaps_ns = np.abs(label_stamps[np.clip([after - 1, after], 0, len(labels) - 1)] - stamps)
    nearest = f"; the nearest are {gaps_ns.min() / 1e9:.9g} s apart" if len(stamps) else ""
    return InputError(
        f"none of the {len(stamps)} frames of {recording.name} has the stamp of one of its "
        f"{len(labels)} label messages{nearest}. Labels must use the same clock as the frames"
    )


def find_frame_labels(
    header: Header, labels: LabelsByStamp, transforms: StaticTransforms | None = None
) -> GroundTruth | None:
    """Return a frame's labels, or None if it is unlabelled. Their frame ids must be equal.

    Model labels, which are often in the vehicle's frame, are first converted with `transforms`.
    """
    if not (ground_truth := labels.get(header.stamp_ns)):
        return None
    label_frame = ground_truth.header.frame_id
    transform = transforms and transforms.lookup_transform(label_frame, header.frame_id)
    if transform and ground_truth.selection == MODEL_LABELLED:
        centres, sizes, yaw = np.split(ground_truth.boxes, [3, 6], axis=1)
        x, y = (np.hstack([np.cos(yaw), np.sin(yaw)]) @ transform.rotation[:2, :2].T).T
        boxes = np.column_stack([transform.apply(centres), sizes, np.arctan2(y, x)])
        return replace(ground_truth, header=header, boxes=boxes)
    if header.frame_id.lstrip("/") != label_frame.lstrip("/"):
        raise InputError(
            f"the labels are in the frame {label_frame!r} ({len(labels)} messages), "
            f"and the sensor's data is in {header.frame_id!r}"
        )
    return ground_truth


def read_labelled_clouds(
    recording: Recording, labels: LabelsByStamp, selection: Selection, base_frame: str
) -> Iterator[LabelledCloud]:
    """Yield the selected scans that have labels. Log and skip malformed or empty ones."""

    def decode_scan(data: bytes, transforms: StaticTransforms) -> tuple[Cloud, StaticTransforms]:
        if not len((cloud := decode_cloud(data)).points):
            raise InputError("the cloud is empty")
        return cloud, transforms

    stamps, topic = [], selection.find_lidar_topic(recording)
    scans = process_topic(recording, selection, topic, decode_scan)
    scans = skip_repeated_stamps(recording, scans, lambda s: s[0].header.stamp_ns, is_labelled=True)
    for cloud, transforms in scans:
        stamps.append(cloud.header.stamp_ns)
        if ground_truth := find_frame_labels(cloud.header, labels, transforms):
            extrinsics = transforms.lookup_transform(cloud.header.frame_id, base_frame)
            yield LabelledCloud(cloud, extrinsics, ground_truth)
    if labels.keys().isdisjoint(stamps):
        raise create_clock_mismatch_error(recording, stamps, labels)
