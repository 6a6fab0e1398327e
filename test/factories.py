"""Factories for the detections, labels, messages and files that tests use."""

import io
import resource
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.writer import create_bag
from calib_perception.datasets.frames import DatasetRecording
from calib_perception.detections import Detections, Detections3D, Header, SensorStatistics
from calib_perception.geometry.transforms import quaternions_to_rotations
from calib_perception.ground_truth import GroundTruth
from calib_perception.messages import topics
from calib_perception.messages.cdr import (
    COMPRESSED_IMAGE,
    IMAGE,
    POINT_CLOUD,
    TRANSFORMS,
    encode_message,
    get_message_class,
)
from calib_perception.messages.common import create_header
from calib_perception.messages.objects import encode_corner_case
from calib_perception.messages.sensor_data import (
    encode_cloud,
    encode_compressed_image,
    encode_image,
)
from calib_perception.monitor.criteria import CornerCase, Reason
from calib_perception.monitor.monitor import CornerCaseMonitor
from calib_perception.offline.inputs import save_recording
from calib_perception.recorder.recorder import ClipRecorder
from calib_perception.recorder.sink import ClipSink
from calib_perception.recorder.store import ClipStore
from calib_perception.recorder.writer import ClipWriter
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.settings.recorder import RecorderSettings

ROOT = Path(__file__).parents[1]
HEADER = Header(1_500_000_000, "lidar")
CLASSES = ("car", "pedestrian", "cyclist")
SECOND_NS = 10**9
DETECTOR_TOPIC = "/other/detections"


def make_car_box(x=10.0, y=0.0, yaw=0.0):
    return [x, y, -1.0, 4.0, 1.8, 1.5, yaw]


def make_random_boxes(rng, count, spread=30.0):
    centres, sizes = rng.uniform(-spread, spread, (count, 3)), rng.uniform(0.4, 5, (count, 3))
    return np.column_stack([centres, sizes, rng.uniform(-np.pi, np.pi, count)])


def make_random_rotations(rng, count):
    return quaternions_to_rotations(rng.normal(size=(count, 4)))


def make_detections(boxes, scores=None, **changes):
    boxes = np.reshape(boxes, (-1, 7)).astype(float)
    scores = np.linspace(0.99, 0.8, len(boxes)) if scores is None else np.array(scores, float)
    covariances = np.tile(0.01 * np.eye(7), (len(boxes), 1, 1))
    defaults = Detections3D(
        header=HEADER,
        sensor_statistics=SensorStatistics(7, np.full(16, 5000)),
        model_id="model",
        model_classes=CLASSES,
        classes=np.full(len(boxes), "car"),
        scores=scores,
        raw_scores=scores,
        aligned_boxes=boxes,
        raw_aligned_boxes=boxes,
        covariances=covariances,
        raw_covariances=covariances,
        flip_probabilities=np.full(len(boxes), 0.1),
        point_counts=np.arange(len(boxes)),
    )
    return replace_fields(defaults, **changes)


def replace_fields(detections, **changes):
    """Like `replace`, but also for `boxes` and the fields of `sensor_statistics`."""
    statistics = {name: changes.pop(name) for name in vars(SensorStatistics()) if name in changes}
    changes["sensor_statistics"] = replace(detections.sensor_statistics, **statistics)
    boxes = np.array(changes.pop("boxes", detections.boxes))
    if detections.is_3d:
        boxes[:, :3] = boxes[:, :3] @ changes.get("ground_alignment", detections.ground_alignment).T
    return replace(detections, aligned_boxes=boxes, raw_aligned_boxes=boxes, **changes)


def make_labels(boxes, classes=None, **changes):
    boxes = np.reshape(boxes, (-1, 7)).astype(float)
    names = np.array(["car"] * len(boxes) if classes is None else classes, str)
    defaults = GroundTruth(
        HEADER, names, boxes, np.zeros(len(boxes), bool), np.zeros(len(boxes), "u1")
    )
    return replace(defaults, **changes)


def make_cloud_messages(scans, name=topics.POINTS):
    topic = replace(Topic.from_name(topics.POINTS), name=name)
    return [Message(topic, s.header.stamp_ns, encode_cloud(s.header, s.points)) for s in scans]


def make_image_message(image, name, time_ns=SECOND_NS):
    """A PNG if the name ends in /compressed, and otherwise raw."""
    header = Header(time_ns, name.split("/")[1])
    if not name.endswith("/compressed"):
        return Message(Topic(name, IMAGE), time_ns, encode_image(header, image))
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return Message(
        Topic(name, COMPRESSED_IMAGE),
        time_ns,
        encode_compressed_image(header, "png", file.getvalue()),
    )


def write_bag(path, messages):
    with create_bag(path) as write:
        for message in messages:
            write(message)
    return path


