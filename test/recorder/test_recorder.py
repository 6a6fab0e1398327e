"""Clip windows, rate and memory limits, and the asynchronous sink."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from factories import (
    HEADER,
    SECOND_NS,
    create_recorder,
    limit_file_size,
    make_corner_case_message,
    make_filler_message,
    make_tf_static_message,
    read_payloads,
    record_messages,
)

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Topic
from calib_perception.errors import InputError
from calib_perception.messages import topics
from calib_perception.messages.common import encode_settings
from calib_perception.messages.rig import encode_camera_info
from calib_perception.recorder.metadata import ClipMetadata
from calib_perception.recorder.recorder import ClipRecorder
from calib_perception.recorder.sink import AsyncClipSink
from calib_perception.recorder.store import ClipStore, list_finished_clips
from calib_perception.recorder.writer import ClipWriter
from calib_perception.settings.recorder import RecorderSettings
from calib_perception.simulation.camera import SimulatedCamera


def make_drive(times_s, flag_times_s, size=10):
    messages = []
    for time_s in times_s:
        messages.append(make_filler_message(time_s, size))
        if time_s in flag_times_s:
            messages.append(make_corner_case_message(time_s))
    return messages


def read_clip_times_s(directory, name=topics.POINTS):
    clips = (Bag(path).read_messages({name}) for path in list_finished_clips(directory))
    return [[message.time_ns / SECOND_NS for message in clip] for clip in clips]


def test_clip_spans_seconds_before_and_after(tmp_path):
    record_messages(tmp_path, make_drive(range(30), {10, 20}))
    assert read_clip_times_s(tmp_path) == [[*range(7, 13)], [*range(17, 23)]]
    assert [path.name for path in sorted(tmp_path.iterdir())] == [
        "19700101_000010_manual",
        "19700101_000020_manual",
    ]


def test_overlapping_windows_merge_up_to_longest_clip(tmp_path):
    record_messages(tmp_path, make_drive(range(30), {10, 12, 14, 16}), longest_clip=9)
    assert read_clip_times_s(tmp_path) == [[*range(7, 17)], [*range(13, 19)]]


@pytest.mark.parametrize("seed", range(5))
def test_clips_contain_union_of_windows_without_duplicates(tmp_path, seed):
    flag_times_s = set(np.random.default_rng(seed).integers(0, 100, 12).tolist())
    record_messages(tmp_path, make_drive(range(100), flag_times_s), longest_clip=1000)
    expected = [
        time_s
        for time_s in range(100)
        if any(flag_s - 3 <= time_s <= flag_s + 2 for flag_s in flag_times_s)
    ]
    assert [time_s for clip in read_clip_times_s(tmp_path) for time_s in clip] == expected


def test_reasons_start_with_most_severe_corner_case(tmp_path):
    record_messages(
        tmp_path,
        [
            make_corner_case_message(1, "entropy", 0.3),
            make_corner_case_message(2, "crowding", 0.6),
            make_corner_case_message(3, "vanished", 0.4),
        ],
    )
    metadata = ClipMetadata.load(list_finished_clips(tmp_path)[0])
    assert (metadata.severity, metadata.flags) == (0.6, 3)
    assert list(metadata.reasons) == ["crowding", "entropy", "vanished"]


def test_clock_jump_back_finishes_clip_and_names_stay_unique(tmp_path):
    record_messages(tmp_path, make_drive(range(6), {5}) + make_drive(range(4, 9), {5}))
    assert read_clip_times_s(tmp_path) == [[2, 3, 4, 5], [4, 5, 6, 7]]


def test_advance_time_finishes_clip_without_messages(tmp_path):
    recorder = create_recorder(tmp_path)
    recorder.add_message(make_corner_case_message(1))
    recorder.advance_time(6 * SECOND_NS)
    assert not list_finished_clips(tmp_path)
    recorder.advance_time(7 * SECOND_NS)
    assert len(list_finished_clips(tmp_path)) == 1


def test_every_clip_contains_latest_persistent_messages(tmp_path):
    def make_transform(child, x):
        return make_tf_static_message(("base_link", child, (x, 0, 0), (0, 0, 0, 1)))

    def make_settings_message(node, seconds_before):
        topic = replace(Topic.from_name(topics.SETTINGS), latched=True)
        return Message(
            topic, 0, encode_settings(node, RecorderSettings(seconds_before=seconds_before))
        )

    camera_info = Message(
        Topic.from_name(topics.CAMERA_INFO),
        0,
        encode_camera_info(HEADER, SimulatedCamera().intrinsics),
    )
    latest = [
        make_transform("a", 1),
        make_transform("b", 0),
        make_settings_message("one", 2.0),
        make_settings_message("two", 1.0),
        camera_info,
    ]
    record_messages(
        tmp_path,
        [
            make_transform("a", 0),
            make_settings_message("one", 1.0),
            *latest,
            *make_drive(range(100), {50, 90}),
        ],
    )
    transforms = [
        ("base_link", child, (x, 0, 0), (0, 0, 0, 1)) for child, x in (("a", 1), ("b", 0))
    ]
    expected = [make_tf_static_message(*transforms), *latest[2:]]
    clips = list_finished_clips(tmp_path)
    assert len(clips) == 2
    for path in clips:
        actual = list(Bag(path).read_messages({message.topic.name for message in latest}))
        assert sorted(message.data for message in actual) == sorted(
            message.data for message in expected
        )
        assert actual[0].time_ns >= 47 * SECOND_NS, "playback would idle until the window starts"
        assert "durability: 1" in (path / "metadata.yaml").read_text()


@pytest.mark.parametrize("name", ["/image", "/image/compressed"])
def test_rate_limit_applies_to_one_topic_despite_jitter(tmp_path, rng, name):
    times_s = np.arange(300) / 30 + rng.uniform(0, 0.004, 300)
    messages = [
        make_filler_message(time_s, name=topic_name)
        for time_s in times_s
        for topic_name in (name, topics.POINTS)
    ]
    record_messages(
        tmp_path,
        [*messages, make_corner_case_message(10)],
        seconds_before=11,
        rate_limits="/image = 10",
    )
    assert len(read_clip_times_s(tmp_path, name)[0]) == pytest.approx(100, abs=1)
    assert len(read_clip_times_s(tmp_path)[0]) == 300


@pytest.mark.parametrize("text", ["image", "image=0", "image=fast", "a b=1", "=2"])
def test_invalid_rate_limit_is_rejected(text):
    with pytest.raises(InputError, match="TOPIC=HERTZ"):
        RecorderSettings(rate_limits=text)


def test_memory_limit_drops_and_counts_messages(tmp_path):
    recorder = record_messages(tmp_path, make_drive(range(4), {3}, size=400_000), memory_limit=1)
    assert read_clip_times_s(tmp_path) == [[2, 3]]
    assert (
        recorder.dropped_count
        == ClipMetadata.load(list_finished_clips(tmp_path)[0]).messages_lost
        == 2
    )


def test_criterion_is_sanitized_in_clip_name(tmp_path):
    record_messages(tmp_path / "clips", [make_corner_case_message(0, "../../Out Side")])
    assert [path.name for path in tmp_path.glob("*/*")] == ["19700101_000000__out_side"]


@pytest.mark.parametrize("definition", ["", "elsewhere/Part part"])
def test_undefined_type_is_rejected_without_aborting_clip(tmp_path, definition):
    recorder = create_recorder(tmp_path)
    with pytest.raises(InputError, match="definition of unknown/msg/Type"):
        recorder.add_message(Message(Topic("/odd", "unknown/msg/Type", definition), SECOND_NS, b""))
    recorder.add_message(make_corner_case_message(1))
    recorder.close()
    assert len(list_finished_clips(tmp_path)) == 1


def test_recorder_continues_after_write_failure_and_counts_losses(tmp_path):
    sink = AsyncClipSink(ClipWriter(ClipStore(tmp_path)))
    recorder = ClipRecorder(sink, RecorderSettings(free_space_floor=0))
    with limit_file_size(10**7):
        for message in (
            make_corner_case_message(1),
            make_filler_message(2, 2 * 10**7),
            make_corner_case_message(2),
            make_filler_message(3),
            make_corner_case_message(20),
        ):
            recorder.add_message(message)
        recorder.close()
        sink.shut_down(60)
    assert [path.name for path in tmp_path.iterdir()] == ["19700101_000020_manual"]
    assert (sink.writer.lost_message_count, sink.error) == (4, None)


class BlockingClipWriter(ClipWriter):
    def __init__(self, store):
        super().__init__(store)
        self.unblocked = threading.Event()

    def write_message(self, message):
        assert self.unblocked.wait(30)
        super().write_message(message)


def test_blocked_writer_does_not_block_recorder_and_queue_respects_memory_limit(tmp_path):
    sink = AsyncClipSink(BlockingClipWriter(ClipStore(tmp_path)))
    recorder = ClipRecorder(sink, RecorderSettings(free_space_floor=0, memory_limit=5))
    for message in make_drive(range(20), set(range(2, 20)), size=10**6):
        recorder.add_message(message)
        assert recorder.buffer.used_bytes <= 5e6
    sink.writer.unblocked.set()
    recorder.close()
    sink.shut_down(60)
    (clip,) = list_finished_clips(tmp_path)
    assert read_clip_times_s(tmp_path) == [[0, 1, 2, 3]]
    assert recorder.dropped_count == ClipMetadata.load(clip).messages_lost == 16
    assert len(read_payloads(clip, topics.CORNER_CASES)) == 18


def test_shutdown_timeout_keeps_corner_case_and_counts_losses(tmp_path):
    sink = AsyncClipSink(BlockingClipWriter(ClipStore(tmp_path)))
    recorder = ClipRecorder(sink, RecorderSettings(free_space_floor=0))
    for message in make_drive(range(4), {3}):
        recorder.add_message(message)
    recorder.close()
    threading.Timer(0.2, sink.writer.unblocked.set).start()
    sink.shut_down(0)
    (clip,) = list_finished_clips(tmp_path)
    metadata = ClipMetadata.load(clip)
    assert (metadata.ending, metadata.messages_lost + len(read_clip_times_s(tmp_path)[0])) == (
        "cut_short",
        4,
    )
    assert len(read_payloads(clip, topics.CORNER_CASES)) == 1


def test_clip_that_cannot_be_extended_finishes_at_window_end(tmp_path):
    recorder = create_recorder(tmp_path, seconds_before=100)
    recorder.add_message(make_corner_case_message(1))
    recorder.advance_time(4 * SECOND_NS)
    assert len(list_finished_clips(tmp_path)) == 1
