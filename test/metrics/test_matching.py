"""Matching detections to labels, against Shapely and pycocotools."""

import contextlib
import io

import numpy as np
import pytest
from factories import make_car_box, make_detections, make_labels, make_random_boxes
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapely import Polygon

from calib_perception.detections import Detections
from calib_perception.errors import InputError
from calib_perception.evaluation.figures import measure
from calib_perception.geometry.boxes import compute_bev_corners
from calib_perception.ground_truth import CameraView, Difficulty, GroundTruth
from calib_perception.metrics.labelled import LabelledFrames, match_detections
from calib_perception.metrics.matching import MatchRule
from calib_perception.metrics.scores import RECALLS

FORWARD_PROJECTION = np.array([[600.0, -700, 0, 0], [180, 0, -700, 0], [1, 0, 0, 0]])


def create_view(dont_care=()):
    return CameraView(FORWARD_PROJECTION, 1200, np.reshape(dont_care, (-1, 4)))


def match_frame(predicted, ground_truth, *args, **kwargs):
    return match_detections(LabelledFrames.of([(predicted, ground_truth)]), *args, **kwargs)


def test_higher_score_matches_and_duplicate_is_false_positive():
    matches = match_frame(
        make_detections([make_car_box(10), make_car_box(10.8), make_car_box(30)], [0.5, 0.9, 0.7]),
        make_labels([make_car_box()]),
    )
    assert matches.is_true_positive.tolist() == [False, True, False]
    assert matches.is_counted.all()


def test_match_requires_the_rule_and_the_same_class():
    predicted = make_detections([make_car_box(11), make_car_box(20)])
    ground_truth = make_labels([make_car_box(10), make_car_box(20)], ["car", "truck"])
    assert match_frame(predicted, ground_truth).is_true_positive.tolist() == [True, False]
    assert not match_frame(predicted, ground_truth, MatchRule("iou", 0.7)).is_true_positive.any()
    assert not match_frame(
        predicted, ground_truth, MatchRule("distance", 0.9)
    ).is_true_positive.any()
    assert match_frame(
        make_detections([make_car_box(18)]), ground_truth, MatchRule("distance", 8)
    ).is_true_positive.all()


@pytest.mark.parametrize("rule", [("iou", 0), ("iou", 50), ("distance", np.nan), ("area", 1)])
def test_match_rule_rejects_invalid_kind_or_threshold(rule):
    with pytest.raises(InputError, match="match"):
        MatchRule(*rule)


def test_detections_on_neighbour_classes_and_ignored_labels_are_not_counted():
    ground_truth = make_labels(
        [make_car_box(10), make_car_box(20)], ["van", "car"], ignored=np.array([False, True])
    )
    matches = match_frame(make_detections([make_car_box(10), make_car_box(20)]), ground_truth)
    assert not matches.is_counted.any()
    assert not matches.is_label_counted[1]


def test_only_detections_in_the_labelled_region_are_counted():
    predicted = make_detections(
        [make_car_box(-10), make_car_box(10, 20), make_car_box(10), make_car_box(20, 8)]
    )
    matches = match_frame(
        predicted, make_labels([make_car_box(10)], view=create_view(dont_care=[550, 200, 650, 300]))
    )
    assert matches.is_counted.tolist() == [False, False, False, True]
    assert not matches.is_label_counted.any()


def test_2d_detections_in_dont_care_areas_are_not_counted():
    predicted = Detections.plain(["car"] * 2, [0.9, 0.8], [[50, 50, 20, 20], [200, 50, 20, 20]])
    ground_truth = make_labels([], view=CameraView.from_dont_care([0, 0, 100, 100]))
    assert match_frame(predicted, ground_truth).is_counted.tolist() == [False, True]


def test_moderate_difficulty_ignores_hard_labels_and_detections_under_25_pixels():
    difficulties = np.array([Difficulty.HARD, Difficulty.MODERATE], np.uint8)
    ground_truth = make_labels(
        [make_car_box(10), make_car_box(20)], difficulties=difficulties, view=create_view()
    )
    predicted = make_detections(
        [make_car_box(10), make_car_box(20), make_car_box(60), make_car_box(30)]
    )
    assert match_frame(predicted, ground_truth).is_counted.all()
    moderate = match_frame(predicted, ground_truth, difficulty=Difficulty.MODERATE)
    assert moderate.is_counted.tolist() == [False, True, False, True]
    assert moderate.is_label_counted.tolist() == [False, True]


