"""Reading recordings into frames of detections, each paired with its ground truth."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from calib_perception.bags.recording import Recording, Topic, find_topics_by_type
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.detections import Detections
from calib_perception.errors import InputError
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.ground_truth import DRAFT, GroundTruth, check_drafts
from calib_perception.messages import cdr, topics
from calib_perception.messages.autoware import decode_box_array
from calib_perception.messages.common import decode_stamp_ns
from calib_perception.messages.objects import decode_objects
from calib_perception.metrics.labelled import LabelledFrame
from calib_perception.offline.chain import StageCache, find_recorded_topic, find_sensor_to_rerun
from calib_perception.offline.inputs import Selection, find_sensors, list_label_topics
from calib_perception.offline.labels import (
    create_clock_mismatch_error,
    find_frame_labels,
    read_required_labels,
    skip_repeated_stamps,
)
from calib_perception.offline.runner import process_topic
from calib_perception.settings.groups import (
    NO_CALIBRATION,
    CameraSettings,
    DetectorSettings,
    Settings,
)
from calib_perception.settings.sensors import CAMERA, LIDAR, Sensor, get_sensor_type
from calib_perception.utils.class_names import ClassNameMap

log = logging.getLogger(__name__)

MAX_DETECTIONS = 4_000_000
"""All are held in memory, at about 3 kB each."""


@dataclass(frozen=True, eq=False)
class RecordingFrames:
    """The frames of one recording, as a worker process returns them."""

    frames: list[LabelledFrame]
    topic: Topic
    sensor_type: str
    detector: DetectorSettings | CameraSettings | None
    """The settings of our detector, if it was run."""
    unpaired_count: int = 0
    """The number of labelled frames for which `topic` has no usable message."""


@dataclass(frozen=True, eq=False)
class FrameSource:
    """A recording, the topic that was read, and the frames that it contributes."""

    recording: Recording
    topic: Topic
    frames: list[LabelledFrame]


@dataclass(frozen=True, eq=False)
class FrameCollection:
    """The frames of all recordings. `detector` is that of the first on which ours was run."""

    frames: list[LabelledFrame]
    sources: list[FrameSource]
    detector: DetectorSettings | CameraSettings | None
    unpaired_count: int

    @classmethod
    def from_parts(cls, parts: Sequence[tuple[Recording, RecordingFrames]]) -> "FrameCollection":
        """Concatenate the frames of each recording, excluding unedited drafts."""
        check_drafts([labels for _, result in parts for _, labels in result.frames])
        sources, detector, unpaired_count = [], None, 0
        for recording, result in parts:
            if frames := [frame for frame in result.frames if frame[1].selection != DRAFT]:
                sources.append(FrameSource(recording, result.topic, frames))
                detector = detector or result.detector
                unpaired_count += result.unpaired_count
        frames = [frame for source in sources for frame in source.frames]
        _check_detection_count(sum(len(detections) for detections, _ in frames))
        return cls(frames, sources, detector, unpaired_count)


@dataclass(frozen=True, eq=False)
class FrameReader:
    """Reads another detector's topic or recorded objects, or else runs our detector raw."""

    selection: Selection = Selection()
    settings: Settings = field(default_factory=Settings)
    class_name_map: ClassNameMap = field(default_factory=ClassNameMap)
    model_id: str | None = None
    """The id of another detector; by default, its topic name."""
    reads_labels: bool = True
    """If False, every frame is paired with an empty ground truth."""
    reruns_model: bool = True
    """Whether a model that `settings` names is run even if there are recorded objects."""
    _stages: StageCache = field(default_factory=StageCache, init=False, repr=False)

    def read_recordings(self, recordings: Sequence[Recording]) -> FrameCollection:
        """Read all `recordings` in this process."""
        return FrameCollection.from_parts([(r, self.read_recording(r)) for r in recordings])

    def read_recording(self, recording: Recording) -> RecordingFrames:
        """Read one recording. This can run in a worker process."""
        detector, labels, stamps = None, None, []
        topic, selection = self._select_topic(recording)
        if topic:
            decode = partial(self.decode_detections, topic)
            results = process_topic(recording, selection, topic, decode)
            outputs = self._list_unique(recording, results)
            # An empty objects message does not say whether it is 3D.
            typed = (output for output in outputs if len(output) or topic.type != cdr.OBJECTS)
            has_3d_labels = topics.LIDAR_LABELS in list_label_topics(recording)
            is_3d = next((output.is_3d for output in typed), has_3d_labels)
            if self.reads_labels:
                sensor_name = topic.name.split("/")[-2]
                labels = read_required_labels(recording, is_3d, self.class_name_map, sensor_name)
            stamps = [output.header.stamp_ns for output in outputs]
        else:
            sensor, topic = self.select_sensor(recording, selection)
            is_3d, detector = sensor.type == LIDAR, sensor.detector
            if self.reads_labels:
                labels = read_required_labels(recording, is_3d, self.class_name_map, sensor.name)
            stage = self._stages.open_stage(replace(detector, calibration=NO_CALIBRATION))

            def detect_objects(payload: bytes, transforms: StaticTransforms) -> Detections | None:
                stamp = decode_stamp_ns(payload, topic.type)
                is_needed = labels is None or stamp in labels
                result = stage.process(payload, topic.type, transforms) if is_needed else None
                stamps.append(stamp)
                return result.detections if result else None

            results = process_topic(recording, self.selection, topic, detect_objects)
            outputs = self._list_unique(recording, results)
        if labels is None:
            empty = GroundTruth.plain([], [], str(Path(recording.name)))
            frames = [(output, replace(empty, header=output.header)) for output in outputs]
            return RecordingFrames(frames, topic, get_sensor_type(is_3d), detector)
        if not (frames := pair_with_labels(outputs, labels)):
            raise create_clock_mismatch_error(recording, stamps, labels)
        first, last = min(stamps), max(stamps)
        unpaired = [stamp for stamp in labels.keys() - stamps if first <= stamp <= last]
        if unpaired_count := len(unpaired) if self.selection.stride == 1 else 0:
            log.warning(
                "%s: %d of %d labelled frames have no usable message on %s, and are left out",
                *(recording.name, unpaired_count, unpaired_count + len(frames), topic.name),
            )
        return RecordingFrames(frames, topic, get_sensor_type(is_3d), detector, unpaired_count)

    def load_detector_map(
        self, settings: DetectorSettings | CameraSettings
    ) -> CalibrationMap | None:
        """Load the calibration map that `settings` names, by default that of its model."""
        stage = self._stages.open_stage(replace(settings, calibration=NO_CALIBRATION))
        return stage.pipeline.resolve_calibration(settings.calibration)

    def decode_detections(self, topic: Topic, payload: bytes, _: StaticTransforms) -> Detections:
        """Decode a message of recorded objects, or of another detector."""
        if topic.type == cdr.OBJECTS:
            return decode_objects(payload)
        model_id = self.model_id or topic.name
        return decode_box_array(payload, topic.type).to_detections(model_id, self.class_name_map)

    def select_sensor(
        self, recording: Recording, selection: Selection | None = None
    ) -> tuple[Sensor, Topic]:
        """Select the lidar, unless the camera is requested or alone has data and labels."""
        selection, labelled = selection or self.selection, list_label_topics(recording)
        is_camera_only = topics.CAMERA_LABELS in labelled and topics.LIDAR_LABELS not in labelled
        has_clouds = bool(find_topics_by_type(recording, cdr.POINT_CLOUD))
        if selection.use_camera is None and has_clouds and not is_camera_only:
            selection = replace(selection, use_camera=False)
        sensor_topics = find_sensors(recording, self.settings, selection)
        is_camera = selection.use_camera or any(sensor.type == CAMERA for sensor in sensor_topics)
        sensor_type, option = (CAMERA, "--image") if is_camera else (LIDAR, "--lidar")
        sensors = [sensor for sensor in sensor_topics if sensor.type == sensor_type]
        if len(sensors) != 1:
            problem = f"has {len(sensors)} of the named sensors of the type {sensor_type}"
            raise InputError(f"{recording.name} {problem}. Choose one with {option}")
        return sensors[0], sensor_topics[sensors[0]]

    def _select_topic(self, recording: Recording) -> tuple[Topic | None, Selection]:
        """Return the recorded topic to read, or None with the selection to run the detector on."""
        topic = find_recorded_topic(recording, self.selection)
        if not topic or self.selection.detections_topic:
            return topic, self.selection
        if self.reruns_model and (sensor := find_sensor_to_rerun(recording, topic, self.settings)):
            return None, replace(self.selection, use_camera=sensor.type == CAMERA)
        log.info("%s has recorded objects, so the detector is not run", recording.name)
        return topic, self.selection

    def _list_unique(self, recording: Recording, outputs: Iterable[Detections]) -> list[Detections]:
        frames, detection_count = [], 0
        get_stamp = attrgetter("header.stamp_ns")
        for output in skip_repeated_stamps(recording, outputs, get_stamp, self.reads_labels):
            _check_detection_count(detection_count := detection_count + len(output))
            frames.append(output)
        return frames


def _check_detection_count(count: int) -> None:
    if count > MAX_DETECTIONS:
        raise InputError(f"over {MAX_DETECTIONS:,} detections; thin them with --every")


def pair_with_labels(
    outputs: Iterable[Detections], labels: dict[int, GroundTruth]
) -> list[LabelledFrame]:
    """Pair each frame with its entry of `labels`, by stamp. Unlabelled frames are omitted."""
    return [
        (output, entry) for output in outputs if (entry := find_frame_labels(output.header, labels))
    ]
