"""Open a command's input, and select its topics, sensors and frames."""

import logging
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Recording, Topic, find_topics_by_type
from calib_perception.bags.storage.listing import is_rosbag2_directory
from calib_perception.bags.writer import create_bag
from calib_perception.datasets.layouts import open_dataset
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.sensor_data import get_cloud_remedy
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import (
    CAMERA,
    COMPRESSED_SUFFIX,
    LIDAR,
    Sensor,
    resolve_sensors,
)


def open_input(path: Path) -> Recording:
    """Open a bag, the output of `replay`, or a data set in a layout that `convert` reads."""
    bag_path = next(filter(is_rosbag2_directory, (path, path / "bag")), None)
    return Bag(bag_path) if bag_path else open_dataset(path) or Bag(path)


def list_topics(recording: Recording, *type_names: str) -> list[Topic]:
    """Return the non-empty topics of the given message types, in the order of the types."""
    return [topic for name in type_names for topic in find_topics_by_type(recording, name)]


def list_detection_topics(recording: Recording) -> list[Topic]:
    """Return the topics that hold a detector's output, which excludes labels."""
    type_names = cdr.DETECTIONS, cdr.DETECTIONS_2D, cdr.OBJECTS, cdr.AUTOWARE
    return [
        t for t in list_topics(recording, *type_names) if not t.name.startswith(topics.LABEL_PREFIX)
    ]


def list_label_topics(recording: Recording) -> set[str]:
    """Return the names of the topics that hold labels or their metadata."""
    return {t.name for t in recording.message_counts if t.name.startswith(topics.LABEL_PREFIX)}


def create_missing_topic_error(recording: Recording, missing: str, *remedies: str) -> InputError:
    """Return the error that `recording` has no `missing`, with a list of its topics."""
    counts = recording.message_counts.items()
    listing = ", ".join(f"{t.name} ({t.type}, {count} messages)" for t, count in counts)
    sentences = f"{recording.name} has no {missing}", f"It holds {listing or 'nothing'}", *remedies
    return InputError(". ".join(sentences))


@dataclass(frozen=True)
class Selection:
    """The part of a recording to use. A sensor topic that is None is found by message type."""

    lidar_topic: str | None = None
    start_s: float = 0.0  # after the first frame
    end_s: float = math.inf
    stride: int = 1
    detections_topic: str | None = None  # of another detector, which replaces ours
    image_topic: str | None = None
    use_camera: bool | None = None  # None uses a camera if there is one

    def find_detections_topic(self, recording: Recording) -> Topic:
        """Return the other detector's topic, or raise InputError."""
        for topic in list_detection_topics(recording):
            if self.detections_topic and topic.name == topics.to_absolute_name(
                self.detections_topic
            ):
                return topic
        missing = f"vision_msgs or Autoware detections on {self.detections_topic}"
        raise create_missing_topic_error(recording, missing)

    def find_lidar_topic(self, recording: Recording) -> Topic:
        """Return the named cloud topic, or else the default or only one. Raise if there is none."""
        clouds = find_topics_by_type(recording, cdr.POINT_CLOUD)
        name = topics.to_absolute_name(self.lidar_topic or topics.POINTS)
        named = [topic for topic in clouds if topic.name == name]
        candidates = named if named or self.lidar_topic else clouds
        if len(candidates) > 1:
            names = ", ".join(topic.name for topic in candidates)
            raise InputError(f"{recording.name} has several clouds: {names}. Choose with --lidar")
        if candidates:
            return candidates[0]
        remedies = {get_cloud_remedy(topic.type) for topic in recording.message_counts}
        if list_detection_topics(recording):
            remedies.add("Choose a detector with --detections")
        missing = (
            f"{cdr.POINT_CLOUD} on {self.lidar_topic}" if self.lidar_topic else cdr.POINT_CLOUD
        )
        raise create_missing_topic_error(recording, missing, *sorted(filter(None, remedies)))

    def read_messages(
        self,
        recording: Recording,
        frame_topics: Collection[Topic],
        other_topics: Collection[str] = (),
        progress_delay_s: float = 2,
    ) -> Iterator[Message]:
        """Yield the selected frames, and the other messages in the window or latched before it."""
        counts, first_ns = {topic.name: 0 for topic in frame_topics}, None
        total = sum(count for t, count in recording.message_counts.items() if t.name in counts)
        title = Path(recording.name).name
        with tqdm(None, title, total, unit="frame", delay=progress_delay_s, mininterval=2) as bar:
            for message in recording.read_messages({*counts, *other_topics}):
                bar.update(is_frame := message.topic.name in counts)
                if is_frame and first_ns is None:
                    first_ns = message.time_ns
                elapsed_s = 0.0 if first_ns is None else max(message.time_ns - first_ns, 0) / 1e9
                if elapsed_s > self.end_s:
                    break
                if is_frame and elapsed_s >= self.start_s:
                    if counts[message.topic.name] % self.stride == 0:
                        yield message
                    counts[message.topic.name] += 1
                elif not is_frame and (elapsed_s >= self.start_s or message.topic.latched):
                    yield message
        if not any(counts.values()):
            window = f"from {self.start_s:g} to {self.end_s:g} s"
            raise InputError(f"{recording.name} has no frame {window}")


