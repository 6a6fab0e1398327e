"""The rule that defines a true positive, and greedy assignment. Shared with onboard code."""

from dataclasses import dataclass

import numpy as np

from calib_perception.errors import InputError
from calib_perception.utils.arrays import Array

_MAX_THRESHOLDS = {"iou": 1.0, "solid_iou": 1.0, "distance": 1000.0}


@dataclass(frozen=True)
class MatchRule:
    """The condition for a true positive, of which a calibrated score is the probability."""

    kind: str = "iou"
    """A field of `BoxOverlaps`: iou (BEV or 2D), solid_iou (3D) or distance (between centres)."""
    threshold: float = 0.5

    def __post_init__(self) -> None:
        if (limit := _MAX_THRESHOLDS.get(self.kind)) is None:
            raise InputError(f"match kind={self.kind} must be one of {', '.join(_MAX_THRESHOLDS)}")
        if not 0 < self.threshold <= limit:
            raise InputError(f"match {self.kind}={self.threshold:g} must be in (0, {limit:g}]")

    def __str__(self) -> str:
        titles = {"iou": "IoU", "solid_iou": "3D IoU", "distance": "centre distance"}
        return f"{titles[self.kind]} {self.threshold:g}"


def match_greedily(order: Array, rows: Array, columns: Array) -> Array:
    """Assign rows to columns one to one, and return the indices of the accepted pairs.

    Pair i is (`rows[i]`, `columns[i]`). `order` lists the eligible pairs by descending priority.
    """
    rows, columns = rows[order], columns[order]
    is_accepted = (np.bincount(rows)[rows] == 1) & (np.bincount(columns)[columns] == 1)
    contested, used_rows, used_columns = np.flatnonzero(~is_accepted), set(), set()
    contested_pairs = np.column_stack([contested, rows[contested], columns[contested]])
    for index, row, column in contested_pairs.tolist():
        if row not in used_rows and column not in used_columns:
            is_accepted[index] = True
            used_rows.add(row)
            used_columns.add(column)
    return order[is_accepted]
