"""The record of a model's training drives, by which an evaluation detects data leakage."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib_perception.ground_truth import GroundTruth
from calib_perception.utils.files import read_versioned_json, translate_field_errors, write_json

_FILE_NAME = "training_data.json"
_FORMAT, _VERSION = "calib_perception.training_data", 1


@dataclass(frozen=True)
class TrainingRecord:
    """Hashes of each drive's name and each frame's labels. The latter survive a rename."""

    hashes: frozenset[str] = frozenset()

    def add_frames(self, frames: Iterable[GroundTruth]) -> "TrainingRecord":
        """Return a new record that also holds `frames`."""
        return TrainingRecord(self.hashes.union(*map(_hash_frame, frames)))

    def count_drives(self, frames: Iterable[GroundTruth]) -> int:
        """Return how many of the drives of `frames` the model was trained on."""
        return len({frame.drive for frame in frames if self.hashes & _hash_frame(frame)})

    def save(self, model_directory: Path) -> None:
        """Write the record into `model_directory`."""
        document = {"format": _FORMAT, "version": _VERSION, "hashes": sorted(self.hashes)}
        write_json(model_directory / _FILE_NAME, document)

    @classmethod
    def load(cls, model_directory: Path) -> "TrainingRecord | None":
        """Read the record in `model_directory`, or return None if the model has none."""
        if not (path := model_directory / _FILE_NAME).exists():
            return None
        document = read_versioned_json(path, _FORMAT, _VERSION)
        with translate_field_errors(path):
            return cls(frozenset(document["hashes"]))


def _hash_frame(frame: GroundTruth) -> set[str]:
    keys = [os.fsencode(frame.drive)]
    if len(frame.boxes):  # centres and sizes in millimetres
        keys.append(np.rint(frame.boxes[:, :6] * 1000).astype("<i8").tobytes())
    return {hashlib.blake2b(key, digest_size=8).hexdigest() for key in keys}
