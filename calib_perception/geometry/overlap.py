"""Intersection over union (IoU) of 3D boxes."""

from dataclasses import dataclass

import numpy as np

from calib_perception.geometry.boxes import compute_bev_corners
from calib_perception.utils.arrays import Array

_EDGE_EPSILON_M = 1e-8
"""Shrinks one box of a pair, so that a common edge is counted once."""


def compute_bev_iou(first: Array, second: Array) -> Array:
    """Compute the BEV IoU matrix (N, M) of boxes (N, 7) and (M, 7)."""
    distances = np.linalg.norm(first[:, None, :2] - second[:, :2], axis=2)
    rows, columns = np.nonzero(
        distances < compute_bev_radii(first)[:, None] + compute_bev_radii(second)
    )
    iou = np.zeros(distances.shape)
    iou[rows, columns] = BoxOverlaps.from_boxes(first[rows], second[columns]).iou
    return iou


def compute_bev_radii(boxes: Array) -> Array:
    """Compute the radii (N,) of the boxes' circumscribed circles in BEV."""
    return np.hypot(boxes[:, 3], boxes[:, 4]) / 2


@dataclass(frozen=True, eq=False)
class BoxOverlaps:
    """BEV IoU, 3D IoU and BEV center distance of N pairs of boxes, each of shape (N,)."""

    iou: Array
    solid_iou: Array
    """The 3D IoU. Calibration map files can store this name as a match rule."""
    distance: Array
    intersection_over_area: Array
    """The BEV intersection as a fraction of the first box's area."""

    @classmethod
    def from_boxes(cls, first: Array, second: Array) -> "BoxOverlaps":
        """Compare corresponding rows of two arrays of boxes (N, 7)."""
        area, height = _intersect_bev(first, second), _intersect_intervals(first, second, 2)
        first_area, second_area = first[:, 3] * first[:, 4], second[:, 3] * second[:, 4]
        total_volume = first_area * first[:, 5] + second_area * second[:, 5]
        return cls(
            _compute_fraction(area, first_area + second_area - area),
            _compute_fraction(area * height, total_volume - area * height),
            np.hypot(*(first[:, :2] - second[:, :2]).T),
            _compute_fraction(area, first_area),
        )


def _compute_fraction(numerator: Array, denominator: Array) -> Array:
    return (numerator / np.maximum(denominator, 1e-12)).clip(0, 1)


def _intersect_intervals(first: Array, second: Array, axis: int) -> Array:
    high = np.minimum(*(boxes[:, axis] + boxes[:, 3 + axis] / 2 for boxes in (first, second)))
    low = np.maximum(*(boxes[:, axis] - boxes[:, 3 + axis] / 2 for boxes in (first, second)))
    return np.maximum(high - low, 0)


def _intersect_bev(first: Array, second: Array) -> Array:
    if not (first[:, 6].any() or second[:, 6].any()):  # exact, as integer pixel boxes require
        return _intersect_intervals(first, second, 0) * _intersect_intervals(first, second, 1)
    a, b = first.copy(), second.copy()
    b[:, :2] -= a[:, :2]
    a[:, :2] = 0
    b[:, 3:5] -= _EDGE_EPSILON_M
    corners_a, corners_b = compute_bev_corners(a), compute_bev_corners(b)
    area = _sum_clipped_edges(corners_a, corners_b) + _sum_clipped_edges(corners_b, corners_a)
    # A degenerate box clips no edge, so bound the result by the smaller area.
    return np.minimum(area, np.minimum(first[:, 3] * first[:, 4], second[:, 3] * second[:, 4]))


def _sum_clipped_edges(polygons: Array, clip_polygons: Array) -> Array:
    """Compute the shoelace sum over each polygon's edges, clipped to its convex clip polygon."""
    edges = np.roll(polygons, -1, axis=1) - polygons
    clip_edges = (np.roll(clip_polygons, -1, axis=1) - clip_polygons)[:, None]
    depth = _cross_2d(clip_edges, polygons[:, :, None] - clip_polygons[:, None])
    rate = _cross_2d(clip_edges, edges[:, :, None])
    t_crossing = -depth / np.where(rate == 0, 1, rate)
    t_enter = np.where(rate > 0, t_crossing, 0).max(axis=2, initial=0)
    t_exit = np.where(rate < 0, t_crossing, 1).min(axis=2, initial=1)
    is_parallel_outside = ((rate == 0) & (depth < 0)).any(axis=2)
    inside_fraction = np.maximum(t_exit - t_enter, 0) * ~is_parallel_outside
    return np.sum(inside_fraction * _cross_2d(polygons, edges), axis=1) / 2


def _cross_2d(a: Array, b: Array) -> Array:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
