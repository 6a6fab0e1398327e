"""Camera topic selection, and the commands on camera input."""

import json
from dataclasses import replace

import numpy as np
import pytest
from factories import (
    DETECTOR_TOPIC,
    SECOND_NS,
    make_cloud_messages,
    make_image_message,
    read_payloads,
    write_bag,
    write_kitti,
)

from calib_perception.bags.reader import Bag
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.sensor_data import decode_image
from calib_perception.offline.inputs import Selection, find_sensors
from calib_perception.settings.groups import Settings
from calib_perception.simulation.drive import SimulatedDrive
from calib_perception.simulation.lidar import Lidar
from calib_perception.utils.resources import SHIPPED_CAMERA_CALIBRATION


@pytest.fixture
def detr_options(detr):
    return "-p", f"camera_detector.model:={detr.directory}"


@pytest.fixture
def create_camera_bag(portrait, scans, tmp_path):
    def create_bag(image_topics):
        images = [make_image_message(portrait.resize((4, 4)), name) for name in image_topics]
        return Bag(write_bag(tmp_path / "in", images + make_cloud_messages(scans[:1])))

    return create_bag


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (
            [
                "/a/raw/compressed",
                "/a/raw",
                "/a/depth",
                "/ouster/signal_image",
                "/camera/annotated",
            ],
            {},
            "/a/raw",
        ),
        (["/a/raw/compressed"], {"image_topic": "a/raw"}, "/a/raw/compressed"),
        (
            ["/a/raw", "/a/raw/compressed"],
            {"image_topic": "/a/raw/compressed"},
            "/a/raw/compressed",
        ),
        (["/a/raw", "/camera/image/compressed"], {}, "/camera/image/compressed"),
        (["/a/raw", "/b/raw"], {"use_camera": False}, None),
    ],
)
def test_find_sensors_selects_camera_topic_by_type(create_camera_bag, names, options, expected):
    sources = find_sensors(create_camera_bag(names), Settings(), Selection(**options)).values()
    assert [topic.name for topic in sources] == [topics.POINTS, *filter(None, [expected])]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["/a/raw", "/b/raw/compressed"], {}, "several cameras: /a/raw, /b/raw/compressed. Choose"),
        (["/a/raw"], {"image_topic": "/b"}, "has no images on /b. It holds"),
    ],
)
def test_find_sensors_rejects_ambiguous_or_missing_camera(
    create_camera_bag, names, options, message
):
    bag = create_camera_bag(names)
    with pytest.raises(InputError, match=message):
        find_sensors(bag, Settings(), Selection(**options))


def test_replay_runs_camera_only_bag_and_skips_depth_frame(
    command, detr_options, portrait, tmp_path
):
    rgb = make_image_message(portrait, "/usb/raw")
    depth = cdr.encode_message(replace(cdr.decode_message(rgb.data, cdr.IMAGE), encoding="16UC1"))
    bag = write_bag(
        tmp_path / "in", [replace(rgb, data=depth), replace(rgb, time_ns=2 * SECOND_NS)]
    )
    output = command("replay", bag, *detr_options, "-o", tmp_path / "out")
    assert "frames 1, skipped as bad 1" in output
    (data,) = read_payloads(tmp_path / "out/bag", "/camera/detections")
    (annotated,) = read_payloads(tmp_path / "out/bag", "/camera/annotated")
    (detection,) = (array := cdr.decode_message(data, cdr.DETECTIONS_2D)).detections
    assert (array.header.frame_id, detection.results[0].hypothesis.class_id) == (
        "usb",
        "pedestrian",
    )
    assert detection.results[0].pose.pose.position.x == detection.bbox.center.position.x
    assert np.linalg.eigvalsh(detection.results[0].pose.covariance.reshape(6, 6)).min() > 0
    is_changed = np.array(decode_image(annotated, cdr.IMAGE).image) != np.array(portrait)
    assert 0.02 < is_changed.any(axis=2).mean() < 0.9


def test_evaluate_selects_lidar_or_camera_of_kitti_directory(
    command, detr_options, portrait, tmp_path
):
    root = write_kitti(
        tmp_path / "set", label_text="Pedestrian 0 0 0 30 15 510 598 1.8 0.6 0.8 3 1.6 29 0"
    )
    (root / "image_2").mkdir()
    portrait.save(root / "image_2/000000.png")

    def evaluate_pedestrians(name, source, *options):
        command("evaluate", source, *detr_options, *options, "-o", tmp_path / name)
        return json.loads((tmp_path / name / "metrics.json").read_text())["classes"]["pedestrian"]

    command("replay", root, *detr_options, "-o", replay_output := tmp_path / "run")
    assert "bev_ap_0.5" in evaluate_pedestrians("a", root)
    assert "bev_ap_0.5" in evaluate_pedestrians("b", replay_output)
    camera_metrics = evaluate_pedestrians("c", root, "--camera")
    assert camera_metrics["2d_ap_0.5"]["value"] == 100
    assert camera_metrics == evaluate_pedestrians(
        "d", replay_output, "--calibration", SHIPPED_CAMERA_CALIBRATION
    )
    (root / "velodyne/000000.bin").unlink()
    assert camera_metrics == evaluate_pedestrians("e", root)
    assert "data:image/jpeg" in (tmp_path / "e/report.html").read_text()


def test_shipped_camera_map_is_rejected_for_external_detector(command, detector_bag, tmp_path):
    options = "--detections", DETECTOR_TOPIC, "--calibration", SHIPPED_CAMERA_CALIBRATION
    output = command("replay", detector_bag, *options, "-o", tmp_path / "out", status=2)
    assert "not for another detector" in output


def test_demo_runs_simulated_camera_with_lidar(
    command, detr_options, ros_environment, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "calib_perception.cli.demo.DEMO_DRIVE", SimulatedDrive(5, lidar=Lidar(columns=600))
    )
    output = command("demo", "--camera", *detr_options, "-o", tmp_path / "out")
    assert "camera frames  5 played" in output
    assert read_payloads(tmp_path / "out/bag", topics.CAMERA_OBJECTS)
    assert (tmp_path / "out/report.html").read_text().count('class="frame"') == 2
