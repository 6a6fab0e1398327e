"""`calib-perception doctor`: check this machine and its sensors, or run the acceptance test."""

import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from calib_perception.cli.options import build_selection, load_settings
from calib_perception.doctor.acceptance import check_engine
from calib_perception.doctor.checks import (
    FAIL,
    Finding,
    check_buffers,
    check_gpu,
    check_install,
    check_model,
)
from calib_perception.doctor.sensors import check_sensors, select_sensor_topics
from calib_perception.errors import InputError, RuntimeFailure
from calib_perception.offline.inputs import find_sensors, open_input
from calib_perception.settings.sensors import INPUT_TOPICS, LIDAR, resolve_sensors
from calib_perception.utils.files import require_new_path, write_json

_DEFAULT_FRAME_BYTES = 6_300_000  # a scan of 131,072 points, or a 1080p image


def run(arguments: Namespace) -> None:
    """Print each finding as it is made. Raise RuntimeFailure if a check failed."""
    if arguments.output:
        require_new_path(arguments.output)
    findings = []
    for finding in (_run_acceptance_test if arguments.accept else _check_vehicle)(arguments):
        print(finding, flush=True)
        findings.append(finding)
    if arguments.output:
        write_json(arguments.output, list(map(asdict, findings)))
    if failure_count := sum(finding.verdict == FAIL for finding in findings):
        raise RuntimeFailure(f"{failure_count} of the checks failed")


def _check_vehicle(arguments: Namespace) -> Iterator[Finding]:
    if not 0 < arguments.seconds <= 3600:
        raise InputError(f"--seconds {arguments.seconds:g} must be in (0, 3600]")
    settings, selection = load_settings(arguments), build_selection(arguments)
    install_findings = list(check_install())
    yield from (*install_findings, *check_gpu())
    input_topics = INPUT_TOPICS if selection.use_camera else {LIDAR: INPUT_TOPICS[LIDAR]}
    yield from map(check_model, resolve_sensors(settings, input_topics))
    frame_bytes, environment = 0, dict(os.environ)  # before the survey adds our DDS profile
    if all(finding.verdict != FAIL for finding in install_findings):
        from calib_perception.doctor.survey import survey_topics

        names = [name for name in (selection.lidar_topic, selection.image_topic) if name]
        names = names or [sensor.topic for sensor in settings.sensors]
        survey = survey_topics(arguments.seconds, lambda types: select_sensor_topics(types, names))
        yield from check_sensors(survey, names, settings.lidar_detector.base_frame)
        frame_bytes = max((len(t.latest_frame or b"") for t in survey.topics.values()), default=0)
    yield from check_buffers(environment, frame_bytes or _DEFAULT_FRAME_BYTES)


def _run_acceptance_test(arguments: Namespace) -> Iterator[Finding]:
    recording, selection = open_input(arguments.accept), build_selection(arguments)
    for sensor, topic in find_sensors(recording, load_settings(arguments), selection).items():
        yield from check_engine(recording, selection, sensor, topic)
