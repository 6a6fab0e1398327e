"""Box corners, IoU and point-in-box tests."""

import numpy as np
import pytest
from factories import make_car_box, make_random_boxes
from shapely import Polygon, contains_xy

from calib_perception.geometry.boxes import (
    compute_bev_corners,
    compute_box_corners,
    count_points_in_boxes,
    mask_points_in_box,
)
from calib_perception.geometry.overlap import BoxOverlaps, compute_bev_iou


def compute_shapely_iou(first, second):
    a, b = (
        [Polygon(polygon) for polygon in compute_bev_corners(boxes)] for boxes in (first, second)
    )
    return np.array([[p.intersection(q).area / p.union(q).area for q in b] for p in a])


def test_corners_start_at_front_left_after_90_degree_yaw():
    box = np.array([make_car_box(0, 0, np.pi / 2)])
    assert compute_bev_corners(box)[0, 0] == pytest.approx([-0.9, 2.0])
    assert compute_box_corners(box, np.eye(3))[0, 4] == pytest.approx([-0.9, 2.0, -0.25])


def test_bev_iou_matches_shapely(rng):
    first, second = make_random_boxes(rng, 40, spread=4), make_random_boxes(rng, 50, spread=4)
    expected = compute_shapely_iou(first, second)
    assert (expected > 0).sum() > 300
    assert compute_bev_iou(first, second) == pytest.approx(expected, abs=1e-6)


def test_3d_iou_matches_monte_carlo_estimate(rng):
    boxes, points = make_random_boxes(rng, 12, spread=1), rng.uniform(-5, 5, (400_000, 3))
    is_inside = np.array([mask_points_in_box(box, points) for box in boxes], np.float32)
    intersections = is_inside @ is_inside.T
    expected = intersections / (
        np.add.outer(intersections.diagonal(), intersections.diagonal()) - intersections
    )
    pairs = BoxOverlaps.from_boxes(np.repeat(boxes, 12, axis=0), np.tile(boxes, (12, 1)))
    assert pairs.solid_iou == pytest.approx(expected.ravel(), abs=0.02)


def test_degenerate_box_has_zero_iou():
    degenerate_box, box = np.array([[10, 0, -1, 0, 0, 0, 0.3]]), np.array([make_car_box(yaw=0.2)])
    assert (
        BoxOverlaps.from_boxes(degenerate_box, box).iou
        == BoxOverlaps.from_boxes(box, degenerate_box).iou
        == 0
    )


@pytest.mark.parametrize("yaw", [0, 0.3, np.pi / 2, np.pi])
@pytest.mark.parametrize(("shift", "expected"), [(0, 1), (2, 1 / 3), (4, 0)])
def test_bev_iou_of_boxes_with_common_edges(yaw, shift, expected):
    shifted_box = make_car_box(10 + shift * np.cos(yaw), shift * np.sin(yaw), yaw + np.pi)
    iou = compute_bev_iou(np.array([make_car_box(yaw=yaw)]), np.array([shifted_box]))
    assert iou == pytest.approx(expected, abs=1e-6)


def test_bev_iou_with_no_boxes_is_empty(rng):
    assert compute_bev_iou(make_random_boxes(rng, 3), np.empty((0, 7))).shape == (3, 0)


def test_points_in_boxes_match_shapely(rng):
    boxes, points = make_random_boxes(rng, 60, spread=4), rng.uniform(-7, 7, (20_000, 3))
    for box, polygon, count in zip(
        boxes, compute_bev_corners(boxes), count_points_in_boxes(boxes, points), strict=True
    ):
        is_inside = contains_xy(Polygon(polygon), *points[:, :2].T)
        is_inside &= np.abs(points[:, 2] - box[2]) <= box[5] / 2
        assert np.array_equal(mask_points_in_box(box, points), is_inside)
        assert count == is_inside.sum()
