"""Rate, loss and clock skew statistics."""

import numpy as np
import pytest

from calib_perception.nodes.topic_statistics import TopicStatistics


def record_arrivals(times_s, skew_s=0.0) -> TopicStatistics:
    statistics = TopicStatistics()
    for time_s in times_s:
        statistics.record_arrival(
            time_s, round((1e7 + time_s + skew_s) * 1e9), round((1e7 + time_s) * 1e9)
        )
    return statistics


@pytest.mark.parametrize("loss_fraction", [0, 0.3, 0.6])
def test_loss_is_estimated_from_jittered_stamps(rng, loss_fraction):
    times_s = np.arange(300) / 10 + rng.normal(0, 0.008, 300)
    statistics = record_arrivals(times_s[rng.random(300) >= loss_fraction])
    assert statistics.loss_fraction == pytest.approx(loss_fraction, abs=0.08)
    assert bool(statistics.warning) == bool(loss_fraction)


def test_outage_clock_jump_and_zero_stamps_are_not_loss():
    times_s = np.arange(20) / 10
    statistics = record_arrivals([*times_s, *(times_s + 60), *times_s])
    for _ in range(20):
        statistics.record_arrival(5, 0, 5)
    assert statistics.get_diagnostics(5)["frames lost on the way"] == 0


def test_rate_decays_without_input_and_skew_is_logged_once(caplog):
    statistics = record_arrivals(np.arange(50) / 10, skew_s=-55 * 86400)
    assert statistics.get_input_rate(4.95) == pytest.approx(10)
    assert 0 == statistics.get_input_rate(9) < statistics.get_input_rate(6.5) < 6
    assert caplog.text.count("55 days behind") == 1
