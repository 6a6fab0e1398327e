"""Merging /tf_static, of which `ros2 bag play` keeps only 10 messages for a late subscriber."""

from dataclasses import replace

from factories import (
    SECOND_NS,
    make_corner_case_message,
    make_filler_message,
    make_tf_static_message,
    read_payloads,
    record_messages,
    write_bag,
)

from calib_perception.bags.recording import Message, Topic
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import encode_settings
from calib_perception.settings.recorder import RecorderSettings

IDENTITY = (0, 0, 0, 1)


def create_message(time_s=0, rotation=IDENTITY, **x_by_child):
    transforms = [("base_link", child, (x, 0, 0), rotation) for child, x in x_by_child.items()]
    return make_tf_static_message(*transforms, time_ns=time_s * SECOND_NS)


def read_trees(bag, name=topics.STATIC_TRANSFORMS):
    messages = (cdr.decode_message(data, cdr.TRANSFORMS) for data in read_payloads(bag, name))
    return [
        {stamped.child_frame_id: stamped.transform.translation.x for stamped in message.transforms}
        for message in messages
    ]


def test_clip_merges_many_publishers_into_one_message(tmp_path):
    expected = {f"frame_{index}": index for index in range(25)}
    messages = [create_message(**{child: x}) for child, x in expected.items()]
    settings_topic = replace(Topic.from_name(topics.SETTINGS), latched=True)
    messages.insert(12, Message(settings_topic, 0, encode_settings("recorder", RecorderSettings())))
    record_messages(tmp_path, [*messages, make_filler_message(99), make_corner_case_message(100)])
    (clip,) = tmp_path.iterdir()
    assert read_trees(clip) == [expected]


def test_newest_transform_overrides_older_one_for_same_frame(tmp_path):
    messages = [create_message(a=1), create_message(a=2, b=2), create_message(a=3)]
    record_messages(tmp_path, [*messages, make_filler_message(99), make_corner_case_message(100)])
    (clip,) = tmp_path.iterdir()
    assert read_trees(clip) == [{"a": 3, "b": 2}]


def test_later_transform_is_written_with_complete_tree(tmp_path):
    messages = [
        create_message(0, a=1),
        create_message(0, b=1),
        make_filler_message(1),
        create_message(2, a=5),
    ]
    assert read_trees(write_bag(tmp_path / "bag", messages)) == [{"a": 1, "b": 1}, {"a": 5, "b": 1}]


def test_invalid_transform_does_not_replace_valid_one(tmp_path):
    messages = [create_message(a=1), create_message(rotation=(0, 0, 0, 0), a=2)]
    assert read_trees(write_bag(tmp_path / "bag", messages)) == [{"a": 1}]


def test_namespaces_are_merged_separately_and_dynamic_transforms_are_not(tmp_path):
    def remap_topic(message, name):
        return replace(message, topic=replace(message.topic, name=name))

    messages = [create_message(a=1), create_message(b=2)]
    renamed = [
        remap_topic(message, name) for name in ("/rear/tf_static", "/tf") for message in messages
    ]
    bag = write_bag(tmp_path / "bag", [create_message(c=3), *renamed])
    assert read_trees(bag) == [{"c": 3}]
    assert read_trees(bag, "/rear/tf_static") == [{"a": 1, "b": 2}]
    assert read_trees(bag, "/tf") == [{"a": 1}, {"b": 2}]
