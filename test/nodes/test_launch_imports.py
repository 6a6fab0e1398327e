"""The launch files, in an interpreter that lacks requirements.txt."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from factories import ROOT

from calib_perception.nodes.executables import PARAMETER_DIRECTORY_VARIABLE

RUNNER = Path(__file__).with_name("launch_in_system_python.py")
MONITORING_NODES = ["corner_case_monitor", "recorder"]


def evaluate_launch_file(path, *arguments):
    command = [sys.executable, RUNNER, path, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def list_nodes(name, *arguments):
    result = evaluate_launch_file(ROOT / "launch" / f"{name}.launch.py", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("perception", [], ["lidar_detector", *MONITORING_NODES]),
        (
            "perception",
            ["image:=/image", "rviz:=true"],
            ["lidar_detector", "camera_detector", *MONITORING_NODES, "rviz2"],
        ),
        (
            "calibrator",
            ["calibration:=map.json", "corner_cases:=true"],
            ["calibrator", *MONITORING_NODES],
        ),
        (
            "replay",
            ["bag:={bag}", "clips:=clips"],
            ["lidar_detector", *MONITORING_NODES, "bag_player"],
        ),
    ],
)
def test_launch_file_imports_only_declared_packages(drive_bag, name, arguments, expected):
    nodes = list_nodes(name, *(argument.format(bag=drive_bag) for argument in arguments))
    assert [node["executable"] for node in nodes] == expected


def test_undeclared_import_is_detected(tmp_path):
    (tmp_path / "bad.launch.py").write_text("import calib_perception.messages.cdr")
    assert "rosbags is not declared" in evaluate_launch_file(tmp_path / "bad.launch.py").stderr


def test_parameter_directory_is_temporary_and_unique_per_launch():
    first, second = (
        {node["additional_env"][PARAMETER_DIRECTORY_VARIABLE] for node in list_nodes("perception")}
        for _ in range(2)
    )
    assert len(first) == len(second) == 1
    assert first != second
    assert not any(map(os.path.exists, first | second))
