"""`doctor` and its acceptance test."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from factories import make_car_box, make_cloud_messages, make_detections, make_tf_static_message

from calib_perception.bags.recording import Topic
from calib_perception.cli.main import main
from calib_perception.doctor.acceptance import compare_detections
from calib_perception.doctor.checks import FAIL, OK, WARN, check_buffers
from calib_perception.errors import InputError
from calib_perception.messages import cdr


def test_doctor_checks_published_sensor_topics(ros_environment, scans, tmp_path):
    from calib_perception.playback.player import open_player

    (cloud,) = make_cloud_messages(scans[:1], "/os/points")
    extrinsics = make_tf_static_message(("base_link", "lidar", (0, 0, 1.7), (0, 0, 0, 1)))
    command = [sys.executable, "-m", "calib_perception", "doctor", "-o", tmp_path / "d.json"]
    with open_player({}) as player:
        for topic in (
            extrinsics.topic,
            Topic("/silent", cdr.POINT_CLOUD),
            Topic("/bad", cdr.POINT_CLOUD),
        ):
            player.advertise(topic)
        player.advertise(cloud.topic, reliable=False)
        player.publish(extrinsics.topic.name, extrinsics.data)

        def publish_and_poll():
            player.publish("/os/points", cloud.data)
            player.publish("/bad", cloud.data[:1000])
            return doctor.poll() is not None

        with subprocess.Popen([*command, "--seconds", "4"]) as doctor:
            assert player.spin(120, until=publish_and_poll)
    findings = json.loads((tmp_path / "d.json").read_text())

    def get_verdict(phrase):
        (match,) = (finding for finding in findings if phrase in finding["text"])
        assert bool(match["fix"]) == (match["verdict"] != OK)
        return match["verdict"]

    assert doctor.returncode == 1
    assert get_verdict("/silent is silent") == get_verdict("/bad cannot be read") == FAIL
    assert get_verdict("/os/points is best effort") == get_verdict("'lidar' is linked") == OK
    assert get_verdict("returns of x:f4@0") == get_verdict("; model ") == OK
    assert get_verdict("days behind") == WARN


def test_small_socket_buffer_finding_has_sysctl_command(tmp_path):
    (sysctl_directory := tmp_path / "proc/sys/net/core").mkdir(parents=True)
    (sysctl_directory / "rmem_max").write_text("212992\n")
    (sysctl_directory / "wmem_max").write_text("9000000\n")
    profile, receive_buffer, send_buffer = check_buffers({}, 6_000_000, tmp_path)
    assert "export FASTRTPS_DEFAULT_PROFILES_FILE=" in profile.fix
    assert "sysctl -w net.core.rmem_max=33554432" in receive_buffer.fix
    assert send_buffer.verdict == OK


def test_accept_measures_runtime_on_bag(capsys, drive_bag, tmp_path):
    status = main(["doctor", "--accept", str(drive_bag), "--every", "3", "-o", str(tmp_path / "a")])
    findings = json.loads((tmp_path / "a").read_text())
    verdicts = {finding["subject"]: finding["verdict"] for finding in findings}
    assert status == (verdicts.pop("latency") == FAIL)
    assert verdicts == dict.fromkeys(["lidar", "memory", "objects", "scores", "variances"], OK)
    assert "4 frames of /lidar/points" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("perturb", "subject"),
    [
        (lambda frame: replace(frame, scores=frame.scores - 0.05), "scores"),
        (lambda frame: replace(frame, covariances=frame.covariances * 1.2), "variances"),
        (lambda frame: frame.select(np.arange(25)), "objects"),
    ],
)
def test_compare_fails_on_deviation_from_reference(perturb, subject):
    reference = make_detections([make_car_box(6 * index) for index in range(30)])
    findings = compare_detections([perturb(reference)], [reference])
    assert [finding.subject for finding in findings if finding.verdict == FAIL] == [subject]
    with pytest.raises(InputError, match="hold 0 objects"):
        list(compare_detections([reference.drop_objects()], [reference.drop_objects()]))
