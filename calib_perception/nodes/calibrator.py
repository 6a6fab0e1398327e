"""The calibrator node: another detector's output in, calibrated scores and covariance out."""

from collections.abc import Set

from rclpy.node import Node

from calib_perception.messages import cdr, topics
from calib_perception.nodes.diagnostics import start_diagnostics
from calib_perception.nodes.parameters import NodeParameters
from calib_perception.nodes.process import run_node
from calib_perception.nodes.runner import LiveRunner
from calib_perception.settings.groups import CalibratorSettings
from calib_perception.settings.sensors import CALIBRATED
from calib_perception.stages.calibrator import CalibratorStage

_QUEUE_DEPTH = 10


class CalibratorNode(Node):
    """Runs the calibrator stage on every message."""

    def __init__(self) -> None:
        super().__init__("calibrator")
        settings = NodeParameters(self, CalibratorSettings(), self._on_settings)
        self._runner = runner = LiveRunner(self, self.create_publisher, CALIBRATED, "message")
        self._stage = stage = CalibratorStage(settings.values)
        runner.set_stage(stage)
        settings.set_metadata_provider(lambda: self._stage.get_metadata())
        cdr.precompile_types(stage.input_types)
        runner.advertise_outputs(stage.get_output_types(stage.input_types[0]))
        inputs = [
            (topics.to_relative_name(topics.UNCALIBRATED), name) for name in stage.input_types
        ]
        self._input_topic = runner.subscribe(inputs, _QUEUE_DEPTH)
        stage.require_input(self._input_topic, stage.input_types[0])
        self.get_logger().info(stage.format_description())
        start_diagnostics(self, runner.get_status)

    def _on_settings(self, settings: CalibratorSettings, names: Set[str]) -> None:
        if "calibration" in names:
            stage = CalibratorStage(settings)
            stage.require_input(self._input_topic, self._stage.input_types[0])
        else:
            stage = CalibratorStage(settings, self._stage.calibration_map)
        self._stage = stage
        self._runner.set_stage(stage)


def main() -> None:
    """Run the node until it is interrupted."""
    run_node(CalibratorNode)
