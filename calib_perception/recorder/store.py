"""A directory of clips, with a disk quota and a minimum of free space."""

import errno
import itertools
import logging
import math
import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from calib_perception.errors import InputError
from calib_perception.monitor.criteria import MANUAL_CRITERION
from calib_perception.recorder.marks import DISCARD, KEEP, MARKS_FILE, Marks
from calib_perception.recorder.metadata import METADATA_FILE, ClipMetadata
from calib_perception.utils.files import lock_directory, sync_to_disk

log = logging.getLogger(__name__)

BYTES_PER_MB = 1e6
DELETED_PREFIX = ".deleted-clip-"  # of a clip's directory while it is being removed
_DISCARDED_PRIORITY, _PROTECTED_PRIORITY = -1.0, math.inf


@dataclass(frozen=True, order=True)
class _StoredClip:
    """Sorts in deletion order. `priority` is the severity, unless discarded or protected."""

    priority: float
    path: Path
    size_bytes: int


class ClipStore:
    """Adds and deletes clips in a directory, which several recorders and reviewers may use."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.deleted_count = directory, 0
        self.quota_error: str | None = None
        """Set while the protected clips leave no space in the quota for a new one."""
        self._expected_clip_bytes = 1  # the size of the most recent clip

    def find_unused_name(self, name: str) -> str:
        """Return the first of `name`, `name_2`, `name_3`, ... that does not exist."""
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        return next(name for name in names if not os.path.lexists(self.directory / name))

    def add_clip(self, staged_clip: Path, metadata: ClipMetadata) -> Path:
        """Write a finished clip's clip.json, move the clip into the store, and return its path."""
        self._expected_clip_bytes = sum(file.stat().st_size for file in staged_clip.iterdir())
        while True:
            name = self.find_unused_name(staged_clip.name)
            replace(metadata, name=name).save(staged_clip)
            try:
                clip = staged_clip.rename(self.directory / name)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # another recorder's clip
                    raise
            else:
                sync_to_disk(self.directory)
                return clip

    def enforce_quota(self, quota_mb: float) -> None:
        """Delete unprotected clips, lowest priority first, until the store is within `quota_mb`."""
        clips = self._list_clips()
        capacity_bytes = self._update_capacity(clips, quota_mb)
        # A clip that can never fit is deleted first, so that no other is deleted unnecessarily.
        deletable = [clip for clip in clips if clip.priority != _PROTECTED_PRIORITY]
        deletable.sort(key=lambda clip: (clip.size_bytes <= capacity_bytes, clip))
        excess_bytes = sum(clip.size_bytes for clip in deletable) - capacity_bytes
        self._delete_clips(deletable, excess_bytes, f"recorder.quota is {quota_mb:g} MB")

    def check_quota(self, quota_mb: float) -> None:
        """Update `quota_error`, and delete nothing."""
        self._update_capacity(self._list_clips(), quota_mb)

    def ensure_free_space(self, floor_mb: float, max_severity: float) -> None:
        """Delete clips until `floor_mb` are free. If impossible, delete none and raise OSError."""
        free_bytes = shutil.disk_usage(self.directory).free
        if (missing_bytes := floor_mb * BYTES_PER_MB - free_bytes) <= 0:
            return
        free_mb = free_bytes / BYTES_PER_MB
        cause = f"{free_mb:.0f} MB are free, and recorder.free_space_floor is {floor_mb:g} MB"
        deletable = [clip for clip in self._list_clips() if clip.priority <= max_severity]
        if sum(clip.size_bytes for clip in deletable) < missing_bytes:
            raise OSError(errno.ENOSPC, cause, str(self.directory))
        self._delete_clips(sorted(deletable), missing_bytes, cause)

    def _update_capacity(self, clips: list[_StoredClip], quota_mb: float) -> float:
        """Return the bytes of the quota that protected clips leave, and set `quota_error`."""
        used_bytes = sum(clip.size_bytes for clip in clips if clip.priority == _PROTECTED_PRIORITY)
        capacity_bytes, error = quota_mb * BYTES_PER_MB - used_bytes, None
        if capacity_bytes < self._expected_clip_bytes:
            error = (
                f"recorder.quota is {quota_mb:g} MB, of which kept and manual clips use "
                f"{used_bytes / BYTES_PER_MB:.0f} MB, so new clips are deleted immediately. "
                f"Raise the quota, or move clips out of {self.directory}"
            )
            if not self.quota_error:
                log.error(error)
        self.quota_error = error
        return capacity_bytes

    def _delete_clips(self, clips: list[_StoredClip], excess_bytes: float, cause: str) -> None:
        """Delete `clips` in order, until `excess_bytes` are freed."""
        for clip in clips:
            if excess_bytes <= 0:
                break
            # Another recorder may have deleted it, or a reviewer marked it, since it was listed.
            with suppress(FileNotFoundError), lock_directory(clip.path, wait=True):
                if _read_priority(clip.path) == _PROTECTED_PRIORITY:
                    continue
                # Rename first, so that a crash leaves no partially deleted clip visible.
                hidden_path = self.directory / f"{DELETED_PREFIX}{uuid.uuid4().hex[:8]}"
                shutil.rmtree(clip.path.rename(hidden_path))
                self.deleted_count += 1
                status = "discarded" if clip.priority < 0 else f"severity {clip.priority:.2f}"
                log.warning("deleted the clip %s (%s) because %s", clip.path.name, status, cause)
            excess_bytes -= clip.size_bytes

    def _list_clips(self) -> list[_StoredClip]:
        clips = []
        for path in list_finished_clips(self.directory):
            with suppress(OSError):
                if (path / METADATA_FILE).is_file() and not path.is_symlink():
                    size_bytes = sum(file.lstat().st_size for file in path.iterdir())
                    clips.append(_StoredClip(_read_priority(path), path, size_bytes))
        return clips


def list_finished_clips(directory: Path) -> list[Path]:
    """Return the clips' paths, oldest first. Unfinished clips are hidden, and not listed."""
    return sorted(directory.glob("[!.]*"))


def _read_priority(clip: Path) -> float:
    """Protect clips that are kept, manual, renamed, copied or unreadable, or have extra files."""
    data_files = {file.name for file in clip.iterdir()} - {
        METADATA_FILE,
        MARKS_FILE,
        "metadata.yaml",
    }
    try:
        metadata, verdict = ClipMetadata.load(clip), Marks.load(clip).verdict
    except InputError:
        return _PROTECTED_PRIORITY
    if verdict == KEEP or metadata.name != clip.name or len(data_files) > 1:
        return _PROTECTED_PRIORITY
    if verdict == DISCARD:
        return _DISCARDED_PRIORITY
    return _PROTECTED_PRIORITY if MANUAL_CRITERION in metadata.reasons else metadata.severity
