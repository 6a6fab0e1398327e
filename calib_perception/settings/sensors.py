"""A vehicle's sensors, their topics, and the nodes that process them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from calib_perception.errors import InputError
from calib_perception.settings.declaration import flatten_settings, replace_settings
from calib_perception.settings.groups import CameraSettings, DetectorSettings, NamedSensor, Settings
from calib_perception.settings.recorder import RecorderSettings

LIDAR, CAMERA, CALIBRATED = "lidar", "camera", "calibrated"
INPUT_TOPICS = {LIDAR: "lidar/points", CAMERA: "camera/image"}
_OUTPUTS = {
    LIDAR: ("detections", "objects", "markers", "detected_objects"),
    CAMERA: ("detections", "objects", "annotated", "masks"),
}
COMPRESSED_SUFFIX = "/compressed"
_CAMERA_INFO_TOPIC = "camera/camera_info"
_MAX_SENSOR_COUNT = 32


@dataclass(frozen=True)
class Sensor:
    """A sensor and its detector's settings. `name` is the prefix of its output topics."""

    name: str
    topic: str
    detector: DetectorSettings | CameraSettings

    @property
    def type(self) -> str:
        return CAMERA if isinstance(self.detector, CameraSettings) else LIDAR


@dataclass(frozen=True)
class PlannedNode:
    """A node to start. `parameters` override those of the parameter file."""

    executable: str
    name: str
    parameters: dict[str, Any] = field(default_factory=dict)
    remappings: dict[str, str] = field(default_factory=dict)


def list_outputs(detector: DetectorSettings | CameraSettings) -> list[str]:
    """List a detector's enabled output topics, without the sensor prefix."""
    if not isinstance(detector, CameraSettings):
        return [name for name in _OUTPUTS[LIDAR] if detector.autoware or name != "detected_objects"]
    is_enabled = {"annotated": detector.annotate, "masks": detector.network == "mask_rcnn"}
    return [name for name in _OUTPUTS[CAMERA] if is_enabled.get(name, True)]


def get_sensor_type(is_3d: bool) -> str:
    """Return the type of sensor that produces 3D or 2D boxes."""
    return LIDAR if is_3d else CAMERA


def parse_sensors(parameters: Mapping[str, Any]) -> tuple[NamedSensor, ...]:
    """Parse and validate parameters with names such as `sensors.front.topic`."""
    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in parameters.items():
        name, _, setting_name = key.removeprefix("sensors.").partition(".")
        entries[name][setting_name] = value
    if len(entries) > _MAX_SENSOR_COUNT:
        raise InputError(f"there are {len(entries)} sensors, and the limit is {_MAX_SENSOR_COUNT}")
    sensors = []
    for name, values in entries.items():
        type_name, topic = values.pop("type", None), values.pop("topic", None)
        if type_name not in (LIDAR, CAMERA) or not (topic and isinstance(topic, str)):
            raise InputError(f"the sensor {name} needs a topic, and the type lidar or camera")
        is_reserved = name in (*INPUT_TOPICS, CALIBRATED) and name != type_name
        if is_reserved or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
            raise InputError(f"a {type_name} cannot be named {name!r}")
        sensors.append(NamedSensor(name, type_name, topic, tuple(values.items())))
    resolve_sensors(
        Settings(sensors=tuple(sensors)), {}
    )  # validate now, so the error names the file
    return tuple(sensors)


def resolve_sensors(settings: Settings, topics: Mapping[str, str]) -> list[Sensor]:
    """Return the configured sensors or, if there are none, one per sensor type in `topics`."""
    defaults: dict[str, Any] = {LIDAR: settings.lidar_detector, CAMERA: settings.camera_detector}
    entries = settings.sensors or [NamedSensor(name, name, topic) for name, topic in topics.items()]
    return [
        Sensor(e.name, e.topic, replace_settings(defaults[e.type], dict(e.overrides)))
        for e in entries
    ]


def get_camera_info_topic(image_topic: str) -> str:
    """Return an image topic's sibling `camera_info` topic, by image_transport's convention."""
    namespace, slash, _ = image_topic.removesuffix(COMPRESSED_SUFFIX).rpartition("/")
    return f"{namespace}{slash}camera_info"


def expand_recorder_topics(
    recorder: RecorderSettings, sensors: Sequence[Sensor]
) -> RecorderSettings:
    """Expand the recorder's `lidar/` and `camera/` topics to every sensor of that type."""

    def expand_topic(topic: str) -> list[str]:
        type_name, _, output = topic.partition("/")
        matching = [sensor for sensor in sensors if sensor.type == type_name]
        if matching and topic == INPUT_TOPICS[type_name]:
            return [sensor.topic for sensor in matching]
        if matching and topic == _CAMERA_INFO_TOPIC:
            return [get_camera_info_topic(sensor.topic) for sensor in matching]
        if matching and output in _OUTPUTS[type_name]:
            return [f"{sensor.name}/{output}" for sensor in matching]
        return [topic]

    names = list(recorder.topics)
    if recorder.cameras and any(sensor.type == CAMERA for sensor in sensors):
        names += [INPUT_TOPICS[CAMERA], _CAMERA_INFO_TOPIC, "camera/objects", "camera/detections"]
    topics = dict.fromkeys(topic for name in names for topic in expand_topic(name))
    rates_hz = recorder.parse_rate_limits()
    limits = (f"{topic}={rates_hz[name]}" for name in rates_hz for topic in expand_topic(name))
    return replace(recorder, topics=tuple(topics), rate_limits=", ".join(limits))


def add_calibrator_topics(recorder: RecorderSettings, source_topic: str) -> RecorderSettings:
    """Replace the recorded detector outputs with `source_topic` and the calibrator's outputs."""
    added = source_topic, f"{CALIBRATED}/objects", f"{CALIBRATED}/detections"
    removed = {f"{prefix}/{output}" for prefix in _OUTPUTS for output in _OUTPUTS[prefix]}
    topics = [topic for topic in recorder.topics if topic not in removed]
    return replace(recorder, topics=tuple(dict.fromkeys([*topics, *added])))


def plan_nodes(settings: Settings, sensors: Sequence[Sensor]) -> list[PlannedNode]:
    """Plan one detector per sensor, followed by the monitor and the recorder."""
    nodes = []
    for sensor in sensors:
        prefix, name = sensor.type, sensor.name
        remappings = {f"{prefix}/{output}": f"{name}/{output}" for output in _OUTPUTS[prefix]}
        remappings[INPUT_TOPICS[prefix]] = sensor.topic
        if sensor.type == CAMERA:
            remappings[INPUT_TOPICS[prefix] + COMPRESSED_SUFFIX] = sensor.topic + COMPRESSED_SUFFIX
        # The file's section for its type does not match a named sensor's node name.
        parameters = flatten_settings(sensor.detector) if settings.sensors else {}
        nodes.append(PlannedNode(f"{prefix}_detector", f"{name}_detector", parameters, remappings))
    monitored = {"sensors": [sensor.name for sensor in sensors]}
    infos = {
        f"{s.name}/camera_info": get_camera_info_topic(s.topic) for s in sensors if s.type == CAMERA
    }
    nodes.append(PlannedNode("corner_case_monitor", "corner_case_monitor", monitored, infos))
    recorder = expand_recorder_topics(settings.recorder, sensors)
    recorded = {"topics": list(recorder.topics), "rate_limits": recorder.rate_limits}
    return [*nodes, PlannedNode("recorder", "recorder", recorded)]
