"""Launch actions for a `LaunchPlan`. This module may import only package.xml's dependencies."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from calib_perception.nodes.dds import select_dds_profile
from calib_perception.nodes.executables import PARAMETER_DIRECTORY_VARIABLE
from calib_perception.nodes.launch_plans import ArgumentSpec, LaunchArguments, LaunchPlan
from calib_perception.utils.resources import get_share_path
from launch import LaunchDescription

PACKAGE = "calib_perception"
_RESPAWN_DELAY_S = 1.0


def create_description(
    specs: Sequence[ArgumentSpec], action_factory: Callable[[LaunchArguments], list[Any]]
) -> Any:
    """Create a launch description that declares `specs` and calls the factory with their values."""

    def evaluate_arguments(context: Any) -> list[Any]:
        values = {spec.name: LaunchConfiguration(spec.name).perform(context) for spec in specs}
        return action_factory(LaunchArguments(values))

    declarations = (
        DeclareLaunchArgument(spec.name, default_value=spec.default, description=spec.description)
        for spec in specs
    )
    return LaunchDescription([*declarations, OpaqueFunction(function=evaluate_arguments)])


def create_actions(plan: LaunchPlan) -> list[Any]:
    """Create a `Node` action for each planned node, and for RViz if it is enabled."""
    environment = select_dds_profile(os.environ)
    if plan.respawn:
        directory = tempfile.mkdtemp(prefix=f"{PACKAGE}_")
        environment[PARAMETER_DIRECTORY_VARIABLE] = directory
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    common_options = {"namespace": plan.namespace, "additional_env": environment}
    clock_parameters = {"use_sim_time": plan.use_sim_time}
    actions = [
        Node(
            package=PACKAGE,
            executable=node.executable,
            name=node.name,
            parameters=[plan.params_file, clock_parameters | _wrap_strings(node.parameters)],
            remappings=list(node.remappings.items()),
            output="screen",
            respawn=plan.respawn,
            respawn_delay=_RESPAWN_DELAY_S,
            **common_options,
        )
        for node in plan.nodes
    ]
    if plan.rviz_remappings is None:
        return actions
    rviz = Node(
        package="rviz2",
        executable="rviz2",
        arguments=["-d", str(get_share_path("config/perception.rviz")), *plan.rviz_arguments],
        parameters=[clock_parameters],
        remappings=list(plan.rviz_remappings.items()),
        **common_options,
    )
    return [*actions, rviz]


def _wrap_strings(parameters: dict[str, Any]) -> dict[str, Any]:
    """Stop launch_ros from parsing strings as YAML, which turns a path like 2027 into a number."""
    return {
        name: ParameterValue(value, value_type=str) if isinstance(value, str) else value
        for name, value in parameters.items()
    }