def make_tf_static_message(*links, time_ns=0):
    """A /tf_static message of (parent, child, translation, quaternion) links."""
    vector_class, quaternion_class = (
        get_message_class("geometry_msgs/Vector3"),
        get_message_class("geometry_msgs/Quaternion"),
    )
    stamped = [
        get_message_class("geometry_msgs/TransformStamped")(
            create_header(Header(0, parent)),
            child,
            get_message_class("geometry_msgs/Transform")(
                vector_class(*translation), quaternion_class(*quaternion)
            ),
        )
        for parent, child, translation, quaternion in links
    ]
    topic = replace(Topic.from_name(topics.STATIC_TRANSFORMS), latched=True)
    return Message(topic, time_ns, encode_message(get_message_class(TRANSFORMS)(stamped)))


def write_detector_bag(path, frames):
    """Another detector's output on OTHER, with its labels."""
    recording = DatasetRecording(path.name)
    for frame, ground_truth in frames:
        recording.add_results(DETECTOR_TOPIC, frame)
        recording.add_labels(ground_truth)
    save_recording(recording, path)
    return path


def project_to_image(frames):
    """Convert frames of 3D boxes to 2D boxes, whose errors scale with their size."""

    def project_boxes(boxes):
        return boxes[:, [0, 1, 3, 4]] * 20 + [1500, 1500, 0, 0]

    return [
        (
            Detections.plain(
                frame.classes,
                frame.scores,
                project_boxes(frame.boxes),
                frame.model_id,
                frame.header,
            ),
            replace(ground_truth, boxes=project_boxes(ground_truth.boxes)),
        )
        for frame, ground_truth in frames
    ]


def read_payloads(path, name):
    return [message.data for message in Bag(path).read_messages({name})]


KITTI_CALIBRATION = """\
P2: 700 0 600 0 0 700 180 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 -0.1 1 0 0 -0.3
"""
KITTI_LABELS = """\
Car 0.00 0 0.0 500 150 600 220 1.5 1.8 4.0 -2.0 1.65 19.7 -1.5707963
Pedestrian 0.00 2 0.0 700 150 720 180 1.8 0.6 0.8 3.0 1.6 29.7 0.0
DontCare -1 -1 -10 100 160 200 200 -1 -1 -1 -1000 -1000 -1000 -10
"""


def write_kitti(root, names=("000000",), label_text=KITTI_LABELS):
    for directory in ("velodyne", "label_2", "calib"):
        (root / directory).mkdir(parents=True)
    for name in names:
        np.arange(1, 41, dtype="<f4").tofile(root / "velodyne" / f"{name}.bin")
        (root / "label_2" / f"{name}.txt").write_bytes(label_text.encode())
        (root / "calib" / f"{name}.txt").write_text(KITTI_CALIBRATION)
    return root


def make_corner_case_message(time_s, criterion="manual", severity=1.0):
    case = CornerCase(HEADER, (Reason(criterion, "why", 1, 1),), {}, severity)
    return Message(
        Topic.from_name(topics.CORNER_CASES), round(time_s * SECOND_NS), encode_corner_case(case)
    )


def make_filler_message(time_s, size=10, name=topics.POINTS):
    return Message(Topic(name, POINT_CLOUD), round(time_s * SECOND_NS), bytes(size))


@contextmanager
def limit_file_size(size):
    """Writing a file past `size` bytes raises OSError, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def create_recorder(directory, **settings):
    config = RecorderSettings(**{"free_space_floor": 0} | settings)
    return ClipRecorder(
        ClipSink(ClipWriter(ClipStore(directory))), config, config.parse_rate_limits()
    )


def record_messages(directory, messages, **settings):
    recorder = create_recorder(directory, **settings)
    for message in messages:
        recorder.add_message(message)
    recorder.close()
    return recorder


def make_detections_2d(boxes, score=0.99, **changes):
    """Return detections like the camera detector's, by default in an image of 624 x 192."""
    boxes = np.reshape(boxes, (-1, 4))
    defaults = Detections.plain(["car"] * len(boxes), [score] * len(boxes), boxes)
    values = {
        "header": Header(0, "camera"),
        "image_size": np.array([624, 192]),
        "brightness": 0.4,
        "checksum": 0,
    }
    return replace_fields(defaults, **{"model_classes": CLASSES} | values | changes)


def enable_only(criterion):
    return {f"{name}.enabled": name == criterion for name in MonitorSettings().criteria}


def run_monitor(frames, times=None, **settings):
    """Return the corner cases by frame index. The default budget is unlimited."""
    monitor = CornerCaseMonitor(replace_settings(MonitorSettings(budget=1.0), settings))
    times = np.arange(len(frames)) / 10 if times is None else times
    cases = {}
    for index, (frame, time) in enumerate(zip(frames, times, strict=True)):
        header = replace(frame.header, stamp_ns=HEADER.stamp_ns + round(time * SECOND_NS))
        for case in monitor.observe_frame(replace(frame, header=header), round(time * SECOND_NS)):
            cases[index] = replace(case, header=frame.header)
    return cases


def kill_process(counter_path, times, recording):
    """A job that kills its own process on its first `times` runs."""
    with counter_path.open("a") as file:
        kill_count = file.tell()
        file.write("x")
    if kill_count < times:
        signal.raise_signal(signal.SIGKILL)
    return recording.name
