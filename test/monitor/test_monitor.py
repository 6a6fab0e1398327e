"""The monitor's criteria, severity and fault detection, for one sensor."""

from dataclasses import replace

import numpy as np
import pytest
from factories import (
    HEADER,
    SECOND_NS,
    enable_only,
    make_car_box,
    make_detections,
    make_detections_2d,
    replace_fields,
    run_monitor,
)
from scipy.stats import entropy

from calib_perception.monitor.monitor import CornerCaseMonitor
from calib_perception.samples import SampleStatistics
from calib_perception.settings.monitor import MonitorSettings

CONFIDENT = make_detections([make_car_box(30)], [0.99])
UNCERTAIN = make_detections([make_car_box(30), make_car_box(8)], [0.99, 0.55])
SECTOR_LOSS = replace_fields(CONFIDENT, points_per_sector=np.array([5000] * 8 + [100] + [5000] * 7))


def make_sampled_frame(class_spread=0.0, box_spread=0.0, mask=np.nan):
    columns = [16], [[0.9, 0, 0]], [[class_spread, 0, 0]], [0], [0], [[0] * 7], [box_spread], [mask]
    return replace_fields(CONFIDENT, samples=SampleStatistics(*map(np.array, columns)))


def test_high_entropy_detection_is_flagged_with_its_reason():
    ((index, case),) = run_monitor([CONFIDENT, UNCERTAIN], **enable_only("entropy")).items()
    (reason,) = case.reasons
    assert (index, case.header, reason.object_indices) == (1, HEADER, (1,))
    assert reason.description == "a car at 8 m scores 0.55"
    assert reason.value == pytest.approx(entropy([0.55, 0.45], base=2))


def test_severity_follows_the_weighted_sum_of_evidence():
    frame = replace(make_sampled_frame(0.3, 0.2), scores=np.array([0.8]))
    weights = {"entropy.weight": 1, "class_spread.weight": 2, "box_spread.weight": 10}
    case = run_monitor([frame], **weights)[0]
    errors = entropy([0.8, 0.2], base=2) + 2 * 0.3 + 10 * 0.8 * 0.2
    assert case.severity == pytest.approx(errors / (1 + errors))
    assert [reason.criterion for reason in case.reasons] == ["box_spread", "class_spread"]


@pytest.mark.parametrize(
    ("criterion", "frame"),
    [
        ("entropy", UNCERTAIN),
        ("class_spread", make_sampled_frame(class_spread=0.3)),
        ("box_spread", make_sampled_frame(box_spread=0.3)),
        ("mask_uncertainty", make_sampled_frame(mask=0.3)),
        ("crowding", make_detections([make_car_box(9), make_car_box(9, 1)], [0.99, 0.99])),
    ],
)
def test_criterion_flags_alone_and_its_settings_suppress_it(criterion, frame):
    assert [reason.criterion for reason in run_monitor([frame])[0].reasons] == [criterion]
    for name, value in {"max_range": 5, "threshold": 1, "enabled": False}.items():
        assert not run_monitor([frame], **{f"{criterion}.{name}": value})
    assert not run_monitor([frame], min_severity=0.9)


def test_track_is_flagged_once_despite_motion_and_missed_frames():
    passing = [make_detections([make_car_box(60 - 3 * n, 4)], [0.5]) for n in range(30)]
    passing[10:13] = [make_detections([])] * 3
    passing[20] = make_detections([make_car_box(0, 4), make_car_box(0, -9)], [0.5, 0.5])
    assert list(run_monitor(passing)) == [0, 20]


def test_cooldown_spaces_flags_and_resets_on_jump_back():
    new_tracks = [make_detections([make_car_box(10, 30 * n)], [0.5]) for n in range(6)]
    times_s = [0, 1, 2, 3, 4, 3.4]
    assert list(run_monitor(new_tracks, times_s, **{"entropy.cooldown": 2.5})) == [0, 3, 5]


def test_appearing_and_vanishing_objects_are_flagged():
    two_cars = make_detections([make_car_box(30), make_car_box(12, 5)], [0.99, 0.99])
    ((index, appeared),) = run_monitor([CONFIDENT, CONFIDENT, two_cars, two_cars]).items()
    (reason,) = appeared.reasons
    assert (index, reason.criterion, reason.object_indices) == (2, "appeared", (1,))
    ((index, vanished),) = run_monitor([two_cars, two_cars, CONFIDENT]).items()
    (reason,) = vanished.reasons
    assert (index, reason.object_indices) == (2, ())
    assert reason.description == "a car at 13 m vanished, by 0.99 of score"


def test_moving_or_leaving_the_field_of_view_is_not_flagged():
    oncoming = [
        make_detections([make_car_box(70 - 4.5 * n, 3), make_car_box(20, -3)], [0.99] * 2)
        for n in range(25)
    ]
    assert not run_monitor(oncoming)
    front_sectors = np.array([0] * 6 + [5000] * 4 + [0] * 6)
    leaving = [
        make_detections(boxes, points_per_sector=front_sectors)
        for boxes in ([make_car_box(5, 4)], [])
    ]
    assert not run_monitor(leaving)
    assert not run_monitor([make_detections_2d([[20, 200, 40, 40]]), make_detections_2d([])])
    assert run_monitor([make_detections_2d([[320, 200, 40, 40]]), make_detections_2d([])])
    assert not run_monitor([CONFIDENT, make_detections([])], [0, 1]), "the frames are not adjacent"


