"""Topic names in the root namespace, and their message types."""

from calib_perception.messages import cdr
from calib_perception.settings.groups import CameraSettings, DetectorSettings
from calib_perception.settings.sensors import CAMERA, LIDAR, list_outputs

POINTS = "/lidar/points"
DETECTIONS = "/lidar/detections"
OBJECTS = "/lidar/objects"
MARKERS = "/lidar/markers"
CORNER_CASES = "/corner_cases"
LABEL_PREFIX = "/ground_truth/"
LIDAR_LABELS = "/ground_truth/lidar"
LIDAR_LABEL_INFO = "/ground_truth/lidar/info"
CAMERA_LABELS = "/ground_truth/camera"
IMAGE = "/camera/image"
CAMERA_OBJECTS = "/camera/objects"
COMPRESSED_IMAGE = "/camera/image/compressed"
CAMERA_INFO = "/camera/camera_info"
SETTINGS = "/perception_settings"
STATIC_TRANSFORMS = "/tf_static"
UNCALIBRATED = "/detections"
CALIBRATED = "/calibrated/detections"
"""The calibrator's input and output: 2D or 3D detection arrays, as its calibration map is."""
CALIBRATED_OBJECTS = "/calibrated/objects"
CALIBRATED_AUTOWARE = "/calibrated/detected_objects"

TYPES = {
    POINTS: cdr.POINT_CLOUD,
    DETECTIONS: cdr.DETECTIONS,
    OBJECTS: cdr.OBJECTS,
    MARKERS: cdr.MARKERS,
    "/lidar/detected_objects": cdr.AUTOWARE,
    CORNER_CASES: cdr.CORNER_CASE,
    LIDAR_LABELS: cdr.DETECTIONS,
    LIDAR_LABEL_INFO: cdr.LABEL_INFO,
    CAMERA_LABELS: cdr.DETECTIONS_2D,
    "/ground_truth/camera/info": cdr.LABEL_INFO,
    "/camera/detections": cdr.DETECTIONS_2D,
    CAMERA_OBJECTS: cdr.OBJECTS,
    "/camera/annotated": cdr.IMAGE,
    "/camera/masks": cdr.MASKS,
    COMPRESSED_IMAGE: cdr.COMPRESSED_IMAGE,
    CAMERA_INFO: cdr.CAMERA_INFO,
    SETTINGS: cdr.STRING,
    STATIC_TRANSFORMS: cdr.TRANSFORMS,
    CALIBRATED_OBJECTS: cdr.OBJECTS,
}


def get_label_topics(sensor: str) -> tuple[str, str]:
    """Return the topics of a sensor's labels and of their GroundTruthInfo."""
    return f"{LABEL_PREFIX}{sensor}", f"{LABEL_PREFIX}{sensor}/info"


def get_output_types(detector: DetectorSettings | CameraSettings) -> dict[str, str]:
    """Return the message type of each of a detector's outputs, by name."""
    sensor_type = CAMERA if isinstance(detector, CameraSettings) else LIDAR
    return {output: TYPES[f"/{sensor_type}/{output}"] for output in list_outputs(detector)}


def to_relative_name(topic: str) -> str:
    """Return the name that a node uses, so that namespaces and remapping apply."""
    return topic.removeprefix("/")


def to_absolute_name(topic: str) -> str:
    """Return the name that a recording uses."""
    return "/" + to_relative_name(topic)
