"""Settings validation, parameter files and `-p` assignments."""

import pytest
from factories import ROOT

from calib_perception.errors import InputError
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.parameter_files import (
    apply_assignment,
    apply_parameter_file,
    dump_parameter_file,
)
from calib_perception.settings.reference import render_reference_page


@pytest.fixture
def load_settings(tmp_path):
    def load_text(text):
        (tmp_path / "p.yaml").write_bytes(text.encode())
        return apply_parameter_file(Settings(), tmp_path / "p.yaml")

    return load_text


def test_shipped_parameter_file_equals_defaults():
    assert apply_parameter_file(Settings(), ROOT / "config/perception.yaml") == Settings()


def test_reference_page_is_current():
    assert (ROOT / "docs/parameters.md").read_text() == render_reference_page()


def test_settings_round_trip_through_parameter_file(load_settings):
    settings = replace_settings(
        Settings(), {"recorder.topics": ["a"], "recorder.directory": "1: é #"}
    )
    assert load_settings(dump_parameter_file(settings.recorder)) == settings


@pytest.mark.parametrize(
    "text",
    [
        "recorder: {ros__parameters: {seconds_after: 10}}",
        "/**/recorder: {ros__parameters: {seconds_after: 1e1, use_sim_time: true}}",
        "/recorder: {ros__parameters: {seconds_after: 10.0, start_type_description_service: true}}",
        "/front:\n  recorder: {ros__parameters: {seconds_after: 10.0}}",
        "/**: {ros__parameters: {seconds_after: 10, for_another_node: 1}}",
        "recorder: {ros__parameters: {seconds_after: 10}}\n"
        "/**: {ros__parameters: {seconds_after: 1}}",
        "\ufeffrecorder:\r\n\r\n  ros__parameters:\r\n    seconds_after: 10\r\n",
        "other: {ros__parameters: {x: 1}}\nrecorder: {ros__parameters: {seconds_after: 10}}",
    ],
)
def test_parameter_file_syntax_variants_are_accepted(load_settings, text):
    assert load_settings(text) == replace_settings(Settings(), {"recorder.seconds_after": 10.0})


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("recorder: {ros__parameters: {seconds_afer: 1}}", "did you mean recorder.seconds_after"),
        ("recorder: {seconds_after: 1}", "must have the form"),
        ("logger: {ros__parameters: {seconds_after: 1}}", "has no parameters for"),
        ("recorder: [", "not valid YAML"),
        ("", "must have the form"),
    ],
)
def test_invalid_parameter_file_is_rejected(load_settings, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_settings(text)


def test_assignment_is_parsed_as_setting_type():
    assert apply_assignment(Settings(), "recorder.directory:=2024").recorder.directory == "2024"
    assert apply_assignment(Settings(), "recorder.topics:=[a, /b]").recorder.topics == ("a", "/b")
    settings = apply_assignment(Settings(), "corner_case_monitor.entropy.enabled:=false")
    assert settings.corner_case_monitor.entropy.enabled is False


@pytest.mark.parametrize(
    ("assignment", "expected_message"),
    [
        ("lidar_detector.score_threshold:=1.5", "a number from 0 to 1, not 1.5"),
        ("lidar_detector.score_threshold:=.nan", "a number from 0 to 1"),
        ("lidar_detector.score_threshold:=true", "a number from 0 to 1"),
        ("lidar_detector.threads:=1.5", "an integer"),
        ("lidar_detector.runtime:=gpu", "one of auto, tensorrt, torch, cpu"),
        ("recorder.topics:=[1]", "a list of strings"),
        ("recorder.topics=[a]", "NODE.NAME:=VALUE"),
    ],
)
def test_invalid_assignment_error_states_constraint(assignment, expected_message):
    with pytest.raises(InputError, match=expected_message):
        apply_assignment(Settings(), assignment)


def test_repeated_sections_merge_and_choices_ignore_case(load_settings):
    first = "lidar_detector: {ros__parameters: {runtime: CPU, body: {rear: 1}}}\n"
    second = "lidar_detector: {ros__parameters: {calibration: None, body: {front: 2}}}"
    settings = load_settings(first + second).lidar_detector
    assert (settings.runtime, settings.calibration, settings.body.rear, settings.body.front) == (
        "cpu",
        "none",
        1,
        2,
    )


def test_class_thresholds_are_parsed_and_validated():
    settings = apply_assignment(
        Settings(), "calibrator.class_thresholds:=Car = 1, bus=.25,"
    ).calibrator
    assert settings.get_thresholds(["car", "van", "bus"]) == [1, 0, 0.25]
    with pytest.raises(InputError, match="names bus; the classes are car"):
        settings.require_classes(["car"])
    for text in ("car", "car=2", "car=nan", "car=0,5", "car=0.1, car=0.2"):
        with pytest.raises(InputError, match="CLASS=SCORE"):
            apply_assignment(Settings(), f"calibrator.class_thresholds:={text}")
