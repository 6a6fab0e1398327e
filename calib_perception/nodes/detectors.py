"""The lidar and camera detector nodes, which publish calibrated detections."""

from collections.abc import Set
from typing import Any

from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn

from calib_perception.messages import cdr, topics
from calib_perception.messages.rig import merge_transforms
from calib_perception.nodes.diagnostics import NodeStatus, start_diagnostics
from calib_perception.nodes.parameters import NodeParameters
from calib_perception.nodes.process import run_node
from calib_perception.nodes.runner import LatestTaskWorker, LiveRunner
from calib_perception.nodes.transport import subscribe_latched
from calib_perception.settings.groups import CameraSettings, DetectorSettings
from calib_perception.settings.sensors import CAMERA, LIDAR
from calib_perception.stages.detectors import DetectorStage, open_detector_stage

_Settings = DetectorSettings | CameraSettings
_QUEUE_DEPTH = 5
"""The queue is drained at once. Its depth only lets stale frames be counted."""
_INPUTS = {
    LIDAR: [(topics.POINTS, cdr.POINT_CLOUD)],
    CAMERA: [
        (topics.IMAGE, cdr.IMAGE),
        (topics.IMAGE, cdr.COMPRESSED_IMAGE),
        (topics.COMPRESSED_IMAGE, cdr.COMPRESSED_IMAGE),
    ],
}
"""Only the first published one is received, so no frame arrives twice or is compressed for us."""


class DetectorNode(LifecycleNode):
    """Loads a detector stage on configure, and runs it while active."""

    def __init__(self, sensor_type: str, frame_noun: str, defaults: _Settings) -> None:
        super().__init__(f"{sensor_type}_detector")
        self._worker, create_publisher = LatestTaskWorker(), self.create_lifecycle_publisher
        self._runner = LiveRunner(self, create_publisher, sensor_type, frame_noun, self._worker)
        self._settings = NodeParameters(self, defaults, self._on_settings)
        self._settings.is_started = False
        self._inputs = [
            (topics.to_relative_name(name), type_) for name, type_ in _INPUTS[sensor_type]
        ]
        self._configure_error: Exception | None = None
        self._runner.advertise_outputs(topics.get_output_types(self._settings.values))
        _reject_invalid_transitions(self._service_change_state)
        if sensor_type == LIDAR:
            subscribe_latched(self, topics.STATIC_TRANSFORMS, self._on_transforms)
        start_diagnostics(self, self._get_status)
        if self._settings.values.autostart:
            self.trigger_configure()
            if self._configure_error:
                raise self._configure_error
            self.trigger_activate()

    def on_configure(self, state: Any) -> Any:
        runner, settings = self._runner, self._settings.values
        try:
            runner.advertise_outputs(topics.get_output_types(settings))
            runner.set_stage(stage := self._worker.call(lambda: open_detector_stage(settings)))
        except Exception as error:  # rclpy would discard it
            self._configure_error = error
            self.get_logger().error(f"cannot configure: {error}")
            return TransitionCallbackReturn.FAILURE
        self._configure_error, self._settings.is_started = None, True
        self._settings.set_metadata_provider(
            lambda: runner.stage.get_metadata() if runner.stage else {}
        )
        self.get_logger().info(stage.format_description())
        return super().on_configure(state)

    def on_activate(self, state: Any) -> Any:
        self._runner.subscribe(self._inputs, _QUEUE_DEPTH)
        return super().on_activate(state)

    def on_deactivate(self, state: Any) -> Any:
        self._runner.unsubscribe()
        return super().on_deactivate(state)

    def on_cleanup(self, state: Any) -> Any:
        self._release_stage()
        return super().on_cleanup(state)

    def on_shutdown(self, state: Any) -> Any:
        self._release_stage()
        return super().on_shutdown(state)

    def close(self) -> None:
        """Release the stage, and stop the worker thread."""
        self._release_stage()
        self._worker.close()

    def _on_settings(self, settings: _Settings, names: Set[str]) -> None:
        if isinstance(self._runner.stage, DetectorStage):
            self._runner.stage.update_settings(settings, names)

    def _on_transforms(self, data: bytes) -> None:
        self._runner.transforms = merge_transforms(self._runner.transforms, data)

    def _release_stage(self) -> None:
        self._runner.unsubscribe()
        self._worker.call(lambda: self._runner.set_stage(None))
        self._settings.is_started = False

    def _get_status(self) -> NodeStatus:
        status, error = self._runner.get_status(), self._configure_error
        return status._replace(problem=f"cannot configure: {error}") if error else status


def run_lidar_detector() -> None:
    """Run the lidar detector node until it is interrupted."""
    run_node(lambda: DetectorNode(LIDAR, "cloud", DetectorSettings()))


def run_camera_detector() -> None:
    """Run the camera detector node until it is interrupted."""
    run_node(lambda: DetectorNode(CAMERA, "image", CameraSettings()))


def _reject_invalid_transitions(service: Any) -> None:
    """In rclpy they end the process, as when a manager configures a node that has autostarted."""
    change_state = service.callback

    def try_change_state(request: Any, response: Any) -> Any:
        try:
            return change_state(request, response)
        except rclpy_implementation.RCLError:
            response.success = False
            return response

    service.callback = try_change_state
