"""The detection types: the ground-aligned frame, raw values, and tables of frames."""

from dataclasses import replace

import numpy as np
import pytest
from factories import (
    HEADER,
    make_car_box,
    make_detections,
    make_detections_2d,
    make_random_boxes,
    make_random_rotations,
)

from calib_perception.detections import Detections, Detections2D, Detections3D, DetectionTable
from calib_perception.errors import InputError


@pytest.mark.parametrize(("width", "expected"), [(7, Detections3D), (4, Detections2D)])
def test_plain_selects_the_type_and_has_no_covariance(width, expected):
    frame = Detections.plain(["car"], [0.5], np.ones((1, width)))
    assert type(frame) is expected
    assert (frame.covariances, frame.map_id, frame.point_counts) == (None, None, None)


def test_table_converts_each_row_with_its_own_frames_alignment(rng):
    boxes = [make_random_boxes(rng, count) for count in (3, 0, 5)]
    rotations = make_random_rotations(rng, 3)
    frames = [make_detections(b, ground_alignment=r) for b, r in zip(boxes, rotations, strict=True)]
    table = DetectionTable.from_frames(frames)
    assert table.frame_indices.tolist() == [0] * 3 + [2] * 5
    assert table.boxes == pytest.approx(np.vstack(boxes))
    assert table.aligned_boxes[3:, :3] == pytest.approx(boxes[2][:, :3] @ rotations[2].T)
    assert table.select(np.array([6, 1])).boxes == pytest.approx(np.vstack(boxes)[[6, 1]])
    restored = table.fill_frame(frames[2].drop_objects(), np.arange(3, 8))
    assert restored.boxes == pytest.approx(boxes[2])


def test_table_omits_a_column_that_one_frame_lacks_and_lists_the_models():
    other = Detections.plain(["car"], [0.5], [make_car_box()], "a, b", HEADER)
    table = DetectionTable.from_frames([make_detections([make_car_box()]), other])
    assert (table.covariances, table.point_counts) == (None, None)
    assert table.model_ids == ("a, b", "model")


def test_table_rejects_a_mix_of_2d_and_3d_but_not_an_empty_frame():
    frame_2d = make_detections_2d([1, 2, 3, 4])
    assert not DetectionTable.from_frames([make_detections([]), frame_2d]).is_3d
    with pytest.raises(InputError, match="mix 3D and 2D"):
        DetectionTable.from_frames([make_detections([make_car_box()]), frame_2d])


def test_remove_calibration_restores_the_raw_values_exactly():
    raw = make_detections([make_car_box()])
    calibrated = replace(
        raw,
        map_id="map",
        scores=raw.scores / 2,
        aligned_boxes=raw.aligned_boxes + 0.1,
        covariances=raw.covariances * 3,
    )
    restored = calibrated.remove_calibration()
    assert restored.map_id is None
    for name in ("scores", "boxes", "covariances"):
        assert np.array_equal(getattr(restored, name), getattr(raw, name))
