"""Cross-validation folds."""

import numpy as np
import pytest

from calib_perception.calibration.fitting.cross_validation import Folds
from calib_perception.errors import InputError


def test_no_drive_is_in_both_training_and_test(rng):
    drives = rng.integers(0, 30, 500).astype(str)
    folds = Folds.from_drives(drives, rng.integers(0, 9, 500))
    assert len(folds.train_masks) == 10
    for fold, is_train in enumerate(folds.train_masks):
        assert not set(drives[is_train]) & set(drives[folds.fold_indices == fold])
        assert np.all(is_train | (folds.fold_indices == fold))


@pytest.mark.parametrize("frame_count", [2, 3, 12, 100, 1000])
@pytest.mark.parametrize("other_drives", [[], ["short"]])
def test_dominant_drive_is_split_into_segments_with_gaps(frame_count, other_drives):
    match_counts = np.array([10] * frame_count + [1] * len(other_drives))
    folds = Folds.from_drives(np.array(["long"] * frame_count + other_drives), match_counts)
    assert len(np.unique(folds.fold_indices[:frame_count])) == min(frame_count, 5)
    for fold, is_train in enumerate(folds.train_masks[:, :frame_count]):
        test_frames = np.flatnonzero(folds.fold_indices[:frame_count] == fold)
        gaps = np.abs(np.subtract.outer(test_frames, np.flatnonzero(is_train)))
        assert gaps.min(initial=frame_count) > min(max(frame_count // 20, 1), 20)


def test_single_frame_is_rejected():
    with pytest.raises(InputError, match="needs 2 labelled frames, not 1"):
        Folds.from_drives(np.array(["a"]), np.array([99]))
