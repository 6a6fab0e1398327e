"""The recording budget, and its tuning."""

import numpy as np
import pytest
from factories import SECOND_NS, make_corner_case_message, make_filler_message, record_messages

from calib_perception.bags.reader import Bag
from calib_perception.evaluation.error_recall import fit_criterion_weights
from calib_perception.evaluation.tuning import BudgetSimulator, tune_min_severity
from calib_perception.monitor.budget import ClipRequest, RecordingBudget
from calib_perception.recorder.store import list_finished_clips
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.settings.recorder import RecorderSettings

RECORDER = RecorderSettings()


def make_requests(seed, frame_count=12_000, scale=1.0, trend=0.0):
    """Return requests at 10 Hz, each for a new track, with an autocorrelated severity."""
    noise = np.convolve(
        np.random.default_rng(seed).normal(size=frame_count), np.ones(25) / 5, "same"
    )
    errors = scale * np.exp(noise + np.linspace(0, trend, frame_count))
    return [
        ClipRequest(index * SECOND_NS // 10, severity, (), [("entropy", [index])])
        for index, severity in enumerate(errors / (1 + errors))
    ]


def select_admitted(requests, recorder=RECORDER, **settings):
    budget = RecordingBudget(MonitorSettings(**settings), recorder)
    return [request for request in requests if budget.admit_request(request)]


def accumulate_clip_time(admitted, before_s=3, after_s=2):
    times_s = np.array([request.now_ns / SECOND_NS for request in admitted])
    return np.minimum(np.diff(times_s, prepend=-np.inf), before_s + after_s).cumsum(), times_s


@pytest.mark.parametrize(("scale", "trend"), [(0.01, 0), (1, 0), (100, 0), (1, 9)])
@pytest.mark.parametrize("budget", [0.02, 0.05, 0.2])
def test_budget_is_never_exceeded_and_is_used_at_any_severity_scale(budget, scale, trend):
    clip_times_s, times_s = accumulate_clip_time(
        select_admitted(make_requests(0, scale=scale, trend=trend), budget=budget)
    )
    assert np.all(clip_times_s <= np.maximum(budget * times_s, 5) + 1e-6)
    assert clip_times_s[-1] >= 0.6 * budget * 1200


def test_most_severe_frames_are_admitted():
    requests = make_requests(1)
    top_decile = np.quantile([request.severity for request in requests], 0.9)
    assert np.mean([request.severity > top_decile for request in select_admitted(requests)]) > 0.9


def test_flag_cost_is_the_clip_duration():
    recorder = RecorderSettings(seconds_before=20, seconds_after=10)
    assert (
        30 <= accumulate_clip_time(select_admitted(make_requests(2), recorder), 20, 10)[0][-1] <= 60
    )


def test_faults_are_always_admitted_and_count_against_the_budget():
    requests = make_requests(3)
    requests[100::1500] = faults = [
        ClipRequest(request.now_ns, 1.0, ["point_loss"]) for request in requests[100::1500]
    ]
    admitted = select_admitted(requests)
    assert [request for request in admitted if request.urgent_criteria] == faults
    assert accumulate_clip_time(admitted)[0][-1] <= 0.05 * 1200 + 5


def test_gap_adds_no_credit_and_jump_back_resets_the_budget():
    def make_request(second):
        return ClipRequest(second * SECOND_NS, 0.9, (), [("entropy", [second])])

    requests = [make_request(second) for second in (10, 5000, 9000, 3)]
    assert select_admitted(requests, min_severity=0.5) == [requests[0], requests[3]]


def test_first_frames_are_not_admitted_for_lack_of_history():
    assert select_admitted(make_requests(4))[0].now_ns >= 1.9 * SECOND_NS


def test_tuning_predicts_the_recorded_fraction(tmp_path):
    requests, settings = make_requests(5, 6000), MonitorSettings(budget=0.1)
    drives = BudgetSimulator([requests], RECORDER)
    clip_fractions = drives.sweep_min_severity(settings)
    tuned_settings = tune_min_severity(drives, settings, clip_fractions)
    assert (
        0.08
        < drives.simulate_recording(tuned_settings).recorded_fraction
        <= 0.1
        < clip_fractions[0.0]
    )
    flag_times_ns = {
        request.now_ns for request in select_admitted(requests, **vars(tuned_settings))
    }
    messages = []
    for request in requests:
        messages.append(make_filler_message(request.now_ns / SECOND_NS))
        if request.now_ns in flag_times_ns:
            messages.append(make_corner_case_message(request.now_ns / SECOND_NS))
    record_messages(tmp_path, messages)
    frame_count = sum(
        max(Bag(clip).message_counts.values()) for clip in list_finished_clips(tmp_path)
    )
    assert frame_count / len(requests) == pytest.approx(
        drives.simulate_recording(tuned_settings).recorded_fraction, abs=0.003
    )


def test_fit_weights_recovers_weights_and_keeps_the_prior_without_evidence(rng):
    evidence = rng.exponential(1, (20_000, 4)) * [1, 1, 1, 0]
    errors = rng.poisson(evidence @ [0.8, 0.2, 0, 0] + 0.5)
    weights = fit_criterion_weights(evidence, errors, np.full(4, 0.3), prior_count=1)
    assert weights == pytest.approx([0.8, 0.2, 0, 0.3], abs=0.04)


def test_tuning_keeps_the_only_flag_of_an_uneventful_drive():
    requests = [ClipRequest(index * 10**8, 0.3) for index in range(6000)]
    requests[900] = ClipRequest(requests[900].now_ns, 0.3, (), [("entropy", [900])])
    drives, settings = BudgetSimulator([requests], RECORDER), MonitorSettings(budget=0.1)
    assert (
        drives.simulate_recording(
            tune_min_severity(drives, settings, drives.sweep_min_severity(settings))
        ).flag_count
        == 1
    )
