"""The interface between a stage and its runner, and the error policy of both runners."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from calib_perception.calibration.map_file import serialize_map
from calib_perception.calibration.maps import CalibrationMap
from calib_perception.detections import Detections
from calib_perception.errors import (
    InputError,
    InputProblem,
    RuntimeFailure,
    RuntimeUnavailableError,
)
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.settings.groups import NO_CALIBRATION, OutputSettings
from calib_perception.stages.input_monitor import InputMonitor, format_agreement

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class StageResult:
    """All that a stage computed from one frame."""

    detections: Detections
    encoders: Mapping[str, Callable[[], bytes]]
    """By output name. An output costs nothing until its encoder is called."""
    problems: Sequence[InputProblem]
    diagnostics: Mapping[str, str]


class Stage(ABC):
    """The work of one node on its input topic, with no ROS in it."""

    settings: OutputSettings
    model_id: str
    initial_diagnostics: Mapping[str, str] = format_agreement(None)
    """The values for /diagnostics before the first frame."""

    def __init__(self) -> None:
        self._input_monitor = InputMonitor()

    @property
    @abstractmethod
    def calibration_map(self) -> CalibrationMap | None:
        """The calibration map in use."""

    @abstractmethod
    def get_output_types(self, input_type: str) -> dict[str, str]:
        """Return the message type of each output, by its name within the sensor's namespace."""

    @abstractmethod
    def process(self, data: bytes, type_name: str, transforms: StaticTransforms) -> StageResult:
        """Process one serialized frame. Raise InputError if it is invalid."""

    def reset(self) -> None:
        """Clear the history of earlier frames."""
        self._input_monitor.reset()

    def describe(self) -> dict[str, str]:
        """Return the ids of the model and the calibration map, for logs and diagnostics."""
        calibration_map = self.calibration_map
        return {
            "model": self.model_id,
            "map": calibration_map.id if calibration_map else NO_CALIBRATION,
        }

    def format_description(self) -> str:
        """Return `describe` as one line."""
        return "; ".join(f"{key} {value}" for key, value in self.describe().items())

    def get_metadata(self) -> dict[str, object]:
        """Return `describe` and the whole calibration map, whose file a clip may outlive."""
        calibration_map = self.calibration_map
        return {
            **self.describe(),
            "calibration": calibration_map and serialize_map(calibration_map),
        }


def catch_frame_error(process_frame: Callable[[], T]) -> T | InputError | RuntimeFailure:
    """Return the result, or the error for which a runner skips and counts this frame.

    A runtime that cannot start fails every later frame too, so that error ends the run.
    """
    try:
        return process_frame()
    except RuntimeUnavailableError:
        raise
    except (InputError, RuntimeFailure) as error:
        return error
