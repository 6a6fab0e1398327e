"""Selecting the messages of a clip around each corner case in a message stream."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from calib_perception.bags.recording import Message
from calib_perception.errors import InputError
from calib_perception.messages import cdr
from calib_perception.messages.objects import decode_corner_case
from calib_perception.monitor.criteria import CornerCase
from calib_perception.recorder.buffer import MessageBuffer, is_essential
from calib_perception.recorder.coverage import CoverageTracker, TimeWindow
from calib_perception.recorder.sink import ClipSink
from calib_perception.recorder.store import BYTES_PER_MB
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.settings.sensors import COMPRESSED_SUFFIX
from calib_perception.utils.clock import MAX_GAP_NS, is_jump_back


class ClipRecorder:
    """Buffers messages and sends clips to a sink. Time is receive time live, log time offline."""

    def __init__(
        self, sink: ClipSink, settings: RecorderSettings, max_rates_hz: Mapping[str, float] = {}
    ) -> None:
        """`max_rates_hz` is keyed by absolute topic name."""
        self.settings, self.sink, self.buffer = settings, sink, MessageBuffer()
        self.dropped_count = 0
        """Messages that a clip might have needed, but that exceeded `memory_limit`."""
        self.reserved_bytes = 0
        """Memory of the subscription queues. It counts toward `memory_limit`, up to half of it."""
        self.expected_topics: Collection[str] = ()
        """Sensor topics that a complete clip must contain, even if nothing has arrived on them."""
        self._min_periods_ns = {name: _to_ns(1 / rate) for name, rate in max_rates_hz.items()}
        self._due_times_ns: Counter[str] = Counter()
        self._coverage = CoverageTracker()
        self._window: TimeWindow | None = None  # of the open clip
        self._now_ns: int | None = None  # decreases only on a clock jump
        self._first_unwritten = 0  # a sequence number in the buffer

    def add_message(self, message: Message) -> None:
        """Process the next message. A corner case opens a clip, or extends the open one."""
        # A latched message may be far older than the recording, so it does not start the clock.
        if self._now_ns is not None or not message.topic.is_persistent:
            self.advance_time(message.time_ns)
        if message.topic.has_sensor_frames:
            self._coverage.add_frame(message)
        try:
            self._store_message(message)
        except InputError:
            self._coverage.add_loss(message.time_ns)
            raise

    def add_missed_messages(self, count: int) -> None:
        """Register messages that were published just before now, and never received."""
        self._coverage.add_loss(self._now_ns or 0, count)

    def advance_time(self, now_ns: int) -> None:
        """Advance the clock, and finish the open clip once no corner case could extend it."""
        if self._now_ns is None:
            self._coverage.add_interruption(-math.inf, now_ns, "recording began in the window")
        elif is_jump_back(self._now_ns, now_ns):
            self._reset(now_ns, f"the clock jumped back {(self._now_ns - now_ns) / 1e9:g} s")
        elif now_ns <= self._now_ns:
            return
        elif (step_ns := now_ns - self._now_ns) > MAX_GAP_NS:
            description = f"the clock jumped, or nothing was recorded, for {step_ns / 1e9:g} s"
            self._coverage.add_interruption(self._now_ns, now_ns, description)
        self._now_ns, window = now_ns, self._window
        start_ns = now_ns - _to_ns(self.settings.seconds_before)
        has_ended = window and now_ns > window.end_ns
        if window and has_ended and (start_ns > window.end_ns or self._is_full(window, now_ns)):
            self._finish_clip()
        self.buffer.evict_before(start_ns)
        clip_start_ns = self._window.start_ns if self._window else math.inf
        self._coverage.evict_before(min(start_ns, clip_start_ns))

    def close(self, description: str = "recording ended in the window") -> None:
        """Finish the open clip, if any. `description` is its gap if its window has not ended."""
        self._coverage.add_interruption(self._now_ns or 0, math.inf, description)
        self._finish_clip()

    def _reset(self, now_ns: int, description: str) -> None:
        self.close(description)
        self.buffer.evict_before(math.inf)
        self._due_times_ns.clear()
        self._coverage = CoverageTracker()
        self._coverage.add_interruption(-math.inf, now_ns, description)

    def _store_message(self, message: Message) -> None:
        # Reject a type that cannot be written now, or it would abort every clip that contains it.
        cdr.describe_type(message.topic.type, message.topic.definition)
        case = decode_corner_case(message.data) if message.topic.type == cdr.CORNER_CASE else None
        is_exempt = is_essential(message)
        if not (is_exempt or self._check_rate_limit(message)):
            return
        if not (self._free_memory(len(message.data)) or is_exempt):
            self.dropped_count += 1
            self._coverage.add_loss(message.time_ns)
            return
        self.buffer.append(message)
        if case:
            self._start_or_extend_clip(case, self._now_ns or 0)
        elif self._window and message.time_ns <= self._window.end_ns:
            self._write_messages(self.buffer.get_messages_from(self._first_unwritten))

    def _start_or_extend_clip(self, case: CornerCase, now_ns: int) -> None:
        end_ns = now_ns + _to_ns(self.settings.seconds_after)
        # If the sink has closed the clip after a failure, this corner case needs a new one.
        if self._window and (self.sink.is_clip_closed or self._is_full(self._window, now_ns)):
            is_split = now_ns < self._window.end_ns
            self._window.end_ns = min(self._window.end_ns, now_ns)
            self._finish_clip(["the next clip holds the rest of the window"] if is_split else [])
        if self._window:
            self.sink.submit(lambda: self.sink.writer.add_case(case))
            self._window.end_ns = end_ns
            self._write_messages(self.buffer.get_messages_from(self._first_unwritten))
        else:
            self.sink.start_clip(case, now_ns, self.settings)
            self._window = TimeWindow(now_ns - _to_ns(self.settings.seconds_before), end_ns)
            self._write_messages(self.buffer.get_persistent_messages())
            self._write_messages(self.buffer.get_messages_from(0))

    def _finish_clip(self, extra_gaps: Iterable[str] = ()) -> None:
        if window := self._window:
            self._window, lost_count = None, self._coverage.count_losses(window)
            gaps = [*extra_gaps, *self._coverage.describe_gaps(window, self.expected_topics)]
            self.sink.submit(lambda: self.sink.writer.add_losses(lost_count))
            self.sink.submit(lambda: self.sink.writer.finish_clip(*gaps))

    def _is_full(self, window: TimeWindow, now_ns: int) -> bool:
        """Return whether a corner case at `now_ns` would extend `window` past `longest_clip`."""
        end_ns = now_ns + _to_ns(self.settings.seconds_after)
        return end_ns - window.start_ns > _to_ns(self.settings.longest_clip)

    def _write_messages(self, messages: Iterable[Message]) -> None:
        self._first_unwritten = self.buffer.next_sequence_number
        for message in messages:
            self.sink.write_message(message)

    def _free_memory(self, required_bytes: int) -> bool:
        """Evict old messages, and return whether `required_bytes` fit. Queued ones stay in use."""
        limit_bytes = self.settings.memory_limit * BYTES_PER_MB
        max_used_bytes = limit_bytes - min(self.reserved_bytes, limit_bytes / 2) - required_bytes
        while self.buffer.used_bytes > max_used_bytes and len(self.buffer):
            is_written = self.buffer.next_sequence_number - len(self.buffer) < self._first_unwritten
            if (time_ns := self.buffer.evict_oldest()) is not None:
                self.dropped_count += 0 if is_written else 1
                self._coverage.add_loss(time_ns, written_to=self._window if is_written else None)
        return self.buffer.used_bytes <= max_used_bytes

    def _check_rate_limit(self, message: Message) -> bool:
        """Return whether the message is due and, if so, schedule the next one on its topic."""
        name, periods_ns = message.topic.name, self._min_periods_ns
        if not (
            period_ns := periods_ns.get(name)
            or periods_ns.get(name.removesuffix(COMPRESSED_SUFFIX))
        ):
            return True
        if message.time_ns < (due_ns := self._due_times_ns[name]):
            return False
        # Schedule from the due time, so that jitter does not halve the rate.
        self._due_times_ns[name] = max(due_ns, message.time_ns - period_ns // 4) + period_ns
        return True


def _to_ns(seconds: float) -> int:
    return round(seconds * 1e9)