def test_sector_loss_is_flagged_once_regardless_of_budget():
    cases = run_monitor(
        [CONFIDENT] * 8 + [SECTOR_LOSS] * 3 + [CONFIDENT] * 8, budget=0, min_severity=1
    )
    assert {index: case.severity for index, case in cases.items()} == {8: 1}
    assert "at 11 degrees fell from 5000 to 100" in cases[8].reasons[0].description


def test_intermittent_fault_is_one_event():
    assert list(run_monitor([CONFIDENT, CONFIDENT, CONFIDENT, SECTOR_LOSS] * 100)) == [3]


def test_recurring_fault_backs_off_at_severity_0_until_the_event_timeout():
    fault_seconds = {10, 40, 70, 100, 200, 300, 1000}
    frames = [SECTOR_LOSS if second in fault_seconds else CONFIDENT for second in range(1001)]
    cases = run_monitor(frames, range(1001))
    severities = {second: case.severity for second, case in cases.items()}
    assert severities == {10: 1, 40: 0, 200: 0, 1000: 1}
    assert cases[40].reasons[0].description.startswith("again, ")


def test_fault_across_frame_gaps_is_one_event():
    dark = [make_detections_2d([], brightness=0.0, checksum=index) for index in range(5)]
    assert list(run_monitor(dark, [0, 3, 6, 30, 60])) == [0]


def test_new_fault_is_flagged_during_an_intermittent_one():
    other_sector = replace_fields(CONFIDENT, points_per_sector=np.array([0] + [5000] * 15))
    empty_scan = replace_fields(CONFIDENT, points_per_sector=np.zeros(16, int))
    cases = run_monitor(
        [CONFIDENT, CONFIDENT, CONFIDENT, SECTOR_LOSS] * 50 + [other_sector, empty_scan]
    )
    assert {index: case.severity for index, case in cases.items()} == {3: 1, 200: 1, 201: 1}


@pytest.mark.parametrize(("baseline", "current"), [(5000, 2400), (100, 40)])
def test_overall_point_loss_is_flagged_without_sector_loss(baseline, current):
    scans = [
        replace_fields(CONFIDENT, points_per_sector=np.full(16, n))
        for n in (baseline, baseline, current, current)
    ]
    ((index, case),) = run_monitor(scans).items()
    assert index == 2
    assert f"returns fell from {16 * baseline} to {16 * current}" in case.reasons[0].description


def test_narrow_field_of_view_is_no_fault_but_empty_first_scan_is():
    assert not run_monitor([SECTOR_LOSS] * 5)
    assert list(run_monitor([make_detections([], points_per_sector=np.zeros(16, int))] * 5)) == [0]


def test_dark_or_frozen_image_is_flagged_once():
    def list_criteria(brightness, checksums):
        pairs = zip(brightness, checksums, strict=True)
        cases = run_monitor(
            [make_detections_2d([], brightness=b, checksum=c) for b, c in pairs], budget=0
        )
        return {index: [r.criterion for r in case.reasons] for index, case in cases.items()}

    dusk = [0.3, 0.029, 0.031, 0.029, 0.2, 0.01]
    assert list_criteria(dusk, range(6)) == {1: ["dark_image"]}
    assert list_criteria([0.3] * 9, [1] + [2] * 8) == {5: ["frozen_image"]}
    assert list_criteria([0.3] * 8, [1, 1, 2, 2, 3, 3, 4, 4]) == {}
    assert list_criteria([0.0] * 8, [1] * 8) == {0: ["dark_image"]}


@pytest.mark.parametrize("last_time_s", [10, 0.5])
def test_frames_across_a_gap_or_jump_back_are_not_compared(last_time_s):
    assert not run_monitor([CONFIDENT, CONFIDENT, SECTOR_LOSS], [1, 1.1, last_time_s])


def test_small_step_back_resets_neither_history_nor_budget():
    assert list(run_monitor([CONFIDENT, CONFIDENT, SECTOR_LOSS], [1, 1.1, 1.099])) == [2]
    new_tracks = [make_detections([make_car_box(10, 30 * n)], [0.5]) for n in range(6)]
    times_s = [1, 1.1, 1.099, 1.2, 1.199, 1.3]
    assert list(run_monitor(new_tracks, times_s, budget=0.05, min_severity=0.01)) == [0]


def test_only_the_highest_scoring_objects_are_assessed(rng):
    boxes = [make_car_box(*position) for position in rng.uniform(-400, 400, (5000, 2))]
    frame = make_detections(boxes, np.linspace(0.6, 0.05, 5000))
    case = run_monitor([frame], **enable_only("entropy"))[0]
    assert len(case.objects["lidar"]) == 5000
    assert max(case.reasons[0].object_indices) < 300


def test_manual_trigger_flags_the_latest_frame_if_any():
    monitor = CornerCaseMonitor(MonitorSettings(budget=0))
    assert monitor.trigger_flag(5).objects == {}
    monitor.observe_frame(CONFIDENT, SECOND_NS)
    case = monitor.trigger_flag(2 * SECOND_NS)
    assert (case.header, case.objects["lidar"], case.severity) == (HEADER, CONFIDENT, 1)


def test_sustained_uncertainty_outranks_a_single_frame_peak():
    def make_uncertain_frame(count, frame_index):
        return make_detections(
            [make_car_box(9 * n, 50 * frame_index % 400) for n in range(count)], [0.5] * count
        )

    counts = [0] * 40 + [6] + [0] * 40 + [4] * 40
    cases = run_monitor(
        [make_uncertain_frame(count, index) for index, count in enumerate(counts)], min_severity=0.5
    )
    assert 81 < min(cases) < 105
