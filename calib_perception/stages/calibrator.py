"""The calibrator stage: another detector's boxes, with calibrated scores and covariance."""

import logging
from dataclasses import replace
from types import MappingProxyType

from calib_perception.calibration.map_file import load_map
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.detections import BOX_3D_FIELDS, SCORE_FLOOR, Detections
from calib_perception.errors import InputError
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.messages import cdr
from calib_perception.messages.autoware import decode_box_array, encode_autoware, reencode_autoware
from calib_perception.messages.objects import encode_objects
from calib_perception.messages.vision import (
    get_array_type,
    reencode_detections,
    select_published_indices,
)
from calib_perception.settings.groups import NO_CALIBRATION, CalibratorSettings
from calib_perception.stages.stage import Stage, StageResult
from calib_perception.utils.class_names import ClassNameMap

log = logging.getLogger(__name__)

_MAX_REPORTED_CLASSES = 100
_UNFITTED_CLASSES_KEY = "classes with no map of their own"
_INTERNAL_CONDITIONS = {"point_count", "class_spread", "box_spread"}
"""The conditions of a calibration map that vision_msgs cannot carry."""


class CalibratorStage(Stage):
    """Processes vision_msgs detection arrays and Autoware's DetectedObjects."""

    settings: CalibratorSettings
    initial_diagnostics = MappingProxyType({**Stage.initial_diagnostics, _UNFITTED_CLASSES_KEY: ""})

    def __init__(
        self, settings: CalibratorSettings, calibration_map: CalibrationMap | None = None
    ) -> None:
        """`calibration_map` is that of `settings`, if it is already loaded."""
        super().__init__()
        if not calibration_map and settings.calibration in ("", NO_CALIBRATION):
            raise InputError(
                f"calibration={settings.calibration!r}, and another detector's output needs a map: "
                "fit one with `calibrate --detections TOPIC`, and give it as calibration"
            )
        self._map = calibration_map = calibration_map or load_map(settings.calibration)
        origin = calibration_map.provenance
        self.settings, self.model_id = settings, origin.model_id
        calibration_map.require_model(settings.model or origin.model_id)
        internal_conditions = _INTERNAL_CONDITIONS.intersection(calibration_map.conditions.names)
        if internal_conditions or not calibration_map.is_covariance_source:
            raise InputError(
                f"{settings.calibration} is for model {origin.model_id}, which outputs more than a "
                "class, a score and a box, and not for another detector"
            )
        settings.require_classes(origin.classes)
        class_map = settings.class_map
        self.class_names = ClassNameMap.parse(class_map) if class_map else origin.class_map
        is_3d = origin.targets == BOX_3D_FIELDS
        if settings.autoware and not is_3d:
            raise InputError(
                "autoware=true needs 3D boxes, and the calibration map is for 2D boxes"
            )
        self.input_types = [get_array_type(is_3d), *([cdr.AUTOWARE] if is_3d else [])]
        self._unfitted_classes: set[str] = set()

    @property
    def calibration_map(self) -> CalibrationMap:
        return self._map

    def get_output_types(self, input_type: str) -> dict[str, str]:
        types = {"detections": self.input_types[0], "objects": cdr.OBJECTS}
        if self.settings.autoware or input_type == cdr.AUTOWARE:
            types["detected_objects"] = cdr.AUTOWARE
        return types

    def process(self, data: bytes, type_name: str, transforms: StaticTransforms) -> StageResult:
        array = decode_box_array(data, type_name)
        raw_detections = array.to_detections(self.model_id, self.class_names)
        self._report_unfitted_classes(raw_detections)
        # These keep the input's order, so that its ids and orientations can be republished.
        detections = self._map.rescored(
            replace(raw_detections, model_classes=self._map.provenance.classes),
            self.settings.interval_level,
        )
        problems, diagnostics = self._input_monitor.check_frame(detections, self._map)
        diagnostics[_UNFITTED_CLASSES_KEY] = ", ".join(sorted(self._unfitted_classes))
        thresholds = self.settings.get_thresholds(detections.classes.tolist())
        objects = detections.select(select_published_indices(detections, [SCORE_FLOOR]))

        def encode_detected_objects() -> bytes:
            if type_name == cdr.AUTOWARE:
                return reencode_autoware(data, array, detections, thresholds)
            return encode_autoware(
                detections.select(select_published_indices(detections, thresholds))
            )

        encoders = {
            "detections": lambda: reencode_detections(array, detections, thresholds),
            "objects": lambda: encode_objects(objects),
            "detected_objects": encode_detected_objects,
        }
        return StageResult(objects, encoders, problems, diagnostics)

    def require_input(self, topic: str, type_name: str) -> None:
        """Raise InputError unless the calibration map is for messages of `type_name`."""
        if type_name not in self.input_types:
            expected = self.input_types[0]
            raise InputError(f"the map is for a {expected}, and {topic} is a {type_name}")
        # Topics are often renamed, so a different name is only a warning.
        if self._map.provenance.topic not in (topic, None) and not self.settings.model:
            log.warning(
                "the map was fitted on %s, and is used on %s", self._map.provenance.topic, topic
            )

    def _report_unfitted_classes(self, detections: Detections) -> None:
        fitted_classes = self._map.provenance.classes
        new_classes = {*detections.classes.tolist()} - {*fitted_classes, *self._unfitted_classes}
        if new_classes and len(self._unfitted_classes) < _MAX_REPORTED_CLASSES:
            self._unfitted_classes |= new_classes
            log.warning(
                "the map was not fitted on %s, so the pooled fit applies; its classes are %s",
                *(", ".join(sorted(new_classes)), ", ".join(fitted_classes)),
            )
