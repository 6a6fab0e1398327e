"""The lidar node over DDS at 10 Hz: its start-up time, latency, memory and idle CPU load."""

import time
from collections import defaultdict
from itertools import cycle, islice

from calib_perception.bags.recording import Topic
from calib_perception.benchmarks import timing
from calib_perception.detections import Header
from calib_perception.errors import RuntimeFailure
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import decode_header, replace_stamp
from calib_perception.playback.player import open_player
from calib_perception.playback.private_graph import isolate_ros_graph, spawn_nodes
from calib_perception.settings.groups import DetectorSettings, Settings
from calib_perception.settings.sensors import PlannedNode
from calib_perception.stages.detectors import LidarStage

_PERIOD_NS, _IDLE_DURATION_S = 10**8, 3
_LIDAR_NODE, _CAMERA_NODE = "lidar_detector", "camera_detector"


def measure_node_latency(
    scans: list[bytes], settings: Settings, image: bytes | None = None, frame_count: int = 200
) -> timing.Row:
    """Measure the node. With an `image`, the camera node runs too, and each has one thread."""
    nodes, outputs = [PlannedNode(_LIDAR_NODE, _LIDAR_NODE, {})], [topics.DETECTIONS]
    if image:
        nodes = [PlannedNode(name, name, {"threads": 1}) for name in (_LIDAR_NODE, _CAMERA_NODE)]
        outputs.append(topics.CAMERA_OBJECTS)
    sent_s: dict[Header | None, float] = {}
    received_s: dict[str, dict[Header | None, float]] = defaultdict(dict)

    def record_output(topic_name: str, data: bytes) -> None:
        received_s[topic_name][decode_header(data)] = time.monotonic()

    def publish_frame(scan: bytes) -> None:
        player.wait_until_due(player.time_ns + _PERIOD_NS)
        if image:
            player.publish(topics.IMAGE, replace_stamp(image, player.time_ns))
        scan = replace_stamp(scan, player.time_ns)
        sent_s[decode_header(scan)] = time.monotonic()
        player.publish(topics.POINTS, scan)

    isolate_ros_graph()
    with open_player({}, record_output, map(Topic.from_name, outputs)) as player:
        for topic in (Topic.from_name(topics.POINTS), Topic(topics.IMAGE, cdr.IMAGE)):
            player.advertise(topic)
        start_s = time.monotonic()
        with spawn_nodes(settings, nodes) as processes:
            while len(received_s) < len(outputs):
                if exited := [name for name in processes if processes[name].poll() is not None]:
                    raise RuntimeFailure(f"the node {exited[0]} exited; see its error above")
                publish_frame(scans[0])
            output_times_s, pid = received_s[topics.DETECTIONS], processes[_LIDAR_NODE].pid
            sent_s.clear()
            for scan in islice(cycle(scans), frame_count):
                publish_frame(scan)
            player.spin(1)
            busy_cpu_s = timing.read_cpu_time_s(pid)
            player.spin(_IDLE_DURATION_S)
            idle_cpu_s = timing.read_cpu_time_s(pid) - busy_cpu_s
            peak_mb = timing.read_memory_mb(pid, peak=True)
    latencies_s = [output_times_s[key] - sent_s[key] for key in sent_s if key in output_times_s]
    return timing.summarize_latencies(latencies_s) | {
        "dropped": frame_count - len(latencies_s),
        "first output, s": min(output_times_s.values()) - start_s,
        "peak MB": peak_mb,
        "idle, % of a core": 100 * idle_cpu_s / _IDLE_DURATION_S,
    }


def measure_stage_latency(
    scans: list[bytes], settings: DetectorSettings, frame_count: int = 200
) -> timing.Row:
    """Measure the stage without ROS, also at 10 Hz, since idling affects caches and CPU clocks."""
    stage, latencies_s = LidarStage(settings), []
    for scan in islice(cycle(scans), frame_count):
        start_s = time.monotonic()
        stage.process(scan, cdr.POINT_CLOUD, StaticTransforms()).encoders["detections"]()
        latencies_s.append(time.monotonic() - start_s)
        time.sleep(max(_PERIOD_NS / 1e9 - latencies_s[-1], 0))
    return timing.summarize_latencies(latencies_s)
