"""Start the calibrator on an external detector's topic, and optionally the monitor and recorder."""

from calib_perception.nodes.launch_actions import create_actions, create_description
from calib_perception.nodes.launch_plans import VEHICLE_ARGUMENTS, ArgumentSpec, plan_calibrator
from launch import LaunchDescription

ARGUMENTS = [
    ArgumentSpec("detections", "detections", "Topic of the external detector."),
    ArgumentSpec("calibration", "", "File from `calibrate --detections`, unless in params_file."),
    ArgumentSpec("corner_cases", "false", "Also flag corner cases, and record clips of them."),
    *VEHICLE_ARGUMENTS,
]


def generate_launch_description() -> LaunchDescription:
    """Return the description that `ros2 launch` runs."""
    return create_description(ARGUMENTS, lambda values: create_actions(plan_calibrator(values)))
