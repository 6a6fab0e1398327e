"""Tests of the reader for KITTI's object layout."""

import re

import numpy as np
import pytest
from factories import KITTI_CALIBRATION, KITTI_LABELS, write_kitti
from PIL import Image

from calib_perception.datasets.frames import GAP_NS, PERIOD_NS
from calib_perception.errors import InputError
from calib_perception.ground_truth import Difficulty, LabelledScan
from calib_perception.messages import topics
from calib_perception.messages.rig import update_rig
from calib_perception.messages.sensor_data import decode_cloud
from calib_perception.monitor.disagreement import SensorRig
from calib_perception.offline.inputs import open_input
from calib_perception.offline.labels import read_labels

EXPECTED_BOXES = np.array([[20, 2, -1, 4, 1.8, 1.5, 0], [30, -3, -0.8, 0.8, 0.6, 1.8, -np.pi / 2]])


def read_scans(root):
    recording = open_input(root)
    labels = read_labels(recording)
    clouds = [decode_cloud(message.data) for message in recording.read_messages({topics.POINTS})]
    return [
        LabelledScan(cloud.header, cloud.points, labels.get(cloud.header.stamp_ns))
        for cloud in clouds
    ]


@pytest.mark.parametrize(
    "text",
    [
        KITTI_LABELS,
        "\ufeff" + KITTI_LABELS.replace("\n", " \r\n\r\n"),
        KITTI_LABELS.upper().replace(" ", "\t").rstrip(),
        KITTI_LABELS.replace("\n", " 0.97\n"),
    ],
    ids=["clean", "windows", "upper case", "with scores"],
)
def test_labels_are_transformed_to_lidar_frame(tmp_path, text):
    (scan,) = read_scans(write_kitti(tmp_path, label_text=text))
    assert scan.points[1].tolist() == [5, 6, 7]
    assert scan.truth.classes.tolist() == ["car", "pedestrian"]
    assert scan.truth.boxes == pytest.approx(EXPECTED_BOXES, abs=1e-6)
    assert scan.truth.difficulties.tolist() == [Difficulty.EASY, Difficulty.HARD]
    ahead, behind, beside, in_dont_care = [20, 0, 0], [-20, 0, 0], [5, 20, 0], [20.3, 13, -0.1]
    is_covered = scan.truth.view.contains_points(np.array([ahead, behind, beside, in_dont_care]))
    assert is_covered.tolist() == [True, False, False, False]


def test_labels_behind_camera_imply_full_scan_coverage(tmp_path):
    (scan,) = read_scans(write_kitti(tmp_path, label_text=KITTI_LABELS.replace("19.7", "-19.7")))
    assert scan.truth.view is None


def test_labels_are_unrated_if_all_occlusions_are_unknown(tmp_path):
    (scan,) = read_scans(write_kitti(tmp_path, label_text=re.sub(r"0\.00 \d", "0 3", KITTI_LABELS)))
    assert scan.truth.difficulties.tolist() == [Difficulty.UNRATED] * 2


def test_empty_label_file_has_no_objects_and_missing_file_is_unlabelled(tmp_path):
    write_kitti(tmp_path, ["0", "1"], label_text="")
    (tmp_path / "label_2/1.txt").unlink()
    empty, unlabelled = read_scans(tmp_path)
    assert empty.truth.boxes.shape == (0, 7)
    assert unlabelled.truth is None


@pytest.mark.parametrize(
    "text", ["frame,drive\n000000,a", "Drives\n\nDrive;Frame\r\n a ;0\r\n;\r\n"]
)
def test_drives_csv_accepts_spreadsheet_formatting(tmp_path, text):
    (write_kitti(tmp_path) / "drives.csv").write_text(text)
    assert read_scans(tmp_path)[0].truth.drive == "a"


@pytest.mark.parametrize(
    ("names", "is_consecutive"),
    [(["run_9", "run_10"], True), (["a1", "b2"], False), (["0f", "3c"], False)],
)
def test_frames_are_consecutive_by_numeric_suffix_only(tmp_path, names, is_consecutive):
    _, second = read_scans(write_kitti(tmp_path, names))
    assert second.truth.follows_previous == is_consecutive


