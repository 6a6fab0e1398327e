"""The perception algorithm: from one scan or image to calibrated detections.

The result depends only on the frame, the static transforms, the model and the calibration map.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from calib_perception.calibration.map_file import resolve_calibration_map
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.camera.detector import CameraDetector, open_camera_detector
from calib_perception.detections import SCORE_FLOOR, ColumnsT, Detections2D, Detections3D
from calib_perception.geometry.ground import estimate_ground, get_default_ground
from calib_perception.geometry.transforms import StaticTransforms, Transform
from calib_perception.lidar.detector import LidarDetector, load_lidar_model, open_lidar_detector
from calib_perception.lidar.postprocessing import is_ego_vehicle
from calib_perception.lidar.scan_check import ScanCheck, require_points_in_range
from calib_perception.sensors.image import Picture
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import CameraSettings, DetectorSettings, NetworkSettings


class Pipeline:
    """A detector and its calibration map."""

    detector: LidarDetector | CameraDetector

    def __init__(
        self,
        model_id: str,
        classes: Sequence[str],
        default_map: Path | None,
        settings: NetworkSettings,
    ) -> None:
        settings.require_classes(classes)
        self.model_id, self.classes, self._default_map = model_id, classes, default_map
        self.load_calibration(settings)

    def load_calibration(self, settings: NetworkSettings) -> None:
        """Use the calibration map and interval level of `settings`. An error changes neither."""
        self.calibration_map = self.resolve_calibration(settings.calibration)
        self._interval_level = settings.interval_level

    def resolve_calibration(self, setting: str) -> CalibrationMap | None:
        """Load the map that a `calibration` parameter names, by default that of the model."""
        return resolve_calibration_map(setting, self._default_map, self.model_id)

    def calibrate(self, detections: ColumnsT) -> ColumnsT:
        """Apply the calibration map, and drop the detections below `SCORE_FLOOR`."""
        if calibration_map := self.calibration_map:
            detections = calibration_map.apply(detections, self._interval_level)
        return detections.filter_by_score(SCORE_FLOOR)


@dataclass(frozen=True)
class ScanResult:
    """All that the pipeline computes from one scan."""

    detections: Detections3D
    raw_detections: Detections3D
    check: ScanCheck


class LidarPipeline(Pipeline):
    """Ground alignment, detection, ego filtering and calibration."""

    detector: LidarDetector

    def __init__(
        self, settings: DetectorSettings = DetectorSettings(), detector: LidarDetector | None = None
    ) -> None:
        model = detector.model if detector else load_lidar_model(settings)
        # Validate the settings before opening the runtime, whose engine can take minutes to build.
        super().__init__(model.id, model.classes, model.default_map_path, settings)
        self.detector, self.settings = detector or open_lidar_detector(model, settings), settings

    def process(
        self, cloud: Cloud, transforms: StaticTransforms = StaticTransforms()
    ) -> Detections3D:
        """Return the calibrated detections in `cloud`, in descending score."""
        extrinsics = transforms.lookup_transform(cloud.header.frame_id, self.settings.base_frame)
        return self.process_scan(cloud, extrinsics).detections

    def process_scan(self, cloud: Cloud, extrinsics: Transform | None) -> ScanResult:
        """Run every step. `extrinsics` maps the cloud's frame to the ego vehicle's, if known."""
        detector, settings = self.detector, self.settings
        encoding = detector.model.manifest.input

        # Align the points to the ground, so that the network is independent of the extrinsics.
        observed_ground = estimate_ground(cloud.points, extrinsics)
        ground = observed_ground or get_default_ground(extrinsics)
        points = ground.apply(cloud.points)
        if not observed_ground:
            require_points_in_range(points, encoding)
        reflectance = (
            cloud.compute_reflectance(settings.intensity) if encoding.has_reflectance else None
        )

        # Rasterize, run the network, and merge the candidates of each object into one box.
        candidates = detector.detect(points, reflectance)
        is_ego = is_ego_vehicle(candidates.boxes, ground.translation, settings.body)
        raw_detections = detector.build_detections(
            candidates.select(~is_ego), cloud, points, ground
        )

        # Calibrate the scores, the covariances and the boxes' bias.
        detections = self.calibrate(raw_detections)

        check = ScanCheck(points, reflectance, observed_ground, extrinsics, encoding)
        return ScanResult(detections, raw_detections, check)


class CameraPipeline(Pipeline):
    """Detection with Monte Carlo dropout, and calibration."""

    detector: CameraDetector

    def __init__(self, settings: CameraSettings = CameraSettings()) -> None:
        self.detector = detector = open_camera_detector(settings)
        super().__init__(detector.model_id, detector.classes, detector.default_map_path, settings)

    def process(self, picture: Picture) -> Detections2D:
        """Return the calibrated detections in `picture`, in descending score."""
        return self.calibrate(self.detector.detect(picture))
