"""Launch plans, which are tested without the `launch` package."""

import pytest

from calib_perception.errors import InputError
from calib_perception.nodes.launch_plans import (
    SENSOR_ARGUMENTS,
    VEHICLE_ARGUMENTS,
    LaunchArguments,
    plan_perception,
    plan_replay,
)

PERCEPTION_ARGUMENTS = {"points": "/os/points", "image": "none", "corner_cases": "true"}


def create_arguments(**changes):
    specs = SENSOR_ARGUMENTS + VEHICLE_ARGUMENTS
    defaults = {spec.name: spec.default for spec in specs}
    overrides = {name: str(value) for name, value in changes.items()}
    return LaunchArguments(defaults | PERCEPTION_ARGUMENTS | overrides)


def test_arguments_select_sensors_models_and_calibration_maps():
    plan = plan_perception(
        create_arguments(image="/cam", lidar_calibration="None", camera_model="m")
    )
    lidar, camera, monitor, _ = plan.nodes
    assert (lidar.parameters, camera.parameters) == ({"calibration": "none"}, {"model": "m"})
    assert (monitor.parameters["sensors"], plan.respawn) == (["lidar", "camera"], True)
    camera_plan = plan_perception(create_arguments(image="/cam", lidar="False", corner_cases="0"))
    assert [node.name for node in camera_plan.nodes] == ["camera_detector"]


def test_single_lidar_has_no_parameter_overrides():
    for node in plan_perception(create_arguments()).nodes:
        assert (node.parameters, node.remappings["lidar/points"]) == ({}, "/os/points")


@pytest.mark.parametrize(
    ("text", "changes", "expected_message"),
    [
        ("/**/recorder: {ros__parameters: {qouta: 1}}", {}, "did you mean recorder.quota"),
        ("other: {ros__parameters: {a: 1}}", {"lidar": "false"}, "every sensor is disabled"),
        ("other: {ros__parameters: {a: 1}}", {"respawn": "yes"}, "respawn must be true or false"),
    ],
)
def test_invalid_input_is_rejected_during_planning(tmp_path, text, changes, expected_message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        plan_perception(create_arguments(params_file=tmp_path / "p.yaml", **changes))


def test_replay_records_only_with_clips_directory(drive_bag):
    options = {
        "bag": drive_bag,
        "points": "",
        "image": "",
        "rate": 2,
        "loop": "false",
        "rviz": "true",
    }
    plan, player_arguments = plan_replay(create_arguments(**options, clips=""))
    assert [node.name for node in plan.nodes] == ["lidar_detector", "corner_case_monitor"]
    assert (plan.use_sim_time, plan.rviz_arguments) == (True, ("-f", "lidar"))
    assert player_arguments[-3:] == ["--sensor", "lidar", "/lidar/points"]
    assert plan_replay(create_arguments(**options, clips="c"))[0].nodes[-1].parameters == {
        "directory": "c"
    }


def test_replay_reports_unreadable_bag(tmp_path):
    arguments = create_arguments(bag=tmp_path / "absent", points="", image="")
    with pytest.raises(InputError, match=r"^[^\n]*absent does not exist$"):
        plan_replay(arguments)


def test_launch_applies_sections_of_its_namespace(tmp_path, caplog):
    (path := tmp_path / "p.yaml").write_text(
        "/front/recorder: {ros__parameters: {topics: [a]}}\n"
        "/rear/recorder: {ros__parameters: {topics: [b]}}"
    )

    def get_first_topic(namespace):
        plan = plan_perception(
            create_arguments(params_file=path, image="/cam", namespace=namespace)
        )
        return plan.nodes[-1].parameters["topics"][0]

    assert [*map(get_first_topic, ("front", "rear", "side"))] == ["a", "b", "/os/points"]
    assert len(caplog.messages) == 1
    assert "/front/recorder has no effect in the namespace /side" in caplog.text


def test_replay_applies_sections_of_vehicle_namespace(drive_bag, tmp_path):
    (path := tmp_path / "p.yaml").write_text("/car/lidar_detector: {ros__parameters: {model: m}}")
    arguments = create_arguments(
        bag=drive_bag, points="", image="", rate=1, loop=0, clips="", params_file=path
    )
    del arguments["namespace"]  # which replay.launch.py does not declare
    assert plan_replay(arguments)[0].nodes[0].parameters == {"model": "m"}
