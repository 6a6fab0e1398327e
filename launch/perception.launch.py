"""Start one detector per sensor, the corner-case monitor and the recorder."""

from calib_perception.nodes.launch_actions import create_actions, create_description
from calib_perception.nodes.launch_plans import (
    SENSOR_ARGUMENTS,
    VEHICLE_ARGUMENTS,
    ArgumentSpec,
    plan_perception,
)
from launch import LaunchDescription

ARGUMENTS = [
    ArgumentSpec("points", "lidar/points", "PointCloud2 input topic, or none."),
    ArgumentSpec("image", "none", "Image or CompressedImage input topic, or none."),
    ArgumentSpec("corner_cases", "true", "Flag corner cases, and record clips of them."),
    *SENSOR_ARGUMENTS,
    *VEHICLE_ARGUMENTS,
]


def generate_launch_description() -> LaunchDescription:
    """Return the description that `ros2 launch` runs."""
    return create_description(ARGUMENTS, lambda values: create_actions(plan_perception(values)))
