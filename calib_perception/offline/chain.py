"""Bind stages or recorded objects to a recording's topics, and feed the monitor's criteria."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from calib_perception.bags.recording import Recording, Topic
from calib_perception.detections import Detections
from calib_perception.errors import InputError
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import decode_objects
from calib_perception.monitor.monitor import FrameAssessment, FrameAssessor
from calib_perception.offline.inputs import (
    MESSAGE_TYPES,
    Selection,
    SensorTopics,
    find_sensors,
    is_derived_image,
    list_topics,
)
from calib_perception.offline.runner import FrameHandler, OfflineRunner, process_topic
from calib_perception.settings.groups import (
    NO_CALIBRATION,
    CameraSettings,
    DetectorSettings,
    Settings,
)
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.settings.sensors import (
    CALIBRATED,
    CAMERA,
    INPUT_TOPICS,
    LIDAR,
    Sensor,
    add_calibrator_topics,
    expand_recorder_topics,
    get_camera_info_topic,
    resolve_sensors,
)
from calib_perception.stages.calibrator import CalibratorStage
from calib_perception.stages.stage import Stage

if TYPE_CHECKING:
    from calib_perception.stages.detectors import DetectorStage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageBinding:
    """A stage on one topic of a recording, in place of a node."""

    stage: Stage
    topic: Topic
    sensor: str  # the namespace of its outputs
    node_name: str

    def get_output_topics(self) -> dict[str, Topic]:
        """Return the topics that the node would publish, by output name."""
        types = self.stage.get_output_types(self.topic.type)
        return {name: Topic(f"/{self.sensor}/{name}", types[name]) for name in types}

    def encode_outputs(self, data: bytes, transforms: StaticTransforms) -> dict[str, bytes]:
        """Process a frame, and return the messages that the node would publish, by output name."""
        encoders = self.stage.process(data, self.topic.type, transforms).encoders
        return {name: encoders[name]() for name in self.stage.get_output_types(self.topic.type)}

    def receive_objects(self, data: bytes, transforms: StaticTransforms) -> Detections:
        """Process a frame, and return its objects with the rounding of their message."""
        result = self.stage.process(data, self.topic.type, transforms)
        return decode_objects(result.encoders["objects"]())


@dataclass(frozen=True)
class StageChain:
    """The stages for one recording, and what the monitor and the recorder need beside them."""

    bindings: Sequence[StageBinding]
    camera_info_topics: Collection[str]
    recorder: RecorderSettings


class StageCache:
    """Loads each detector once, for any number of recordings."""

    def __init__(self) -> None:
        self._stages: dict[DetectorSettings | CameraSettings, DetectorStage] = {}

    def open_stage(self, settings: DetectorSettings | CameraSettings) -> "DetectorStage":
        """Return the stage for `settings`, with no history."""
        # Importing the inference runtime is slow, and recorded detections do not need it.
        from calib_perception.stages.detectors import open_detector_stage

        if settings not in self._stages:
            self._stages[settings] = open_detector_stage(settings)
        self._stages[settings].reset()
        return self._stages[settings]


def build_chain(
    recording: Recording, selection: Selection, settings: Settings, cache: StageCache
) -> StageChain:
    """Bind the calibrator if `selection` names another detector's topic, else our detectors."""
    if not selection.detections_topic:
        sensors = find_sensors(recording, settings, selection)
        return build_detector_chain(recording, sensors, settings.recorder, cache)
    stage, topic = CalibratorStage(settings.calibrator), selection.find_detections_topic(recording)
    stage.require_input(topic.name, topic.type)
    log.info("%s", stage.format_description())
    # The other detector's inputs are unknown, so its clips hold every sensor.
    sensor_topics = list_topics(recording, cdr.POINT_CLOUD)
    if settings.recorder.cameras:
        camera_topics = list_topics(recording, *MESSAGE_TYPES[CAMERA], cdr.CAMERA_INFO)
        sensor_topics += (t for t in camera_topics if not is_derived_image(t.name))
    recorded = *settings.recorder.topics, *(t.name for t in sensor_topics)
    recorder = add_calibrator_topics(replace(settings.recorder, topics=recorded), topic.name)
    binding = StageBinding(stage, topic, CALIBRATED, "calibrator")
    return StageChain([binding], list_camera_info_topics(recording), recorder)


