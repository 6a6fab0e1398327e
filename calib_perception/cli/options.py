"""Convert the options that several commands share to settings, selections and readers."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace

from calib_perception.bags.recording import Recording
from calib_perception.calibration.map_file import load_map
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.detections import BOX_3D_FIELDS
from calib_perception.errors import InputError
from calib_perception.evaluation.frames import FrameCollection, FrameReader
from calib_perception.messages import cdr, topics
from calib_perception.metrics.matching import MatchRule
from calib_perception.offline.inputs import Selection, list_detection_topics
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import (
    NO_CALIBRATION,
    CalibratorSettings,
    NetworkSettings,
    Settings,
)
from calib_perception.settings.parameter_files import apply_assignment, apply_parameter_file
from calib_perception.settings.sensors import CAMERA, LIDAR, get_sensor_type
from calib_perception.stages.calibrator import CalibratorStage
from calib_perception.utils.class_names import ClassNameMap


def load_settings(arguments: Namespace) -> Settings:
    """Apply --params-file, -p and --calibration, in that order, to the default settings."""
    settings = Settings()
    if arguments.params_file:
        settings = apply_parameter_file(settings, arguments.params_file, arguments.namespace)
    for assignment in arguments.assignments:
        settings = apply_assignment(settings, assignment)
    if arguments.detections and (sensor_types := list_named_models(arguments)):
        raise InputError(
            f"--detections reads a recorded topic, so {sensor_types[0]}_detector.model would not "
            "be run. Give one or the other"
        )
    if not (path := arguments.calibration):
        return settings
    if arguments.detections:
        return replace_settings(settings, {"calibrator.calibration": path})
    sensor_types = [LIDAR, CAMERA] if path == NO_CALIBRATION else [_read_map_sensor_type(path)]
    sensors = tuple(
        replace(sensor, overrides=(*sensor.overrides, ("calibration", path)))
        if sensor.type in sensor_types
        else sensor
        for sensor in settings.sensors
    )
    values = {f"{sensor_type}_detector.calibration": path for sensor_type in sensor_types}
    return replace_settings(replace(settings, sensors=sensors), values)


def list_named_models(arguments: Namespace) -> list[str]:
    """Return the sensor types for which `-p` names a model."""
    values = dict(assignment.partition(":=")[::2] for assignment in arguments.assignments)
    return [name for name in (LIDAR, CAMERA) if values.get(f"{name}_detector.model")]


def is_path_setting(value: object) -> bool:
    """Return whether a `model` or `calibration` value is a path, not the default or "none"."""
    return value not in (None, "", NO_CALIBRATION)


def _read_map_sensor_type(path: str) -> str:
    return get_sensor_type(load_map(path).provenance.targets == BOX_3D_FIELDS)


def build_selection(arguments: Namespace) -> Selection:
    """Return the topics and frames to read. --image or a camera's map implies --camera."""
    start, end, every = window = arguments.start, arguments.end, arguments.every
    if every < 1:
        raise InputError(f"--every must be 1 or more, not {every}")
    if not 0 <= start <= end:
        raise InputError(f"--start {start:g} must be in [0, --end], and --end is {end:g}")
    path, camera = arguments.calibration, arguments.camera
    has_detector_map = is_path_setting(path) and not arguments.detections
    if arguments.image or (has_detector_map and _read_map_sensor_type(path) == CAMERA):
        if camera is False:
            raise InputError("--no-camera conflicts with --image and a camera's calibration map")
        camera = True
    return Selection(arguments.lidar, *window, arguments.detections, arguments.image, camera)


def build_match_rule(arguments: Namespace, default: MatchRule = MatchRule()) -> MatchRule:
    """Return the rule of --iou or --distance, or `default`."""
    if arguments.iou is not None:
        return MatchRule("iou", arguments.iou)
    return default if arguments.distance is None else MatchRule("distance", arguments.distance)


def get_active_map(
    arguments: Namespace,
    settings: Settings,
    reader: FrameReader,
    collection: FrameCollection,
    is_3d: bool,
) -> tuple[CalibrationMap | None, CalibratorSettings | NetworkSettings]:
    """Return the calibration map for the frames in `collection`, and its node's settings."""
    if collection.detector:
        return reader.load_detector_map(collection.detector), collection.detector
    if arguments.detections:
        return load_optional_map(settings.calibrator.calibration), settings.calibrator
    detector = settings.lidar_detector if is_3d else settings.camera_detector
    return load_optional_map(arguments.calibration or detector.calibration), detector


def load_optional_map(setting: str) -> CalibrationMap | None:
    """Load the calibration map that a `calibration` setting names, if it names one."""
    return load_map(setting) if is_path_setting(setting) else None


def build_frame_reader(
    arguments: Namespace,
    settings: Settings,
    recordings: Iterable[Recording] = (),
    calibration_map: CalibrationMap | None = None,
    is_labelled: bool = True,
    reruns_model: bool = True,
) -> FrameReader:
    """Return a reader. With `calibration_map`, it reads --detections as the calibrator would."""
    selection, calibrator = build_selection(arguments), settings.calibrator
    class_map, model_id = ClassNameMap.parse(calibrator.class_map), calibrator.model
    if calibration_map and selection.detections_topic:
        recorded = (topic for recording in recordings for topic in list_detection_topics(recording))
        topic = next(
            (t for t in recorded if t.name == topics.to_absolute_name(selection.detections_topic)),
            None,
        )
        if topic and topic.type != cdr.OBJECTS:
            stage = CalibratorStage(calibrator, calibration_map)
            stage.require_input(topic.name, topic.type)
            class_map, model_id = stage.class_names, calibration_map.provenance.model_id
    return FrameReader(selection, settings, class_map, model_id, is_labelled, reruns_model)
