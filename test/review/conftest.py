"""Recorded clips for the review tests."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from factories import SECOND_NS, make_car_box, make_detections, make_detections_2d, record_messages
from PIL import Image

from calib_perception.bags.recording import TF_STATIC_TOPIC, Message, Topic
from calib_perception.detections import Header
from calib_perception.geometry.cameras import BODY_TO_OPTICAL
from calib_perception.geometry.transforms import Transform, quaternions_to_rotations
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import encode_corner_case, encode_objects
from calib_perception.messages.rig import encode_camera_info, encode_transform
from calib_perception.messages.sensor_data import encode_cloud, encode_image
from calib_perception.monitor.criteria import CornerCase, Reason
from calib_perception.simulation.camera import SimulatedCamera

TILT = quaternions_to_rotations(np.array([[0, np.sin(0.05), 0, np.cos(0.05)]]))[0]
CORNER_CASES_BY_FRAME = {5: ("entropy", 0.4), 25: ("point_loss", 1.0), 45: ("entropy", 0.7)}


def generate_messages():
    """Yield a tilted lidar's and a camera's frames. A cloud has one point, a box centre."""
    yield Message(
        TF_STATIC_TOPIC,
        0,
        encode_transform(Header(0, "lidar"), "camera", Transform(BODY_TO_OPTICAL.T)),
    )
    info = encode_camera_info(Header(0, "camera"), SimulatedCamera().intrinsics)
    yield Message(Topic.from_name(topics.CAMERA_INFO), 0, info)
    for frame in range(55):
        time_ns = (frame + 1) * SECOND_NS // 10
        lidar, camera = Header(time_ns, "lidar"), Header(time_ns + 10**7, "camera")
        boxes = [make_car_box(10 + frame / 10, 1, 0.3), make_car_box(-20), make_car_box(0, 9)]
        objects = make_detections(boxes, [0.9, 0.5, 0.1], header=lidar, ground_alignment=TILT)
        objects = replace(objects, classes=np.array(["car", "<b>van</b>", "car"]))
        image = Image.new("RGB", (624, 192), (frame, 90, 90))
        payloads = {
            Topic.from_name(topics.POINTS): encode_cloud(lidar, np.array([[*boxes[0][:3], 1]])),
            Topic(topics.IMAGE, cdr.IMAGE): encode_image(camera, image),
            Topic.from_name(topics.OBJECTS): encode_objects(objects),
            Topic.from_name(topics.CAMERA_OBJECTS): encode_objects(
                make_detections_2d([[99, 99, 40, 30]], header=camera)
            ),
        }
        if frame in CORNER_CASES_BY_FRAME:
            criterion, severity = CORNER_CASES_BY_FRAME[frame]
            reason = Reason(criterion, "</script><img src=x> odd", 1, 1, "lidar", (1,))
            corner_case = CornerCase(lidar, (reason,), {"lidar": objects}, severity)
            payloads[Topic.from_name(topics.CORNER_CASES)] = encode_corner_case(corner_case)
        yield from (Message(topic, time_ns, data) for topic, data in payloads.items())


@pytest.fixture(scope="session")
def recorded_clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recorded")
    record_messages(directory, generate_messages(), seconds_before=0.3, seconds_after=0.2)
    return directory


@pytest.fixture
def clips(recorded_clips, tmp_path):
    """A directory of three clips. Each has six frames, and the fourth is flagged."""
    return shutil.copytree(recorded_clips, tmp_path / "clips")
