"""The offline runner's error policy and ordering, on small bags."""

import numpy as np
import pytest
from factories import SECOND_NS, make_filler_message, make_tf_static_message, write_bag

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Topic
from calib_perception.detections import Header
from calib_perception.errors import InputError, RuntimeFailure, RuntimeUnavailableError
from calib_perception.messages import topics
from calib_perception.messages.sensor_data import decode_cloud, encode_cloud
from calib_perception.offline.inputs import Selection
from calib_perception.offline.runner import FrameHandler, OfflineRunner

LIDAR_TOPIC = Topic.from_name(topics.POINTS)


def create_scan(time_s):
    data = encode_cloud(Header(time_s * SECOND_NS, "lidar"), np.ones((3, 4), np.float32))
    return Message(LIDAR_TOPIC, time_s * SECOND_NS, data)


def decode_stamp_s(data, _transforms):
    return decode_cloud(data).header.stamp_ns // SECOND_NS


def create_failing_handler(error, failing_stamps_s, **options):
    """Return a handler that gives each scan's stamp, or raises `error` at `failing_stamps_s`."""

    def process_scan(data, transforms):
        if (stamp_s := decode_stamp_s(data, transforms)) in failing_stamps_s:
            raise error
        return stamp_s

    return FrameHandler(LIDAR_TOPIC, process_scan, "lidar", **options)


@pytest.fixture
def create_runner(tmp_path):
    def create(messages, *handlers):
        return OfflineRunner(Bag(write_bag(tmp_path / "bag", messages)), Selection(), handlers)

    return create


def test_invalid_frame_is_skipped_and_counted(create_runner, caplog):
    messages = [create_scan(1), make_filler_message(2), create_scan(3)]
    runner = create_runner(messages, FrameHandler(LIDAR_TOPIC, decode_stamp_s, "lidar"))
    assert [step.results for step in runner.run()] == [{"lidar": 1}, {}, {"lidar": 3}]
    statistics = runner.statistics["lidar"]
    assert (len(statistics.latencies_s), statistics.skipped_count) == (2, 1)
    assert isinstance(statistics.error, InputError)
    assert "skipped the frame at 2.000 s" in caplog.text


def test_runtime_failure_is_skipped_and_counted_with_limited_warnings(create_runner, caplog):
    error = RuntimeFailure("inference failed")
    handler = create_failing_handler(error, range(2, 9))
    runner = create_runner(map(create_scan, range(1, 10)), handler)
    assert list(runner.yield_results()) == [1, 9]
    assert runner.statistics["lidar"].skipped_count == 7
    assert runner.statistics["lidar"].error is error
    assert caplog.text.count("inference failed") == 5


def test_unavailable_runtime_ends_the_run(create_runner):
    handler = create_failing_handler(RuntimeUnavailableError("no device"), [2])
    runner = create_runner(map(create_scan, (1, 2, 3)), handler)
    results = runner.yield_results()
    assert next(results) == 1
    with pytest.raises(RuntimeUnavailableError, match=r"^no device$"):
        next(results)
    statistics = runner.statistics["lidar"]
    assert (len(statistics.latencies_s), statistics.skipped_count) == (1, 0)


@pytest.mark.parametrize("error_type", [InputError, RuntimeFailure])
def test_required_handler_without_valid_frame_raises_with_the_cause(create_runner, error_type):
    handler = create_failing_handler(error_type("the cause"), [1, 2])
    runner = create_runner(map(create_scan, (1, 2)), handler)
    with pytest.raises(error_type, match=r"no frame of .*bag could be used: the cause"):
        list(runner.run())
    assert runner.statistics["lidar"].skipped_count == 2


def test_required_handler_without_any_frame_raises_with_its_topic(create_runner):
    handlers = [
        FrameHandler(LIDAR_TOPIC, decode_stamp_s, "lidar"),
        FrameHandler(Topic("/rear/points", LIDAR_TOPIC.type), decode_stamp_s, "rear"),
    ]
    with pytest.raises(InputError, match="could be used: /rear/points has none"):
        list(create_runner([create_scan(1)], *handlers).run())


def test_optional_handler_without_valid_frame_does_not_raise(create_runner):
    handler = create_failing_handler(InputError("the cause"), [1, 2], is_required=False)
    runner = create_runner(map(create_scan, (1, 2)), handler)
    assert list(runner.yield_results()) == []
    assert runner.statistics["lidar"].skipped_count == 2


def test_static_transforms_apply_in_recording_order(create_runner):
    def create_transform(height, time_s):
        link = "base_link", "lidar", (0, 0, height), (0, 0, 0, 1)
        return make_tf_static_message(link, time_ns=time_s * SECOND_NS)

    def get_lidar_height(_data, transforms):
        extrinsics = transforms.lookup_transform("lidar", "base_link")
        return extrinsics.translation[2] if extrinsics else "unknown"

    messages = [create_scan(1), create_transform(1.5, 2), create_scan(3)]
    messages += [create_transform(2.5, 4), create_scan(5)]
    runner = create_runner(messages, FrameHandler(LIDAR_TOPIC, get_lidar_height))
    assert list(runner.yield_results()) == ["unknown", 1.5, 2.5]


def test_handlers_on_one_topic_have_separate_results_and_statistics(create_runner):
    failing = create_failing_handler(InputError("the cause"), [2])
    other = FrameHandler(LIDAR_TOPIC, decode_stamp_s, "other")
    runner = create_runner(map(create_scan, (1, 2)), failing, other)
    assert [step.results for step in runner.run()] == [{"lidar": 1, "other": 1}, {"other": 2}]
    skipped_counts = {name: value.skipped_count for name, value in runner.statistics.items()}
    assert skipped_counts == {"lidar": 1, "other": 0}
