"""Settings of the detectors and the calibrator, and the root `Settings` of all nodes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from calib_perception.errors import InputError
from calib_perception.settings.declaration import setting
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.utils.class_names import normalize_class_name

NO_CALIBRATION = "none"
_AUTOWARE_DESCRIPTION = "Also publish Autoware's `detected_objects`."


@dataclass(frozen=True)
class OutputSettings:
    """Settings common to the detectors and the calibrator."""

    score_threshold: float = setting(
        0.3, "Minimum calibrated score in `detections` and in visualizations.", limits=(0, 1)
    )
    class_thresholds: str = setting(
        "", "Per-class overrides of `score_threshold`, as in `car=0.5, pedestrian=0.2`."
    )
    interval_level: float = setting(
        0.9, "Coverage probability of each interval in `objects`.", limits=(0.5, 0.99)
    )
    reliability: str = setting(
        "auto",
        "Reliability QoS of the input subscription. `auto` matches the publisher.",
        choices=("auto", "reliable", "best_effort"),
        live=False,
    )

    def __post_init__(self) -> None:
        _ = self._thresholds_by_class  # validates class_thresholds

    def get_thresholds(self, classes: Iterable[str]) -> list[float]:
        """Return the score threshold of each class name."""
        return [self._thresholds_by_class.get(name, self.score_threshold) for name in classes]

    def require_classes(self, classes: Collection[str]) -> None:
        """Raise InputError if `class_thresholds` names a class that is not in `classes`."""
        if unknown := self._thresholds_by_class.keys() - set(classes):
            names = ", ".join(classes)
            raise InputError(f"class_thresholds names {min(unknown)}; the classes are {names}")

    @cached_property
    def _thresholds_by_class(self) -> dict[str, float]:
        thresholds: dict[str, float] = {}
        for entry in filter(str.strip, self.class_thresholds.split(",")):
            name, _, value = entry.partition("=")
            try:
                if (
                    not 0
                    <= thresholds.setdefault(normalize_class_name(name), float(value))
                    == float(value)
                    <= 1
                ):
                    raise ValueError
            except ValueError:
                rule = "must be CLASS=SCORE, with one score in [0, 1] per class"
                raise InputError(f"class_thresholds entry {entry.strip()!r} {rule}") from None
        return thresholds


@dataclass(frozen=True)
class IntensitySettings:
    """Selection and scaling of the point cloud's intensity, for a model that uses it."""

    field: str = setting(
        "", "Intensity field. Empty for the first of intensity, reflectivity and i.", live=False
    )
    full_scale: float = setting(
        0.0,
        "Intensity that is scaled to 1: 255 for most drivers. 0 for each scan's 99th percentile.",
        limits=(0, 1e10),
        live=False,
    )


@dataclass(frozen=True)
class BodySettings:
    """The ego vehicle's footprint."""

    front: float = setting(
        0.0,
        "Ego vehicle's extent ahead of its origin. Detections centred in the vehicle are removed.",
        unit="m",
        limits=(0, 50),
        live=False,
    )
    rear: float = setting(0.0, "Extent behind the origin.", unit="m", limits=(0, 50), live=False)
    width: float = setting(0.0, "Ego vehicle's width.", unit="m", limits=(0, 20), live=False)


@dataclass(frozen=True)
class NetworkSettings(OutputSettings):
    """Settings common to the lidar and camera detectors."""

    model: str = setting("", "Model directory. Empty for the default model.", live=False)
    calibration: str = setting(
        "", f"Calibration map file. Empty for the model's; `{NO_CALIBRATION}` for raw output."
    )
    runtime: str = setting(
        "auto",
        "Inference runtime. `auto` is TensorRT or TensorRT-RTX on a GPU, else the CPU.",
        choices=("auto", "tensorrt", "torch", "cpu"),
        live=False,
    )
    precision: str = setting(
        "auto",
        "`auto` is FP16 on a GPU, BF16 (for DETR, also INT8) on a CPU that supports it, else FP32.",
        choices=("auto", "fp32"),
        live=False,
    )
    threads: int = setting(4, "Maximum threads of the CPU runtime.", limits=(1, 256), live=False)
    engine_cache: str = setting(
        "~/.cache/calib_perception/engines", "Cache directory for TensorRT engines.", live=False
    )
    autostart: bool = setting(
        True, "Configure and activate at startup, without a lifecycle manager.", live=False
    )


@dataclass(frozen=True)
class DetectorSettings(NetworkSettings):
    """Settings of the lidar detector."""

    base_frame: str = setting(
        "base_link",
        "Ego vehicle's frame. Detection runs in it if `/tf_static` connects the cloud to it.",
        live=False,
    )
    autoware: bool = setting(False, _AUTOWARE_DESCRIPTION, live=False)
    body: BodySettings = BodySettings()
    intensity: IntensitySettings = IntensitySettings()


@dataclass(frozen=True)
class MaskRcnnSettings:
    """Settings of the camera detector's Mask R-CNN network."""

    classes: str = setting(
        "", "Comma-separated class names of the checkpoint. Empty for COCO's.", live=False
    )
    dropout: float = setting(
        0.2, "Dropout rate after each fully connected layer.", limits=(0, 0.9), live=False
    )
    short_side: int = setting(
        800, "Shorter side of the resized image.", unit="pixels", limits=(64, 4000), live=False
    )


@dataclass(frozen=True)
class CameraSettings(NetworkSettings):
    """Settings of the camera detector."""

    network: str = setting(
        "detr",
        "For `mask_rcnn`, `model` is a checkpoint file, or empty for torchvision's COCO weights.",
        choices=("detr", "mask_rcnn"),
        live=False,
    )
    mask_rcnn: MaskRcnnSettings = MaskRcnnSettings()
    model_cache: str = setting(
        "~/.cache/calib_perception/models", "Cache directory for the default model.", live=False
    )
    annotate: bool = setting(
        True, "Publish `annotated`, which in `replay` is as large as the raw images.", live=False
    )


@dataclass(frozen=True)
class CalibratorSettings(OutputSettings):
    """Settings of the calibrator, which applies a calibration map to an external detector."""

    calibration: str = setting("", "Calibration map from `calibrate --detections`. Required.")
    score_threshold: float = setting(
        0.0, "Minimum calibrated score in `detections`.", limits=(0, 1)
    )
    class_map: str = setting(
        "", "Renames class ids, as in `0=car, 1=pedestrian`. Empty for the calibration map's."
    )
    model: str = setting(
        "", "Detector name, stored by `calibrate`. A calibration map for another is rejected."
    )
    autoware: bool = setting(False, _AUTOWARE_DESCRIPTION, live=False)


@dataclass(frozen=True)
class NamedSensor:
    """An entry of the `sensors` parameter. `overrides` apply to its type's detector settings."""

    name: str
    type: str
    topic: str
    overrides: tuple[tuple[str, object], ...] = ()


@dataclass(frozen=True)
class Settings:
    """All settings, grouped by node name, and the sensors of a multi-sensor vehicle."""

    lidar_detector: DetectorSettings = DetectorSettings()
    camera_detector: CameraSettings = CameraSettings()
    calibrator: CalibratorSettings = CalibratorSettings()
    corner_case_monitor: MonitorSettings = MonitorSettings()
    recorder: RecorderSettings = RecorderSettings()
    sensors: tuple[NamedSensor, ...] = ()
