"""The latency benchmark of the live lidar node."""

from factories import make_cloud_messages

from calib_perception.benchmarks.live import measure_node_latency
from calib_perception.settings.groups import Settings


def test_node_latency_counts_an_unanswered_frame_as_dropped(ros_environment, scans):
    valid = make_cloud_messages(scans[:1])[0].data
    row = measure_node_latency([valid, valid[:100]], Settings(), frame_count=5)
    assert row["runs"] + row["dropped"] == 5
    assert row["dropped"] >= 2  # the truncated scans; a loaded node may skip valid ones too
    assert 0 < row["median"] <= row["p99"]
    assert row["peak MB"] > 50
