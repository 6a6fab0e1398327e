"""Play a bag through the live nodes in simulated time, once they are ready."""

from launch.actions import Shutdown
from launch_ros.actions import Node

from calib_perception.nodes import launch_plans
from calib_perception.nodes.launch_actions import PACKAGE, create_actions, create_description
from calib_perception.nodes.launch_plans import ArgumentSpec, LaunchArguments
from launch import Action, LaunchDescription

ARGUMENTS = [
    ArgumentSpec("bag", None, "Any input that `calib-perception replay` accepts."),
    ArgumentSpec("rate", "1.0", "Playback speed factor."),
    ArgumentSpec("loop", "false", "Repeat the playback indefinitely."),
    ArgumentSpec("clips", "", "Output directory for clips. If empty, nothing is recorded."),
    ArgumentSpec("points", "", "Point cloud topic, if the bag has several."),
    ArgumentSpec("image", "", "Image topic, if the bag has several."),
    *launch_plans.SENSOR_ARGUMENTS,
    launch_plans.PARAMS_FILE_ARGUMENT,
]


def _create_replay_actions(arguments: LaunchArguments) -> list[Action]:
    plan, player_arguments = launch_plans.plan_replay(arguments)
    player = Node(
        package=PACKAGE,
        executable="bag_player",
        arguments=player_arguments,
        output="screen",
        on_exit=None if arguments.get_bool("rviz") else Shutdown(reason="playback has ended"),
    )
    return [*create_actions(plan), player]


def generate_launch_description() -> LaunchDescription:
    """Return the description that `ros2 launch` runs."""
    return create_description(ARGUMENTS, _create_replay_actions)
