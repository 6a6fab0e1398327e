"""Conversion of launch arguments to a list of nodes, validated before any node starts.

`ros2 launch` imports this in the system interpreter, which has only package.xml's dependencies.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from calib_perception.errors import InputError
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.parameter_files import apply_parameter_file, list_changes
from calib_perception.settings.sensors import (
    CALIBRATED,
    CAMERA,
    INPUT_TOPICS,
    LIDAR,
    PlannedNode,
    Sensor,
    add_calibrator_topics,
    plan_nodes,
    resolve_sensors,
)
from calib_perception.utils.resources import find_executable, get_share_path


class ArgumentSpec(NamedTuple):
    """The declaration of a launch argument, which is required if `default` is None."""

    name: str
    default: str | None
    description: str


_PATH_SETTINGS = "model", "calibration"
_DEFAULT_PARAMS_FILE = get_share_path("config/perception.yaml")
PARAMS_FILE_ARGUMENT = ArgumentSpec("params_file", str(_DEFAULT_PARAMS_FILE), "Parameter file.")
VEHICLE_ARGUMENTS = [
    PARAMS_FILE_ARGUMENT,
    ArgumentSpec("namespace", "", "Namespace of the nodes and their topics."),
    ArgumentSpec("use_sim_time", "false", "Use the time on /clock."),
    ArgumentSpec("respawn", "true", "Restart a node when it exits."),
]
SENSOR_ARGUMENTS = [
    *(ArgumentSpec(prefix, "true", f"Run the {prefix} detectors.") for prefix in INPUT_TOPICS),
    *(
        ArgumentSpec(f"{prefix}_{name}", "", f"Overrides the parameter {name} of each {prefix}.")
        for prefix in INPUT_TOPICS
        for name in _PATH_SETTINGS
    ),
    ArgumentSpec("rviz", "false", "Also start RViz."),
]


class LaunchArguments(dict[str, str]):
    """The values of a launch file's arguments, by name."""

    def get_bool(self, name: str) -> bool:
        """Parse a Boolean argument."""
        if (value := self[name].strip().lower()) not in ("true", "1", "false", "0"):
            raise InputError(f"{name} must be true or false, not {self[name]!r}")
        return value in ("true", "1")

    @property
    def params_file(self) -> Path:
        return Path(self["params_file"]).expanduser().absolute()

    def load_settings(self) -> Settings:
        """Load the settings that `params_file` has for the launch's namespace."""
        namespace = self.get("namespace")
        return apply_parameter_file(Settings(), self.params_file, namespace, allow_unrelated=True)


@dataclass(frozen=True)
class LaunchPlan:
    """The nodes to launch and their options. RViz starts unless `rviz_remappings` is None."""

    nodes: list[PlannedNode]
    params_file: Path
    namespace: str = ""
    use_sim_time: bool = True
    respawn: bool = False
    rviz_remappings: dict[str, str] | None = None
    rviz_arguments: tuple[str, ...] = ()


def plan_perception(arguments: LaunchArguments) -> LaunchPlan:
    """Plan the nodes of perception.launch.py."""
    topics = {LIDAR: arguments["points"], CAMERA: arguments["image"]}
    topics = {name: topic for name, topic in topics.items() if topic.lower() != "none"}
    settings = arguments.load_settings()
    sensors = [s for s in resolve_sensors(settings, topics) if arguments.get_bool(s.type)]
    if not sensors:
        raise InputError("every sensor is disabled or has the topic none; params_file adds none")
    plan = _plan_sensors(arguments, settings, sensors, arguments.get_bool("corner_cases"))
    return _apply_vehicle_arguments(arguments, plan)


def plan_calibrator(arguments: LaunchArguments) -> LaunchPlan:
    """Plan the nodes of calibrator.launch.py."""
    settings, remappings = arguments.load_settings(), {"detections": arguments["detections"]}
    parameters = {"calibration": arguments["calibration"]} if arguments["calibration"] else {}
    nodes = [PlannedNode("calibrator", "calibrator", parameters, remappings)]
    if arguments.get_bool("corner_cases"):
        recorded = {"topics": list(add_calibrator_topics(settings.recorder, "detections").topics)}
        nodes += [
            PlannedNode("corner_case_monitor", "corner_case_monitor", {"sensors": [CALIBRATED]}),
            PlannedNode("recorder", "recorder", recorded, remappings),
        ]
    return _apply_vehicle_arguments(arguments, LaunchPlan(nodes, arguments.params_file))


