"""Recognising the drives that a model was trained on."""

from dataclasses import replace

from factories import make_car_box

from calib_perception.evaluation.training_record import TrainingRecord
from calib_perception.ground_truth import GroundTruth


def test_count_drives_matches_by_drive_name_or_by_labels():
    labelled, empty = (
        GroundTruth.plain(["car"], [make_car_box(10)], "a"),
        GroundTruth.plain([], [], "b"),
    )
    record = TrainingRecord().add_frames([labelled, empty])
    assert record.count_drives([GroundTruth.plain(["car"], [make_car_box(11)], "a"), empty]) == 2
    assert record.count_drives([replace(labelled, drive="renamed")]) == 1
    assert record.count_drives([replace(empty, drive="c")]) == 0


def test_shipped_record_has_training_drives_and_no_held_out_drive(model):
    record = TrainingRecord.load(model.directory)
    counts = [
        record.count_drives([GroundTruth.plain([], [], f"2011_09_26_drive_{number}")])
        for number in ("0005", "0009", "0048")
    ]
    assert counts == [1, 0, 0]
