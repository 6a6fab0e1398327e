"""Tests of the reader for KITTI's tracking layout."""

import numpy as np
import pytest
from factories import KITTI_CALIBRATION, KITTI_LABELS, read_payloads

from calib_perception.bags.reader import Bag
from calib_perception.ground_truth import Difficulty
from calib_perception.messages import cdr, topics
from calib_perception.offline.inputs import open_input
from calib_perception.offline.labels import read_labels

CAR, _, DONT_CARE = KITTI_LABELS.splitlines()
LABELS = f"0 0 {CAR}\n0 -1 {DONT_CARE}\n3 1 {CAR.replace('Car 0.00', 'Person 1')}\n"
RESULTS_3D = f"0 -1 {CAR} 0.9\n1 -1 {CAR} 0.2\n"
RESULTS_2D = "0 -1 Car -1 -1 -10 500 150 600 220 -1 -1 -1 -1000 -1000 -1000 -10 0.7\n"


@pytest.fixture
def root(tmp_path):
    calibration = KITTI_CALIBRATION.replace("R0_rect:", "R_rect").replace("_to_cam:", "_cam")
    texts = {
        "label_02": LABELS,
        "calib": calibration,
        "Point-RCNN": RESULTS_3D,
        "rrc/data": RESULTS_2D,
    }
    for directory, text in texts.items():
        (tmp_path / "set" / directory).mkdir(parents=True)
        for sequence in ("0000", "0007"):
            (tmp_path / "set" / directory / f"{sequence}.txt").write_text(text)
    return tmp_path / "set"


def read_messages(bag, topic, type_name=cdr.DETECTIONS):
    return [cdr.decode_message(data, type_name) for data in read_payloads(bag, topic)]


@pytest.mark.parametrize("text", [LABELS, "\ufeff" + LABELS.upper().replace("\n", " \r\n\r\n")])
def test_every_frame_has_3d_and_2d_labels(command, root, tmp_path, text):
    (root / "label_02/0000.txt").write_bytes(text.encode())
    command("convert", root, "-o", tmp_path / "bag")
    frames_3d, frames_2d = (
        list(read_labels(Bag(tmp_path / "bag"), is_3d).values()) for is_3d in (True, False)
    )
    assert [frame.classes.tolist() for frame in frames_3d] == [
        ["car"],
        [],
        [],
        ["person_sitting"],
    ] * 2
    assert [frame.drive for frame in frames_2d] == ["set/0000"] * 4 + ["set/0007"] * 4
    assert [frame.follows_previous for frame in frames_3d] == [False, True, True, True] * 2
    assert frames_3d[0].boxes[0] == pytest.approx([20, 2, -1, 4, 1.8, 1.5, 0], abs=1e-6)
    assert frames_3d[3].difficulties == Difficulty.HARD
    assert frames_2d[0].boxes.tolist() == [[550, 185, 100, 70]]
    assert frames_2d[0].view.contains_points(np.array([[150, 180], [550, 185]])).tolist() == [
        False,
        True,
    ]


def test_result_directory_becomes_topic_with_one_message_per_frame(command, root, tmp_path):
    (root / "velodyne/0007").mkdir(parents=True)
    np.ones(8, "<f4").tofile(root / "velodyne/0007/000001.bin")
    command("convert", root, "-o", bag := tmp_path / "bag")
    frames_3d = read_messages(bag, "/point_rcnn/detections")
    frames_2d = read_messages(bag, "/rrc/detections", cdr.DETECTIONS_2D)
    assert [len(array.detections) for array in frames_3d] == [1, 1, 0, 0] * 2
    assert (
        frames_3d[0].detections[0].bbox
        == read_messages(bag, topics.LIDAR_LABELS)[0].detections[0].bbox
    )
    assert frames_3d[0].detections[0].results[0].hypothesis.score == 0.9
    assert frames_2d[0].detections[0].bbox.center.position.x == 550
    assert frames_2d[0].header.frame_id == "camera"
    assert read_messages(bag, topics.POINTS, cdr.POINT_CLOUD)[0].header == frames_3d[5].header


def test_external_results_may_be_logits_and_omit_sequences(command, root, tmp_path):
    (tmp_path / "external").mkdir()
    (tmp_path / "external/0007.txt").write_text(
        RESULTS_3D.replace(" 0.9\n", " 0\n").replace(" 0.2\n", " -9\n")
    )
    command("convert", root, "--results", tmp_path / "external", "-o", tmp_path / "bag")
    first, *others = read_messages(tmp_path / "bag", "/external/detections")
    assert (first.detections[0].results[0].hypothesis.score, len(others)) == (0.5, 3)


@pytest.mark.parametrize(
    ("file", "text", "expected_error"),
    [
        ("label_02/0007.txt", CAR, "0007.txt, line 1: expected a frame index"),
        ("label_02/0007.txt", f"99999999999 0 {CAR}", "maximum 1000000"),
        ("Point-RCNN/0007.txt", LABELS, "15 numbers, got 17 tokens"),
        ("Point-RCNN/0007.txt", RESULTS_2D, "mixes results with and without a 3D size"),
        ("label_02/0007.txt", "\n", "0007.txt is empty"),
        ("calib/0007.txt", "", "R0_rect needs 9"),
    ],
)
def test_invalid_file_is_reported_and_no_bag_is_written(
    command, root, tmp_path, file, text, expected_error
):
    (root / file).write_text(text)
    assert expected_error in command("convert", root, "-o", tmp_path / "bag", status=2)
    assert not (tmp_path / "bag").exists()


def test_file_suffixes_are_case_insensitive(root):
    expected = open_input(root).message_counts
    for path in list(root.rglob("0007.txt")):
        path.rename(path.with_suffix(".TXT"))
    assert open_input(root).message_counts == expected
