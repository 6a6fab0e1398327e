"""Clock jump detection and frame period estimation."""

from collections.abc import Collection
from statistics import median

MAX_GAP_NS = 2_000_000_000
"""A longer forward step is a clock jump: it separates frames and does not count as drive time."""
MAX_STEP_BACK_NS = 500_000_000
"""A longer backward step is a clock jump. A shorter one is reordering, and resets no history."""


def is_jump_back(previous_ns: int, now_ns: int) -> bool:
    """Return whether the clock stepped back by more than `MAX_STEP_BACK_NS`."""
    return previous_ns - now_ns > MAX_STEP_BACK_NS


def estimate_period(intervals_ns: Collection[int]) -> float:
    """Return a sensor's frame period in ns, from positive intervals between received frames."""
    # Under heavy loss the median spans a lost frame too, and jitter makes the minimum too short.
    lower_quartile = sorted(intervals_ns)[len(intervals_ns) // 4]
    return median(interval for interval in intervals_ns if interval < 1.5 * lower_quartile)
