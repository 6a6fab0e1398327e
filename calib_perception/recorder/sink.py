"""The recorder's output: calls to the clip writer, synchronous offline and queued live."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from calib_perception.bags.recording import Message
from calib_perception.monitor.criteria import CornerCase
from calib_perception.recorder.buffer import is_essential
from calib_perception.recorder.writer import ClipWriter
from calib_perception.settings.recorder import RecorderSettings

log = logging.getLogger(__name__)


class ClipSink:
    """Runs a `ClipWriter`'s operations. A failure is logged, and affects only the open clip."""

    def __init__(self, writer: ClipWriter) -> None:
        self.writer = writer
        self._error: str | None = None
        self._finished_count_at_error = self._requested_count = 0

    @property
    def error(self) -> str | None:
        """The latest error message, or None if a clip has been finished since."""
        return self._error if self._finished_count_at_error == self.writer.finished_count else None

    @property
    def is_clip_closed(self) -> bool:
        """Whether the most recently requested clip accepts no more messages."""
        return self.writer.closed_clip_number == self._requested_count

    def start_clip(self, case: CornerCase, time_ns: int, settings: RecorderSettings) -> None:
        """Submit `ClipWriter.start_clip`."""
        self._requested_count += 1
        self.submit(lambda: self.writer.start_clip(case, time_ns, settings))

    def write_message(self, message: Message) -> None:
        """Submit `ClipWriter.write_message`."""
        self.submit(lambda: self.writer.write_message(message))

    def release_space(self, required_mb: float) -> None:
        """Submit `ClipWriter.release_space`."""
        self.submit(lambda: self.writer.release_space(required_mb))

    def submit(self, operation: Callable[[], None]) -> None:
        """Run `operation`. An exception is not raised, but logged and stored in `error`."""
        try:
            operation()
        except Exception as error:  # the next clip may succeed
            self._error = f"cannot record: {error}"
            self._finished_count_at_error = self.writer.finished_count
            log.error(self._error)


class AsyncClipSink(ClipSink):
    """A `ClipSink` whose calls return immediately, and run in order on a worker thread."""

    def __init__(self, writer: ClipWriter) -> None:
        super().__init__(writer)
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._deadline_s = math.inf

    def write_message(self, message: Message) -> None:
        """Queue a message. After the shutdown deadline, only essential messages are written."""

        def write_before_deadline() -> None:
            if is_essential(message) or time.monotonic() < self._deadline_s:
                self.writer.write_message(message)
            else:
                self.writer.add_losses(1)

        self.submit(write_before_deadline)

    def submit(self, operation: Callable[[], None]) -> None:
        """Queue `operation` for the worker thread."""
        self._executor.submit(super().submit, operation)

    def shut_down(self, timeout_s: float) -> None:
        """Drain the queue. Sensor data that is still queued after `timeout_s` counts as lost."""
        self._deadline_s = time.monotonic() + timeout_s
        self._executor.shutdown()