def test_only_consecutive_frames_of_one_drive_are_stamped_at_10_hz(tmp_path):
    write_kitti(tmp_path, ["08", "09", "10", "12", "13"])
    (tmp_path / "drives.csv").write_text("frame,drive\n8,a\n9,a\n10,a\n12,a\n13,b\n")
    scans = read_scans(tmp_path)
    assert (
        np.diff([scan.header.stamp_ns for scan in scans]).tolist() == [PERIOD_NS] * 2 + [GAP_NS] * 2
    )
    assert [scan.truth.follows_previous for scan in scans] == [False, True, True, False, False]
    assert [scan.truth.drive for scan in scans] == list("aaaab")


@pytest.mark.parametrize(
    ("file", "content", "expected_error"),
    [
        ("velodyne/000000.bin", "x" * 20, "20 bytes, not a multiple of 16"),
        ("label_2/000000.txt", "\nCar 1 2 3", "line 2: expected a class and 14 numbers, got 3"),
        ("label_2/000000.txt", KITTI_LABELS.replace("19.7", "19,7"), "line 1: .*19,7"),
        ("label_2/000000.txt", KITTI_LABELS.replace("19.7", "nan"), "line 1: .*NaN"),
        ("label_2/000000.txt", KITTI_LABELS.replace("1.5 1.8 4.0", "0 0 0"), "has no 3D size"),
        ("calib/000000.txt", KITTI_CALIBRATION.replace("R0_rect", "R9"), "R0_rect needs 9"),
        ("calib/000000.txt", KITTI_CALIBRATION.replace("700", "0"), "P2 is singular"),
        ("drives.csv", "frame,drive\n7,a", "has no drive for frame 000000"),
        ("drives.csv", "0,a", "needs a header"),
    ],
)
def test_invalid_file_error_names_file_and_cause(tmp_path, file, content, expected_error):
    (write_kitti(tmp_path) / file).write_text(content)
    with pytest.raises(InputError, match=f"{file}.*{expected_error}"):
        read_scans(tmp_path)


def test_calibration_file_yields_camera_info_and_static_transform(tmp_path):
    root, rig = write_kitti(tmp_path, ["0", "1"]), SensorRig()
    (root / "image_2").mkdir()
    for name in "01":
        Image.new("RGB", (1200, 360)).save(root / f"image_2/{name}.png")
    messages = list(open_input(root).read_messages({topics.CAMERA_INFO, topics.STATIC_TRANSFORMS}))
    for message in messages:
        update_rig(rig, message.topic.type, message.data)
    intrinsics, extrinsics = rig.lookup_camera("velodyne", "camera")
    assert (len(messages), intrinsics.size) == (3, (1200, 360))
    pixel = intrinsics.project_raw(extrinsics.apply(EXPECTED_BOXES[:1, :3]))[0]
    assert pixel == pytest.approx([600 - 700 * 2 / 19.7, 180 + 700 * 0.9 / 19.7])


@pytest.mark.parametrize(
    "text",
    [
        "frame;drive\n0;Karlsruhe,\xa0north\n1;Karlsruhe, south\n",
        "frame\tdrive\r\n0\tKarlsruhe, north\r\n1\tKarlsruhe, south\r\n",
        'frame, drive, note\n0, "Karlsruhe, north", a;b\n1,"Karlsruhe, south","two\nlines"\n',
    ],
)
def test_drives_csv_is_split_only_at_header_delimiter(tmp_path, text):
    (write_kitti(tmp_path, ["000000", "000001"]) / "drives.csv").write_bytes(text.encode())
    drives = [scan.truth.drive for scan in read_scans(tmp_path)]
    assert drives == ["Karlsruhe, north", "Karlsruhe, south"]


@pytest.mark.parametrize(
    ("rows", "expected_error"),
    [("0,Karlsruhe, north", "more cells than columns"), ("0,a\n00,b", "two different rows")],
)
def test_drives_csv_rejects_ambiguous_row(tmp_path, rows, expected_error):
    (write_kitti(tmp_path) / "drives.csv").write_text(f"frame,drive\n{rows}")
    with pytest.raises(InputError, match=expected_error):
        open_input(tmp_path)


def test_file_suffixes_are_case_insensitive(tmp_path):
    (write_kitti(tmp_path, ["000000", "000001"]) / "drives.csv").write_text("frame,drive\n0,a\n1,b")
    for path in [*tmp_path.glob("*/000001.*"), tmp_path / "drives.csv"]:
        path.rename(path.with_suffix(path.suffix.upper()))
    scans = read_scans(tmp_path)
    assert [(scan.truth.drive, len(scan.truth.boxes)) for scan in scans] == [("a", 2), ("b", 2)]
    (tmp_path / "label_2/000001.txt").touch()
    with pytest.raises(InputError, match="differ only in case"):
        open_input(tmp_path)