def plan_replay(arguments: LaunchArguments) -> tuple[LaunchPlan, list[str]]:
    """Plan the nodes of replay.launch.py, and the command-line arguments of `bag_player`."""
    settings, bag_path = arguments.load_settings(), Path(arguments["bag"]).expanduser().absolute()
    bag_info = _inspect_bag(bag_path, arguments)
    sensors = [
        replace(sensor, topic=bag_info["topics"][sensor.name])
        for sensor in resolve_sensors(settings, bag_info["topics"])
        if sensor.name in bag_info["topics"] and arguments.get_bool(sensor.type)
    ]
    if not sensors:
        raise InputError(f"every sensor of {bag_path} is disabled")
    plan = _plan_sensors(arguments, settings, sensors, corner_cases=True)
    # These nodes have no namespace, so ROS would not apply the sections for a vehicle's.
    *nodes, recorder = (
        replace(node, parameters=list_changes(settings, node.executable) | node.parameters)
        for node in plan.nodes
    )
    if directory := arguments["clips"]:  # never the vehicle's directory, which has a quota
        nodes.append(replace(recorder, parameters=recorder.parameters | {"directory": directory}))
    player_arguments = [str(bag_path), "--rate", arguments["rate"]]
    player_arguments += ["--loop"] if arguments.get_bool("loop") else []
    player_arguments += ["--wait-for", *(node.name for node in nodes)]
    for sensor in sensors:
        player_arguments += ["--sensor", sensor.name, sensor.topic]
    rviz_arguments = ("-f", bag_info["frame_id"]) if bag_info["frame_id"] else ()
    return replace(plan, nodes=nodes, rviz_arguments=rviz_arguments), player_arguments


def _inspect_bag(path: Path, arguments: LaunchArguments) -> dict[str, Any]:
    """Run `bag_inspector` in the nodes' interpreter, which has the libraries that read bags."""
    command = [str(find_executable("bag_inspector")), str(path)]
    command += [f"--params-file={arguments.params_file}"]
    command += [] if arguments.get_bool(CAMERA) else ["--no-camera"]
    command += [f"--{name}={arguments[name]}" for name in ("points", "image")]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise InputError(result.stderr.strip().removeprefix("error: "))
    sys.stderr.write(result.stderr)  # its warnings
    return json.loads(result.stdout)


def _plan_sensors(
    arguments: LaunchArguments, settings: Settings, sensors: Sequence[Sensor], corner_cases: bool
) -> LaunchPlan:
    nodes = plan_nodes(settings, sensors)
    if not settings.sensors:
        inputs = {INPUT_TOPICS[sensor.type]: sensor.topic for sensor in sensors}
        nodes = [replace(node, remappings=inputs | node.remappings) for node in nodes]
        if list(inputs) == [INPUT_TOPICS[LIDAR]]:  # needs no overrides: ROS applies the file
            nodes = [replace(node, parameters={}) for node in nodes]
    for index, sensor in enumerate(sensors):
        paths = {key: path for key in _PATH_SETTINGS if (path := arguments[f"{sensor.type}_{key}"])}
        overrides = {key: getattr(replace_settings(sensor.detector, paths), key) for key in paths}
        nodes[index] = replace(nodes[index], parameters=nodes[index].parameters | overrides)
    rviz_remappings = {}
    if lidar := next((sensor for sensor in sensors if sensor.type == LIDAR), None):
        rviz_remappings[INPUT_TOPICS[LIDAR]] = lidar.topic
        rviz_remappings["lidar/markers"] = f"{lidar.name}/markers"
    plan = LaunchPlan(nodes if corner_cases else nodes[: len(sensors)], arguments.params_file)
    return replace(plan, rviz_remappings=rviz_remappings) if arguments.get_bool("rviz") else plan


def _apply_vehicle_arguments(arguments: LaunchArguments, plan: LaunchPlan) -> LaunchPlan:
    use_sim_time, respawn = map(arguments.get_bool, ("use_sim_time", "respawn"))
    namespace = arguments["namespace"]
    return replace(plan, namespace=namespace, use_sim_time=use_sim_time, respawn=respawn)
