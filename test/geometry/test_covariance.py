"""Covariance transforms, confidence ellipses and confidence bands."""

import numpy as np
import pytest
from factories import make_car_box
from shapely import Polygon, contains_xy

from calib_perception.geometry.boxes import compute_bev_corners, yaw_to_rotations
from calib_perception.geometry.covariance import (
    compute_bands_90,
    compute_box_bases,
    compute_ellipses_90,
    transform_covariances,
)


def test_confidence_ellipse_has_90_percent_coverage(rng):
    covariance = np.eye(7)
    covariance[:2, :2] = [[0.5, -0.3], [-0.3, 0.3]]
    polygon = compute_ellipses_90(np.array([make_car_box(3, 4)]), covariance[None], segments=200)[0]
    samples = rng.multivariate_normal([3, 4], covariance[:2, :2], 40_000)
    assert contains_xy(Polygon(polygon), *samples.T).mean() == pytest.approx(0.9, abs=0.005)


def test_longitudinal_variance_rotates_with_yaw():
    longitudinal_covariance = np.diag([4.0, 1, 1, 1, 1, 1, 1])[None]
    rotated = transform_covariances(
        longitudinal_covariance,
        compute_box_bases(np.array([make_car_box(yaw=np.pi / 2)]), np.eye(3)),
    )
    assert rotated[0] == pytest.approx(np.diag([1, 4, 1, 1, 1, 1, 1]))


@pytest.mark.parametrize("yaw", [0.0, 1.0])
def test_confidence_band_has_90_percent_coverage_per_edge(rng, yaw):
    box, factor = np.array([make_car_box(3, 4, yaw)]), rng.normal(0, 0.02, (7, 7))
    inner, outer = (polygon[0] for polygon in compute_bands_90(box, (factor @ factor.T)[None]))
    sampled_corners = compute_bev_corners(box + rng.normal(size=(20_000, 7)) @ factor.T)
    axes = yaw_to_rotations(yaw)[:2, :2]
    is_in_band = ((sampled_corners - inner) @ axes) * ((sampled_corners - outer) @ axes) < 0
    assert is_in_band.mean(axis=0) == pytest.approx(np.full((4, 2), 0.9), abs=0.012)
