"""Exporting the frames of kept clips, and reading them back as a data set."""

import json

import numpy as np
import pytest
from factories import HEADER, make_car_box, write_bag
from PIL import Image

from calib_perception.bags.reader import Bag
from calib_perception.detections import Detections
from calib_perception.messages import cdr, topics
from calib_perception.messages.vision import BoxArray
from calib_perception.offline.inputs import Selection, open_input
from calib_perception.offline.labels import read_labelled_clouds, read_labels
from calib_perception.recorder.marks import Marks
from calib_perception.recorder.store import list_finished_clips
from calib_perception.review.export import DraftFrame, DraftWriter
from calib_perception.sensors.point_cloud import Cloud


def export_clips(command, clips):
    command("review", clips, "--export", directory := clips.with_name("kitti"))
    return directory


def copy_without_topics(clips, *names):
    """Copy the first clip without the named topics, marked to keep. Version 1 has no clip.json."""
    bag = Bag(list_finished_clips(clips)[0])
    messages = bag.read_messages({topic.name for topic in bag.message_counts} - set(names))
    Marks("keep").save(path := write_bag(clips.with_name("copy"), messages))
    return path


def test_export_round_trips_labelled_scans_and_images(command, clips):
    first, second, third = list_finished_clips(clips)
    Marks("keep").save(first)
    Marks("discard").save(second)
    Marks("keep", (0, 1, 5)).save(third)
    dataset = open_input(directory := export_clips(command, clips))
    scans = list(read_labelled_clouds(dataset, read_labels(dataset), Selection(), "base_link"))
    assert [scan.ground_truth.drive for scan in scans] == [first.name, *[third.name] * 3]
    assert [scan.ground_truth.follows_previous for scan in scans] == [False, False, True, False]
    for scan, index in zip(scans, (5, 42, 43, 47), strict=True):
        assert scan.ground_truth.classes.tolist() == ["car", "<b>van</b>"]
        assert scan.ground_truth.view is None
        assert scan.ground_truth.boxes[0] == pytest.approx(
            [*scan.cloud.points[0], 4, 1.8, 1.5, 0.3], abs=2e-3
        )
        assert np.linalg.norm(scan.cloud.points[0]) == pytest.approx(
            np.hypot(10 + index / 10, 2**0.5)
        )
    image_paths = sorted(directory.glob("image_2/*"))
    assert [Image.open(path).getpixel((0, 0))[0] for path in image_paths] == [5, 42, 43, 47]
    ((column, row, *_),) = next(iter(read_labels(dataset, is_3d=False).values())).boxes
    assert (column, row) == pytest.approx((312 - 360 / 10.5, 96 + 360 / 10.5), abs=10)


def test_export_separates_images_without_extrinsics(command, clips):
    directory = export_clips(command, copy_without_topics(clips, topics.STATIC_TRANSFORMS))
    assert {path.name for path in directory.glob("image*")} == {"image_unlinked"}


def test_camera_only_clip_exports_2d_boxes(command, clips):
    clip = copy_without_topics(clips, topics.POINTS, topics.OBJECTS)
    dataset = open_input(export_clips(command, clip))
    (ground_truth,) = read_labels(dataset, is_3d=False).values()
    assert ground_truth.boxes.tolist() == [[99, 99, 40, 30]]


def test_export_without_kept_clips_writes_nothing(command, clips, tmp_path):
    assert "no clip is marked" in command("review", clips, "--export", tmp_path / "k", status=2)
    assert list(tmp_path.iterdir()) == [clips]


def test_review_rejects_empty_directory_and_skips_damaged_clip(command, clips, caplog):
    (empty := clips / "empty").mkdir()
    assert "holds no clip" in command("review", empty, status=2)
    (list_finished_clips(clips)[0] / "clip.json").write_text("{")
    assert "2 clips" in command("review", clips, "-o", clips.with_name("page"))
    assert "clip.json is not valid JSON" in caplog.text


def test_marks_file_with_invalid_entry_changes_no_clip(command, clips, tmp_path):
    first, second, _ = list_finished_clips(clips)
    marks = {first.name: {"verdict": "keep"}, second.name: {"verdict": "keep", "frames": [-1]}}
    document = {"format": "calib_perception.review_marks", "version": 1, "clips": marks}
    (file := tmp_path / "marks.json").write_text(json.dumps(document))
    assert "non-negative integers" in command("review", clips, "--marks", file, status=2)
    assert not list(clips.rglob("review.json"))


@pytest.mark.parametrize(
    ("value", "selection"),
    [
        *((value, "draft") for value in ("", "N", "no", "todo", "-", "FALSE", "later")),
        *((value, "corner_case") for value in ("yes", "Y", "TRUE", "x", "1")),
    ],
)
def test_unedited_corner_case_is_draft_unless_checked(command, clips, value, selection):
    Marks("keep").save(list_finished_clips(clips)[0])
    directory = export_clips(command, clips)
    table = directory / "drives.csv"
    table.write_text(table.read_text().replace("corner_case,,", f"corner_case,{value},"))
    labels = read_labels(open_input(directory)).values()
    assert [frame.selection for frame in labels] == [selection]


def test_export_round_trips_class_names(tmp_path):
    classes = ["traffic cone", "traffic_cone", "car", "straße"]
    boxes = [make_car_box(10 * index) for index in range(4)]
    detections = Detections.plain(classes, [0.9] * 4, boxes, header=HEADER)
    writer = DraftWriter(tmp_path, "random", "/boxes")
    writer.add_frame(DraftFrame(detections, Cloud(HEADER, np.ones((9, 3), np.float32))), "drive", 0)
    writer.close()
    dataset = open_input(tmp_path)
    (ground_truth,) = read_labels(dataset).values()
    (message,) = dataset.read_messages({"/boxes"})
    assert ground_truth.classes.tolist() == classes
    assert BoxArray.from_cdr(message.data, cdr.DETECTIONS).class_ids == classes
    assert ground_truth.selection == "draft"
