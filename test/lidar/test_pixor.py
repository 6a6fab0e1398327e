"""Decoding of PIXOR's outputs."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from calib_perception.lidar.layouts.single_stage import decode_pixor


@pytest.fixture
def candidates():
    means = [0, 1, 0.3, -0.2, np.log(2), np.log(4)]
    columns = [*means, *np.log([0.04, 0.5, 0.01, 0.02, 0.001, 0.002])]
    outputs = {"cells": [0], "logits": [[3.0]], "boxes": [columns]}
    tensors = {role: np.array(values) for role, values in outputs.items()}
    return decode_pixor(tensors, np.array([[10.0, 5]]), 0.1)


def test_targets_and_log_variances_decode_to_a_box_and_covariance(candidates):
    assert candidates.boxes[0] == pytest.approx([10.3, 4.8, 0.8, 4, 2, 1.6, np.pi / 2])
    assert np.diag(candidates.covariances[0]) == pytest.approx(
        [0.01, 0.02, 1, 0.032, 0.004, 1, 0.04]
    )


def test_unestimated_height_variance_does_not_dominate_position_in_a_tilted_frame(candidates):
    tilt = Rotation.from_euler("y", 2, degrees=True).as_matrix()
    assert (tilt @ candidates.covariances[0, :3, :3] @ tilt.T)[0, 0] < 0.012
