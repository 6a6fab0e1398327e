"""`demo`, with the live nodes and offline."""

import subprocess
import sys

import pytest
from factories import make_cloud_messages, read_payloads, write_bag

from calib_perception.messages import topics
from calib_perception.messages.objects import decode_corner_case

pytestmark = pytest.mark.usefixtures("ros_environment")


def read_criteria(bag):
    cases = map(decode_corner_case, read_payloads(bag, topics.CORNER_CASES))
    return {reason.criterion for case in cases for reason in case.reasons}


def test_demo_records_clip_of_injected_fault(command, tmp_path):
    directory = tmp_path / "out"
    output = command("demo", "-o", directory)
    assert "80 played" in output
    assert "live nodes" in output
    assert "point_loss" in read_criteria(directory / "bag")
    assert any("point_loss" in read_criteria(clip) for clip in (directory / "clips").iterdir())
    assert len(read_payloads(directory / "bag", topics.LIDAR_LABELS)) == 80
    assert "lost their returns" in (directory / "report.html").read_text()


@pytest.mark.parametrize("mode", ["live nodes", "offline pipeline"])
def test_demo_without_corner_case_triggers_replayable_clip(
    command, scans, tmp_path, monkeypatch, mode
):
    if mode == "offline pipeline":
        monkeypatch.setitem(sys.modules, "rclpy", None)
    bag = write_bag(tmp_path / "in", make_cloud_messages(scans[:4], "/os/points"))
    no_entropy = "-p", "corner_case_monitor.entropy.enabled:=false"
    output = command("demo", bag, "-o", tmp_path / "out", *no_entropy)
    assert "the manual trigger was called" in output
    assert mode in (tmp_path / "out/report.html").read_text()
    (clip,) = (tmp_path / "out/clips").iterdir()
    assert read_criteria(clip) == {"manual"}
    assert "skipped as bad 0" in command("replay", clip, "-o", tmp_path / "replayed")


def test_sigterm_stops_nodes_and_removes_output(drive_bag, tmp_path):
    arguments = [sys.executable, "-m", "calib_perception", "demo", drive_bag, "-o", tmp_path / "o"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as demo:
        next(line for line in demo.stderr if line.startswith("playing"))
        demo.terminate()
        _, stderr = demo.communicate(timeout=60)  # the pipe stays open while any node is running
    assert demo.returncode == 1
    assert "Traceback" not in stderr
    assert not list(tmp_path.iterdir())