def build_detector_chain(
    recording: Recording, sensors: SensorTopics, recorder: RecorderSettings, cache: StageCache
) -> StageChain:
    """Bind a detector to the topic of each sensor in `sensors`."""
    bindings = []
    for sensor, topic in sensors.items():
        stage = cache.open_stage(sensor.detector)
        log.info("%s: %s", sensor.name, stage.format_description())
        bindings.append(StageBinding(stage, topic, sensor.name, f"{sensor.name}_detector"))
    cameras = (sensor for sensor in sensors if sensor.type == CAMERA)
    info_topics = {
        topics.to_absolute_name(get_camera_info_topic(camera.topic)) for camera in cameras
    }
    info_topics.intersection_update(list_camera_info_topics(recording))
    return StageChain(bindings, info_topics, expand_recorder_topics(recorder, list(sensors)))


def list_camera_info_topics(recording: Recording) -> list[str]:
    """Return the names of the recording's CameraInfo topics."""
    return [topic.name for topic in list_topics(recording, cdr.CAMERA_INFO)]


def create_object_handlers(object_topics: Iterable[Topic]) -> list[FrameHandler[Detections]]:
    """Return a handler that decodes each recorded `SENSOR/objects` topic, which may be empty."""
    sensors = {topic.name.strip("/").removesuffix("/objects"): topic for topic in object_topics}
    return [
        FrameHandler(topic, lambda data, _: decode_objects(data), sensor, is_required=False)
        for sensor, topic in sensors.items()
    ]


def assess_frames(
    runner: OfflineRunner[Detections], settings: MonitorSettings
) -> Iterator[FrameAssessment]:
    """Run the monitor's criteria, without its budget, on each of the runner's sensors."""
    assessor = FrameAssessor(replace(settings, sensors=tuple(runner.statistics)), runner.rig)
    for step in runner.run():
        for sensor, detections in step.results.items():
            yield from assessor.observe_frame(detections, step.message.time_ns, sensor)
    yield from assessor.flush_frames()


def find_recorded_topic(recording: Recording, selection: Selection) -> Topic | None:
    """Return the topic of `--detections`, or else the selected sensor's recorded objects."""
    if selection.detections_topic:
        return selection.find_detections_topic(recording)
    recorded = {topic.name: topic for topic in list_topics(recording, cdr.OBJECTS)}
    if selection.use_camera or topics.OBJECTS in recorded:
        recorded.pop(topics.OBJECTS if selection.use_camera else topics.CAMERA_OBJECTS, None)
    if len(recorded) > 1:
        names = ", ".join(recorded)
        raise InputError(f"{recording.name} has objects on {names}. Choose with --detections")
    return next(iter(recorded.values()), None)


def find_sensor_to_rerun(recording: Recording, topic: Topic, settings: Settings) -> Sensor | None:
    """Return the sensor whose named model must run instead of reading the objects on `topic`.

    Raises InputError if the recording has no data to run it on, unless that model made the objects.
    """
    sensors = {f"/{s.name}/objects": s for s in resolve_sensors(settings, INPUT_TOPICS)}
    sensor_type = CAMERA if topic.name == topics.CAMERA_OBJECTS else LIDAR
    default_input = {sensor_type: INPUT_TOPICS[sensor_type]}
    default_sensor = resolve_sensors(replace(settings, sensors=()), default_input)[0]
    sensor = sensors.get(topic.name, default_sensor)
    detector, model = sensor.detector, sensor.detector.model
    if isinstance(detector, CameraSettings) and detector.network != CameraSettings.network:
        model = model or detector.network
    if not model:
        return None
    inputs = list_topics(recording, *MESSAGE_TYPES[sensor.type])
    if any(sensor.type == LIDAR or not (t.latched or is_derived_image(t.name)) for t in inputs):
        log.info("%s: running %s in place of the recorded %s", recording.name, model, topic.name)
        return sensor
    stage = StageCache().open_stage(replace(detector, runtime="cpu", calibration=NO_CALIBRATION))
    frames = process_topic(recording, Selection(), topic, lambda data, _: decode_objects(data))
    if other_id := next((f.model_id for f in frames if f.model_id != stage.model_id), None):
        raise InputError(
            f"{recording.name} has no {sensor.type} data to run the model {model} on, and its "
            f"{topic.name} is from the model {other_id}. Pass the original input, or name no model"
        )
    return None
