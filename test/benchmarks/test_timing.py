"""Latency and memory measurements, on workloads of known duration and size."""

import mmap
import os
import time
from types import SimpleNamespace

import numpy as np
import pytest

from calib_perception.benchmarks import timing


@pytest.mark.parametrize(("is_warm", "warm_ups_s"), [(False, [9, 9, 9]), (True, [])])
def test_latency_excludes_warm_up_and_stops_after_five_seconds(monkeypatch, is_warm, warm_ups_s):
    durations_s, elapsed_s = iter([*warm_ups_s, 1, 0.5, 1, 3]), []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(elapsed_s)))
    row = timing.measure_latency(lambda: elapsed_s.append(next(durations_s)), is_warm)
    assert row == pytest.approx({"median": 1000, "p99": 2940, "runs": 4})


def test_allocation_is_the_peak_of_the_workload_alone():
    preallocated = np.ones(10**6)
    row = timing.measure_allocation(lambda: (preallocated[:250_000] * 2).sum())
    assert row["peak MB"] == pytest.approx(2, abs=0.1)


def test_memory_follows_an_allocation_and_the_peak_keeps_it():
    initial_mb = timing.read_memory_mb(os.getpid())
    # malloc may reuse or retain resident pages, so the test maps its own.
    with mmap.mmap(-1, 80 * 10**6, mmap.MAP_PRIVATE) as buffer:
        buffer[:: mmap.PAGESIZE] = bytes(len(buffer[:: mmap.PAGESIZE]))
        assert timing.read_memory_mb(os.getpid()) - initial_mb == pytest.approx(80, abs=10)
    assert timing.read_memory_mb(os.getpid()) == pytest.approx(initial_mb, abs=10)
    assert timing.read_memory_mb(os.getpid(), peak=True) > initial_mb + 70


def test_cpu_time_matches_the_process_clock():
    before_s, cpu_time_s = time.process_time(), timing.read_cpu_time_s(os.getpid())
    assert before_s - 0.1 < cpu_time_s < time.process_time() + 0.1
