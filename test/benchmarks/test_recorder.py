"""The recorder benchmark: its clip verifier, and short runs of the real node."""

from dataclasses import replace
from types import SimpleNamespace

from factories import write_bag

from calib_perception.bags.recording import Message
from calib_perception.benchmarks.recorder import (
    SensorLoad,
    measure_crash_recovery,
    measure_under_load,
)
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import Settings

SETTINGS = replace_settings(Settings(), {"recorder.free_space_floor": 0})
MESSAGES_PER_SECOND = 10 + 2 * 30


def test_verifier_counts_missing_and_corrupt_messages(tmp_path):
    load, messages = SensorLoad(scale=0.002), []
    topics = {topic.name: topic for topic in load.topics}

    def publish(name, data):
        messages.append(Message(topics[name], len(messages), data))

    load.publish_for(SimpleNamespace(spin=lambda _: None, publish=publish), 1, triggers_s=[])
    assert load.sent_bytes == sum(len(message.data) for message in messages)
    intact_clip = write_bag(tmp_path / "intact", messages)
    assert list(load.verify_clips([intact_clip]).values()) == [MESSAGES_PER_SECOND, 0]

    messages[20] = replace(messages[20], data=messages[20].data[:-1])
    del messages[30:32]
    damaged_clip = write_bag(tmp_path / "damaged", messages)
    assert load.verify_clips([damaged_clip, intact_clip]) == {
        "messages in clips": 2 * MESSAGES_PER_SECOND - 3,
        "missing among them": 3,
    }


def test_light_load_is_recorded_without_loss(ros_environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = measure_under_load(SETTINGS, duration_s=1, scale=0.01)
    assert (row["clips"], row["missing among them"]) == (1, 0)
    assert row["counted as lost"] == row["dropped for memory"] == 0
    assert MESSAGES_PER_SECOND / 2 < row["messages in clips"] <= MESSAGES_PER_SECOND
    assert not list(tmp_path.iterdir())


def test_next_recorder_salvages_the_clip_of_a_killed_one(ros_environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = measure_crash_recovery(SETTINGS, kill_count=1, scale=0.05)
    assert row["salvaged clips"] == 1
    assert row["messages in clips"] > 0
    assert row["unreadable clips"] == row["leftovers"] == row["missing among them"] == 0