def test_match_detections_accepts_empty_frames():
    assert match_frame(
        make_detections([]), make_labels([make_car_box()], view=create_view())
    ).is_label_counted.all()
    assert not match_frame(
        make_detections([make_car_box()]), make_labels([])
    ).is_true_positive.any()
    assert not len(match_frame(make_detections([]), make_labels([])).is_true_positive)


@pytest.mark.parametrize("rule", [MatchRule("iou", 0.2), MatchRule("distance", 3.0)], ids=str)
def test_batched_matching_of_crowded_frames_agrees_with_shapely_reference(rng, rule, monkeypatch):
    monkeypatch.setattr("calib_perception.metrics.labelled._PAIRS_PER_BATCH", 50)

    def compute_margin(box, label):
        if rule.kind == "distance":
            return rule.threshold - np.hypot(*(box - label)[:2])
        first, second = map(Polygon, compute_bev_corners(np.array([box, label])))
        return first.intersection(second).area / first.union(second).area - rule.threshold

    frames, expected, label_offset = [], [], 0
    for detection_count, label_count in rng.integers(0, 12, (40, 2)):
        predicted = make_detections(
            make_random_boxes(rng, detection_count, 4), rng.random(detection_count)
        )
        ground_truth, matched_labels = (
            make_labels(make_random_boxes(rng, label_count, 4)),
            [-1] * detection_count,
        )
        unmatched = set(range(label_count))
        for row in np.argsort(-predicted.scores):
            margins = {
                column: compute_margin(predicted.boxes[row], ground_truth.boxes[column])
                for column in unmatched
            }
            if margins and max(margins.values()) >= 0:
                unmatched.remove(column := max(margins, key=margins.get))
                matched_labels[row] = label_offset + column
        frames.append((predicted, ground_truth))
        expected, label_offset = expected + matched_labels, label_offset + label_count
    assert sum(index >= 0 for index in expected) > 40
    assert match_detections(LabelledFrames.of(frames), rule).matched_labels.tolist() == expected


@pytest.mark.parametrize("iou", [0.5, 0.7])
def test_2d_ap_with_crowds_agrees_with_pycocotools(rng, iou):
    frames, annotations, results = [], [], []
    for image in range(60):
        boxes = np.hstack([rng.integers(0, 200, (6, 2)), rng.integers(20, 60, (6, 2))]) * 1.0
        is_crowd = rng.random(6) < 0.1
        boxes[is_crowd, 2:] *= 3
        predicted_boxes = (
            np.abs(boxes[rng.integers(0, 6, 9)] + rng.normal(0, 4, (9, 4))).round() + 1
        )
        scores, corner_to_centre = rng.random(9), np.eye(4) + np.eye(4, k=-2) / 2
        ground_truth = GroundTruth.plain(["car"] * 6, boxes @ corner_to_centre)
        ground_truth.ignored[:] = is_crowd
        frames.append(
            (
                Detections.plain(["car"] * 9, scores, predicted_boxes @ corner_to_centre),
                ground_truth,
            )
        )
        entry = {"image_id": image, "category_id": 1}
        annotations += [
            entry | {"bbox": b, "iscrowd": c} for b, c in zip(boxes.tolist(), is_crowd, strict=True)
        ]
        results += [
            entry | {"bbox": b, "score": s}
            for b, s in zip(predicted_boxes.tolist(), scores, strict=True)
        ]

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(60)],
            "categories": [{"id": 1}],
            "annotations": [a | {"id": i + 1, "area": 1} for i, a in enumerate(annotations)],
        }
        coco.createIndex()
        reference = COCOeval(coco, coco.loadRes(results), "bbox")
        reference.params.iouThrs, reference.params.recThrs = np.array([iou]), RECALLS - 1e-12
        reference.evaluate()
        reference.accumulate()
    expected = 100 * reference.eval["precision"][0, :, 0, 0, -1].mean()
    actual = measure(LabelledFrames.of(frames))["car"].figures[f"2d_ap_{iou}"].value
    assert 5 < actual == pytest.approx(expected)
