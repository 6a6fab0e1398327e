"""The lidar and camera stages: decoding, the pipeline, input checks and encoding."""

import logging
from collections.abc import Set
from dataclasses import replace

from calib_perception.calibration.maps import CalibrationMap
from calib_perception.detections import ColumnsT
from calib_perception.errors import InputProblem
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.messages import topics
from calib_perception.messages.autoware import encode_autoware
from calib_perception.messages.objects import encode_objects
from calib_perception.messages.sensor_data import (
    decode_cloud,
    decode_image,
    encode_image,
    encode_masks,
)
from calib_perception.messages.vision import encode_detections
from calib_perception.messages.visualization import annotate_image, encode_markers
from calib_perception.pipeline import CameraPipeline, LidarPipeline, Pipeline
from calib_perception.settings.groups import CameraSettings, DetectorSettings
from calib_perception.stages.stage import Stage, StageResult

log = logging.getLogger(__name__)

_MIN_BRIGHTNESS = 0.01


class DetectorStage(Stage):
    """A stage that runs one of our detectors. `objects` and `masks` ignore the thresholds."""

    settings: DetectorSettings | CameraSettings

    def __init__(self, pipeline: Pipeline, settings: DetectorSettings | CameraSettings) -> None:
        super().__init__()
        self.pipeline, self.settings, self.model_id = pipeline, settings, pipeline.model_id

    @property
    def calibration_map(self) -> CalibrationMap | None:
        return self.pipeline.calibration_map

    def get_output_types(self, input_type: str) -> dict[str, str]:
        return topics.get_output_types(self.settings)

    def describe(self) -> dict[str, str]:
        return {"runtime": self.pipeline.detector.description} | super().describe()

    def update_settings(self, settings: DetectorSettings | CameraSettings, names: Set[str]) -> None:
        """Use `settings`, of which `names` were set. An InputError changes nothing."""
        settings.require_classes(self.pipeline.classes)
        if names & {"calibration", "interval_level"}:
            self.pipeline.load_calibration(settings)
        self.settings = settings

    def _apply_thresholds(self, detections: ColumnsT) -> ColumnsT:
        return detections.filter_by_score(self.settings.get_thresholds(detections.classes.tolist()))


class LidarStage(DetectorStage):
    """Processes sensor_msgs/PointCloud2."""

    pipeline: LidarPipeline

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__(LidarPipeline(settings), settings)
        self._base_frame, self._has_logged_layout = settings.base_frame, False

    def process(self, data: bytes, type_name: str, transforms: StaticTransforms) -> StageResult:
        cloud = decode_cloud(data)
        if len(cloud.points) and not self._has_logged_layout:
            self._has_logged_layout = True
            log.info("the cloud is in the frame %s, with %s", cloud.header.frame_id, cloud.layout)
        extrinsics = transforms.lookup_transform(cloud.header.frame_id, self._base_frame)
        scan = self.pipeline.process_scan(cloud, extrinsics)
        detections, blindness = scan.detections, scan.check.check_blindness()
        quality_problem = None if blindness else scan.check.check_quality()
        problems, diagnostics = self._input_monitor.check_frame(
            detections, self.calibration_map, blindness, quality_problem
        )
        confident = self._apply_thresholds(detections)
        encoders = {
            "objects": lambda: encode_objects(detections),
            "detections": lambda: encode_detections(confident),
            "markers": lambda: encode_markers(confident),
            "detected_objects": lambda: encode_autoware(confident),
        }
        diagnostics |= scan.check.get_diagnostics(self._base_frame)
        return StageResult(detections, encoders, problems, diagnostics)


class CameraStage(DetectorStage):
    """Processes sensor_msgs/Image and CompressedImage."""

    pipeline: CameraPipeline

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__(CameraPipeline(settings), settings)

    def process(self, data: bytes, type_name: str, transforms: StaticTransforms) -> StageResult:
        picture = decode_image(data, type_name)
        detections = self.pipeline.process(picture)
        is_black = (detections.sensor_statistics.brightness or 0) < _MIN_BRIGHTNESS
        blindness = InputProblem("blind", "the image is black") if is_black else None
        problems, diagnostics = self._input_monitor.check_frame(
            detections, self.calibration_map, blindness
        )
        confident = self._apply_thresholds(detections)
        encoders = {
            "objects": lambda: encode_objects(detections),
            "masks": lambda: encode_masks(detections),
            "detections": lambda: encode_detections(confident),
            "annotated": lambda: encode_image(
                picture.header, annotate_image(picture.image, confident)
            ),
        }
        # Masks are large, and only their encoders need them.
        return StageResult(replace(detections, masks=None), encoders, problems, diagnostics)


def open_detector_stage(settings: DetectorSettings | CameraSettings) -> DetectorStage:
    """Load the lidar or camera stage, by the type of `settings`."""
    return CameraStage(settings) if isinstance(settings, CameraSettings) else LidarStage(settings)
