"""Exporting random frames for labelling, and using the corrected labels."""

import csv
import json

import numpy as np
import pytest
from factories import DETECTOR_TOPIC, make_cloud_messages, make_tf_static_message, write_bag

from calib_perception.bags.recording import Message, Topic
from calib_perception.calibration.map_file import load_map
from calib_perception.detections import Detections, Header
from calib_perception.evaluation.frames import FrameReader
from calib_perception.lidar.model import LidarModel
from calib_perception.messages import cdr
from calib_perception.messages.vision import encode_detections
from calib_perception.offline.inputs import Selection, open_input
from calib_perception.offline.labels import read_labelled_clouds, read_labels
from calib_perception.recorder.marks import Marks
from calib_perception.recorder.store import list_finished_clips
from calib_perception.review.sampling import allocate_samples


@pytest.fixture
def external_bag(scans, tmp_path):
    """Clouds, and an external detector's boxes in a frame rotated by pi and 2 m lower."""
    messages = [make_tf_static_message(("base_link", "lidar", (0, 0, 2), (0, 0, 1, 0)))]
    for scan, cloud in zip(scans, make_cloud_messages(scans), strict=True):
        boxes = scan.truth.boxes * [-1, -1, 1, 1, 1, 1, 1] + [0, 0, 2, 0, 0, 0, np.pi]
        scores, header = np.linspace(0.99, 0.1, len(boxes)), Header(cloud.time_ns, "base_link")
        detections = Detections.plain(scan.truth.classes, scores, boxes, header=header)
        messages += [
            cloud,
            Message(
                Topic(DETECTOR_TOPIC, cdr.DETECTIONS), cloud.time_ns, encode_detections(detections)
            ),
        ]
    return write_bag(tmp_path / "external", messages)


def perturb_labels(path, rng):
    """Add noise to every box, and save it with another precision, as a labelling tool does."""
    lines = [line.split() for line in path.read_text().splitlines()]
    for fields in lines:
        fields[8:14] = (f"{float(field) + rng.normal(0, 0.04):.8f}" for field in fields[8:14])
    path.write_text("".join(" ".join(fields) + "\n" for fields in lines))


def test_allocate_samples_is_even_up_to_drive_size(rng):
    assert allocate_samples([3, 500, 50], 23, rng) == [3, 10, 10]
    assert sorted(allocate_samples([9] * 4, 2, rng)) == [0, 0, 1, 1]


def test_calibration_uses_only_corrected_or_checked_frames(
    command, drive_bag, external_bag, scans, rng, tmp_path, caplog
):
    command(
        "review", "--sample", 10, drive_bag, external_bag, "-o", directory := tmp_path / "sample"
    )
    for name in ("calibrate", "evaluate"):
        assert "10 are drafts that nobody" in command(
            name, directory, "-o", tmp_path / "m", status=2
        )
    for path in sorted(directory.glob("label_2/*"))[:7]:
        perturb_labels(path, rng)
    rows = list(csv.DictReader((directory / "drives.csv").read_text().splitlines()))
    rows[-1]["checked"] = "Yes"
    with (directory / "drives.csv").open("w", encoding="utf-8-sig") as file:
        header = [name.replace("_", " ").title() for name in rows[0]]
        csv.writer(file, delimiter=";").writerows([header, *(row.values() for row in rows)])
    command("convert", directory, "-o", bag := tmp_path / "bag")
    labels = read_labels(open_input(bag)).values()
    expected_drives = sorted([str(drive_bag), str(external_bag)] * 5)
    assert sorted(frame.drive for frame in labels) == expected_drives
    assert {round(f.header.stamp_ns, -1) for f in labels} <= {s.header.stamp_ns for s in scans}
    assert all(frame.view is None and (frame.boxes[:, 0] < 0).any() for frame in labels)
    command("calibrate", bag, "-o", tmp_path / "m")
    assert "of the 10 labelled frames, 2 are drafts" in caplog.text
    command("evaluate", bag, "-o", tmp_path / "report")
    assert json.loads((tmp_path / "report/metrics.json").read_text())["frames"] == 8
    assert load_map(tmp_path / "m").provenance.frame_count == 8


def test_external_detector_is_calibrated_from_its_sample(command, external_bag, rng, tmp_path):
    directory = tmp_path / "sample"
    command("review", "--sample", 8, external_bag, "--detections", DETECTOR_TOPIC, "-o", directory)
    for path in directory.glob("label_2/*"):
        perturb_labels(path, rng)
    assert np.fromfile(next(directory.glob("velodyne/*")), "<f4")[2::4].min() > -0.3
    command("calibrate", directory, "--detections", DETECTOR_TOPIC, "-o", tmp_path / "m")
    origin = load_map(tmp_path / "m", DETECTOR_TOPIC).provenance
    assert sum(origin.detection_counts) > sum(origin.match_counts) > 50

    table = directory / "drives.csv"
    table.write_text(table.read_text().replace("00000,random", "E+18,random"))
    assert "spreadsheet rounds it" in command("convert", directory, "-o", tmp_path / "b", status=2)


def test_calibrate_rejects_corner_case_exports(command, clips, rng, tmp_path):
    Marks("keep").save(list_finished_clips(clips)[0])
    command("review", clips, "--export", directory := tmp_path / "sample")
    perturb_labels(next(directory.glob("label_2/*")), rng)
    assert "1 were mined as corner" in command(
        "calibrate", directory, "-o", tmp_path / "m", status=2
    )


def test_model_labels_are_used_for_training_but_not_evaluation(
    command, external_bag, drive_bag, scans, tmp_path
):
    pytest.importorskip("torch")
    from calib_perception.training.data import read_model_labels

    bag = open_input(external_bag)
    labels = read_model_labels(bag, FrameReader(Selection(detections_topic=DETECTOR_TOPIC)))
    actual = next(read_labelled_clouds(bag, labels, Selection(), "base_link")).ground_truth
    count, expected_boxes = len(actual.boxes), scans[0].truth.boxes
    assert actual.boxes[:, :6] == pytest.approx(expected_boxes[:count, :6])
    assert np.cos(actual.boxes[:, 6] - expected_boxes[:count, 6]) == pytest.approx(1)
    assert 0 < actual.ignored.sum() < count < len(expected_boxes)
    assert {frame.header.frame_id for frame in labels.values()} == {"base_link"}, "not mutated"

    arguments = (
        "train",
        external_bag,
        "--labels-from",
        DETECTOR_TOPIC,
        "--steps",
        1,
        "--batch-size",
        2,
    )
    assert "with no map" in command(*arguments, "-o", tmp_path / "unevaluated")
    assert "nothing has been measured" in (tmp_path / "unevaluated/card.md").read_text()
    command(*arguments, "--held-out", drive_bag, "--every", 2, "-o", tmp_path / "evaluated")
    model = LidarModel.load(tmp_path / "evaluated")
    assert load_map(model.default_map_path).provenance.frame_count == 6
    assert "Model-labelled" in model.manifest.provenance
