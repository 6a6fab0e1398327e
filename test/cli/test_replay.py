"""`replay` and `convert`, and the behaviour that all commands share."""

import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from factories import SECOND_NS, make_cloud_messages, read_payloads, write_bag, write_kitti

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Topic
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import decode_corner_case, decode_objects
from calib_perception.messages.sensor_data import decode_cloud

NO_ENTROPY = "-p", "corner_case_monitor.entropy.enabled:=false"


def test_replay_flags_fault_and_clip_reproduces_it(command, drive_bag, scans, tmp_path):
    windows = "-p", "recorder.seconds_before:=0.3", "-p", "recorder.seconds_after:=0.2"
    command("replay", drive_bag, "-o", tmp_path / "out", *NO_ENTROPY, *windows)
    bag = tmp_path / "out/bag"

    objects = read_payloads(bag, topics.OBJECTS)
    assert [decode_objects(data).header for data in objects] == [scan.header for scan in scans]
    assert (
        len(read_payloads(bag, topics.DETECTIONS)) == len(read_payloads(bag, topics.MARKERS)) == 12
    )
    assert read_payloads(bag, topics.LIDAR_LABELS) == read_payloads(drive_bag, topics.LIDAR_LABELS)
    (case,) = map(decode_corner_case, read_payloads(bag, topics.CORNER_CASES))
    assert (case.header, case.reasons[0].criterion) == (scans[6].header, "point_loss")

    (clip,) = (tmp_path / "out/clips").iterdir()
    assert read_payloads(clip, topics.POINTS) == read_payloads(drive_bag, topics.POINTS)[3:9]
    command("replay", clip, "-o", tmp_path / "second", *NO_ENTROPY)
    assert read_payloads(tmp_path / "second/bag", topics.OBJECTS) == objects[3:9]
    (replayed,) = map(
        decode_corner_case, read_payloads(tmp_path / "second/bag", topics.CORNER_CASES)
    )
    assert replayed.header == case.header


def test_score_threshold_filters_detections_but_not_objects(command, drive_bag, tmp_path):
    threshold = "-p", "lidar_detector.score_threshold:=0.9"
    command("replay", drive_bag, "-o", tmp_path / "out", "--end", 0, *threshold)
    (objects,) = read_payloads(tmp_path / "out/bag", topics.OBJECTS)
    (detections,) = read_payloads(tmp_path / "out/bag", topics.DETECTIONS)
    scores = decode_objects(objects).scores
    published = cdr.decode_message(detections, cdr.DETECTIONS).detections
    assert [d.results[0].hypothesis.score for d in published] == scores[scores >= 0.9].tolist()
    assert 0 < len(published) < len(scores)


def test_replay_accepts_any_topic_name_and_skips_invalid_frame(command, scans, tmp_path, caplog):
    messages = make_cloud_messages(scans[4:7], "/os/points")
    messages[0] = replace(messages[0], data=messages[0].data[:1000])
    output = command(
        "replay", write_bag(tmp_path / "in", messages), "-o", tmp_path / "out", *NO_ENTROPY
    )
    assert "frames 2, skipped as bad 1" in output
    assert "skipped the frame at 1.400 s" in caplog.text
    (clip,) = (tmp_path / "out/clips").iterdir()
    assert len(read_payloads(clip, "/os/points")) == 3


def test_replay_writes_one_directory_per_input(command, drive_bag, tmp_path):
    command("replay", drive_bag, drive_bag / "drive.mcap", "-o", tmp_path / "out", "--end", 0)
    assert sorted(p.parent.name for p in tmp_path.glob("out/*/bag")) == ["1_drive", "2_drive"]


@pytest.mark.parametrize(
    ("topic", "cause"),
    [
        (Topic("/chatter", "std_msgs/msg/String"), "It holds /chatter (std_msgs/msg/String, 1 m"),
        (Topic.from_name(topics.POINTS), "could be used: the 4 bytes are not a whole sensor_msgs"),
    ],
)
def test_replay_without_valid_frame_fails_without_output(command, tmp_path, topic, cause):
    bag = write_bag(tmp_path / "in", [Message(topic, SECOND_NS, b"junk")])
    assert cause in command("replay", bag, "-o", tmp_path / "out", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("name", ["replay", "demo", "convert", "evaluate", "calibrate"])
def test_missing_input_or_existing_output_is_rejected(command, tmp_path, name):
    output = command(name, tmp_path / "absent", "-o", tmp_path / "out", status=2)
    assert "absent does not exist" in output
    (tmp_path / "taken").write_text("mine")
    kitti = write_kitti(tmp_path / "kitti")
    assert "taken already exists" in command(name, kitti, "-o", tmp_path / "taken", status=2)
    assert (tmp_path / "taken").read_text() == "mine"


def test_convert_preserves_points_and_labels(command, tmp_path):
    kitti = write_kitti(tmp_path / "kitti", ["0", "1"])
    (kitti / "label_2/1.txt").unlink()
    output = command("convert", kitti, "-o", tmp_path / "bag")
    assert "2  /lidar/points" in output
    assert "1  /ground_truth/lidar" in output
    counts = {topic.name: count for topic, count in Bag(tmp_path / "bag").message_counts.items()}
    assert counts == {topics.POINTS: 2, topics.LIDAR_LABELS: 1, topics.LIDAR_LABEL_INFO: 1}
    cloud = decode_cloud(read_payloads(tmp_path / "bag", topics.POINTS)[0])
    assert cloud.points[1].tolist() == [5, 6, 7]


def test_help_does_not_import_numpy():
    arguments = [sys.executable, "-X", "importtime", "-m", "calib_perception", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "replay" in result.stdout
    assert "argparse" in result.stderr
    assert "numpy" not in result.stderr


def test_unwritable_clip_does_not_affect_output_bag(command, drive_bag, tmp_path, caplog):
    output = command(
        "replay", drive_bag, "-o", tmp_path / "out", "-p", "recorder.free_space_floor:=1e7"
    )
    assert "clips 0, clips that could not be written 1" in output
    assert "free_space_floor" in caplog.text
    assert len(read_payloads(tmp_path / "out/bag", topics.OBJECTS)) == 12


def test_clips_are_deleted_when_output_bag_needs_space(command, drive_bag, tmp_path, monkeypatch):
    def measure_free_space(_):
        used = sum(path.stat().st_size for path in tmp_path.rglob("*.mcap"))
        free_sizes.append(8 * 10**6 - used)
        return SimpleNamespace(free=free_sizes[-1])

    free_sizes = []
    monkeypatch.setattr(shutil, "disk_usage", measure_free_space)
    command("replay", drive_bag, "-o", tmp_path / "out", "-p", "recorder.free_space_floor:=0")
    assert min(free_sizes) < 4 * 10**6 < measure_free_space(tmp_path).free
    assert len(read_payloads(tmp_path / "out/bag", topics.OBJECTS)) == 12
