"""Measure the latency and memory of a function, and the resource use of a running process."""

import os
import re
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

Workload = Callable[[], object]
Row = dict[str, float]
"""Values by column name. Row and column names are also the keys of the JSON output."""
Table = dict[str, Row]

_DURATION_S, _WARM_UP_COUNT = 5.0, 3


def measure_latency(workload: Workload, is_warm: bool = False) -> Row:
    """Call `workload` for five seconds, after a warm-up unless `is_warm`, and summarise it."""
    for _ in range(0 if is_warm else _WARM_UP_COUNT):
        workload()
    times_s = [time.perf_counter()]
    while times_s[-1] - times_s[0] < _DURATION_S:
        workload()
        times_s.append(time.perf_counter())
    return summarize_latencies(np.diff(times_s))


def summarize_latencies(latencies_s: ArrayLike) -> Row:
    """Return the median and the 99th percentile in milliseconds, and the sample count."""
    median, p99 = np.percentile(np.multiply(latencies_s, 1e3), [50, 99]).tolist()
    return {"median": median, "p99": p99, "runs": np.size(latencies_s)}


def measure_allocation(workload: Workload) -> Row:
    """Return the peak megabytes that Python and NumPy allocate during one call."""
    tracemalloc.start()
    try:
        workload()
        return {"peak MB": tracemalloc.get_traced_memory()[1] / 1e6}
    finally:
        tracemalloc.stop()


def read_memory_mb(pid: int, peak: bool = False) -> float:
    """Read a process's anonymous and swapped memory or, with `peak`, its peak resident set size."""
    status, fields = Path(f"/proc/{pid}/status").read_text(), "VmHWM" if peak else "RssAnon|VmSwap"
    return sum(map(int, re.findall(rf"(?:{fields}):\s*(\d+)", status))) * 1024 / 1e6


def read_cpu_time_s(pid: int) -> float:
    """Read the sum of a process's user and system CPU time."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
