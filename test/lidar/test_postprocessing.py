"""Box fusion, NMS, heading resolution and ego vehicle filtering."""

from dataclasses import replace

import numpy as np
import pytest
from factories import make_car_box

from calib_perception.lidar.postprocessing import (
    Candidates,
    apply_nms,
    fuse_candidates,
    is_ego_vehicle,
    resolve_headings,
)
from calib_perception.settings.groups import BodySettings

SENSOR_POSITION = np.array([3.8, 0, 0.5])  # on the front bumper


def create_candidates(boxes, variances=1.0, labels=0, direction=(3.0, 0.0)):
    count = len(boxes)
    return Candidates(
        class_samples=0.9 * np.eye(3)[np.broadcast_to(labels, count), None],
        boxes=np.reshape(boxes, (-1, 7)).astype(float),
        covariances=np.tile(np.eye(7), (count, 1, 1)) * np.reshape(variances, (-1, 1, 1)),
        direction_logits=np.tile(direction, (count, 1)),
        box_offsets=np.zeros((count, 1, 7)),
    )


def test_fusion_weights_candidates_by_inverse_variance():
    fused = fuse_candidates(
        create_candidates(
            [make_car_box(10, 0, 0.7), make_car_box(10.4, 0.2, 0.7), make_car_box(20)],
            variances=[1, 3, 1],
        )
    )
    assert fused.boxes[:, :2] == pytest.approx(np.array([[10.1, 0.05], [20, 0]]))
    assert fused.covariances[0, 2, 2] == pytest.approx(1.5), "precisions are averaged, not summed"


def test_fusion_of_correlated_errors_matches_the_product_of_gaussians(rng):
    factors = rng.normal(size=(2, 7, 7))
    first, second = factors @ factors.swapaxes(1, 2)
    pair = replace(
        create_candidates(make_car_box() + rng.normal(0, 0.05, (2, 7))),
        covariances=np.stack([first, second]),
    )
    kalman_gain = first @ np.linalg.inv(first + second)
    expected = pair.boxes[0] + kalman_gain @ (pair.boxes[1] - pair.boxes[0])
    assert fuse_candidates(pair).boxes[0] == pytest.approx(expected)


def test_nms_keeps_the_top_scoring_box_of_each_overlap_unchanged():
    kept = apply_nms(
        create_candidates(
            [make_car_box(10), make_car_box(10.5), make_car_box(10, 1.9), make_car_box(10, 0, 1.5)]
        )
    )
    assert kept.boxes.tolist() == [make_car_box(10), make_car_box(10, 1.9)]


def test_fusion_averages_yaw_modulo_pi():
    fused = fuse_candidates(
        create_candidates([make_car_box(yaw=np.pi / 2 - 0.02), make_car_box(yaw=-np.pi / 2 + 0.02)])
    )
    assert fused.boxes[:, 6] == pytest.approx([np.pi / 2])


def test_fusion_keeps_a_pedestrian_beside_a_car_and_drops_one_inside_it():
    beside, inside = ([10, y, 0, 0.6, 0.6, 1.7, 0] for y in (1.25, 0.3))
    fused = fuse_candidates(create_candidates([make_car_box(), beside, inside], labels=[0, 1, 1]))
    assert fused.boxes[:, 1].tolist() == [0, 1.25]


def test_heading_ambiguity_is_reported_as_flip_probability():
    boxes, flip_probabilities = resolve_headings(
        create_candidates([make_car_box(yaw=0.1)], direction=(-0.4, 0.0))
    )
    assert boxes[0, 6] == pytest.approx(0.1 - np.pi)
    assert flip_probabilities[0] == pytest.approx(0.4, abs=0.01)


def test_fusion_and_nms_accept_empty_input():
    assert (
        fuse_candidates(create_candidates([])).boxes.shape
        == apply_nms(create_candidates([])).boxes.shape
        == (0, 7)
    )


def create_pedestrian(x, y):
    return [x, y, 0.9, 0.6, 0.6, 1.8, 0]


def test_ego_filter_flags_only_boxes_between_the_origin_and_the_sensor():
    ego = [make_car_box(2.4), create_pedestrian(2, 0.1)]
    others = [create_pedestrian(4.2, 0), create_pedestrian(2, 1.3), make_car_box(1, 2.5)]
    is_ego = is_ego_vehicle(np.array(ego + others), SENSOR_POSITION, BodySettings())
    assert is_ego.tolist() == [True, True, False, False, False]


def test_ego_filter_flags_a_trailer_within_the_configured_footprint():
    pedestrians = [create_pedestrian(x, y) for x, y in ((-9.5, 0), (-6, 1.4), (4.2, 0))]
    body = BodySettings(front=3.8, rear=9.0, width=2.4)
    is_ego = is_ego_vehicle(np.array([make_car_box(-6), *pedestrians]), SENSOR_POSITION, body)
    assert is_ego.tolist() == [True, False, False, False]
