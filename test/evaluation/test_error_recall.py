"""Criterion scores, per-frame error counts, and the recall of errors by a ranking of frames."""

import numpy as np
import pytest
from factories import make_car_box, make_detections, make_labels
from sklearn.metrics import roc_auc_score

from calib_perception.bags.recording import Topic
from calib_perception.detections import Header
from calib_perception.evaluation.error_recall import (
    FrameRanking,
    compute_criterion_scores,
    count_errors,
)
from calib_perception.evaluation.frames import FrameSource
from calib_perception.ground_truth import Difficulty
from calib_perception.messages import cdr
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.metrics.matching import MatchRule
from calib_perception.metrics.resampling import Resamples
from calib_perception.offline.inputs import open_input
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.tracking.association import MAX_OBJECTS


def test_criterion_scores_of_a_frame_over_max_objects_use_its_highest_scores(drive_bag):
    recording, topic = open_input(drive_bag), Topic("/lidar/objects", cdr.OBJECTS)

    def score_frames(rows):
        boxes = np.array(
            [make_car_box(5 + 5 * (index % 20), 3 * (index // 20)) for index in range(350)]
        )
        scores = np.linspace(0.2, 0.9, 350)  # ascending, so the first rows are the ones to drop
        frames = [
            (
                make_detections(boxes[rows], scores[rows], header=Header(stamp_ns, "lidar")),
                make_labels([]),
            )
            for stamp_ns in (10**9, 11 * 10**8)
        ]
        source = FrameSource(recording, topic, frames)
        return compute_criterion_scores(LabelledFrames.of(frames), [source], MonitorSettings())

    actual, expected = score_frames(slice(None)), score_frames(slice(-MAX_OBJECTS, None))
    assert MAX_OBJECTS < 350
    assert actual.keys() == expected.keys()
    assert any((scores > 0).all() for scores in actual.values())
    for criterion, scores in actual.items():
        assert scores == pytest.approx(expected[criterion])


def test_count_errors_assigns_each_error_one_type():
    difficulties = np.array([Difficulty.BEYOND_HARD, Difficulty.EASY], "u1")
    frames = [
        (make_detections([make_car_box(10)]), make_labels([make_car_box(10)])),
        (
            make_detections([make_car_box(10), make_car_box(30)], [0.9, 0.2]),
            make_labels([make_car_box(20), make_car_box(30)]),
        ),
        (make_detections([make_car_box(12), make_car_box(7.5)]), make_labels([make_car_box(10)])),
        (
            make_detections([]),
            make_labels(
                [make_car_box(10), make_car_box(20)], ["car", "tram"], difficulties=difficulties
            ),
        ),
    ]
    errors = count_errors(LabelledFrames.of(frames), MatchRule(), 0.3)
    assert {error_type: counts.tolist() for error_type, counts in errors.items()} == {
        "misses": [0, 2, 0, 0],
        "false_alarms": [0, 1, 1, 0],
        "bad_boxes": [0, 0, 1, 0],
    }


@pytest.mark.parametrize("decimals", [0, 6], ids=["tied scores", "distinct scores"])
def test_auroc_and_its_resamples_match_scikit_learn(rng, decimals):
    scores, groups = rng.normal(size=2000).round(decimals), rng.integers(0, 8, 2000)
    errors, resamples = rng.poisson(np.exp(scores) / 2), Resamples.from_groups(groups)
    results = FrameRanking(scores, resamples).compute_auroc(errors)
    assert results[0] == pytest.approx(roc_auc_score(errors > 0, scores))
    expected = roc_auc_score(errors > 0, scores, sample_weight=resamples.draw_counts[5, groups])
    assert results[5] == pytest.approx(expected, abs=2e-3)


def test_recall_is_the_error_fraction_in_the_top_frames_and_interpolates_ties(rng):
    scores, errors, fractions = rng.random(200), rng.poisson(2, 200), np.array([0.01, 0.05, 0.1])
    cumulative = errors[np.argsort(-scores)].cumsum() / errors.sum()
    resamples = Resamples.create_identity(200)
    recall = FrameRanking(scores, resamples).compute_recall(errors, fractions)
    assert recall[0] == pytest.approx(cumulative[[1, 9, 19]])
    tied_recall = FrameRanking(np.zeros(200), resamples).compute_recall(errors, fractions)
    assert tied_recall[0] == pytest.approx(fractions)
