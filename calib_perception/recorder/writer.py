"""Writing clips to disk, one at a time."""

import logging
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timezone

from calib_perception.bags.recording import Message
from calib_perception.bags.writer import BagWriter, open_bag_writer
from calib_perception.monitor.criteria import CornerCase
from calib_perception.recorder.metadata import BAG_CUSTOM_DATA, ClipMetadata, generate_clip_id
from calib_perception.recorder.store import ClipStore
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.utils.files import open_staging_directory, sync_to_disk

log = logging.getLogger(__name__)

_DISK_FULL_GAP = "the disk was full"
_SYNC_INTERVAL_BYTES = 32_000_000
"""At most twice this amount is ever unsynced, which bounds the time to close a clip."""


class ClipWriter:
    """Writes clips into a `ClipStore`. A failure raises OSError, and aborts only the open clip."""

    def __init__(self, store: ClipStore, keep_failed: bool = False) -> None:
        """With `keep_failed`, an aborted clip is left for salvage instead of being removed."""
        self.store, self._keep_failed = store, keep_failed
        self.started_count = self.finished_count = self.lost_message_count = 0
        self.closed_clip_number = 0  # of the last finished or aborted clip, counted from 1
        self._bag: BagWriter | None = None
        self._staging_context, self._bag_context = ExitStack(), ExitStack()
        self._metadata, self._settings = ClipMetadata(), RecorderSettings()
        self._written_count = self._unsynced_bytes = 0
        self._sync_executor = ThreadPoolExecutor(max_workers=1)
        self._sync_future: Future[None] = self._sync_executor.submit(lambda: None)

    def start_clip(self, case: CornerCase, time_ns: int, settings: RecorderSettings) -> None:
        """Open a clip in a staging directory, named for `time_ns` and the case's criterion."""
        self._settings, self._written_count = settings, 0
        self._metadata = ClipMetadata(id=generate_clip_id())
        self.started_count += 1
        with self._abort_on_failure():
            self.store.directory.mkdir(parents=True, exist_ok=True)
            severity = self._metadata.with_case(case).severity
            self.store.ensure_free_space(settings.free_space_floor, severity)
            name = self.store.find_unused_name(_format_clip_name(case, time_ns))
            staging = open_staging_directory(self.store.directory, self._keep_failed)
            directory = self._staging_context.enter_context(staging) / name
            bag = open_bag_writer(directory, custom_data=BAG_CUSTOM_DATA)
            self._bag = self._bag_context.enter_context(bag)
        self.add_case(case)

    def add_case(self, case: CornerCase) -> None:
        """Save a corner case to clip.json immediately, so that a salvaged clip has its reasons."""
        self._metadata = self._metadata.with_case(case)
        if self._bag:
            with self._abort_on_failure():
                self._metadata.save(self._bag.directory)

    def write_message(self, message: Message) -> None:
        """Write a message to the open clip, or count it as lost if there is none."""
        if not self._bag:
            self.lost_message_count += 1
            return
        try:
            self.store.ensure_free_space(self._settings.free_space_floor, self._metadata.severity)
        except OSError:
            self.add_losses(1)
            self.finish_clip(_DISK_FULL_GAP)  # keeps the messages written so far
            raise
        with self._abort_on_failure():
            self._written_count += 1
            self._bag(message)
        self._unsynced_bytes += len(message.data)
        if self._unsynced_bytes > _SYNC_INTERVAL_BYTES:
            self.start_sync()

    def start_sync(self) -> None:
        """Flush the open clip, wait for the previous fsync, and start one in the background."""
        if self._bag and self._unsynced_bytes:
            with self._abort_on_failure():
                path, self._unsynced_bytes = self._bag.flush(), 0
                self._sync_future.result()
                self._sync_future = self._sync_executor.submit(
                    lambda: sync_to_disk(path, evict_cache=True)
                )

    def add_losses(self, message_count: int) -> None:
        """Count messages that the open clip lacks."""
        self.lost_message_count += message_count
        self._metadata = self._metadata.with_losses(message_count)

    def finish_clip(self, *gaps: str) -> None:
        """Move the open clip, if any, into the store. `gaps` describe what its window lacks."""
        if not (bag := self._bag):
            return
        with self._abort_on_failure():
            self._sync_future.result()
            self._bag_context.close()
            clip = self.store.add_clip(bag.directory, self._metadata.with_losses(0, *gaps))
            self._staging_context.close()
        self._bag, self.finished_count, self.closed_clip_number = (
            None,
            self.finished_count + 1,
            self.started_count,
        )
        log.info("wrote the clip %s", clip.name)
        self.store.enforce_quota(self._settings.quota)

    def release_space(self, required_mb: float) -> None:
        """Delete clips, and finish the open one if necessary, until `required_mb` are free."""
        try:
            self.store.ensure_free_space(required_mb, max_severity=1.0)
        except OSError:
            self.finish_clip(_DISK_FULL_GAP)
            with suppress(OSError):  # files other than clips fill the disk
                self.store.ensure_free_space(required_mb, max_severity=1.0)

    @contextmanager
    def _abort_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.lost_message_count += self._written_count
            self._bag, self.closed_clip_number = None, self.started_count
            self._sync_future = self._sync_executor.submit(lambda: None)
            with self._staging_context, self._bag_context:
                raise


def _format_clip_name(case: CornerCase, time_ns: int) -> str:
    utc_time = datetime.fromtimestamp(time_ns / 1e9, timezone.utc)
    criterion = case.reasons[0].criterion if case.reasons else "flagged"
    return f"{utc_time:%Y%m%d_%H%M%S}_{re.sub('[^a-z0-9]+', '_', criterion.lower())[:40]}"
