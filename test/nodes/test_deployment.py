"""The live nodes with misconfigured drivers, large clouds, bags and Autoware messages."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from factories import ROOT, make_cloud_messages
from graph_client import start_graph

from calib_perception.bags.recording import Topic
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import PlannedNode

pytestmark = pytest.mark.usefixtures("ros_environment")
DETECTOR = "lidar_detector"


def start_detector(*ros_arguments, **parameters):
    nodes, outputs = (
        [PlannedNode(DETECTOR, DETECTOR, parameters)],
        [Topic.from_name(topics.OBJECTS)],
    )
    return start_graph(Settings(), nodes, outputs, ros_arguments=ros_arguments)


def test_diagnostics_distinguish_causes_of_missing_input():
    with start_detector(reliability="reliable") as client:
        client.wait_for_problem(DETECTOR, "nothing publishes /lidar/points")
        client.player.advertise(Topic.from_name(topics.POINTS))
        client.wait_for_problem(DETECTOR, "a publisher is matched. If it is sending, shared memory")
        client.player.advertise(Topic.from_name(topics.POINTS), reliable=False)
        client.wait_for_problem(DETECTOR, "is best effort, and reliability is set to reliable")
    with start_detector() as client:
        client.player.advertise(Topic(topics.POINTS, "sensor_msgs/msg/LaserScan"))
        client.wait_for_problem(
            DETECTOR, "is sensor_msgs/msg/LaserScan, not sensor_msgs/msg/PointCloud2. A planar"
        )


def test_six_megabyte_best_effort_clouds_with_clock_skew_are_processed(scans):
    (cloud,) = make_cloud_messages(
        [replace(scans[0], points=np.resize(scans[0].points, (400_000, 4)))]
    )
    with start_detector() as client:
        client.player.advertise(cloud.topic, reliable=False)
        client.wait_for_problem(DETECTOR, "though a publisher is matched")
        client.player.wait_until_ready()
        for _ in range(5):
            client.publish_and_wait(topics.POINTS, cloud.data, [topics.OBJECTS])
        values = client.wait_for_status(DETECTOR).values
    assert float(values["stamps less the clock (s)"]) < -86400
    assert (values["points"], values["frames skipped as stale"]) == ("400000", 0)
    assert 0 < float(values["latency (ms)"]) <= float(values["worst recent latency (ms)"])


def test_unknown_parameter_is_rejected_only_if_addressed_to_node(tmp_path, capfd):
    for name, section in (("wildcard", "/**"), ("addressed", "/**/lidar_detector")):
        (tmp_path / name).write_text(f"{section}: {{ros__parameters: {{score_treshold: 1}}}}")
    (tmp_path / "typo").write_text("lidar_detecter: {ros__parameters: {score_threshold: 1.0}}")
    with start_detector("--params-file", tmp_path / "wildcard", "--params-file", tmp_path / "typo"):
        stderr = capfd.readouterr().err
        assert "no parameter score_treshold" in stderr
        assert "/lidar_detecter does not apply to lidar_detector" in stderr
    for arguments in (["--params-file", tmp_path / "addressed"], ["-p", "score_treshold:=1"]):
        with pytest.raises(InputError, match="status 2"), start_detector(*arguments):
            pass
        assert "did you mean score_threshold" in capfd.readouterr().err


def test_bag_player_waits_for_nodes_and_counts_frames(drive_bag):
    command = [sys.executable, ROOT / "scripts/bag_player", drive_bag, "--rate", "0.5"]
    command += ["--wait-for", DETECTOR, "--sensor", "lidar", topics.POINTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with start_detector("-p", "use_sim_time:=true") as client:
                client.wait_until(lambda: process.poll() is not None, 60)
                values = client.wait_for_status(DETECTOR).values
        finally:
            process.kill()
        stdout = process.stdout.read()
    assert f"lidar: 12 played, {values['frames processed']} processed, 0 bad" in stdout
    assert values["frames processed"] + values["frames skipped as stale"] == 12
    assert abs(float(values["stamps less the clock (s)"])) < 0.5
    assert cdr.decode_message(client.received[topics.OBJECTS][-1], cdr.OBJECTS).objects


@pytest.mark.parametrize(
    "script", [path.name for path in sorted(ROOT.glob("scripts/*")) if "-" not in path.name]
)
def test_import_error_names_interpreter(tmp_path, script):
    (tmp_path / "rosbags.py").write_text("import missing_here")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, ROOT / "scripts" / script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.split(";")[0] == f"error: {sys.executable} has no missing_here"


def test_calibrator_accepts_detectors_autoware_output(scans, detector_map):
    pytest.importorskip("autoware_perception_msgs.msg")
    remappings = {"detections": "lidar/detected_objects"}
    nodes = [
        PlannedNode(DETECTOR, DETECTOR, {"autoware": True}),
        PlannedNode("calibrator", "calibrator", {"calibration": str(detector_map)}, remappings),
    ]
    output, (cloud,) = (
        Topic(topics.CALIBRATED_AUTOWARE, cdr.AUTOWARE),
        make_cloud_messages(scans[:1]),
    )
    with start_graph(Settings(), nodes, [output], [cloud.topic]) as client:
        client.publish_until_received(topics.POINTS, cloud.data, output.name)
        assert client.wait_for_status("calibrator").values["variance by the tracks, over ours"]
    assert len(cdr.decode_message(client.received[output.name][0], cdr.AUTOWARE).objects) > 10
