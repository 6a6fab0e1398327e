"""The corner case monitor node, which flags frames of the detectors' objects."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rclpy.node import Node
from std_srvs.srv import Trigger

from calib_perception.messages import cdr, topics
from calib_perception.messages.common import decode_settings
from calib_perception.messages.objects import decode_objects, encode_corner_case
from calib_perception.messages.rig import update_rig
from calib_perception.monitor.criteria import CornerCase
from calib_perception.monitor.monitor import CornerCaseMonitor
from calib_perception.nodes import transport
from calib_perception.nodes.diagnostics import CounterKey, NodeStatus, start_diagnostics
from calib_perception.nodes.parameters import NodeParameters
from calib_perception.nodes.process import run_node
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.stages.stage import catch_frame_error

_TICK_PERIOD_S = 0.25
_CLIP_WINDOW_SETTINGS = ("seconds_before", "seconds_after")


class MonitorNode(Node):
    """Runs the monitor on each sensor's objects, and serves the manual trigger."""

    def __init__(self) -> None:
        super().__init__("corner_case_monitor")
        parameters = NodeParameters(self, MonitorSettings(), self._on_parameters)
        self._monitor, sensors = CornerCaseMonitor(parameters.values), parameters.values.sensors
        self._observed_count = self._flagged_count = 0
        self._output = transport.create_output_publisher(self.create_publisher, topics.CORNER_CASES)
        self._inputs = [
            self._subscribe(f"{name}/objects", cdr.OBJECTS, 100, partial(self._on_objects, name))
            for name in sensors
        ]
        if len(sensors) > 1:
            on_transforms = partial(update_rig, self._monitor.rig, cdr.TRANSFORMS)
            on_camera_info = partial(update_rig, self._monitor.rig, cdr.CAMERA_INFO)
            transport.subscribe_latched(self, topics.STATIC_TRANSFORMS, on_transforms)
            for name in sensors:
                self._subscribe(f"{name}/camera_info", cdr.CAMERA_INFO, 10, on_camera_info)
            transport.create_steady_timer(self, _TICK_PERIOD_S, self._on_tick)
        on_settings = partial(self._skip_if_invalid, self._on_published_settings)
        transport.subscribe_latched(self, topics.to_relative_name(topics.SETTINGS), on_settings)
        self.create_service(Trigger, "~/trigger", self._on_trigger)
        start_diagnostics(self, self._get_status)

    def _subscribe(
        self, name: str, type_name: str, depth: int, callback: Callable[[bytes], None]
    ) -> transport.AdaptiveSubscription:
        return transport.AdaptiveSubscription(
            self, name, lambda _, data: self._skip_if_invalid(callback, data), depth, type_name
        )

    def _skip_if_invalid(self, callback: Callable[[bytes], None], data: bytes) -> None:
        if error := catch_frame_error(partial(callback, data)):
            self.get_logger().warning(f"skipped a message: {error}", throttle_duration_sec=5.0)

    def _on_parameters(self, settings: MonitorSettings, _: object) -> None:
        self._monitor.update_settings(settings)

    def _on_objects(self, sensor: str, data: bytes) -> None:
        detections = decode_objects(data)
        self._publish(
            self._monitor.observe_frame(detections, self.get_clock().now().nanoseconds, sensor)
        )
        self._observed_count += 1

    def _on_tick(self) -> None:
        self._publish(self._monitor.advance_time(self.get_clock().now().nanoseconds))

    def _on_published_settings(self, data: bytes) -> None:
        """Track the recorder's clip window, which is the cost of a corner case in the budget."""
        _, parameters = decode_settings(data)
        window = {name: parameters[name] for name in _CLIP_WINDOW_SETTINGS if name in parameters}
        self._monitor.budget.recorder_settings = replace_settings(
            self._monitor.budget.recorder_settings, window
        )

    def _on_trigger(self, _: Any, response: Any) -> Any:
        self._publish([self._monitor.trigger_flag(self.get_clock().now().nanoseconds)])
        response.success = has_subscriber = self._output.get_subscription_count() > 0
        response.message = "flagged" if has_subscriber else "flagged, but no recorder is listening"
        return response

    def _publish(self, cases: Iterable[CornerCase]) -> None:
        for case in cases:
            self._output.publish(encode_corner_case(case))
            self._flagged_count += 1
            self.get_logger().info("flagged: " + "; ".join(r.description for r in case.reasons))

    def _get_status(self) -> NodeStatus:
        budget = self._monitor.budget
        values = {
            CounterKey.FRAMES_OBSERVED: self._observed_count,
            "frames flagged": self._flagged_count,
            "frames refused by the budget": budget.refused_count,
            "seconds driven": f"{budget.drive_time_s:.1f}",
            "seconds in clips": f"{budget.clip_time_s:.1f}",
            "lidar and camera compared": self._monitor.compared_count,
        }
        errors = (source.error for source in self._inputs if source.error)
        return NodeStatus("; ".join(errors) or None, values)


def main() -> None:
    """Run the node until it is interrupted."""
    run_node(MonitorNode)
