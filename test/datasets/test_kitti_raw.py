"""Tests of the reader for KITTI's raw drives."""

import numpy as np
import pytest

from calib_perception.bags.reader import Bag
from calib_perception.ground_truth import Difficulty
from calib_perception.offline.labels import read_labels

POSE_XML = (
    "<item><tx>{}</tx><ty>2</ty><tz>-1.75</tz><rx>0</rx><ry>0</ry><rz>0.5</rz><state>1</state>"
    "<occlusion>{}</occlusion><truncation>0</truncation></item>"
)
TRACKLET_XML = (
    "<item><objectType>{}</objectType><h>1.5</h><w>1.8</w><l>4</l><first_frame>{}</first_frame>"
    "<poses><count>2</count><item_version>2</item_version>{}</poses><finished>1</finished></item>"
)
TRACKLETS = f"""<?xml version="1.0" encoding="UTF-8" standalone="yes" ?>
<!DOCTYPE boost_serialization>
<boost_serialization signature="serialization::archive" version="9">
<tracklets class_id="0" tracking_level="0" version="0"><count>2</count>
{TRACKLET_XML.format("Car", 1, POSE_XML.format(20, 0) + POSE_XML.format(-5, 0))}
{TRACKLET_XML.format("Person (sitting)", 1, POSE_XML.format(20, 2))}
</tracklets></boost_serialization>"""
CAMERA_CALIBRATION = """calib_time: 09-Jan-2012 13:57:47
S_rect_02: 1.2e+03 3.75e+02
R_rect_00: 1 0 0 0 1 0 0 0 1
P_rect_02: 700 0 600 0 0 700 180 0 0 0 1 0
"""
TIMESTAMPS = "".join(f"2011-09-26 13:02:25.{index}00000001\n" for index in range(4))


@pytest.fixture
def drive_directory(tmp_path):
    root = tmp_path / "2011_09_26/2011_09_26_drive_0001_sync"
    (root / "velodyne_points/data").mkdir(parents=True)
    for frame in range(3):
        np.ones(8, "<f4").tofile(root / f"velodyne_points/data/{frame:010}.bin")
    (root / "velodyne_points/timestamps.txt").write_text(TIMESTAMPS)
    (root / "tracklet_labels.xml").write_text(TRACKLETS)
    (root.parent / "calib_cam_to_cam.txt").write_text(CAMERA_CALIBRATION)
    (root.parent / "calib_velo_to_cam.txt").write_text("R: 0 -1 0 0 0 -1 1 0 0\nT: 0 -0.1 -0.3\n")
    return root


def test_tracklets_become_labels_with_lidar_timestamps(command, drive_directory, tmp_path):
    command("convert", drive_directory, "-o", tmp_path / "bag")
    labels = read_labels(Bag(tmp_path / "bag"))
    assert list(labels) == [1317042145_000000001 + index * 10**8 for index in range(3)]
    empty, two_objects, behind_camera = labels.values()
    assert (len(empty.boxes), two_objects.drive) == (0, "2011_09_26_drive_0001")
    assert two_objects.classes.tolist() == ["car", "person_sitting"]
    assert two_objects.boxes[0] == pytest.approx([20, 2, -1, 4, 1.8, 1.5, 0.5])
    assert two_objects.difficulties.tolist() == [Difficulty.EASY, Difficulty.HARD]
    assert (two_objects.ignored.tolist(), behind_camera.ignored.tolist()) == (
        [False, False],
        [True],
    )
    assert two_objects.view.contains_points(np.array([[20, 16, 0], [20, 18, 0]])).tolist() == [
        True,
        False,
    ]


def test_dropped_scan_is_gap_and_drive_without_tracklets_is_unlabelled(
    command, drive_directory, tmp_path
):
    (drive_directory / "velodyne_points/data/0000000001.bin").unlink()
    timestamps = TIMESTAMPS.replace(TIMESTAMPS.splitlines()[1], "")
    (drive_directory / "velodyne_points/timestamps.txt").write_text(timestamps)
    command("convert", drive_directory, "-o", tmp_path / "gap")
    labels = read_labels(Bag(tmp_path / "gap")).values()
    assert [frame.follows_previous for frame in labels] == [False] * 2
    (drive_directory / "tracklet_labels.xml").unlink()
    command("convert", drive_directory, "-o", tmp_path / "bag")
    assert list(Bag(tmp_path / "bag").message_counts.values()) == [2]


@pytest.mark.parametrize(
    ("file", "text", "expected_error"),
    [
        ("tracklet_labels.xml", TRACKLETS[:-9], "not valid XML"),
        ("tracklet_labels.xml", TRACKLETS.replace("<h>1.5</h>", ""), "lacks the field 'h'"),
        ("tracklet_labels.xml", TRACKLETS.replace("1.8", "1,8"), "malformed"),
        ("velodyne_points/timestamps.txt", TIMESTAMPS[:30], "no timestamp on line 2"),
        ("velodyne_points/timestamps.txt", TIMESTAMPS[:30] * 3, "not strictly increasing"),
        ("../calib_cam_to_cam.txt", "", "P_rect_02 needs 12"),
    ],
)
def test_invalid_file_error_names_file_and_cause(
    command, drive_directory, tmp_path, file, text, expected_error
):
    (drive_directory / file).write_text(text)
    output = command("convert", drive_directory, "-o", tmp_path / "bag", status=2)
    assert expected_error in output
    assert file.rpartition("/")[2] in output
