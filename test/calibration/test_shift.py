"""The range and bearing correction of box centres."""

from dataclasses import replace

import numpy as np
import pytest
from factories import make_car_box, make_detections, make_random_boxes, make_random_rotations

from calib_perception.calibration.shift import Shift
from calib_perception.errors import InputError
from calib_perception.messages.objects import decode_objects, encode_objects


def test_shift_moves_box_outward_and_anticlockwise():
    shifted = Shift(0.1, 0.01).apply(np.array([make_car_box(10, 0)]))[0]
    assert shifted == pytest.approx(make_car_box(10.4 * np.cos(0.01), 10.4 * np.sin(0.01)))


def test_shift_is_fitted_from_errors_and_inverted_from_map_id(rng):
    boxes = make_random_boxes(rng, 3000, 300)
    shift = Shift.fit(boxes, Shift(-0.02, 0.003).apply(boxes) - boxes)
    assert (shift.outward, shift.bearing) == pytest.approx((-0.02, 0.003), rel=0.02)
    raw = make_detections(boxes, ground_alignment=make_random_rotations(rng, 1)[0])
    shifted = shift.apply(raw.aligned_boxes)
    published = replace(raw, aligned_boxes=shifted, map_id=f"0123{shift.id_suffix}")
    received = decode_objects(encode_objects(published))
    assert received.boxes == pytest.approx(published.boxes, abs=1e-9)
    assert received.remove_calibration().boxes == pytest.approx(boxes, abs=1e-9)


@pytest.mark.parametrize("map_id", ["a@", "a@1/2/3", "a@nan/0", "a@9/0"])
def test_from_map_id_rejects_malformed_suffix(map_id):
    with pytest.raises(InputError, match="not the id of a map"):
        Shift.from_map_id(map_id)
