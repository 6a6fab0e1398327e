"""A clip's ending is `whole` only if its window, here 7 s to 12 s, is completely recorded."""

from dataclasses import replace

import numpy as np
import pytest
from factories import (
    SECOND_NS,
    create_recorder,
    make_corner_case_message,
    make_filler_message,
    read_payloads,
    record_messages,
)

from calib_perception.bags.recording import Message, Topic
from calib_perception.detections import Header
from calib_perception.messages import cdr, topics
from calib_perception.messages.sensor_data import encode_cloud
from calib_perception.recorder.metadata import ClipMetadata
from calib_perception.recorder.store import list_finished_clips

FLAG_TIME_S = 10


def make_scan(time_s, receive_time_s=None):
    data = encode_cloud(
        Header(round((time_s + 1) * SECOND_NS), "lidar"), np.zeros((1, 4), np.float32)
    )
    time_ns = round((time_s if receive_time_s is None else receive_time_s) * SECOND_NS)
    return Message(Topic.from_name(topics.POINTS), time_ns, data)


def make_odometry(time_s):
    return Message(Topic("/odometry", cdr.STRING), round(time_s * SECOND_NS), b"")


def make_drive(start=0, end=20, is_lost=lambda time_s: False):
    """Return scans and odometry at 10 Hz from `start` to `end` seconds, and one corner case."""
    messages = []
    for tick in range(round(start * 10), round(end * 10) + 1):
        time_s = tick / 10
        messages.append(make_odometry(time_s))
        if not is_lost(time_s):
            messages.append(make_scan(time_s))
        if time_s == FLAG_TIME_S:
            messages.append(make_corner_case_message(time_s))
    return messages


def shift_clock(messages, start_s, step_s):
    start_ns, step_ns = start_s * SECOND_NS, round(step_s * SECOND_NS)
    return [
        replace(message, time_ns=message.time_ns + step_ns)
        if message.time_ns >= start_ns
        else message
        for message in messages
    ]


def load_metadata(directory):
    (clip,) = list_finished_clips(directory)
    return ClipMetadata.load(clip)


@pytest.mark.parametrize(
    "messages",
    [
        make_drive(),
        make_drive(start=7, end=12),
        make_drive(is_lost=lambda time_s: 5 < time_s < 7 or 12 < time_s < 14),
        shift_clock(make_drive(), 10.5, -0.101),
        [
            replace(message, time_ns=message.time_ns - 10**6 * (index % 2))
            for index, message in enumerate(make_drive(1))
        ],
    ],
    ids=["long", "exact", "outages outside the window", "a small step back", "reordered by 1 ms"],
)
def test_complete_window_has_no_gaps(tmp_path, messages):
    record_messages(tmp_path, messages)
    metadata = load_metadata(tmp_path)
    assert (metadata.ending, metadata.gaps, metadata.messages_lost) == ("whole", (), 0)
    assert len(read_payloads(list_finished_clips(tmp_path)[0], topics.POINTS)) >= 50


@pytest.mark.parametrize("seed", range(5))
def test_transport_jitter_is_not_a_gap(tmp_path, seed):
    times_s = np.arange(200) / 10
    receive_times_s = np.maximum.accumulate(
        times_s + np.random.default_rng(seed).uniform(0, 0.3, 200)
    )
    scans = list(map(make_scan, times_s, receive_times_s))
    record_messages(
        tmp_path, [*scans[:100], make_corner_case_message(receive_times_s[99]), *scans[100:]]
    )
    assert load_metadata(tmp_path).ending == "whole"


@pytest.mark.parametrize(
    ("messages", "expected_gap"),
    [
        (make_drive(end=10.4), "recording ended"),
        (make_drive(start=8), "recording began"),
        (shift_clock(make_drive(), 11, -1), "jumped back 0.9 s"),
        (shift_clock(make_drive(), 9, -1), "jumped back 0.9 s"),
        (shift_clock(make_drive(), 11, 3600), "the clock jumped"),
        (shift_clock(make_drive(), 9, 3600), "the clock jumped"),
        (shift_clock(make_drive(), 10.5, 1), "no frame for 1.10 s"),
        (make_drive(is_lost=lambda time_s: time_s == 9), "no frame for 0.20 s"),
        (make_drive(is_lost=lambda time_s: time_s > 11), "no frame for 1.00 s"),
        (make_drive(is_lost=lambda time_s: time_s < 8), "no frame for 1.00 s"),
        (make_drive(is_lost=lambda time_s: 5 < time_s < 14), "no frame for 5.00 s"),
    ],
)
def test_incomplete_window_is_cut_short_with_gap_description(tmp_path, messages, expected_gap):
    record_messages(tmp_path, messages)
    metadata = load_metadata(tmp_path)
    assert metadata.ending == "cut_short"
    assert expected_gap in "; ".join(metadata.gaps)


def test_expected_topic_without_frames_is_a_gap(tmp_path):
    recorder = create_recorder(tmp_path)
    recorder.expected_topics = [topics.POINTS]
    for message in make_drive(is_lost=lambda _: True):
        recorder.add_message(message)
    assert load_metadata(tmp_path).gaps == ("/lidar/points has no frame for 5.00 s",)


@pytest.mark.parametrize(("time_s", "expected"), [(6, ("whole", 0)), (8, ("cut_short", 3))])
def test_missed_messages_count_only_inside_window(tmp_path, time_s, expected):
    recorder = create_recorder(tmp_path)
    for message in make_drive():
        recorder.add_message(message)
        if message == make_odometry(time_s):
            recorder.add_missed_messages(3)
    metadata = load_metadata(tmp_path)
    assert (metadata.ending, metadata.messages_lost) == expected


def test_memory_drops_count_in_every_clip_that_lacks_them(tmp_path):
    messages = [
        *(make_filler_message(time_s, 300_000) for time_s in range(30)),
        make_corner_case_message(10),
        make_corner_case_message(12),
    ]
    messages.sort(key=lambda message: message.time_ns)
    record_messages(tmp_path, messages, memory_limit=1, longest_clip=5)
    assert len(list_finished_clips(tmp_path)) == 2
    for clip in list_finished_clips(tmp_path):
        metadata, scan_count = ClipMetadata.load(clip), len(read_payloads(clip, topics.POINTS))
        assert (metadata.ending, metadata.messages_lost) == ("cut_short", 6 - scan_count)


def test_split_clip_reports_gap(tmp_path):
    messages = make_drive()
    messages.insert(messages.index(make_scan(11)), make_corner_case_message(11))
    record_messages(tmp_path, messages, longest_clip=5.5)
    first_clip, second_clip = map(ClipMetadata.load, list_finished_clips(tmp_path))
    assert (first_clip.gaps, second_clip.gaps) == (
        ("the next clip holds the rest of the window",),
        (),
    )
