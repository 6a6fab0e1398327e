"""A cluster bootstrap over drives, vectorised over the resamples."""

from dataclasses import dataclass, replace

import numpy as np

from calib_perception.utils.arrays import Array

_RESAMPLE_COUNT = 200


@dataclass(frozen=True, eq=False)
class Resamples:
    """R bootstrap resamples of N rows in G groups. Resample 0 is the original data.

    A metric is a function of per-group sums, so a resample costs nothing per row.
    """

    groups: Array
    """The group index of each row, shape (N,)."""
    draw_counts: Array
    """How often each resample draws each group, shape (R, G)."""

    @classmethod
    def create_identity(cls, row_count: int) -> "Resamples":
        """Create only resample 0, for a metric without a confidence interval."""
        return cls(np.zeros(row_count, int), np.ones((1, 1)))

    @classmethod
    def from_groups(cls, groups: Array) -> "Resamples":
        """Draw the groups with replacement, with a fixed seed. One group gives only resample 0."""
        count, rng = groups.max() + 1, np.random.default_rng(0)
        draws = rng.multinomial(count, np.full(count, 1 / count), _RESAMPLE_COUNT * (count > 1))
        return cls(groups, np.vstack([np.ones(count), draws]))

    def select(self, rows: Array) -> "Resamples":
        """Return the same resamples for the rows that a mask or an index array selects."""
        return replace(self, groups=self.groups[rows])

    def histogram(self, bins: Array, bin_count: int, values: Array | None = None) -> Array:
        """Count the rows in each bin, or sum their `values`; shape (R, bin_count)."""
        group_count = self.draw_counts.shape[1]
        totals = np.bincount(self.groups * bin_count + bins, values, group_count * bin_count)
        return self.draw_counts @ totals.reshape(group_count, bin_count)

    def sum(self, values: Array | None = None) -> Array:
        """Count the rows, or sum their `values`; shape (R,)."""
        return self.draw_counts @ np.bincount(self.groups, values, self.draw_counts.shape[1])

    def mean(self, values: Array) -> Array:
        """Average `values`; shape (R,), NaN for a resample that drew no row."""
        return divide_or_nan(self.sum(values), self.sum())


def divide_or_nan(numerator: Array, denominator: Array) -> Array:
    """Divide elementwise, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def split_into_segments(drives: Array, segment_counts: Array) -> Array:
    """Return each frame's segment index, with `segment_counts[d]` equal segments in drive d."""
    frame_counts, order = np.bincount(drives), np.argsort(drives, kind="stable")
    starts, offsets = np.cumsum(frame_counts) - frame_counts, np.argsort(order, kind="stable")
    segments = (offsets - starts[drives]) * segment_counts[drives] // frame_counts[drives]
    return np.unique(drives * segment_counts.max() + segments, return_inverse=True)[1]