def save_recording(recording: Recording, path: Path) -> None:
    """Write `recording` as a bag at `path`."""
    if not (all_topics := list(recording.message_counts)):
        raise InputError(f"{recording.name} has no frame")
    progress_topic = next((t for t in all_topics if not t.is_persistent), all_topics[0])
    names = {topic.name for topic in all_topics}
    with create_bag(path) as write_message:
        for message in Selection().read_messages(recording, [progress_topic], names):
            write_message(message)


log = logging.getLogger(__name__)

MESSAGE_TYPES = {LIDAR: (cdr.POINT_CLOUD,), CAMERA: (cdr.IMAGE, cdr.COMPRESSED_IMAGE)}
_DERIVED_IMAGE = "depth|/annotated$|(range|signal|reflec|nearir|intensity|noise|ambient)_image$"

SensorTopics = dict[Sensor, Topic]


def find_sensors(recording: Recording, settings: Settings, selection: Selection) -> SensorTopics:
    """Return the topics of the sensors that `settings` names, or else of one lidar and camera."""
    if settings.sensors:
        return _find_named_sensors(recording, settings, selection)
    camera = None if selection.use_camera is False else _find_camera_topic(recording, selection)
    by_type = {CAMERA: camera} if camera else {}
    if selection.lidar_topic or not camera or list_topics(recording, cdr.POINT_CLOUD):
        by_type = {LIDAR: selection.find_lidar_topic(recording)} | by_type
    names = {sensor_type: topic.name for sensor_type, topic in by_type.items()}
    return {sensor: by_type[sensor.type] for sensor in resolve_sensors(settings, names)}


def is_derived_image(topic_name: str) -> bool:
    """Return whether a topic has depth, annotated or lidar-rendered images, and not a camera's."""
    return bool(re.search(_DERIVED_IMAGE, topic_name.removesuffix(COMPRESSED_SUFFIX).lower()))


def _find_named_sensors(
    recording: Recording, settings: Settings, selection: Selection
) -> SensorTopics:
    sensor_topics, missing = {}, []
    for sensor in resolve_sensors(settings, {}):
        name = topics.to_absolute_name(sensor.topic)
        requested = selection.lidar_topic if sensor.type == LIDAR else selection.image_topic
        is_selected = not requested or topics.to_absolute_name(requested) in (
            name,
            f"/{sensor.name}",
        )
        if is_selected and (sensor.type == LIDAR or selection.use_camera is not False):
            available = {t.name: t for t in list_topics(recording, *MESSAGE_TYPES[sensor.type])}
            if topic := available.get(name) or available.get(name + COMPRESSED_SUFFIX):
                sensor_topics[replace(sensor, topic=topic.name)] = topic
            else:
                missing.append(f"{sensor.type} on {name}")
    if not sensor_topics:
        description = " and no ".join(missing) or "sensor that is both named and selected"
        raise create_missing_topic_error(recording, description)
    for description in missing:
        log.warning("%s has no %s", recording.name, description)
    return sensor_topics


def _find_camera_topic(recording: Recording, selection: Selection) -> Topic | None:
    """A camera's raw and compressed topics count as one, and the raw one is preferred."""
    images = list_topics(recording, *MESSAGE_TYPES[CAMERA])
    cameras: dict[str, Topic] = {}
    for topic in images:
        if not is_derived_image(topic.name):
            cameras.setdefault(topic.name.removesuffix(COMPRESSED_SUFFIX), topic)
    name = topics.to_absolute_name(selection.image_topic or topics.IMAGE)
    if named := next((topic for topic in images if topic.name == name), cameras.get(name)):
        return named
    if selection.image_topic or (selection.use_camera and not cameras):
        missing = f"images on {selection.image_topic}" if selection.image_topic else "images"
        raise create_missing_topic_error(recording, missing)
    if len(cameras) > 1:
        raise InputError(
            f"{recording.name} has several cameras: {', '.join(t.name for t in cameras.values())}. "
            "Choose with --image, name them as sensors in --params-file, or pass --no-camera"
        )
    return next(iter(cameras.values()), None)
