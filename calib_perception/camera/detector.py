"""The interface of a camera detector, and opening the one that the settings select."""

from pathlib import Path
from typing import Protocol

from calib_perception.camera.detr_detector import DetrDetector
from calib_perception.camera.detr_model import load_detr_model
from calib_perception.detections import Detections2D
from calib_perception.sensors.image import Picture
from calib_perception.settings.groups import CameraSettings
from calib_perception.utils.resources import SHIPPED_CAMERA_CALIBRATION


class CameraDetector(Protocol):
    """A camera network with its pre- and postprocessing."""

    model_id: str
    classes: tuple[str, ...]
    default_map_path: Path | None
    description: str
    """Its runtime, device and precision."""

    def detect(self, picture: Picture) -> Detections2D:
        """Return the uncalibrated detections, in descending score."""


def open_camera_detector(settings: CameraSettings) -> CameraDetector:
    """Load the network that `settings.network` names."""
    if settings.network == "mask_rcnn":
        from calib_perception.camera.mask_rcnn_detector import MaskRcnnDetector  # imports torch

        return MaskRcnnDetector(settings)
    detector = DetrDetector(load_detr_model(settings), settings)
    # A cached model can outlive the release that exported it, and that release's map.
    detector.default_map_path = (
        detector.model.default_map_path if settings.model else SHIPPED_CAMERA_CALIBRATION
    )
    return detector
